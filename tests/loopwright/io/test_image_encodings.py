"""Photometric interpretations, bit depths, alpha and orientation, in files encoded here."""

import struct
import zlib
from itertools import product

import numpy as np
import pytest
from PIL import Image

from loopwright.io.inputs import InputFiles
from loopwright_runtime import TensorSpec, UserError

# Multiples of 1/3 are exact at every even bit depth.
COLOR = np.random.default_rng(0).integers(4, size=(4, 8, 3)) / 3
GRAY, ALPHA = COLOR[..., :1], COLOR[::-1, :, 1:2]
ORIENTATION, PLANAR_CONFIGURATION, EXTRA_SAMPLES, SAMPLE_FORMAT = 274, 284, 338, 339


def pack_rows(values, bit_count, byte_order=">"):
    """Encode `values` in [0, 1] as `bit_count`-bit unsigned samples, one byte string per row."""
    samples = np.rint(values * (2**bit_count - 1)).astype(np.int64).reshape(len(values), -1)
    if bit_count % 8 == 0:
        return [row.astype(f"{byte_order}u{bit_count // 8}").tobytes() for row in samples]
    bits = samples[..., None] >> np.arange(bit_count)[::-1] & 1
    return [np.packbits(row).tobytes() for row in bits]


def encode_tiff(values, bit_count, photometric, tags=(), byte_order="<", is_deflated=False):
    height, width, channel_count = values.shape
    tags = dict(tags)
    planes = np.moveaxis(values, 2, 0) if tags.get(PLANAR_CONFIGURATION) == [2] else [values]
    strips = [b"".join(pack_rows(plane, bit_count, byte_order)) for plane in planes]
    strips = list(map(zlib.compress, strips)) if is_deflated else strips
    sizes, body = list(map(len, strips)), b"".join(strips)
    tags |= {256: [width], 257: [height], 258: [bit_count] * channel_count, 262: [photometric]}
    tags |= {259: [8 if is_deflated else 1], 277: [channel_count], 278: [height], 279: sizes}
    tags[273] = [8 + sum(sizes[:index]) for index in range(len(sizes))]
    directory = struct.pack(f"{byte_order}H", len(tags))
    for tag, numbers in sorted(tags.items()):
        field = struct.pack(f"{byte_order}{len(numbers)}H", *numbers)
        if len(field) > 4:
            body, field = body + field, struct.pack(f"{byte_order}I", 8 + len(body))
        directory += struct.pack(f"{byte_order}HHI4s", tag, 3, len(numbers), field)
    magic = b"II" if byte_order == "<" else b"MM"
    return magic + struct.pack(f"{byte_order}HI", 42, 8 + len(body)) + body + directory + bytes(4)


def encode_png(values, bit_count, transparent=None):
    height, width, channel_count = values.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, bit_count, color_type)]
    if transparent is not None:
        chunks.append(b"tRNS" + np.rint(transparent * (2**bit_count - 1)).astype(">u2").tobytes())
    rows = b"".join(b"\0" + row for row in pack_rows(values, bit_count))
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def read_pixels(path, content):
    path.write_bytes(content)
    spec = TensorSpec("x", (1, 4, 8, 3), "uint8")
    return InputFiles.from_paths([str(path)]).make_feeds([spec])["x"][0]


def assert_pixels(path, content, expected, tolerance=0):
    expected = np.broadcast_to(np.rint(expected * 255), COLOR.shape)
    np.testing.assert_allclose(read_pixels(path, content), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("is_deflated", [False, True])
@pytest.mark.parametrize("planar", [1, 2])
@pytest.mark.parametrize(
    ("bit_count", "photometric", "byte_order"),
    [*product([1, 2, 4, 8], [0, 1], "<"), (12, 1, "<"), *product([16], [0, 1], "<>")],
)
def test_grayscale_tiff_decodes_at_each_bit_depth(
    tmp_path, bit_count, photometric, byte_order, planar, is_deflated
):
    gray = np.rint(GRAY) if bit_count == 1 else GRAY
    stored, tags = gray if photometric else 1 - gray, {PLANAR_CONFIGURATION: [planar]}
    content = encode_tiff(stored, bit_count, photometric, tags, byte_order, is_deflated)
    assert_pixels(tmp_path / "a.tif", content, gray)


@pytest.mark.parametrize(("planar", "is_deflated"), [(1, False), (1, True), (2, True)])
@pytest.mark.parametrize(
    ("kind", "bit_count"),
    [
        *product(["rgb", "rgba", "rgba_premultiplied", "cmyk"], [8, 16]),
        ("la", 8),
        ("la_premultiplied", 8),
    ],
)
def test_multichannel_tiff_decodes_to_rgb(tmp_path, kind, bit_count, planar, is_deflated):
    stored, photometric, extra_samples, expected = {
        "rgb": ([COLOR], 2, [], COLOR),
        "rgba": ([COLOR, ALPHA], 2, [2], COLOR * ALPHA + 1 - ALPHA),
        "rgba_premultiplied": ([COLOR * ALPHA, ALPHA], 2, [1], COLOR * ALPHA + 1 - ALPHA),
        "cmyk": ([1 - COLOR, ALPHA], 5, [], COLOR * (1 - ALPHA)),
        "la": ([GRAY, ALPHA], 1, [2], GRAY * ALPHA + 1 - ALPHA),
        "la_premultiplied": ([GRAY * ALPHA, ALPHA], 1, [1], GRAY * ALPHA + 1 - ALPHA),
    }[kind]
    tags = {PLANAR_CONFIGURATION: [planar]} | (
        {EXTRA_SAMPLES: extra_samples} if extra_samples else {}
    )
    content = encode_tiff(np.dstack(stored), bit_count, photometric, tags, is_deflated=is_deflated)
    assert_pixels(tmp_path / "a.tif", content, expected, tolerance=1)


@pytest.mark.parametrize("is_deflated", [False, True])
def test_ycbcr_tiff_decodes_to_rgb(tmp_path, is_deflated):
    stored = np.asarray(Image.fromarray(np.uint8(COLOR * 255)).convert("YCbCr")) / 255
    content = encode_tiff(stored, 8, 6, {530: [1, 1]}, is_deflated=is_deflated)
    assert_pixels(tmp_path / "a.tif", content, COLOR, tolerance=3)


def test_lab_tiff_decodes_to_rgb(tmp_path):
    stored = np.dstack([np.rint(GRAY), 0 * GRAY, 0 * GRAY])
    assert_pixels(tmp_path / "a.tif", encode_tiff(stored, 8, 8), np.rint(GRAY), tolerance=1)


@pytest.mark.parametrize("is_deflated", [False, True])
@pytest.mark.parametrize("bit_count", [8, 16])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_tag_is_applied(tmp_path, orientation, bit_count, is_deflated):
    flipped = np.flip(GRAY, [(), 1, (0, 1), 0][(orientation - 1) % 4])
    stored = flipped.swapaxes(0, 1) if orientation > 4 else flipped
    content = encode_tiff(1 - stored, bit_count, 0, {ORIENTATION: [orientation]}, "<", is_deflated)
    assert_pixels(tmp_path / "a.tif", content, GRAY)


@pytest.mark.parametrize(("bit_count", "sample_format"), [(8, 2), (16, 2), (32, 1), (32, 2)])
def test_signed_and_32_bit_tiff_samples_are_rejected(tmp_path, bit_count, sample_format):
    content = encode_tiff(GRAY * 99 / 2**bit_count, bit_count, 1, {SAMPLE_FORMAT: [sample_format]})
    with pytest.raises(UserError, match="range is unknown"):
        read_pixels(tmp_path / "a.tif", content)


@pytest.mark.parametrize(
    ("values", "bit_count"),
    [(np.rint(GRAY), 1), (GRAY, 2), (GRAY, 4), (GRAY, 8), (GRAY, 16), (COLOR, 8)],
)
def test_png_transparent_color_decodes_to_white(tmp_path, values, bit_count):
    for transparent in values[0, :4]:
        expected = np.where((values == transparent).all(2, keepdims=True), 1, values)
        assert_pixels(tmp_path / "a.png", encode_png(values, bit_count, transparent), expected)


def test_transparent_color_in_16_bit_rgb_is_rejected(tmp_path):
    with pytest.raises(UserError, match="transparent color"):
        read_pixels(tmp_path / "a.png", encode_png(COLOR, 16, COLOR[0, 0]))


@pytest.mark.parametrize("bit_count", [8, 16])
@pytest.mark.parametrize("values", [GRAY, COLOR])
def test_png_alpha_is_composited_over_white(tmp_path, values, bit_count):
    content = encode_png(np.dstack([values, ALPHA]), bit_count)
    assert_pixels(tmp_path / "a.png", content, values * ALPHA + 1 - ALPHA, tolerance=1)


@pytest.mark.parametrize("maximum", [15, 255, 1023, 65535])
@pytest.mark.parametrize(("magic", "values"), [("P5", GRAY), ("P6", COLOR)])
def test_netpbm_samples_are_scaled_by_maximum_value(tmp_path, magic, values, maximum):
    samples = np.rint(values * maximum).astype(">u2" if maximum > 255 else "u1")
    assert_pixels(
        tmp_path / "a.ppm", f"{magic} 8 4 {maximum}\n".encode() + samples.tobytes(), values
    )

"""Image inputs and top classes of `run`."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from loopwright.io.images import ImagePreprocessor
from loopwright.io.inputs import InputFiles
from loopwright.io.labels import find_top_classes, read_labels
from loopwright_runtime import TensorSpec, UserError

RGB = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GRAY = RGB[..., 0]
UINT8_SPEC = TensorSpec("x", (1, 4, 6, 3), "uint8")
MODEL = """<ir_version: 10, opset_import: ["": 13]>
colors (float[1, 3, 4, 6] x) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool(x) }"""


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def round_trip_image(tmp_path, image, spec=UINT8_SPEC, preprocessor=None, name="a.png", **options):
    image.save(tmp_path / name, **options)
    return InputFiles.from_paths([str(tmp_path / name)], preprocessor).make_feeds([spec])["x"][0]


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.fromarray(RGB), "a.BMP", RGB),
        (Image.fromarray(RGB).convert("RGBA"), "a.png", RGB),
        (Image.fromarray(RGB).quantize(24), "a.png", RGB),
        (Image.fromarray(RGB).quantize(24), "a.gif", RGB),
        (Image.fromarray(RGB).convert("CMYK"), "a.tif", RGB),
        (Image.fromarray(GRAY), "a.png", GRAY[..., None]),
        (Image.fromarray(GRAY).convert("LA"), "a.png", GRAY[..., None]),
        (Image.fromarray(GRAY * np.uint16(257)), "a.png", GRAY[..., None]),
        (Image.fromarray(GRAY * np.uint16(257)), "a.pgm", GRAY[..., None]),
        (Image.fromarray(GRAY > 99), "a.png", 255 * (GRAY[..., None] > 99)),
        (Image.new("RGBA", (6, 4), (9, 9, 9, 0)), "a.png", 255),
    ],
)
def test_image_modes_decode_to_same_pixels(tmp_path, image, name, expected):
    np.testing.assert_array_equal(
        round_trip_image(tmp_path, image, name=name), np.broadcast_to(expected, RGB.shape)
    )


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB)), (8, np.rot90(RGB, -1))],
)
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_orientation_is_applied(tmp_path, orientation, stored, name):
    exif = Image.Exif()
    exif[0x112] = orientation
    np.testing.assert_array_equal(
        round_trip_image(tmp_path, Image.fromarray(stored), name=name, exif=exif), RGB
    )


def test_fit_modes_crop_pad_and_stretch(tmp_path):
    def fit_image(height, width, **options):
        spec = TensorSpec("x", (1, height, width, 3), "uint8")
        return round_trip_image(tmp_path, Image.fromarray(RGB), spec, ImagePreprocessor(**options))

    np.testing.assert_array_equal(fit_image(4, 4), RGB[:, 1:5])
    np.testing.assert_array_equal(fit_image(2, 2, crop=0.5), RGB[1:3, 2:4])
    np.testing.assert_array_equal(fit_image(6, 6, fit="pad"), np.pad(RGB, [(1, 1), (0, 0), (0, 0)]))
    np.testing.assert_array_equal(
        fit_image(8, 2, fit="stretch"), Image.fromarray(RGB).resize((2, 8))
    )


def test_float_inputs_are_normalized(tmp_path):
    spec, preprocessor = (
        TensorSpec("x", (1, 3, 4, 6), "float32"),
        ImagePreprocessor((0.1, 0.2, 0.3), (0.5,), True),
    )
    expected = (RGB[..., ::-1] / 255 - (0.1, 0.2, 0.3)) / 0.5
    actual = round_trip_image(tmp_path, Image.fromarray(RGB), spec, preprocessor)
    np.testing.assert_allclose(actual, expected.transpose(2, 0, 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "red\ngreen, or é\nblue"),
        ("a.txt", "\ufeffred \r\n\r\ngreen,\xa0or é\r\nblue\r\n\r\n"),
        ("a.json", '["red", "green, or é", "blue"]'),
        ("a.json", '{"id2label": {"2": "blue", "0": "red", "1": ["green,", "or é"]}}'),
    ],
)
def test_labels_parse_from_text_and_json(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_labels(str(tmp_path / name)) == ["red", "green, or é", "blue"]


def test_softmax_applies_to_logits_but_not_distributions():
    rows = find_top_classes({"y": np.array([[0.25, 0.75], [2, 2 + np.log(3)]])}, 1, "ab")["rows"]
    assert [(x["label"], x["probability"]) for (x,) in rows] == [("b", pytest.approx(0.75))] * 2
    with pytest.raises(UserError, match="batch, classes"):
        find_top_classes({"y": np.zeros((1, 2, 2))}, 1, None)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Identity(x)", sigmoid(0.4)),
        ("s = Sigmoid(x) y = Mul(s, x)", sigmoid(0.6 * sigmoid(0.6) - 0.2 * sigmoid(0.2))),
        ("y = Softmax(x)", sigmoid(0.4)),
        ("y = Sigmoid(x)", sigmoid(0.6)),
    ],
)
def test_scores_in_unit_interval_get_softmax_unless_activated(run_cli, nodes, expected):
    header = '<ir_version: 10, opset_import: ["": 13]> m (float[1, 2] x) => (float[1, 2] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {nodes} }}"), "scores.onnx")
    np.save("scores.npy", np.float32([[0.2, 0.6]]))
    result = run_cli("run scores.onnx --inputs scores.npy --top 1 --json")
    ((best,),) = json.loads(result.out)["top"]["rows"]
    assert (best["class"], best["probability"]) == (1, pytest.approx(expected, rel=1e-5))


def test_incomplete_image_batch_is_rejected(working_directory):
    spec = TensorSpec("x", (2, 4, 6, 3), "uint8")
    with pytest.raises(UserError, match="takes 2 images, but got 1"):
        InputFiles.from_paths([str(working_directory / "green.png")]).make_feeds([spec])


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    onnx.save(onnx.parser.parse_model(MODEL), directory / "m.onnx")
    Image.new("RGB", (50, 30), (51, 255, 0)).save(directory / "green.png")
    Image.fromarray(GRAY.astype("f")).save(directory / "floats.tif")
    (directory / "cut.png").write_bytes((directory / "green.png").read_bytes()[:60])
    (directory / "names.txt").write_text("red\ngreen\x1b[2J\nblue\n")
    (directory / "more.txt").write_text("background\nred\ngreen\nblue\n")
    (directory / "wide.txt").write_text("red\ngreen\nblue\n", "utf-16-le")
    return directory


def test_run_prints_labels_of_top_classes(run_cli):
    line = "run m.onnx --inputs x=green.png --mean 0 --std 0.5 --top 2 --labels names.txt"
    result = run_cli(line, "--json")
    (best,) = json.loads(result.out)["top"]["rows"]
    assert [(x["class"], round(x["score"], 5)) for x in best] == [(1, 2), (0, 0.4)]
    assert "RGB, cropped to 6x4, (pixel / 255 - 0) / 0.5" in result.err
    assert run_cli(line).out.splitlines()[1].split() == ["1", "2", "74.8%", "green\\x1b[2J"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--inputs cut.png", "cannot read the image"),
        ("--inputs gone.png", "No such file"),
        ("--inputs floats.tif", "32-bit"),
        ("--inputs z=green.png", "unknown input 'z'"),
        ("--inputs green.png --inputs green.png", "cannot hold 2 images"),
        ("--inputs green.png --mean 1,2", "3 channels"),
        ("--inputs green.png --crop 224", "0.875"),
        ("--inputs green.png --fit squash", "stretch"),
        ("--bgr", "are for images"),
        ("--labels more.txt", "4 labels, but 'y' has 3 classes"),
        ("--labels wide.txt", "UTF-8"),
    ],
)
def test_invalid_image_or_label_option_reports_error(run_cli, options, message):
    result = run_cli(f"run m.onnx {options}")
    assert (result.code, result.out) == (2, "") and message in result.err

"""Convert image files to model inputs."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright_runtime import Dimension, TensorSpec, UserError
from loopwright_runtime.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
IMAGE_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm".split()  # noqa: SIM905
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TIFF_BITS_PER_SAMPLE, TIFF_PHOTOMETRIC_INTERPRETATION, TIFF_SAMPLE_FORMAT = 258, 262, 339
FIT_MODES = {"crop": "cropped", "stretch": "stretched", "pad": "padded"}


@dataclass(frozen=True)
class ImagePreprocessor:
    """Converts image files to input arrays.

    Float inputs get (pixel / 255 - mean) / std. The defaults are ImageNet's, or 0 and 1 for
    grayscale.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    fit: str = "crop"
    crop: float = 1.0  # the fraction of each side that the center crop keeps

    def __post_init__(self) -> None:
        if self.fit not in FIT_MODES:
            raise UserError(f"unknown --fit mode {self.fit!r}: use {', '.join(FIT_MODES)}")
        if not 0 < self.crop <= 1:
            raise UserError(f"--crop must be above 0 and at most 1, as in 0.875, not {self.crop}")

    def describe_preprocessing(self, spec: TensorSpec) -> str:
        """Return a one-line description of how images are converted for the input `spec`."""
        _, height, width, channels = _get_nhwc_shape(spec)
        channel_order = "grayscale" if channels == 1 else "BGR" if self.bgr else "RGB"
        crop_text = f"the middle {self.crop:.1%} " * (self.crop < 1)
        mean, std = (",".join(f"{x:g}" for x in xs) for xs in self._get_mean_and_std(spec))
        values = "0 to 255" if spec.dtype == "uint8" else f"(pixel / 255 - {mean}) / {std}"
        size = "x".join(f"({x})" if isinstance(x, Dimension) else str(x) for x in (width, height))
        return (
            f"images are read as {channel_order}, "
            f"{crop_text}{FIT_MODES[self.fit]} to {size}, {values}"
        )

    def read_batches(
        self, files: Sequence[Path], spec: TensorSpec, batch_size: int = 1
    ) -> Iterator[Array]:
        """Yield `files` as batches for the input `spec`. A final partial batch is not read.

        `batch_size` is increased to the minimum batch size of `spec`. If the height or width is
        dynamic, the first image of each batch determines that dimension.
        """
        _, height, width, channels = _get_nhwc_shape(spec)
        batch_size = max(batch_size, spec.min_shape[0])
        mean, std = self._get_mean_and_std(spec)
        if len(files) < batch_size:
            raise UserError(
                f"{spec} takes {batch_size} images, but got {len(files)}: add images, or set a "
                "smaller batch size with --shape"
            )
        for end in range(batch_size, len(files) + 1, batch_size):
            decoded = (
                _decode_image(file).convert("RGB" if channels == 3 else "L")
                for file in files[end - batch_size : end]
            )
            first = next(decoded)
            size = _choose_image_size([side * self.crop for side in first.size], (width, height))
            images = np.stack([self._resize_image(x, size) for x in chain([first], decoded)])
            images = images[..., ::-1] if self.bgr else images
            images = images if spec.dtype == "uint8" else (images / 255 - mean) / std
            yield np.ascontiguousarray(np.moveaxis(images, 3, _find_channel_axis(spec)), spec.dtype)

    def _get_mean_and_std(self, spec: TensorSpec) -> tuple[tuple[float, ...], tuple[float, ...]]:
        channels, step = _get_nhwc_shape(spec)[-1], -1 if self.bgr else 1
        if spec.dtype == "uint8" and (self.mean or self.std):
            raise UserError(f"{spec} takes unnormalized pixels: remove --mean and --std")
        mean = self.mean or (IMAGENET_MEAN[::step] if channels == 3 else (0,))
        std = self.std or (IMAGENET_STD[::step] if channels == 3 else (1,))
        if not {len(mean), len(std)} <= {1, channels} or min(std) <= 0:
            raise UserError(
                f"--mean {mean} and --std {std} must have one value, or one for each of the "
                f"input's {channels} channels, and --std must be positive"
            )
        return mean, std

    def _resize_image(self, image: Image, width_and_height: Sequence[int]) -> Array:
        from PIL.Image import Resampling

        source_size, input_size = np.array(image.size), np.array(width_and_height)
        crop_size, size = source_size * self.crop, input_size
        if self.fit == "crop":
            crop_size = np.minimum(crop_size, input_size * (crop_size / input_size).min())
        elif self.fit == "pad":
            size = np.rint(crop_size * (input_size / crop_size).min()).clip(1).astype(int)
        (left, top), (right, bottom) = (source_size - crop_size) / 2, (source_size + crop_size) / 2
        image = image.resize((size[0], size[1]), Resampling.BICUBIC, (left, top, right, bottom))
        borders = [(padding // 2, padding - padding // 2) for padding in (input_size - size)[::-1]]
        return np.pad(np.atleast_3d(np.asarray(image)), [*borders, (0, 0)])


def is_image(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def _choose_image_size(source: Sequence[float], extents: Sequence[int | Dimension]) -> list[int]:
    """Return the size within the ranges of `extents` that is nearest to the `source` size.

    An image that does not fit is scaled uniformly as far as the ranges allow.
    """
    allowed = list(map(_list_allowed_sizes, extents))
    min_scale = max(sizes[0] / side for sizes, side in zip(allowed, source, strict=True))
    max_scale = min(sizes[-1] / side for sizes, side in zip(allowed, source, strict=True))
    scale = min(max(1.0, min_scale), max_scale)
    chosen = [
        sizes[min(max(round((side * scale - sizes.start) / sizes.step), 0), len(sizes) - 1)]
        for sizes, side in zip(allowed, source, strict=True)
    ]
    is_square = extents[0] == extents[1]
    return [min(chosen)] * 2 if is_square else chosen


def _list_allowed_sizes(extent: int | Dimension) -> range:
    """Return the positive values of `extent`, whose text is `scale * symbol + offset`."""
    if isinstance(extent, int):
        return range(extent, extent + 1)
    step = int(match[1]) if (match := re.match(r"(\d+) \* ", extent.text)) else 1
    return range(extent.min or step, extent.max + 1, step)


def _find_channel_axis(spec: TensorSpec) -> int:
    if (
        len(spec.shape) == 4
        and all(spec.shape)
        and ("float" in spec.dtype or spec.dtype == "uint8")
    ):
        axes = [axis for axis in (1, 3) if spec.shape[axis] in (1, 3)]
        if len(axes) == 1:
            return axes[0]
    raise UserError(
        "an image needs a float or uint8 input in NCHW or NHWC layout with 1 or 3 channels, "
        f"but the input is {spec}: pass an .npz file instead"
    )


def _get_nhwc_shape(spec: TensorSpec) -> tuple[int | Dimension, ...]:
    """Return the shape of `spec` as (batch, height, width, channels)."""
    axis = _find_channel_axis(spec)
    return (*spec.shape[:axis], *spec.shape[axis + 1 :], spec.shape[axis])


def _check_encoding(stored: ImageFile) -> None:
    """Raise `ValueError` if Pillow would decode the file `stored` to incorrect values."""
    tags = getattr(stored, "tag_v2", {})
    is_signed = max(tags.get(TIFF_SAMPLE_FORMAT, [1])) == 2
    if stored.mode == "F" or is_signed or max(tags.get(TIFF_BITS_PER_SAMPLE, [1])) > 16:
        raise ValueError("the samples are signed or 32-bit, so their range is unknown")
    if "transparency" in stored.info and any(tile.args == "RGB;16B" for tile in stored.tile):
        raise ValueError("a transparent color is not supported with 16-bit RGB")


def _convert_deep_grayscale(image: Image, tiff_tags: Mapping[int, Any]) -> Image:
    """Convert `image` to 8 bits. Pillow would clip the levels and ignore WhiteIsZero."""
    from PIL import Image

    levels = np.asarray(image)
    gray = (levels >> max(tiff_tags.get(TIFF_BITS_PER_SAMPLE, [16])) - 8).astype(np.uint8)
    if tiff_tags.get(TIFF_PHOTOMETRIC_INTERPRETATION) == 0:
        gray = 255 - gray
    if "transparency" in image.info:
        gray[levels == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def _decode_image(file: Path) -> Image:
    """Decode `file` to 8-bit RGB, applying its EXIF orientation and compositing over white."""
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as stored:
            _check_encoding(stored)
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):
                image = _convert_deep_grayscale(image, getattr(stored, "tag_v2", {}))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")
    except MemoryError:
        raise
    except Exception as error:  # Each decoder raises its own exception types.
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"cannot read the image {str(file)!r} ({cause}): use a complete 8-bit JPEG or PNG file"
        ) from None

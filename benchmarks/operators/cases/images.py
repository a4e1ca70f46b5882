"""Resizing and sampling."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.operators.case import (
    Case,
    Operand,
    Scaled,
    make_case,
    make_constant,
    make_indices,
    make_input,
    make_weight,
)
from benchmarks.operators.cases.operands import CHANNELS, IMAGE, SIDE

PHOTO_SIDE = Scaled(16, 224, 708)
PHOTO = make_input(1, 3, PHOTO_SIDE, PHOTO_SIDE)
REGIONS = Scaled(2, 30, 300)


def make_boxes(shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    """Return boxes (x1, y1, x2, y2) inside a square of side 50."""
    corners = generator.uniform(0, 30, (*shape[:-1], 2))
    return np.concatenate([corners, corners + generator.uniform(2, 20, corners.shape)], -1)


def make_scales(*factors: float) -> Operand:
    return make_constant([1, 1, *factors], "float32")


def make_resize_cases() -> Iterator[Case]:
    for mode in ("nearest", "linear", "cubic"):
        yield from make_case(
            "Resize", f"{mode} 2x", IMAGE, None, make_scales(2, 2), mode=mode
        ).with_dynamic_twin()
        shrink = make_case(
            "Resize", f"{mode} 0.625x", PHOTO, None, make_scales(0.625, 0.625), mode=mode
        )
        yield from shrink.with_dynamic_twin()
        fixed = make_case(
            "Resize",
            f"{mode} to 96x96",
            PHOTO,
            None,
            None,
            make_constant([1, 3, 96, 96]),
            mode=mode,
        )
        yield fixed.with_options(is_dynamic=True, tolerance=1e-3)
    yield make_case("Resize", "nearest 0.125x", PHOTO, None, make_scales(0.125, 0.13))
    doubling = IMAGE, None, make_scales(2, 2)
    yield make_case(
        "Resize",
        "nearest floor",
        *doubling,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    yield from make_case(
        "Resize",
        "linear corners",
        *doubling,
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ).with_dynamic_twin()
    yield make_case(
        "Resize",
        "linear antialias",
        PHOTO,
        None,
        make_scales(0.25, 0.25),
        mode="linear",
        antialias=1,
    )
    pixels = make_input(1, PHOTO_SIDE, PHOTO_SIDE, 3, dtype="uint8", low=0, high=256)
    factors = make_constant([1, 1.5, 1.5, 1], "float32")
    yield make_case(
        "Resize", "linear uint8 NHWC", pixels, None, factors, mode="linear"
    ).with_options(tolerance=1)
    yield make_case(
        "Resize",
        "linear 1d",
        make_input(1, 8, Scaled(4, 100, 1000)),
        None,
        make_scales(300),
        mode="linear",
    )
    yield make_case("Upsample", "", IMAGE, make_scales(2, 2)).with_options(opset=9)


def make_cases() -> Iterator[Case]:
    yield from make_resize_cases()
    grid = make_input(1, SIDE, SIDE, 2, low=-1.1, high=1.1)
    for mode, padding in (("linear", "zeros"), ("nearest", "border"), ("cubic", "reflection")):
        yield make_case("GridSample", mode, IMAGE, grid, mode=mode, padding_mode=padding)
    yield make_case("AffineGrid", "", make_input(2, 2, 3), make_constant([2, 3, SIDE, SIDE]))
    yield make_case(
        "DeformConv",
        "",
        IMAGE,
        make_weight(CHANNELS, CHANNELS, 3, 3),
        make_input(1, 18, SIDE, SIDE),
        pads=[1] * 4,
    )
    operands = (
        make_input(1, 64, 50, 50),
        make_input(REGIONS, 4, values=make_boxes),
        make_indices(REGIONS, high=1),
    )
    for ratio in (2, 0):
        yield make_case(
            "RoiAlign",
            f"ratio={ratio}",
            *operands,
            output_height=7,
            output_width=7,
            sampling_ratio=ratio,
        ).with_options(opset=21)

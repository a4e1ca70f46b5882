"""Constants, and operators that rearrange a tensor."""

from collections.abc import Iterator

from benchmarks.operators.case import Case, Scaled, make_case, make_constant, make_input
from benchmarks.operators.cases.operands import (
    CHANNELS,
    FEATURES,
    IMAGE,
    LENGTH,
    LONG_ROWS,
    MATRIX,
    ROWS,
    SHORT_ROWS,
    SIDE,
)

SQUARE = Scaled(8, 320, 1012)
END = 2**62


def make_transpose_cases() -> Iterator[Case]:
    yield from make_case("Transpose", "matrix", MATRIX).with_dynamic_twin()
    for dtype in ("uint8", "float16", "int64"):
        yield make_case("Transpose", dtype, make_input(ROWS, FEATURES, dtype=dtype, low=0))
    yield make_case("Transpose", "heads", make_input(1, ROWS, 12, 64), perm=[0, 2, 1, 3])
    yield make_case("Transpose", "keys", make_input(1, ROWS, 12, 64), perm=[0, 2, 3, 1])
    yield from make_case("Transpose", "to NHWC", IMAGE, perm=[0, 2, 3, 1]).with_dynamic_twin()
    for dtype in ("float32", "uint8"):
        pixels = make_input(1, SQUARE, SQUARE, 3, dtype=dtype, low=0)
        yield make_case("Transpose", f"RGB {dtype} to NCHW", pixels, perm=[0, 3, 1, 2])
    yield make_case("Transpose", "RGB to NHWC", make_input(1, 3, SQUARE, SQUARE), perm=[0, 2, 3, 1])
    for mode in ("DCR", "CRD"):
        yield make_case("DepthToSpace", mode, IMAGE, blocksize=2, mode=mode)
    yield make_case("SpaceToDepth", "", IMAGE, blocksize=2)


def make_slice_cases() -> Iterator[Case]:
    slices = {  # variant: start, end, axis, step
        "rows": (1, END, 0, 1),
        "columns": (100, 500, 1, 1),
        "step 2": (0, END, 1, 2),
        "reversed": (-1, -END, 1, -1),
    }
    for variant, bounds in slices.items():
        yield make_case("Slice", variant, MATRIX, *(make_constant([x]) for x in bounds))
    yield make_case("Slice", "short rows", SHORT_ROWS, *(make_constant([x]) for x in (0, 2, 1)))
    for variant, x, count in (
        ("columns", MATRIX, 3),
        ("channels", IMAGE, 2),
        ("short", SHORT_ROWS, 4),
    ):
        case = make_case("Split", variant, x, axis=1, num_outputs=count)
        yield case.with_options(output_count=count)
    yield make_case("Concat", "rows", MATRIX, MATRIX, axis=0)
    yield from make_case("Concat", "columns", MATRIX, MATRIX, axis=1).with_dynamic_twin()
    yield make_case("Concat", "channels", IMAGE, IMAGE, IMAGE, axis=1)
    yield make_case("Concat", "short rows", *[make_input(LENGTH, 1)] * 4, axis=1)
    for mode in ("constant", "reflect", "edge", "wrap"):
        pads = make_constant([0, 0, 2, 2] * 2)
        yield from make_case("Pad", mode, IMAGE, pads, mode=mode).with_dynamic_twin()
    for dtype, mode in (("uint8", "constant"), ("float32", "edge")):
        pixels = make_input(1, SQUARE, SQUARE, 3, dtype=dtype, low=0)
        yield make_case(
            "Pad", f"{mode} RGB {dtype}", pixels, make_constant([0, 9, 9, 0] * 2), mode=mode
        )
    yield make_case("Pad", "reflect signal", LONG_ROWS, make_constant([0, 64] * 2), mode="reflect")
    crop = make_constant([SIDE.derive(lambda x: x - 4), SIDE.derive(lambda x: x + 4)])
    yield make_case("CenterCropPad", "", IMAGE, crop, axes=[2, 3])


def make_cases() -> Iterator[Case]:
    yield from make_transpose_cases()
    yield from make_slice_cases()
    for operator in ("Identity", "Shape", "Size"):
        yield make_case(operator, "", MATRIX)
    yield make_case("Flatten", "", IMAGE)
    yield make_case("Reshape", "", MATRIX, make_constant([-1, 12, 64]))
    yield make_case("Squeeze", "", IMAGE, make_constant([0]))
    yield make_case("Unsqueeze", "", MATRIX, make_constant([0]))
    yield make_case("Expand", "rows", make_input(1, FEATURES), make_constant([ROWS, FEATURES]))
    yield make_case("Expand", "columns", make_input(ROWS, 1), make_constant([ROWS, FEATURES]))
    yield make_case("Tile", "", MATRIX, make_constant([2, 2]))
    yield make_case("Tile", "short rows", make_input(LENGTH, 3), make_constant([1, 4]))
    yield make_case("Trilu", "", make_input(SQUARE, SQUARE))
    yield make_case("EyeLike", "", make_input(SQUARE, SQUARE))
    yield make_case("Constant", "", MATRIX).with_options(
        nodes="c = Constant<value_float=2.0>() y0 = Mul(x0, c)"
    )
    yield from (
        make_case("ConstantOfShape", "", make_input(CHANNELS, LENGTH))
        .with_options(nodes="shape = Shape(x0) y0 = ConstantOfShape(shape)")
        .with_dynamic_twin()
    )
    yield from (
        make_case("Range", "", make_input(LENGTH), make_constant(0), make_constant(1))
        .with_options(nodes="size = Size(x0) y0 = Range(x1, size, x2)")
        .with_dynamic_twin()
    )

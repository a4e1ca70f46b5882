"""Convolution, pooling, matrix products and attention."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.operators.case import (
    Case,
    Scaled,
    make_case,
    make_constant,
    make_input,
    make_weight,
)
from benchmarks.operators.cases.operands import (
    CHANNELS,
    FEATURES,
    IMAGE,
    LENGTH,
    MATRIX,
    ROWS,
    SIDE,
    STEPS,
)

SIGNAL = make_input(1, CHANNELS, Scaled(32, 3000, 30_000))
VOLUME = make_input(1, 8, *[Scaled(4, 20, 43)] * 3)
TOKENS = Scaled(4, 128, 404)  # The work of attention grows with the square.
HEADS = make_input(1, 8, TOKENS, 64)


def make_conv_cases() -> Iterator[Case]:
    c = CHANNELS
    convolutions = {  # variant: input, weight shape, attributes
        "3x3": (IMAGE, (c, c, 3, 3), {"pads": [1] * 4}),
        "1x1": (IMAGE, (2 * c, c, 1, 1), {}),
        "3x3 stride 2": (IMAGE, (c, c, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
        "depthwise 3x3": (IMAGE, (c, 1, 3, 3), {"pads": [1] * 4, "group": c}),
        "depthwise 5x5 stride 2": (
            IMAGE,
            (c, 1, 5, 5),
            {"pads": [2] * 4, "group": c, "strides": [2, 2]},
        ),
        "RGB 7x7": (
            make_input(1, 3, SIDE, SIDE),
            (c, 3, 7, 7),
            {"pads": [3] * 4, "strides": [2, 2]},
        ),
        "1d dilated": (SIGNAL, (c, c, 5), {"pads": [6, 6], "dilations": [3]}),
        "1d depthwise": (SIGNAL, (c, 1, 15), {"pads": [7, 7], "group": c}),
    }
    for variant, (x, shape, attributes) in convolutions.items():
        operands = x, make_weight(*shape), make_weight(shape[0])
        yield from make_case("Conv", variant, *operands, **attributes).with_dynamic_twin()
    yield make_case("Conv", "groups", IMAGE, make_weight(c, c // 4, 3, 3), group=4)
    yield make_case("Conv", "3d", VOLUME, make_weight(16, 8, 3, 3, 3), pads=[1] * 6)
    yield make_case("Conv", "run-time weight", IMAGE, make_input(c, c, 3, 3))
    transposed = {
        "2x2": (IMAGE, (c, 16, 2, 2), {"strides": [2, 2]}),
        "4x4": (IMAGE, (c, 16, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        "depthwise": (IMAGE, (c, 1, 4, 4), {"strides": [2, 2], "pads": [1] * 4, "group": c}),
        "1d": (SIGNAL, (c, 16, 8), {"strides": [4], "pads": [2, 2]}),
    }
    for variant, (x, shape, attributes) in transposed.items():
        yield make_case("ConvTranspose", variant, x, make_weight(*shape), **attributes)
    columns = make_input(1, 8 * 9, SIDE.derive(lambda x: x * x))
    yield make_case(
        "Col2Im", "", columns, make_constant([SIDE, SIDE]), make_constant([3, 3]), pads=[1] * 4
    )


def make_unpool_indices(shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape) * 4 + generator.integers(0, 4, shape)


def make_pool_cases() -> Iterator[Case]:
    windows = {
        "2x2": (IMAGE, {"kernel_shape": [2, 2], "strides": [2, 2]}),
        "3x3 stride 2": (IMAGE, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        "3x3": (IMAGE, {"kernel_shape": [3, 3], "pads": [1] * 4}),
        "1d": (SIGNAL, {"kernel_shape": [4], "strides": [4]}),
    }
    for operator in ("MaxPool", "AveragePool"):
        for variant, (x, attributes) in windows.items():
            yield from make_case(operator, variant, x, **attributes).with_dynamic_twin()
        yield make_case(operator, "13x13", IMAGE, kernel_shape=[13, 13], pads=[6] * 4)
        yield make_case(operator, "3d", VOLUME, kernel_shape=[2] * 3, strides=[2] * 3)
        yield make_case(operator, "ceil", IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    halving = windows["2x2"][1]
    yield make_case("MaxPool", "indices", IMAGE, **halving).with_options(output_count=2)
    yield make_case(
        "MaxPool", "uint8", make_input(*IMAGE.shape, dtype="uint8", low=0, high=256), **halving
    )
    yield make_case("LpPool", "", IMAGE, **halving)
    indices = make_input(*IMAGE.shape, dtype="int64", values=make_unpool_indices)
    yield make_case("MaxUnpool", "", IMAGE, indices, **halving)
    for operator in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        yield make_case(operator, "", IMAGE).with_options(opset=21)
    yield make_case("GlobalAveragePool", "7x7", make_input(Scaled(1, 2, 20), 1024, 7, 7))


def make_product_cases() -> Iterator[Case]:
    weight, keys = make_weight(FEATURES, 256), make_input(1, 8, 64, TOKENS)
    yield from make_case("MatMul", "weight", MATRIX, weight).with_dynamic_twin()
    yield make_case("MatMul", "two inputs", MATRIX, make_input(FEATURES, 256))
    yield from make_case("MatMul", "heads", HEADS, keys).with_dynamic_twin()
    yield make_case(
        "MatMul", "one row", make_input(1, 256), make_weight(256, Scaled(16, 1000, 10_000))
    )
    yield make_case("MatMul", "vector", MATRIX, make_input(FEATURES))
    yield make_case("MatMul", "3x3 batch", *[make_input(LENGTH, 3, 3)] * 2)
    for dtype in ("float64", "int32"):
        yield make_case(
            "MatMul", dtype, make_input(ROWS, 128, dtype=dtype), make_input(128, 128, dtype=dtype)
        )
    yield make_case("Gemm", "", MATRIX, make_weight(256, FEATURES), make_weight(256), transB=1)
    yield make_case("Gemm", "transA", MATRIX, make_input(ROWS, 128), transA=1, alpha=0.5)
    equations = {
        "scores": ("bhqd,bhkd->bhqk", HEADS, HEADS),
        "row dot": ("ij,ij->i", MATRIX, MATRIX),
        "outer": ("i,j->ij", make_input(ROWS), make_input(FEATURES)),
        "diagonal": ("bii->bi", make_input(ROWS, 32, 32)),
    }
    for variant, (equation, *operands) in equations.items():
        yield make_case("Einsum", variant, *operands, equation=equation)
    yield make_case("Det", "3x3", make_input(STEPS, 3, 3))
    yield make_case(
        "Det", "one matrix", make_input(*[Scaled(4, 24, 52)] * 2, low=-0.5, high=0.5)
    ).with_options(tolerance=1e-3)


def make_attention_cases() -> Iterator[Case]:
    yield from make_case("Attention", "", *[HEADS] * 3).with_dynamic_twin()
    yield make_case("Attention", "causal", *[HEADS] * 3, is_causal=1)
    yield make_case("Attention", "mask", *[HEADS] * 3, make_input(TOKENS, TOKENS))
    cache = make_input(1, 2, STEPS, 64)
    yield make_case("Attention", "grouped decode", make_input(1, 8, 1, 64), cache, cache)
    table = make_input(1, ROWS, 32)
    for variant, interleaved in (("", 0), ("interleaved", 1)):
        operands = make_input(1, 8, ROWS, 64), table, table
        yield make_case("RotaryEmbedding", variant, *operands, interleaved=interleaved)


def make_cases() -> Iterator[Case]:
    yield from make_conv_cases()
    yield from make_pool_cases()
    yield from make_product_cases()
    yield from make_attention_cases()

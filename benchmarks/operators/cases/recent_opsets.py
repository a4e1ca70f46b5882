"""The operators of opsets 27 to 29, for which ONNX Runtime runs equivalent older ones."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.operators.case import (
    Case,
    Scaled,
    make_case,
    make_constant,
    make_indices,
    make_input,
    make_weight,
)
from benchmarks.operators.cases.operands import FEATURES, LONG_ROWS, MATRIX, ROWS, STEPS
from benchmarks.operators.cases.quantized import make_bytes

BLOCK_COUNT = ROWS.derive(lambda rows: rows * FEATURES // 32)
FOUR = "four = Constant<value=uint8 {4}>()"
ONE = "one = Constant<value_float=1.0>()"


def make_unit_scale_blocks(shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    """Return GGUF Q8_0 blocks whose float16 scale is 1."""
    blocks = generator.integers(0, 256, (shape[0] // 34, 34))
    blocks[:, :2] = 0x00, 0x3C
    return blocks.ravel()


def make_operator_cases() -> Iterator[Case]:
    positive = make_input(ROWS, FEATURES, low=0)
    yield make_case("Log1p", "", positive).with_options(
        peer_nodes=f"{ONE} s = Add(x0, one) y0 = Log(s)"
    )
    yield make_case("Expm1", "", MATRIX).with_options(
        peer_nodes=f"""{ONE} two = Add(one, one) half = Div(x0, two) t = Tanh(half)
            e = Exp(x0) s = Add(e, one) y0 = Mul(t, s)"""  # Exp and Sub alone cancel near 0.
    )
    yield make_case("GeGLU", "", MATRIX, MATRIX).with_options(
        peer_nodes="g = Gelu(x0) y0 = Mul(g, x1)"
    )
    for variant, x in (("", MATRIX), ("long rows", LONG_ROWS)):
        yield make_case("LogCumSumExp", variant, x, axis=1).with_options(
            peer_nodes="a = Constant<value_int=1>() e = Exp(x0) s = CumSum(e, a) y0 = Log(s)"
        )
    operands = make_input(ROWS, 128), make_weight(8, 128, 128), make_indices(ROWS, 2, high=8)
    yield make_case("GroupedMatMul", "", *operands).with_options(
        peer_nodes="""shape = Constant<value_ints=[-1, 1, 1, 128]>() rows = Reshape(x0, shape)
            weights = Gather(x1, x2) p = MatMul(rows, weights)
            axes = Constant<value_ints=[2]>() y0 = Squeeze(p, axes)"""
    )
    yield make_case(
        "Pack", "", make_input(ROWS, FEATURES, dtype="uint8", low=0, high=16), bits=4
    ).with_options(
        peer_nodes=f"""{FOUR} shape = Constant<value_ints=[0, -1, 2]>() pairs = Reshape(x0, shape)
            a, b = Split<axis=2, num_outputs=2>(pairs) high = BitShift<direction="LEFT">(b, four)
            y = BitwiseOr(a, high) y0 = Flatten(y)"""
    )
    yield make_case(
        "Unpack", "", make_bytes(ROWS, FEATURES // 2), make_constant(FEATURES), bits=4
    ).with_options(
        peer_nodes=f"""{FOUR} axes = Constant<value_ints=[2]>() x = Unsqueeze(x0, axes)
            mask = Constant<value=uint8 {{15}}>() a = BitwiseAnd(x, mask)
            b = BitShift<direction="RIGHT">(x, four) y = Concat<axis=2>(a, b) y0 = Flatten(y)"""
    )
    payload = make_input(
        BLOCK_COUNT.derive(lambda count: 34 * count), dtype="uint8", values=make_unit_scale_blocks
    )
    yield make_case(
        "DequantizePacked", "", payload, format="gguf:q8_0", shape=[BLOCK_COUNT, 32]
    ).with_options(
        peer_nodes="""shape = Constant<value_ints=[-1, 34]>() blocks = Reshape(x0, shape)
            widths = Constant<value_ints=[2, 32]>() scales, values = Split<axis=1>(blocks, widths)
            signed = Cast<to=3>(values) y0 = Cast<to=1>(signed)"""
    )


def make_cases() -> Iterator[Case]:
    yield from (case.with_options(opset=29) for case in make_operator_cases())
    operands = make_input(1, 256, Scaled(4, 400, 4000)), make_weight(256, 1, 4), make_weight(256)
    yield make_case("CausalConvWithState", "", *operands, activation="silu").with_options(
        opset=27, output_count=2
    )
    features, gates = (
        make_input(1, STEPS, 256, low=-0.2, high=0.2),
        make_input(1, STEPS, 4, low=0, high=1),
    )
    operands = *[features] * 3, None, make_input(1, STEPS, 4, low=-1, high=0), gates
    yield make_case("LinearAttention", "", *operands, q_num_heads=4, kv_num_heads=4).with_options(
        opset=27, output_count=2
    )

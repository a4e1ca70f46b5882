"""ONNX Runtime's fused operators."""

from collections.abc import Iterator
from typing import Any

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
from benchmarks.operators.cases import quantized
from benchmarks.operators.cases.layers import HEADS, TOKENS
from benchmarks.operators.cases.operands import CHANNELS, FEATURES, IMAGE, MATRIX, ROWS, SIDE, STEPS
from benchmarks.operators.cases.quantized import make_bytes, make_int8_weight

HIDDEN = 256
TEXT, SEQUENCE = make_input(1, TOKENS, HIDDEN), make_input(1, ROWS, FEATURES)
PIXELS = make_input(1, SIDE, SIDE, CHANNELS)
BIAS, CHANNEL_BIAS = make_weight(FEATURES), make_weight(CHANNELS)
SCALE, ZERO_POINT = quantized.PARAMETERS
WEIGHT_SCALE = quantized.WEIGHT_PARAMETERS[0]
TO_PLANAR, TO_PIXELS = "Transpose<perm=[0, 3, 1, 2]>", "Transpose<perm=[0, 2, 3, 1]>"


def make_fused_case(name: str, variant: str, *operands: Operand | None, **attributes: Any) -> Case:
    return make_case(f"com.microsoft::{name}", variant, *operands, **attributes)


def make_attention_cases() -> Iterator[Case]:
    projection = make_weight(HIDDEN, 3 * HIDDEN), make_weight(3 * HIDDEN)
    lengths = make_input(1, dtype="int32", low=1, high=TOKENS)
    yield from make_fused_case(
        "Attention", "lengths", TEXT, *projection, lengths, num_heads=4
    ).with_dynamic_twin()
    yield make_fused_case(
        "Attention", "unidirectional", TEXT, *projection, num_heads=4, unidirectional=1
    )
    mask = make_indices(1, TOKENS, high=2, dtype="int32")
    yield make_fused_case("MultiHeadAttention", "", *[TEXT] * 3, projection[1], mask, num_heads=4)
    step, past = make_input(1, 1, HIDDEN), make_input(1, 4, STEPS, 64)
    operands = *[step] * 3, None, None, None, past, past
    yield make_fused_case("MultiHeadAttention", "decode", *operands, num_heads=4).with_options(
        output_count=3
    )
    operands = make_bytes(*TEXT.shape), make_int8_weight(HIDDEN, 3 * HIDDEN), projection[1]
    yield make_fused_case(
        "QAttention", "", *operands, SCALE, WEIGHT_SCALE, lengths, ZERO_POINT, num_heads=4
    )
    table, positions = make_weight(2048, 32), make_indices(1, TOKENS, high=2048)
    yield make_fused_case("RotaryEmbedding", "com.microsoft", HEADS, positions, table, table)


def make_grouped_attention_cases() -> Iterator[Case]:
    for variant, length, total in (
        ("prompt", TOKENS, TOKENS),
        ("decode", 1, STEPS.derive(lambda n: n + 1)),
    ):
        query, key = make_input(1, length, 512), make_input(1, length, 128)
        past = make_input(1, 2, STEPS, 64) if length == 1 else None
        lengths = (
            make_constant([total.derive(lambda n: n - 1)], "int32"),
            make_constant(total, "int32"),
        )
        operands = query, key, key, past, past, *lengths
        case = make_fused_case(
            "GroupQueryAttention", variant, *operands, num_heads=8, kv_num_heads=2
        )
        yield case.with_options(output_count=3)


def make_normalization_cases() -> Iterator[Case]:
    yield make_case("LayerNormalization", "opset 14", MATRIX, BIAS, BIAS).with_options(opset=14)
    yield make_case("SimplifiedLayerNormalization", "", MATRIX, BIAS)
    yield make_fused_case("SkipLayerNormalization", "", SEQUENCE, SEQUENCE, BIAS, BIAS, BIAS)
    yield make_fused_case("SkipSimplifiedLayerNormalization", "", SEQUENCE, SEQUENCE, BIAS)
    tokens, flags = (make_indices(1, ROWS, high=high, dtype="int32") for high in (1000, 2))
    shapes = [(1000, HIDDEN), (ROWS.tenfold, HIDDEN), (2, HIDDEN), (HIDDEN,), (HIDDEN,)]
    operands = tokens, flags, *(make_weight(*shape) for shape in shapes), flags
    yield make_fused_case("EmbedLayerNormalization", "", *operands).with_options(output_count=2)
    tables = (make_weight(*shape, dtype="uint8", low=0, high=256) for shape in shapes)
    operands = tokens, flags, *tables, flags, *[SCALE] * 5, *[ZERO_POINT] * 5
    yield make_fused_case("QEmbedLayerNormalization", "", *operands).with_options(output_count=2)
    normalize = f"""p = {TO_PLANAR}(x) n = GroupNormalization<num_groups=8>(p, x1, x2)
        y0 = {TO_PIXELS}(n)"""
    operands = PIXELS, CHANNEL_BIAS, CHANNEL_BIAS
    yield make_fused_case("GroupNorm", "", *operands, groups=8, activation=0).with_options(
        peer_nodes=f"x = Identity(x0) {normalize}"
    )
    yield make_fused_case(
        "SkipGroupNorm", "", *operands, PIXELS, groups=8, activation=0
    ).with_options(peer_nodes=f"x = Add(x0, x3) {normalize}")


def make_layer_cases() -> Iterator[Case]:
    yield make_fused_case("Gelu", "com.microsoft", MATRIX)
    yield make_fused_case("QuickGelu", "", MATRIX)
    for name in ("BiasGelu", "FastGelu"):
        yield make_fused_case(name, "", MATRIX, BIAS)
    yield make_fused_case("BiasAdd", "", SEQUENCE, BIAS, SEQUENCE).with_options(
        peer_nodes="s = Add(x0, x2) y0 = Add(s, x1)"
    )
    yield make_fused_case("BiasSplitGelu", "", SEQUENCE, BIAS).with_options(
        peer_nodes="""s = Add(x0, x1) a, b = Split<axis=2, num_outputs=2>(s)
            g = Gelu(b) y0 = Mul(a, g)"""
    )
    weight, bias = make_weight(FEATURES, HIDDEN), make_weight(HIDDEN)
    yield make_fused_case("FusedGemm", "", MATRIX, weight, bias, activation="Relu")
    yield make_fused_case("GemmFastGelu", "", MATRIX, weight, bias).with_options(
        peer_nodes="p = MatMul(x0, x1) y0 = com.microsoft.FastGelu(p, x2)"
    )
    for name in ("FusedMatMul", "TransposeMatMul"):
        yield make_fused_case(name, "", HEADS, HEADS, transB=1, alpha=0.125)
    filters = make_weight(CHANNELS, CHANNELS, 3, 3)
    yield make_fused_case(
        "FusedConv", "", IMAGE, filters, CHANNEL_BIAS, IMAGE, activation="Relu", pads=[1] * 4
    )
    yield make_fused_case(
        "NhwcConv", "", PIXELS, make_weight(CHANNELS, 3, 3, CHANNELS)
    ).with_options(
        peer_nodes=f"x = {TO_PLANAR}(x0) w = {TO_PLANAR}(x1) y = Conv(x, w) y0 = {TO_PIXELS}(y)"
    )


def make_quantized_cases() -> Iterator[Case]:
    pixels, weight = make_bytes(*PIXELS.shape), quantized.WEIGHT
    yield make_fused_case("NhwcMaxPool", "", pixels, kernel_shape=[3, 3], strides=[2, 2])
    filters = make_int8_weight(CHANNELS, CHANNELS, 3, 3), *quantized.WEIGHT_PARAMETERS
    operands = pixels, SCALE, ZERO_POINT, *filters, SCALE, ZERO_POINT
    yield make_fused_case("QLinearConv", "channels last", *operands, channels_last=1).with_options(
        tolerance=1
    )
    yield make_fused_case("DynamicQuantizeMatMul", "", MATRIX, weight, WEIGHT_SCALE).with_options(
        tolerance=1e-3
    )
    operands = quantized.BYTE_MATRIX, weight, SCALE, WEIGHT_SCALE, ZERO_POINT
    yield make_fused_case("MatMulIntegerToFloat", "", *operands)
    weights = [make_int8_weight(1, size, 512) for size in (64, 128)]
    parameters = make_constant([0.001], "float32"), make_constant([0], "int8")
    operands = make_input(STEPS, 1, 64), *weights, *[None] * 5, *parameters * 2
    yield make_fused_case("DynamicQuantizeLSTM", "", *operands, hidden_size=128).with_options(
        tolerance=2e-2
    )


def make_block_quantized_cases() -> Iterator[Case]:
    def make_packed(*shape: int | Scaled) -> Operand:
        return make_weight(*shape, dtype="uint8", low=0, high=256)

    for variant, rows, columns in (("one row", 1, Scaled(32, 1024, 10_240)), ("", ROWS, 256)):
        for bits in (4, 8):
            operands = (
                make_packed(columns, FEATURES // 32, 4 * bits),
                make_weight(columns, FEATURES // 32),
            )
            attributes = {"K": FEATURES, "N": columns, "bits": bits, "block_size": 32}
            name = f"int{bits} {variant}".strip()
            yield make_fused_case(
                "MatMulNBits", name, make_input(rows, FEATURES), *operands, **attributes
            )
    operands = (
        make_packed(2000, FEATURES // 2),
        make_indices(ROWS, high=2000),
        make_weight(2000, FEATURES // 32),
    )
    yield make_fused_case("GatherBlockQuantized", "", *operands, block_size=32, bits=4)


def make_cases() -> Iterator[Case]:
    yield from make_attention_cases()
    yield from make_grouped_attention_cases()
    yield from make_normalization_cases()
    yield from make_layer_cases()
    yield from make_quantized_cases()
    yield from make_block_quantized_cases()

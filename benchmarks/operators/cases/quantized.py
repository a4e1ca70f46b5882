"""Quantized operators, in the default domain and in ONNX Runtime's."""

from collections.abc import Iterator

from benchmarks.operators.case import (
    Case,
    Operand,
    Scaled,
    make_case,
    make_constant,
    make_input,
    make_weight,
)
from benchmarks.operators.cases.operands import CHANNELS, FEATURES, IMAGE, MATRIX, ROWS


def make_bytes(*shape: int | Scaled) -> Operand:
    return make_input(*shape, dtype="uint8", low=0, high=256)


def make_int8_weight(*shape: int) -> Operand:
    """Return 7-bit values, with which ONNX Runtime's kernels do not saturate on any CPU."""
    return make_weight(*shape, dtype="int8", low=-63, high=64)


def make_parameters(scale: float, zero_point: int = 128, dtype: str = "uint8") -> list[Operand]:
    return [make_constant(scale, "float32"), make_constant(zero_point, dtype)]


PARAMETERS, WEIGHT_PARAMETERS = make_parameters(0.03), make_parameters(0.001, 0, "int8")
BYTE_MATRIX, BYTE_IMAGE = make_bytes(ROWS, FEATURES), make_bytes(*IMAGE.shape)
WEIGHT = make_int8_weight(FEATURES, 256)


def make_conversion_cases() -> Iterator[Case]:
    for domain, variant in (("", ""), ("com.microsoft::", "com.microsoft")):
        yield make_case(f"{domain}QuantizeLinear", variant, MATRIX, *PARAMETERS)
        yield make_case(f"{domain}DequantizeLinear", variant, BYTE_MATRIX, *PARAMETERS)
    scales = make_weight(CHANNELS, low=0.02, high=0.04)
    yield make_case("QuantizeLinear", "channels", IMAGE, scales)
    yield make_case("DequantizeLinear", "channels", BYTE_IMAGE, scales)
    block_scales = make_input(ROWS, FEATURES // 32, low=0.02, high=0.04)
    yield from make_case(
        "DequantizeLinear", "blocks", BYTE_MATRIX, block_scales, block_size=32
    ).with_dynamic_twin()
    yield from (
        make_case("DynamicQuantizeLinear", "", MATRIX)
        .with_options(output_count=3)
        .with_dynamic_twin()
    )


def make_requantizing_cases() -> Iterator[Case]:
    matrix, image = [BYTE_MATRIX, *PARAMETERS], [BYTE_IMAGE, *PARAMETERS]
    output = make_parameters(0.1)
    yield make_case("QLinearMatMul", "", *matrix, WEIGHT, *WEIGHT_PARAMETERS, *output)
    for variant, group in (("3x3", 1), ("depthwise", CHANNELS)):
        weight = make_int8_weight(CHANNELS, CHANNELS // group, 3, 3)
        yield make_case(
            "QLinearConv",
            variant,
            *image,
            weight,
            *WEIGHT_PARAMETERS,
            *output,
            group=group,
            pads=[1] * 4,
        )
    operators = {  # name: operands, attributes
        "QGemm": ([*matrix, WEIGHT, *WEIGHT_PARAMETERS, None, *output], {}),
        "QLinearAdd": ([*matrix, *matrix, *output], {}),
        "QLinearMul": ([*matrix, *matrix, *output], {}),
        "QLinearAveragePool": ([*image, *output], {"kernel_shape": [2, 2], "strides": [2, 2]}),
        "QLinearGlobalAveragePool": ([*image, *output], {}),
        "QLinearConcat": ([*output, *image, *image], {"axis": 1}),
        "QLinearLeakyRelu": ([*matrix, *output], {"alpha": 0.1}),
        "QLinearSigmoid": ([*matrix, *make_parameters(1 / 256, 0)], {}),
        "QLinearSoftmax": ([*matrix, *make_parameters(1 / 256, 0)], {"axis": -1, "opset": 13}),
        "QLinearWhere": ([make_input(ROWS, FEATURES, dtype="bool"), *matrix, *matrix, *output], {}),
    }
    for name, (operands, attributes) in operators.items():
        yield make_case(f"com.microsoft::{name}", "", *operands, **attributes)
    yield make_case(
        "com.microsoft::QLinearReduceMean", "", *matrix, *output, axes=[1], keepdims=1
    ).with_options(
        peer_nodes="""x = DequantizeLinear(x0, x1, x2) axes = Constant<value_ints=[1]>()
            y = ReduceMean(x, axes) y0 = QuantizeLinear(y, x3, x4)"""
    )


def make_cases() -> Iterator[Case]:
    yield from make_conversion_cases()
    yield from (case.with_options(tolerance=1) for case in make_requantizing_cases())
    yield make_case("MatMulInteger", "", BYTE_MATRIX, WEIGHT, PARAMETERS[1])
    weight = make_weight(CHANNELS, CHANNELS, 3, 3, dtype="uint8", low=0, high=256)
    yield make_case(
        "ConvInteger", "", BYTE_IMAGE, weight, PARAMETERS[1], PARAMETERS[1], pads=[1] * 4
    )

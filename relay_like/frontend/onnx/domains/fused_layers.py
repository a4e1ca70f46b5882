"""ONNX Runtime's activations, and its convolutions and products with fused operators."""

from collections.abc import Callable, Sequence
from typing import Any

from relay_like import ops
from relay_like.frontend.decompose import arithmetic, movement
from relay_like.frontend.decompose.arithmetic import gelu, multiply_by_scalar
from relay_like.frontend.decompose.values import select_option
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.converters import layers, quantized
from relay_like.ir.expr import Expr

# The parameters of each are in the order alpha, beta, gamma.
_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "": lambda x: x,
    "Clip": arithmetic.clip,
    "Elu": lambda x, alpha=1: arithmetic.elu(x, alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: arithmetic.hard_sigmoid(x, alpha, beta),
    "HardSwish": lambda x, *parameters: arithmetic.hard_swish(x),
    "LeakyRelu": lambda x, alpha=0.01: arithmetic.leaky_relu(x, alpha),
    "Relu": ops.relu,
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: arithmetic.elu(x, alpha, gamma),
    "Sigmoid": ops.sigmoid,
    "Softplus": arithmetic.softplus,
    "Softsign": arithmetic.softsign,
    "Tanh": ops.tanh,
    "ThresholdedRelu": lambda x, alpha=1: arithmetic.thresholded_relu(x, alpha),
}


def _add_bias(x: Expr, bias: Expr | None) -> Expr:
    return x if bias is None else ops.add(x, bias)


def convert_fast_gelu(x: Expr, bias: Expr | None = None) -> Expr:
    return gelu(_add_bias(x, bias), "tanh")


def convert_bias_split_gelu(x: Expr, bias: Expr) -> Expr:
    values, gates = movement.split_evenly(ops.add(x, bias), 2)
    return ops.multiply(values, gelu(gates))


def convert_fused_conv(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    addend: Expr | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **geometry: Any,
) -> Expr:
    y = _add_bias(layers.convert_conv(x, weight, bias, group=group, **geometry), addend)
    return select_option(_ACTIVATIONS, activation, "activation")(y, *activation_params)


def convert_channels_last_conv(
    x: Expr, weight: Expr, bias: Expr | None = None, **attributes: Any
) -> Expr:
    x, weight = (movement.move_axis(operand, -1, 1) for operand in (x, weight))
    return movement.move_axis(convert_fused_conv(x, weight, bias, **attributes), 1, -1)


def convert_channels_last_max_pool(x: Expr, **geometry: Any) -> Expr:
    (y,) = layers.convert_max_pool(movement.move_axis(x, -1, 1), outputs=1, **geometry)
    return movement.move_axis(y, 1, -1)


def convert_fused_gemm(
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    **activation_parameters: float,
) -> Expr:
    y = layers.convert_gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    keywords = {k.removeprefix("activation_"): x for k, x in activation_parameters.items()}
    return select_option(_ACTIVATIONS, activation, "activation")(y, **keywords)


def _transpose_operand(x: Expr, transposes_batch: int, transposes_matrix: int) -> Expr:
    if x.ndim == 1:
        return x
    x = movement.move_axis(x, 0, -2) if transposes_batch else x
    return movement.move_axis(x, -1, -2) if transposes_matrix else x


def convert_fused_matmul(
    a: Expr,
    b: Expr,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Expr:
    a, b = _transpose_operand(a, transBatchA, transA), _transpose_operand(b, transBatchB, transB)
    return multiply_by_scalar(ops.matmul(a, b), alpha)


def convert_matmul_integer_to_float(
    a: Expr,
    b: Expr,
    a_scale: Expr,
    b_scale: Expr,
    a_zero: Expr | None = None,
    b_zero: Expr | None = None,
    bias: Expr | None = None,
) -> Expr:
    accumulator = quantized.convert_matmul_integer(a, b, a_zero, b_zero)
    scale = ops.multiply(a_scale, b_scale)
    return _add_bias(ops.multiply(ops.cast(accumulator, scale.dtype), scale), bias)


def convert_dynamic_quantize_matmul(
    a: Expr, b: Expr, b_scale: Expr, b_zero: Expr | None = None, bias: Expr | None = None
) -> Expr:
    values, a_scale, a_zero = quantized.convert_dynamic_quantize(a)
    return convert_matmul_integer_to_float(values, b, a_scale, b_scale, a_zero, b_zero, bias)


CONVERTERS: dict[str, Converter] = {
    "BiasAdd": lambda x, bias, skip: ops.add(ops.add(x, bias), skip),
    "BiasGelu": lambda x, bias: gelu(ops.add(x, bias)),
    "BiasSplitGelu": convert_bias_split_gelu,
    "DynamicQuantizeMatMul": convert_dynamic_quantize_matmul,
    "FastGelu": convert_fast_gelu,
    "FusedConv": convert_fused_conv,
    "FusedGemm": convert_fused_gemm,
    "FusedMatMul": convert_fused_matmul,
    "Gelu": lambda x: gelu(x),
    "GemmFastGelu": lambda x, weight, bias=None: convert_fast_gelu(ops.matmul(x, weight), bias),
    "MatMulIntegerToFloat": convert_matmul_integer_to_float,
    "NhwcConv": convert_channels_last_conv,
    "NhwcMaxPool": convert_channels_last_max_pool,
    "QuickGelu": lambda x, *, alpha=1.702: arithmetic.swish(x, alpha),
    "TransposeMatMul": convert_fused_matmul,
}

"""Quantized operators, converted as ONNX defines them. Later passes select integer kernels."""

from typing import Any

from relay_like import ops
from relay_like.frontend.decompose.movement import repeat_elements, reshape_per_channel, unsqueeze
from relay_like.frontend.decompose.values import promote_to_float
from relay_like.frontend.onnx.blocks import pack_constant_blocks
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.converters import layers
from relay_like.frontend.onnx.protos import get_dtype_name
from relay_like.ir.expr import Expr
from relay_like.ops.axes import normalize_axis, replace_item
from relay_like.ops.quantized import Extremes


def _broadcast_parameter(parameter: Expr, x: Expr, axis: int, block_size: int = 0) -> Expr:
    """Reshape a per-tensor, per-axis or per-block `parameter` to broadcast against `x`."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    if not block_size:
        return reshape_per_channel(parameter, x.ndim, axis)
    axis = normalize_axis(axis, x.ndim)
    blocks = repeat_elements(parameter, replace_item([1] * x.ndim, axis, block_size))
    return ops.slice_axis(blocks, axis, 0, x.shape[axis])


def _subtract_zero_point(x: Expr, zero_point: Expr | None, axis: int) -> Expr:
    return ops.centre(x, 0 if zero_point is None else _broadcast_parameter(zero_point, x, axis))


def convert_quantize_linear(
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Expr:
    """Quantize to 8- or 16-bit integers."""
    compute_dtype = get_dtype_name(precision) if precision else scale.dtype.replace("int", "float")
    divisor = ops.cast(_broadcast_parameter(scale, x, axis, block_size), compute_dtype)
    real_values = ops.cast(x, compute_dtype)
    if zero_point is None:
        return ops.quantize(
            real_values, divisor, 0, get_dtype_name(output_dtype) if output_dtype else "uint8"
        )
    return ops.quantize(
        real_values,
        divisor,
        _broadcast_parameter(zero_point, x, axis, block_size),
        zero_point.dtype,
    )


def convert_dequantize_linear(
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Expr:
    """Dequantize integers. Constants may also be 2- or 4-bit integers, or 8-bit floats."""
    dtype = get_dtype_name(output_dtype) if output_dtype else scale.dtype
    if block_size > 0 and x.ndim == scale.ndim == (zero_point or x).ndim == 2:
        perm = (0, 1) if normalize_axis(axis, x.ndim) else (1, 0)
        zero_points = zero_point and ops.transpose(zero_point, perm)
        operands = ops.transpose(x, perm), ops.transpose(scale, perm), zero_points
        if matrix := pack_constant_blocks(*operands, block_size):
            return ops.cast(ops.transpose(matrix.dequantize_columns(), perm), dtype)
    factor = promote_to_float(_broadcast_parameter(scale, x, axis, block_size))
    offset = 0 if zero_point is None else _broadcast_parameter(zero_point, x, axis, block_size)
    if x.dtype == "float32":
        real_values: Expr = ops.multiply(ops.subtract(x, offset), factor)
    else:
        real_values = ops.dequantize(x, factor, offset)
    return ops.cast(real_values, dtype)


def convert_dynamic_quantize(x: Expr) -> list[Expr]:
    extremes = Extremes()(x)
    minimum, maximum = (ops.reshape(ops.slice_axis(extremes, 0, k, k + 1), ()) for k in (0, 1))
    low, high = ops.minimum(minimum, 0), ops.maximum(maximum, 0)
    scale = ops.where(ops.equal(low, high), 1, ops.divide(ops.subtract(high, low), 255))
    zero_point = ops.quantize(ops.negative(low), scale)
    return [convert_quantize_linear(x, scale, zero_point), scale, zero_point]


def convert_conv_integer(
    x: Expr, w: Expr, x_zero: Expr | None = None, w_zero: Expr | None = None, **attributes: Any
) -> Expr:
    return layers.convert_conv(
        _subtract_zero_point(x, x_zero, 1), _subtract_zero_point(w, w_zero, 0), **attributes
    )


def _reshape_per_row(parameter: Expr) -> Expr:
    return (
        unsqueeze(parameter, [1])
        if parameter.ndim == 1 and parameter.size != 1
        else _squeeze_scalar(parameter)
    )


def _squeeze_scalar(parameter: Expr) -> Expr:
    return ops.reshape(parameter, ()) if parameter.size == 1 else parameter


def convert_matmul_integer(
    a: Expr, b: Expr, a_zero: Expr | None = None, b_zero: Expr | None = None
) -> Expr:
    a = ops.centre(a, 0 if a_zero is None else _reshape_per_row(a_zero))
    return ops.matmul(a, ops.centre(b, 0 if b_zero is None else _squeeze_scalar(b_zero)))


def _requantize_accumulator(
    accumulator: Expr, a_scale: Expr, b_scale: Expr, scale: Expr, zero_point: Expr
) -> Expr:
    factor = ops.divide(
        ops.multiply(promote_to_float(a_scale), promote_to_float(b_scale)),
        promote_to_float(_squeeze_scalar(scale)),
    )
    scaled = ops.multiply(ops.cast(accumulator, factor.dtype), factor)
    return ops.quantize(scaled, 1, _squeeze_scalar(zero_point), zero_point.dtype)


def convert_qlinear_conv(*inputs: Any, **attributes: Any) -> Expr:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, *bias = inputs
    accumulator = layers.convert_conv(
        _subtract_zero_point(x, x_zero, 1), _subtract_zero_point(w, w_zero, 0), *bias, **attributes
    )
    return _requantize_accumulator(
        accumulator,
        _squeeze_scalar(x_scale),
        _broadcast_parameter(w_scale, accumulator, 1),
        scale,
        zero_point,
    )


def convert_qlinear_matmul(*inputs: Expr) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = inputs
    accumulator = convert_matmul_integer(a, b, a_zero, b_zero)
    return _requantize_accumulator(
        accumulator, _reshape_per_row(a_scale), _squeeze_scalar(b_scale), scale, zero_point
    )


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": convert_conv_integer,
    "DequantizeLinear": convert_dequantize_linear,
    "DynamicQuantizeLinear": convert_dynamic_quantize,
    "MatMulInteger": convert_matmul_integer,
    "QLinearConv": convert_qlinear_conv,
    "QLinearMatMul": convert_qlinear_matmul,
    "QuantizeLinear": convert_quantize_linear,
}

"""The com.microsoft operators that ONNX Runtime's quantizer emits in addition to standard ONNX.

Each is a float operator between a dequantization and a quantization, which passes then fuse.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.arithmetic import Unary, leaky_relu, multiply_by_scalar
from relay_like.frontend.decompose.movement import move_axis
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.converters import layers, reductions
from relay_like.frontend.onnx.converters.quantized import (
    convert_dequantize_linear,
    convert_matmul_integer,
    convert_qlinear_conv,
    convert_quantize_linear,
)
from relay_like.ir.expr import Expr, const


def _make_qlinear_converter(function: Callable[..., Expr], arity: int = 1) -> Converter:
    """Return a converter that dequantizes `arity` operands, applies `function` and quantizes.

    Its inputs are the quantized values, scale and zero point of each operand, followed by the scale
    and zero point of the result.
    """

    def convert_qlinear(*inputs: Any, channels_last: int = 0, **attributes: Any) -> Expr:
        *operands, scale, zero_point = _pad_optional_inputs(inputs, 3 * arity + 2)
        first, *others = _dequantize_operands(operands)
        dequantized = _apply_with_channels_first(
            lambda x: function(x, *others, **attributes), first, channels_last
        )
        return convert_quantize_linear(dequantized, scale, zero_point or const(0, inputs[0].dtype))

    return convert_qlinear


def _apply_with_channels_first(function: Unary, x: Expr, channels_last: int) -> Expr:
    return move_axis(function(move_axis(x, -1, 1)), 1, -1) if channels_last else function(x)


def convert_channels_last_qlinear_conv(
    x: Expr, *inputs: Expr, channels_last: int = 0, group: int = 1, **geometry: Any
) -> Expr:
    return _apply_with_channels_first(
        lambda image: convert_qlinear_conv(image, *inputs, group=group, **geometry),
        x,
        channels_last,
    )


def _pad_optional_inputs(inputs: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    if len(inputs) not in (count - 1, count) or inputs[count - 2] is None:
        raise UserError(
            f"expected {count} inputs, of which only zero points may be omitted, but got "
            f"{sum(x is not None for x in inputs)}"
        )
    return (*inputs, None)[:count]


def _dequantize_operands(inputs: Any) -> list[Expr]:
    if len(inputs) % 3 or any(x is None for x in (*inputs[::3], *inputs[1::3])):
        raise UserError(
            "each operand requires quantized values, a scale and a zero point, but the "
            f"{len(inputs)} operand inputs do not form complete triples"
        )
    return [
        convert_dequantize_linear(*inputs[first : first + 3]) for first in range(0, len(inputs), 3)
    ]


def convert_qlinear_concat(scale: Expr, zero_point: Expr, *inputs: Expr, axis: int) -> Expr:
    return convert_quantize_linear(
        ops.concat(_dequantize_operands(inputs), axis), scale, zero_point
    )


def convert_qlinear_where(condition: Expr, *inputs: Expr) -> Expr:
    result: Expr = _make_qlinear_converter(lambda a, b: ops.where(condition, a, b), 2)(*inputs)
    return result


def convert_qgemm(*inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Expr:
    """Multiply quantized matrices. The result is float32 if the output scale is omitted."""
    if not 6 <= len(inputs) <= 9 or any(x is None for x in inputs[:6]):
        raise UserError(
            "expected 6 to 9 inputs, starting with A and B and the scale and zero point of each, "
            f"but got {sum(x is not None for x in inputs)}"
        )
    a, a_scale, a_zero, b, b_scale, b_zero = inputs[:6]
    bias, scale, zero_point = (*inputs[6:], None, None, None)[:3]
    a, b = ops.transpose(a) if transA else a, ops.transpose(b) if transB else b
    accumulator = convert_matmul_integer(a, b, a_zero, b_zero)
    accumulator = accumulator if bias is None else ops.add(accumulator, bias)
    dequantized = ops.multiply(
        ops.cast(accumulator, "float32"), ops.multiply(multiply_by_scalar(a_scale, alpha), b_scale)
    )
    return dequantized if scale is None else convert_quantize_linear(dequantized, scale, zero_point)


def _convert_softmax(x: Expr, *, opset: int, axis: int = -1) -> Expr:
    result: Expr = reductions.CONVERTERS["Softmax"](x, axis=axis, version=opset)
    return result


CONVERTERS: dict[str, Converter] = {
    "DequantizeLinear": convert_dequantize_linear,
    "QGemm": convert_qgemm,
    "QLinearAdd": _make_qlinear_converter(ops.add, 2),
    "QLinearAveragePool": _make_qlinear_converter(
        partial(layers.convert_average_pool, count_include_pad=0)
    ),
    "QLinearConcat": convert_qlinear_concat,
    "QLinearConv": convert_channels_last_qlinear_conv,
    "QLinearGlobalAveragePool": _make_qlinear_converter(layers.CONVERTERS["GlobalAveragePool"]),
    "QLinearLeakyRelu": _make_qlinear_converter(lambda x, alpha=0.01: leaky_relu(x, alpha)),
    "QLinearMul": _make_qlinear_converter(ops.multiply, 2),
    "QLinearReduceMean": _make_qlinear_converter(
        lambda x, axes, keepdims: ops.mean(x, axes, bool(keepdims))
    ),
    "QLinearSigmoid": _make_qlinear_converter(ops.sigmoid),
    "QLinearSoftmax": _make_qlinear_converter(_convert_softmax),
    "QLinearWhere": convert_qlinear_where,
    "QuantizeLinear": convert_quantize_linear,
}

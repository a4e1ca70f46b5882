"""Run convolutions and matmuls of 8-bit operands on the quantized values, accumulating in int32.

    sum (x - a)(w - b)  =  sum x w  -  a sum (w - b)  -  b sum x

The second term is a bias. The third needs a pass over the data, unless w - b fits in int8.
"""

from dataclasses import dataclass, replace

import numpy as np

from relay_like import ops
from relay_like.interpreter import fold
from relay_like.ir.expr import Call, Constant, Expr, Module, const
from relay_like.ops.axes import replace_item
from relay_like.ops.nn import Conv, Matmul
from relay_like.ops.quantized import BYTE_DTYPES, Center, Dequantize, Recode, get_quantized_range
from relay_like.passes.precision.quantized_values import (
    MAX_ACCUMULATOR,
    MAX_PRODUCT_TERM,
    Arithmetic,
    is_quantized,
    is_representable,
)
from relay_like.passes.rejection import Rejection
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import (
    apply_views,
    expand_to_rank,
    fold_if_constant,
    get_scalar_value,
    match_op,
    remove_broadcast,
    split_views,
)
from tir import sizes


@dataclass(frozen=True)
class _QuantizedOperand:
    """The quantized values of an operand, with their zero point and optional scale.

    `zero_point` and `scale` have the operand's rank, and extent 1 along the reduction axes.
    """

    values: Expr
    zero_point: Expr
    scale: Expr | None

    def convert_dtype(self, dtype: str) -> _QuantizedOperand:
        """Return this operand with its values and zero point shifted into the range of `dtype`."""
        offset = get_quantized_range(dtype)[0] - get_quantized_range(self.values.dtype)[0]
        if not offset:
            return self
        quantized, zero_point = Recode(dtype, offset)(self.values), ops.add(self.zero_point, offset)
        return _QuantizedOperand(
            fold_if_constant(quantized), fold_if_constant(zero_point), self.scale
        )


def convert_anchors_to_integer(mod: Module, arithmetic: Arithmetic) -> Module:
    """Return `mod` with eligible anchors reading `arithmetic.quantized_dtype` and int8 operands."""

    def convert_anchor(call: Call, context: RewriteContext) -> Expr | None:
        if not isinstance(call.op, Conv | Matmul):
            return None
        if isinstance(operands := _match_quantized_operands(call), Rejection):
            return None
        data = operands[0].convert_dtype(arithmetic.quantized_dtype)
        weight = _convert_to_int8(operands[1])
        if isinstance(call.op, Conv):
            accumulator = _build_integer_conv(call.op, data, weight)
        else:
            accumulator = _build_integer_matmul(data, weight)
        if data.scale is None or weight.scale is None:
            return accumulator
        scale = ops.multiply(
            _broadcast_to_result(call, data.scale), _broadcast_to_result(call, weight.scale)
        )
        return ops.multiply(ops.cast(accumulator, "float32"), scale)

    return rewrite_graph(mod, convert_anchor) if is_quantized(mod) else mod


def find_integer_rejection(anchor: Call) -> Rejection | None:
    """Return the reason that `anchor` cannot run on integers, or None if it can."""
    result = _match_quantized_operands(anchor)
    return result if isinstance(result, Rejection) else None


def _get_reduction_axes(anchor: Call) -> tuple[list[int], list[int]]:
    """Return the data and weight axes of `anchor` along which quantization must be uniform."""
    data, weight = (list(range(arg.ndim)) for arg in anchor.args)
    if isinstance(anchor.op, Conv):
        return data, weight[:-1] if anchor.op.channels_last else weight[1:]
    return data[-1:], weight[-2:-1]


def _match_quantized_operands(
    anchor: Call,
) -> tuple[_QuantizedOperand, _QuantizedOperand] | Rejection:
    """Return the quantized data and weight of `anchor`, or the reason that it must use floats."""
    if anchor.is_constant or not all(x.size for x in (anchor, *anchor.args)):
        return Rejection("the layer is constant, or has an empty operand or result")
    data_axes, weight_axes = _get_reduction_axes(anchor)
    data = _match_quantized_operand(anchor.args[0], "input", data_axes)
    if isinstance(data, Rejection):
        return data
    weight = _match_quantized_operand(anchor.args[1], "weight", weight_axes)
    if isinstance(weight, Rejection):
        return weight
    if (data.scale is None) != (weight.scale is None):
        return Rejection("only one operand has a scale")
    term_count = sizes.get_max(sizes.compute_product(weight.values.shape[k] for k in weight_axes))
    if data.scale is not None and term_count * MAX_PRODUCT_TERM > MAX_ACCUMULATOR:
        magnitudes = fold(ops.absolute(ops.centre(weight.values, weight.zero_point)))
        if (
            magnitudes is None
            or 255 * int(magnitudes.sum(tuple(weight_axes), np.int64).max()) > MAX_ACCUMULATOR
        ):
            return Rejection(f"the reduction over {term_count} terms could overflow int32")
    return data, weight


def _match_quantized_operand(
    operand: Expr, role: str, reduction_axes: list[int]
) -> _QuantizedOperand | Rejection:
    """Match `operand` as 8-bit values whose quantization is uniform along `reduction_axes`.

    `role` names the operand in a rejection.
    """
    base, views = split_views(operand)
    if not (match_op(base, Dequantize) or match_op(base, Center)):
        return Rejection(f"the {role} is not quantized")
    quantized, *parameters = base.args
    if quantized.dtype not in BYTE_DTYPES:
        return Rejection(f"the {role} is quantized to {quantized.dtype}, not to 8 bits")
    if base.dtype not in ("float32", "int32"):
        return Rejection(f"the {role} is dequantized to {base.dtype}, not to float32")

    def apply_operand_views(x: Expr) -> Expr:
        return fold_if_constant(apply_views(ops.broadcast_to(x, base.shape), views))

    def broadcast_parameter(parameter: Expr) -> Expr:
        if parameter.size == 1:
            return fold_if_constant(ops.reshape(parameter, (1,) * operand.ndim))
        expanded = apply_operand_views(parameter)
        if not isinstance(expanded, Constant):
            return expanded if views else expand_to_rank(parameter, operand.ndim)
        value = remove_broadcast(expanded.value)
        first = value[tuple(slice(1 if k in reduction_axes else None) for k in range(value.ndim))]
        return Constant(first if (first == value).all() else value)

    *scale, zero_point = parameters = [broadcast_parameter(parameter) for parameter in parameters]
    if any(parameter.shape[axis] != 1 for parameter in parameters for axis in reduction_axes):
        return Rejection(f"the {role} has a scale or zero point that varies along a reduction axis")
    if not is_representable(get_scalar_value(zero_point) or 0, quantized.dtype):
        return Rejection(f"the {role} has a zero point outside the range of {quantized.dtype}")
    return _QuantizedOperand(
        apply_operand_views(quantized), zero_point, scale[0] if scale else None
    )


def _convert_to_int8(weight: _QuantizedOperand) -> _QuantizedOperand:
    """Convert `weight` to int8, subtracting its zero point if the results fit."""
    quantized, zero_point = weight.values, weight.zero_point
    if (
        isinstance(quantized, Constant)
        and isinstance(zero_point, Constant)
        and zero_point.value.any()
    ):
        centered = quantized.value - zero_point.value
        if centered.min() >= -128 and centered.max() <= 127:
            return _QuantizedOperand(
                Constant(centered.astype("int8")), const(0, "int32"), weight.scale
            )
    return weight.convert_dtype("int8")


def _broadcast_to_result(anchor: Call, parameter: Expr) -> Expr:
    """Reshape the scale or zero point `parameter` to broadcast against the result of `anchor`."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    if not isinstance(anchor.op, Conv):
        return parameter
    trailing_rank = 0 if anchor.op.channels_last else anchor.ndim - 2
    return ops.reshape(parameter, (parameter.size, *(1,) * trailing_rank))


def _subtract_data_zero_point(
    anchor: Call, accumulator: Expr, data: _QuantizedOperand, weight: _QuantizedOperand
) -> Expr:
    if get_scalar_value(data.zero_point) == 0:
        return accumulator
    axes = tuple(_get_reduction_axes(anchor)[1])
    weight_sums = ops.reduce_sum(ops.centre(weight.values, weight.zero_point), axes, keepdims=True)
    negated_sums = fold_if_constant(ops.negative(_broadcast_to_result(anchor, weight_sums)))
    return ops.add(
        accumulator, ops.multiply(_broadcast_to_result(anchor, data.zero_point), negated_sums)
    )


def _build_integer_matmul(data: _QuantizedOperand, weight: _QuantizedOperand) -> Expr:
    zero_point = get_scalar_value(data.zero_point)
    anchor = Matmul("int32", int(zero_point or 0))(data.values, weight.values)
    accumulator: Expr = anchor
    if get_scalar_value(weight.zero_point) != 0:
        row_sums = ops.reduce_sum(ops.cast(data.values, "int32"), -1, keepdims=True)
        row_sums = ops.broadcast_to(row_sums, anchor.shape)
        accumulator = ops.subtract(
            accumulator, ops.multiply(row_sums, _broadcast_to_result(anchor, weight.zero_point))
        )
    return _subtract_data_zero_point(anchor, accumulator, data, weight)


def _build_integer_conv(op: Conv, data: _QuantizedOperand, weight: _QuantizedOperand) -> Expr:
    quantized, zero_point = data.values, get_scalar_value(data.zero_point)
    op = replace(op, accumulator_dtype="int32", pad_value=int(zero_point or 0))
    if zero_point is None and any(map(any, op.pads)):
        quantized, op = _pad_with_zero_point(op, data), replace(op, pads=((0, 0),) * len(op.pads))
    anchor = op(quantized, weight.values)
    accumulator: Expr = anchor
    if get_scalar_value(weight.zero_point) != 0:
        filter_axis, channel_axis = (quantized.ndim - 1,) * 2 if op.channels_last else (0, 1)
        window_sums: Expr = op(
            quantized,
            const(
                np.ones(replace_item(weight.values.static_shape, filter_axis, op.groups), "int8")
            ),
        )
        if 1 < op.groups < (channel_count := op.get_channel_count(anchor.type)):
            window_sums = ops.take(
                window_sums,
                const(np.arange(channel_count) // (channel_count // op.groups)),
                channel_axis,
            )
        accumulator = ops.subtract(
            accumulator, ops.multiply(window_sums, _broadcast_to_result(anchor, weight.zero_point))
        )
    return _subtract_data_zero_point(anchor, accumulator, data, weight)


def _pad_with_zero_point(op: Conv, data: _QuantizedOperand) -> Expr:
    """Pad `data` by `op.pads` explicitly, for a zero point that is known only at run time."""
    quantized, no_padding = data.values, (0, 0)
    pads = (
        (no_padding, *op.pads, no_padding)
        if op.channels_last
        else (no_padding, no_padding, *op.pads)
    )
    mask_shape = [n if any(pair) else 1 for n, pair in zip(quantized.shape, pads, strict=True)]
    interior_mask = fold_if_constant(ops.pad(ops.broadcast_to(const(True), mask_shape), pads))
    pad_value = ops.cast(data.zero_point, quantized.dtype)
    return ops.where(interior_mask, ops.pad(quantized, pads), pad_value)

"""Keep tensors quantized: dequantize as late as possible, and quantize as early as possible.

Max pools, concats, pads and views then operate on 8-bit values, and a ReLU folds into saturation.
"""

from dataclasses import replace

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Call, Expr, Module, const, replace_args
from relay_like.ops.movement import Pad
from relay_like.ops.quantized import BYTE_DTYPES, Center, Dequantize, Quantize, get_quantized_range
from relay_like.ops.reductions import Reduce
from relay_like.passes.precision.quantized_values import (
    MAX_ACCUMULATOR,
    MAX_DEPTH,
    get_selected_operands,
    hoist_conversion,
    is_quantized,
    is_representable,
)
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import fold_if_constant, get_scalar_value, is_function, match_op
from tir import sizes


def propagate_quantization(mod: Module) -> Module:
    """Return `mod` with `Dequantize` sunk and `Quantize` hoisted past data movement."""
    if not is_quantized(mod):
        return mod
    mod = rewrite_graph(mod, _fold_constant_operands)
    mod = rewrite_graph(mod, _sink_dequantize, _sum_quantized_values, _hoist_quantize)
    return rewrite_graph(mod, _fold_clip_into_quantize)


def _fold_constant_operands(call: Call, context: RewriteContext) -> Expr | None:
    """Constant-fold the operands of a conversion, except for weights, which must stay quantized."""
    if call.is_constant or not isinstance(call.op, Quantize | Dequantize | Center):
        return None
    return replace_args(call, map(fold_if_constant, call.args))


def _get_per_tensor_params(
    node: Expr, op_type: type[Quantize | Dequantize]
) -> tuple[float, int] | None:
    """Return the scalar scale and zero point of `node`, an `op_type` between 8 bits and float32.

    Return None for any other node, or if the scale is not positive.
    """
    if not match_op(node, op_type) or node.is_constant or node.args[0].shape != node.shape:
        return None
    x, *parameters = node.args
    scale, zero_point = map(get_scalar_value, parameters)
    quantized, real = (node, x) if op_type is Quantize else (x, node)
    if (
        quantized.dtype not in BYTE_DTYPES
        or real.dtype != "float32"
        or scale is None
        or zero_point is None
    ):
        return None
    return (
        (scale, int(zero_point))
        if 1e-30 < scale < 1e30 and is_representable(zero_point, quantized.dtype)
        else None
    )


def _sink_dequantize(call: Call, context: RewriteContext) -> Expr | None:
    operands, op = get_selected_operands(call), call.op
    quantizations = {_get_per_tensor_params(operand, Dequantize) for operand in operands}
    if len(quantizations) != 1 or not (quantization := quantizations.pop()):
        return None
    quantized = [operand.args[0] for operand in operands]
    if len({x.dtype for x in quantized}) > 1 or (isinstance(op, Pad) and op.value != 0):
        return None
    op = replace(op, value=quantization[1]) if isinstance(op, Pad) else op
    return ops.dequantize(op(*quantized, *call.args[len(operands) :]), *quantization)


def _sum_quantized_values(call: Call, context: RewriteContext) -> Expr | None:
    """Sum before dequantizing: an integer sum is order-independent, so equal on every CPU."""
    if not (isinstance(call.op, Reduce) and call.op.combine == "add"):
        return None
    (x,) = call.args
    term_count = sizes.compute_product(x.shape[axis] for axis in call.op.axes)
    if (
        not (quantization := _get_per_tensor_params(x, Dequantize))
        or 255 * sizes.get_max(term_count) > MAX_ACCUMULATOR
    ):
        return None
    return ops.dequantize(call.op(ops.centre(x.args[0], quantization[1])), quantization[0])


def _hoist_quantize(call: Call, context: RewriteContext) -> Expr | None:
    if not (quantization := _get_per_tensor_params(call, Quantize)):
        return None
    assert isinstance(call.op, Quantize)
    saturates = (call.op.low, call.op.high) != get_quantized_range(call.dtype)

    def quantize_operand(x: Expr) -> Expr:
        if (
            _get_per_tensor_params(x, Dequantize) == quantization
            and x.args[0].dtype == call.dtype
            and not saturates
        ):
            return x.args[0]
        return call.op(x, const(quantization[0], "float32"), const(quantization[1], "int32"))

    return hoist_conversion(call.args[0], quantize_operand, context)


def _fold_clip_into_quantize(call: Call, context: RewriteContext) -> Expr | None:
    if not (
        isinstance(call.op, Quantize) and (quantization := _get_per_tensor_params(call, Quantize))
    ):
        return None
    x, op = call.args[0], call.op
    for _ in range(MAX_DEPTH):
        if not (
            is_function(x, "max", "min") and context.has_single_use(x) and x.args[1].is_constant
        ):
            break
        limit = get_scalar_value(fold_if_constant(x.args[1]))
        if limit is None or np.isnan(limit) or x.args[0].shape != x.shape:
            break
        with np.errstate(over="ignore"):
            quantized_limit = (
                np.rint(np.float32(limit) / np.float32(quantization[0])) + quantization[1]
            )
        bound = int(np.clip(quantized_limit, op.low, op.high))
        op = replace(op, low=bound) if is_function(x, "max") else replace(op, high=bound)
        x = x.args[0]
    return None if x is call.args[0] else op(x, *call.args[1:])

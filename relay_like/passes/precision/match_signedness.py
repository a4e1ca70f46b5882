"""Store activations in the signedness that the target's dot-product instruction requires.

Each `Quantize` produces that dtype, and is followed by a `Recode` to the model's dtype. Each
`Recode` is sunk until it folds into a zero point, so `Recode` calls remain only at the model's
boundaries.
"""

from dataclasses import replace

from relay_like import ops
from relay_like.ir.expr import Call, Expr, Module
from relay_like.ops.movement import Pad
from relay_like.ops.quantized import (
    BYTE_DTYPES,
    Center,
    Dequantize,
    Quantize,
    Recode,
    get_quantized_range,
)
from relay_like.passes.precision.quantized_values import (
    Arithmetic,
    get_selected_operands,
    is_quantized,
    is_representable,
)
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import get_scalar_value, match_op


def match_signedness(mod: Module, arithmetic: Arithmetic) -> Module:
    """Return `mod` with its 8-bit activations quantized to `arithmetic.quantized_dtype`."""

    def convert_quantize_dtype(call: Call, context: RewriteContext) -> Expr | None:
        op, dtype = call.op, arithmetic.quantized_dtype
        if not isinstance(op, Quantize) or op.dtype not in BYTE_DTYPES or op.dtype == dtype:
            return None
        if call.is_constant:
            return None
        x, scale, zero_point = call.args
        # After a ReLU, map real zero to the unsigned value 0, which kernels can skip.
        is_rectified = dtype == "uint8" and get_scalar_value(zero_point) == op.low
        offset = (
            -op.low
            if is_rectified
            else get_quantized_range(dtype)[0] - get_quantized_range(op.dtype)[0]
        )
        quantized = Quantize(dtype, op.low + offset, op.high + offset)(
            x, scale, ops.add(zero_point, offset)
        )
        return Recode(op.dtype, -offset)(quantized)

    return (
        rewrite_graph(mod, convert_quantize_dtype, _sink_recode, _fold_recode_into_zero_point)
        if is_quantized(mod)
        else mod
    )


def _sink_recode(call: Call, context: RewriteContext) -> Expr | None:
    operands, op = get_selected_operands(call), call.op
    recodes = {match_op(operand, Recode) for operand in operands}
    if len(recodes) != 1 or not (recode := recodes.pop()):
        return None
    if isinstance(op, Pad):
        op = replace(op, value=op.value - recode.offset)
        if not is_representable(op.value, operands[0].args[0].dtype):
            return None
    return recode(op(*(operand.args[0] for operand in operands), *call.args[len(operands) :]))


def _fold_recode_into_zero_point(call: Call, context: RewriteContext) -> Expr | None:
    if not (
        isinstance(call.op, Dequantize | Center) and (recode := match_op(call.args[0], Recode))
    ):
        return None
    quantized, zero_point = call.args[0].args[0], call.args[-1]
    zero_point_value = get_scalar_value(zero_point)
    fits = zero_point_value is not None and is_representable(
        zero_point_value - recode.offset, quantized.dtype
    )
    if abs(recode.offset) != 128 and not fits:
        return None  # The zero point is the pad value, so it must be representable.
    return call.op(quantized, *call.args[1:-1], ops.add(zero_point, -recode.offset))

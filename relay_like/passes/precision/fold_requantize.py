"""Reduce the epilogues that end in `Quantize` to an integer bias and a per-channel multiplier.

The output scale is folded into the preceding constants, as in ONNX Runtime's integer kernels.
Outside an anchor's epilogue, `Quantize` keeps its exact division.
"""

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Array, Call, Constant, Expr, Module, const
from relay_like.ops.elementwise import Cast
from relay_like.ops.nn import Conv, Matmul
from relay_like.ops.quantized import Dequantize, Quantize
from relay_like.passes.precision.quantized_values import (
    MAX_ACCUMULATOR,
    MAX_DEPTH,
    MAX_PRODUCT_TERM,
    is_quantized,
)
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import get_scalar_value, is_function, match_constant_operand, match_op
from tir import sizes


def fold_requantize(mod: Module) -> Module:
    """Return `mod` with biases and output scales folded into its anchors' epilogues."""
    if not is_quantized(mod):
        return mod
    with np.errstate(all="ignore"):
        return rewrite_graph(mod, _merge_biases, _fold_integer_bias, _fold_output_scale)


def _add_bias(accumulator: Expr, bias: Array) -> Expr:
    if (biased := match_constant_operand(accumulator, "add")) and biased[1].size in (1, bias.size):
        return ops.add(biased[0], Constant(np.asarray(biased[1].value + bias)))
    return ops.add(accumulator, Constant(bias))


def _merge_biases(call: Call, context: RewriteContext) -> Expr | None:
    if not (
        (biased := match_constant_operand(call, "add"))
        and (inner := match_constant_operand(biased[0], "add"))
    ):
        return None
    is_accumulator = call.dtype == "int32" and _find_anchor(inner[0])
    if context.has_single_use(biased[0]) and (
        is_accumulator or _match_scaled_accumulator(inner[0], context)
    ):
        return _add_bias(biased[0], biased[1].value)
    return None


def _find_anchor(accumulator: Expr) -> Expr | None:
    """Return the convolution or matmul that computes `accumulator`, skipping int32 offsets."""
    for _ in range(MAX_DEPTH):
        if is_function(accumulator, "add", "sub") and accumulator.dtype == "int32":
            accumulator = accumulator.args[0]
    return accumulator if match_op(accumulator, Conv) or match_op(accumulator, Matmul) else None


def _match_scaled_accumulator(x: Expr, context: RewriteContext) -> tuple[Expr, Array] | None:
    """Return (accumulator, scale) if `x` is their product and has a single consumer."""
    real, scale = match_constant_operand(x, "mul") or (x, const(1.0))
    is_single_use = context.has_single_use(x) and context.has_single_use(real)
    if (
        is_single_use
        and match_op(real, Cast)
        and real.args[0].dtype == "int32"
        and _find_anchor(real.args[0])
    ):
        return (real.args[0], scale.value) if real.dtype == "float32" else None
    return None


def _fold_integer_bias(call: Call, context: RewriteContext) -> Expr | None:
    """Add the bias to the int32 accumulator, if it is an integer multiple of the scale.

    Quantizers round biases to such multiples.
    """
    if not (
        (biased := match_constant_operand(call, "add"))
        and (scaled := _match_scaled_accumulator(biased[0], context))
    ):
        return None
    (accumulator, scale), anchor = scaled, _find_anchor(scaled[0])
    assert anchor is not None
    weight, op = anchor.args[1], match_op(anchor, Conv)
    term_count = weight.size // op.get_channel_count(anchor.type) if op else weight.shape[-2]
    scaled_bias = biased[1].value.astype(np.float64) / scale
    integer_bias = np.rint(scaled_bias)
    is_integral = np.abs(scaled_bias - integer_bias) <= 3e-7 * np.abs(integer_bias)
    fits = np.abs(integer_bias) + sizes.get_max(term_count) * MAX_PRODUCT_TERM <= MAX_ACCUMULATOR
    if not ((is_integral & fits).all() and context.has_single_use(accumulator)):
        return None
    accumulator = _add_bias(accumulator, np.asarray(integer_bias, np.int32))
    return ops.multiply(ops.cast(accumulator, "float32"), Constant(scale))


def _fold_output_scale(call: Call, context: RewriteContext) -> Expr | None:
    if not isinstance(call.op, Quantize):
        return None
    x, scale, zero_point = call.args
    if not isinstance(scale, Constant) or x.dtype != "float32" or x.shape != call.shape:
        return None
    if get_scalar_value(scale) == 1 or not ((scale.value > 1e-20) & (scale.value < 1e20)).all():
        return None
    scaled = _fold_divisor(x, scale, context, MAX_DEPTH)
    return None if scaled is None else call.op(scaled, const(1.0), zero_point)


def _fold_divisor(x: Expr, divisor: Constant, context: RewriteContext, depth: int) -> Expr | None:
    """Return `x / divisor` with the division folded into constants, or None.

    `x` must be an anchor's result, followed by at most `depth` levels of scales and additions.
    """
    if not (depth and context.has_single_use(x)):
        return None
    if scaled := _match_scaled_accumulator(x, context):
        factor = ops.divide(Constant(scaled[1]), divisor)
        return ops.multiply(ops.cast(scaled[0], "float32"), factor)
    if _find_anchor(x):
        return ops.multiply(x, ops.divide(1, divisor))  # A later pass folds this into the weights.
    if match_op(x, Dequantize):
        return _requantize_in_float(x, divisor, context, depth)
    if is_function(x, "add"):
        # If both addends are anchors, the second runs last and fuses the add, so the first one's
        # result stays 8-bit.
        for other, fused in (x.args, x.args[::-1]):
            if (quotient := _fold_divisor(fused, divisor, context, depth - 1)) is not None:
                return ops.add(_divide_addend(other, divisor), quotient)
    return None


def _divide_addend(x: Expr, divisor: Constant) -> Expr:
    if match_op(x, Dequantize) and isinstance(x.args[1], Constant):
        return ops.dequantize(x.args[0], ops.divide(x.args[1], divisor), x.args[2])
    return ops.divide(x, divisor) if x.is_constant else ops.multiply(x, ops.divide(1, divisor))


def _requantize_in_float(
    x: Expr, divisor: Constant, context: RewriteContext, depth: int
) -> Expr | None:
    """Compute a quantize-dequantize pair `x`, divided by `divisor`, without an integer cast.

    Such pairs precede residual additions.
    """
    quantized, scale, zero_point = x.args
    op = match_op(quantized, Quantize)
    if not (op and context.has_single_use(quantized) and isinstance(scale, Constant)):
        return None
    scaled, inner_scale, inner_zero_point = quantized.args
    if (
        get_scalar_value(inner_scale) != 1
        or (offset := get_scalar_value(zero_point)) is None
        or get_scalar_value(inner_zero_point) != offset
    ):
        return None
    if _fold_divisor(scaled, divisor, context, depth - 1) is None:
        return None
    rounded = ops.clip(ops.rint(scaled), op.low - offset, op.high - offset)
    return ops.multiply(rounded, ops.divide(scale, divisor))

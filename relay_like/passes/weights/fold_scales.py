"""Fold constant scales into the preceding weights, and merge biases. This eliminates batch norm.

Only calls that directly follow a convolution or matmul are folded, and only if the intermediate
values have no other consumer. Scales are never folded into a following layer, whose zero padding
would change the result.
"""

from functools import cache

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Array, Call, Constant, Expr, Module
from relay_like.ops.nn import Conv, Matmul
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import match_constant_operand, match_op

_SCALE_FUNCTIONS = {"mul": np.multiply, "div": np.divide}


def fold_scales(mod: Module) -> Module:
    """Return `mod` with per-channel scales folded into weights, and consecutive biases merged."""

    @cache  # Unrolled loop iterations share their weights and factors.
    def scale_constant(x: Constant, function: str, factors: bytes) -> Constant | None:
        value = _SCALE_FUNCTIONS[function](x.value, np.frombuffer(factors, x.dtype))
        return Constant(value) if _is_finite(value) else None

    def fold_scale(call: Call, context: RewriteContext) -> Expr | None:
        for function in _SCALE_FUNCTIONS:
            matched = match_constant_operand(call, function)
            if not (matched and matched[1].size in (1, *matched[1].shape[-1:])):
                continue
            if not (_is_finite(matched[1].value) and (layer := _match_layer(matched[0], context))):
                continue
            (anchor, weight, bias), factors = layer, matched[1].value.tobytes()
            if (new_weight := scale_constant(weight, function, factors)) is None:
                continue
            result = anchor.op(anchor.args[0], new_weight)
            if bias is None:
                return result
            if (new_bias := scale_constant(bias, function, factors)) is not None:
                return ops.add(result, new_bias)
        return None

    with np.errstate(all="ignore"):
        return rewrite_graph(mod, fold_scale, _merge_biases)


def _merge_biases(call: Call, context: RewriteContext) -> Expr | None:
    if (matched := match_constant_operand(call, "add")) and (
        layer := _match_layer(matched[0], context)
    ):
        anchor, _, bias = layer
        if bias is not None:
            merged_bias = np.asarray(bias.value + matched[1].value)
            if merged_bias.size <= max(bias.size, matched[1].size) and _is_finite(merged_bias):
                return ops.add(anchor, Constant(merged_bias))
    return None


def _match_layer(
    node: Expr, context: RewriteContext
) -> tuple[Call, Constant, Constant | None] | None:
    """Return (anchor, weight, bias) if `node` is a single-use anchor with an optional bias."""
    anchor, bias = match_constant_operand(node, "add") or (node, None)
    conv = match_op(anchor, Conv)
    if not (
        isinstance(anchor, Call) and (match_op(anchor, Matmul) or (conv and conv.channels_last))
    ):
        return None
    weight = anchor.args[1]
    is_single_use = context.has_single_use(node) and context.has_single_use(anchor)
    if is_single_use and isinstance(weight, Constant) and weight.value.dtype.kind == "f":
        return anchor, weight, bias
    return None


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())

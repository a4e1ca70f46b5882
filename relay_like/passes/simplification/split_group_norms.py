"""Decompose group norms with few channels per group, so that they use full vectors.

In channels-last layout, a group is a short run in each pixel. Reducing over the pixels first, and
over each group's channels second, lets every long loop vectorize across all channels.

An instance norm over a dynamic number of pixels is decomposed too. Its kernels then stream whole
pixels, where a single kernel would read a column of channels three times.
"""

from collections.abc import Callable

from relay_like import ops
from relay_like.ir.expr import Call, Expr, Module
from relay_like.ops.reductions import LayerNorm
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import make_reshape
from tir import sizes

MIN_UNSPLIT_GROUP_WIDTH = 32


def split_group_norms(mod: Module) -> Module:
    """Decompose the group norms in `mod` with narrow groups, and the dynamic instance norms."""
    return rewrite_graph(mod, _split_group_norm, _split_instance_norm)


def _split_instance_norm(call: Call, context: RewriteContext) -> Expr | None:
    op = call.op
    if not isinstance(op, LayerNorm) or call.dtype != "float32" or call.ndim - 1 in op.axes:
        return None
    if sizes.is_static(call.shape[axis] for axis in op.axes) or call.shape[-1] == 1:
        return None
    return _normalize(call.args[0], op.epsilon, lambda x: ops.mean(x, op.axes, keepdims=True))


def _normalize(
    x: Expr,
    epsilon: float,
    compute_mean: Callable[[Expr], Expr],
    broadcast: Callable[[Expr], Expr] = lambda values: values,
) -> Expr:
    mean = broadcast(compute_mean(x))
    # Use mean - x: x - mean would be merged with the subtraction below, and stored.
    deviation = ops.subtract(mean, x)
    variance = compute_mean(ops.multiply(deviation, deviation))
    scale = broadcast(ops.divide(1, ops.sqrt(ops.add(variance, epsilon))))
    return ops.multiply(ops.subtract(x, mean), scale)


def _split_group_norm(call: Call, context: RewriteContext) -> Expr | None:
    op, last_axis = call.op, call.ndim - 1
    if not (isinstance(op, LayerNorm) and len(op.axes) > 1 and call.dtype == "float32"):
        return None
    if (
        op.axes[-1] != last_axis
        or last_axis - 1 in op.axes
        or not (isinstance(call.shape[-1], int) and 0 < call.shape[-1] < MIN_UNSPLIT_GROUP_WIDTH)
    ):
        return None
    *outer_shape, group_count, group_width = call.shape
    element_count = sizes.compute_product(call.shape[axis] for axis in op.axes)
    x = make_reshape(call.args[0], (*outer_shape, group_count * group_width))

    def compute_group_mean(values: Expr) -> Expr:
        channel_sums = ops.reduce_sum(values, op.axes[:-1], keepdims=True)
        by_group = ops.reshape(channel_sums, (*channel_sums.shape[:-1], group_count, group_width))
        return ops.divide(ops.reduce_sum(by_group, -1, keepdims=True), element_count)

    def broadcast_to_channels(values: Expr) -> Expr:
        expanded = ops.broadcast_to(values, (*values.shape[:-1], group_width))
        return ops.reshape(expanded, (*values.shape[:-2], group_count * group_width))

    normalized = _normalize(x, op.epsilon, compute_group_mean, broadcast_to_channels)
    return make_reshape(normalized, call.shape)

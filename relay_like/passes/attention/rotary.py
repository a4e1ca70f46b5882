"""Restate a rotary position embedding as one element-wise kernel over views of its input."""

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Call, Expr, Module, const
from relay_like.ops.movement import Concat
from relay_like.ops.views import Slice
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import is_function, make_reshape, match_commutative, match_op


def fuse_rotations(mod: Module) -> Module:
    """Rewrite y + concat(-x[h:], x[:h]) * s with a reversed view of x, which needs no copy."""
    return rewrite_graph(mod, _fuse_rotation)


def _fuse_rotation(call: Call, context: RewriteContext) -> Expr | None:
    for direct, rotated in match_commutative(call, "add"):
        for swapped, sine in match_commutative(rotated, "mul"):
            x = _match_swapped_halves(swapped)
            if x is None or x.shape != call.shape or not is_function(direct, "mul"):
                continue
            if all(map(context.has_single_use, (direct, rotated, swapped))):
                signs = const(np.array([[-1], [1]], call.dtype))
                partners = ops.slice_axis(_split_halves(x), -2, None, None, -1)
                result = ops.add(
                    ops.multiply(*map(_split_halves, direct.args)),
                    ops.multiply(partners, ops.multiply(_split_halves(sine), signs)),
                )
                return make_reshape(result, call.shape)
    return None


def _split_halves(x: Expr) -> Expr:
    """Split the last axis of `x` into two halves. A broadcast axis becomes two such axes."""
    *batch, size = x.shape or (1,)
    return make_reshape(x, (*batch, 1, 1) if size == 1 else (*batch, 2, size // 2))


def _match_swapped_halves(node: Expr) -> Expr | None:
    """Return x if `node` is concat(-x[..., h:], x[..., :h]), where x has 2 * h columns."""
    if match_op(node, Concat) != Concat(node.ndim - 1) or len(node.args) != 2:
        return None
    negated, low = node.args
    if not (is_function(negated, "neg") and (op := match_op(low, Slice)) and op.steps[-1] == 1):
        return None
    high, half = negated.args[0], low.shape[-1]
    expected = Slice((*op.starts[:-1], op.starts[-1] + half), op.steps, op.shape)
    if match_op(high, Slice) != expected or high.args != low.args or not isinstance(half, int):
        return None
    source = low.args[0]
    return source if source.shape == node.shape else Slice(op.starts, op.steps, node.shape)(source)

"""Replace constant expressions and empty tensors with their values."""

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Call, Constant, Expr, Module, replace_args
from relay_like.passes.rewrite import RewriteContext, fold_call, rewrite_graph


def fold_constants(mod: Module) -> Module:
    """Return `mod` with its constant and empty calls evaluated."""
    return rewrite_graph(mod, _fold_constant_call)


def _fold_constant_call(call: Call, context: RewriteContext) -> Expr:
    if call.size == 0:
        return _make_empty_constant(call)
    return fold_call(
        replace_args(call, (arg if arg.size else _make_empty_constant(arg) for arg in call.args))
    )


def _make_empty_constant(node: Expr) -> Expr:
    static_shape = [extent if isinstance(extent, int) else 1 for extent in node.shape]
    return ops.broadcast_to(Constant(np.empty(static_shape, node.dtype)), node.shape)

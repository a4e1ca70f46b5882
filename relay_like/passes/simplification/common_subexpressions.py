"""Compute each distinct call once, and store each distinct weight once."""

from collections.abc import Hashable
from functools import cache

import numpy as np

from relay_like.ir.expr import Array, Call, Constant, Expr, Module, replace_args
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import remove_broadcast

MAX_COMPARED_ELEMENTS = 1024  # Larger constants are first compared by a sample of this size.


def eliminate_common_subexpressions(mod: Module) -> Module:
    """Return `mod` with equal calls and bitwise-equal weights merged."""
    calls: dict[Hashable, Call] = {}
    weights: dict[Hashable, Constant] = {}

    @cache
    def deduplicate_weight(node: Expr) -> Expr:
        """Return the first weight that is bitwise equal to `node`.

        Passes create one copy of a weight per consumer, as when a layer is applied repeatedly.
        """
        if not isinstance(node, Constant) or node.size <= MAX_COMPARED_ELEMENTS:
            return node
        stored = remove_broadcast(node.value)
        sample = stored.flat[:: stored.size // MAX_COMPARED_ELEMENTS | 1].tobytes()
        canonical = weights.setdefault((node.type, stored.shape, sample), node)
        return (
            canonical
            if canonical is node or _is_bitwise_equal(remove_broadcast(canonical.value), stored)
            else node
        )

    def deduplicate_call(call: Call, context: RewriteContext) -> Expr:
        call = replace_args(call, map(deduplicate_weight, call.args))
        # The repr distinguishes a pad value of -0.0 from 0.0, which compare equal.
        key = call.op, repr(call.op), tuple(map(_make_operand_key, call.args))
        return calls.setdefault(key, call)

    return rewrite_graph(mod, deduplicate_call)


def _is_bitwise_equal(a: Array, b: Array) -> bool:
    if a.__array_interface__ == b.__array_interface__:  # Two views of the same memory.
        return True
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def _make_operand_key(node: Expr) -> Hashable:
    if isinstance(node, Constant) and node.size <= MAX_COMPARED_ELEMENTS:
        return node.type, node.value.tobytes()
    return node

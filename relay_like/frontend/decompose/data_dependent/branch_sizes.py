"""Sizes that belong to a branch whose condition depends on shapes.

Such a branch may be valid only for the sizes that select it. It then gets its own symbols, so its
operators' requirements become run-time checks in the branch, and do not constrain the inputs.
"""

import bisect
from collections.abc import Callable

from relay_like import ops
from relay_like.frontend.decompose.data_dependent.scope import get_branch_sizes
from relay_like.ir.expr import Expr
from tir import Size, sizes
from tir.ir.sizes import Bindings, Symbol


def define_branch_sizes(condition: Size, side: bool) -> Bindings:
    """Return a new size for each symbol of `condition`, in the range where that may be `side`."""
    bindings = {}
    for symbol in sizes.find_symbols([condition]):
        lowest, highest = _narrow_range(symbol, condition, side)
        typical = min(max(symbol.typical, lowest), highest)
        value = ops.size_tensor(symbol.size)
        bindings[symbol] = ops.define_size(value, lowest, highest, "a size in a branch", typical)
    return bindings


def _narrow_range(symbol: Symbol, condition: Size, side: bool) -> tuple[int, int]:
    """Return the bounds of `symbol`, without the ends where `condition` is never `side`."""

    def may_select(lowest: int, highest: int) -> bool:
        part = lowest if lowest == highest else Symbol(symbol.name, lowest, highest, lowest).size
        bounds = sizes.get_bounds(sizes.substitute_symbols(condition, {symbol: part}))
        return bounds[1] >= 1 if side else bounds[0] <= 0

    def count_excluded(limit: int, may_select_offset: Callable[[int], bool]) -> int:
        return bisect.bisect(range(limit), False, key=may_select_offset)

    first, last = symbol.min, symbol.max
    lowest = first + count_excluded(last - first, lambda k: may_select(first, first + k))
    return lowest, last - count_excluded(last - lowest, lambda k: may_select(last - k, last))


def apply_branch_sizes(x: Expr) -> Expr:
    """Return `x` with its shape expressed in the sizes of the enclosing branches."""
    if not (bindings := get_branch_sizes()):
        return x
    shape = [sizes.substitute_symbols(extent, bindings) for extent in x.shape]
    return ops.require(x, (), "a branch's sizes must equal the model's", shape)

"""Match the tensors in a mask whose value depends only on the diagonal, key index - query index."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import tir
from relay_like import ops
from relay_like.ir.expr import Constant, Expr, SizeDefinition
from relay_like.ops.axes import broadcast_index
from relay_like.ops.elementwise import Cast
from relay_like.ops.generators import Arange
from relay_like.ops.movement import Take
from relay_like.ops.views import View
from relay_like.passes.simplification.affine_indices import match_affine_array
from relay_like.patterns import (
    get_scalar_size,
    is_function,
    make_reshape,
    match_op,
    remove_broadcast,
)
from tir import Size, sizes
from tir.ir import index
from tir.ir.sizes import Symbol

type Indices = tuple[tir.Expr, ...]
MAX_STEP_COUNT = 2
MAX_SUM_DEPTH = 10
MAX_TERM = 1 << 61  # Terms saturate here, so that an unlimited window does not overflow their sum.


class Steps(NamedTuple):
    """A function of the diagonal that is `values[k]` from `thresholds[k - 1]` on.

    A threshold is a lower and an upper bound, which differ if it varies between rows.
    """

    thresholds: tuple[tuple[Size, Size], ...]
    values: tuple[Constant, ...]


class _Sum(NamedTuple):
    """An integer: `affine` in indices and sizes, plus a multiple of an element of each tensor."""

    affine: tir.Expr
    tensors: tuple[tuple[Expr, int], ...] = ()

    def add_multiple(self, other: _Sum, factor: int) -> _Sum:
        scaled = ((node, count * factor) for node, count in other.tensors)
        return _Sum(self.affine + other.affine * factor, (*self.tensors, *scaled))


_ZERO = _Sum(index.const(0))


def get_operand_indices(node: Expr, at: Indices) -> list[Indices]:
    """Return the element of each operand that the view or element-wise `node` reads `at`."""
    if view := match_op(node, View):
        return [tuple(map(tir.to_index, view.compute_source_index(at, node.args[0].shape)))]
    return [tuple(map(tir.to_index, broadcast_index(at, arg.shape))) for arg in node.args]


class StepMatcher:
    """Matches `Steps` in the masks of one function, whose layers share its size definitions."""

    def __init__(self, symbol_prefix: str) -> None:
        self.symbol_prefix = symbol_prefix
        self.size_definitions: dict[object, SizeDefinition] = {}
        self._get_runs = functools.cache(_find_diagonal_runs)
        self._wrap_indices = functools.cache(_wrap_negative_indices)

    def match_steps(self, node: Expr, at: Indices, query: tir.Expr, key: tir.Expr) -> Steps | None:
        """Return the element `at` of `node` as a function of `key` - `query`, if it is one."""
        if query.hi and not any(query in x.free_variables for x in at):
            return None
        # The element is a step function of `position`, with its steps at `offsets`.
        if is_function(node, "lt", "le"):
            left, right = (
                _match_sum(arg, arg_at, key, MAX_SUM_DEPTH)
                for arg, arg_at in zip(node.args, get_operand_indices(node, at), strict=True)
            )
            position = left and right and left.add_multiple(right, -1)
            offsets: Sequence[int] = [int(is_function(node, "le"))]
            values = tuple(Constant(np.array(x)) for x in (True, False))
        elif (table := self._match_table_read(node, at, key)) and (
            runs := self._get_runs(table[0])
        ):
            position, (offsets, values) = table[1], runs
        else:
            return None
        if position is None:
            return None
        if index.get_terms(position.affine)[0].get(key, 1) < 0:
            position = _ZERO.add_multiple(position, -1)
            offsets, values = [1 - x for x in reversed(offsets)], values[::-1]
        thresholds = [
            self._bound_threshold(_Sum(key - query + x).add_multiple(position, -1), query, key)
            for x in offsets
        ]
        return Steps(tuple(filter(None, thresholds)), values) if all(thresholds) else None

    def _match_table_read(
        self, node: Expr, at: Indices, key: tir.Expr
    ) -> tuple[Constant, _Sum] | None:
        """Return a constant matrix, and column - row of its element that `node` has `at`."""
        if isinstance(node, Constant):
            return (node, _Sum(at[-1] - at[-2])) if node.ndim > 1 else None
        if not (op := match_op(node, Take)) or any(key in x.free_variables for x in at[:-1]):
            return None
        table, rows = node.args
        if isinstance(table, Constant) and op.axis == table.ndim - 2 and sizes.get_min(rows.size):
            return table, _Sum(at[-1], ((self._wrap_indices(rows, table.shape[-2]), -1),))
        return None

    def _bound_threshold(
        self, threshold: _Sum, query: tir.Expr, key: tir.Expr
    ) -> tuple[Size, Size] | None:
        """Return the bounds of `threshold` over the rows, or None if it depends on the key."""
        varies = any(node.size != 1 for node, _ in threshold.tensors)
        slope = index.get_terms(threshold.affine)[0].get(query, 0) if varies else 0
        if (first := index.to_size(threshold.affine - query * slope)) is None:
            return None
        last = first + slope * (query.extent - 1)
        low, high = (first, last) if slope >= 0 else (last, first)
        diagonals = range(-query.hi, key.hi + 1)
        return (
            self._add_tensors(low, threshold.tensors, diagonals, -varies),
            self._add_tensors(high, threshold.tensors, diagonals, varies),
        )

    def _add_tensors(
        self, offset: Size, tensors: Sequence[tuple[Expr, int]], diagonals: range, direction: int
    ) -> Size:
        """Return `offset` plus multiples of `tensors`, clamped to the span of `diagonals`.

        The sum is the largest over their elements if `direction` is 1, and otherwise the smallest.
        """
        if not tensors:
            return offset
        key, span = (offset, tuple(tensors), diagonals, direction), len(diagonals)
        if key not in self.size_definitions:
            total = ops.size_tensor(offset - diagonals.start)
            for x, count in tensors:
                term = ops.multiply(ops.clip(ops.cast(x, "int64"), -MAX_TERM, MAX_TERM), count)
                extremum = (
                    ops.reduce("max" if direction > 0 else "min", term) if direction else term
                )
                total = ops.add(total, make_reshape(extremum, ()))
            typical = sizes.get_typical(offset) - diagonals.start + diagonals.stop // 4
            name = f"{self.symbol_prefix}{len(self.size_definitions)}"
            symbol = Symbol(name, 0, span, max(min(typical, span), 0))
            self.size_definitions[key] = SizeDefinition(
                symbol, ops.clip(total, 0, span), "a mask's offset", ""
            )
        return self.size_definitions[key].symbol.size + diagonals.start


def _wrap_negative_indices(indices: Expr, extent: int) -> Expr:
    signed = ops.cast(indices, "int64")
    return ops.where(ops.less(signed, 0), ops.add(signed, extent), signed)


def _find_diagonal_runs(node: Constant) -> tuple[list[int], tuple[Constant, ...]] | None:
    """Return the steps and values of the matrix `node` along column - row, if it has few."""
    stored = remove_broadcast(node.value)
    if not stored.size or stored.shape[-2:] != node.shape[-2:] or set(stored.shape[:-2]) - {1}:
        return None
    matrix = stored.reshape(stored.shape[-2:])
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    starts = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(starts) > MAX_STEP_COUNT or (matrix[1:, 1:] != matrix[:-1, :-1]).any():
        return None
    return (
        [int(start) - (len(matrix) - 1) for start in starts],
        tuple(Constant(np.array(diagonals[start])) for start in (0, *starts)),
    )


def _match_sum(node: Expr, at: Indices, key: tir.Expr, depth: int) -> _Sum | None:
    """Return the element `at` of `node`, if at most `depth` calls show it affine in `key`."""
    if node.dtype not in ("int32", "int64") or not node.size:
        return None
    if (value := get_scalar_size(node)) is not None:
        return _Sum(tir.to_index(value))
    if isinstance(node, Constant):
        if (layout := match_affine_array(node.value)) is None:
            return None
        return _Sum(index.compute_offset(at, layout.strides) + layout.offset)
    if match_op(node, Arange):
        return _Sum(at[0])
    is_widening = match_op(node, Cast) and node.dtype == "int64"
    is_view = match_op(node, View) and (node.size != 1 or node.args[0].size == 1)
    if depth and (is_view or is_widening or is_function(node, "add", "sub", "neg")):
        total: _Sum | None = _ZERO
        factors = (-1 if is_function(node, "neg") else 1, -1 if is_function(node, "sub") else 1)
        for arg, arg_at, factor in zip(
            node.args, get_operand_indices(node, at), factors, strict=False
        ):
            operand = _match_sum(arg, arg_at, key, depth - 1)
            total = total and operand and total.add_multiple(operand, factor)
        if total:
            return total
    is_opaque = any(key in x.free_variables for x in at) and node.size != 1
    return None if is_opaque or not sizes.get_min(node.size) else _Sum(index.const(0), ((node, 1),))

"""Select elements by a mask, and find the distinct elements of a tensor."""

from collections.abc import Sequence
from typing import NamedTuple

from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.data_dependent.extents import (
    define_bounded_size,
    define_unbounded_size,
)
from relay_like.frontend.decompose.tables import make_index_table
from relay_like.frontend.decompose.values import full
from relay_like.interpreter import fold
from relay_like.ir.expr import Expr, const
from relay_like.ops.data_dependent.masks import Unravel, list_true_positions
from tir import Size, sizes


def flatten(x: Expr) -> Expr:
    return ops.reshape(x, [x.size])


def count_true(mask: Expr) -> Expr:
    """Return the number of true elements of `mask`, as an int64 scalar."""
    dtype = "int32" if sizes.get_max(mask.size) <= sizes.MAX_DIMENSION else "int64"
    return ops.cast(ops.reduce_sum(ops.cast(flatten(mask), dtype)), "int64")


def find_true_positions(x: Expr) -> Expr:
    """Return the row-major positions of the nonzero elements of `x`."""
    mask = flatten(ops.cast(x, "bool"))
    if (value := fold(mask)) is not None:
        return const(value.nonzero()[0], "int64")
    count = define_bounded_size(count_true(mask), "the number of nonzero elements", mask.size)
    return list_true_positions(mask, count)


def find_nonzero_coordinates(x: Expr) -> Expr:
    """Return the coordinates of the nonzero elements of `x`, with one row per axis."""
    positions = find_true_positions(x)
    if x.ndim == 1 or not x.ndim or not positions.size:
        return ops.broadcast_to(positions, (x.ndim, positions.size))
    return Unravel(x.shape)(positions)


def repeat_indices(counts: Expr, total: Size | None = None) -> Expr:
    """Return the vector that has `counts[k]` copies of each index k, and the length `total`."""
    counts = ops.cast(counts, "int64")
    smallest = ops.reduce_min(ops.pad(counts, [(0, 1)]))
    checked_sum = ops.where(ops.less(smallest, 0), smallest, ops.reduce_sum(counts))
    description = "the sum of the repeat counts, or their minimum if it is negative,"
    if total is None:
        length = define_unbounded_size(checked_sum, description)
    else:
        length = define_bounded_size(checked_sum, description, total)
    ones, zeros = full(counts.shape, 1, "int64"), full([length + 1], 0, "int64")
    increments = ops.scatter_elements(zeros, ops.cumsum(counts, 0), ones, 0, "add")
    indices = ops.cumsum(ops.slice_axis(increments, 0, 0, length), 0)
    message = "the sum of the repeat counts must equal output_size"
    return indices if total is None else ops.require(indices, (), message, [total])


def invert_permutation(order: Expr) -> Expr:
    indices = make_index_table(order.size)
    return ops.scatter_elements(indices, order, indices)


class Groups(NamedTuple):
    """The groups of equal slices of a tensor."""

    first_indices: Expr  # Of each group's first slice.
    group_indices: Expr  # Of each slice.
    counts: Expr


def group_consecutive(x: Expr, axis: int) -> Groups:
    """Group the equal slices of `x` along `axis` that are adjacent."""
    rows = movement.flatten(movement.move_axis(x, axis, 0), 1)
    row_count = rows.shape[0]
    indices = make_index_table(row_count)
    previous_rows = ops.slice_axis(ops.pad(rows, [(1, 0), (0, 0)]), 0, 0, row_count)
    differs = ops.reduce_max(ops.not_equal(rows, previous_rows), 1)
    is_first = ops.bitwise_or(differs, ops.equal(indices, 0))
    starts = find_true_positions(is_first)
    ends = ops.slice_axis(ops.concat([starts, ops.size_tensor([row_count])], 0), 0, 1, None)
    group_indices = ops.subtract(ops.cumsum(ops.cast(is_first, "int64"), 0), 1)
    return Groups(starts, group_indices, ops.subtract(ends, starts))


def _sort_rows(rows: Expr) -> Expr:
    """Return the stable lexicographic order of `rows`, by sorting from the last column."""
    row_count, column_count = rows.shape
    if column_count == 1:
        return ops.argsort(flatten(rows))

    def sort_by_column(index: Size, carried: Sequence[Expr]) -> tuple[list[Expr], list[Expr], None]:
        (order,) = carried
        column = ops.take(rows, ops.size_tensor(column_count - 1 - index), 1)
        return [ops.take(order, ops.argsort(ops.take(column, order)))], [], None

    return ops.loop(sort_by_column, [make_index_table(row_count)], column_count)[0][0]


def group_equal(x: Expr, axis: int, is_sorted: bool = True) -> Groups:
    """Group the equal slices of `x` along `axis`, by value if `is_sorted`, or by first index."""
    order = _sort_rows(movement.flatten(movement.move_axis(x, axis, 0), 1))
    starts, sorted_indices, counts = group_consecutive(ops.take(x, order, axis), axis)
    first_indices = ops.take(order, starts)
    group_indices = ops.scatter_elements(sorted_indices, order, sorted_indices)
    if is_sorted:
        return Groups(first_indices, group_indices, counts)
    groups = ops.argsort(first_indices)
    renumbered = ops.take(invert_permutation(groups), group_indices)
    return Groups(ops.take(first_indices, groups), renumbered, ops.take(counts, groups))

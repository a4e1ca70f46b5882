"""Index and weight tables, which depend only on shapes.

A table is an expression. It folds to a constant if the shapes are static, and is otherwise computed
at run time by the same arithmetic.
"""

from dataclasses import dataclass

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.ir.expr import Array, Expr, const
from relay_like.ops.axes import normalize_axis
from relay_like.ops.elementwise import convert_operand
from relay_like.patterns import fold_if_constant
from tir import Size, sizes

MAX_TABLE_SIZE = 2**28

type Table = Array | Expr


def make_indices(count: Size) -> Array:
    """Return the int64 indices below `count`, for a table computed at import time."""
    count = sizes.to_static(count, "the length of this operator's index table")
    if count > MAX_TABLE_SIZE:
        raise UserError(
            f"a constant table of {count} entries exceeds the limit of 2**28; reduce the size"
        )
    return np.arange(count, dtype=np.int64)


def make_index_table(count: Size, dtype: str = "int64") -> Expr:
    """Return the indices below `count`, which may be symbolic."""
    if isinstance(count, int):
        return const(make_indices(count), dtype)
    return ops.arange(count, dtype)


def make_window_table(count: Size, stride: Size, tap_count: Size, dilation: Size = 1) -> Expr:
    """Return the [`count`, `tap_count`] table of `window * stride + tap * dilation`."""
    starts = ops.multiply(make_index_table(count), stride)
    return add_outer(starts, ops.multiply(make_index_table(tap_count), dilation))


def add_outer(rows: Expr, columns: Expr) -> Expr:
    """Return the outer sum of `rows` and `columns`."""
    return ops.add(ops.reshape(rows, (rows.size, 1)), ops.reshape(columns, (columns.size,)))


def fold_table(table: Table, dtype: str | None = None) -> Expr:
    """Return `table` as an expression of `dtype`, which is a Constant if its shapes are static."""
    expr = table if isinstance(table, Expr) else const(table)
    return fold_if_constant(ops.cast(expr, dtype or expr.dtype))


def make_axis_constant(values: Table, axis: int, rank: int, dtype: str | None = None) -> Expr:
    """Return `values` as a table that broadcasts along `axis` of a tensor of `rank` axes."""
    shape = (values.size, *(1,) * (rank - 1 - normalize_axis(axis, rank)))
    return fold_if_constant(ops.reshape(fold_table(values, dtype), shape))


def iota(x: Expr, axis: int) -> Expr:
    """Return the indices along `axis`, shaped to broadcast against `x`."""
    return make_axis_constant(make_index_table(x.shape[normalize_axis(axis, x.ndim)]), axis, x.ndim)


@dataclass(frozen=True)
class SizeRatio:
    """The real-valued quotient of two symbolic sizes."""

    numerator: Size
    denominator: Size


def divide_sizes(numerator: Size, denominator: Size) -> float | SizeRatio:
    """Return `numerator / denominator`, as a float if it is constant, or 1 for a zero divisor."""
    top, bottom = sizes.get_typical(numerator), sizes.get_typical(denominator)
    if denominator == 0:
        return 1.0
    if bottom and numerator * bottom == denominator * top:
        return top / bottom
    return SizeRatio(numerator, denominator)


def make_size_scalar(value: Size | float | SizeRatio | Expr, dtype: str) -> Expr:
    """Return `value` as a scalar of `dtype`, which is computed at run time if it is symbolic."""
    if isinstance(value, SizeRatio):
        parts = value.numerator, sizes.maximum(value.denominator, 1)
        return ops.divide(*(make_size_scalar(part, dtype) for part in parts))
    return convert_operand(value, dtype)


def clamp_indices(indices: Expr, size: Size) -> Expr:
    """Clamp `indices`, which may be floats, to an axis of `size` elements."""
    return ops.clip(indices, 0, size - 1)


def is_in_range(indices: Expr, start: Size, stop: Size) -> Expr:
    """Return the mask of the `indices` that are at least `start` and below `stop`."""
    return ops.bitwise_and(ops.greater_equal(indices, start), ops.less(indices, stop))

"""Reshaping, slicing, padding and gathering."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.tables import (
    Table,
    clamp_indices,
    fold_table,
    iota,
    make_index_table,
)
from relay_like.frontend.decompose.values import full, select_option
from relay_like.interpreter import fold, fold_sizes
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.expr import Array, Expr, const
from relay_like.ops.axes import broadcast_shape, normalize_axes, normalize_axis
from relay_like.patterns import convert_take_to_view
from tir import Size, sizes

MIN_COPIED_ROW_LENGTH = 16
MAX_SCALAR_ROW_LENGTH = 4

Pads = Sequence[Sequence[Size]]


def unsqueeze(x: Expr, axes: Sequence[int]) -> Expr:
    shape = list(x.shape)
    for axis in normalize_axes(axes, x.ndim + len(axes)):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


def squeeze(x: Expr, axes: Iterable[int]) -> Expr:
    removed_axes = normalize_axes(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in removed_axes):
        raise UserError(
            f"cannot squeeze axes {list(removed_axes)} of shape {x.shape}: each must have size 1"
        )
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in removed_axes])


def flatten(x: Expr, axis: int) -> Expr:
    """Reshape `x` to a matrix whose rows span the axes before `axis`."""
    return ops.reshape(
        x, (sizes.compute_product(x.shape[:axis]), sizes.compute_product(x.shape[axis:]))
    )


def reshape_per_channel(values: Expr, rank: int, axis: int = 1) -> Expr:
    """Reshape the vector `values` to broadcast along `axis` of a tensor of `rank` axes."""
    return ops.reshape(values, (values.size,) + (1,) * (rank - 1 - normalize_axis(axis, rank)))


def move_axis(x: Expr, source: int, destination: int) -> Expr:
    order = list(range(x.ndim))
    order.insert(normalize_axis(destination, x.ndim), order.pop(normalize_axis(source, x.ndim)))
    return ops.transpose(x, order)


def select(x: Expr, axis: int, index: int) -> Expr:
    return take(x, const(index, "int64"), axis)


def stack(parts: Sequence[Expr], axis: int = 0) -> Expr:
    return ops.concat([unsqueeze(part, [axis]) for part in parts], axis)


def split(x: Expr, part_sizes: Sequence[Size], axis: int) -> list[Expr]:
    message = (
        f"split sizes {list(part_sizes)} must be non-negative and sum to the size of axis {axis} "
        f"of shape {x.shape}"
    )
    if min(map(sizes.get_min, part_sizes)) < 0:
        raise UserError(message)
    check_equal_extents([sum(part_sizes)], [x.shape[normalize_axis(axis, x.ndim)]], message)
    bounds = itertools.pairwise(itertools.accumulate([0, *part_sizes]))
    return [ops.slice_axis(x, axis, start, stop) for start, stop in bounds]


def split_evenly(x: Expr, count: int, axis: int = -1) -> list[Expr]:
    """Split `x` along `axis` into `count` equal parts. The last part may be smaller."""
    size = sizes.ceildiv(x.shape[normalize_axis(axis, x.ndim)], count)
    return [ops.slice_axis(x, axis, k * size, (k + 1) * size) for k in range(count)]


def flip(x: Expr, axes: Sequence[int]) -> Expr:
    unbounded = [None] * len(axes)
    return ops.strided_slice(x, unbounded, unbounded, [-1] * len(axes), axes)


def _repeat_axes(x: Expr, counts: Sequence[Size], interleave: bool) -> Expr:
    """Repeat each axis of `x` by `counts`: per element if `interleave`, otherwise as a block."""
    source_shape: list[Size] = []
    expanded_shape: list[Size] = []
    order = 1 if interleave else -1
    for size, count in zip(x.shape, counts, strict=True):
        source_shape += [size] if count == 1 else [size, 1][::order]
        expanded_shape += [size] if count == 1 else [size, count][::order]
    expanded = ops.broadcast_to(ops.reshape(x, source_shape), expanded_shape)
    return ops.reshape(
        expanded, [size * count for size, count in zip(x.shape, counts, strict=True)]
    )


def tile(x: Expr, counts: Sequence[Size]) -> Expr:
    return _repeat_axes(x, counts, interleave=False)


def repeat_elements(x: Expr, counts: Sequence[Size]) -> Expr:
    return _repeat_axes(x, counts, interleave=True)


def expand(x: Expr, shape: Sequence[Size]) -> Expr:
    return ops.broadcast_to(x, broadcast_shape(x.shape, tuple(shape)))


def take(x: Expr, indices: Expr, axis: int) -> Expr:
    """Gather `indices` along `axis` of `x`.

    Constant indices are bounds-checked at import time, and evenly spaced indices become a view.
    """
    axis = normalize_axis(axis, x.ndim)
    gathered, extent = ops.take(x, indices, axis), x.shape[axis]
    table = fold(indices)
    if table is None:
        view = _select_symbolic_index(x, indices, axis)
    elif not table.size:
        view = None
    elif table.min() < -sizes.get_max(extent) or table.max() >= sizes.get_max(extent):
        raise UserError(
            f"indices from {table.min()} to {table.max()} are out of range for axis {axis} of size "
            f"{extent}"
        )
    else:
        view = _convert_constant_take(x, table, axis)
    return gathered if view is None else ops.reshape(view, gathered.shape)


def _convert_constant_take(x: Expr, indices: Array, axis: int) -> Expr | None:
    """Return a slice of `x` if `indices` are evenly spaced and always in range for `axis`."""
    extent = x.shape[axis]
    if not isinstance(extent, int):
        if indices.min() < 0 <= indices.max():
            return None
        start = extent - sizes.get_min(extent) if indices.min() < 0 else 0
        x = ops.slice_axis(x, axis, start, start + sizes.get_min(extent))
    return convert_take_to_view(x, indices, axis)


def _select_symbolic_index(x: Expr, indices: Expr, axis: int) -> Expr | None:
    """Return a slice of `x` if `indices` is a single size that is always in range for `axis`."""
    folded = fold_sizes(indices) if indices.size == 1 else None
    if folded is None:
        return None
    index: Size = folded.item()
    is_in_bounds = sizes.is_at_most(0, index) and sizes.is_at_most(index + 1, x.shape[axis])
    return ops.slice_axis(x, axis, index, index + 1) if is_in_bounds else None


def gather_by_table(x: Expr, table: Table, axis: int) -> Expr:
    """Gather along `axis` of `x` with `table`, whose indices depend only on shapes."""
    return take(x, fold_table(table, "uint32" if table.dtype == "uint32" else "int64"), axis)


def _reflect_indices(indices: Expr, size: Size) -> Expr:
    phase = ops.mod(indices, sizes.maximum(2 * size - 2, 1))
    return ops.subtract(size - 1, ops.absolute(ops.subtract(phase, size - 1)))


def _crop_axes(x: Expr, pads: Pads) -> Expr:
    """Crop each axis of `x` by the negative amounts in `pads`."""
    starts = [sizes.maximum(-before, 0) for before, _ in pads]
    stops = [
        sizes.maximum(size + sizes.minimum(after, 0), 0)
        for size, (_, after) in zip(x.shape, pads, strict=True)
    ]
    return ops.strided_slice(x, starts, stops)


def pad(x: Expr, pads: Pads, mode: str = "constant", value: Expr | float = 0) -> Expr:
    """Pad `x` by `pads`, a (before, after) pair for each axis. Negative values crop."""
    shape = [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
    if any(sizes.get_min(size) < 0 for size in shape):
        raise UserError(f"pads={list(pads)} give a negative size for an input of shape {x.shape}")
    positive_pads = [[sizes.maximum(amount, 0) for amount in pair] for pair in pads]
    if mode == "constant":
        return _crop_to_shape(_pad_constant(x, positive_pads, value), pads, shape)
    index_functions: dict[str, Callable[[Expr, Size], Expr]] = {
        "edge": clamp_indices,
        "reflect": _reflect_indices,
        "wrap": ops.mod,
    }
    x = _crop_axes(x, pads)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, positive_pads, strict=True)):
        if not (before or after):
            continue
        find_sources = select_option(index_functions, mode, "mode")
        # A gather of short rows is scalar, so it then reads only the borders.
        row_length = sizes.get_max(sizes.compute_product(x.shape[axis + 1 :]))
        copies_interior = (
            row_length <= MAX_SCALAR_ROW_LENGTH and sizes.get_max(size) >= MIN_COPIED_ROW_LENGTH
        )
        spans = (
            [(-before, before), (size, after)]
            if copies_interior
            else [(-before, before + size + after)]
        )
        parts = [
            gather_by_table(x, find_sources(ops.add(make_index_table(count), start), size), axis)
            for start, count in spans
        ]
        x = ops.concat([parts[0], x, parts[1]], axis) if copies_interior else parts[0]
    return x


def _crop_to_shape(padded: Expr, pads: Pads, shape: Sequence[Size]) -> Expr:
    """Crop `padded` to `shape` by the negative `pads`. The positive pads are already applied."""
    starts = [sizes.maximum(-before, 0) for before, _ in pads]
    return ops.strided_slice(padded, starts, [a + n for a, n in zip(starts, shape, strict=True)])


def _pad_constant(x: Expr, pads: Pads, value: Expr | float) -> Expr:
    if not isinstance(value, Expr):
        return ops.pad(x, pads, value)
    if (pad_value := fold(value)) is not None:
        return ops.pad(x, pads, pad_value.item())
    inside = ops.pad(full(x.shape, True, "bool"), pads, False)
    return ops.where(inside, ops.pad(x, pads), ops.reshape(value, ()))


def mask_triangle(x: Expr, diagonal: Expr, upper: bool) -> Expr:
    """Zero the elements of `x` below `diagonal` if `upper`, and otherwise those above it."""
    offsets = ops.subtract(iota(x, -1), iota(x, -2))
    keep = ops.greater_equal if upper else ops.less_equal
    return ops.where(keep(offsets, diagonal), x, 0)


def extract_diagonal(x: Expr, first: int, second: int) -> Expr:
    """Return the diagonal of `x` over the axes `first` and `second`, as a new last axis."""
    other_axes = [axis for axis in range(x.ndim) if axis not in (first, second)]
    rows, columns = x.shape[first], x.shape[second]
    transposed = ops.transpose(x, (*other_axes, first, second))
    flat = ops.reshape(transposed, (*transposed.shape[:-2], rows * columns))
    indices = make_index_table(sizes.minimum(rows, columns))
    return gather_by_table(flat, ops.multiply(indices, columns + 1), -1)

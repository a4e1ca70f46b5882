"""Ranges, slices, reshapes and other movement whose arguments may be run-time tensors."""

import functools
import itertools
from collections.abc import Sequence

from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.data_dependent.extents import (
    Element,
    define_bounded_size,
    define_shape,
    define_unbounded_size,
    get_known_sizes,
    is_data_dependent,
    name_extent,
    require_extent,
    simplify_extents,
    to_scalar,
)
from relay_like.frontend.decompose.data_dependent.scope import get_max_dynamic_size
from relay_like.frontend.decompose.tables import make_index_table
from relay_like.ir.expr import Expr
from relay_like.ops.axes import normalize_axis
from relay_like.patterns import make_slice
from tir import Size, sizes


def count_steps(start: Element, stop: Element, step: Element) -> Element:
    """Return the length of `range(start, stop, step)`, or -1 if `step` is 0 in a run."""
    if known := get_known_sizes([start, stop, step]):
        return sizes.maximum(-((known[0] - known[1]) // known[2]), 0)
    distance = to_scalar(stop) if start == 0 else ops.subtract(to_scalar(stop), to_scalar(start))
    if step == 1:
        return ops.maximum(distance, 0)
    stride = to_scalar(step)
    sign = ops.clip(stride, -1, 1)
    count = ops.add(ops.divide(ops.subtract(distance, sign), stride), 1)
    clamped = ops.where(ops.greater(ops.multiply(distance, sign), 0), count, 0)
    return ops.where(ops.equal(stride, 0), -1, clamped)


def slice_axis(x: Expr, axis: int, start: Element, stop: Element, step: Element) -> Expr:
    """Slice `x` along `axis`. Negative limits count from the end, and all limits are clamped."""
    extent, is_reversed = x.shape[axis], ops.cast(ops.less(to_scalar(step), 0), "int64")

    def clamp_limit(limit: Element, lowest: Expr | int) -> Expr:
        index = to_scalar(limit)
        wrapped = ops.where(ops.less(index, 0), ops.add(ops.minimum(index, 0), extent), index)
        return ops.minimum(ops.maximum(wrapped, lowest), ops.subtract(extent, is_reversed))

    first = clamp_limit(start, 0)
    length = count_steps(first, clamp_limit(stop, ops.negative(is_reversed)), step)
    description = f"the length of a slice along axis {axis}"
    if not isinstance(step, int):
        indices = make_index_table(define_bounded_size(length, description, extent))
        return ops.take(x, ops.add(first, ops.multiply(indices, to_scalar(step))), axis)
    typical_extent = sizes.get_typical(extent)
    typical_offset = 0 if step > 0 else max(typical_extent - 1, 0)
    offset = define_bounded_size(
        ops.maximum(first, 0), "the start of a slice", extent, typical_offset
    )
    typical_count = len(range(sizes.get_typical(offset), typical_extent if step > 0 else -1, step))
    count = define_bounded_size(
        length, description, sizes.ceildiv(extent, abs(step)), min(typical_count, typical_extent)
    )
    return make_slice(x, axis, offset, step if abs(step) < sizes.get_max(extent) else 1, count)


def reshape(x: Expr, shape: Sequence[Element]) -> Expr:
    """Reshape `x` to `shape`, in which one element may be -1. Each run checks the product."""
    scalars = list(map(to_scalar, shape))
    known_count = functools.reduce(ops.multiply, map(ops.absolute, scalars), to_scalar(1))
    inferred = ops.divide(x.size, known_count)
    elements = [
        ops.where(ops.equal(n, -1), inferred, n) if isinstance(n, Expr) else n for n in shape
    ]
    extents: list[Size] = []
    if x.size == 0:
        extents = define_shape([0 if n == -1 else n for n in elements], "shape")
    else:
        bound = x.size // sizes.compute_product(n for n in shape if isinstance(n, int) and n > 0)
        for axis, element in enumerate(elements):
            extents.append(define_bounded_size(element, f"element {axis} of shape", bound, 1))
    message = "the target shape of a reshape has a different element count"
    flat = ops.reshape(x, [x.size])
    run_time_axes = [axis for axis, n in enumerate(shape) if isinstance(n, Expr)]
    if x.size != 0 and (-1 in extents or run_time_axes):
        # As a quotient, one extent keeps the bound of the element count at that of `x`.
        axis = extents.index(-1) if -1 in extents else run_time_axes[-1]
        requested, extents[axis] = extents[axis], 1
        extents[axis] = x.size // (sizes.compute_product(extents) or 1)
        if requested != -1:
            flat = ops.require(flat, [1 - abs(requested - extents[axis])], message)
    return ops.reshape(require_extent(flat, 0, sizes.compute_product(extents), message), extents)


def expand(x: Expr, shape: Sequence[Element]) -> Expr:
    """Broadcast `x` against `shape`."""
    x = movement.unsqueeze(x, range(len(shape) - x.ndim))
    elements = [1] * (x.ndim - len(shape)) + list(shape)
    for axis, (extent, element) in enumerate(zip(x.shape, elements, strict=True)):
        if extent != 1 and isinstance(element, Expr):
            requested = ops.where(ops.equal(element, 1), extent, element)
            size = define_bounded_size(requested, f"element {axis} of shape", extent)
            message = f"axis {axis} of a tensor does not broadcast to the requested shape"
            x, elements[axis] = ops.require(x, [1 - abs(size - extent)], message), extent
    return movement.expand(x, define_shape(elements, "shape"))


def split(x: Expr, lengths: Sequence[Element], axis: int) -> list[Expr]:
    """Split `x` along `axis` into parts of `lengths`. Each run checks their sum."""
    axis = normalize_axis(axis, x.ndim)
    extent = x.shape[axis]
    typical = sizes.get_typical(extent) // len(lengths)
    parts = [define_bounded_size(n, "the length of a split", extent, typical) for n in lengths]
    if is_data_dependent(extent, *parts):
        message = "the lengths of a split must sum to the size of its axis"
        x = require_extent(x, axis, sum(parts), message)
    return list(map(simplify_extents, movement.split(x, parts, axis)))


def concat(parts: Sequence[Expr], axis: int) -> Expr:
    return simplify_extents(ops.concat(parts, axis))


def pad(x: Expr, pads: Sequence[Sequence[Element]], mode: str, value: Expr | float) -> Expr:
    """Pad `x` as `movement.pad` does, by amounts that may be known only at run time."""
    is_run_time = [
        known is None or (is_data_dependent(extent, *known) and min(map(sizes.get_min, known)) < 0)
        for extent, known in zip(x.shape, map(get_known_sizes, pads), strict=True)
    ]
    other_extents = (2 if flag else n for flag, n in zip(is_run_time, x.shape, strict=True))
    limit = get_max_dynamic_size(sum(is_run_time), sizes.compute_product(other_extents))
    amounts: list[list[Size]] = []
    for axis, pair in enumerate(pads):
        if is_run_time[axis]:
            before, after = map(to_scalar, pair)
            end = ops.add(x.shape[axis], after)
            total = ops.add(before, end)
            x = slice_axis(x, axis, ops.maximum(ops.negative(before), 0), ops.maximum(end, 0), 1)
            before = ops.maximum(ops.minimum(before, total), 0)
            pair = before, ops.subtract(ops.subtract(total, before), x.shape[axis])
        amounts.append([define_unbounded_size(n, f"a pad of axis {axis}", limit) for n in pair])
    padded = movement.pad(x, amounts, mode, value)
    return functools.reduce(name_extent, itertools.compress(range(x.ndim), is_run_time), padded)

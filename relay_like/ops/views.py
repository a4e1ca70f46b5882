"""Operators that only change how memory is addressed."""

from collections.abc import Sequence
from dataclasses import dataclass

import tir
from loopwright_runtime import UserError
from relay_like.ir.errors import make_mismatch_error
from relay_like.ir.expr import Expr, Op, TensorType, to_shape
from relay_like.ops.axes import (
    broadcast_index,
    broadcast_shape,
    normalize_axes,
    normalize_axis,
    to_int_tuple,
)
from tir import Size, sizes
from tir.ir.layout import (
    Layout,
    Shape,
    apply_permutation,
    invert_permutation,
    iter_reshape_groups,
)

Index = Sequence[tir.Expr | Size]


@dataclass(frozen=True)
class View(Op):
    def transform_layout(self, layout: Layout) -> Layout | None:
        """Return the result's layout for the operand's `layout`, or None if a copy is required."""
        raise NotImplementedError

    def compute_source_index(self, index: Index, source: Shape) -> Index:
        """Map the result's `index` to an index into the operand, whose shape is `source`."""
        raise NotImplementedError

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        return tir.compute(
            self.name, result.shape, lambda *i: x[self.compute_source_index(i, x.shape)]
        )


@dataclass(frozen=True)
class Reshape(View):
    name = "reshape"

    shape: Shape

    def infer_type(self, *args: TensorType) -> TensorType:
        (x,) = args
        old_size, new_size = sizes.compute_product(x.shape), sizes.compute_product(self.shape)
        if old_size != new_size:
            message = f"{self.name}: shapes {x.shape} and {self.shape} differ in element count"
            raise make_mismatch_error(message, old_size, new_size)
        return TensorType(self.shape, x.dtype)

    def transform_layout(self, layout: Layout) -> Layout | None:
        return layout.reshape(self.shape)

    def compute_source_index(self, index: Index, source: Shape) -> Index:
        result: list[tir.Expr | Size] = [0] * len(source)
        for old_axes, new_axes in iter_reshape_groups(source, self.shape):
            flat_index = index[new_axes[0]]
            for axis in new_axes[1:]:
                flat_index = flat_index * self.shape[axis] + index[axis]
            for axis in old_axes[:0:-1]:
                result[axis], flat_index = flat_index % source[axis], flat_index // source[axis]
            result[old_axes[0]] = flat_index
        return tuple(result)


@dataclass(frozen=True)
class Transpose(View):
    name = "transpose"

    perm: tuple[int, ...]

    def infer_type(self, *args: TensorType) -> TensorType:
        (x,) = args
        is_valid = sorted(self.perm) == list(range(len(x.shape)))
        self.check_condition(
            is_valid, f"perm={self.perm} is not a permutation of the axes of shape {x.shape}"
        )
        return TensorType(apply_permutation(x.shape, self.perm), x.dtype)

    def transform_layout(self, layout: Layout) -> Layout:
        return layout.transpose(self.perm)

    def compute_source_index(self, index: Index, source: Shape) -> Index:
        return tuple(index[axis] for axis in invert_permutation(self.perm))


@dataclass(frozen=True)
class Slice(View):
    """Selects `shape` elements along the axes, beginning at `starts` with strides `steps`.

    Where `shape` is empty, `starts` may be out of bounds. Symbolic bounds are not checked:
    `strided_slice` clamps them, and `dynamic_slice` adds a run-time check.
    """

    name = "slice"

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape

    def infer_type(self, *args: TensorType) -> TensorType:
        (x,) = args
        self.check_condition(
            len(self.shape) == len(x.shape),
            f"shape={self.shape} and operand shape {x.shape} differ in rank",
        )
        for bounds in zip(self.starts, self.steps, self.shape, x.shape, strict=True):
            if not sizes.is_static(bounds):
                continue
            start, step, count, size = map(sizes.get_typical, bounds)
            is_in_bounds = 0 <= start < size and 0 <= start + (count - 1) * step < size
            self.check_condition(
                count == 0 or is_in_bounds,
                f"start={start}, step={step} and count={count} exceed extent {size} of {x.shape}",
            )
        return TensorType(self.shape, x.dtype)

    def transform_layout(self, layout: Layout) -> Layout:
        return layout.slice(self.starts, self.steps, self.shape)

    def compute_source_index(self, index: Index, source: Shape) -> Index:
        steps = zip(index, self.steps, self.starts, strict=True)
        return tuple(i * step + start for i, step, start in steps)


@dataclass(frozen=True)
class BroadcastTo(View):
    name = "broadcast_to"

    shape: Shape

    def infer_type(self, *args: TensorType) -> TensorType:
        (x,) = args
        is_valid = broadcast_shape(self.shape, x.shape) == self.shape
        self.check_condition(is_valid, f"shape {x.shape} does not broadcast to {self.shape}")
        return TensorType(self.shape, x.dtype)

    def transform_layout(self, layout: Layout) -> Layout:
        return layout.broadcast(self.shape)

    def compute_source_index(self, index: Index, source: Shape) -> Index:
        return broadcast_index(index, source)


def reshape(x: Expr, shape: Sequence[Size]) -> Expr:
    """Reshape `x` to `shape`, like `numpy.reshape`. One extent may be -1."""
    extents = to_shape(shape)
    if extents.count(-1) == 1 and sizes.get_max(known_size := -sizes.compute_product(extents)) > 0:
        extents = tuple(x.size // known_size if extent == -1 else extent for extent in extents)
    x = match_element_count(x, extents)
    return x if extents == x.shape else Reshape(extents)(x)


def match_element_count(x: Expr, shape: Shape) -> Expr:
    """Return `x`, flattened if its element count and that of `shape` differ only in normal form.

    `Reshape` groups axes by their normal forms, which differ for `n` and `n // 2 + (n + 1) // 2`.
    """
    size = sizes.compute_product(shape)
    if size == x.size or not sizes.are_equal(size, x.size):
        return x
    return Slice((0,), (1,), (size,))(reshape(x, (x.size,)))


def transpose(x: Expr, perm: Sequence[int] | None = None) -> Expr:
    """Permute the axes of `x`: result axis `k` is axis `perm[k]`. By default, reverse them."""
    axes = tuple(range(x.ndim))
    order = axes[::-1] if perm is None else tuple(normalize_axis(axis, x.ndim) for axis in perm)
    return x if order == axes else Transpose(order)(x)


def strided_slice(
    x: Expr,
    starts: Sequence[Size | None],
    stops: Sequence[Size | None],
    steps: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Expr:
    """Slice `x` as `start:stop:step` along each of `axes`, by default the leading axes."""
    steps = [1] * len(starts) if steps is None else steps
    axes = range(len(starts)) if axes is None else axes
    if not len(starts) == len(stops) == len(steps) == len(axes) or 0 in list(steps):
        raise UserError(
            f"slice: starts={starts}, stops={stops}, steps={steps} and axes={axes} must have "
            "equal lengths, and steps must be nonzero"
        )
    normalize_axes(axes, x.ndim)
    spans: list[tuple[Size, int, Size]] = [(0, 1, extent) for extent in x.shape]
    for axis, start, stop, step in zip(axes, starts, stops, to_int_tuple(steps), strict=True):
        spans[axis] = _resolve_slice(x.shape[axis], start, stop, step)
    if spans == [(0, 1, extent) for extent in x.shape]:
        return x
    return Slice(*zip(*spans, strict=True))(x)


def _resolve_slice(
    extent: Size, start: Size | None, stop: Size | None, step: int
) -> tuple[Size, int, Size]:
    """Return the first index, the step and the length of `range(extent)[start:stop:step]`."""

    def wrap_negative(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        (index,) = to_shape([bound])
        return index + extent * sizes.minimum(sizes.maximum(-index, 0), 1)

    if step > 0:
        first, end = wrap_negative(start, 0), sizes.minimum(wrap_negative(stop, extent), extent)
        first, distance = sizes.maximum(first, 0), sizes.minimum(end - first, end)
    else:
        first = sizes.minimum(wrap_negative(start, extent - 1), extent - 1)
        distance = sizes.minimum(first - wrap_negative(stop, -1), first + 1)
    count = sizes.maximum(sizes.ceildiv(distance, abs(step)), 0)
    return first if count else 0, 1 if sizes.is_at_most(count, 1) else step, count


def slice_axis(x: Expr, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Expr:
    return strided_slice(x, [start], [stop], [step], [axis])


def broadcast_to(x: Expr, shape: Sequence[Size]) -> Expr:
    extents = to_shape(shape)
    return x if extents == x.shape else BroadcastTo(extents)(x)

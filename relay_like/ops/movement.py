"""Operators that copy elements: concatenation, padding, gathers and scatters.

An index read from a tensor may be negative, counting from the end. An out-of-range index is a
run-time error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import tir
from relay_like.ir.expr import Expr, Op, TensorType, format_shape, to_shape
from relay_like.ops.axes import normalize_axis, replace_item
from relay_like.ops.elementwise import convert_scalar
from relay_like.ops.injective import Injective
from relay_like.ops.views import Index
from tir import Size, sizes
from tir.ir.layout import Shape

COMBINERS = ("none", "add", "mul", "max", "min")


@dataclass(frozen=True)
class Concat(Op):
    name = "concat"

    axis: int

    def infer_type(self, *args: TensorType) -> TensorType:
        first = args[0]
        for arg in args:
            message = f"operand types {first} and {arg} may differ only along axis {self.axis}"
            self.check_condition(
                len(arg.shape) == len(first.shape) and arg.dtype == first.dtype, message
            )
            self.check_equal_extents(
                replace_item(first.shape, self.axis), replace_item(arg.shape, self.axis), message
            )
        extent = sum(arg.shape[self.axis] for arg in args)
        return TensorType(replace_item(first.shape, self.axis, extent), first.dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        stage = tir.compute(self.name, result.shape, lambda *i: tir.const(0, result.dtype))
        start: Size = 0
        for arg in args:
            if arg.shape[self.axis]:
                i = make_loop_axes(arg.shape)
                stage = stage.update(i, replace_item(i, self.axis, i[self.axis] + start), arg[i])
            start += arg.shape[self.axis]
        return stage


@dataclass(frozen=True)
class Pad(Injective):
    name = "pad"

    pads: tuple[tuple[Size, Size], ...]
    value: float

    def infer_type(self, *args: TensorType) -> TensorType:
        (x,) = args
        self.check_condition(
            len(self.pads) == len(x.shape),
            f"pads={self.pads}: expected one pair per axis of shape {x.shape}",
        )
        for pair in self.pads:
            self.check_condition(
                min(map(sizes.get_min, pair)) >= 0,
                f"pads {format_shape(pair)} must be non-negative; use a slice to crop",
            )
        extents = (extent + sum(pair) for extent, pair in zip(x.shape, self.pads, strict=True))
        return TensorType(tuple(extents), x.dtype)

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        (x,) = args
        source = [i - before for i, (before, _) in zip(index, self.pads, strict=True)]
        return x.padded(self.value)[source]

    def lower_as_copy(self, result: TensorType, x: tir.Tensor) -> tir.Stage:
        """Return a stage that fills the result and then copies `x`. It cannot be inlined."""
        filled = tir.compute(self.name, result.shape, lambda *i: tir.const(self.value, x.dtype))
        source = make_loop_axes(x.shape)
        destination = [i + before for i, (before, _) in zip(source, self.pads, strict=True)]
        return filled.update(source, destination, x[source])


@dataclass(frozen=True)
class Unfold(Injective):
    """The windows of `length` that start every `step` elements of `axis`, along a new last axis."""

    name = "unfold"

    axis: int
    length: Size
    step: Size

    def infer_type(self, *args: TensorType) -> TensorType:
        (x,) = args
        self.check_condition(
            sizes.get_min(self.length) >= 0 and sizes.get_min(self.step) >= 1,
            f"length={self.length} must be at least 0, and step={self.step} at least 1",
        )
        count = sizes.maximum((x.shape[self.axis] - self.length) // self.step + 1, 0)
        return TensorType((*replace_item(x.shape, self.axis, count), self.length), x.dtype)

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        (x,) = args
        *source, offset = index
        return x.padded()[replace_item(source, self.axis, source[self.axis] * self.step + offset)]


@dataclass(frozen=True)
class Take(Injective):
    name = "take"

    axis: int

    def infer_type(self, *args: TensorType) -> TensorType:
        x, indices = args
        check_indices(self, indices)
        return TensorType(replace_item(x.shape, self.axis, *indices.shape), x.dtype)

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        x, indices = args
        end = self.axis + len(indices.shape)
        position = normalize_index(indices[index[self.axis : end]], x.shape[self.axis])
        return x[(*index[: self.axis], position, *index[end:])]


@dataclass(frozen=True)
class GatherElements(Injective):
    name = "gather_elements"

    axis: int

    def infer_type(self, *args: TensorType) -> TensorType:
        x, indices = args
        _check_element_indices(self, x, indices, self.axis)
        return TensorType(indices.shape, x.dtype)

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        x, indices = args
        return x[
            replace_item(index, self.axis, normalize_index(indices[index], x.shape[self.axis]))
        ]


@dataclass(frozen=True)
class GatherNd(Injective):
    name = "gather_nd"

    batch_dims: int

    def infer_type(self, *args: TensorType) -> TensorType:
        x, indices = args
        return TensorType(_infer_nd_shape(self, x, indices, self.batch_dims), x.dtype)

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        x, indices = args
        return x[_compute_nd_index(index, x, indices, self.batch_dims)]


@dataclass(frozen=True)
class Scatter(Op):
    """Applies updates in row-major order. With combine="none", later updates overwrite earlier."""

    combine: str

    def compute_destination_index(self, index: Index, x: tir.Tensor, indices: tir.Tensor) -> Index:
        raise NotImplementedError

    def validate_updates(self, x: TensorType, updates: TensorType, shape: Shape) -> TensorType:
        self.check_condition(
            self.combine in COMBINERS, f"combine={self.combine!r}: expected one of {COMBINERS}"
        )
        expected = TensorType(shape, x.dtype)
        message = f"updates has type {updates}, expected {expected}"
        self.check_condition(updates.dtype == x.dtype, message)
        self.check_equal_extents(updates.shape, shape, message)
        return x

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        x, indices, updates = args
        copy = tir.compute(self.name, result.shape, lambda *i: x[i])
        if 0 in updates.shape:
            return copy
        i = make_loop_axes(updates.shape)
        destination = self.compute_destination_index(i, x, indices)
        overwrites = self.combine == "none"
        return copy.update(
            i,
            destination,
            updates[i] if overwrites else tir.apply(self.combine, copy[destination], updates[i]),
        )


@dataclass(frozen=True)
class ScatterElements(Scatter):
    name = "scatter_elements"

    axis: int

    def infer_type(self, *args: TensorType) -> TensorType:
        x, indices, updates = args
        _check_element_indices(self, x, indices, self.axis)
        return self.validate_updates(x, updates, indices.shape)

    def compute_destination_index(self, index: Index, x: tir.Tensor, indices: tir.Tensor) -> Index:
        return replace_item(index, self.axis, normalize_index(indices[index], x.shape[self.axis]))


@dataclass(frozen=True)
class ScatterNd(Scatter):
    name = "scatter_nd"

    def infer_type(self, *args: TensorType) -> TensorType:
        x, indices, updates = args
        return self.validate_updates(x, updates, _infer_nd_shape(self, x, indices, 0))

    def compute_destination_index(self, index: Index, x: tir.Tensor, indices: tir.Tensor) -> Index:
        return _compute_nd_index(index, x, indices, 0)


def make_loop_axes(shape: Sequence[Size]) -> tuple[tir.Expr, ...]:
    return tuple(tir.axis(f"u{k}", extent) for k, extent in enumerate(shape))


def normalize_index(value: tir.Expr, extent: Size) -> tir.Expr:
    """Return `value` as a bounds-checked int64 index, adding `extent` if it is negative."""
    index = tir.cast(value, "int64")
    if np.dtype(value.dtype).kind == "i":
        index = tir.where(index < 0, index + extent, index)
    return tir.checked_index(index, extent)


def _compute_nd_index(index: Index, x: tir.Tensor, indices: tir.Tensor, batch_dims: int) -> Index:
    outer_rank = len(indices.shape) - 1
    positions = (
        normalize_index(indices[(*index[:outer_rank], k)], x.shape[batch_dims + k])
        for k in range(_get_index_depth(indices.shape))
    )
    return (*index[:batch_dims], *positions, *index[outer_rank:])


def check_indices(op: Op, indices: TensorType) -> None:
    op.check_condition(
        np.dtype(indices.dtype).kind in "iu",
        f"indices has dtype {indices.dtype}, expected an integer dtype",
    )


def _check_element_indices(op: Op, x: TensorType, indices: TensorType, axis: int) -> None:
    check_indices(op, indices)
    message = (
        f"indices of shape {indices.shape} must have the rank of data shape {x.shape}, and must "
        f"not exceed that shape except along axis {axis}"
    )
    op.check_condition(len(indices.shape) == len(x.shape), message)
    pairs = zip(replace_item(indices.shape, axis), replace_item(x.shape, axis), strict=True)
    for extent, limit in pairs:
        if not sizes.is_at_most(extent, limit):
            op.check_equal_extents((extent,), (limit,), message)


def _get_index_depth(indices_shape: Shape) -> int:
    return sizes.to_static(indices_shape[-1], "the last extent of `indices`")


def _infer_nd_shape(op: Op, x: TensorType, indices: TensorType, batch_dims: int) -> Shape:
    check_indices(op, indices)
    message = (
        f"indices of shape {indices.shape} cannot address shape {x.shape} "
        f"with batch_dims={batch_dims}"
    )
    op.check_condition(0 <= batch_dims < len(indices.shape), message)
    indexed_rank = batch_dims + _get_index_depth(indices.shape)
    op.check_condition(indexed_rank <= len(x.shape), message)
    op.check_equal_extents(indices.shape[:batch_dims], x.shape[:batch_dims], message)
    return indices.shape[:-1] + x.shape[indexed_rank:]


def concat(parts: Sequence[Expr], axis: int) -> Expr:
    Concat(axis).check_condition(parts, "`parts` is empty; expected at least one tensor")
    op = Concat(normalize_axis(axis, parts[0].ndim))
    return parts[0] if len(parts) == 1 else op(*parts)


def pad(x: Expr, pads: Sequence[Sequence[Size]], value: float = 0) -> Expr:
    """Pad `x` with `value`. `pads` holds (before, after) for every axis."""
    pairs = tuple((before, after) for before, after in map(to_shape, pads))
    if pairs == ((0, 0),) * x.ndim:
        return x
    return Pad(pairs, convert_scalar(value, x.dtype).value.item())(x)


def unfold(x: Expr, axis: int, length: Size, step: Size) -> Expr:
    return Unfold(normalize_axis(axis, x.ndim), *to_shape([length, step]))(x)


def take(x: Expr, indices: Expr, axis: int = 0) -> Expr:
    """Gather `indices` from `x` along `axis`, like `numpy.take` and ONNX's Gather."""
    return Take(normalize_axis(axis, x.ndim))(x, indices)


def gather_elements(x: Expr, indices: Expr, axis: int = 0) -> Expr:
    return GatherElements(normalize_axis(axis, x.ndim))(x, indices)


def gather_nd(x: Expr, indices: Expr, batch_dims: int = 0) -> Expr:
    return GatherNd(int(batch_dims))(x, indices)


def scatter_elements(
    x: Expr, indices: Expr, updates: Expr, axis: int = 0, combine: str = "none"
) -> Expr:
    return ScatterElements(combine, normalize_axis(axis, x.ndim))(x, indices, updates)


def scatter_nd(x: Expr, indices: Expr, updates: Expr, combine: str = "none") -> Expr:
    return ScatterNd(combine)(x, indices, updates)

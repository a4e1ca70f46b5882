"""Strided layouts, which express reshape, transpose, slice and broadcast without a copy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tir.ir import sizes
from tir.ir.index import compute_dense_strides
from tir.ir.sizes import Size

Shape = tuple[Size, ...]


@dataclass(frozen=True)
class Layout:
    """A map from index `i` to the element offset `offset + sum(i * strides)`."""

    shape: Shape
    strides: tuple[Size, ...]
    offset: Size = 0

    @staticmethod
    def dense(shape: Shape, offset: Size = 0) -> Layout:
        """Return the contiguous row-major layout of `shape`."""
        return Layout(shape, compute_dense_strides(shape), offset)

    @property
    def has_unit_stride(self) -> bool:
        """Whether the last axis is contiguous in memory."""
        return not self.shape or self.shape[-1] in (0, 1) or self.strides[-1] == 1

    @property
    def stored_size(self) -> Size:
        """The element count, with each broadcast axis counted once."""
        return sizes.compute_product(compress(self.shape, self.strides))

    @property
    def bounds(self) -> tuple[Size, Size]:
        """The half-open range (start, stop) of element offsets. The layout must be nonempty."""
        lowest = highest = self.offset
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if sizes.get_typical(stride) < 0:
                lowest += (extent - 1) * stride
            else:
                highest += (extent - 1) * stride
        return lowest, highest + 1

    @property
    def span(self) -> range:
        """The range of element offsets that covers this layout for all run-time sizes."""
        if 0 in self.shape:
            return range(0)
        start, stop = self.bounds
        return range(sizes.get_min(start), sizes.get_max(stop))

    def __post_init__(self) -> None:
        object.__setattr__(self, "strides", normalize_strides(self.shape, self.strides))

    def make_array_view(self, memory: NDArray[Any]) -> NDArray[Any]:
        """Return a view of the flat array `memory`. Raise ValueError if `span` exceeds it."""
        shape = sizes.to_static_shape(self.shape, "the shape of an array")
        offset, *strides = sizes.to_static_shape((self.offset, *self.strides), "an array's layout")
        byte_offset = 0 if 0 in shape else offset * memory.itemsize
        byte_strides = [stride * memory.itemsize for stride in strides]
        raw = memory.view(np.uint8)
        return np.ndarray(shape, memory.dtype, raw, byte_offset, byte_strides)

    def transpose(self, perm: Sequence[int]) -> Layout:
        """Reorder the axes by `perm`. An axis that `perm` omits is fixed at index 0."""
        return Layout(
            apply_permutation(self.shape, perm), apply_permutation(self.strides, perm), self.offset
        )

    def slice(self, starts: Sequence[Size], steps: Sequence[int], shape: Shape) -> Layout:
        start_offset = sum(
            start * stride for start, stride in zip(starts, self.strides, strict=True)
        )
        strides = tuple(step * stride for step, stride in zip(steps, self.strides, strict=True))
        return Layout(shape, strides, self.offset + start_offset)

    def broadcast(self, shape: Shape) -> Layout:
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + self.strides, self.offset)

    def reshape(self, shape: Shape) -> Layout | None:
        """Return this layout reshaped to `shape`, or None if the reshape requires a copy."""
        if 0 in shape:
            return Layout.dense(shape, self.offset)
        strides: list[Size] = [0] * len(shape)
        for old, new in iter_reshape_groups(self.shape, shape):
            step = self.strides[old[-1]]
            for axis in reversed(new):
                strides[axis], step = step, step * shape[axis]
            for outer, inner in pairwise(old):
                if self.strides[outer] != self.strides[inner] * self.shape[inner]:
                    return None
        return Layout(shape, tuple(strides), self.offset)


def normalize_strides(shape: Shape, strides: Sequence[Size]) -> tuple[Size, ...]:
    """Return `strides` with 0 for each unit axis of `shape`, so equality ignores those axes."""
    return tuple(0 if n in (0, 1) else stride for n, stride in zip(shape, strides, strict=True))


def iter_reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the minimal groups of `old` and `new` axes with equal sizes, omitting unit axes."""
    old_axes = (axis for axis, extent in enumerate(old) if extent != 1)
    new_axes = (axis for axis, extent in enumerate(new) if extent != 1)
    for first in old_axes:
        old_group, new_group = [first], [next(new_axes)]
        while (old_size := sizes.compute_product(apply_permutation(old, old_group))) != (
            new_size := sizes.compute_product(apply_permutation(new, new_group))
        ):
            if sizes.divide_exactly(new_size, old_size) is not None:
                old_group.append(next(old_axes))
            else:
                new_group.append(next(new_axes))
        yield old_group, new_group


def apply_permutation[Item](values: Sequence[Item], perm: Sequence[int]) -> tuple[Item, ...]:
    return tuple(values[axis] for axis in perm)


def invert_permutation(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))

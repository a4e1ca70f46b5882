"""How Winograd's tiles cover the output of a 2-D or a 1-D convolution.

A tile is (n, y, x) in a grid, and has the elements (a, b). Its pixels are (n, h, w). The window is
divided into parts, which the GEMM sums like additional channels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from schedules.algorithms.winograd.transforms import IDENTITY, Transform
from schedules.workloads.definitions import Conv
from tir import Expr, Loop, Schedule, Size, Stage, fused, sizes, to_index

MAX_SIGNAL_TILE = 6  # A longer tile saves little more, and rounds far more.

Offset = Expr | int
Indices = tuple[Offset, ...]


@dataclass(frozen=True)
class Tiling:
    """Square tiles of an image. Each phase of a stride is one part of the window."""

    spans: ClassVar[tuple[int, ...]] = (4, 6)

    conv: Conv
    transform: Transform

    @staticmethod
    def count_taps(conv: Conv, span: int) -> int:
        """Return the length of each part of the window of `conv`."""
        return math.ceil(max(conv.window) / conv.strides[0])

    @property
    def is_supported(self) -> bool:
        return self.conv.dilations == (1, 1) and self.conv.strides[0] == self.conv.strides[1]

    @property
    def transforms(self) -> tuple[Transform, Transform]:
        """The transforms along `a` and `b`."""
        return self.transform, self.transform

    @property
    def plane_count(self) -> int:
        return math.prod(transform.span for transform in self.transforms)

    @property
    def part_counts(self) -> tuple[int, int]:
        return self.conv.strides[0], self.conv.strides[0]

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        batch, height, width, _ = self.conv.out.shape
        size = self.transform.size
        return batch, sizes.ceildiv(height, size), sizes.ceildiv(width, size)

    def count_steps(self, step_count: int, lanes: int) -> int:
        """Return the GEMM's reduction steps for each part, given those that its channels need."""
        return step_count

    def get_pixel(self, tile: Sequence[Expr], a: Offset, b: Offset) -> tuple[Expr, Expr, Expr]:
        n, y, x = tile
        return n, y * self.transform.size + a, x * self.transform.size + b

    def get_tap(self, part: Sequence[Expr], r: int, s: int) -> Indices:
        """Return the index into the window of the tap (`r`, `s`) of `part`."""
        return r * self.conv.strides[0] + part[0], s * self.conv.strides[0] + part[1]

    def get_input_index(self, pixel: Sequence[Expr], tap: Sequence[Offset]) -> tuple[Expr, ...]:
        n, *position = self.get_output_index(pixel)
        axes = enumerate(zip(position, tap, self.conv.dilations, strict=True))
        return n, *(self.conv.compute_input_index(axis, x, r * d) for axis, (x, r, d) in axes)

    def get_output_index(self, pixel: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(pixel)

    def is_inside(self, pixel: Sequence[Expr], axis: int) -> Expr:
        """Return whether `pixel` is inside the output along the tile's `axis`."""
        return pixel[1 + axis] < (1, *self.conv.out.shape[1:-1])[axis - 2]

    def locate_output(self, at: Sequence[Expr]) -> Indices:
        """Return (n, y, x, a, b) for the output index `at`."""
        n, h, w = at
        size = self.transform.size
        return n, h // size, w // size, h % size, w % size

    def split_output(self, s: Schedule, out: Stage) -> tuple[Schedule, Loop, tuple[Loop, ...]]:
        """Split the pixels of `out` into one loop over the tiles, and those inside a tile."""
        n, h, w, _ = s.loops(out)
        s = s.split(h, self.transform.size).split(w, self.transform.size)
        s = s.reorder(h.outer, w.outer, h.inner, w.inner).fuse(n, h.outer, w.outer)
        return s, fused(n, h.outer, w.outer), (h.inner, w.inner)


@dataclass(frozen=True)
class SignalTiling(Tiling):
    """Tiles of one row, whose elements are a dilation apart. `x` is the offset below the dilation.

    One transform rounds less than two, so the spans are larger. Parts are consecutive runs of taps.
    """

    spans = (6, 8, 10)

    @staticmethod
    def count_taps(conv: Conv, span: int) -> int:
        (length,) = conv.window
        return min(range(1, span), key=lambda taps: math.ceil(length / taps) / (span - taps + 1))

    @property
    def is_supported(self) -> bool:
        is_contiguous = self.conv.strides == (1,) and self.conv.data.strides[-1] == 1
        return is_contiguous and self.transform.size <= MAX_SIGNAL_TILE

    @property
    def transforms(self) -> tuple[Transform, Transform]:
        return IDENTITY, self.transform

    @property
    def part_counts(self) -> tuple[int, int]:
        return 1, math.ceil(self.conv.window[0] / self.transform.taps)

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        (batch, length, _), (dilation,) = self.conv.out.shape, self.conv.dilations
        return batch, sizes.ceildiv(length, self.transform.size * dilation), dilation

    def count_steps(self, step_count: int, lanes: int) -> int:
        """Round `step_count` up, so that no vector of the input transform spans two parts."""
        return step_count if self.part_counts[1] == 1 else sizes.ceildiv(step_count, lanes) * lanes

    def get_pixel(self, tile: Sequence[Expr], a: Offset, b: Offset) -> tuple[Expr, Expr, Expr]:
        n, y, x = tile
        return n, to_index(0), (y * self.transform.size + b) * self.conv.dilations[0] + x

    def get_tap(self, part: Sequence[Expr], r: int, s: int) -> Indices:
        return (part[1] * self.transform.taps + s,)

    def get_output_index(self, pixel: Sequence[Expr]) -> tuple[Expr, ...]:
        return pixel[0], pixel[2]

    def locate_output(self, at: Sequence[Expr]) -> Indices:
        (n, w), (dilation,), size = at, self.conv.dilations, self.transform.size
        return n, w // dilation // size, w % dilation, 0, w // dilation % size

    def split_output(self, s: Schedule, out: Stage) -> tuple[Schedule, Loop, tuple[Loop, ...]]:
        n, w, _ = s.loops(out)
        s = s.split(w, self.conv.dilations[0]).split(w.outer, self.transform.size)
        s = s.reorder(w.inner, w.outer.inner).fuse(n, w.outer.outer, w.inner)
        return s, fused(n, w.outer.outer, w.inner), (w.outer.inner,)


def get_tiling_class(conv: Conv) -> type[Tiling]:
    return SignalTiling if len(conv.window) == 1 else Tiling

"""Col2Im: the sum of overlapping windows, one axis at a time."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from relay_like import ops
from relay_like.frontend.decompose.movement import Pads, move_axis
from relay_like.frontend.decompose.tables import fold_table, make_window_table
from relay_like.frontend.decompose.values import full
from relay_like.ir.expr import Expr
from relay_like.ops.axes import replace_item
from tir import Size, sizes

MAX_SHIFTED_TERMS = 64  # With more, one scatter is smaller than a sum of shifted copies.


@dataclass(frozen=True)
class _Axis:
    """An image axis, on which a tap is at `window * stride + tap * dilation - pad`."""

    size: Size
    tap_count: int
    stride: int
    dilation: int
    pad: int

    def group_taps(self) -> list[list[int]]:
        """Group the taps that are adjacent within one stride."""
        taps = range(self.tap_count)
        if self.dilation > 1:
            return [[tap] for tap in taps]
        return [
            list(x) for _, x in itertools.groupby(taps, lambda t: (t - self.pad) // self.stride)
        ]

    def shift_taps(self, x: Expr, index: int, taps: Sequence[int]) -> Expr:
        """Move `taps` of `x`, [..., taps, windows, ...] at `index`, to their [phase, row]."""
        row, phase = divmod(taps[0] * self.dilation - self.pad, self.stride)
        row_count = sizes.ceildiv(self.size, self.stride)
        starts, stops = [taps[0], max(-row, 0)], [taps[-1] + 1, sizes.maximum(row_count - row, 0)]
        part = ops.strided_slice(x, starts, stops, axes=[index, index + 1])
        before = sizes.minimum(max(row, 0), row_count)
        pads: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
        pads[index] = phase, self.stride - phase - len(taps)
        pads[index + 1] = before, sizes.maximum(row_count - before - part.shape[index + 1], 0)
        shape = (*x.shape[:index], self.stride, row_count, *x.shape[index + 2 :])
        return ops.reshape(ops.pad(part, pads), shape)

    def scatter_taps(self, x: Expr, index: int) -> Expr:
        """Return the result of `add_windows`, computed by a scatter."""
        window_count, outer, inner = x.shape[index + 1], x.shape[:index], x.shape[index + 2 :]
        table = ops.transpose(
            make_window_table(window_count, self.stride, self.tap_count, self.dilation)
        )
        updates = ops.reshape(x, (*outer, table.size, *inner))
        targets = fold_table(ops.reshape(table, (table.size, *[1] * len(inner))))
        extent = (
            self.pad + self.size + (self.tap_count - 1) * self.dilation + window_count * self.stride
        )
        zeros = full(replace_item(updates.shape, index, extent), 0, x.dtype)
        y = ops.scatter_elements(
            zeros, ops.broadcast_to(targets, updates.shape), updates, index, "add"
        )
        return ops.slice_axis(y, index, self.pad, self.pad + self.size)

    def add_windows(self, x: Expr, index: int) -> Expr:
        """Replace the axes [taps, windows] of `x` at `index` with this image axis."""
        if len(groups := self.group_taps()) > MAX_SHIFTED_TERMS:
            return self.scatter_taps(x, index)
        total = functools.reduce(ops.add, (self.shift_taps(x, index, taps) for taps in groups))
        shape = (*x.shape[:index], self.stride * total.shape[index + 1], *x.shape[index + 2 :])
        return ops.slice_axis(
            ops.reshape(move_axis(total, index, index + 1), shape), index, 0, self.size
        )


def fold_blocks(
    x: Expr,
    image: Sequence[Size],
    block: Sequence[int],
    dilations: Sequence[int],
    pads: Pads,
    strides: Sequence[int],
) -> Expr:
    """Accumulate the columns `x`, [N, C * block, windows], into [N, C, *image]."""
    befores = sizes.to_static_shape((before for before, _ in pads), "the padding")
    axes = list(map(_Axis, image, block, strides, dilations, befores, strict=True))
    window_counts = [
        sizes.ceildiv(axis.size + sum(pair) - (axis.tap_count - 1) * axis.dilation, axis.stride)
        for axis, pair in zip(axes, pads, strict=True)
    ]
    y = ops.reshape(x, (x.shape[0], x.shape[1] // math.prod(block), *block, *window_counts))
    index = 1 + len(axes)
    for axis in axes:  # `y` is [N, C, remaining taps, finished axes, remaining windows].
        y = axis.add_windows(move_axis(y, 2, index), index)
    return y

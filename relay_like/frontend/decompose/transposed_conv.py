"""Transposed convolution as ordinary convolutions, without zero insertion.

Along an axis, output `q * stride + phase` reads the same taps for every `q`, so each phase is a
convolution of stride 1. Neighboring phases with the same geometry share a convolution, as
additional filters.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.movement import Pads, gather_by_table, pad
from relay_like.frontend.decompose.reductions import apply_channel_affine
from relay_like.frontend.decompose.values import full, make_unroll_range
from relay_like.ir.expr import Array, Expr
from tir import Size
from tir.ir.sizes import ceildiv, get_min, to_static, to_static_shape


@dataclass(frozen=True)
class _PhaseGroup:
    taps: Array  # [phase, tap] kernel indices, in convolution order.
    dilation: int
    pads: tuple[int, Size]
    row_count: Size


def _compute_phase_groups(
    size: Size, kernel: int, stride: int, dilation: int, before: int, output_size: Size
) -> list[_PhaseGroup]:
    """Group the `stride` output phases of one axis by their convolution geometry."""
    row_count = ceildiv(output_size, stride)
    phase_taps: list[list[int]] = [[] for _ in make_unroll_range(stride)]
    for tap in reversed(range(kernel)):
        phase_taps[(tap * dilation - before) % stride].append(tap)

    def compute_offsets(taps: list[int]) -> list[int]:
        return [(tap * dilation - before) // stride for tap in taps]

    return [
        _PhaseGroup(
            np.array(list(phases), np.int64),
            dilation // math.gcd(dilation, stride),
            (offsets[0], row_count - offsets[-1] - size) if offsets else (0, 0),
            row_count,
        )
        for offsets, phases in itertools.groupby(phase_taps, compute_offsets)
    ]


def _convolve_phase_block(x: Expr, weight: Expr, groups: int, block: Sequence[_PhaseGroup]) -> Expr:
    """Compute the phases in `block`, as [N, filters, rows0, phases0, rows1, phases1, ...]."""
    batch, channels = x.shape[:2]
    rank, filters = len(block), weight.shape[1]
    counts, window = zip(*(axis.taps.shape for axis in block), strict=True)
    rows = [axis.row_count for axis in block]
    shape = (batch, groups * filters, *itertools.chain(*zip(rows, counts, strict=True)))
    if 0 in window:
        return full(shape, 0, x.dtype)
    for axis in reversed(range(rank)):
        weight = gather_by_table(weight, block[axis].taps, 2 + axis)
    weight = ops.reshape(weight, (groups, channels // groups, *weight.shape[1:]))
    weight = ops.transpose(weight, (0, *range(3, weight.ndim, 2), 2, 1, *range(4, weight.ndim, 2)))
    weight = ops.reshape(weight, (groups * math.prod(counts) * filters, -1, *window))
    amounts = [to_static_shape(axis.pads, "the padding of the convolution") for axis in block]
    pads = [[max(amount, 0) for amount in pair] for pair in amounts]
    y = ops.conv(x, weight, dilations=[axis.dilation for axis in block], pads=pads, groups=groups)
    y = pad(y, [(0, 0), (0, 0), *([min(amount, 0) for amount in pair] for pair in amounts)])
    y = ops.reshape(y, (batch, groups, *counts, filters, *rows))
    interleaved = itertools.chain(*((3 + rank + axis, 2 + axis) for axis in range(rank)))
    return ops.reshape(ops.transpose(y, (0, 1, 2 + rank, *interleaved)), shape)


def conv_transpose(
    x: Expr,
    weight: Expr,
    bias: Expr | None,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Pads,
    groups: int,
) -> Expr:
    """Compute the transposed convolution of `x` with `weight`, [C, filters / groups, *kernel].

    Positive `pads` crop the result, and negative `pads` extend it.
    """
    if x.ndim != weight.ndim or x.shape[1] != weight.shape[0] or groups < 1 or x.shape[1] % groups:
        raise UserError(
            f"weight shape {weight.shape} with groups={groups} is incompatible with input shape "
            f"{x.shape}"
        )
    sizes, axes = [], []
    window = to_static_shape(weight.shape[2:], "the kernel size")
    geometry = zip(x.shape[2:], window, strides, dilations, pads, strict=True)
    for size, kernel, stride, dilation, (before, after) in geometry:
        sizes.append((size - 1) * stride + (kernel - 1) * dilation + 1 - before - after)
        if min(stride, dilation) < 1 or get_min(sizes[-1]) < min(get_min(size), 1):
            raise UserError(
                f"stride={stride}, dilation={dilation} and output size {sizes[-1]} must all be "
                "positive"
            )
        start = to_static(before, "the padding of the convolution")
        axes.append(_compute_phase_groups(size, kernel, stride, dilation, start, sizes[-1]))

    def concat_phases(selected: tuple[_PhaseGroup, ...]) -> Expr:
        if len(selected) == len(axes):
            return _convolve_phase_block(x, weight, groups, selected)
        parts = [concat_phases((*selected, phases)) for phases in axes[len(selected)]]
        return ops.concat(parts, 3 + 2 * len(selected))

    y = concat_phases(())
    merged_sizes = [rows * count for rows, count in zip(y.shape[2::2], y.shape[3::2], strict=True)]
    y = ops.reshape(y, (*y.shape[:2], *merged_sizes))
    return apply_channel_affine(
        ops.strided_slice(y, [0] * y.ndim, (*y.shape[:2], *sizes)), None, bias
    )

"""Fold the loops of a transfer into two-dimensional DMA instructions."""

from collections.abc import Iterator

import numpy as np

from loopwright_runtime.arrays import Array
from loopwright_runtime.vta.encoding import MAX_PAD, MAX_TRANSFER_SIZE, Instruction
from tir.vta.tracing import Command, Dimension

ZEROS = -1  # the `dram_base` of a load that reads zeros, for padding that the DMA cannot add


def fold_transfer(command: Command) -> Iterator[Instruction]:
    """Yield the instructions of `command`, with `dram_base` relative to its argument."""
    dimensions = _merge_dimensions(command)
    columns = rows = Dimension(1, (0, 0))
    if dimensions and dimensions[-1].strides == (1, 1):
        columns = dimensions.pop()
    if dimensions:
        scratchpad_stride, dram_stride = dimensions[-1].strides
        if scratchpad_stride == columns.extent and 0 <= dram_stride <= MAX_TRANSFER_SIZE:
            rows = dimensions.pop()
    outer_shape = [dimension.extent for dimension in dimensions]
    shape = (*outer_shape, rows.extent, columns.extent)
    for point in np.ndindex(*outer_shape):
        sram_base, dram_base = (
            base + sum(step * x.strides[operand] for step, x in zip(point, dimensions, strict=True))
            for operand, base in enumerate(command.bases)
        )
        transfer = command.template._replace(
            sram_base=sram_base,
            dram_base=dram_base,
            y_size=rows.extent,
            x_size=columns.extent,
            x_stride=rows.strides[1] if rows.extent > 1 else columns.extent,
        )
        if command.mask is None:
            yield transfer
        else:
            yield from _apply_padding(transfer, command.mask.reshape(shape)[point])


def _merge_dimensions(command: Command) -> list[Dimension]:
    """Drop unit dimensions, and merge adjacent ones that are contiguous and have no padding."""
    merged: list[Dimension] = []
    can_merge = False
    for axis, dimension in enumerate(command.dimensions):
        if dimension.extent == 1:
            continue
        is_uniform = command.mask is None or not np.diff(command.mask, axis=axis).any()
        spans = tuple(stride * dimension.extent for stride in dimension.strides)
        if can_merge and is_uniform and merged[-1].strides == spans:
            dimension = dimension._replace(extent=merged.pop().extent * dimension.extent)
        merged.append(dimension)
        can_merge = is_uniform
    return merged


def _apply_padding(load: Instruction, mask: Array) -> Iterator[Instruction]:
    """Yield loads that read the elements of `load` where `mask` is true, and zeros elsewhere."""
    rows, columns = np.flatnonzero(mask.any(1)).tolist(), np.flatnonzero(mask.any(0)).tolist()
    if rows and mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].all():
        pads = rows[0], load.y_size - 1 - rows[-1], columns[0], load.x_size - 1 - columns[-1]
        if max(pads) <= MAX_PAD:
            yield load._replace(
                dram_base=load.dram_base + rows[0] * load.x_stride + columns[0],
                y_size=len(rows),
                x_size=len(columns),
                **dict(zip(("y_pad_0", "y_pad_1", "x_pad_0", "x_pad_1"), pads, strict=True)),
            )
            return
    for row, row_mask in enumerate(mask):
        for run in np.split(np.arange(load.x_size), np.flatnonzero(np.diff(row_mask)) + 1):
            start = int(run[0])
            dram_base = load.dram_base + row * load.x_stride + start
            yield load._replace(
                sram_base=load.sram_base + row * load.x_size + start,
                dram_base=dram_base if row_mask[start] else ZEROS,
                y_size=1,
                x_size=len(run),
                x_stride=len(run),
            )

"""Schedule the stages around Winograd's GEMM: copies, transforms and a fused consumer."""

import math

import tir
from schedules.algorithms.depthwise import Window
from schedules.algorithms.line_buffered import split_into_bands
from schedules.algorithms.winograd.arithmetic import INTEGER_DTYPES
from schedules.algorithms.winograd.guard import schedule_guard
from schedules.algorithms.winograd.stages import (
    WinogradStages,
)
from schedules.algorithms.winograd.tiling import Tiling
from schedules.components.channel_groups import find_byte_pairs
from schedules.machine import Machine
from schedules.workloads.definitions import Conv, Pool
from tir import Loop, Schedule, Stage, sizes

MAX_UNROLLED_COPY_VECTORS = 4
PLANE_PADDING = 16  # elements: one cache line


def is_integer(conv: Conv) -> bool:
    return (conv.data.dtype, conv.weight.dtype, conv.accumulator_dtype) == INTEGER_DTYPES


def count_channels(conv: Conv) -> int:
    return conv.weight.typical_shape[-2] * math.prod(conv.strides)


def prefetch_signals(s: Schedule, stages: WinogradStages, tiling: Tiling, block: int) -> Schedule:
    """During the GEMM, prefetch what the transforms access next, since they would wait for it.

    That is the next block of the input, and this block of the output and the epilogue's operands.
    """
    _, b, t, k = stages.products.axes
    at = s.loop(s.names[stages.products], "t").outer
    image, _, *operands = stages.inputs
    for tensor in (image, *operands, stages.out):
        _, pixel_stride, channel_stride = tensor.strides
        if isinstance(pixel_stride, int) and pixel_stride and channel_stride == 1:
            lead = block + tiling.conv.dilations[0] if tensor is image else 0
            indices = 0, (t + lead) * tiling.transform.size + b, k
            s = s.prefetch(tensor, at, indices=indices)
    return s


def schedule_line_buffer(
    stages: WinogradStages, consumer: Conv | Pool, window: Window, machine: Machine
) -> Schedule:
    """Schedule `consumer` to read a ring buffer of tile rows instead of a whole image."""
    parameters = consumer.make_parameters("after_")
    out = consumer.make_stage("out", stages.out, parameters)
    s = tir.schedule((*stages.inputs, *parameters), [out]).inline(stages.out)
    s, band, step = split_into_bands(
        window.schedule_nest(s, machine, consumer, out, parameters), out, machine
    )
    n, y, x, a, b, k = s.loops(stages.tiles)
    s = s.storage(stages.tiles, n, y, a, x, b, k)
    return s.compute_at(stages.tiles, step).store_at(stages.tiles, band)


def schedule_output_transform(
    s: Schedule, stages: WinogradStages, at: Loop, lanes: int
) -> Schedule:
    """Compute the output transform in registers at `at`, with the direct fallback on demand."""
    if stages.fallback:
        guard, plain_weights, direct = stages.fallback
        s = s.compute_at(direct, at).on_demand(direct).precompute(plain_weights)
        a, b, t, k, *reduction = s.loops(direct)
        s = s.reorder(t, a, *reduction, b, k).unroll(b).vectorize(k)
        s = schedule_guard(s, guard, at, lanes)
    s = _compute_in_registers(s, stages.result, at)
    return _compute_in_registers(s, stages.result_rows, at, by_column=True)


def schedule_input_transform(s: Schedule, stages: WinogradStages, at: Loop, lanes: int) -> Schedule:
    a, b, t, c = s.loops(stages.data)
    s = set_padded_layout(s.compute_at(stages.data, at), stages.data, lanes).split(c, lanes, "peel")
    s = s.reorder(t, c.outer, a, b, c.inner).unroll(a, b).vectorize(c.inner)
    return _compute_in_registers(s, stages.data_rows, c.outer, by_column=True)


def schedule_space_to_depth(s: Schedule, conv: Conv, phases: Stage, lanes: int) -> Schedule:
    n, h, _, y, x, c = s.loops(phases)
    s = s.fuse(n, h).parallel(tir.fused(n, h))
    if conv.data.strides[-1] == 1 and (find_byte_pairs(conv.data) or not is_integer(conv)):
        return s.split(c, lanes, "peel").vectorize(c.inner)
    return s.unroll(y, x, c) if count_channels(conv) <= MAX_UNROLLED_COPY_VECTORS * lanes else s


def _compute_in_registers(s: Schedule, stage: Stage, at: Loop, by_column: bool = False) -> Schedule:
    *outer, lane = s.loops(stage)
    s = s.compute_at(stage, at).unroll(*outer).vectorize(lane)
    return s.reorder(outer[1], outer[0]) if by_column else s


def set_padded_layout(s: Schedule, stage: Stage, lanes: int) -> Schedule:
    """Pad each plane of `stage` by a cache line, to avoid set conflicts within a tile."""
    a, b, t, c = s.loops(stage)[:4]
    return s.storage(
        stage, a, b, t, c, pad={b: PLANE_PADDING, t: -sizes.get_max(stage.shape[-1]) % lanes}
    )

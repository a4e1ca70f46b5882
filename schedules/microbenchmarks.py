"""Kernels that saturate one hardware resource, to measure the ceilings of a roofline model."""

import math

import tir
from tir.ir import dtypes

# Twelve independent accumulators hide the multiply-add latency, and fit in sixteen registers.
ROW_COUNT, VECTOR_COUNT = 4, 3
STEP_COUNT, REPEAT_COUNT = 256, 128  # about 50 microseconds per call, with all operands in L1
STREAM_SHAPE = (64, 8192, 64)  # 128 MB of float32, which exceeds the caches


def make_peak_flops_schedule(target: tir.Target) -> tuple[tir.Schedule, int]:
    """Return a kernel bound by float32 multiply-adds on `target`, and its flop count."""
    width = VECTOR_COUNT * target.lanes
    a, b = tir.placeholder("a", (STEP_COUNT, ROW_COUNT)), tir.placeholder("b", (width,))
    repeat, step = tir.axis("repeat", REPEAT_COUNT), tir.axis("step", STEP_COUNT)
    out = tir.compute(
        "sums", (ROW_COUNT, width), lambda i, j: tir.sum(a[step, i] * b[j], repeat, step)
    )
    s = tir.schedule([a, b], [out])
    i, j, *reduction_loops = s.loops(out)
    s = s.split(j, target.lanes).reorder(*reduction_loops, i, j.outer, j.inner)
    return s.unroll(i, j.outer).vectorize(
        j.inner
    ), 2 * ROW_COUNT * width * STEP_COUNT * REPEAT_COUNT


def make_memory_stream_schedule() -> tuple[tir.Schedule, int]:
    """Return a kernel that writes a large buffer and reads it back, and the bytes transferred."""
    partition_count, row_count, width = STREAM_SHAPE
    x, row = tir.placeholder("x", (partition_count, width)), tir.axis("row", row_count)
    buffer = tir.compute("large", STREAM_SHAPE, lambda p, i, j: x[p, j])
    out = tir.compute("sums", x.shape, lambda p, j: tir.sum(buffer[p, row, j], row))
    s = tir.schedule([x], [out])
    write_task, _, write_lane = s.loops(buffer)
    read_task, read_lane, read_row = s.loops(out)
    s = s.parallel(write_task).vectorize(write_lane)
    s = s.reorder(read_row, read_lane).parallel(read_task).vectorize(read_lane)
    return s, 2 * math.prod(STREAM_SHAPE) * dtypes.get_itemsize(buffer.dtype)

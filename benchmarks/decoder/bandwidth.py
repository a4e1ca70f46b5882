"""Measure the memory bandwidth that bounds decoding."""

import numpy as np

import tir

SHAPE = (16, 4, 1 << 16, 16)  # tasks, interleaved streams, cache lines, lanes: 256 MB


def measure_read_bandwidth(thread_count: int) -> float:
    """Return the bytes a second at which `thread_count` threads read a buffer from memory."""
    task_count, stream_count, line_count, lane_count = SHAPE
    x = tir.placeholder("x", SHAPE, "int32")
    line, stream = tir.axis("line", line_count), tir.axis("stream", stream_count)
    sums = tir.compute(
        "sums", (task_count, lane_count), lambda p, j: tir.sum(x[p, stream, line, j], line, stream)
    )
    s = tir.schedule([x], [sums])
    task, lane, line_loop, stream_loop = s.loops(sums)
    s = s.reorder(line_loop, stream_loop, lane).unroll(stream_loop).vectorize(lane).parallel(task)
    array = np.ones(SHAPE, np.int32)
    with tir.build(s, threads=thread_count).model as model:
        return array.nbytes / model.time({"x": array}, runs=20).best

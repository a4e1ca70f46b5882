"""Measure peak multiply-add throughput and memory bandwidth with microbenchmark kernels."""

from collections.abc import Callable

import numpy as np

import tir
from loopwright_runtime import Model
from schedules.microbenchmarks import make_memory_stream_schedule, make_peak_flops_schedule
from tir.linker.library import Library

Load = Callable[[Library, int], Model]  # loads locally or on a board, with a thread count

MEASUREMENT_SECONDS = 0.1


def measure_peak_gflops(target: str, load: Load = Library.load) -> float:
    """Return the single-thread float32 GFLOP/s of `target`, from the fastest of many short runs."""
    cpu = tir.Target.parse(target)
    schedule, flop_count = make_peak_flops_schedule(cpu)
    kernel = tir.build(schedule, cpu)
    feeds = kernel.make_feeds(*map(_make_input, schedule.inputs))
    with load(kernel.library, 1) as model:
        return 1e-9 * flop_count / model.time(feeds, seconds=MEASUREMENT_SECONDS).best


def measure_memory_gbps(target: str, threads: int, load: Load = Library.load) -> float:
    """Return the GB/s at which `threads` threads write a large buffer and read it back."""
    schedule, byte_count = make_memory_stream_schedule()
    kernel = tir.build(schedule, target)
    feeds = kernel.make_feeds(*map(_make_input, schedule.inputs))
    with load(kernel.library, threads) as model:
        return 1e-9 * byte_count / model.time(feeds, runs=3, warmup=1).best


def _make_input(tensor: tir.Tensor) -> np.ndarray:
    return np.ones(tuple(map(tir.ir.sizes.get_typical, tensor.shape)), np.float32)

"""Compare a dynamic library's size, build time and memory with those of a static one."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.footprint import measure_call_overhead, read_status_mb
from benchmarks.support.dynamic_models import DynamicModel, Range, Shape, format_shape, load_library
from benchmarks.support.dynamic_speed import time_call

REPEAT_COUNT = 3


def call_in_new_process[T](function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def time_uncached_build(
    model: DynamicModel, path: Path, threads: int, shape: Shape | None
) -> float:
    """Return the wall time of importing, building and exporting `model`. Disables the cache."""
    os.environ["LOOPWRIGHT_CACHE"] = "off"
    start = time.perf_counter()
    model.build_library(path, threads, shape)
    return time.perf_counter() - start


def measure_resident_memory(
    model: DynamicModel, library: Path, threads: int, shapes: list[Shape]
) -> list[float]:
    """Return the growth of resident memory in MB after loading and running each of `shapes`."""
    requests = [model.make_feeds(shape) for shape in shapes]
    initial_mb, growth = read_status_mb("VmRSS"), []
    run = load_library(library, threads)
    for feeds in requests:
        run(feeds)
        growth.append(read_status_mb("VmRSS") - initial_mb)
    return growth


def time_first_call(
    model: DynamicModel, library: Path, threads: int, shape: Shape
) -> tuple[float, float]:
    """After a call at the minimum shape, return the first and the median later time at `shape`."""
    run, feeds = load_library(library, threads), model.make_feeds(shape)
    run(model.make_feeds(model.get_shape("min")))
    first, *later = (time_call(run, feeds) for _ in range(1 + REPEAT_COUNT))
    return first, statistics.median(later)


def report_footprint(model: DynamicModel, threads: int) -> None:
    """Build `model` for its ranges and for its typical shape, and print the cost of each."""
    shapes = [model.get_shape(bound) for bound in ("min", "typical", "max")]
    typical = shapes[1]
    print(f"{model.name}, {threads} thread(s), against a static {format_shape(typical)} build")
    with tempfile.TemporaryDirectory() as directory:
        dynamic, static = Path(directory, "dynamic.so"), Path(directory, "static.so")
        build_seconds = [
            call_in_new_process(time_uncached_build, model, path, threads, shape)
            for path, shape in ((dynamic, None), (static, typical))
        ]
        _print_ratio("build time", "s", *build_seconds)
        _print_ratio("library size", "MB", *(p.stat().st_size / 1e6 for p in (dynamic, static)))
        memory = call_in_new_process(measure_resident_memory, model, dynamic, threads, shapes)
        baseline = call_in_new_process(measure_resident_memory, model, static, threads, [typical])
        _print_ratio("resident memory", "MB", memory[1], baseline[0])
        for shape, megabytes in zip(shapes, memory, strict=True):
            print(f"  resident memory after {format_shape(shape)}: {megabytes:.1f} MB")
        times = call_in_new_process(time_first_call, model, dynamic, threads, typical)
        _print_ratio(
            "first call at a new shape, against later calls", "ms", *(1e3 * t for t in times)
        )


def report_call_overhead(threads: int) -> None:
    """Print the call time of a one-operator model with a dynamic and with a static batch size."""
    batches = (Range(1, 32, 1).make_dim(), 1)
    times = [measure_call_overhead(threads, batch)["call_microseconds"] for batch in batches]
    print(f"one operator, {threads} thread(s), against a static build")
    _print_ratio("call time", "us", *times)


def _print_ratio(label: str, unit: str, value: float, baseline: float) -> None:
    summary = f"{value:.1f} {unit} against {baseline:.1f} {unit} ({value / baseline:.2f}x)"
    print(f"  {label}: {summary}", flush=True)

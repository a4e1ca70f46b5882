"""Time one dynamic library over many shapes, interleaved with static builds and other engines."""

import itertools
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from random import Random

import numpy as np

from benchmarks.race import (
    Feeds,
    Run,
    compute_output,
    compute_relative_error,
    load_onnxruntime,
    load_openvino,
)
from benchmarks.support.dynamic_models import DynamicModel, format_shape, load_library
from benchmarks.support.engine_process import EngineProcess

TOLERANCE = 1e-4
MEAN_LENGTH, LOG_LENGTH_DEVIATION = 48, 0.7
BATCH_SIZES = range(2, 9)
CHUNK_COUNT = 10  # The engines alternate this many times in each pass over the requests.
ROUND_SECONDS = 0.04


def time_call(run: Run, feeds: Feeds) -> float:
    start = time.perf_counter()
    run(feeds)
    return time.perf_counter() - start


def time_requests(run: Run, requests: Sequence[Feeds]) -> list[float]:
    return [time_call(run, feeds) for feeds in requests]


def time_short_round(run: Run, feeds: Feeds) -> list[float]:
    """Time calls of `run(feeds)` until they total ROUND_SECONDS, which may take only one."""
    times = [time_call(run, feeds)]
    while sum(times) < ROUND_SECONDS:
        times.append(time_call(run, feeds))
    return times


def measure_errors(processes: Mapping[str, EngineProcess], feeds: Feeds) -> dict[str, float]:
    """Run each engine on `feeds`, and return its error relative to ONNX Runtime's output."""
    outputs = {name: process.call(compute_output, feeds) for name, process in processes.items()}
    expected = outputs["onnxruntime"]
    return {
        name: compute_relative_error(actual, expected)
        if actual.shape == expected.shape
        else math.inf
        for name, actual in outputs.items()
    }


def make_padded_batch(model: DynamicModel, lengths: Sequence[int]) -> Feeds:
    """Return feeds for sequences of `lengths`, padded with zeros to the longest."""
    feeds = model.make_feeds((len(lengths), max(lengths)))
    is_token = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return {name: array * is_token for name, array in feeds.items()}


def make_requests(model: DynamicModel, count: int) -> dict[str, list[Feeds]]:
    """Return `count` requests of log-normal length, both singly and in padded batches."""
    rng, max_length = Random(0), model.get_shape("max")[1]
    log_mean = math.log(MEAN_LENGTH) - LOG_LENGTH_DEVIATION**2 / 2
    samples = (rng.lognormvariate(log_mean, LOG_LENGTH_DEVIATION) for _ in range(count))
    lengths = [min(math.ceil(sample), max_length) for sample in samples]
    print(f"{count} requests: mean length {statistics.mean(lengths):.1f}, maximum {max(lengths)}")
    batches, remaining = [], iter(lengths)
    while batch := list(itertools.islice(remaining, rng.choice(BATCH_SIZES))):
        batches.append(make_padded_batch(model, batch))
    return {"single": [make_padded_batch(model, [n]) for n in lengths], "batched": batches}


def time_interleaved_pass(
    processes: Mapping[str, EngineProcess], requests: Sequence[Feeds]
) -> list[list[float]]:
    """Run `requests` once on each engine. Return the times, indexed by engine and request."""
    times: list[list[float]] = [[] for _ in processes]
    for chunk in itertools.batched(requests, math.ceil(len(requests) / CHUNK_COUNT), strict=False):
        for engine_times, process in zip(times, processes.values(), strict=True):
            engine_times += process.call(time_requests, chunk)
    return times


def compare_requests(model: DynamicModel, threads: int, count: int, rounds: int) -> bool:
    """Print each engine's total time for `count` requests. Return whether outputs are correct.

    A request's time is its minimum over `rounds` passes, which lets the baselines cache each shape.
    The first pass, in which shapes are new, is also reported separately.
    """
    library, workloads = model.find_library(threads), make_requests(model, count)
    sample, errors = workloads["single"][0], []
    with ExitStack() as stack:
        names = ("loopwright", "onnxruntime", "openvino")
        processes = {name: stack.enter_context(EngineProcess()) for name in names}
        processes["loopwright"].load(load_library, library, threads)
        processes["onnxruntime"].load(load_onnxruntime, model.onnx_path, sample, threads)
        processes["openvino"].load(
            partial(load_openvino, dynamic=True), model.onnx_path, sample, threads
        )
        errors.append(measure_errors(processes, sample)["loopwright"])  # Also the warm-up.
        for label, requests in workloads.items():
            times = np.array([time_interleaved_pass(processes, requests) for _ in range(rounds)])
            totals, first_totals = times.min(axis=0).sum(axis=1), times[0].sum(axis=1)
            errors += [
                measure_errors(processes, feeds)["loopwright"] for feeds in requests[::CHUNK_COUNT]
            ]
            summary = ", ".join(f"{n} {1e3 * t:.0f} ms" for n, t in zip(names, totals, strict=True))
            print(
                f"{threads} thread(s), {label}: {summary}; "
                f"{totals[1:].min() / totals[0]:.2f}x the faster baseline "
                f"({first_totals[1:].min() / first_totals[0]:.2f}x in the first pass)",
                flush=True,
            )
    print(f"maximum error in {len(errors)} checked calls: {np.max(errors):.1e}")
    return bool(np.max(errors) <= TOLERANCE)


def compare_shapes(model: DynamicModel, threads: int, count: int, rounds: int) -> bool:
    """Print the dynamic library's speed at `count` shapes. Return whether outputs are correct."""
    library = model.find_library(threads)
    static_libraries = [(s, model.find_library(threads, s)) for s in model.sample_shapes(count)]
    speedups: dict[str, list[float]] = {"static": [], "onnxruntime": []}
    errors = []
    print(f"{model.name}, {threads} thread(s)")
    print(f"{'shape':16}{'ms':>9}{'static':>9}{'onnxruntime':>13}{'error':>9}")
    with ExitStack() as stack:
        processes = {name: stack.enter_context(EngineProcess()) for name in ("dynamic", *speedups)}
        processes["dynamic"].load(load_library, library, threads)
        processes["onnxruntime"].load(load_onnxruntime, model.onnx_path, {}, threads)
        for shape, static_library in static_libraries:
            feeds = model.make_feeds(shape)
            processes["static"].load(load_library, static_library, threads)
            errors.append(np.max([*measure_errors(processes, feeds).values()]))  # Also the warm-up.
            times: dict[str, list[float]] = {name: [] for name in processes}
            for _, (name, process) in itertools.product(range(rounds), processes.items()):
                times[name] += process.call(time_short_round, feeds)
            seconds = statistics.median(times["dynamic"])
            for name, ratios in speedups.items():
                ratios.append(statistics.median(times[name]) / seconds)
            print(
                f"{format_shape(shape):16}{1e3 * seconds:9.2f}{speedups['static'][-1]:8.2f}x"
                f"{speedups['onnxruntime'][-1]:12.2f}x{errors[-1]:9.0e}",
                flush=True,
            )
    for name, ratios in speedups.items():
        mean = statistics.geometric_mean(ratios)
        print(f"speed against {name}: geometric mean {mean:.2f}x, minimum {min(ratios):.2f}x")
    return bool(np.max(errors) <= TOLERANCE)

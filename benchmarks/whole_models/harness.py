"""Build an ONNX model, and time the library against ONNX Runtime in interleaved rounds."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.race import Feeds, create_onnxruntime_session
from benchmarks.support.engine_process import EngineProcess

Arrays = Sequence[np.ndarray]
Run = Callable[[Feeds], Arrays]
ROUND_SECONDS = 0.25


def make_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser of the options that all whole-model benchmarks share."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="stores models and libraries")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds per input")
    parser.add_argument("--no-build", action="store_true", help="time the existing libraries")
    return parser


def build_library(
    model_path: Path, library_path: Path, threads: int, **import_options: Any
) -> None:
    """Compile `model_path` to `library_path`, and print the duration."""
    import relay_like

    start = time.perf_counter()
    mod, params = relay_like.from_onnx(model_path, **import_options)
    relay_like.build(mod, params, threads=threads).export_library(library_path)
    print(f"{library_path}: built in {time.perf_counter() - start:.1f} s", flush=True)


def load_library(library_path: Path, threads: int) -> Run:
    import loopwright_runtime

    return loopwright_runtime.load(library_path, threads=threads).run


def load_onnxruntime(model_path: Path, threads: int) -> Run:
    return partial(create_onnxruntime_session(model_path, threads).run, None)


def compute_outputs(run: Run, feeds: Feeds) -> Arrays:
    return [np.array(output) for output in run(feeds)]


def time_round(run: Run, feeds: Feeds) -> list[float]:
    """Time calls of `run(feeds)` until they total ROUND_SECONDS, which may take only one."""
    times: list[float] = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    return times


def compute_max_error(actual: Arrays, expected: Arrays) -> float:
    """Return the largest error of any output, relative to that output's largest magnitude."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return np.inf
    errors = [
        np.abs(a.astype("float64") - e).max() / (np.abs(e).max() or 1)
        for a, e in zip(actual, expected, strict=True)
        if e.size
    ]
    return float(np.max(errors, initial=0))


def compare_with_onnxruntime(
    model_path: Path,
    library_path: Path,
    requests: Mapping[str, Feeds],
    threads: int,
    rounds: int,
    compute_error: Callable[[Arrays, Arrays], float] = compute_max_error,
) -> float:
    """Print both engines' median times for each labeled request. Return the maximum error.

    `compute_error` takes the library's outputs and ONNX Runtime's.
    """
    errors = []
    with ExitStack() as stack:
        processes = [stack.enter_context(EngineProcess()) for _ in range(2)]
        processes[0].load(load_library, library_path, threads)
        processes[1].load(load_onnxruntime, model_path, threads)
        for label, feeds in requests.items():
            outputs = [process.call(compute_outputs, feeds) for process in processes]  # Warm-up.
            errors.append(compute_error(*outputs))
            times: list[list[float]] = [[], []]
            for _ in range(rounds):
                for engine_times, process in zip(times, processes, strict=True):
                    engine_times += process.call(time_round, feeds)
            seconds, baseline_seconds = map(statistics.median, times)
            print(
                f"{label}, {threads} thread(s): loopwright {1e3 * seconds:.2f} ms, onnxruntime "
                f"{1e3 * baseline_seconds:.2f} ms, {baseline_seconds / seconds:.2f}x, "
                f"error {errors[-1]:.0e}",
                flush=True,
            )
    return float(np.max(errors))

"""Build a case's libraries, and check and time them beside ONNX Runtime."""

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

import loopwright_runtime
import relay_like
from benchmarks.operators.case import SCALES, Case
from benchmarks.operators.cases import CASES
from benchmarks.race import create_onnxruntime_session
from tests.support.tolerance import assert_close

MAX_TIME_RATIO = 2
MAX_GROWTH_RATIO = 2
SIZE_GROWTH = 10
MIN_SECONDS, MIN_CALLS = 0.01, 4  # Of the timed calls of one engine at one scale.


class Timing(NamedTuple):
    """The shortest call of each engine, in seconds."""

    seconds: float
    peer_seconds: float


def get_library_path(directory: Path, case: Case, scale: str) -> Path:
    stem = f"{case.operator} {case.variant} {'dynamic' if case.is_dynamic else scale}"
    return directory / f"{re.sub(r'[^\w=-]+', '_', stem)}.so"


def build_libraries(case: Case, directory: Path, threads: int, scales: Sequence[str]) -> None:
    logging.getLogger("loopwright").setLevel(logging.ERROR)
    for scale in SCALES[:1] if case.is_dynamic else scales:
        path = get_library_path(directory, case, scale)
        path.unlink(missing_ok=True)
        shapes = case.get_input_shapes(scale)
        mod, params = relay_like.from_onnx(case.make_model(scale), shapes)
        relay_like.build(mod, params, threads=threads).export_library(path)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def try_build(index: int, directory: Path, threads: int, scales: Sequence[str]) -> str | None:
    """Build the libraries of `CASES[index]`, and return a description of the error, if any."""
    try:
        build_libraries(CASES[index], directory, threads, scales)
    except Exception as error:
        return describe_error(error)
    return None


def check_outputs(case: Case, actual: list[np.ndarray], expected: list[np.ndarray]) -> None:
    """Raise `AssertionError` unless `actual` matches `expected` as closely as `case` requires."""
    types = [[(x.dtype, x.shape) for x in arrays] for arrays in (actual, expected)]
    assert types[0] == types[1], f"the outputs are {types[0]}, expected {types[1]}"
    for result, reference in zip(actual, expected, strict=True):
        if case.is_random or np.array_equal(result, reference):
            continue
        if case.tolerance >= 1:
            np.testing.assert_allclose(result.astype(float), reference, 0, case.tolerance)
        else:
            assert_close([result], [reference], case.tolerance)


def _time_shortest_call(call: Callable[[], object]) -> float:
    durations: list[float] = []
    deadline = time.perf_counter() + MIN_SECONDS
    while len(durations) < MIN_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_case(case: Case, directory: Path, threads: int, scale: str) -> Timing:
    """Check the library of `case` against ONNX Runtime, and time both.

    The engines are loaded one after the other, so that neither's idle threads slow the other.
    """
    onnxruntime.set_default_logger_severity(3)
    feeds, peer_model = case.make_feeds(scale), case.make_model(scale, True).SerializeToString()
    with loopwright_runtime.load(get_library_path(directory, case, scale), threads) as model:
        outputs = model.run(feeds)
        seconds = _time_shortest_call(lambda: model.run(feeds))
    session = create_onnxruntime_session(peer_model, threads)
    check_outputs(case, outputs, session.run(None, feeds))
    return Timing(seconds, _time_shortest_call(lambda: session.run(None, feeds)))


def find_violations(timings: Mapping[str, Timing]) -> list[str]:
    """Return a description of each speed limit that one case's `timings` exceed."""
    violations = [
        f"slow ({scale})"
        for scale, x in timings.items()
        if x.seconds > MAX_TIME_RATIO * x.peer_seconds
    ]
    if {"usual", "tenfold"} <= timings.keys():
        growth, peer_growth = (
            a / b for a, b in zip(timings["tenfold"], timings["usual"], strict=True)
        )
        is_behind = timings["tenfold"].seconds > timings["tenfold"].peer_seconds
        if is_behind and growth > MAX_GROWTH_RATIO * max(peer_growth, SIZE_GROWTH):
            violations.append(f"grows {growth:.0f}x")
    return violations

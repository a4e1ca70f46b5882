"""Time every supported ONNX operator beside ONNX Runtime, at three sizes, and check its results.

    python -m benchmarks.operators [PATTERN ...] [--threads 1] [--scales usual]
    python -m benchmarks.operators --step build --directory DIR
    python -m benchmarks.operators --step time --directory DIR

A pattern selects cases by name, as in Softmax, "Reduce*" or "Resize linear*". A timed call takes
and returns numpy arrays. Exits with 1 if a case fails, takes more than twice ONNX Runtime's time,
or grows more than twice as fast as both its size and ONNX Runtime's time.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from benchmarks.operators.case import SCALES, Case
from benchmarks.operators.cases import CASES
from benchmarks.operators.measurement import (
    Timing,
    describe_error,
    find_violations,
    measure_case,
    try_build,
)


def select_cases(patterns: Sequence[str]) -> list[Case]:
    def is_selected(case: Case) -> bool:
        return any(fnmatch(name, x) for x in patterns for name in (case.name, case.name.split()[0]))

    return [case for case in CASES if is_selected(case)]


def format_row(case: Case, timings: Mapping[str, Timing]) -> str:
    cells = (f"{1e6 * x.seconds:9.1f} {x.seconds / x.peer_seconds:5.2f}x" for x in timings.values())
    return f"{case.name:48} {' '.join(cells)}  {', '.join(find_violations(timings))}".rstrip()


def build_cases(cases: Sequence[Case], directory: Path, arguments: argparse.Namespace) -> bool:
    """Build `cases` into `directory`, and return whether all succeeded."""
    names = [case.name for case in CASES]
    build = partial(
        try_build, directory=directory, threads=arguments.threads, scales=arguments.scales
    )
    is_complete = True
    with ProcessPoolExecutor(arguments.jobs) as pool:
        errors = pool.map(build, [names.index(case.name) for case in cases])
        for case, error in zip(cases, errors, strict=True):
            if error:
                print(f"{case.name:48} BUILD FAILED {error}", flush=True)
                is_complete = False
    return is_complete


def time_cases(cases: Sequence[Case], directory: Path, arguments: argparse.Namespace) -> bool:
    """Print a row for each of `cases` and a summary. Return whether all are within the limits."""
    print(
        "microseconds, and ratio to ONNX Runtime".ljust(48),
        *(x.rjust(16) for x in arguments.scales),
    )
    results, failure_count = {}, 0
    for case in cases:
        measure = partial(measure_case, case, directory, arguments.threads)
        try:
            timings = {scale: measure(scale) for scale in arguments.scales}
            if find_violations(timings):  # Repeat once, since a single interruption can cause it.
                timings = {
                    k: Timing(*map(min, x, measure(k), strict=True)) for k, x in timings.items()
                }
        except Exception as error:
            print(f"{case.name:48} FAILED {describe_error(error)}", flush=True)
            failure_count += 1
            continue
        results[case.name] = timings
        print(format_row(case, timings), flush=True)
    slow = [name for name, timings in results.items() if find_violations(timings)]
    ratios = [x.seconds / x.peer_seconds for timings in results.values() for x in timings.values()]
    print(
        f"{len(cases)} cases of {len({case.operator for case in cases})} operators: "
        f"{failure_count} failed, {len(slow)} too slow {slow}"
    )
    if ratios:
        print(f"ratio: geomean {statistics.geometric_mean(ratios):.2f}, max {max(ratios):.2f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results))
    return not (failure_count or slow)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--step", choices=("build", "time"), help="run only this step")
    parser.add_argument("--directory", type=Path, help="keep the libraries here")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--jobs", type=int, help="build processes (default: one per core)")
    parser.add_argument("--scales", nargs="+", choices=SCALES, default=SCALES)
    parser.add_argument("--json", type=Path, help="write both engines' seconds to this file")
    arguments = parser.parse_args()
    if arguments.step and not arguments.directory:
        parser.error("--step requires --directory")
    if not (cases := select_cases(arguments.patterns)):
        parser.error(f"no case matches {arguments.patterns}")
    with tempfile.TemporaryDirectory() as temporary:
        directory = arguments.directory or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        steps = {"build": build_cases, "time": time_cases}
        outcomes = [
            run_step(cases, directory, arguments)
            for name, run_step in steps.items()
            if arguments.step in (None, name)
        ]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())

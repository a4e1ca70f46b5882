"""Check for resource leaks, and run mutants in a process with limited memory and time."""

import gc
import os
import resource
import signal
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np

import loopwright_runtime
import relay_like
from loopwright_runtime import UserError
from tests.support.mutants import (
    InputChecker,
    LogChecker,
    ModelChecker,
    OperatorChecker,
    make_small_network,
)

KINDS = {
    "models": ModelChecker,
    "operators": OperatorChecker,
    "logs": LogChecker,
    "inputs": InputChecker,
}
MEMORY_HEADROOM_BYTES = 2 << 30  # of address space, beyond what the worker starts with
CPU_SECONDS, WALL_SECONDS = 10, 300  # for each mutant
MAX_GROWTH = {"kB": 128, "threads": 0, "descriptors": 0, "mappings": 1, "files": 0}
FAULT = "FAULT"


def _read_statm_bytes(field: int) -> int:
    """Return `field` of /proc/self/statm in bytes: 0 is the virtual size, 1 the resident size."""
    return int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize()


def _count_resources(directory: Path) -> Counter:
    gc.collect()
    return Counter(
        kB=_read_statm_bytes(1) >> 10,
        threads=len(os.listdir("/proc/self/task")),
        descriptors=len(os.listdir("/proc/self/fd")),
        mappings=len(Path("/proc/self/maps").read_text().splitlines()),
        files=len(list(directory.rglob("*"))),
    )


def _measure_growth(action, count: int, directory: Path) -> Counter:
    before = _count_resources(directory)
    for _ in range(count):
        action()
    after = _count_resources(directory)
    after.subtract(before)
    return after


def check_leaks(directory: Path, run_count: int, cycle_count: int) -> bool:
    """Return True if no resource leaks. A leak grows in both rounds, unlike a pool's warm-up."""
    library, path = relay_like.build(make_small_network(), threads=2), directory / "m.so"
    library.export_library(path)
    model, feeds = library.load(2), {"x": np.ones((1, 8, 8, 8), np.float32)}

    def load_and_run(load=lambda: loopwright_runtime.load(path, 2)):
        with load() as loaded:
            loaded.run(feeds)

    actions = {
        "runs": (run_count, lambda: model.run(feeds)),
        "load-and-close cycles": (cycle_count, load_and_run),
        "link-load-and-close cycles": (
            cycle_count // 50,
            lambda: load_and_run(lambda: library.load(2)),
        ),
    }
    passed = True
    for name, (count, action) in actions.items():
        action()
        rounds = [_measure_growth(action, count, directory) for _ in range(2)]
        leaked = any(all(x[key] > limit for x in rounds) for key, limit in MAX_GROWTH.items())
        summary = ", ".join(
            f"{key} {rounds[0][key]:+} then {rounds[1][key]:+}" for key in MAX_GROWTH
        )
        print(f"{count} {name}, twice: {summary}" + f" {FAULT}" * leaked, flush=True)
        passed &= not leaked
    return passed


def _run_worker(check_mutant, indices: range, pipe) -> None:
    """Check the mutants at `indices` in the child process, writing their outcomes to `pipe`.

    A provisional outcome precedes each check, and is the final one if the process crashes.
    """
    limit = _read_statm_bytes(0) + MEMORY_HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for index in indices:

        def report_outcome(outcome: str, index: int = index) -> None:
            print(index, ascii(outcome)[1:-1], file=pipe, flush=True)

        report_outcome(f"{FAULT} terminated")
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(WALL_SECONDS)
        try:
            report_outcome(check_mutant(Random(index), report_outcome))
        except UserError:
            report_outcome("rejected")
        except MemoryError:  # The command line reports this as a user error.
            report_outcome("out of memory")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            report_outcome(f"{FAULT} {frame.filename}:{frame.lineno}: {error!r:.200}")


def iter_outcomes(check_mutant, indices: range) -> Iterator[tuple[int, str]]:
    """Yield (index, outcome) for `indices` from a forked worker, restarting it after a crash."""
    while indices:
        read_fd, write_fd = os.pipe()
        if not (child := os.fork()):
            try:
                _run_worker(check_mutant, indices, open(write_fd, "w"))  # noqa: SIM115
            finally:
                os._exit(0)
        os.close(write_fd)
        with open(read_fd) as pipe:
            outcomes = {int(n): outcome.strip() for n, outcome in (x.split(" ", 1) for x in pipe)}
        code, last_index = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), max(outcomes)
        if code < 0 and outcomes[last_index].startswith(FAULT):
            outcomes[last_index] += f" by {signal.Signals(-code).name}"
        yield from outcomes.items()
        indices = range(last_index + 1, indices.stop)


def check_mutants(kind: str, directory: Path, indices: range) -> bool:
    counts = Counter()
    for index, outcome in iter_outcomes(KINDS[kind](directory), indices):
        if outcome.startswith(FAULT):
            print(f"{kind} {index}: {outcome}", flush=True)
        counts[FAULT if outcome.startswith(FAULT) else outcome] += 1
    summary = "; ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"{len(indices)} {kind}: {summary}", flush=True)
    return not counts[FAULT]


def run_checks(parts: list[str], mutant_indices: range, run_count: int, cycle_count: int) -> bool:
    """Run each of `parts` ("leaks", or a key of KINDS). Return True if none finds a fault."""
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # so that stray files are counted
        directory = Path(tempfile.tempdir)
        results = [
            check_leaks(directory, run_count, cycle_count)
            if part == "leaks"
            else check_mutants(part, directory, mutant_indices)
            for part in parts
        ]
    return all(results)

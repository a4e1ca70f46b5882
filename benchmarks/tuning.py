"""Measure tuning's cost and speedup. Use an idle machine: `python -m benchmarks.tuning -h`.

MODELS is the output directory of `make_models`. Logs go in a new directory, so no run resumes.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

import autotune
import relay_like
from benchmarks.support.tuning_search import compare_searches, measure_exhaustively
from schedules.tuning_log.records import append_records, read_log

MODELS = ("resnet18", "resnet50", "resnet101", "mobilenet_v2", "shufflenet_v2", "minilm")
ROUNDS = 21
RECORD_COUNT = 10_000
BUILD_SCRIPT = """
import os, sys, time
os.environ["LOOPWRIGHT_CACHE"] = sys.argv[5]
import numpy, relay_like
shapes = {name: x.shape for name, x in numpy.load(sys.argv[1] + "/input.npz").items()}
mod, params = relay_like.from_onnx(sys.argv[1] + "/model.onnx", shapes)
start = time.perf_counter()
library = relay_like.build(mod, params, threads=int(sys.argv[2]), tuning_log=sys.argv[3] or None)
print(time.perf_counter() - start)
library.export_library(sys.argv[4])
"""


@dataclass(frozen=True)
class BenchmarkModel:
    """A model that is tuned on pseudo-random input (the default) and timed on its sample input."""

    directory: Path
    threads: int
    log_directory: Path

    def import_model(self) -> Any:
        shapes = {name: array.shape for name, array in self.feeds.items()}
        return relay_like.from_onnx(self.directory / "model.onnx", shapes)

    @property
    def feeds(self) -> dict[str, Any]:
        return dict(np.load(self.directory / "input.npz"))

    def tune_model(
        self, label: str, seconds: float, **options: Any
    ) -> tuple[Path, autotune.Report]:
        log = self.log_directory / f"{self.directory.name}-{label}.jsonl"
        report = autotune.tune(
            *self.import_model(), log=log, seconds=seconds, threads=self.threads, **options
        )
        print(f"--- {log}\n{report}", flush=True)
        return log, report

    def compare_logs(self, logs: Mapping[str, Path | None]) -> dict[str, float]:
        """Build with each of `logs`, and time interleaved runs. Return speedups over the first."""
        mod, params = self.import_model()
        models = {
            name: relay_like.build(mod, params, tuning_log=log, threads=self.threads).load(
                self.threads
            )
            for name, log in logs.items()
        }
        feeds = self.feeds
        times = np.array(
            [[m.time(feeds, seconds=0.1).median for m in models.values()] for _ in range(ROUNDS)]
        )
        low, speedups, high = np.percentile(times[:, :1] / times, [25, 50, 75], axis=0)
        for index, name in enumerate(models):
            print(
                f"{self.directory.name} {name}: {np.median(times[:, index]) * 1e3:.3f} ms, "
                f"{speedups[index]:.3f}x (quartiles {low[index]:.3f} to {high[index]:.3f})",
                flush=True,
            )
        return dict(zip(models, speedups.tolist(), strict=True))


def measure_trial_rate(model: BenchmarkModel, seconds: float) -> None:
    """Measure the number of verified trials per second."""
    log, report = model.tune_model("rate", seconds)
    checked = sum(r.stage == "trial" and r.status == "ok" for r in read_log(log).records)
    print(
        f"{checked} checked trials: {checked / max(report.search_seconds, 1e-9):.2f} a second "
        f"while searching, {checked / report.seconds:.2f} over the whole run"
    )


def compare_budgets(model: BenchmarkModel, seconds: float) -> None:
    """Compare a tuning run with an independent run that has six times the budget."""
    short, long = (
        model.tune_model("short", seconds)[0],
        model.tune_model("long", 6 * seconds)[0],
    )
    speedups = model.compare_logs({"untuned": None, "short": short, "long": long})
    print(
        f"the short run's model takes {speedups['long'] / speedups['short'] - 1:+.1%} "
        "relative to the long run's"
    )


def measure_poor_start(model: BenchmarkModel, seconds: float) -> None:
    """Tune from each kernel's worst-ranked schedule, with the analytic ranking disabled."""
    log, _ = model.tune_model("poor-start", seconds, analytic=False)
    speedups = model.compare_logs({"default": None, "from a poor start": log})
    print(f"it takes {1 / speedups['from a poor start'] - 1:+.1%} relative to the default")


def measure_speedup(model: BenchmarkModel, seconds: float) -> float:
    """Measure the tuned model's speedup over the untuned one, independently of the tuner."""
    return model.compare_logs({"untuned": None, "tuned": model.tune_model("gain", seconds)[0]})[
        "tuned"
    ]


def benchmark_search(
    model: BenchmarkModel, seconds: float, tasks: int, table: Path | None, plot: Path
) -> None:
    """Compare the search with random sampling, replayed on exhaustively measured tasks."""
    log = table or model.log_directory / "exhaustive.jsonl"
    measured = measure_exhaustively(*model.import_model(), log, model.threads, tasks, seconds)
    plot.write_text(compare_searches(measured, model.directory.name))
    print(f"measurements in {log}, plot in {plot}")


def measure_replay(model: BenchmarkModel, seconds: float) -> None:
    """Check that builds are reproducible, and measure the build time that a long log adds."""
    log, _ = model.tune_model("replay", seconds)
    padded = model.log_directory / "padded.jsonl"
    append_records(padded, islice(cycle(read_log(log).records), RECORD_COUNT))

    def run_build(log: Path | str, cache: Path | str) -> tuple[float, bytes]:
        library = model.log_directory / "model.so"
        arguments = (model.directory, model.threads, log, library, cache)
        output = subprocess.check_output([sys.executable, "-c", BUILD_SCRIPT, *map(str, arguments)])
        return float(output), library.read_bytes()

    cache = model.log_directory / "cache"
    is_identical = (
        run_build(log, cache)[1] == run_build(log, "off")[1] == run_build(padded, cache)[1]
    )
    print(f"three fresh processes, two of them compiling everything: identical = {is_identical}")
    run_build("", cache)
    plain, logged = (min(run_build(path, cache)[0] for _ in range(3)) for path in ("", padded))
    start = time.perf_counter()
    count = len(read_log(padded).records)
    print(
        f"with kernels cached, a build takes {plain:.2f} s, and {logged:.2f} s with {count} "
        f"records (that run's, repeated). Reading them takes {time.perf_counter() - start:.2f} s"
    )


def main() -> None:
    commands: Mapping[str, tuple[Any, tuple[str, ...], float]] = {
        "rate": (measure_trial_rate, MODELS[:1], 60),
        "budgets": (compare_budgets, MODELS[1:2], 300),
        "poor-start": (measure_poor_start, MODELS[:1], 120),
        "gains": (measure_speedup, MODELS, 120),
        "search": (benchmark_search, MODELS[1:2], 900),
        "replay": (measure_replay, MODELS[:1], 30),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    choices = parser.add_subparsers(dest="command", required=True)
    for name, (function, models, seconds) in commands.items():
        command = choices.add_parser(name, help=function.__doc__)
        command.add_argument("directory", metavar="MODELS", type=Path)
        command.add_argument("--models", nargs="+", default=models)
        command.add_argument("--seconds", type=float, default=seconds, help="tuning budget")
        command.add_argument("--threads", type=int, default=2)
        if function is benchmark_search:
            command.add_argument("--tasks", type=int, default=6)
            command.add_argument("--table", type=Path, help="a log to resume or reuse")
            command.add_argument("--plot", type=Path, default=Path("docs/tuning_search.svg"))
    options = vars(parser.parse_args())
    function, logs = commands[options.pop("command")][0], Path(tempfile.mkdtemp(prefix="tuning-"))
    directory, threads, names = (
        options.pop("directory"),
        options.pop("threads"),
        options.pop("models"),
    )
    results = [
        function(BenchmarkModel(directory / name, threads, logs), **options) for name in names
    ]
    if function is measure_speedup:
        print(
            f"geometric mean {statistics.geometric_mean(results):.3f}x, minimum {min(results):.3f}x"
        )


if __name__ == "__main__":
    main()

"""`loopwright bench`."""

from typing import Any

import numpy as np

from loopwright import terminal
from loopwright.options import BuildOptions, Inputs, Json, Runs, Seconds, Seed, SourceOptions
from loopwright.options.models import open_model
from loopwright.options.remote import RemoteOptions, connect_remote
from loopwright.reports import accelerator
from loopwright.terminal import format_count, format_duration
from loopwright_runtime import Model, Timing


def bench(
    source: SourceOptions,
    build: BuildOptions,
    remote_options: RemoteOptions,
    inputs: Inputs = None,
    seed: Seed = 0,
    seconds: Seconds = 2.0,
    runs: Runs = None,
    json: Json = False,
) -> None:
    """Measure the end-to-end latency of a model or a library."""
    with (
        connect_remote(remote_options) as remote,
        open_model(source, build, inputs, remote, seed) as (model, feeds),
    ):
        report = make_timing_report(model, model.time(feeds, runs=runs, seconds=seconds))
        if "accelerator" in model.description:
            report["counters"] = model.get_counters()
            cycle_count = report["counters"]["cycle_count"]
            terminal.print_notice(
                f"{accelerator.SIMULATION_NOTICE}: {cycle_count:,} simulated cycles"
            )
    if json:
        terminal.print_json(report)
    else:
        terminal.print_line(format_timing(report))


def make_timing_report(model: Model, timing: Timing) -> dict[str, Any]:
    """Return the JSON report of `timing`, measured on `model`."""
    return {
        "target": model.description["target"],
        "threads": model.threads,
        "runs": len(timing.seconds),
        "median_seconds": timing.median,
        "best_seconds": timing.best,
        "p90_seconds": float(np.quantile(timing.seconds, 0.9)),
    }


def format_timing(report: dict[str, Any]) -> str:
    median, best, p90 = (
        format_duration(report[f"{key}_seconds"]) for key in ("median", "best", "p90")
    )
    runs, threads = format_count(report["runs"], "run"), format_count(report["threads"], "thread")
    return f"{median} median (best {best}, 90% within {p90}) over {runs} on {threads}"

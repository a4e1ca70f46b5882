"""Report the placement of layers, and the counters of the simulated accelerator."""

from collections.abc import Mapping, Sequence
from typing import Any

from loopwright import terminal
from loopwright.reports.kernel_text import format_source_nodes
from loopwright_runtime import Model
from loopwright_runtime.vta.report import TRAFFIC_COUNTER_NAMES, RunReport, sum_counters

SIMULATION_NOTICE = "offloaded layers ran on the simulator, whose time is not that of any board"
COUNTER_HEADINGS = ("cycles", "no overlap", "GEMM busy", "GEMM", "ALU", "inp", "wgt", "acc", "out")
_TABLE_COUNTERS = (
    "gemm_counter",
    "alu_counter",
    *(x for x in TRAFFIC_COUNTER_NAMES if "uop" not in x),
)


def print_placement(placement: Sequence[Mapping[str, Any]]) -> None:
    """Print the device of each layer with the reason, and the number of conversions."""
    rows = (
        (str(x["kernel"]), x["device"], ", ".join(x["sources"]), x["reason"])
        for x in placement
        if not x["is_conversion"]
    )
    terminal.print_table(("#", "device", "source nodes", "reason"), rows, ["#"])
    if count := sum(x["is_conversion"] for x in placement):
        kernels = terminal.format_count(count, "more kernel")
        terminal.print_line(f"{kernels} on the CPU, for conversions of dtype or layout")


def make_accelerator_report(model: Model) -> dict[str, Any]:
    """Return the counters of the last run of `model`: the totals, and each offloaded kernel's."""
    runs, kernels = model.get_accelerator_reports(), model.kernels()
    offloaded = [
        {"number": kernel.get("kernel", index), "sources": kernel["sources"]}
        for index, kernel in enumerate(kernels)
        if is_offloaded(kernel)
    ]
    layers = [x | _summarize_runs([run]) for x, run in zip(offloaded, runs, strict=True)]
    return {"name": model.description["accelerator"], **_summarize_runs(runs), "layers": layers}


def is_offloaded(kernel: Mapping[str, Any]) -> bool:
    return kernel.get("workload") == "offloaded"


def format_counter_cells(summary: Mapping[str, Any]) -> list[str]:
    """Return the cells under `COUNTER_HEADINGS` for a layer or a whole accelerator report."""
    counters = summary["counters"]
    return [
        f"{counters['cycle_count']:,}",
        f"{summary['serial_cycle_count']:,}",
        f"{summary['gemm_utilization']:.1%}",
        *(f"{counters[name]:,}" for name in _TABLE_COUNTERS),
    ]


def print_accelerator_report(report: Mapping[str, Any]) -> None:
    rows = [
        (str(x["number"]), *format_counter_cells(x), format_source_nodes(x) if x["sources"] else "")
        for x in report["layers"]
    ]
    rows.append(("all", *format_counter_cells(report), ""))
    terminal.print_line(f"== {report['name']}: simulated cycles, steps and bytes")
    terminal.print_table(("#", *COUNTER_HEADINGS, "source nodes"), rows, ("#", *COUNTER_HEADINGS))


def _summarize_runs(runs: Sequence[RunReport]) -> dict[str, Any]:
    counters = sum_counters(runs)
    return {
        "counters": counters,
        "serial_cycle_count": sum(run.serial_cycle_count for run in runs),
        "gemm_utilization": counters["gemm_counter"] / max(counters["cycle_count"], 1),
    }

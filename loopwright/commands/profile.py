"""`loopwright profile`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any

from typer import Option

from loopwright import terminal
from loopwright.io.inputs import Feeds
from loopwright.io.outputs import check_destination
from loopwright.options import BuildOptions, Inputs, Json, Runs, Seconds, Seed, SourceOptions
from loopwright.options.models import open_model
from loopwright.options.remote import RemoteOptions, connect_remote
from loopwright.reports import accelerator
from loopwright.reports.kernel_text import format_algorithm, format_shape, format_source_nodes
from loopwright.reports.page import render_profile_page
from loopwright.terminal import format_count, format_duration
from loopwright_runtime import Model
from loopwright_runtime.files import write_atomically

ByTime = Annotated[bool, Option("--by-time", help="List the slowest kernels first.")]
Knobs = Annotated[bool, Option("--knobs", help="Show each algorithm's knobs.")]
Html = Annotated[
    str | None,
    Option(metavar="FILE", help="Write a page with a roofline, the graph and the arena."),
]


def profile(
    source: SourceOptions,
    build: BuildOptions,
    remote_options: RemoteOptions,
    inputs: Inputs = None,
    seed: Seed = 0,
    seconds: Seconds = 2.0,
    runs: Runs = None,
    by_time: ByTime = False,
    knobs: Knobs = False,
    html: Html = None,
    json: Json = False,
) -> None:
    """Time each kernel, against the core's measured peak."""
    if html is not None:
        check_destination(html, [source.model, build.log, build.samples, *(inputs or ())])
    with (
        connect_remote(remote_options) as remote,
        open_model(source, build, inputs, remote, seed) as (model, feeds),
    ):
        times = model.profile(feeds, runs=runs, seconds=seconds)
        has_accelerator = "accelerator" in model.description
        accelerator_runs = model.get_accelerator_reports() if has_accelerator else []
        from loopwright.reports.roofline import measure_memory_gbps, measure_peak_gflops
        from tir.linker.library import Library

        target, load = model.description["target"], remote.load if remote else Library.load
        report = make_profile_report(model, feeds, times, measure_peak_gflops(target, load))
        if html is not None:
            report["memory_gbps"] = measure_memory_gbps(target, model.threads, load)
    if html is not None:
        with write_atomically(html) as file:
            file.write(render_profile_page(source.model, report, accelerator_runs))
        terminal.print_notice(f"wrote {html}")
    if by_time:
        report["kernels"].sort(key=lambda kernel: -kernel["seconds"])
    if json:
        terminal.print_json(report)
        return
    numeric_headings = ("#", "us", "share", "GFLOP/s", "of peak")
    if has_accelerator:
        accelerator.print_accelerator_report(report["accelerator"])
        terminal.print_line()
        terminal.print_line("== CPU")
    timed_kernels = [x for x in report["kernels"] if not accelerator.is_offloaded(x)]
    rows = (_format_kernel_row(kernel, knobs) for kernel in timed_kernels)
    terminal.print_table(
        (*numeric_headings, "algorithm", "result", "source nodes"),
        rows,
        numeric_columns=numeric_headings,
    )
    terminal.print_line()
    kernel_count = format_count(len(timed_kernels), "kernel")
    terminal.print_line(
        f"{format_duration(report['seconds'])} in {kernel_count}: "
        f"{report['gflops']:.1f} GFLOP/s, {report['share_of_peak']:.0%} of the peak of "
        f"{format_count(model.threads, 'core')} at {report['core_peak_gflops']:.1f} GFLOP/s"
    )
    if any(x.get("count") == 0 for x in model.description["info"].get("kernel_sizes", ())):
        terminal.print_line(
            "Where the data or the state sets a kernel's size or its number of runs, its FLOPs "
            "are not counted, and its shape is the typical one."
        )
    if any(kernel["share_of_peak"] > 1 for kernel in report["kernels"]):
        terminal.print_line(
            "FLOPs are counted from the definition, so a kernel that does fewer can exceed 100%."
        )


def make_profile_report(
    model: Model, feeds: Feeds, times: Sequence[float], core_peak_gflops: float
) -> dict[str, Any]:
    """Return each kernel's description in `model`, with its entry of `times` and its GFLOP/s.

    An offloaded kernel has counters instead, and no time: that would be the simulator's.
    """

    def compute_throughput(flops: float, seconds: float) -> dict[str, float]:
        gflops = 1e-9 * flops / seconds if seconds else 0.0
        peak_fraction = gflops / (core_peak_gflops * model.threads)
        return {"seconds": seconds, "gflops": gflops, "share_of_peak": peak_fraction}

    timed_kernels = [
        (kernel | {"flops": 0}, 0.0) if accelerator.is_offloaded(kernel) else (kernel, seconds)
        for kernel, seconds in _list_timed_kernels(model, feeds, times)
    ]
    total = sum(seconds for _, seconds in timed_kernels)
    kernels = [
        {
            "number": index,
            **kernel,
            **compute_throughput(kernel.get("flops", 0), seconds),
            "share_of_time": seconds / total if total else 0.0,
        }
        for index, (kernel, seconds) in enumerate(timed_kernels)
    ]
    return {
        "target": model.description["target"],
        "threads": model.threads,
        "core_peak_gflops": core_peak_gflops,
        "weight_bytes": model.description["weight_bytes"],
        "arena_bytes": model.description["entries"][0]["arena_bytes"],
        **compute_throughput(sum(kernel.get("flops", 0) for kernel in kernels), total),
        "kernels": kernels,
    } | (
        {"accelerator": accelerator.make_accelerator_report(model)}
        if "accelerator" in model.description
        else {}
    )


def _list_timed_kernels(
    model: Model, feeds: Feeds, times: Sequence[float]
) -> list[tuple[dict[str, Any], float]]:
    """Pair each kernel's description with its time.

    For a dynamic kernel, describe the variant that ran, at the sizes of `feeds`. Flops and bytes
    are totals over a loop, or 0 if they depend on the data or the state.
    """
    calls = list(zip(model.kernels(), times, strict=True))
    if not (kernel_sizes := model.description["info"].get("kernel_sizes")):
        return calls
    from relay_like.backend.compilation.size_formulas import evaluate_formula

    input_shapes = [feeds[spec.name].shape for spec in model.inputs]
    kernels = []
    for index, variants in groupby(calls, lambda call: call[0]["kernel"]):
        kernel, seconds = max(variants, key=lambda call: call[1])  # A skipped call takes 0.
        formulas = kernel_sizes[index]
        count = evaluate_formula(formulas.get("count", 1), input_shapes) if seconds else 0
        sizes = {x: count * evaluate_formula(formulas[x], input_shapes) for x in ("flops", "bytes")}
        shape = [evaluate_formula(extent, input_shapes) for extent in formulas["shape"]]
        kernels.append((kernel | sizes | {"shape": shape}, seconds))
    return kernels


def _format_kernel_row(kernel: dict[str, Any], knobs: bool) -> tuple[str, ...]:
    return (
        str(kernel["number"]),
        f"{kernel['seconds'] * 1e6:.1f}",
        f"{kernel['share_of_time']:.1%}",
        f"{kernel['gflops']:.1f}",
        f"{kernel['share_of_peak']:.0%}",
        format_algorithm(kernel, knobs),
        format_shape(kernel),
        format_source_nodes(kernel),
    )

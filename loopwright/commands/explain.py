"""`loopwright explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from loopwright import terminal
from loopwright.options import BuildOptions, Inputs, Json, SourceOptions, make_text_option
from loopwright.options.models import explain_build, import_model, load_inputs
from loopwright.reports import accelerator
from loopwright.reports.kernel_text import format_algorithm, format_shape, format_source_nodes
from loopwright.terminal import format_count, format_size, print_line, print_table
from loopwright_runtime import UserError

if TYPE_CHECKING:
    from relay_like.inspection.explain import Explanation

Report = dict[str, Any]
After = Annotated[
    list[str] | None,
    make_text_option("PASS", "Print the graph after this pass, or import, last or all."),
]
Kernels = Annotated[
    list[str] | None,
    make_text_option(
        "N|NODE", "Print this kernel's definition, schedule, loops and assembly, or all."
    ),
]
Program = Annotated[bool, Option("--program", help="Print the kernel program.")]
Memory = Annotated[bool, Option("--memory", help="List every block of the arena.")]


def explain(
    source: SourceOptions,
    build: BuildOptions,
    inputs: Inputs = None,
    after: After = None,
    kernel: Kernels = None,
    program: Program = False,
    memory: Memory = False,
    json: Json = False,
) -> None:
    """Show what a build decides: passes, fusion, schedules, code and memory."""
    with terminal.show_progress() as progress:
        input_files = load_inputs(inputs, build)
        imported = import_model(source, build, progress, input_files.shapes)
        explanation = explain_build(imported, build, progress)
    if explanation.bindings and inputs:
        explanation = explanation.bind_sizes(imported.make_feeds(input_files))
    kernel_indices = _select_kernels(explanation.kernels, kernel or ())
    passes, graphs = _summarize_passes(explanation, after or ())
    report: Report = {
        "target": str(explanation.options.target),
        "threads": explanation.options.threads,
        "passes": passes,
        "graphs": graphs,
        "kernels": [dict(entry) for entry in explanation.kernels],
        "refused_fusions": explanation.refusals,
        "winograd_rejections": explanation.winograd_rejections,
        "arena_bytes": explanation.memory.arena_bytes,
    }
    if explanation.bindings:
        report["symbols"] = [asdict(x) | {"value": n} for x, n in explanation.bindings.items()]
        report["variants"] = explanation.variants
    if placement := explanation.placement:
        report["placement"] = placement
    for index in kernel_indices:
        report["kernels"][index] |= explanation.code(index)
        report["kernels"][index]["modelled_cycles"] = explanation.estimate_cycles(index)
    if program:
        report["program"] = explanation.format_program()
    if json:
        terminal.print_json(report)
        return
    for name, text in graphs.items():
        _print_section(f"the graph after {name}", text)
    if program:
        _print_section("the kernel program", report["program"])
    for index in kernel_indices:
        _print_kernel(report["kernels"][index])
    if memory:
        _print_memory_plan(report, list_blocks=True)
    if not (after or kernel or program or memory):
        _print_overview(report)


def _select_kernels(kernels: Sequence[Report], selectors: Sequence[str]) -> list[int]:
    """Return the indices of the `kernels` that match `selectors`: an index, a node or "all"."""
    kernel_indices = []
    for selector in selectors:
        matches = [k for k in kernels if selector.strip() in ("all", str(k["number"]))]
        matches = matches or [k for k in kernels if selector in k["sources"]]
        if not matches and selector != "all":
            raise UserError(
                f"--kernel {selector!r} is neither a source node nor the index of one of the "
                f"{format_count(len(kernels), 'kernel')}: run explain without --kernel to list "
                "the kernels"
            )
        kernel_indices += [kernel["number"] for kernel in matches]
    return list(dict.fromkeys(kernel_indices))


def _summarize_passes(
    explanation: Explanation, requested: Sequence[str]
) -> tuple[list[Report], Report]:
    """Return a summary of each pass, and the text of the graphs named in `requested`.

    "all" selects every pass that changed the graph, and "last" selects the final graph.
    """
    from relay_like.ir.expr import Call, list_functions, list_nodes

    passes, graphs, before = [], {}, None
    for name, graph in explanation.graphs():
        changed, before = graph.main.roots != before, graph.main.roots
        nodes = (node for x in list_functions(graph.main) for node in list_nodes(x.roots))
        calls = sum(isinstance(node, Call) for node in nodes)
        passes.append({"name": name, "changed": changed, "calls": calls})
        if (
            name in requested
            or name.partition(":")[0] in requested
            or (changed and "all" in requested)
        ):
            graphs[name] = str(graph)
    if "last" in requested:
        graphs[name] = str(graph)
    valid_names = [*(entry["name"] for entry in passes), "last", "all"]
    if unknown := [name for name in requested if name not in valid_names]:
        raise UserError(
            f"--after {unknown[0]!r} is not a pass of this build: "
            f"use {', '.join(map(str, valid_names))}"
        )
    return passes, graphs


def _print_section(title: str, text: str) -> None:
    print_line(f"== {title}")
    for line in text.rstrip().expandtabs().split("\n"):
        print_line(line)
    print_line()


def _print_kernel(kernel: Report) -> None:
    cycles = ", ".join(f"{name} {count:,.0f}" for name, count in kernel["modelled_cycles"].items())
    print_line(f"== kernel {kernel['number']}")
    print_line(f"source nodes     {', '.join(kernel['sources'])}")
    print_line(f"operators        {' + '.join(kernel['operators'])} -> {format_shape(kernel)}")
    print_line(f"fusion           {kernel['fusion'] or 'none'}")
    print_line(f"algorithm        {format_algorithm(kernel, knobs=True)}")
    print_line(f"tuning           {kernel['tuning']}")
    print_line(f"modelled cycles  {cycles}")
    print_line()
    for part in ("definition", "schedule", "loops", "assembly"):
        _print_section(f"kernel {kernel['number']}: {part}", kernel[part])


def _print_overview(report: Report) -> None:
    print_line(f"for {report['target']} on {format_count(report['threads'], 'thread')}")
    for symbol in report.get("symbols", ()):
        print_line("{name} is in {min}..{max}, and shown at {value}".format_map(symbol))
    print_line()
    print_line("== passes that changed the graph")
    changed = ((x["name"], str(x["calls"])) for x in report["passes"] if x["changed"])
    print_table(("after", "calls"), changed, numeric_columns=["calls"])
    print_line()
    print_line("== kernels")
    rows: Iterator[Sequence[str]] = (
        (
            str(k["number"]),
            "+".join(k["operators"]),
            format_shape(k),
            format_algorithm(k),
            k["tuning"],
            format_source_nodes(k),
        )
        for k in report["kernels"]
    )
    print_table(("#", "operators", "result", "algorithm", "tuning", "source nodes"), rows, ["#"])
    if placement := report.get("placement"):
        print_line()
        print_line("== placement")
        accelerator.print_placement(placement)
    if variants := report.get("variants"):
        print_line()
        print_line("== kernels with several variants")
        rows = ((str(x["kernel"]), x["condition"], format_algorithm(x, True)) for x in variants)
        print_table(("#", "runs if", "algorithm"), rows, ["#"])
    fusions = [(k["fusion"], str(k["number"])) for k in report["kernels"] if k["fusion"]]
    _print_by_reason("fusions made, and copies", "kernels", fusions)
    rejected_fusions = [
        (x["reason"], f"{x['operator']} ({format_source_nodes(x)})")
        for x in report["refused_fusions"]
    ]
    _print_by_reason("fusions refused", "at", rejected_fusions)
    if rejected := [(x["reason"], str(x["kernel"])) for x in report["winograd_rejections"]]:
        _print_by_reason("convolutions that may not use Winograd", "kernels", rejected)
    print_line()
    _print_memory_plan(report, list_blocks=False)
    print_line()
    print_line("See more with --after PASS, --kernel N, --program or --memory.")


def _print_by_reason(title: str, prefix: str, pairs: Sequence[tuple[str, str]]) -> None:
    locations: dict[str, list[str]] = {}
    for reason, location in pairs:
        locations.setdefault(reason, []).append(location)
    print_line()
    print_line(f"== {title}: {len(pairs)}")
    for reason, group in locations.items():
        print_line(reason)
        print_line(f"    {prefix} {', '.join(group)}")


def _print_memory_plan(report: Report, list_blocks: bool) -> None:
    blocks = [(block, kernel) for kernel in report["kernels"] for block in kernel["blocks"]]
    print_line("== memory")
    print_line(
        f"an arena of {format_size(report['arena_bytes'])} "
        f"holds {format_count(len(blocks), 'block')}, "
        f"which would take {format_size(sum(block['size'] for block, _ in blocks))} without reuse"
    )
    if list_blocks and blocks:
        block_keys = ("offset", "size", "first", "last")
        rows = (
            (*(str(block[x]) for x in block_keys), format_source_nodes(k)) for block, k in blocks
        )
        headings = ("offset", "bytes", "from kernel", "to kernel", "written by")
        print_table(headings, rows, numeric_columns=headings[:-1])

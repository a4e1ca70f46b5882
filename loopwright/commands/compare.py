"""`loopwright compare`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from loopwright import terminal
from loopwright.options import BuildOptions, Inputs, Json, Seed, SourceOptions
from loopwright.options.models import apply_remote_target, explain_build, import_model, load_inputs
from loopwright.options.remote import RemoteOptions, connect_remote
from loopwright.reports.kernel_text import format_algorithm, format_shape, format_source_nodes
from loopwright.terminal import format_count, print_line
from loopwright_runtime import UserError

if TYPE_CHECKING:
    from relay_like.inspection.compare import Comparison
    from relay_like.inspection.explain import Explanation

MISMATCH_EXIT_CODE = 1
Tolerance = Annotated[
    float | None,
    Option(metavar="FRACTION", help="Maximum error, relative to a result's largest value."),
]


def compare(
    source: SourceOptions,
    build: BuildOptions,
    remote_options: RemoteOptions,
    inputs: Inputs = None,
    seed: Seed = 0,
    tolerance: Tolerance = None,
    json: Json = False,
) -> None:
    """Check each kernel against the unscheduled reference, and name the first that differs."""
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise UserError(f"--tolerance must be finite and >= 0, such as 1e-4, not {tolerance}")
    input_files = load_inputs(inputs, build)
    with connect_remote(remote_options) as remote, terminal.show_progress() as progress:
        imported = import_model(source, build, progress, input_files.shapes)
        feeds = imported.make_feeds(input_files)
        explanation = explain_build(imported, apply_remote_target(build, remote), progress)
        explanation = explanation.bind_sizes(feeds)
        import relay_like
        from tir.linker.library import Library

        load = remote.load if remote else Library.load
        comparison = relay_like.compare(
            explanation,
            feeds,
            relative_tolerance=tolerance,
            seed=seed,
            load=load,
            progress=progress,
        )
    if json:
        pairs = zip(explanation.kernels, comparison.kernels, strict=True)
        terminal.print_json(
            asdict(comparison) | {"kernels": [k | asdict(difference) for k, difference in pairs]}
        )
    else:
        _print_tables(explanation, comparison)
        _print_diagnosis(explanation, comparison)
    if comparison.fault:
        raise Exit(MISMATCH_EXIT_CODE)


def _print_tables(explanation: Explanation, comparison: Comparison) -> None:
    rows = (
        (
            str(kernel["number"]),
            f"{difference.error:.1e}",
            "DIFFERS"
            if difference.differs
            else "not run"
            if kernel["number"] in comparison.skipped_kernels
            else "ok",
            format_algorithm(kernel),
            format_shape(kernel),
            format_source_nodes(kernel),
        )
        for kernel, difference in zip(explanation.kernels, comparison.kernels, strict=True)
    )
    headings = ("#", "error", "status", "algorithm", "result", "source nodes")
    terminal.print_table(headings, rows, numeric_columns=headings[:2])
    print_line()
    for name, difference in comparison.outputs.items():
        print_line(
            f"output {name}: {difference.error:.1e} error against the model's reference, relative "
            "to max magnitude"
        )


def _print_diagnosis(explanation: Explanation, comparison: Comparison) -> None:
    if (fault := comparison.fault) is None:
        print_line(
            f"no kernel differs from the reference "
            f"({format_count(len(comparison.kernels), 'kernel')})"
        )
        if skipped := comparison.skipped_kernels:
            print_line(f"these inputs do not run {format_count(len(skipped), 'kernel')}")
        if any(difference.differs for difference in comparison.outputs.values()):
            print_line("no pass differs either: the model amplifies rounding error in its outputs")
        return
    nodes, difference = ", ".join(fault.sources) or "unnamed nodes", fault.difference
    if fault.kind == "kernel":
        kernel = explanation.kernels[int(fault.name)]
        print_line(f"kernel {fault.name} is the first that differs, from {nodes}")
        advice = (
            f"its algorithm is {format_algorithm(kernel, knobs=True)}: see explain --kernel "
            f"{fault.name}"
        )
    elif fault.kind == "pass":
        print_line(
            f"every kernel is correct, but the pass {fault.name} changes the outputs, near {nodes}"
        )
        advice = f"see explain --after {fault.name}, or --disable {fault.name.partition(':')[0]}"
    else:
        print_line(
            "every kernel is correct, but the outputs change when temporaries share the arena"
        )
        advice = "see explain --memory"
    print_line(
        f"  at {list(difference.at)} the result is {difference.got:.9g}, expected "
        f"{difference.expected:.9g}"
    )
    print_line(f"  {advice}")

"""`loopwright run`."""

from typing import Annotated, Any

import numpy as np
from typer import Option

from loopwright import terminal
from loopwright.io.labels import find_top_classes, read_labels
from loopwright.io.outputs import check_destination, write_outputs
from loopwright.options import BuildOptions, Inputs, Json, Seed, SourceOptions
from loopwright.options.models import open_model
from loopwright.options.remote import RemoteOptions, connect_remote
from loopwright_runtime.arrays import Array

MAX_PRINTED_VALUES = 6
DEFAULT_TOP_COUNT = 5
Outputs = Annotated[
    str | None, Option(metavar="FILE", help="Write the outputs here, as an .npz keyed by name.")
]
Top = Annotated[int | None, Option(min=1, metavar="N", help="Print the N best classes.")]
Labels = Annotated[str | None, Option(metavar="FILE", help="Class labels, one per line [--top 5].")]
DumpStreams = Annotated[
    str | None,
    Option(metavar="DIRECTORY", help="Write the accelerator's streams and DRAM images here."),
]


def run(
    source: SourceOptions,
    build: BuildOptions,
    remote_options: RemoteOptions,
    inputs: Inputs = None,
    seed: Seed = 0,
    outputs: Outputs = None,
    top: Top = None,
    labels: Labels = None,
    dump_streams: DumpStreams = None,
    json: Json = False,
) -> None:
    """Run a model or a library once."""
    if outputs is not None:
        check_destination(
            outputs, [source.model, build.log, build.samples, labels, *(inputs or ())]
        )
    class_labels = None if labels is None else read_labels(labels)
    with (
        connect_remote(remote_options) as remote,
        open_model(source, build, inputs, remote, seed) as (model, feeds),
    ):
        arrays = (
            model.run(feeds) if dump_streams is None else model.dump_streams(feeds, dump_streams)
        )
        results = dict(zip((spec.name for spec in model.outputs), arrays, strict=True))
        counters = model.get_counters() if "accelerator" in model.description else {}
        kernels = model.kernels()
    if feeds and not inputs:
        terminal.print_notice("no --inputs, so these are the outputs for pseudo-random inputs")
    top_classes = (
        find_top_classes(results, top or DEFAULT_TOP_COUNT, class_labels, kernels)
        if top or labels
        else None
    )
    if outputs is not None:
        write_outputs(outputs, results)
    summaries = [_summarize_output(name, array) for name, array in results.items()]
    if json:
        report = {"outputs": summaries} | ({"top": top_classes} if top_classes else {})
        terminal.print_json(report | ({"counters": counters} if counters else {}))
        return
    if top_classes:
        headings = ("row", "class", "score", "probability", "label")
        rows = (
            _format_class_row(index, entry)
            for index, row in enumerate(top_classes["rows"])
            for entry in row
        )
        columns = slice(int(len(top_classes["rows"]) == 1), None if labels else -1)
        terminal.print_table(
            headings[columns], (row[columns] for row in rows), numeric_columns=headings[:-1]
        )
    else:
        headings = ("output", "type", "min", "max", "values")
        terminal.print_table(
            headings, map(_format_output_row, summaries), numeric_columns=("min", "max")
        )
    if counters:
        terminal.print_line()
        counter_rows = ((name, f"{value:,}") for name, value in counters.items())
        terminal.print_table(("simulated counter", "value"), counter_rows, ["value"])


def _summarize_output(name: str, array: Array) -> dict[str, Any]:
    minimum, maximum = (array.min().item(), array.max().item()) if array.size else (None, None)
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": array.shape,
        "min": minimum,
        "max": maximum,
        "first": array.flat[:MAX_PRINTED_VALUES].tolist(),
    }


def _format_class_row(row_index: int, entry: dict[str, Any]) -> tuple[str, ...]:
    probability = "" if entry["probability"] is None else f"{entry['probability']:.1%}"
    return (
        str(row_index),
        str(entry["class"]),
        _format_number(entry["score"]),
        probability,
        entry["label"],
    )


def _format_number(value: float | None) -> str:
    return f"{value:.5g}" if isinstance(value, float) else "" if value is None else str(value)


def _format_output_row(summary: dict[str, Any]) -> tuple[str, ...]:
    ellipsis = " ..." if np.prod(summary["shape"]) > MAX_PRINTED_VALUES else ""
    return (
        summary["name"],
        f"{summary['dtype']}{list(summary['shape'])}",
        _format_number(summary["min"]),
        _format_number(summary["max"]),
        " ".join(map(_format_number, summary["first"])) + ellipsis,
    )

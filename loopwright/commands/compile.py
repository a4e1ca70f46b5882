"""`loopwright compile`."""

import os
import time
from typing import Any

from loopwright import terminal
from loopwright.generation.metadata import GenerationMetadata
from loopwright.io.outputs import check_destination
from loopwright.options import BuildOptions, Json, LibraryPath, SourceOptions
from loopwright.options.models import (
    build_library,
    check_image_options,
    import_model,
    is_checkpoint,
)
from loopwright.reports import accelerator
from loopwright.terminal import format_count, format_duration
from loopwright_runtime import TensorSpec
from loopwright_runtime.files import expand_path

_MAX_LISTED_STATES = 4


def compile(
    source: SourceOptions, output: LibraryPath, build: BuildOptions, json: Json = False
) -> None:
    """Compile a model into one shared library and its C header."""
    check_destination(output, [source.model, build.log, build.samples])
    check_image_options(build)
    start = time.perf_counter()
    with terminal.show_progress() as progress:
        library = build_library(import_model(source, build, progress), build, progress)
        progress("link", 0, 1)
        if is_checkpoint(source) and (
            metadata := GenerationMetadata.from_checkpoint(expand_path(source.model))
        ):
            library = metadata.attach_to_library(library)
        library.export_library(output)
    seconds, size = time.perf_counter() - start, os.path.getsize(expand_path(output))
    entry = library.description["entries"][0]
    precision_report = library.info.get("arithmetic")
    placement = library.info.get("placement")
    if json:
        report = {
            "library": output,
            "bytes": size,
            "target": str(library.target),
            "seconds": seconds,
        }
        report |= {"arithmetic": precision_report} if precision_report else {}
        keys = ("inputs", "outputs", "states", "kernels")
        report |= {"placement": placement} if placement else {}
        terminal.print_json(report | {key: entry[key] for key in keys if key in entry})
        return
    kernel_indices = {call.get("kernel", index) for index, call in enumerate(entry["kernels"])}
    kernels = format_count(len(kernel_indices), "kernel")
    terminal.print_line(
        f"wrote   {output} ({size / 1e6:.2f} MB, {kernels}) in {format_duration(seconds)}"
    )
    terminal.print_line(f"target  {library.target}")
    for role in ("input", "output", "state"):
        specs = entry.get(f"{role}s", ())
        listed = specs[:_MAX_LISTED_STATES] if role == "state" else specs
        for spec in listed:
            terminal.print_line(f"{role:8}{TensorSpec(**spec)}")
        if len(listed) < len(specs):
            terminal.print_line(f"{role:8}and {len(specs) - len(listed)} more")
    if precision_report:
        _print_precision_report(precision_report["layers"])
    if placement:
        terminal.print_line()
        accelerator.print_placement(placement)


def _print_precision_report(layers: list[dict[str, Any]]) -> None:
    """Print the number of `layers` in each dtype, and the reason for each exclusion."""
    names: dict[tuple[str, str | None], list[str]] = {}
    for layer in layers:
        names.setdefault((layer["type"], layer["reason"]), []).append(layer["name"])
    for (dtype, reason), group in names.items():
        explanation = f" ({', '.join(group)}): {reason}" if reason else ""
        terminal.print_line(f"layers  {len(group)} in {dtype}{explanation}")

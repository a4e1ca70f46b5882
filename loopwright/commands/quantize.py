"""`loopwright quantize`."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from loopwright import terminal
from loopwright.io.outputs import check_destination
from loopwright.options import BuildOptions, Json, LibraryPath, SourceOptions
from loopwright.options.models import build_library, import_model
from loopwright.options.quantization import QuantizationOptions
from loopwright.reports import accelerator

if TYPE_CHECKING:
    from relay_like.quantizer import Report


def quantize(
    source: SourceOptions,
    output: LibraryPath,
    build: BuildOptions,
    quantization: QuantizationOptions,
    json: Json = False,
) -> None:
    """Calibrate a float model on --samples, and compile it with int8 layers."""
    check_destination(output, [source.model, build.log, build.samples])
    from relay_like.builder import Options

    Options.of(**build.settings)  # Fail before calibrating.
    reports: list[Report] = []
    with terminal.show_progress() as progress:
        model = quantization.quantize_model(
            import_model(source, build, progress), build, progress, reports.append
        )
        library = build_library(model, replace(build, samples=None), progress)
        progress("link", 0, 1)
        library.export_library(output)
    (report,) = reports
    placement = library.info.get("placement")
    if json:
        summary = {"library": output, "target": str(library.target), **asdict(report)}
        terminal.print_json(summary | ({"placement": placement} if placement else {}))
        return
    rows = (
        (x.name, x.operator, x.type, "" if x.error is None else f"{x.error:.2%}", x.reason or "")
        for x in report.layers
    )
    terminal.print_table(("layer", "operator", "type", "own error", "why not"), rows, ["own error"])
    terminal.print_line()
    if placement:
        accelerator.print_placement(placement)
        terminal.print_line()
    terminal.print_line(report.summary)
    for name, error in report.output_errors.items():
        terminal.print_line(f"output  {name}: {error:.2%} from the float model's")
    terminal.print_line(f"wrote   {output}")
    terminal.print_line(f"target  {library.target}")

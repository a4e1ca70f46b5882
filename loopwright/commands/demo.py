"""`loopwright demo`."""

import time
from typing import Annotated

import numpy as np
import typer

from loopwright import terminal
from loopwright.commands.bench import format_timing, make_timing_report
from loopwright.io.inputs import make_random_feeds
from loopwright.options import BuildOptions, Json, Seconds, Threads
from loopwright.options.models import ImportedModel, build_library
from loopwright.terminal import format_count, format_duration

TOLERANCE = 1e-4
Size = Annotated[int, typer.Option(min=1, max=1024, metavar="N", help="Image height and width.")]


def demo(
    threads: Threads = None, size: Size = 224, seconds: Seconds = 1.0, json: Json = False
) -> None:
    """Compile, check and time a ResNet-18 with pseudo-random weights."""
    import relay_like
    from loopwright.demo_model import make_resnet18

    with terminal.show_progress() as progress:
        network = ImportedModel(make_resnet18(size), {})
        feeds, start = make_random_feeds(network.inputs), time.perf_counter()
        library = build_library(network, BuildOptions(threads=threads), progress)
        progress("link", 0, 1)
        model = library.load(threads)
        build_seconds = time.perf_counter() - start
    with model:
        timing = make_timing_report(model, model.time(feeds, seconds=seconds))
        (actual,) = model.run(feeds)
    # The reference runs last, because numpy's threads busy-wait after their work.
    with terminal.show_progress() as progress:
        progress("reference", 0, 1)
        (expected,) = relay_like.evaluate(network.mod, {}, feeds)
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    if json:
        terminal.print_json({"build_seconds": build_seconds, "error": error, **timing})
    else:
        kernels = format_count(len(model.kernels()), "kernel")
        terminal.print_line(f"ResNet-18 with pseudo-random weights, on one {size}x{size} image")
        terminal.print_line(
            f"built  {kernels} in {format_duration(build_seconds)} for {library.target}"
        )
        terminal.print_line(
            f"error  {error:.1e} of the largest output, against the unscheduled reference"
        )
        terminal.print_line(f"time   {format_timing(timing)}")
    if not error <= TOLERANCE:
        terminal.print_error(f"error {error:.1e} exceeds {TOLERANCE}: this is a bug in loopwright")
        raise typer.Exit(1)

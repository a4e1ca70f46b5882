"""`loopwright tune`."""

import sys
import time
from dataclasses import replace
from typing import Annotated

from typer import Exit, Option

from loopwright import terminal
from loopwright.io.outputs import check_destination
from loopwright.options import BuildOptions, Json, SourceOptions, list_set_options
from loopwright.options.models import (
    check_image_options,
    import_model,
    make_build_arguments,
    quantize_for_accelerator,
)
from loopwright.options.quantization import QuantizationOptions
from loopwright.options.remote import Dask, RemoteOptions, connect_remote, open_executor
from loopwright_runtime import UserError

INTERRUPTED_EXIT_CODE = 130
_PROGRESS_INTERVAL_SECONDS = 10.0

Budget = Annotated[float, Option(metavar="S", help="Wall-clock time budget for tuning.")]
Quantized = Annotated[bool, Option("--quantize", help="Tune the model as `quantize` makes it.")]
Timeout = Annotated[float, Option(metavar="S", help="Timeout for one trial.")]


def tune(
    source: SourceOptions,
    build: BuildOptions,
    remote_options: RemoteOptions,
    quantization: QuantizationOptions,
    quantize: Quantized = False,
    seconds: Budget = 300,
    timeout: Timeout = 10,
    dask: Dask = None,
    json: Json = False,
) -> None:
    """Search for faster kernels, and add them to a tuning log. Run it again to resume."""
    start = last_print_time = time.monotonic()
    if (log := build.log) is None:
        raise UserError("tune needs a tuning log for its records: add --log FILE")
    if build.strict:
        raise UserError("--strict applies only to commands that replay a log: remove --strict")
    if list_set_options(quantization) and not quantize:
        raise UserError(
            f"{list_set_options(quantization)[0]} requires --quantize: add --quantize, or remove "
            "the option"
        )
    check_destination(log, [source.model, build.samples])
    check_image_options(build)
    import autotune
    from autotune.driver import check_seconds

    check_seconds("--seconds", seconds)
    check_seconds("--timeout", timeout)
    try:
        with (
            connect_remote(remote_options) as remote,
            open_executor(dask) as executor,
            terminal.show_progress() as bar,
        ):

            def report_progress(progress: autotune.Progress) -> None:
                nonlocal last_print_time
                now = time.monotonic()
                bar(str(progress), min(round(100 * (now - start) / seconds), 100), 100)
                if not sys.stderr.isatty() and now - last_print_time >= _PROGRESS_INTERVAL_SECONDS:
                    terminal.print_notice(str(progress))
                    last_print_time = now

            model = import_model(source, build, bar)
            if quantize:
                model, build = (
                    quantization.quantize_model(model, build, bar),
                    replace(build, samples=None),
                )
            model, build = quantize_for_accelerator(model, build, bar)
            arguments = make_build_arguments(model, build)
            arguments["target"] = build.target  # None selects the device's target.
            del arguments["tuning_log"], arguments["strict"]
            report = autotune.tune(
                *model,
                **arguments,
                log=log,
                seconds=max(seconds - (time.monotonic() - start), min(seconds, 1.0)),
                device=remote,
                executor=executor,
                timeout=timeout,
                progress=report_progress,
            )
    except KeyboardInterrupt:
        terminal.print_notice(
            f"stopped: {log} contains all completed trials; rerun the command to resume"
        )
        raise Exit(INTERRUPTED_EXIT_CODE) from None
    if json:
        terminal.print_json(report.to_dict())
        return
    for line in str(report).split("\n"):
        terminal.print_line(line)

"""Argument checks, resources and phase sequence common to tuning a model and a kernel."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from numbers import Real

from autotune.measurement.compilation import Compiler
from autotune.measurement.device import Device, Hardware, Host
from autotune.measurement.linking import link_candidates
from autotune.phases.remeasure import (
    MAX_TOP_CANDIDATES,
    SECONDS_PER_TOP_CANDIDATE,
    remeasure_top_candidates,
)
from autotune.phases.search_loop import run_search_loop
from autotune.report import Progress
from autotune.session import OutOfTimeError, Session, Settings
from autotune.tasks.task import Task
from loopwright_runtime import UserError
from loopwright_runtime.cpu import count_usable_cores
from loopwright_runtime.errors import check_integer
from loopwright_runtime.files import PathLike, expand_path
from loopwright_runtime.native import MAX_THREADS
from relay_like.tuning import LOGGER
from schedules.tuning_log.records import Record, append_records, read_log
from tir import Target
from tir.linker.toolchain import find_zig
from tir.workers import WorkerPool

MAX_SECONDS = 7 * 86_400
_MAX_WORKERS = 16
_COMPILE_TIMEOUT_FACTOR = 3  # compile timeout, as a multiple of the trial timeout
_MIN_COMPILE_TIMEOUT_SECONDS = 30.0
_REMEASUREMENT_FRACTION, _END_TO_END_FRACTION = 0.12, 0.25  # maximum fractions of the budget
_PROBE_FRACTION, _PROBE_SECONDS_PER_TASK = 0.25, 3.0  # for dynamic kernels at other sizes


@dataclass(frozen=True)
class TuningRun:
    settings: Settings
    device: Device
    compiler: Compiler
    logged_records: Sequence[Record]

    def tune_tasks(self, tasks: Sequence[Task], reserved_seconds: float = 0.0) -> Session:
        """Search `tasks`, then re-measure the top candidates.

        If the budget allows, `reserved_seconds` are reserved for the end-to-end measurement.
        """
        settings = self.settings
        session = Session(settings, self.device, self.compiler, tasks, self.logged_records)
        deadline = settings.end - min(reserved_seconds, _END_TO_END_FRACTION * settings.seconds)
        remeasurement_seconds = len(tasks) * (MAX_TOP_CANDIDATES + 1) * SECONDS_PER_TOP_CANDIDATE
        probe_seconds = _PROBE_SECONDS_PER_TASK * sum(bool(task.probes) for task in tasks)
        run_search_loop(
            session,
            deadline
            - min(remeasurement_seconds, _REMEASUREMENT_FRACTION * settings.seconds)
            - min(probe_seconds, _PROBE_FRACTION * settings.seconds),
        )
        with suppress(OutOfTimeError):
            remeasure_top_candidates(session, deadline + settings.timeout / 8)
        return session


@contextmanager
def open_tuning_run(
    log: PathLike,
    target: Target | str | None,
    threads: int | None,
    seconds: float,
    timeout: float,
    device: Device | None,
    executor: Executor | None,
    progress: Callable[[Progress], None] | None,
) -> Iterator[TuningRun]:
    """Validate the arguments, then yield a `TuningRun` whose resources are released on exit."""
    start_time, log_path = time.monotonic(), expand_path(log)
    check_seconds("seconds", seconds)
    check_seconds("timeout", timeout)
    if not isinstance(device, Device | None) or not isinstance(executor, Executor | None):
        raise UserError(
            "`device` must be an autotune.Host or autotune.Remote, and `executor` a "
            f"concurrent.futures.Executor, not {type(device).__name__} and "
            f"{type(executor).__name__}; omit both to use the local host"
        )
    find_zig()
    existing_log = read_log(log_path) if os.path.exists(log_path) else None
    if existing_log and existing_log.warning:
        LOGGER.warning("%s", existing_log.warning)
    with ExitStack() as stack:
        device = device or Host()
        stack.callback(device.close)
        hardware = device.open()
        resolved_target = _resolve_runnable_target(target, hardware)
        thread_count = resolved_target.cores or hardware.cores if threads is None else threads
        thread_count = check_integer("threads", thread_count, 1, MAX_THREADS)
        if thread_count > hardware.cores:
            LOGGER.warning(
                "%d threads share %d cores, so timings will be unreliable",
                thread_count,
                hardware.cores,
            )
        append_records(log_path, [])
        worker_count = min(count_usable_cores(), _MAX_WORKERS)
        if executor is None:
            compile_timeout = max(_COMPILE_TIMEOUT_FACTOR * timeout, _MIN_COMPILE_TIMEOUT_SECONDS)
            executor = stack.enter_context(WorkerPool(worker_count, compile_timeout))
        # The first link is slow, so overlap it with the workers' startup.
        link_candidates({}, resolved_target)
        compiler = Compiler(executor, resolved_target)
        stack.callback(compiler.wait_for_pending, 0)
        report_progress = progress or (lambda _: None)
        settings = Settings(
            log_path,
            resolved_target,
            thread_count,
            worker_count,
            float(seconds),
            float(timeout),
            start_time,
            report_progress,
        )
        yield TuningRun(settings, device, compiler, existing_log.records if existing_log else ())


def check_seconds(name: str, value: object) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 < float(value) <= MAX_SECONDS
    ):
        raise UserError(f"{name} must be a number above 0 and up to {MAX_SECONDS}, not {value!r}")


def _resolve_runnable_target(target: Target | str | None, hardware: Hardware) -> Target:
    """Return `target` if `hardware` can run it. None and "llvm" mean the CPU of `hardware`.

    So does "llvm" with only an accelerator.
    """
    actual = Target.parse(hardware.target)
    if target is None or (isinstance(target, str) and target.strip() == "llvm"):
        return actual
    requested = Target.parse(target)
    if (
        requested.accelerator
        and requested == replace(Target.parse("llvm"), accelerator=requested.accelerator)
        and requested.is_native
    ):
        return replace(actual, accelerator=requested.accelerator)
    if requested.triple != actual.triple or not set(requested.features) <= set(actual.features):
        raise UserError(
            f'code for "{requested}" cannot be timed on the device, whose target is '
            f'"{actual}": omit the target, or tune on a matching board with --tracker and --key '
            "(device= in Python)"
        )
    return requested

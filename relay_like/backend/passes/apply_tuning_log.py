"""Apply a tuning log to a program, and report the status of each kernel."""

import itertools
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import schedules
from loopwright_runtime import UserError
from relay_like.backend.program.ir import Program
from relay_like.ops.custom import Custom
from relay_like.patterns import match_op
from schedules import Algorithm, UserSchedule, Workload
from schedules.tuning_log.legacy_records import upgrade_record
from schedules.tuning_log.records import Cpu, Log, Record
from schedules.tuning_log.replay import RecordLookup, find_record, load_configuration
from schedules.tuning_log.selection import group_by_workload
from schedules.workloads.keys import compute_workload_key, replace_densities
from tir import Target
from tir.linker.library import Library
from tir.linker.program import Call, map_calls

LOGGER = logging.getLogger("loopwright")
_MAX_LISTED_KERNELS = 3


class TuningOutcome(Enum):
    EXACT = auto()  # The best record for this thread count, or the user's own schedule.
    FALLBACK = auto()  # A record for another thread count, or a lower-ranked record.
    DEFAULT = auto()  # No record applies.


@dataclass(frozen=True)
class TuningStatus:
    """How a kernel's configuration was selected. `note` is the user-facing message."""

    outcome: TuningOutcome
    note: str


@dataclass(frozen=True)
class BuildPlan:
    """A `program`, the configuration of each workload, and the status of each kernel."""

    program: Program
    choices: Mapping[Workload, Algorithm]
    statuses: tuple[TuningStatus, ...]

    @cached_property
    def notes(self) -> tuple[str, ...]:
        return tuple(status.note for status in self.statuses)

    @property
    def tuned_count(self) -> int:
        return sum(status.outcome is not TuningOutcome.DEFAULT for status in self.statuses)

    @property
    def summary(self) -> str:
        """The count of tuned kernels, and one line per reason for rejecting a best record."""
        lines = [f"{self.tuned_count} of {len(self.statuses)} kernels are tuned"]
        names_by_note: dict[str, list[str]] = {}
        for kernel, status in zip(self.program.kernels, self.statuses, strict=True):
            if status.outcome is not TuningOutcome.EXACT:
                name = ascii((*kernel.sources, *kernel.operators)[0])
                names_by_note.setdefault(status.note, []).append(name)
        for note, names in names_by_note.items():
            ellipsis = ", ..." if len(names) > _MAX_LISTED_KERNELS else ""
            listed_names = ", ".join(names[:_MAX_LISTED_KERNELS])
            lines.append(f"  {len(names)} {note} ({listed_names}{ellipsis})")
        return "\n".join(lines)

    def annotate_library(self, library: Library) -> Library:
        """Return `library` with the statuses in its description, without the log's path."""
        (entry,) = library.entries
        call_indices = itertools.count()

        def annotate_call(call: Call) -> Call:
            note = self.notes[call.info.get("kernel", next(call_indices))]
            return replace(call, info={**call.info, "tuning": note})

        calls = map_calls(entry.calls, annotate_call)
        tuning: dict[str, Any] = {"tuned": self.tuned_count, "kernels": len(self.notes)}
        info = {**library.info, "tuning": {**tuning, "summary": self.summary}}
        return replace(library, entries=[replace(entry, calls=calls)], info=info)


def collect_user_schedules(program: Program) -> dict[Workload, Algorithm]:
    """Return the schedules of the user-defined operators in `program`. No log overrides them."""
    return {
        kernel.workload: UserSchedule(op.schedule)
        for kernel in program.kernels
        if (op := match_op(kernel.results[0], Custom)) and op.schedule
        if not kernel.is_copy and len(kernel.operators) == 1
    }


def apply_tuning_log(
    program: Program,
    log: Log,
    target: Target,
    threads: int,
    disabled: Collection[str] = (),
    strict: bool = False,
) -> BuildPlan:
    """Select each kernel's configuration from `log`, or its default if no record applies.

    A tuned kernel also takes its record's densities, so that the build generates the code that was
    measured. With `strict`, an untuned kernel raises a UserError.
    """
    records = group_by_workload(log.records)
    workloads = dict.fromkeys(kernel.workload for kernel in program.kernels)
    choices = collect_user_schedules(program)
    statuses = dict.fromkeys(choices, TuningStatus(TuningOutcome.EXACT, "tuned"))
    replacements: dict[Workload, Workload] = {}
    for workload in [workload for workload in workloads if workload not in choices]:
        find_reason = partial(_find_rejection_reason, workload, target, threads, disabled)
        upgraded = [
            upgrade_record(r, workload) for r in records.get(compute_workload_key(workload), ())
        ]
        if isinstance(workload, schedules.Offloaded):
            lookup = find_record(upgraded, Cpu.from_accelerator(target), 1, find_reason)
        else:
            lookup = find_record(upgraded, Cpu.from_target(target), threads, find_reason)
        record, statuses[workload] = lookup.record, _make_status(lookup)
        measured = workload if record is None else replace_densities(workload, record.density)
        # If the default was selected, a kernel that differs from the measured one uses its own.
        if record is None or (
            record.default and (record.threads != threads or workload != measured in workloads)
        ):
            choices[workload] = schedules.choose_default_configuration(
                workload, target, threads, disabled
            )
        else:
            choices[measured] = load_configuration(record, workload, target, disabled)
            replacements[workload] = measured
    kernels = tuple(
        replace(kernel, workload=replacements.get(kernel.workload, kernel.workload))
        for kernel in program.kernels
    )
    kernel_statuses = tuple(statuses[kernel.workload] for kernel in program.kernels)
    result = BuildPlan(
        program.replace_kernels(dict(zip(program.kernels, kernels, strict=True))),
        choices,
        kernel_statuses,
    )
    if log.warning:
        LOGGER.warning("%s", log.warning)
    if strict and result.tuned_count < len(kernels):
        raise UserError(
            f"the build is strict, and with the log {log.name!r} only {result.summary}\nTune this "
            "model for this target into that log, or disable strict"
        )
    is_exact = all(status.outcome is TuningOutcome.EXACT for status in kernel_statuses)
    LOGGER.log(logging.INFO if is_exact else logging.WARNING, "%s", result.summary)
    return result


def _make_status(lookup: RecordLookup) -> TuningStatus:
    note = lookup.note.encode("unicode_escape").decode()
    if lookup.record is None:
        return TuningStatus(TuningOutcome.DEFAULT, f"default: {note}")
    return TuningStatus(TuningOutcome.EXACT if lookup.is_exact else TuningOutcome.FALLBACK, note)


def _find_rejection_reason(
    workload: Workload, target: Target, threads: int, disabled: Collection[str], record: Record
) -> str | None:
    """Return the reason that `record` cannot be applied to `workload`, or None."""
    try:
        configuration = load_configuration(record, workload, target, disabled)
        if record.threads != threads and not record.default:
            schedules.make_schedule(
                replace_densities(workload, record.density), configuration, target, threads
            )
    except UserError as error:
        return str(error).partition("\n")[0]
    return None

"""The time budget, device and log that the three phases of a tuning run share."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autotune.measurement.compilation import Compiler
from autotune.measurement.device import Device, DeviceLostError
from autotune.measurement.linking import LinkedCandidates
from autotune.report import Progress, Report, describe_failure
from autotune.search.strategy import Search
from autotune.tasks.task import Configuration, Task
from loopwright_runtime import UserError
from loopwright_runtime.measurement.trial import Blobs, Result, Trial
from schedules.tuning_log.records import Cpu, Record, append_records
from schedules.tuning_log.replay import format_counts
from schedules.tuning_log.selection import (
    UNCONFIRMED_REASON,
    group_by_workload,
    list_unconfirmed_trials,
    rank_records,
)
from tir import Target

MAX_COLD_BYTES = 128 << 20  # exceeds the per-core capacity of any cache
_MAX_ERROR_LENGTH = 2000
_SEVERITY_ORDER = ("refused", "timeout", "failed", "crashed", "wrong")


class OutOfTimeError(Exception):
    """The run's time budget expired before a trial's own timeout."""


@dataclass(frozen=True)
class Settings:
    log: str
    target: Target
    threads: int
    cores: int  # of this machine, to compile on
    seconds: float
    timeout: float
    start: float
    progress: Callable[[Progress], None]

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def grace_deadline(self) -> float:
        """The deadline for a short run's mandatory work: timing the defaults and the model."""
        return self.end + self.timeout / 2


class Session:
    """The state of one tuning run: its search, its records and its notes for the report."""

    def __init__(
        self,
        settings: Settings,
        device: Device,
        compiler: Compiler,
        tasks: Sequence[Task],
        logged_records: Sequence[Record],
    ) -> None:
        self.settings, self.device, self.compiler, self.tasks = settings, device, compiler, tasks
        self.search = Search(tasks)
        self.notes: list[str] = []
        self.search_seconds = 0.0
        self._cpu = Cpu.from_target(settings.target)
        matching_records = (
            r for r in logged_records if (r.target, r.threads) == (self._cpu, settings.threads)
        )
        records_by_workload = group_by_workload(matching_records)
        self.records = {task: records_by_workload.get(task.key, []) for task in tasks}
        self._new_records: list[Record] = []
        self._trial_count = 0
        self._latest_timestamp = max(
            (r.time for records in self.records.values() for r in records), default=0.0
        )
        self._earlier_trial_count = sum(
            r.stage == "trial" for records in self.records.values() for r in records
        )
        for task in tasks:
            self._resume_task(task)

    def _resume_task(self, task: Task) -> None:
        """Restore the search history of `task` from the log.

        A task with only failed records restarts, since their cause may have been fixed.
        """
        records = self.records[task]
        if all(record.status != "ok" for record in records):
            return
        indices = {
            configuration.text: index for index, configuration in enumerate(task.configurations)
        }
        indexed_records = [
            (indices.get(r.configuration_text), r) for r in sorted(records, key=lambda r: r.time)
        ]
        failed = {index for index, record in indexed_records if record.status != "ok"}
        baseline = logged_baseline = next(
            (index for index in range(len(task.configurations)) if index not in failed), None
        )
        for index, record in indexed_records:
            if record.status == "ok" and not record.default_seconds:
                # for the trials that follow; an upgrade can change the default
                logged_baseline = index
            if index is None:
                continue
            if index in failed:
                self.search.record_failure(task, index, illegal=True)
            elif index == baseline:
                self.search.record_success(task, index, min(record.seconds), None)
            elif record.stage == "trial" and logged_baseline == baseline:
                self.search.record_success(
                    task, index, min(record.seconds), compute_time_ratio(record) or 1.0
                )
            elif record.stage == "trial":
                self.search.record_absolute_time(task, index, min(record.seconds))

    @cached_property
    def cold_bytes(self) -> int:
        """The size in bytes of the weights that one run of the model reads, up to a limit."""
        sizes = (
            task.use_count * task.data.inputs[index].spec.nbytes
            for task in self.tasks
            for index in task.data.weights
        )
        return min(sum(sizes), MAX_COLD_BYTES)

    def make_trial(
        self,
        task: Task,
        configurations: Sequence[Configuration],
        linked: LinkedCandidates,
        **timing: Any,
    ) -> tuple[Trial, Blobs]:
        data, candidates = (
            task.data,
            tuple(linked.candidates[task, configuration] for configuration in configurations),
        )
        trial = Trial(candidates, data.input_blobs, data.expected, self.settings.threads, **timing)
        return replace(trial, cold_bytes=self.cold_bytes), {**data.blobs, **linked.blobs}

    def measure_trial(self, trial: Trial, blobs: Blobs, pinned: bool = False) -> Result:
        """Measure `trial` on the device. Any thread may call this.

        Every trial ends within one trial timeout after the budget expires.
        """
        settings = self.settings
        timeout = min(settings.timeout, settings.end + 0.9 * settings.timeout - time.monotonic())
        if timeout <= 0:
            raise OutOfTimeError
        start_deadline = max(settings.end, time.monotonic() + timeout / 2)
        try:
            result = self.device.measure_trial(
                replace(trial, timeout=timeout), blobs, start_deadline, pinned
            )
        except DeviceLostError as error:
            raise DeviceLostError(
                f"{error}. The log {settings.log!r} contains all completed trials; rerun the "
                "command to resume"
            ) from None
        if result.status == "timeout" and timeout < settings.timeout:
            raise OutOfTimeError
        return result

    def append_record(
        self, task: Task, configuration: Configuration, status: str, **fields: Any
    ) -> Record:
        """Append a record of `configuration` for `task` to the log immediately, and return it.

        Timestamps increase strictly, even if the system clock goes backward.
        """
        self._latest_timestamp = round(max(time.time(), self._latest_timestamp + 0.001), 3)
        record = Record(
            task.key,
            self._cpu,
            self.settings.threads,
            configuration.algorithm,
            configuration.knobs,
            status,
            **fields,
        )
        record = replace(
            record,
            seconds=_round_times(record.seconds),
            default_seconds=_round_times(record.default_seconds),
            default=configuration.is_default,
            density=task.density,
            error=record.error[:_MAX_ERROR_LENGTH],
            time=self._latest_timestamp,
        )
        append_records(self.settings.log, [record])
        self.records[task].append(record)
        self._new_records.append(record)
        self._trial_count += record.stage == "trial"
        return record

    def report_progress(self, step: str) -> None:
        remaining_seconds = self.settings.end - time.monotonic()
        self.settings.progress(
            Progress(step, self._trial_count, self.search.gain, remaining_seconds)
        )

    def make_report(self, skipped_reasons: Mapping[str, str]) -> Report:
        """Return the run's report, with `skipped_reasons` for the kernels that have no task.

        Raise UserError if every trial of some task failed.
        """
        best, untuned, failed_records = {}, dict(skipped_reasons), []
        for task, records in self.records.items():
            texts = {configuration.text for configuration in task.configurations}
            if ranked := [
                record for record in rank_records(records) if record.configuration_text in texts
            ]:
                best[task.key] = ranked[0]
            elif list_unconfirmed_trials(records):
                untuned[task.key] = UNCONFIRMED_REASON
            elif records and all(record.status != "ok" for record in records):
                untuned[task.key] = (
                    f"every trial failed ({format_counts(_count_failures(records))})"
                )
                failed_records += records
            else:
                untuned[task.key] = "the time budget expired before the kernel was measured"
        report = Report(
            time.monotonic() - self.settings.start,
            self.search_seconds,
            self._trial_count,
            self._earlier_trial_count,
            _count_failures(self._new_records),
            get_most_severe(self._new_records),
            best,
            untuned,
            notes=tuple(self.notes),
        )
        if example := get_most_severe(failed_records):
            raise UserError(
                f"a kernel has no valid trial ({format_counts(_count_failures(failed_records))}), "
                f"for example {describe_failure(example)}\nThe log {self.settings.log!r} has the "
                f"other results:\n{replace(report, example=None)}"
            )
        return report


def compute_time_ratio(record: Record) -> float | None:
    """Return the ratio of `record`'s time to its baseline's, or None for a baseline record.

    Noise only adds time, so the ratio uses the fastest round of each configuration.
    """
    return min(record.seconds) / min(record.default_seconds) if record.default_seconds else None


def _round_times(seconds: Sequence[float]) -> tuple[float, ...]:
    return tuple(float(f"{max(value, 1e-9):.4g}") for value in seconds)


def _count_failures(records: Sequence[Record]) -> dict[str, int]:
    return dict(Counter(record.status for record in records if record.status != "ok"))


def get_most_severe(records: Sequence[Record]) -> Record | None:
    failures = (record for record in reversed(records) if record.status != "ok")
    return max(failures, key=lambda record: _SEVERITY_ORDER.index(record.status), default=None)

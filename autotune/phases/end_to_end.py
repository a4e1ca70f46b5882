"""The last phase: time the best candidates in the model, and compare with the untuned model."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import schedules
from autotune.measurement.linking import serialize_library
from autotune.phases.remeasure import record_selection, select_fastest_index
from autotune.report import Comparison
from autotune.session import OutOfTimeError, Session
from autotune.tasks.task import Configuration, Task
from loopwright_runtime import UserError
from loopwright_runtime.arrays import Array
from loopwright_runtime.measurement.trial import Blob, Candidate, Result, Trial, compute_digest
from relay_like.tuning import ModelTasks
from schedules import Workload
from schedules.tuning_log.selection import (
    list_unconfirmed_trials,
    rank_records,
    select_latest_records,
)

_LINKED_BYTES_PER_SECOND = 60e6
_LINK_SECONDS = 0.2
_MAX_RESIDENT_BYTES = 1 << 30  # of weights, in all the versions of the model
_MAX_VERSIONS = 3
_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_MIN_RUNS = 2

Version = Mapping[Task, Configuration]  # only the tasks that use a non-default configuration


@dataclass(frozen=True)
class Network:
    """A planned model and its tuning tasks.

    `untuned` maps each workload of `model` to its default configuration, and `tasks` maps each
    workload that has a task to that task.
    """

    model: ModelTasks
    feeds: Sequence[Array]
    untuned: Mapping[Workload, Configuration]
    tasks: Mapping[Workload, Task]

    @property
    def link_seconds(self) -> float:
        """An estimate of the time to link the model, for budgeting."""
        return _LINK_SECONDS + self.model.weight_bytes / _LINKED_BYTES_PER_SECOND

    def count_affordable_versions(self, budget: float) -> int:
        """Return how many tuned versions can be compared in a run of `budget` seconds."""
        max_resident_versions = _MAX_RESIDENT_BYTES // (2 * self.model.weight_bytes + 1) - 2
        return max(
            1, min(_MAX_VERSIONS, max_resident_versions, int(budget / 40 / self.link_seconds))
        )

    def estimate_seconds(self, budget: float) -> float:
        link_seconds = (self.count_affordable_versions(budget) + 2) * self.link_seconds
        return link_seconds + 2 * _compute_timing_budget(budget)


def _compute_timing_budget(budget: float) -> float:
    return min(max(budget / 40, 0.3), 20.0)


def measure_end_to_end(session: Session, network: Network) -> Comparison | None:
    """Time `network` tuned and untuned. Return None if it cannot be timed.

    A task reverts to its default if its configuration is slower in this measurement.
    """
    try:
        return _EndToEndMeasurement(session, network).compare_versions()
    except OutOfTimeError:
        session.notes.append(
            "the time budget expired before the end-to-end measurement: increase `seconds`"
        )
    except _MeasurementError as error:
        session.notes.append(f"the end-to-end measurement failed: {error}")
    return None


class _MeasurementError(Exception):
    pass


class _Times(NamedTuple):
    seconds: Array  # [version, round]
    kernel_seconds: Array  # [version, kernel, round]


class _EndToEndMeasurement:
    def __init__(self, session: Session, network: Network) -> None:
        self._session, self._network, self._settings = session, network, session.settings
        self._libraries: dict[frozenset[Configuration], tuple[str, Blob]] = {}

    def compare_versions(self) -> Comparison:
        if self._network.model.tasks.keys() - self._network.untuned.keys():
            raise OutOfTimeError
        count = self._network.count_affordable_versions(self._settings.seconds)
        candidates = {task: self._list_candidates(task)[:count] for task in self._session.tasks}
        candidates = {
            task: configurations for task, configurations in candidates.items() if configurations
        }
        versions: list[Version] = [
            {
                task: configurations[min(rank, len(configurations) - 1)]
                for task, configurations in candidates.items()
            }
            for rank in range(max(map(len, candidates.values()), default=0))
        ]
        result = self._time_versions([{}, *versions])
        times = {
            task: self._extract_kernel_times(task, configurations, result)
            for task, configurations in candidates.items()
        }
        # A task whose kernels these inputs skip keeps the selection of the earlier phases.
        times = {task: x for task, x in times.items() if all(map(all, x.values()))}
        selected_indices = {
            task: select_fastest_index(list(task_times.values()))
            for task, task_times in times.items()
        }
        tuned = {
            task: candidates[task][index - 1] for task, index in selected_indices.items() if index
        }
        try:
            if tuned and versions != [tuned]:  # measure again, to avoid selection bias
                result = self._time_versions([{}, tuned])
            untuned_seconds, tuned_seconds = result.seconds[0], result.seconds[-1]
            # the tuned kernels slowed adjacent kernels
            if np.median(tuned_seconds / untuned_seconds) > 1:
                tuned = {}
        finally:
            for task, task_times in times.items():
                record_selection(
                    self._session,
                    task,
                    task_times,
                    "model",
                    tuned.get(task, task.configurations[0]),
                )
        return Comparison(
            float(np.median(untuned_seconds)),
            float(np.median(tuned_seconds if tuned else untuned_seconds)),
        )

    def _list_candidates(self, task: Task) -> list[Configuration]:
        """Return the best configuration of `task`, confirmed or not, then the other candidates.

        The other candidates were faster than the default when re-measured, and are sorted fastest
        first. For a dynamic kernel, only the confirmed best configuration is returned, since the
        others may be slower at other sizes.
        """
        if self._session.search.histories[task].baseline != 0:
            return []
        records, configurations = (
            self._session.records[task],
            {configuration.text: configuration for configuration in task.configurations[1:]},
        )
        unconfirmed = [] if task.probes else list_unconfirmed_trials(records)
        best_records = unconfirmed or rank_records(records)
        best_known = [
            record for record in best_records[:1] if record.configuration_text in configurations
        ]
        if task.probes:
            return [configurations[record.configuration_text] for record in best_known]
        remeasured = [
            r
            for r in select_latest_records(records)
            if r.stage != "trial" and r.configuration_text in configurations
        ]
        ratios = {
            r.configuration_text: statistics.median(r.seconds)
            / statistics.median(r.default_seconds)
            for r in remeasured
            if r.default_seconds
        }
        faster = sorted((text for text in ratios if ratios[text] < 1), key=ratios.__getitem__)
        return [
            configurations[text]
            for text in dict.fromkeys([*(r.configuration_text for r in best_known), *faster])
        ]

    def _extract_kernel_times(
        self, task: Task, candidates: Sequence[Configuration], result: _Times
    ) -> dict[Configuration, Sequence[float]]:
        """Return the per-round mean time of the kernels of `task`, by configuration.

        The versions in `result` use the default configuration, then each of `candidates`.
        """
        workloads = self._network.model.kernel_workloads
        kernel_indices = [
            index
            for index, workload in enumerate(workloads)
            if self._network.tasks.get(workload) is task
        ]
        count = sum(np.take(self._network.model.execution_counts, kernel_indices))
        return {
            configuration: (by_kernel[kernel_indices].sum(axis=0) / count).tolist()
            for configuration, by_kernel in zip(
                [task.configurations[0], *candidates], result.kernel_seconds, strict=False
            )
        }

    def _time_versions(self, versions: Sequence[Version]) -> _Times:
        self._session.report_progress("whole model")
        libraries = [self._link_version(version) for version in versions]
        inputs = [
            np.ascontiguousarray(feed).ravel().view(np.uint8).data for feed in self._network.feeds
        ]
        digests = tuple(map(compute_digest, inputs))
        model_seconds = sum(
            h.task.use_count * h.baseline_seconds for h in self._session.search.histories.values()
        )
        timing_budget = _compute_timing_budget(self._settings.seconds)
        trial_count = math.ceil(timing_budget / (self._settings.timeout / 3))
        seconds_per_trial = timing_budget / trial_count
        seconds_per_round = seconds_per_trial / len(versions) / _MAX_ROUNDS
        affordable_rounds = int(
            seconds_per_trial
            / len(versions)
            / max(model_seconds * (_MIN_RUNS + 1), seconds_per_round)
        )
        trial = Trial(
            tuple(Candidate(name) for name, _ in libraries),
            digests,
            threads=self._settings.threads,
            rounds=min(max(affordable_rounds, _MIN_ROUNDS), _MAX_ROUNDS),
            seconds=seconds_per_round * 0.7,
            min_runs=_MIN_RUNS,
            max_runs=200,
            by_kernel=True,
        )
        blobs = dict([*libraries, *zip(digests, inputs, strict=True)])
        results: list[Result] = []
        for _ in range(trial_count):
            results.append(self._session.measure_trial(trial, blobs, pinned=True))
            if results[-1].status != "ok":
                raise _MeasurementError(results[-1].error)
            if time.monotonic() + seconds_per_trial > self._settings.end:
                break
        seconds = np.concatenate([result.seconds for result in results], axis=-1)
        return _Times(seconds, np.concatenate([r.kernel_seconds for r in results], axis=-1))

    def _link_version(self, version: Version) -> tuple[str, Blob]:
        key, network, settings = frozenset(version.values()), self._network, self._settings
        if key in self._libraries:
            return self._libraries[key]
        changed = {
            workload: version[task] for workload, task in network.tasks.items() if task in version
        }
        configurations = {**network.untuned, **changed}
        link_deadline = settings.grace_deadline - network.link_seconds
        compiled_kernels = self._session.compiler.compile_configurations(
            configurations.values(), link_deadline, pack_on_host=True
        )
        if time.monotonic() >= link_deadline:
            raise OutOfTimeError
        if missing := [
            configuration
            for configuration in configurations.values()
            if configuration not in compiled_kernels
        ]:
            raise _MeasurementError(f"{missing[0].text} does not compile")
        choices = {
            workload: network.model.tasks[workload].user_schedule
            or schedules.parse_configuration(configuration.algorithm, configuration.knobs)
            for workload, configuration in configurations.items()
        }
        compiled = {
            workload: compiled_kernels[configuration]
            for workload, configuration in configurations.items()
        }
        try:
            library = network.model.link_library(choices, compiled)
        except UserError as error:
            raise _MeasurementError(str(error)) from None
        blob = serialize_library(library)
        return self._libraries.setdefault(key, (compute_digest(blob), blob))

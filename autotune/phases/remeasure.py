"""The second phase: time each task's fastest candidates again, interleaved with its baseline."""

import time
from collections.abc import Sequence

import numpy as np

from autotune.measurement.linking import LinkedCandidates, link_candidates
from autotune.phases.other_sizes import Times, filter_by_other_sizes
from autotune.session import Session
from autotune.tasks.task import Configuration, Task
from schedules.tuning_log.selection import list_unconfirmed_trials, select_latest_records

MIN_TOP_CANDIDATES, MAX_TOP_CANDIDATES = 3, 8
SECONDS_PER_TOP_CANDIDATE = 0.1
MAX_SELECTED_TIME_RATIO = 0.99  # a smaller speedup is indistinguishable from noise
_ROUND_COUNT = 7
_ROUND_SECONDS = 0.004


def remeasure_top_candidates(session: Session, deadline: float) -> None:
    """Re-measure the top candidates of each task in `session`, until `deadline`.

    Tasks run in decreasing order of total time. A task with no trial since its last selection is
    skipped.
    """
    histories = session.search.histories
    unconfirmed = {
        task for task, records in session.records.items() if list_unconfirmed_trials(records)
    }
    pending_tasks = [
        task
        for task, records in session.records.items()
        if histories[task].baseline is not None
        and (task in unconfirmed or max(records, key=lambda record: record.time).stage == "trial")
    ]
    pending_tasks.sort(key=lambda task: -task.use_count * histories[task].baseline_seconds)
    affordable_count = (
        int((deadline - time.monotonic()) / max(len(pending_tasks), 1) / SECONDS_PER_TOP_CANDIDATE)
        - 1
    )
    candidate_count = min(max(affordable_count, MIN_TOP_CANDIDATES), MAX_TOP_CANDIDATES)
    candidates = {
        task: _list_top_candidates(session, task, candidate_count) for task in pending_tasks
    }
    candidates = {
        task: configurations
        for task, configurations in candidates.items()
        if len(configurations) > 1 or task in unconfirmed
    }
    compiled_kernels = session.compiler.compile_configurations(
        (
            configuration
            for configurations in candidates.values()
            for configuration in configurations
        ),
        deadline,
    )
    candidates = {
        task: configurations
        for task, configurations in candidates.items()
        if set(configurations) <= compiled_kernels.keys()
    }
    if not candidates:
        return
    task_kernels = {
        (task, configuration): compiled_kernels[configuration]
        for task, configurations in candidates.items()
        for configuration in configurations
    }
    linked = link_candidates(task_kernels, session.settings.target)
    for task, configurations in candidates.items():
        if time.monotonic() < deadline:
            session.report_progress("finals")
            _remeasure_task(session, task, configurations, linked, deadline)


def _list_top_candidates(session: Session, task: Task, candidate_count: int) -> list[Configuration]:
    """Return the baseline of `task`, any previous best, and its fastest other candidates.

    At most `candidate_count` other candidates are included, each at most 1% slower than the
    baseline.
    """
    history = session.search.histories[task]
    assert history.baseline is not None
    selected_texts = {
        record.configuration_text
        for record in select_latest_records(session.records[task])
        if record.won
    }
    previous_best = [
        index
        for index, configuration in enumerate(task.configurations)
        if configuration.text in selected_texts
    ]
    fastest = [
        index for index in history.list_fastest(candidate_count) if history.log_ratios[index] < 0.01
    ]
    return [
        task.configurations[index]
        for index in dict.fromkeys([history.baseline, *previous_best, *fastest])
    ]


def _remeasure_task(
    session: Session,
    task: Task,
    configurations: Sequence[Configuration],
    linked: LinkedCandidates,
    deadline: float,
) -> None:
    """Time `configurations`, baseline first, in one trial and record the selection.

    If the trial fails, record the failing candidate and repeat without it.
    """
    seconds = session.search.histories[task].baseline_seconds
    # Run fewer rounds of a slow kernel, so that the trial stays well within its timeout.
    affordable_rounds = int(session.settings.timeout / (20 * seconds * len(configurations)))
    timing = {"rounds": min(max(affordable_rounds, 2), _ROUND_COUNT), "seconds": _ROUND_SECONDS}
    result = session.measure_trial(
        *session.make_trial(task, configurations, linked, **timing), pinned=True
    )
    if result.status == "ok":
        times: Times = dict(zip(configurations, result.seconds, strict=True))
        if task.probes:
            times = filter_by_other_sizes(session, task, times, deadline)
        record_selection(session, task, times, "final")
        return
    if result.status == "timeout":
        return
    for configuration in configurations:  # isolate the candidate that fails intermittently
        isolated_result = session.measure_trial(
            *session.make_trial(task, [configuration], linked, **timing), pinned=True
        )
        if isolated_result.status != "ok":
            session.append_record(
                task,
                configuration,
                isolated_result.status,
                error=isolated_result.error,
                stage="final",
            )
            session.search.record_failure(task, task.configurations.index(configuration))
            if configuration is not configurations[0]:
                _remeasure_task(
                    session,
                    task,
                    [other for other in configurations if other is not configuration],
                    linked,
                    deadline,
                )
            return
    # No candidate fails in isolation, so reject all except the baseline.
    for configuration in configurations[1:]:
        error = f"a candidate in the same re-measurement batch failed: {result.error}"
        session.append_record(task, configuration, result.status, error=error, stage="final")
        session.search.record_failure(task, task.configurations.index(configuration))


def select_fastest_index(times: Sequence[Sequence[float]]) -> int:
    """Return the index of the fastest row of `times`, indexed [candidate][round].

    The result is 0 (the baseline) unless another candidate is significantly faster overall and is
    faster in most rounds.
    """
    rounds = np.maximum(times, 1e-9)
    ratios = rounds / rounds[0]
    medians = np.median(ratios, axis=1)
    is_significant = (medians < MAX_SELECTED_TIME_RATIO) & ((ratios < 1).mean(axis=1) >= 2 / 3)
    return int(np.where(is_significant, medians, np.inf).argmin())


def record_selection(
    session: Session,
    task: Task,
    times: dict[Configuration, Sequence[float]],
    stage: str,
    selected: Configuration | None = None,
) -> None:
    """Log `times` and mark the configuration `selected` (default: the fastest).

    The first entry of `times` is the baseline. The selected record is written first, so that it
    persists if the process is killed.
    """
    baseline = next(iter(times))
    selected = selected or list(times)[select_fastest_index(list(times.values()))]
    for configuration in sorted(times, key=lambda configuration: configuration is not selected):
        session.append_record(
            task,
            configuration,
            "ok",
            seconds=times[configuration],
            default_seconds=() if configuration is baseline else times[baseline],
            stage=stage,
            won=configuration is selected,
        )

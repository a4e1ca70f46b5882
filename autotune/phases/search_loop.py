"""The first phase: compile, check and time the candidates that the search proposes.

Each candidate is timed interleaved with its task's baseline, so that neither drift in a machine's
speed nor a change of board affects the ranking.
"""

import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from autotune.measurement.compilation import CompileResult, get_compile_result
from autotune.measurement.linking import link_candidates
from autotune.phases.remeasure import MAX_TOP_CANDIDATES
from autotune.session import OutOfTimeError, Session, compute_time_ratio
from autotune.tasks.task import Configuration, Task
from loopwright_runtime.measurement.trial import Blobs, Result, Trial
from tir import CompiledKernel

_JOBS_PER_CORE = 8  # in a batch: fewer would leave cores idle while the last ones finish
_JOBS_PER_BOARD = 6
_MAX_JOBS = 128
_MAX_BOARDS = 256
_ROUND_COUNT = 2
_ROUND_SECONDS = 0.002
_MEASUREMENT_COST_SECONDS = 0.05
_EARLY_STOP_RATIO = 3.0  # relative to the baseline's time
_THREAD_WAKEUP_SECONDS = 0.001
_PROGRESS_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class _Attempt:
    task: Task
    index: int
    baseline: int | None
    rounds: tuple[tuple[float, ...], ...] = ()  # earlier timings, if this is a repeated measurement

    @property
    def configurations(self) -> list[Configuration]:
        """The candidate, followed by the task's baseline if the task has a baseline."""
        return [
            self.task.configurations[index]
            for index in (self.index, self.baseline)
            if index is not None
        ]


_Job = tuple[_Attempt, Trial, Blobs]


def run_search_loop(session: Session, deadline: float) -> None:
    """Run trials in `session` until `deadline`, or until every configuration has been tried."""
    start, threads = time.monotonic(), ThreadPoolExecutor(_MAX_BOARDS)
    try:
        _Pipeline(session, threads).run_trials(deadline)
    except BaseException:
        session.device.close()  # this aborts the trials in flight
        raise
    finally:
        threads.shutdown(cancel_futures=True)
        session.search_seconds = time.monotonic() - start


class _Pipeline:
    """Moves each attempt through three states: compiling, linked and measuring."""

    def __init__(self, session: Session, threads: ThreadPoolExecutor) -> None:
        self._session, self._threads = session, threads
        self._search, self._compiler = session.search, session.compiler
        self._alternates_phases = session.device.shares_compiler_cores
        self._compiling: dict[_Attempt, list[Future[CompileResult]]] = {}
        self._linked: deque[_Job] = deque()
        self._measuring: dict[Future[Result], _Job] = {}

    def run_trials(self, deadline: float) -> None:
        settings = self._session.settings
        while True:
            now, slot_count = time.monotonic(), max(1, self._session.device.get_slot_count())
            needs_baselines = any(h.baseline is None for h in self._search.histories.values())
            proposal_deadline = (
                max(deadline, settings.end + settings.timeout / 4) if needs_baselines else deadline
            )
            is_idle = not (self._compiling or self._linked or self._measuring)
            if now < proposal_deadline and (is_idle or not self._alternates_phases):
                self._propose_candidates(slot_count, only_baselines=now >= deadline)
            if is_idle and not self._compiling:
                break
            if now >= proposal_deadline and self._compiling:
                self._cancel_pending_compilations()
            self._link_attempts(slot_count)
            if now >= proposal_deadline + min(settings.timeout / 8, settings.seconds / 20):
                required_jobs = (
                    job for job in self._linked if job[0].baseline is None or job[0].rounds
                )
                self._linked = deque(required_jobs)
            while self._linked and len(self._measuring) < slot_count:
                _, trial, blobs = job = self._linked.popleft()
                future = self._threads.submit(self._session.measure_trial, trial, blobs)
                self._measuring[future] = job
            self._wait_for_results()
            self._session.report_progress("search")
        self._compiler.wait_for_pending(0)

    def _propose_candidates(self, slot_count: int, only_baselines: bool) -> None:
        batch_size = max(
            _JOBS_PER_CORE * self._session.settings.cores, _JOBS_PER_BOARD * slot_count
        )
        free_capacity = min(batch_size, _MAX_JOBS) - len(self._compiling) - len(self._linked)
        attempts = [_Attempt(task, index, None) for task, index in self._search.propose_baselines()]
        if free_capacity > len(attempts) and not only_baselines:
            histories = self._search.histories
            proposals = self._search.propose_candidates(free_capacity - len(attempts))
            # Start the longest compilations first.
            proposals.sort(key=lambda proposal: -histories[proposal[0]].estimate_cost(proposal[1]))
            attempts += [
                _Attempt(task, index, histories[task].baseline) for task, index in proposals
            ]
        for attempt in attempts:
            self._compiling[attempt] = [
                self._compiler.request_compilation(configuration)
                for configuration in attempt.configurations
            ]

    def _list_compiled_attempts(self) -> list[_Attempt]:
        return [
            attempt
            for attempt, futures in self._compiling.items()
            if all(f.done() for f in futures)
        ]

    def _cancel_pending_compilations(self) -> None:
        self._compiling = {
            attempt: self._compiling[attempt] for attempt in self._list_compiled_attempts()
        }
        self._compiler.wait_for_pending(0)

    def _link_attempts(self, slot_count: int) -> None:
        finished = self._list_compiled_attempts()
        is_needed = not self._alternates_phases and len(self._linked) < 2 * slot_count
        if not finished or not (is_needed or len(finished) == len(self._compiling)):
            return
        compiled_kernels: dict[tuple[Task, Configuration], CompiledKernel] = {}
        compiled_attempts = []
        for attempt in finished:
            outcomes = [get_compile_result(future) for future in self._compiling.pop(attempt)]
            if failure := next((outcome for outcome in outcomes if outcome.code is None), None):
                index = attempt.index if failure is outcomes[0] else attempt.baseline
                assert index is not None
                self._search.histories[attempt.task].visited.discard(attempt.index)
                self._record_failure(attempt.task, index, failure.status, failure.error)
                continue
            self._search.record_cost(
                attempt.task, attempt.index, outcomes[0].seconds + _MEASUREMENT_COST_SECONDS
            )
            pairs = zip(attempt.configurations, outcomes, strict=True)
            compiled_kernels |= {
                (attempt.task, configuration): outcome.code
                for configuration, outcome in pairs
                if outcome.code
            }
            compiled_attempts.append(attempt)
        if compiled_attempts:
            linked = link_candidates(compiled_kernels, self._session.settings.target)
        for attempt in compiled_attempts:
            seconds = self._search.histories[attempt.task].baseline_seconds
            early_stop_seconds = (
                None
                if attempt.baseline is None
                else _EARLY_STOP_RATIO * seconds + _THREAD_WAKEUP_SECONDS
            )
            timing = {
                "rounds": _ROUND_COUNT,
                "seconds": _ROUND_SECONDS,
                "early_stop_seconds": early_stop_seconds,
            }
            trial, blobs = self._session.make_trial(
                attempt.task, attempt.configurations, linked, **timing
            )
            self._linked.append((attempt, trial, blobs))

    def _wait_for_results(self) -> None:
        compiling = (f for futures in self._compiling.values() for f in futures if not f.done())
        awaited: list[Future[Any]] = [*self._measuring, *compiling]
        done, _ = wait(awaited, _PROGRESS_INTERVAL_SECONDS, FIRST_COMPLETED)
        for future in sorted(done & self._measuring.keys(), key=lambda f: bool(f.exception())):
            job = self._measuring.pop(future)
            if not isinstance(future.exception(), OutOfTimeError):
                self._handle_result(job, future.result())

    def _handle_result(self, job: _Job, result: Result) -> None:
        attempt = job[0]
        task, history = attempt.task, self._search.histories[attempt.task]
        if result.status != "ok":
            return self._record_failure(task, attempt.index, result.status, result.error)
        rounds = result.seconds
        if attempt.rounds:
            rounds = tuple(old + new for old, new in zip(attempt.rounds, rounds, strict=True))
        elif attempt.baseline is not None and history.is_top_candidate(
            MAX_TOP_CANDIDATES, *map(min, rounds)
        ):
            # Measure again: the best ratios often come from noise in the baseline's time.
            return self._linked.appendleft((replace(attempt, rounds=rounds), *job[1:]))
        times = dict(zip(("seconds", "default_seconds"), rounds, strict=False))
        record = self._session.append_record(task, attempt.configurations[0], "ok", **times)
        self._search.record_success(
            task, attempt.index, min(record.seconds), compute_time_ratio(record)
        )
        for index in history.list_fastest(len(history.log_ratios))[MAX_TOP_CANDIDATES:]:
            self._compiler.evict_configuration(task.configurations[index])

    def _record_failure(self, task: Task, index: int, status: str, error: str) -> None:
        self._session.append_record(task, task.configurations[index], status, error=error)
        self._search.record_failure(task, index, illegal=status == "refused")
        self._compiler.evict_configuration(task.configurations[index])

"""Tune offloaded kernels by their simulated cycles.

A simulation is deterministic, so each configuration runs once, in the order of the analytic model,
and its record applies without re-measurement.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from autotune.measurement.compilation import get_compile_result
from autotune.measurement.linking import link_candidates
from autotune.report import CycleComparison, Progress, Report
from autotune.session import OutOfTimeError, Session, get_most_severe
from autotune.tasks.task import Configuration, Task
from loopwright_runtime.measurement.trial import Result
from schedules.tuning_log.records import Cpu, Record, append_records
from schedules.tuning_log.selection import group_by_workload, rank_records

MIN_BATCH_SIZE = 8  # amortizes linking

Candidate = tuple[Task, Configuration]


class SimulationPhase:
    """The search over `tasks`, which uses the device and the compiler of `session`."""

    def __init__(
        self, session: Session, tasks: Sequence[Task], logged_records: Sequence[Record]
    ) -> None:
        self._session, self._device = session, Cpu.from_accelerator(session.settings.target)
        logged = group_by_workload(x for x in logged_records if x.target == self._device)
        self._records = {task: logged.get(task.key, []) for task in tasks}
        self._earlier_trial_count = sum(map(len, self._records.values()))
        self._new_records: list[Record] = []
        self._seconds = 0.0

    def run_search(self, deadline: float) -> None:
        """Simulate the configurations that the log lacks until `deadline`, defaults first."""
        start, pending = time.monotonic(), list[tuple[int, Candidate]]()
        for task, records in self._records.items():
            measured = {x.configuration_text for x in records if x.status == "ok"}
            ranks = enumerate(task.configurations)
            pending += [(rank, (task, x)) for rank, x in ranks if x.text not in measured]
        pending.sort(key=lambda entry: entry[0])
        settings = self._session.settings
        batch_size = max(MIN_BATCH_SIZE, 2 * settings.cores)
        with suppress(OutOfTimeError):
            for first in range(0, len(pending), batch_size):
                batch = pending[first : first + batch_size]
                batch_deadline = deadline if batch[0][0] else settings.grace_deadline
                if time.monotonic() >= batch_deadline:
                    break
                self._simulate_batch([candidate for _, candidate in batch], batch_deadline)
                gain = cycles.gain if (cycles := self._compare_cycles()) else 1.0
                seconds_left = settings.end - time.monotonic()
                settings.progress(Progress("simulate", len(self._new_records), gain, seconds_left))
        self._seconds = time.monotonic() - start

    def extend_report(self, report: Report) -> Report:
        """Return `report`, which is for the CPU's kernels, with the offloaded kernels added."""
        best, untuned = dict(report.best), dict(report.untuned)
        for task, records in self._records.items():
            if ranked := rank_records(records):
                best[task.key] = ranked[0]
            elif records:
                untuned[task.key] = f"the default failed: {records[-1].error}"
            else:
                untuned[task.key] = "the time budget expired before the kernel was simulated"
        failures = Counter(x.status for x in self._new_records if x.status != "ok")
        return replace(
            report,
            search_seconds=report.search_seconds + self._seconds,
            trials=report.trials + len(self._new_records),
            earlier_trials=report.earlier_trials + self._earlier_trial_count,
            failures=dict(failures + Counter(report.failures)),
            example=get_most_severe([*self._new_records, *filter(None, [report.example])]),
            best=best,
            untuned=untuned,
            accelerator=self._compare_cycles(),
        )

    def _compare_cycles(self) -> CycleComparison | None:
        best = {task: rank_records(records)[:1] for task, records in self._records.items()}
        pairs = [(task.use_count, record) for task, records in best.items() for record in records]
        if not pairs:
            return None
        return CycleComparison(
            sum(count * record.default_cycles for count, record in pairs),
            sum(count * record.cycles for count, record in pairs),
        )

    def _simulate_batch(self, batch: Sequence[Candidate], deadline: float) -> None:
        session = self._session
        futures = {pair: session.compiler.request_compilation(pair[1]) for pair in batch}
        unfinished = session.compiler.wait_for_pending(deadline)
        compiled = {x: get_compile_result(y) for x, y in futures.items() if y not in unfinished}
        kernels = {pair: result.code for pair, result in compiled.items() if result.code}
        linked = link_candidates(kernels, session.settings.target)

        def simulate_candidate(pair: Candidate) -> Result | None:
            if pair not in kernels:
                return None
            return session.measure_trial(*session.make_trial(pair[0], [pair[1]], linked, rounds=0))

        pool = ThreadPoolExecutor(session.device.get_slot_count())
        try:
            for pair, result in zip(compiled, pool.map(simulate_candidate, compiled), strict=True):
                outcome = result or compiled[pair]
                cycles = result.cycles[0] if result and result.cycles else 0
                self._append_record(*pair, outcome.status, outcome.error, cycles)
                session.compiler.evict_configuration(pair[1])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _append_record(
        self, task: Task, configuration: Configuration, status: str, error: str, cycles: int
    ) -> None:
        baseline = task.configurations[0]
        known: Mapping[str, int] = {x.configuration_text: x.cycles for x in self._records[task]}
        record = Record(
            task.key,
            self._device,
            1,
            configuration.algorithm,
            configuration.knobs,
            status,
            default=configuration.is_default,
            error=error,
            time=round(time.time(), 3),
            cycles=cycles,
            default_cycles=cycles if configuration is baseline else known.get(baseline.text, 0),
        )
        append_records(self._session.settings.log, [record])
        self._records[task].append(record)
        self._new_records.append(record)

"""Rank the records of a log."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

from schedules.tuning_log.records import STAGES, Record

UNCONFIRMED_REASON = "the best trial is unconfirmed because tuning stopped early: run tune again"


def group_by_workload(records: Iterable[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.workload].append(record)
    return dict(groups)


def select_latest_records(records: Iterable[Record]) -> list[Record]:
    """Return the latest timed record of each configuration.

    Configurations that ever crashed or produced incorrect results are excluded. `records` are for
    one workload, CPU and thread count, in any order.
    """
    latest: dict[str, Record] = {}
    excluded = set()
    for record in sorted(records, key=_get_precedence_key):
        if record.status == "ok":
            latest[record.configuration_text] = record
        elif record.status in ("wrong", "crashed"):
            excluded.add(record.configuration_text)
    return [record for text, record in latest.items() if text not in excluded]


def _get_precedence_key(record: Record) -> tuple[object, ...]:
    return record.stage != "trial", record.time, STAGES.index(record.stage), record.seconds


def rank_records(records: Iterable[Record]) -> list[Record]:
    """Return the applicable `records`: selected records, then others faster than the default.

    A search trial's time has selection bias, so the trial applies only after re-measurement. The
    baseline needs no re-measurement, unless a faster trial is still unconfirmed.
    """
    latest = select_latest_records(records)
    if any(record.cycles for record in latest):  # A simulation has no noise.
        simulated = (record for record in latest if record.cycles <= record.default_cycles)
        return sorted(simulated, key=lambda x: (x.cycles, not x.default, x.configuration_text))
    selected = [record for record in latest if record.won]
    accepts_baseline = not list_unconfirmed_trials(latest)
    others = [
        record
        for record in latest
        if not record.won and _compute_worst_ratio(record) <= 1
        if record.stage != "trial" or (accepts_baseline and not record.default_seconds)
    ]
    return [
        *sorted(
            selected,
            key=lambda record: (statistics.median(record.seconds), record.configuration_text),
        ),
        *sorted(
            others, key=lambda record: (_compute_worst_ratio(record), record.configuration_text)
        ),
    ]


def list_unconfirmed_trials(records: Iterable[Record]) -> list[Record]:
    """Return the trials faster than the default, best first, if none of `records` is selected."""
    latest = select_latest_records(records)
    if any(record.won for record in latest):
        return []
    trials = (record for record in latest if record.stage == "trial" and record.default_seconds)
    faster = (record for record in trials if min(record.seconds) < min(record.default_seconds))
    return sorted(
        faster, key=lambda record: (_compute_worst_ratio(record), record.configuration_text)
    )


def _compute_worst_ratio(record: Record) -> float:
    return max(record.seconds) / min(record.default_seconds) if record.default_seconds else 1.0

"""Find the best record of a log that a build can apply."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from loopwright_runtime import UserError
from schedules.algorithm import Algorithm
from schedules.ranking import check_legal, parse_configuration
from schedules.tuning_log.records import Cpu, Record
from schedules.tuning_log.selection import (
    UNCONFIRMED_REASON,
    list_unconfirmed_trials,
    rank_records,
    select_latest_records,
)
from schedules.workloads.definitions import Workload
from tir import Target

_MAX_RECORDS_TRIED = 8  # Per workload and thread count.


@dataclass(frozen=True)
class RecordLookup:
    """The `record` to apply, if any.

    `is_exact` is true if it is the best record for the requested thread count. `note` informs the
    user how the record was selected, or why none was.
    """

    record: Record | None
    note: str
    is_exact: bool = False


def find_record(
    records: Sequence[Record],
    cpu: Cpu,
    threads: int,
    get_rejection_reason: Callable[[Record], str | None],
) -> RecordLookup:
    """Return the best of one workload's `records` that `get_rejection_reason` accepts.

    Only records for `cpu` apply, and the thread count nearest to `threads` is
    preferred.
    """
    cpu_records = [record for record in records if record.target == cpu]
    if not records:
        return RecordLookup(None, "the log has no record of this kernel")
    if not cpu_records:
        other_cpus = sorted({record.target for record in records}, key=str)
        other_names = " and ".join(other.describe_difference(cpu) for other in other_cpus)
        return RecordLookup(
            None,
            f"the kernel's records are for {other_names}, not "
            f"{cpu.describe_difference(other_cpus[0])}",
        )
    skip_notes: list[str] = []
    thread_counts = {record.threads for record in cpu_records}
    for thread_count in sorted(thread_counts, key=lambda n: (abs(math.log(n / threads)), -n)):
        ranking = rank_records(record for record in cpu_records if record.threads == thread_count)
        for record in ranking[:_MAX_RECORDS_TRIED]:
            if reason := get_rejection_reason(record):
                skip_notes.append(f"the best record was skipped: {reason}")
                continue
            nearest = f"for a thread count of {thread_count}, the nearest to {threads}"
            is_exact = thread_count == threads and not skip_notes
            note = "tuned" if thread_count == threads else f"tuned {nearest}"
            return RecordLookup(record, "; ".join([note, *skip_notes[:1]]), is_exact)
    return RecordLookup(None, skip_notes[0] if skip_notes else _explain_no_selection(cpu_records))


def _explain_no_selection(records: Sequence[Record]) -> str:
    failures = Counter(record.status for record in records if record.status != "ok")
    if list_unconfirmed_trials(records):
        return UNCONFIRMED_REASON
    if select_latest_records(records):
        return "no record is faster than the default"
    return f"every trial failed ({format_counts(failures)})"


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))


def load_configuration(
    record: Record, workload: Workload, target: Target, disabled: Collection[str] = ()
) -> Algorithm:
    """Return the configuration of an upgraded `record`, or raise a UserError if it is illegal."""
    if record.algorithm in disabled:
        raise UserError(f"{record.algorithm} is disabled")
    configuration = parse_configuration(record.algorithm, record.knobs)
    try:
        check_legal(workload, configuration, target, record.threads)
    except UserError as error:
        raise UserError(
            f"{record.configuration_text[:200]} is not legal for this kernel: {error}"
        ) from None
    return configuration

"""`loopwright log`."""

import os
import statistics
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from loopwright import terminal
from loopwright.options import Json
from loopwright.terminal import format_count, format_duration
from loopwright_runtime import UserError
from loopwright_runtime.files import expand_path, write_atomically

if TYPE_CHECKING:
    from schedules.tuning_log.records import Record

LogPath = Annotated[str, Argument(metavar="LOG", help="A tuning log.")]
Best = Annotated[
    str | None,
    Option("--output", "-o", metavar="FILE", help="Write only the best records to this new log."),
]


def log(path: LogPath, output: Best = None, json: Json = False) -> None:
    """Summarize a tuning log, or keep only its best records."""
    from schedules.tuning_log.records import read_log
    from schedules.tuning_log.selection import list_unconfirmed_trials, rank_records

    contents = read_log(path)
    if output is not None and os.path.isfile(expand_path(output)):
        raise UserError(
            f"--output {output!r} exists: specify a new file to avoid overwriting records"
        )
    if contents.warning:
        terminal.print_notice(contents.warning)
    groups = defaultdict(list)
    for record in contents.records:
        groups[record.target, record.threads, record.workload].append(record)
    best = {key: next(iter(rank_records(records)), None) for key, records in groups.items()}
    rows = [
        _summarize_records(records, best[key])
        | {"unconfirmed": bool(list_unconfirmed_trials(records))}
        for key, records in groups.items()
    ]
    best_records = [record for record in best.values() if record]
    if output is not None:
        with write_atomically(output) as file:
            file.writelines(record.encode_line() for record in best_records)
        terminal.print_notice(f"wrote {format_count(len(best_records), 'record')} to {output}")
    if json:
        terminal.print_json(
            {"records": len(contents.records), "bad_lines": contents.invalid_lines, "tasks": rows}
        )
        return
    terminal.print_line(
        f"{format_count(len(contents.records), 'record')} of {format_count(len(rows), 'task')}"
    )
    if rows:
        headings = ("kernel", "cpu", "threads", "trials", "failed", "time", "gain", "best")
        terminal.print_table(headings, map(_format_row, rows), numeric_columns=headings[2:-1])


def _summarize_records(records: list[Record], best: Record | None) -> dict[str, Any]:
    """Return the report row for the `records` of one task, whose selected record is `best`."""
    seconds = gain = None
    if best and best.cycles:
        gain = best.default_cycles / best.cycles
    elif best:
        seconds = statistics.median(best.seconds)
        gain = statistics.median(best.default_seconds or best.seconds) / seconds
    return {
        "workload": records[0].workload,
        "cpu": records[0].target.cpu,
        "threads": records[0].threads,
        "trials": sum(record.stage == "trial" for record in records),
        "failures": dict(Counter(record.status for record in records if record.status != "ok")),
        "seconds": seconds,
        **({"cycles": best.cycles} if best and best.cycles else {}),
        "gain": gain,
        "best": best and best.configuration_text,
    }


def _format_row(row: dict[str, Any]) -> list[str]:
    counts = (row["threads"], row["trials"], sum(row["failures"].values()))
    result_cells = ("-", "-", "unconfirmed: run tune again" if row["unconfirmed"] else "-")
    if row["best"]:
        cost = f"{row['cycles']:,} cycles" if "cycles" in row else format_duration(row["seconds"])
        result_cells = (cost, f"{row['gain']:.2f}x", row["best"])
    return [row["workload"], row["cpu"], *map(str, counts), *result_cells]

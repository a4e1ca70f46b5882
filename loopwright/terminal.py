"""Terminal output. Reports go to standard output, and all other text to standard error.

All text passes through `escape_control_characters`, and none is interpreted as markup.
"""

import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

Progress = Callable[[str, int, int], None]  # (step name, completed count, total count)
UNWRAPPED_WIDTH = 10_000  # the width of a table that goes to a file or a pipe
# The C0 and C1 controls except tab and newline, and the controls that reorder text.
_STREAM_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that a terminal cannot interpret them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _write_line(text: str, stream: TextIO, end: str = "\n") -> None:
    encoding = stream.encoding or "utf-8"
    print(
        text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True
    )


def print_line(line: str = "") -> None:
    _write_line(escape_control_characters(line), sys.stdout)


def print_stream(parts: Iterable[str]) -> None:
    """Print each of `parts` as it arrives, and end the last line.

    Line breaks, tabs, spaces and joiners are kept, so that prose and emoji are unchanged.
    """
    text = "\n"
    try:
        for part in filter(None, parts):
            text = _STREAM_CONTROLS.sub(lambda match: escape_control_characters(match[0]), part)
            _write_line(text, sys.stdout, end="")
    finally:
        if not text.endswith("\n"):
            print_line()


def print_notice(line: str) -> None:
    _write_line(escape_control_characters(line), sys.stderr)


def print_error(message: str) -> None:
    for line in f"error: {message}".split("\n"):
        print_notice(line)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in record.getMessage().split("\n"):
            print_notice(line)


def enable_notices() -> None:
    """Print the compiler's log messages, such as tuning coverage, to standard error."""
    logger = logging.getLogger("loopwright")
    logger.handlers = [_NoticeHandler()]
    logger.setLevel(logging.INFO)


def print_json(report: Any) -> None:
    """Print `report` as JSON. NaN and infinity, which JSON lacks, become null."""
    plain = json.loads(json.dumps(report), parse_constant=lambda _: None)
    _write_line(json.dumps(plain, indent=2), sys.stdout)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numeric_columns: Iterable[str]
) -> None:
    """Print `rows` under `headings`. `numeric_columns` are right-aligned, and the others wrap."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, right_aligned = Table(box=None, pad_edge=False), set(numeric_columns)
    for heading in headings:
        table.add_column(
            Text(heading),
            justify="right" if heading in right_aligned else "left",
            no_wrap=heading in right_aligned,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else UNWRAPPED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    _write_line("\n".join(line.rstrip() for line in captured.get().splitlines()), sys.stdout)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that updates a transient progress bar, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda step, done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)

        def update_bar(step: str, done: int, total: int) -> None:
            # rich stops the timer when completed == total, but more steps may follow.
            bar.update(
                task,
                description=escape_control_characters(step),
                completed=done,
                total=total + 1e-9,
            )

        yield update_bar


def format_duration(seconds: float) -> str:
    """Format `seconds` to three significant figures, in s, ms or us."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    value = seconds * scale
    decimals = 2 - math.floor(math.log10(value)) if value >= 1 else 2
    return f"{value:.{max(decimals, 0)}f} {unit}"


def format_size(byte_count: int) -> str:
    unit, scale = (
        ("MB", 1e6) if byte_count >= 1e6 else ("kB", 1e3) if byte_count >= 1e3 else ("B", 1)
    )
    return f"{byte_count / scale:.{int(scale > 1)}f} {unit}"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"

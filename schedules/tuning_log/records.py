"""The tuning log: append-only JSON Lines, with one measurement on each line."""

import fcntl
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

from loopwright_runtime import UserError
from loopwright_runtime.files import PathLike, expand_path
from loopwright_runtime.native import MAX_THREADS

if TYPE_CHECKING:
    from tir import Target

FORMAT_VERSION = 1
STAGES = ("trial", "final", "model")  # Search trial, re-measurement, end-to-end measurement.
STATUSES = ("ok", "refused", "failed", "wrong", "crashed", "timeout")
MAX_LINE_BYTES = 1 << 20

_MAX_REPORTED_LINES = 10
_SIMULATOR_TRIPLE = "simulator"
_RECORD_PREFIX = b'{"format":'
_RECORD_START = re.compile(rb'(?=\{"format": ?\d+, ?"workload")')
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class Cpu:
    """The fields of a target that determine whether a measurement applies to it."""

    triple: str
    cpu: str
    features: tuple[str, ...]

    @staticmethod
    def from_target(target: Target) -> Cpu:
        return Cpu(target.triple, target.cpu, tuple(sorted(target.features)))

    @staticmethod
    def from_accelerator(target: Target) -> Cpu:
        """Return the device of simulated records, which apply with any CPU and thread count."""
        return Cpu(_SIMULATOR_TRIPLE, str(target.accelerator), ())

    def describe_difference(self, other: Cpu) -> str:
        """Return this CPU's name, and its extra features if it otherwise equals `other`."""
        is_same_cpu = (self.triple, self.cpu) == (other.triple, other.cpu)
        extra = [name for name in self.features if is_same_cpu and name not in other.features]
        return f"{self.cpu} ({', '.join([self.triple, *(f'+{name}' for name in extra)])})"


@dataclass(frozen=True)
class Record:
    """One measurement of a configuration.

    `seconds` has one time per round, and `default_seconds` has the default configuration's times in
    the same rounds. An offloaded kernel has simulated `cycles` and `default_cycles` instead.
    """

    workload: str
    target: Cpu
    threads: int
    algorithm: str
    knobs: Mapping[str, Any]
    status: str
    seconds: tuple[float, ...] = ()
    default_seconds: tuple[float, ...] = ()
    stage: str = "trial"
    won: bool = False
    default: bool = False  # Whether a build without a log uses this configuration.
    density: tuple[float, ...] = ()
    error: str = ""
    time: float = 0.0  # Seconds since the epoch.
    cycles: int = 0
    default_cycles: int = 0

    @cached_property
    def configuration_text(self) -> str:
        return format_configuration(self.algorithm, self.knobs)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by their names in log format 1. `_parse_record` is the inverse."""
        target = self.target
        cycles = {"cycles": self.cycles, "default_cycles": self.default_cycles}
        return {
            "workload": self.workload,
            "target": {"triple": target.triple, "cpu": target.cpu, "features": target.features},
            "threads": self.threads,
            "algorithm": self.algorithm,
            "knobs": dict(self.knobs),
            "status": self.status,
            "seconds": self.seconds,
            "default_seconds": self.default_seconds,
            "stage": self.stage,
            "won": self.won,
            "default": self.default,
            "density": self.density,
            "error": self.error,
            "time": self.time,
            **(cycles if self.cycles else {}),
        }

    def encode_line(self) -> bytes:
        values = {"format": FORMAT_VERSION, **self.to_dict()}
        return json.dumps(values, separators=(",", ":")).encode() + b"\n"


def format_configuration(algorithm: str, knobs: Mapping[str, Any]) -> str:
    """Return the canonical text of the configuration with `algorithm` and `knobs`."""
    return f"{algorithm}({', '.join(f'{name}={knobs[name]!r}' for name in sorted(knobs))})"


@dataclass(frozen=True)
class Log:
    """A parsed log. `invalid_lines` maps the number of each skipped line to the reason."""

    name: str
    records: tuple[Record, ...]
    invalid_lines: Mapping[int, str]

    @property
    def warning(self) -> str | None:
        """The warning about the invalid lines, or None if there are none."""
        messages = [f"line {n} {reason}" for n, reason in self.invalid_lines.items()][
            :_MAX_REPORTED_LINES
        ]
        if omitted_count := len(self.invalid_lines) - len(messages):
            messages.append(f"and {omitted_count} more")
        return (
            f"skipped in the tuning log {self.name!r}: {'; '.join(messages)}" if messages else None
        )


def read_log(path: PathLike) -> Log:
    """Read the log at `path`.

    Raise a UserError if the file is missing, is a TVM log, has a newer format or is not a log.
    """
    name = expand_path(path)
    if os.path.isfile(os.path.join(name, "database_tuning_record.json")):
        raise _make_tvm_log_error(name)
    try:
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise UserError(f"the tuning log {name!r} is not a file: pass a regular file")
        with open(name, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return _parse_log(name, file)
    except FileNotFoundError:
        raise UserError(
            f"the tuning log {name!r} does not exist: check the path, or create the log with "
            "`loopwright tune MODEL --log LOG`"
        ) from None
    except OSError as error:
        raise UserError(f"cannot read the tuning log {name!r}: {error.strerror}") from None


def append_records(path: PathLike, records: Iterable[Record]) -> None:
    """Append `records` to `path`, creating it if needed and terminating any truncated line."""
    name, lines = expand_path(path), b"".join(record.encode_line() for record in records)
    try:
        with open(name, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = os.fstat(file.fileno()).st_size
            needs_newline = lines and size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + lines if needs_newline else lines)
    except OSError as error:
        raise UserError(f"cannot write the tuning log {name!r}: {error.strerror}") from None


def _parse_log(name: str, file: BinaryIO) -> Log:
    records, invalid_lines, has_foreign_line, has_record_line = [], {}, False, False
    for line_number, text in _read_record_texts(name, file):
        is_recognized = text.startswith(_RECORD_PREFIX) or _RECORD_PREFIX.startswith(text)
        has_record_line, has_foreign_line = (
            has_record_line or is_recognized,
            has_foreign_line or not is_recognized,
        )
        try:
            values = json.loads(text.decode())
        except ValueError, RecursionError:
            invalid_lines[line_number] = (
                "is truncated or corrupt" if is_recognized else "is not JSON"
            )
            continue
        if _is_tvm_record(values):
            raise _make_tvm_log_error(name)
        version = values.get("format") if isinstance(values, dict) else None
        if type(version) is int and version > FORMAT_VERSION:
            raise UserError(
                f"line {line_number} of the tuning log {name!r} has format {version}, but this "
                f"version of loopwright reads format {FORMAT_VERSION}: upgrade loopwright, or "
                "tune into a new log"
            )
        if reason := _find_record_error(values):
            invalid_lines[line_number] = reason
        else:
            records.append(_parse_record(values))
    if has_foreign_line and not has_record_line and not records:
        line_number, reason = next(iter(invalid_lines.items()))
        raise UserError(
            f"{name!r} is not a tuning log (line {line_number} {reason}): pass the UTF-8 file that "
            "`loopwright tune` wrote, or a new path to tune into"
        )
    return Log(name, tuple(records), invalid_lines)


def _read_record_texts(name: str, file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each record's line number and text from `file`.

    In concatenated logs, a record can follow a truncated record on the same line.
    """
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise UserError(
                f"line {line_number} of {name!r} is over {MAX_LINE_BYTES} bytes, the limit for "
                "a tuning record: check the path, or delete that line"
            )
        line = line.replace(_BYTE_ORDER_MARK, b"")
        for piece in _RECORD_START.split(line) if line.count(_RECORD_PREFIX, 1) else [line]:
            if piece := piece.strip():
                yield line_number, piece


def _is_tvm_record(values: Any) -> bool:
    """Return whether `values` is a record of AutoTVM, the auto-scheduler or MetaSchedule."""
    if isinstance(values, dict):
        return any(values.keys() >= keys for keys in ({"input", "result"}, {"i", "r"}))
    kinds = [type(value) for value in values] if isinstance(values, list) else []
    return kinds in ([int, list], [str, str])


def _make_tvm_log_error(name: str) -> UserError:
    return UserError(
        f"{name!r} is a TVM tuning log, whose schedules loopwright cannot apply: "
        "create a new log with `loopwright tune MODEL --log LOG`"
    )


def _make_type_check(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


def _make_range_check(minimum: float, maximum: float) -> Callable[[Any], bool]:
    return lambda values: (
        type(values) is list
        and all(type(v) in (int, float) and minimum <= v <= maximum for v in values)
    )


def _is_cpu(value: Any) -> bool:
    return (
        type(value) is dict
        and type(value.get("features")) is list
        and all(type(v) is str for v in (value.get("triple"), value.get("cpu"), *value["features"]))
    )


_FIELD_CHECKS: Mapping[str, Callable[[Any], bool]] = {
    "workload": _make_type_check(str),
    "target": _is_cpu,
    "threads": lambda value: type(value) is int and 1 <= value <= MAX_THREADS,
    "algorithm": _make_type_check(str),
    "knobs": _make_type_check(dict),
    "status": STATUSES.__contains__,
    "seconds": _make_range_check(1e-12, 1e9),
    "default_seconds": _make_range_check(1e-12, 1e9),
    "stage": STAGES.__contains__,
    "won": _make_type_check(bool),
    "default": _make_type_check(bool),
    "density": _make_range_check(1e-3, 1),
    "error": _make_type_check(str),
    "time": lambda value: _make_range_check(0, 1e12)([value]),
    **dict.fromkeys(("cycles", "default_cycles"), lambda value: type(value) is int and value >= 0),
}
_REQUIRED_FIELDS = ("workload", "target", "threads", "algorithm", "knobs", "status")


def _find_record_error(values: Any) -> str | None:
    if not isinstance(values, dict) or values.get("format") != FORMAT_VERSION:
        return "is not a tuning record"
    for name, check in _FIELD_CHECKS.items():
        if not (check(values[name]) if name in values else name not in _REQUIRED_FIELDS):
            return f"has no valid {name!r}"
    is_simulated = values["target"]["triple"] == _SIMULATOR_TRIPLE
    if values["status"] == "ok" and not values.get("cycles" if is_simulated else "seconds"):
        return "has no times"
    return None if is_simulated or "cycles" not in values else "has cycles for a CPU"


def _parse_record(values: Mapping[str, Any]) -> Record:
    target = values["target"]
    return Record(
        workload=values["workload"],
        target=Cpu(target["triple"], target["cpu"], tuple(sorted(target["features"]))),
        threads=values["threads"],
        algorithm=values["algorithm"],
        knobs=values["knobs"],
        status=values["status"],
        seconds=tuple(values.get("seconds", ())),
        default_seconds=tuple(values.get("default_seconds", ())),
        stage=values.get("stage", "trial"),
        won=values.get("won", False),
        default=values.get("default", False),
        density=tuple(values.get("density", ())),
        error=values.get("error", ""),
        time=values.get("time", 0.0),
        cycles=values.get("cycles", 0),
        default_cycles=values.get("default_cycles", 0),
    )

"""Trials and their results: JSON messages that refer to binary data (blobs) by digest."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from loopwright_runtime.errors import UserError

Blob = bytes | memoryview
Blobs = Mapping[str, Blob]
Status = Literal["ok", "wrong", "crashed", "timeout", "failed"]

UNWRITTEN_BYTE = 0xFF  # initial value of every output byte: a NaN in each floating-point type

# Python field name -> JSON key. Released boards read these keys, so they must not change.
_CANDIDATE_KEYS = {"library": "library", "entry": "entry", "pack": "pack", "weights": "weights"}
_EXPECTED_OUTPUT_KEYS = {"blob": "blob", "tolerance": "tolerance", "bfloat16": "bfloat16"}
_TRIAL_KEYS = {
    "candidates": "candidates",
    "inputs": "inputs",
    "expected": "expected",
    "threads": "threads",
    "rounds": "rounds",
    "seconds": "seconds",
    "min_runs": "least_runs",
    "max_runs": "most_runs",
    "early_stop_seconds": "hopeless_seconds",
    "cold_bytes": "cold_bytes",
    "by_kernel": "by_kernel",
    "timeout": "timeout",
}
_RESULT_KEYS = {
    "status": "status",
    "error": "error",
    "seconds": "seconds",
    "kernel_seconds": "kernel_seconds",
    "cycles": "cycles",
}


def _serialize_fields(message: object, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of `message` as a dict. `keys` maps each field name to its JSON key."""
    return {keys[name]: value for name, value in vars(message).items()}


def _deserialize_fields(serialized: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    """Invert `_serialize_fields`. Raise KeyError if `serialized` has a key not in `keys`."""
    names = {key: name for name, key in keys.items()}
    return {names[key]: value for key, value in dict(serialized).items()}


def compute_digest(blob: Blob) -> str:
    """Return the SHA-256 hex digest that identifies `blob`."""
    return hashlib.sha256(blob).hexdigest()


@dataclass(frozen=True)
class Candidate:
    """An entry point of a library. Its inputs are the trial's inputs, then the outputs of `pack`.

    `pack` is an entry point that takes the trial's inputs. `weights` holds the indices of the
    inputs of `entry` that are evicted from the cache between two uses in the network.
    """

    library: str
    entry: str = "main"
    pack: str | None = None
    weights: tuple[int, ...] = ()


@dataclass(frozen=True)
class ExpectedOutput:
    """The digest of an output's reference data, and the absolute tolerance per element."""

    blob: str
    tolerance: float = 0.0
    bfloat16: bool = False  # numpy has no such type, so the output is declared as uint16


@dataclass(frozen=True)
class Trial:
    """A request to verify each candidate's outputs, then time it in `rounds` interleaved rounds.

    The whole trial runs on one machine.
    """

    candidates: tuple[Candidate, ...]
    inputs: tuple[str, ...]
    expected: tuple[ExpectedOutput, ...] = ()
    threads: int = 1
    rounds: int = 1
    seconds: float = 0.01  # per candidate and round, subject to min_runs and max_runs
    min_runs: int = 3
    max_runs: int = 25
    early_stop_seconds: float | None = None  # a slower candidate runs only once per round
    cold_bytes: int = 0  # bytes that the network reads between two uses of a weight
    by_kernel: bool = False
    timeout: float = 10.0  # for the whole trial, from when it starts on the device

    @property
    def blobs(self) -> tuple[str, ...]:
        """The digests of all blobs that the trial uses."""
        libraries = (candidate.library for candidate in self.candidates)
        return tuple(
            dict.fromkeys((*libraries, *self.inputs, *(output.blob for output in self.expected)))
        )

    def to_json(self) -> str:
        fields = _serialize_fields(self, _TRIAL_KEYS)
        fields["candidates"] = [_serialize_fields(c, _CANDIDATE_KEYS) for c in self.candidates]
        fields["expected"] = [_serialize_fields(e, _EXPECTED_OUTPUT_KEYS) for e in self.expected]
        return json.dumps(fields)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Parse `text`. Digests are validated, so they are safe to use as file names."""
        try:
            fields = _deserialize_fields(json.loads(text), _TRIAL_KEYS)
            candidates = (_deserialize_fields(c, _CANDIDATE_KEYS) for c in fields["candidates"])
            fields["candidates"] = tuple(
                Candidate(weights=tuple(candidate.pop("weights")), **candidate)
                for candidate in candidates
            )
            fields["inputs"] = tuple(fields["inputs"])
            fields["expected"] = tuple(
                ExpectedOutput(**_deserialize_fields(output, _EXPECTED_OUTPUT_KEYS))
                for output in fields["expected"]
            )
            trial = cls(**fields)
            if trial.timeout > 0 and all(
                re.fullmatch("[0-9a-f]{64}", digest) for digest in trial.blobs
            ):
                return trial
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        raise UserError(
            "the job's JSON is not a trial: use the same version of loopwright on the client and "
            "the board"
        )


@dataclass(frozen=True)
class Result:
    """The outcome of a trial. It has timings only if `status` is "ok".

    `seconds` holds median times, indexed [candidate][round]. With `Trial.by_kernel`,
    `kernel_seconds` holds them for each kernel, indexed [candidate][kernel][round]. `cycles` has
    each candidate's simulated cycles, if the trial runs an accelerator's streams.
    """

    status: Status
    error: str = ""
    seconds: tuple[tuple[float, ...], ...] = ()
    kernel_seconds: tuple[tuple[tuple[float, ...], ...], ...] = ()
    cycles: tuple[int, ...] = ()

    def to_json(self) -> str:
        fields = _serialize_fields(self, _RESULT_KEYS)
        return json.dumps({key: value for key, value in fields.items() if value or key != "cycles"})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = _deserialize_fields(json.loads(text), _RESULT_KEYS)
        seconds = tuple(map(tuple, fields["seconds"]))
        kernels = tuple(tuple(map(tuple, rounds)) for rounds in fields["kernel_seconds"])
        return cls(
            fields["status"], fields["error"], seconds, kernels, tuple(fields.get("cycles", ()))
        )

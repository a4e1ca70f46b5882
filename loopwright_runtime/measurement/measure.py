"""Verify and time a trial's candidates. `runner` runs this module in a child process."""

import math
import mmap
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright_runtime.arrays import Array, Signature
from loopwright_runtime.description import TensorSpec, open_library
from loopwright_runtime.errors import UserError
from loopwright_runtime.measurement.trial import UNWRITTEN_BYTE, Candidate, Result, Trial
from loopwright_runtime.memory import pack_addresses, reserve_memory
from loopwright_runtime.native import Context

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_WARM_UP_SECONDS = 0.001


class _WrongOutputError(Exception):
    pass


class _Arena:
    """A bump allocator that is reused between trials.

    It uses huge pages, as a library's own weights and arena do.
    """

    def __init__(self) -> None:
        self._pages: Array = np.empty(0, np.uint8)
        self._used = 0

    def allocate_bytes(self, nbytes: int) -> Array:
        start, self._used = self._used, self._used + nbytes + -nbytes % _CACHE_LINE
        fits = self._used <= self._pages.size
        return self._pages[start : start + nbytes] if fits else _allocate_huge_pages(nbytes)

    def reset(self) -> None:
        if self._used > self._pages.size:
            self._pages = _allocate_huge_pages(self._used)
        self._used = 0


def _allocate_huge_pages(nbytes: int) -> Array:
    pages = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # the Linux kernel may lack transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    memory = memory[-memory.ctypes.data % _HUGE_PAGE :][:nbytes]
    memory[:: mmap.PAGESIZE] = 1  # untouched pages would all map to the shared zero page
    return memory


@dataclass(frozen=True)
class _Entry:
    context: Context
    index: int
    signature: Signature
    kernel_count: int

    def run(self, inputs: bytes, outputs: bytes, timings: Array | None = None) -> None:
        """Run the entry point on the packed addresses `inputs` and `outputs`.

        `timings` receives the total time, then each kernel's time if it has more than one element.
        """
        total_address = None if timings is None else c_void_p(timings.ctypes.data)
        kernel_address = (
            c_void_p(timings[1:].ctypes.data) if timings is not None and timings.size > 1 else None
        )
        if failure := self.context.run(
            self.index, inputs, outputs, total_address, kernel_address, restore_state=True
        ):
            raise UserError(failure)


@dataclass(frozen=True)
class _PreparedCandidate:
    """A candidate whose weights are packed and whose outputs are allocated."""

    entry: _Entry
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    weights: Sequence[int]
    simulated_cycles: int


class TrialMeasurer:
    """Measures trials sequentially, reusing memory and loaded libraries between them."""

    def __init__(self) -> None:
        self._arguments, self._copies, self._eviction_buffer = _Arena(), _Arena(), _Arena()
        self._loaded: dict[tuple[str, int], tuple[Context, dict[str, Any]]] = {}

    def measure_trial(self, trial: Trial, paths: Mapping[str, str]) -> Result:
        """Verify and time the candidates of `trial`. `paths` maps each blob digest to its file."""
        required_keys = {(candidate.library, trial.threads) for candidate in trial.candidates}
        self._loaded = {key: value for key, value in self._loaded.items() if key in required_keys}
        self._arguments.reset()
        try:
            inputs = [self._read_blob(paths[blob]) for blob in trial.inputs]
            prepared = [
                self._prepare_candidate(candidate, trial, paths, inputs)
                for candidate in trial.candidates
            ]
            rounds = [
                self._time_round(round_index, prepared, trial, paths)
                for round_index in range(trial.rounds)
            ]
        except _WrongOutputError as error:
            return Result("wrong", str(error))
        except (UserError, MemoryError, OSError) as error:
            return Result("failed", str(error) or "the device ran out of memory")
        timings = [np.array(samples).T.tolist() for samples in zip(*rounds, strict=True)]
        kernels = (
            tuple(tuple(map(tuple, samples[1:])) for samples in timings) if trial.by_kernel else ()
        )
        seconds = tuple(tuple(samples[0]) for samples in timings)
        cycles = tuple(candidate.simulated_cycles for candidate in prepared)
        return Result("ok", "", seconds, kernels, cycles if any(cycles) else ())

    def _read_blob(self, path: str) -> Array:
        with open(path, "rb") as file:
            memory = self._arguments.allocate_bytes(file.seek(0, 2))
            file.seek(0)
            file.readinto(memory.data)
        return memory

    def _load_entry(
        self, library: str, name: str, threads: int, paths: Mapping[str, str]
    ) -> _Entry:
        if (library, threads) not in self._loaded:
            with open_library(paths[library]) as (file, description):
                context = Context(
                    file,
                    "the trial's library",
                    threads,
                    None,
                    description["format"],
                    accelerator=description.get("accelerator"),
                )
            self._loaded[library, threads] = context, description
        context, description = self._loaded[library, threads]
        for index, entry in enumerate(description["entries"]):
            if entry["name"] == name:
                return _Entry(context, index, Signature(entry), len(entry["kernels"]))
        raise UserError(f"the trial's library has no entry point {name!r}")

    def _prepare_candidate(
        self, candidate: Candidate, trial: Trial, paths: Mapping[str, str], inputs: list[Array]
    ) -> _PreparedCandidate:
        if candidate.pack is not None:
            pack = self._load_entry(candidate.library, candidate.pack, trial.threads, paths)
            packed = self._allocate_outputs(pack.signature, 0)
            pack.run(_pack_checked_addresses(inputs, pack.signature.inputs), pack_addresses(packed))
            inputs = [*inputs, *packed]
        entry = self._load_entry(candidate.library, candidate.entry, trial.threads, paths)
        outputs = self._allocate_outputs(entry.signature, UNWRITTEN_BYTE)
        entry.run(_pack_checked_addresses(inputs, entry.signature.inputs), pack_addresses(outputs))
        reports = entry.context.driver.reports if entry.context.driver else None
        cycles = sum(report.counters["cycle_count"] for report in reports or ())
        prepared = _PreparedCandidate(entry, inputs, outputs, candidate.weights, cycles)
        _check_outputs(prepared, trial, paths)
        return prepared

    def _allocate_outputs(self, signature: Signature, initial_byte: int) -> list[Array]:
        arrays = []
        for index, spec in enumerate(signature.outputs):
            if index in signature.bounded_outputs:
                arrays.append(reserve_memory(spec.nbytes, spec))
            else:
                arrays.append(self._arguments.allocate_bytes(spec.nbytes))
                arrays[-1].fill(initial_byte)
        return arrays

    def _time_round(
        self,
        round_index: int,
        candidates: Sequence[_PreparedCandidate],
        trial: Trial,
        paths: Mapping[str, str],
    ) -> list[Array]:
        """Return the median timings of each of `candidates` in one round.

        The order is rotated by `round_index`, so that the same candidate does not always run first.
        """
        medians = {}
        for index in np.roll(np.arange(len(candidates)), -round_index).tolist():
            medians[index] = self._time_candidate(candidates[index], trial)
            # A data race or stale scratch memory appears only in later runs.
            if round_index == trial.rounds - 1:
                _check_outputs(candidates[index], trial, paths)
        return [medians[index] for index in range(len(candidates))]

    def _time_candidate(self, candidate: _PreparedCandidate, trial: Trial) -> Array:
        """Return `candidate`'s median total time, then per-kernel medians if `trial.by_kernel`."""
        inputs, outputs = pack_addresses(candidate.inputs), pack_addresses(candidate.outputs)
        column_count = 1 + (candidate.entry.kernel_count if trial.by_kernel else 0)
        first_timings = np.empty(column_count)
        candidate.entry.run(inputs, outputs, first_timings)
        if trial.early_stop_seconds is not None and first_timings[0] > trial.early_stop_seconds:
            return first_timings
        affordable_runs = int(trial.seconds / max(first_timings[0], 1e-9))
        timings = np.empty(
            (max(trial.min_runs, min(trial.max_runs, affordable_runs)), column_count)
        )
        copies = self._make_cold_inputs(candidate, len(timings), trial.cold_bytes)
        cold_addresses = [pack_addresses(arrays) for arrays in copies]
        if cold_addresses or first_timings[0] < _WARM_UP_SECONDS:
            warm_up_deadline = time.monotonic() + _WARM_UP_SECONDS
            while time.monotonic() < warm_up_deadline:  # wake threads, cache the activations
                candidate.entry.run(inputs, outputs)
        for run, row in enumerate(timings):
            candidate.entry.run(
                cold_addresses[run % len(cold_addresses)] if cold_addresses else inputs,
                outputs,
                row,
            )
        return np.asarray(np.median(timings, axis=0))

    def _make_cold_inputs(
        self, candidate: _PreparedCandidate, run_count: int, cold_bytes: int
    ) -> list[list[Array]]:
        """Return up to `run_count` input lists, each with a cache-cold copy of the weights.

        About `cold_bytes` of other data is accessed between two uses of a copy.
        """
        size = sum(candidate.inputs[index].nbytes for index in candidate.weights)
        if not 0 < size < cold_bytes:
            return []
        self._copies.reset()
        self._eviction_buffer.reset()
        input_sets = []
        for _ in range(min(run_count, math.ceil(cold_bytes / size))):
            inputs = list(candidate.inputs)
            for index in candidate.weights:
                inputs[index] = self._copies.allocate_bytes(inputs[index].nbytes)
                inputs[index][:] = candidate.inputs[index]
            input_sets.append(inputs)
        remaining_bytes = max(0, cold_bytes - len(input_sets) * size)
        self._eviction_buffer.allocate_bytes(remaining_bytes)[::_CACHE_LINE].max(initial=0)
        return input_sets


def _pack_checked_addresses(arrays: Sequence[Array], specs: Sequence[TensorSpec]) -> bytes:
    if [array.nbytes for array in arrays] != [spec.nbytes for spec in specs]:
        raise UserError(
            f"the trial's input sizes {[array.nbytes for array in arrays]} (bytes) do not match "
            f"the entry point's inputs: {', '.join(map(str, specs))}"
        )
    return pack_addresses(arrays)


def _check_outputs(candidate: _PreparedCandidate, trial: Trial, paths: Mapping[str, str]) -> None:
    """Raise _WrongOutputError if an output of `candidate` differs from `trial.expected`."""
    if not trial.expected:
        return
    specs = candidate.entry.signature.outputs
    for spec, memory, expected in zip(specs, candidate.outputs, trial.expected, strict=True):
        actual, reference = memory.view(spec.dtype), np.fromfile(paths[expected.blob], spec.dtype)
        if expected.bfloat16:
            actual, reference = (
                (bits.astype(np.uint32) << 16).view(np.float32) for bits in (actual, reference)
            )
        with np.errstate(all="ignore"):
            if actual.dtype.kind == "f":
                mismatches = np.flatnonzero(~(np.abs(actual - reference) <= expected.tolerance))
            else:
                mismatches = np.flatnonzero(actual != reference)
            actual_values, reference_values = (
                actual[mismatches].astype(np.float64),
                reference[mismatches].astype(np.float64),
            )
            is_close = np.isclose(
                actual_values, reference_values, rtol=0, atol=expected.tolerance, equal_nan=True
            )
        wrong_indices = (
            mismatches[~is_close] if expected.tolerance or actual.dtype.kind == "f" else mismatches
        )
        if wrong_indices.size:
            index = wrong_indices[0]
            raise _WrongOutputError(
                f"{wrong_indices.size} of the {actual.size} values of {spec.name!r} exceed the "
                f"tolerance: element {index} is {actual[index]}, but the reference has "
                f"{reference[index]} (tolerance {expected.tolerance:.3g})"
            )

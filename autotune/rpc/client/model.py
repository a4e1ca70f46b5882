"""A model that is loaded on a board and has the interface of a local `Model`."""

import json
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import count, islice
from typing import Any, BinaryIO

import numpy as np

from autotune.rpc.client.jobs import JobRequest, Upload
from loopwright_runtime import Model, TensorSpec, UserError
from loopwright_runtime.arrays import Array
from loopwright_runtime.board.worker import MAX_JOB_SECONDS
from loopwright_runtime.description import open_library
from loopwright_runtime.files import PathLike
from loopwright_runtime.memory import Shape
from loopwright_runtime.model import CallShapes, Entry, resolve_max_runs
from loopwright_runtime.native import PackedShapes, check_thread_options
from loopwright_runtime.vta import RunReport
from tir.linker.library import Library

_MAX_REPORT_BYTES = 1 << 28

# Sends a call with its arguments and uploads, and returns the result and the output.
RunJob = Callable[[JobRequest], tuple[str, bytearray]]


def open_library_source(source: Library | PathLike) -> tuple[BinaryIO, dict[str, Any]]:
    """Return an open file and the description of `source`.

    The open file is unaffected if the file at its path is replaced.
    """
    if isinstance(source, Library):
        with ExitStack() as on_failure:
            library_file = on_failure.enter_context(tempfile.TemporaryFile(prefix="loopwright-"))
            source.write(library_file)
            library_file.flush()
            on_failure.pop_all()
        return library_file, json.loads(json.dumps(source.description))
    with open_library(source) as (file, description):
        return open(os.dup(file.fileno()), "rb"), description


def has_state(description: Mapping[str, Any]) -> bool:
    """Return whether the library with `description` has states or random operators."""
    return any("states" in x or "has_random_state" in x for x in description["entries"])


class RemoteModel(Model):
    """A model returned by `Remote.load`. Times are measured on the board.

    Each call refers to the library by digest, so it is uploaded again only if the board was lost.
    State stays on the board. Each call acknowledges the last run whose outputs arrived, and the
    board reverts a later one.
    """

    def __init__(
        self,
        file: BinaryIO,
        description: dict[str, Any],
        threads: int | None,
        cores: Iterable[int] | None,
        timeout: float,
        run_job: RunJob,
        get_model_ids: Callable[[], Mapping[str, Any]],
        release: Callable[[], None],
    ) -> None:
        super().__init__(description, None)
        self._run_job, self._get_model_ids, self._timeout = run_job, get_model_ids, timeout
        self._has_state, self._lock, self._run_ids = (
            has_state(description),
            threading.RLock(),
            count(),
        )
        # Sent with each call. `recovery` is set once loading the library again would lose state.
        self._state_arguments: dict[str, Any] = {}
        self._finalizer = weakref.finalize(self, _release_resources, file, release)
        try:
            threads, core_indices = check_thread_options(threads, cores)
            self._options = {"threads": threads or None, "cores": core_indices or None}
            self._library = Upload.from_file(file)
            self._call_board("load", {}, [], 0)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the model and release its board."""
        self._finalizer()
        super().close()

    def get_accelerator_reports(self) -> list[RunReport]:
        self._check_accelerator()
        _, data = self._call_board("reports", {}, [], _MAX_REPORT_BYTES)
        try:
            return list(map(RunReport.from_dict, json.loads(data)))
        except ValueError, TypeError, KeyError, OverflowError:
            raise UserError("the board sent invalid accelerator counters") from None

    def dump_streams(self, feeds: Mapping[str, Any], output_directory: PathLike) -> list[Array]:
        raise UserError("a model on a board cannot dump its streams: load the library locally")

    def _compute_shapes(self, entry: Entry, input_shapes: Sequence[Shape]) -> CallShapes:
        ranks = [len(spec.shape) for spec in entry.signature.outputs]
        arguments = {"entry": entry.name, "shapes": input_shapes}
        _, data = self._call_board("shapes", arguments, [], 8 * sum(ranks))
        _check_byte_count(data, 8 * sum(ranks))
        sizes = iter(np.frombuffer(data, np.int64).tolist())
        shapes = [tuple(islice(sizes, rank)) for rank in ranks]
        specs = entry.signature.outputs
        _check_shapes(specs, shapes, [spec.max_shape for spec in specs])
        return shapes, None

    def _run_entry(
        self,
        entry: Entry,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        shapes: PackedShapes | None,
    ) -> None:
        self._run_bounded_entry(entry, inputs, outputs)

    def _run_bounded_entry(
        self, entry: Entry, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Sequence[Shape]:
        specs, bounds = entry.signature.outputs, self._resolve_shapes(entry, inputs)[0]
        arguments: dict[str, Any] = {"entry": entry.name, "shapes": [x.shape for x in inputs]}
        updates_state = self._has_state and entry.name == "main"
        with self._lock:
            if updates_state:
                arguments["run_id"] = next(self._run_ids)
            result, data = self._call_board("run", arguments, inputs, _count_bytes(specs, bounds))
            shapes = list(bounds)
            for index in entry.signature.bounded_outputs:
                shapes[index] = _parse_shapes(result, len(specs))[index]
            _check_shapes(specs, shapes, bounds)
            for output, array in zip(outputs, _split_arrays(data, specs, shapes), strict=True):
                _view_as_bytes(output)[: array.nbytes] = _view_as_bytes(array)
            if updates_state:
                self._record_state_change(acknowledged=arguments["run_id"])
        return shapes

    def _reset_state(self) -> None:
        self._change_state("reset_state", {"recovery": None})

    def _read_states(self) -> list[Array]:
        specs, bounds = self.states, [spec.max_shape for spec in self.states]
        result, data = self._call_board("get_state", {}, [], _count_bytes(specs, bounds))
        shapes = _parse_shapes(result, len(specs))
        _check_shapes(specs, shapes, bounds)
        return [array.copy() for array in _split_arrays(data, specs, shapes)]

    def _write_states(self, arrays: Sequence[Array | None]) -> None:
        given = {index: array for index, array in enumerate(arrays) if array is not None}
        arguments: dict[str, Any] = {
            "states": list(given),
            "shapes": [x.shape for x in given.values()],
        }
        if len(given) == len(arrays):
            arguments["recovery"] = None
        self._change_state("set_state", arguments, list(given.values()))

    def _write_seed(self, seed: int) -> None:
        self._change_state("set_seed", {"seed": seed} | ({} if self.states else {"recovery": None}))
        self._record_state_change(seed=seed)

    def _change_state(
        self, call: str, arguments: Mapping[str, Any], arrays: Sequence[Array] = ()
    ) -> None:
        with self._lock:
            self._call_board(call, arguments, arrays, 0)
            self._record_state_change()

    def _record_state_change(self, **arguments: int) -> None:
        recovery = "reset_state" if self.states else "set_seed"
        self._state_arguments.update(arguments, recovery=recovery)

    def _measure_runs(
        self,
        feeds: Mapping[str, Any],
        runs: int | None,
        seconds: float,
        warmup: int,
        entry: str,
        by_kernel: bool,
    ) -> Array:
        max_runs = resolve_max_runs(runs, seconds, warmup)
        inputs = self._get_entry(entry).signature.prepare_inputs(feeds)
        column_count = len(self.kernels(entry)) if by_kernel else 1
        options = {"runs": runs and max_runs, "seconds": float(seconds), "warmup": int(warmup)}
        arguments = {
            "entry": entry,
            "shapes": [array.shape for array in inputs],
            "options": options | {"by_kernel": by_kernel},
        }
        _, data = self._call_board(
            "measure", arguments, inputs, 8 * max_runs * column_count, float(seconds)
        )
        return np.frombuffer(data, np.float64).reshape(-1 if column_count else 1, column_count)

    def _call_board(
        self,
        call: str,
        arguments: Mapping[str, Any],
        inputs: Sequence[Array],
        max_output_bytes: int,
        extra_seconds: float = 0.0,
    ) -> tuple[dict[str, Any], bytearray]:
        """Return the result and the output of `call`."""
        if not self._finalizer.alive:
            raise UserError("the model is closed: reload the library")
        timeout = min(self._timeout + extra_seconds, MAX_JOB_SECONDS)
        attached = Upload.from_memory([_view_as_bytes(array).data for array in inputs])
        with self._lock:
            common = {**self._options, **self._get_model_ids(), **self._state_arguments}
            text = json.dumps({**common, **arguments, "timeout": timeout})
            request = JobRequest(call, text, timeout, [self._library], [attached], max_output_bytes)
            result_text, output = self._run_job(request)
        result = json.loads(result_text)
        self.threads = int(result["threads"])
        return result, output


def _parse_shapes(result: Mapping[str, Any], shape_count: int) -> list[Shape]:
    match result.get("shapes"):
        case list(shapes) if len(shapes) == shape_count and all(type(x) is list for x in shapes):
            return list(map(tuple, shapes))
    raise UserError(f"the board's result lacks a list of {shape_count} shapes")


def _check_shapes(
    specs: Sequence[TensorSpec], shapes: Sequence[Shape], bounds: Sequence[Shape]
) -> None:
    for spec, shape, bound in zip(specs, shapes, bounds, strict=True):
        if len(shape) != len(bound) or not all(
            type(size) is int and max(lowest, 0) <= size <= highest
            for lowest, size, highest in zip(spec.min_shape, shape, bound, strict=True)
        ):
            raise UserError(
                f"the board sent the shape {shape} for {spec}, expected {spec.min_shape} to {bound}"
            )


def _count_bytes(specs: Sequence[TensorSpec], shapes: Sequence[Shape]) -> int:
    pairs = zip(specs, shapes, strict=True)
    return sum(math.prod(shape) * np.dtype(spec.dtype).itemsize for spec, shape in pairs)


def _check_byte_count(data: bytearray, expected: int) -> None:
    if len(data) != expected:
        raise UserError(f"the board sent {len(data)} bytes of output, expected {expected}")


def _split_arrays(
    data: bytearray, specs: Sequence[TensorSpec], shapes: Sequence[Shape]
) -> list[Array]:
    """Return views of the consecutive arrays in `data`."""
    _check_byte_count(data, _count_bytes(specs, shapes))
    arrays, offset = [], 0
    for spec, shape in zip(specs, shapes, strict=True):
        arrays.append(np.ndarray(shape, spec.dtype, data, offset))
        offset += arrays[-1].nbytes
    return arrays


def _view_as_bytes(array: Array) -> Array:
    return np.asarray(array).reshape(-1).view(np.uint8)


def _release_resources(file: BinaryIO, release: Callable[[], None]) -> None:
    release()
    file.close()

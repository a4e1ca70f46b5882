"""Load a compiled library as a `Model`, which runs and benchmarks its entry points."""

import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import byref, c_void_p
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np

from loopwright_runtime.arrays import Array, Signature
from loopwright_runtime.cpu import get_host_architecture
from loopwright_runtime.description import TensorSpec, open_library
from loopwright_runtime.errors import UserError, check_integer
from loopwright_runtime.files import PathLike, expand_path
from loopwright_runtime.memory import Shape, pack_addresses, reserve_memory
from loopwright_runtime.native import Context, Failure, PackedShapes, ShapeCodec
from loopwright_runtime.vta.driver import SimulatorDriver
from loopwright_runtime.vta.report import RunReport, sum_counters

_MIN_RUNS = 3
_MAX_RUNS_PER_BUDGET = 10_000
_MAX_RUNS = 10_000_000
_MAX_CACHED_SHAPES = 1024

# The output shapes of a call, and the input shapes as the library takes them if they are dynamic.
CallShapes: TypeAlias = "tuple[Sequence[Shape], PackedShapes | None]"


@dataclass(frozen=True)
class Timing:
    """The duration of each run in seconds, measured inside the library."""

    seconds: tuple[float, ...]

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def best(self) -> float:
        return min(self.seconds)


def load(
    path: PathLike,
    threads: int | None = None,
    cores: Iterable[int] | None = None,
    share_with: "Model | None" = None,
) -> "Model":
    """Load the library at `path`. This executes its code, so load only trusted files.

    `threads` defaults to the number of cores that this process may use, within its CPU quota. With
    `cores`, all threads, including the caller, run only on those cores. With `share_with`, the
    model uses that model's threads, and its copy of each weight tensor that is byte-identical.
    """
    if share_with is not None:
        if not isinstance(share_with, Model) or share_with._context is None:
            raise UserError(f"share_with must be an open model in this process, not {share_with!r}")
        if threads is not None or cores is not None:
            raise UserError("share_with determines the threads: do not pass threads or cores")
    name = expand_path(path)
    with open_library(name) as (file, description):
        if description["architecture"] != get_host_architecture():
            raise UserError(
                f"{name!r} was built for {description['architecture']} "
                f'("{description["target"]}"), but this machine is {get_host_architecture()}: '
                f"run the library on {description['architecture']}, or recompile on this host "
                'with the target "llvm"'
            )
        source = share_with._context if share_with else None
        context = Context(
            file,
            name,
            threads,
            cores,
            description["format"],
            source,
            description.get("accelerator"),
        )
        return Model(description, context)


def resolve_max_runs(runs: int | None, seconds: float, warmup: int) -> int:
    """Validate `runs`, `seconds` and `warmup`, and return the maximum number of timed runs."""
    if not isinstance(seconds, Real) or not seconds >= 0:
        raise UserError(f"seconds must be a non-negative number, not {seconds!r}")
    check_integer("warmup", warmup, 0, _MAX_RUNS)
    return _MAX_RUNS_PER_BUDGET if runs is None else check_integer("runs", runs, 1, _MAX_RUNS)


class Entry:
    """An entry point of a loaded library, and the shapes of its recent calls."""

    def __init__(self, index: int, description: Mapping[str, Any]) -> None:
        self.index, self.name, self.signature = index, description["name"], Signature(description)
        self.codec = ShapeCodec(self.signature.inputs, self.signature.outputs)
        self.static_shapes: CallShapes | None = (
            None
            if self.signature.is_dynamic
            else ([spec.max_shape for spec in self.signature.outputs], None)
        )
        self.cached_shapes: dict[tuple[Shape, ...], CallShapes] = {}


class Model:
    """A library returned by `load`. Calls on one model are serialized across threads.

    Separate models run concurrently.
    """

    def __init__(self, description: dict[str, Any], context: Context | None) -> None:
        self.description = description
        self.threads = context.threads if context else 0
        self._context: Context | None = context
        self._has_random_state = any(x.get("has_random_state") for x in description["entries"])
        self._entries = {
            entry["name"]: Entry(entry_index, entry)
            for entry_index, entry in enumerate(description["entries"])
        }

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._get_entry("main").signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._get_entry("main").signature.outputs

    @property
    def states(self) -> tuple[TensorSpec, ...]:
        return self._get_entry("main").signature.states

    def kernels(self, entry: str = "main") -> list[dict[str, Any]]:
        """Return the description of each kernel of `entry`, in the order that `profile` uses."""
        return list(self.description["entries"][self._get_entry(entry).index]["kernels"])

    def run(
        self, feeds: Mapping[str, Any], out: Sequence[Array] | None = None, entry: str = "main"
    ) -> list[Array]:
        """Run `entry` on `feeds` and return its outputs in order, written into `out` if given.

        A run that fails or is interrupted leaves the state unchanged.
        """
        entry_point = self._get_entry(entry)
        signature = entry_point.signature
        inputs = signature.prepare_inputs(feeds)
        output_shapes, packed = self._resolve_shapes(entry_point, inputs)
        outputs = (
            signature.allocate_outputs(output_shapes)
            if out is None
            else signature.prepare_outputs(out, inputs, output_shapes)
        )
        if signature.bounded_outputs:
            signature.trim_outputs(outputs, self._run_bounded_entry(entry_point, inputs, outputs))
            if out is not None:
                out = list(out)
                for index in signature.bounded_outputs:
                    out[index] = out[index][tuple(map(slice, outputs[index].shape))]
        else:
            self._run_entry(entry_point, inputs, outputs, packed)
        if out is None:
            return outputs
        for destination, result in zip(out, outputs, strict=True):
            if destination is not result:
                destination[...] = result
        return list(out)

    def run_in_memory(
        self, inputs: Sequence[int], input_shapes: Iterable[Shape], outputs: Sequence[int]
    ) -> None:
        """Run on the dense tensors at the addresses `inputs` and `outputs`, as a C program does.

        Only `input_shapes` is validated. This is for a caller that owns tensors of another library.
        """
        entry = self._get_entry("main")
        shapes = None if entry.static_shapes else entry.codec.pack_inputs(input_shapes)
        pointers = (struct.pack(f"{len(x)}P", *x) for x in (inputs, outputs))
        self._call_library(Context.run, entry.index, *pointers, None, None, shapes)

    def compute_output_shapes(self, feeds: Mapping[str, Any], entry: str = "main") -> list[Shape]:
        """Return the shape of each output of `run(feeds)`, without running the model.

        An axis that depends on the data or the state has its upper bound.
        """
        entry_point = self._get_entry(entry)
        inputs = entry_point.signature.prepare_inputs(feeds)
        return list(self._resolve_shapes(entry_point, inputs)[0])

    def reset_state(self) -> None:
        """Set every state to its initial value and shape. The seed is unchanged."""
        if self.states:
            self._reset_state()

    def get_state(self) -> dict[str, Array]:
        """Return a copy of each state, by name."""
        arrays = self._read_states() if self.states else []
        return {spec.name: array for spec, array in zip(self.states, arrays, strict=True)}

    def set_state(self, arrays: Mapping[str, Any]) -> None:
        """Copy `arrays` into the states with their names. The other states are unchanged."""
        states = self._get_entry("main").signature.prepare_states(arrays)
        if arrays:
            self._write_states(states)

    def set_seed(self, seed: int) -> None:
        """Restart the sequence of the model's random operators from `seed`."""
        seed = check_integer("seed", seed, 0, 2**64 - 1)
        if self._has_random_state:
            self._write_seed(seed)

    def time(
        self,
        feeds: Mapping[str, Any],
        runs: int | None = None,
        seconds: float = 1.0,
        warmup: int = 2,
        entry: str = "main",
    ) -> Timing:
        """Measure `runs` runs of `entry`. By default, run for `seconds` (3 to 10,000 runs).

        Every run starts from the current state, and leaves it unchanged.
        """
        times = self._measure_runs(feeds, runs, seconds, warmup, entry, by_kernel=False)
        return Timing(tuple(times[:, 0].tolist()))

    def profile(
        self,
        feeds: Mapping[str, Any],
        runs: int | None = None,
        seconds: float = 1.0,
        warmup: int = 2,
        entry: str = "main",
    ) -> list[float]:
        """Return the median duration in seconds of each of `kernels(entry)` in end-to-end runs."""
        times = self._measure_runs(feeds, runs, seconds, warmup, entry, by_kernel=True)
        return list(np.median(times, axis=0).tolist())

    def get_counters(self) -> dict[str, int]:
        """Return the simulated accelerator's counters for the last run."""
        return sum_counters(self.get_accelerator_reports())

    def get_accelerator_reports(self) -> list[RunReport]:
        """Return the counters and the timeline of each offloaded kernel in the last run."""
        if (reports := self._get_driver().reports) is None:
            raise UserError("the model has no counters yet: call run first")
        return list(reports)

    def dump_streams(self, feeds: Mapping[str, Any], output_directory: PathLike) -> list[Array]:
        """Like `run`, and write each accelerator stream and its DRAM to `output_directory`."""
        with self._get_driver().dump_streams(output_directory):
            return self.run(feeds)

    def _get_driver(self) -> SimulatorDriver:
        self._check_accelerator()
        if self._context is None:
            raise UserError("the model is closed: reload the library")
        assert self._context.driver is not None
        return self._context.driver

    def _check_accelerator(self) -> None:
        if "accelerator" not in self.description:
            raise UserError(
                f'the library\'s target "{self.description["target"]}" has no accelerator: '
                'quantize and compile the model for "llvm -accelerator=vta"'
            )

    def close(self) -> None:
        """Free the threads and memory, after any run in another thread has finished."""
        self._context = None
        for entry in self._entries.values():
            for allocator in entry.signature.allocators:
                allocator.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise UserError("a loaded model cannot be pickled or copied: reload the library")

    def _get_entry(self, name: str) -> Entry:
        try:
            return self._entries[name]
        except (KeyError, TypeError):
            known = ", ".join(map(repr, self._entries))
            raise UserError(
                f"the library has no entry point {name!r}: the entry points are {known}"
            ) from None

    def _resolve_shapes(self, entry: Entry, inputs: Sequence[Array]) -> CallShapes:
        """Return the shapes of a call of `entry`, or raise UserError if `inputs` are invalid."""
        if entry.static_shapes:
            return entry.static_shapes
        input_shapes = tuple([array.shape for array in inputs])
        shapes = entry.cached_shapes.get(input_shapes)
        if shapes is None:
            if len(entry.cached_shapes) >= _MAX_CACHED_SHAPES:
                entry.cached_shapes.clear()
            shapes = entry.cached_shapes[input_shapes] = self._compute_shapes(entry, input_shapes)
        return shapes

    def _compute_shapes(self, entry: Entry, input_shapes: Sequence[Shape]) -> CallShapes:
        codec = entry.codec
        packed = codec.pack_inputs(input_shapes)
        self._call_library(
            Context.compute_output_shapes, entry.index, packed, codec.output_pointers_offset
        )
        return codec.unpack_outputs(packed), packed

    def _run_entry(
        self,
        entry: Entry,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        shapes: "PackedShapes | None",
    ) -> None:
        self._call_library(
            Context.run,
            entry.index,
            pack_addresses(inputs),
            pack_addresses(outputs),
            None,
            None,
            shapes,
        )

    def _run_bounded_entry(
        self, entry: Entry, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Sequence[Shape]:
        """Run an `entry` that has bounded outputs, and return the actual shapes of `outputs`."""
        shapes = entry.codec.pack_inputs([array.shape for array in inputs])
        buffers = pack_addresses(inputs), pack_addresses(outputs)
        output_shapes = byref(shapes, entry.codec.output_pointers_offset)
        self._call_library(Context.run, entry.index, *buffers, None, None, shapes, output_shapes)
        return entry.codec.unpack_outputs(shapes)

    def _reset_state(self) -> None:
        self._call_library(Context.reset_state)

    def _read_states(self) -> list[Array]:
        # Another thread may resize a state at any time, so each buffer has the largest size.
        buffers = [reserve_memory(spec.nbytes, spec) for spec in self.states]
        codec = ShapeCodec((), self.states)
        shapes = codec.pack_inputs(())
        self._call_library(Context.get_state, buffers, shapes)
        results = zip(self.states, codec.unpack_outputs(shapes), buffers, strict=True)
        return [np.ndarray(shape, spec.dtype, buffer).copy() for spec, shape, buffer in results]

    def _write_states(self, arrays: Sequence[Array | None]) -> None:
        self._call_library(Context.set_state, arrays)

    def _write_seed(self, seed: int) -> None:
        self._call_library(Context.set_seed, seed)

    def _call_library(self, method: Callable[..., "Failure | None"], *arguments: Any) -> None:
        context = self._context
        if context is None:
            raise UserError("the model is closed: reload the library")
        failure = method(context, *arguments)
        del context  # or a traceback would keep it alive after `close`
        if failure is not None:
            raise UserError(failure) if isinstance(failure, str) else failure

    def _measure_runs(
        self,
        feeds: Mapping[str, Any],
        runs: int | None,
        seconds: float,
        warmup: int,
        entry: str,
        by_kernel: bool,
    ) -> Array:
        """Return one row of seconds per run, with one column per kernel if `by_kernel`."""
        max_runs = resolve_max_runs(runs, seconds, warmup)
        entry_point = self._get_entry(entry)
        inputs = entry_point.signature.prepare_inputs(feeds)
        output_shapes, packed = self._resolve_shapes(entry_point, inputs)
        outputs = entry_point.signature.allocate_outputs(output_shapes)
        call = (entry_point.index, pack_addresses(inputs), pack_addresses(outputs))
        for _ in range(warmup):
            self._call_library(Context.run, *call, None, None, packed, None, True)
        row = np.empty(len(self.kernels(entry)) if by_kernel else 1)
        row_address = c_void_p(row.ctypes.data)
        clocks = (None, row_address) if by_kernel else (row_address, None)
        rows: list[Array] = []
        deadline = time.monotonic() + seconds
        while len(rows) < max_runs:
            self._call_library(Context.run, *call, *clocks, packed, None, True)
            rows.append(row.copy())
            if runs is None and len(rows) >= _MIN_RUNS and time.monotonic() >= deadline:
                break
        return np.array(rows)

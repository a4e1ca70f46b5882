"""A library's C interface (tir/linker/native/interface.h), through ctypes."""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Generator, Iterable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p
from itertools import accumulate, pairwise
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from loopwright_runtime.affinity import use_process_affinity
from loopwright_runtime.description import (
    CONTROL_FLOW_FORMAT,
    DYNAMIC_FORMAT,
    STATIC_FORMAT,
    TensorSpec,
)
from loopwright_runtime.errors import UserError, check_integer
from loopwright_runtime.memory import Array, Shape, pack_addresses
from loopwright_runtime.vta.driver import SimulatorDriver
from loopwright_runtime.vta.geometry import Geometry

MAX_THREADS = 1024
_ErrorBuffer = ctypes.c_char * 512
PackedShapes: TypeAlias = "ctypes.Array[c_int64]"
# The library's error message, or the exception that a signal handler raised during a run.
Failure: TypeAlias = "str | BaseException"
_InterruptCallback = ctypes.CFUNCTYPE(c_int, c_void_p)

# Not ctypes.CDLL, which never unloads a library.
_loader = ctypes.CDLL("libdl.so.2")
_dlopen = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(("dlopen", _loader))
_dlsym = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)(("dlsym", _loader))
_dlclose = ctypes.CFUNCTYPE(c_int, c_void_p)(("dlclose", _loader))
_dlerror = ctypes.CFUNCTYPE(c_char_p)(("dlerror", _loader))


class _Options(ctypes.Structure):
    _fields_ = (("threads", c_int32), ("core_count", c_int32), ("cores", POINTER(c_int32)))


class _RunOptions(ctypes.Structure):
    _fields_ = (
        ("seconds", c_void_p),
        ("kernel_seconds", c_void_p),
        ("restore_state", c_int32),
        ("should_interrupt", _InterruptCallback),
        ("callback_data", c_void_p),
    )


class _SignalPoller:
    """A `should_interrupt` callback that lets Python run its signal handlers during a run.

    It resumes a generator inside a `try` statement. In a function, a handler would run before the
    first statement, and ctypes would discard its exception.
    """

    def __init__(self) -> None:
        self.exceptions: list[BaseException] = []
        generator = self._poll_signals(self.exceptions)
        next(generator)
        self.callback = _InterruptCallback(generator.send)
        self.run_options = ctypes.byref(_RunOptions(should_interrupt=self.callback))

    @staticmethod
    def _poll_signals(exceptions: list[BaseException]) -> Generator[bool, object, None]:
        while True:
            try:
                yield bool(exceptions)
                while True:
                    yield False
            except GeneratorExit:
                return
            except BaseException as exception:
                exceptions.append(exception)


class ShapeCodec:
    """Converts an entry point's shapes to and from the arrays that the C interface takes.

    A packed array holds a pointer for each input and output, then the sizes that they point to.
    """

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        ranks = [len(spec.shape) for spec in (*inputs, *outputs)]
        starts = list(accumulate(ranks, initial=len(ranks)))
        self.output_pointers_offset = 8 * len(inputs)
        self._array_type = c_int64 * starts[-1]
        self._byte_offsets = [8 * start for start in starts[:-1]]
        self._pack_into = struct.Struct(f"{starts[len(inputs)]}q").pack_into
        self._output_slices = [slice(*bounds) for bounds in pairwise(starts[len(inputs) :])]

    def pack_inputs(self, shapes: Iterable[Shape]) -> PackedShapes:
        packed = self._array_type()
        address = ctypes.addressof(packed)
        values = [address + offset for offset in self._byte_offsets]
        for shape in shapes:
            values += shape
        self._pack_into(packed, 0, *values)
        return packed

    def unpack_outputs(self, packed: PackedShapes) -> list[Shape]:
        return [tuple(packed[axes]) for axes in self._output_slices]


class Context:
    """An `lw_context` and its library, both freed with the last reference to this object.

    A run holds such a reference, so a model may be closed while another thread is running it.
    Another context that shares these threads and weights also holds a reference, as its `source`.
    """

    def __init__(
        self,
        file: BinaryIO,
        name: str,
        threads: int | None,
        cores: Iterable[int] | None,
        library_format: int = STATIC_FORMAT,
        source: "Context | None" = None,
        accelerator: str | None = None,
    ) -> None:
        self.driver = SimulatorDriver(Geometry.parse(accelerator)) if accelerator else None
        options = _make_options(threads, cores)
        library = _dlopen(_make_unique_path(file), os.RTLD_NOW | os.RTLD_LOCAL)
        if not library:
            reason = os.fsdecode(_dlerror() or b"").partition(": ")[2]
            raise UserError(
                f"cannot load {name!r}: {reason}. The library requires glibc 2.28 or later, "
                "enough memory, and a file system that is not mounted noexec"
            )

        def bind_function(symbol: bytes, *signature: Any) -> Any:
            address = _dlsym(library, symbol)
            if not address:
                _dlclose(library)
                raise UserError(
                    f"the library {name!r} lacks {symbol.decode()}, so the file is corrupt or "
                    "from an older release: copy or compile the library again"
                )
            return ctypes.CFUNCTYPE(*signature)(address)

        create_symbol = b"lw_create_shared" if source else b"lw_create"
        create = bind_function(create_symbol, c_int, c_void_p, c_uint64, c_void_p, c_void_p)
        destroy = bind_function(b"lw_destroy", None, c_void_p)
        count_threads = bind_function(b"lw_threads", c_int32, c_void_p)
        # These run on every call. Without argument types, ctypes converts arguments faster, but
        # passes an int as a C int: an address must be a ctypes object or bytes.
        self._run = bind_function(b"lw_run_entry", c_int)
        if library_format >= DYNAMIC_FORMAT:  # A library in an older format may lack functions.
            self._output_shapes = bind_function(b"lw_output_shapes", c_int)
            self._run_shaped = bind_function(b"lw_run_entry_shaped", c_int)
        self._poller = _SignalPoller() if library_format >= CONTROL_FLOW_FORMAT else None
        if self._poller:
            self._run_with_options = bind_function(b"lw_run_with_options", c_int)
            self._interrupt = bind_function(b"lw_interrupt", None)
            self._revert_run = bind_function(b"lw_revert_run", c_int)
            self._reset_state = bind_function(b"lw_reset_state", c_int)
            self._get_state = bind_function(b"lw_get_state", c_int)
            self._set_state = bind_function(b"lw_set_state", c_int)
            self._set_seed = bind_function(b"lw_set_seed", c_int)
        set_driver = bind_function(b"lw_set_driver", c_int) if self.driver else None
        self._handle = c_void_p()
        finalizer = weakref.finalize(self, _destroy_context, destroy, self._handle, library, source)
        finalizer.atexit = False  # a daemon thread may still be running
        error = _ErrorBuffer()
        with use_process_affinity():
            status = create(
                ctypes.byref(self._handle),
                0,
                source._handle if source else ctypes.byref(options),
                error,
            )
        if status:
            finalizer()
            raise UserError(f"cannot load {name!r}: {error.value.decode(errors='replace')}")
        if self.driver and set_driver:
            set_driver(self._handle, ctypes.byref(self.driver.table), None)
        self.threads: int = count_threads(self._handle)
        self._workers_process_id = os.getpid()
        self._main_thread_id = threading.main_thread().ident

    def compute_output_shapes(
        self, entry: int, shapes: PackedShapes, output_pointers_offset: int
    ) -> str | None:
        """Call `lw_output_shapes` on `shapes`, and return its error message or None."""
        output_shapes = ctypes.byref(shapes, output_pointers_offset)
        return _call_with_error(self._output_shapes, entry, shapes, output_shapes)

    def run(
        self,
        entry: int,
        inputs: bytes,
        outputs: bytes,
        seconds: c_void_p | None = None,
        kernel_seconds: c_void_p | None = None,
        shapes: "PackedShapes | None" = None,
        output_shapes: object = None,
        restore_state: bool = False,
    ) -> "Failure | None":
        """Run `entry` without the GIL, and return the cause of its failure or None.

        `inputs` and `outputs` are packed arrays of addresses. A dynamic `entry` needs `shapes`.
        """
        if self._workers_process_id != os.getpid():  # The first run after fork starts workers.
            self._workers_process_id = os.getpid()
            self._main_thread_id = threading.main_thread().ident
            with use_process_affinity():
                clocks = seconds, kernel_seconds
                return self.run(
                    entry, inputs, outputs, *clocks, shapes, output_shapes, restore_state
                )
        error, poller = _ErrorBuffer(), self._poller
        if self.driver:
            self.driver.begin_call()
        if poller:
            # Only the main thread runs signal handlers, so no other needs to take the GIL.
            is_main_thread = threading.get_ident() == self._main_thread_id
            if restore_state or seconds or kernel_seconds:
                callback = poller.callback if is_main_thread else _InterruptCallback()
                options: object = ctypes.byref(
                    _RunOptions(seconds, kernel_seconds, restore_state, callback)
                )
            else:
                options = poller.run_options if is_main_thread else None
            status = self._run_with_options(
                self._handle, entry, inputs, shapes, outputs, output_shapes, options, error
            )
            if is_main_thread and poller.exceptions:
                return poller.exceptions.pop()
        elif shapes is None:
            status = self._run(self._handle, entry, inputs, outputs, seconds, kernel_seconds, error)
        else:
            status = self._run_shaped(
                self._handle, entry, inputs, shapes, outputs, None, seconds, kernel_seconds, error
            )
        if self.driver and (exception := self.driver.end_call(bool(status))):
            return exception
        return error.value.decode(errors="replace") if status else None

    def interrupt_run(self) -> None:
        """Make the run in progress fail, if the library's format supports that."""
        if self._poller:
            self._interrupt(self._handle)

    def revert_run(self) -> str | None:
        return _call_with_error(self._revert_run, self._handle)

    def reset_state(self) -> str | None:
        return _call_with_error(self._reset_state, self._handle)

    def get_state(self, buffers: Sequence[Array], shapes: PackedShapes) -> str | None:
        """Copy each state into one of `buffers`, and write its shape into `shapes`."""
        return _call_with_error(self._get_state, self._handle, pack_addresses(buffers), shapes)

    def set_state(self, arrays: Sequence[Array | None]) -> str | None:
        """Set each state for which `arrays` has an array."""
        shapes = [None if x is None else np.array(x.shape, np.int64) for x in arrays]
        pointers = (
            b"".join(bytes(8) if x is None else pack_addresses([x]) for x in values)
            for values in (arrays, shapes)
        )
        return _call_with_error(self._set_state, self._handle, *pointers)

    def set_seed(self, seed: int) -> str | None:
        return _call_with_error(self._set_seed, self._handle, c_uint64(seed))


def _call_with_error(function: Any, *arguments: object) -> str | None:
    """Call a C `function` whose last parameter is an `lw_error`, and return its message or None."""
    error = _ErrorBuffer()
    return error.value.decode(errors="replace") if function(*arguments, error) else None


def _destroy_context(destroy: Any, handle: c_void_p, library: int, source: Context | None) -> None:
    """Destroy the context `handle` and unload `library`.

    `source` is passed only to keep it alive until both are freed.
    """
    try:
        destroy(handle)
    finally:  # A KeyboardInterrupt is raised as `destroy` returns.
        _dlclose(library)


def _make_unique_path(file: BinaryIO) -> bytes:
    """Return a path that refers to the open `file` and is unique to its inode.

    dlopen returns the library already loaded under a name, even if the file was replaced. So the
    device and inode numbers are encoded in the path, in binary, as "./" and "/".
    """
    status = os.fstat(file.fileno())
    bits = f"{status.st_dev << 64 | status.st_ino:b}"
    encoded_bits = "".join("./" if bit == "1" else "/" for bit in bits)
    return f"/proc/self/fd/{encoded_bits}{file.fileno()}".encode()


def check_thread_options(threads: int | None, cores: Iterable[int] | None) -> tuple[int, list[int]]:
    """Validate `threads` and `cores` and return them, with 0 and [] for the defaults."""
    count = 0 if threads is None else check_integer("threads", threads, 1, MAX_THREADS)
    if cores is None:
        return count, []
    core_indices = list(cores) if isinstance(cores, Iterable) and not isinstance(cores, str) else []
    if not core_indices:
        raise UserError(f"cores must be a list of core indices, such as [4, 5], not {cores!r}")
    return count, [check_integer("a core index", core, 0, 2**31 - 1) for core in core_indices]


def _make_options(threads: int | None, cores: Iterable[int] | None) -> _Options:
    count, core_indices = check_thread_options(threads, cores)
    if not core_indices:
        return _Options(count)
    return _Options(count, len(core_indices), (c_int32 * len(core_indices))(*core_indices))

"""The `lw_driver` (tir/linker/native/interface.h) that runs streams on the simulator."""

import ctypes
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from loopwright_runtime.errors import UserError
from loopwright_runtime.files import PathLike, describe_os_error, expand_path
from loopwright_runtime.vta.dump import run_and_dump_stream
from loopwright_runtime.vta.geometry import Geometry
from loopwright_runtime.vta.report import RunReport
from loopwright_runtime.vta.simulator import Simulator


class _Allocation(ctypes.Structure):
    _fields_ = (
        ("state", c_void_p),
        ("bytes", c_uint64),
        ("memory", c_void_p),
        ("address", c_uint64),
    )


class _Job(ctypes.Structure):  # without the trailing error, which an exception replaces
    _fields_ = (("state", c_void_p), ("address", c_uint64), ("instruction_count", c_uint64))


_Callback = CFUNCTYPE(c_int, c_void_p)


class _DriverTable(ctypes.Structure):
    _fields_ = (
        ("state", c_void_p),
        ("allocate", _Callback),
        ("release", c_void_p),
        ("run", _Callback),
    )


class _CallState(threading.local):
    """The state of one thread's library call, which invokes the callbacks on that thread."""

    def __init__(self) -> None:
        self.reports: list[RunReport] = []
        self.exception: BaseException | None = None
        self.dump_directory: Path | None = None


class SimulatorDriver:
    """A simulator behind the C `table`. `reports` has the streams of the last successful run."""

    def __init__(self, geometry: Geometry) -> None:
        self.reports: list[RunReport] | None = None
        self.call_state = state = _CallState()
        simulator = Simulator(geometry)

        def allocate_memory(pointer: int) -> None:
            request = _Allocation.from_address(pointer)
            allocation = simulator.dram.allocate(request.bytes)
            request.memory, request.address = allocation.data.ctypes.data, allocation.address

        def run_stream(pointer: int) -> None:
            job = _Job.from_address(pointer)
            if state.dump_directory is None:
                report = simulator.run_stream(job.address, job.instruction_count)
            else:
                prefix = state.dump_directory / f"run{len(state.reports):03}"
                report = run_and_dump_stream(simulator, job.address, job.instruction_count, prefix)
            state.reports.append(report)

        self.table = _DriverTable(
            None, _make_callback(allocate_memory, state), None, _make_callback(run_stream, state)
        )

    @contextmanager
    def dump_streams(self, output_directory: PathLike) -> Iterator[None]:
        """Write the streams that this thread runs inside the block to `output_directory`."""
        path = Path(expand_path(output_directory))
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"cannot create the directory {str(path)!r}: {describe_os_error(error)}"
            ) from None
        self.call_state.dump_directory = path
        try:
            yield
        finally:
            self.call_state.dump_directory = None

    def begin_call(self) -> None:
        self.call_state.reports, self.call_state.exception = [], None

    def end_call(self, has_failed: bool) -> BaseException | None:
        """Return the exception of a callback since `begin_call` on this thread, if any."""
        state = self.call_state
        exception, state.exception = state.exception, None
        if not has_failed:
            self.reports = state.reports
        return exception


def _make_callback(function: Callable[[int], None], state: _CallState) -> Any:
    """Return a C function that calls `function`, and returns 1 after storing any exception.

    It resumes a generator inside a `try` block. A plain function would run a pending signal's
    handler before its own `try`, and ctypes would discard the KeyboardInterrupt and continue.
    """

    def serve_calls() -> Generator[int, int, None]:
        status = 0
        while True:
            try:
                while True:
                    function((yield status))
                    status = 0
            except GeneratorExit:
                return
            except BaseException as exception:
                state.exception, status = exception, 1

    generator = serve_calls()
    next(generator)
    return _Callback(generator.send)

"""Compile configurations on an executor, caching the results."""

import itertools
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Executor, Future, wait
from dataclasses import dataclass

import tir
from autotune.tasks.task import Configuration
from loopwright_runtime import UserError
from loopwright_runtime.child_process import ChildDiedError
from tir import CompiledKernel, Schedule, ScheduleError, Target
from tir.workers import JobTimeoutError, WorkerPool


@dataclass(frozen=True)
class CompileResult:
    """The compiled kernel, or the log status and error message of a failed compilation."""

    code: CompiledKernel | None
    seconds: float = 0.0
    status: str = "ok"
    error: str = ""


class Compiler:
    def __init__(self, executor: Executor, target: Target) -> None:
        self._executor, self._target = executor, target
        self._futures: dict[tuple[Configuration, bool], Future[CompileResult]] = {}
        self._symbols = (f"kernel_{index}" for index in itertools.count())

    def request_compilation(
        self, configuration: Configuration, pack_on_host: bool = False
    ) -> Future[CompileResult]:
        """Start compiling `configuration`, unless it is cached, and return the future.

        With `pack_on_host`, the weight-packing code is compiled for this machine, as a whole-model
        build requires. A trial packs its weights on the device.
        """
        key = configuration, pack_on_host and not self._target.is_host
        if key not in self._futures:
            pack_target = Target.parse("llvm") if key[1] else self._target
            self._futures[key] = self._submit_compilation(configuration, pack_target)
        return self._futures[key]

    def compile_configurations(
        self, configurations: Iterable[Configuration], deadline: float, pack_on_host: bool = False
    ) -> dict[Configuration, CompiledKernel]:
        """Return the kernels of the `configurations` that compile successfully by `deadline`.

        No compilation is running when this returns.
        """
        futures = {
            configuration: self.request_compilation(configuration, pack_on_host)
            for configuration in configurations
        }
        unfinished = self.wait_for_pending(deadline)
        compiled_kernels = {
            configuration: get_compile_result(future).code
            for configuration, future in futures.items()
            if future not in unfinished
        }
        return {
            configuration: code
            for configuration, code in compiled_kernels.items()
            if code is not None
        }

    def evict_configuration(self, configuration: Configuration) -> None:
        self._futures.pop((configuration, False), None)

    def wait_for_pending(self, deadline: float) -> set[Future[CompileResult]]:
        """Wait for all requests until `deadline`, then cancel and return the unfinished ones."""
        _, unfinished = wait(self._futures.values(), max(0, deadline - time.monotonic()))
        self._futures = {
            key: future for key, future in self._futures.items() if future not in unfinished
        }
        running = [future for future in unfinished if not future.cancel()]
        if isinstance(self._executor, WorkerPool):
            while running and wait(running, 0.02).not_done:
                self._executor.interrupt_jobs()
        return unfinished

    def _submit_compilation(
        self, configuration: Configuration, pack_target: Target
    ) -> Future[CompileResult]:
        try:
            source = (
                configuration.make_schedule
                if configuration.is_picklable
                else configuration.make_schedule()
            )
        except Exception as error:
            failed_future: Future[CompileResult] = Future()
            failed_future.set_result(_make_failure_result(error))
            return failed_future
        symbol = next(self._symbols)
        try:
            return self._executor.submit(
                compile_configuration, source, self._target, symbol, pack_target
            )
        except Exception as error:
            raise _make_executor_error(error) from None


def compile_configuration(
    source: Schedule | Callable[[], Schedule], target: Target, symbol: str, pack_target: Target
) -> CompileResult:
    start = time.monotonic()
    try:
        code = tir.compile(source() if callable(source) else source, target, symbol, pack_target)
    except Exception as error:
        return _make_failure_result(error)
    return CompileResult(code, time.monotonic() - start)


def _make_failure_result(error: Exception) -> CompileResult:
    if isinstance(error, UserError):
        status = "refused" if isinstance(error, ScheduleError) else "failed"
        return CompileResult(None, status=status, error=str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return CompileResult(
        None, status="failed", error=f"{error!r}, in {frame.name}, line {frame.lineno}"
    )


def get_compile_result(future: Future[CompileResult]) -> CompileResult:
    """Return the result of the completed `future`.

    A failure of the executor itself raises UserError, and is not recorded against the candidate.
    """
    try:
        return future.result()
    except JobTimeoutError:
        return CompileResult(
            None, status="timeout", error="compilation timed out: increase --timeout"
        )
    except ChildDiedError as error:
        return CompileResult(None, status="failed", error=f"the compiler's process {error}")
    except (Exception, CancelledError) as error:
        raise _make_executor_error(error) from None


def _make_executor_error(error: BaseException) -> UserError:
    return UserError(
        f"the executor failed ({error!r}). The log contains all completed trials: fix or omit the "
        "executor, and rerun the command to resume"
    )

"""Run a client's jobs, each in a child process with a timeout."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from loopwright_runtime.board import models
from loopwright_runtime.child_process import ChildDiedError, ChildProcess
from loopwright_runtime.errors import UserError
from loopwright_runtime.measurement.runner import Runner
from loopwright_runtime.measurement.trial import Trial
from loopwright_runtime.sandbox import Sandbox
from loopwright_runtime.wire.wire_pb2 import Job

MAX_JOB_SECONDS = 1e6
INTERRUPT_TIMEOUT_SECONDS = 2.0  # for an interrupted model to stop, before its process is killed


class Worker:
    """Runs jobs on one thread. Any thread may call `interrupt_job`."""

    def __init__(self, use_sandbox: bool = True) -> None:
        self._use_sandbox = use_sandbox
        self._sandbox: Sandbox | None = None
        self._directory_inodes: list[tuple[Path, int]] = []
        self._trial_runner = Runner()
        self._model_process: ChildProcess | None = None

    def set_directories(self, cache_directory: Path, work_directory: Path) -> None:
        """Confine later jobs to `cache_directory` and `work_directory`.

        Call this before each `run_job`. A child process is not reused if either directory has
        changed or was recreated.
        """
        inodes = [(path, path.stat().st_ino) for path in (cache_directory, work_directory)]
        if inodes != self._directory_inodes:
            self.close()
            self._directory_inodes = inodes
            if self._use_sandbox:
                self._sandbox = Sandbox(str(cache_directory), str(work_directory))
            self._trial_runner = Runner(self._sandbox)

    def run_job(
        self,
        job: Job,
        attached: Sequence[Path],
        cached: Sequence[Path],
        output: Path,
        should_interrupt: Callable[[], bool],
    ) -> str:
        """Run `job` and return its result as JSON. Output arrays are written to `output`.

        `should_interrupt` is polled while a model runs.
        """
        if job.call == "trial":
            trial = Trial.from_json(job.arguments)
            _check_timeout(trial.timeout)
            paths = {path.name: str(path) for path in cached}
            return self._trial_runner.run(trial, paths).to_json()
        if job.call not in models.MODEL_CALLS:
            raise ValueError(f"unknown job.call={job.call!r}")
        arguments = json.loads(job.arguments)
        timeout = _check_timeout(arguments["timeout"])
        files = {"library": str(cached[0]), "inputs": str(attached[0]), "output": str(output)}
        request = json.dumps({"call": job.call, "arguments": arguments, **files})
        child = self._model_process = self._model_process or ChildProcess(
            models.__name__, sandbox=self._sandbox
        )
        timeout_error = UserError(
            f"the model exceeded its timeout of {timeout:g} s: increase "
            "LOOPWRIGHT_RUN_TIMEOUT (Remote's timeout= in Python)"
        )
        deadline = None

        def should_stop() -> bool:
            nonlocal deadline
            deadline = deadline or time.monotonic() + timeout  # This excludes the child's startup.
            return should_interrupt() or time.monotonic() >= deadline

        try:
            kill_timeout = timeout + INTERRUPT_TIMEOUT_SECONDS
            reply = child.send_request(request.encode(), kill_timeout, should_stop).decode()
        except TimeoutError:
            self.unload_models()
            raise timeout_error from None
        except ChildDiedError as error:
            self.unload_models()
            raise UserError(f"the model's process {error}") from None
        if rejection_reason := json.loads(reply).get("refusal"):
            if deadline and time.monotonic() >= deadline:
                raise timeout_error
            raise UserError(rejection_reason.replace(repr(files["library"]), "the library"))
        return reply

    def interrupt_job(self) -> None:
        self._trial_runner.interrupt_trial()
        if child := self._model_process:
            child.kill()

    def unload_models(self) -> None:
        """Terminate the model process, which frees the models' memory."""
        child, self._model_process = self._model_process, None
        if child:
            child.close()

    def close(self) -> None:
        """Terminate the child processes. The next job restarts them."""
        self._trial_runner.close()
        self.unload_models()


def _check_timeout(seconds: float) -> float:
    if not 0 < seconds <= MAX_JOB_SECONDS:
        raise UserError(
            f"a job's timeout must be above 0 and at most {MAX_JOB_SECONDS:.0f} s, not {seconds}"
        )
    return seconds

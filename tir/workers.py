"""Run jobs in worker processes that do not outlive their parent.

LLVM holds one lock per process, so parallel compilation needs processes. `multiprocessing` is
unsuitable: it imports the user's script again, and cannot start from a daemonic process.

`WorkerPool` isolates jobs that may crash or hang. `run_jobs` only speeds up jobs that could also
run in the calling process. Both use `_WorkerProcess`.
"""

import contextlib
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import Any

from loopwright_runtime.affinity import use_process_affinity
from loopwright_runtime.child_process import ChildDiedError, ChildProcess, serve_requests

# Applies its argument to each pending job.
_WorkerLoop = Callable[[Callable[[Any], Any]], None]

# `run_jobs` needs no real timeout: a job would be equally slow in the calling process.
_MAX_JOB_SECONDS = 86_400


class JobTimeoutError(Exception):
    """A job did not finish within its timeout."""


class _WorkerProcess(ChildProcess):
    def __init__(self) -> None:
        super().__init__(__name__)

    def run_job(self, pickled_job: bytes, timeout: float) -> Any:
        """Call the function in `pickled_job` in the worker process, and return its result."""
        try:
            return pickle.loads(self.send_request(pickled_job, timeout))
        except TimeoutError:
            raise JobTimeoutError from None


def main() -> None:
    """Serve jobs. This is the entry point of a worker process."""
    serve_requests(lambda pickled_job: pickle.dumps(pickle.loads(pickled_job)()))


class WorkerPool(Executor):
    """An executor of `worker_count` processes, each restarted after a crash or a timeout.

    A job raises JobTimeoutError after `timeout` seconds, or ChildDiedError if its process exits.
    """

    def __init__(self, worker_count: int, timeout: float) -> None:
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(worker_count)
        self._lock = Lock()
        self._is_closed = False
        self._busy: set[_WorkerProcess] = set()
        self._idle: SimpleQueue[_WorkerProcess | None] = SimpleQueue()
        for _ in range(worker_count):
            self._idle.put(_WorkerProcess())

    def submit[**Arguments, Value](
        self, fn: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Value]:
        return self._threads.submit(self._run_job, pickle.dumps(partial(fn, *args, **kwargs)))

    def interrupt_jobs(self) -> None:
        """Kill the processes of the running jobs."""
        with self._lock:
            while self._busy:
                self._busy.pop().kill()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel all jobs and kill the workers, regardless of `wait` and `cancel_futures`."""
        self._is_closed = True
        self.interrupt_jobs()
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            if worker := self._idle.get():
                worker.close()

    def _run_job(self, pickled_job: bytes) -> Any:
        with self._lock:
            if self._is_closed:
                raise ChildDiedError("was shut down")
            worker = self._idle.get() or _WorkerProcess()
            self._busy.add(worker)
        is_reusable = False
        try:
            result = worker.run_job(pickled_job, self._timeout)
            is_reusable = True
            return result
        finally:
            with self._lock:
                is_reusable &= worker in self._busy  # It may have been killed after its reply.
                self._busy.discard(worker)
                self._idle.put(worker if is_reusable else None)
            if not is_reusable:
                worker.close()


def run_jobs[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    worker_count: int,
    use_threads: bool = False,
) -> Generator[tuple[int, Result]]:
    """Yield the index and `function(job)` for each of `jobs`, in order of completion.

    The calling thread runs jobs too, beside `worker_count` processes (threads, with `use_threads`).
    The calling thread retries a job that fails in a worker, so that the error is raised normally.
    This avoids `concurrent.futures`, which accepts no work after the main thread has exited.
    """
    pending: SimpleQueue[int] = SimpleQueue()
    finished: SimpleQueue[tuple[int, list[Result]]] = SimpleQueue()
    stopped = Event()
    for index in range(len(jobs)):
        pending.put(index)

    def run_pending_jobs(run_job: Callable[[Job], Result]) -> None:
        with contextlib.suppress(Exception):
            while not stopped.is_set():
                index, results = pending.get_nowait(), []
                try:
                    results.append(run_job(jobs[index]))
                finally:
                    finished.put((index, results))

    start_worker = _start_thread if use_threads else _start_worker_process
    with contextlib.ExitStack() as stack:
        for _ in range(worker_count):
            with contextlib.suppress(OSError, RuntimeError):  # Workers affect only the speed.
                stack.enter_context(start_worker(run_pending_jobs, function))
        stack.callback(stopped.set)
        for _ in jobs:
            try:
                index, results = (pending.get_nowait(), []) if finished.empty() else finished.get()
            except Empty:
                index, results = finished.get()
            yield index, results[0] if results else function(jobs[index])


@contextlib.contextmanager
def _start_thread(target: Callable[..., None], *args: object) -> Iterator[None]:
    thread = Thread(target=target, args=args, daemon=True)
    with use_process_affinity():
        thread.start()
    try:
        yield
    finally:
        thread.join()


@contextlib.contextmanager
def _start_worker_process(loop: _WorkerLoop, function: Callable[[Any], Any]) -> Iterator[None]:
    def run_remotely(call: Callable[[], Any]) -> Any:
        job = pickle.dumps(partial(_run_job_quietly, pickle.dumps(call)))
        return pickle.loads(worker.run_job(job, _MAX_JOB_SECONDS))

    def dispatch_jobs() -> None:
        with contextlib.suppress(Exception):
            run_remotely(int)  # Wait for startup, so that no job is blocked by the imports.
            loop(lambda job: run_remotely(partial(function, job)))

    with contextlib.closing(_WorkerProcess()) as worker, _start_thread(dispatch_jobs):
        try:
            yield
        finally:
            worker.kill()


def _run_job_quietly(pickled_job: bytes) -> bytes:
    """Return the pickled result of `pickled_job`, or empty bytes on failure, with no traceback."""
    with contextlib.suppress(Exception):
        return pickle.dumps(pickle.loads(pickled_job)())
    return b""

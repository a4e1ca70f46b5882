"""Running jobs in worker processes and threads."""

import os
import threading
import time

import pytest

from tir.workers import run_jobs


def record_process_id(job):
    """Block until two processes have taken a job, so that the parent and a worker both run one."""
    directory, parent_id, worker_fails = job
    (directory / str(os.getpid())).touch()
    if worker_fails and os.getpid() != parent_id:
        os._exit(1)
    deadline = time.monotonic() + 60
    while len(list(directory.iterdir())) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    return os.getpid()


@pytest.mark.parametrize("worker_fails", [False, True])
def test_worker_processes_run_jobs_and_exit_afterwards(tmp_path, worker_fails):
    results = dict(
        run_jobs(record_process_id, [(tmp_path, os.getpid(), worker_fails)] * 3, worker_count=1)
    )
    (worker,) = {int(path.name) for path in tmp_path.iterdir()} - {os.getpid()}
    assert sorted(results) == [0, 1, 2]
    assert (worker in results.values()) != worker_fails
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_worker_threads_run_jobs_and_caller_raises_their_errors():
    barrier, initial_threads = threading.Barrier(2, timeout=60), set(threading.enumerate())
    results = dict(run_jobs(lambda _: barrier.wait(), [0, 1], worker_count=1, use_threads=True))
    assert sorted(results.values()) == sorted(results) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        list(run_jobs(lambda job: 1 / job, [1, 0, 0, 2], worker_count=2, use_threads=True))
    assert set(threading.enumerate()) <= initial_threads

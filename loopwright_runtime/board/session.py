"""The board's side of a lease: receive jobs and their uploads until the gRPC call ends."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from loopwright_runtime.board.store import Store
from loopwright_runtime.board.worker import Worker
from loopwright_runtime.errors import UserError
from loopwright_runtime.wire.calls import CHUNK_BYTES, Stream
from loopwright_runtime.wire.wire_pb2 import Done, Job, Missing, Reply, Request


class Session:
    """Serves one lease in a background thread. A running kernel is killed when the call ends."""

    def __init__(self, stream: Stream[Reply, Request], store: Store, worker: Worker) -> None:
        self._stream, self._store, self._worker = stream, store, worker
        self._is_running_job = False
        self._supervisor = threading.Thread(target=self._supervise_jobs, daemon=True)
        self._supervisor.start()

    @property
    def is_closed(self) -> bool:
        return not self._supervisor.is_alive()

    def close(self) -> None:
        """End the gRPC call, and block until the board is idle and its work directory is empty."""
        self._stream.close()
        self._supervisor.join()

    def _supervise_jobs(self) -> None:
        job_thread = threading.Thread(target=self._receive_jobs, daemon=True)
        job_thread.start()
        self._stream.ended.wait()
        interrupted = False
        while job_thread.is_alive():
            if self._is_running_job:
                interrupted = True
                self._worker.interrupt_job()
            job_thread.join(0.02)
        if interrupted:
            self._worker.close()
        self._worker.unload_models()

    def _receive_jobs(self) -> None:
        try:
            with suppress(UserError):  # the call has ended
                while True:
                    request = self._stream.receive()
                    if request.HasField("job"):  # otherwise a remaining chunk of a rejected upload
                        self._stream.send([Reply(done=self._try_job(request.job))])
        finally:
            self._stream.close()

    def _try_job(self, job: Job) -> Done:
        try:
            return Done(result=self._run_job(job))
        except UserError as error:
            return Done(refusal=str(error))
        except OSError as error:
            return Done(refusal=f"operating system error: {error.strerror}")
        except (ValueError, TypeError, LookupError, RecursionError):
            self._worker.close()
            return Done(
                refusal=(
                    f"the {job.call[:20]!r} job is malformed: use the same version of loopwright "
                    "on the client and the board"
                )
            )
        finally:
            self._store.clear_work_directory()

    def _run_job(self, job: Job) -> str:
        """Receive the uploads of `job`, run it, send its output and return its result as JSON."""
        store = self._store

        def read_chunk() -> bytes:
            while (request := self._stream.receive()).interrupt:
                pass  # The client repeats it until the job ends.
            return request.chunk

        missing = store.reserve_space(job.attached, job.cached)
        attached = [
            store.receive_blob(blob, read_chunk, str(index))
            for index, blob in enumerate(job.attached)
        ]
        for index in filter(job.offered.__contains__, missing):
            store.receive_cached_blob(job.cached[index], partial(bytes, job.offered[index]))
        if requested := [index for index in missing if index not in job.offered]:
            self._stream.send([Reply(missing=Missing(cached=requested))])
        for index in requested:
            store.receive_cached_blob(job.cached[index], read_chunk)
        cached = [store.get_cached_path(blob) for blob in job.cached]
        output = store.work_directory / "output"
        self._worker.set_directories(store.cache_directory, store.work_directory)
        self._is_running_job = True
        try:
            result = self._worker.run_job(job, attached, cached, output, self._poll_interrupt)
        finally:
            self._is_running_job = False
        if output.exists():
            self._stream.send(_read_chunks(output.open("rb")))
        return result

    def _poll_interrupt(self) -> bool:
        """Return whether the client has sent `interrupt`, which is all it sends during a run."""
        is_requested = False
        with suppress(TimeoutError, UserError):
            while True:
                is_requested |= self._stream.receive(0).interrupt
        return is_requested


def _read_chunks(file: BinaryIO) -> Iterator[Reply]:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield Reply(chunk=chunk)

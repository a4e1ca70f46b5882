"""The client side of a lease: send a job and its missing blobs, and receive the result."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import BinaryIO

from loopwright_runtime import UserError
from loopwright_runtime.board.worker import INTERRUPT_TIMEOUT_SECONDS
from loopwright_runtime.wire.calls import CHUNK_BYTES, BoardLostError, Stream
from loopwright_runtime.wire.text import sanitize_text
from loopwright_runtime.wire.wire_pb2 import Blob, Board, Job, Reply, Request

GRACE_SECONDS = 75.0  # added to a job's timeout, for the board to start a child process
_INTERRUPT_INTERVAL_SECONDS = 0.1


class JobRejectedError(UserError):
    """The board rejected or failed a job. The lease remains valid."""


@dataclass(frozen=True)
class Upload:
    """A blob that can be read in chunks any number of times."""

    blob: Blob
    read_chunks: Callable[[], Iterable[bytes]]

    @staticmethod
    def from_memory(parts: Sequence[bytes | memoryview], sha256: bytes | None = None) -> Upload:
        views = [memoryview(part).cast("B") for part in parts if memoryview(part).nbytes]
        if sha256 is None:
            digest = hashlib.sha256()
            for view in views:
                digest.update(view)
            sha256 = digest.digest()

        def read_chunks() -> Iterator[bytes]:
            for view in views:
                for start in range(0, len(view), CHUNK_BYTES):
                    yield bytes(view[start : start + CHUNK_BYTES])

        return Upload(Blob(sha256=sha256, size=sum(map(len, views))), read_chunks)

    @staticmethod
    def from_file(file: BinaryIO) -> Upload:
        """Return an upload of the contents of `file`, which must stay open."""
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        size = file.tell()

        def read_chunks() -> Iterator[bytes]:
            for start in range(0, size, CHUNK_BYTES):
                yield os.pread(file.fileno(), min(CHUNK_BYTES, size - start), start)

        return Upload(Blob(sha256=sha256, size=size), read_chunks)


@dataclass(frozen=True)
class JobRequest:
    """A job, the blobs that it may need to upload, and its maximum output size.

    With `keeps_lease`, Ctrl-C stops the job but not the lease, whose models have state.
    """

    call: str
    arguments: str
    timeout: float
    cached: Sequence[Upload]
    attached: Sequence[Upload] = ()
    max_output_bytes: int = 0
    keeps_lease: bool = False


class Lease:
    """Exclusive access to one board. It is not thread-safe."""

    def __init__(
        self, stream: Stream[Request, Reply], board: Board, uploaded_digests: set[bytes]
    ) -> None:
        self.stream, self.board = stream, board
        self._uploaded_digests = uploaded_digests  # blobs sent to this board, in any lease
        self.start_time = self.last_use_time = time.monotonic()
        self.is_busy = False

    def run_job(self, request: JobRequest) -> tuple[str, bytearray]:
        """Run `request` and return its result and output.

        Any error of the job except JobRejectedError ends the lease.
        """
        if not request.keeps_lease:
            return self._complete_job(request)
        result: Future[tuple[str, bytearray]] = Future()

        def complete_job() -> None:
            try:
                result.set_result(self._complete_job(request))
            except Exception as error:
                result.set_exception(error)

        try:
            # In this thread, a KeyboardInterrupt could drop a reply or truncate an upload.
            threading.Thread(target=complete_job, daemon=True).start()
            return result.result()
        finally:
            self._interrupt_job(result)

    def _interrupt_job(self, result: Future[tuple[str, bytearray]]) -> None:
        """Stop the job unless it has a `result`. If it does not stop in time, end the lease."""
        deadline = time.monotonic() + INTERRUPT_TIMEOUT_SECONDS
        try:
            while not result.done() and time.monotonic() < deadline:
                self.stream.send([Request(interrupt=True)])
                wait([result], _INTERRUPT_INTERVAL_SECONDS)
        finally:
            if not result.done():
                self.stream.close()

    def _complete_job(self, request: JobRequest) -> tuple[str, bytearray]:
        try:
            return self._exchange_messages(request)
        except JobRejectedError:
            raise
        except BaseException as error:
            self.stream.close()
            if isinstance(error, TimeoutError):
                raise BoardLostError(
                    f"the board {self.board.name} stopped responding for "
                    f"{request.timeout + GRACE_SECONDS:g} s"
                ) from None
            raise

    def _exchange_messages(self, request: JobRequest) -> tuple[str, bytearray]:
        job = Job(
            call=request.call,
            arguments=request.arguments,
            attached=[upload.blob for upload in request.attached],
            cached=[upload.blob for upload in request.cached],
            offered=dict(self._select_inline_uploads(request.cached)),
        )
        self.stream.send([Request(job=job)])
        self._send_uploads(request.attached)
        output = bytearray()
        unsent = dict(enumerate(request.cached))
        while True:
            reply = self.stream.receive(request.timeout + GRACE_SECONDS)
            if reply.HasField("done"):
                break
            requested = reply.missing.cached
            if requested and len(unsent.keys() & requested) == len(requested):
                self._send_uploads([unsent.pop(index) for index in requested])
            elif 0 < len(reply.chunk) <= request.max_output_bytes - len(output):
                output += reply.chunk
            else:
                raise BoardLostError(
                    f"the board {self.board.name} sent a reply that violates the protocol"
                )
        if reply.done.refusal:
            raise JobRejectedError(
                f"on the board {self.board.name}: {sanitize_text(reply.done.refusal)}"
            )
        self._uploaded_digests.update(upload.blob.sha256 for upload in request.cached)
        return reply.done.result, output

    def _select_inline_uploads(self, uploads: Sequence[Upload]) -> Iterator[tuple[int, bytes]]:
        """Yield the index and data of the small new `uploads` to embed in the job message.

        These uploads are mostly a trial's code, and embedding them saves a round trip.
        """
        remaining_bytes = 2 * CHUNK_BYTES
        for index, upload in enumerate(uploads):
            if (
                upload.blob.sha256 not in self._uploaded_digests
                and upload.blob.size <= remaining_bytes
            ):
                remaining_bytes -= upload.blob.size
                yield index, b"".join(upload.read_chunks())

    def _send_uploads(self, uploads: Sequence[Upload]) -> None:
        if uploads:
            self.stream.send(
                Request(chunk=chunk) for upload in uploads for chunk in upload.read_chunks()
            )

"""A client's leases: requested when threads need boards, and released after a time slice."""

import getpass
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from autotune.measurement.device import DeviceLostError
from autotune.rpc.client.jobs import Lease
from autotune.rpc.tracker.pools import describe_board_type
from loopwright_runtime import UserError
from loopwright_runtime.wire.calls import RESPONSE_TIMEOUT_SECONDS, Connection, OutageError, Stream
from loopwright_runtime.wire.wire_pb2 import Acquire, Board, Reply, Request

log = logging.getLogger(__name__)

TIME_SLICE_SECONDS = 3.0  # after this, a lease is released between two jobs
IDLE_SECONDS = 0.5
RETRY_SECONDS = 0.2
_WARNING_DELAY_SECONDS = 5.0  # before a wait is logged


class LeaseManager:
    """Assigns the client's first idle lease to each calling thread. One lease may be pinned."""

    def __init__(self, connection: Connection, boards: list[Board], wait_timeout: float) -> None:
        self.board_count = len(boards)  # under the key, as of the latest reply
        self._connection, self._wait_timeout = connection, wait_timeout
        self._reference_board = boards[0]
        self._acquire = Acquire(
            key=self._reference_board.key, client=secrets.token_hex(16), user=_get_user_name()
        )
        self._changed = threading.Condition()
        self._leases: list[Lease] = []
        self._uploaded_digests: dict[str, set[bytes]] = {}  # by board
        self._pinned: Lease | None = None
        self._waiter_count = self._request_count = 0
        self._outage: tuple[float, OutageError] | None = None  # start time and latest cause
        self._failure: UserError | None = None
        self._has_warned = False
        self._session: Stream[Acquire, Reply] | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @contextmanager
    def borrow_lease(self, deadline: float, pinned: bool) -> Iterator[Lease]:
        """Yield a lease for one job, waiting until `deadline` at most.

        A `pinned` lease is held until `unpin_lease` is called or its board is lost.
        """
        with self._changed:
            lease = self._acquire_lease(deadline, pinned)
        try:
            yield lease
        finally:
            with self._changed:
                lease.is_busy, lease.last_use_time = False, time.monotonic()
                self._release_if_expired(lease)
                self._changed.notify_all()

    def unpin_lease(self) -> None:
        with self._changed:
            lease, self._pinned = self._pinned, None
            if lease and not lease.is_busy:
                self._release_lease(lease)

    def end_session(self) -> None:
        """Allow the boards to delete this client's uploads once the client holds no lease."""
        if session := self._session:
            session.close()

    def close(self) -> None:
        with self._changed:
            self._failure = DeviceLostError("the device was closed")
            self._changed.notify_all()
        self._connection.close()  # this ends every call

    def _acquire_lease(self, deadline: float, pinned: bool) -> Lease:
        start_time = time.monotonic()
        while True:
            if self._failure:
                raise self._failure
            for lease in [lease for lease in self._leases if lease.stream.ended.is_set()]:
                self._release_lease(lease)
            self._check_timeout(start_time, deadline)
            pinned_lease = self._pinned if pinned else None
            idle = [
                lease
                for lease in ([pinned_lease] if pinned_lease else self._leases)
                if not lease.is_busy
            ]
            if idle:
                # Reuse the most recently used lease, so that surplus leases expire.
                lease = max(idle, key=lambda lease: lease.last_use_time)
                lease.is_busy = True
                self._pinned = lease if pinned else self._pinned
                return lease
            needs_new_lease = pinned_lease is None
            self._waiter_count += needs_new_lease
            try:
                if self._request_count < self._waiter_count:
                    self._request_count += 1
                    threading.Thread(target=self._maintain_lease, daemon=True).start()
                self._changed.wait(min(0.5, max(0, deadline - time.monotonic())))
            finally:
                self._waiter_count -= needs_new_lease

    def _check_timeout(self, start_time: float, deadline: float) -> None:
        now = time.monotonic()
        outage = None if self._leases else self._outage
        cause = (
            outage[1]
            if outage
            else f"every board under the key {self._reference_board.key!r} is in use"
        )
        if now >= deadline or (outage and now - max(start_time, outage[0]) >= self._wait_timeout):
            raise DeviceLostError(
                f"timed out waiting for a board after {now - start_time:.0f} s: {cause}"
            )
        if now - start_time > _WARNING_DELAY_SECONDS and not self._leases and not self._has_warned:
            self._has_warned = True
            log.warning("waiting for a board: %s", cause)

    def _maintain_lease(self) -> None:
        """Request, hold and release one lease. Each request runs in its own thread."""
        stream = lease = None
        try:
            with self._changed:
                if self._session is None or self._session.ended.is_set():
                    self._session = self._connection.hold_session(self._acquire)
            stream = self._connection.request_lease(self._acquire)
            lease = self._await_grant(stream)
        except OutageError as error:
            with self._changed:
                self._outage = (self._outage[0] if self._outage else time.monotonic(), error)
            time.sleep(RETRY_SECONDS)
        except UserError as error:
            self._failure = self._failure or DeviceLostError(str(error))
        with self._changed:
            self._request_count -= 1
            if lease:
                self._leases.append(lease)
                self._has_warned = False
            self._changed.notify_all()
        while lease and not lease.stream.ended.wait(IDLE_SECONDS):
            with self._changed:
                self._release_if_expired(lease)
        if stream:
            stream.close()
        if lease:
            with self._changed:
                self._release_lease(lease)

    def _await_grant(self, stream: Stream[Request, Reply]) -> Lease | None:
        """Return the lease granted on `stream`, or None if no thread still needs a lease."""
        try:
            stream.receive(RESPONSE_TIMEOUT_SECONDS)
        except TimeoutError:
            raise self._connection.make_unreachable_error() from None
        self._outage = None  # the key has boards, and this client is queued
        while True:
            with suppress(TimeoutError):
                grant = stream.receive(IDLE_SECONDS).granted
                break
            with self._changed:
                if not self._waiter_count:
                    return None
        expected_type = describe_board_type(self._reference_board)
        if (actual_type := describe_board_type(grant.board)) != expected_type:
            raise UserError(
                f"the boards under the key {self._reference_board.key!r} were {expected_type}, "
                f"but are now {actual_type}: rerun the command, or use another key"
            )
        self.board_count = grant.boards
        return Lease(
            stream, grant.board, self._uploaded_digests.setdefault(grant.board.name, set())
        )

    def _release_if_expired(self, lease: Lease) -> None:
        now = time.monotonic()
        # A lease that a thread waits for is used at least once, even on a slow machine.
        is_time_slice_over = lease.last_use_time - lease.start_time > TIME_SLICE_SECONDS
        is_idle = now - lease.last_use_time > IDLE_SECONDS and not self._waiter_count
        is_releasable = not lease.is_busy and lease is not self._pinned
        if lease.stream.ended.is_set() or (is_releasable and (is_time_slice_over or is_idle)):
            self._release_lease(lease)

    def _release_lease(self, lease: Lease) -> None:
        lease.stream.close()
        if lease in self._leases:
            self._leases.remove(lease)
        if lease is self._pinned:
            self._pinned = None


def _get_user_name() -> str:
    """Return the user@host label that `loopwright boards` shows."""
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()

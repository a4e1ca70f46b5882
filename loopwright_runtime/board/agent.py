"""Keep a board registered with a tracker, and serve the leases that it assigns."""

import logging
import os
import socket
import time
from importlib import metadata

from loopwright_runtime.board.identity import identify_host_cpu
from loopwright_runtime.board.session import Session
from loopwright_runtime.board.store import Store
from loopwright_runtime.board.worker import Worker
from loopwright_runtime.cpu import count_usable_cores, detect_host_features, get_host_architecture
from loopwright_runtime.wire.calls import RESPONSE_TIMEOUT_SECONDS, Connection, OutageError, Stream
from loopwright_runtime.wire.text import check_key, sanitize_text
from loopwright_runtime.wire.wire_pb2 import Assignment, Board

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
IDLE_SECONDS = 30.0  # a client's child process is terminated after this much idle time


def describe_board(key: str, target: str = "", name: str = "") -> Board:
    """Return this machine's registration under `key`. `name` defaults to the host name."""
    cpu_id, cpu = identify_host_cpu()
    versions = (
        distribution.version
        for package in ("loopwright-runtime", "loopwright")
        for distribution in metadata.distributions(name=package)
    )
    return Board(
        key=check_key(key),
        name=sanitize_text(name or socket.gethostname()),
        instance=os.urandom(16).hex(),
        architecture=get_host_architecture(),
        cpu_id=cpu_id,
        cpu=cpu,
        features=sorted(detect_host_features()),
        cores=count_usable_cores(),
        runtime_version=next(versions, "source"),
        target=sanitize_text(target),
    )


class Agent:
    """Registers `board` over `connection`, and runs a `Session` for each assigned lease."""

    def __init__(self, connection: Connection, board: Board, store: Store, worker: Worker) -> None:
        self._connection, self._board = connection, board
        self._store, self._worker = store, worker
        self._session: Session | None = None
        self._client = ""

    def serve_leases(self) -> None:
        """Serve leases indefinitely, retrying after outages. Raise UserError if rejected."""
        is_outage_logged = False
        while True:
            registration = self._connection.register_board(self._board)
            try:
                if not self._await_registration(registration):
                    continue
                is_outage_logged = False
                self._serve_assignments(registration)
            except OutageError as error:
                if not is_outage_logged:
                    log.warning("%s. Retrying until the tracker responds", error)
                is_outage_logged = True
            finally:
                registration.close()
                self._end_session()
                self._worker.close()
                self._store.delete_all()  # only the tracker knows when a client has left
            time.sleep(RETRY_SECONDS)

    def _await_registration(self, registration: Stream[Board, Assignment]) -> bool:
        """Wait for the tracker's first reply on `registration`. Return True if registered.

        False means that the keepalive timeout differed from the tracker's and has been updated, so
        the board must register again.
        """
        try:
            first_assignment = registration.receive(RESPONSE_TIMEOUT_SECONDS)
        except TimeoutError:
            raise self._connection.make_unreachable_error() from None
        if first_assignment.lease_seconds != self._connection.lease_seconds:
            self._connection.set_lease_seconds(first_assignment.lease_seconds)
            return False
        log.info("registered with %s under the key %r", self._connection.address, self._board.key)
        return True

    def _serve_assignments(self, registration: Stream[Board, Assignment]) -> None:
        while True:
            try:
                assignment = registration.receive(IDLE_SECONDS)
            except TimeoutError:
                if self._session and self._session.is_closed:
                    self._worker.close()
                continue
            if assignment.client_has_left:
                self._delete_client(assignment.client)
                continue
            self._end_session()
            if assignment.client != self._client:  # clients never share a child process
                self._worker.close()
            self._client = assignment.client
            self._store.select_client(assignment.client)
            stream = self._connection.serve_lease(assignment.lease)
            self._session = Session(stream, self._store, self._worker)

    def _delete_client(self, client: str) -> None:
        """Delete the uploads of `client` from disk and from the memory of child processes."""
        if client == self._client:
            self._end_session()
            self._worker.close()
        self._store.delete_client(client)

    def _end_session(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

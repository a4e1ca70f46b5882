"""The tracker: it registers boards, leases them to clients and relays their messages."""

import asyncio
import hmac
import logging
import secrets
import signal
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from autotune.rpc.tracker.pools import Member, NoBoardError, Pools, Ticket
from autotune.rpc.tracker.secrets import load_tracker_identity, load_tracker_tokens
from autotune.rpc.tracker.targets import resolve_board_target
from loopwright_runtime import UserError
from loopwright_runtime.wire import calls
from loopwright_runtime.wire.address import DEFAULT_ADDRESS, Address
from loopwright_runtime.wire.credentials import BOARD, CLIENT, Role
from loopwright_runtime.wire.text import check_key, sanitize_text
from loopwright_runtime.wire.wire_pb2 import (
    Acquire,
    Assignment,
    Board,
    Grant,
    Listing,
    Query,
    Reply,
    Request,
)

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 100
MAX_REGISTRATION_BYTES = 900  # so that a listing of every board fits in one message
READY_TIMEOUT_SECONDS = 30.0  # for a board to finish its previous lease's work
SHUTDOWN_TIMEOUT_SECONDS = 5.0  # for the handlers of open calls to end

Context = Any  # a grpc.aio.ServicerContext, whose messages are left as bytes
Handler = Callable[[Context], Awaitable[None]]


class _BoardLostError(Exception):
    """The leased board is unavailable; a new lease may succeed."""


@dataclass
class _Relay:
    """The connection between a board's Serve call and a client's Lease call."""

    board_context: asyncio.Future[Context] = field(default_factory=asyncio.Future)
    closed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _ClientSession:
    """A client's open calls, and the boards that may have its uploads."""

    call_count: int = 0
    members: set[Member] = field(default_factory=set)


def run_tracker(
    listen: str = DEFAULT_ADDRESS,
    lease_seconds: float = calls.LEASE_SECONDS,
    on_listening: Callable[[Address, bool], None] = lambda address, tls: None,
) -> None:
    """Run a tracker on the address `listen` until SIGINT or SIGTERM.

    Port 0 selects any free port. `on_listening` receives the bound address and whether TLS is on.
    """
    address = Address.parse(listen)
    if not 0.5 <= lease_seconds <= 3600:
        raise UserError(f"--lease-seconds must be from 0.5 to 3600, not {lease_seconds}")
    identity = load_tracker_identity(address)
    tokens = load_tracker_tokens(address)

    async def serve_until_stopped() -> None:
        options = [
            *calls.make_connection_options(lease_seconds),
            ("grpc.so_reuseport", 0),  # otherwise two trackers could silently share the port
            ("grpc.server.max_pending_requests", 20_000),
            ("grpc.server.max_pending_requests_hard_limit", 30_000),
        ]
        tracker = _Tracker(tokens, lease_seconds)
        server = grpc.aio.server(handlers=[tracker.make_handlers()], options=options)
        try:
            if identity:
                tls = grpc.ssl_server_credentials([identity])
                port = server.add_secure_port(str(address), tls)
            else:
                port = server.add_insecure_port(str(address))
        except RuntimeError:
            raise UserError(
                f"cannot listen on {address}: the port is in use, or the address is not local. "
                "Set another address with --listen"
            ) from None
        stop = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        await server.start()
        on_listening(Address(address.host, port), identity is not None)
        await stop.wait()
        await server.stop(None)
        # gRPC cancels its handlers later. It logs a traceback for any that asyncio cancels first.
        if handlers := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(handlers, timeout=SHUTDOWN_TIMEOUT_SECONDS)

    asyncio.run(serve_until_stopped())


class _Tracker:
    def __init__(self, tokens: Mapping[Role, bytes], lease_seconds: float) -> None:
        self._tokens, self._lease_seconds = tokens, lease_seconds
        self._sessions: dict[str, _ClientSession] = {}
        self._pools = Pools()
        self._instances: dict[str, Member] = {}
        self._assignments: dict[Member, asyncio.Queue[Assignment | None]] = {}
        self._relays: dict[str, _Relay] = {}

    def make_handlers(self) -> grpc.GenericRpcHandler:
        # Use streams, so that no message is read before its sender's token is checked.
        methods = {
            "Register": self._make_authenticated_handler(BOARD, self._handle_register),
            "Serve": self._make_authenticated_handler(BOARD, self._handle_serve),
            "List": self._make_authenticated_handler(CLIENT, self._handle_list),
            "Lease": self._make_authenticated_handler(CLIENT, self._handle_lease),
            "HoldSession": self._make_authenticated_handler(CLIENT, self._handle_hold_session),
        }
        return grpc.method_handlers_generic_handler(calls.SERVICE, methods)

    def _make_authenticated_handler(
        self, role: Role, handler: Handler
    ) -> grpc.RpcMethodHandler[bytes, bytes]:
        async def authenticate_and_handle(_: object, context: Context) -> None:
            headers = dict(context.invocation_metadata())
            token, versions = headers.get(calls.TOKEN_HEADER), headers.get(calls.VERSIONS_HEADER)
            if not hmac.compare_digest(token or b"", self._tokens[role]):
                await context.abort(
                    grpc.StatusCode.UNAUTHENTICATED,
                    f"the token does not match the {role.name} token",
                )
            try:
                if versions != calls.VERSIONS:
                    raise UserError(
                        f"the {role.name} has {sanitize_text(str(versions), MAX_NAME_LENGTH)}, "
                        f"but the tracker has {calls.VERSIONS}: install the same version of "
                        "loopwright on both"
                    )
                await handler(context)
            except NoBoardError as error:
                await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
            except _BoardLostError as error:
                await context.abort(grpc.StatusCode.ABORTED, str(error))
            except (UserError, DecodeError) as error:
                log.warning("refused a %s: %s", role.name, error)
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:2000])

        return grpc.stream_stream_rpc_method_handler(authenticate_and_handle)

    async def _handle_register(self, context: Context) -> None:
        board = Board.FromString(await _read_first_message(context))
        board.key = check_key(board.key)
        for name in ("name", "cpu_id", "runtime_version"):
            setattr(board, name, sanitize_text(getattr(board, name), MAX_NAME_LENGTH))
        if board.ByteSize() > MAX_REGISTRATION_BYTES or not board.cores:
            raise UserError(
                f"the board's registration has {board.ByteSize()} bytes and cores={board.cores}, "
                f"expected at most {MAX_REGISTRATION_BYTES} bytes and at least 1 core"
            )
        first_assignment = Assignment(lease_seconds=self._lease_seconds)
        if board.lease_seconds != self._lease_seconds:
            await context.write(first_assignment.SerializeToString())
            return
        board.target = str(await asyncio.to_thread(resolve_board_target, board))
        instance = board.instance
        board.ClearField("instance")
        board.ClearField("holder")
        board.ClearField("lease_seconds")
        if instance in self._instances:  # it reconnected before its old connection timed out
            self._remove_member(self._instances[instance])
        member = self._instances[instance] = self._pools.add_board(board)
        assignments = self._assignments[member] = asyncio.Queue()
        log.info("%s joined %r as %s", board.name, board.key, board.target)
        try:
            assignment: Assignment | None = first_assignment
            while assignment is not None:
                await context.write(assignment.SerializeToString())
                assignment = await assignments.get()
        finally:
            self._remove_member(member)
            if self._instances.get(instance) is member:
                del self._instances[instance]

    def _remove_member(self, member: Member) -> None:
        if member in self._assignments:
            self._assignments.pop(member).put_nowait(None)
            self._pools.remove_member(member)
            log.info("%s left %r", member.board.name, member.board.key)

    async def _handle_list(self, context: Context) -> None:
        listing = Listing(
            waiting=self._pools.count_waiting_clients(), lease_seconds=self._lease_seconds
        )
        query = Query.FromString(await _read_first_message(context))
        for member in self._pools.list_members(query.key):
            listing.boards.append(member.board)
            listing.boards[-1].holder = member.ticket.user if member.ticket else ""
        await context.write(listing.SerializeToString())

    async def _handle_serve(self, context: Context) -> None:
        relay = self._relays.pop(Reply.FromString(await _read_first_message(context)).ready, None)
        if relay is not None and not relay.board_context.done():
            relay.board_context.set_result(context)
            try:
                await relay.closed.wait()
            finally:
                relay.closed.set()

    @contextmanager
    def _join_session(self, client: str) -> Iterator[_ClientSession]:
        """Increment the open call count of `client` for the duration of one call.

        When the client's last call ends, notify its boards to delete its uploads.
        """
        session = self._sessions.setdefault(client, _ClientSession())
        session.call_count += 1
        try:
            yield session
        finally:
            session.call_count -= 1
            if not session.call_count:
                del self._sessions[client]
                notice = Assignment(client=client, client_has_left=True)
                for member in session.members & self._assignments.keys():
                    self._assignments[member].put_nowait(notice)

    async def _handle_hold_session(self, context: Context) -> None:
        acquire = Acquire.FromString(await _read_first_message(context))
        with self._join_session(acquire.client[:MAX_NAME_LENGTH]):
            await asyncio.Event().wait()  # gRPC cancels this task when the call ends

    async def _handle_lease(self, context: Context) -> None:
        acquire = Request.FromString(await _read_first_message(context)).acquire
        acquire.client = acquire.client[:MAX_NAME_LENGTH] or secrets.token_hex(16)
        with self._join_session(acquire.client) as session:
            await self._run_lease(context, acquire, session)

    async def _run_lease(self, context: Context, acquire: Acquire, session: _ClientSession) -> None:
        changed = asyncio.Event()
        user = sanitize_text(acquire.user, MAX_NAME_LENGTH) or "someone"
        ticket = Ticket(check_key(acquire.key), acquire.client, user, changed.set)
        lease, relay = secrets.token_hex(16), _Relay()
        self._pools.enqueue_ticket(ticket)
        try:
            await context.write(Reply(queued=True).SerializeToString())
            await changed.wait()
            changed.clear()
            member = ticket.member
            if member is None:
                raise NoBoardError(f"the last board under the key {ticket.key!r} has disconnected")
            self._relays[lease] = relay
            session.members.add(member)
            self._assignments[member].put_nowait(Assignment(lease=lease, client=ticket.client))
            await _wait_for_first(
                self._relay_messages(context, member, relay), changed.wait(), relay.closed.wait()
            )
            raise _BoardLostError(f"the board {member.board.name} has disconnected")
        finally:
            relay.closed.set()
            self._relays.pop(lease, None)
            self._pools.release_ticket(ticket)

    async def _relay_messages(self, client: Context, member: Member, relay: _Relay) -> None:
        try:
            board = await asyncio.wait_for(relay.board_context, READY_TIMEOUT_SECONDS)
        except TimeoutError:
            self._remove_member(member)
            return
        grant = Grant(board=member.board, boards=len(self._pools.list_members(member.board.key)))
        await client.write(Reply(granted=grant).SerializeToString())
        await _wait_for_first(_forward_messages(client, board), _forward_messages(board, client))


async def _read_first_message(context: Context) -> bytes:
    message = await context.read()
    return message if isinstance(message, bytes) else b""


async def _forward_messages(source: Context, destination: Context) -> None:
    """Copy messages from `source` to `destination` one at a time, which propagates backpressure."""
    while isinstance(message := await source.read(), bytes):
        await destination.write(message)


async def _wait_for_first(*awaitables: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            # An exception here means that a peer disconnected, which ends the lease anyway.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            task.cancel()

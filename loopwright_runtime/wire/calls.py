"""gRPC calls to a tracker from a board or a client. Every blocking call accepts a timeout."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc

from loopwright_runtime.description import STATIC_FORMAT
from loopwright_runtime.errors import UserError
from loopwright_runtime.files import PathLike
from loopwright_runtime.wire import credentials, wire_pb2
from loopwright_runtime.wire.address import Address
from loopwright_runtime.wire.text import sanitize_text

PROTOCOL = 2
# The oldest format: a board that cannot read a newer one refuses only that library.
VERSIONS = f"protocol {PROTOCOL} and library format {STATIC_FORMAT}"
SERVICE = wire_pb2.DESCRIPTOR.services_by_name["Tracker"].full_name
TOKEN_HEADER = "loopwright-token-bin"
VERSIONS_HEADER = "loopwright-versions"

MAX_MESSAGE_BYTES = 4 << 20
CHUNK_BYTES = 256 << 10
LEASE_SECONDS = 10.0
RESPONSE_TIMEOUT_SECONDS = 5.0

Options = list[tuple[str, int | str]]
Sent = TypeVar("Sent")
Received = TypeVar("Received")


class OutageError(UserError):
    """The tracker or a board is unavailable; a retry may succeed."""


class BoardLostError(OutageError):
    """A leased board disconnected or stopped responding."""


def make_connection_options(keepalive_timeout: float) -> Options:
    """Return the gRPC channel options for both ends of a connection.

    A peer that answers no ping for `keepalive_timeout` seconds is disconnected. gRPC's own threads
    answer pings, so a busy process stays connected and a suspended process is disconnected.
    """
    interval, timeout = round(keepalive_timeout * 200), round(keepalive_timeout * 800)
    return [
        ("grpc.keepalive_time_ms", interval),
        ("grpc.keepalive_timeout_ms", timeout),
        ("grpc.http2.ping_timeout_ms", timeout),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # A fixed window bounds both the data buffered for a slow receiver and a ping's latency.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 2 * CHUNK_BYTES),
    ]


class Connection:
    """A channel to the tracker at `address`, authenticated as `role`.

    It reconnects automatically.
    """

    def __init__(
        self, address: str, role: credentials.Role, certificate: PathLike | None = None
    ) -> None:
        self.address = Address.parse(address)
        self._role, self._token_source = role, role.source
        self._metadata = ((TOKEN_HEADER, role.read_token()), (VERSIONS_HEADER, VERSIONS))
        self._certificate = credentials.find_certificate(self.address, certificate)
        self.lease_seconds = LEASE_SECONDS
        self._lock, self._is_closed = threading.Lock(), False
        self._channel = self._open_channel()

    def set_lease_seconds(self, lease_seconds: float) -> None:
        """Set the keepalive timeout to `lease_seconds`.

        Changing the timeout recreates the channel, which cancels its active calls.
        """
        with self._lock:
            if lease_seconds != self.lease_seconds and not self._is_closed:
                self.lease_seconds = lease_seconds
                self._channel.close()
                self._channel = self._open_channel()

    def _open_channel(self) -> grpc.Channel:
        options: Options = [
            *make_connection_options(self.lease_seconds),
            ("grpc.enable_http_proxy", 0),  # a proxy would expose unencrypted loopback calls
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 200),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]
        target = f"dns:///{self.address}"
        if self._certificate is None:
            return grpc.insecure_channel(target, options)
        channel_credentials = grpc.ssl_channel_credentials(
            credentials.read_certificate(self._certificate)
        )
        options.append(("grpc.ssl_target_name_override", credentials.CERTIFICATE_NAME))
        return grpc.secure_channel(target, channel_credentials, options)

    def list_boards(self, key: str = "") -> wire_pb2.Listing:
        """Return the boards registered under `key`, or all boards if `key` is empty."""
        method = self._channel.unary_unary(*_describe_method("List"))
        try:
            query = wire_pb2.Query(key=key)
            listing: wire_pb2.Listing = method(query, RESPONSE_TIMEOUT_SECONDS, self._metadata)
        except grpc.RpcError as error:
            raise self.translate_error(error) from None
        return listing

    def register_board(
        self, board: wire_pb2.Board
    ) -> "Stream[wire_pb2.Board, wire_pb2.Assignment]":
        board.lease_seconds = self.lease_seconds
        return Stream(self, "Register", board, keep_open=False)

    def serve_lease(self, lease: str) -> "Stream[wire_pb2.Reply, wire_pb2.Request]":
        return Stream(self, "Serve", wire_pb2.Reply(ready=lease))

    def request_lease(
        self, acquire: wire_pb2.Acquire
    ) -> "Stream[wire_pb2.Request, wire_pb2.Reply]":
        return Stream(self, "Lease", wire_pb2.Request(acquire=acquire))

    def hold_session(self, acquire: wire_pb2.Acquire) -> "Stream[wire_pb2.Acquire, wire_pb2.Reply]":
        return Stream(self, "HoldSession", acquire, keep_open=False)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._channel.close()

    def start_call(self, name: str, messages: Iterator[Any]) -> Any:
        return self._channel.stream_stream(*_describe_method(name))(
            messages, metadata=self._metadata
        )

    def translate_error(self, error: grpc.RpcError) -> UserError:
        """Convert the gRPC `error` to a UserError that names the cause and the fix."""
        code, details = error.code(), sanitize_text(error.details() or "")
        tracker = f"the tracker at {self.address}"
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return UserError(
                f"{tracker} refused the token in {self._token_source}: {details}. Use the token "
                f"in {self._role.file.name} on the tracker's machine"
            )
        if code == grpc.StatusCode.FAILED_PRECONDITION:
            return UserError(f"{tracker} refused this {self._role.name}: {details}")
        if code == grpc.StatusCode.NOT_FOUND:
            return OutageError(f"{tracker} reports that {details}")
        if code == grpc.StatusCode.ABORTED:
            return BoardLostError(details)
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return UserError(f"{self.address} is not a loopwright tracker: check the port")
        if "CERTIFICATE_VERIFY_FAILED" in details or "verification" in details.lower():
            return UserError(
                f"{tracker} does not present the certificate {str(self._certificate)!r}: check "
                f"the address, and copy {credentials.CERTIFICATE_FILE} again from the tracker's "
                "machine"
            )
        if "WRONG_VERSION_NUMBER" in details:
            return UserError(
                f"{tracker} does not use TLS, but a certificate is configured in "
                f"{str(self._certificate)!r}: restart the tracker, or remove the certificate "
                "setting"
            )
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self.make_unreachable_error()
        return self.make_unreachable_error(details.rpartition("last error: ")[2])

    def make_unreachable_error(self, cause: str = "no response") -> OutageError:
        hint = "" if self._certificate else ". If the tracker uses TLS, set LOOPWRIGHT_CERTIFICATE"
        return OutageError(
            f"cannot reach the tracker at {self.address} ({cause}): check the address, and that "
            f"`loopwright tracker` is running on that host{hint}"
        )


def _describe_method(name: str) -> tuple[str, Any, Any]:
    """Return the path, request serializer and response deserializer of the method `name`."""
    descriptor = wire_pb2.DESCRIPTOR.services_by_name["Tracker"].methods_by_name[name]
    request_type = getattr(wire_pb2, descriptor.input_type.name)
    response_type = getattr(wire_pb2, descriptor.output_type.name)
    return f"/{SERVICE}/{name}", request_type.SerializeToString, response_type.FromString


class Stream(Generic[Sent, Received]):
    """One streaming call. It buffers a bounded number of messages in each direction."""

    def __init__(
        self, connection: Connection, name: str, first_message: Sent, keep_open: bool = True
    ) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[Iterable[Sent] | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Received | UserError] = queue.SimpleQueue()
        self._inbox_slots = threading.Semaphore(4)
        self._last_sent = 0.0
        self._failure: UserError | None = None
        self.ended = threading.Event()
        self.send([first_message])
        if not keep_open:
            self._outbox.put(None)
        try:
            self._call = connection.start_call(name, self._iterate_outbox())
        except ValueError:
            raise UserError("the connection to the tracker is closed") from None
        self._call.add_done_callback(lambda _: self.ended.set())
        threading.Thread(target=self._read_messages, daemon=True).start()

    def send(self, messages: Iterable[Sent]) -> None:
        """Queue `messages`, which are consumed lazily as the peer's flow control allows."""
        self._outbox.put(messages)

    def receive(self, idle_timeout: float | None = None) -> Received:
        """Return the next message.

        Raise TimeoutError if nothing is sent or received for `idle_timeout` seconds.
        """
        last_activity = time.monotonic()
        while True:
            remaining_seconds = (
                None
                if idle_timeout is None
                else max(0, last_activity + idle_timeout - time.monotonic())
            )
            with suppress(queue.Empty):
                item = self._inbox.get(timeout=remaining_seconds)
                break
            if self._last_sent <= last_activity:
                raise TimeoutError
            last_activity = self._last_sent
        if isinstance(item, UserError):
            self._inbox.put(item)
            raise item
        self._inbox_slots.release()
        return item

    def close(self) -> None:
        self._call.cancel()
        self.ended.set()
        self._inbox_slots.release()  # unblock _read_messages

    def _iterate_outbox(self) -> Iterator[Sent]:
        try:
            for messages in iter(self._outbox.get, None):
                for message in messages:
                    self._last_sent = time.monotonic()
                    yield message
        except (OSError, ValueError) as error:
            self._failure = UserError(f"cannot read the data to send: {error}")
            self._call.cancel()

    def _read_messages(self) -> None:
        end_error: UserError = OutageError(
            f"the tracker at {self._connection.address} closed the RPC stream"
        )
        try:
            for message in self._call:
                self._inbox.put(message)
                self._inbox_slots.acquire()
        except grpc.RpcError as error:
            end_error = self._connection.translate_error(error)
        finally:
            self._outbox.put(None)
            self._inbox.put(self._failure or end_error)

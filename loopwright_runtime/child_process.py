"""Child interpreters that serve one request at a time and exit with their parent."""

import os
import queue
import resource
import select
import signal
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, NoReturn

from loopwright_runtime.affinity import use_process_affinity
from loopwright_runtime.sandbox import ENVIRONMENT_PREFIXES, Sandbox

_LENGTH = struct.Struct("<Q")
_STARTUP_TIMEOUT_SECONDS = 60.0
_POLL_INTERVAL_MILLISECONDS = 50


class ChildDiedError(Exception):
    """The child process terminated. The message gives its exit code or signal."""


class ChildProcess:
    """Runs `module.main()`, which calls `serve_requests`.

    Only one thread may send requests, but any thread may call `kill`. With `sandbox`, the child is
    confined before `main` runs, and inherits no file descriptors and only the environment variables
    that Python needs.
    """

    @use_process_affinity()
    def __init__(
        self,
        module: str,
        python: Sequence[str] = (sys.executable,),
        environment: Mapping[str, str] | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        start = f"import sys; sys.path[:] = sys.argv[1:]; import {module}; "
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LOOPWRIGHT_")}
        if sandbox:
            start += f"from {Sandbox.__module__} import Sandbox; {sandbox!a}.enter(); "
            inherited = {
                k: v for k, v in inherited.items() if f"{k}=".startswith(ENVIRONMENT_PREFIXES)
            }
        self._process = subprocess.Popen(
            [*python, "-c", f"{start}{module}.main()", *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if sandbox else None,  # an inherited terminal is readable
            bufsize=0,
            env={**inherited, "OPENBLAS_NUM_THREADS": "1", **(environment or {})},
            process_group=0,  # the parent handles SIGINT
        )
        self._started = False
        stderr, self._process.stderr = self._process.stderr, None  # the thread closes it
        if stderr:
            threading.Thread(target=_forward_stderr, args=(stderr,), daemon=True).start()

    def send_request(
        self, message: bytes, timeout: float, should_interrupt: Callable[[], bool] | None = None
    ) -> bytes:
        """Send `message` and return the reply, or raise TimeoutError or ChildDiedError.

        `timeout` is in seconds and excludes the child's startup. `should_interrupt` is polled
        until the reply arrives, and the child gets SIGINT each time that it returns true.
        """
        assert self._process.stdin and self._process.stdout
        replies = self._process.stdout.fileno()
        try:
            if not self._started:
                _receive_message(replies, time.monotonic() + _STARTUP_TIMEOUT_SECONDS)
                self._started = True
            _send_message(self._process.stdin.fileno(), message)
            deadline, poller = time.monotonic() + timeout, select.poll()
            poller.register(replies, select.POLLIN)
            while should_interrupt and time.monotonic() < deadline:
                if poller.poll(_POLL_INTERVAL_MILLISECONDS):
                    break
                if should_interrupt():
                    self._process.send_signal(signal.SIGINT)
            return _receive_message(replies, deadline)
        except (EOFError, BrokenPipeError):
            code = self._process.wait()
            cause = f"exited with {code}" if code >= 0 else f"got {signal.Signals(-code).name}"
            raise ChildDiedError(cause) from None

    def kill(self) -> None:
        """Kill the child and its process group."""
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._process.__exit__(None, None, None)


def serve_requests(
    handle_request: Callable[[bytes], bytes], clean_up: Callable[[], None] = lambda: None
) -> NoReturn:
    """Reply to each request with `handle_request`, in the child process.

    When the parent exits, call `clean_up` and exit immediately, even during a request.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are expected: write no core dumps.
    replies = os.dup(1)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def exit_process() -> None:
        clean_up()
        os.killpg(0, signal.SIGKILL)

    def receive_requests() -> None:
        with suppress(EOFError):
            while True:
                requests.put(_receive_message(0, None))
        exit_process()

    threading.Thread(target=receive_requests, daemon=True).start()
    reply = b""
    while True:
        try:
            _send_message(replies, reply)
        except BrokenPipeError:
            exit_process()
        reply = handle_request(requests.get())


def _forward_stderr(pipe: IO[bytes]) -> None:
    with pipe, suppress(OSError):
        while data := pipe.read(select.PIPE_BUF):
            os.write(2, data)


def _send_message(pipe: int, message: bytes) -> None:
    remaining = memoryview(_LENGTH.pack(len(message)) + message)
    while remaining:
        remaining = remaining[os.write(pipe, remaining) :]


def _receive_message(pipe: int, deadline: float | None) -> bytes:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)

    def read_exactly(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if deadline is not None and not poller.poll(max(0, deadline - time.monotonic()) * 1e3):
                raise TimeoutError
            if not (chunk := os.read(pipe, min(count - len(data), 1 << 20))):
                raise EOFError
            data += chunk
        return bytes(data)

    return read_exactly(_LENGTH.unpack(read_exactly(_LENGTH.size))[0])

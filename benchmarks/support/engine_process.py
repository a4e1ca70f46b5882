"""Run an engine in a child process that is suspended between calls.

A suspended engine's thread pool cannot spin while another engine is timed.
"""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self


class EngineError(Exception):
    """An engine raised an exception, or its process exited."""


class EngineProcess:
    """A child process that holds one loaded engine. Functions and arguments must be picklable."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=(child_pipe,))
        self._process.start()
        child_pipe.close()

    def load(self, loader: Callable[..., object], *arguments: object) -> None:
        """Release the current engine, and replace it with `loader(*arguments)`."""
        self._send_request(True, loader, arguments)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Return `function(engine, *arguments)`, evaluated in the child."""
        return self._send_request(False, function, arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _send_request(self, *request: object) -> Any:
        assert self._process.pid is not None
        os.kill(self._process.pid, signal.SIGCONT)
        try:
            self._pipe.send(request)
            result = self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise EngineError("the engine process exited without a result") from error
        os.kill(self._process.pid, signal.SIGSTOP)
        if isinstance(result, EngineError):
            raise result
        return result


def _serve_requests(pipe: Connection) -> None:
    with tempfile.TemporaryFile() as discarded_output:
        os.dup2(discarded_output.fileno(), 1)
        os.dup2(discarded_output.fileno(), 2)
    engine = None
    while True:
        is_load, function, arguments = pipe.recv()
        try:
            if is_load:
                engine = None  # Free its weights and threads before loading the next.
                engine = function(*arguments)
            pipe.send(None if is_load else function(engine, *arguments))
        except Exception as error:
            pipe.send(EngineError(f"{type(error).__name__}: {error}"[:200]))

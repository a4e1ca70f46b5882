"""A child process that evaluates expressions, and a check for tests that need a sandbox."""

import errno
import os
import socket
import threading

from loopwright_runtime.child_process import serve_requests
from loopwright_runtime.sandbox import check_sandbox_support


def has_sandbox():
    """Return whether a sandbox is available. Always true in CI, so a missing one fails tests."""
    try:
        check_sandbox_support()
    except OSError:
        return bool(os.environ.get("CI"))
    return True


def evaluate_expression(source):
    """Return the value of `source` as bytes, or the name of the errno that it raises."""
    try:
        return str(eval(source, {"os": os, "socket": socket, "threading": threading})).encode()
    except OSError as error:
        return errno.errorcode[error.errno].encode()


def main():
    serve_requests(evaluate_expression)

"""Atomic file writes and temporary directories, with descriptive error messages."""

import errno
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from loopwright_runtime.errors import UserError

PathLike = str | os.PathLike[str]

_FIXES: Mapping[int | None, str] = {
    errno.ENOSPC: "free disk space, or use another disk",
    errno.EDQUOT: "free disk space, or use another disk",
    errno.EFBIG: "increase `ulimit -f`, or use another file system",
}


def expand_path(path: PathLike) -> str:
    """Validate `path` and return it as a string, with a leading ~ expanded."""
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"expected the path of a file, not {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path))
    if not text or "\0" in text:
        raise UserError(f"expected the path of a file, not {text!r}")
    return text


@contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a new file that atomically replaces `path` if the block succeeds.

    Processes that have the previous file open or mapped are unaffected.
    """
    name = expand_path(path)
    destination = os.path.realpath(name)
    if name.endswith(os.sep) or (os.path.exists(destination) and not os.path.isfile(destination)):
        raise UserError(
            f"cannot write {name!r}: the path is a directory or a device, not a regular file"
        )
    temporary = os.path.join(os.path.dirname(destination), f".loopwright-{os.urandom(8).hex()}")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), os.stat(destination).st_mode & 0o777)
            yield file
        os.replace(temporary, destination)
    except OSError as error:
        has_directory = os.path.exists(os.path.dirname(destination))
        cause = describe_os_error(error) if has_directory else "the parent directory does not exist"
        raise UserError(f"cannot write {name!r}: {cause}") from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a directory that is deleted after the block. OSError is converted to UserError."""
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:  # No candidate directory is writable.
        raise UserError(
            "cannot write temporary files: every temporary directory is full or read-only. Free "
            "disk space, or set TMPDIR to a writable directory"
        ) from None
    try:
        with tempfile.TemporaryDirectory(prefix="loopwright-") as name:
            yield Path(name)
    except OSError as error:
        raise UserError(
            f"cannot write temporary files in {parent!r}: {describe_os_error(error)}. "
            "TMPDIR selects another directory"
        ) from None


def describe_os_error(error: OSError) -> str:
    """Return the message of `error`, with a suggested fix if disk space is insufficient."""
    cause = error.strerror or str(error)
    return f"{cause} ({_FIXES[error.errno]})" if error.errno in _FIXES else cause

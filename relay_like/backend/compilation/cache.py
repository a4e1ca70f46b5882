"""Cache compiled kernels on disk between builds. No weights are stored.

An entry is one file, named by its key and written by an atomic rename, so builds share the
directory without locks. It contains a checksum and the kernel as JSON. Any error is a cache miss.
"""

import base64
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tir import CompiledKernel
from tir.compiler import PackedBuffer
from tir.ir.sizes import Symbol
from tir.linker.program import ObjectCode

ENVIRONMENT_VARIABLE = "LOOPWRIGHT_CACHE"
FORMAT_VERSION = 1
MAX_BYTES = 128 << 20
_BLOCK_BYTES = 4096  # The minimum disk usage of a file.
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}\.(kernel|[0-9a-f]{16}\.partial)")


@dataclass(frozen=True)
class Cache:
    """A kernel cache in `directory`, which is disabled if that is None."""

    directory: Path | None
    max_bytes: int = MAX_BYTES

    @staticmethod
    def from_environment() -> Cache:
        """Open or create the user's cache. If it is unusable, warn and disable caching."""
        setting = os.environ.get(ENVIRONMENT_VARIABLE, "")
        if setting.strip().lower() in ("off", "0"):
            return Cache(None)
        default_directory = os.path.join(
            os.environ.get("XDG_CACHE_HOME") or "~/.cache", "loopwright"
        )
        cache = Cache(Path(os.path.expanduser(setting or default_directory), "kernels").absolute())
        assert cache.directory is not None
        try:
            cache.directory.mkdir(0o700, parents=True, exist_ok=True)
            with cache._open_directory():
                return cache
        except OSError as error:
            warnings.warn(
                f"building without the compile cache {str(cache.directory)!r}: {error.strerror}. "
                f"Set {ENVIRONMENT_VARIABLE} to another directory, or to off",
                stacklevel=2,
            )
            return Cache(None)

    def read_entry(self, key: str) -> CompiledKernel | None:
        """Return the kernel stored under `key`, or None if it is missing or corrupt."""
        with suppress(OSError), self._open_directory() as directory_fd:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(f"{key}.kernel", flags, dir_fd=directory_fd)
            try:
                content = os.read(descriptor, min(os.fstat(descriptor).st_size, self.max_bytes))
                checksum, _, payload = content.partition(b"\n")
                if checksum == _compute_checksum(key, payload):
                    with suppress(OSError):
                        os.utime(descriptor)  # `evict_entries` sorts by the time of last use.
                    return _decode_kernel(payload)
            finally:
                os.close(descriptor)
        return None

    def write_entry(self, key: str, code: CompiledKernel) -> None:
        """Store `code` under `key` atomically, ignoring I/O errors."""
        with suppress(OSError), self._open_directory() as directory_fd:
            payload, partial_name = _encode_kernel(code), f"{key}.{os.urandom(8).hex()}.partial"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            try:
                with open(os.open(partial_name, flags, 0o600, dir_fd=directory_fd), "wb") as file:
                    file.write(_compute_checksum(key, payload) + b"\n" + payload)
                os.replace(
                    partial_name, f"{key}.kernel", src_dir_fd=directory_fd, dst_dir_fd=directory_fd
                )
            finally:
                with suppress(OSError):  # An error here would replace a KeyboardInterrupt.
                    os.unlink(partial_name, dir_fd=directory_fd)

    def evict_entries(self) -> None:
        """Delete least recently used entries until the cache fits `max_bytes`. Keep other files."""
        with suppress(OSError), self._open_directory() as directory_fd:
            entries = []
            for name in filter(_ENTRY_NAME_PATTERN.fullmatch, os.listdir(directory_fd)):
                with suppress(OSError):  # Another build may be evicting concurrently.
                    status = os.lstat(name, dir_fd=directory_fd)
                    entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
            total = 0
            for _, size, name in sorted(entries, reverse=True):
                total += size
                if total > self.max_bytes:
                    with suppress(OSError):
                        os.unlink(name, dir_fd=directory_fd)

    @contextmanager
    def _open_directory(self) -> Iterator[int]:
        """Yield a descriptor of the directory, after checking its owner and permissions.

        Cached code is executed, so the descriptor prevents a swap of the directory after the check.
        """
        if self.directory is None:
            raise FileNotFoundError
        descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            status = os.fstat(descriptor)
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise PermissionError(0, "the directory is writable by other users")
            yield descriptor
        finally:
            os.close(descriptor)


def _compute_checksum(key: str, payload: bytes) -> bytes:
    """Return a checksum of `key` and `payload`, so that a renamed entry is rejected too."""
    digest = hashlib.sha256(key.encode() + payload).hexdigest()
    return f"loopwright kernel {FORMAT_VERSION} {digest}".encode()


def _encode_kernel(code: CompiledKernel) -> bytes:
    def encode_value(value: bytes | frozenset[int]) -> object:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else sorted(value)

    return json.dumps(asdict(code), default=encode_value).encode()


def _decode_kernel(payload: bytes) -> CompiledKernel:
    def decode_object_code(fields: dict[str, Any]) -> ObjectCode:
        return ObjectCode(code=base64.b64decode(fields.pop("code")), **fields)

    stored = json.loads(payload)
    restored = {
        "run": decode_object_code(stored["run"]),
        "run_inputs": frozenset(stored["run_inputs"]),
        "pack": stored["pack"] and decode_object_code(stored["pack"]),
        "pack_inputs": frozenset(stored["pack_inputs"]),
        "packed": tuple(PackedBuffer(**buffer) for buffer in stored["packed"]),
        "symbols": tuple(Symbol(**symbol) for symbol in stored["symbols"]),
    }
    return CompiledKernel(**stored | restored)

"""A board's disk storage: each client's uploads, named by digest, and the current job's files."""

import fcntl
import hashlib
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from pathlib import Path

from loopwright_runtime.errors import UserError
from loopwright_runtime.wire.wire_pb2 import Blob

MAX_BLOBS = 10_000
_BLOCK_BYTES = 4096
_MB = 1 << 20
_LOCK_FILE = "loopwright-board.lock"


class Store:
    """Owns one numbered directory under `root`, so that agents on one machine do not conflict.

    Jobs use the cache of the most recently selected client. Another thread may concurrently delete
    any other client's cache.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._mutex = threading.Lock()
        self._sizes: dict[Path, int] = {}  # least recently used first
        self._used_bytes = 0
        try:
            self.directory_index, self._lock = _claim_directory(root)
            self._directory = root / str(self.directory_index)
            self.work_directory = self._directory / "work"
            self.cache_directory = self._get_cache_directory("")
            _delete_uploads(self._directory)
            _delete_abandoned_uploads(root)
        except OSError as error:
            raise UserError(
                f"cannot use the upload directory {str(root)!r}: {error.strerror}. Choose another "
                "directory with --folder"
            ) from None

    def select_client(self, client: str) -> None:
        self.cache_directory = self._get_cache_directory(client)

    def delete_client(self, client: str) -> None:
        """Delete the uploads of `client`, which must have no job in progress."""
        directory = self._get_cache_directory(client)
        with self._mutex:
            for path in [path for path in self._sizes if path.parent == directory]:
                self._used_bytes -= self._sizes.pop(path)
            shutil.rmtree(directory, ignore_errors=True)

    def delete_all(self) -> None:
        """Delete every client's uploads. No job may be in progress."""
        self._sizes.clear()
        self._used_bytes = 0
        _delete_uploads(self._directory)

    def reserve_space(self, attached: Sequence[Blob], cached: Sequence[Blob]) -> list[int]:
        """Free disk space for `attached` and `cached`.

        Return the indices of the blobs in `cached` that must be uploaded.
        """
        self.clear_work_directory()
        blobs = [*attached, *cached]
        if len(blobs) > MAX_BLOBS or any(len(blob.sha256) != 32 for blob in blobs):
            raise UserError(
                f"invalid upload list of {len(blobs)} blobs: a job has at most {MAX_BLOBS} "
                "uploads, each identified by its SHA-256 digest"
            )
        indices = {self.get_cached_path(blob): index for index, blob in enumerate(cached)}
        size = sum(_compute_disk_usage(blob.size) for blob in attached)
        total_size = size + sum(
            _compute_disk_usage(cached[index].size) for index in indices.values()
        )
        if total_size > self._max_bytes:
            raise UserError(
                f"the job needs {total_size / _MB:.1f} MB of the board's disk, but the limit is "
                f"{self._max_bytes / _MB:.0f} MB: increase the board agent's --disk-mb"
            )
        with self._mutex:
            missing = [index for path, index in indices.items() if not self._touch_blob(path)]
            size += sum(_compute_disk_usage(cached[index].size) for index in missing)
            self._evict_blobs(size, indices)
        return missing

    def get_cached_path(self, blob: Blob) -> Path:
        return self.cache_directory / blob.sha256.hex()

    def receive_blob(self, blob: Blob, read: Callable[[], bytes], name: str) -> Path:
        """Write `blob` to the work directory as `name`, and verify its size and digest."""
        path, digest, remaining_bytes = self.work_directory / name, hashlib.sha256(), blob.size
        with path.open("xb") as file:
            while remaining_bytes > 0:
                chunk = read()
                if not 0 < len(chunk) <= remaining_bytes:
                    raise UserError(
                        f"the upload does not match its declared size of {blob.size} bytes"
                    )
                remaining_bytes -= file.write(chunk)
                digest.update(chunk)
        if digest.digest() != blob.sha256:
            raise UserError(
                f"upload {blob.sha256.hex()[:12]} does not match its hash: its file may have been "
                "modified during the transfer"
            )
        return path

    def receive_cached_blob(self, blob: Blob, read: Callable[[], bytes]) -> None:
        path = self.receive_blob(blob, read, "upload").rename(self.get_cached_path(blob))
        with self._mutex:
            self._sizes[path] = _compute_disk_usage(blob.size)
            self._used_bytes += self._sizes[path]

    def clear_work_directory(self) -> None:
        # The user may have deleted these directories.
        for directory in (self._directory, self.cache_directory, self.work_directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for entry in os.scandir(self.work_directory):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry)

    def _get_cache_directory(self, client: str) -> Path:
        """Return the cache directory of `client`. Its name is a hash, so peers cannot choose it."""
        return self._directory / "cache" / hashlib.sha256(client.encode()).hexdigest()

    def _touch_blob(self, path: Path) -> bool:
        """Return whether `path` is cached, and if so mark it as most recently used."""
        if path not in self._sizes:
            return False
        if not path.exists():
            self._remove_blob(path)
            return False
        self._sizes[path] = self._sizes.pop(path)
        return True

    def _evict_blobs(self, size: int, required_paths: Container[Path]) -> None:
        """Evict least recently used blobs, except `required_paths`, until `size` more bytes fit.

        Both the configured cache limit and the disk's free space apply.
        """
        free_bytes = shutil.disk_usage(self.cache_directory).free
        max_used_bytes = min(self._max_bytes, self._used_bytes + free_bytes) - size
        while self._used_bytes > max_used_bytes:
            oldest = next((path for path in self._sizes if path not in required_paths), None)
            if oldest is None:
                break
            self._remove_blob(oldest)

    def _remove_blob(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._used_bytes -= self._sizes.pop(path)


def _compute_disk_usage(size: int) -> int:
    return (size // _BLOCK_BYTES + 1) * _BLOCK_BYTES


def _claim_directory(root: Path) -> tuple[int, int]:
    """Lock the first unused numbered directory in `root`.

    Return its index and the lock's file descriptor.
    """
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for index in itertools.count():
        directory = root / str(index)
        directory.mkdir(mode=0o700, exist_ok=True)
        if any(directory.iterdir()) and not (directory / _LOCK_FILE).exists():
            continue  # not created by an agent
        if (lock := _try_lock(directory)) is not None:
            return index, lock
    raise AssertionError


def _try_lock(directory: Path) -> int | None:
    """Lock `directory` and return the descriptor, or None if a running agent holds the lock."""
    lock = os.open(directory / _LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o600)
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock
    os.close(lock)
    return None


def _delete_uploads(directory: Path) -> None:
    for name in ("cache", "work"):
        shutil.rmtree(directory / name, ignore_errors=True)


def _delete_abandoned_uploads(root: Path) -> None:
    """Delete the uploads that killed agents left in the other numbered directories of `root`."""
    for lock_file in root.glob(f"[0-9]*/{_LOCK_FILE}"):
        with suppress(PermissionError):  # another user's agent
            if (lock := _try_lock(lock_file.parent)) is not None:
                _delete_uploads(lock_file.parent)
                os.close(lock)

"""The `Device` interface for measuring trials, and `Host`, its local implementation."""

import os
import tempfile
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from loopwright_runtime import UserError
from loopwright_runtime.cpu import count_usable_cores
from loopwright_runtime.measurement.runner import Runner
from loopwright_runtime.measurement.trial import Blob, Blobs, Result, Trial

_MAX_CACHED_BLOBS = 128


class DeviceLostError(UserError):
    """No machine could run a trial by its deadline. This is not a failure of the candidate."""


@dataclass(frozen=True)
class Hardware:
    """The target string and usable core count of each machine of a device."""

    target: str
    cores: int


class Device(ABC):
    """A machine, or a set of identical machines, that measures trials.

    A tuning run calls `open`, then `measure_trial`, then `close`.
    """

    # If true, compilation and timing use the same cores, so they must not overlap.
    shares_compiler_cores: ClassVar[bool] = False

    @abstractmethod
    def open(self) -> Hardware:
        """Prepare the device and return its hardware, or raise UserError.

        This may be called repeatedly, before or after `close`.
        """

    def get_slot_count(self) -> int:
        """Return how many trials can usefully run concurrently.

        This is called before each trial.
        """
        return 1

    @abstractmethod
    def measure_trial(
        self, trial: Trial, blobs: Blobs, deadline: float, pinned: bool = False
    ) -> Result:
        """Run `trial` on one machine. Up to `get_slot_count()` threads call this concurrently.

        `blobs` contains all of `trial.blobs`; most recur in later trials. All `pinned` trials run
        on the same machine while it is available. Raise DeviceLostError if the trial has not
        started by `deadline` (on `time.monotonic`), or if `close` interrupts it.
        """

    @abstractmethod
    def close(self) -> None:
        """Release all resources, and interrupt any `measure_trial` call in another thread."""


class Host(Device):
    """The local machine as a `Device`.

    Blobs are unlinked temporary files, so they are deleted when the process exits.
    """

    shares_compiler_cores = True

    def __init__(self) -> None:
        self._runner = Runner()
        self._files: dict[str, int] = {}  # least recently used first
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> Hardware:
        self._closed = False
        return Hardware("llvm", count_usable_cores())

    def measure_trial(
        self, trial: Trial, blobs: Blobs, deadline: float, pinned: bool = False
    ) -> Result:
        with self._lock:
            if not self._closed:
                paths = {name: self._get_blob_path(name, blobs[name]) for name in trial.blobs}
                self._evict_blobs(keep_count=max(_MAX_CACHED_BLOBS, len(paths)))
                result = self._runner.run(trial, paths)
            if self._closed:
                raise DeviceLostError("the device was closed")
            return result

    def close(self) -> None:
        self._closed = True
        while not self._lock.acquire(timeout=0.02):
            self._runner.interrupt_trial()
        try:
            self._runner.close()
            self._evict_blobs(keep_count=0)
        finally:
            self._lock.release()

    def _get_blob_path(self, name: str, blob: Blob) -> str:
        if (descriptor := self._files.pop(name, None)) is None:
            descriptor = _write_unlinked_file(blob)
        self._files[name] = descriptor
        return f"/proc/{os.getpid()}/fd/{descriptor}"

    def _evict_blobs(self, keep_count: int) -> None:
        while len(self._files) > keep_count:
            os.close(self._files.pop(next(iter(self._files))))


def _write_unlinked_file(blob: Blob) -> int:
    """Write `blob` to a temporary file with no directory entry, and return its descriptor."""
    try:
        with tempfile.TemporaryFile() as file:
            file.write(blob)
            file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise UserError(
            f"cannot write a trial's data to a temporary file: {error.strerror}. Free some disk "
            "space, or set TMPDIR to another directory"
        ) from None

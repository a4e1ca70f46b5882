"""`Remote`: a client that tunes or runs models on the boards registered under one key."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Self

from autotune.measurement.device import Device, DeviceLostError, Hardware
from autotune.rpc.client.jobs import JobRejectedError, JobRequest, Upload
from autotune.rpc.client.leases import LeaseManager
from autotune.rpc.client.model import RemoteModel, has_state, open_library_source
from loopwright_runtime import UserError
from loopwright_runtime.board.worker import MAX_JOB_SECONDS
from loopwright_runtime.files import PathLike
from loopwright_runtime.measurement.trial import Blobs, Result, Trial
from loopwright_runtime.wire.address import Address
from loopwright_runtime.wire.calls import BoardLostError, Connection, OutageError
from loopwright_runtime.wire.credentials import CLIENT
from loopwright_runtime.wire.text import check_key, sanitize_text
from loopwright_runtime.wire.wire_pb2 import Board
from tir.linker.library import Library
from tir.target import Target

WAIT_TIMEOUT_SECONDS = 120.0
RUN_TIMEOUT_SECONDS = 600.0
MAX_BOARDS_LOST = 2  # per job, since the job itself may be the cause


class Remote(Device):
    """The boards under `key` of the tracker at the address `tracker`.

    It connects on first use, with the token in LOOPWRIGHT_TOKEN or in the client token file. `wait`
    is the timeout for acquiring a board, and `timeout` limits each call of a loaded model.
    """

    def __init__(
        self,
        tracker: str,
        key: str,
        *,
        certificate: PathLike | None = None,
        wait: float | None = None,
        timeout: float | None = None,
    ) -> None:
        self.tracker, self.key = str(Address.parse(tracker)), check_key(key)
        self._certificate = certificate
        self._wait_timeout = _resolve_timeout("wait", wait, "LOOPWRIGHT_WAIT", WAIT_TIMEOUT_SECONDS)
        self._timeout = _resolve_timeout(
            "timeout", timeout, "LOOPWRIGHT_RUN_TIMEOUT", RUN_TIMEOUT_SECONDS
        )
        self._lock = threading.RLock()
        self._leases: LeaseManager | None = None
        self._boards: list[Board] = []
        self._models: dict[int, bool] = {}  # whether each open model has state
        self._model_ids = itertools.count()

    @property
    def target(self) -> str:
        """The target string of the boards' CPU, with their core count."""
        return (self._get_hardware() if self._boards else self.open()).target

    def open(self) -> Hardware:
        self._ensure_connection()
        return self._get_hardware()

    def get_slot_count(self) -> int:
        leases = self._leases
        return max(1, leases.board_count) if leases else 1

    def measure_trial(
        self, trial: Trial, blobs: Blobs, deadline: float, pinned: bool = False
    ) -> Result:
        leases = self._leases
        if leases is None:
            raise DeviceLostError("the device is closed")
        uploads = [Upload.from_memory([blobs[name]], bytes.fromhex(name)) for name in trial.blobs]
        request = JobRequest("trial", trial.to_json(), trial.timeout, uploads)
        try:
            result = Result.from_json(_run_job_with_retries(leases, request, deadline, pinned)[0])
        except BoardLostError as error:
            return Result("crashed", str(error))
        except JobRejectedError as error:
            raise DeviceLostError(str(error)) from None
        return replace(result, error=sanitize_text(result.error))

    def load(
        self,
        library: Library | PathLike,
        threads: int | None = None,
        cores: Iterable[int] | None = None,
    ) -> RemoteModel:
        """Load `library`, a `Library` or a path, on a board that is leased until the model closes.

        Models that are open at the same time share the board, so their times are comparable.
        """
        self._ensure_connection()
        file, description = open_library_source(library)
        board = self._boards[0]
        if description["architecture"] != board.architecture:
            file.close()
            raise UserError(
                f"the library was built for {description['architecture']}, but the boards under "
                f"the key {self.key!r} are {board.architecture}: compile the model for "
                f'"{board.target}"'
            )
        model_id = next(self._model_ids)
        self._models[model_id] = has_state(description)
        return RemoteModel(
            file,
            description,
            threads,
            cores,
            self._timeout,
            run_job=self._run_model_job,
            get_model_ids=lambda: {"model": model_id, "open": sorted(self._models)},
            release=lambda: self._release_model(model_id),
        )

    def close(self) -> None:
        with self._lock:
            leases, self._leases = self._leases, None
        if leases:
            leases.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Remote({self.tracker!r}, key={self.key!r})"

    def _ensure_connection(self) -> LeaseManager:
        with self._lock:
            if self._leases is None or self._leases.has_failed:
                self.close()
                connection = Connection(self.tracker, CLIENT, self._certificate)
                try:
                    listing = connection.list_boards(self.key)
                    connection.set_lease_seconds(listing.lease_seconds)
                except BaseException:
                    connection.close()
                    raise
                self._boards = list(listing.boards)
                self._leases = LeaseManager(connection, self._boards, self._wait_timeout)
                weakref.finalize(self, self._leases.end_session)
            return self._leases

    def _get_hardware(self) -> Hardware:
        cores = min(board.cores for board in self._boards)
        return Hardware(str(replace(Target.parse(self._boards[0].target), cores=cores)), cores)

    def _run_model_job(self, request: JobRequest) -> tuple[str, bytearray]:
        return _run_job_with_retries(
            self._ensure_connection(),
            replace(request, keeps_lease=any(list(self._models.values()))),
            time.monotonic() + self._wait_timeout,
            True,
            self._wait_timeout,
        )

    def _release_model(self, model_id: int) -> None:
        self._models.pop(model_id, None)
        if not self._models and (leases := self._leases):
            leases.unpin_lease()


def _run_job_with_retries(
    leases: LeaseManager,
    request: JobRequest,
    deadline: float,
    pinned: bool,
    retry_timeout: float = 0.0,
) -> tuple[str, bytearray]:
    """Run `request`, retrying after an outage.

    Each retry extends `deadline` to at least `retry_timeout` seconds after the retry.
    """
    lost_board_count = 0
    while True:
        try:
            with leases.borrow_lease(deadline, pinned) as lease:
                return lease.run_job(request)
        except BoardLostError as error:
            lost_board_count += 1
            if lost_board_count == MAX_BOARDS_LOST:
                raise BoardLostError(
                    f"a board disconnected or stopped responding in each of {lost_board_count} "
                    f"attempts to run this job: {error}"
                ) from None
        except OutageError:
            pass
        deadline = max(deadline, time.monotonic() + retry_timeout)


def _resolve_timeout(name: str, argument: object, variable: str, default: float) -> float:
    """Return the timeout from `argument`, else the environment `variable`, else `default`."""
    value = argument
    if argument is None:
        name, value = variable, os.environ.get(variable) or default
    try:
        if isinstance(value, Real | str) and 0 < float(value) <= MAX_JOB_SECONDS:
            return float(value)
    except ValueError:
        pass
    raise UserError(
        f"{name} must be a number of seconds above 0, up to {MAX_JOB_SECONDS:.0f}, not {value!r}"
    )

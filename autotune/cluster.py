"""Compile candidates on a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import schedules
import tir
from loopwright_runtime import UserError
from relay_like.tuning import compute_source_fingerprint

CONNECT_TIMEOUT_SECONDS = 5.0
WORKER_TIMEOUT_SECONDS = 30.0


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """Yield an executor for `tune` on the Dask scheduler at `address`.

    The cluster's workers must have loopwright installed.
    """
    try:
        import distributed
    except ImportError:
        raise UserError(
            'compiling on Dask needs the dask extra: run `pip install ".[dask]"` in '
            "loopwright's source directory"
        ) from None
    dask: Any = distributed
    if not address.strip():  # otherwise Dask would start a local cluster
        raise UserError("the Dask scheduler's address is empty: write tcp://HOST:8786")
    try:
        client = dask.Client(address.strip(), timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"cannot reach the Dask scheduler at {address!r} ({error}): check the address, and "
            "that `dask scheduler` is running on that host"
        ) from None
    with client:
        _check_workers(client, address)
        yield client.get_executor(pure=False)


def _check_workers(client: Any, address: str) -> None:
    """Raise UserError unless `client` has workers, all with this version of the compiler.

    A worker with another version would fail every job or generate different code.
    """
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise UserError(
            f"the Dask scheduler at {address!r} has no workers: start a worker with `dask worker`"
        ) from None
    try:
        digests = client.run(compute_compiler_digest)
    except Exception as error:
        raise UserError(
            f"a Dask worker cannot run loopwright ({error}): install loopwright on every worker"
        ) from None
    if mismatched_workers := sorted(
        name for name, digest in digests.items() if digest != compute_compiler_digest()
    ):
        raise UserError(
            f"the Dask workers {', '.join(mismatched_workers)} have a different loopwright "
            "version: install the client's version on each worker"
        )


def compute_compiler_digest() -> str:
    """Return a hash of the source code that compiles a candidate."""
    return compute_source_fingerprint(Path(schedules.__path__[0]), Path(tir.__path__[0]))

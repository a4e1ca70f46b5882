"""Options for remote execution: a tracker's boards, or a Dask cluster."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from loopwright_runtime import UserError

if TYPE_CHECKING:
    from autotune import Remote

Tracker = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="The tracker [LOOPWRIGHT_TRACKER, or this machine's]."),
]
Key = Annotated[
    str | None, Option("--key", metavar="KEY", help="Use the tracker's boards under this key.")
]
Dask = Annotated[
    str | None, Option(metavar="ADDRESS", help="Compile on this Dask scheduler's workers.")
]


@dataclass(frozen=True)
class RemoteOptions:
    """Options that select remote boards. If `key` is not set, the model runs locally."""

    tracker: Tracker = None
    key: Key = None


def resolve_tracker_address(option: str | None) -> str:
    from loopwright_runtime.wire.address import DEFAULT_ADDRESS

    return (os.environ.get("LOOPWRIGHT_TRACKER") or DEFAULT_ADDRESS) if option is None else option


@contextmanager
def connect_remote(options: RemoteOptions) -> Iterator[Remote | None]:
    """Yield a validated connection to the boards that `options` selects.

    Yield None if the model runs locally.
    """
    if options.key is None and options.tracker is None:
        yield None
        return
    from autotune.rpc.client.listing import list_boards
    from autotune.rpc.client.remote import Remote

    address = resolve_tracker_address(options.tracker)
    if options.key is None:
        keys = ", ".join(sorted({repr(board.key) for board in list_boards(address).boards}))
        raise UserError(
            f"--tracker needs --key to select boards. Registered keys: {keys or 'none'}"
        )
    with Remote(address, options.key) as remote:
        remote.open()
        yield remote


def open_executor(dask_address: str | None) -> AbstractContextManager[Executor | None]:
    """Return an executor for the cluster at `dask_address`, or None for local processes."""
    if dask_address is None:
        return nullcontext()
    from autotune.cluster import dask_executor

    return dask_executor(dask_address)

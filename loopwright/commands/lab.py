"""`loopwright tracker`, `certificate` and `boards`: commands that manage remote boards."""

import logging
from typing import Annotated, Any

from typer import Option

from loopwright import terminal
from loopwright.options import Json
from loopwright.options.remote import Tracker, resolve_tracker_address
from loopwright.terminal import format_count
from loopwright_runtime.wire.address import DEFAULT_ADDRESS, Address
from loopwright_runtime.wire.calls import LEASE_SECONDS
from loopwright_runtime.wire.credentials import BOARD, CLIENT

Listen = Annotated[
    str, Option(metavar="HOST:PORT", help="A non-loopback address needs a certificate.")
]
LeaseSeconds = Annotated[
    float, Option(metavar="S", help="Timeout for an unresponsive client or board.")
]
Replace = Annotated[bool, Option("--replace", help="Replace the existing certificate.")]


def tracker(
    listen: Listen = DEFAULT_ADDRESS,
    lease_seconds: LeaseSeconds = LEASE_SECONDS,
    json: Json = False,
) -> None:
    """Run the tracker, which leases boards to clients, until interrupted."""
    from autotune.rpc.tracker.server import run_tracker

    def print_address(address: Address, tls: bool) -> None:
        if json:
            tokens = {role.name: str(role.source) for role in (CLIENT, BOARD)}
            terminal.print_json({"address": str(address), "tls": tls, "tokens_in": tokens})
            return
        terminal.print_line(f"listening on {address}" + (" with TLS" if tls else ""))
        for role in (CLIENT, BOARD):
            terminal.print_line(f"the {role.name} token is in {role.source}")

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    run_tracker(listen, lease_seconds, print_address)


def certificate(replace: Replace = False, json: Json = False) -> None:
    """Create the TLS certificate that a tracker needs on a non-loopback address."""
    from autotune.rpc.tracker.secrets import make_certificate

    path = make_certificate(replace)
    if json:
        terminal.print_json({"certificate": str(path)})
        return
    terminal.print_line(f"wrote {path}, and its private key beside it")
    terminal.print_line(f"Copy {path.name} to ~/.config/loopwright/ on each board and client.")
    terminal.print_line("The tracker uses TLS from its next start.")


def boards(tracker: Tracker = None, json: Json = False) -> None:
    """List a tracker's boards and their lease holders."""
    from autotune.rpc.client.listing import list_boards

    listing = list_boards(resolve_tracker_address(tracker))
    entries: list[dict[str, Any]] = [
        {
            "key": board.key,
            "name": board.name,
            "target": board.target,
            "features": list(board.features),
            "cores": board.cores,
            "runtime_version": board.runtime_version,
            "holder": board.holder or None,
        }
        for board in sorted(listing.boards, key=lambda board: (board.key, board.name))
    ]
    waiting = {key: count for key, count in sorted(listing.waiting.items()) if count}
    if json:
        terminal.print_json({"boards": entries, "waiting": waiting})
    elif entries:
        headings = ("key", "board", "cores", "runtime", "used by", "target", "features")
        terminal.print_table(headings, map(_format_board_row, entries), numeric_columns=("cores",))
        for key, count in waiting.items():
            terminal.print_line(f"{format_count(count, 'client')} waiting for {key}")
    else:
        terminal.print_line(
            "no boards are registered: start a board agent with `python -m "
            "loopwright_runtime.board`"
        )


def _format_board_row(board: dict[str, Any]) -> tuple[str, ...]:
    return (
        board["key"],
        board["name"],
        str(board["cores"]),
        board["runtime_version"],
        board["holder"] or "free",
        board["target"],
        " ".join(board["features"]),
    )

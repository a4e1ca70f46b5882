"""The board agent's command line."""

import argparse
import logging
import os
import signal
import sys
from pathlib import Path

from loopwright_runtime.errors import UserError, check_integer
from loopwright_runtime.files import expand_path
from loopwright_runtime.sandbox import check_sandbox_support, list_runtime_paths

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m loopwright_runtime.board",
        description=(
            "Register this machine with a tracker, whose clients may then run code on it. The "
            "token is read from LOOPWRIGHT_BOARD_TOKEN, or else ~/.config/loopwright/board.token."
        ),
    )
    tracker = os.environ.get("LOOPWRIGHT_TRACKER") or None
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    add_argument = parser.add_argument
    add_argument("--tracker", default=tracker, required=not tracker, metavar="HOST:PORT")
    add_argument("--key", required=True, help="the name of a pool of identical boards")
    add_argument(
        "--target", default="", help='for a CPU that is not identified: "llvm -mcpu=neoverse-n1"'
    )
    add_argument(
        "--name", default="", help="what `loopwright boards` shows (default: the host name)"
    )
    add_argument(
        "--folder",
        default=f"{cache}/loopwright-board",
        help="upload directory (default: %(default)s)",
    )
    add_argument(
        "--disk-mb", type=int, default=4096, help="upload size limit (default: %(default)s)"
    )
    add_argument(
        "--no-sandbox",
        action="store_true",
        help="for a system without Landlock: let clients' code read all that this user can, "
        "including the board token and other clients' uploads",
    )
    return parser


def _check_sandbox(private_paths: dict[str, Path]) -> None:
    """Raise UserError if sandboxing is unsupported, or would expose one of `private_paths`.

    `private_paths` maps the name of a setting to a path that kernels must not read.
    """
    try:
        check_sandbox_support()
    except OSError as error:
        raise UserError(
            f"cannot sandbox clients' code on this system ({error.strerror}), so that code could "
            "read the board token and other clients' uploads. Use Linux 5.13 or later with "
            "Landlock and seccomp enabled, or pass --no-sandbox if you trust every client"
        ) from None
    for setting, path in private_paths.items():
        for readable in filter(path.resolve().is_relative_to, list_runtime_paths()):
            raise UserError(
                f"{str(path)!r} is inside {str(readable)!r}, which clients' code can read: "
                f"choose another directory with {setting}"
            )


def _handle_stop_signal(*_: object) -> None:
    """Raise KeyboardInterrupt for the first signal only, so later signals cannot abort cleanup."""
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    raise KeyboardInterrupt


def _run_agent(options: argparse.Namespace) -> None:
    # Imported here because importing them raises UserError if gRPC is missing.
    from loopwright_runtime.board.agent import Agent, describe_board
    from loopwright_runtime.board.store import Store
    from loopwright_runtime.board.worker import Worker
    from loopwright_runtime.wire.calls import Connection
    from loopwright_runtime.wire.credentials import BOARD

    board = describe_board(options.key, options.target, options.name)
    connection = Connection(options.tracker, BOARD)
    max_bytes = check_integer("--disk-mb", options.disk_mb, 1, 1 << 30) << 20
    upload_directory = Path(expand_path(options.folder)).absolute()
    if options.no_sandbox:
        logging.warning("--no-sandbox: clients' code can read the board token and all uploads")
    else:
        _check_sandbox({"--folder": upload_directory, "XDG_CONFIG_HOME": BOARD.file})
    store = Store(upload_directory, max_bytes)
    if store.directory_index and not options.name:
        board.name += f"-{store.directory_index}"
    if not (board.cpu or board.target) and board.architecture == "aarch64":
        logging.warning(
            "the CPU model is unknown, so code will be compiled for a generic CPU with the same "
            'features. Specify the CPU with --target, as in --target "llvm -mcpu=neoverse-n1"'
        )
    Agent(connection, board, store, Worker(use_sandbox=not options.no_sandbox)).serve_leases()


def main() -> int:
    options = _make_parser().parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        for signal_number in _STOP_SIGNALS:
            if (
                signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN
            ):  # nohup
                signal.signal(signal_number, _handle_stop_signal)
        _run_agent(options)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    return 0


if __name__ == "__main__":
    sys.exit(main())

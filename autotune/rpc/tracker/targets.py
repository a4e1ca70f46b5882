"""Derive a board's compilation target from its registration."""

from dataclasses import replace

from loopwright_runtime import UserError
from loopwright_runtime.board.identity import identify_host_cpu
from loopwright_runtime.cpu import FEATURES
from loopwright_runtime.wire.wire_pb2 import Board
from tir.target import Target, get_triple
from tir.target.parser import detect_host_cpu


def resolve_board_target(board: Board) -> Target:
    """Return the validated --target of `board`, or else its detected CPU and reported features."""
    if board.architecture not in FEATURES:
        raise UserError(
            f"the board's architecture is {board.architecture!r}, but loopwright requires a "
            "64-bit x86 or Arm system"
        )
    # On a board, "llvm" is the board's CPU and not this machine's.
    if board.target.strip() in ("", "llvm", "llvm -mcpu=native"):
        return _detect_board_target(board)
    target = Target.parse(board.target)
    if target.architecture != board.architecture:
        raise UserError(
            f"the board's --target is for {target.architecture}, but its architecture is "
            f"{board.architecture}: set -mcpu to the board's CPU"
        )
    if missing_features := sorted(set(target.features).difference(board.features)):
        raise UserError(
            f"the board's --target requires {', '.join(missing_features)}, which its CPU lacks: "
            "choose another -mcpu, or add "
            f"-mattr={','.join('-' + name for name in missing_features)}"
        )
    return replace(target, cores=None)


def _detect_board_target(board: Board) -> Target:
    # LLVM identifies more CPUs than the agent does, but can only detect this machine's.
    matches_host = board.cpu_id and board.cpu_id == identify_host_cpu()[0]
    cpu = board.cpu or (detect_host_cpu().cpu if matches_host else "generic")
    known_features = FEATURES[board.architecture]
    feature_flags = [f"+{name}" for name in known_features if name in board.features]
    feature_flags += [f"-{name}" for name in known_features if name not in board.features]
    options = {"mtriple": get_triple(board.architecture), "mcpu": cpu, "mattr": feature_flags}
    return Target.parse({"kind": "llvm", **options})

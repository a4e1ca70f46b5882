"""The passes over the kernel program, in execution order."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from relay_like.backend.passes.boundary_transposes import drop_transposes
from relay_like.backend.passes.coalesce_copies import coalesce_copies
from relay_like.backend.passes.fuse_layers import fuse_layers
from relay_like.backend.program.ir import Program
from tir import Target


class ProgramPass(NamedTuple):
    """A pass that is skipped if its command-line `name` or one of `requires` is disabled."""

    name: str
    run: Callable[[Program, Target, frozenset[str]], Program]
    requires: tuple[str, ...] = ()


PROGRAM_PASSES = (
    ProgramPass("chain", fuse_layers, requires=("fuse",)),
    ProgramPass("drop_transposes", drop_transposes),
    ProgramPass("write_in_place", coalesce_copies),
)


def run_program_passes(
    program: Program, target: Target, disabled: frozenset[str]
) -> Iterator[tuple[str, Program]]:
    """Run each pass that is not `disabled` on `program`, and yield its name and its result."""
    for name, run, requires in PROGRAM_PASSES:
        if disabled.isdisjoint((name, *requires)):
            program = run(program, target, disabled)
            yield name, program

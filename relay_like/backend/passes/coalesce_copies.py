"""Update tensors in place, by merging the two buffers of a copy if their live ranges are disjoint.

Lowering is functional. A slice update first copies its operand, and a loop or a state receives its
next value in a second buffer. Those copies are marked `is_coalescible`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from relay_like.backend.program.ir import Program
from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.backend.program.steps import (
    Loop,
    Step,
    get_accesses,
    get_blocks,
    map_locations,
    rewrite_steps,
)
from tir import Target


def coalesce_copies(program: Program, target: Target, disabled: frozenset[str]) -> Program:
    """Return `program` without the copies whose buffers can be merged.

    This must be the last pass that moves accesses, because merged buffers are written repeatedly.
    """
    copies = [kernel for kernel in program.kernels if kernel.is_coalescible]
    if not copies:
        return program
    coalescer = _Coalescer(program)
    for copy in copies:
        coalescer.coalesce_copy(copy)

    def rename_buffer(location: Location) -> Location:
        return Location(coalescer.find_buffer(location.buffer), location.layout)

    def rewrite_step(step: Step) -> Step | None:
        step = map_locations(step, rename_buffer)
        is_redundant = isinstance(step, Kernel) and step.is_copy and step.inputs == step.outputs
        return None if is_redundant else step

    states = (replace(x, next_buffer=coalescer.find_buffer(x.next_buffer)) for x in program.states)
    return replace(program, steps=rewrite_steps(program.steps, rewrite_step), states=tuple(states))


class _Coalescer:
    """Tracks merged buffers, and their accesses by position in a preorder walk of the steps."""

    def __init__(self, program: Program) -> None:
        self._parents: dict[Buffer, Buffer] = {}
        self._steps: list[Step] = []
        self._positions: dict[Step, int] = {}
        self._ancestors: dict[Step, tuple[Step, ...]] = {}
        self._accesses: defaultdict[Buffer, list[int]] = defaultdict(list)
        self._next_buffers = {x.buffer: x.next_buffer for x in program.states}
        self._record_steps(program.steps, ())

    def _record_steps(self, steps: Sequence[Step], ancestors: tuple[Step, ...]) -> None:
        for step in steps:
            self._positions[step], self._ancestors[step] = len(self._steps), ancestors
            for location in get_accesses(step):
                self._accesses[location.buffer].append(len(self._steps))
            self._steps.append(step)
            for block in get_blocks(step):
                self._record_steps(block, (*ancestors, step))

    def find_buffer(self, buffer: Buffer) -> Buffer:
        while buffer in self._parents:
            buffer = self._parents[buffer]
        return buffer

    def coalesce_copy(self, copy: Kernel) -> None:
        source, destination = (self.find_buffer(x.buffer) for x in copy.arguments)
        if source is destination or not _has_equal_layouts(copy):
            return
        if min(self._accesses[destination]) < self._positions[copy]:
            is_safe = self._can_write_carried_value(copy, source, destination)
        else:
            is_safe = self._can_donate_source(copy, source, destination)
        if is_safe:
            old, new = (source, destination) if source.space == "arena" else (destination, source)
            self._parents[old] = new
            self._accesses[new] += self._accesses.pop(old)

    def _can_donate_source(self, copy: Kernel, source: Buffer, destination: Buffer) -> bool:
        """Return whether `source` is dead after `copy`, which first writes `destination`."""
        ancestors, accesses = self._ancestors[copy], self._accesses[source]
        if max(accesses) > self._positions[copy]:
            return False
        if source.space == "state":  # A failed run restores only updates outside control flow.
            next_buffer = self.find_buffer(self._next_buffers[source])
            is_compatible = destination.space == "arena" or destination is next_buffer
            return is_compatible and next_buffer is not source and not ancestors
        loops = (step for step in ancestors if isinstance(step, Loop))
        return source.space == "arena" and all(self._positions[x] < min(accesses) for x in loops)

    def _can_write_carried_value(self, copy: Kernel, next_value: Buffer, carried: Buffer) -> bool:
        """Return whether a loop has read `carried` before it first writes `next_value`."""
        ancestors = self._ancestors[copy]
        if not (ancestors and isinstance(ancestors[-1], Loop) and next_value.space == "arena"):
            return False
        writer = self._steps[min(self._accesses[next_value])]
        if self._ancestors[writer][: len(ancestors)] != ancestors:
            return False
        # A write inside nested control flow conflicts with every read in that construct.
        first_write = self._positions[(*self._ancestors[writer], writer)[len(ancestors)]]
        is_self_copy = (
            isinstance(writer, Kernel)
            and writer.is_coalescible
            and self._ancestors[writer] == ancestors
            and _has_equal_layouts(writer)
        )
        conflicts = range(first_write + is_self_copy, self._positions[copy])
        return not any(position in conflicts for position in self._accesses[carried])


def _has_equal_layouts(copy: Kernel) -> bool:
    source, destination = copy.arguments
    return (source.layout, source.buffer.size) == (destination.layout, destination.buffer.size)

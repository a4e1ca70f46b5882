"""The scheduling primitives that transform one loop nest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from tir.ir import sizes
from tir.ir.sizes import Size, SymbolicSize
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop, Mark, Nest, Split, Tail, fused


def _replace_loops(nest: Nest, old_loops: Sequence[Loop], new_loops: Sequence[Loop]) -> Nest:
    """Replace the adjacent `old_loops` of `nest` with `new_loops`."""
    start = nest.position[old_loops[0]]
    order = (*nest.order[:start], *new_loops, *nest.order[start + len(old_loops) :])
    return replace(
        nest,
        order=order,
        reduction_loops=nest.reduction_loops.union(
            new_loops if old_loops[0] in nest.reduction_loops else ()
        ),
    )


def split(nest: Nest, loop: Loop, factor: Size, tail: Tail) -> Nest:
    """Split `loop` into an outer loop and an inner loop of `factor` iterations."""
    if not isinstance(factor, int | SymbolicSize) or sizes.get_min(factor) < 1:
        raise ScheduleError(f"factor must be a positive int or size, got {factor!r}")
    factor = sizes.to_size(factor)
    if isinstance(factor, SymbolicSize) and (tail != "guard" or loop.definition):
        raise ScheduleError(
            f"the run-time factor {factor} requires tail='guard' and a loop outside an update"
        )
    if tail not in get_args(Tail):
        raise ScheduleError(f"tail must be one of {', '.join(get_args(Tail))}, got {tail!r}")
    nest = _replace_loops(nest, [loop], [loop.outer, loop.inner])
    return replace(nest, splits={**nest.splits, loop: Split(loop, factor, tail)})


def fuse(nest: Nest, loops: Sequence[Loop]) -> Nest:
    """Fuse the adjacent `loops` of `nest` into one loop."""
    start = nest.position[loops[0]]
    if nest.order[start : start + len(loops)] != tuple(loops):
        raise ScheduleError(f"{list(loops)} must be adjacent, outermost first", nest, loops)
    if len({loop in nest.reduction_loops for loop in loops}) > 1:
        raise ScheduleError(f"{list(loops)} mixes reduction and spatial loops", nest, loops)
    if len(loops) == 1:
        return nest
    nest = _replace_loops(nest, loops, [fused(*loops)])
    return replace(nest, fusions={**nest.fusions, fused(*loops): tuple(loops)})


def reorder(nest: Nest, loops: Sequence[Loop]) -> Nest:
    """Permute `loops` into the given order, among the levels that they occupy in `nest`."""
    reordered = iter(loops)
    return replace(
        nest, order=tuple(next(reordered) if loop in loops else loop for loop in nest.order)
    )


def mark_loops(nest: Nest, loops: Sequence[Loop], kind: Mark) -> Nest:
    """Annotate each of `loops` with `kind`. A loop can have only one annotation."""
    for loop in loops:
        if nest.marks.get(loop, kind) != kind:
            raise ScheduleError(f"{loop} is already marked {nest.marks[loop]}", nest, [loop])
    return replace(nest, marks={**nest.marks, **dict.fromkeys(loops, kind)})


def rfactor(nest: Nest, loops: Sequence[Loop]) -> Nest:
    """Give each iteration of the reduction loops `loops` a separate partial result."""
    if spatial_loops := [loop for loop in loops if loop not in nest.reduction_loops]:
        raise ScheduleError(f"{spatial_loops[0]} is not a reduction loop", nest, spatial_loops)
    return replace(nest, rfactor_loops=nest.rfactor_loops.union(loops))

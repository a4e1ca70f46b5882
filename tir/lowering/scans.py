"""Build the nest of a long scan, which carries its running value in float64."""

import math
from collections.abc import Callable

from tir.analysis.scans import Scan
from tir.ir import index, scalar
from tir.ir.expr import Expr
from tir.loop_ir.stmt import Block, Buffer, Store, make_allocate, make_branch
from tir.lowering.iteration import IterationState
from tir.lowering.reductions.nest import BodyBuilder, LoopBuilder
from tir.lowering.scope import Scope


def build_scan(
    scan: Scan,
    build_loops: LoopBuilder,
    make_store_builder: Callable[[Expr], BodyBuilder],
    state: IterationState,
    scope: Scope,
) -> Block:
    """Build the nest of `scan`, with one carry element per concurrent scan along `scan.axis`."""
    nest = state.nest
    (scanned,) = (loop for loop, axis in nest.axes.items() if axis is scan.axis)
    position = min(nest.position[leaf] for leaf in nest.find_leaves(scanned))
    outer, inner = nest.order[:position], nest.order[position:]
    axes = [
        axis
        for loop, axis in nest.axes.items()
        if loop != scanned and not nest.find_leaves(loop).isdisjoint(inner)
    ]
    sizes = [axis.hi + 1 for axis in axes]
    carry = Buffer(f"{state.prefix}.carry", "float64", math.prod(sizes), "local")
    offset = index.compute_offset(axes, index.compute_dense_strides(sizes))
    first, term = (scalar.cast(value, "float64") for value in (scan.previous, scan.term))
    running = scalar.apply(scan.combine, carry.make_load(offset), term)
    build_store = make_store_builder(scalar.cast(carry.make_load(offset), "float32"))

    def build_step(state: IterationState, scope: Scope) -> Block:
        values = state.get_axis_values()
        is_first, at, initial, updated = (
            scope.lower_expression(x, values)
            for x in (index.equal(scan.axis, 0), offset, first, running)
        )
        step = (*make_branch(is_first, (Store(carry, at, initial),)), Store(carry, at, updated))
        return (*make_branch(state.build_guard(), step), *build_store(state, scope))

    def build_inner_loops(state: IterationState, scope: Scope) -> Block:
        return make_allocate([carry], build_loops(inner, state, scope, build_step, True))

    return build_loops(outer, state, scope, build_inner_loops, True)

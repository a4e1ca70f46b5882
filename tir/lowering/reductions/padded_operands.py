"""Keep a cached operand of a padded register tile in registers.

The padding rows of such a tile repeat the last row, so with a run-time extent they would index the
cache by a variable. Instead, the cache also includes the padding rows, and its copy repeats the
last row.
"""

from dataclasses import replace

from tir.ir import index, scalar
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.stage import Stage, find_reduction, get_tensor, is_read_of
from tir.lowering.intervals import compute_interval
from tir.lowering.iteration import IterationState
from tir.lowering.scope import Scope
from tir.scheduling.loops import Loop
from tir.scheduling.stage_schedule import Plans, find_consumers


def pad_operand_box(
    plans: Plans, stage: Stage, loop: Loop, state: IterationState, scope: Scope
) -> Scope:
    """Return `scope` with the box of `stage`, computed at `loop`, extended by the padding rows."""
    nest, plan = state.nest, plans[stage]
    if not nest.padded_splits or nest.position[loop] < nest.register_level or nest.mask is not None:
        return scope
    reads = [x for x in plans[loop.stage].reads[loop.definition] if is_read_of(x, stage)]
    is_copy = not plan.updates and find_reduction(plan.body) is None and plan.store is None
    if not is_copy or len(reads) != 1 or find_consumers(plans, stage) != [loop.stage]:
        return scope
    innermost_state = state.open_all_loops()
    clamped = innermost_state.get_axis_values()
    unclamped = replace(innermost_state, clamps_padding=False).get_axis_values()
    padded_axes = {axis for axis in clamped if clamped[axis] is not unclamped[axis]}
    ranges = innermost_state.get_variable_ranges(x for x in nest.order if x not in state.opened)
    box, limits = list(scope.boxes[stage]), {}
    for dimension, position in enumerate(reads[0].args):
        if padded_axes.isdisjoint(position.free_variables):
            continue
        if position not in padded_axes or not index.is_within(position, stage.shape[dimension]):
            return scope
        interval = compute_interval(unclamped[position], ranges)
        if not (interval.is_safe and interval.extent.is_const and clamped[position].is_symbolic):
            return scope
        limits[stage.axes[dimension]], box[dimension] = box[dimension].hi, interval
    if not limits:
        return scope
    return replace(
        scope,
        boxes={**scope.boxes, stage: tuple(box)},
        padding_limits={**scope.padding_limits, stage: limits},
    )


def clamp_axis_values(stage: Stage, values: dict[Expr, Expr], scope: Scope) -> dict[Expr, Expr]:
    """Clamp the axis `values` of `stage`, so that its padding rows repeat the last valid row."""
    limits = scope.padding_limits.get(stage, {})
    return values | {axis: index.minimum(values[axis], limit) for axis, limit in limits.items()}


def lower_padded_reads(term: Expr, state: IterationState, scope: Scope) -> Expr:
    """Return `term` with each read of a stage that has padding rows replaced by a load."""
    if not scope.padding_limits:
        return term
    values = replace(state, clamps_padding=False).get_axis_values()

    def lower_read(expr: Expr) -> Expr:
        is_padded = expr.op is Op.READ and get_tensor(expr) in scope.padding_limits
        return scope.lower_expression(expr, values) if is_padded else expr

    return scalar.rewrite_expression(term, lower_read)

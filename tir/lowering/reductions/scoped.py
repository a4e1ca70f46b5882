"""Build a reduction in a scope that is not addressable, where the stage is its own accumulator."""

from dataclasses import replace

from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.stage import Stage, find_reduction, get_reduction_identity
from tir.loop_ir.stmt import Block, Store, make_branch
from tir.lowering.iteration import IterationState
from tir.lowering.reductions.nest import BodyBuilder, LoopBuilder
from tir.lowering.scope import Scope
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Tensorization
from tir.scheduling.stage_schedule import Plan


def build_scoped_reduction(
    stage: Stage, plan: Plan, build_loops: LoopBuilder, state: IterationState, scope: Scope
) -> Block:
    """Build the nest of `stage`: a reduction, which may start from the buffer that it reuses."""
    nest, reduction = state.nest, find_reduction(plan.body)
    assert reduction is not None
    resumes = (
        plan.reused is not None
        and plan.body.op is reduction.combiner
        and set(plan.body.args) == {reduction, plan.reused[stage.axes]}
    )
    if nest.tile or nest.rfactor_loops or not (resumes or plan.body is reduction):
        raise ScheduleError(
            f"{plan.name} accumulates in a scope that is not addressable, so it cannot have an "
            "epilogue, cache_write or rfactor: define the epilogue as a separate stage"
        )

    def make_store_builder(value: Expr, combine: Op | None) -> BodyBuilder:
        def build_store(state: IterationState, scope: Scope) -> Block:
            values, storage = state.get_axis_values(), scope.storage[stage]
            offset = scope.lower_expression(storage.compute_offset(stage.axes), values)
            store = Store(
                storage.buffer, offset, scope.lower_expression(value, values), combine=combine
            )
            return make_branch(state.build_guard(), (store,))

        return build_store

    def build_accumulation(state: IterationState, scope: Scope) -> Block:
        loops = nest.order[nest.accumulator_level :]
        update = make_store_builder(reduction.args[0], reduction.combiner)
        updates = build_loops(loops, state, scope, update, True)
        if resumes:
            return updates
        spatial_loops = [loop for loop in loops if loop not in nest.reduction_loops]
        if nest.tensorization is not None and (reset := nest.tensorization.intrinsic.reset):
            reset_loops = tuple(x for x in nest.tensorized_loops if x in spatial_loops)
            state = replace(
                state, nest=replace(nest, tensorization=Tensorization(reset_loops, reset))
            )
        identity = get_reduction_identity(reduction.combiner, reduction.dtype)
        initialize = make_store_builder(identity, None)
        return build_loops(spatial_loops, state, scope, initialize, False) + updates

    outer_loops = nest.order[: nest.accumulator_level]
    return build_loops(outer_loops, state, scope, build_accumulation, True)

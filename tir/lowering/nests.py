"""Build the loop nest that a schedule describes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tir.analysis.scans import forward_initial_values, match_long_scan
from tir.ir import index, scalar
from tir.ir.expr import Expr
from tir.ir.stage import Stage, Tensor, make_bounds_check
from tir.loop_ir.stmt import Block, For, Store, make_allocate, make_branch
from tir.lowering import bounds
from tir.lowering.intervals import Interval
from tir.lowering.intrinsic_calls import build_intrinsic_call
from tir.lowering.iteration import IterationState
from tir.lowering.prefetch import build_prefetches
from tir.lowering.reductions.nest import BodyBuilder, ReductionBuilder
from tir.lowering.reductions.padded_operands import clamp_axis_values, pad_operand_box
from tir.lowering.reductions.scoped import build_scoped_reduction
from tir.lowering.reductions.skip_zeros import build_set_bit_loops
from tir.lowering.scans import build_scan
from tir.lowering.scope import Scope, Storage
from tir.lowering.update_guards import guard_inner_loops
from tir.scheduling.errors import ScheduleError
from tir.scheduling.legality import find_demand_condition
from tir.scheduling.loops import Loop
from tir.scheduling.stage_schedule import Plans, iterate_enclosing_loops


def build_nests(
    plans: Plans, stages: Sequence[Stage], arguments: Mapping[Tensor, Storage]
) -> Block:
    """Return the nests of the topologically sorted `stages`, given the storage of `arguments`."""
    scope = Scope(arguments, {stage: bounds.get_full_box(stage) for stage in stages})
    return _NestBuilder(plans, stages).build_stages(
        [s for s in stages if plans[s].at is None], scope, lambda _: ()
    )


class _NestBuilder:
    def __init__(self, plans: Plans, stages: Sequence[Stage]) -> None:
        self.plans = plans
        self.stages_by_loop: dict[Loop, list[Stage]] = {}
        for stage in stages:
            for loop in iterate_enclosing_loops(plans, plans[stage].at):
                self.stages_by_loop.setdefault(loop, []).append(stage)

    def build_stages(
        self, stages: Sequence[Stage], scope: Scope, build_rest: Callable[[Scope], Block]
    ) -> Block:
        """Build `stages` in order, then call `build_rest`, allocating any missing buffers."""
        buffers = []
        block: Block = ()
        for stage in stages:
            if (reused := self.plans[stage].reused) is not None:
                scope = scope.bind_storage(stage, scope.storage[reused])
            elif stage not in scope.storage:
                scope = scope.bind_storage(stage, self._allocate_storage(stage, scope.boxes[stage]))
                buffers.append(scope.storage[stage].buffer)
            block += self._build_stage(stage, scope)
        return make_allocate(buffers, (*block, *build_rest(scope)))

    def _allocate_storage(
        self, stage: Stage, box: bounds.Box, ring_axis: int | None = None
    ) -> Storage:
        plan = self.plans[stage]
        storage = Storage.from_layout(plan.name, stage.dtype, "local", plan.layout, box, ring_axis)
        if plan.scope is None:
            return storage
        copy_count = 2 if plan.is_double_buffered else 1
        buffer = replace(storage.buffer, scope=plan.scope, copy_count=copy_count)
        return replace(storage, buffer=buffer)

    def _build_stage(self, stage: Stage, scope: Scope) -> Block:
        plan, box = self.plans[stage], scope.boxes[stage]
        if not stage.size:
            return ()
        # The same axis names denote different axes in this stage.
        scope = replace(scope, known_conditions={})
        block: Block = ()
        scans = [match_long_scan(stage, update) for update in plan.updates]
        initial_box = box
        is_detached = all(
            self.plans[x].at is None
            for x in plan.producers
            if isinstance(x, Stage) and x in self.plans
        )
        if (
            is_detached
            and scans
            and scans[0]
            and (forwarded := forward_initial_values(stage, plan.body, plan.updates[0], scans[0]))
        ):
            dimension, scans[0] = forwarded
            initial_box = (
                *box[:dimension],
                Interval.from_extent(index.const(1)),
                *box[dimension + 1 :],
            )
        for definition, nest in enumerate(plan.nests):
            prefix = f"{plan.name}.update{definition}" if definition else plan.name
            bounds.check_trimmed_ranges(nest, stage, box)
            ranges = bounds.get_axis_ranges(nest, stage, box if definition else initial_box)
            state = IterationState(nest, prefix, ranges)
            memory = scope.storage[stage].buffer.scope
            if nest.reduction_loops and memory is not None and not memory.is_addressable:
                block += build_scoped_reduction(stage, plan, self._build_loops, state, scope)
            elif nest.reduction_loops:
                outer_loops = nest.order[: nest.accumulator_level]
                reduction = ReductionBuilder(
                    plan, self._build_loops, partial(self._make_store_builder, stage, 0)
                )
                block += self._build_loops(outer_loops, state, scope, reduction.build_nest)
            elif definition and (scan := scans[definition - 1]):
                assignment = partial(self._make_store_builder, stage, definition)
                block += build_scan(scan, self._build_loops, assignment, state, scope)
            else:
                block += self._build_loops(
                    nest.order, state, scope, self._make_store_builder(stage, definition)
                )
        return make_branch(
            scalar.make_conjunction(
                interval.extent > 0 for interval in box if not interval.is_safe
            ),
            block,
        )

    def _make_store_builder(
        self, stage: Stage, definition: int, body: Expr | None = None
    ) -> BodyBuilder:
        plan = self.plans[stage]
        update = plan.updates[definition - 1] if definition else None
        where, *indices, value = (
            update.expressions if update else (scalar.TRUE, *stage.axes, plan.body)
        )
        where &= make_bounds_check(indices, stage.shape)

        def build_store(state: IterationState, scope: Scope) -> Block:
            values, storage = state.get_axis_values(), scope.storage[stage]
            offset = scope.lower_expression(storage.compute_offset(indices), values)
            values = clamp_axis_values(stage, values, scope)
            store = Store(
                storage.buffer,
                offset,
                scope.lower_expression(value if body is None else body, values),
            )
            return make_branch(
                state.build_guard(), make_branch(scope.lower_expression(where, values), (store,))
            )

        return build_store

    def _build_loops(
        self,
        loops: Sequence[Loop],
        state: IterationState,
        scope: Scope,
        innermost: BodyBuilder,
        is_main: bool = True,
    ) -> Block:
        """Open `loops` around `innermost`, with attached stages and prefetches if `is_main`."""
        if not loops:
            return innermost(state, scope)
        loop, opened = loops[0], state.open_loop(loops[0])

        def build_body(state: IterationState) -> Block:
            if peeled := state.peel_tail():
                return make_branch(peeled[0], build_body(peeled[1]), build_body(peeled[2]))

            def build_rest(scope: Scope) -> Block:
                prefetches = [p for p in state.nest.prefetches if p.at == loop and is_main]
                plan = self.plans[loop.stage]
                hints = (
                    stmt for p in prefetches for stmt in build_prefetches(plan, p, state, scope)
                )
                inner_loops = self._build_loops(loops[1:], state, scope, innermost, is_main)
                return (*hints, *guard_inner_loops(self.plans, loop, state, scope, inner_loops))

            return (
                self._build_attached_stages(loop, state, scope, build_rest)
                if is_main
                else build_rest(scope)
            )

        variable, extent = opened.opened[loop]
        mark = state.nest.marks.get(loop) or "serial"
        if mark != "skip_zeros":
            kind = "serial" if mark == "parallel" and not is_main else mark
            block = (For(variable, extent, kind, build_body(opened)),)
            is_tensorized = tuple(loops) == state.nest.tensorized_loops
            return build_intrinsic_call(state.nest, block) if is_tensorized else block
        return build_set_bit_loops(self._build_loops, loop, state, scope, build_body)

    def _build_attached_stages(
        self, loop: Loop, state: IterationState, scope: Scope, build_rest: Callable[[Scope], Block]
    ) -> Block:
        """Allocate and compute the stages attached at `loop`, followed by `build_rest`."""
        inner = self.stages_by_loop.get(loop)
        if not inner:
            return build_rest(scope)
        attached = [stage for stage in inner if self.plans[stage].at == loop]
        new_regions = {
            stage: scope.windows[stage].new_region for stage in attached if stage in scope.windows
        }
        boxes = bounds.infer_bounds(self.plans, loop, state, inner, scope.boxes, new_regions)
        scope = replace(scope, boxes={**scope.boxes, **boxes})
        for stage in attached:
            scope = pad_operand_box(self.plans, stage, loop, state, scope)
        stored = [
            stage for stage in inner if self.plans[stage].store == loop and stage not in attached
        ]
        for stage in stored:
            scope = self._hoist_storage(stage, loop, state, scope)
        lazy = [stage for stage in attached if self.plans[stage].on_demand]
        eager = [stage for stage in attached if stage not in lazy]
        block = self.build_stages(
            eager, scope, lambda scope: self._build_on_demand_stages(lazy, state, scope, build_rest)
        )
        return make_allocate([scope.storage[stage].buffer for stage in stored], block)

    def _hoist_storage(
        self, stage: Stage, loop: Loop, state: IterationState, scope: Scope
    ) -> Scope:
        """Allocate `stage` at `loop`, as a ring buffer if its region slides in the next loop."""
        plan, nest = self.plans[stage], state.nest
        step = plan.at
        if step is not None and nest.position.get(step) == nest.position[loop] + 1:
            in_order = nest.marks.get(step, "unroll") == "unroll"
            if in_order and not plan.on_demand and not plan.updates:
                step_state = state.open_loop(step)
                boxes = bounds.infer_bounds(
                    self.plans, step, step_state, self.stages_by_loop[step], scope.boxes, {}
                )
                box = boxes[stage]
                if window := bounds.find_sliding_window(box, step_state.opened[step][0]):
                    scope = replace(scope, windows={**scope.windows, stage: window})
                    return scope.bind_storage(
                        stage, self._allocate_storage(stage, box, window.axis)
                    )
        return scope.bind_storage(stage, self._allocate_storage(stage, scope.boxes[stage]))

    def _build_on_demand_stages(
        self,
        stages: Sequence[Stage],
        state: IterationState,
        scope: Scope,
        build_rest: Callable[[Scope], Block],
    ) -> Block:
        """Branch on the condition of each of `stages`, specializing `build_rest` per branch."""
        if not stages:
            return build_rest(scope)
        condition, innermost_state = (
            find_demand_condition(self.plans, stages[0]),
            state.open_all_loops(),
        )
        test = scope.lower_expression(condition, innermost_state.get_axis_values())
        inner = [x for x in state.nest.order if x not in state.opened]
        if varying_loops := [
            x for x in inner if innermost_state.opened[x][0] in test.free_variables
        ]:
            reason = f"{condition} changes inside the loop that {stages[0].name} is computed at"
            raise ScheduleError(reason, state.nest, varying_loops)

        def build_remaining(scope: Scope) -> Block:
            return self._build_on_demand_stages(stages[1:], state, scope, build_rest)

        computed = self.build_stages(
            stages[:1], scope.assume_condition(condition, scalar.TRUE), build_remaining
        )
        return make_branch(
            state.build_guard(),
            make_branch(
                scalar.mark_unlikely(test),
                computed,
                build_remaining(scope.assume_condition(condition, scalar.FALSE)),
            ),
        )

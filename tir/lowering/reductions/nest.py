"""Build the reduction loops of a nest and their accumulators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tir.ir import index, scalar
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.stage import find_reduction, get_reduction_identity
from tir.loop_ir.stmt import Block, Buffer, Store, make_allocate, make_branch
from tir.lowering.iteration import IterationState
from tir.lowering.reductions.accumulator import Accumulator, Values
from tir.lowering.reductions.dot_sums import match_dot_sum
from tir.lowering.reductions.padded_operands import lower_padded_reads
from tir.lowering.reductions.summation import choose_blocking, choose_partial_dtype
from tir.lowering.scope import Scope
from tir.scheduling.loops import Loop
from tir.scheduling.stage_schedule import Plan, match_float16_term

BodyBuilder = Callable[[IterationState, Scope], Block]
# Opens loops around a BodyBuilder. The flag is True for the main nest, False for auxiliary nests.
LoopBuilder = Callable[[Sequence[Loop], IterationState, Scope, BodyBuilder, bool], Block]


@dataclass(frozen=True)
class ReductionBuilder:
    plan: Plan
    build_loops: LoopBuilder
    make_store_builder: Callable[[Expr], BodyBuilder]  # stores a value in the stage

    def build_nest(self, state: IterationState, scope: Scope) -> Block:
        """Build the loops from the outermost accumulator inward."""
        plan, nest = self.plan, state.nest
        if nest.register_level == nest.accumulator_level:
            return self._build_tile(None, state, scope)
        dtype = choose_partial_dtype(state, _get_reduction(plan.body))
        partial = Accumulator.from_position(
            state, nest.accumulator_level, f"{plan.name}.partial", dtype
        )
        panels = nest.order[nest.accumulator_level : nest.register_level]
        block = self.build_loops(
            panels, state, scope, lambda i, s: self._build_tile(partial, i, s), True
        )
        # With no terms there is no last panel, so nothing above would store the result.
        reduced = _get_reduction(plan.body)
        extents = [*(x.extent for x in reduced.args[1:]), *map(state.get_extent, nest.trimmed)]
        has_terms = scalar.make_conjunction(index.less(0, extent) for extent in extents)
        if has_terms is scalar.TRUE:
            return make_allocate([partial.buffer], block)
        identity = get_reduction_identity(reduced.combiner, reduced.dtype)
        body = scalar.rewrite_expression(plan.body, lambda x: identity if x is reduced else x)
        loops = [x for x in nest.order[nest.accumulator_level :] if x not in nest.reduction_loops]
        without_prefetches = replace(state, nest=replace(nest, prefetches=()))
        empty = self.build_loops(
            loops, without_prefetches, scope, self.make_store_builder(body), True
        )
        return make_branch(has_terms, make_allocate([partial.buffer], block), empty)

    def _build_tile(
        self, partial: Accumulator | None, state: IterationState, scope: Scope
    ) -> Block:
        """Reduce one panel, then store the final result or add the panel to `partial`."""
        plan, nest = self.plan, state.nest
        reduced = _get_reduction(plan.body)
        combiner, inner = reduced.combiner, nest.order[nest.register_level :]
        outer = _get_loop_values(state)
        term = match_float16_term(plan.body) if nest.is_float16_tile else reduced.args[0]
        assert term is not None
        result, initial = reduced, None
        if dot_sum := (None if partial else match_dot_sum(plan.body, nest)):
            term, result, initial = dot_sum.term, dot_sum.result, dot_sum.initial
        tile, buffers, steps = self._build_panel_sum("tile", term, partial, state, scope, initial)
        panels = [state.opened[loop] for loop in state.opened if loop in nest.reduction_loops]
        first = scalar.make_conjunction(index.equal(step, 0) for step, _ in panels)
        last = scalar.make_conjunction(index.equal(step, count - 1) for step, count in panels)

        def build_final_store(source: Accumulator) -> Block:
            def build_store(state: IterationState, scope: Scope) -> Block:
                total = scalar.cast(
                    source.combine_partial_results(combiner, _get_loop_values(state)), reduced.dtype
                )
                total = dot_sum.finish_total(total) if dot_sum else total
                body = scalar.rewrite_expression(
                    plan.body, lambda expr: total if expr is result else expr
                )
                return self.make_store_builder(body)(state, scope)

            return self.build_loops(
                [x for x in inner if x not in nest.reduction_loops],
                state,
                scope,
                build_store,
                False,
            )

        def build_flush(source: Accumulator) -> Block:
            if partial is None:
                return build_final_store(source)
            assigned, combined = (
                source.build_copy(source, partial, outer, op) for op in (None, combiner)
            )
            return make_branch(first, assigned, combined)

        if partial is not None and partial.buffer.dtype == tile.buffer.dtype:
            # Each panel starts from zero, so a long sum has the rounding error of a few short ones.
            resume = make_branch(first, (), tile.build_copy(partial, tile, outer, combiner))
            end = (
                *resume,
                *make_branch(last, build_final_store(tile), tile.build_copy(tile, partial, outer)),
            )
        else:
            end = (
                self._guard_overflow(tile, build_flush, state, scope)
                if nest.is_float16_tile
                else build_flush(tile)
            )
            end += () if partial is None else make_branch(last, build_final_store(partial))
        return make_allocate(buffers, (*steps, *end))

    def _build_panel_sum(
        self,
        name: str,
        term: Expr,
        partial: Accumulator | None,
        state: IterationState,
        scope: Scope,
        initial: Expr | None = None,
    ) -> tuple[Accumulator, list[Buffer], Block]:
        """Return the accumulator of one panel's sum of `term`, its buffers, and its statements.

        An integer sum starts at `initial`, if it is set.
        """
        nest, combiner = state.nest, _get_reduction(self.plan.body).combiner
        name, level, outer = (
            f"{self.plan.name}.{name}",
            nest.register_level,
            _get_loop_values(state),
        )
        tile = Accumulator.from_position(state, level, name, term.dtype, partial)
        identity = get_reduction_identity(combiner, term.dtype)

        def build_update(state: IterationState, scope: Scope) -> Block:
            value = lower_padded_reads(term, state, scope)
            value = scope.lower_expression(value, state.get_axis_values())
            store = Store(
                tile.buffer, tile.compute_offset(_get_loop_values(state)), value, combine=combiner
            )
            return make_branch(state.build_guard(padding=True), (store,))

        def build_initial_store(state: IterationState, scope: Scope) -> Block:
            assert initial is not None
            value = scope.lower_expression(initial, state.get_axis_values())
            store = Store(tile.buffer, tile.compute_offset(_get_loop_values(state)), value)
            return make_branch(state.build_guard(padding=True), (store,))

        if (blocking := choose_blocking(state, combiner, term)) is None:
            steps = self.build_loops(nest.order[level:], state, scope, build_update, True)
            if initial is not None:
                loops = [x for x in nest.order[level:] if x not in nest.reduction_loops]
                steps = (*self.build_loops(loops, state, scope, build_initial_store, False), *steps)
            return tile, [tile.buffer], (*tile.build_initialization(outer, identity), *steps)
        total = Accumulator.from_position(state, level, f"{name}.total", "float64", partial)
        block_level = nest.position[blocking.loop] + 1

        def build_block_update(state: IterationState, scope: Scope) -> Block:
            values = _get_loop_values(state)
            flush = (
                *tile.build_copy(tile, total, values, combiner),
                *tile.build_initialization(values, identity),
            )
            steps = self.build_loops(nest.order[block_level:], state, scope, build_update, True)
            return (*steps, *make_branch(blocking.is_block_end(state), flush))

        start = (
            *tile.build_initialization(outer, identity),
            *total.build_initialization(outer, get_reduction_identity(combiner, "float64")),
        )
        steps = self.build_loops(
            nest.order[level:block_level], state, scope, build_block_update, True
        )
        return total, [tile.buffer, total.buffer], (*start, *steps)

    def _guard_overflow(
        self,
        tile: Accumulator,
        build_flush: Callable[[Accumulator], Block],
        state: IterationState,
        scope: Scope,
    ) -> Block:
        """Flush the float16 `tile`, recomputing in float32 the elements that overflowed."""
        nest, outer = state.nest, _get_loop_values(state)
        lanes = {x: size for x, size in tile.sizes.items() if nest.marks.get(x) == "vectorize"}
        buffer = Buffer(f"{self.plan.name}.probe", "float16", math.prod(lanes.values()), "tile")
        probe = Accumulator(replace(nest, rfactor_loops=frozenset(lanes)), buffer, lanes)

        def build_probe_update(element: Values) -> Block:  # inf * 0 is NaN
            return (
                Store(
                    buffer,
                    probe.compute_offset(element),
                    tile.load_element(element) * 0.0,
                    combine=Op.ADD,
                ),
            )

        # The overflow path is rare, so it is not unrolled, to limit code size.
        marks = {loop: mark for loop, mark in nest.marks.items() if mark != "unroll"}
        rolled = replace(state, nest=replace(nest, marks=marks))
        term = _get_reduction(self.plan.body).args[0]
        float32_tile, buffers, steps = self._build_panel_sum("retry", term, None, rolled, scope)

        def build_finite_select(element: Values) -> Block:  # keeps elements independent
            original = scalar.cast(tile.load_element(element), float32_tile.buffer.dtype)
            value = scalar.where(
                scalar.apply(Op.ABS, original) < math.inf,
                original,
                float32_tile.load_element(element),
            )
            return (Store(float32_tile.buffer, float32_tile.compute_offset(element), value),)

        retry = make_allocate(
            buffers,
            (
                *steps,
                *tile.build_element_loops(outer, build_finite_select),
                *build_flush(float32_tile),
            ),
        )
        overflow_check = (
            *probe.build_initialization(outer, get_reduction_identity(Op.ADD, "float16")),
            *tile.build_element_loops(outer, build_probe_update),
        )
        is_finite = scalar.apply(Op.EQ, probe.combine_partial_results(Op.ADD, outer), 0.0)
        return make_allocate(
            [buffer], (*overflow_check, *make_branch(is_finite, build_flush(tile), retry))
        )


def _get_loop_values(state: IterationState) -> Values:
    return {loop: state.get_value(loop) for loop in state.opened}


def _get_reduction(body: Expr) -> Expr:
    reduced = find_reduction(body)
    assert reduced is not None
    return reduced

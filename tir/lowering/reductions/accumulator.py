"""The accumulator buffer of a reduction, with one element per iteration of its inner loops."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from itertools import product

from tir.ir import index, scalar
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Block, Buffer, For, LoopKind, Store
from tir.lowering.iteration import IterationState
from tir.lowering.transforms.vectorize import get_vector_width
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop, Nest

MAX_PARTIAL_RESULTS = 1024
Values = Mapping[Loop, Expr]


@dataclass(frozen=True)
class Accumulator:
    """A buffer indexed by loops instead of axes, which supports any split, fusion or tail."""

    nest: Nest
    buffer: Buffer
    sizes: Mapping[Loop, int]

    @staticmethod
    def from_position(
        state: IterationState,
        position: int,
        name: str,
        dtype: str,
        outer_accumulator: Accumulator | None = None,
    ) -> Accumulator:
        """Create the accumulator for the loops from index `position` inward."""
        nest, innermost_state = state.nest, state.open_all_loops()
        indexing_loops = [
            x
            for x in nest.order[position:]
            if x not in nest.reduction_loops or x in nest.rfactor_loops
        ]
        sizes = {loop: innermost_state.opened[loop][0].hi + 1 for loop in indexing_loops}
        if outer_accumulator is not None:  # a short last panel still combines all partial results
            sizes.update({loop: outer_accumulator.sizes[loop] for loop in nest.rfactor_loops})
        vector_loop = next(
            (loop for loop in indexing_loops if nest.marks.get(loop) == "vectorize"), None
        )
        if vector_loop is not None:
            sizes[vector_loop] = get_vector_width(sizes[vector_loop])
        # Padding lanes of an rfactor loop hold partial results, which a short vector must preserve.
        size = math.prod(sizes.values())
        buffer = Buffer(name, dtype, size, "local" if vector_loop in nest.rfactor_loops else "tile")
        return Accumulator(nest, buffer, sizes)

    def compute_offset(self, values: Values) -> Expr:
        strides = index.compute_dense_strides(list(self.sizes.values()))
        return index.compute_offset([values[loop] for loop in self.sizes], strides)

    def build_element_loops(
        self, values: Values, build_statement: Callable[[Values], Block]
    ) -> Block:
        """Call `build_statement` in loops over the dimensions that `values` does not fix.

        The loops keep the nest's vectorize and unroll annotations.
        """
        variables = {
            loop: index.make_variable(f"{self.buffer.name}.{loop.name}", size)
            for loop, size in self.sizes.items()
            if loop not in values
        }
        block = build_statement({**values, **variables})
        for loop in reversed(variables):
            mark = self.nest.marks.get(loop)
            kind: LoopKind = mark if mark in ("vectorize", "unroll") else "serial"
            block = (For(variables[loop], index.const(self.sizes[loop]), kind, block),)
        return block

    def load_element(self, values: Values) -> Expr:
        return self.buffer.make_load(self.compute_offset(values))

    def build_initialization(self, values: Values, value: Expr) -> Block:
        return self.build_element_loops(
            values, lambda element: (Store(self.buffer, self.compute_offset(element), value),)
        )

    def build_copy(
        self, source: Accumulator, target: Accumulator, values: Values, combine: Op | None = None
    ) -> Block:
        """Copy `source` to `target`, or merge with `combine`, over this accumulator's elements."""

        def build_store(element: Values) -> Block:
            value = scalar.cast(source.load_element(element), target.buffer.dtype)
            return (Store(target.buffer, target.compute_offset(element), value, combine=combine),)

        return self.build_element_loops(values, build_store)

    def combine_partial_results(self, kind: Op, values: Values) -> Expr:
        """Return the element at `values`, combining rfactor partial results with `kind`."""
        factored = [loop for loop in self.sizes if loop in self.nest.rfactor_loops]
        lanes = {
            loop: index.make_lane(self.sizes[loop])
            for loop in factored
            if self.nest.marks.get(loop) == "vectorize"
        }
        steps = {loop: range(self.sizes[loop]) for loop in factored if loop not in lanes}
        if (result_count := math.prod(map(len, steps.values()))) > MAX_PARTIAL_RESULTS:
            reason = (
                f"rfactor keeps at most {MAX_PARTIAL_RESULTS} partial results, but these loops "
                f"need {result_count}: split the loops first"
            )
            raise ScheduleError(reason, self.nest, factored)
        parts: Sequence[Expr] = [
            self.load_element(
                {**values, **lanes, **dict(zip(steps, map(index.const, element), strict=True))}
            )
            for element in product(*steps.values())
        ]
        total = fold(lambda a, b: scalar.apply(kind, a, b), parts)
        for lane in lanes.values():
            total = scalar.make_across(kind, total, lane)
        return total

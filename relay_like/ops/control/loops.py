"""A loop whose index is a symbol, so that slices at the index are views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

import tir
from loopwright_runtime import UserError
from relay_like.ir.expr import (
    Array,
    Expr,
    Function,
    TensorType,
    TupleType,
    Var,
    allocate_serial_number,
    check_operands,
    const,
    substitute_nodes,
    to_shape,
)
from relay_like.ops.control.bodies import (
    OPAQUE,
    BodyRunner,
    ControlOp,
    close_functions,
    find_free_sizes,
    project_results,
)
from relay_like.ops.control.branches import PREDICATE_TYPE
from relay_like.ops.control.random_state import derive_random_state, random_state
from relay_like.ops.control.run_time_sizes import define_size
from relay_like.ops.generators import size_tensor
from relay_like.ops.views import Slice
from tir import Size, sizes
from tir.ir.sizes import Bindings, Symbol

MAX_ITERATIONS = 2**48
ITERATION_COUNT_DESCRIPTION = "the iteration count of a loop"
ITERATION_COUNT_FIX = "raise max_dynamic_size"

LoopBody = Callable[[Size, tuple[Expr, ...]], tuple[Sequence[Expr], Sequence[Expr], Expr | None]]


@dataclass(frozen=True)
class While(ControlOp):
    """Runs its function for each value of `index` below `trip_count`, if that is not None.

    The first `carried_count` operands, parameters, outputs and results are the loop-carried values.
    With `has_predicate`, the loop runs only while the last of them is true. Each further output is
    stacked along a new leading axis of `stacked_extent`, whose unreached elements are undefined.
    """

    name = "while"

    index: Symbol = field(repr=False, metadata=OPAQUE)
    trip_count: Size | None
    carried_count: int
    has_predicate: bool
    stacked_extent: Size

    @property
    def body(self) -> Function:
        return self.functions[0]

    @property
    def bound_symbols(self) -> tuple[Symbol, ...]:
        return (self.index,)

    @property
    def attributes(self) -> dict[str, object]:
        return {"index": self.index.size} | super().attributes

    def infer_type(self, *args: TensorType) -> TensorType:
        carried, outputs = args[: self.carried_count], [x.type for x in self.body.outputs]
        for position, (initial, result) in enumerate(zip(carried, outputs, strict=False)):
            message = f"carried value {position} starts as {initial}, but becomes {result}"
            self.check_condition(initial.dtype == result.dtype, message)
            self.check_equal_extents(initial.shape, result.shape, message)
        local_symbols = {self.index, *(x.symbol for x in self.body.size_definitions)}
        for result in outputs[self.carried_count :]:
            self.check_condition(
                local_symbols.isdisjoint(sizes.find_symbols(result.shape)),
                f"a stacked output has shape {result.shape}, which varies between iterations",
            )
        stacked = (
            TensorType((self.stacked_extent, *x.shape), x.dtype)
            for x in outputs[self.carried_count :]
        )
        return TupleType.of((*carried, *stacked))

    def interpret(
        self, operands: Sequence[Array], bindings: Bindings, run_body: BodyRunner
    ) -> list[Array]:
        def evaluate_shape(*extents: Size) -> tuple[int, ...]:
            values = tir.substitute_sizes(extents, bindings)
            return sizes.to_static_shape(values, "each extent of a loop's result")

        count = self.carried_count
        carried, captured = list(operands[:count]), operands[count:]
        stacked = [
            np.zeros(evaluate_shape(self.stacked_extent, *x.shape), x.dtype)
            for x in self.body.outputs[count:]
        ]
        trip_count = MAX_ITERATIONS if self.trip_count is None else self.trip_count
        for index in range(*evaluate_shape(trip_count)):
            if self.has_predicate and not carried[-1]:
                break
            check_iteration_index(self.index, index)
            results = run_body(self.body, [*carried, *captured], {**bindings, self.index: index})
            carried = results[:count]
            for array, result in zip(stacked, results[count:], strict=True):
                array[index] = result
        return [*carried, *stacked]


def check_iteration_index(symbol: Symbol, index: int) -> None:
    """Raise a UserError if `index` exceeds the range of the loop's index `symbol`."""
    if index > symbol.max:
        raise UserError(
            f"{ITERATION_COUNT_DESCRIPTION} exceeds its bound of {index}: {ITERATION_COUNT_FIX}"
        )


def loop(
    body: LoopBody,
    initial: Sequence[Expr],
    trip_count: Size | None = None,
    condition: Expr | None = None,
    max_stacked: int | None = None,
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """Return the final carried values of a loop, and its stacked per-iteration outputs.

    `body(index, carried)` is called once, and returns the next carried values, the outputs to
    stack, and a bool scalar that says whether to continue, or None. The carried values start at
    `initial`. The loop runs at most `trip_count` times, and not at all if `condition` is false.
    A run that needs more than `max_stacked` iterations fails: set it only if outputs are stacked.
    """
    check_operands("loop", initial)
    count = None if trip_count is None else sizes.maximum(*to_shape([trip_count, 0]))
    bound = MAX_ITERATIONS if count is None else sizes.get_max(count)
    bound = min(bound, max_stacked or bound)
    min_serial_number = allocate_serial_number()
    index = Symbol(f"?index{min_serial_number:012}", 0, max(bound - 1, 0), 0)
    params = [Var(f"carried{position}", x.type) for position, x in enumerate(initial)]
    next_values, slices, keep_going = body(index.size, tuple(params))
    check_operands("loop", (*next_values, *slices))
    if len(next_values) != len(initial):
        raise UserError(
            f"loop: the body returns {len(next_values)} carried values, expected {len(initial)}"
        )
    has_predicate = condition is not None or keep_going is not None
    if not has_predicate and count is None:
        raise UserError("loop: pass a trip_count, or return a condition from the body")
    if has_predicate and slices and bound == MAX_ITERATIONS:
        raise UserError("loop: pass max_stacked or a trip_count to bound the stacked outputs")
    carried = list(zip(initial, next_values, strict=True))
    if has_predicate:
        if slices:
            carried.append((const(0, "int64"), size_tensor(index.size + 1)))
        first, later = (const(True) if x is None else x for x in (condition, keep_going))
        if (first.type, later.type) != (PREDICATE_TYPE, PREDICATE_TYPE):
            raise UserError(f"loop: the conditions are {first.type} and {later.type}, not bool[]")
        carried.append((first, later))
    params += [Var(f"carried{k}", carried[k][0].type) for k in range(len(params), len(carried))]
    outputs = [*(next_value for _, next_value in carried), *slices]
    (function,), captured = close_functions(params, [outputs], min_serial_number)
    if random_state() in captured:
        variable = function.params[len(params) + captured.index(random_state())]
        derived: dict[Expr, Expr] = {variable: derive_random_state(variable, index.size)}
        function = function.with_roots(substitute_nodes(function.roots, derived))
    extent = bound if has_predicate or count is None else count
    free_sizes = find_free_sizes([function], [index])
    op = While(
        (function,), len(captured), free_sizes, index, count, len(carried), has_predicate, extent
    )
    results = project_results(op(*(first_value for first_value, _ in carried), *captured))
    stacked = results[len(carried) :]
    if has_predicate and slices:
        length = define_size(results[len(initial)], 0, bound, ITERATION_COUNT_DESCRIPTION)
        stacked = tuple(
            Slice((0,) * x.ndim, (1,) * x.ndim, (length, *x.shape[1:]))(x) for x in stacked
        )
    return results[: len(initial)], stacked

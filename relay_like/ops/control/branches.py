"""A branch that is chosen at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwright_runtime import UserError
from relay_like.ir.expr import (
    Array,
    Expr,
    TensorType,
    TupleType,
    allocate_serial_number,
    check_operands,
)
from relay_like.ops.control.bodies import (
    BodyRunner,
    ControlOp,
    close_functions,
    find_free_sizes,
    project_results,
)
from tir import sizes
from tir.ir.sizes import Bindings

PREDICATE_TYPE = TensorType((), "bool")


@dataclass(frozen=True)
class If(ControlOp):
    """Runs the first of its functions if the first operand is true, and otherwise the second."""

    name = "if"

    def infer_type(self, *args: TensorType) -> TensorType:
        self.check_condition(
            args[0] == PREDICATE_TYPE, f"the predicate is {args[0]}, expected a bool scalar"
        )
        first, second = (TupleType.of(x.type for x in body.outputs) for body in self.functions)
        message = f"the branches return {first} and {second}, expected equal types"
        self.check_condition(
            [x.dtype for x in first.elements] == [x.dtype for x in second.elements], message
        )
        for left, right in zip(first.elements, second.elements, strict=True):
            self.check_equal_extents(left.shape, right.shape, message)
        return first

    def interpret(
        self, operands: Sequence[Array], bindings: Bindings, run_body: BodyRunner
    ) -> list[Array]:
        return run_body(self.functions[0 if operands[0] else 1], operands[1:], bindings)


def cond(
    predicate: Expr,
    then_function: Callable[[], Sequence[Expr]],
    else_function: Callable[[], Sequence[Expr]],
) -> tuple[Expr, ...]:
    """Return the results of `then_function` if the scalar `predicate` is true, else of the other.

    Each function is called once, to build its branch, and may use any existing node. A run computes
    only the chosen branch.
    """
    min_serial_number = allocate_serial_number()
    branches = [tuple(then_function()), tuple(else_function())]
    check_operands("cond", (predicate, *branches[0], *branches[1]))
    functions, captured = close_functions((), branches, min_serial_number)
    local_symbols = {x.symbol for body in functions for x in body.size_definitions}
    for output in (*branches[0], *branches[1]):
        if not local_symbols.isdisjoint(sizes.find_symbols(output.shape)):
            raise UserError(
                f"cond: a result has shape {output.shape}, with a size that its branch computes: "
                "pad it to a common shape, and also return its extent"
            )
    op = If(functions, len(captured), find_free_sizes(functions))
    return project_results(op(predicate, *captured))

"""What branches and loops share: closed bodies, and projections of their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from relay_like.ir.expr import (
    Array,
    Call,
    Expr,
    Function,
    Op,
    TensorType,
    TupleType,
    Var,
    collect_size_definitions,
    list_nodes,
    list_postorder,
    substitute_nodes,
    to_shape,
)
from tir.ir.layout import Shape
from tir.ir.sizes import Bindings, Symbol

BodyRunner = Callable[[Function, Sequence[Array], Bindings], list[Array]]
OPAQUE = {"is_opaque": True}  # Metadata of a field that `tir.substitute_sizes` skips.


@dataclass(frozen=True)
class ControlOp(Op):
    """An operator that runs `functions`, and has a tuple of results.

    Its last `captured_count` operands are the last parameters of each function. `free_sizes` has
    the symbols that the functions take from the enclosing scope.
    """

    functions: tuple[Function, ...] = field(repr=False, metadata=OPAQUE)
    captured_count: int = field(repr=False)
    free_sizes: Shape = field(repr=False)

    @property
    def bodies(self) -> tuple[Function, ...]:
        return self.functions

    def with_bodies(self, bodies: Sequence[Function]) -> Self:
        return replace(self, functions=tuple(bodies))

    def interpret(
        self, operands: Sequence[Array], bindings: Bindings, run_body: BodyRunner
    ) -> list[Array]:
        """Return the results for the arrays `operands`. `run_body` evaluates a function."""
        raise NotImplementedError


@dataclass(frozen=True)
class Projection(Op):
    """The result at `index` of a control-flow operator."""

    name = "projection"

    index: int

    def infer_type(self, *args: TensorType) -> TensorType:
        (results,) = args
        assert isinstance(results, TupleType)
        return results.elements[self.index]


def project_results(call: Call) -> tuple[Expr, ...]:
    """Return a node for each result of the control-flow `call`."""
    assert isinstance(call.type, TupleType)
    return tuple(Projection(index)(call) for index in range(len(call.type.elements)))


def close_functions(
    params: Sequence[Var], output_lists: Sequence[Sequence[Expr]], min_serial_number: int
) -> tuple[tuple[Function, ...], tuple[Expr, ...]]:
    """Return a closed function for each of `output_lists`, and the outer nodes that they capture.

    A function contains the calls created since `min_serial_number`. It takes `params`, followed by
    a parameter for each captured node.
    """

    def is_local(node: Expr) -> bool:
        return isinstance(node, Call) and node.serial_number >= min_serial_number

    functions = [
        Function(
            (),
            tuple(outputs),
            tuple(f"output_{index}" for index in range(len(outputs))),
            collect_size_definitions(outputs, min_serial_number),
        )
        for outputs in output_lists
    ]
    roots = (root for function in functions for root in function.roots)
    nodes = list_postorder(roots, lambda node: node.args if is_local(node) else ())
    captured = [node for node in nodes if not is_local(node) and node not in params]
    variables = {node: Var(f"captured{index}", node.type) for index, node in enumerate(captured)}
    closed = tuple(
        replace(
            function.with_roots(substitute_nodes(function.roots, variables)),
            params=(*params, *variables.values()),
        )
        for function in functions
    )
    return closed, tuple(captured)


def find_free_sizes(functions: Sequence[Function], bound_symbols: Sequence[Symbol] = ()) -> Shape:
    """Return the symbols that `functions` use, except their own and `bound_symbols`."""
    free: dict[Symbol, None] = {}
    for function in functions:
        defined = {*bound_symbols, *(x.symbol for x in function.size_definitions)}
        calls = (node for node in list_nodes(function.roots) if isinstance(node, Call))
        free |= dict.fromkeys(x for call in calls for x in call.symbols if x not in defined)
    return to_shape(symbol.size for symbol in free)

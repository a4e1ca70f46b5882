"""`torch.cond`, `while_loop` and `scan`.

A subgraph arrives as a function from its arguments to a list of its results. A number that it
returns is a scalar tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

from relay_like import ops
from relay_like.frontend.decompose import control_flow
from relay_like.frontend.decompose.data_dependent.scope import open_body_scope
from relay_like.frontend.pytorch.converter import Converter, NodeContext, Operand, cast_operand
from relay_like.interpreter import fold
from relay_like.ir.expr import Expr
from tir import Size

Tensors = Sequence[Expr]
Subgraph = Callable[[Sequence[Any]], list[Expr]]


def _to_predicate(value: Operand) -> Expr:
    return ops.reshape(cast_operand(value, "bool"), ())


def _convert_cond(
    context: NodeContext,
    predicate: Operand,
    then_graph: Subgraph,
    else_graph: Subgraph,
    operands: Sequence[Any],
) -> Tensors:
    condition = _to_predicate(predicate)
    if (known := fold(condition)) is not None:
        return (then_graph if known else else_graph)(operands)
    return control_flow.branch(
        condition, lambda: then_graph(operands), lambda: else_graph(operands)
    )


def _convert_while_loop(
    context: NodeContext,
    condition_graph: Subgraph,
    body_graph: Subgraph,
    initial: Sequence[Operand],
    captured: Sequence[Any],
) -> Tensors:
    def test_condition(carried: Tensors) -> Expr:
        return _to_predicate(condition_graph([*carried, *captured])[0])

    @open_body_scope()
    def run_iteration(index: Size, carried: Tensors) -> tuple[Tensors, Tensors, Expr]:
        results = body_graph([*carried, *captured])
        return results, [], test_condition(results)

    tensors = [x if isinstance(x, Expr) else cast_operand(x, "int64") for x in initial]
    return ops.loop(run_iteration, tensors, None, test_condition(tensors))[0]


def _convert_scan(
    context: NodeContext,
    combine_graph: Subgraph,
    initial: Tensors,
    sequences: Tensors,
    captured: Sequence[Any],
) -> Tensors:
    def run_iteration(carried: Tensors, elements: Tensors) -> tuple[Tensors, Tensors]:
        results = combine_graph([*carried, *elements, *captured])
        return results[: len(carried)], results[len(carried) :]

    finals, stacked = control_flow.scan(run_iteration, initial, sequences)
    return [*finals, *stacked]


def _convert_map(
    context: NodeContext, body_graph: Subgraph, sequences: Tensors, captured: Sequence[Any]
) -> Tensors:
    return _convert_scan(context, body_graph, [], sequences, captured)


CONVERTERS: dict[str, Converter] = {
    "higher_order.cond": _convert_cond,
    "higher_order.map_impl": _convert_map,
    "higher_order.scan": _convert_scan,
    "higher_order.while_loop": _convert_while_loop,
}

"""Fall back to eager PyTorch for a whole graph, or for its unsupported operators."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module

from loopwright.counters import count_fallback
from relay_like.frontend.pytorch import operators
from relay_like.frontend.pytorch.converters.random_numbers import is_random
from relay_like.frontend.pytorch.guards import is_size_assertion
from relay_like.frontend.pytorch.symbolic import is_data_dependent, is_size_node, is_size_scalar
from relay_like.ir.expr import DTYPES

Run = Callable[..., Any]


def make_fallback(function: Run, *reasons: str) -> Run:
    """Wrap `function` so that each call counts one fallback for each of `reasons`."""

    def run_fallback(*args: Any) -> Any:
        for reason in reasons:
            count_fallback(reason)
        return function(*args)

    return run_fallback


def find_unsupported_nodes(graph: Graph) -> dict[Node, str | None]:
    """Return the nodes of `graph` that must run in PyTorch, each with its reason or None."""
    unsupported: dict[Node, str | None] = {}
    for node in graph.nodes:
        if node.op != "call_function" or _is_checked_assertion(node) or is_size_node(node):
            continue
        if node.target is operator.getitem:
            if node.args[0] in unsupported:
                unsupported[node] = None
        elif operators.find_converter(node) is None:
            unsupported[node] = f"the operator {node.target} is not supported"
        elif is_random(node):
            unsupported[node] = f"{node.target} draws from PyTorch's random number generator"
        elif not all(map(_is_supported_operand, (node, *node.all_input_nodes))):
            unsupported[node] = f"{node.target} has an unsupported type, or a data-dependent size"
    return unsupported


def _is_checked_assertion(node: Node) -> bool:
    """Return whether `node` is an assertion that the tracer or the dispatcher already checks."""
    return "_assert_tensor_metadata" in str(node.target) or is_size_assertion(node)


def _is_supported_operand(node: Node) -> bool:
    if node.op == "get_attr":  # A branch, or the body of a loop.
        body = getattr(node.graph.owning_module, str(node.target))
        return isinstance(body, GraphModule) and not find_unsupported_nodes(body.graph)
    return _is_supported_value(node.meta.get("val"))


def _is_supported_value(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_supported_value, value))
    return is_size_scalar(value) or (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and str(value.dtype).removeprefix("torch.") in DTYPES
        and not is_data_dependent(value)
    )


def partition_program(
    program: ExportedProgram,
    weights: frozenset[int],
    compile_partition: Callable[[GraphModule, frozenset[int]], Run],
) -> Run:
    """Split `program`, in node order, into alternating supported and unsupported partitions.

    `compile_partition` compiles the supported ones. `weights` holds the indices of the inputs that
    are weights.
    """
    graph_module = program.graph_module
    for node in list(graph_module.graph.nodes):
        if _is_checked_assertion(node):
            graph_module.graph.erase_node(node)
    unsupported = find_unsupported_nodes(graph_module.graph)
    for node in graph_module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.view.default
    ):
        node.target = torch.ops.aten.reshape.default  # Actual strides may differ from traced ones.
    partition_by_node: dict[Node, int] = {}
    partition_index = 0
    for node in graph_module.graph.nodes:
        is_operator = node.op == "call_function" and not is_size_node(node)
        if is_operator and (node in unsupported) != partition_index % 2:
            partition_index += 1
        partition_by_node[node] = partition_index
    stored = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    constants = [stored[str(spec.target)] for spec in specs if spec.kind != InputKind.USER_INPUT]
    split = split_module(
        graph_module, graph_module, partition_by_node.__getitem__, keep_original_order=True
    )
    inputs = list(split.graph.find_nodes(op="placeholder"))
    weight_nodes = {
        *inputs[: len(constants)],
        *(inputs[len(constants) + index] for index in weights),
    }
    for call in split.graph.find_nodes(op="call_module"):
        module, partition_index = (
            getattr(split, call.target),
            int(call.target.removeprefix("submod_")),
        )
        if partition_index % 2 or all(map(is_size_node, _list_calls(module))):
            reasons = (
                reason
                for node, reason in unsupported.items()
                if reason and partition_by_node[node] == partition_index
            )
            run = make_fallback(module, *reasons)
        else:
            run = compile_partition(
                module, frozenset(n for n, arg in enumerate(call.args) if arg in weight_nodes)
            )
        setattr(split, call.target, _Partition(run))
    return torch.no_grad()(lambda *tensors: split(*constants, *tensors))


def _list_calls(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op == "call_function"]


class _Partition(torch.nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.forward = run

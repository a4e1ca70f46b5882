"""Specialize on the floats that Dynamo passes as tensors, until their values change.

With `dynamic=True`, even a layer's `eps` is passed as a tensor on which the graph calls `item`.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from loopwright.torch_backend.partition import Run


def is_float_argument(node: Node) -> bool:
    """Return whether the placeholder `node` is a Python float that Dynamo wrapped in a tensor."""
    is_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_wrapped and all(user.target == "item" for user in node.users)


class FloatSpecializer:
    """Runs `graph` with the arguments at `indices` as constants until their values change."""

    def __init__(
        self,
        graph: GraphModule,
        indices: Sequence[int],
        compile_graph: Callable[[GraphModule], Run],
    ) -> None:
        self._graph, self._indices, self._compile_graph = graph, indices, compile_graph
        self._state: tuple[dict[int, float], Run] | None = None  # One field, so updates are atomic.

    def dispatch_call(self, *args: Any) -> Any:
        state = self._state
        values = {index: args[index].item() for index in (state[0] if state else self._indices)}
        if state is None or values != state[0]:
            if state is not None:
                values = {index: x for index, x in values.items() if x == state[0][index]}
            state = self._state = values, self._compile_graph(_unwrap_floats(self._graph, values))
        return state[1](*(values.get(index, arg) for index, arg in enumerate(args)))


def _unwrap_floats(graph: GraphModule, indices: Collection[int]) -> GraphModule:
    """Return a copy of `graph` that takes the arguments at `indices` as Python floats."""
    nodes = copy.deepcopy(graph.graph)
    placeholders = nodes.find_nodes(op="placeholder")
    for index in indices:
        for user in list(placeholders[index].users):
            user.replace_all_uses_with(placeholders[index])
            nodes.erase_node(user)
    return GraphModule(graph, nodes)

"""Lift a graph's tensor attributes to inputs, so that input validation covers them.

Dynamo stores weights as attributes under Inductor's `freezing` and `mark_static_address`.
"""

import copy
from operator import attrgetter

from torch import Tensor
from torch.fx import GraphModule


def lift_tensor_attributes(graph: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """Return a copy of `graph` with tensor attributes as leading inputs, and those tensors."""
    graph = GraphModule(graph, copy.deepcopy(graph.graph))  # Dynamo reads its placeholders later.
    for node in graph.graph.nodes:
        node.meta.clear()  # It has weak references to weights, which `swap_tensors` rejects.
    tensors: list[Tensor] = []
    for node in graph.graph.find_nodes(op="get_attr"):
        value = attrgetter(node.target)(graph)
        if isinstance(value, Tensor):
            with graph.graph.inserting_before():
                node.replace_all_uses_with(graph.graph.placeholder(f"lifted_{node.name}"))
            graph.graph.erase_node(node)
            tensors.insert(0, value)
    graph.recompile()
    return graph, tensors

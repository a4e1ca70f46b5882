"""`torch.compile(model, backend="loopwright")`. PyTorch finds `backend` by its entry point."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from loopwright.torch_backend.attributes import lift_tensor_attributes
from loopwright.torch_backend.dispatch import Dispatcher
from loopwright.torch_backend.fast_paths import expand_fast_paths
from loopwright.torch_backend.floats import FloatSpecializer, is_float_argument
from loopwright.torch_backend.native import Settings
from loopwright.torch_backend.partition import make_fallback
from loopwright.torch_backend.ranges import find_traced_sizes
from loopwright_runtime import UserError
from relay_like.builder import Options
from relay_like.frontend.errors import format_suggestion
from schedules.tuning_log.records import read_log


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Return a callable that compiles `graph` lazily, once a call provides the shapes.

    `options` holds fields of `Settings`. `mode` and `name` are ignored.
    """
    settings = _parse_settings(options or {})
    results = graph.graph.output_node().all_input_nodes
    if any(getattr(node.meta.get("example_value"), "requires_grad", False) for node in results):
        return make_fallback(
            graph, "the call requires gradients; call the model under torch.no_grad()"
        )
    if _leaves_grad_mode_changed(graph):
        return make_fallback(graph, "the graph changes the caller's gradient mode")
    expand_fast_paths(graph)
    nodes = graph.graph.find_nodes(op="placeholder")
    inputs = zip(nodes, example_inputs, strict=True)
    traced = [node.meta.get("example_value") for node in nodes]
    float_indices = [index for index, node in enumerate(nodes) if is_float_argument(node)]
    traced_graph = graph.graph
    graph, attributes = lift_tensor_attributes(graph)  # Dynamo may guard only their identity.
    weight_nodes = {
        index: node
        for index, (node, example) in enumerate(inputs, len(attributes))
        if _is_weight(node, example)
    }
    weights = frozenset((*range(len(attributes)), *weight_nodes))
    guarded = {index for index, node in weight_nodes.items() if _is_static(node)}
    sizes = find_traced_sizes(traced_graph, [*attributes, *traced], weights)

    def make_dispatcher(graph: GraphModule) -> Callable[..., Any]:
        return Dispatcher(graph, weights, sizes, settings, guarded=guarded).dispatch_call

    if not float_indices:
        return partial(make_dispatcher(graph), *attributes)
    indices = [len(attributes) + index for index in float_indices]
    return partial(FloatSpecializer(graph, indices, make_dispatcher).dispatch_call, *attributes)


def _parse_settings(options: Mapping[str, Any]) -> Settings:
    names = [field.name for field in fields(Settings)]
    for name in options:
        if name not in names and name.replace("-", "_") not in torch._inductor.list_options():
            raise UserError(f"loopwright has no option {name!r}; {format_suggestion(name, names)}")
    settings = Settings(**{name: options[name] for name in names if name in options})
    Options.of("llvm", settings.threads, settings.disabled_passes, settings.precision)
    if settings.tuning_log is not None:
        read_log(settings.tuning_log)  # Validate now: later, an error would only cause a fallback.
    return settings


def _is_weight(node: Node, example: object) -> bool:
    """Return whether the placeholder `node`, with value `example`, is likely a weight.

    Dynamo passes weights as inputs. A misclassification affects only performance, since every
    weight is checked for changes.
    """
    is_buffer = isinstance(example, torch.Tensor) and "_buffers_" in node.name
    return is_buffer or isinstance(example, torch.nn.Parameter)


def _is_static(node: Node) -> bool:
    """Return whether Dynamo's guards fix the sizes and strides of the tensor `node`."""
    traced = node.meta.get("example_value")
    if not isinstance(traced, torch.Tensor) or traced.layout is not torch.strided:
        return False
    return all(type(size) is int for size in (*traced.shape, *traced.stride()))


def _leaves_grad_mode_changed(graph: GraphModule) -> bool:
    switches = [node for node in graph.graph.nodes if "set_grad_enabled" in str(node.target)]
    return bool(switches) and switches[-1].args[0] != torch.is_grad_enabled()

"""Cutting a model at tensors, which become its inputs."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

import onnx
from onnx import helper

from loopwright_runtime import UserError
from relay_like.frontend.constraints import LOGGER
from relay_like.frontend.onnx import protos
from tir import Size

MAX_SHAPE_OPERAND_SIZE = 64  # Shape inference needs only the types of larger weights.


def _infer_types(
    model: onnx.ModelProto, shape: Mapping[str, Sequence[Size]], dims: Mapping[str, Size]
) -> dict[str, onnx.ValueInfoProto]:
    """Return the declared or inferred type of each tensor, given the static `shape` and `dims`."""
    source = model.graph
    weights = {x.name: x for x in source.initializer}
    graph = helper.make_graph(
        source.node,
        "main",
        [value for value in source.input if value.name not in weights],
        source.output,
        [x for x in weights.values() if math.prod(x.dims) <= MAX_SHAPE_OPERAND_SIZE],
        value_info=source.value_info,
    )
    for value in graph.input:
        sizes = dict(enumerate(shape.get(value.name, ())))
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if isinstance(size := sizes.get(axis, dims.get(dim.dim_param)), Integral):
                dim.dim_value = int(size)
    types = {
        x.name: helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in weights.values()
    }
    graph.input.extend(types.values())
    skeleton = helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=model.ir_version,
    )
    try:
        graph = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    except onnx.shape_inference.InferenceError as error:
        raise UserError(f"cannot infer the types of the tensors in `inputs`: {error}") from None
    values = (*graph.value_info, *graph.output, *graph.input)
    return {value.name: value for value in values if value.type.tensor_type.elem_type}


def _make_float_input(name: str) -> onnx.ValueInfoProto:
    LOGGER.warning("the model does not determine the dtype of %r, so that input is float32", name)
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


def _detach_outputs(node: onnx.NodeProto, names: Collection[str]) -> onnx.NodeProto:
    """Return a copy of `node` that no longer produces the tensors `names`."""
    detached = onnx.NodeProto()
    detached.CopyFrom(node)
    detached.output[:] = [f"{name} (replaced)" if name in names else name for name in node.output]
    return detached


def _collect_dimension_names(graph: onnx.GraphProto) -> set[str]:
    return {dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim}


def cut_at_inputs(
    model: onnx.ModelProto,
    inputs: Sequence[str],
    outputs: Sequence[str],
    shape: Mapping[str, Sequence[Size]],
    dims: Mapping[str, Size],
) -> tuple[onnx.GraphProto, dict[str, Sequence[Size]], dict[str, Size]]:
    """Return the graph that computes `outputs` from `inputs` and any model input it still needs.

    Also return `shape` and `dims` without the entries for inputs that were removed.
    """
    if len(set(inputs)) < len(inputs):
        raise UserError(f"`inputs` repeats a name: {list(inputs)}")
    source, types = model.graph, _infer_types(model, shape, dims)
    nodes = protos.find_required_nodes([_detach_outputs(x, inputs) for x in source.node], outputs)
    required = {name for node in nodes for name in protos.iter_input_names(node)}.union(outputs)
    if unused := [name for name in inputs if name not in required]:
        raise UserError(f"the outputs {list(outputs)} do not depend on {unused}, named in `inputs`")
    required.difference_update(inputs)
    graph = helper.make_graph(
        nodes,
        source.name,
        [types.get(name) or _make_float_input(name) for name in inputs]
        + [value for value in source.input if value.name in required],
        source.output,
        [x for x in source.initializer if x.name in required],
        sparse_initializer=[x for x in source.sparse_initializer if x.values.name in required],
    )
    removed_inputs = {x.name for x in source.input} - {x.name for x in graph.input}
    removed_dims = _collect_dimension_names(source) - _collect_dimension_names(graph)
    return (
        graph,
        {name: sizes for name, sizes in shape.items() if name not in removed_inputs},
        {name: size for name, size in dims.items() if name not in removed_dims},
    )

"""Node-by-node conversion of ONNX graphs, subgraphs and function bodies."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from loopwright_runtime import UserError
from relay_like.frontend.decompose.data_dependent.branch_sizes import apply_branch_sizes
from relay_like.frontend.decompose.data_dependent.extents import call_with_equal_extents
from relay_like.frontend.decompose.values import fold_if_small
from relay_like.frontend.errors import UnsupportedOperatorError, add_error_context
from relay_like.frontend.onnx import operators, protos, schemas, signatures
from relay_like.frontend.onnx.converter import Converter, Subgraph, Value
from relay_like.frontend.onnx.float16 import Float16Widener
from relay_like.frontend.onnx.schemas import Attributes
from relay_like.ir.expr import DTYPES, Constant, Expr, const, tag_sources

MAX_DEPTH = 64
MAX_NODES = 500_000  # After functions are expanded and loops unrolled.


@dataclass(frozen=True)
class Frame:
    """The scope of a node: its opset versions, visible values and function attributes."""

    versions: Mapping[str, int]
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Attributes = field(default_factory=dict)  # The caller's attributes.
    caller: str | None = None
    depth: int = 0

    def get_value(self, name: str) -> Value:
        if name and name not in self.values:
            raise UserError(
                f"tensor {name!r} is undefined: no input, initializer or preceding node produces "
                "it; export the model again"
            )
        value = self.values[name] if name else None
        return apply_branch_sizes(value) if isinstance(value, Expr) else value


class GraphImporter:
    """Converts ONNX graphs to expressions, and records the names of their weights."""

    def __init__(self, registry: operators.OperatorRegistry, model_path: Path | None) -> None:
        self._operators = registry
        self._model_path = model_path
        self.converted_node_count = 0
        self._float16 = Float16Widener()
        self._proto_cache: dict[int, tuple[object, Any]] = {}
        self.weight_names: dict[Constant, str] = {}

    def import_graph(
        self, graph: onnx.GraphProto, frame: Frame, inputs: Sequence[str], outputs: Sequence[str]
    ) -> Subgraph:
        """Return a function from the `inputs` of `graph` to its `outputs`.

        The weights are read on the first call.
        """

        def convert_graph(arguments: Sequence[Value]) -> list[Value]:
            if len(arguments) != len(inputs):
                raise UserError(
                    f"the subgraph expects {len(inputs)} inputs, but got {len(arguments)}"
                )
            nodes, weights = self._read_cached(
                graph, lambda: self._read_nodes_and_weights(graph, outputs)
            )
            values = frame.values.new_child(weights | dict(zip(inputs, arguments, strict=True)))
            return self._convert_nodes(nodes, replace(frame, values=values), outputs)

        return convert_graph

    def _read_cached[Result](self, proto: object, read: Callable[[], Result]) -> Result:
        """Return `read()`, cached by the identity of `proto`.

        Loops and functions revisit the same protos, which may contain large tensors.
        """
        if id(proto) not in self._proto_cache:
            self._proto_cache[id(proto)] = proto, read()  # The reference prevents reuse of the id.
        result: Result = self._proto_cache[id(proto)][1]
        return result

    def _read_nodes_and_weights(
        self, graph: onnx.GraphProto, outputs: Sequence[str]
    ) -> tuple[list[onnx.NodeProto], dict[str, Value]]:
        """Return the nodes and weights of `graph` that `outputs` depend on."""
        nodes = protos.find_required_nodes(graph.node, outputs)
        required_names = {name for node in nodes for name in protos.iter_input_names(node)}.union(
            outputs
        )
        weights: dict[str, Value] = {}
        for name, tensor in protos.get_initializers(graph).items():
            if name in required_names:
                with add_error_context(f"weight {name!r}", ()):
                    weight = weights[name] = _wrap_array(
                        protos.read_tensor(tensor, self._model_path)
                    )
                if isinstance(weight, Constant):
                    self.weight_names[weight] = str(name)
        return nodes, weights

    def _convert_nodes(
        self, nodes: Sequence[onnx.NodeProto], frame: Frame, outputs: Sequence[str]
    ) -> list[Value]:
        self.converted_node_count += len(nodes) + 1
        if frame.depth > MAX_DEPTH or self.converted_node_count > MAX_NODES:
            raise UserError(
                f"the model exceeds the limit of {MAX_NODES} nodes after unrolling, or of "
                f"{MAX_DEPTH} nested functions and subgraphs (node count "
                f"{self.converted_node_count}, depth {frame.depth})"
            )
        for node in nodes:
            name = protos.get_node_label(node)
            arguments: list[Value] = []
            with add_error_context(f"node {name!r} ({repr(node.op_type)[1:-1]})", arguments):
                arguments += map(frame.get_value, node.input)
                results = self._convert_node(node, arguments, frame)
                if any(node.output[len(results) :]):
                    raise UserError(
                        f"the operator returns {len(results)} outputs, but the node declares "
                        f"{len(node.output)}"
                    )
                named = {k: v for k, v in zip(node.output, results, strict=False) if k}
                tensors = {k: fold_if_small(v) for k, v in named.items() if isinstance(v, Expr)}
                tagged = tag_sources(list(tensors.values()), [frame.caller or name])
                frame.values.update(named | dict(zip(tensors, tagged, strict=True)))
        return [frame.get_value(name) for name in outputs]

    def _convert_node(
        self, node: onnx.NodeProto, arguments: list[Value], frame: Frame
    ) -> list[Value]:
        attributes = {
            attribute.name: frame.attributes[reference] if reference else attribute
            for attribute in node.attribute
            if not (reference := attribute.ref_attr_name) or reference in frame.attributes
        }
        definition = self._operators.find_definition(node, frame.versions)
        if isinstance(definition, operators.UnsupportedOperator):
            raise UnsupportedOperatorError(f"{definition.description} is not supported")
        if isinstance(definition, onnx.FunctionProto):
            defaults = {attribute.name: attribute for attribute in definition.attribute_proto}
            schemas.reject_unknown_attributes(attributes, [*definition.attribute, *defaults])
            return self._inline_function(definition, node, arguments, defaults | attributes, frame)
        if isinstance(definition, operators.DomainOperator):
            return self._convert_domain_node(definition.convert, node, arguments, attributes, frame)
        if not isinstance(definition, OpSchema):
            return _call_custom_converter(
                definition, arguments, self._decode_attributes(attributes, frame)
            )
        attributes = schemas.validate_attributes(definition, attributes)
        arguments = schemas.validate_arguments(definition, arguments)
        if definition.name not in operators.CONVERTERS:
            body = schemas.get_function_body(
                definition, node, arguments, attributes, frame.versions[""]
            )
            return self._inline_function(body, node, arguments, attributes, frame)
        convert = operators.CONVERTERS[definition.name]
        context = {"version": definition.since_version, "outputs": _count_outputs(node)}
        keywords = {k: v for k, v in context.items() if k in operators.get_parameter_names(convert)}
        used = {k: v for k, v in attributes.items() if k not in operators.UNUSED_ATTRIBUTES}
        arguments, widened_types = self._float16.widen_arguments(definition, arguments)
        keywords |= self._decode_attributes(used, frame)
        source = frame.caller or protos.get_node_label(node)
        results = _call_converter(convert, arguments, keywords, f"node {source!r} ({node.op_type})")
        return self._float16.downcast_results(definition, results, widened_types, source)

    def _convert_domain_node(
        self,
        convert: Converter,
        node: onnx.NodeProto,
        arguments: list[Value],
        attributes: Attributes,
        frame: Frame,
    ) -> list[Value]:
        while arguments and arguments[-1] is None:
            arguments = arguments[:-1]
        arguments = [schemas.widen_constant(node.op_type, value) for value in arguments]
        used = {k: v for k, v in attributes.items() if k not in operators.UNUSED_ATTRIBUTES}
        signatures.validate_call(convert, arguments, used)
        keywords = self._decode_attributes(used, frame)
        if "outputs" in operators.get_parameter_names(convert):
            keywords["outputs"] = _count_outputs(node)
        widened = self._float16.widen_domain_arguments(node.op_type, arguments)
        source = frame.caller or protos.get_node_label(node)
        try:
            label = f"node {source!r} ({node.op_type})"
            results = _call_converter(convert, widened or arguments, keywords, label)
        except TypeError as error:  # No schema has checked the attributes' types.
            raise UserError(f"invalid attributes {sorted(used)} ({error})") from error
        return (
            self._float16.downcast_domain_results(results, arguments, source)
            if widened
            else results
        )

    def _inline_function(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        arguments: Sequence[Value],
        attributes: Attributes,
        frame: Frame,
    ) -> list[Value]:
        if len(arguments) > len(function.input):
            raise UserError(
                f"function {function.name!r} expects {len(function.input)} inputs, but got "
                f"{len(arguments)}"
            )
        values: dict[str, Value] = dict.fromkeys(function.input)
        values.update(zip(function.input, arguments, strict=False))
        versions = {**frame.versions, **protos.get_opset_versions(function)}
        caller = frame.caller or protos.get_node_label(node)
        inner = Frame(versions, ChainMap(values), attributes, caller, frame.depth + 1)
        outputs = [
            formal_name if name else ""
            for formal_name, name in zip(function.output, node.output, strict=False)
        ]
        return self._convert_nodes(
            protos.find_required_nodes(function.node, outputs), inner, outputs
        )

    def _decode_attributes(self, attributes: Attributes, frame: Frame) -> dict[str, Any]:
        def decode_value(value: Any) -> Any:
            if isinstance(value, list):
                return [decode_value(item) for item in value]
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return self._read_cached(value, lambda: protos.read_tensor(value, self._model_path))
            if isinstance(value, onnx.GraphProto):
                inputs, outputs = ([v.name for v in side] for side in (value.input, value.output))
                return self.import_graph(
                    value, replace(frame, depth=frame.depth + 1), inputs, outputs
                )
            return value.decode() if isinstance(value, bytes) else value

        return {
            str(k): decode_value(onnx.helper.get_attribute_value(v)) for k, v in attributes.items()
        }


def _wrap_array(result: Value) -> Value:
    is_plain_array = isinstance(result, np.ndarray) and result.dtype.name in DTYPES
    return const(np.asarray(result)) if is_plain_array else result


def _call_converter(
    convert: Converter, arguments: Sequence[Value], keywords: Mapping[str, Any], label: str
) -> list[Value]:
    result = call_with_equal_extents(partial(convert, **keywords), arguments, label)
    return [_wrap_array(item) for item in (result if isinstance(result, list) else [result])]


def _count_outputs(node: onnx.NodeProto) -> int:
    """Count the outputs of `node`, ignoring trailing unnamed outputs except for Split."""
    named = max((k + 1 for k, name in enumerate(node.output) if name), default=0)
    return len(node.output) if node.op_type == "Split" else named


def _call_custom_converter(
    convert: Converter, arguments: Sequence[Value], keywords: dict[str, Any]
) -> list[Value]:
    try:
        result = convert(*arguments, **keywords)
    except TypeError as error:
        raise UserError(
            f"the converter failed when called with {len(arguments)} inputs and the attributes "
            f"{list(keywords)} as keywords: {error}"
        ) from error
    results: list[Value] = list(result) if isinstance(result, list | tuple) else [result]
    if not all(isinstance(item, Expr) for item in results):
        raise UserError(
            "the function in custom_ops must return relay_like expressions, but returned "
            f"{[type(item).__name__ for item in results]}"
        )
    return results

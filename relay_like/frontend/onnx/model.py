"""Conversion of an ONNX model to a module, with validation of the import options."""

from collections.abc import Mapping, Sequence

import onnx

from loopwright_runtime import UserError
from relay_like.frontend.constraints import UnboundSymbolsError, convert_with_constraints
from relay_like.frontend.errors import (
    add_error_context,
    format_suggestion,
    make_unsupported_error,
)
from relay_like.frontend.onnx import protos
from relay_like.frontend.onnx.converter import CustomOps, Value, require_tensor
from relay_like.frontend.onnx.cutting import cut_at_inputs
from relay_like.frontend.onnx.graph_importer import Frame, GraphImporter
from relay_like.frontend.onnx.inputs import bind_inputs
from relay_like.frontend.onnx.operators import OperatorRegistry
from relay_like.ir.expr import Array, Module, Var
from relay_like.params import extract_params
from relay_like.state import make_stateful
from tir import Size

_UNSUPPORTED_HINT = (
    "Cut these operators off (outputs=[...] or inputs=[...]), or define converters "
    "(custom_ops={...}). docs/operators.md lists the supported operators."
)


def _validate_tensor_names(
    graph: onnx.GraphProto, requested: Sequence[str], option: str
) -> list[str]:
    names = [requested] if isinstance(requested, str) else list(requested)
    known = dict.fromkeys(name for node in graph.node for name in node.output if name)
    known |= dict.fromkeys(value.name for value in graph.input)
    known |= dict.fromkeys(protos.get_initializers(graph))
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise UserError(
                f"the model has no tensor {name!r}; {format_suggestion(name, map(str, known))}"
            )
    if not names:
        raise UserError(f"`{option}` is empty; name at least one tensor, or omit the argument")
    return names


def import_model(
    source: object,
    shape: Mapping[str, Sequence[Size]] | None,
    dims: Mapping[str, Size] | None,
    cut_inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    state: Mapping[str, str] | None,
    custom_ops: CustomOps | None,
) -> tuple[Module, dict[str, Array]]:
    """Import the model `source`. See `from_onnx` for the options."""
    options = {"shape": shape, "dims": dims, "state": state, "custom_ops": custom_ops}
    for option, value in options.items():
        if not isinstance(value, Mapping | None):
            raise UserError(f"`{option}` must be a dict keyed by name, not {value!r}")
    model, model_path = protos.read_model(source)
    graph, names = model.graph, [value.name for value in model.graph.output]
    if outputs is not None:
        names = _validate_tensor_names(graph, outputs, "outputs")
    output_names, state_pairs = list(names), dict(state or {})
    for input_name, name in state_pairs.items():
        _validate_tensor_names(graph, [name], "state")
        while outputs is not None and state_pairs[input_name] in output_names:
            state_pairs[input_name] += "_"  # The module has the tensor twice, so that one remains.
        if state_pairs[input_name] not in output_names:
            names, output_names = [*names, name], [*output_names, state_pairs[input_name]]
    if cut_inputs is not None:
        cut_inputs = _validate_tensor_names(graph, cut_inputs, "inputs")
        graph, shape, dims = cut_at_inputs(model, cut_inputs, names, shape or {}, dims or {})
    weights = protos.get_initializers(graph)
    declared = [value for value in graph.input if value.name not in weights]
    input_names = [value.name for value in declared]
    if len(set(input_names)) < len(input_names) or not all(
        isinstance(n, str) and n for n in input_names + names
    ):
        raise UserError(
            f"the model has a duplicate, empty or corrupt name in its inputs {input_names} or "
            f"outputs {names}; export the model again"
        )
    operators = OperatorRegistry.from_model(model, custom_ops or {})
    versions = protos.get_opset_versions(model)
    importer = GraphImporter(operators, model_path)

    def convert_graph(inputs: list[Var]) -> tuple[list[Var], list[Value]]:
        importer.converted_node_count = 0
        return inputs, importer.import_graph(graph, Frame(versions), input_names, names)(inputs)

    try:
        requested = bind_inputs(declared, shape or {}, dims or {})
        try:
            inputs, results = convert_with_constraints(
                requested.variables, convert_graph, requested.unbound
            )
        except UnboundSymbolsError as error:
            raise requested.make_unbound_error(error.symbols) from None
    except UserError:
        # Check only after a failure: an unsupported operator is allowed in an untaken branch.
        if unsupported := operators.find_unsupported(
            protos.find_required_nodes(graph.node, names), versions
        ):
            raise make_unsupported_error(unsupported, _UNSUPPORTED_HINT) from None
        raise
    tensors = []
    for name, result in zip(names, results, strict=True):
        with add_error_context(f"output {name!r}", ()):
            tensors.append(require_tensor(result))
    mod = make_stateful(Module.of(inputs, tensors, output_names), state_pairs)
    return extract_params(mod, importer.weight_names)

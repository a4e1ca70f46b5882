"""Node-by-node conversion of an exported program."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.data_dependent import extents
from relay_like.frontend.decompose.data_dependent.scope import open_import_scope
from relay_like.frontend.decompose.signals.complex_numbers import Complex
from relay_like.frontend.decompose.values import fold_if_small
from relay_like.frontend.errors import add_error_context, make_unsupported_error
from relay_like.frontend.pytorch import operators
from relay_like.frontend.pytorch.converter import NodeContext, get_dtype_name, view_as_array
from relay_like.frontend.pytorch.guards import Shapes, make_translator
from relay_like.frontend.pytorch.symbolic import SYMBOLIC_TYPES, is_data_dependent, is_size_node
from relay_like.frontend.pytorch.unbacked import UnbackedTranslator
from relay_like.ir.expr import (
    Array,
    Constant,
    Expr,
    Module,
    Var,
    const,
    list_postorder,
    tag_sources,
    var,
)
from relay_like.params import extract_params
from relay_like.state import make_stateful
from tir import sizes

_TRAINING_HINT = "The model was exported in training mode: call model.eval() before exporting it."
_UNSUPPORTED_HINT = (
    "Import the part of the model without these operators. docs/operators.md lists the supported "
    "operators."
)


def _get_operator_name(node: Node) -> str:
    """Return the name of the operator that `node` calls, unwrapping `with_effects`."""
    target = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target
    return str(target) if "aten" in str(target) else getattr(target, "__name__", "")


def _is_scalar_node(node: Node) -> bool:
    """Return whether `node` reads an item, or computes a scalar from sizes and items."""
    value = node.meta.get("val")
    return is_size_node(node) or (isinstance(value, SYMBOLIC_TYPES) and is_data_dependent(value))


def _list_required_nodes(graph: Graph) -> list[Node]:
    """Return the nodes that the outputs of `graph` need, operands first.

    The outputs include effect tokens, so that an operator with side effects is never dropped.
    """
    roots = graph.output_node().all_input_nodes
    return list_postorder(roots, lambda node: [] if is_size_node(node) else node.all_input_nodes)


def _get_subgraph(node: Node) -> Graph:
    """Return the branch or loop body that the attribute `node` names."""
    graph: Graph = getattr(node.graph.owning_module, str(node.target)).graph
    return graph


def _iterate_calls(graph: Graph) -> Iterator[Node]:
    for node in _list_required_nodes(graph):
        if node.op == "call_function":
            yield node
        elif node.op == "get_attr":
            yield from _iterate_calls(_get_subgraph(node))


def _reject_unsupported_operators(graph: Graph) -> None:
    uses = defaultdict(list)
    for node in _iterate_calls(graph):
        name = _get_operator_name(node)
        if not _is_scalar_node(node) and operators.find_converter(node) is None:
            suffix = " (of a complex tensor)" if operators.has_complex_tensor(node) else ""
            uses[name + suffix].append(node.name)
    if uses:
        is_training = any("batch_norm_legit_functional" in name for name in uses)
        raise make_unsupported_error(uses, _TRAINING_HINT if is_training else _UNSUPPORTED_HINT)


def _get_source_name(node: Node) -> str:
    """Return the name of `node`, prefixed with the path of its submodule."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"{paths[-1]}/{node.name}" if paths and paths[-1] else node.name


def _convert_graph(
    graph: Graph, values: dict[Node, Any], translator: UnbackedTranslator
) -> list[Any]:
    """Return the outputs of `graph`, given the `values` of its placeholders."""
    for node in _list_required_nodes(graph):
        if node.op == "call_function":
            values[node] = _convert_node(node, values, translator)
        elif node.op == "get_attr":
            values[node] = partial(_convert_subgraph, _get_subgraph(node), translator)
    outputs = tree_leaves(graph.output_node().args[0])
    return [values[output] if isinstance(output, Node) else output for output in outputs]


def _convert_subgraph(
    graph: Graph, outer_translator: UnbackedTranslator, arguments: Sequence[Any]
) -> list[Expr]:
    translator = outer_translator.create_nested()
    values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node, value in values.items():
        if isinstance(traced := node.meta.get("val"), SYMBOLIC_TYPES):
            translator.bind_item(traced, _make_output_tensor(value))
        elif isinstance(value, Expr) and isinstance(traced, torch.Tensor):
            translator.bind_extents(traced.shape, value.shape)
    return list(map(_make_output_tensor, _convert_graph(graph, values, translator)))


def _convert_node(node: Node, values: dict[Node, Any], translator: UnbackedTranslator) -> Any:
    context = NodeContext(node, translator)
    source = _get_source_name(node)
    if _is_scalar_node(node):
        with add_error_context(f"node {source!r} ({_get_operator_name(node)})", ()):
            if node.target is torch.ops.aten._local_scalar_dense.default:
                item = ops.reshape(values[node.all_input_nodes[0]], ())
                translator.bind_item(node.meta["val"], item)
            return translator.translate_scalar(node.meta["val"])
    convert = operators.find_converter(node)
    assert convert is not None
    label, args = f"node {source!r} ({node.target})", list[Any]()
    with add_error_context(label, args):
        arguments, keywords = translator.resolve_arguments(
            node, operators.get_keyword_arguments(node), values
        )
        args += arguments
        result = extents.call_with_equal_extents(partial(convert, context, **keywords), args, label)
        is_single = isinstance(result, Expr | Complex)
        pairs = zip([result] if is_single else result, context.results, strict=False)
        parts = [
            [_match_result_type(part, expected, translator, label) for part in _list_parts(x)]
            for x, expected in pairs
        ]
        tagged = iter(tag_sources([part for group in parts for part in group], [source]))
    results = [Complex(next(tagged), next(tagged)) if x[1:] else next(tagged) for x in parts]
    return results[0] if is_single else results


def _list_parts(x: Complex | Expr) -> list[Expr]:
    return [x.real, x.imag] if isinstance(x, Complex) else [x]


def _match_result_type(
    x: Expr, expected: torch.Tensor | float, translator: UnbackedTranslator, label: str
) -> Expr:
    """Return `x` with the shape and dtype of `expected`, or of its parts if it is complex."""
    if not isinstance(expected, torch.Tensor):  # A number that a branch or loop returns.
        translator.bind_item(expected, x)
        return x
    translator.bind_extents(expected.shape, x.shape)
    shape = translator.translate_shape(expected.shape)
    if x.ndim == len(shape) and extents.is_data_dependent(*x.shape, *shape):
        x = ops.require(x, (), f"{label} has a shape that torch.export did not infer", shape)
    if x.ndim != len(shape) or not all(map(sizes.are_equal, x.shape, shape, strict=True)):
        raise UserError(
            f"these arguments are not supported: the converted shape is {x.shape}, but "
            f"PyTorch infers {shape}"
        )
    x = x if x.shape == shape else ops.reshape(x, shape)
    return fold_if_small(ops.cast(x, get_dtype_name(expected.dtype.to_real())))


def _import_weight(tensor: torch.Tensor, name: str, names: dict[Constant, str]) -> Complex | Expr:
    """Return `tensor` as constants, and add their names to `names`."""
    if tensor.is_complex():
        return Complex(
            _import_real_weight(tensor.real, f"{name}.real", names),
            _import_real_weight(tensor.imag, f"{name}.imag", names),
        )
    return _import_real_weight(tensor, name, names)


def _import_real_weight(tensor: torch.Tensor, name: str, names: dict[Constant, str]) -> Constant:
    with add_error_context(f"weight {name!r}", ()):
        get_dtype_name(tensor.dtype)
        if tensor.is_meta:
            raise UserError(
                "the tensor is on the meta device and has no data; load the weights first"
            )
        weight = const(view_as_array(tensor.detach().to_dense().cpu()).copy())
    names[weight] = name
    return weight


def _make_unique_name(name: str, used_names: Container[object]) -> str:
    while name in used_names:
        name += "_"
    return name


def _find_outputs(program: ExportedProgram) -> tuple[dict[str, int], dict[str, int]]:
    """Return indices into the outputs of `program`: of its results, and of its next states.

    Both are by name. The results end with each mutated input's final value. A state is a mutated
    buffer or parameter.
    """
    signature = program.graph_signature
    values: Any = program.graph.output_node().args[0]
    results, mutations, states = [], {}, {}
    for index, (spec, value) in enumerate(zip(signature.output_specs, values, strict=True)):
        if spec.kind in (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT):
            results += [] if value is None else [index]
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            mutations[spec.target] = index
        elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            states[str(spec.target)] = index
        elif spec.kind != OutputKind.TOKEN:
            raise UserError("the program returns gradients; export only its forward pass")
    outputs = {f"output_{position}": index for position, index in enumerate(results)}
    input_names = [spec.arg.name for spec in signature.input_specs]
    for input_name in filter(mutations.__contains__, input_names):
        outputs[_make_unique_name(f"{input_name}_updated", input_names)] = mutations[input_name]
    return outputs, states


def _make_output_tensor(result: Any) -> Expr:
    if isinstance(result, Complex):
        raise UserError("the model returns a complex tensor; return torch.view_as_real of it")
    if isinstance(result, sizes.SymbolicSize):
        return ops.size_tensor(result)
    return result if isinstance(result, Expr) else const(result)


def import_program(
    program: ExportedProgram, shapes: Shapes, max_dynamic_size: int | None = None
) -> tuple[Module, dict[str, Array]]:
    """Convert the core ATen `program` to a module and its weights.

    `shapes` contains the shapes of the dynamic inputs. The caller must enforce the guards of
    `program`.
    """
    translator = UnbackedTranslator(make_translator(program, shapes))
    outputs, states = _find_outputs(program)
    _reject_unsupported_operators(program.graph)
    if not (outputs or states):
        raise UserError("the model returns no tensor, so there is nothing to compile")
    required = set(_list_required_nodes(program.graph))
    stored = {**program.state_dict, **program.constants}
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    values: dict[Node, Any] = {}
    inputs: list[Var] = []
    names: dict[Constant, str] = {}
    state_pairs, initial_states = {}, {}
    for spec in program.graph_signature.input_specs:
        node, name = placeholders[spec.arg.name], str(spec.target)
        example = node.meta.get("val")
        if spec.kind == InputKind.USER_INPUT and isinstance(example, torch.Tensor):
            with add_error_context(f"input {node.name!r}", ()):
                shape = translator.translate_shape(example.shape)
                values[node] = var(node.name, shape, get_dtype_name(example.dtype))
            inputs.append(values[node])
        elif spec.kind == InputKind.USER_INPUT:
            values[node] = example  # Export fixed it at the example's value.
        elif name in states:
            initial = _import_weight(stored[name], name, {})
            if not isinstance(initial, Constant):
                raise UserError(f"the model mutates the complex buffer {name!r}; store it as reals")
            variable = Var(_make_unique_name(name, placeholders), initial.type)
            output_name = _make_unique_name(f"{name}_updated", outputs)
            values[node], outputs[output_name] = variable, states[name]
            state_pairs[variable.name], initial_states[variable.name] = output_name, initial.value
            inputs.append(variable)
        elif node in required:
            values[node] = _import_weight(stored[name], name, names)
    with open_import_scope(max_dynamic_size):
        results = _convert_graph(program.graph, values, translator)
    tensors = [_make_output_tensor(results[index]) for index in outputs.values()]
    mod = make_stateful(Module.of(inputs, tensors, outputs), state_pairs, initial_states)
    return extract_params(mod, names)

"""Export of a module or saved program to core ATen operators."""

import copy
import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from loopwright_runtime import UserError
from relay_like.frontend.pytorch.converter import get_memory_format, is_static
from relay_like.frontend.pytorch.dimensions import Axis, declare_example_axes, declare_program_axes
from relay_like.frontend.pytorch.guards import Shapes, get_input_examples
from relay_like.frontend.pytorch.operators import PRESERVED_OPERATORS
from relay_like.frontend.pytorch.ranges import resize_example, resolve_shapes
from relay_like.frontend.pytorch.scalars import check_scalars
from relay_like.frontend.pytorch.shape_kernels import infer_recurrent_shapes
from relay_like.frontend.pytorch.symbolic import get_traced_value

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def summarize_error(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def _load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    label = repr(os.fspath(path))
    message = f"{label} is not a .pt2 file, or is corrupt; write the file with torch.export.save"
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise UserError(message)
            file.seek(0)
            try:
                return torch.export.load(file)
            except Exception as error:
                raise UserError(f"{message} ({summarize_error(error)})") from error
    except OSError as error:
        raise UserError(f"cannot read the model {label}: {error.strerror}") from None


def _allow_unit_sizes(is_dynamic: bool) -> AbstractContextManager[None]:
    """Make torch record a guard when code compares a size to 0 or 1, instead of assuming >= 2."""
    config: Any = torch.fx.experimental._config
    context: AbstractContextManager[None] = config.patch(backed_size_oblivious=is_dynamic)
    return context


def _has_static_inputs(program: ExportedProgram) -> bool:
    return is_static([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])


def export_module(
    module: torch.nn.Module, arguments: Arguments, dynamic_axes: Sequence[Sequence[int]] = ()
) -> ExportedProgram:
    """Trace `module`. `dynamic_axes` lists the symbolic axes of each tensor in `arguments`."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    collection = ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, axes in zip(tensors, dynamic_axes, strict=False):
        collection[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    try:
        with _allow_unit_sizes(any(dynamic_axes)), infer_recurrent_shapes():
            specs = collection if any(dynamic_axes) else None
            return torch.export.export(module, *arguments, dynamic_shapes=specs, strict=False)
    except Exception as error:
        raise UserError(
            f"torch.export cannot trace the model with these inputs: {summarize_error(error)}\n"
            "Check that the model runs on these inputs, and that no branch or size depends on a "
            "tensor's values."
        ) from error


def decompose_program(program: ExportedProgram) -> ExportedProgram:
    """Return `program` decomposed into core ATen operators."""
    check_scalars(program)
    table = torch.export.default_decompositions()
    for operator in [op for op in table if str(op).removeprefix("aten.") in PRESERVED_OPERATORS]:
        del table[operator]
    if is_dynamic := not _has_static_inputs(program):
        # With examples, torch runs the guards' code, which it generates wrongly for **kwargs.
        # The guards themselves stay in the shape environment.
        program = copy.copy(program)
        program.example_inputs = None
    try:
        with _allow_unit_sizes(is_dynamic), infer_recurrent_shapes():
            core: ExportedProgram = program.run_decompositions(table)
    except Exception as error:
        raise UserError(
            f"torch cannot lower the model to core ATen: {summarize_error(error)}"
        ) from error
    return core


def _split_arguments(inputs: Any) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _copy_input(value: Any) -> Any:
    # Export merges inputs that are the same tensor object, so each one is cloned.
    # The memory format is kept, because torch's nearest interpolation depends on it.
    if isinstance(value, torch.Tensor):
        return value.detach().clone(memory_format=get_memory_format(value))
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _export_with_axes(
    module: torch.nn.Module, arguments: Arguments, axes: Sequence[Sequence[Axis]]
) -> tuple[ExportedProgram, Shapes]:
    """Export `module`, given the `axes` of each tensor in `arguments`."""
    leaves, structure = tree_flatten(arguments)
    examples = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def replace_tensors(tensors: Sequence[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        return structure.unflatten(
            [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        )

    def run_eagerly(tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = replace_tensors(tensors)
        signature = program.graph_signature
        mutated = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        stored = (*module.named_parameters(), *module.named_buffers())
        copies = {name: tensor.detach().clone() for name, tensor in stored if name in mutated}
        return torch.func.functional_call(module, copies, args, kwargs)

    traced = [
        resize_example(example, [axis.traced for axis in shape])
        for example, shape in zip(examples, axes, strict=True)
    ]
    dynamic_axes = [
        [index for index, axis in enumerate(shape) if not isinstance(axis.size, int)]
        for shape in axes
    ]
    program = decompose_program(export_module(module, replace_tensors(traced), dynamic_axes))
    named_axes = dict(zip(get_input_examples(program), axes, strict=True))
    return program, resolve_shapes(program, named_axes, examples, run_eagerly)


def _export_examples(
    module: torch.nn.Module, inputs: object, dynamic_shapes: Any
) -> tuple[ExportedProgram, Shapes]:
    arguments = _split_arguments(inputs)
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        builder: Any = dynamic_shapes
        dynamic_shapes = builder.dynamic_shapes(module, *arguments)
    args, kwargs = arguments = tree_map(_copy_input, arguments)
    if not dynamic_shapes:
        return decompose_program(export_module(module, arguments)), {}
    axes = declare_example_axes(module, args, kwargs, dynamic_shapes)
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    return _export_with_axes(module, arguments, [axes[id(tensor)] for tensor in tensors])


def _get_program_examples(program: ExportedProgram) -> Arguments:
    """Return the example inputs that `program` stores, or zeros if it has none."""
    if program.example_inputs:
        stored: Arguments = program.example_inputs
        return stored

    def create_example(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return get_traced_value(value) if isinstance(value, torch.SymInt) else value
        zeros = torch.zeros(list(map(get_traced_value, value.shape)), dtype=value.dtype)
        return zeros.contiguous(memory_format=get_memory_format(value))

    specs = program.graph_signature.input_specs
    nodes = zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)
    values = [node.meta.get("val") for spec, node in nodes if spec.kind.name == "USER_INPUT"]
    arguments: Arguments = program.call_spec.in_spec.unflatten(list(map(create_example, values)))
    return arguments


def _export_program(
    program: ExportedProgram,
    inputs: object,
    dynamic_shapes: object,
    shape: Mapping[str, Sequence[Any]],
    dims: Mapping[str, Any],
) -> tuple[ExportedProgram, Shapes]:
    if inputs is None and not (dynamic_shapes or shape or dims) and _has_static_inputs(program):
        return decompose_program(program), {}
    # A saved program has its guards only as code, which `module` includes if there are examples.
    # Tracing that module records them again.
    stored, program = _get_program_examples(program), copy.copy(program)
    program.example_inputs = stored
    module = program.module()
    if dynamic_shapes or (inputs is not None and not dims):
        if inputs is None:
            raise UserError("dynamic_shapes needs example_inputs; without them, use shape=")
        return _export_examples(module, inputs, dynamic_shapes)
    arguments = tree_map(_copy_input, stored if inputs is None else _split_arguments(inputs))
    example_shapes = [x.shape for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    ranks = [example.ndim for example in get_input_examples(program).values()]
    if list(map(len, example_shapes)) != ranks:
        raise UserError(
            f"example_inputs must have tensors of the ranks {ranks}, as the program has"
        )
    axes = declare_program_axes(program, shape, dims, None if inputs is None else example_shapes)
    return _export_with_axes(module, arguments, list(axes.values()))


def export_core_program(
    model: object,
    inputs: object,
    dynamic_shapes: object,
    shape: Mapping[str, Sequence[Any]],
    dims: Mapping[str, Any],
) -> tuple[ExportedProgram, Shapes]:
    """Return `model` in core ATen operators, and the shapes of its inputs if any is dynamic."""
    if shape and inputs is not None:
        raise UserError(
            "example_inputs and shape are mutually exclusive; pass only one of the two arguments"
        )
    if dynamic_shapes and (shape or dims):
        raise UserError("dynamic_shapes excludes shape and dims; pass only one")
    if isinstance(model, str | os.PathLike):
        model = _load_program(model)
    if isinstance(model, ExportedProgram):
        return _export_program(model, inputs, dynamic_shapes, shape, dims)
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UserError(
            "from_pytorch takes a torch.nn.Module (not TorchScript), an ExportedProgram or the "
            f"path of a .pt2 file, not a {type(model).__name__}"
        )
    if training := [name for name, submodule in model.named_modules() if submodule.training]:
        module_label = f"the submodule {training[0]!r}" if training[0] else "the module"
        raise UserError(
            f"{module_label} is in training mode; call model.eval() before importing the model"
        )
    if inputs is None:
        raise UserError(
            "example_inputs is required for a torch.nn.Module: from_pytorch(model, (x,))"
        )
    if dims:
        raise UserError("dims is for an exported program; for a module, pass dynamic_shapes")
    return _export_examples(model, inputs, dynamic_shapes)

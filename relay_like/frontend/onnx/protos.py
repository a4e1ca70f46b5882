"""Reading of ONNX files and tensors, and topological sorting of nodes."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from loopwright_runtime import UserError
from relay_like.ir.expr import DTYPES, Array, list_postorder


def read_model(source: object) -> tuple[onnx.ModelProto, Path | None]:
    """Return the validated model from `source`, and its path if `source` is a file."""
    if isinstance(source, onnx.ModelProto):
        return _validate_model(source, "the ModelProto"), None
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"from_onnx takes a path or an onnx.ModelProto, not a {type(source).__name__}; "
            "for a PyTorch module use from_pytorch"
        )
    label = repr(os.fspath(source))
    try:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    except OSError as error:
        raise UserError(f"cannot read the model {label}: {error.strerror}") from None
    except DecodeError:
        raise _make_invalid_model_error(label) from None
    return _validate_model(model, label), Path(source).absolute()


def _validate_model(model: onnx.ModelProto, label: str) -> onnx.ModelProto:
    # A file that is truncated between two fields still parses, without the later fields.
    if not (model.graph.output and model.opset_import):
        raise _make_invalid_model_error(label)
    return model


def _make_invalid_model_error(label: str) -> UserError:
    return UserError(
        f"{label} is not an ONNX model, or is truncated or corrupt; export or download the model "
        "again"
    )


def get_dtype_name(element_type: int) -> str:
    if element_type in onnx.helper.get_all_tensor_dtypes():
        name = "string" if element_type == onnx.TensorProto.STRING else None
        return validate_dtype(name or onnx.helper.tensor_dtype_to_np_dtype(element_type).name)
    raise UserError(f"element type {element_type} is not a valid ONNX TensorProto data type")


def validate_dtype(name: str) -> str:
    if name not in DTYPES:
        raise UserError(
            f"{name} tensors are not supported; export the model with {', '.join(DTYPES)} only"
        )
    return name


def _resolve_location(location: str, model_path: Path) -> Path:
    """Return the real path of the external data `location`, relative to `model_path`.

    Reject a path outside the model's directory, so that a model cannot read the user's other files.
    """
    if os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
        raise UserError(
            f"external data location {location!r} is outside the model's directory; save the model "
            "again with its data file in the same directory"
        )
    directory = model_path.parent.resolve()
    path = (directory / location).resolve()
    # The Hugging Face cache links to `blobs` in the repository's directory, or in the cache's root.
    blob_directories = [parent / "blobs" for parent in directory.parents]
    if not any(
        map(path.is_relative_to, [directory, model_path.resolve().parent, *blob_directories])
    ):
        raise UserError(
            f"external data location {location!r} is a symbolic link to {str(path)!r}, outside the "
            "model's directory; copy that file into the model's directory"
        )
    return path


def _read_external_tensor(tensor: onnx.TensorProto, model_path: Path) -> Array:
    """Read the external data of `tensor` by its real path, as `onnx` rejects symbolic links."""
    resolved = copy.deepcopy(tensor)
    locations = [entry for entry in resolved.external_data if entry.key == "location"]
    path = _resolve_location(locations[-1].value if locations else "", model_path)
    for entry in locations:
        entry.value = path.name
    return onnx.numpy_helper.to_array(resolved, str(path.parent))


def read_tensor(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, model_path: Path | None
) -> Array:
    """Return `tensor` as a dense array. External data is resolved relative to `model_path`."""
    if isinstance(tensor, onnx.SparseTensorProto):
        values, indices = (
            read_tensor(tensor.values, model_path),
            read_tensor(tensor.indices, model_path),
        )
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        np.put(
            dense,
            indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape),
            values,
        )
        return dense
    is_external = onnx.external_data_helper.uses_external_data(tensor)
    if is_external and model_path is None:
        raise UserError(
            f"tensor {tensor.name!r} has external data; pass the model's path instead of a "
            "ModelProto"
        )
    try:
        if is_external and model_path is not None:
            return _read_external_tensor(tensor, model_path)
        return onnx.numpy_helper.to_array(tensor)
    except UserError as error:
        raise UserError(f"cannot read tensor {tensor.name!r}: {error}") from None
    except (OSError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        fix = (
            "put the complete data file in the model's directory"
            if is_external
            else "the model is corrupt"
        )
        raise UserError(f"cannot read tensor {tensor.name!r} ({str(error)!r}); {fix}") from None


def get_initializers(
    graph: onnx.GraphProto,
) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {tensor.name: tensor for tensor in graph.initializer} | sparse


def get_domain(proto: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def get_opset_versions(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {get_domain(opset): opset.version for opset in proto.opset_import}


def get_node_label(node: onnx.NodeProto) -> str:
    """Return the name of `node`, or of its first output if the node is unnamed."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def iter_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def iter_input_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the input names of `node`, including those that its subgraphs capture."""
    yield from filter(None, node.input)
    for graph in iter_subgraphs(node):
        local_names = {value.name for value in graph.input} | set(get_initializers(graph))
        local_names.update(name for inner in graph.node for name in inner.output)
        yield from (
            name
            for inner in graph.node
            for name in iter_input_names(inner)
            if name not in local_names
        )
        yield from (value.name for value in graph.output if value.name not in local_names)


def find_required_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> list[onnx.NodeProto]:
    """Return the `nodes` that `outputs` depend on, in topological order."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise UserError(f"tensor {name!r} has more than one producer; export a valid model")

    def find_producers(names: Iterable[str]) -> list[int]:
        return [producers[name] for name in names if name in producers]

    order = list_postorder(
        sorted(find_producers(outputs)),
        lambda index: find_producers(iter_input_names(nodes[index])),
    )
    return [nodes[index] for index in order]

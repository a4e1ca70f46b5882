"""The ONNX importer. Only this package imports `onnx`, and only on first use."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from relay_like.frontend.decompose.data_dependent.scope import open_import_scope
from relay_like.ir.expr import Array, Module
from tir import Size

if TYPE_CHECKING:
    import onnx

    from relay_like.frontend.onnx.converter import CustomOps


def from_onnx(
    model: str | os.PathLike[str] | onnx.ModelProto,
    shape: Mapping[str, Sequence[Size]] | None = None,
    *,
    dims: Mapping[str, Size] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    custom_ops: CustomOps | None = None,
    max_dynamic_size: int | None = None,
) -> tuple[Module, dict[str, Array]]:
    """Import `model`, an ONNX model or its path, as a module and its weights.

    `shape` maps input names to shapes, and `dims` maps symbolic dimensions to sizes. A size is an
    integer, a `Dim` for a range, or an expression of other axes' `Dim`s. `outputs` names the
    tensors to return instead of the model's outputs; unused nodes are removed. `inputs` names
    tensors that become inputs, in place of the nodes that compute them.
    `state` maps inputs to the tensors that are their next values. The model keeps these between
    runs, starting at zeros, and returns one only if `outputs` names it.
    `custom_ops` maps "domain::Type", or "Type" in any domain, to a function that takes a node's
    inputs, and its attributes as keywords, and returns its outputs.
    `max_dynamic_size` bounds each data-dependent size that the graph does not bound.
    """
    from relay_like.frontend.onnx.model import import_model

    with open_import_scope(max_dynamic_size):
        return import_model(model, shape, dims, inputs, outputs, state, custom_ops)

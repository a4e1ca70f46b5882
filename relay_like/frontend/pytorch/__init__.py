"""The PyTorch importer, based on `torch.export` and core ATen. It imports torch on first use."""

import importlib.util
from collections.abc import Mapping, Sequence

from loopwright_runtime import UserError
from relay_like.ir.expr import Array, Module
from tir import Size


def from_pytorch(
    model: object,
    example_inputs: object = None,
    *,
    dynamic_shapes: object = None,
    shape: Mapping[str, Sequence[Size]] | None = None,
    dims: Mapping[str, Size] | None = None,
    max_dynamic_size: int | None = None,
) -> tuple[Module, dict[str, Array]]:
    """Import a `torch.nn.Module`, an `ExportedProgram` or a .pt2 file as a module and its weights.

    `example_inputs` is a tuple of `forward`'s arguments, or a dict of them by keyword.
    `dynamic_shapes` specifies the ranges of their axes, as for `torch.export.export`, and also
    accepts `relay_like.Dim`. An exported program needs no examples: it keeps its own ranges, which
    `shape` overrides by input name and `dims` by symbol name.
    `max_dynamic_size` bounds each data-dependent size that the graph does not bound.

    Each input that `model` mutates in place is returned as an additional output, `NAME_updated`.
    Each buffer that it mutates becomes a state, which starts at the buffer's current value.
    The weights are copied, so later changes to `model` do not affect them.
    """
    if importlib.util.find_spec("torch") is None:
        raise UserError("importing from PyTorch needs torch: in a clone, pip install '.[torch]'")
    from relay_like.frontend.pytorch.export import export_core_program
    from relay_like.frontend.pytorch.graph_importer import import_program

    exported = export_core_program(model, example_inputs, dynamic_shapes, shape or {}, dims or {})
    return import_program(*exported, max_dynamic_size)

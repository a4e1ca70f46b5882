"""Apply a graph's in-place changes to its inputs.

The compiled program is functional: it returns the final value of each input that the graph mutates.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from loopwright.torch_backend.weights import count_spanned_elements
from loopwright_runtime import UserError
from relay_like.frontend.pytorch.guards import get_input_examples
from relay_like.ir.expr import Module, find_consumers, list_nodes
from relay_like.ops.control.run_time_sizes import UpdateSlice
from relay_like.patterns import match_op

ALIASING_REASON = "the graph changes an input in place that shares memory with another input"


def find_mutated_inputs(
    traced: ExportedProgram, program: ExportedProgram, tensors: Sequence[Tensor]
) -> list[int]:
    """Return the index of the input that each leading output of `program` replaces.

    `program` is the functional form of `traced`, and `tensors` are its inputs.
    """
    names, specs = list(get_input_examples(program)), program.graph_signature.output_specs
    if any(x.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION) for x in specs):
        raise UserError("the graph has effects other than changing an input in place")
    indices = [names.index(str(x.target)) for x in specs if x.kind != OutputKind.USER_OUTPUT]
    tags = (tag for node in traced.graph.nodes for tag in getattr(node.target, "tags", ()))
    if indices and torch.Tag.inplace_view in tags:
        raise UserError("the graph changes an input in place, and a tensor's shape or strides")
    if indices and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise UserError(
            "the graph changes an input in place with gradients enabled; call the model under "
            "torch.no_grad()"
        )
    return indices


def find_donated_inputs(mod: Module, mutated: Sequence[int]) -> list[int | None]:
    """Return, for each output of `mod`, the index of an input whose memory it may have, or None.

    The last outputs replace the `mutated` inputs. One may overwrite its input if it is a slice
    update of it, and nothing else reads the old value. After a failure, eager PyTorch can then
    repeat the call.
    """
    main = mod.main
    consumers = find_consumers(list_nodes(main.roots))
    donated: list[int | None] = [None] * (len(main.outputs) - len(mutated))
    for index, output in zip(mutated, main.outputs[len(donated) :], strict=True):
        x = main.params[index]
        is_update = match_op(output, UpdateSlice) and output.args[0] is x
        is_dead = consumers[x] == [output] and x not in main.roots
        donated.append(index if is_update and is_dead else None)
    return donated


@contextmanager
def restore_values(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Undo the changes that the block makes to the elements of `tensors`."""
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        write_values(tensors, copies)


@torch.no_grad()
def write_values(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        if value is tensor:
            torch.autograd.graph.increment_version(tensor)
        else:
            tensor.copy_(value)


class AliasDetector:
    """Tests whether a `mutated` input overlaps another, given the layouts of `tensors`."""

    def __init__(self, tensors: Sequence[Tensor], mutated: Sequence[int]) -> None:
        spans = [count_spanned_elements(x) * x.element_size() for x in tensors]
        self._byte_counts = np.array(spans, np.int64)
        self._is_mutated = np.isin(np.arange(len(tensors)), mutated)

    def has_aliases(self, tensors: Sequence[Tensor]) -> bool:
        starts = np.array(list(map(Tensor.const_data_ptr, tensors)), np.int64)
        order = np.argsort(starts)
        order = order[self._byte_counts[order] > 0]
        starts, is_mutated = starts[order], self._is_mutated[order]
        ends = starts + self._byte_counts[order]
        overlaps_previous = starts[1:] < np.maximum.accumulate(ends)[:-1]
        overlaps_next = starts[1:] < ends[:-1]
        return bool((overlaps_previous & is_mutated[1:] | overlaps_next & is_mutated[:-1]).any())

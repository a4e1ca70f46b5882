"""Reproduce the strides and aliasing of eager PyTorch's results.

Code that runs after the graph may call `view` on a result, or mutate a result through an alias.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopwright_runtime import UserError
from relay_like.frontend.pytorch.symbolic import SYMBOLIC_TYPES, SizeTranslator
from tir import Size

Evaluate = Callable[[Size], int]


class _Layout(NamedTuple):
    """A result's layout. Its indices refer to the inputs followed by the results."""

    first_identical: int  # the first tensor that is the same Python object
    first_alias: int  # the first tensor with the same storage
    storage_size: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from an aliased input's offset, or else from the start of the storage
    is_unaliased: bool


class _SymbolicLayout(NamedTuple):
    """The fields of a `_Layout` that vary with the input shapes."""

    storage_size: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size

    def specialize_layout(self, layout: _Layout, evaluate: Evaluate) -> _Layout:
        return _Layout(
            layout.first_identical,
            layout.first_alias,
            evaluate(self.storage_size),
            tuple(map(evaluate, self.shape)),
            tuple(map(evaluate, self.strides)),
            evaluate(self.offset),
            layout.is_unaliased,
        )


class ResultLayouts:
    """The layouts of the results of `eager`, recorded from one run on `inputs`."""

    def __init__(self, eager: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        with torch.no_grad():
            example = eager(*inputs)
        self._is_single = isinstance(example, Tensor)
        outputs = [example] if self._is_single else list(example)
        values = [*inputs, *outputs]
        self._constants = {
            index: output for index, output in enumerate(outputs) if not isinstance(output, Tensor)
        }
        self._layouts = [
            _read_layout(output, values, len(inputs)) if _is_strided(output) else None
            for output in outputs
        ]
        self._input_count = len(inputs)
        self._symbolic_layouts: dict[int, _SymbolicLayout] = {}
        self._symbolic_scalars: set[int] = set()

    def is_input_aliased(self, index: int) -> bool:
        return any(layout and layout.first_alias == index for layout in self._layouts)

    def generalize_layouts(
        self, traced: Sequence[Any], translator: SizeTranslator, evaluate: Evaluate
    ) -> None:
        """Find a symbolic layout for each result, given the `traced` results with symbolic sizes.

        `evaluate` returns the sizes of the recorded run. Traced strides may differ from eager
        strides, so a symbolic layout must reproduce the recorded layout.
        """
        for index, (layout, result) in enumerate(zip(self._layouts, traced, strict=True)):
            if isinstance(result, SYMBOLIC_TYPES):
                self._symbolic_scalars.add(index)
            if layout is None:
                continue
            for candidate in _list_symbolic_layouts(layout, result, translator, self._input_count):
                if candidate.specialize_layout(layout, evaluate) == layout:
                    self._symbolic_layouts[index] = candidate
                    break
            else:
                raise UserError(f"the strides of result {index} differ from the traced ones")

    def specialize_layouts(self, evaluate: Evaluate) -> ResultLayouts:
        """Return the generalized layouts at the sizes that `evaluate` gives."""
        specialized = copy.copy(self)
        specialized._layouts = list(self._layouts)
        for index, symbolic in self._symbolic_layouts.items():
            if layout := self._layouts[index]:
                specialized._layouts[index] = symbolic.specialize_layout(layout, evaluate)
        return specialized

    def insert_constants(self, outputs: Sequence[Tensor]) -> list[Any]:
        """Return `outputs` with eager's non-tensor results restored.

        A library omits None results and returns Python numbers as tensors.
        """
        remaining = iter(outputs)
        values: list[Any] = []
        for index in range(len(self._layouts)):
            output = None if self._constants.get(index, 0) is None else next(remaining)
            if output is not None and index in self._symbolic_scalars:
                values.append(output.item())
            else:
                values.append(self._constants.get(index, output))
        return values

    def apply_layouts(self, inputs: Sequence[Tensor], outputs: Sequence[Any], are_new: bool) -> Any:
        """Return `outputs` in the recorded layouts. If `are_new`, their memory may be reused."""
        values: list[Any] = list(inputs)
        memories: dict[int, Tensor] = {}
        for layout, output in zip(self._layouts, outputs, strict=True):
            if layout is None:
                result = output
            elif layout.first_identical < len(values):
                result = values[layout.first_identical]
            elif layout.first_alias < len(inputs):
                base = inputs[layout.first_alias].detach()
                offset = int(base.storage_offset()) + layout.offset
                result = base.as_strided(layout.shape, layout.strides, offset)
            elif are_new and layout.is_unaliased and output.stride() == layout.strides:
                result = output
            else:
                if layout.first_alias not in memories:
                    memories[layout.first_alias] = output.new_empty(layout.storage_size)
                result = _copy_to_layout(output, memories[layout.first_alias], layout)
            values.append(result)
        return values[-1] if self._is_single else tuple(values[len(inputs) :])


def _list_symbolic_layouts(
    layout: _Layout, traced: Tensor, translator: SizeTranslator, input_count: int
) -> list[_SymbolicLayout]:
    """Return the layout of `traced`, and a dense layout with the axis order of `layout`."""
    shape, strides = map(translator.translate_shape, (traced.shape, traced.stride()))
    byte_count, offset = translator.translate_shape(
        (traced.untyped_storage().nbytes(), traced.storage_offset())
    )
    if layout.first_alias < input_count:
        return [_SymbolicLayout(layout.storage_size, shape, strides, offset)]
    dense_strides = list(strides)
    span: Size = 1
    for axis in sorted(range(len(shape)), key=lambda a: (layout.strides[a], layout.shape[a] != 1)):
        dense_strides[axis], span = span, span * shape[axis]
    return [
        _SymbolicLayout(byte_count // traced.element_size(), shape, strides, offset),
        _SymbolicLayout(span, shape, tuple(dense_strides), 0),
    ]


def _copy_to_layout(output: Tensor, memory: Tensor, layout: _Layout) -> Tensor:
    result = memory.as_strided(layout.shape, layout.strides, layout.offset).detach()
    # `copy_` rejects a destination with a broadcast axis.
    distinct = tuple(slice(None if stride else 1) for stride in layout.strides)
    result[distinct].copy_(output[distinct])
    return result


def _is_strided(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _read_layout(output: Tensor, values: Sequence[Any], input_count: int) -> _Layout:
    storage = output.untyped_storage()
    aliases = [
        index
        for index, value in enumerate(values)
        if _is_strided(value) and value.untyped_storage() is storage
    ]
    if any(values[index].dtype != output.dtype for index in aliases):
        raise UserError("a result shares memory with a tensor of another dtype")
    if any(values[index].is_conj() or values[index].is_neg() for index in aliases):
        raise UserError("a result shares memory with a lazily conjugated or negated tensor")
    if sum(index < input_count for index in aliases) > 1:
        raise UserError("a result is a view of memory that several inputs share")
    base_offset = values[aliases[0]].storage_offset() if aliases[0] < input_count else 0
    return _Layout(
        first_identical=next(index for index in aliases if values[index] is output),
        first_alias=aliases[0],
        storage_size=storage.nbytes() // output.element_size(),
        shape=tuple(output.shape),
        strides=output.stride(),
        offset=int(output.storage_offset() - base_offset),
        is_unaliased=len(aliases) == 1,
    )

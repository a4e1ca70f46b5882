"""Decide whether a traced program is valid for the arguments of a call."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from loopwright.torch_backend.results import Evaluate
from relay_like.frontend.pytorch.guards import (
    Shapes,
    collect_guards,
    get_input_examples,
    make_translator,
)
from relay_like.frontend.pytorch.symbolic import SizeTranslator, get_expression, get_traced_value
from tir import Size, sizes

_MAX_STRIDE = 2**40


class _InputType(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    stride_class: Hashable


class Signature:
    """The shapes, strides and guards of the inputs of `program`, with the symbols of `shapes`."""

    def __init__(self, program: ExportedProgram, shapes: Shapes) -> None:
        examples = list(get_input_examples(program).values())
        bindings = dict(make_translator(program, shapes).bindings)
        for stride in (stride for example in examples for stride in example.stride()):
            if (symbol := get_expression(stride)).is_Symbol and symbol not in bindings:
                name = f"stride_{symbol}"
                bindings[symbol] = sizes.Symbol(name, 0, _MAX_STRIDE, get_traced_value(stride)).size
        self.translator = SizeTranslator(bindings)
        declared = [
            _InputType(
                self.translator.translate_shape(x.shape),
                self.translator.translate_shape(x.stride()),
                _classify_strides(x),
            )
            for x in examples
        ]
        self._types = list(dict.fromkeys(declared))
        self._type_indices = list(map(self._types.index, declared))
        slacks = map(self.translator.translate_condition, collect_guards(program))
        self._slacks = [slack for slack in slacks if sizes.get_min(slack) < 0]

    def match_inputs(self, tensors: Sequence[Tensor]) -> tuple[Evaluate, list[int]] | None:
        """Return an evaluator of sizes for `tensors`, or None if the program is not valid for them.

        The returned list has the indices of the tensors whose strides are equivalent but not equal
        to the traced strides, such as `tokens[:, -1:]` in successive calls.
        """
        # A growing cache makes this run on every call, so equal layers are checked only once.
        layouts = map(Tensor.size, tensors), map(Tensor.stride, tensors)
        keys = list(zip(self._type_indices, *layouts, strict=True))
        distinct = dict(zip(keys, tensors, strict=True))
        values: dict[sizes.Symbol, int] = {}
        pairs = [(self._types[index].shape, tuple(shape)) for index, shape, _ in distinct]
        pairs += [(self._types[index].strides, strides) for index, _, strides in distinct]
        for declared, given in pairs:
            if len(declared) != len(given):
                return None
            for size, value in zip(declared, given, strict=True):
                if not isinstance(size, int) and (linear := sizes.split_linear_size(size)):
                    values.setdefault(linear[0], (value - linear[2]) // linear[1])
        if not all(symbol.min <= value <= symbol.max for symbol, value in values.items()):
            return None

        @functools.cache
        def evaluate(size: Size) -> int:
            return size if isinstance(size, int) else int(sizes.evaluate_size(size, values))

        inexact = set()
        for key, tensor in distinct.items():
            index, shape, strides = key
            if tuple(map(evaluate, self._types[index].shape)) != shape:
                return None
            if tuple(map(evaluate, self._types[index].strides)) != strides:
                if _classify_strides(tensor) != self._types[index].stride_class:
                    return None
                inexact.add(key)
        if not all(evaluate(slack) >= 0 for slack in self._slacks):
            return None
        return evaluate, [
            index for index, key in enumerate(keys if inexact else ()) if key in inexact
        ]


def _classify_strides(tensor: Tensor) -> Hashable:
    """Return the stride properties of `tensor` that determine views, copies and memory formats."""
    shape, strides = (list(map(get_traced_value, x)) for x in (tensor.shape, tensor.stride()))
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    meta = torch.empty_strided(shape, strides, device="meta")
    return torch._prims_common.suggest_memory_format(meta), tuple(
        (min(stride, 2), tuple((stride > other, stride == n * other) for n, other in axes))
        for _, stride in axes
    )

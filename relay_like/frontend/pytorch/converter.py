"""The ATen converter interface.

A converter takes a `NodeContext`, followed by the node's ATen arguments. It returns an expression
or a list of expressions, each of which is then cast to the dtype that torch inferred.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.pytorch.symbolic import SizeTranslator, get_traced_value
from relay_like.ir.expr import DTYPES, Array, Expr, const
from tir import Size
from tir.ir.sizes import SymbolicSize, to_static

Converter = Callable[..., Any]
Operand = Expr | float | Size
Sizes = Sequence[Size] | Size


def get_dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if dtype.is_complex:
        raise UserError(
            f"a {name} tensor is supported only inside a model; pass torch.view_as_real of it"
        )
    if name not in DTYPES:
        raise UserError(
            f"{name} tensors are not supported; convert the model, for example with model.float()"
        )
    return name


def view_as_array(tensor: torch.Tensor) -> Array:
    """Return a numpy view of the CPU `tensor`. Unlike `numpy()`, this keeps it resizable."""
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:  # numpy cannot import this dtype.
        return np.from_dlpack(tensor.view(torch.uint16)).view("bfloat16")
    return np.from_dlpack(tensor)


def is_static(value: object) -> bool:
    """Return whether `value` contains no symbolic size or symbolic scalar."""
    if isinstance(value, tuple | list):
        return all(map(is_static, value))
    if isinstance(value, torch.Tensor):
        return all(isinstance(size, int) for size in value.shape)
    return not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def get_memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """Return channels-last if `tensor` is dense only in that format, otherwise contiguous."""
    if not is_static(tensor):  # A test of symbolic strides would record a guard.
        shape, strides = (list(map(get_traced_value, x)) for x in (tensor.shape, tensor.stride()))
        tensor = torch.empty_strided(shape, strides, device="meta")
    channels_last = torch.channels_last_3d if tensor.ndim == 5 else torch.channels_last
    if tensor.is_contiguous(memory_format=channels_last) and not tensor.is_contiguous():
        return channels_last
    return torch.contiguous_format


@dataclass(frozen=True)
class NodeContext:
    """A node, with the type that torch inferred for its first result."""

    node: torch.fx.Node
    translator: SizeTranslator

    @property
    def results(self) -> Sequence[torch.Tensor]:
        value = self.node.meta["val"]
        return value if isinstance(value, tuple | list) else [value]

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.translator.translate_shape(self.results[0].shape)

    @property
    def dtype(self) -> str:
        """The dtype of the result, or of its parts if it is complex."""
        return get_dtype_name(self.results[0].dtype.to_real())


def _make_meta_operand(x: torch.Tensor | float) -> Any:
    """Return an operand with the dtype and rank of `x`, which determine type promotion."""
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty([1] * x.ndim, dtype=x.dtype, device="meta")


def infer_common_dtype(context: NodeContext) -> str:
    """Return the dtype in which torch compares the node's two positional operands."""
    examples: Any = map_arg(context.node.args, lambda x: get_traced_value(x.meta["val"]))
    dtype = get_dtype_name(torch.result_type(*map(_make_meta_operand, examples)))
    return dtype.replace("bool", "uint8")


def cast_operand(value: Operand, dtype: str) -> Expr:
    if isinstance(value, SymbolicSize):
        return ops.cast(ops.size_tensor(value), dtype)
    return (
        ops.cast(value, dtype) if isinstance(value, Expr) else _make_scalar_constant(value, dtype)
    )


def _make_scalar_constant(value: float, dtype: str) -> Expr:
    """Return `value` as a constant of `dtype`. Out-of-range integers wrap, as in torch."""
    if np.dtype(dtype).kind in "iu" and math.isfinite(value):
        value = int(value)  # The conversion of a negative float to an unsigned type is undefined.
    return const(const(value, "float64" if isinstance(value, float) else None).value.astype(dtype))


def expand_per_axis(values: Sizes, rank: int) -> list[int]:
    """Return `values` as a list, repeating a single value for each of `rank` axes."""
    items = values if isinstance(values, Sequence) else [values]
    value_list = [to_static(item, "a window's size, stride, padding or dilation") for item in items]
    return value_list * rank if len(value_list) == 1 else value_list

"""Operators without operands, whose values depend on run-time sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import tir
from loopwright_runtime import UserError
from relay_like.ir.expr import Expr, TensorType, const, to_shape
from relay_like.ops.injective import Injective
from relay_like.ops.views import Index
from tir import Size
from tir.ir.dtypes import INTEGERS, get_limits
from tir.ir.layout import Shape
from tir.ir.sizes import get_bounds, is_static


@dataclass(frozen=True)
class SizeTensor(Injective):
    """A vector of `values`, or a scalar if `is_scalar`."""

    name = "size_tensor"

    values: Shape
    dtype: str
    is_scalar: bool

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType(() if self.is_scalar else (len(self.values),), self.dtype)

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        values = [tir.cast(tir.to_index(value), self.dtype) for value in self.values]
        return values[0] if len(values) == 1 else tir.choose(index[0], values)


@dataclass(frozen=True)
class Arange(Injective):
    """The vector 0, 1, ..., `count` - 1."""

    name = "arange"

    count: Size
    dtype: str

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType((self.count,), self.dtype)

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        return tir.cast(tir.to_index(index[0]), self.dtype)


def is_representable(size: Size, dtype: str) -> bool:
    """Return whether every value of `size` is within the limits of `dtype`."""
    if dtype not in (*INTEGERS, "bool"):
        return True
    (min_value, max_value), (lowest, highest) = get_limits(dtype), get_bounds(size)
    return min_value <= lowest and highest <= max_value


def _check_representable(size: Size, dtype: str) -> None:
    if not is_representable(size, dtype):
        raise UserError(f"{dtype} cannot represent every value of {size}: use a wider dtype")


def size_tensor(sizes: Size | Sequence[Size], dtype: str = "int64") -> Expr:
    """Return `sizes` as a scalar tensor if it is a single size, or as a vector if a sequence."""
    values = to_shape(sizes if isinstance(sizes, Sequence | np.ndarray) else [sizes])
    op = SizeTensor(values, dtype, not isinstance(sizes, Sequence | np.ndarray))
    for value in values:
        _check_representable(value, dtype)
    if is_static(values):
        return const(np.array(values[0] if op.is_scalar else values, dtype))
    return op()


def arange(count: Size, dtype: str = "int64") -> Expr:
    """Return the vector 0, 1, ..., `count` - 1."""
    (extent,) = to_shape([count])
    call = Arange(extent, dtype)()
    _check_representable(tir.ir.sizes.maximum(extent - 1, 0), dtype)
    return const(np.arange(extent).astype(dtype)) if isinstance(extent, int) else call

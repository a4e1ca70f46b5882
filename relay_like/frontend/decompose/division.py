"""Checks for integer division by zero, which is an error in PyTorch and ONNX Runtime."""

from dataclasses import dataclass

import tir
from loopwright_runtime import UserError
from relay_like.frontend.decompose.values import is_float
from relay_like.interpreter import fold, fold_sizes
from relay_like.ir.expr import Expr, Op, TensorType
from tir import sizes


@dataclass(frozen=True)
class CheckDivisor(Op):
    """Copy an integer tensor, and fail at run time if any element is 0.

    It is not `Pointwise`: a fused kernel may skip elements, or evaluate padding that holds 0.
    """

    name = "check_divisor"

    def infer_type(self, *args: TensorType) -> TensorType:
        return args[0]

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (divisor,) = args

        def check_element(*index: tir.Expr) -> tir.Expr:
            is_zero = tir.cast(tir.apply("eq", divisor[index], 0), "int64")
            return divisor[index] + tir.cast(tir.checked_index(is_zero, 1), result.dtype)

        return tir.compute(self.name, result.shape, check_element)


def check_divisor(dividend: Expr, divisor: Expr) -> Expr:
    """Return `divisor` with a check for integer zeros.

    A constant is checked at import time, and any other tensor at run time.
    """
    if is_float(divisor) or not (dividend.size and divisor.size):
        return divisor
    values = fold(divisor)
    if values is None:
        folded = fold_sizes(divisor)
        is_positive = folded is not None and all(sizes.get_min(size) > 0 for size in folded.flat)
        return divisor if is_positive else CheckDivisor()(divisor)
    if not values.all():
        raise UserError("integer division by zero: the constant divisor contains 0")
    return divisor

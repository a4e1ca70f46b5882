"""The base class of operators that consumers can inline."""

from dataclasses import dataclass

import tir
from relay_like.ir.expr import Op, TensorType
from relay_like.ops.views import Index


@dataclass(frozen=True)
class Injective(Op):
    """An operator that computes each result element independently, so consumers can inline it."""

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        raise NotImplementedError

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        return tir.compute(self.name, result.shape, lambda *i: self.compute_element(i, *args))

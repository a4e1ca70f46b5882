"""The softmax of attention under a causal or sliding-window mask."""

from dataclasses import dataclass

import tir
from relay_like.ir.expr import Op, TensorType
from relay_like.ops.reductions import Softmax
from schedules.workloads.definitions import Band, mask_outside_band


@dataclass(frozen=True)
class BandSoftmax(Op):
    """A softmax along the last axis, in which row i has only the columns i + lower to i + upper.

    `band` is (lower, upper), where None is no limit. The other columns count as -inf.
    """

    name = "band_softmax"

    band: Band
    zero_masked_rows: bool = False

    def infer_type(self, *args: TensorType) -> TensorType:
        return Softmax(len(args[0].shape) - 1).infer_type(*args)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        masked = tir.compute(
            "masked", x.shape, lambda *i: mask_outside_band(x[i], self.band, i[-2], i[-1])
        )
        return Softmax(len(x.shape) - 1, self.zero_masked_rows).lower(result, masked)

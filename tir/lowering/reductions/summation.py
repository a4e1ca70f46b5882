"""Choose where a long float32 sum accumulates in float64, to bound its rounding error.

The error of a serial sum grows with its length, linearly if the terms are similar. A long sum is
split into blocks, which are summed in float32 and then added to a float64 total.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tir.ir import index
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.lowering.iteration import IterationState
from tir.scheduling.loops import Loop

MAX_SERIAL_SUM_LENGTH, BLOCK_LENGTH = 64, 16
# A GEMM is compute-bound, so it uses blocks as long as a BLAS library's.
MAX_GEMM_SERIAL_SUM_LENGTH, GEMM_BLOCK_LENGTH = 1024, 256
MAX_GEMM_DEPTH = 8192  # up to this many terms, panels of any length are combined in float32


@dataclass(frozen=True)
class Blocking:
    """A blocked sum. A block ends every `period` iterations of `loop`, counted from the last."""

    loop: Loop
    period: int

    def is_block_end(self, state: IterationState) -> Expr:
        step, extent = state.opened[self.loop]
        return index.equal((extent - 1 - step) % self.period, 0)


def choose_blocking(state: IterationState, kind: Op, term: Expr) -> Blocking | None:
    """Return the blocking of the innermost sum of `term`, or None if the sum is short enough."""
    nest = state.nest
    extents = _get_serial_extents(state, nest.order[nest.register_level :])
    max_length, block_length = MAX_SERIAL_SUM_LENGTH, BLOCK_LENGTH
    if _is_gemm(state, term):
        max_length, block_length = MAX_GEMM_SERIAL_SUM_LENGTH, GEMM_BLOCK_LENGTH
    if not _is_float32_sum(kind, term) or math.prod(extents.values()) <= max_length:
        return None
    inner_length = 1
    for loop, extent in reversed(extents.items()):
        if inner_length * extent > block_length and nest.marks.get(loop) != "skip_zeros":
            max_period = max(block_length // inner_length, 1)
            # A power-of-two period needs no division.
            return Blocking(loop, 1 << (max_period.bit_length() - 1))
        inner_length *= extent
    return None


def choose_partial_dtype(state: IterationState, reduced: Expr) -> str:
    """Return the dtype of the buffer that combines the panels of the reduction `reduced`."""
    nest, (term, *axes) = state.nest, reduced.args
    extents = _get_serial_extents(state, nest.order[nest.accumulator_level : nest.register_level])
    is_long = math.prod(extents.values()) > MAX_SERIAL_SUM_LENGTH
    if _is_gemm(state, term):
        is_long &= math.prod(axis.hi + 1 for axis in axes) > MAX_GEMM_DEPTH
    return "float64" if is_long and _is_float32_sum(reduced.combiner, term) else reduced.dtype


def _is_float32_sum(kind: Op, term: Expr) -> bool:
    return kind is Op.ADD and term.dtype == "float32"


def _is_gemm(state: IterationState, term: Expr) -> bool:
    """Return whether the product `term` is summed in a register tile or reuses both factors."""
    if term.op not in (Op.MUL, Op.DOT):
        return False
    left, right = (factor.free_variables for factor in term.args)
    return state.nest.tile is not None or not (left <= right or right <= left)


def _get_serial_extents(state: IterationState, loops: Sequence[Loop]) -> dict[Loop, int]:
    """Return the extents of the `loops` whose iterations accumulate serially into one element."""
    nest, opened = state.nest, state.open_all_loops().opened
    return {
        loop: opened[loop][0].hi + 1
        for loop in loops
        if loop in nest.reduction_loops - nest.rfactor_loops and nest.marks.get(loop) != "vectorize"
        if loop not in nest.tensorized_loops
    }

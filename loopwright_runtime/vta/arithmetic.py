"""The effect of a GEMM or ALU instruction on the accumulators, vectorized over its steps."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np

from loopwright_runtime.arrays import Array
from loopwright_runtime.vta.encoding import AluOpcode, Instruction, Opcode

_MAX_FLOAT32_DEPTH = 2**24 // 128**2
_MAX_BATCH_STEPS = 1 << 12  # bounds the size of temporaries


def _shift_right(value: Array, count: Array) -> Array:
    if count.min() >= 0:
        return np.asarray(value >> count)
    return np.asarray(value >> np.maximum(count, 0) << np.maximum(-count.astype(np.int64), 0))


_ALU_FUNCTIONS: Mapping[int, Callable[[Array, Array], Array]] = {
    AluOpcode.MIN: np.minimum,
    AluOpcode.MAX: np.maximum,
    AluOpcode.ADD: np.add,
    AluOpcode.SHR: _shift_right,
    AluOpcode.MUL: np.multiply,
}


class StepPattern:
    """The `dst`, `src` and `wgt` index of each step, relative to the first micro-op's.

    Instructions that differ only in their base indices share a pattern, and so its analysis.
    """

    def __init__(self, loops: Sequence[tuple[int, ...]], uops: Array) -> None:
        """Each of `loops`, innermost first, is an extent and then three factors."""
        self.indices = uops
        for extent, *factors in loops:
            offsets = np.outer(factors, np.arange(extent))
            self.indices = (offsets[:, :, None] + self.indices[:, None, :]).reshape(len(uops), -1)
        self.distinct_indices = [np.unique(indices) for indices in self.indices]

    @cached_property
    def matrix_indices(self) -> tuple[Array, Array, Array] | None:
        """The steps as matrix products: dst [K, P], src [K or 1, P, R] and wgt [K, R], or None.

        Each of K weight matrices, of R blocks, applies to P accumulators.
        """
        dst_count = len(self.distinct_indices[0])
        if self.indices.shape[1] % dst_count:
            return None
        by_dst = self.indices[:, np.argsort(self.indices[0], kind="stable")]
        steps = by_dst.reshape(len(by_dst), dst_count, -1)
        matrix_count = len(np.unique(steps[2, :, 0]))
        if dst_count % matrix_count:
            return None
        by_weight = steps[:, np.argsort(steps[2, :, 0], kind="stable")]
        dst, src, wgt = by_weight.reshape(len(steps), matrix_count, -1, steps.shape[-1])
        if (dst != dst[..., :1]).any() or (wgt != wgt[:, :1]).any():
            return None
        return dst[..., 0], src[:1] if (src == src[:1]).all() else src, wgt[:, 0]


def get_step_pattern(instruction: Instruction, uops: Array) -> StepPattern:
    """Return the pattern of `instruction`, whose micro-ops have the [3, n] indices `uops`."""
    x = instruction
    inner = x.iter_in, x.dst_factor_in, x.src_factor_in, x.wgt_factor_in
    outer = x.iter_out, x.dst_factor_out, x.src_factor_out, x.wgt_factor_out
    return _make_step_pattern((inner, outer), (uops - uops[:, :1]).tobytes())


@lru_cache(maxsize=32)
def _make_step_pattern(loops: tuple[tuple[int, ...], ...], uops: bytes) -> StepPattern:
    return StepPattern(loops, np.frombuffer(uops, np.intp).reshape(3, -1))


def run_gemm(acc: Array, inp: Array, wgt: Array, pattern: StepPattern, bases: Array) -> None:
    """Add the products of `inp` and `wgt` to `acc`. Sums wrap, so their order does not matter."""
    if pattern.matrix_indices is None:
        for start in range(0, pattern.indices.shape[1], _MAX_BATCH_STEPS):
            dst, src, blocks = pattern.indices[:, start : start + _MAX_BATCH_STEPS] + bases[:, None]
            np.add.at(acc, dst, np.einsum("sk,sjk->sj", inp[src], wgt[blocks], dtype=np.int32))
        return
    dst, src, blocks = (x + base for x, base in zip(pattern.matrix_indices, bases, strict=True))
    block, depth = acc.shape[1], blocks.shape[1] * acc.shape[1]
    dtype = np.float32 if depth <= _MAX_FLOAT32_DEPTH else np.float64  # either is exact
    vectors: Array = inp.take(src, 0).reshape(len(src), -1, depth).astype(dtype)
    matrices: Array = wgt.take(blocks, 0).transpose(0, 2, 1, 3).astype(dtype, order="C")
    sums = vectors @ matrices.reshape(len(src), -1, depth).transpose(0, 2, 1)
    if len(src) == 1:  # One product has the columns of every matrix.
        dst = dst.T
    acc[dst] += sums.astype(np.int64).astype(np.int32).reshape(*dst.shape, block)


def run_alu(
    instruction: Instruction, acc: Array, pattern: StepPattern, bases: Array
) -> tuple[int, int]:
    """Apply `instruction` to `acc`. Return the minimum and maximum of its second operand."""
    assert instruction.opcode == Opcode.ALU
    function = _ALU_FUNCTIONS[instruction.alu_opcode]
    dst, src = pattern.indices[:2] + bases[:2, None]
    write_counts = np.bincount(dst, minlength=len(acc))
    is_independent = write_counts.max() == 1 and (
        instruction.use_imm or not write_counts[src[src != dst]].any()
    )
    batch_size = len(dst) if is_independent else 1
    bounds = []
    for start in range(0, len(dst), batch_size):
        steps = slice(start, start + batch_size)
        operand = np.array(instruction.imm, np.int32) if instruction.use_imm else acc[src[steps]]
        acc[dst[steps]] = function(acc[dst[steps]], operand).astype(np.int32, copy=False)
        bounds += [int(operand.min()), int(operand.max())]
    return min(bounds), max(bounds)

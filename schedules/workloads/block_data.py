"""Divide the data operand of a block-quantized matmul into blocks, and quantize them to int8."""

from typing import NamedTuple

import tir
from schedules.workloads.block_format import (
    MAX_CHUNK_SIZE,
    MAX_DATA_NORM,
    MIN_CHUNK_SIZE,
    BlockFormat,
    MultiplyAdd,
    multiply_add,
)
from tir import Expr, Size, Stage, Tensor

MAX_CODE = 127
MIN_PEAK = 2.0**-100  # keeps the reciprocal of a scale finite
HALF_SIZE = MAX_CHUNK_SIZE // 2
MAX_ROUNDING_NORM = 2.01  # of the rounding errors of half a chunk
# Adding this rounds a small float32 to an integer, whose two's complement is in the low bits.
ROUNDING_BIAS = 1.5 * 2**23
_MAGNITUDE_MASK = 0x7FFFFFFF


class DataBlocks(NamedTuple):
    """Stages, producers first. The last of each kind is the result."""

    value_stages: list[Stage]  # [*batch, m, block, padded block]
    peak_reductions: list[Stage]
    peaks: Stage  # [*batch, m, block]: the value of MAX_CODE. NaN or inf if one of the values is

    def get_scale(self, at: tuple[Expr, ...]) -> Expr:
        return self.peaks[at] * (1 / MAX_CODE)

    def get_scaled_value(self, at: tuple[Expr, ...], position: Expr) -> Expr:
        """Return the value at `position` of the block `at`, in units of the block's scale."""
        return self.value_stages[-1][*at, position] * (MAX_CODE / self.peaks[at])


def round_code(value: Expr) -> Expr:
    """Round the small `value` to an integer, with instructions that every CPU has."""
    return value + ROUNDING_BIAS - ROUNDING_BIAS


def make_data_blocks(
    data: Tensor, block_format: BlockFormat, row_count: Size, fma: MultiplyAdd = multiply_add
) -> DataBlocks:
    """Return the blocks of `data`, [*batch, m, depth], with zeros up to `row_count` rows.

    Every sum is exact or in a fixed order, so the codes are the same under any schedule.
    """
    shape = (*data.shape[:-2], row_count, block_format.block_count)
    names = (*(f"b{index}" for index in range(len(shape) - 2)), "m", "block")
    size, padded_size = block_format.block_size, block_format.padded_block_size

    def read_value(at: tuple[Expr, ...]) -> Expr:
        *row, block, position = at
        return tir.where(position < size, data.padded(0)[*row, block * size + position], 0)

    blocks = tir.define_stage("blocks", (*shape, padded_size), (*names, "e"), read_value)
    value_stages = block_format.rotate_blocks(blocks, fma)
    values = value_stages[-1]

    def compute_magnitude_bits(at: tuple[Expr, ...]) -> Expr:
        """Take the maximum as integers, among which NaN is above inf."""
        e = tir.axis("e", HALF_SIZE if block_format.is_bounded else padded_size)
        candidates = [values[*at, e]] if not block_format.is_bounded else _list_pair(values, at, e)
        first, *others = (tir.bitcast(x, "int32") & _MAGNITUDE_MASK for x in candidates)
        for other in others:
            first = tir.maximum(first, other)
        return tir.reduce("max", first, e)

    magnitudes = tir.define_stage("magnitudes", shape, names, compute_magnitude_bits)

    def get_magnitude(at: tuple[Expr, ...]) -> Expr:
        return tir.maximum(tir.bitcast(magnitudes[at], "float32"), MIN_PEAK)

    if not block_format.is_bounded:
        peaks = tir.define_stage("peaks", shape, names, get_magnitude)
        return DataBlocks(value_stages, [magnitudes], peaks)

    def sum_squares(at: tuple[Expr, ...]) -> Expr:
        block, e = at[:-1], tir.axis("e", HALF_SIZE)
        value = values[*block, at[-1] * HALF_SIZE + e] * (MAX_CODE / get_magnitude(block))
        return tir.sum(round_code(value) * round_code(value), e)

    squares = tir.define_stage("squares", (*shape, 2), (*names, "half"), sum_squares)

    def limit_norms(at: tuple[Expr, ...]) -> Expr:
        norm = tir.apply("sqrt", tir.maximum(squares[*at, 0], squares[*at, 1])) + MAX_ROUNDING_NORM
        excess = norm * (1 / (MAX_DATA_NORM - MAX_ROUNDING_NORM))
        return get_magnitude(at) * tir.maximum(excess, 1)

    peaks = tir.define_stage("peaks", shape, names, limit_norms)
    return DataBlocks(value_stages, [magnitudes, squares], peaks)


def _list_pair(values: Stage, at: tuple[Expr, ...], index: Expr) -> list[Expr]:
    """Return the two values of the block `at` whose products are added first, and their sum.

    A sum of at most 128 codes, times a uint8, is within int16.
    """
    position = index + index // MIN_CHUNK_SIZE * MIN_CHUNK_SIZE
    first, second = values[*at, position], values[*at, position + MIN_CHUNK_SIZE]
    return [first, second, first + second]

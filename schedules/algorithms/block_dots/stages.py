"""A block-quantized matmul, restated as one dot product for each chunk of each register tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import tir
from schedules.workloads.block_data import (
    HALF_SIZE,
    ROUNDING_BIAS,
    DataBlocks,
    make_data_blocks,
    round_code,
)
from schedules.workloads.block_format import PANEL_WIDTH, WORD_BITS, BlockFormat, multiply_add
from schedules.workloads.definitions import BlockMatmul
from tir import Expr, Placeholder, Stage, Target, Tensor, sizes
from tir.instructions import PACKED_DTYPE, DotProduct, add_half_offsets, dot_product, pack_elements

ROUNDING_BIAS_BITS = 0x4B400000
SCALE_FIELD, OFFSET_FIELD = 0, 1  # of a record, after its operands


@dataclass(frozen=True)
class StepArithmetic:
    """How one step multiplies a group of data by a group of codes: `instruction`, or in float32.

    The operand that holds a code `c` has the value `c * factor + bias`.
    """

    block_format: BlockFormat
    instruction: DotProduct | None

    @property
    def group_size(self) -> int:
        return self.instruction.group_size if self.instruction else 1

    @property
    def step_count(self) -> int:
        """The number of steps in a chunk."""
        return self.block_format.chunk_size // self.group_size

    @property
    def is_signed(self) -> bool:
        return self.instruction is None or self.instruction.a == "int8"

    @property
    def bias(self) -> int:
        return 0 if self.is_signed else 1 << (self.block_format.bits - 1)

    @property
    def factor(self) -> int:
        """A signed code is in the high bits of its element, which needs no sign extension."""
        return 1 << (WORD_BITS // self.group_size - self.block_format.bits) if self.is_signed else 1

    @property
    def has_half_offsets(self) -> bool:
        """Whether each half of a dot product fits in int16 only once its bias is cancelled."""
        return bool(
            self.instruction and self.instruction.is_bounded and self.block_format.bits == 8
        )

    @property
    def needs_unpacking(self) -> bool:
        return not self.is_signed or self.step_count > self.block_format.words_per_chunk

    def unpack_operand(self, word: Expr, field: Expr) -> Expr:
        """Return the weight operand whose first code is the bit field `field` of `word`."""
        bits = self.block_format.bits
        if bits == WORD_BITS:
            return tir.bitcast(word, "float32")
        shift, mask = tir.cast(field * bits, PACKED_DTYPE), (1 << bits) - 1
        element_bits = WORD_BITS // self.group_size
        if self.is_signed:
            shifted = tir.apply("shl", word, (element_bits - bits) - shift)
            operand = shifted & _repeat_bits(mask * self.factor, element_bits)
            return (
                operand if self.instruction else tir.cast(tir.bitcast(operand, "int32"), "float32")
            )
        shifted = tir.apply("shr", word ^ _repeat_bits(self.bias, bits), shift)
        return shifted & _repeat_bits(mask, element_bits)

    def make_term(self, data: Expr, weight: Expr, part: Expr) -> Expr:
        assert self.instruction is not None
        return self.instruction.term(*((data, weight) if self.is_signed else (weight, data)), part)


def _pack_codes(values: Sequence[Expr]) -> Expr:
    """Round the float32 `values` to integers, and pack them into one word."""
    bits = WORD_BITS // len(values)
    codes = (tir.bitcast(x + ROUNDING_BIAS, PACKED_DTYPE) for x in values)
    return pack_elements([tir.cast(code, f"uint{bits}") for code in codes])


def _repeat_bits(value: int, period: int) -> int:
    return sum(value << shift for shift in range(0, WORD_BITS, period))


@lru_cache(maxsize=64)
def choose_arithmetic(workload: BlockMatmul, target: Target) -> StepArithmetic:
    """Return the arithmetic with the fewest instructions for `workload` on `target`."""
    operand_types = [("int8", "int8"), ("uint8", "int8"), ("int16", "int16")]
    candidates = [dot_product(target, a, b, "int32") for a, b in operand_types]
    if workload.block_format.bits == 4 or workload.block_format.is_bounded:  # 16 * 15 * 127 fits
        candidates.append(dot_product(target, "uint8", "int8", "int32", is_bounded=True))
    instruction = min(
        filter(None, candidates), key=lambda x: (x.cost / x.group_size, x.scratch_registers)
    )
    return StepArithmetic(workload.block_format, instruction if workload.quantizes_data else None)


class BlockStages(NamedTuple):
    inputs: tuple[Placeholder, ...]
    data: DataBlocks
    code_sums: Stage  # [*batch, m, block, chunk or half of the block]
    records: Stage  # [*batch, m, block, chunk of the block, each step's operand, scale and offset]
    operands: Stage  # [*batch, tile, chunk, row, step]: a view of `records`
    weights: Stage  # [group, chunk, step, column]
    dots: Stage  # [*batch, tile, group, chunk, row, column]
    sums: Stage  # [*batch, tile, group, row, column]
    out: Stage


def make_block_stages(
    workload: BlockMatmul,
    target: Target,
    height: int,
    width: int,
    stream_count: int,
    stream_length: int,
) -> BlockStages:
    """Define the stages of `workload` for register tiles of `height` rows by `width` columns.

    A group has `stream_count` strips of `width` columns, which are `stream_length` strips apart.
    The rows are padded to whole tiles, and the columns to whole streams.
    """
    arithmetic, block_format = choose_arithmetic(workload, target), workload.block_format
    inputs = workload.make_placeholders()
    words, scales, *zero_points = inputs[1 : 1 + len(workload.weights)]
    *batch, row_count, column_count = workload.out.shape
    batch_names = [f"b{index}" for index in range(len(batch))]
    tile_count, slice_length = sizes.ceildiv(row_count, height), stream_count * stream_length
    group_count = sizes.ceildiv(column_count, slice_length * width) * stream_length
    chunk_count, step_count = block_format.chunk_count, arithmetic.step_count
    fma = tir.fma if target.has_fma else multiply_add
    data = make_data_blocks(inputs[0], block_format, tile_count * height, fma)
    has_offset = bool(arithmetic.instruction and (arithmetic.bias or zero_points))
    code_sums, records = _make_records(data, arithmetic, has_offset, bool(zero_points))

    def read_record(outer: Sequence[Expr], chunk: Expr, row: Expr, field: Expr | int) -> Expr:
        per_block, m = block_format.chunks_per_block, outer[-1] * height + row
        return records[*outer[:-1], m, chunk // per_block, chunk % per_block, field]

    def read_panel(tensor: Tensor, group: Expr, column: Expr, *indices: Expr) -> Expr:
        strip = group // stream_length * slice_length + group % stream_length
        start, column = (strip + column // width * stream_length) * width, column % width
        panel = tir.minimum(
            start // PANEL_WIDTH + column // PANEL_WIDTH, block_format.panel_count - 1
        )
        return tensor[panel, *indices, start % PANEL_WIDTH + column % PANEL_WIDTH]

    def read_block_value(tensor: Tensor, group: Expr, chunk: Expr, column: Expr) -> Expr:
        block = chunk // block_format.chunks_per_block
        return tir.cast(read_panel(tensor, group, column, block), "float32")

    def unpack_weights(at: tuple[Expr, ...]) -> Expr:
        (group, chunk, step, column), word_count = at, block_format.words_per_chunk
        word = read_panel(words, group, column, chunk, step % word_count)
        operand = arithmetic.unpack_operand(word, step // word_count)
        if arithmetic.instruction is None and zero_points:
            operand -= read_block_value(zero_points[0], group, chunk, column) * arithmetic.factor
        return operand

    weights = tir.define_stage(
        "weights",
        (group_count, chunk_count, step_count, stream_count * width),
        ("group", "chunk", "step", "column"),
        unpack_weights,
    )
    operands = tir.define_stage(
        "operands",
        (*batch, tile_count, chunk_count, height, step_count),
        (*batch_names, "tile", "chunk", "row", "step"),
        lambda at: read_record(at[:-3], *at[-3:]),
    )

    def compute_dot(at: tuple[Expr, ...]) -> Expr:
        *outer, group, chunk, row, column = at
        step, part = tir.axis("step", step_count), tir.axis("part", arithmetic.group_size)
        a, b = operands[*outer, chunk, row, step], weights[group, chunk, step, column]
        if arithmetic.instruction is None:
            return tir.sum(a * b, step)
        total = tir.sum(arithmetic.make_term(a, b, part), step, part)
        if arithmetic.has_half_offsets:
            return add_half_offsets(
                total, read_record(outer, chunk, row, step_count + OFFSET_FIELD)
            )
        # As a float32's bits, this sum converts by a subtraction, which is cheaper on Arm.
        return total + ROUNDING_BIAS_BITS if arithmetic.is_signed else total

    dots = tir.define_stage(
        "dots",
        (*batch, tile_count, group_count, chunk_count, height, stream_count * width),
        (*batch_names, "tile", "group", "chunk", "row", "column"),
        compute_dot,
    )

    def compute_sum(at: tuple[Expr, ...]) -> Expr:
        (*outer, group, row, column), chunk = at, tir.axis("chunk", chunk_count)

        def read_field(field: int) -> Expr:
            return tir.bitcast(read_record(outer, chunk, row, step_count + field), "float32")

        dot = dots[*outer, group, chunk, row, column]
        if arithmetic.instruction and arithmetic.is_signed:
            dot = tir.bitcast(dot, "float32") - ROUNDING_BIAS
        dot = tir.cast(dot, "float32")
        scale = read_block_value(scales, group, chunk, column)
        if has_offset and not arithmetic.has_half_offsets:
            offset = read_field(OFFSET_FIELD)
            for zero_point in zero_points:
                offset *= read_block_value(zero_point, group, chunk, column) + arithmetic.bias
            dot = fma(dot, read_field(SCALE_FIELD), offset)
        elif arithmetic.instruction:
            scale *= read_field(SCALE_FIELD)
        return tir.sum(dot * scale, chunk)

    sums = tir.define_stage(
        "sums",
        (*batch, tile_count, group_count, height, stream_count * width),
        (*batch_names, "tile", "group", "row", "column"),
        compute_sum,
    )

    def compute_output(at: tuple[Expr, ...]) -> Expr:
        *outer, m, k = at
        strip = k // width
        group = strip // stream_length // stream_count * stream_length + strip % stream_length
        column = strip // stream_length % stream_count * width + k % width
        total = sums[*outer, m // height, group, m % height, column]
        return workload.epilogue(total, inputs[1 + len(workload.weights) :], at)

    out = tir.define_stage("out", workload.out.shape, (*batch_names, "m", "k"), compute_output)
    out = out.strided(workload.out.strides)
    return BlockStages(inputs, data, code_sums, records, operands, weights, dots, sums, out)


def _make_records(
    data: DataBlocks, arithmetic: StepArithmetic, has_offset: bool, has_zero_points: bool
) -> tuple[Stage, Stage]:
    """Return the sum of each chunk's data codes, and the record that a tile reads for the chunk.

    The record has the operand of each step. For integers it continues with the scale of their dot
    product and, if `has_offset`, the term that cancels the weights' bias, or one unit of it if
    `has_zero_points`.
    """
    chunk_size, step_count = arithmetic.block_format.chunk_size, arithmetic.step_count
    shape = (*data.peaks.shape, arithmetic.block_format.chunks_per_block)
    names = (*map(repr, data.peaks.axes), "chunk")
    sum_size = HALF_SIZE if arithmetic.has_half_offsets else chunk_size
    e = tir.axis("e", sum_size)

    def sum_codes(at: tuple[Expr, ...]) -> Expr:
        return tir.sum(round_code(data.get_scaled_value(at[:-1], at[-1] * sum_size + e)), e)

    sums_shape = (*shape[:-1], arithmetic.block_format.padded_block_size // sum_size)
    code_sums = tir.define_stage("code_sums", sums_shape, names, sum_codes)

    def compute_field(at: tuple[Expr, ...]) -> Expr:
        block, (chunk, field) = at[:-2], at[-2:]
        first = chunk * chunk_size + field
        if arithmetic.instruction is None:
            return data.value_stages[-1][*block, first] * (1 / arithmetic.factor)
        positions = (first + n * step_count for n in range(arithmetic.group_size))
        operand = _pack_codes([data.get_scaled_value(block, x) for x in positions])
        scale = data.get_scale(block)
        factor = tir.bitcast(scale * (1 / arithmetic.factor), PACKED_DTYPE)
        if arithmetic.has_half_offsets:
            offset = _pack_codes([-code_sums[*block, half] for half in (0, 1)])
        elif has_offset:
            offset = code_sums[at[:-1]] * (-1 if has_zero_points else -arithmetic.bias) * scale
        else:
            return tir.where(field < step_count, operand, factor)
        factor = tir.where(
            field == step_count + SCALE_FIELD, factor, tir.bitcast(offset, PACKED_DTYPE)
        )
        return tir.where(field < step_count, operand, factor)

    field_count = step_count + bool(arithmetic.instruction) + has_offset
    records = tir.define_stage("records", (*shape, field_count), (*names, "field"), compute_field)
    return code_sums, records

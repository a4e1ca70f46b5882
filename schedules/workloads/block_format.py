"""The storage format of block-quantized weights, which is the same for every target.

A [depth, columns] matrix is stored in panels of `PANEL_WIDTH` columns, with the column innermost,
so a vector load reads one word of adjacent columns. Along the depth, each block of a column has a
scale and an optional zero point, and is padded to whole chunks. Element `e` of a chunk of `n` words
is the two's complement bit field `e // n` of word `e % n`. A shift and a mask thus extract the
operand of a dot-product instruction.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tir
from tir import Expr, Stage, Tensor
from tir.instructions import PACKED_DTYPE

PANEL_WIDTH = 16  # one cache line of words
WORD_BITS = 32
MIN_CHUNK_SIZE, MAX_CHUNK_SIZE = 8, 32
# Of the codes of half a chunk. Their product bounds a dot product, and is within int16.
MAX_WEIGHT_NORM, MAX_DATA_NORM = 186, 176

type MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]


def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    return a * b + c


@dataclass(frozen=True)
class BlockFormat:
    """A matrix of `bits`-bit codes. An element is (code - zero point) * scale.

    With 32 `bits`, a code is a float32. If `is_rotated`, the elements are those of the matrix after
    each chunk of each column is multiplied by the inverse of Sylvester's Hadamard matrix. The other
    operand of a product must then be multiplied by that matrix, which spreads out its outliers.

    If `is_bounded`, a block is one chunk of 32 8-bit codes, and each half has a Euclidean norm
    of at most `MAX_WEIGHT_NORM`. With data that is scaled to match, products sum exactly in int16.
    """

    bits: int
    block_size: int
    depth: int
    column_count: int
    is_rotated: bool = False
    is_bounded: bool = False

    def __str__(self) -> str:
        rotation = ", rotated" * self.is_rotated
        shape = f"{self.depth}x{self.column_count}"
        return f"{shape} of {self.bits} bits in blocks of {self.block_size}{rotation}"

    @property
    def padded_block_size(self) -> int:
        return -(-self.block_size // MIN_CHUNK_SIZE) * MIN_CHUNK_SIZE

    @cached_property
    def chunk_size(self) -> int:
        return math.gcd(self.padded_block_size, MAX_CHUNK_SIZE)

    @property
    def chunks_per_block(self) -> int:
        return self.padded_block_size // self.chunk_size

    @property
    def words_per_chunk(self) -> int:
        return self.chunk_size * self.bits // WORD_BITS

    @property
    def block_count(self) -> int:
        return -(-self.depth // self.block_size)

    @property
    def chunk_count(self) -> int:
        return self.block_count * self.chunks_per_block

    @property
    def panel_count(self) -> int:
        return -(-self.column_count // PANEL_WIDTH)

    @property
    def words_shape(self) -> tuple[int, ...]:
        return self.panel_count, self.chunk_count, self.words_per_chunk, PANEL_WIDTH

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """The shape of the scales, and of the zero points."""
        return self.panel_count, self.block_count, PANEL_WIDTH

    def split_blocks(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """Return `matrix`, [columns, depth], as zero-padded [columns, blocks, padded block]."""
        blocks = _pad_axis(matrix, 1, self.block_count * self.block_size)
        blocks = blocks.reshape(len(matrix), self.block_count, self.block_size)
        return _pad_axis(blocks, 2, self.padded_block_size)

    def pack_codes(self, codes: NDArray[Any]) -> NDArray[np.uint32]:
        """Return the words for `codes`, which has the shape that `split_blocks` returns."""
        fields = codes.reshape(len(codes), self.chunk_count, -1, self.words_per_chunk)
        if self.bits == WORD_BITS:
            return interleave_columns(fields[:, :, 0].view(PACKED_DTYPE))
        fields = fields.view(np.uint8)
        if self.bits == 4:
            fields = (fields[:, :, 0::2] & 0xF) | (fields[:, :, 1::2] << 4)
        words = np.ascontiguousarray(fields.swapaxes(2, 3)).view(PACKED_DTYPE)
        return interleave_columns(words[..., 0])

    def extract_code(self, word: Expr, field: Expr) -> Expr:
        """Return the code in the bit field `field` of `word`: an int32, or a float32."""
        if self.bits == WORD_BITS:
            return tir.bitcast(word, "float32")
        shift = tir.cast(WORD_BITS - self.bits * (field + 1), PACKED_DTYPE)
        aligned = tir.bitcast(tir.apply("shl", word, shift), "int32")
        return tir.apply("shr", aligned, WORD_BITS - self.bits)

    def read_element(
        self, weights: Sequence[Tensor], block: Expr, position: Expr, column: Expr
    ) -> Expr:
        """Return the element at `position` in a padded `block` of `column`, as a float32.

        `weights` holds the words, the scales, and the zero points if there are any.
        """
        words, scales, *zero_points = weights
        panel, lane = column // PANEL_WIDTH, column % PANEL_WIDTH
        chunk = block * self.chunks_per_block + position // self.chunk_size
        field, word = (position % self.chunk_size) // self.words_per_chunk, self.words_per_chunk
        code = self.extract_code(words[panel, chunk, position % word, lane], field)
        value = tir.cast(code, "float32")
        for zero_point in zero_points:
            value -= tir.cast(zero_point[panel, block, lane], "float32")
        return value * tir.cast(scales[panel, block, lane], "float32")

    def rotate_blocks(self, blocks: Stage, fma: MultiplyAdd = multiply_add) -> list[Stage]:
        """Return `blocks`, [..., padded block], then the stages that rotate its chunks, if any.

        The additions are in a fixed order and the products are exact, so the result is the same
        under any schedule and `fma`.
        """
        if not self.is_rotated:
            return [blocks]
        names, group_count = list(map(repr, blocks.axes)), self.chunk_size // MIN_CHUNK_SIZE

        def mix_lanes(at: tuple[Expr, ...]) -> Expr:
            lane = at[-1] % MIN_CHUNK_SIZE
            first, *others = (blocks[*at[:-1], at[-1] - lane + n] for n in range(MIN_CHUNK_SIZE))
            for n, value in enumerate(others, 1):
                first = fma(value, _make_hadamard_sign(n, lane), first)
            return first

        mixed = tir.define_stage("mixed", blocks.shape, names, mix_lanes)

        def mix_groups(at: tuple[Expr, ...]) -> Expr:
            group = at[-1] // MIN_CHUNK_SIZE % group_count
            indices = (at[-1] + (n - group) * MIN_CHUNK_SIZE for n in range(group_count))
            values = [mixed[*at[:-1], index] for index in indices]
            for _ in range(group_count.bit_length() - 1):
                pairs = list(zip(values[0::2], values[1::2], strict=True))
                values = [a + b for a, b in pairs] + [a - b for a, b in pairs]
            return tir.choose(group, values)

        return [blocks, mixed, tir.define_stage("rotated", blocks.shape, names, mix_groups)]


def _make_hadamard_sign(row: int, column: Expr) -> Expr:
    bits = (column // (1 << n) for n in range(row.bit_length()) if row >> n & 1)
    return tir.cast(1 - reduce(Expr.__add__, bits) % 2 * 2, "float32")


def interleave_columns(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array`, [columns, ...], as zero-padded [panels, ..., PANEL_WIDTH]."""
    panel_count = -(-len(array) // PANEL_WIDTH)
    panels = _pad_axis(array, 0, panel_count * PANEL_WIDTH)
    panels = panels.reshape(panel_count, PANEL_WIDTH, *array.shape[1:])
    return np.ascontiguousarray(np.moveaxis(panels, 1, -1))


def _pad_axis(array: NDArray[Any], axis: int, extent: int) -> NDArray[Any]:
    pads = [(0, (extent - n) * (index == axis)) for index, n in enumerate(array.shape)]
    return array if extent == array.shape[axis] else np.pad(array, pads)

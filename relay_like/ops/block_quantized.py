"""Operators on a block-quantized matrix, which stays packed as `BlockFormat` describes.

The operands after the first are the matrix's words, its scales, and optionally its zero points.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import schedules
import tir
from relay_like.ir.expr import Array, Constant, Expr, Op, TensorType
from relay_like.ops.movement import check_indices, normalize_index
from schedules import View
from schedules.workloads.block_format import BlockFormat, interleave_columns
from tir.instructions import PACKED_DTYPE


@dataclass(frozen=True)
class _BlockOp(Op):
    block_format: BlockFormat

    def check_weights(self, weights: Sequence[TensorType]) -> None:
        words, *parameters = weights
        self.check_condition(
            words == TensorType(self.block_format.words_shape, PACKED_DTYPE)
            and len(parameters) in (1, 2)
            and all(x.shape == self.block_format.scales_shape for x in parameters),
            f"operands {', '.join(map(str, weights))} are not a matrix of {self.block_format}",
        )


@dataclass(frozen=True)
class BlockMatmul(_BlockOp):
    """Multiplies float32 [*batch, M, K] data by the [K, N] matrix.

    If `quantizes_data`, each block of each row of the data is first rounded to int8.
    """

    name = "block_matmul"

    quantizes_data: bool

    def infer_type(self, *args: TensorType) -> TensorType:
        data, *weights = args
        self.check_weights(weights)
        self.check_condition(
            data.dtype == "float32" and data.shape[1:][-1:] == (self.block_format.depth,),
            f"data has type {data}, expected float32 rows of {self.block_format.depth} elements",
        )
        return TensorType((*data.shape[:-1], self.block_format.column_count), data.dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        data, *weights = (View.from_shape(x.shape, x.dtype) for x in args)
        out = View.from_shape(result.shape)
        return schedules.BlockMatmul(
            data, tuple(weights), out, self.block_format, self.quantizes_data
        ).make_stage(args)


@dataclass(frozen=True)
class BlockLookup(_BlockOp):
    """Returns, as float32 [*indices, K], the columns of the [K, N] matrix at the first operand."""

    name = "block_lookup"

    def infer_type(self, *args: TensorType) -> TensorType:
        indices, *weights = args
        check_indices(self, indices)
        self.check_weights(weights)
        return TensorType((*indices.shape, self.block_format.depth), "float32")

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (indices, *weights), block_format = args, self.block_format

        def read_element(at: tuple[tir.Expr, ...]) -> tir.Expr:
            column = normalize_index(indices[at[:-2]], block_format.column_count)
            return block_format.read_element(weights, at[-2], at[-1], column)

        shape = (*indices.shape, block_format.block_count, block_format.padded_block_size)
        blocks = block_format.rotate_blocks(tir.define_stage("blocks", shape, (), read_element))[-1]
        size = block_format.block_size
        return tir.define_stage(
            self.name, result.shape, (), lambda at: blocks[*at[:-1], at[-1] // size, at[-1] % size]
        )


class BlockMatrix(NamedTuple):
    """A matrix in `block_format`. `weights` are its words, scales and optional zero points."""

    block_format: BlockFormat
    weights: tuple[Expr, ...]

    @staticmethod
    def from_codes(
        block_format: BlockFormat, codes: Array, scales: Array, zero_points: Array | None = None
    ) -> BlockMatrix:
        """Pack the signed `codes`, [N, K], with `scales` and `zero_points`, [N, blocks].

        Scales are stored as float16 if that is exact.
        """
        with np.errstate(over="ignore"):
            halves = scales.astype(np.float16)
        parameters = [halves if np.array_equal(halves, scales) else scales.astype(np.float32)]
        parameters += [zero_points] if zero_points is not None and zero_points.any() else []
        words = block_format.pack_codes(block_format.split_blocks(codes))
        arrays = (words, *map(interleave_columns, parameters))
        return BlockMatrix(block_format, tuple(map(Constant, arrays)))

    def multiply_data(self, data: Expr, quantizes_data: bool) -> Expr:
        return BlockMatmul(self.block_format, quantizes_data)(data, *self.weights)

    def take_columns(self, indices: Expr) -> Expr:
        return BlockLookup(self.block_format)(indices, *self.weights)

    def dequantize_columns(self) -> Expr:
        """Return the transposed matrix in float32. Passes keep it packed if its consumers allow."""
        return self.take_columns(Constant(np.arange(self.block_format.column_count)))

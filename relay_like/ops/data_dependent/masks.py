"""Convert a boolean mask to the positions and coordinates of its true elements."""

from dataclasses import dataclass

import numpy as np

import tir
from relay_like.ir.expr import Call, Expr, Op, TensorType, const
from relay_like.ops.injective import Injective
from relay_like.ops.views import Index, Slice
from tir import Size, sizes
from tir.ir.layout import Shape
from tir.ir.scalar import make_mask_bit

WORD_BITS = 32  # A word of the mask without a true element is skipped.
BYTE_BITS = 8
# For each byte, the indices of its set bits, followed in the last column by their count.
_BYTE_TABLE = np.array(
    [
        [*sorted(range(BYTE_BITS), key=lambda bit: ~byte >> bit & 1), byte.bit_count()]
        for byte in range(1 << BYTE_BITS)
    ],
    "int64",
)


@dataclass(frozen=True)
class TruePositions(Op):
    """The positions of the first `count` true elements of a mask, and BYTE_BITS of padding.

    The second operand is `_BYTE_TABLE`.
    """

    name = "true_positions"

    count: Size

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType((self.count + BYTE_BITS,), "int64")

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        mask, table = args
        word_count, byte_count = sizes.ceildiv(mask.size, WORD_BITS), WORD_BITS // BYTE_BITS
        bit = tir.axis("bit", WORD_BITS)

        def pack_word(w: tir.Expr) -> tir.Expr:
            flag = mask.padded(False)[w * WORD_BITS + bit]
            return tir.reduce("or", make_mask_bit(flag, bit, "uint32"), bit)

        words = tir.compute("words", (word_count,), pack_word)
        w, b, lane = map(
            tir.axis, ("w", "b", "lane"), (word_count, byte_count, BYTE_BITS), strict=True
        )
        group = w * byte_count + b
        byte = tir.apply("shr", words[w], tir.cast(b * BYTE_BITS, "uint32")) & (
            len(_BYTE_TABLE) - 1
        )
        row = tir.clamped_index(byte, len(_BYTE_TABLE))
        starts = tir.compute(
            "starts", (word_count * byte_count + 1,), lambda k: tir.const(0, "int64")
        )
        starts = starts.update([w, b], [group + 1], starts[group] + table[row, BYTE_BITS])
        # Each byte stores a whole vector, and the next one overwrites its unused lanes.
        positions = tir.compute(self.name, result.shape, lambda k: tir.const(0, "int64"))
        return positions.update(
            [w, b, lane],
            [tir.clamped_index(starts[group], self.count + 1) + lane],
            tir.cast(group * BYTE_BITS, "int64") + table[row, lane],
            words[w] > 0,
        )


def list_true_positions(mask: Expr, count: Size) -> Expr:
    """Return the positions of the first `count` true elements of the bool vector `mask`."""
    return Slice((0,), (1,), (count,))(TruePositions(count)(mask, const(_BYTE_TABLE)))


def match_true_positions(positions: Expr) -> Expr | None:
    """Return the mask if `positions` is a result of `list_true_positions`, or else None."""
    match positions:
        case Call(op=Slice(starts=(0,), steps=(1,)), args=(Call(op=TruePositions(count)) as call,)):
            return call.args[0] if count == positions.size else None
    return None


@dataclass(frozen=True)
class Unravel(Injective):
    """Converts row-major positions in a tensor of `shape` to coordinates, one row per axis."""

    name = "unravel"

    shape: Shape

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType((len(self.shape), *args[0].shape), "int64")

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        (positions,) = args
        position = tir.clamped_index(positions[index[1:]], sizes.compute_product(self.shape))
        coordinates = tir.unravel_index(position, self.shape)
        return tir.choose(index[0], [tir.cast(tir.to_index(x), "int64") for x in coordinates])

"""Convert a model's block-quantized constants to packed matrices."""

import numpy as np

from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Expr
from relay_like.ops.block_quantized import BlockMatrix
from schedules.workloads.block_format import BlockFormat


def pack_constant_blocks(
    codes: Expr, scales: Expr, zero_points: Expr | None, block_size: int
) -> BlockMatrix | None:
    """Pack the 8-bit `codes`, [N, K], whose `scales` and `zero_points` are [N, blocks].

    Codes that span at most 16 values take 4 bits. Return None unless all operands are constants.
    """
    if (
        codes.dtype not in ("int8", "uint8")
        or codes.ndim != 2
        or not codes.size
        or not scales.is_constant
    ):
        return None
    values, factors = fold(codes), fold(scales)
    offsets = np.zeros(scales.static_shape, np.int8) if zero_points is None else fold(zero_points)
    if values is None or factors is None or offsets is None:
        return None
    (column_count, depth), low, high = values.shape, int(values.min()), int(values.max())
    bits = 4 if high - low < 16 else 8
    block_format = BlockFormat(bits, min(block_size, depth), depth, column_count)
    if not factors.shape == offsets.shape == (column_count, block_format.block_count):
        return None
    # Of the shifts that make the codes signed, prefer the one that cancels the zero points.
    limit = 1 << (bits - 1)
    shift = int(np.clip(np.nan_to_num(offsets.flat[0].item()), high - limit + 1, low + limit))
    signed = (values.view(np.uint8) - np.uint8(shift % 256)).view(np.int8)
    return BlockMatrix.from_codes(block_format, signed, factors, _shift_zero_points(offsets, shift))


def _shift_zero_points(zero_points: Array, shift: int) -> Array:
    shifted = zero_points.astype(np.float32) - shift
    with np.errstate(invalid="ignore"):
        narrowed = shifted.astype(np.int8)
    return narrowed if np.array_equal(narrowed, shifted) else shifted

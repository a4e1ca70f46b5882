"""ONNX Runtime's operators on block-quantized weights."""

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.movement import unsqueeze
from relay_like.frontend.onnx.blocks import pack_constant_blocks
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.converters.quantized import convert_dequantize_linear
from relay_like.interpreter import fold
from relay_like.ir.expr import Expr, const
from relay_like.ops.axes import normalize_axis
from tir import Size

INT8_ACCURACY_LEVEL = 4
BIT_COUNTS = (2, 4, 8)


def _unpack_bytes(packed: Expr, bits: int, count: Size) -> Expr:
    """Return the first `count` fields of `bits` bits along the last axis, low bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    if (value := fold(packed)) is not None:  # The interpreter would take several times as long.
        fields: Expr = const(np.stack([value >> n & (1 << bits) - 1 for n in shifts], -1))
    else:
        shifted = ops.right_shift(unsqueeze(packed, [-1]), const(shifts))
        fields = ops.bitwise_and(shifted, (1 << bits) - 1)
    flat = ops.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * len(shifts)))
    return ops.slice_axis(flat, -1, 0, count)


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in BIT_COUNTS or block_size < 1:
        raise UserError(
            f"bits={bits} and block_size={block_size}: expected one of {BIT_COUNTS}, and a "
            "positive size"
        )


def _reshape_rows(name: str, x: Expr, shape: tuple[int, int]) -> Expr:
    if x.size != shape[0] * shape[1]:
        raise UserError(
            f"{name} has shape {x.shape}, but the attributes K, N, bits and block_size require "
            f"{shape[0]} rows of {shape[1]} elements"
        )
    return ops.reshape(x, shape)


def _make_middle_zero_points(scales: Expr, bits: int) -> Expr:
    return ops.broadcast_to(const(1 << (bits - 1), "uint8"), scales.shape)


def convert_matmul_n_bits(
    a: Expr,
    b: Expr,
    scales: Expr,
    zero_points: Expr | None = None,
    g_idx: Expr | None = None,
    bias: Expr | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Expr:
    """Multiply `a` by blocks of codes. At `accuracy_level` 4, `a` is rounded to int8 blocks."""
    _check_blocks(bits, block_size)
    if b.dtype != "uint8":
        raise UserError(f"B has dtype {b.dtype}, expected uint8")
    block_count = -(-K // block_size)
    codes = _unpack_bytes(_reshape_rows("B", b, (N, block_count * block_size * bits // 8)), bits, K)
    scales = _reshape_rows("scales", scales, (N, block_count))
    if zero_points is None:
        zero_points = _make_middle_zero_points(scales, bits)
    elif zero_points.dtype == "uint8":
        packed = _reshape_rows("zero_points", zero_points, (N, -(-block_count * bits // 8)))
        zero_points = _unpack_bytes(packed, bits, block_count)
    else:  # ONNX Runtime has no integer kernel for these.
        zero_points = _reshape_rows("zero_points", zero_points, (N, block_count))
        accuracy_level = 0
    rows = a if a.ndim > 1 else unsqueeze(a, [0])
    if g_idx is not None:
        g_idx, accuracy_level = ops.slice_axis(g_idx, 0, 0, K), 0
        if (order := _order_by_block(g_idx, block_size)) is not None:
            rows, codes, g_idx = ops.take(rows, order, -1), ops.take(codes, order, -1), None
    if g_idx is None and (matrix := pack_constant_blocks(codes, scales, zero_points, block_size)):
        product = matrix.multiply_data(rows, accuracy_level == INT8_ACCURACY_LEVEL)
    else:
        blocks = g_idx or const(np.arange(K) // block_size)
        offsets, factors = (
            ops.take(ops.cast(x, a.dtype), blocks, 1) for x in (zero_points, scales)
        )
        columns = ops.multiply(ops.subtract(ops.cast(codes, a.dtype), offsets), factors)
        product = ops.matmul(rows, ops.transpose(columns, (1, 0)))
    product = ops.reshape(product, (*a.shape[:-1], N))
    return product if bias is None else ops.add(product, bias)


def _order_by_block(block_indices: Expr, block_size: int) -> Expr | None:
    """Return the order of the channels that makes each block contiguous, if there is one."""
    if (indices := fold(block_indices)) is None:
        return None
    order = np.argsort(indices, kind="stable")
    is_regular = np.array_equal(indices[order], np.arange(len(order)) // block_size)
    return const(order) if is_regular else None


def convert_gather_block_quantized(
    data: Expr,
    indices: Expr,
    scales: Expr,
    zero_points: Expr | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Expr:
    """Gather from blocks of codes. uint8 `data` is packed, and 4-bit `data` arrives as int8."""
    _check_blocks(bits, block_size)
    if data.dtype == "uint8":
        data = _unpack_bytes(data, bits, data.shape[-1] * (8 // bits))
        if zero_points is None:
            zero_points = _make_middle_zero_points(scales, bits)
        else:
            zero_points = _unpack_bytes(zero_points, bits, scales.shape[-1])
    table = convert_dequantize_linear(
        data, scales, zero_points, axis=quantize_axis, block_size=block_size
    )
    return ops.take(table, indices, normalize_axis(gather_axis, data.ndim))


CONVERTERS: dict[str, Converter] = {
    "GatherBlockQuantized": convert_gather_block_quantized,
    "MatMulNBits": convert_matmul_n_bits,
}

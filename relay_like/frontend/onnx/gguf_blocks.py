"""DequantizePacked: the common GGUF block formats, decoded by tensor operators."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.movement import repeat_elements, unsqueeze
from relay_like.frontend.decompose.values import select_option
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.protos import get_dtype_name
from relay_like.ir.expr import Expr, const

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12)  # Twice the nonnegative E2M1 values.


def _slice_columns(blocks: Expr, start: int, count: int) -> Expr:
    return ops.slice_axis(blocks, 1, start, start + count)


def _read_float(blocks: Expr, start: int, bits: int = 16) -> Expr:
    """Return the little-endian float at byte `start` of each of `blocks`, as a float32 column."""
    parts = (
        ops.cast(_slice_columns(blocks, start + k, 1), f"uint{bits}") for k in range(bits // 8)
    )
    word = functools.reduce(ops.bitwise_or, (ops.left_shift(x, 8 * k) for k, x in enumerate(parts)))
    return ops.cast(ops.bitcast(word, f"float{bits}"), "float32")


def _read_fields(blocks: Expr, start: int, count: int, bits: int, run_length: int) -> Expr:
    """Split `count` bytes into fields of `bits`. Each run of bytes gives its low fields first."""
    shape = (blocks.shape[0], count // run_length, 1, run_length)
    runs = ops.reshape(_slice_columns(blocks, start, count), shape)
    shifts = unsqueeze(const(list(range(0, 8, bits)), "uint8"), [1])
    fields = ops.bitwise_and(ops.right_shift(runs, shifts), (1 << bits) - 1)
    return ops.reshape(fields, (blocks.shape[0], count * 8 // bits))


def _join_fields(low_nibbles: Expr, high_bits: Expr) -> Expr:
    return ops.bitwise_or(low_nibbles, ops.left_shift(high_bits, 4))


def _read_signed(blocks: Expr, start: int, count: int) -> Expr:
    return ops.cast(ops.bitcast(_slice_columns(blocks, start, count), "int8"), "float32")


def _decode_small_blocks(blocks: Expr, bits: int, has_minimum: bool) -> Expr:
    start = 4 if has_minimum else 2
    values = _read_fields(blocks, start + 4 * (bits == 5), 16, 4, 16)
    values = _join_fields(values, _read_fields(blocks, start, 4, 1, 1)) if bits == 5 else values
    real_values, scale = ops.cast(values, "float32"), _read_float(blocks, 0)
    if has_minimum:
        return ops.add(ops.multiply(real_values, scale), _read_float(blocks, 2))
    return ops.multiply(ops.subtract(real_values, 1 << (bits - 1)), scale)


def _decode_byte_blocks(blocks: Expr, start: int, count: int, scale_bits: int = 16) -> Expr:
    return ops.multiply(_read_signed(blocks, start, count), _read_float(blocks, 0, scale_bits))


def _decode_super_blocks(blocks: Expr, bits: int) -> Expr:
    """Decode blocks of 8 groups, each with a 6-bit scale and a 6-bit minimum."""

    def read_group_parameters(index: int) -> Expr:
        first = _slice_columns(blocks, 4 + 4 * index, 4)
        nibbles = _slice_columns(_read_fields(blocks, 12, 4, 4, 4), 4 * index, 4)
        halves = [ops.bitwise_and(first, 63), _join_fields(nibbles, ops.right_shift(first, 6))]
        factors = ops.cast(ops.concat(halves, 1), "float32")
        return repeat_elements(ops.multiply(factors, _read_float(blocks, 2 * index)), [1, 32])

    values = _read_fields(blocks, 16 + 32 * (bits == 5), 128, 4, 32)
    values = _join_fields(values, _read_fields(blocks, 16, 32, 1, 32)) if bits == 5 else values
    scaled = ops.multiply(ops.cast(values, "float32"), read_group_parameters(0))
    return ops.subtract(scaled, read_group_parameters(1))


def _decode_six_bit_blocks(blocks: Expr) -> Expr:
    values = _join_fields(_read_fields(blocks, 0, 128, 4, 64), _read_fields(blocks, 128, 64, 2, 32))
    scales = ops.multiply(_read_signed(blocks, 192, 16), _read_float(blocks, 208))
    centered = ops.subtract(ops.cast(values, "float32"), 32)
    return ops.multiply(centered, repeat_elements(scales, [1, 16]))


def _decode_two_bit_blocks(blocks: Expr) -> Expr:
    factors = ops.cast(_read_fields(blocks, 0, 16, 4, 16), "float32")
    scales, minima = (
        repeat_elements(
            ops.multiply(_slice_columns(factors, 16 * k, 16), _read_float(blocks, 80 + 2 * k)),
            [1, 16],
        )
        for k in (0, 1)
    )
    values = ops.cast(_read_fields(blocks, 16, 64, 2, 32), "float32")
    return ops.subtract(ops.multiply(values, scales), minima)


def _decode_three_bit_blocks(blocks: Expr) -> Expr:
    high_bits = ops.left_shift(_read_fields(blocks, 0, 32, 1, 32), 2)
    values = ops.cast(ops.bitwise_or(_read_fields(blocks, 32, 64, 2, 32), high_bits), "float32")
    factors = _join_fields(_read_fields(blocks, 96, 8, 4, 8), _read_fields(blocks, 104, 4, 2, 4))
    scales = ops.multiply(ops.subtract(ops.cast(factors, "float32"), 32), _read_float(blocks, 108))
    return ops.multiply(ops.subtract(values, 4), repeat_elements(scales, [1, 16]))


def _look_up_nibbles(blocks: Expr, start: int, levels: Sequence[int], scale: Expr) -> Expr:
    values = ops.take(const(levels, "float32"), _read_fields(blocks, start, 16, 4, 16))
    return ops.multiply(values, scale)


def _decode_microscaled_blocks(blocks: Expr) -> Expr:
    scales = const([2.0 ** (exponent - 128) for exponent in range(256)], "float32")
    scale = ops.take(scales, _slice_columns(blocks, 0, 1))
    return _look_up_nibbles(blocks, 1, [*_FP4_LEVELS, *(-x for x in _FP4_LEVELS)], scale)


class _Format(NamedTuple):
    element_count: int
    byte_count: int
    decode_blocks: Callable[[Expr], Expr]


_FORMATS = {
    "gguf:q4_0": _Format(32, 18, lambda x: _decode_small_blocks(x, 4, has_minimum=False)),
    "gguf:q4_1": _Format(32, 20, lambda x: _decode_small_blocks(x, 4, has_minimum=True)),
    "gguf:q5_0": _Format(32, 22, lambda x: _decode_small_blocks(x, 5, has_minimum=False)),
    "gguf:q5_1": _Format(32, 24, lambda x: _decode_small_blocks(x, 5, has_minimum=True)),
    "gguf:q8_0": _Format(32, 34, lambda x: _decode_byte_blocks(x, 2, 32)),
    "gguf:q8_1": _Format(32, 36, lambda x: _decode_byte_blocks(x, 4, 32)),
    "gguf:iq4_nl": _Format(
        32, 18, lambda x: _look_up_nibbles(x, 2, _NONLINEAR_LEVELS, _read_float(x, 0))
    ),
    "gguf:mxfp4": _Format(32, 17, _decode_microscaled_blocks),
    "gguf:q2_k": _Format(256, 84, _decode_two_bit_blocks),
    "gguf:q3_k": _Format(256, 110, _decode_three_bit_blocks),
    "gguf:q4_k": _Format(256, 144, lambda x: _decode_super_blocks(x, 4)),
    "gguf:q5_k": _Format(256, 176, lambda x: _decode_super_blocks(x, 5)),
    "gguf:q6_k": _Format(256, 210, _decode_six_bit_blocks),
    "gguf:q8_k": _Format(256, 292, lambda x: _decode_byte_blocks(x, 4, 256, scale_bits=32)),
}


def convert_dequantize_packed(
    x: Expr, *, format: str, shape: Sequence[int], output_dtype: int
) -> Expr:
    """Decode the GGUF formats Q2_K to Q8_K, Q4_0 to Q8_1, IQ4_NL and MXFP4."""
    element_count, byte_count, decode_blocks = select_option(_FORMATS, format, "format")
    block_count = math.prod(shape) // element_count
    if not shape or shape[-1] % element_count or x.shape != (block_count * byte_count,):
        raise UserError(
            f"shape={list(shape)} must end in a multiple of {element_count}, and the input of "
            f"shape {x.shape} must have {byte_count} bytes for each such block"
        )
    values = decode_blocks(ops.reshape(x, (block_count, byte_count)))
    return ops.cast(ops.reshape(values, shape), get_dtype_name(output_dtype))


CONVERTERS: dict[str, Converter] = {"DequantizePacked": convert_dequantize_packed}

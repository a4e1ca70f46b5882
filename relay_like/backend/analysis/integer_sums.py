"""Bound the sums of an integer convolution from its weights."""

import numpy as np

from relay_like.ir.expr import Call, Constant

ACCUMULATOR_BITS = 32


def count_sum_bits(conv: Call) -> int:
    """Return the width of a signed integer that holds the result of `conv` for any input."""
    data, weight = conv.args
    if (data.dtype, weight.dtype) != ("uint8", "int8") or not isinstance(weight, Constant):
        return ACCUMULATOR_BITS
    axes = tuple(range(weight.ndim - 1))
    parts = (np.maximum(weight.value, 0), np.minimum(weight.value, 0))
    gain = max(int(abs(part.sum(axes, np.int64)).max()) for part in parts)
    return min((gain * np.iinfo(np.uint8).max).bit_length() + 1, ACCUMULATOR_BITS)

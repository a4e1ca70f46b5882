"""Tolerances for the rounding error between a kernel's output and its reference output."""

from collections.abc import Iterable, Mapping

import numpy as np

from relay_like.ir.expr import Array
from tir.ir import dtypes

# Relative to an output's largest magnitude, by the item size of the kernel's smallest float dtype.
TOLERANCES: Mapping[int, float] = {2: 1e-2, 4: 1e-4, 8: 1e-10}
_MIN_MASK_MAGNITUDE = 1e30  # Larger values represent infinity, so they do not set the scale.


def get_relative_tolerance(types: Iterable[str]) -> float:
    """Return the tolerance for a kernel with arguments of dtypes `types`; 0 for integers."""
    return max(
        (TOLERANCES[dtypes.get_itemsize(t)] for t in types if t in dtypes.FLOATS), default=0.0
    )


def compute_max_magnitude(value: Array) -> float:
    """Return the largest magnitude in `value`, ignoring NaN and mask values."""
    magnitudes = np.abs(value.astype(np.float64))
    return float(magnitudes.max(initial=0, where=magnitudes < _MIN_MASK_MAGNITUDE))


def compute_absolute_tolerance(expected: Array, relative_tolerance: float) -> float:
    """Return the largest difference from `expected` that is allowed in any element."""
    if not relative_tolerance or expected.dtype.kind == "b":
        return 0.0
    if expected.dtype.name not in dtypes.FLOATS:  # A quantized value may differ by one step.
        return float(expected.itemsize == 1)
    return relative_tolerance * compute_max_magnitude(expected)

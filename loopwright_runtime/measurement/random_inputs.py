"""Pseudo-random input arrays, for timing and checking a model when no samples are available."""

from collections.abc import Sequence

import numpy as np

from loopwright_runtime.memory import Array


def make_random_array(shape: Sequence[int], dtype: str, generator: np.random.Generator) -> Array:
    """Return a finite array of `shape` and `dtype`, drawn from `generator`.

    Floats are standard normal, and 8-bit integers (pixels or quantized values) cover their range.
    Wider integers are often indices, so they are 0 or 1, as booleans are.
    """
    if "float" in dtype:
        return np.asarray(generator.standard_normal(shape, np.float32), dtype)
    if dtype in ("int8", "uint8"):
        return np.asarray(generator.integers(256, size=shape, dtype=np.uint8)).view(dtype)
    return np.asarray(generator.integers(2, size=shape)).astype(dtype)

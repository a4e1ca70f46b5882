"""The tolerance with which `compare` detects a difference from the reference."""

import numpy as np
import pytest

from relay_like.inspection.compare import Difference


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "differs"),
    [
        ([1, 1e-5], [1, 0], "float32", False),
        ([1, 1e-3], [1, 0], "float32", True),
        ([np.nan, np.inf], [np.nan, np.inf], "float32", False),
        ([np.nan, 1], [0, 1], "float32", True),
        ([0, 1], [np.inf, 1], "float32", True),
        ([-3e38, 2], [-3e38, 1], "float32", True),  # A mask must not hide an error beside it.
        ([1.000001e38, 1], [1e38, 1], "float32", False),
        ([7, 200], [8, 200], "uint8", False),
        ([6, 200], [8, 200], "uint8", True),
        ([2**60], [2**60 + 1], "int64", True),
    ],
)
def test_difference_applies_tolerance_for_dtype(actual, expected, dtype, differs):
    assert (
        Difference.from_arrays(np.array(actual, dtype), np.array(expected, dtype), 1e-4).differs
        == differs
    )

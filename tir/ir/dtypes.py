"""Element types: numpy's dtype names, plus `index` for exact integers that never wrap."""

from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np

from loopwright_runtime import UserError

INDEX = "index"
BOOL = "bool"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16).name  # stored as such, and widened for arithmetic
HALF_FLOATS = (BFLOAT16, "float16")
FLOATS = (*HALF_FLOATS, "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
STORABLE = (BOOL, *INTEGERS, *FLOATS)

_ITEMSIZES = {name: np.dtype(name).itemsize for name in STORABLE} | {INDEX: 8}


def check_dtype(dtype: str) -> str:
    """Return the name of `dtype`, a string or numpy dtype. Raise UserError if not storable."""
    if dtype not in STORABLE:
        raise UserError(f"unknown element type {dtype!r}: use one of {', '.join(STORABLE)}")
    return str(dtype)


def is_number(value: object) -> bool:
    """Return whether `value` is a Python or numpy scalar, or a 0-dimensional array."""
    return isinstance(value, Real | np.generic) or getattr(value, "ndim", None) == 0


def is_integral(value: Any) -> bool:
    return isinstance(value, int) or (is_number(value) and float(value).is_integer())


def get_itemsize(dtype: str) -> int:
    """Return the size in bytes of one element of `dtype`."""
    return _ITEMSIZES[dtype]


def get_kind(dtype: str) -> str:
    """Return numpy's letter for the kind of `dtype`, which is "f" for bfloat16 too."""
    return "f" if dtype in FLOATS else to_numpy(dtype).kind


def to_numpy(dtype: str) -> np.dtype:
    return np.dtype("int64" if dtype == INDEX else dtype)


def get_limits(dtype: str) -> tuple[float, float]:
    """Return the minimum and maximum of `dtype`, which are the identities of max and min."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    info = np.iinfo(to_numpy(dtype))
    return int(info.min), int(info.max)

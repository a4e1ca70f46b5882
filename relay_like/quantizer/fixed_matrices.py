"""Recognize the matrices of signal processing, which stay in float.

A spectrum spans more than 80 dB, and 8 bits hold 48. Rounding would replace its weak bins with
noise, and make a filter bank's energies negative before their logarithm.
"""

import numpy as np

from relay_like.ir.expr import Array

MAX_FILTER_BANK_DENSITY = 0.25  # The fraction of nonzero weights.


def is_signal_matrix(columns: Array) -> bool:
    """Return whether `columns`, [N, K], is a filter bank or a step of a Fourier transform."""
    return _is_filter_bank(columns) or any(map(_has_equal_moduli, _list_complex_views(columns)))


def _is_filter_bank(columns: Array) -> bool:
    max_count = MAX_FILTER_BANK_DENSITY * columns.size
    return bool(columns.min() >= 0 and 0 < np.count_nonzero(columns) <= max_count)


def _list_complex_views(columns: Array) -> list[tuple[Array, Array]]:
    """Return the real and imaginary parts for each layout: interleaved or in halves, by axis."""
    column_count, depth = columns.shape
    views = []
    if column_count % 2 == 0:
        half = column_count // 2
        views += [(columns[::2], columns[1::2]), (columns[:half], columns[half:])]
    if depth % 2 == 0:
        half = depth // 2
        views += [(columns[:, ::2], columns[:, 1::2]), (columns[:, :half], columns[:, half:])]
    return views


def _has_equal_moduli(parts: tuple[Array, Array]) -> bool:
    """Return whether the bins differ, but only in phase: each sample has one modulus in all."""
    real, imaginary = parts
    moduli = (np.hypot(x, y, dtype=np.float64) for x, y in zip(real, imaginary, strict=True))
    first = next(moduli)
    if not all(np.allclose(x, first, rtol=1e-5, atol=0) for x in moduli):
        return False
    return len(real) > 2 and bool((np.abs(real) != np.abs(real[0])).any())

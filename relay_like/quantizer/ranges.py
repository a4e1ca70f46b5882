"""Histograms of calibration values, and the estimators that select a quantization range."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from relay_like.ir.expr import Array

QUANTIZATION_STEPS = 255
BIN_COUNT = 1 << 16
CLIPPED_FRACTION = 1e-5  # The fraction that the percentile estimator clips at each end.
MIN_SCALE = 1e-12

Range = tuple[float, float]


class QuantizationParams(NamedTuple):
    """The scale and zero point of a uint8 tensor."""

    scale: float
    zero_point: int

    @staticmethod
    def from_range(low: float, high: float) -> QuantizationParams:
        scale = max((high - low) / QUANTIZATION_STEPS, MIN_SCALE) if high > low else 1.0
        return QuantizationParams(scale, round(-low / scale))


class Histogram:
    """Bins float32 values by their upper 16 bits, in one pass and without a known range."""

    def __init__(self) -> None:
        self.low = self.high = 0.0  # The range includes 0, which must be exactly representable.
        self._counts = np.zeros(BIN_COUNT, np.int64)

    def add_values(self, values: Array) -> None:
        self.low = float(np.minimum(self.low, values.min(initial=0)))
        self.high = float(np.maximum(self.high, values.max(initial=0)))
        self._counts += np.bincount(values.reshape(-1).view(np.uint32) >> 16, minlength=BIN_COUNT)

    def compute_peak_ratio(self, quantile: float) -> float:
        """Return the largest magnitude over that `quantile` of the non-zero magnitudes."""
        values, counts = self.get_nonzero_bins()
        if not values.size:
            return 1
        typical = np.quantile(np.abs(values), quantile, weights=counts, method="inverted_cdf")
        return max(self.high, -self.low) / float(typical)

    def get_nonzero_bins(self) -> tuple[Array, Array]:
        """Return the ascending midpoints and counts of the occupied bins, excluding zeros."""
        bins = np.flatnonzero(self._counts).astype(np.uint32)
        bins = bins[bins & 0x7FFF > 0]
        midpoints = (bins << 16 | 0x8000).view(np.float32).astype(np.float64)
        order = np.argsort(midpoints)
        return midpoints[order].clip(self.low, self.high), self._counts[bins[order]]


def _estimate_minmax_range(histogram: Histogram) -> Range:
    return histogram.low, histogram.high


def _estimate_percentile_range(histogram: Histogram) -> Range:
    values, counts = histogram.get_nonzero_bins()
    if not values.size:
        return _estimate_minmax_range(histogram)
    cumulative_fractions = np.cumsum(counts) / counts.sum()
    low, high = values[
        np.searchsorted(cumulative_fractions, [CLIPPED_FRACTION, 1 - CLIPPED_FRACTION])
    ]
    return min(float(low), 0), max(float(high), 0)


def _estimate_mse_range(histogram: Histogram) -> Range:
    """Return the range that minimizes the squared quantization error over `histogram`.

    Clipping contributes the squared excess, and rounding contributes scale**2 / 12.
    """
    values, counts = histogram.get_nonzero_bins()
    fractions = np.linspace(1, 0.1, 91)[:, None]
    lows, highs = histogram.low * fractions, histogram.high * fractions
    low_clip_error = np.maximum(lows - values, 0) ** 2 @ counts
    high_clip_error = np.maximum(values - highs, 0) ** 2 @ counts
    rounding_error = counts.sum() * ((highs.T - lows) / QUANTIZATION_STEPS) ** 2 / 12
    low_index, high_index = divmod(
        int(np.argmin(low_clip_error[:, None] + high_clip_error + rounding_error)), len(fractions)
    )
    return float(lows[low_index, 0]), float(highs[high_index, 0])


ESTIMATORS: Mapping[str, Callable[[Histogram], Range]] = {
    "mse": _estimate_mse_range,
    "percentile": _estimate_percentile_range,
    "minmax": _estimate_minmax_range,
}

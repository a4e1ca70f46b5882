"""The run-time accuracy guard of Winograd convolution.

Winograd's rounding error is proportional to the largest values in a tile, and a NaN or inf spreads
over the whole tile. The guard examines one tile of results for one vector of filters, each divided
by its filter's norm. It accepts them if they are finite and each row has a filter whose smallest
magnitude is not negligible beside the tile's largest sum of magnitudes. One result may be near zero
by cancellation, but a small result for every filter means that some window's inputs are small: an
outlier lies elsewhere in the tile, or the window is all zeros.
"""

import math
from functools import reduce
from operator import add, and_
from typing import NamedTuple

import tir
from schedules.algorithms.winograd.tiling import SignalTiling, Tiling
from tir import Expr, Loop, Schedule, Stage, Tensor

# The largest accepted ratio is this divided by the lane count. With fewer filters to choose from,
# cancellation alone gives larger ratios.
MAX_RANGE_TIMES_LANES = 4096
MAX_RANGE = 768  # Above this ratio, the error can exceed 1e-4 of the other results.
# A 1-D tile has larger transforms and fewer results to sum, so its range is this many times
# narrower, down to a limit.
SIGNAL_RANGE_DIVISOR, MIN_SIGNAL_RANGE = 8, 64
MIN_FILTER_NORM = 2.0**-100  # Keeps the reciprocal of an all-zero filter's norm finite.


class GuardStages(NamedTuple):
    inverse_norms: Stage  # [k]
    largest_sum: Stage  # [tile, vector], as the bits of a float32
    row_in_range: Stage  # [row, tile, vector]
    rejected: Stage  # [tile, vector]


def make_guard_stages(result: Stage, weight: Tensor, tiling: Tiling, lanes: int) -> GuardStages:
    """Define the guard of `result`, whose axes are [row, column, tile, filter].

    Results outside the output are not required to be accurate.
    """
    _, _, tile_count, padded_filter_count = result.shape
    height, width = (transform.size for transform in tiling.transforms)
    taps = [tir.axis(f"r{axis}", extent) for axis, extent in enumerate(weight.shape[:-1])]
    lane, min_ratio = tir.axis("lane", lanes), max(lanes / MAX_RANGE_TIMES_LANES, 1 / MAX_RANGE)
    if isinstance(tiling, SignalTiling):
        min_ratio = min(min_ratio * SIGNAL_RANGE_DIVISOR, 1 / MIN_SIGNAL_RANGE)

    def is_inside(t: Expr, a: int, b: int, axis: int) -> Expr:
        return tiling.is_inside(tiling.get_pixel(tir.unravel_index(t, tiling.grid), a, b), axis)

    def get_inverse_norm(k: Expr) -> Expr:
        magnitude = tir.apply("abs", tir.cast(weight[*taps, k % weight.shape[-1]], "float32"))
        return 1 / tir.maximum(tir.sum(magnitude, *taps), MIN_FILTER_NORM)

    # Non-negative floats are ordered as their bits are, with NaN last. Integer comparisons need
    # no extra instructions to propagate NaN.
    def get_largest_sum(t: Expr, vector: Expr) -> Expr:
        k = vector * lanes + lane
        rows = ((tir.apply("abs", result[a, b, t, k]) for b in range(width)) for a in range(height))
        magnitude_sum = reduce(add, (reduce(add, row) for row in rows))
        return tir.reduce("max", tir.bitcast(magnitude_sum * inverse_norms[k], "uint32"), lane)

    def is_row_in_range(row: Expr, t: Expr, vector: Expr) -> Expr:
        k = vector * lanes + lane
        smallest, *others = (
            tir.bitcast(tir.apply("abs", result[row, b, t, k]), "uint32") for b in range(width)
        )
        for b, other in enumerate(others, 1):
            smallest = tir.where(is_inside(t, 0, b, 1), tir.minimum(smallest, other), smallest)
        threshold = tir.bitcast(largest_sum[t, vector], "float32") * min_ratio
        is_in_range = threshold <= tir.bitcast(smallest, "float32") * inverse_norms[k]
        return tir.reduce("or", is_in_range, lane)

    def is_rejected(t: Expr, vector: Expr) -> Expr:
        is_finite = tir.bitcast(largest_sum[t, vector], "float32") < math.inf
        rows = (row_in_range[a, t, vector] | ~is_inside(t, a, 0, 0) for a in range(height))
        return ~reduce(and_, rows, is_finite)

    shape = (tile_count, padded_filter_count // lanes)
    inverse_norms = tir.compute("inverse_norms", (padded_filter_count,), get_inverse_norm)
    largest_sum = tir.compute("largest_sum", shape, get_largest_sum)
    row_in_range = tir.compute("row_in_range", (height, *shape), is_row_in_range)
    rejected = tir.compute("rejected", shape, is_rejected)
    return GuardStages(inverse_norms, largest_sum, row_in_range, rejected)


def schedule_guard(s: Schedule, guard: GuardStages, at: Loop, lanes: int) -> Schedule:
    """Compute `guard` in vector registers inside `at`, a loop over vectors of `lanes` filters."""
    s = s.compute_at(guard.rejected, at)
    for stage in (guard.row_in_range, guard.largest_sum):
        *outer, lane = s.loops(stage)
        s = s.compute_at(stage, at).unroll(*outer).vectorize(lane)
    k, *taps = s.loops(guard.inverse_norms)
    s = s.precompute(guard.inverse_norms).split(k, lanes)
    return s.reorder(k.outer, *taps, k.inner).vectorize(k.inner)

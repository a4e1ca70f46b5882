"""Pooling with ceil mode, average pooling, max-pool indices and adaptive windows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relay_like import ops
from relay_like.frontend.decompose.movement import Pads, gather_by_table, unsqueeze
from relay_like.frontend.decompose.reductions import is_extremum
from relay_like.frontend.decompose.resize import resample_axis
from relay_like.frontend.decompose.tables import (
    add_outer,
    fold_table,
    is_in_range,
    make_axis_constant,
    make_index_table,
    make_window_table,
)
from relay_like.frontend.decompose.values import is_float, promote_to_float
from relay_like.interpreter import fold
from relay_like.ir.expr import Expr, const
from tir import Size
from tir.ir.dtypes import get_limits
from tir.ir.sizes import (
    ceildiv,
    compute_product,
    get_typical,
    is_at_most,
    is_static,
    to_static_shape,
)

# A longer window uses a reduction, whose error does not grow with its length.
MAX_UNROLLED_TAPS = 32
MIN_SEPARATION_GAIN = 3  # in taps, to pay for the intermediate result


@dataclass(frozen=True)
class Window:
    """The geometry of a pooling window over the spatial axes of [N, C, *spatial]."""

    shape: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pads
    ceil_mode: bool = False

    def pad_symbolically(self, x: Expr, value: float) -> tuple[Expr, list[tuple[int, ...]]]:
        """Apply the symbolic pads to `x` with `value`. Return the result and the static pads.

        A convolution or pool takes only constant pads.
        """
        explicit = [(0, 0) if is_static(pair) else pair for pair in self.pads]
        remaining = [to_static_shape(p, "pads") if is_static(p) else (0, 0) for p in self.pads]
        return ops.pad(x, [(0, 0), (0, 0), *explicit], value), remaining

    def apply_pool(self, combine: str, x: Expr) -> Expr:
        """Reduce each window of `x` with `combine`, adjusting the end padding for ceil mode."""
        lowest = -math.inf if is_float(x) else get_limits(x.dtype)[0]
        x, pads = self.pad_symbolically(x, lowest if combine == "max" else 0)
        if self.ceil_mode:
            geometry = zip(x.shape[2:], self.shape, self.strides, self.dilations, pads, strict=True)
            pads = [
                _compute_ceil_mode_pads(size, (taps - 1) * dilation + 1, stride, *pair)
                for size, taps, stride, dilation, pair in geometry
            ]
        rank = len(self.shape)
        for axes in ([axis] for axis in range(rank)) if self._is_separated(x) else [range(rank)]:
            shape, strides, dilations = (
                [value if k in axes else 1 for k, value in enumerate(values)]
                for values in (self.shape, self.strides, self.dilations)
            )
            axis_pads = [pair if k in axes else (0, 0) for k, pair in enumerate(pads)]
            x = ops.pool(combine, x, shape, strides=strides, dilations=dilations, pads=axis_pads)
        return x

    def _is_separated(self, x: Expr) -> bool:
        """Return whether the windows overlap so much that pooling one axis at a time is faster."""
        overlaps = [
            min(taps / stride, get_typical(size) + get_typical(sum(pair)) - taps + 1)
            for size, taps, stride, pair in zip(
                x.shape[2:], self.shape, self.strides, self.pads, strict=True
            )
        ]
        return math.prod(overlaps) >= MIN_SEPARATION_GAIN * sum(overlaps) and min(overlaps) > 1

    def compute_tap_indices(self, pooled: Expr) -> list[Expr]:
        """Return the [output, tap] input indices for each axis of `pooled`, padding included."""
        axes = zip(self.shape, self.strides, self.dilations, self.pads, strict=True)
        return [
            ops.subtract(make_window_table(count, stride, taps, dilation), pair[0])
            for count, (taps, stride, dilation, pair) in zip(pooled.shape[2:], axes, strict=True)
        ]

    def compute_ends(self, pooled: Expr) -> list[Size]:
        """Return the input index after the last window's last tap, for each axis of `pooled`."""
        axes = zip(self.shape, self.strides, self.dilations, self.pads, strict=True)
        return [
            (count - 1) * stride + (taps - 1) * dilation + 1 - pair[0]
            for count, (taps, stride, dilation, pair) in zip(pooled.shape[2:], axes, strict=True)
        ]


def _compute_ceil_mode_pads(
    size: Size, span: int, stride: int, before: int, after: int
) -> tuple[int, int]:
    """Return the pads for which floor mode produces the output size of ceil mode."""
    # No window may start in the end padding.
    max_after = max(after - 1, min(after + stride - 1, span - 1))
    unused = (size + before + max_after - span) % stride
    return before, max(max_after - unused, 0) if isinstance(unused, int) else max_after


def _count_taps(window: Window, axis: int, count: Size, low: Size, high: Size) -> Expr:
    """Return how many taps have an index in `low`..`high` - 1, for `count` windows on `axis`."""
    dilation = window.dilations[axis]
    starts = ops.multiply(make_index_table(count), window.strides[axis])

    def count_taps_below(limit: Size) -> Expr:
        distances = ops.subtract(limit + window.pads[axis][0] + dilation - 1, starts)
        return ops.clip(ops.divide(distances, dilation), 0, window.shape[axis])

    return fold_table(ops.subtract(count_taps_below(high), count_taps_below(low)))


def average_pool(x: Expr, window: Window, count_padding: bool) -> Expr:
    """Average each `window` of `x`. The divisor includes the padding if `count_padding`."""
    y = window.apply_pool("add", promote_to_float(x))
    constant_counts, run_time_counts = [], []
    for axis, end in enumerate(window.compute_ends(y)):
        size, (before, after) = x.shape[2 + axis], window.pads[axis]
        low, high = (-before, size + after) if count_padding else (0, size)
        count: Expr = const([window.shape[axis]], "int64")
        if low != -before or not is_at_most(end, high):
            count = _count_taps(window, axis, y.shape[2 + axis], low, high)
        if (values := fold(count)) is None:
            run_time_counts.append((2 + axis, count))
        else:
            values = values[:1] if (values == values[:1]).all() else values
            constant_counts.append(values.reshape(-1, *[1] * (x.ndim - 3 - axis)))
    if constant_counts:
        reciprocals = 1 / np.maximum(functools.reduce(np.multiply, constant_counts), 1)
        factors = reciprocals.reshape(()) if reciprocals.size == 1 else reciprocals
        y = ops.multiply(y, const(factors, y.dtype))
    # One factor per axis avoids computing a table of the output's area in every run.
    for axis, count in run_time_counts:
        reciprocal = ops.divide(1, ops.cast(ops.maximum(count, 1), y.dtype))
        y = ops.multiply(y, make_axis_constant(reciprocal, axis, x.ndim))
    return ops.cast(y, x.dtype)


def _gather_windows(x: Expr, tables: Sequence[Expr]) -> Expr:
    """Gather the last axes of `x` by `tables`, giving [..., out0, tap0, out1, tap1, ...]."""
    first = x.ndim - len(tables)
    for axis, table in reversed(list(enumerate(tables, first))):
        x = gather_by_table(x, table, axis)
    return x


def _compute_window_maxima(x: Expr, tables: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Return the maximum of each window of `x` in `tables`, and its first flat spatial index."""
    spatial = x.shape[-len(tables) :]
    values = _gather_windows(x, tables)
    area = compute_product(spatial)
    flat_indices = _gather_windows(fold_table(ops.reshape(make_index_table(area), spatial)), tables)
    taps = range(-1, -2 * len(tables), -2)
    maxima = ops.reduce_max(values, taps, keepdims=True)
    first = ops.reduce_min(ops.where(is_extremum(values, maxima), flat_indices, area), taps)
    return ops.reshape(maxima, first.shape), first


def compute_max_pool_indices(x: Expr, window: Window) -> Expr:
    """Return the flat spatial index of the first maximum in each `window` of `x`."""
    tables = []
    for indices, size in zip(
        window.compute_tap_indices(window.apply_pool("max", x)), x.shape[2:], strict=True
    ):
        inside = is_in_range(indices, 0, size)
        candidates = ops.where(inside, indices, size - 1)
        tables.append(ops.where(inside, indices, ops.reduce_min(candidates, 1, keepdims=True)))
    return _compute_window_maxima(x, tables)[1]


def _compute_adaptive_taps(size: Size, count: Size) -> Expr:
    """Return the [output, tap] indices that pool `size` inputs to `count` outputs.

    A shorter window repeats its last index.
    """
    products = ops.multiply(make_index_table(count), size)
    starts = ops.divide(products, count)
    last_indices = ops.divide(ops.add(products, size - 1), count)
    spans = fold(ops.subtract(last_indices, starts))
    tap_count = ceildiv(size - 1, count) + 1 if spans is None else int(spans.max()) + 1
    taps = add_outer(starts, make_index_table(tap_count))
    return fold_table(ops.minimum(taps, unsqueeze(last_indices, [1])))


def adaptive_max_pool(x: Expr, sizes: Sequence[Size]) -> tuple[Expr, Expr]:
    pairs = zip(x.shape[2:], sizes, strict=True)
    return _compute_window_maxima(x, [_compute_adaptive_taps(size, count) for size, count in pairs])


def adaptive_average_pool(x: Expr, sizes: Sequence[Size]) -> Expr:
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if set(sizes) == {1}:
        return ops.mean(x, range(2, x.ndim), keepdims=True)
    if all(size % count == 0 and is_static([size // count]) for size, count in pairs):
        shape = to_static_shape((size // count for size, count in pairs), "the window size")
        window = Window(shape, shape, [1] * len(shape), [(0, 0)] * len(shape))
        return average_pool(x, window, count_padding=False)
    y = promote_to_float(x)
    for axis, (size, count) in enumerate(pairs, 2):
        indices = _compute_adaptive_taps(size, count)
        first, last = ops.slice_axis(indices, 1, 0, 1), ops.reduce_max(indices, 1, keepdims=True)
        is_last = ops.equal(indices, last)
        repeats = ops.where(is_last, ops.reduce_sum(ops.cast(is_last, "int64"), 1, True), 1)
        divisors = ops.multiply(repeats, ops.add(ops.subtract(last, first), 1))
        weights = ops.divide(1, ops.cast(divisors, "float64"))
        if isinstance(indices.shape[1], int) and indices.shape[1] <= MAX_UNROLLED_TAPS:
            y = resample_axis(y, axis, indices, weights)
        else:
            factors = fold_table(unsqueeze(weights, range(2, y.ndim + 1 - axis)), y.dtype)
            y = ops.reduce_sum(ops.multiply(gather_by_table(y, indices, axis), factors), axis + 1)
    return ops.cast(y, x.dtype)

"""Reductions, prefix scans, top-k selection and normalization."""

from collections.abc import Sequence

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.arithmetic import is_infinite, log1p, power, square
from relay_like.frontend.decompose.movement import (
    flip,
    pad,
    reshape_per_channel,
)
from relay_like.frontend.decompose.tables import (
    iota,
    make_axis_constant,
    make_index_table,
)
from relay_like.frontend.decompose.values import full, is_float, promote_to_float
from relay_like.ir.expr import Expr, const
from relay_like.ops import add, divide, multiply, subtract
from relay_like.ops.axes import normalize_axis
from relay_like.ops.reductions import Axes, DecayedSum
from tir import Size, sizes
from tir.analysis.scans import MAX_FLOAT32_STEPS


def is_extremum(x: Expr, extremum: Expr) -> Expr:
    """Return the mask of the elements of `x` that equal `extremum`, or are NaN.

    `extremum` is the maximum or minimum of `x`, so it is NaN if any element is.
    """
    return ops.bitwise_or(ops.equal(x, extremum), ops.isnan(x))


def find_extremum_index(
    combine: str, x: Expr, axis: int, keepdims: bool, last: bool = False
) -> Expr:
    """Return the index of the first (or `last`) "max" or "min" element of `x` along `axis`."""
    matches = is_extremum(x, ops.reduce(combine, x, axis, keepdims=True))
    extent = x.shape[normalize_axis(axis, x.ndim)]
    dtype = "int32" if sizes.get_max(extent) < 2**31 else "int64"  # Twice the lanes.
    indices = make_axis_constant(make_index_table(extent, dtype), axis, x.ndim)
    candidates = ops.where(matches, indices, -1 if last else extent)
    return ops.cast(ops.reduce("max" if last else "min", candidates, axis, keepdims), "int64")


def top_k(x: Expr, k: Size, axis: int, largest: bool) -> tuple[Expr, Expr]:
    """Return the `k` largest or smallest values of `x` along `axis`, and their indices."""
    extent = x.shape[normalize_axis(axis, x.ndim)]
    if not (sizes.is_at_most(0, k) and sizes.is_at_most(k, extent)):
        raise UserError(f"k={k} must be between 0 and the size of axis {axis} of shape {x.shape}")
    indices = ops.argsort(x, axis, descending=largest, count=k)
    return ops.gather_elements(x, indices, axis), indices


def read_rows(sequence: Expr, indices: Expr) -> Expr:
    return (ops.take if sequence.ndim == 1 else ops.gather_elements)(sequence, indices, -1)


def search_sorted(sequence: Expr, values: Expr, right: bool) -> Expr:
    """Return how many elements of `sequence` are below each of `values`, or equal if `right`.

    `sequence` is a sorted vector, or has a sorted row for each row of `values`.
    """
    length = sequence.shape[-1]
    if sizes.get_min(length) == 0:
        sequence = ops.pad(sequence, [*[(0, 0)] * (sequence.ndim - 1), (0, 1)])
    counts = full(values.shape, 0, "uint32")
    for bit in reversed(range(sizes.get_max(length).bit_length())):
        candidates = ops.add(counts, 1 << bit)
        indices = ops.minimum(ops.subtract(candidates, 1), sequence.shape[-1] - 1)
        is_after = (ops.greater if right else ops.greater_equal)(
            read_rows(sequence, indices), values
        )
        counts = ops.where(
            ops.bitwise_or(is_after, ops.greater(candidates, length)), counts, candidates
        )
    return counts


def find_median(x: Expr, axis: int, skips_nan: bool) -> tuple[Expr, Expr]:
    """Return the lower median of `x` along `axis`, and its index, keeping that axis.

    Unless `skips_nan`, the first NaN is the median of a row that has one.
    """
    extent, order = x.shape[axis], ops.argsort(x, axis)
    count = ops.reduce_sum(ops.cast(ops.equal(x, x), "int64"), axis, keepdims=True)
    middle = divide(ops.maximum(subtract(count, 1), 0), 2)
    rank = middle if skips_nan else ops.where(ops.less(count, extent), count, middle)
    index = ops.gather_elements(order, rank, axis)
    return ops.gather_elements(x, index, axis), index


def find_running_extrema(combine: str, x: Expr, axis: int) -> tuple[Expr, Expr]:
    """Return the cumulative "max" or "min" of `x` along `axis`, and its last index so far."""
    extrema = ops.scan(combine, x, axis)
    return extrema, ops.scan("max", ops.where(is_extremum(x, extrema), iota(x, axis), 0), axis)


def _shift_along_axis(x: Expr, axis: int, distance: int, pad_value: int) -> Expr:
    pads = [(distance, -distance) if k == axis else (0, 0) for k in range(x.ndim)]
    return pad(x, pads, value=pad_value)


def compute_prefix_scan(
    combine: str, x: Expr, axis: int, exclusive: bool = False, reverse: bool = False
) -> Expr:
    """Compute the cumulative sum (`combine` is "add") or product ("mul") of `x` along `axis`."""
    axis = normalize_axis(axis, x.ndim)
    if reverse:
        return flip(compute_prefix_scan(combine, flip(x, [axis]), axis, exclusive), [axis])
    if exclusive:
        x = _shift_along_axis(x, axis, 1, int(combine == "mul"))
    # A partial product may overflow when a later one does not. Long scans already carry a float64.
    is_short = sizes.get_max(x.shape[axis]) <= MAX_FLOAT32_STEPS + 1
    terms = ops.cast(x, "float64") if combine == "mul" and is_float(x) and is_short else x
    return ops.cast(ops.scan(combine, terms, axis), x.dtype)


def _compute_shifted_log_sum_exp(shifted: Expr, axes: Axes, keepdims: bool) -> Expr:
    """Return log(sum(exp(shifted))) over `axes`, where the maximum of `shifted` is 0.

    The terms equal to 1 are counted separately, since a sum that includes them rounds away
    the smaller terms.
    """
    is_maximum = ops.equal(shifted, 0)
    maximum_count = ops.reduce_sum(ops.cast(is_maximum, shifted.dtype), axes, keepdims)
    remaining_sum = ops.reduce_sum(ops.where(is_maximum, 0, ops.exp(shifted)), axes, keepdims)
    return log1p(add(remaining_sum, subtract(maximum_count, 1)))


def log_sum_exp(x: Expr, axes: Axes, keepdims: bool) -> Expr:
    promoted = promote_to_float(x)
    maximum = ops.reduce_max(promoted, axes, keepdims=True)
    shift = ops.where(is_infinite(maximum), 0, maximum)
    log_sum = _compute_shifted_log_sum_exp(subtract(promoted, shift), axes, keepdims)
    return ops.cast(add(log_sum, ops.reshape(shift, log_sum.shape)), x.dtype)


def compute_log_cumsum_exp(x: Expr, axis: int) -> Expr:
    """Compute log(cumsum(exp(`x`))) along `axis`, with each sum scaled by its running maximum."""
    axis, promoted = normalize_axis(axis, x.ndim), promote_to_float(x)
    maxima = ops.scan("max", promoted, axis)

    def compute_ratio(values: Expr) -> Expr:  # Equal infinities have the ratio 1.
        ratio = ops.where(ops.equal(values, maxima), 1, ops.exp(subtract(values, maxima)))
        return ops.cast(ratio, "float64")

    decays = compute_ratio(_shift_along_axis(maxima, axis, 1, 0))
    sums = DecayedSum(axis)(compute_ratio(promoted), decays)
    return ops.cast(add(maxima, log1p(ops.cast(subtract(sums, 1), maxima.dtype))), x.dtype)


def compute_norm(x: Expr, order: float, axes: Axes, keepdims: bool) -> Expr:
    if order == 1:
        return ops.reduce_sum(ops.absolute(x), axes, keepdims)
    promoted = promote_to_float(x)
    terms = (
        square(promoted)
        if order == 2
        else power(ops.absolute(promoted), const(order, promoted.dtype))
    )
    total = ops.reduce_sum(terms, axes, keepdims)
    return ops.cast(power(total, const(1 / order, promoted.dtype)), x.dtype)


def compute_moments(x: Expr, axes: Axes) -> tuple[Expr, Expr]:
    """Return the mean and the variance of `x` over `axes`, keeping the reduced axes."""
    promoted = promote_to_float(x)
    mean = ops.mean(promoted, axes, keepdims=True)
    return mean, ops.mean(square(subtract(promoted, mean)), axes, keepdims=True)


def compute_inverse_stddev(variance: Expr, epsilon: float) -> Expr:
    return divide(1, ops.sqrt(add(variance, epsilon)))


def apply_channel_affine(x: Expr, scale: Expr | None, bias: Expr | None) -> Expr:
    x = x if scale is None else multiply(x, reshape_per_channel(ops.cast(scale, x.dtype), x.ndim))
    return x if bias is None else add(x, reshape_per_channel(ops.cast(bias, x.dtype), x.ndim))


def batch_norm(
    x: Expr, scale: Expr | None, bias: Expr | None, mean: Expr, variance: Expr, epsilon: float
) -> Expr:
    """Normalize `x` with one multiply and one add, whose operands are constant-folded."""
    factor = compute_inverse_stddev(promote_to_float(variance), epsilon)
    if scale is not None:
        factor = multiply(factor, ops.cast(scale, factor.dtype))
    shift = ops.negative(multiply(ops.cast(mean, factor.dtype), factor))
    if bias is not None:
        shift = add(shift, ops.cast(bias, factor.dtype))
    return apply_channel_affine(x, factor, shift)


def group_norm(x: Expr, scale: Expr | None, bias: Expr | None, groups: int, epsilon: float) -> Expr:
    batch, _, *spatial = x.shape
    channels = sizes.to_static(x.shape[1], "the channel count")
    if groups < 1 or channels % groups:
        raise UserError(
            f"the group count {groups} must be a positive divisor of the channel count {channels}"
        )
    grouped = ops.reshape(x, (batch, groups, channels // groups, *spatial))
    grouped = x if groups == channels else grouped
    normalized = ops.layer_norm(grouped, axes=range(2, grouped.ndim), epsilon=epsilon)
    return apply_channel_affine(ops.reshape(normalized, x.shape), scale, bias)


def rms_norm(x: Expr, axes: Sequence[int], epsilon: float) -> Expr:
    promoted = promote_to_float(x)
    factor = compute_inverse_stddev(ops.mean(square(promoted), axes, keepdims=True), epsilon)
    return ops.cast(multiply(promoted, factor), x.dtype)

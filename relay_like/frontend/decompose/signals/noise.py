"""Random operators. `stream` distinguishes an operator's values from those of the others."""

from collections.abc import Sequence

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.reductions import search_sorted
from relay_like.frontend.decompose.values import promote_to_float
from relay_like.ir.expr import Expr
from tir import Size, sizes


def _get_compute_dtype(dtype: str) -> str:
    if "float" not in dtype:
        raise UserError(f"a continuous distribution needs a float dtype, but the dtype is {dtype}")
    return "float64" if dtype == "float64" else "float32"


def draw_uniform(
    shape: Sequence[Size], dtype: str, stream: int, low: float = 0, high: float = 1
) -> Expr:
    """Return values that are uniform in [`low`, `high`)."""
    fractions = ops.random_uniform(shape, stream, _get_compute_dtype(dtype))
    values = ops.cast(ops.add(ops.multiply(fractions, float(high - low)), float(low)), dtype)
    return ops.where(ops.equal(values, float(high)), float(low), values)  # It can round up.


def draw_normal(
    shape: Sequence[Size], dtype: str, stream: int, mean: Expr | float = 0, scale: Expr | float = 1
) -> Expr:
    values = ops.random_normal(shape, stream, _get_compute_dtype(dtype))
    mean, scale = (
        ops.cast(x, values.dtype) if isinstance(x, Expr) else float(x) for x in (mean, scale)
    )
    return ops.cast(ops.add(ops.multiply(values, scale), mean), dtype)


def draw_exponential(shape: Sequence[Size], dtype: str, stream: int, rate: float = 1) -> Expr:
    """Return positive, finite, exponentially distributed values."""
    fractions = ops.random_uniform(shape, stream, _get_compute_dtype(dtype))
    return ops.cast(ops.divide(ops.log(ops.maximum(fractions, 2.0**-54)), -float(rate)), dtype)


def draw_integers(shape: Sequence[Size], stream: int, low: Size, high: Size) -> Expr:
    """Return int64 values that are uniform in [`low`, `high`)."""
    if sizes.get_max(high - low) < 1:
        raise UserError(f"low={low} must be less than high={high}")
    offsets = ops.fmod(ops.random_bits(shape, stream), high - low)
    return ops.add(ops.cast(offsets, "int64"), low)


def draw_bernoulli(shape: Sequence[Size], stream: int, probability: Expr) -> Expr:
    """Return bool values that are true with `probability`."""
    probability = promote_to_float(probability)
    return ops.less(ops.random_uniform(shape, stream, probability.dtype), probability)


def apply_dropout(x: Expr, ratio: Expr, stream: int) -> tuple[Expr, Expr]:
    """Zero each element of `x` with probability `ratio`, scale the rest, and return the mask."""
    promoted = promote_to_float(x)
    kept_fraction = ops.subtract(1, ops.cast(ratio, promoted.dtype))
    mask = draw_bernoulli(x.shape, stream, kept_fraction)
    scale = ops.where(ops.equal(kept_fraction, 0), 0, ops.divide(1, kept_fraction))
    return ops.cast(ops.multiply(promoted, ops.where(mask, scale, 0)), x.dtype), mask


def draw_categories(weights: Expr, count: Size, stream: int) -> Expr:
    """Draw `count` indices into the last axis of `weights`, in proportion, with replacement."""
    length = weights.shape[-1]
    totals = ops.cumsum(ops.cast(weights, "float64"), -1)
    fractions = ops.random_uniform((*weights.shape[:-1], count), stream, "float64")
    targets = ops.multiply(fractions, ops.slice_axis(totals, -1, length - 1, length))
    return ops.minimum(search_sorted(totals, targets, right=True), length - 1)


def draw_distinct_categories(weights: Expr, count: Size, stream: int) -> Expr:
    """Draw like `draw_categories` without replacement, by the first of exponential arrivals."""
    promoted = promote_to_float(weights)
    speeds = ops.divide(promoted, draw_exponential(weights.shape, promoted.dtype, stream))
    return ops.argsort(speeds, -1, descending=True, count=count)

"""Reductions, sorting, softmax and normalization."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from relay_like import ops
from relay_like.frontend.decompose import movement, reductions
from relay_like.frontend.decompose.data_dependent.extents import limit_to_extent
from relay_like.frontend.decompose.values import fold_if_small
from relay_like.frontend.pytorch.converter import Converter, NodeContext, cast_operand
from relay_like.ir.expr import Expr
from relay_like.ops.axes import normalize_axes
from tir import Size, sizes

Dims = Sequence[int] | int | None


def _normalize_dims(x: Expr, dim: Dims) -> tuple[int, ...]:
    """Return the axes of `x` that `dim` specifies.

    An empty `dim` selects all axes, and a scalar accepts dimension 0.
    """
    return normalize_axes(dim if x.ndim and (dim or dim == 0) else None, x.ndim)


def _make_reduction_converter(reduce: Callable[[Expr, tuple[int, ...]], Expr]) -> Converter:
    def convert_reduction(
        context: NodeContext, x: Expr, dim: Dims = None, keepdim: bool = False
    ) -> Expr:
        return ops.reshape(
            reduce(ops.cast(x, context.dtype), _normalize_dims(x, dim)), context.shape
        )

    return convert_reduction


def _reduce_any(x: Expr, axes: tuple[int, ...]) -> Expr:
    return ops.reduce_max(ops.cast(x, "bool"), axes)


def _make_arg_extremum_converter(combine: str) -> Converter:
    def convert_arg_extremum(
        context: NodeContext, x: Expr, dim: int | None = None, keepdim: bool = False
    ) -> Expr:
        rows = ops.reshape(x, [x.size]) if dim is None or not x.ndim else x
        return ops.reshape(
            reductions.find_extremum_index(combine, rows, dim or 0, False), context.shape
        )

    return convert_arg_extremum


def _make_extremum_converter(combine: str) -> Converter:
    def convert_extremum(
        context: NodeContext, x: Expr, dim: int, keepdim: bool = False
    ) -> list[Expr]:
        return [
            ops.reduce(combine, x, _normalize_dims(x, dim), keepdim),
            _make_arg_extremum_converter(combine)(context, x, dim),
        ]

    return convert_extremum


def _convert_variance(
    context: NodeContext,
    x: Expr,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Expr:
    axes = _normalize_dims(x, dim)
    count = cast_operand(sizes.compute_product(x.shape[axis] for axis in axes), "float64")
    corrected = ops.subtract(
        count, cast_operand(1 if correction is None else correction, "float64")
    )
    variance = reductions.compute_moments(x, axes)[1]
    squares = ops.multiply(variance, fold_if_small(ops.cast(count, variance.dtype)))
    degrees_of_freedom = fold_if_small(ops.cast(ops.maximum(corrected, 0), variance.dtype))
    return ops.reshape(ops.divide(squares, degrees_of_freedom), context.shape)


def _convert_top_k(
    context: NodeContext, x: Expr, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Expr]:
    return list(reductions.top_k(*limit_to_extent(x, k, dim, "k"), dim, largest))


def _convert_sort(
    context: NodeContext,
    x: Expr,
    dim: int = -1,
    descending: bool = False,
    stable: bool | None = None,
) -> list[Expr]:
    return _convert_top_k(context, x, x.shape[dim], dim, descending)


def _convert_kth_value(
    context: NodeContext, x: Expr, k: Size, dim: int = -1, keepdim: bool = False
) -> list[Expr]:
    smallest = reductions.top_k(ops.reshape(x, x.shape or (1,)), k, dim, largest=False)
    return [ops.reshape(ops.slice_axis(y, dim, k - 1, k), context.shape) for y in smallest]


def _make_median_converter(skips_nan: bool) -> Converter:
    def convert_median(
        context: NodeContext, x: Expr, dim: int | None = None, keepdim: bool = False
    ) -> Expr | list[Expr]:
        rows = ops.reshape(x, [x.size]) if dim is None or not x.ndim else x
        results = [
            ops.reshape(y, context.shape) for y in reductions.find_median(rows, dim or 0, skips_nan)
        ]
        return results[0] if dim is None else results

    return convert_median


def _make_running_extremum_converter(combine: str) -> Converter:
    def convert_running_extremum(context: NodeContext, x: Expr, dim: int) -> list[Expr]:
        results = reductions.find_running_extrema(combine, ops.reshape(x, x.shape or (1,)), dim)
        return [ops.reshape(y, x.shape) for y in results]

    return convert_running_extremum


def _convert_cdist(
    context: NodeContext, a: Expr, b: Expr, p: float, compute_mode: int | None
) -> Expr:
    differences = ops.subtract(movement.unsqueeze(a, [-2]), movement.unsqueeze(b, [-3]))
    if p == 0:
        return ops.reduce_sum(ops.cast(ops.not_equal(differences, 0), context.dtype), -1)
    if p == math.inf:
        return ops.reduce_max(ops.absolute(differences), -1)
    return reductions.compute_norm(differences, p, -1, keepdims=False)


def _convert_batch_norm(context: NodeContext, x: Expr, *arguments: Any) -> list[Expr]:
    scale, bias, mean, variance, _momentum, epsilon = arguments
    return [reductions.batch_norm(x, scale, bias, mean, variance, epsilon)]


def _convert_batch_norm_no_stats(
    context: NodeContext, x: Expr, scale: Expr | None, bias: Expr | None, *arguments: Any
) -> list[Expr]:
    """Normalize `x` with its own mean and variance. Instance norm decomposes to this operator."""
    normalized = ops.layer_norm(x, axes=[0, *range(2, x.ndim)], epsilon=arguments[-1])
    return [reductions.apply_channel_affine(normalized, scale, bias)]


def _convert_group_norm(
    context: NodeContext, x: Expr, scale: Expr | None, bias: Expr | None, *arguments: Any
) -> list[Expr]:
    *_sizes, groups, epsilon = arguments
    return [reductions.group_norm(x, scale, bias, groups, epsilon)]


def _convert_layer_norm(
    context: NodeContext,
    x: Expr,
    shape: Sequence[int],
    scale: Expr | None,
    bias: Expr | None,
    eps: float,
) -> list[Expr]:
    axes = range(x.ndim - len(shape), x.ndim)
    scale, bias = (None if v is None else ops.cast(v, x.dtype) for v in (scale, bias))
    mean, variance = reductions.compute_moments(x, axes)
    return [
        ops.layer_norm(x, scale, bias, axes, eps),
        mean,
        reductions.compute_inverse_stddev(variance, eps),
    ]


CONVERTERS: dict[str, Converter] = {
    "_cdist_forward": _convert_cdist,
    "logcumsumexp": lambda context, x, dim: reductions.compute_log_cumsum_exp(x, dim),
    "_log_softmax": lambda context, x, dim, half_to_float: ops.log_softmax(x, dim),
    "_native_batch_norm_legit.no_stats": _convert_batch_norm_no_stats,
    "_native_batch_norm_legit_no_training": _convert_batch_norm,
    "_softmax": lambda context, x, dim, half_to_float: ops.softmax(x, dim),
    "amax": _make_reduction_converter(ops.reduce_max),
    "amin": _make_reduction_converter(ops.reduce_min),
    "any": _make_reduction_converter(_reduce_any),
    "argmax": _make_arg_extremum_converter("max"),
    "argmin": _make_arg_extremum_converter("min"),
    "cummax": _make_running_extremum_converter("max"),
    "cummin": _make_running_extremum_converter("min"),
    "cumprod": lambda context, x, dim: reductions.compute_prefix_scan(
        "mul", ops.cast(x, context.dtype), dim
    ),
    "cumsum": lambda context, x, dim: reductions.compute_prefix_scan(
        "add", ops.cast(x, context.dtype), dim
    ),
    "kthvalue": _convert_kth_value,
    "max.default": _make_reduction_converter(ops.reduce_max),
    "max.dim": _make_extremum_converter("max"),
    "mean": _make_reduction_converter(ops.mean),
    "median": _make_median_converter(skips_nan=False),
    "min.default": _make_reduction_converter(ops.reduce_min),
    "min.dim": _make_extremum_converter("min"),
    "nanmedian": _make_median_converter(skips_nan=True),
    "native_group_norm": _convert_group_norm,
    "native_layer_norm": _convert_layer_norm,
    "prod": _make_reduction_converter(ops.reduce_prod),
    "sort": _convert_sort,
    "sum": _make_reduction_converter(ops.reduce_sum),
    "topk": _convert_top_k,
    "var.correction": _convert_variance,
}

"""Reductions, scans, softmax and normalization."""

import functools
from collections.abc import Callable

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement, reductions
from relay_like.frontend.decompose.arithmetic import power, square
from relay_like.frontend.decompose.tables import iota
from relay_like.frontend.decompose.values import (
    Static,
    get_static_ints,
    get_static_scalar,
    promote_to_float,
)
from relay_like.frontend.onnx.converter import Converter
from relay_like.ir.expr import Expr, const
from relay_like.ops.axes import normalize_axis
from relay_like.ops.reductions import Axes
from tir.ir.sizes import to_static


def _make_reduction_converter(reduce: Callable[[Expr, Axes, bool], Expr]) -> Converter:
    def convert_reduction(
        x: Expr, axes: Static | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Expr:
        reduced_axes = [] if axes is None else get_static_ints(axes, "axes")
        return reduce(
            x, reduced_axes if reduced_axes or noop_with_empty_axes else None, bool(keepdims)
        )

    return convert_reduction


def _compute_log_sum(x: Expr, axes: Axes, keepdims: bool) -> Expr:
    return ops.cast(ops.log(ops.reduce_sum(promote_to_float(x), axes, keepdims)), x.dtype)


def _make_scan_converter(combine: str) -> Converter:
    def convert_scan(x: Expr, axis: Expr, *, exclusive: int, reverse: int) -> Expr:
        return reductions.compute_prefix_scan(
            combine, x, get_static_scalar(axis, "axis"), bool(exclusive), bool(reverse)
        )

    return convert_scan


def _make_rowwise_converter(function: Callable[[Expr, int], Expr]) -> Converter:
    def convert_rowwise(x: Expr, *, axis: int, version: int) -> Expr:
        """Normalize along `axis`, or before opset 13 over all axes from `axis` to the last."""
        axis = normalize_axis(axis, x.ndim)
        if version >= 13 or set(x.shape[axis + 1 :]) <= {1}:
            return function(x, axis)
        return ops.reshape(function(movement.flatten(x, axis), 1), x.shape)

    return convert_rowwise


def _compute_hardmax(x: Expr, axis: int) -> Expr:
    first = reductions.find_extremum_index("max", x, axis, keepdims=True)
    return ops.cast(ops.equal(iota(x, axis), first), x.dtype)


def convert_batch_norm(
    x: Expr,
    scale: Expr,
    bias: Expr,
    mean: Expr,
    variance: Expr,
    *,
    epsilon: float,
    outputs: int,
    spatial: int = 1,
    training_mode: int = 0,
) -> Expr:
    """Normalize with the stored statistics. Training mode is not supported."""
    if training_mode or outputs > 1:
        raise UserError(
            f"the node is in training mode (training_mode={training_mode}, {outputs} outputs); "
            "export the model for inference"
        )
    channels = x if spatial and x.ndim > 1 else movement.flatten(x, 1)
    y = reductions.batch_norm(channels, scale, bias, mean, variance, epsilon)
    return ops.reshape(y, x.shape)


def _get_channel_count(x: Expr) -> int:
    return to_static(x.shape[1], "the channel count")


def convert_instance_norm(x: Expr, scale: Expr, bias: Expr, *, epsilon: float) -> Expr:
    return reductions.group_norm(x, scale, bias, _get_channel_count(x), epsilon)


def convert_group_norm(
    x: Expr, scale: Expr, bias: Expr, *, epsilon: float, num_groups: int, version: int
) -> Expr:
    if version < 21:  # Before opset 21, `scale` and `bias` are per group.
        scale, bias = (movement.repeat_elements(v, [x.shape[1] // v.size]) for v in (scale, bias))
    return reductions.group_norm(x, scale, bias, num_groups, epsilon)


def convert_layer_norm(
    x: Expr, scale: Expr, bias: Expr | None = None, *, axis: int, epsilon: float, outputs: int
) -> list[Expr]:
    axes = range(normalize_axis(axis, x.ndim), x.ndim)
    y = ops.layer_norm(x, scale, bias, axes, epsilon)
    if outputs == 1:
        return [y]
    mean, variance = reductions.compute_moments(x, axes)
    statistics = (mean, reductions.compute_inverse_stddev(variance, epsilon))
    return [y, *(ops.cast(statistic, "float32") for statistic in statistics)]


def convert_rms_norm(x: Expr, scale: Expr, *, axis: int, epsilon: float) -> Expr:
    normalized = reductions.rms_norm(x, range(normalize_axis(axis, x.ndim), x.ndim), epsilon)
    return ops.multiply(ops.cast(normalized, scale.dtype), scale)


def convert_mean_variance_norm(x: Expr, *, axes: list[int], epsilon: float = 1e-9) -> Expr:
    mean, variance = reductions.compute_moments(x, axes or None)
    centered = ops.subtract(promote_to_float(x), mean)
    return ops.cast(ops.divide(centered, ops.add(ops.sqrt(variance), epsilon)), x.dtype)


def convert_lp_norm(x: Expr, *, axis: int, p: int) -> Expr:
    # Divide by the largest magnitude first, so that the squares do not overflow or underflow.
    max_magnitude = ops.reduce_max(ops.absolute(x), axis, keepdims=True)
    scaled = ops.divide(x, max_magnitude)
    return ops.where(
        ops.equal(max_magnitude, 0),
        0,
        ops.divide(scaled, reductions.compute_norm(scaled, p, axis, True)),
    )


def convert_local_response_norm(
    x: Expr, *, alpha: float, beta: float, bias: float, size: int
) -> Expr:
    promoted, channels = promote_to_float(x), _get_channel_count(x)
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    squares = ops.pad(
        square(promoted), [(before, after) if k == 1 else (0, 0) for k in range(x.ndim)]
    )
    shifted = (ops.slice_axis(squares, 1, k, k + channels) for k in range(before + after + 1))
    base = ops.add(ops.multiply(functools.reduce(ops.add, shifted), alpha / size), bias)
    if beta == 0.75:  # The common exponent: two square roots are much faster than a power.
        root = ops.sqrt(base)
        return ops.cast(ops.divide(promoted, ops.multiply(root, ops.sqrt(root))), x.dtype)
    return ops.cast(ops.divide(promoted, power(base, const(beta, promoted.dtype))), x.dtype)


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": convert_batch_norm,
    "CumProd": _make_scan_converter("mul"),
    "CumSum": _make_scan_converter("add"),
    "GroupNormalization": convert_group_norm,
    "Hardmax": _make_rowwise_converter(_compute_hardmax),
    "InstanceNormalization": convert_instance_norm,
    "LRN": convert_local_response_norm,
    "LayerNormalization": convert_layer_norm,
    "LogCumSumExp": lambda x, axis: reductions.compute_log_cumsum_exp(x, axis),
    "LogSoftmax": _make_rowwise_converter(ops.log_softmax),
    "LpNormalization": convert_lp_norm,
    "MeanVarianceNormalization": convert_mean_variance_norm,
    "RMSNormalization": convert_rms_norm,
    "ReduceL1": _make_reduction_converter(
        lambda x, axes, keepdims: reductions.compute_norm(x, 1, axes, keepdims)
    ),
    "ReduceL2": _make_reduction_converter(
        lambda x, axes, keepdims: reductions.compute_norm(x, 2, axes, keepdims)
    ),
    "ReduceLogSum": _make_reduction_converter(_compute_log_sum),
    "ReduceLogSumExp": _make_reduction_converter(reductions.log_sum_exp),
    "ReduceMax": _make_reduction_converter(ops.reduce_max),
    "ReduceMean": _make_reduction_converter(ops.mean),
    "ReduceMin": _make_reduction_converter(ops.reduce_min),
    "ReduceProd": _make_reduction_converter(ops.reduce_prod),
    "ReduceSum": _make_reduction_converter(ops.reduce_sum),
    "ReduceSumSquare": _make_reduction_converter(
        lambda x, axes, keepdims: ops.reduce_sum(square(x), axes, keepdims)
    ),
    "Softmax": _make_rowwise_converter(ops.softmax),
}

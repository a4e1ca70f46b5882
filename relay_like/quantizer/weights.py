"""Quantize a layer's weights to int8, and correct the bias that rounding introduces."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tir
from relay_like import ops
from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Call, Constant, Expr, Module, const, list_nodes, tag_sources
from relay_like.ops.nn import Conv
from relay_like.passes.precision.storage_dtypes import get_layer_name
from relay_like.patterns import apply_views, split_views
from relay_like.quantizer.ranges import MIN_SCALE
from tir import sizes
from tir.ir.sizes import Bindings

MAX_QUANTIZED_WEIGHT = 127


def quantize_layer_weights(layers: Iterable[Call]) -> dict[Call, Expr]:
    """Return the weight of each of `layers`, dequantized from int8. Shared weights stay shared."""
    cached: dict[tuple[Expr, bool], Expr] = {}
    weights = {}
    for layer in layers:
        if (key := (layer.args[1], isinstance(layer.op, Conv))) not in cached:
            cached[key] = _quantize_layer_weight(layer)
        weights[layer] = cached[key]
    return weights


def _quantize_layer_weight(layer: Call) -> Expr:
    """Quantize the weight of `layer` symmetrically, with one scale per output channel.

    After the graph passes, the output channel is the last axis.
    """
    weight = np.asarray(fold(layer.args[1]))
    reduction_axes = tuple(range(weight.ndim - 1)) if isinstance(layer.op, Conv) else -2
    max_abs = np.abs(weight).max(reduction_axes, keepdims=True)
    scale = np.maximum(max_abs / MAX_QUANTIZED_WEIGHT, np.float32(MIN_SCALE))
    quantized = np.rint(weight / scale).astype(np.int8)
    dequantized = ops.dequantize(Constant(quantized), Constant(scale))
    return tag_sources([dequantized], [get_layer_name(layer)])[0]


def specialize_layer(layer: Call, values: Mapping[Expr, Array], bindings: Bindings) -> Call:
    """Return `layer` at the sizes `bindings`, with a constant for its data operand.

    `values` contains the base tensor of that operand, to which its views are applied.
    """
    base, views = split_views(layer.args[0])
    op, views = tir.substitute_sizes((layer.op, views), bindings)
    data = Constant(np.asarray(fold(apply_views(Constant(values[base]), views))))
    return Call(op, (data, layer.args[1]), layer.sources)


def compute_mean_input(layer: Call) -> tuple[Array, int]:
    """Return the mean and the count of the input vectors of the specialized `layer`."""
    data = np.asarray(fold(layer.args[0]))
    axes = tuple(range(data.ndim - 1))
    if isinstance(layer.op, Conv):
        data = _extract_windows(data, layer.op, np.asarray(fold(layer.args[1])).shape[:-2])
    return data.mean(axes, np.float64), math.prod(data.shape[: len(axes)])


def compute_bias_correction(layer: Call, weight: Expr, mean: Array) -> Constant | None:
    """Return the per-channel bias that restores the mean output of `layer` with rounded `weight`.

    `mean` is the mean from `compute_mean_input`. Return None for batched matmul weights, which one
    bias vector cannot correct.
    """
    exact, rounded = np.asarray(fold(layer.args[1])), np.asarray(fold(weight))
    if not isinstance(layer.op, Conv) and exact.ndim > 2:
        return None
    channel_count, filter_count = exact.shape[-2:]
    group_count = len(mean) // channel_count
    rounding_error = (exact - rounded).reshape(
        -1, channel_count, group_count, filter_count // group_count
    )
    correction = np.einsum(
        "gct,tcgk->gk", mean.reshape(group_count, channel_count, -1), rounding_error
    )
    return const(correction.ravel(), "float32")


def _extract_windows(image: Array, op: Conv, window: Sequence[int]) -> Array:
    """Return the padded windows that `op` reads from `image`, as [N, *spatial, C, *window]."""
    pads = [sizes.to_static_shape(pair, "a specialized layer's padding") for pair in op.pads]
    padded, full_slice = np.pad(image, ((0, 0), *pads, (0, 0))), slice(None)
    spans = [
        (tap_count - 1) * dilation + 1
        for tap_count, dilation in zip(window, op.dilations, strict=True)
    ]
    windows = sliding_window_view(padded, spans, tuple(range(1, image.ndim - 1)))
    stride_slices, dilation_slices = (
        [slice(None, None, n) for n in steps] for steps in (op.strides, op.dilations)
    )
    return windows[full_slice, *stride_slices, full_slice, *dilation_slices]


def assign_weight_names(mod: Module) -> dict[Constant, str]:
    """Name each non-scalar constant of `mod` by its first consumer and a unique index."""
    names: dict[Constant, str] = {}
    for call in list_nodes(mod.main.roots):
        for arg in call.args:
            if isinstance(call, Call) and isinstance(arg, Constant) and arg.value.size > 1:
                names.setdefault(arg, f"{get_layer_name(call)}.{len(names)}")
    return names

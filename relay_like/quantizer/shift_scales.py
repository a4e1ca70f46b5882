"""Quantize for an accelerator that rescales only by shifting.

Each activation has a symmetric scale. Each filter's scale then makes the ratio of the accumulator's
scale to the result's a power of two, so each filter's result is its accumulator, shifted.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from loopwright_runtime.vta.encoding import MAX_PORTABLE_SHIFT
from relay_like import ops
from relay_like.interpreter import fold
from relay_like.ir.expr import (
    Array,
    Call,
    Constant,
    Expr,
    Module,
    const,
    list_nodes,
    replace_args,
)
from relay_like.ops.elementwise import Cast
from relay_like.ops.nn import Conv, Matmul
from relay_like.patterns import split_views
from relay_like.quantizer.calibration import Calibration
from relay_like.quantizer.ranges import MIN_SCALE, Histogram, Range
from relay_like.quantizer.shift_groups import ShiftGroup, is_selection
from relay_like.quantizer.weights import compute_bias_correction

MAX_INT8, MAX_INT16 = 127, 32767
MAX_BIAS = 2**30  # in the accumulator. A larger bias saturates the result at any shift.
# A 16-bit result has this many steps for each int8 step, and so 4 times the calibrated range.
WIDE_STEPS = 64
MAX_WIDE_FRACTION = 0.05  # of the GEMM steps, for a layer to be computed twice for a 16-bit result


class QuantizedTensor(NamedTuple):
    """The int8 `values`, which represent `values * scale`."""

    values: Expr
    scale: float


class RoundedLayer(NamedTuple):
    """A layer's input scale, and its dequantized weight and bias correction, for the report."""

    input_scale: float
    weight: Array
    correction: Array | float


def list_calibrated_tensors(groups: Mapping[Expr, ShiftGroup]) -> list[Expr]:
    """Return the tensors whose ranges `ShiftQuantizer` needs."""
    inputs = (x for group in groups.values() for x in _list_inputs(group))
    return list(dict.fromkeys([*groups, *(split_views(x)[0] for x in inputs)]))


def select_wide_results(
    groups: Mapping[Expr, ShiftGroup], step_counts: Mapping[Call, int]
) -> set[Expr]:
    """Return the results to compute in 16 bits: the cheap ones that no other group depends on.

    Such a result is usually a classifier's, where int8 would make close classes tie.
    """
    inner = set(list_nodes(x for group in groups.values() for x in _list_inputs(group)))
    max_step_count = MAX_WIDE_FRACTION * sum(step_counts.values())
    return {
        result
        for result, group in groups.items()
        if result not in inner and len(group.layers) == 1 and not group.residuals
        if getattr(group.layers[0].op, "groups", 1) == 1
        if step_counts[group.layers[0]] <= max_step_count
    }


def _list_inputs(group: ShiftGroup) -> list[Expr]:
    return [*(layer.args[0] for layer in group.layers), *group.residuals]


class ShiftQuantizer:
    """Rewrites a float graph. `rounded_layers` records how each layer was rounded."""

    def __init__(self, calibration: Calibration, estimator: Callable[[Histogram], Range]) -> None:
        self.calibration, self.estimator = calibration, estimator
        self.rounded_layers: dict[Call, RoundedLayer] = {}
        self._rewritten: dict[Expr, Expr] = {}
        self._quantized: dict[Expr, QuantizedTensor] = {}
        self._is_native: set[Expr] = set()  # int8 results of groups, and selections from them

    def rewrite_graph(
        self, graph: Module, groups: Mapping[Expr, ShiftGroup], wide_results: set[Expr]
    ) -> Mapping[Expr, Expr]:
        """Return the replacement of each node of `graph`."""
        for node in list_nodes(graph.main.roots):
            value = node
            if node in groups:
                value = self._build_group(node, groups[node], node in wide_results)
            elif isinstance(node, Call) and is_selection(node) and node.args[0] in self._is_native:
                operand = self._quantized[node.args[0]]
                value = self._record_native(
                    node, replace_args(node, [operand.values]), operand.scale
                )
            elif isinstance(node, Call):
                value = replace_args(node, (self._rewritten[x] for x in node.args))
            self._rewritten[node] = value
        return self._rewritten

    def _record_native(self, node: Expr, values: Expr, scale: float) -> Expr:
        self._quantized[node] = QuantizedTensor(values, scale)
        self._is_native.add(node)
        return ops.dequantize(values, scale)

    def _estimate_scale(self, tensor: Expr) -> float:
        low, high = self.estimator(self.calibration.histograms[tensor])
        return max(max(-low, high) / MAX_INT8, MIN_SCALE) if high > low else 1 / MAX_INT8

    def _get_quantized(self, node: Expr) -> QuantizedTensor:
        if node not in self._quantized:
            if node in self.calibration.histograms:
                scale = self._estimate_scale(node)
                values = ops.quantize(self._rewritten[node], scale, 0, "int8")
            else:  # a view
                assert isinstance(node, Call)
                operand, scale = self._get_quantized(node.args[0])
                values = replace_args(node, [operand])
            self._quantized[node] = QuantizedTensor(values, scale)
        return self._quantized[node]

    def _build_group(self, result: Expr, group: ShiftGroup, is_wide: bool) -> Expr:
        inputs = [self._get_quantized(layer.args[0]) for layer in group.layers]
        residuals = list(map(self._get_quantized, group.residuals))
        weights = [np.asarray(fold(layer.args[1])) for layer in group.layers]
        # For each filter, the finest scale of the accumulator at which its weights fit in int8.
        min_scales = np.full(result.static_shape[-1], MIN_SCALE**2)
        for weight, data in zip(weights, inputs, strict=True):
            magnitudes = np.abs(weight).reshape(-1, weight.shape[-1]).max(0).astype(np.float64)
            min_scales = np.maximum(min_scales, magnitudes * data.scale / MAX_INT8)
        scale = self._estimate_scale(result) / (WIDE_STEPS if is_wide else 1)
        scale = max(scale, float(min_scales.max()))
        scale, residual_shift = _fit_scale_to_residuals(scale, [x.scale for x in residuals])
        min_scales = np.maximum(min_scales, np.abs(group.bias) / MAX_BIAS)
        max_shift = MAX_PORTABLE_SHIFT if group.layers else residual_shift
        shifts = np.floor(np.log2(scale / min_scales)).clip(0, max_shift).astype(np.int32)
        accumulator_scales, bias, terms = scale / 2.0**shifts, group.bias, []
        copy_count = 2 if is_wide else 1
        for layer, weight, data in zip(group.layers, weights, inputs, strict=True):
            integers, correction = self._round_layer(layer, weight, data.scale, accumulator_scales)
            assert isinstance(layer.op, Conv | Matmul)
            op = replace(layer.op, accumulator_dtype="int32")
            operands = data.values, Constant(np.tile(integers, copy_count))
            terms.append(Call(op, operands, layer.sources))
            bias = bias + correction
        rounding = (1 << shifts) // 2
        offsets = (np.rint(bias / accumulator_scales) + rounding).clip(-MAX_BIAS, MAX_BIAS)
        # A residual's multiplier must fit in int8, so it is added between two shifts.
        last_shifts = np.minimum(shifts, residual_shift)
        scaled = [
            ops.multiply(
                ops.cast(x.values, "int32"),
                const(np.rint(x.scale / scale * 2.0**last_shifts).astype(np.int32)),
            )
            for x in residuals
        ]
        if not terms:
            terms, scaled = scaled, []
        total = _apply_channel_values(ops.add, reduce(ops.add, terms), offsets, copy_count)
        total = _apply_channel_values(ops.right_shift, total, shifts - last_shifts, copy_count)
        total = reduce(ops.add, scaled, total)
        total = _apply_channel_values(ops.right_shift, total, last_shifts, copy_count)
        limit = MAX_INT16 if is_wide else MAX_INT8
        low, high = np.rint(np.clip([group.low / scale, group.high / scale], -limit, limit))
        total = ops.minimum(ops.maximum(total, int(low)), int(high))
        if is_wide:
            # The accelerator stores only low bytes, so one copy is shifted to give the high byte.
            total = ops.right_shift(total, const(np.repeat([8, 0], len(shifts)), "int32"))
        values = Call(Cast("int8"), (total,), group.sources)
        return _join_bytes(values, scale) if is_wide else self._record_native(result, values, scale)

    def _round_layer(
        self, layer: Call, weight: Array, input_scale: float, accumulator_scales: Array
    ) -> tuple[Array, Array | float]:
        """Return the int8 weights of `layer`, and the bias that corrects their mean error."""
        weight_scales = accumulator_scales / input_scale
        integers = np.rint(weight / weight_scales).clip(-MAX_INT8, MAX_INT8).astype(np.int8)
        rounded, correction = (integers * weight_scales).astype(np.float32), None
        if (mean := self.calibration.input_means.get(layer)) is not None:
            correction = compute_bias_correction(layer, Constant(rounded), mean)
        bias = 0.0 if correction is None else correction.value
        self.rounded_layers[layer] = RoundedLayer(input_scale, rounded, bias)
        return integers, bias


def _fit_scale_to_residuals(scale: float, residual_scales: Sequence[float]) -> tuple[float, int]:
    """Return a result scale of at least `scale`, and the last shift of the accumulator.

    Before that shift, the coarsest residual has an exact multiplier that fits in int8.
    """
    if not residual_scales:
        return scale, MAX_PORTABLE_SHIFT
    coarsest = max(residual_scales)
    ratio = min(coarsest / scale, MAX_INT8)
    shift = min(math.floor(math.log2(MAX_INT8 / ratio)), MAX_PORTABLE_SHIFT)
    multiplier = math.floor(ratio * 2**shift)
    return coarsest * 2**shift / multiplier if multiplier else scale, shift


def _apply_channel_values(
    function: Callable[[Expr, Expr], Expr], x: Expr, values: Array, copy_count: int
) -> Expr:
    """Return `function(x, values)`, for which 0 is the identity."""
    return function(x, const(np.tile(values, copy_count).astype(np.int32))) if values.any() else x


def _join_bytes(stored: Expr, scale: float) -> Expr:
    """Return the real values of 16-bit integers. `stored` has their high bytes, then the low."""
    count = stored.static_shape[-1] // 2
    high, low = (ops.slice_axis(stored, -1, start, start + count) for start in (0, count))
    high_part = ops.multiply(ops.cast(high, "int32"), 256)
    return ops.dequantize(ops.add(high_part, ops.cast(ops.cast(low, "uint8"), "int32")), scale)

"""Post-training quantization: int8 weights with per-channel scales, and 8-bit activations."""

import fnmatch
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from loopwright_runtime import UserError
from loopwright_runtime.errors import suggest_names
from relay_like import ops, passes
from relay_like.builder import Progress, Samples
from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Call, Expr, Module, Op
from relay_like.ir.verify import verify
from relay_like.ops.nn import Conv
from relay_like.params import bind_params, extract_params
from relay_like.passes.precision.integer_anchors import find_integer_rejection
from relay_like.passes.precision.quantized_values import is_quantized
from relay_like.passes.precision.storage_dtypes import (
    find_precision_rejection,
    get_layer_name,
    list_layers,
    rewrite_low_precision_layers,
    select_low_precision_tensors,
)
from relay_like.passes.rejection import Rejection
from relay_like.patterns import split_views
from relay_like.quantizer.accelerator import quantize_for_accelerator
from relay_like.quantizer.accuracy import make_report
from relay_like.quantizer.blocks import quantize_weights
from relay_like.quantizer.blocks.outliers import BlockFallback
from relay_like.quantizer.calibration import calibrate_tensors, open_probe, validate_samples
from relay_like.quantizer.fixed_matrices import is_signal_matrix
from relay_like.quantizer.ranges import ESTIMATORS, QuantizationParams
from relay_like.quantizer.report import Layer, Report
from relay_like.quantizer.weights import (
    assign_weight_names,
    compute_bias_correction,
    quantize_layer_weights,
)
from tir import Target

__all__ = ["ESTIMATORS", "Layer", "Report", "quantize", "quantize_weights"]


def quantize(
    mod: Module,
    params: Mapping[str, Array] | None,
    samples: Samples,
    *,
    target: Target | str = "llvm",
    estimator: str = "mse",
    keep_float: str | Iterable[str] = (),
    quantize_first: bool = False,
    report: Callable[[Report], object] | None = None,
    progress: Progress | None = None,
) -> tuple[Module, dict[str, Array]]:
    """Quantize the convolutions and matmuls of `mod` to int8. Return the module and its weights.

    `samples` are representative inputs, from which `estimator` selects each activation's range.
    `keep_float` lists the layers to leave in float, by node name or wildcard pattern. The first
    convolution also stays in float, unless `quantize_first` is set. `report`, such as `print`, is
    called with a `Report`. The matmuls of a language model, and any whose input has outliers, are
    quantized as by `quantize_weights` with 8 bits.

    `target` matters only if it has an accelerator. The layers that the accelerator can run, the
    first included, then get scales that it can apply, and the others stay in float.
    """
    geometry = Target.parse(target).accelerator
    bound = bind_params(mod, params)
    verify(bound)
    if not isinstance(estimator, str) or estimator not in ESTIMATORS:
        raise UserError(f"unknown estimator {estimator!r}: expected one of {', '.join(ESTIMATORS)}")
    if is_quantized(bound):
        fix = "compile the model without calling quantize"
        if geometry:
            fix = f"pass its float version, since {geometry} needs scales that are shifts"
        raise UserError(f"the model is already quantized: {fix}")
    feeds = validate_samples(bound, samples)
    feeds = chain([next(feeds)], feeds)  # Validate the first sample before compiling.
    report_progress = progress or (lambda step, done, total: None)
    # Matmuls stay separate, so that each keeps its name and can be quantized independently.
    graph = passes.optimize_graph(bound, ["merge_matmuls", "share_tables"])
    layers = list_layers(graph)
    rejections = _find_rejections(layers, keep_float, quantize_first or bool(geometry))
    if geometry:
        result = quantize_for_accelerator(
            graph, geometry, layers, rejections, feeds, estimator, report, report_progress
        )
        return extract_params(result, assign_weight_names(result))
    fallback = BlockFallback(graph, rejections)
    rejections |= fallback.layers
    weights = quantize_layer_weights(layer for layer in layers if layer not in rejections)
    for layer, weight in list(weights.items()):
        if rejection := find_integer_rejection(
            layer.op(_fake_quantize(layer.args[0], QuantizationParams(1, 0)), weight)
        ):
            rejections[layer] = rejection
            del weights[layer]
    selected = select_low_precision_tensors(graph, weights)
    layer_inputs = [split_views(layer.args[0])[0] for layer in weights]
    tensors = list(dict.fromkeys([*selected, *layer_inputs]))
    with open_probe(graph, [*tensors, *graph.main.outputs], report_progress) as probe:
        calibration = calibrate_tensors(graph, probe, tensors, weights, feeds, report_progress)
        fallback.add_outlier_layers(calibration.histograms)
        rejections |= fallback.layers
        weights = {layer: x for layer, x in weights.items() if layer not in rejections}
        quantizations = {
            x: QuantizationParams.from_range(*ESTIMATORS[estimator](calibration.histograms[x]))
            for x in select_low_precision_tensors(graph, weights)
        }
        bias_corrections = {
            layer: compute_bias_correction(layer, weights[layer], mean)
            for layer, mean in calibration.input_means.items()
            if layer in weights
        }

        def rebuild_layer(layer: Call, data: Expr, op: Op | None = None) -> Expr:
            anchor, correction = (
                Call(op or layer.op, (data, weights[layer]), layer.sources),
                bias_corrections.get(layer),
            )
            return (
                replace(ops.add(anchor, correction), sources=layer.sources)
                if correction
                else anchor
            )

        def round_layer(layer: Call, exact: Call) -> Expr:
            data = _fake_quantize(exact.args[0], _get_input_quantization(layer, quantizations))
            return rebuild_layer(layer, data, exact.op)

        rewritten = rewrite_low_precision_layers(
            graph, weights, lambda x, v: _fake_quantize(v, quantizations[x]), rebuild_layer
        )
        result = graph.with_roots(rewritten[x] for x in graph.main.roots)
        names = [param.name for param in graph.main.params]
        inputs = [{name: x[name] for name in names} for x in calibration.retained_samples]
        result = fallback.quantize_layers(result, inputs)
        if not (weights or fallback.layers):
            cause = (
                f"{get_layer_name(layers[0])!r}: {rejections[layers[0]].reason}"
                if layers
                else "the model has no convolution or matmul outside branches and loops"
            )
            logging.getLogger("loopwright").warning("warning: no layer was quantized (%s)", cause)
        if report is not None:
            roots = dict(zip(graph.main.roots, result.main.roots, strict=True))
            arguments = graph, roots, probe, calibration, rejections, round_layer
            report(fallback.update_report(make_report(estimator, *arguments, report_progress)))
    return extract_params(result, assign_weight_names(result))


def _find_rejections(
    layers: Sequence[Call], keep_float: str | Iterable[str], quantize_first: bool
) -> dict[Call, Rejection]:
    """Map each of `layers` that is not quantized to the reason."""
    rejections: dict[Call, Rejection] = {}
    for layer in layers:
        if rejection := find_precision_rejection(layer):
            rejections[layer] = rejection
        elif not np.isfinite(weights := np.asarray(fold(layer.args[1]))).all():
            rejections[layer] = Rejection("the weights contain NaN or inf")
        elif weights.ndim == 2 and weights.size and is_signal_matrix(weights.T):
            rejections[layer] = Rejection("it is a Fourier transform or a filter bank")
    if layers and isinstance(layers[0].op, Conv) and not quantize_first:
        rejections[layers[0]] = Rejection("the first convolution stays in float by default")
    named_layers = [
        (name, layer) for layer in layers for name in layer.sources or [get_layer_name(layer)]
    ]
    for pattern in map(str, [keep_float] if isinstance(keep_float, str) else keep_float):
        matches = [layer for name, layer in named_layers if name == pattern]
        matches = matches or [
            layer for name, layer in named_layers if fnmatch.fnmatchcase(name, pattern)
        ]
        if not matches:
            layer_names = [get_layer_name(layer) for layer in layers]
            hint = suggest_names(pattern, layer_names) or f"the first layers are {layer_names[:3]}"
            raise UserError(f"keep_float: no layer is named {pattern!r}; {hint}")
        rejections |= dict.fromkeys(matches, Rejection("it matches keep_float"))
    return rejections


def _fake_quantize(x: Expr, quantization: QuantizationParams) -> Expr:
    return ops.dequantize(ops.quantize(x, *quantization), *quantization)


def _get_input_quantization(
    layer: Call, quantizations: Mapping[Expr, QuantizationParams]
) -> QuantizationParams:
    x = split_views(layer.args[0])[0]
    while x not in quantizations:  # A max pool keeps its operand's quantization.
        x = x.args[0]
    return quantizations[x]

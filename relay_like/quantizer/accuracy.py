"""Measure the quantization error of each layer in isolation, and of the entire model."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from relay_like.builder import Progress
from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Call, Expr, Module
from relay_like.passes.precision.storage_dtypes import get_layer_name, list_layers
from relay_like.passes.rejection import Rejection
from relay_like.quantizer.calibration import (
    Calibration,
    Feeds,
    Probe,
    bind_probed_symbols,
    open_probe,
)
from relay_like.quantizer.report import Layer, Report
from relay_like.quantizer.weights import specialize_layer
from tir.ir.sizes import Bindings, Size, Symbol


def make_report(
    estimator: str,
    graph: Module,
    rewritten: Mapping[Expr, Expr],
    probe: Probe,
    calibration: Calibration,
    rejections: Mapping[Call, Rejection],
    round_layer: Callable[[Call, Call], Expr],
    progress: Progress,
) -> Report:
    """Return the report for the float `graph`, whose nodes `rewritten` maps to quantized ones.

    `round_layer(layer, exact)` returns the quantized form of `exact`, which is `layer` applied to
    constant data. Its error is measured by interpreting instead of compiling.
    """
    samples = calibration.retained_samples
    quantized = graph.with_roots(rewritten[x] for x in graph.main.roots)
    errors = measure_output_errors(graph, quantized, probe, samples, progress)
    tensor_values = combine_samples_by_size(graph, probe, samples)

    def describe_layer(layer: Call) -> Layer:
        name = get_layer_name(layer)
        if layer in rejections:
            return Layer(name, layer.op.name, layer.dtype, None, rejections[layer].reason)
        exact_layers = (specialize_layer(layer, *sample) for sample in tensor_values)
        error = compute_relative_error(
            (np.asarray(fold(exact)), np.asarray(fold(round_layer(layer, exact))))
            for exact in exact_layers
        )
        return Layer(name, layer.op.name, "int8", error, None)

    layers = tuple(map(describe_layer, list_layers(graph)))
    output_errors = dict(zip(graph.main.output_names, errors, strict=True))
    return Report(estimator, calibration.sample_count, layers, output_errors)


def combine_sample_slices(probe: Probe, samples: Sequence[Feeds]) -> dict[Expr, Array]:
    """Return an array for each tensor of `probe`, with one slice from each of `samples`.

    One evaluation of a layer then covers every sample.
    """
    tensors = dict(probe(samples[0]))
    for index, feeds in enumerate(samples[1:], 1):
        for tensor, value in probe(feeds).items():
            if axes := [axis for axis, size in enumerate(value.shape) if size >= len(samples)]:
                destination_slices, source_slices = (
                    np.array_split(array, len(samples), axes[0])
                    for array in (tensors[tensor], value)
                )
                destination_slices[index][...] = source_slices[index]
    return tensors


def combine_samples_by_size(
    graph: Module, probe: Probe, samples: Sequence[Feeds]
) -> list[tuple[dict[Expr, Array], Bindings]]:
    """Group `samples` by size. Return each group's `combine_sample_slices` and symbol values."""
    groups: dict[tuple[tuple[Symbol, Size], ...], list[Feeds]] = {}
    for feeds in samples:
        bindings = bind_probed_symbols(graph, feeds, probe(feeds))
        groups.setdefault(tuple(bindings.items()), []).append(feeds)
    return [(combine_sample_slices(probe, group), dict(key)) for key, group in groups.items()]


def measure_output_errors(
    graph: Module,
    quantized: Module,
    reference_probe: Probe,
    samples: Sequence[Feeds],
    progress: Progress,
) -> list[float]:
    """Return the relative error of each output of `quantized` against `graph` on `samples`."""
    outputs = quantized.main.outputs
    expected = [
        list(map(reference_probe(feeds).__getitem__, graph.main.outputs)) for feeds in samples
    ]
    with open_probe(quantized, outputs, progress) as probe:
        actual = [list(map(probe(feeds).__getitem__, outputs)) for feeds in samples]
    return [
        compute_relative_error((a[index], b[index]) for a, b in zip(expected, actual, strict=True))
        for index in range(len(outputs))
    ]


def compute_relative_error(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Return norm(actual - expected) / norm(expected) over the (expected, actual) `pairs`.

    If data-dependent shapes differ, the missing elements count as zeros.
    """
    error_square_sum = reference_square_sum = 0.0
    for pair in pairs:
        shape = np.maximum(*(x.shape for x in pair))
        expected, actual = (
            np.pad(x, [(0, n) for n in shape - x.shape]) if any(shape != x.shape) else x
            for x in pair
        )
        finite = np.isfinite(expected)
        reference = expected[finite].astype(np.float64)
        error_square_sum += np.square(actual[finite] - reference).sum()
        reference_square_sum += np.square(reference).sum()
    return float(np.sqrt(error_square_sum / (reference_square_sum or 1)))

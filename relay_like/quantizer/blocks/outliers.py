"""Move the layers of `quantize` that one scale per tensor would damage to int8 blocks."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from relay_like.builder import Samples
from relay_like.ir.expr import Call, Expr, Module
from relay_like.passes.precision.storage_dtypes import list_layers
from relay_like.passes.rejection import Rejection
from relay_like.patterns import split_views
from relay_like.quantizer.blocks import quantize_matrices
from relay_like.quantizer.blocks.layers import choose_formats, find_heads
from relay_like.quantizer.ranges import Histogram
from relay_like.quantizer.report import Report
from schedules.workloads.block_format import MAX_CHUNK_SIZE

# Above this, nine values in ten are far below one step of a scale that covers the largest.
MAX_OUTLIER_RATIO, TYPICAL_QUANTILE = 1000, 0.9


class BlockFallback:
    """The `layers` of `graph` that are quantized as `quantize_weights` does, with the reasons."""

    def __init__(self, graph: Module, rejections: Collection[Call]) -> None:
        """Select every possible layer, except `rejections`, if `graph` is a language model.

        Such a model has outliers at particular tokens, which samples may not contain.
        """
        self._graph = graph
        formats = choose_formats(graph.main, 8, MAX_CHUNK_SIZE)
        candidates = {call for matrix in formats for call in matrix.matmuls}
        self._candidates = [
            x for x in list_layers(graph) if x in candidates and x not in rejections
        ]
        row_counts = {len(matrix.columns) for matrix in formats if matrix.lookups}
        heads = find_heads(graph.main)
        self._is_language_model = any(
            len(matrix.columns) in row_counts and (matrix.lookups or heads & {*matrix.matmuls})
            for matrix in formats
            if matrix.matmuls
        )
        reason = _describe_reason("a language model has activation outliers")
        self.layers = dict.fromkeys(self._candidates if self._is_language_model else (), reason)

    def add_outlier_layers(self, histograms: Mapping[Expr, Histogram]) -> None:
        """Select the layers whose data has outliers in its entry of `histograms`."""
        for layer in self._candidates:
            histogram = histograms.get(split_views(layer.args[0])[0])
            ratio = histogram.compute_peak_ratio(TYPICAL_QUANTILE) if histogram else 0
            if ratio > MAX_OUTLIER_RATIO and layer not in self.layers:
                cause = f"its input has outliers {ratio:.0f} times its typical magnitude"
                self.layers[layer] = _describe_reason(cause)

    def quantize_layers(self, mod: Module, samples: Samples) -> Module:
        """Quantize the selected layers in `mod`, a rewrite of the graph that kept their weights."""
        if not self.layers:
            return mod
        weights, formats = {layer.args[1] for layer in self.layers}, {}
        for matrix, block_format in choose_formats(mod.main, 8, MAX_CHUNK_SIZE).items():
            matmuls = [call for call in matrix.matmuls if call.args[1] in weights]
            lookups = matrix.lookups if self._is_language_model else []
            if matmuls or lookups:
                formats[replace(matrix, matmuls=matmuls, lookups=lookups)] = block_format
        return quantize_matrices(mod, formats, samples)

    def update_report(self, report: Report) -> Report:
        """Return `report`, which lists the selected layers as rejected, with them as int8."""
        pairs = zip(list_layers(self._graph), report.layers, strict=True)
        layers = (replace(x, type="int8") if call in self.layers else x for call, x in pairs)
        return replace(report, layers=tuple(layers))


def _describe_reason(cause: str) -> Rejection:
    return Rejection(f"scaled in blocks of {MAX_CHUNK_SIZE} at run time, because {cause}")

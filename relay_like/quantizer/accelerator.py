"""Calibrate and quantize a graph for an accelerator."""

from collections.abc import Callable, Mapping, Sequence

from loopwright_runtime import UserError
from loopwright_runtime.vta.geometry import Geometry
from relay_like import ops
from relay_like.builder import Progress, Samples
from relay_like.ir.expr import Call, Constant, Expr, Module, const
from relay_like.passes.offload.mapping import map_layer
from relay_like.passes.offload.partition import describe_empty_partition
from relay_like.passes.rejection import Rejection
from relay_like.quantizer.accuracy import make_report
from relay_like.quantizer.calibration import calibrate_tensors, open_probe
from relay_like.quantizer.ranges import ESTIMATORS
from relay_like.quantizer.report import Report
from relay_like.quantizer.shift_groups import find_shift_groups
from relay_like.quantizer.shift_scales import (
    ShiftQuantizer,
    list_calibrated_tensors,
    select_wide_results,
)


def quantize_for_accelerator(
    graph: Module,
    geometry: Geometry,
    layers: Sequence[Call],
    rejections: Mapping[Call, Rejection],
    samples: Samples,
    estimator: str,
    report: Callable[[Report], object] | None,
    progress: Progress,
) -> Module:
    """Return the optimized `graph` with the `layers` that `geometry` can run in integers.

    The layers in `rejections` stay in float.
    """
    mappings = {layer: rejections.get(layer) or map_layer(layer, geometry) for layer in layers}
    rejections = {layer: x for layer, x in mappings.items() if isinstance(x, Rejection)}
    step_counts = {
        layer: x.step_count for layer, x in mappings.items() if not isinstance(x, Rejection)
    }
    if not step_counts:
        raise UserError(describe_empty_partition(rejections, geometry))
    groups = find_shift_groups(graph, step_counts)
    tensors = list_calibrated_tensors(groups)
    with open_probe(graph, [*tensors, *graph.main.outputs], progress) as probe:
        calibration = calibrate_tensors(graph, probe, tensors, step_counts, samples, progress)
        quantizer = ShiftQuantizer(calibration, ESTIMATORS[estimator])
        rewritten = quantizer.rewrite_graph(graph, groups, select_wide_results(groups, step_counts))

        def round_layer(layer: Call, exact: Call) -> Expr:
            scale, weight, correction = quantizer.rounded_layers[layer]
            data = ops.dequantize(ops.quantize(exact.args[0], scale, 0, "int8"), scale)
            return ops.add(exact.op(data, Constant(weight)), const(correction, "float32"))

        if report is not None:
            arguments = graph, rewritten, probe, calibration, rejections, round_layer
            report(make_report(estimator, *arguments, progress))
    return graph.with_roots(rewritten[x] for x in graph.main.roots)

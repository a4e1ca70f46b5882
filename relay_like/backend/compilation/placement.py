"""Report which device runs each kernel of a program for an accelerator, and why."""

from typing import Any

from loopwright_runtime.vta.geometry import Geometry
from relay_like.backend.program.ir import Program
from relay_like.backend.program.kernel import Kernel
from relay_like.ir.expr import Call, list_nodes
from relay_like.passes.offload.partition import find_offload_rejection
from relay_like.passes.precision.storage_dtypes import is_layer
from schedules import Offloaded

_CONVERSION_REASON = "a conversion of dtype or layout"
_LAYER_OPERATORS = frozenset(("conv", "matmul"))
_CONVERSIONS = frozenset(
    [
        "quantize",
        "dequantize",
        "block_channels",
        "unblock_channels",
        "copy",
        "pad",
        "take",
        "cast",
        "centre",
    ]
)


def describe_placement(program: Program, geometry: Geometry) -> list[dict[str, Any]]:
    """Return the device of each kernel of `program`, with the reason."""
    top_level_nodes = set(list_nodes(program.mod.main.roots))
    has_names = any(kernel.sources for kernel in program.kernels)
    placement = []
    for index, kernel in enumerate(program.kernels):
        device, sources = "cpu", list(kernel.sources)
        operators = [name for name in dict.fromkeys(kernel.operators) if name not in _CONVERSIONS]
        if isinstance(kernel.workload, Offloaded):
            device, reason = "vta", "int8 products, with scales that shifts apply"
        elif layers := _find_layers(kernel):
            rejections = (find_offload_rejection(layer, geometry).reason for layer in layers)
            reason = "; ".join(dict.fromkeys(rejections))
            if not top_level_nodes.issuperset(layers):
                reason = "the layer is inside a branch or a loop"
        elif operators and (sources or not has_names):
            reason = f"no offloaded layer can include {', '.join(operators)}"
        else:
            sources, reason = [], _CONVERSION_REASON
        entry = {"kernel": index, "sources": sources, "device": device, "reason": reason}
        placement.append(entry | {"is_conversion": reason == _CONVERSION_REASON})
    return placement


def _find_layers(kernel: Kernel) -> list[Call]:
    """Return the convolutions and matmuls of `kernel`: those nearest to its result."""
    count = sum(name in _LAYER_OPERATORS for name in kernel.operators)
    queue, layers = list(kernel.results), list[Call]()
    for node in queue:
        if len(layers) == count:
            break
        if isinstance(node, Call) and node.op.name in kernel.operators:
            layers += [node] * is_layer(node)
            queue += [x for x in dict.fromkeys(node.args) if x not in queue]
    return layers[::-1]

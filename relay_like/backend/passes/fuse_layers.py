"""Fuse consecutive convolutions and pools into one kernel if that lowers the estimated cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import schedules
from relay_like.backend.program.ir import FusionRejection, Program
from relay_like.backend.program.kernel import Buffer, Kernel
from relay_like.backend.program.steps import list_accessed_buffers, list_segments
from relay_like.ir.expr import Call
from schedules import Conv, FusedLayers, Pool
from tir import Target

MAX_FUSED_LAYERS = 3
_UNPROFITABLE_REASON = "not fused with the next layer, since the cost model predicts no speedup"


def fuse_layers(program: Program, target: Target, disabled: frozenset[str]) -> Program:
    """Replace each profitable sequence of layers in `program` with one kernel.

    The kernel runs at the index of its last layer, which is safe because every element is written
    only once within a segment.
    """
    access_counts = Counter(list_accessed_buffers(program.steps))
    consumers: dict[Kernel, Kernel] = {}
    for segment in list_segments(program.steps):
        consumers |= _find_sole_consumers(segment, access_counts)
    replacements: dict[Kernel, Kernel | None] = {}
    rejections = list(program.refusals)
    for kernel in program.kernels:
        if kernel in replacements:
            continue
        sequence = [kernel]
        while sequence[-1] in consumers and len(sequence) < MAX_FUSED_LAYERS:
            sequence.append(consumers[sequence[-1]])
        while len(sequence) > 1 and not schedules.should_fuse_layers(
            _get_layer_workloads(sequence), target, disabled
        ):
            sequence.pop()
        if len(sequence) > 1:
            replacements |= dict.fromkeys(sequence[:-1]) | {sequence[-1]: _merge_kernels(sequence)}
        elif kernel in consumers and isinstance(result := kernel.results[0], Call):
            rejections.append(FusionRejection(result, _UNPROFITABLE_REASON))
    return replace(program.replace_kernels(replacements), refusals=tuple(rejections))


def _find_sole_consumers(
    kernels: Sequence[Kernel], access_counts: Counter[Buffer]
) -> dict[Kernel, Kernel]:
    """Map each layer in `kernels` to its only consumer, if that is a layer reading it as data."""
    layers = [kernel for kernel in kernels if isinstance(kernel.workload, Conv | Pool)]
    producers = {layer.outputs[0]: layer for layer in layers}
    return {
        producers[data]: layer
        for layer in layers
        if (data := layer.inputs[0]) in producers
        and data.buffer.space == "arena"
        and access_counts[data.buffer] == 2
    }


def _get_layer_workloads(sequence: Sequence[Kernel]) -> tuple[Conv | Pool, ...]:
    return tuple(layer.workload for layer in sequence if isinstance(layer.workload, Conv | Pool))


def _merge_kernels(sequence: Sequence[Kernel]) -> Kernel:
    return replace(
        sequence[-1],
        workload=FusedLayers(_get_layer_workloads(sequence)),
        inputs=(sequence[0].inputs[0], *(x for layer in sequence for x in layer.inputs[1:])),
        sources=tuple(dict.fromkeys(name for layer in sequence for name in layer.sources)),
        operators=tuple(name for layer in sequence for name in layer.operators),
    )

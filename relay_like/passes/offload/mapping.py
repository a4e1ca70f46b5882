"""Map a convolution or matmul to the accelerator's matrix unit, or reject it by its shape."""

import math
from dataclasses import dataclass
from typing import Literal

from loopwright_runtime.vta.geometry import Geometry, MemoryType
from relay_like.ir.expr import Call
from relay_like.ops.nn import Conv
from relay_like.passes.rejection import Rejection
from schedules.workloads.offloaded import ConvStep
from tir import sizes

MIN_EFFICIENCY = 1 / 8
MIN_PATCH_SPEEDUP = 1.5  # in GEMM steps, for which the CPU copies each window of the data


@dataclass(frozen=True)
class LayerMapping:
    """A layer as a two-dimensional convolution `step`, with the window `window`.

    "dense" multiplies all channels, with zeros between groups. "blockwise" is for groups that lie
    within blocks. "patches" has the CPU gather each window into the channels of one pixel.
    `efficiency` is the fraction of the multiplications in the `step_count` GEMM steps that are
    the layer's own.
    """

    kind: Literal["dense", "blockwise", "patches"]
    step: ConvStep
    window: tuple[int, ...]
    step_count: int
    efficiency: float


def get_image_shape(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Return `shape` as [N, H, W, C]. The rows of a matrix or a sequence are one image row."""
    if len(shape) >= 4:
        return math.prod(shape[:-3]), shape[-3], shape[-2], shape[-1]
    batch, width, channels = (1, 1, 1, *shape)[-3:]
    return batch, 1, width, channels


def map_layer(layer: Call, geometry: Geometry) -> LayerMapping | Rejection:
    """Return the mapping of `layer`, whose convolutions are channels-last, ignoring its dtypes."""
    data, weight = layer.args
    if not sizes.is_static((*data.shape, *weight.shape)):
        return Rejection("the layer has run-time sizes, and the accelerator's streams are static")
    if not weight.is_constant:
        return Rejection("the second operand is not a weight")
    if not (layer.size and data.size):
        return Rejection("the layer has an empty operand or result")
    *window, group_channels, filters = weight.static_shape
    step, groups = ConvStep(), 1
    if isinstance(op := layer.op, Conv):
        if len(window) > 2:
            return Rejection("the accelerator's transfers have two spatial axes, not three")
        ones, groups = (1,) * (2 - len(window)), op.groups
        pads = (0,) * len(ones) + tuple(before for before, _ in op.pads)
        step, window = ConvStep(ones + op.strides, ones + op.dilations, pads), [*ones, *window]
    elif window:
        return Rejection("the weights have a batch axis")
    else:
        window = [1, 1]
    block, tap_count = geometry.block_size, math.prod(window)
    channel_blocks = math.ceil(group_channels * groups / block)
    patch_blocks = math.ceil(tap_count * group_channels / block)
    kind: Literal["dense", "blockwise", "patches"] = "dense"
    depth = tap_count * channel_blocks
    if groups > 1 and filters == group_channels * groups and block % group_channels == 0:
        kind, depth = "blockwise", tap_count
    elif groups == 1 and patch_blocks * MIN_PATCH_SPEEDUP <= depth:
        kind, depth = "patches", patch_blocks
    filter_blocks = math.ceil(filters / block)
    efficiency = tap_count * group_channels * filters / (depth * filter_blocks * block * block)
    if efficiency < MIN_EFFICIENCY:
        return Rejection(
            f"its channels would fill under {MIN_EFFICIENCY:.1%} of the {block}x{block} matrix unit"
        )
    if kind != "patches" and (
        2 * tap_count > geometry.get_depth(MemoryType.WGT)
        or 2 * math.prod(step.compute_input_extents(window, (1, 1)))
        > geometry.get_depth(MemoryType.INP)
    ):
        return Rejection("one window does not fit in half of a scratchpad")
    step_count = math.prod(layer.static_shape[:-1]) * depth * filter_blocks
    return LayerMapping(kind, step, tuple(window), step_count, efficiency)

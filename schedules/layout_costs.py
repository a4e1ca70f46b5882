"""The costs of channels-first images: transposing them, or accessing them with a channel stride."""

import math

from schedules.machine import Machine
from schedules.workloads.definitions import Conv, Pool
from schedules.workloads.views import View
from tir.ir import dtypes

MAX_PLANAR_CHANNELS = 4  # a convolution reads an image with this few channels without a transpose
CALL_CYCLES = 50
CACHE_CONFLICT_STRIDE_BYTES = 2048  # rows at a multiple of this stride map to the same cache sets
CACHE_CONFLICT_SLOWDOWN = 2


def estimate_transpose_cycles(image: View, machine: Machine) -> float:
    """Return the cycles to convert `image` between channels-first and channels-last."""
    lanes, itemsize = machine.target.lanes, dtypes.get_itemsize(image.dtype)
    size, extents = (
        image.typical_size * itemsize,
        (math.prod(image.typical_shape[1:-1]), image.typical_shape[-1]),
    )
    vector_count = image.typical_shape[0] * lanes * math.prod(math.ceil(n / lanes) for n in extents)
    l3_miss_rate = machine.estimate_l2_miss_rate(size / machine.costs.l3_to_l2_size_ratio)
    stall_cycles = machine.estimate_spill_cycles(size)
    stall_cycles += 2 * machine.estimate_memory_cycles(size) * l3_miss_rate  # a read and a write
    if any(extent * itemsize % CACHE_CONFLICT_STRIDE_BYTES == 0 for extent in extents):
        vector_count *= CACHE_CONFLICT_SLOWDOWN
    return CALL_CYCLES + machine.costs.transpose_cycles_per_vector * vector_count + stall_cycles


def estimate_scatter_cycles(layer: Conv | Pool, machine: Machine) -> float:
    """Return the cycles to store the output of `layer` elementwise, if its channels are strided."""
    is_strided = layer.out.strides[-1] not in (0, 1)
    return machine.costs.scalar_access_cycles * layer.out.typical_size * is_strided


def estimate_gather_cycles(layer: Conv | Pool, machine: Machine) -> float:
    """Return the cycles to gather vectors of channels from the channels-first input of `layer`."""
    if not isinstance(layer, Conv) or layer.groups != 1:
        return machine.costs.scalar_access_cycles * layer.out.typical_size * math.prod(layer.window)
    if layer.data.channel_count > MAX_PLANAR_CHANNELS:
        return machine.costs.scalar_access_cycles * layer.data.typical_size
    return 0


def estimate_strided_broadcast_cycles(layer: Conv | Pool, machine: Machine) -> float:
    """Return the stall cycles of broadcasting scalars from the channels-first input of `layer`."""
    size = layer.data.typical_size * dtypes.get_itemsize(layer.data.dtype)
    if layer.data.channel_count <= MAX_PLANAR_CHANNELS or machine.fits_in_l1(size):
        return 0
    filter_count = layer.out.channel_count
    vector_count = math.ceil(filter_count / machine.target.lanes)
    multiply_add_count = layer.flops / 2 / max(filter_count, 1) * vector_count
    return machine.costs.strided_broadcast_cycles * multiply_add_count

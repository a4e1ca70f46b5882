"""Assign storage to tensors, so that results are written directly into concats and outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from relay_like.backend.fusion.groups import Group
from relay_like.backend.program.kernel import Buffer, Location
from relay_like.ir.expr import Array, Call, Expr, Module, Op, find_consumers, list_nodes
from relay_like.ops.control.bodies import Projection
from relay_like.ops.control.run_time_sizes import Enlarge, UpdateSlice
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.movement import Concat
from relay_like.ops.nn import Conv, Windowed
from relay_like.ops.views import Reshape, Transpose
from relay_like.patterns import match_op, predict_layout, remove_broadcast
from tir import Size, sizes
from tir.ir.layout import Layout, invert_permutation
from tir.target import CACHE_LINE

MAX_PADDING_FRACTION = 0.25


def make_constant_location(array: Array) -> Location:
    """Return a location for the constant `array`, which stores each broadcast axis once."""
    value = remove_broadcast(array)
    buffer = Buffer("weights", value.size, value.dtype.name, value=value)
    return Location(buffer, Layout.dense(value.shape).broadcast(array.shape))


def compute_concat_regions(
    concat: Call, axis: int, destination: Location
) -> list[tuple[Expr, Location]]:
    """Return each operand of `concat` with its region of `destination` along `axis`."""
    regions = []
    starts: list[Size] = [0] * concat.ndim
    for arg in concat.args:
        regions.append(
            (
                arg,
                destination.with_layout(
                    destination.layout.slice(starts, [1] * arg.ndim, arg.shape)
                ),
            )
        )
        starts[axis] += arg.shape[axis]
    return regions


def assign_destinations(
    mod: Module, groups: Mapping[Expr, Group], results: Sequence[tuple[Expr, Location]]
) -> dict[Expr, Location]:
    """Return destinations that avoid a copy into one of `results`, a concat or a reshape.

    Calls are visited in reverse order, so a concat has a destination before its operands get
    regions of it.
    """
    order = list_nodes(mod.main.roots)
    use_counts = Counter([*mod.main.roots, *(arg for node in order for arg in node.args)])
    destinations: dict[Expr, Location] = {}

    def propose_destination(node: Expr, destination: Location) -> None:
        layout: Layout | None = destination.layout
        is_single_use = use_counts[node] == 1
        while layout is not None and (op := match_op(node, Reshape) or match_op(node, Transpose)):
            node = node.args[0]
            is_single_use &= use_counts[node] == 1
            inverse = (
                Transpose(invert_permutation(op.perm))
                if isinstance(op, Transpose)
                else Reshape(node.shape)
            )
            layout = inverse.transform_layout(layout)
            if layout and _needs_copy(op, node) and (is_single_use or layout.has_unit_stride):
                # If the producer cannot write this layout, the reshape's copy kernel writes it.
                destinations.setdefault(node, destination.with_layout(layout))
        is_concat = match_op(node, Concat) is not None
        if (
            layout
            and layout.has_unit_stride
            and any(match_op(node, kind) for kind in (Projection, UpdateSlice, Enlarge))
        ):
            destinations.setdefault(node, destination.with_layout(layout))
        if layout is None or node in destinations or not (is_concat or node in groups):
            return
        # Anchors store whole vectors, but an element-wise kernel can transpose at a copy's cost.
        is_pointwise = is_concat or all(isinstance(c.op, Pointwise) for c in groups[node].calls)
        if layout.has_unit_stride or (is_single_use and is_pointwise):
            destinations[node] = destination.with_layout(layout)

    for result, destination in results:
        propose_destination(result, destination)
    for node in reversed(order):
        if not (isinstance(node, Call) and node.size and node.args):
            continue
        if isinstance(node.op, Concat):
            concat_destination = destinations.setdefault(node, Location.for_node(node))
            for part, destination in compute_concat_regions(node, node.op.axis, concat_destination):
                propose_destination(part, destination)
        elif _needs_copy(node.op, node.args[0]):
            propose_destination(node.args[0], Location.for_node(node.args[0]))
    for node, calls in find_consumers(order).items():
        if node in groups and all(isinstance(call.op, Windowed) for call in calls):
            destinations.setdefault(node, _allocate_aligned_image(node, calls))
    return destinations


def _allocate_aligned_image(image: Expr, consumers: Sequence[Call]) -> Location:
    """Return a location for `image`, with each pixel aligned if `consumers` load vectors.

    Pools and depthwise layers load whole vectors, which cost twice as much if they span two cache
    lines.
    """
    pixels, channels = image.shape[:-1], sizes.to_static(image.shape[-1], "a channel count")
    line_elements = CACHE_LINE // np.dtype(image.dtype).itemsize
    padded_channels = -(-channels // line_elements) * line_elements
    loads_vectors = any(not isinstance(x.op, Conv) or x.op.groups == channels for x in consumers)
    if not loads_vectors or padded_channels > channels * (1 + MAX_PADDING_FRACTION):
        return Location.for_node(image)
    buffer = Buffer("arena", sizes.compute_product(pixels) * padded_channels, image.dtype)
    return Location(buffer, Layout(image.shape, Layout.dense((*pixels, padded_channels)).strides))


def _needs_copy(op: Op, operand: Expr) -> bool:
    return isinstance(op, Reshape) and op.transform_layout(predict_layout(operand)) is None

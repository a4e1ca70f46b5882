"""Remove the outer taps of a convolution that read only padding, as with large dilations."""

from dataclasses import replace

import numpy as np

from relay_like.ir.expr import Call, Constant, Expr, Module
from relay_like.ops.nn import Conv
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from tir import sizes


def trim_windows(mod: Module) -> Module:
    """Return `mod` without the convolution taps that read zero padding for every output."""
    return rewrite_graph(mod, _trim_window)


def _trim_window(call: Call, context: RewriteContext) -> Expr | None:
    op = call.op
    if not (isinstance(op, Conv) and op.channels_last and not op.pad_value and call.size):
        return None
    data, weight = call.args
    tap_slices, pads, dilations = [], [], []
    for axis, (before, after) in enumerate(op.pads):
        tap_count, dilation = weight.static_shape[axis], op.dilations[axis]
        max_offset = (sizes.get_max(call.shape[axis + 1]) - 1) * op.strides[axis]
        # The tap indices of the first output element.
        positions = range(-before, tap_count * dilation - before, dilation)
        leading_count = min(
            sum(position + max_offset < 0 for position in positions),
            before // dilation,
            tap_count - 1,
        )
        max_extent = sizes.get_max(data.shape[axis + 1])
        trailing_count = sum(position >= max_extent for position in positions)
        trailing_count = min(trailing_count, after // dilation, tap_count - 1 - leading_count)
        tap_slices.append(slice(leading_count, tap_count - trailing_count))
        pads.append((before - leading_count * dilation, after - trailing_count * dilation))
        dilations.append(dilation if tap_count - leading_count - trailing_count > 1 else 1)
    if tuple(pads) == op.pads or not isinstance(weight, Constant):
        return None
    if not np.isfinite(weight.value).all():  # Zero padding times inf or NaN is NaN.
        return None
    trimmed = replace(op, pads=tuple(pads), dilations=tuple(dilations))
    return trimmed(data, Constant(weight.value[tuple(tap_slices)]))

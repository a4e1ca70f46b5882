"""Convert a gather with affine run-time indices, such as a position embedding, to a slice.

A tensor of indices is affine if its value at `i` is `offset + sum(i * strides)`, which is a
`Layout`. Views of the indices then transform that layout.
"""

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Array, Constant, Expr
from relay_like.ops.axes import replace_item
from relay_like.ops.elementwise import Cast
from relay_like.ops.generators import Arange, is_representable
from relay_like.ops.views import View
from relay_like.patterns import (
    MAX_VIEW_DEPTH,
    get_scalar_size,
    is_function,
    make_slice,
    match_op,
)
from tir import sizes
from tir.ir.dtypes import INTEGERS
from tir.ir.layout import Layout


def convert_affine_take_to_view(x: Expr, indices: Expr, axis: int) -> Expr | None:
    """Return `take(x, indices, axis)` as a view, if `indices` are affine along at most one axis.

    Return None unless `indices` are proven in range, so that an invalid index still raises a
    run-time error.
    """
    if (layout := _match_affine_indices(indices, MAX_VIEW_DEPTH)) is None:
        return None
    lowest, end = layout.bounds
    if not (sizes.is_at_most(0, lowest) and sizes.is_at_most(end, x.shape[axis])):
        return None
    step, *other_steps = [stride for stride in layout.strides if stride] or [1]
    if other_steps or not isinstance(step, int):
        return None
    sliced = make_slice(x, axis, layout.offset, step, layout.stored_size)
    stored_shape = (
        n if stride else 1 for n, stride in zip(layout.shape, layout.strides, strict=True)
    )
    return ops.broadcast_to(
        ops.reshape(sliced, replace_item(x.shape, axis, *stored_shape)),
        replace_item(x.shape, axis, *indices.shape),
    )


def _match_affine_indices(node: Expr, depth: int) -> Layout | None:
    """Return the values of `node` as a layout, searching through at most `depth` calls."""
    if not depth or node.dtype not in INTEGERS or not node.size:
        return None
    if (value := get_scalar_size(node)) is not None:
        return Layout(node.shape, (0,) * node.ndim, value)
    if isinstance(node, Constant):
        return match_affine_array(node.value)
    if match_op(node, Arange):
        return Layout.dense(node.shape)
    view = match_op(node, View)
    if not (view or match_op(node, Cast) or is_function(node, "add", "sub", "mul")):
        return None
    operands = []
    for arg in node.args:
        if (operand := _match_affine_indices(arg, (depth - 1) // len(node.args))) is None:
            return None
        operands.append(operand)
    if view:
        return view.transform_layout(operands[0])
    layout = operands[0] if len(operands) == 1 else _combine_layouts(node, *operands)
    if layout is None or not all(is_representable(x, node.dtype) for x in layout.bounds):
        return None
    return layout


def match_affine_array(array: Array) -> Layout | None:
    """Return the values of the integer `array` as a layout, if they are affine in its indices."""
    first = int(array.flat[0])
    strides = tuple(
        int(array[replace_item((0,) * array.ndim, axis, min(1, extent - 1))]) - first
        for axis, extent in enumerate(array.shape)
    )
    layout = Layout(array.shape, strides, first)
    if not all(is_representable(abs(x), "int32") for x in layout.bounds):
        return None
    offsets = (np.arange(n) * stride for n, stride in zip(array.shape, strides, strict=True))
    return layout if (array == sum(np.ix_(*offsets), first)).all() else None


def _combine_layouts(node: Expr, left: Layout, right: Layout) -> Layout | None:
    """Return the layout of the sum, difference or product `node` of `left` and `right`."""
    left, right = left.broadcast(node.shape), right.broadcast(node.shape)
    pairs = list(zip(left.strides, right.strides, strict=True))
    if not is_function(node, "mul"):
        sign = 1 if is_function(node, "add") else -1
        strides = tuple(a + sign * b for a, b in pairs)
        offset = left.offset + sign * right.offset
    elif any(left.strides) and any(right.strides):
        return None
    else:
        strides = tuple(a * right.offset + b * left.offset for a, b in pairs)
        offset = left.offset * right.offset
    return Layout(node.shape, strides, offset) if sizes.is_static(strides) else None

"""Operators whose result shapes depend on the values of their inputs, and torchvision's."""

import numpy as np

from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.data_dependent import detection, selection
from relay_like.frontend.decompose.data_dependent.extents import define_unbounded_size
from relay_like.frontend.decompose.values import full
from relay_like.frontend.pytorch.converter import Converter, NodeContext
from relay_like.ir.expr import Expr, const
from relay_like.ops.axes import broadcast_shape, normalize_axis
from relay_like.ops.elementwise import promote_float16
from tir import Size, sizes


def _convert_nonzero(context: NodeContext, x: Expr) -> Expr:
    return ops.transpose(selection.find_nonzero_coordinates(x))


def _convert_nonzero_static(
    context: NodeContext, x: Expr, size: Size, fill_value: int = -1
) -> Expr:
    rows = ops.slice_axis(_convert_nonzero(context, x), 0, 0, size)
    return ops.pad(rows, [(0, sizes.maximum(size - rows.shape[0], 0)), (0, 0)], fill_value)


def _convert_masked_select(context: NodeContext, x: Expr, mask: Expr) -> Expr:
    shape = broadcast_shape(x.shape, mask.shape)
    x, mask = (selection.flatten(ops.broadcast_to(operand, shape)) for operand in (x, mask))
    return ops.take(x, selection.find_true_positions(mask))


def _find_unique(
    context: NodeContext, x: Expr, dim: int | None, is_consecutive: bool
) -> list[Expr]:
    """Return the distinct slices of `x`, each slice's index among them, and their counts."""
    slices, axis = (selection.flatten(x), 0) if dim is None else (x, normalize_axis(dim, x.ndim))
    group = selection.group_consecutive if is_consecutive else selection.group_equal
    first_indices, group_indices, counts = group(slices, axis)
    results = [
        ops.take(slices, first_indices, axis),
        ops.reshape(group_indices, x.shape) if dim is None else group_indices,
        counts,
    ]
    # A result that the call does not request is empty.
    return [
        full([0], 0, y.dtype) if str(tuple(traced.shape)) == "(0,)" else y
        for y, traced in zip(results, context.results, strict=True)
    ]


def _convert_unique(
    context: NodeContext,
    x: Expr,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> list[Expr]:
    return _find_unique(context, x, None, is_consecutive=False)


def _convert_unique_dim(context: NodeContext, x: Expr, dim: int, *flags: bool) -> list[Expr]:
    return _find_unique(context, x, dim, is_consecutive=False)


def _convert_unique_consecutive(
    context: NodeContext,
    x: Expr,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Expr]:
    return _find_unique(context, x, dim, is_consecutive=True)


def _convert_repeat_interleave(
    context: NodeContext, repeats: Expr, output_size: Size | None = None
) -> Expr:
    return selection.repeat_indices(repeats, output_size)


def _convert_bincount(
    context: NodeContext, x: Expr, weights: Expr | None = None, minlength: Size = 0
) -> Expr:
    values = ops.cast(x, "int64")
    length = ops.maximum(ops.add(ops.reduce_max(values), 1), minlength)
    count = define_unbounded_size(length, "the length of bincount's result")
    updates = (
        full(x.shape, 1, context.dtype) if weights is None else ops.cast(weights, context.dtype)
    )
    indices = ops.where(ops.less(values, 0), count, values)  # A negative value is out of range.
    return ops.scatter_elements(full([count], 0, context.dtype), indices, updates, 0, "add")


def _convert_nms(context: NodeContext, boxes: Expr, scores: Expr, iou_threshold: float) -> Expr:
    corners = ops.transpose(promote_float16(boxes))
    # torchvision compares with the threshold in float64, which rounding it down preserves.
    threshold = np.array(iou_threshold, corners.dtype)
    if float(threshold) > iou_threshold:
        threshold = np.nextafter(threshold, threshold - 1)
    # With a negative threshold, even disjoint boxes suppress each other.
    groups = full(scores.shape, 0, "int64") if iou_threshold < 0 else None
    return detection.suppress_boxes(corners, scores, const(threshold), scores.size, groups)


def _convert_roi_align(
    context: NodeContext,
    x: Expr,
    rois: Expr,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Expr:
    image_indices, regions = (
        ops.cast(movement.select(rois, 1, 0), "int64"),
        ops.slice_axis(rois, 1, 1, 5),
    )
    bins = sizes.to_static_shape((pooled_height, pooled_width), "output_size")
    return detection.align_regions(
        x, regions, image_indices, bins, spatial_scale, sampling_ratio, aligned
    )


CONVERTERS: dict[str, Converter] = {
    "_unique2": _convert_unique,
    "bincount": _convert_bincount,
    "masked_select": _convert_masked_select,
    "nonzero": _convert_nonzero,
    "nonzero_static": _convert_nonzero_static,
    "repeat_interleave.Tensor": _convert_repeat_interleave,
    "torchvision.nms": _convert_nms,
    "torchvision.roi_align": _convert_roi_align,
    "unique_consecutive": _convert_unique_consecutive,
    "unique_dim": _convert_unique_dim,
}

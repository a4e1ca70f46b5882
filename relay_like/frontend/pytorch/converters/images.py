"""Resizing and sampling of images."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from relay_like import ops
from relay_like.frontend.decompose import resize, sampling
from relay_like.frontend.decompose.tables import (
    SizeRatio,
    Table,
    divide_sizes,
    make_index_table,
    make_indices,
    make_size_scalar,
)
from relay_like.frontend.pytorch.converter import Converter, NodeContext, Sizes, get_memory_format
from relay_like.ir.expr import Expr, const
from tir import Size, sizes

_MAX_VECTORIZED_SIDE_SUM = 128  # torch uses that kernel for smaller 2-D results in any format.


def _compute_source_steps(
    context: NodeContext, x: Expr, scales: Sequence[float] | None
) -> dict[int, float | SizeRatio]:
    """Return the input distance between adjacent outputs, for each spatial axis of `x`."""
    return {
        axis: 1 / scales[axis - 2] if scales else divide_sizes(x.shape[axis], context.shape[axis])
        for axis in range(2, x.ndim)
    }


def _compute_nearest_indices(
    context: NodeContext, x: Expr, scales: Sequence[float] | None
) -> dict[int, Table]:
    """Return the source indices of each spatial axis, for sizes that are known only at run time.

    This reproduces torch's two kernels. The generic kernel multiplies by the step in the precision
    of `x`. The vectorized kernel uses float32, and ignores `scales` for an axis that it keeps or
    doubles.
    """
    is_exact = "exact" in str(context.node.target)
    is_vectorized = _uses_vectorized_kernel(context, x)

    def scale_indices(count: Size, step: float | SizeRatio, dtype: str) -> Expr:
        positions = ops.add(make_index_table(count, dtype), 0.5 * is_exact)
        return ops.floor(
            ops.cast(ops.multiply(positions, make_size_scalar(step, dtype)), "float32")
        )

    tables: dict[int, Table] = {}
    for axis, step in _compute_source_steps(context, x, scales).items():
        count, extent = context.shape[axis], x.shape[axis]
        tables[axis] = generic = vectorized = scale_indices(count, step, "float32")
        repeat_count = sizes.divide_exactly(count, extent)
        if isinstance(repeat_count, int) and step == 1 / max(repeat_count, 1):
            continue  # Both kernels repeat each element.
        if x.dtype == "float64":
            generic = scale_indices(count, step, "float64")
        elif is_exact:  # It rounds `center * step - 0.5` once, as a fused multiply-add.
            centers = ops.add(make_index_table(count, "float64"), 0.5)
            scaled = ops.multiply(centers, ops.cast(make_size_scalar(step, "float32"), "float64"))
            generic = ops.floor(ops.add(ops.cast(ops.subtract(scaled, 0.5), "float32"), 0.5))
        for factor in (1, 2) if scales and not is_exact else ():
            if (
                sizes.get_min(count - factor * extent)
                <= 0
                <= sizes.get_max(count - factor * extent)
            ):
                is_multiple = ops.equal(ops.size_tensor(count), ops.size_tensor(factor * extent))
                repeated = scale_indices(count, 1 / factor, "float32")
                vectorized = ops.where(is_multiple, repeated, vectorized)
        if vectorized is not generic:
            tables[axis] = ops.where(is_vectorized, vectorized, generic)
    return tables


def _uses_vectorized_kernel(context: NodeContext, x: Expr) -> Expr:
    """Return a bool scalar that is true if torch resizes `x` with its channels-last kernel."""
    memory_format = get_memory_format(context.node.all_input_nodes[0].meta["val"])
    if memory_format != torch.contiguous_format and sizes.get_typical(x.shape[1]) > 3:
        return const(True)
    if x.ndim != 4:
        return const(False)
    return ops.less_equal(ops.size_tensor(sum(context.shape[2:])), _MAX_VECTORIZED_SIDE_SUM)


def _convert_upsample_nearest(
    context: NodeContext, x: Expr, size: Sizes | None, scales: Sequence[float] | None
) -> Expr:
    """Resize `x` with the indices that the ATen operator selects from a tensor of indices.

    No single formula reproduces these indices: torch selects a kernel by rank, dtype, memory
    format, channel count and output size, and the kernels round `scales` differently.
    """
    if not sizes.is_static([*x.shape[2:], *context.shape[2:]]):
        return resize.resize_nearest(x, _compute_nearest_indices(context, x, scales))
    operator: Any = context.node.target
    memory_format = get_memory_format(context.node.all_input_nodes[0].meta["val"])
    dtype = torch.float64 if x.dtype == "float64" else torch.float32
    channel_count = min(sizes.get_typical(x.shape[1]), 4)  # All counts from 4 up use one kernel.
    shape = (1, channel_count, *map(sizes.get_typical, x.shape[2:]))
    source_coordinates = {}
    for axis in range(2, x.ndim):
        indices = torch.empty(shape, dtype=dtype, device="cpu", memory_format=memory_format)
        indices.movedim(axis, -1).copy_(torch.from_numpy(make_indices(x.shape[axis])))
        selected = operator(indices, size, scales).movedim(axis, -1)
        source_coordinates[axis] = selected[(0,) * (x.ndim - 1)].numpy()
    return resize.resize_nearest(x, source_coordinates)


def _resample_image(x: Expr, tables: Mapping[int, tuple[Table, Table]]) -> Expr:
    """Resample `x` by `tables`. As in torch, uint8 uses fixed point, last axis first."""
    if x.dtype != "uint8":
        return resize.resample_axes(x, tables)
    for axis in sorted(tables, reverse=True):
        x = resize.resample_fixed_point(x, axis, *tables[axis])
    return x


def _make_resize_converter(kernel: resize.Filter, antialias: bool = False) -> Converter:
    def convert(
        context: NodeContext,
        x: Expr,
        size: Sizes | None,
        align_corners: bool,
        scales: Sequence[float] | None,
    ) -> Expr:
        tables: dict[int, tuple[Table, Table]] = {}
        # These kernels of torch copy an axis that keeps its size, whatever its scale.
        may_copy = antialias or x.dtype == "uint8" or kernel is resize.LINEAR
        for axis, step in _compute_source_steps(context, x, scales).items():
            count, extent = context.shape[axis], x.shape[axis]
            if align_corners:
                step = 0 if count == 1 else divide_sizes(extent - 1, count - 1)
            step = 1 if may_copy and count == extent else step
            center = 0.5 if antialias or not align_corners else 0
            indices = make_index_table(count, "float64")
            scaled = ops.multiply(ops.add(indices, center), make_size_scalar(step, "float64"))
            source_coordinates: Expr = ops.subtract(scaled, center)
            if may_copy and scales and sizes.get_min(abs(count - extent)) == 0 and count != extent:
                is_copied = ops.equal(ops.size_tensor(count), ops.size_tensor(extent))
                source_coordinates = ops.where(is_copied, indices, source_coordinates)
            stretch = step if antialias else 1
            tables[axis] = resize.compute_taps(
                source_coordinates, extent, kernel, stretch, antialias
            )
        return _resample_image(x, tables)

    return convert


def _convert_inter_area(
    context: NodeContext, x: Expr, size: Sizes | None, scales: Sequence[float] | None
) -> Expr:
    """Resize `x` like OpenCV's INTER_AREA: average the input pixels, weighted by overlap area.

    If any axis is upsampled, each output reads at most two pixels per axis.
    """
    if context.shape == x.shape:
        return x
    extents = sizes.to_static_shape(x.shape[2:], "the size of the image")
    counts = sizes.to_static_shape(context.shape[2:], "the size of the result")
    ratios = [1 / scale for scale in scales] if scales else np.divide(extents, counts).tolist()
    steps = dict(enumerate(ratios, 2))
    tables: dict[int, tuple[Table, Table]] = {}
    for axis, step in steps.items():
        starts = make_indices(context.shape[axis])[:, None] * step
        taps = np.floor(starts).astype(np.int64) + make_indices(math.ceil(step) + 1)
        if min(steps.values()) >= 1:
            overlaps = np.minimum(taps + 1, starts + step) - np.maximum(taps, starts)
            weights = np.where(overlaps > 1e-3, overlaps, 0) / step
        else:
            taps = taps[:, :2]
            second = np.maximum(make_indices(len(taps))[:, None] + 1 - taps[:, 1:] / step, 0) % 1
            weights = np.hstack([1 - second, second])
        tables[axis] = np.minimum(taps, extents[axis - 2] - 1), weights
    return _resample_image(x, tables)


def _convert_grid_sample(
    context: NodeContext, x: Expr, grid: Expr, mode: int, padding: int, corners: bool
) -> Expr:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return sampling.grid_sample(x, grid, modes[mode], paddings[padding], corners)


CONVERTERS: dict[str, Converter] = {
    **{f"grid_sampler_{n}d": _convert_grid_sample for n in (2, 3)},
    **{f"upsample_nearest{n}d.vec": _convert_upsample_nearest for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d.vec": _convert_upsample_nearest for n in (1, 2, 3)},
    "upsample_linear1d.vec": _make_resize_converter(resize.LINEAR),
    "upsample_bilinear2d.vec": _make_resize_converter(resize.LINEAR),
    "upsample_trilinear3d.vec": _make_resize_converter(resize.LINEAR),
    "upsample_bicubic2d.vec": _make_resize_converter(resize.make_cubic_filter(-0.75)),
    "_upsample_bilinear2d_aa.vec": _make_resize_converter(resize.LINEAR, antialias=True),
    "_upsample_bicubic2d_aa.vec": _make_resize_converter(
        resize.make_cubic_filter(-0.5), antialias=True
    ),
    "_upsample_inter_area2d.vec": _convert_inter_area,
    "_upsample_lanczos2d_aa.vec": _make_resize_converter(resize.LANCZOS, antialias=True),
}

"""Resizing and sampling of images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement, reductions, resize, sampling
from relay_like.frontend.decompose.data_dependent import detection
from relay_like.frontend.decompose.data_dependent.extents import (
    Element,
    define_shape,
    resolve_sizes,
    split_scalars,
)
from relay_like.frontend.decompose.tables import (
    SizeRatio,
    divide_sizes,
    fold_table,
    make_axis_constant,
    make_index_table,
    make_size_scalar,
)
from relay_like.frontend.decompose.values import (
    Static,
    get_size,
    get_static_array,
    select_option,
)
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.converters.layers import make_conv_window
from relay_like.interpreter import fold
from relay_like.ir.expr import Expr
from relay_like.ops import add, divide, multiply, subtract
from relay_like.ops.axes import normalize_axis
from tir import Size
from tir.ir.sizes import is_at_most, maximum, minimum, to_static_shape

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda positions: ops.ceil(subtract(positions, 0.5)),
    "round_prefer_ceil": lambda positions: ops.floor(add(positions, 0.5)),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


type Scale = float | SizeRatio | Expr  # An expression is a float64 scalar that depends on data.


@dataclass(frozen=True)
class _ResizedAxis:
    input_size: Size
    output_size: Size
    scale: Scale
    region: tuple[float, float] = (0, 1)

    @property
    def inverse_scale(self) -> float | SizeRatio:
        if isinstance(self.scale, SizeRatio):
            return SizeRatio(self.scale.denominator, self.scale.numerator)
        return 1 / float(get_static_array(self.scale, "with antialias=1, the scale"))

    def compute_source_coordinates(self, transformation: str) -> Expr:
        """Return the input coordinate of each output index under `transformation`."""
        positions = make_index_table(self.output_size, "float64")
        scale, last = make_size_scalar(self.scale, "float64"), self.input_size - 1
        has_several_outputs = minimum(maximum(self.output_size - 1, 0), 1)

        def center_positions() -> Expr:
            return subtract(ops.cast(divide(add(positions, 0.5), scale), "float32"), 0.5)

        def normalize_positions() -> Expr:
            return divide(positions, maximum(self.output_size - 1, 1))

        def center_symmetrically() -> Expr:
            margin = divide(subtract(self.input_size, divide(self.output_size, scale)), 2)
            return add(center_positions(), ops.cast(margin, "float32"))

        def crop_positions() -> Expr:
            start, end = self.region
            shift = make_size_scalar(divide_sizes(1 - has_several_outputs, 2), "float64")
            fractions = add(normalize_positions(), shift)
            return multiply(add(multiply(fractions, end - start), start), last)

        transforms: dict[str, Callable[[], Expr]] = {
            "half_pixel": center_positions,
            "half_pixel_symmetric": center_symmetrically,
            "pytorch_half_pixel": lambda: multiply(center_positions(), has_several_outputs),
            "align_corners": lambda: multiply(normalize_positions(), last),
            "asymmetric": lambda: divide(positions, scale),
            "tf_half_pixel_for_nn": lambda: add(center_positions(), 0.5),
            "tf_crop_and_resize": crop_positions,
        }
        unrounded = select_option(transforms, transformation, "coordinate_transformation_mode")()
        # Round to float32 and snap to midpoints, to select the same pixels as ONNX Runtime.
        rounded = ops.cast(ops.cast(unrounded, "float32"), "float64")
        midpoints = add(ops.floor(rounded), 0.5)
        is_midpoint = ops.less_equal(ops.absolute(subtract(rounded, midpoints)), 1e-6)
        return fold_table(ops.where(is_midpoint, midpoints, rounded))

    def round_coordinates(self, coordinates: Expr, nearest_mode: str | None) -> Expr:
        """Round `coordinates` by `nearest_mode`. If unset, round up only when downsampling."""
        if nearest_mode:
            return select_option(_ROUNDINGS, nearest_mode, "nearest_mode")(coordinates)
        is_downsampling = ops.less(make_size_scalar(self.scale, "float64"), 1)
        return ops.where(is_downsampling, ops.ceil(coordinates), ops.floor(coordinates))


def _is_provided(value: Static | None) -> bool:
    return value is not None and not (isinstance(value, Expr) and value.size == 0)


def _scale_size(size: Size, scale: float) -> Size:
    """Return the product of `size` and `scale` in float32, rounded toward zero."""
    if scale.is_integer():
        return size * int(scale)
    return get_size(multiply(ops.size_tensor(size, "float32"), scale), f"the size {size} * {scale}")


def _resolve_scales(extents: Sequence[Size], scales: Sequence[Expr]) -> list[tuple[Size, Scale]]:
    """Return the output size and the scale of each of `extents`, for run-time `scales`."""
    products: list[Element] = []
    factors: list[Scale] = []
    for extent, scale in zip(extents, scales, strict=True):
        if (value := fold(scale)) is not None:
            factors.append(float(value))
            products.append(_scale_size(extent, float(value)))
        else:
            factors.append(ops.cast(scale, "float64"))
            product = multiply(ops.size_tensor(extent, "float32"), ops.cast(scale, "float32"))
            products.append(ops.cast(ops.floor(product), "int64"))
    return list(zip(define_shape(products, "the resized shape"), factors, strict=True))


def _compute_sizes_and_scales(
    extents: Sequence[Size], scales: Static | None, sizes: Static | None, policy: str
) -> list[tuple[Size, Scale]]:
    """Return the output size and the scale of each axis in `extents`, from `sizes` or `scales`."""
    if sizes is not None and _is_provided(sizes):
        pairs = list(zip(resolve_sizes(sizes, "sizes"), extents, strict=True))
        select_ratio = select_option(
            {"stretch": None, "not_larger": min, "not_smaller": max},
            policy,
            "keep_aspect_ratio_policy",
        )
        if select_ratio is None:
            return [(count, divide_sizes(count, size)) for count, size in pairs]
        description = f"with keep_aspect_ratio_policy={policy!r}, each resized axis"
        static_pairs = [to_static_shape(pair, description) for pair in pairs]
        ratio = select_ratio(count / size if size else 1 for count, size in static_pairs)
        return [(int(size * ratio + 0.5), ratio) for _, size in static_pairs]
    if scales is None or not _is_provided(scales):
        raise UserError(
            "the inputs 'scales' and 'sizes' are both missing or empty; provide either input"
        )
    if isinstance(scales, Expr) and not scales.is_constant:
        return _resolve_scales(extents, split_scalars(scales, "scales"))
    factors = get_static_array(scales, "scales").astype(np.float32)
    if len(factors) != len(extents):
        raise UserError(f"scales={factors.tolist()} must have {len(extents)} values")
    return [(_scale_size(n, float(s)), float(s)) for n, s in zip(extents, factors, strict=True)]


def convert_resize(
    x: Expr,
    roi: Expr | None = None,
    scales: Static | None = None,
    sizes: Expr | None = None,
    *,
    mode: str,
    version: int,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str | None = None,
) -> Expr:
    if version < 11 and roi is not None:  # Before opset 11, the second input is `scales`.
        roi, scales = None, roi
    resized_axes = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    targets = _compute_sizes_and_scales(
        [x.shape[axis] for axis in resized_axes], scales, sizes, keep_aspect_ratio_policy
    )
    if not all(
        is_at_most(0, count) and (isinstance(scale, SizeRatio | Expr) or scale > 0)
        for count, scale in targets
    ):
        raise UserError(
            "scales must be positive and sizes non-negative, but the (size, scale) pairs are "
            f"{targets}"
        )
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = [(0, 1)] * len(resized_axes)
    if crops and roi is not None and _is_provided(roi):
        regions = [
            (start, end) for start, end in get_static_array(roi, "roi").reshape(2, -1).T.tolist()
        ]
    resized = {
        axis: _ResizedAxis(x.shape[axis], *target, region)
        for axis, target, region in zip(resized_axes, targets, regions, strict=True)
        if (target, region) != ((x.shape[axis], 1), (0, 1))
    }
    source_coordinates = {
        axis: a.compute_source_coordinates(coordinate_transformation_mode)
        for axis, a in resized.items()
    }
    filters = {
        "nearest": None,
        "linear": resize.LINEAR,
        "cubic": resize.make_cubic_filter(cubic_coeff_a),
    }
    if kernel := select_option(filters, mode.replace("bilinear", "linear"), "mode"):
        stretches = {axis: a.inverse_scale for axis, a in resized.items() if antialias}
        y = resize.interpolate_axes(x, source_coordinates, kernel, stretches, bool(exclude_outside))
    else:
        source_indices = {
            axis: resized[axis].round_coordinates(positions, nearest_mode)
            for axis, positions in source_coordinates.items()
        }
        y = resize.resize_nearest(x, source_indices)
    for axis, positions in source_coordinates.items() if crops else ():
        outside = ops.bitwise_or(ops.less(positions, 0), ops.greater(positions, x.shape[axis] - 1))
        y = ops.where(make_axis_constant(outside, axis, x.ndim), extrapolation_value, y)
    return y


def convert_upsample(x: Expr, scales: Static, *, mode: str) -> Expr:
    return convert_resize(x, None, scales, mode=mode, version=9)


def convert_grid_sample(
    x: Expr, grid: Expr, *, align_corners: int, mode: str, padding_mode: str
) -> Expr:
    return sampling.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


def convert_roi_align(
    x: Expr,
    rois: Expr,
    batch_indices: Expr,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Expr:
    alignments = {"half_pixel": True, "output_half_pixel": False}
    return detection.align_regions(
        x,
        rois,
        batch_indices,
        (output_height, output_width),
        spatial_scale,
        sampling_ratio,
        select_option(alignments, coordinate_transformation_mode, "coordinate_transformation_mode"),
        select_option({"avg": "add", "max": "max"}, mode, "mode"),
    )


def convert_deform_conv(
    x: Expr,
    weight: Expr,
    offsets: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Expr:
    window = make_conv_window(x, weight, **geometry)
    (batch, channels, *spatial), sizes = x.shape, offsets.shape[2:]
    rank, count, image_count = len(spatial), math.prod(window.shape), batch * offset_group
    displacements = ops.reshape(offsets, (image_count, *window.shape, rank, *sizes))
    taps = []
    for axis, table in enumerate(window.compute_tap_indices(offsets)):
        shape: list[Size] = [1] * (2 * rank)
        shape[rank + axis], shape[axis] = table.shape
        regular = fold_table(ops.reshape(ops.transpose(table), shape), x.dtype)
        taps.append(
            sampling.compute_linear_taps(
                ops.add(movement.select(displacements, 1 + rank, axis), regular)
            )
        )
    columns = sampling.sample_pixels(
        ops.reshape(x, (image_count, channels // offset_group, *spatial)), taps
    )
    if mask is not None:
        columns = ops.multiply(columns, ops.reshape(mask, (image_count, 1, *columns.shape[2:])))
    columns = ops.reshape(columns, (batch, channels * count, *sizes))
    filters = ops.reshape(weight, (weight.shape[0], weight.shape[1] * count, *[1] * rank))
    return reductions.apply_channel_affine(ops.conv(columns, filters, groups=group), None, bias)


CONVERTERS: dict[str, Converter] = {
    "DeformConv": convert_deform_conv,
    "GridSample": convert_grid_sample,
    "Resize": convert_resize,
    "RoiAlign": convert_roi_align,
    "Upsample": convert_upsample,
}

"""A common form for convolutions and matmuls: a batched GEMM of data rows by weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from schedules.components.channel_groups import find_widened_dot_product, group_channels
from schedules.workloads.definitions import Conv, Matmul
from schedules.workloads.views import Epilogue, View
from tir import Size, Target, sizes
from tir.instructions import INT7, PACKED_DTYPE, DotProduct, dot_product, has_fast_multiply
from tir.ir import dtypes

# With fewer channels, a bounds check per tap costs more than a padded copy.
MIN_IN_PLACE_CHANNELS = 8
SMALL_IMAGE_PIXELS = 400  # below this, the images of a batch are merged into one matrix


@dataclass(frozen=True)
class GemmProblem:
    """A batched GEMM, equivalent to `workload` on `target`.

    `data` is [*batch, m, c] for a matmul, or the image of `conv` with its channels split by group.
    `weight` is [*batch, *taps, c, k], and `out` and the epilogue's operands are [*batch, m, k].
    Each reduction step takes one channel, or a packed group if there is an `instruction`.
    """

    workload: Conv | Matmul
    target: Target
    data: View
    weight: View
    out: View
    epilogue: Epilogue
    conv: Conv | None = None
    pixel_count: int = 1  # per image. Adjacent rows are more correlated in larger images
    copies_data: bool = False  # even if the data could be read in place

    @property
    def batch(self) -> tuple[Size, ...]:
        return self.out.shape[:-2]

    @cached_property
    def steps_over_last_tap(self) -> bool:
        """Whether the steps run along the window's last axis, because a pixel is a single group.

        Adjacent pixels then load as one vector, whose lanes the multiply-adds can broadcast.
        Lanes past the window have zero weights, so the data must be integers: `0 * inf` is NaN.
        """
        conv = self.conv
        if conv is None or self.target.broadcast != "lane" or self.instruction is None:
            return False
        if self.accumulator_dtype != "int32":
            return False
        is_one_group = sizes.get_max(conv.data.shape[-1]) <= self.group_size and conv.groups == 1
        return is_one_group and conv.dilations[-1] == 1 and conv.window[-1] > 2

    @property
    def taps(self) -> tuple[int, ...]:
        return self.weight.max_shape[len(self.batch) : -2 - self.steps_over_last_tap]

    @cached_property
    def extents(self) -> tuple[Size, Size, int, Size]:
        """The row count, column count, tap count, and reduction steps per tap."""
        rows, columns = self.out.shape[-2:]
        depth = sizes.ceildiv(self.weight.shape[-2], self.group_size)
        if self.steps_over_last_tap:
            depth = sizes.ceildiv(self.weight.shape[-3], self.target.lanes) * self.target.lanes
        return rows, columns, math.prod(self.taps), depth

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """`extents` at the typical sizes, but at least 1."""
        return tuple(max(sizes.get_typical(extent), 1) for extent in self.extents)

    @cached_property
    def max_sizes(self) -> tuple[int, ...]:
        return tuple(map(sizes.get_max, self.extents))

    @cached_property
    def weight_batch(self) -> tuple[Size, ...]:
        strides = self.weight.strides
        return tuple(size if strides[axis] else 1 for axis, size in enumerate(self.batch))

    @cached_property
    def matrix_counts(self) -> tuple[int, int]:
        """The typical number of output matrices and of distinct weight matrices, at least 1."""
        batch, weight_batch = map(sizes.compute_product, (self.batch, self.weight_batch))
        return sizes.get_typical(batch) or 1, sizes.get_typical(weight_batch) or 1

    @property
    def result_dtype(self) -> str:
        """The type of the epilogue's input."""
        return self.workload.accumulator_dtype or self.data.dtype

    @property
    def accumulator_dtype(self) -> str:
        return "float32" if self.result_dtype in (dtypes.BFLOAT16, "float16") else self.result_dtype

    @cached_property
    def instruction(self) -> DotProduct | None:
        """The dot product of one step. Bytes are widened to int16 pairs if that is faster."""
        signature = self.target, self.data.dtype, self.weight.dtype, self.accumulator_dtype
        widened = find_widened_dot_product(*signature)
        if widened and self.weight.is_int7 and self.workload.density == 1:
            return dot_product(self.target, self.data.dtype, INT7, "int32") or widened
        return widened or dot_product(*signature)

    @property
    def group_size(self) -> int:
        return self.instruction.group_size if self.instruction else 1

    @cached_property
    def accumulates_in_float16(self) -> bool:
        """Whether register tiles may accumulate in float16."""
        allowed = self.workload.accumulator_dtype is not None and has_fast_multiply(
            self.target, "float16"
        )
        return allowed and self.data.dtype == self.weight.dtype == "float16"

    @property
    def step_dtype(self) -> str:
        """The type of the operands of one reduction step."""
        if self.instruction:
            return PACKED_DTYPE
        return "float16" if self.accumulates_in_float16 else self.accumulator_dtype

    @property
    def density(self) -> float:
        """The fraction of nonzero steps. It is 1 if `pad_value` is nonzero."""
        return 1 if self.workload.pad_value else 1 - (1 - self.workload.density) ** self.group_size

    @cached_property
    def in_bounds_fraction(self) -> float:
        """The fraction of taps that read the image rather than its zero padding."""
        if self.conv is None:
            return 1
        conv, fraction = self.conv, 1.0
        for axis, (size, dilation) in enumerate(zip(conv.window, conv.dilations, strict=True)):
            positions = np.arange(conv.out.typical_shape[axis + 1] or 1)[:, None]
            taps = conv.compute_input_index(axis, positions, np.arange(size) * dilation)
            fraction *= np.mean((taps >= 0) & (taps < conv.data.typical_shape[axis + 1]))
        return 1 if conv.pad_value else float(fraction)

    @cached_property
    def in_place_view(self) -> View | None:
        """`data` in `step_dtype`, or None if a copy is required or faster."""
        data, group = self.data, self.group_size
        padded = self.conv is not None and self.conv.has_padding
        is_shallow = padded and self.max_sizes[3] < MIN_IN_PLACE_CHANNELS
        if self.copies_data or self.steps_over_last_tap or is_shallow:
            return None
        if group == 1:
            return data if data.dtype == self.step_dtype else None
        packed = group_channels(data, group)
        return packed if packed and packed.dtype == PACKED_DTYPE else None


@lru_cache(maxsize=64)
def make_gemm_problem(
    workload: Conv | Matmul, target: Target, is_per_image: bool = False
) -> GemmProblem:
    """Convert `workload` to a GEMM problem for `target`.

    With `is_per_image`, the rows of each of a convolution's matrices are from one image.
    """
    if isinstance(workload, Matmul):
        views = [workload.a, workload.out, *workload.epilogue.operands]
        first_row_axis = len(workload.out.shape) - 2
        while first_row_axis and not workload.b.strides[first_row_axis - 1]:
            first_row_axis -= 1
        first, (a, out, *operands) = _merge_rows(views, first_row_axis)
        b = _remove_axes(workload.b, range(first, len(workload.b.shape) - 2))
        epilogue = replace(workload.epilogue, operands=tuple(operands))
        return GemmProblem(workload, target, a, b, out, epilogue)
    conv = _fold_pointwise_strides(workload)
    min_pixels, max_pixels = sizes.get_bounds(sizes.compute_product(conv.out.shape[1:-1]))
    is_large = math.sqrt(min_pixels * max_pixels) >= SMALL_IMAGE_PIXELS
    is_per_image |= is_large and not _is_pointwise(conv)
    gemm = _convert_conv_to_gemm(conv, target, is_per_image)
    if gemm.conv and gemm.in_place_view is None and max_pixels >= SMALL_IMAGE_PIXELS:
        # A task whose rows may span two images would copy whole images.
        return _convert_conv_to_gemm(conv, target, is_per_image=True)
    return gemm


def _fold_pointwise_strides(conv: Conv) -> Conv:
    """If `conv` is pointwise and unpadded, fold its strides into the view of its data."""
    if math.prod(conv.window) > 1 or conv.has_padding:
        return conv
    steps = (1, *conv.strides, 1)
    strides = tuple(step * stride for step, stride in zip(steps, conv.data.strides, strict=True))
    data = replace(conv.data, shape=(*conv.out.shape[:-1], conv.data.shape[-1]), strides=strides)
    return replace(conv, data=data, strides=(1,) * len(conv.strides))


def _is_pointwise(conv: Conv) -> bool:
    """Return whether the data of `conv` is already a matrix with one row per output pixel."""
    has_one_tap = math.prod(conv.window) == 1 and not conv.has_padding
    return has_one_tap and conv.data.merge_axes(0, len(conv.window) + 1) is not None


def _convert_conv_to_gemm(conv: Conv, target: Target, is_per_image: bool) -> GemmProblem:
    """Convert `conv` to a GEMM batched over groups, then over unmergeable pixel axes.

    With `is_per_image`, the batch axis is also unmergeable.
    """
    pointwise = _is_pointwise(conv)
    views = [conv.out, *conv.epilogue.operands, *([conv.data] if pointwise else [])]
    pixel_count = math.prod(conv.out.typical_shape[1:-1]) or 1
    first, merged = _merge_rows(views, int(is_per_image))
    out, *operands = (_move_group_axis_first(view, conv.groups) for view in merged)
    weight = _move_group_axis_first(conv.weight, conv.groups)
    taps = slice(-2 if pointwise else 1, None)
    shape = (*out.shape[:-2], *weight.shape[taps])
    weight = replace(
        weight, shape=shape, strides=(weight.strides[0], *[0] * first, *weight.strides[taps])
    )
    data = operands.pop() if pointwise else split_channel_groups(conv.data, conv.groups)
    epilogue = replace(conv.epilogue, operands=tuple(operands))
    return GemmProblem(
        conv, target, data, weight, out, epilogue, None if pointwise else conv, pixel_count
    )


def _merge_rows(views: Sequence[View], min_axis: int) -> tuple[int, list[View]]:
    """Merge the axes from `min_axis` up to the last axis (exclusive), as far as `views` allow.

    Return the index of the merged axis, and the merged views.
    """
    last = len(views[0].shape) - 1
    for first in range(min_axis, last):
        merged = [result for view in views if (result := view.merge_axes(first, last)) is not None]
        if len(merged) == len(views):
            return first, merged
    raise AssertionError("a single axis always merges")


def _remove_axes(view: View, axes: range) -> View:
    remaining_axes = [axis for axis in range(len(view.shape)) if axis not in axes]
    return replace(
        view,
        shape=tuple(view.shape[a] for a in remaining_axes),
        strides=tuple(view.strides[a] for a in remaining_axes),
    )


def split_channel_groups(view: View, groups: int) -> View:
    """Reshape `view` from [..., channels] to [..., `groups`, channels per group]."""
    size, stride = view.channel_count // groups, view.strides[-1]
    shape, strides = (*view.shape[:-1], groups, size), (*view.strides[:-1], size * stride, stride)
    return replace(view, shape=shape, strides=strides)


def _move_group_axis_first(view: View, groups: int) -> View:
    split = split_channel_groups(view, groups)
    shape, strides = ((x[-2], *x[:-2], x[-1]) for x in (split.shape, split.strides))
    return replace(view, shape=shape, strides=strides)

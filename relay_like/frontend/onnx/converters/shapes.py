"""Constants, and operators that rearrange a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.data_dependent import shapes
from relay_like.frontend.decompose.data_dependent.extents import (
    Element,
    define_unbounded_size,
    fold_element,
    get_known_sizes,
    get_sole_element,
    is_data_dependent,
    require_extent,
    resolve_sizes,
    simplify_extents,
    split_elements,
    to_scalar,
)
from relay_like.frontend.decompose.tables import fold_table, iota, make_index_table
from relay_like.frontend.decompose.values import (
    Static,
    get_static_ints,
    is_float,
    select_option,
)
from relay_like.frontend.onnx.converter import Converter, parse_pads
from relay_like.frontend.onnx.protos import get_dtype_name
from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Expr, const, format_shape
from relay_like.ops.axes import normalize_axes, normalize_axis
from tir import Size, sizes
from tir.ir.layout import apply_permutation, invert_permutation


def convert_constant(**attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    return np.asarray(value, "float32" if "float" in name else "int64" if "int" in name else None)


def convert_constant_of_shape(shape: Expr, *, value: Array | None = None) -> Expr:
    fill_value = const(0.0 if value is None else value.reshape(()))
    return ops.broadcast_to(fill_value, resolve_sizes(shape, "shape"))


def convert_range(start: Expr, limit: Expr, delta: Expr) -> Expr:
    for operand in (start, limit, delta):
        if operand.size != 1:
            raise UserError(f"range must be a scalar, but has {operand.size} elements")
    dtype = "float64" if is_float(start) else "int64"
    first, last, step = (ops.cast(ops.reshape(x, ()), dtype) for x in (start, limit, delta))
    if fold(step) == 0:
        raise UserError("the range's step is 0, but must be nonzero")
    if is_float(start):
        length = ops.maximum(ops.ceil(ops.divide(ops.subtract(last, first), step)), 0)
        count = get_sole_element(length, "range")
    else:
        count = shapes.count_steps(*(get_sole_element(x, "range") for x in (first, last, step)))
    indices = make_index_table(define_unbounded_size(count, "the length of a range"), dtype)
    return fold_table(ops.add(first, ops.multiply(indices, step)), start.dtype)


def convert_eye_like(x: Expr, *, k: int, dtype: int | None = None) -> Expr:
    ones = ops.equal(ops.subtract(iota(x, 1), iota(x, 0)), k)
    return ops.cast(ones, x.dtype if dtype is None else get_dtype_name(dtype))


def convert_shape(x: Expr, *, start: int = 0, end: int | None = None) -> Expr:
    return ops.size_tensor(x.shape[start:end])


def convert_reshape(x: Expr, shape: Expr, *, allowzero: int = 0) -> Expr:
    elements = split_elements(shape, "shape")
    for axis, element in enumerate(() if allowzero else elements):
        if isinstance(element, Expr) and axis < x.ndim:
            elements[axis] = ops.where(ops.equal(element, 0), x.shape[axis], element)
        elif element == 0:
            elements[axis] = x.shape[axis]
    target = get_known_sizes(elements)
    if target is None or is_data_dependent(*target, *x.shape):
        return shapes.reshape(x, elements)
    if not shape.is_constant or sizes.is_static(x.shape):
        return ops.reshape(x, target)
    # A model that was exported for one sample has its batch size, 1, in the constant.
    if target[:1] == [1] and sizes.compute_product(target) == sizes.compute_product(x.shape[1:]):
        target[0] = x.shape[0]
    if -1 not in target and sizes.is_static(target):
        raise UserError(
            f"the target shape is the constant {tuple(target)}, but the operand has shape "
            f"{format_shape(x.shape)}; export the model with dynamic axes, or set those "
            "dimensions to fixed sizes"
        )
    return ops.reshape(x, target)


def convert_flatten(x: Expr, *, axis: int) -> Expr:
    return movement.flatten(x, axis if axis == x.ndim else normalize_axis(axis, x.ndim))


def convert_squeeze(x: Expr, axes: Static | None = None) -> Expr:
    selected_axes = [] if axes is None else get_static_ints(axes, "axes")
    for axis in selected_axes:
        if is_data_dependent(x.shape[axis := normalize_axis(axis, x.ndim)]):
            x = require_extent(x, axis, 1, f"Squeeze needs size 1 along axis {axis}")
    if not selected_axes:
        for axis, size in enumerate(x.shape):
            if is_data_dependent(size):
                message = f"Squeeze without axes would change its rank: axis {axis} has size 1"
                x = ops.require(x, [abs(size - 1)], message)
            elif sizes.get_min(size) <= 1 <= sizes.get_max(size):
                sizes.to_static(
                    size, f"without `axes`, the rank depends on axis {axis}, so that axis"
                )
    return movement.squeeze(
        x, selected_axes or [axis for axis in range(x.ndim) if x.shape[axis] == 1]
    )


def convert_split(
    x: Expr, split: Static | None = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> list[Expr]:
    if num_outputs not in (None, outputs):
        raise UserError(
            f"num_outputs={num_outputs} does not match the node's output count {outputs}"
        )
    parts = [] if split is None else split_elements(split, "split")
    return shapes.split(x, parts, axis) if parts else movement.split_evenly(x, outputs, axis)


def _assign_to_axes(
    rows: Sequence[Sequence[Element]], axes: Static | None, rank: int, default: Sequence[int]
) -> dict[int, Sequence[Element]]:
    """Map each of `axes` to its row of arguments.

    If only a run knows `axes`, every axis has a row, which is `default` unless it is selected.
    """
    indices = range(len(rows)) if axes is None else split_elements(axes, "axes")
    static_axes = [index for index in indices if isinstance(index, int)]
    if len(static_axes) == len(indices):
        normalize_axes(static_axes, rank)
        return {normalize_axis(k, rank): row for k, row in zip(static_axes, rows, strict=True)}
    assigned: dict[int, Sequence[Element]] = dict.fromkeys(range(rank), default)
    for index, row in zip(indices, rows, strict=True):
        normalized = ops.take(make_index_table(rank), to_scalar(index))  # Checks the range.
        for axis, previous in assigned.items():
            pairs = zip(map(to_scalar, row), map(to_scalar, previous), strict=True)
            assigned[axis] = [
                fold_element(new)
                if fold_element(new) == fold_element(old)
                else ops.where(ops.equal(normalized, axis), new, old)
                for new, old in pairs
            ]
    return assigned


def convert_slice(
    x: Expr, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None
) -> Expr:
    first, last = split_elements(starts, "starts"), split_elements(ends, "ends")
    strides = [1] * len(first) if steps is None else split_elements(steps, "steps")
    rows = list(zip(first, last, strides, strict=True))
    known_rows: list[tuple[Size, Size, int, int]] = []
    for axis, (start, end, step) in _assign_to_axes(rows, axes, x.ndim, (0, 2**62, 1)).items():
        limits = get_known_sizes([start, end])
        if step != 0 and (limits is None or not isinstance(step, int)):
            x = shapes.slice_axis(x, axis, start, end, step)
        elif limits and isinstance(step, int) and step:
            # With a negative step, ONNX clamps a start before index 0, unlike Python.
            clamped_start = limits[0] if step > 0 else sizes.maximum(limits[0], -x.shape[axis])
            known_rows.append((clamped_start, limits[1], step, axis))
        else:
            raise UserError(f"steps has 0 for axis {axis}, but steps must be nonzero")
    return (
        simplify_extents(ops.strided_slice(x, *zip(*known_rows, strict=True))) if known_rows else x
    )


def convert_pad(
    x: Expr, pads: Static, value: Expr | float | None = None, axes: Expr | None = None, *, mode: str
) -> Expr:
    axis_count = x.ndim if axes is None else sizes.to_static(axes.size, "the length of axes")
    pairs = parse_pads(split_elements(pads, "pads"), axis_count)
    pads_by_axis = _assign_to_axes(pairs, axes, x.ndim, (0, 0))
    is_absent = value is None or (isinstance(value, Expr) and not value.size)
    axis_pads = [pads_by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    return shapes.pad(x, axis_pads, mode, 0 if is_absent or value is None else value)


def _get_block_permutation(mode: str) -> Sequence[int]:
    """Return the permutation of [N, C, H, block, W, block] that moves blocks to channels."""
    return select_option({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")


def convert_space_to_depth(x: Expr, *, blocksize: int, mode: str = "DCR") -> Expr:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    transposed = ops.transpose(blocks, _get_block_permutation(mode))
    return ops.reshape(transposed, (batch, channels * blocksize**2, rows, columns))


def convert_depth_to_space(x: Expr, *, blocksize: int, mode: str = "DCR") -> Expr:
    batch, depth, rows, columns = x.shape
    channels, order = depth // blocksize**2, _get_block_permutation(mode)
    shape = (batch, channels, rows, blocksize, columns, blocksize)
    blocks = ops.reshape(x, apply_permutation(shape, order))
    transposed = ops.transpose(blocks, invert_permutation(order))
    return ops.reshape(transposed, (batch, channels, rows * blocksize, columns * blocksize))


def convert_trilu(x: Expr, k: Expr | None = None, *, upper: int) -> Expr:
    return movement.mask_triangle(x, const(0, "int64") if k is None else k, bool(upper))


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda *parts, axis: shapes.concat(parts, axis),
    "Constant": convert_constant,
    "ConstantOfShape": convert_constant_of_shape,
    "DepthToSpace": convert_depth_to_space,
    "Expand": lambda x, shape: shapes.expand(x, split_elements(shape, "shape")),
    "EyeLike": convert_eye_like,
    "Flatten": convert_flatten,
    "Identity": lambda x: [x],
    "Pad": convert_pad,
    "Range": convert_range,
    "Reshape": convert_reshape,
    "Shape": convert_shape,
    "Size": lambda x: ops.size_tensor(x.size),
    "Slice": convert_slice,
    "SpaceToDepth": convert_space_to_depth,
    "Split": convert_split,
    "Squeeze": convert_squeeze,
    "Tile": lambda x, repeats: movement.tile(x, resolve_sizes(repeats, "repeats", x.size)),
    "Transpose": ops.transpose,
    "Trilu": convert_trilu,
    "Unsqueeze": lambda x, axes: movement.unsqueeze(x, get_static_ints(axes, "axes")),
}

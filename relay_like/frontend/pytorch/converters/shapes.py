"""Constants, and operators that rearrange a tensor."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.data_dependent import shapes
from relay_like.frontend.decompose.data_dependent.extents import (
    Element,
    is_data_dependent,
    to_scalar,
)
from relay_like.frontend.decompose.data_dependent.slice_updates import is_variable_view, write_block
from relay_like.frontend.decompose.tables import (
    add_outer,
    fold_table,
    iota,
    make_axis_constant,
    make_index_table,
    make_indices,
    make_window_table,
)
from relay_like.frontend.decompose.windows import col2im
from relay_like.frontend.pytorch.converter import (
    Converter,
    NodeContext,
    Operand,
    cast_operand,
    expand_per_axis,
    is_static,
)
from relay_like.ir.expr import Array, Expr
from relay_like.ops.axes import normalize_axis, replace_item
from tir import Size, sizes
from tir.ir.index import compute_dense_strides
from tir.ir.layout import invert_permutation


def _convert_identity(context: NodeContext, x: Expr) -> Expr:
    return x


def _convert_reshape(context: NodeContext, x: Expr, *_: Any) -> Expr:
    is_checked = is_data_dependent(*x.shape, *context.shape)
    return (shapes.reshape if is_checked else ops.reshape)(x, context.shape)


def _broadcast_to_result(context: NodeContext, value: Operand = 0) -> Expr:
    return ops.broadcast_to(cast_operand(value, context.dtype), context.shape)


def _convert_squeeze(context: NodeContext, x: Expr, dim: Sequence[int] | int | None = None) -> Expr:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for size in (x.shape[axis] for axis in dims if x.ndim):
        if size != 1 and sizes.get_min(size) <= 1 <= sizes.get_max(size):
            raise UserError(
                f"the rank of the result depends on whether {size} is 1, with "
                f"{sizes.format_ranges([size])}; squeeze only static axes, or narrow the range"
            )
    return ops.reshape(x, context.shape)


def _convert_arange(context: NodeContext, start: Operand, end: Operand, step: Operand = 1) -> Expr:
    dtype = "int64" if sizes.is_size(start) and sizes.is_size(step) else "float64"
    values = make_index_table(context.shape[0], dtype)
    if step != 1:
        values = ops.multiply(values, cast_operand(step, dtype))
    if start != 0:
        values = ops.add(values, cast_operand(start, dtype))
    return fold_table(values, context.dtype)


def _convert_cat(context: NodeContext, parts: Sequence[Expr], dim: int = 0) -> Expr:
    nonempty_parts = [ops.cast(part, context.dtype) for part in parts if part.size]
    return shapes.concat(nonempty_parts, dim) if nonempty_parts else _broadcast_to_result(context)


def _convert_slice(
    context: NodeContext,
    x: Expr,
    dim: int = 0,
    start: Element | None = None,
    end: Element | None = None,
    step: Element = 1,
) -> Expr:
    if isinstance(start, Expr) or isinstance(end, Expr) or isinstance(step, Expr):
        stop = x.shape[dim] if end is None else end
        return shapes.slice_axis(x, normalize_axis(dim, x.ndim), start or 0, stop, step)
    return ops.slice_axis(x, dim, start, end, sizes.to_static(step, "the step"))


def _convert_repeat(context: NodeContext, x: Expr, counts: Sequence[Size]) -> Expr:
    return movement.tile(movement.unsqueeze(x, range(len(counts) - x.ndim)), counts)


def _convert_roll(
    context: NodeContext, x: Expr, shifts: Sequence[Size], dims: Sequence[int] = ()
) -> Expr:
    y = x if dims else ops.reshape(x, [x.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        extent = y.shape[dim]
        if not isinstance(extent, int) or not isinstance(shift, int):
            indices = ops.subtract(make_index_table(extent), ops.size_tensor(shift))
            modulus = ops.size_tensor(sizes.maximum(extent, 1))
            y = movement.gather_by_table(y, ops.mod(indices, modulus), dim)
        elif split_index := -shift % max(extent, 1):
            y = ops.concat(movement.split(y, [split_index, extent - split_index], dim)[::-1], dim)
    return ops.reshape(y, x.shape)


def _convert_diagonal(
    context: NodeContext, x: Expr, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Expr:
    shifted = ops.slice_axis(x, dim2 if offset > 0 else dim1, abs(offset), None)
    return movement.extract_diagonal(
        shifted, normalize_axis(dim1, x.ndim), normalize_axis(dim2, x.ndim)
    )


def _convert_diagonal_scatter(
    context: NodeContext, x: Expr, src: Expr, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Expr:
    # An element's index along the diagonal is the smaller of its row and its column.
    axes = [normalize_axis(dim, x.ndim) for dim in ((dim1, dim2) if offset >= 0 else (dim2, dim1))]
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    matrices = ops.transpose(x, order)
    row_count = matrices.shape[-2]
    pads = [*[(0, 0)] * (src.ndim - 1), (0, sizes.maximum(row_count - src.shape[-1], 0))]
    column = ops.reshape(ops.pad(ops.cast(src, x.dtype), pads), (*matrices.shape[:-1], 1))
    is_diagonal = ops.equal(ops.subtract(iota(matrices, -1), iota(matrices, -2)), abs(offset))
    return ops.transpose(ops.where(is_diagonal, column, matrices), invert_permutation(order))


def _convert_unfold(context: NodeContext, x: Expr, dim: int, size: Size, step: Size) -> Expr:
    windows = ops.unfold(ops.reshape(x, x.shape or (1,)), dim, size, step)
    return ops.reshape(windows, context.shape)


def _compute_addresses(shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Array:
    axes = (make_indices(size) * stride for size, stride in zip(shape, strides, strict=True))
    return np.asarray(functools.reduce(np.add.outer, axes, np.array(offset)))


def _convert_dynamic_as_strided(
    context: NodeContext,
    x: Expr,
    shape: tuple[Size, ...],
    strides: Sequence[Size],
    offset: Size | None,
) -> Expr:
    """Gather a strided view of `x`, which must be dense."""
    layout = context.node.all_input_nodes[0].meta["val"]
    (start,) = context.translator.translate_shape((layout.storage_offset(),))
    operand_strides = context.translator.translate_shape(layout.stride())
    axes = [axis for axis in range(x.ndim) if x.shape[axis] != 1]
    first = 0 if offset is None else offset - start
    if (shape, first) == (x.shape, 0) and all(strides[a] == operand_strides[a] for a in axes):
        return x
    axes.sort(key=lambda axis: -sizes.get_typical(operand_strides[axis]))
    dense_strides = compute_dense_strides([x.shape[axis] for axis in axes])
    last = first + sum((size - 1) * n for size, n in zip(shape, strides, strict=True))
    is_inside = sizes.is_at_most(0, first) and sizes.is_at_most(last + 1, x.size)
    if not is_inside or list(dense_strides) != [operand_strides[axis] for axis in axes]:
        raise UserError(
            f"with the dynamic shape {x.shape}, the operand must be dense and contain the view "
            f"{shape} with strides {tuple(strides)}; use slices or unfold instead"
        )
    addresses = ops.size_tensor(first)
    for size, stride in zip(shape, strides, strict=True):
        addresses = add_outer(addresses, make_window_table(size, stride, 1))
    ordered = ops.transpose(x, [*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
    flat = ops.reshape(ordered, [x.size])
    return movement.gather_by_table(flat, ops.reshape(addresses, shape), 0)


def _convert_as_strided(
    context: NodeContext,
    x: Expr,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> Expr:
    """Gather a strided view, which must address only the elements of its operand."""
    layout = context.node.all_input_nodes[0].meta["val"]
    start = layout.storage_offset()
    geometry = [*x.shape, *size, *stride, storage_offset or 0]
    if not (sizes.is_static(geometry) and is_static([start, *layout.stride()])):
        return _convert_dynamic_as_strided(context, x, tuple(size), stride, storage_offset)
    operand_addresses = _compute_addresses(x.shape, layout.stride(), start).ravel()
    view_addresses = _compute_addresses(
        size, stride, start if storage_offset is None else storage_offset
    )
    if not np.isin(view_addresses, operand_addresses).all():
        raise UserError(
            f"size={list(size)}, stride={list(stride)} and storage_offset={storage_offset} address "
            "memory outside the operand; use slices or unfold instead"
        )
    order = np.argsort(operand_addresses)
    return movement.gather_by_table(
        ops.reshape(x, [x.size]),
        order[np.searchsorted(operand_addresses[order], view_addresses)],
        0,
    )


def _convert_as_strided_scatter(context: NodeContext, x: Expr, src: Expr, *geometry: Any) -> Expr:
    indices = _convert_as_strided(
        context, ops.reshape(make_index_table(x.size), x.shape), *geometry
    )
    flat, positions, updates = (
        ops.reshape(y, [y.size]) for y in (x, fold_table(indices), ops.cast(src, x.dtype))
    )
    return ops.reshape(ops.scatter_elements(flat, positions, updates), x.shape)


def _make_pad_converter(mode: str) -> Converter:
    def convert(context: NodeContext, x: Expr, pads: Sequence[Size], value: Operand = 0) -> Expr:
        last_first = list(zip(pads[::2], pads[1::2], strict=True))
        axis_pads = [*[(0, 0)] * (x.ndim - len(last_first)), *last_first[::-1]]
        return movement.pad(x, axis_pads, mode, cast_operand(value, x.dtype))

    return convert


def _convert_col2im(context: NodeContext, x: Expr, *geometry: Sequence[int]) -> Expr:
    block, dilations, padding, strides = (expand_per_axis(values, 2) for values in geometry[1:])
    image = context.shape[-2:]
    columns = x if x.ndim == 3 else movement.unsqueeze(x, [0])
    y = col2im.fold_blocks(columns, image, block, dilations, [(p, p) for p in padding], strides)
    return ops.reshape(y, context.shape)


def _convert_slice_scatter(
    context: NodeContext,
    x: Expr,
    src: Expr,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Expr:
    before, src = ops.slice_axis(x, dim, 0, start or 0), ops.cast(src, x.dtype)
    first, count = before.shape[dim], src.shape[dim]
    if step != 1:
        positions = ops.add(make_window_table(count, step, 1), ops.size_tensor(first))
        indices = ops.broadcast_to(make_axis_constant(positions, dim, x.ndim), src.shape)
        return ops.scatter_elements(x, indices, src, dim)
    if is_variable_view(x):
        return write_block(x, src, replace_item([0] * x.ndim, normalize_axis(dim, x.ndim), first))
    return _convert_cat(context, [before, src, ops.slice_axis(x, dim, first + count, None)], dim)


def _convert_select_scatter(
    context: NodeContext, x: Expr, src: Expr, dim: int, index: Size
) -> Expr:
    axis = normalize_axis(dim, x.ndim)
    block = movement.unsqueeze(ops.cast(src, x.dtype), [axis])
    position = index + x.shape[axis] * sizes.minimum(sizes.maximum(-index, 0), 1)
    if is_variable_view(x):
        return write_block(x, block, replace_item([0] * x.ndim, axis, position))
    return ops.where(ops.equal(iota(x, axis), position), block, x)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy", "_to_copy"), _convert_identity),
    **dict.fromkeys(("view.default", "unsqueeze"), _convert_reshape),
    **{f"reflection_pad{rank}d": _make_pad_converter("reflect") for rank in "123"},
    **{f"replication_pad{rank}d": _make_pad_converter("edge") for rank in "123"},
    "arange.start_step": _convert_arange,
    "as_strided": _convert_as_strided,
    "as_strided_scatter": _convert_as_strided_scatter,
    "cat": _convert_cat,
    "col2im": _convert_col2im,
    "constant_pad_nd": _make_pad_converter("constant"),
    "copy": lambda context, x, source, non_blocking=False: _broadcast_to_result(context, source),
    "diagonal": _convert_diagonal,
    "diagonal_scatter": _convert_diagonal_scatter,
    "empty": lambda context, size: _broadcast_to_result(context),
    "empty_permuted": lambda context, size, order: _broadcast_to_result(context),
    "empty_strided": lambda context, size, stride: _broadcast_to_result(context),
    "expand": lambda context, x, size, implicit=False: _broadcast_to_result(context, x),
    "fill": lambda context, x, value: _broadcast_to_result(context, value),
    "flip": lambda context, x, dims: movement.flip(x, dims),
    "full": lambda context, size, value: _broadcast_to_result(context, value),
    "full_like": lambda context, x, value: _broadcast_to_result(context, value),
    "permute": lambda context, x, dims: ops.transpose(x, dims),
    "repeat": _convert_repeat,
    "roll": _convert_roll,
    "scalar_tensor": _broadcast_to_result,
    "select.int": lambda context, x, dim, index: movement.take(x, to_scalar(index), dim),
    "select_scatter": _convert_select_scatter,
    "slice.Tensor": _convert_slice,
    "slice_scatter": _convert_slice_scatter,
    "split_with_sizes": lambda context, x, lengths, dim=0: shapes.split(x, lengths, dim),
    "squeeze": _convert_squeeze,
    "unfold": _convert_unfold,
    "view.dtype": lambda context, x, dtype: ops.bitcast(x, context.dtype),
}

"""Gathers and scatters, by tensors of indices or by masks."""

from collections.abc import Sequence

from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.data_dependent.selection import find_true_positions
from relay_like.frontend.decompose.data_dependent.slice_updates import (
    find_start,
    is_variable_view,
    write_block,
)
from relay_like.frontend.decompose.values import full, select_option
from relay_like.frontend.pytorch.converter import Converter, NodeContext, Operand, cast_operand
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.expr import Expr
from relay_like.ops.axes import broadcast_shape
from tir import Size
from tir.ir.layout import apply_permutation, invert_permutation

Indices = Sequence[Expr | None]


def invalidate_negative_indices(index: Expr, extent: Size) -> Expr:
    """Replace negative values of `index` with the out-of-range value `extent`.

    In torch, only subscripts accept negative indices.
    """
    return ops.where(ops.less(index, 0), cast_operand(extent, index.dtype), index)


def _convert_index_select(context: NodeContext, x: Expr, dim: int, index: Expr) -> Expr:
    return ops.reshape(
        movement.take(x, invalidate_negative_indices(index, x.shape[dim]), dim), context.shape
    )


def _convert_gather(
    context: NodeContext, x: Expr, dim: int, index: Expr, sparse_grad: bool = False
) -> Expr:
    return ops.gather_elements(x, invalidate_negative_indices(index, x.shape[dim]), dim)


def _convert_scatter(
    context: NodeContext, x: Expr, dim: int, index: Expr, src: Operand, combine: str = "none"
) -> Expr:
    updates = cast_operand(src, x.dtype)
    updates = ops.strided_slice(updates, [0] * updates.ndim, index.shape[: updates.ndim])
    positions = invalidate_negative_indices(index, x.shape[dim])
    return ops.scatter_elements(x, positions, ops.broadcast_to(updates, index.shape), dim, combine)


def _convert_scatter_reduce(
    context: NodeContext,
    x: Expr,
    dim: int,
    index: Expr,
    src: Expr,
    reduce: str,
    include_self: bool = True,
) -> Expr:
    names = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
    combine = select_option(names, reduce, "reduction")
    if not include_self:  # Any update is a valid initial value for a maximum or minimum.
        x = _convert_scatter(context, x, dim, index, {"add": 0, "mul": 1}.get(combine, src))
    y = _convert_scatter(context, x, dim, index, src, combine)
    if reduce != "mean":
        return y
    counts = _convert_scatter(
        context, full(x.shape, int(include_self), x.dtype), dim, index, 1, "add"
    )
    counts = ops.maximum(counts, 1)
    return ops.divide(y if "float" in y.dtype else ops.subtract(y, ops.mod(y, counts)), counts)


def _resolve_masks(x: Expr, indices: Indices) -> tuple[Expr, Indices]:
    """Replace each mask in `indices` by its true positions, and merge its axes of `x`."""
    resolved: list[Expr | None] = []
    for index in indices:
        if index is not None and index.dtype in ("bool", "uint8"):
            leading, trailing = x.shape[: len(resolved)], x.shape[len(resolved) :]
            check_equal_extents(trailing[: index.ndim], index.shape, "a mask must match its axes")
            x = ops.reshape(x, (*leading, index.size, *trailing[index.ndim :]))
            index = find_true_positions(index)
        resolved.append(index)
    return x, resolved


def _normalize_subscripts(x: Expr, indices: Indices) -> tuple[list[int], Expr, int]:
    """Return the axis order, the stacked `indices` and their destination axis in the result.

    The order lists the indexed axes of `x` first. The destination follows numpy's indexing rules.
    """
    axis_indices = {axis: index for axis, index in enumerate(indices) if index is not None}
    shape = broadcast_shape(*(index.shape for index in axis_indices.values()))
    stacked = [ops.broadcast_to(ops.cast(index, "int64"), shape) for index in axis_indices.values()]
    order = [*axis_indices, *(axis for axis in range(x.ndim) if axis not in axis_indices)]
    is_adjacent = max(axis_indices) - min(axis_indices) + 1 == len(axis_indices)
    return order, movement.stack(stacked, -1), min(axis_indices) if is_adjacent else 0


def _compute_index_permutation(rank: int, indexed_count: int, destination_axis: int) -> list[int]:
    """Return the permutation that moves the first `indexed_count` axes to `destination_axis`."""
    return [
        *range(indexed_count, indexed_count + destination_axis),
        *range(indexed_count),
        *range(indexed_count + destination_axis, rank),
    ]


def _convert_index(context: NodeContext, x: Expr, indices: Indices) -> Expr:
    x, indices = _resolve_masks(x, indices)
    order, positions, destination_axis = _normalize_subscripts(x, indices)
    if positions.shape[-1] == 1:
        return movement.take(x, movement.squeeze(positions, [-1]), destination_axis)
    y = ops.gather_nd(ops.transpose(x, order), positions)
    return ops.transpose(
        y, _compute_index_permutation(y.ndim, positions.ndim - 1, destination_axis)
    )


def _find_block(x: Expr, indices: Indices) -> tuple[list[Size], list[Size]] | None:
    """Return the starts and the shape of the block of `x` that `indices` select, if it is one."""
    if sum(index is not None and index.size != 1 for index in indices) > 1:
        return None
    starts: list[Size] = [0] * x.ndim
    shape = list(x.shape)
    for axis, index in enumerate(indices):
        if index is not None:
            if (start := find_start(index, x.shape[axis])) is None:
                return None
            starts[axis], shape[axis] = start, index.size
    return starts, shape


def _convert_index_put(
    context: NodeContext, x: Expr, indices: Indices, values: Expr, accumulate: bool = False
) -> Expr:
    *leading_indices, mask = indices
    if mask is not None and mask.dtype == "bool" and not any(leading_indices) and values.size == 1:
        selected = ops.reshape(
            mask, mask.shape + (1,) * (x.ndim - len(leading_indices) - mask.ndim)
        )
        value = ops.reshape(ops.cast(values, x.dtype), ())
        return ops.where(selected, ops.add(x, value) if accumulate else value, x)
    result_shape = x.shape
    x, indices = _resolve_masks(x, indices)
    order, positions, destination_axis = _normalize_subscripts(x, indices)
    transposed = ops.transpose(x, order)
    indexed_count = sum(index is not None for index in indices)
    shape = positions.shape[:-1] + transposed.shape[indexed_count:]
    permutation = _compute_index_permutation(len(shape), positions.ndim - 1, destination_axis)
    values = movement.squeeze(ops.cast(values, x.dtype), range(values.ndim - len(shape)))
    updates = ops.broadcast_to(values, apply_permutation(shape, permutation))
    updates = ops.transpose(updates, invert_permutation(permutation))
    if not accumulate and is_variable_view(x) and (block := _find_block(x, indices)):
        starts, block_shape = block
        updates = ops.reshape(updates, apply_permutation(block_shape, order))
        updated = write_block(x, ops.transpose(updates, invert_permutation(order)), starts)
        return ops.reshape(updated, result_shape)
    y = ops.scatter_nd(transposed, positions, updates, "add" if accumulate else "none")
    return ops.reshape(ops.transpose(y, invert_permutation(order)), result_shape)


def _convert_masked_scatter(context: NodeContext, x: Expr, mask: Expr, source: Expr) -> Expr:
    selected = ops.reshape(ops.broadcast_to(mask, context.shape), [-1])
    positions = ops.maximum(ops.subtract(ops.cumsum(ops.cast(selected, "int64"), 0), 1), 0)
    return ops.where(
        mask, ops.reshape(ops.take(ops.reshape(source, [-1]), positions), context.shape), x
    )


CONVERTERS: dict[str, Converter] = {
    "embedding": lambda context, table, index, *_: _convert_index_select(context, table, 0, index),
    "gather": _convert_gather,
    "index.Tensor": _convert_index,
    "index_put": _convert_index_put,
    "index_select": _convert_index_select,
    "masked_scatter": _convert_masked_scatter,
    "scatter.src": _convert_scatter,
    "scatter.value": _convert_scatter,
    "scatter_add": lambda context, x, dim, index, src: _convert_scatter(
        context, x, dim, index, src, "add"
    ),
    "scatter_reduce.two": _convert_scatter_reduce,
}

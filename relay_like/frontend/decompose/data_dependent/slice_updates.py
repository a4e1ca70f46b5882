"""Recognize writes of one block, which `ops.update_slice` can do in place."""

from collections.abc import Sequence

import numpy as np

from relay_like import ops
from relay_like.frontend.decompose.data_dependent.extents import fold_element
from relay_like.frontend.decompose.data_dependent.scope import memoize_size
from relay_like.interpreter import fold
from relay_like.ir.expr import Expr, Var, const
from relay_like.ops.control.run_time_sizes import UpdateSlice
from relay_like.ops.generators import Arange
from relay_like.ops.views import Reshape, Slice
from relay_like.patterns import is_function, match_op, split_views
from tir import Size, sizes


def is_variable_view(x: Expr) -> bool:
    """Return whether `x` is a view of an input or a state, possibly after slice updates."""
    base = split_views(x)[0]
    while match_op(base, UpdateSlice):
        base = split_views(base.args[0])[0]
    return isinstance(base, Var)


def _skip_reshapes(x: Expr) -> Expr:
    while match_op(x, Reshape):
        x = x.args[0]
    return x


def _find_first_index(indices: Expr) -> Expr | None:
    """Return the first of `indices`, if they are consecutive for any input."""
    indices = _skip_reshapes(indices)
    if indices.size == 1:
        return ops.cast(ops.reshape(indices, ()), "int64")
    if match_op(indices, Arange):
        return const(0, "int64")
    if (values := fold(indices)) is not None:
        is_consecutive = values.size and (np.diff(values.ravel().astype("int64")) == 1).all()
        return const(values.flat[0], "int64") if is_consecutive else None
    if is_function(indices, "add") and any(arg.size == 1 for arg in indices.args):
        first, second = map(_find_first_index, indices.args)
        return first and second and ops.add(first, second)
    return None


def find_start(indices: Expr, extent: Size) -> Size | None:
    """Return where consecutive `indices` start in an axis of `extent`, or None for other indices.

    A negative start counts from the end of the axis.
    """
    if (first := _find_first_index(indices)) is None:
        return None
    start = fold_element(first)
    if isinstance(start, Expr):
        limit, description = sizes.get_max(extent), "the index of a slice update"
        wrapped = ops.where(ops.less(start, 0), ops.add(start, extent), start)
        return memoize_size(wrapped, lambda: ops.define_size(wrapped, 0, limit, description, 0))
    if sizes.get_min(start) >= 0:
        return start
    return start + extent if sizes.get_max(start + indices.size) <= 0 else None


def write_block(x: Expr, block: Expr, starts: Sequence[Size]) -> Expr:
    """Return `ops.update_slice(x, block, starts)`.

    A write through a view of `x` arrives as an update of that view, and then of `x` with the whole
    view. They become one update.
    """
    if block.shape == x.shape and not any(starts):
        return block
    inner = _skip_reshapes(block)
    if not (update := match_op(inner, UpdateSlice)):
        return ops.update_slice(x, block, starts)
    view, part = _skip_reshapes(inner.args[0]), inner.args[1]
    selection = Slice(tuple(starts), (1,) * x.ndim, block.shape)
    axes, inner_axes = ([k for k, n in enumerate(y.shape) if n != 1] for y in (block, inner))
    if (
        match_op(view, Slice) != selection
        or view.args[0] is not x
        or [block.shape[k] for k in axes] != [inner.shape[k] for k in inner_axes]
        or any(part.shape[k] != 1 for k in range(part.ndim) if k not in inner_axes)
    ):
        return ops.update_slice(x, block, starts)
    offsets, shape = list(starts), list(block.shape)
    for axis, inner_axis in zip(axes, inner_axes, strict=True):
        offsets[axis] += update.starts[inner_axis]
        shape[axis] = part.shape[inner_axis]
    return ops.update_slice(x, ops.reshape(part, shape), offsets)

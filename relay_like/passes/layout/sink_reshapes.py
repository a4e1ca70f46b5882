"""Sink reshapes past their consumers, so that the consumers can fuse with the producers."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from relay_like.ir.expr import Call, Constant, Expr, Module
from relay_like.ops.block_quantized import BlockMatmul
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.nn import Matmul
from relay_like.ops.reductions import LayerNorm, LogSoftmax, Reduce, Softmax
from relay_like.ops.views import Reshape, Transpose
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import make_reshape, match_op, predict_layout, split_views, strip_reshape
from tir import Size, sizes
from tir.ir.layout import Layout, Shape, iter_reshape_groups

MAX_TILED_ELEMENTS = 1 << 14


def sink_reshapes(mod: Module) -> Module:
    """Return `mod` with reshapes moved after element-wise calls, matmuls and reductions."""
    return rewrite_graph(
        mod,
        _merge_reshapes,
        _sink_past_pointwise,
        _sink_past_matmul,
        _sink_past_reduction,
        _reduce_unmerged_axes,
    )


def _merge_reshapes(call: Call, context: RewriteContext) -> Expr | None:
    if isinstance(call.op, Reshape) and match_op(call.args[0], Reshape):
        return make_reshape(call.args[0], call.shape)
    return None


def _sink_past_pointwise(call: Call, context: RewriteContext) -> Expr | None:
    if not isinstance(call.op, Pointwise) or call.size == 0:
        return None
    full_size_args = [arg for arg in call.args if arg.size == call.size and isinstance(arg, Call)]
    computed = [arg for arg in full_size_args if _is_kernel_result(strip_reshape(arg))]
    if not computed:
        return None
    # An operand with other consumers is a residual. Prefer the single-use one, which can fuse.
    dominant = max(
        computed,
        key=lambda arg: context.has_single_use(arg) and context.has_single_use(strip_reshape(arg)),
    )
    shape = strip_reshape(dominant).shape
    if shape == call.shape:
        return None
    operands = [_reshape_operand(arg, call.shape, shape) for arg in call.args]
    reshaped = [operand for operand in operands if operand is not None]
    return make_reshape(call.op(*reshaped), call.shape) if len(reshaped) == len(operands) else None


def _is_kernel_result(node: Expr) -> bool:
    """Return whether `node` is a kernel's entire result, possibly reshaped or transposed."""
    base, views = split_views(node)
    return isinstance(base, Call) and all(isinstance(op, Reshape | Transpose) for op in views)


def _reshape_operand(arg: Expr, old_shape: Shape, new_shape: Shape) -> Expr | None:
    """Return a view of `arg` that broadcasts to `new_shape` as `arg` does to `old_shape`.

    Return None if that requires a copy.
    """
    if arg.size == 1:
        return make_reshape(arg, ())
    if isinstance(arg, Constant):
        arg = _tile_constant(arg, old_shape, new_shape)
    layout = Layout.dense(arg.shape).broadcast(old_shape).reshape(new_shape)
    if layout is None:
        return None
    shape = tuple(n if stride else 1 for n, stride in zip(new_shape, layout.strides, strict=True))
    return make_reshape(arg, shape) if _is_zero_copy_reshape(arg, shape) else None


def _tile_constant(constant: Constant, old_shape: Shape, new_shape: Shape) -> Constant:
    """Tile a small `constant` so that it varies along all or none of each group of merged axes."""
    shape: list[Size] = [*(1,) * (len(old_shape) - constant.ndim), *constant.shape]
    for axes, _ in iter_reshape_groups(old_shape, new_shape):
        if any(shape[axis] != 1 for axis in axes):
            for axis in axes:
                shape[axis] = old_shape[axis]
    size = sizes.compute_product(shape)
    if not (isinstance(size, int) and constant.size < size <= MAX_TILED_ELEMENTS):
        return constant
    return Constant(np.broadcast_to(constant.value, sizes.to_static_shape(shape, "a constant")))


def _is_zero_copy_reshape(node: Expr, shape: Shape) -> bool:
    if node.size != sizes.compute_product(shape):
        return False
    return predict_layout(strip_reshape(node)).reshape(shape) is not None or (
        predict_layout(node).reshape(shape) is not None
    )


def _sink_past_matmul(call: Call, context: RewriteContext) -> Expr | None:
    """Remove the flattening of leading axes that exporters insert around a matmul.

    Flattening a strided operand would require a copy.
    """
    if not isinstance(call.op, Matmul | BlockMatmul):
        return None
    a, b, *_ = call.args
    if isinstance(call.op, BlockMatmul) or (b.ndim == 2 and isinstance(b, Constant)):
        source = strip_reshape(a)
        if source.ndim > a.ndim and source.shape[-1] == a.shape[-1]:
            return make_reshape(call.op(source, *call.args[1:]), call.shape)
    elif a.shape[:-2] == b.shape[:-2]:
        for arg in call.args:
            source = strip_reshape(arg)
            if source.ndim > arg.ndim and source.shape[-2:] == arg.shape[-2:]:
                shapes = [source.shape[:-2] + operand.shape[-2:] for operand in call.args]
                if all(map(_is_zero_copy_reshape, call.args, shapes, strict=True)):
                    return make_reshape(
                        call.op(*map(make_reshape, call.args, shapes, strict=True)), call.shape
                    )
    return None


def _sink_past_reduction(call: Call, context: RewriteContext) -> Expr | None:
    """Move a reshape after the reduction `call`, if it preserves the reduced axes."""
    op = call.op
    if not (
        isinstance(op, Softmax | LogSoftmax | LayerNorm | Reduce)
        and match_op(call.args[0], Reshape)
    ):
        return None
    x, source = call.args[0], strip_reshape(call.args[0])
    groups = iter_reshape_groups(source.shape, x.shape) if x.size else ()
    source_axis_map = {
        new_axes[0]: old_axes[0]
        for old_axes, new_axes in groups
        if len(old_axes) == len(new_axes) == 1
    }
    axes = (op.axis,) if isinstance(op, Softmax | LogSoftmax) else op.axes
    if not (axes and source_axis_map.keys() >= set(axes) and _is_kernel_result(source)):
        return None
    source_axes = tuple(source_axis_map[axis] for axis in axes)
    op = (
        replace(op, axis=source_axes[0])
        if isinstance(op, Softmax | LogSoftmax)
        else replace(op, axes=source_axes)
    )
    return make_reshape(op(source), call.shape)


def _reduce_unmerged_axes(call: Call, context: RewriteContext) -> Expr | None:
    """Reduce over several axes instead of merging them, which needs a copy in most layouts."""
    if not (isinstance(call.op, LayerNorm | Reduce) and match_op(call.args[0], Reshape)):
        return None
    x = call.args[0]
    source = x.args[0]
    if x.size in (0, 1) or all(
        len(old_axes) == 1 for old_axes, _ in iter_reshape_groups(source.shape, x.shape)
    ):
        return None
    # Split the flat index at every axis boundary of either shape.
    source_products, products = (
        [sizes.compute_product(shape[:k]) for k in range(len(shape) + 1)]
        for shape in (source.shape, x.shape)
    )
    boundaries = sorted(dict.fromkeys(source_products + products), key=sizes.get_max)
    quotients = [sizes.divide_exactly(later, earlier) for earlier, later in pairwise(boundaries)]
    refined_shape = tuple(quotient for quotient in quotients if quotient is not None)
    if len(refined_shape) < len(quotients):
        return None
    axes = tuple(
        k
        for axis in call.op.axes
        for k in range(boundaries.index(products[axis]), boundaries.index(products[axis + 1]))
    )
    if len(axes) <= len(call.op.axes):
        return None
    return make_reshape(
        replace(call.op, axes=axes)(make_reshape(source, refined_shape)), call.shape
    )

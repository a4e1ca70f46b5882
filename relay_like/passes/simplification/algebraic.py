"""Local rewrite rules that remove calls or reduce their cost. Results change only by rounding."""

from dataclasses import replace

from relay_like import ops
from relay_like.ir.expr import Call, Constant, Expr, Module, const, replace_args
from relay_like.ops.elementwise import Cast, Pointwise
from relay_like.ops.generators import Arange, SizeTensor, is_representable
from relay_like.ops.movement import Concat, Take
from relay_like.ops.nn import Matmul, Pool
from relay_like.ops.reductions import Reduce
from relay_like.ops.views import BroadcastTo, Reshape, Slice, Transpose, View
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.passes.simplification.affine_indices import convert_affine_take_to_view
from relay_like.passes.simplification.indexing import INDEXING_RULES
from relay_like.patterns import (
    MAX_VIEW_DEPTH,
    apply_views,
    convert_take_to_view,
    get_scalar_value,
    get_sole_variable_operand,
    is_function,
    make_reshape,
    make_transpose,
    match_constant_operand,
    match_op,
    split_views,
)
from tir.ir.dtypes import FLOATS, INTEGERS

MAX_FOLDED_TABLE_SIZE = 1 << 19  # Limits the elements that one folded call adds to the weights.


def simplify_graph(mod: Module) -> Module:
    """Return `mod` with views merged, identities removed and operator strength reduced."""
    return rewrite_graph(
        mod,
        _merge_views,
        _drop_empty_operands,
        _convert_take_to_slice,
        _fold_size_cast,
        _convert_pool_to_reduction,
        _drop_identity,
        _sink_broadcast,
        _fold_into_sliced_table,
        _reduce_strength,
        _sink_scale_past_matmul,
        *INDEXING_RULES,
    )


def _merge_views(call: Call, context: RewriteContext) -> Expr | None:
    match call.op:
        case Reshape(shape) if match_op(call.args[0], Reshape):
            return ops.reshape(call.args[0].args[0], shape)
        case Reshape(shape) if shape == call.args[0].shape:
            return call.args[0]
        case Transpose(perm):
            merged = make_transpose(call.args[0], perm)
            if not (op := match_op(merged, Transpose)):
                return merged
            x = merged.args[0]
            non_unit_axes = [axis for axis in op.perm if x.shape[axis] != 1]
            if non_unit_axes == sorted(non_unit_axes):
                return make_reshape(x, call.shape)
            return None if x is call.args[0] else merged
        case Slice(starts, steps, shape) if inner := match_op(call.args[0], Slice):
            offsets = zip(inner.starts, inner.steps, starts, strict=True)
            return Slice(
                tuple(first + step * start for first, step, start in offsets),
                tuple(a * b for a, b in zip(inner.steps, steps, strict=True)),
                shape,
            )(call.args[0].args[0])
    return None


def _drop_empty_operands(call: Call, context: RewriteContext) -> Expr | None:
    if isinstance(call.op, Concat) and call.size and not all(arg.size for arg in call.args):
        return ops.concat([arg for arg in call.args if arg.size], call.op.axis)
    return None


def _convert_take_to_slice(call: Call, context: RewriteContext) -> Expr | None:
    """Convert a `Take` with evenly spaced indices to a view."""
    if not (isinstance(call.op, Take) and call.size):
        return None
    (x, indices), axis = call.args, call.op.axis
    if not isinstance(indices, Constant):
        return convert_affine_take_to_view(x, indices, axis)
    sliced = convert_take_to_view(x, indices.value, axis)
    return None if sliced is None else make_reshape(sliced, call.shape)


def _fold_size_cast(call: Call, context: RewriteContext) -> Expr | None:
    """Generate integer sizes or an integer `Arange` directly in the dtype they are cast to."""
    if not (isinstance(call.op, Cast) and call.args[0].dtype in INTEGERS and call.dtype != "bool"):
        return None
    op = match_op(call.args[0], SizeTensor) or match_op(call.args[0], Arange)
    if op is None:
        return None
    values = op.values if isinstance(op, SizeTensor) else (op.count,)
    fits = all(is_representable(value, call.dtype) for value in values)
    return replace(op, dtype=call.dtype)() if fits else None


def _convert_pool_to_reduction(call: Call, context: RewriteContext) -> Expr | None:
    op = call.op
    if isinstance(op, Pool) and not any(map(any, op.pads)) and set(op.dilations) == {1}:
        axes = range(1, call.ndim - 1) if op.channels_last else range(2, call.ndim)
        if op.window == tuple(call.args[0].shape[axis] for axis in axes):
            return Reduce(op.combine, tuple(axes))(call.args[0])
    return None


def _drop_identity(call: Call, context: RewriteContext) -> Expr | None:
    if isinstance(call.op, Reduce) and call.shape == call.args[0].shape:
        return call.args[0]
    for function, identity in (("mul", 1), ("div", 1), ("pow", 1), ("add", 0), ("sub", 0)):
        if (matched := match_constant_operand(call, function)) and get_scalar_value(
            matched[1]
        ) == identity:
            x = matched[0]
            # Adding 0.0 converts -0.0 to 0.0, which changes the result of 1 / x.
            if identity or x.dtype not in FLOATS:
                return x
    return None


def _sink_broadcast(call: Call, context: RewriteContext) -> Expr | None:
    """Move explicit broadcasts after the element-wise `call`, so it computes fewer elements."""
    if not (isinstance(call.op, Pointwise) and any(match_op(a, BroadcastTo) for a in call.args)):
        return None
    unbroadcast = call.op(
        *(arg.args[0] if match_op(arg, BroadcastTo) else arg for arg in call.args)
    )
    return ops.broadcast_to(unbroadcast, call.shape)


def _fold_into_sliced_table(call: Call, context: RewriteContext) -> Expr | None:
    """Apply the element-wise `call` to a whole constant, instead of to a run-time slice of it."""
    if (x := get_sole_variable_operand(call)) is None or x.is_constant or x.shape != call.shape:
        return None
    table, views = split_views(x)
    if not (isinstance(table, Constant) and table.size <= MAX_FOLDED_TABLE_SIZE):
        return None
    if any(arg is not x and arg.size != 1 for arg in call.args):
        return None
    operands = (table if arg is x else make_reshape(arg, ()) for arg in call.args)
    return apply_views(call.op(*operands), views)


def _reduce_strength(call: Call, context: RewriteContext) -> Expr | None:
    if call.dtype not in FLOATS:
        return None
    if matched := match_constant_operand(call, "sub"):
        return ops.add(matched[0], ops.negative(matched[1]))
    if (matched := match_constant_operand(call, "pow")) and (
        exponent := get_scalar_value(matched[1])
    ) in (2, 3):
        square = ops.multiply(matched[0], matched[0])
        return square if exponent == 2 else ops.multiply(square, matched[0])
    # Multiplying by the reciprocal rounds differently, so do it only before a smooth function.
    if is_function(call, "erf", "tanh") and (
        matched := match_constant_operand(call.args[0], "div")
    ):
        divisor = get_scalar_value(matched[1])
        if (
            divisor is not None
            and 1e-3 < abs(divisor) < 1e3
            and context.has_single_use(call.args[0])
        ):
            return call.op(ops.multiply(matched[0], 1 / divisor))
    return None


def _sink_scale_past_matmul(call: Call, context: RewriteContext) -> Expr | None:
    """Rewrite (q * s) @ k as (q @ k) * s, so that the scale fuses into the epilogue."""
    if not isinstance(call.op, Matmul) or call.dtype != "float32":
        return None
    operands, scale = [], 1.0
    for arg in call.args:
        views: list[View] = []
        base = arg
        while (
            context.has_single_use(base)
            and (view := match_op(base, View))
            and len(views) < MAX_VIEW_DEPTH
        ):
            views.append(view)
            base = base.args[0]
        for function, power in (("mul", 1), ("div", -1)):
            matched = match_constant_operand(base, function)
            factor = matched and get_scalar_value(matched[1])
            if matched and factor and 1e-4 < abs(factor) < 1e4 and context.has_single_use(base):
                arg, scale = apply_views(matched[0], reversed(views)), scale * factor**power
        operands.append(arg)
    matmul = replace_args(call, operands)
    return None if matmul is call else ops.multiply(matmul, const(scale, call.dtype))

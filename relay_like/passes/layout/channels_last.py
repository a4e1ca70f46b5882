"""Sink transposes toward the outputs until they cancel.

`legalize_anchors` inserts a transpose on each side of every convolution and pool. After this pass,
the operators between them are channels-last too, and a tensor's axes are in memory order.
"""

from dataclasses import replace

from relay_like import ops
from relay_like.ir.expr import Call, Expr, Module, Var
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.movement import Concat, Pad, Take
from relay_like.ops.reductions import LayerNorm, LogSoftmax, PrefixScan, Reduce, Softmax
from relay_like.ops.views import BroadcastTo, Reshape, Slice, Transpose
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import expand_to_rank, make_reshape, make_transpose, match_op, split_views
from tir import sizes
from tir.ir.layout import Shape, apply_permutation, invert_permutation, iter_reshape_groups


def propagate_channels_last(mod: Module) -> Module:
    """Return `mod` with transposes sunk past their consumers, and adjacent transposes merged."""
    states = {state.var for state in mod.main.states}

    def sink_unless_appending(call: Call, context: RewriteContext) -> Expr | None:
        """Keep a state's axis order, so that a concat appends to it in place."""
        is_append = isinstance(call.op, Concat) and call.args[0] in states
        return None if is_append else _sink_past_multi_input_op(call, context)

    return rewrite_graph(mod, sink_unless_appending, _sink_past_single_input_op)


def _sink_past_multi_input_op(call: Call, context: RewriteContext) -> Expr | None:
    if not isinstance(call.op, Pointwise | Concat):
        return None

    def get_priority(arg: Expr) -> tuple[bool, int, bool, bool]:
        """Return the priority of `arg` when selecting the operand that determines the axis order.

        The largest operand ranks first, then a single-use result before a residual or an input.
        """
        base = split_views(arg)[0]
        is_computed = not isinstance(base, Var)
        is_transposed = match_op(arg, Transpose) is not None
        if isinstance(call.op, Concat):
            return not base.is_constant, is_computed, is_transposed, True
        return (
            not base.is_constant,
            sizes.get_max(arg.size),
            is_computed and context.has_single_use(arg),
            is_transposed,
        )

    dominant = max(call.args, key=get_priority)
    outer = match_op(dominant, Transpose)
    if outer is None or dominant.ndim != call.ndim:
        return None
    inverse = invert_permutation(outer.perm)
    operands = [
        make_reshape(arg, ())
        if arg.size == 1 and arg is not dominant and isinstance(call.op, Pointwise)
        else make_transpose(expand_to_rank(arg, call.ndim), inverse)
        for arg in call.args
    ]
    op = Concat(outer.perm[call.op.axis]) if isinstance(call.op, Concat) else call.op
    return outer(op(*operands))


def _sink_past_single_input_op(call: Call, context: RewriteContext) -> Expr | None:
    if not (call.args and call.size and (outer := match_op(call.args[0], Transpose))):
        return None
    x, perm, op = call.args[0].args[0], outer.perm, call.op
    inverse = invert_permutation(perm)
    match op:
        case Transpose():
            return make_transpose(call.args[0], op.perm)
        case Reshape():
            return _sink_past_reshape(call.args[0], perm, op.shape)
        case Slice():
            starts, shape = (apply_permutation(v, inverse) for v in (op.starts, op.shape))
            return outer(Slice(starts, apply_permutation(op.steps, inverse), shape)(x))
        case BroadcastTo() if call.ndim == x.ndim:
            return outer(BroadcastTo(apply_permutation(op.shape, inverse))(x))
        case Pad():
            return outer(replace(op, pads=tuple(op.pads[axis] for axis in inverse))(x))
        case Reduce() | LayerNorm():
            return outer(replace(op, axes=tuple(sorted(apply_permutation(perm, op.axes))))(x))
        case Softmax() | LogSoftmax() | PrefixScan():
            return outer(replace(op, axis=perm[op.axis])(x))
        case Take():
            take_axis, index_rank = perm[op.axis], call.args[1].ndim
            order = [axis if axis < take_axis else axis + index_rank - 1 for axis in perm]
            order[op.axis : op.axis + 1] = range(take_axis, take_axis + index_rank)
            return ops.transpose(Take(take_axis)(x, call.args[1]), order)
    return None


def _sink_past_reshape(x: Expr, perm: tuple[int, ...], shape: Shape) -> Expr | None:
    """Reshape the transpose `x` to `shape` by reshaping its operand and then transposing.

    Each group of axes that the reshape merges or splits stays in memory order, given by `perm`.
    """
    groups = sorted(
        iter_reshape_groups(x.shape, shape),
        key=lambda group: min(apply_permutation(perm, group[0])),
    )
    inner = [perm[axis] for old, _ in groups for axis in old]
    grouped_axes = [axis for old, _ in groups for axis in sorted(apply_permutation(perm, old))]
    if grouped_axes != sorted(inner) and len(shape) < 4:
        return None  # A copy is required either way, and only images benefit from reordering.
    order = [axis for _, new in groups for axis in new]
    if order == sorted(order):
        order = list(range(len(shape)))
    for axis in reversed([axis for axis in range(len(shape)) if axis not in order]):
        # Insert unit axes as in NHWC: the batch axis first, the others before the channel axis.
        before = order.index(axis + 1) if axis + 1 in order else len(order) - 1
        order.insert(before if axis else 0, axis)
    source = x.args[0]
    if inner != sorted(inner):
        unit_axes = [axis for axis in range(x.ndim) if axis not in inner]
        source = ops.transpose(source, unit_axes + inner)
    return ops.transpose(
        make_reshape(source, apply_permutation(shape, order)), invert_permutation(order)
    )

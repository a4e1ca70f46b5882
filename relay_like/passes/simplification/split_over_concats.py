"""Distribute element-wise calls over a concat's operands, so that they fuse into the producers."""

from relay_like import ops
from relay_like.ir.expr import Call, Expr, Module
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.movement import Concat
from relay_like.ops.nn import Matmul, Windowed
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import get_sole_variable_operand, match_op, strip_reshape
from tir import Size

MAX_OPERAND_COUNT = 8


def split_over_concats(mod: Module) -> Module:
    """Return `mod` with element-wise calls moved before the single-use concats that they read."""
    return rewrite_graph(mod, _split_over_concat)


def _split_over_concat(call: Call, context: RewriteContext) -> Expr | None:
    if (concatenated := get_sole_variable_operand(call)) is None:
        return None
    concat = match_op(concatenated, Concat)
    if not (concat and concatenated.shape == call.shape and context.has_single_use(concatenated)):
        return None
    if len(concatenated.args) > MAX_OPERAND_COUNT or not all(
        _can_fuse_into_producer(part, context) for part in concatenated.args
    ):
        return None
    axis, results = concat.axis - call.ndim, []
    start: Size = 0
    for part in concatenated.args:
        stop = start + part.shape[axis]
        operands = [
            part if x is concatenated else _slice_constant(x, axis, start, stop) for x in call.args
        ]
        results.append(call.op(*operands))
        start = stop
    return concat(*results)


def _can_fuse_into_producer(part: Expr, context: RewriteContext) -> bool:
    producer = strip_reshape(part)
    is_fusible = (
        match_op(producer, Pointwise) or match_op(producer, Windowed) or match_op(producer, Matmul)
    )
    return part.is_constant or bool(
        is_fusible and context.has_single_use(part) and context.has_single_use(producer)
    )


def _slice_constant(constant: Expr, axis: int, start: Size, stop: Size) -> Expr:
    varies = constant.ndim >= -axis and constant.shape[axis] != 1
    return ops.slice_axis(constant, axis, start, stop) if varies else constant

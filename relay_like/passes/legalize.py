"""Convert anchors to the layout and dtypes that workloads require. This pass is mandatory."""

from dataclasses import replace

from relay_like import ops
from relay_like.ir.expr import Call, Constant, Expr, Module
from relay_like.ops.elementwise import promote_float16
from relay_like.ops.nn import Matmul, Windowed
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import fold_if_constant, make_transpose
from tir.ir.dtypes import HALF_FLOATS
from tir.ir.layout import invert_permutation


def legalize_anchors(mod: Module) -> Module:
    """Return `mod` with channels-last convolutions and pools, and 16-bit anchors in float32."""
    weights: dict[
        tuple[Expr, tuple[int, ...]], Expr
    ] = {}  # Unrolled loop iterations share their weights.

    def legalize_operand(x: Expr, perm: tuple[int, ...]) -> Expr:
        """Transpose `x` by `perm`, and promote 16-bit floats, too imprecise to accumulate in."""
        result = make_transpose(promote_float16(x), perm)
        if isinstance(x, Constant) and (x, perm) not in weights:
            weights[x, perm] = fold_if_constant(result)
        return weights.get((x, perm), result)

    def legalize_call(call: Call, context: RewriteContext) -> Expr | None:
        op = call.op
        if isinstance(op, Windowed) and not op.channels_last:
            perms = op.get_operand_permutations(call.ndim)
            result = replace(op, channels_last=True)(
                *map(legalize_operand, call.args, perms, strict=False)
            )
            return ops.transpose(ops.cast(result, call.dtype), invert_permutation(perms[0]))
        if isinstance(op, Windowed | Matmul) and call.dtype in HALF_FLOATS:
            return ops.cast(
                op(*(legalize_operand(x, tuple(range(x.ndim))) for x in call.args)), call.dtype
            )
        return None

    return rewrite_graph(mod, legalize_call)

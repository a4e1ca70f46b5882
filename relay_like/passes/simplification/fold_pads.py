"""Fold an explicit `Pad` into the padding of the convolution or pool that consumes it."""

import math
from dataclasses import replace

from relay_like.ir.expr import Call, Expr, Module
from relay_like.ops.movement import Pad
from relay_like.ops.nn import Conv, Pool, Windowed
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import match_op


def fold_pads(mod: Module) -> Module:
    """Fold each `Pad` in `mod` whose value equals its consumer's implicit padding value."""
    return rewrite_graph(mod, _fold_pad_into_window)


def _fold_pad_into_window(call: Call, context: RewriteContext) -> Expr | None:
    op = call.op
    if not (isinstance(op, Windowed) and (pad := match_op(call.args[0], Pad))):
        return None
    x = call.args[0].args[0]
    batch, *spatial, channels = (pad.pads[axis] for axis in op.get_operand_permutations(x.ndim)[0])
    implicit_pad_value: float = op.pad_value if isinstance(op, Conv) else 0
    implicit_pad_value = (
        -math.inf if isinstance(op, Pool) and op.combine == "max" else implicit_pad_value
    )
    if pad.value != implicit_pad_value or any(batch + channels) or x.size == 0:
        return None
    pads = []
    for (before, after), (extra_before, extra_after) in zip(op.pads, spatial, strict=True):
        if not (isinstance(extra_before, int) and isinstance(extra_after, int)):
            return None
        pads.append((before + extra_before, after + extra_after))
    return replace(op, pads=tuple(pads))(x, *call.args[1:])

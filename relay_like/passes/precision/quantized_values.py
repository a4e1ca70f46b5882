"""Limits and graph queries shared by the passes on 8-bit and 16-bit tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from relay_like.ir.expr import Call, Expr, Module, list_nodes
from relay_like.ops.movement import Concat, Pad, Take
from relay_like.ops.nn import Pool
from relay_like.ops.quantized import Center, Dequantize, Quantize, get_quantized_range
from relay_like.ops.views import BroadcastTo, Reshape, Transpose, View
from relay_like.passes.rewrite import RewriteContext
from relay_like.patterns import match_op

MAX_ACCUMULATOR = 2**31 - 1
MAX_PRODUCT_TERM = 255 * 255  # The largest product of two centered 8-bit values.
MAX_DEPTH = 8  # The maximum match depth, which keeps each rule constant-time.


@dataclass(frozen=True)
class Arithmetic:
    """The dtypes in which anchors read quantized data and float32 data."""

    quantized_dtype: str = "uint8"
    float_dtype: str = "float32"


def is_representable(value: float, dtype: str) -> bool:
    low, high = get_quantized_range(dtype)
    return low <= value <= high


def is_quantized(mod: Module) -> bool:
    calls = (node for node in list_nodes(mod.main.roots) if isinstance(node, Call))
    return any(isinstance(call.op, Quantize | Dequantize | Center) for call in calls)


def is_max_pool(node: Expr) -> bool:
    op = match_op(node, Pool)
    return op is not None and op.combine == "max"


def get_selected_operands(node: Expr) -> tuple[Expr, ...]:
    """Return the operands of `node`, if it only selects their elements.

    Such a node commutes with any increasing function.
    """
    if match_op(node, Concat):
        return node.args
    is_selection = (
        match_op(node, View) or match_op(node, Take) or match_op(node, Pad) or is_max_pool(node)
    )
    return node.args[:1] if is_selection and not match_op(node, BroadcastTo) else ()


def hoist_conversion(
    x: Expr, convert: Callable[[Expr], Expr], context: RewriteContext, depth: int = MAX_DEPTH
) -> Expr:
    """Return `convert(x)`, hoisted above single-use max pools, concats, reshapes and transposes."""
    commutes = (
        match_op(x, Concat) or match_op(x, Reshape) or match_op(x, Transpose) or is_max_pool(x)
    )
    if not (isinstance(x, Call) and commutes and depth and context.has_single_use(x)):
        return convert(x)
    return Call(
        x.op, tuple(hoist_conversion(arg, convert, context, depth - 1) for arg in x.args), x.sources
    )

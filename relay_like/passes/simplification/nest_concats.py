"""Rewrite a concat to extend an earlier concat of its leading operands, as in a dense block.

Each tensor is then written once, into the last and largest concat.
"""

from relay_like.ir.expr import Call, Expr, Module
from relay_like.ops.movement import Concat
from relay_like.passes.rewrite import RewriteContext, rewrite_graph


def nest_concats(mod: Module) -> Module:
    """Return `mod` with each concat reusing the longest earlier concat that is its prefix."""
    prefixes: dict[tuple[int, Expr], int] = {}  # A trie: (prefix, next operand) to a prefix.
    concats: dict[int, Call] = {}

    def extend_concat(call: Call, context: RewriteContext) -> Expr | None:
        if not isinstance(call.op, Concat):
            return None
        prefix, prefix_concat, prefix_length = -1 - call.op.axis, None, 0
        for length, arg in enumerate(call.args, 1):
            prefix = prefixes.setdefault((prefix, arg), len(prefixes))
            if prefix in concats:
                prefix_concat, prefix_length = concats[prefix], length
        if prefix_concat is not None and prefix_length < len(call.args):
            call = Call(call.op, (prefix_concat, *call.args[prefix_length:]), call.sources)
        return concats.setdefault(prefix, call)

    return rewrite_graph(mod, extend_concat)

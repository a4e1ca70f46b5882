"""The rewrite driver of all graph passes: applies a list of rules to each call in postorder."""

from collections import Counter
from collections.abc import Callable

from relay_like.interpreter import evaluate_call
from relay_like.ir.expr import (
    Call,
    Constant,
    Expr,
    Module,
    list_nodes,
    list_postorder,
    replace_args,
)
from relay_like.ops.movement import Concat
from relay_like.ops.views import View
from relay_like.patterns import remove_broadcast
from tir import sizes
from tir.ir.layout import Layout

MAX_SOURCES = 32  # Keeps the cost of repeated merges linear.
MAX_FOLDED_GROWTH = 1 << 26  # The maximum element count that folding may add to the weights.


class RewriteContext:
    """The graph state that a rule can query about the call being rewritten."""

    def __init__(self) -> None:
        self.use_counts: Counter[Expr] = Counter()
        self.original: Expr  # The current call, before its operands were rewritten.

    def has_single_use(self, node: Expr) -> bool:
        """Return whether `node` has at most one consumer, so rewriting it duplicates no work."""
        return self.use_counts[node] <= 1


Rule = Callable[[Call, RewriteContext], Expr | None]


def rewrite_graph(mod: Module, *rules: Rule) -> Module:
    """Replace each call in `mod` with the result of the first of `rules` that applies.

    Dead code is removed. New calls inherit the `sources` of the calls that they replace, and are
    folded if constant.
    """
    nodes = list_nodes(mod.main.roots)
    pending_uses = Counter([*mod.main.roots, *(arg for node in nodes for arg in node.args)])
    context = RewriteContext()
    rewritten: dict[Expr, Expr] = {}
    for node in nodes:
        current = node
        if isinstance(node, Call):
            context.original = node
            current = call = replace_args(node, (rewritten[arg] for arg in node.args))
            for rule in rules:
                if (replacement := rule(call, context)) is not None and replacement is not call:
                    assert _is_equivalent_type(replacement, call), f"{rule} changed a type"
                    if replacement.shape != call.shape:
                        continue  # Consumers depend on the normal form of each extent.
                    current = _replace_call(call, replacement, context.use_counts)
                    break
        context.use_counts[current] += pending_uses[node]
        rewritten[node] = current
        for arg in node.args:  # Free the intermediate forms of constant-folded weights.
            pending_uses[arg] -= 1
            if not pending_uses[arg]:
                del rewritten[arg]
    return mod.with_roots(rewritten[root] for root in mod.main.roots)


def _is_equivalent_type(a: Expr, b: Expr) -> bool:
    return (a.dtype, a.ndim) == (b.dtype, b.ndim) and all(
        map(sizes.are_equal, a.shape, b.shape, strict=True)
    )


def fold_call(call: Call) -> Expr:
    """Evaluate `call` to a constant if its operands are constants and its sizes are static.

    Return `call` unchanged otherwise, or if it would add over `MAX_FOLDED_GROWTH` elements.
    """
    values = [arg.value for arg in call.args if isinstance(arg, Constant)]
    if len(values) < len(call.args) or not call.is_constant:
        return call
    is_zero_copy = isinstance(call.op, View) and call.op.transform_layout(
        Layout(values[0].shape, values[0].strides)
    )
    growth = call.size - sum(remove_broadcast(value).size for value in values)
    if growth > MAX_FOLDED_GROWTH and not is_zero_copy:
        return call
    return Constant(evaluate_call(call, values))


def _replace_call(old_call: Call, replacement: Expr, use_counts: Counter[Expr]) -> Expr:
    """Substitute `replacement` for `old_call`, and update `use_counts`."""
    new_nodes = list_postorder([replacement], lambda node: () if use_counts[node] else node.args)
    new_nodes = [node for node in new_nodes if not use_counts[node]]
    reused_args = [arg for node in new_nodes for arg in node.args if use_counts[arg]]
    use_counts.update(reused_args)
    use_counts[replacement] += 1  # Retain it: it may be an operand that is released below.
    sources = _release_call(old_call, use_counts)
    use_counts[replacement] -= 1
    rebuilt: dict[Expr, Expr] = {}
    for node in new_nodes:
        rebuilt[node] = node
        if isinstance(node, Call):
            call = replace_args(node, (rebuilt.get(arg, arg) for arg in node.args))
            inherited = sources if _is_compute_call(call) else old_call.sources
            if inherited and not call.sources:
                call = Call(call.op, call.args, inherited)
            rebuilt[node] = fold_call(call)
            use_counts.update(rebuilt[arg] for arg in node.args if arg in rebuilt)
    return rebuilt.get(replacement, replacement)


def _release_call(call: Call, use_counts: Counter[Expr]) -> tuple[str, ...]:
    """Decrement `use_counts` for `call` and its dead operands. Return their sources in order."""
    dead = [call]
    for node in dead:
        for arg in node.args:
            use_counts[arg] -= 1
            if use_counts[arg] == 0:
                del use_counts[arg]
                if isinstance(arg, Call):
                    dead.append(arg)
    compute_calls = [node for node in reversed(dead) if node is call or _is_compute_call(node)]
    return tuple(dict.fromkeys(name for node in compute_calls for name in node.sources))[
        :MAX_SOURCES
    ]


def _is_compute_call(call: Call) -> bool:
    """Return False for views and concats, which passes move far from their source nodes."""
    return not isinstance(call.op, View | Concat)

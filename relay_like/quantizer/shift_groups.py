"""Group the float operations that an accelerator computes in one pass over its accumulator."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from relay_like.ir.expr import Array, Call, Expr, Module, find_consumers, list_nodes
from relay_like.ops.nn import Conv
from relay_like.ops.views import BroadcastTo, View
from relay_like.passes.offload.matching import get_channel_values
from relay_like.passes.precision.quantized_values import is_max_pool
from relay_like.patterns import get_scalar_value, match_commutative, match_op
from tir import sizes

MAX_TERMS = 4


@dataclass(frozen=True, eq=False)
class ShiftGroup:
    """clip(sum of `layers` + sum of `residuals` + `bias`, `low`, `high`), as `calls` compute."""

    layers: tuple[Call, ...] = ()
    residuals: tuple[Expr, ...] = ()
    bias: Array | float = 0.0
    low: float = -math.inf
    high: float = math.inf
    calls: tuple[Call, ...] = ()

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for call in self.calls for name in call.sources))


def is_selection(node: Expr) -> bool:
    """Return whether `node` selects elements of its operand, so that it preserves their scale."""
    return is_max_pool(node) or bool(match_op(node, View) and not match_op(node, BroadcastTo))


def find_shift_groups(graph: Module, layers: Collection[Call]) -> dict[Expr, ShiftGroup]:
    """Return the groups around `layers`, keyed by their results, in execution order."""
    nodes, roots = list_nodes(graph.main.roots), set(graph.main.roots)
    consumers = find_consumers(nodes)
    groups: dict[Expr, ShiftGroup] = {}
    # A tensor is a residual only if it is in int8 anyway: a transformer's stream stays in float.
    quantized = {layer.args[0] for layer in layers if isinstance(layer.op, Conv)}

    def get_operand_group(x: Expr, consumer: Call, is_sum: bool) -> ShiftGroup | None:
        if x.shape != consumer.shape or not x.ndim or not sizes.is_static(x.shape):
            return None
        is_private = x not in roots and consumers[x] == [consumer] and consumer.args.count(x) == 1
        if x in groups and is_private and not (is_sum and groups[x].is_clipped):
            return groups[x]
        return ShiftGroup(residuals=(x,)) if x in quantized else None

    def extend_group(call: Call) -> tuple[ShiftGroup, list[ShiftGroup]] | None:
        """Return the group that ends with `call`, and the groups that it absorbs."""
        for x, y in match_commutative(call, "add"):
            if not (first := get_operand_group(x, call, True)):
                continue
            if (bias := get_channel_values(y, call)) is not None:
                is_usable = first.calls and math.isfinite(abs(bias).max())
                return (replace(first, bias=first.bias + bias), [first]) if is_usable else None
            if second := get_operand_group(y, call, True):
                merged = ShiftGroup(
                    first.layers + second.layers,
                    first.residuals + second.residuals,
                    first.bias + second.bias,
                    calls=first.calls + second.calls,
                )
                is_small = len(merged.layers + merged.residuals) <= MAX_TERMS
                return (merged, [first, second]) if is_small else None
        for function in ("max", "min"):
            for x, y in match_commutative(call, function):
                bound, group = get_scalar_value(y), get_operand_group(x, call, False)
                if group and bound is not None and group.low < bound < group.high:
                    low, high = (bound, group.high) if function == "max" else (group.low, bound)
                    return replace(group, low=low, high=high), [group]
        return None

    for node in nodes:
        if not isinstance(node, Call):
            continue
        if node in layers:
            groups[node] = ShiftGroup((node,), calls=(node,))
        elif extension := extend_group(node):
            group, absorbed = extension
            for part in absorbed:
                if part.calls:
                    del groups[part.calls[-1]]
            groups[node] = replace(group, calls=(*group.calls, node))
        if node in groups or (is_selection(node) and node.args[0] in quantized):
            quantized.add(node)
    return groups

"""Fuse the three groups that form attention, so that the scores stay in the cache."""

from collections.abc import Mapping, Sequence

from relay_like.backend.fusion.groups import Group, is_workload
from relay_like.backend.program.ir import FusionRejection
from relay_like.ir.expr import Call, Constant, Expr, Module, find_consumers, list_nodes
from relay_like.ops.band_softmax import BandSoftmax
from relay_like.ops.nn import Matmul
from relay_like.ops.reductions import Softmax
from relay_like.patterns import is_nan_guard
from tir import sizes


def fuse_attention(
    mod: Module, groups: Sequence[Group]
) -> tuple[list[Group], list[FusionRejection]]:
    """Return `groups` with each attention pattern merged, and the rejected patterns.

    The pattern is a matmul, an optional element-wise scale and mask, a softmax, an optional NaN
    guard, and a matmul.
    """
    consumers, outputs = find_consumers(list_nodes(mod.main.roots)), set(mod.main.roots)
    single_use_nodes = {x for x, calls in consumers.items() if len(calls) == 1 and x not in outputs}
    by_root: dict[Expr, Group] = {group.root: group for group in groups}
    rejections = []
    for group in groups:
        matmul = _get_activation_matmul(group)
        weights = matmul and by_root.get(matmul.args[0])
        softmax = weights and weights.anchor
        if not (matmul and weights and softmax and isinstance(softmax.op, Softmax | BandSoftmax)):
            continue
        if reason := _find_rejection_reason(matmul, weights, softmax, by_root, single_use_nodes):
            rejections.append(FusionRejection(softmax, f"not fused as attention, since {reason}"))
            continue
        scores = by_root.pop(softmax.args[0])
        has_nan_guard = len(by_root.pop(weights.root).calls) > 1
        if epilogue_calls := tuple(call for call in group.calls if call is not matmul):
            by_root[group.root] = Group(epilogue_calls)
        by_root[matmul] = Group((*scores.calls, *weights.calls, matmul), scores, has_nan_guard)
    return list(by_root.values()), rejections


def _get_activation_matmul(group: Group | None) -> Call | None:
    anchor = group.anchor if group and group.scores is None else None
    if anchor and isinstance(anchor.op, Matmul) and is_workload(anchor):
        return None if isinstance(anchor.args[1], Constant) else anchor
    return None


def _find_rejection_reason(
    matmul: Call,
    weights: Group,
    softmax: Call,
    by_root: Mapping[Expr, Group],
    single_use_nodes: set[Expr],
) -> str | None:
    (scores,) = softmax.args
    if not (first := _get_activation_matmul(by_root.get(scores))):
        return "the softmax input does not come directly from a matmul of two activations"
    if not {scores, weights.root} <= single_use_nodes or matmul.args[1] is weights.root:
        return "the scores or their softmax have another consumer"
    if isinstance(softmax.op, Softmax) and softmax.op.axis != softmax.ndim - 1:
        return "the softmax is not along the last axis"
    if matmul.shape[:-2] != scores.shape[:-2]:
        return "the values have more batches than the scores"
    if {first.dtype, scores.dtype, matmul.dtype} != {"float32"}:
        return "an operand or the result is not float32"
    if len(weights.calls) > 1 and not (
        is_nan_guard(weights.root) and weights.root.args[2] is softmax
    ):
        return "another operator is between the softmax and the value matmul"
    key_count = scores.shape[-1]
    if sizes.get_min(key_count) < 1 and sizes.divide_exactly(matmul.size, key_count) is None:
        return "the key count can be 0 with a nonzero query count"
    return None

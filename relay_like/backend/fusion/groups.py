"""Partition a graph into the groups of calls that become kernels, excluding views and concats."""

from collections.abc import Mapping
from dataclasses import dataclass

from relay_like.backend.program.ir import FusionRejection
from relay_like.ir.expr import Call, Expr, Module, find_consumers, list_nodes
from relay_like.ops.band_softmax import BandSoftmax
from relay_like.ops.block_quantized import BlockMatmul
from relay_like.ops.control.bodies import ControlOp, Projection
from relay_like.ops.control.run_time_sizes import Enlarge, Require, UpdateSlice
from relay_like.ops.elementwise import Cast, Pointwise
from relay_like.ops.injective import Injective
from relay_like.ops.movement import Concat
from relay_like.ops.nn import Matmul, Windowed
from relay_like.ops.quantized import Center, Dequantize
from relay_like.ops.reductions import LayerNorm, LogSoftmax, Reduce, Softmax
from relay_like.ops.views import View
from tir.ir import dtypes

MAX_FUSED_CALLS = 48
# Lowering turns these into locations, copies and control flow.
_UNGROUPED_OPS = (View, Concat, ControlOp, Projection, Require, UpdateSlice, Enlarge)


@dataclass(frozen=True, eq=False)
class Group:
    """The `calls` of one kernel, operands first. Only the last is stored; at most one is an anchor.

    For attention, the anchor is the matmul with the values, and `scores` is the group that computes
    the softmax's input.
    """

    calls: tuple[Call, ...]
    scores: Group | None = None
    nan_to_zero: bool = False

    @property
    def root(self) -> Call:
        return self.calls[-1]

    @property
    def anchor(self) -> Call | None:
        return next((call for call in self.calls[::-1] if _is_anchor(call)), None)

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for call in self.calls for name in call.sources))


def fuse_operators(mod: Module, enabled: bool = True) -> tuple[list[Group], list[FusionRejection]]:
    """Fuse each call of `mod` into its consumers if they share a group, without recomputation."""
    fuser = _Fuser(mod, MAX_FUSED_CALLS if enabled else 1)
    # The first round, without anchors, determines which anchors reach each element-wise call.
    roots, _ = fuser.assign_groups({})
    roots, rejections = fuser.assign_groups(fuser.assign_anchors(roots))
    members: dict[Expr, list[Call]] = {}
    for call in fuser.calls:
        members.setdefault(roots[call], []).append(call)
    return [Group(tuple(members[call])) for call in fuser.calls if call in members], rejections[
        ::-1
    ]


def is_workload(call: Call) -> bool:
    """Return whether `call` is a convolution, pool or matmul with non-empty operands."""
    return isinstance(call.op, Windowed | Matmul | BlockMatmul) and all(
        arg.size for arg in call.args
    )


def _is_reduction(call: Call) -> bool:
    return isinstance(call.op, Reduce | Softmax | LogSoftmax | BandSoftmax | LayerNorm)


def _is_anchor(call: Call) -> bool:
    return is_workload(call) or _is_reduction(call)


def _is_widening_conversion(call: Call) -> bool:
    converts = isinstance(call.op, Cast | Center | Dequantize)
    return converts and dtypes.get_itemsize(call.args[0].dtype) < dtypes.get_itemsize(call.dtype)


class _Fuser:
    def __init__(self, mod: Module, max_calls: int) -> None:
        order = list_nodes(mod.main.roots)
        self.max_calls = max_calls
        self.outputs = set(mod.main.roots)
        self.consumers = find_consumers(order)
        self.calls = [
            node
            for node in order
            if isinstance(node, Call) and node.size and not isinstance(node.op, _UNGROUPED_OPS)
        ]

    def assign_anchors(self, roots: Mapping[Expr, Call]) -> dict[Expr, Call]:
        """Map each call to the anchor whose epilogue it can join, preferring the last anchor."""
        position = {call: index for index, call in enumerate(self.calls)}
        fusible = {call for call in self.calls if self._can_fuse_into_consumers(call, roots)}
        anchors: dict[Expr, Call] = {}
        for call in self.calls:
            reached = [anchors[arg] for arg in call.args if arg in anchors and arg in fusible]
            if _is_anchor(call):
                anchors[call] = call
            elif reached and isinstance(call.op, Pointwise):
                anchors[call] = max(reached, key=lambda x: (is_workload(x), position[x]))
        # Between kernels, store the reduced-precision tensor and widen it in the consumer.
        for call in filter(_is_widening_conversion, self.calls):
            if call in fusible and anchors.get(call) is not anchors.get(self.consumers[call][0]):
                anchors.pop(call, None)
        return anchors

    def assign_groups(
        self, anchors: Mapping[Expr, Call]
    ) -> tuple[dict[Expr, Call], list[FusionRejection]]:
        """Return the root of each call's group under `anchors`, and the rejected fusions."""
        roots: dict[Expr, Call] = {}
        sizes: dict[Expr, int] = {}
        rejections = []
        for call in reversed(self.calls):
            root = call
            if any(self._can_inline_producer(consumer, call) for consumer in self.consumers[call]):
                reason = self._find_rejection_reason(call, roots)
                reason = reason or self._find_group_conflict(
                    call, roots[self.consumers[call][0]], anchors, sizes
                )
                if reason:
                    rejections.append(FusionRejection(call, reason))
                else:
                    root = roots[self.consumers[call][0]]
            roots[call], sizes[root] = root, sizes.get(root, 0) + 1
        return roots, rejections

    def _can_fuse_into_consumers(self, call: Call, roots: Mapping[Expr, Call]) -> bool:
        consumers = self.consumers[call]
        return bool(consumers) and not self._find_rejection_reason(call, roots)

    def _can_inline_producer(self, consumer: Call, call: Call) -> bool:
        if _is_reduction(consumer):
            return consumer.size != 0 and isinstance(call.op, Pointwise | Injective)
        return consumer.size != 0 and isinstance(consumer.op, Pointwise)

    def _find_rejection_reason(self, call: Call, roots: Mapping[Expr, Call]) -> str | None:
        if not (isinstance(call.op, Pointwise | Injective) or _is_anchor(call)):
            return "this operator always runs in a separate kernel"
        if call in self.outputs:
            return "the result is an output of the model"
        for consumer in self.consumers[call]:
            if not self._can_inline_producer(consumer, call):
                return f"{consumer.op.name} also reads the result, and requires a buffer"
            if consumer.shape != call.shape and not _is_reduction(consumer):
                return (
                    f"{consumer.op.name} broadcasts the result, so fusion would recompute elements"
                )
        if len({roots[consumer] for consumer in self.consumers[call]}) > 1:
            return "several kernels read the result, so fusion would duplicate computation"
        return None

    def _find_group_conflict(
        self, call: Call, root: Call, anchors: Mapping[Expr, Call], sizes: Mapping[Expr, int]
    ) -> str | None:
        anchor = anchors.get(root)
        if sizes[root] >= self.max_calls:
            return (
                "fusion is disabled"
                if self.max_calls == 1
                else f"a kernel is limited to {self.max_calls} calls"
            )
        if call in anchors and anchors[call] is not anchor:
            return "the consumer belongs to another anchor"
        if call not in anchors and _is_anchor(call):
            return "anchors are fused in the second phase"
        if isinstance(call.op, Injective) and anchor is not None and is_workload(anchor):
            return f"the epilogue of {anchor.op.name} reads only views"
        return None

"""Choose a range for each size that Dynamo made symbolic."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeIs

import sympy
import torch
from torch.fx import Graph

from relay_like.frontend.pytorch.symbolic import get_expression, is_data_dependent
from tir.ir.sizes import MAX_DIMENSION, MAX_GRID_POINTS, Symbol

MIN_DYNAMIC_SIZE = 2  # Dynamo specializes the sizes 0 and 1.
INITIAL_BOUND = 16
MAX_DECLARED_BOUND = 4096  # A larger upper bound of Dynamo's is only a limit for the doubling.
# Bounds grow ahead of the sizes while no tensor could exceed this. The memory is only reserved.
MAX_TENSOR_BYTES = 1 << 28


class Slot(NamedTuple):
    """An axis of a tensor argument, or an int argument if `axis` is None."""

    argument: int
    axis: int | None

    def get_value(self, args: Sequence[Any]) -> Any:
        argument = args[self.argument]
        return argument if self.axis is None else argument.shape[self.axis]


class TracedSizes(NamedTuple):
    """The symbolic sizes of a graph's arguments, and the byte counts that depend on them."""

    slots: dict[Slot, Any]  # the `SymInt` of each
    byte_counts: frozenset[Any]  # sympy expressions

    def get_limit(self, slot: Slot) -> int:
        """Return the tracer's upper bound for `slot`."""
        node = self.slots[slot].node
        return int(min(node.shape_env.bound_sympy(node.expr).upper, MAX_DIMENSION))

    def compute_max_bytes(self, values: dict[Slot, int]) -> int:
        """Return the size of the largest tensor, for the `values` of the slots."""
        bindings = {get_expression(self.slots[slot]): value for slot, value in values.items()}
        counts = (sympy.sympify(count.xreplace(bindings)) for count in self.byte_counts)
        return max((int(count) for count in counts if count.is_number), default=0)


NO_TRACED_SIZES = TracedSizes({}, frozenset())


def find_traced_sizes(graph: Graph, traced: Sequence[Any], weights: Collection[int]) -> TracedSizes:
    """Return the symbolic sizes of `graph`, whose arguments have the `traced` values."""
    slots = {}
    for index, value in enumerate(traced):
        if index in weights or is_data_dependent(value):
            continue
        for axis in range(value.ndim) if _is_regular_tensor(value) else [None]:
            size = Slot(index, axis).get_value(traced)
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                slots[Slot(index, axis)] = size
    values = (node.meta.get("example_value", node.meta.get("val")) for node in graph.nodes)
    byte_counts = frozenset(
        sympy.Mul(x.element_size(), *map(get_expression, x.shape))
        for x in filter(_is_regular_tensor, values if slots else ())
    )
    return TracedSizes(slots, frozenset(x for x in byte_counts if not x.is_number))


def _is_regular_tensor(value: object) -> TypeIs[torch.Tensor]:
    return isinstance(value, torch.Tensor) and not value.is_nested


class RangePlanner:
    """Assigns symbols to the slots of `traced`."""

    def __init__(self, traced: TracedSizes) -> None:
        self._traced = traced
        self._limits = {slot: traced.get_limit(slot) for slot in traced.slots}
        self.requires_variation = False  # Whether a slot stays static until its value has changed.
        self._histories: dict[Slot, tuple[int, ...]] = dict.fromkeys(self._limits, ())
        self._bounds = {
            slot: limit if limit <= MAX_DECLARED_BOUND else INITIAL_BOUND
            for slot, limit in self._limits.items()
        }

    def plan_symbols(self, args: Sequence[Any]) -> dict[Slot, Symbol]:
        """Return a symbol for each slot, with a range that includes its value in `args`.

        Slots share a symbol if they have been equal in every plan, so that equal layers share
        kernels. A bound doubles until it has a margin, so that related sizes grow together.
        """
        groups: dict[tuple[int, ...], list[Slot]] = {}
        values = {slot: slot.get_value(args) for slot in self._limits}
        for slot, value in values.items():
            self._histories[slot] += (value,)
            is_dynamic = not self.requires_variation or len(set(self._histories[slot])) > 1
            if is_dynamic and MIN_DYNAMIC_SIZE <= value <= MAX_DIMENSION:
                groups.setdefault(self._histories[slot], []).append(slot)
        bounds = []
        for (*_, value), slots in groups.items():
            bound = max(self._bounds[slot] for slot in slots)
            while bound < value + value // 2:
                bound *= 2
            bounds.append(bound)
        bounds = self._extend_bounds(list(groups.values()), bounds, values)
        symbols: dict[Slot, Symbol] = {}
        for index, (((*_, value), slots), bound) in enumerate(
            zip(groups.items(), bounds, strict=True)
        ):
            bound = max(min(bound, *(self._limits[slot] for slot in slots)), value)
            self._bounds |= dict.fromkeys(slots, bound)
            symbols |= dict.fromkeys(slots, Symbol(f"s{index}", MIN_DYNAMIC_SIZE, bound, value))
        return {slot: symbol for slot, symbol in symbols.items() if symbol.min < symbol.max}

    def _extend_bounds(
        self, groups: Sequence[Sequence[Slot]], bounds: list[int], values: dict[Slot, int]
    ) -> list[int]:
        """Double the `bounds` of `groups` ahead of need, so that a growing size needs one build.

        The product of the bounds stays small enough for exact proofs about the sizes.
        """
        while True:
            doubled = [max(bound, min(2 * bound, MAX_DECLARED_BOUND)) for bound in bounds]
            largest = {x: n for slots, n in zip(groups, doubled, strict=True) for x in slots}
            if (
                doubled == bounds
                or math.prod(doubled) > MAX_GRID_POINTS
                or self._traced.compute_max_bytes(values | largest) > MAX_TENSOR_BYTES
            ):
                return bounds
            bounds = doubled

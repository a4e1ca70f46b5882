"""Loop handles, and the loop nests that splits and fusions derive from a stage's axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from tir.intrinsic import Intrinsic
from tir.ir.expr import Expr
from tir.ir.sizes import Size
from tir.ir.stage import Stage, Tensor

Tail = Literal["guard", "peel", "shift", "pad"]
Mark = Literal["vectorize", "unroll", "parallel", "skip_zeros"]


class Loop(NamedTuple):
    """A handle to a loop. After `split(i, 8)`, the two new loops are `i.outer` and `i.inner`."""

    stage: Stage
    definition: int  # 0 is the stage's body, and n its nth update
    name: str

    def __repr__(self) -> str:
        return f"{self.stage.name}.{self.name}"

    @property
    def outer(self) -> Loop:
        return Loop(self.stage, self.definition, f"{self.name}.outer")

    @property
    def inner(self) -> Loop:
        return Loop(self.stage, self.definition, f"{self.name}.inner")


def fused(*loops: Loop) -> Loop:
    """Return the handle to the loop that `fuse(*loops)` creates."""
    if len(loops) == 1:
        return loops[0]
    return loops[0]._replace(name=f"({'*'.join(loop.name for loop in loops)})")


@dataclass(frozen=True)
class Split:
    parent: Loop
    factor: Size
    tail: Tail


@dataclass(frozen=True)
class Prefetch:
    tensor: Tensor
    loop: Loop
    at: Loop
    distance: int
    level: int
    indices: tuple[Expr, ...] | None = None  # the elements to fetch, in place of a later block


class Tensorization(NamedTuple):
    """The innermost `loops` of a nest, which a call of `intrinsic` replaces."""

    loops: tuple[Loop, ...]
    intrinsic: Intrinsic


@dataclass(frozen=True)
class Nest:
    """The loop nest of one definition. `order` has its leaf loops, which lowering emits."""

    axes: Mapping[Loop, Expr]
    order: tuple[Loop, ...]
    splits: Mapping[Loop, Split] = field(default_factory=dict)  # keyed by the parent loop
    fusions: Mapping[Loop, tuple[Loop, ...]] = field(default_factory=dict)  # keyed by the result
    reduction_loops: frozenset[Loop] = frozenset()
    rfactor_loops: frozenset[Loop] = frozenset()  # reduction loops with a partial result each
    marks: Mapping[Loop, Mark] = field(default_factory=dict)
    tile: Loop | None = None  # the loop inside which `cache_write` accumulates
    is_float16_tile: bool = False  # whether that tile accumulates in float16
    mask: Expr | None = None  # the nonzero mask whose set bits the `skip_zeros` loop visits
    paired: Loop | None = None  # the loop over two rows with separate nonzero masks
    prefetches: tuple[Prefetch, ...] = ()
    # The start and stop of each trimmed reduction axis, as expressions of the stage's axes.
    trimmed: Mapping[Loop, tuple[Expr, Expr]] = field(default_factory=dict)
    widened: frozenset[Loop] = frozenset()  # the axes that are computed in full for any consumer
    tensorization: Tensorization | None = None

    @property
    def tensorized_loops(self) -> tuple[Loop, ...]:
        return () if self.tensorization is None else self.tensorization.loops

    def append_axes(
        self, stage: Stage, definition: int, axes: Sequence[Expr], is_reduction: bool
    ) -> Nest:
        """Return this nest with an innermost loop appended for each of `axes`."""
        loop_axes = dict(self.axes)
        for axis in axes:
            loop = Loop(stage, definition, repr(axis))
            while loop in loop_axes:
                loop = loop._replace(name=f"{loop.name}_")
            loop_axes[loop] = axis
        new_loops = tuple(loop_axes)[len(self.axes) :]
        reduction_loops = self.reduction_loops.union(new_loops if is_reduction else ())
        return replace(
            self, axes=loop_axes, order=self.order + new_loops, reduction_loops=reduction_loops
        )

    @cached_property
    def position(self) -> dict[Loop, int]:
        """The nesting level of each leaf loop, 0 for the outermost."""
        return {loop: level for level, loop in enumerate(self.order)}

    @cached_property
    def split_from(self) -> dict[Loop, Split]:
        """The split that created each outer and inner loop."""
        return {
            part: split
            for split in self.splits.values()
            for part in (split.parent.outer, split.parent.inner)
        }

    @cached_property
    def fused_into(self) -> dict[Loop, Loop]:
        """The fused loop that replaced each operand of a fusion."""
        return {part: fused_loop for fused_loop, parts in self.fusions.items() for part in parts}

    def find_leaves(self, loop: Loop) -> frozenset[Loop]:
        """Return the leaf loops that determine the value of `loop`."""
        if loop in self.splits:
            return self.find_leaves(loop.outer) | self.find_leaves(loop.inner)
        if loop in self.fused_into:
            return self.find_leaves(self.fused_into[loop])
        return frozenset((loop,))

    @cached_property
    def nested_splits(self) -> frozenset[Loop]:
        """The split loops whose outer part encloses their inner part.

        Their inner loop can have a reduced trip count. Other splits need a guard in every
        iteration.
        """
        get_level = self.position.__getitem__
        return frozenset(
            loop
            for loop in self.splits
            if max(map(get_level, self.find_leaves(loop.outer)))
            < min(map(get_level, self.find_leaves(loop.inner)))
        )

    @cached_property
    def accumulator_level(self) -> int:
        """The level of the first loop inside the reduction's outermost accumulator."""
        reduction_level = next(
            (level for level, loop in enumerate(self.order) if loop in self.reduction_loops),
            len(self.order),
        )
        reduction_level = min(reduction_level, len(self.order) - len(self.tensorized_loops))
        return (
            reduction_level
            if self.tile is None
            else min(reduction_level, self.position[self.tile] + 1)
        )

    @cached_property
    def register_level(self) -> int:
        """The level of the first loop inside the innermost accumulator."""
        return self.accumulator_level if self.tile is None else self.position[self.tile] + 1

    @cached_property
    def padded_splits(self) -> frozenset[Loop]:
        """The split loops that accumulate past their extent. Vectorized loops need no padding."""
        return frozenset(
            loop
            for loop, split in self.splits.items()
            if split.tail == "pad"
            and all(
                self.position[leaf] >= self.accumulator_level
                and self.marks.get(leaf) != "vectorize"
                for leaf in self.find_leaves(loop.inner)
            )
        )

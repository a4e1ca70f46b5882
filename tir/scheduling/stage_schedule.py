"""The scheduling state of each stage, and queries on it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tir.intrinsic import MemoryScope
from tir.ir import index, sizes
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.sizes import Size
from tir.ir.stage import (
    Stage,
    Tensor,
    Update,
    find_reads,
    find_reduction,
    get_tensor,
)
from tir.ir.traversal import iterate_postorder
from tir.scheduling.loops import Loop, Nest


@dataclass(frozen=True)
class Dimension:
    """A storage dimension, `index[axis]

    divisor % modulus`, with `pad` added to its stride.
    """

    axis: int
    divisor: int = 1
    modulus: int | None = None
    pad: int = 0


@dataclass(frozen=True)
class Layout:
    """The storage order of a stage's buffer: its `dimensions`, outermost first."""

    dimensions: tuple[Dimension, ...]

    def compute_strides(self, shape: Sequence[Size]) -> tuple[list[Size], Size]:
        """Return the stride of each dimension and the total size, in elements, for `shape`."""
        strides: list[Size] = []
        size: Size = 1
        for dimension in reversed(self.dimensions):
            size += dimension.pad
            strides.append(size)
            size *= dimension.modulus or sizes.ceildiv(shape[dimension.axis], dimension.divisor)
        return strides[::-1], size

    def compute_offset(self, shape: Sequence[Size], indices: Sequence[Expr]) -> Expr:
        """Return the offset of the element at `indices` in a buffer of `shape`."""
        quotients = [indices[dimension.axis] // dimension.divisor for dimension in self.dimensions]
        pairs = zip(quotients, self.dimensions, strict=True)
        return index.compute_offset(
            [
                quotient % dimension.modulus if dimension.modulus else quotient
                for quotient, dimension in pairs
            ],
            self.compute_strides(shape)[0],
        )


@dataclass(frozen=True)
class Plan:
    """The schedule of one stage. `body` and `updates` reflect inlining and `cache_read`."""

    name: str
    body: Expr
    updates: tuple[Update, ...]
    nests: tuple[Nest, ...]  # for the body, then for each update
    layout: Layout
    at: Loop | None = None  # the compute_at loop; None for the top level of the kernel
    store: Loop | None = None  # the store_at loop; None for the same loop as `at`
    packed: bool = False
    on_demand: bool = False
    scope: MemoryScope | None = None
    is_double_buffered: bool = False
    reused: Stage | None = None  # the producer whose buffer this stage overwrites

    @staticmethod
    def from_stage(stage: Stage, name: str) -> Plan:
        """Return the default plan of `stage`: one serial loop per axis, in row-major layout."""
        nest = Nest({}, ()).append_axes(stage, 0, stage.axes, is_reduction=False)
        if (reduction := find_reduction(stage.body)) is not None:
            nest = nest.append_axes(stage, 0, reduction.args[1:], is_reduction=True)
        updates = [
            Nest({}, ()).append_axes(stage, definition, update.axes, is_reduction=False)
            for definition, update in enumerate(stage.updates, 1)
        ]
        layout = Layout(tuple(map(Dimension, range(len(stage.shape)))))
        return Plan(name, stage.body, stage.updates, (nest, *updates), layout)

    @cached_property
    def reads(self) -> tuple[tuple[Expr, ...], ...]:
        """The READ nodes of each definition."""
        mask = self.nests[0].mask
        groups = [[self.body] if mask is None else [self.body, mask]]
        return tuple(
            tuple(find_reads(group))
            for group in (*groups, *(update.expressions for update in self.updates))
        )

    @cached_property
    def producers(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(get_tensor(expr) for group in self.reads for expr in group))

    @cached_property
    def epilogue_producers(self) -> set[Tensor]:
        """The tensors that the body reads outside its reduction."""
        epilogue_nodes = iterate_nodes([self.body], lambda expr: expr.op is not Op.REDUCE)
        return {get_tensor(expr) for expr in epilogue_nodes if expr.op is Op.READ}


Plans = Mapping[Stage, Plan]


def match_float16_term(body: Expr) -> Expr | None:
    """Return the float16 product if `body` sums products of widened float16 values, or None."""
    reduction = find_reduction(body)
    if reduction is None or reduction.combiner is not Op.ADD or reduction.args[0].op is not Op.MUL:
        return None
    a, b = (factor.args[0] if factor.op is Op.CAST else factor for factor in reduction.args[0].args)
    return a * b if a.dtype == b.dtype == "float16" else None


def find_required_stages(
    plans: Plans, outputs: Iterable[Stage], through_packed: bool = True
) -> list[Stage]:
    """Return `outputs` and the stages that they depend on, producers first.

    If `through_packed` is false, the search excludes precomputed producers.
    """

    def list_producers(stage: Stage) -> list[Stage]:
        stages = (producer for producer in plans[stage].producers if isinstance(producer, Stage))
        return [producer for producer in stages if through_packed or not plans[producer].packed]

    return list(iterate_postorder(outputs, list_producers))


def find_ancestors(plans: Plans, stage: Stage) -> set[Tensor]:
    """Return every other tensor that `stage` depends on, directly or indirectly."""
    return {
        producer
        for consumer in find_required_stages(plans, [stage])
        for producer in plans[consumer].producers
    } - {stage}


def find_consumers(plans: Plans, tensor: Tensor) -> list[Stage]:
    """Return the other stages that read `tensor`."""
    return [
        stage for stage, plan in plans.items() if stage is not tensor and tensor in plan.producers
    ]


def get_nest(plans: Plans, loop: Loop) -> Nest:
    return plans[loop.stage].nests[loop.definition]


def iterate_enclosing_loops(plans: Plans, at: Loop | None) -> Iterator[Loop]:
    """Yield the loop `at` and every loop that encloses it, innermost first."""
    while at is not None:
        nest = get_nest(plans, at)
        yield from reversed(nest.order[: nest.position[at] + 1])
        at = plans[at.stage].at

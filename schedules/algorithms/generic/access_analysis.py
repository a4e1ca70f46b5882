"""Analyze the memory accesses of a loop nest, and estimate the cost of vectorizing each loop."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import is_

from schedules.machine import MAX_LANES, Machine
from tir import (
    MAX_MERGED_STORES,
    MAX_SHUFFLED_STRIDE,
    Expr,
    Loop,
    Schedule,
    Size,
    Stage,
    Tensor,
    get_lane_stride,
)
from tir.ir import dtypes, index, scalar, sizes
from tir.ir.dtypes import INDEX
from tir.ir.expr import iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import Update, find_reads, get_pad_value, get_tensor
from tir.ir.symbolic_bounds import collect_coefficients

_OPERATION_COSTS = {"const": 0, "div": 6, "rem": 20, "sqrt": 8, "pow": 40}
_OPERATION_COSTS |= dict.fromkeys(scalar.LIBRARY_FUNCTIONS, 14)
OPERATIONS_PER_CYCLE = 2
GATHER_OPERATIONS, SCATTER_OPERATIONS, EMULATED_MASK_OPERATIONS = 2, 3, 3  # per lane
SHUFFLE_OPERATIONS = 2  # per unit of stride
MAX_VECTOR_TO_SCALAR_COST_RATIO = 1.5  # above this, a nest stays scalar
TRANSPOSE_OPERATIONS = 5  # operations for each vector of a tile that is transposed in registers
LANE_REDUCTION_OPERATIONS = 12  # operations that combine the lanes of an accumulator


def count_operations(roots: Iterable[Expr], axes: frozenset[Expr] | None = None) -> int:
    """Estimate the instruction count of `roots`, or of the parts that depend on `axes`."""
    values = (expr for expr in iterate_nodes(roots) if expr.dtype != INDEX)
    varying = (expr for expr in values if axes is None or not axes.isdisjoint(expr.free_variables))
    return sum(_OPERATION_COSTS.get(expr.op, 1) for expr in varying)


def estimate_extent(size: Size) -> int:
    """Return the typical value of `size`, or a larger estimate if its maximum is far larger."""
    return max(sizes.get_typical(size), math.ceil(math.sqrt(sizes.get_max(size))))


def _estimate_distance(stride: Size | None) -> int:
    """Return the magnitude of `stride`. A run-time stride never allows a shuffle."""
    if stride is None or isinstance(stride, int):
        return abs(stride or 0)
    return max(*map(abs, sizes.get_bounds(stride)), MAX_SHUFFLED_STRIDE + 1)


def _get_stride(offset: Expr, axis: Expr) -> Size | None:
    """Return the step of `offset` between adjacent values of `axis`, or None if it varies."""
    coefficients = collect_coefficients(offset)
    others = (atom for atom in coefficients if atom is not None and atom is not axis)
    return None if any(axis in x.free_variables for x in others) else coefficients.get(axis, 0)


@dataclass(frozen=True)
class Access:
    tensor: Tensor
    indices: tuple[Expr, ...]
    offset: Expr
    frequency: float  # the fraction of the nest's iterations that execute it
    guard_axes: frozenset[Expr] = frozenset()  # the axes that its predicate depends on
    is_store: bool = False


@dataclass(frozen=True)
class LoopGroup:
    """Adjacent loops, outermost first, that can be fused without changing any access pattern."""

    loops: tuple[Loop, ...]
    axes: frozenset[Expr]
    size: Size
    strides: tuple[Size | None, ...]  # in each access; None where the steps are irregular
    is_reduction: bool
    is_sequential: bool  # an iteration may depend on the previous one

    @property
    def extent(self) -> int:
        """The estimated iteration count, used for scheduling decisions."""
        return estimate_extent(self.size)


@dataclass(frozen=True)
class AccessAnalysis:
    loop_groups: tuple[LoopGroup, ...]  # outermost first
    accesses: tuple[Access, ...]
    expressions: tuple[Expr, ...]
    can_cache_reads: bool  # whether its inputs can be cached a tile at a time
    lanes: int
    machine: Machine

    @property
    def iteration_count(self) -> int:
        return math.prod(loop_group.extent for loop_group in self.loop_groups)

    @property
    def reduction_length(self) -> int:
        """The number of terms reduced into each result."""
        return math.prod(
            loop_group.extent for loop_group in self.loop_groups if loop_group.is_reduction
        )

    def estimate_cycles(self, vector: LoopGroup | None) -> float:
        """Return the cycles of the nest with `vector` vectorized, or scalar if it is None."""
        steps, cost = float(self.iteration_count), float(count_operations(self.expressions) + 1)
        if vector is not None:
            lanes = min(self.lanes, vector.extent)
            steps *= math.ceil(vector.extent / lanes) / vector.extent
            for access, stride in zip(self.accesses, vector.strides, strict=True):
                cost += access.frequency * self._estimate_access_overhead(
                    access, stride, vector, lanes
                )
            if vector.is_reduction:
                cost += (
                    LANE_REDUCTION_OPERATIONS * self.iteration_count / self.reduction_length / steps
                )
        return steps * cost / OPERATIONS_PER_CYCLE

    def estimate_max_cycles(self, vector: LoopGroup | None) -> float:
        """Return `estimate_cycles(vector)`, scaled to the maximum of the run-time sizes."""
        growth = math.prod(sizes.get_max(group.size) / group.extent for group in self.loop_groups)
        return self.estimate_cycles(vector) * growth

    def _estimate_access_overhead(
        self, access: Access, stride: Size | None, vector: LoopGroup, lanes: int
    ) -> float:
        """Return the operations that `access` at `stride` needs beyond a contiguous access."""
        has_masks = self.machine.target.masked_memory
        if not has_masks and not access.guard_axes.isdisjoint(vector.axes):
            return EMULATED_MASK_OPERATIONS * lanes
        if stride in (0, 1):
            return 0
        if access.is_store and (interleaved := self.find_interleaved_group(vector)):
            return interleaved.extent
        if has_masks and isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED_STRIDE:
            return SHUFFLE_OPERATIONS * abs(stride)
        if access in self.find_transposed_reads(vector):
            return TRANSPOSE_OPERATIONS
        return lanes * (SCATTER_OPERATIONS if access.is_store else GATHER_OPERATIONS)

    def find_transposed_reads(self, vector: LoopGroup) -> list[Access]:
        """Return the reads that are strided along `vector` and can use a transpose tile."""
        transposed_group = self.find_transposed_group(vector)
        if (
            not self.can_cache_reads
            or transposed_group is None
            or sizes.get_max(transposed_group.size) < MAX_SHUFFLED_STRIDE
        ):
            return []
        tensors = [access.tensor for access in self.accesses]
        return [
            access
            for access, lane_stride, transposed_stride in zip(
                self.accesses, vector.strides, transposed_group.strides, strict=True
            )
            if transposed_stride == 1
            and _estimate_distance(lane_stride) > MAX_SHUFFLED_STRIDE
            and not (access.is_store or access.guard_axes or tensors.count(access.tensor) > 1)
            and all(at.op in (Op.VAR, Op.CONST) for at in access.indices)
            and all(
                len(loop_group.axes) == 1 == sum(at in loop_group.axes for at in access.indices)
                for loop_group in (vector, transposed_group)
            )
        ]

    def choose_vector_group(self) -> LoopGroup | None:
        """Return the loop group to vectorize, or None if scalar code is clearly faster."""
        if any(map(_is_indirect_store, self.accesses)):
            return None
        options = [
            loop_group for loop_group in reversed(self.loop_groups) if not loop_group.is_sequential
        ]
        best = min(options, key=self.estimate_cycles, default=None)
        max_cycles = MAX_VECTOR_TO_SCALAR_COST_RATIO * self.estimate_cycles(None)
        return None if best is None or self.estimate_cycles(best) > max_cycles else best

    def find_interleaved_group(self, vector: LoopGroup) -> LoopGroup | None:
        """Return a short loop group whose stores fill the gaps between the lanes of `vector`."""
        stride = vector.strides[0]
        if self.reduction_length > 1 or stride not in range(2, MAX_MERGED_STORES + 1):
            return None
        groups = (x for x in self.loop_groups if x.strides[0] == 1 and x.size == stride)
        return next((x for x in groups if not x.is_sequential), None)

    def find_transposed_group(self, vector: LoopGroup) -> LoopGroup | None:
        """Return a loop group that is contiguous in an access where `vector` is strided."""
        interleaved = self.find_interleaved_group(vector)
        for loop_group in reversed([x for x in self.loop_groups if x is not interleaved]):
            pairs = zip(self.accesses, vector.strides, loop_group.strides, strict=True)
            transposed = any(a.frequency == 1 and v not in (0, 1) and r == 1 for a, v, r in pairs)
            if transposed and not (loop_group.is_reduction or loop_group.is_sequential):
                return loop_group
        return None


def _is_indirect_store(access: Access) -> bool:
    """Return whether `access` stores at an index that is read from the same tensor."""
    reads = find_reads(access.indices)
    return access.is_store and any(get_tensor(read) is access.tensor for read in reads)


def _get_definition(s: Schedule, stage: Stage, definition: int) -> Update:
    plan = s.plans[stage]
    if definition:
        return plan.updates[definition - 1]
    return Update(stage.axes, stage.axes, plan.body, scalar.TRUE)


def _find_axis_divisor(expressions: Sequence[Expr], axis: Expr) -> int | None:
    """Return a factor of the extent of `axis` by which `expressions` divide it, if any."""
    for expr in iterate_nodes(expressions):
        divides = expr.op in (Op.FLOORDIV, Op.MOD) and expr.args[0] is axis
        if divides and axis.extent % expr.divisor == 0:
            return expr.divisor
    return None


def _collect_accesses(stage: Stage, update: Update, epilogue_frequency: float) -> list[Access]:
    offset = index.compute_offset(update.indices, stage.strides)
    accesses = [
        Access(
            stage,
            update.indices,
            offset,
            epilogue_frequency,
            update.where.free_variables,
            is_store=True,
        )
    ]
    for read in find_reads(update.expressions):
        tensor, pad_value = get_tensor(read), get_pad_value(read)
        limits = zip(read.args, tensor.shape, strict=True)
        guarded_axes = [
            at.free_variables
            for at, n in limits
            if pad_value is not None and not index.is_within(at, n)
        ]
        frequency = (
            1 if any(axis.op is Op.AXIS for axis in read.free_variables) else epilogue_frequency
        )
        offset = index.compute_offset(read.args, tensor.strides)
        accesses.append(
            Access(tensor, read.args, offset, frequency, frozenset().union(*guarded_axes))
        )
    return accesses


def _find_indices_used_as_values(update: Update) -> list[Expr]:
    """Return the index expressions that `update` uses as values, not only as addresses."""
    users = (e for e in iterate_nodes(update.expressions) if e.op not in (Op.READ, Op.REDUCE))
    return [arg for e in users if e.dtype != INDEX for arg in e.args if arg.dtype == INDEX]


def _carries_dependence(stage: Stage, update: Update, axis: Expr) -> bool:
    """Return False if each iteration of `axis` accesses a disjoint slice of `stage`."""
    self_reads = [read.args for read in find_reads(update.expressions) if get_tensor(read) is stage]
    return not any(
        at.free_variables == {axis}
        and get_lane_stride(at, axis)
        and all(other[n] is at for other in self_reads)
        for n, at in enumerate(update.indices)
    )


def _is_contiguous_run(stage: Stage, update: Update, axis: Expr) -> bool:
    """Return whether the innermost `axis` stores adjacent elements, and scans none of them.

    A read that is invariant in `axis` may still alias a store, which `vectorize` checks.
    """
    offset = index.compute_offset(update.indices, stage.strides)
    self_reads = (read for read in find_reads(update.expressions) if get_tensor(read) is stage)
    return (
        axis is update.axes[-1]
        and _get_stride(offset, axis) == 1
        and all(
            axis not in read.free_variables or all(map(is_, read.args, update.indices, strict=True))
            for read in self_reads
        )
    )


def analyze_accesses(
    s: Schedule,
    stage: Stage,
    definition: int,
    machine: Machine,
    extents: Mapping[Expr, int],
    fixed_axes: Collection[Expr] = (),
) -> tuple[Schedule, AccessAnalysis]:
    """Split the axes that `definition` of `stage` divides by a constant, and analyze its loops.

    `extents` has the extents of axes that are computed only in part. The axes in `fixed_axes` are
    neither split nor fused.
    """
    nest, update = s.plans[stage].nests[definition], _get_definition(s, stage, definition)
    depth = math.prod(
        max(estimate_extent(axis.extent), 1)
        for loop, axis in nest.axes.items()
        if loop in nest.reduction_loops
    )
    accesses, values = (
        _collect_accesses(stage, update, 1 / depth),
        _find_indices_used_as_values(update),
    )
    loops = {}
    for loop, axis in nest.axes.items():
        can_split = not definition and axis not in extents and axis not in set(fixed_axes)
        factor = (
            _find_axis_divisor([*(a.offset for a in accesses), *values], axis)
            if can_split
            else None
        )
        if factor is None or loop in nest.reduction_loops:
            loops[loop] = axis, axis
            continue
        s = s.split(loop, factor)
        outer = index.make_variable(f"{axis}.outer", axis.extent // factor)
        inner = index.make_variable(f"{axis}.inner", factor)
        loops |= {loop.outer: (outer, axis), loop.inner: (inner, axis)}
        substitute = scalar.Substitution({axis: outer * factor + inner})
        accesses = [replace(access, offset=substitute(access.offset)) for access in accesses]
        values = list(map(substitute, values))
    single_loops = [
        LoopGroup(
            (loop,),
            frozenset((axis, original_axis)),
            extents.get(axis, axis.extent),
            tuple(_get_stride(access.offset, axis) for access in accesses),
            loop in nest.reduction_loops,
            bool(definition)
            and _carries_dependence(stage, update, axis)
            and not _is_contiguous_run(stage, update, axis),
        )
        for loop, (axis, original_axis) in loops.items()
    ]
    single_loops = [loop_group for loop_group in single_loops if loop_group.extent > 1]
    if not definition:  # order the loops by the largest tensor's strides
        largest = max(range(len(accesses)), key=lambda n: _count_accessed_elements(single_loops, n))
        single_loops.sort(
            key=lambda loop_group: (
                loop_group.is_reduction,
                -_estimate_distance(loop_group.strides[largest]),
            )
        )
    unfusable_axes = frozenset(fixed_axes).union(
        *(v.free_variables for v in values), *(a.guard_axes for a in accesses)
    )
    loop_groups: list[LoopGroup] = []
    for loop_group in single_loops:
        if (
            loop_groups
            and loop_group.axes.isdisjoint(extents)
            and _can_fuse_groups(loop_groups[-1], loop_group, unfusable_axes)
        ):
            last = loop_groups.pop()
            joined, size = last.loops + loop_group.loops, last.size * loop_group.size
            loop_group = replace(
                loop_group, loops=joined, axes=last.axes | loop_group.axes, size=size
            )
        loop_groups.append(loop_group)
    item_sizes = [
        dtypes.get_itemsize(e.dtype) for e in iterate_nodes([update.value]) if e.dtype != INDEX
    ]
    lanes = min(machine.target.vector_bytes // min(max(item_sizes), 4), MAX_LANES)
    can_cache_reads = not (definition or nest.reduction_loops or extents or fixed_axes)
    return s, AccessAnalysis(
        tuple(loop_groups), tuple(accesses), update.expressions, can_cache_reads, lanes, machine
    )


def _count_accessed_elements(loop_groups: Sequence[LoopGroup], access: int) -> int:
    return math.prod(loop_group.extent for loop_group in loop_groups if loop_group.strides[access])


def _can_fuse_groups(outer: LoopGroup, inner: LoopGroup, unfusable_axes: frozenset[Expr]) -> bool:
    if outer.is_reduction != inner.is_reduction or outer.is_sequential or inner.is_sequential:
        return False
    pairs = zip(outer.strides, inner.strides, strict=True)
    dense = all(
        inner_stride is not None and outer_stride == inner_stride * inner.size
        for outer_stride, inner_stride in pairs
    )
    return dense and unfusable_axes.isdisjoint(outer.axes | inner.axes)

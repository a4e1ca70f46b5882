"""Reorder, tile, vectorize and parallelize the loop nests of a group of stages."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from schedules.algorithms.generic.access_analysis import (
    AccessAnalysis,
    LoopGroup,
    analyze_accesses,
    count_operations,
    estimate_extent,
)
from schedules.algorithms.generic.placement import StageGroup
from schedules.components.copies import cache_transpose_tile
from schedules.layout_costs import CACHE_CONFLICT_STRIDE_BYTES
from schedules.machine import Machine
from tir import MAX_SHUFFLED_STRIDE, Expr, Loop, Schedule, ScheduleError, Size, Stage, fused
from tir.ir import dtypes, sizes
from tir.scheduling.loops import Tail

TASKS_PER_THREAD = 8  # enough to make load imbalance negligible
MAX_UNROLLED_OPERATIONS = 64  # per loop body; more only increases code size
SHORT_LOOP_EXTENT = 4  # a loop up to this extent is fully unrolled
MAX_UNROLLED_UPDATE_STEPS = 8
MAX_SEQUENTIAL_ROW_TILES = 16  # per step of a sequential loop, enough for the prefetcher
TRANSPOSED_BLOCK = 32
CONFLICT_BLOCK_FACTOR = 4  # enlarges the block when the vectorized loop has set conflicts
MIN_FACTORED_REDUCTION_LENGTH = 32  # terms, to justify several accumulators per result
ROW_BLOCK_L1_FRACTION = 0.25
MAX_SQUARE_OPERATIONS = 8
MAX_REDUCTION_PARTITIONS = 16  # of one parallel reduction
MAX_SERIAL_RESULT_TILES = 8  # around a parallel reduction, each of which forks once
MIN_TASK_FRACTION = 0.5  # of `min_parallel_cycles`, per iteration of a run-time parallel loop
PARTITION_BLOCK_CYCLES = 2000  # per round-robin block of a run-time reduction


@dataclass
class _NestBuilder:
    """A loop nest under construction, ordered as `outer`, `reduction_loops`, `tile`, `vector`."""

    s: Schedule
    extents: dict[Loop, Size] = field(default_factory=dict)
    outer: list[Loop] = field(default_factory=list)
    reduction_loops: list[Loop] = field(default_factory=list)
    tile: list[Loop] = field(default_factory=list)
    vector: list[Loop] = field(default_factory=list)
    unrolled: list[Loop] = field(default_factory=list)
    factored: list[Loop] = field(default_factory=list)

    @staticmethod
    def from_analysis(
        s: Schedule, stage: Stage, definition: int, analysis: AccessAnalysis
    ) -> _NestBuilder:
        """Fuse each loop group of `analysis`, and move the unit-extent loops outermost."""
        nontrivial_loops = [
            loop for loop_group in analysis.loop_groups for loop in loop_group.loops
        ]
        unit_loops = [loop for loop in s.loops(stage, definition) if loop not in nontrivial_loops]
        nest = _NestBuilder(s.reorder(*unit_loops, *nontrivial_loops) if nontrivial_loops else s)
        if unit_reduction_loops := [
            x for x in unit_loops if x in s.plans[stage].nests[definition].reduction_loops
        ]:
            nest.reduction_loops += unit_reduction_loops
            nest.extents |= dict.fromkeys(unit_reduction_loops, 1)
        for loop_group in analysis.loop_groups:
            nest.s = nest.s.fuse(*loop_group.loops) if len(loop_group.loops) > 1 else nest.s
            nest.extents[_get_fused_loop(loop_group)] = loop_group.size
            (nest.reduction_loops if loop_group.is_reduction else nest.outer).append(
                _get_fused_loop(loop_group)
            )
        return nest

    def split_loop(self, loop: Loop, factor: int, tail: Tail = "peel") -> Loop:
        """Split `loop` by `factor`, replace it with its outer loop, and return its inner loop."""
        self.s = self.s.split(loop, factor, tail)
        extent = self.extents[loop]
        self.extents |= {
            loop.outer: sizes.ceildiv(extent, factor),
            loop.inner: min(sizes.get_max(extent), factor),
        }
        for loops in (self.outer, self.reduction_loops, self.tile):
            loops[:] = [loop.outer if other == loop else other for other in loops]
        return loop.inner

    def fuse_outer_loops(self, count: int, task_count: int, max_tasks: float) -> Loop | None:
        """Fuse up to `count` outer loops, until they have at least `task_count` iterations.

        With run-time sizes, the fused loop has at most about `max_tasks` iterations at the maximum
        sizes. A small input then has one iteration, which wakes no other thread.
        """
        fused_loops: list[Loop] = []
        is_static = sizes.is_static(self.extents.values())
        for loop in self.outer[:count]:
            min_count, max_count = sizes.get_bounds(self.count_iterations(fused_loops))
            if min_count >= task_count:
                break
            extent = sizes.get_max(self.extents[loop])
            factor = 1 if is_static else math.ceil(max_count * extent / max(max_tasks, 2))
            if factor == 1:
                fused_loops.append(loop)
                continue
            if factor < extent:
                self.outer.insert(len(fused_loops) + 1, self.split_loop(loop, factor, "guard"))
                fused_loops.append(loop.outer)
            break
        if sizes.get_max(self.count_iterations(fused_loops)) < 2:
            return None
        self.s = self.s.fuse(*fused_loops)
        self.outer[: len(fused_loops)] = [fused(*fused_loops)]
        return self.outer[0]

    def count_iterations(self, loops: list[Loop]) -> Size:
        return sizes.compute_product(self.extents[loop] for loop in loops)

    def reorder_loops(self) -> None:
        if order := [*self.outer, *self.reduction_loops, *self.tile, *self.vector]:
            self.s = self.s.reorder(*order)

    def annotate_loops(self, parallel: Loop | None) -> Schedule:
        s = self.s.rfactor(*self.factored) if self.factored else self.s
        s = s.unroll(*self.unrolled) if self.unrolled else s
        s = s.vectorize(*self.vector) if self.vector else s
        return s if parallel is None else s.parallel(parallel)


def _get_fused_loop(loop_group: LoopGroup) -> Loop:
    return fused(*loop_group.loops)


def _has_short_sequential_loop(analysis: AccessAnalysis) -> bool:
    """Return whether the innermost loop of an update is sequential, and short enough to unroll."""
    return any(
        x.is_sequential and isinstance(x.size, int) and x.size <= MAX_UNROLLED_UPDATE_STEPS
        for x in analysis.loop_groups[-1:]
    )


def _choose_split_factor(extent: Size, max_factor: int) -> int:
    """Return a divisor of `extent` in (`max_factor` / 2, `max_factor`], or else `max_factor`."""
    max_factor = min(max_factor, sizes.get_max(extent))
    return next((n for n in range(max_factor, max_factor // 2, -1) if extent % n == 0), max_factor)


def _choose_transpose_block(
    analysis: AccessAnalysis, vector: LoopGroup, transposed_group: LoopGroup
) -> int:
    """Return the block size along `transposed_group`.

    Rows with a page-multiple stride map to the same cache set, so a block accesses few of them.
    """

    def has_set_conflicts(loop_group: LoopGroup) -> bool:
        pairs = zip(analysis.accesses, loop_group.strides, strict=True)
        steps = (
            stride * dtypes.get_itemsize(access.tensor.dtype) for access, stride in pairs if stride
        )
        return any(step % CACHE_CONFLICT_STRIDE_BYTES == 0 for step in steps)

    if has_set_conflicts(transposed_group):
        return max(TRANSPOSED_BLOCK // 2, _choose_tile_width(analysis, vector))
    return TRANSPOSED_BLOCK * (CONFLICT_BLOCK_FACTOR if has_set_conflicts(vector) else 1)


def _choose_tile_width(analysis: AccessAnalysis, vector: LoopGroup) -> int:
    """Return the width of the transpose tile for `vector`.

    Square tiles need the fewest shuffles, but only a small body can be unrolled that far.
    """
    is_small_body = count_operations(analysis.expressions) <= MAX_SQUARE_OPERATIONS
    square = (
        is_small_body and analysis.lanes // 2 < vector.extent and analysis.lanes <= TRANSPOSED_BLOCK
    )
    return max(analysis.lanes if square else 0, MAX_SHUFFLED_STRIDE)


@dataclass(frozen=True)
class Tiler:
    machine: Machine
    vectors: int
    rows: int
    threaded: bool

    @property
    def _task_count(self) -> int:
        return TASKS_PER_THREAD * max(self.machine.threads, 2)  # the run-time count may be larger

    def _should_parallelize(self, cycles: float) -> bool:
        return self.threaded and cycles > self.machine.costs.min_parallel_cycles

    def _count_max_tasks(self, cycles: float) -> float:
        """Return the maximum task count for which `cycles` of work amortize the task overhead."""
        return cycles / (MIN_TASK_FRACTION * self.machine.costs.min_parallel_cycles)

    def schedule_group(self, s: Schedule, group: StageGroup) -> Schedule:
        s = (
            self._schedule_row_blocks(s, group)
            if group.members
            else self._schedule_definition(s, group.root, 0)
        )
        for definition in range(1, len(group.root.updates) + 1):
            for tiler in dict.fromkeys((self, replace(self, threaded=False))):
                with suppress(ScheduleError):  # the dependence analysis may reject this loop order
                    s = tiler._schedule_definition(s, group.root, definition)
                    break
        return s

    def _schedule_definition(
        self, s: Schedule, stage: Stage, definition: int, extents: Mapping[Expr, int] | None = None
    ) -> Schedule:
        """Schedule `definition` of `stage`, restricted to `extents` if inside a consumer's loop."""
        s, analysis = analyze_accesses(s, stage, definition, self.machine, extents or {})
        nest, vector = (
            _NestBuilder.from_analysis(s, stage, definition, analysis),
            analysis.choose_vector_group(),
        )
        cycles = analysis.estimate_max_cycles(vector)
        is_parallel = extents is None and self._should_parallelize(cycles)
        sequential_loops = [
            _get_fused_loop(loop_group)
            for loop_group in analysis.loop_groups
            if loop_group.is_sequential
        ]
        if vector is not None:
            self._vectorize_nest(nest, analysis, vector)
        elif _has_short_sequential_loop(analysis):
            nest.unrolled.append(sequential_loops[-1])
        serial_count = len(sequential_loops)
        if is_parallel:
            serial_count += self._move_sequential_loops_inward(nest, sequential_loops)
        parallel = None
        min_tile_count, max_tile_count = sizes.get_bounds(nest.count_iterations(nest.outer))
        has_few_results = min_tile_count <= 1 and max_tile_count <= MAX_SERIAL_RESULT_TILES
        if is_parallel and nest.reduction_loops and has_few_results:
            parallel = self._partition_reduction(nest, cycles / max_tile_count)
        nest.reorder_loops()
        if is_parallel and parallel is None:
            parallel = nest.fuse_outer_loops(
                len(nest.outer) - serial_count,
                self._task_count,
                self._count_max_tasks(cycles),
            )
        s = nest.annotate_loops(parallel)
        if (
            vector is not None
            and (transposed_group := analysis.find_transposed_group(vector)) is not None
        ):
            for access in analysis.find_transposed_reads(vector):
                dimensions = {at: dimension for dimension, at in enumerate(access.indices)}
                rows, columns = (dimensions[x] for x in (*vector.axes, *transposed_group.axes))
                width = _choose_tile_width(analysis, vector)
                s = cache_transpose_tile(s, access.tensor, rows, columns, nest.tile[0], width)
        return s

    def _move_sequential_loops_inward(
        self, nest: _NestBuilder, sequential_loops: list[Loop]
    ) -> int:
        """Move `sequential_loops` inside the others, and return how many loops remain inside them.

        A part of the innermost loop remains inside, so that each step accesses a long range.
        """
        innermost = nest.outer[-1:] if sequential_loops and nest.vector else []
        nest.outer.sort(key=sequential_loops.__contains__)
        if not innermost or innermost[0] in sequential_loops:
            return 0
        extent = estimate_extent(nest.extents[innermost[0]])
        factor = min(extent // max(self.machine.threads, 2), MAX_SEQUENTIAL_ROW_TILES)
        if factor < 2:
            return 0
        nest.outer.append(nest.split_loop(innermost[0], factor, "guard"))
        return 1

    def _partition_reduction(self, nest: _NestBuilder, cycles: float) -> Loop | None:
        """Return a loop over partial results of a reduction that takes at most `cycles`."""
        loop = max(nest.reduction_loops, key=lambda other: sizes.get_max(nest.extents[other]))
        extent, others = nest.extents[loop], list(nest.reduction_loops)
        if sizes.get_max(extent) < MAX_REDUCTION_PARTITIONS:
            return None
        partition_count = min(max(self.machine.threads, 2), MAX_REDUCTION_PARTITIONS)
        if isinstance(extent, int) and sizes.is_static(nest.extents[x] for x in nest.outer):
            nest.split_loop(loop, math.ceil(extent / partition_count), "guard")
            partition_loops = [loop.outer]
        elif cycles < partition_count * PARTITION_BLOCK_CYCLES:
            return None
        else:  # a split factor is constant, so blocks are assigned round-robin
            block = math.ceil(sizes.get_max(extent) * PARTITION_BLOCK_CYCLES / cycles)
            nest.split_loop(loop, block, "guard")
            partition_loops = [
                nest.split_loop(loop.outer, partition_count, "guard"),
                loop.outer.outer,
            ]
        nest.reduction_loops = [*partition_loops, *(loop.inner if x == loop else x for x in others)]
        nest.factored.append(partition_loops[0])
        return partition_loops[0]

    def _vectorize_nest(
        self,
        nest: _NestBuilder,
        analysis: AccessAnalysis,
        vector: LoopGroup,
        vector_loop: Loop | None = None,
    ) -> None:
        """Vectorize the group `vector`. If its loop is already split, `vector_loop` replaces it."""
        loop, transposed_group = (
            vector_loop or _get_fused_loop(vector),
            analysis.find_transposed_group(vector),
        )
        operation_count = count_operations(analysis.expressions, vector.axes) + 1
        count = max(min(self.vectors, MAX_UNROLLED_OPERATIONS // operation_count), 1)
        interleaved = analysis.find_interleaved_group(vector)
        if interleaved is not None:
            count = max(count // interleaved.extent, 1)
        if vector.is_reduction:
            count = max(count // self._unroll_and_jam(nest, analysis), min(count, 2))
            count = max(min(count, vector.extent // (SHORT_LOOP_EXTENT * analysis.lanes)), 1)
            nest.reduction_loops.sort(key=lambda other: other == loop)
        elif transposed_group is not None and _get_fused_loop(transposed_group) in nest.outer:
            count = 1
            nest.tile.append(
                nest.split_loop(
                    _get_fused_loop(transposed_group),
                    _choose_transpose_block(analysis, vector, transposed_group),
                )
            )
            if analysis.find_transposed_reads(vector):
                nest.tile.append(
                    nest.split_loop(nest.tile[-1], _choose_tile_width(analysis, vector))
                )
            if (
                analysis.find_transposed_reads(vector)
                or sizes.get_max(transposed_group.size) <= SHORT_LOOP_EXTENT
            ):
                nest.unrolled.append(nest.tile[-1])
        elif analysis.reduction_length > 1:
            count = min(2 * count, self.machine.target.registers // 2)
        count = _choose_split_factor(sizes.ceildiv(nest.extents[loop], analysis.lanes), count)
        inner = nest.split_loop(loop, count * analysis.lanes)
        if (
            not vector.is_reduction
            and vector_loop is None
            and transposed_group is None
            and not nest.reduction_loops
        ):
            nest.outer.sort(key=lambda other: other == loop.outer)
        nest.tile.append(inner)
        # Unrolling fixes a static tail's lengths. A run-time tail masks only its last vector.
        tail: Tail = "guard" if isinstance(vector.size, int) else "peel"
        nest.vector.append(nest.split_loop(inner, analysis.lanes, tail))
        nest.unrolled.append(inner.outer)
        if interleaved is not None and (member_loop := _get_fused_loop(interleaved)) in nest.outer:
            nest.outer.remove(member_loop)  # Adjacent stores merge into one dense store.
            nest.tile.append(member_loop)
            nest.unrolled.append(member_loop)
        if vector.is_reduction:
            nest.factored += [inner.outer, inner.inner]
        elif (
            nest.reduction_loops
            and (accumulator_count := self.vectors // count) > 1
            and analysis.reduction_length >= MIN_FACTORED_REDUCTION_LENGTH
        ):
            # Add independent accumulators to hide the latency of the reduction.
            accumulator_loop = nest.split_loop(nest.reduction_loops[-1], accumulator_count)
            nest.tile.insert(0, accumulator_loop)
            nest.unrolled.append(accumulator_loop)
            nest.factored.append(accumulator_loop)

    def _unroll_and_jam(self, nest: _NestBuilder, analysis: AccessAnalysis) -> int:
        """Unroll and jam the results that reuse an operand, and return their count."""
        result_count = 1
        for loop_group in reversed(analysis.loop_groups):
            pairs = zip(analysis.accesses, loop_group.strides, strict=True)
            reuses = any(access.frequency == 1 and stride == 0 for access, stride in pairs)
            factor = min(
                loop_group.extent,
                SHORT_LOOP_EXTENT,
                self.machine.target.registers // 4 // result_count,
            )
            if reuses and factor > 1 and _get_fused_loop(loop_group) in nest.outer:
                inner = nest.split_loop(_get_fused_loop(loop_group), factor)
                nest.tile.append(inner)
                nest.unrolled.append(inner)
                result_count *= factor
        return result_count

    def _schedule_row_blocks(self, s: Schedule, group: StageGroup) -> Schedule:
        """Compute the members of `group` per block of rows, so that they stay in cache."""
        root = group.root
        s, analysis = analyze_accesses(s, root, 0, self.machine, {}, group.rows)
        rows = [loop_group for loop_group in analysis.loop_groups if loop_group.axes <= group.rows]
        (last,) = rows[-1].axes
        nest, vector = (
            _NestBuilder.from_analysis(s, root, 0, analysis),
            analysis.choose_vector_group(),
        )
        member_analyses = [
            analyze_accesses(s, member, 0, self.machine, {})[1] for member in group.members
        ]
        cycles = sum(
            other.estimate_max_cycles(other.choose_vector_group())
            for other in (analysis, *member_analyses)
        )
        is_parallel = self._should_parallelize(cycles)
        block = self._choose_row_block(
            group, rows, analysis.lanes if vector is rows[-1] else 1, is_parallel
        )
        # Peeling a run-time tail gains nothing unless a full block has whole vectors.
        is_peeled = isinstance(rows[-1].size, int) or vector is rows[-1]
        inner = nest.split_loop(_get_fused_loop(rows[-1]), block, "peel" if is_peeled else "guard")
        outer_loops = [*map(_get_fused_loop, rows[:-1]), _get_fused_loop(rows[-1]).outer]
        inner_loops = [
            inner if x == outer_loops[-1] else x for x in nest.outer if x not in outer_loops[:-1]
        ]
        nest.outer = inner_loops
        if vector is rows[-1]:
            self._vectorize_nest(nest, analysis, vector, inner)
        elif vector is not None and vector not in rows:
            self._vectorize_nest(nest, analysis, vector)
        nest.outer[:0] = outer_loops
        nest.reorder_loops()
        parallel = None
        if is_parallel:
            max_tasks = self._count_max_tasks(cycles)
            parallel = nest.fuse_outer_loops(len(outer_loops), self._task_count, max_tasks)
        block_loops = (outer_loops[-1], outer_loops[-1].inner)
        at = next((loop for loop in block_loops if loop in nest.outer), nest.outer[0])
        s = nest.annotate_loops(parallel)
        for member, alignment in group.members.items():
            root_axes = {
                axis: root_axis for axis, root_axis in alignment.items() if root_axis in group.rows
            }
            extents = {
                axis: block if root_axis is last else 1 for axis, root_axis in root_axes.items()
            }
            s = self._schedule_definition(s.compute_at(member, at), member, 0, extents)
        return s

    def _choose_row_block(
        self, group: StageGroup, rows: list[LoopGroup], lanes: int, is_parallel: bool
    ) -> int:
        """Return the number of rows per block, rounded to vectors of `lanes` rows."""
        row_count = sizes.compute_product(loop_group.size for loop_group in rows)
        stages = (group.root, *group.members)
        total_bytes = sum(stage.size * dtypes.get_itemsize(stage.dtype) for stage in stages)
        count = estimate_extent(row_count)
        row_bytes = estimate_extent(total_bytes) / count
        max_rows = min(
            self.rows, int(self.machine.target.l1_bytes * ROW_BLOCK_L1_FRACTION / row_bytes / lanes)
        )
        if is_parallel:
            max_rows = min(max_rows, count // lanes // self._task_count)
        extent = rows[-1].size
        factor = _choose_split_factor(sizes.ceildiv(extent, lanes), max(max_rows, 1))
        return min(factor * lanes, sizes.get_max(extent))

"""Convolution and matmul as register tiles over packed weights."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import ClassVar, Self

import tir
from schedules.algorithm import Algorithm
from schedules.algorithms.weight_streams import WeightStreams
from schedules.components.copies import cache_transpose_tile, schedule_contiguous_copy
from schedules.components.gemm import MIN_IN_PLACE_CHANNELS, GemmProblem, make_gemm_problem
from schedules.components.gemm_stages import GemmStages, make_gemm_stages
from schedules.components.packing import pack_weights
from schedules.components.register_tile import (
    MAX_ROWS,
    Tile,
    balance_block_size,
    choose_tail,
    compute_smooth_max,
    list_block_sizes,
)
from schedules.knobs import check_choice, check_condition, check_range, knob, optional_knob
from schedules.layout_costs import estimate_strided_broadcast_cycles
from schedules.machine import Machine
from schedules.workloads.definitions import Conv, Matmul, Pool, Workload
from tir import Loop, Schedule, Size, Stage, sizes
from tir.ir import dtypes
from tir.scheduling.loops import Tail
from tir.target import CACHE_LINE

BLOCK_SIZES = (48, 100, 200, 400, 800)  # rows
MAX_BLOCK = 16384  # rows; bounds per-thread scratch memory, and leaves blocks for every thread
MAX_IMAGES_PER_TASK = 8  # bounds per-thread scratch memory
MAX_TILE_CANDIDATES = 8
# A reduction this short, with at least this many output vectors per row, is bound by its stores,
# which are fastest as one sequential stream.
STORE_BOUND_STEPS, STORE_BOUND_VECTORS = 3, 8
LONG_REDUCTION_STEPS = 16
MAX_PANEL = {"float16": 192, "float32": 256}  # terms per accumulator; bounds the rounding error
MIN_PANEL, PANEL_ALIGNMENT = 16, 8  # steps
L1_PANEL_FRACTION, L2_PANEL_FRACTION = Fraction(2, 3), Fraction(1, 6)  # of the cache's size
MAX_UNPACKED_ROW_TILES = 2  # that read run-time weights in place
STRIDED_COPY_COST_PER_LANE = 0.5  # in contiguous vector copies
BOUNDS_CHECK_CYCLES = 1.5  # per row and tap
L3_OVERLAP_FACTOR = 3  # arithmetic hides all but one in this many cycles of L3 traffic
EXPOSED_PADDING_FRACTION = 0.5  # of the padded rows' arithmetic, in a memory-bound tile
WEIGHT_UNPACK_CYCLES = 0.5  # per vector, where several instructions emulate a dot product
STEP_PREFETCH_OVERHEAD = 0.04  # relative, on a core that issues one instruction per cycle


def _is_gemm(workload: Workload) -> bool:
    views = (*workload.inputs, *workload.outputs)
    return isinstance(workload, Conv | Matmul) and all(view.size for view in views)


def _get_max_panel(gemm: GemmProblem) -> int:
    step_count = math.prod(gemm.max_sizes[2:])
    return min(step_count, MAX_PANEL.get(gemm.step_dtype, step_count))


def _count_vectors(gemm: GemmProblem, machine: Machine) -> Size:
    return sizes.ceildiv(gemm.extents[1], machine.get_lane_count(gemm.step_dtype))


def _has_dynamic_rows(gemm: GemmProblem) -> bool:
    return not isinstance(gemm.extents[0], int)


def _prepare_gemm(
    workload: Workload, machine: Machine, is_per_image: bool = False
) -> tuple[GemmProblem, Machine, int]:
    """Return the GEMM problem, `machine` with its instruction's costs, and the vectors per row.

    The vector count is for the typical sizes.
    """
    assert isinstance(workload, Conv | Matmul)
    gemm = make_gemm_problem(workload, machine.target, is_per_image)
    if dot := gemm.instruction:
        machine = replace(
            machine, multiply_add_cost=dot.cost, scratch_registers=dot.scratch_registers
        )
    return (
        gemm,
        machine,
        math.ceil(gemm.sizes[1] / machine.get_lane_count(gemm.step_dtype)),
    )


@dataclass(frozen=True)
class Direct(Algorithm):
    """A GEMM in which a task computes `block` row tiles of one of `slices` column partitions.

    For each tile width of columns, a task iterates over the weights in panels of about `panel`
    steps, and runs every tile of the block on one panel before the next. With `order="rows"`, each
    row tile covers all the columns instead, so that the output is written sequentially.

    If the row count is dynamic, `block` is an upper bound: blocks are balanced at run time.
    """

    name = "direct"
    may_overwrite_operands = True
    # Properties of the reduction loop, which subclasses override.
    prefetch_modes: ClassVar[tuple[str, ...]] = ("tile", "step")
    can_unroll_steps: ClassVar[bool] = True
    panel_tail: ClassVar[Tail] = "peel"
    extra_data_passes: ClassVar[int] = 0  # over a task's data, before its tiles run

    rows: int = knob("rows")
    vectors: int = knob("vectors")
    panel: int = knob("panel")
    block: int = knob("block")
    slices: int = knob("slices")
    prefetch: str = knob("prefetch")  # part of the next panel per "tile", per "step", or "none"
    order: str = optional_knob("order", "columns", "rows")
    unroll: int = optional_knob("unroll", 1, 2, 4)  # steps
    pack_data: bool = optional_knob("pack_data", False, True)  # copy a task's rows contiguously
    recache: bool = optional_knob("recache", False, True)  # swap L1 and L2 as the prefetch level

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if not _is_gemm(workload):
            return
        gemm, machine, vectors = _prepare_gemm(workload, machine)
        if not cls._is_applicable(gemm):
            return
        row_counts = dict.fromkeys((gemm.extents[0], gemm.max_sizes[0]))
        rankings = (cls._rank_tiles(gemm, machine, rows, vectors) for rows in row_counts)
        tile_count = MAX_TILE_CANDIDATES // len(row_counts)
        for tile in dict.fromkeys(tile for tiles in rankings for tile in tiles[:tile_count]):
            panels = cls._list_panel_sizes(gemm, tile, machine)
            partitions = cls._list_partitions(gemm, tile, machine, vectors)
            for panel, partition in itertools.product(panels, partitions):
                yield cls(tile.rows, tile.vectors, panel, *partition)

    @classmethod
    def _rank_tiles(
        cls, gemm: GemmProblem, machine: Machine, rows: Size, vectors: int
    ) -> list[Tile]:
        """Return the candidate tiles for `rows` by `vectors`, fastest first."""

        def estimate_cycles_per_step(tile: Tile) -> float:
            steps = cls._list_panel_sizes(gemm, tile, machine)[0]
            cost = partial(cls._estimate_tile_cycles, gemm=gemm, machine=machine, steps=steps)
            return tile.sum_tile_costs(rows, _count_vectors(gemm, machine), cost) / steps

        has_constant_stride = gemm.conv is None and not _has_dynamic_rows(gemm)
        max_rows = MAX_ROWS if has_constant_stride else machine.costs.address_register_count
        if math.prod(gemm.max_sizes[2:]) <= STORE_BOUND_STEPS and vectors >= STORE_BOUND_VECTORS:
            max_rows = 1
        tiles = cls._generate_tiles(machine, sizes.get_typical(rows) or 1, vectors, max_rows)
        return sorted(tiles, key=estimate_cycles_per_step)

    @classmethod
    def _list_partitions(
        cls, gemm: GemmProblem, tile: Tile, machine: Machine, vectors: int
    ) -> list[tuple[int, int, str]]:
        """Return the candidate (`block`, `slices`, `prefetch`) values for `tile`."""
        rows = gemm.max_sizes[0]
        tile_count = math.ceil(rows / tile.rows)
        target_sizes = [size / tile.rows for size in BLOCK_SIZES]
        if _has_dynamic_rows(gemm):
            target_sizes += [MAX_UNPACKED_ROW_TILES] * (not gemm.weight.constant)
            blocks = sorted({min(math.ceil(size), tile_count) for size in target_sizes})
        else:
            target_sizes.append(min(rows, MAX_BLOCK) / tile.rows)
            blocks = list_block_sizes(tile_count, target_sizes, machine)
        slice_counts = sorted({1, min(machine.threads, math.ceil(vectors / tile.vectors))})
        return list(itertools.product(blocks, slice_counts, cls._list_prefetch_modes(gemm, tile)))

    def list_size_variants(self, workload: Workload, machine: Machine) -> Iterator[Algorithm]:
        """Yield variants with the same `vectors`, the only knob that affects weight packing."""
        gemm, machine, vectors = _prepare_gemm(workload, machine)
        if _has_dynamic_rows(gemm):
            yield from WeightStreams.list_variants(gemm, machine, self.vectors)
            for rows in self._list_variant_heights(gemm, machine):
                tile = Tile(rows, self.vectors)
                for block, slices, prefetch in self._list_partitions(gemm, tile, machine, vectors):
                    yield replace(self, rows=rows, block=block, slices=slices, prefetch=prefetch)

    def _list_variant_heights(self, gemm: GemmProblem, machine: Machine) -> Iterable[int]:
        max_rows = min(gemm.max_sizes[0], machine.costs.address_register_count)
        tiles = self._generate_tiles(machine, max_rows, self.vectors, max_rows)
        heights = [tile.rows for tile in tiles if tile.vectors == self.vectors]
        return range(max([self.rows, *heights]), 0, -1)

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        check_condition(_is_gemm(workload), "the kernel is not a non-empty convolution or matmul")
        gemm, machine, _ = _prepare_gemm(workload, machine)
        vectors = sizes.get_max(_count_vectors(gemm, machine))
        rows, is_constant = gemm.max_sizes[0], gemm.weight.constant
        Tile(self.rows, self.vectors).check_legal(machine, rows, vectors)
        self._check_panel(gemm)
        check_range("block", self.block, math.ceil(min(rows, MAX_BLOCK) / self.rows))
        check_range("slices", self.slices, math.ceil(vectors / self.vectors))
        check_choice("prefetch", self.prefetch, ("none", *self.prefetch_modes * is_constant))
        check_choice("order", self.order, ("columns", "rows") if is_constant else ("columns",))
        can_unroll = self.can_unroll_steps and gemm.max_sizes[3] >= MIN_IN_PLACE_CHANNELS
        check_choice("unroll", self.unroll, (1, 2, 4) if can_unroll else (1,))
        is_contiguous = gemm.data.strides[-1] == 1
        check_choice("pack_data", self.pack_data, (False, True) if is_contiguous else (False,))
        check_choice("recache", self.recache, (False, True))

    def _is_per_image(self, workload: Workload) -> bool:
        """Return whether each tile must stay within one image of `workload`."""
        return False

    def _check_panel(self, gemm: GemmProblem) -> None:
        check_range("panel", self.panel, _get_max_panel(gemm))

    def _can_vary_knob(self, knob: str, workload: Workload, machine: Machine) -> bool:
        gemm, machine, vectors = _prepare_gemm(workload, machine)
        _, _, taps, depth = gemm.sizes
        if knob == "order":
            in_l2 = not machine.estimate_l2_miss_rate(
                taps * depth * vectors * machine.target.vector_bytes
            )
            return in_l2 and gemm.weight.constant and vectors > self.vectors * self.slices
        if knob == "recache":
            return self.prefetch != "none"
        if knob == "unroll":
            return (
                self.can_unroll_steps
                and machine.target.broadcast != "lane"
                and depth >= LONG_REDUCTION_STEPS
            )
        return (
            gemm.in_place_view is not None
            and depth >= LONG_REDUCTION_STEPS
            and gemm.data.strides[-1] == 1
            and not (gemm.conv and _has_dynamic_rows(gemm))  # a task may copy whole images
        )

    @classmethod
    def _generate_tiles(
        cls, machine: Machine, row_count: int, vector_count: int, max_rows: int
    ) -> Iterator[Tile]:
        return Tile.generate_candidates(machine, row_count, vector_count, max_rows=max_rows)

    @classmethod
    def _estimate_strided_input_cycles(cls, layer: Conv | Pool, machine: Machine) -> float:
        return estimate_strided_broadcast_cycles(layer, machine)

    @classmethod
    def _is_applicable(cls, gemm: GemmProblem) -> bool:
        return True

    @classmethod
    def _list_panel_sizes(cls, gemm: GemmProblem, tile: Tile, machine: Machine) -> list[int]:
        """Return the panel sizes for `tile`: an L1-resident size and an L2-streamed size."""
        max_panel = _get_max_panel(gemm)
        row_bytes = tile.vectors * machine.target.vector_bytes
        limits = (
            machine.target.l1_bytes * L1_PANEL_FRACTION,
            machine.target.l2_bytes * L2_PANEL_FRACTION,
        )
        return sorted({min(max_panel, max(MIN_PANEL, limit // row_bytes)) for limit in limits})

    @classmethod
    def _list_prefetch_modes(cls, gemm: GemmProblem, tile: Tile) -> tuple[str, ...]:
        """Return the candidate `prefetch` values for `tile`.

        A single row tile reads the weights sequentially, which the hardware prefetcher handles.
        """
        if not gemm.weight.constant or gemm.max_sizes[0] <= tile.rows:
            return ("none",)
        may_have_one_tile = sizes.get_min(gemm.extents[0]) <= tile.rows
        return (*cls.prefetch_modes, *["none"] * may_have_one_tile)

    @classmethod
    def _estimate_tile_cycles(
        cls, tile: Tile, gemm: GemmProblem, machine: Machine, steps: float, streaming: bool = False
    ) -> float:
        cycles = tile.estimate_cycles(machine, steps, streaming=streaming)
        if _has_dynamic_rows(gemm) and machine.scratch_registers:
            # Without this cost, avoiding padded rows would favor one-row tiles.
            cycles += steps * tile.vectors * WEIGHT_UNPACK_CYCLES
        return cycles

    def _estimate_configured_tile_cycles(
        self, tile: Tile, gemm: GemmProblem, machine: Machine, steps: float, streaming: bool
    ) -> float:
        """Return `_estimate_tile_cycles`, adjusted for this configuration's other knobs."""
        return self._estimate_tile_cycles(tile, gemm, machine, steps, streaming)

    def _split_reduction(self, gemm: GemmProblem) -> tuple[int, int]:
        """Return the number of tap loops outside a panel, and a panel's steps per tap."""
        taps, depth = gemm.taps, gemm.max_sizes[3]
        if self.panel < depth:
            panel_steps = depth / math.ceil(depth / self.panel)
            return len(taps), math.ceil(panel_steps / PANEL_ALIGNMENT) * PANEL_ALIGNMENT
        outer_tap_counts = (
            n for n in range(len(taps) + 1) if math.prod(taps[n:]) * depth <= self.panel
        )
        return next(outer_tap_counts), depth

    def _estimate_gemm_cycles(
        self, gemm: GemmProblem, machine: Machine, panel_count: int, streaming: bool
    ) -> float:
        """Return the cycles of all the tiles of one matrix in the batch of `gemm`."""
        _, _, taps, depth = gemm.sizes
        bounds_check_count = taps / panel_count if gemm.conv and gemm.in_place_view else 0

        def estimate_tile_cycles(tile: Tile) -> float:
            tile_cycles = self._estimate_configured_tile_cycles(
                tile, gemm, machine, taps * depth / panel_count, streaming
            )
            return tile_cycles + BOUNDS_CHECK_CYCLES * bounds_check_count * tile.rows

        tile = Tile(self.rows, self.vectors)
        return panel_count * tile.sum_tile_costs(
            gemm.extents[0], _count_vectors(gemm, machine), estimate_tile_cycles
        )

    def _compute_block_size(self, gemm: GemmProblem, machine: Machine, rows: Size) -> Size:
        """Return the number of row tiles in a task, if `gemm` has `rows` rows."""
        if not _has_dynamic_rows(gemm):
            return self.block
        batch_terms = sizes.get_terms(sizes.compute_product(gemm.batch))
        task_count_factor = self.slices * math.gcd(*(scale for _, scale in batch_terms))
        partition_count = machine.threads // math.gcd(machine.threads, task_count_factor)
        _, _, taps, depth = gemm.max_sizes
        tile_operations = self.rows * sizes.get_max(_count_vectors(gemm, machine)) * taps * depth
        min_size = math.ceil(machine.costs.min_parallel_operations / 2 / tile_operations)
        tile_count = sizes.ceildiv(rows, self.rows)
        return balance_block_size(tile_count, self.block, partition_count, min_size)

    def _count_images_per_task(self, gemm: GemmProblem) -> Size:
        """Return the number of images that fill one block, if `gemm` has one matrix per image."""
        image_count, tile_count = gemm.batch[1], sizes.ceildiv(gemm.extents[0], self.rows)
        capacity = sizes.minimum(self.block // tile_count, MAX_IMAGES_PER_TASK)
        return sizes.maximum(sizes.minimum(capacity, image_count), 1)

    def cycles(self, workload: Workload, machine: Machine) -> float:
        gemm, machine, vectors = _prepare_gemm(workload, machine)
        (rows, _, taps, depth), vector_bytes = gemm.sizes, machine.target.vector_bytes
        outer_tap_count, width = self._split_reduction(gemm)
        panel_count = math.prod(gemm.taps[:outer_tap_count]) * math.ceil(depth / width)
        streaming = not machine.fits_in_l1(taps * depth / panel_count * self.vectors * vector_bytes)
        block = sizes.get_typical(self._compute_block_size(gemm, machine, rows))
        block_rows = min(rows, block * self.rows)
        matrix_count, weight_matrix_count = gemm.matrix_counts
        total_pass_count = math.ceil(vectors / self.vectors)
        pass_count = math.ceil(total_pass_count / self.slices)
        task_count = machine.count_tasks_per_thread(
            matrix_count * math.ceil(rows / block_rows) * self.slices
        )

        # The remaining terms are for the largest task.
        column_fraction, row_fraction = pass_count / total_pass_count, block_rows / rows
        compute_cycles = (
            self._estimate_gemm_cycles(gemm, machine, panel_count, streaming)
            * column_fraction
            * row_fraction
        )
        weight_bytes = taps * depth * vectors * vector_bytes * column_fraction
        data_bytes = (
            gemm.data.typical_size
            * dtypes.get_itemsize(gemm.data.dtype)
            / matrix_count
            * row_fraction
        )
        partial_bytes = block_rows * self.vectors * vector_bytes * (panel_count > 1)
        working_set = data_bytes + partial_bytes
        l3_bytes = (
            (data_bytes + 2 * partial_bytes * panel_count)
            * pass_count
            * machine.estimate_l2_miss_rate(working_set)
        )
        compute_cycles += machine.estimate_l3_cycles(l3_bytes) / L3_OVERLAP_FACTOR
        out_bytes = (
            block_rows * gemm.sizes[1] * column_fraction * dtypes.get_itemsize(gemm.out.dtype)
        )
        compute_cycles += machine.estimate_cross_core_cycles(
            (data_bytes + 2 * out_bytes) * (1 - 1 / self.slices)
        )
        compute_cycles += machine.estimate_l2_cycles(weight_bytes) * (not streaming)
        compute_cycles += self._estimate_packing_cycles(gemm, machine, data_bytes, weight_bytes)
        if self.prefetch == "step":
            compute_cycles *= 1 + STEP_PREFETCH_OVERHEAD / machine.target.issue_width
        elif (
            self.prefetch == "tile"
            and weight_bytes / (CACHE_LINE * pass_count * panel_count * block)
            > machine.costs.max_outstanding_misses
        ):
            compute_cycles += machine.estimate_l3_cycles(weight_bytes)
        weight_miss_rate = machine.estimate_l2_miss_rate(working_set + weight_bytes)
        warm_cycles = machine.estimate_l3_cycles(weight_bytes) * weight_miss_rate
        cold_cycles = (
            machine.estimate_memory_cycles(weight_bytes) if gemm.weight.constant else warm_cycles
        )
        cold_cycles *= 1 if self.prefetch == "none" else machine.costs.prefetch_slowdown
        cold_task_count = min(
            task_count,
            weight_matrix_count * machine.count_tasks_per_thread(self.slices),
        )
        cold_task_cycles = compute_smooth_max([compute_cycles, cold_cycles])
        if self.prefetch == "none" and gemm.weight.constant and rows > self.rows:
            cold_task_cycles = compute_cycles + cold_cycles  # most row tiles load no weights
        padding_fraction = max(1 - rows / self.rows, 0) * _has_dynamic_rows(gemm)
        cold_task_cycles += EXPOSED_PADDING_FRACTION * padding_fraction * compute_cycles
        warm_task_cycles = compute_smooth_max([compute_cycles, warm_cycles])
        warm_task_count = task_count - cold_task_count
        return cold_task_count * cold_task_cycles + warm_task_count * warm_task_cycles

    def _estimate_packing_cycles(
        self, gemm: GemmProblem, machine: Machine, data_bytes: float, weight_bytes: float
    ) -> float:
        """Return the cycles that a task spends copying or scanning its operands."""
        copied_bytes = data_bytes * ((gemm.in_place_view is None) + self.extra_data_passes)
        if not gemm.weight.constant and not self._reads_weights_in_place(gemm):
            copied_bytes += weight_bytes * (
                1
                if gemm.weight.strides[-1] == 1
                else machine.target.lanes * STRIDED_COPY_COST_PER_LANE
            )
        return machine.estimate_l2_cycles(copied_bytes)

    def _reads_weights_in_place(self, gemm: GemmProblem) -> bool:
        """Return whether the weights of `gemm` are read in place instead of being packed.

        This requires a usable layout, and too little reuse to amortize packing.
        """
        is_compatible = gemm.weight.strides[-1] in (0, 1) and gemm.weight.dtype == gemm.step_dtype
        tile_count = self.block if _has_dynamic_rows(gemm) else math.ceil(gemm.sizes[0] / self.rows)
        return is_compatible and tile_count <= MAX_UNPACKED_ROW_TILES

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        is_per_image = self._is_per_image(workload)
        gemm, machine, _ = _prepare_gemm(workload, machine, is_per_image)
        gemm = replace(gemm, copies_data=self.pack_data)
        stages, tile = make_gemm_stages(gemm), Tile(self.rows, self.vectors)
        s = tir.schedule(stages.inputs, [stages.out])
        lanes = machine.get_lane_count(gemm.step_dtype)
        if gemm.instruction is not None:
            s = s.tensorize(s.loops(stages.out)[-1], gemm.instruction)
        *batch, m, k = s.loops(stages.out)[: len(gemm.out.shape)]
        *taps, c = s.loops(stages.out)[len(gemm.out.shape) :]
        outer_tap_count, width = self._split_reduction(gemm)
        rows, (_, columns, tap_count, depth) = gemm.extents[0], gemm.max_sizes
        pass_count = sizes.ceildiv(_count_vectors(gemm, machine), self.vectors)
        s = s.split(m, self.rows, choose_tail(rows))
        s = s.split(m.outer, self._compute_block_size(gemm, machine, rows))
        s = s.split(k, self.vectors * lanes, "peel")
        s = s.split(k.outer, sizes.maximum(sizes.ceildiv(pass_count, self.slices), 1))
        s = s.split(c, width, self.panel_tail if isinstance(gemm.extents[3], int) else "guard")
        row_tiles: tuple[Loop, ...] = (m.outer.inner,)
        if is_per_image and gemm.in_place_view:  # small images share a task, and so its weights
            image = batch[1]
            s = s.split(image, self._count_images_per_task(gemm))
            batch[1], row_tiles = image.outer, (image.inner, *row_tiles)
        tasks = (*batch, k.outer.outer, m.outer.outer)
        panels = (k.outer.inner, *taps[:outer_tap_count], c.outer)
        panels = (*row_tiles, *panels) if self.order == "rows" else (*panels, *row_tiles)
        steps = (*taps[outer_tap_count:], c.inner)
        s = s.reorder(*tasks, *panels, *steps, m.inner, k.inner).fuse(*tasks)
        task = tir.fused(*tasks)

        has_few_channels = depth < min(lanes, MIN_IN_PLACE_CHANNELS)
        is_contiguous = gemm.data.strides[-1] == 1 or gemm.steps_over_last_tap
        can_load_lanes = self.can_unroll_steps and not has_few_channels and is_contiguous
        operand = stages.rows if can_load_lanes else None
        nest = (task, *panels), steps, m.inner, k.inner
        s = tile.schedule_nest(
            s,
            machine,
            *nest,
            operand,
            lanes,
            gemm.accumulates_in_float16,
            self.unroll,
            pad_columns=not isinstance(gemm.extents[1], int),
        )
        s = s.inline(stages.rows)
        # With no loop over taps, LLVM would hoist the unrolled steps' weights, and spill them.
        fits_in_registers = (depth + self.rows) * self.vectors < machine.target.registers
        if (
            has_few_channels
            and self.can_unroll_steps
            and (fits_in_registers or tap_count > 1 or depth <= 2)
        ):
            s = s.unroll(c.inner)
        if machine.should_parallelize(
            workload.max_flops / 2 / min(lanes, columns) / gemm.group_size
        ):
            s = s.parallel(task)
        s = self._schedule_weights(s, gemm, stages.weights, c.outer, lanes)
        if self.prefetch != "none" and self.order == "columns":
            at = m.outer.inner if self.prefetch == "tile" else tile.get_step_loop(s, c.inner)
            level = machine.target.prefetch_level
            s = s.prefetch(stages.weights, c.outer, at, level=3 - level if self.recache else level)
        s = self._refine_schedule(s, machine, stages, m.inner, c.inner, task)
        if isinstance(stages.data, Stage):
            row_padding = lanes * self.pack_data
            s = schedule_contiguous_copy(
                s, machine, stages.data, gemm.data.strides, task, row_padding
            )
        return s

    def _schedule_weights(
        self, s: Schedule, gemm: GemmProblem, weights: Stage, panel: Loop, lanes: int
    ) -> Schedule:
        if gemm.weight.constant:
            s = pack_weights(s, weights, self.vectors * lanes, len(gemm.batch))
            return s.precompute(weights)
        if self._reads_weights_in_place(gemm):
            return s.inline(weights)
        *_, c, k = s.loops(weights)
        s = s.compute_at(weights, panel).split(k, lanes, "peel").vectorize(k.inner)
        if gemm.instruction or gemm.weight.strides[-2] != 1 or gemm.max_sizes[1] < lanes:
            return s
        s = s.split(c, lanes, "peel").reorder(k.outer, c.outer, c.inner).unroll(c.inner)
        return cache_transpose_tile(s, s.inputs[1], -1, -2, c.outer, lanes)

    def _refine_schedule(
        self,
        s: Schedule,
        machine: Machine,
        stages: GemmStages,
        rows: Loop,
        depth: Loop,
        task: Loop,
    ) -> Schedule:
        """Return `s` with a subclass's additional steps, given the tile's and task's loops."""
        return s

"""Block-quantized matmul as register tiles of dot products, scaled after each chunk."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import tir
from schedules.algorithm import Algorithm
from schedules.algorithms.block_dots.stages import (
    BlockStages,
    StepArithmetic,
    choose_arithmetic,
    make_block_stages,
)
from schedules.components.register_tile import Tile, balance_block_size
from schedules.knobs import check_choice, check_condition, check_range, knob, optional_knob
from schedules.machine import Machine
from schedules.workloads.block_format import MAX_CHUNK_SIZE, MIN_CHUNK_SIZE, PANEL_WIDTH
from schedules.workloads.definitions import BlockMatmul, Workload
from tir import Schedule, Size, Stage, sizes
from tir.ir import dtypes
from tir.target import CACHE_LINE

VECTOR_COUNTS = (1, 2, 4, 8)
MAX_ROWS = 8
MAX_STREAMS = 4
TURN_BYTES = 1024  # that one stream reads before the next
BLOCK_ROWS, MAX_BLOCK_ROWS = (64, 128), 1024
L1_PANEL_FRACTION = 0.6
UNROLLED_STEPS = 2  # of an unpacked panel. LLVM reorders a longer sum, and spills its terms
STREAMING_OVERLAP = 0.5  # of the shorter of the first row tile's arithmetic and memory time
SCALING_INSTRUCTIONS = 4  # to initialize, convert, scale and add a chunk's dot product
UNPACK_INSTRUCTIONS = 1.5  # per weight operand
UNROLLED_SLOWDOWN = 1.2  # from the spills of a tile that unpacks its codes
QUANTIZE_CYCLES = 2  # per element of the data


@dataclass(frozen=True)
class BlockDots(Algorithm):
    """A task quantizes `block` row tiles, and multiplies them by one of `slices` column partitions.

    If `panel` is 0, the codes are unpacked in the register tile. The partition is then divided into
    `streams`, which are read in turns. Otherwise `panel` chunks are unpacked at a time, into
    a buffer that every row tile of the task reads.
    """

    name = "block_dots"
    may_overwrite_operands = True

    rows: int = knob("rows")
    vectors: int = knob("vectors")
    panel: int = knob("panel")
    block: int = knob("block")
    slices: int = knob("slices")
    streams: int = knob("streams")
    prefetch: int = optional_knob("prefetch", 0, 1024, 2048)  # bytes ahead

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if not isinstance(workload, BlockMatmul) or not workload.out.size:
            return
        row_count = workload.out.max_shape[-2]
        for tile in _list_tiles(workload, machine):
            tile_count = math.ceil(row_count / tile.rows)
            blocks = sorted({min(math.ceil(x / tile.rows), tile_count) for x in BLOCK_ROWS})
            panels = [0]
            if tile_count > 1 and choose_arithmetic(workload, machine.target).needs_unpacking:
                panels.append(_choose_panel_size(workload, tile, machine))
            strip_count = _count_strips(workload, tile.vectors, machine)
            slice_counts = sorted({1, min(machine.threads, strip_count)})
            for panel, block, slices in itertools.product(panels, blocks, slice_counts):
                can_stream = not panel and tile.vectors * machine.target.lanes == PANEL_WIDTH
                max_streams = min(MAX_STREAMS // tile.rows, strip_count) if can_stream else 1
                for streams in range(1, max(max_streams, 1) + 1):
                    yield cls(tile.rows, tile.vectors, panel, block, slices, streams)

    def list_size_variants(self, workload: Workload, machine: Machine) -> Iterator[Algorithm]:
        """Yield every configuration: they all read the weights in place."""
        return self.space(workload, machine)

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        check_condition(isinstance(workload, BlockMatmul), "the weights are not block-quantized")
        assert isinstance(workload, BlockMatmul)
        check_range("rows", self.rows, MAX_ROWS)
        check_choice("vectors", self.vectors, VECTOR_COUNTS)
        check_range("rows * vectors", self.rows * self.vectors, machine.target.registers)
        check_choice("panel", self.panel, range(workload.block_format.chunk_count + 1))
        check_range("block", self.block, math.ceil(MAX_BLOCK_ROWS / self.rows))
        strip_count = _count_strips(workload, self.vectors, machine)
        check_range("slices", self.slices, strip_count)
        check_range("streams", self.streams, 1 if self.panel else MAX_STREAMS)
        can_prefetch = self._can_vary_knob("prefetch", workload, machine)
        check_choice("prefetch", self.prefetch, (0, 1024, 2048) if can_prefetch else (0,))

    def _compute_block_size(self, row_count: Size, machine: Machine) -> Size:
        partition_count = machine.threads // math.gcd(machine.threads, self.slices)
        return balance_block_size(sizes.ceildiv(row_count, self.rows), self.block, partition_count)

    def _compute_stream_length(self, workload: BlockMatmul, machine: Machine) -> int:
        stream_count = self.slices * self.streams
        return math.ceil(_count_strips(workload, self.vectors, machine) / stream_count)

    def _can_vary_knob(self, knob: str, workload: BlockMatmul, machine: Machine) -> bool:
        """A tile that is wider than a panel has no single address to prefetch from."""
        return not self.panel and self.vectors * machine.target.lanes <= PANEL_WIDTH

    def _estimate_chunk_cycles(
        self, arithmetic: StepArithmetic, machine: Machine, tile_count: int
    ) -> float:
        """Return the cycles of `tile_count` row tiles on one chunk of one tile width of columns."""
        target, step_count = machine.target, arithmetic.step_count
        step_cost = arithmetic.instruction.cost if arithmetic.instruction else 1
        operand_count = step_count * self.vectors
        unpack_count = operand_count * UNPACK_INSTRUCTIONS * arithmetic.needs_unpacking
        operation_count = self.rows * self.vectors * (step_count * step_cost + SCALING_INSTRUCTIONS)
        operation_count += 0 if self.panel else unpack_count
        rows_per_load = target.lanes if target.broadcast == "lane" else 1
        load_count = operand_count + (step_count + 2) * self.rows / rows_per_load
        cycles = operation_count / target.fma_pipes + load_count / target.issue_width
        if unpack_count and not self.panel and self.rows > 1 and target.broadcast != "lane":
            cycles *= UNROLLED_SLOWDOWN
        if arithmetic.instruction is None:  # integer sums are short enough to overlap each other
            cycles = max(cycles, step_count * target.fma_latency)
        panel_cycles = unpack_count / target.fma_pipes + operand_count if self.panel else 0
        return cycles * tile_count + panel_cycles

    def cycles(self, workload: Workload, machine: Machine) -> float:
        assert isinstance(workload, BlockMatmul)
        *batch, row_count, _ = (max(extent, 1) for extent in workload.out.typical_shape)
        block_format = workload.block_format
        tile_count = sizes.get_typical(self._compute_block_size(row_count, machine))
        block_count = math.prod(batch) * math.ceil(row_count / (tile_count * self.rows))
        strip_count = self._compute_stream_length(workload, machine) * self.streams

        # The terms are for one task, until the last statement.
        arithmetic = choose_arithmetic(workload, machine.target)
        chunk_cycles = self._estimate_chunk_cycles(arithmetic, machine, tile_count)
        compute_cycles = chunk_cycles * block_format.chunk_count * strip_count
        weight_bytes = sum(x.typical_size * dtypes.get_itemsize(x.dtype) for x in workload.weights)
        memory_cycles = machine.estimate_stream_cycles(weight_bytes / self.slices, self.streams)
        task_cycles = compute_cycles + memory_cycles
        if not self.panel:
            task_cycles -= STREAMING_OVERLAP * min(compute_cycles / tile_count, memory_cycles)
        data_size = tile_count * self.rows * block_format.depth
        task_cycles += QUANTIZE_CYCLES * data_size
        task_cycles += machine.estimate_cross_core_cycles(data_size * (self.slices > 1))
        return machine.count_tasks_per_thread(block_count * self.slices) * task_cycles

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        assert isinstance(workload, BlockMatmul)
        lanes = machine.target.lanes
        width, length = self.vectors * lanes, self._compute_stream_length(workload, machine)
        stages = make_block_stages(workload, machine.target, self.rows, width, self.streams, length)
        s = tir.schedule(stages.inputs, [stages.out])
        *batch, m, k = s.loops(stages.out)
        s = s.split(m, self.rows).split(k, width, "peel").split(k.inner, lanes)
        s = s.split(m.outer, self._compute_block_size(workload.out.shape[-2], machine))
        s = s.split(k.outer, length).split(k.outer.outer, self.streams)
        column_slice, stream, group = k.outer.outer.outer, k.outer.outer.inner, k.outer.inner
        tasks = (column_slice, *batch, m.outer.outer)
        tile_loops = (stream, m.outer.inner, m.inner, k.inner.outer, k.inner.inner)
        s = s.reorder(*tasks, group, *tile_loops)
        s = s.fuse(*tasks).unroll(k.inner.outer).vectorize(k.inner.inner)
        task = tir.fused(*tasks)
        if machine.should_parallelize(workload.max_flops / 2 / lanes):
            s = s.parallel(task)
        s = self._schedule_tiles(s.compute_at(stages.sums, group), stages, workload, machine)
        s = s.compute_at(stages.records, task)
        return self._schedule_records(s, stages, min(lanes, MIN_CHUNK_SIZE))

    def _schedule_tiles(
        self, s: Schedule, stages: BlockStages, workload: BlockMatmul, machine: Machine
    ) -> Schedule:
        arithmetic, lanes = choose_arithmetic(workload, machine.target), machine.target.lanes
        *outer, tile, group, row, column, chunk = s.loops(stages.sums)
        chunk_bytes = workload.block_format.words_per_chunk * CACHE_LINE
        # Streams that alternate at every chunk share their broadcast data, if there is any.
        has_turns = self.streams > 1 and machine.target.broadcast == "lane"
        turn = math.ceil(TURN_BYTES / chunk_bytes) if has_turns else 0
        s = s.split(chunk, self.panel or turn or workload.block_format.chunk_count)
        s = s.split(column, self.vectors * lanes).split(column.inner, lanes)
        stream, vector, lane = column.outer, column.inner.outer, column.inner.inner
        steps = (stream, chunk.inner) if has_turns else (chunk.inner, stream)
        s = s.reorder(group, chunk.outer, tile, *steps, row, vector, lane)
        s = s.unroll(row, vector).vectorize(lane).cache_write(stream if has_turns else tile)
        s = s.compute_at(stages.dots, steps[-1])
        panel = chunk.outer

        if arithmetic.instruction:
            s = s.tensorize(s.loops(stages.dots)[-1], arithmetic.instruction)
        *outer, row, column, step = s.loops(stages.dots)
        s = Tile(self.rows, self.vectors).schedule_nest(
            s, machine, outer, (step,), row, column, stages.operands, lanes, unroll=UNROLLED_STEPS
        )
        if not self.panel or machine.target.broadcast == "lane":  # each step has its own shift
            s = s.unroll(step.outer)
        s = s.inline(stages.operands)
        if not self.panel:
            s = s.inline(stages.weights)
            if self.prefetch:
                distance = math.ceil(self.prefetch / chunk_bytes)
                s = s.prefetch(
                    stages.inputs[1],
                    outer[-1],
                    distance=distance,
                    level=machine.target.prefetch_level,
                )
            return s
        *_, step, column = s.loops(stages.weights)
        s = s.compute_at(stages.weights, panel).split(column, lanes)
        return s.unroll(step, column.outer).vectorize(column.inner)

    def _schedule_records(self, s: Schedule, stages: BlockStages, lanes: int) -> Schedule:
        *batch, m, block, chunk, field = s.loops(stages.records)
        order = (*batch, m.outer, block, chunk, m.inner, field)
        s = s.storage(stages.records, *order, split={m: self.rows})
        s, data = _vectorize_last_loop(s, stages.records, lanes), stages.data
        s = s.inline(data.value_stages[0])
        # Each stage covers a row, so that the latencies of different blocks overlap.
        for stage in (stages.code_sums, data.peaks, *data.peak_reductions[::-1]):
            if stage in s.plans:  # float32 data has no scales, and signed codes need no sums
                s = _vectorize_last_loop(s.compute_at(stage, m), stage, lanes)
        if data.value_stages[1:]:
            _, mixed, rotated = data.value_stages
            s = _vectorize_last_loop(s.compute_at(rotated, m), rotated, lanes)
            s = _vectorize_last_loop(s.compute_at(mixed, s.loop("rotated", "block")), mixed, lanes)
        return s


def _vectorize_last_loop(s: Schedule, stage: Stage, lanes: int) -> Schedule:
    """Run the last loop of `stage` in vectors of `lanes`, unrolled within a chunk."""
    loop = s.loops(stage)[-1]
    is_reduction = len(s.loops(stage)) > len(stage.shape)
    s = s.split(loop, lanes, "peel").split(loop.outer, MAX_CHUNK_SIZE // lanes, "peel")
    s = s.rfactor(loop.inner) if is_reduction else s
    return s.unroll(loop.outer.inner).vectorize(loop.inner)


def _count_strips(workload: BlockMatmul, vectors: int, machine: Machine) -> int:
    return math.ceil(workload.block_format.column_count / (vectors * machine.target.lanes))


def _list_tiles(workload: BlockMatmul, machine: Machine) -> Iterator[Tile]:
    """Yield the tiles whose dot products fit in the register file.

    So must their float32 sums, on a target whose arithmetic has no memory operands.
    """
    target, instruction = machine.target, choose_arithmetic(workload, machine.target).instruction
    free_registers = target.registers - (instruction.scratch_registers if instruction else 0)
    row_count = min(workload.out.max_shape[-2], MAX_ROWS)
    padded_columns = workload.block_format.panel_count * PANEL_WIDTH
    for rows, vectors in itertools.product(range(1, row_count + 1), VECTOR_COUNTS):
        sum_count = rows * vectors * (target.broadcast == "lane")
        fits = Tile(rows, vectors).count_registers(machine) + sum_count <= free_registers
        width = vectors * target.lanes
        is_too_wide = vectors > rows > 1 and width > PANEL_WIDTH  # it reloads the weights
        if fits and width <= padded_columns and not is_too_wide:
            yield Tile(rows, vectors)


def _choose_panel_size(workload: BlockMatmul, tile: Tile, machine: Machine) -> int:
    """Return a chunk count that divides the depth evenly, and fits in L1 once unpacked."""
    target, chunk_count = machine.target, workload.block_format.chunk_count
    step_count = choose_arithmetic(workload, target).step_count
    unpacked_bytes = chunk_count * step_count * tile.vectors * target.vector_bytes
    panel_count = math.ceil(unpacked_bytes / (target.l1_bytes * L1_PANEL_FRACTION))
    return math.ceil(chunk_count / panel_count)

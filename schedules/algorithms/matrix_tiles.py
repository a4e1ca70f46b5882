"""Convolution and matmul on instructions that multiply two rows by two columns."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import tir
from loopwright_runtime import UserError
from schedules.algorithm import Algorithm
from schedules.components.copies import schedule_contiguous_copy
from schedules.components.gemm import GemmProblem, make_gemm_problem
from schedules.components.gemm_stages import GemmStages, make_gemm_stages
from schedules.components.register_tile import Tile, compute_smooth_max, list_block_sizes
from schedules.knobs import check_range, knob
from schedules.machine import Machine
from schedules.workloads.definitions import Conv, Matmul, Workload
from tir import Expr, Schedule, Stage
from tir.matrix_instructions import MATRIX_SIZE, find_matrix_instruction

# A tile's column k is in pair k % COLUMN_PAIRS, so that the epilogue reads with a constant stride.
COLUMN_PAIRS = 4
TILE_COLUMNS = COLUMN_PAIRS * MATRIX_SIZE
MAX_ROW_PAIRS = 6
MAX_PACKED_L2_FRACTION = 0.25  # that the interleaved rows of a task may occupy
MAX_BLOCK = 64  # tiles
INTERLEAVE_CYCLES = 1.5  # per row and step
EPILOGUE_CYCLES = 1.5  # per accumulator, to store and transpose it


class _MatrixStages(NamedTuple):
    row_pairs: Stage  # [*batch, row tile, *taps, step, pair, row, group]
    column_pairs: Stage  # [*batch, column tile, *taps, step, pair, column, group]
    products: Stage  # [*batch, column tile, row tile, row pair, column pair, row, column]
    out: Stage


def _match_gemm(workload: Workload, machine: Machine) -> GemmProblem | None:
    """Return the GEMM of `workload` if it is static, with constant weights in whole tiles."""
    if not isinstance(workload, Conv | Matmul) or tir.find_size_symbols(workload):
        return None
    if not all(view.size for view in (*workload.inputs, *workload.outputs)):
        return None
    gemm = make_gemm_problem(workload, machine.target)
    rows, columns, *_ = gemm.sizes
    fits = gemm.weight.constant and rows >= MATRIX_SIZE and columns % TILE_COLUMNS == 0
    return gemm if fits and find_matrix_instruction(machine.target, gemm.instruction) else None


def _count_steps(gemm: GemmProblem) -> int:
    _, _, taps, depth = gemm.sizes
    return taps * math.ceil(depth / MATRIX_SIZE)


def _make_matrix_stages(gemm: GemmProblem, stages: GemmStages, pair_count: int) -> _MatrixStages:
    """Restate `stages` with both operands interleaved, in tiles of `pair_count` pairs of rows."""
    assert gemm.instruction is not None
    dot, rank, height = gemm.instruction, len(gemm.batch), pair_count * MATRIX_SIZE
    rows, columns, _, depth = gemm.sizes
    row_tiles, column_tiles = math.ceil(rows / height), columns // TILE_COLUMNS
    reduction_shape, square = (*gemm.taps, math.ceil(depth / MATRIX_SIZE)), (MATRIX_SIZE,) * 2

    def read_row(at: tuple[Expr, ...]) -> Expr:
        tile, *taps, step, pair, row, group = at[rank:]
        m = tir.minimum(tile * height + pair * MATRIX_SIZE + row, rows - 1)
        return stages.rows.padded(0)[*at[:rank], m, *taps, step * MATRIX_SIZE + group]

    def read_column(at: tuple[Expr, ...]) -> Expr:
        tile, *taps, step, pair, column, group = at[rank:]
        k = tile * TILE_COLUMNS + column * COLUMN_PAIRS + pair
        return stages.weights.padded(0)[*at[:rank], *taps, step * MATRIX_SIZE + group, k]

    shape = (*gemm.batch, row_tiles, *reduction_shape, pair_count, *square)
    row_pairs = tir.define_stage("row_pairs", shape, (), read_row)
    shape = (*gemm.weight_batch, column_tiles, *reduction_shape, COLUMN_PAIRS, *square)
    column_pairs = tir.define_stage("column_pairs", shape, (), read_column)
    steps = [tir.axis(f"r{index}", extent) for index, extent in enumerate(reduction_shape)]
    group, part = tir.axis("group", MATRIX_SIZE), tir.axis("part", dot.group_size)

    def sum_products(at: tuple[Expr, ...]) -> Expr:
        column_tile, row_tile, row_pair, column_pair, row, column = at[rank:]
        batch = [x if n != 1 else 0 for x, n in zip(at, gemm.weight_batch, strict=False)]
        a = row_pairs[*at[:rank], row_tile, *steps, row_pair, row, group]
        b = column_pairs[*batch, column_tile, *steps, column_pair, column, group]
        return tir.sum(dot.term(a, b, part), *steps, group, part)

    shape = (*gemm.batch, column_tiles, row_tiles, pair_count, COLUMN_PAIRS, *square)
    products = tir.define_stage("products", shape, (), sum_products)

    def compute_output(at: tuple[Expr, ...]) -> Expr:
        row_tile, row_pair, row = tir.unravel_index(at[-2], (row_tiles, pair_count, MATRIX_SIZE))
        column_tile, column, column_pair = tir.unravel_index(
            at[-1], (column_tiles, MATRIX_SIZE, COLUMN_PAIRS)
        )
        total = products[*at[:rank], column_tile, row_tile, row_pair, column_pair, row, column]
        return gemm.epilogue(tir.cast(total, gemm.result_dtype), stages.inputs[2:], at)

    out = tir.define_stage("out", gemm.out.shape, (), compute_output).strided(gemm.out.strides)
    return _MatrixStages(row_pairs, column_pairs, products, out)


@dataclass(frozen=True)
class MatrixTiles(Algorithm):
    """A GEMM in register tiles of `pairs` pairs of rows by eight columns.

    A task interleaves the rows of `block` tiles, and multiplies them by one of `slices` partitions
    of the columns.
    """

    name = "matrix_tiles"
    may_overwrite_operands = True

    pairs: int = knob("pairs")
    block: int = knob("block")
    slices: int = knob("slices")

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if (gemm := _match_gemm(workload, machine)) is None:
            return
        rows, columns, *_ = gemm.sizes
        slice_counts = sorted({1, min(machine.threads, columns // TILE_COLUMNS)})
        for pairs in range(1, min(MAX_ROW_PAIRS, rows // MATRIX_SIZE) + 1):
            tile_bytes = pairs * _count_steps(gemm) * machine.target.vector_bytes
            capacity = machine.target.l2_bytes * MAX_PACKED_L2_FRACTION // tile_bytes
            tile_count = math.ceil(rows / (pairs * MATRIX_SIZE))
            blocks = list_block_sizes(tile_count, [min(max(capacity, 1), MAX_BLOCK)], machine)
            yield from itertools.starmap(cls, itertools.product([pairs], blocks, slice_counts))

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        if (gemm := _match_gemm(workload, machine)) is None:
            raise UserError(
                "matrix_tiles requires a matrix instruction, static sizes, and constant weights "
                f"with a multiple of {TILE_COLUMNS} columns"
            )
        rows, columns, *_ = gemm.sizes
        check_range("pairs", self.pairs, min(MAX_ROW_PAIRS, rows // MATRIX_SIZE))
        check_range("block", self.block, MAX_BLOCK)
        check_range("slices", self.slices, columns // TILE_COLUMNS)

    def cycles(self, workload: Workload, machine: Machine) -> float:
        gemm = _match_gemm(workload, machine)
        assert gemm is not None
        (rows, columns, *_), steps, target = gemm.sizes, _count_steps(gemm), machine.target
        tile_count, accumulators = (
            math.ceil(rows / (self.pairs * MATRIX_SIZE)),
            self.pairs * COLUMN_PAIRS,
        )
        block, pass_count = (
            min(self.block, tile_count),
            math.ceil(columns / TILE_COLUMNS / self.slices),
        )
        step_cycles = compute_smooth_max(
            [
                accumulators / target.fma_pipes,
                (self.pairs + COLUMN_PAIRS) / target.loads_per_cycle,
                target.fma_latency,
            ]
        )
        overhead = Tile(self.pairs, COLUMN_PAIRS).estimate_cycles(machine, 0)
        tile_cycles = steps * step_cycles + overhead + EPILOGUE_CYCLES * accumulators
        interleave_cycles = INTERLEAVE_CYCLES * steps * self.pairs * MATRIX_SIZE
        compute_cycles = block * (pass_count * tile_cycles + interleave_cycles)
        weight_bytes = pass_count * steps * COLUMN_PAIRS * target.vector_bytes
        task_count = machine.count_tasks_per_thread(
            gemm.matrix_counts[0] * math.ceil(tile_count / block) * self.slices
        )
        cold_cycles = compute_smooth_max(
            [compute_cycles, machine.estimate_memory_cycles(weight_bytes)]
        )
        warm_cycles = compute_smooth_max([compute_cycles, machine.estimate_l3_cycles(weight_bytes)])
        return cold_cycles + (task_count - 1) * warm_cycles

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        gemm = _match_gemm(workload, machine)
        assert gemm is not None
        base, rank = make_gemm_stages(gemm), len(gemm.batch)
        stages = _make_matrix_stages(gemm, base, self.pairs)
        s = tir.schedule(base.inputs, [stages.out]).inline(base.rows).inline(base.weights)
        *batch, m, k = s.loops(stages.out)
        pass_count = math.ceil(gemm.sizes[1] / TILE_COLUMNS / self.slices)
        s = s.split(m, self.pairs * MATRIX_SIZE).split(m.outer, self.block)
        s = s.split(m.inner, MATRIX_SIZE).split(k, TILE_COLUMNS).split(k.outer, pass_count)
        s = s.split(k.inner, COLUMN_PAIRS)
        tasks = (*batch, k.outer.outer, m.outer.outer)
        tile_loops = m.inner.outer, m.inner.inner, k.inner.outer
        s = s.reorder(*tasks, k.outer.inner, m.outer.inner, *tile_loops, k.inner.inner)
        s, task = s.fuse(*tasks), tir.fused(*tasks)
        s = s.unroll(*tile_loops[1:]).vectorize(k.inner.inner)
        if machine.should_parallelize(workload.max_flops / 2 / machine.target.vector_bytes):
            s = s.parallel(task)

        row_pair, column_pair, row, column, *steps, group, part = s.loops(stages.products)[
            rank + 2 :
        ]
        row_tile = s.loops(stages.products)[rank + 1]
        instruction = find_matrix_instruction(machine.target, gemm.instruction)
        assert instruction is not None
        s = s.compute_at(stages.products, k.outer.inner)
        s = s.reorder(*steps, row_pair, column_pair, row, column, group, part)
        s = s.unroll(row_pair, column_pair).cache_write(row_tile).tensorize(row, instruction)
        s = s.precompute(stages.column_pairs)

        *steps, pair, row, group = s.loops(stages.row_pairs)[rank + 1 :]
        s = s.compute_at(stages.row_pairs, task).reorder(pair, *steps, row, group)
        s = s.unroll(row).vectorize(group)
        if isinstance(base.data, Stage):
            s = schedule_contiguous_copy(s, machine, base.data, gemm.data.strides, task)
        return s

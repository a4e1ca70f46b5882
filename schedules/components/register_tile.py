"""The GEMM register tile: the outer product of `rows` scalars and `vectors` weight vectors."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from loopwright_runtime import UserError
from schedules.knobs import check_range
from schedules.machine import Machine
from tir import Loop, Schedule, Size, Stage, Tensor, sizes
from tir.scheduling.loops import Tail

MAX_ROWS = 14
LOOP_INSTRUCTIONS = 3
SMOOTH_MAX_EXPONENT = 8
MAX_LANE_WEIGHT_REGISTERS = 4  # weight vectors held at once, on targets that broadcast lanes
SPARSE_ACCUMULATOR_COUNTS = range(7, 18)  # of the candidate tiles that skip zeros
SPARSE_LOOP_FACTOR = 3  # loop instructions of set-bit iteration, relative to a counted loop
ACCUMULATOR_INSTRUCTIONS = 3  # to initialize, finalize and store one accumulator
MIN_ACCUMULATOR_CYCLES = 0.5
LOOP_EXIT_MISPREDICT_RATE = 0.3  # of a counted loop


def split_extent(size: int, step: int) -> list[tuple[int, int]]:
    """Return (length, count) pairs for the full blocks of `step` in `size`, and for the tail."""
    return [(n, count) for n, count in ((step, size // step), (size % step, 1)) if n and count]


def choose_tail(extent: Size) -> Tail:
    """Return the tail strategy for a register tile's rows.

    A peeled tail of a symbolic `extent` would need guards.
    """
    return "peel" if isinstance(extent, int) else "pad"


def estimate_block_count(extent: Size, block_size: int) -> float:
    """Return the number of blocks in `extent`, averaged over sizes near its typical value."""
    size = sizes.get_typical(extent)
    if isinstance(extent, int) or size <= block_size:
        return math.ceil(size / block_size) or 1
    return (size + (block_size - 1) / 2) / block_size


def list_block_sizes(count: int, target_sizes: Iterable[float], machine: Machine) -> list[int]:
    """Return block sizes near `target_sizes` that balance `count` across blocks and threads."""
    block_counts = {math.ceil(count / size) for size in target_sizes}
    block_counts |= {machine.threads * machine.count_tasks_per_thread(n) for n in block_counts}
    return sorted({math.ceil(count / n) for n in block_counts})


def balance_block_size(count: Size, max_size: int, partition_count: int, min_size: int = 1) -> Size:
    """Return a split factor, from `min_size` to `max_size`, that divides `count` evenly.

    The number of blocks is a multiple of `partition_count`, if `count` is large enough.
    """
    block_count = partition_count * sizes.ceildiv(count, max_size * partition_count)
    block_size = (count - 1) // (block_count or 1) + 1
    return sizes.clamp(block_size, min(min_size, max_size), max_size)


def compute_smooth_max(limits: Sequence[float]) -> float:
    """Return a smooth maximum of `limits`, since execution units never overlap perfectly."""
    return float(sum(limit**SMOOTH_MAX_EXPONENT for limit in limits) ** (1 / SMOOTH_MAX_EXPONENT))


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int

    @staticmethod
    def parse(text: str) -> Tile:
        """Parse `text`, as written by `to_string`."""
        if not (match := re.fullmatch(r"([0-9]{1,3})x([0-9]{1,3})", text)):
            raise UserError(f"a tile must be ROWSxVECTORS, not {text[:20]!r}")
        return Tile(int(match[1]), int(match[2]))

    def to_string(self) -> str:
        """Serialize this tile as a knob value."""
        return f"{self.rows}x{self.vectors}"

    def check_legal(self, machine: Machine, row_count: int, vector_count: int) -> None:
        """Require the tile to fit in `row_count` by `vector_count`, and in the register file."""
        check_range("rows", self.rows, min(row_count, MAX_ROWS))
        check_range(
            "vectors", self.vectors, min(vector_count, machine.target.registers // self.rows)
        )

    @staticmethod
    def generate_candidates(
        machine: Machine,
        row_count: int,
        vector_count: int,
        sparse: bool = False,
        max_rows: int = MAX_ROWS,
    ) -> Iterator[Tile]:
        """Yield, per width, the tiles with the most rows that fit in the register file.

        Also yield the tile with the most rows that leaves no tail.
        """
        registers = machine.target.registers - machine.scratch_registers
        for width in range(1, min(vector_count, registers // 2) + 1):
            heights = range(1, min(row_count, max_rows) + 1)
            legal_heights = [
                n for n in heights if Tile(n, width).count_registers(machine, sparse) <= registers
            ]
            if sparse:  # shorter tiles have more all-zero steps
                selected_heights = [
                    n
                    for n in legal_heights
                    if n * width in SPARSE_ACCUMULATOR_COUNTS or n == legal_heights[-1]
                ]
            else:
                selected_heights = [
                    *legal_heights[-2:],
                    *[n for n in legal_heights if row_count % n == 0][-1:],
                ]
            yield from (Tile(n, width) for n in sorted(set(selected_heights)))

    @staticmethod
    def rank_candidates(
        machine: Machine, row_count: int, vector_count: int, step_count: int
    ) -> list[Tile]:
        """Return the candidates for a dense GEMM with cached operands, fastest first."""
        return sorted(
            Tile.generate_candidates(machine, row_count, vector_count),
            key=lambda tile: tile.sum_tile_costs(
                row_count, vector_count, lambda part: part.estimate_cycles(machine, step_count)
            ),
        )

    def count_registers(self, machine: Machine, sparse: bool = False) -> int:
        target, accumulator_count = machine.target, self.rows * self.vectors
        if target.broadcast == "lane":
            return accumulator_count + self.rows + min(self.vectors, MAX_LANE_WEIGHT_REGISTERS) + 1
        return accumulator_count + min(self.rows, self.vectors) + 1 + (not target.has_fma)

    def estimate_step_cycles(
        self, machine: Machine, sparse: bool = False, streaming: bool = False
    ) -> float:
        """Return the cycles of one reduction step. If `streaming`, weights come from L2."""
        target, multiply_add_count = machine.target, self.rows * self.vectors
        rows_per_load = target.lanes if target.broadcast == "lane" and not sparse else 1
        loads = self.vectors + self.rows / rows_per_load
        overhead_instructions = LOOP_INSTRUCTIONS * (
            SPARSE_LOOP_FACTOR if sparse else 1 / rows_per_load
        )
        overhead_instructions += self.vectors * target.has_paired_loads
        limits = (
            multiply_add_count * machine.multiply_add_cost / target.fma_pipes,
            loads / (target.loads_per_cycle * target.costs.sustained_load_fraction),
            (multiply_add_count * machine.multiply_add_cost + loads + overhead_instructions)
            / target.issue_width,
            target.fma_latency,
            machine.estimate_l2_cycles(self.vectors * target.vector_bytes) * streaming,
        )
        return compute_smooth_max(limits)

    def estimate_cycles(
        self, machine: Machine, steps: float, sparse: bool = False, streaming: bool = False
    ) -> float:
        """Return the cycles to initialize the tile, run `steps` steps, and store it.

        The exit of a `sparse` loop is always mispredicted.
        """
        target, accumulator_count = machine.target, self.rows * self.vectors
        overhead = (
            accumulator_count
            * max(MIN_ACCUMULATOR_CYCLES, ACCUMULATOR_INSTRUCTIONS / target.issue_width)
            + self.rows
        )
        overhead += target.mispredict_cycles * (1 if sparse else LOOP_EXIT_MISPREDICT_RATE)
        return steps * self.estimate_step_cycles(machine, sparse, streaming) + overhead

    def sum_tile_costs(
        self, row_count: Size, vector_count: Size, cost: Callable[[Tile], float]
    ) -> float:
        """Sum `cost` over the full and partial tiles of `row_count` by `vector_count`.

        A symbolic count is padded to whole tiles.
        """
        if not isinstance(vector_count, int):
            column_cost = self.sum_tile_costs(row_count, self.vectors, cost)
            return estimate_block_count(vector_count, self.vectors) * column_cost
        if not isinstance(row_count, int):
            row_cost = self.sum_tile_costs(self.rows, vector_count, cost)
            return estimate_block_count(row_count, self.rows) * row_cost
        return sum(
            vertical_count * horizontal_count * cost(Tile(height, width))
            for height, vertical_count in split_extent(row_count, self.rows)
            for width, horizontal_count in split_extent(vector_count, self.vectors)
        )

    def split_loops(
        self, s: Schedule, rows: Loop, columns: Loop, lanes: int, row_tail: Tail = "peel"
    ) -> Schedule:
        """Split `rows` and `columns` by the tile's size, with `lanes` columns per vector."""
        return s.split(rows, self.rows, row_tail).split(columns, self.vectors * lanes, "peel")

    def schedule_nest(
        self,
        s: Schedule,
        machine: Machine,
        outer_loops: Sequence[Loop],
        reduction: Sequence[Loop],
        rows: Loop,
        columns: Loop,
        operand: Tensor | None,
        lanes: int,
        accumulate_in_float16: bool = False,
        unroll: int = 1,
        pad_columns: bool = False,
    ) -> Schedule:
        """Order the nest as `outer_loops`, `reduction`, then the tile, held in registers.

        If a multiply-add can read one lane of a vector, the broadcast tensor `operand` is loaded in
        vectors along the last reduction loop. Otherwise that loop is unrolled by `unroll`. With
        `pad_columns`, a tile with too few vectors repeats its last vector instead of branching.
        """
        s = s.split(columns, lanes)
        vector = columns.outer
        if pad_columns:
            s = s.split(vector, self.vectors, "pad")
            outer_loops, vector = (*outer_loops, vector.outer), vector.inner
        *taps, depth = reduction
        by_lane = machine.target.broadcast == "lane"
        is_wide = self.vectors > self.rows or by_lane  # the shorter side stays in registers
        tile_loops = (vector, rows) if is_wide else (rows, vector)
        cached = operand if by_lane else None
        if cached is not None or unroll > 1:
            s = s.split(depth, unroll if cached is None else lanes, "peel").unroll(depth.inner)
            reduction = (*taps, depth.outer, depth.inner)
        s = s.reorder(*outer_loops, *reduction, *tile_loops, columns.inner)
        if cached is not None:
            s = _cache_broadcast_operand(s, cached, depth.outer)
        return (
            s.unroll(*tile_loops)
            .vectorize(columns.inner)
            .cache_write(outer_loops[-1], accumulate_in_float16)
        )

    @staticmethod
    def get_step_loop(s: Schedule, depth: Loop) -> Loop:
        """Return the loop that iterates over `depth` after `schedule_nest`."""
        return depth if depth in s.loops(depth.stage) else depth.outer


def _cache_broadcast_operand(s: Schedule, operand: Tensor, at: Loop) -> Schedule:
    name = f"{s.names[at.stage]}_lanes"
    s = s.cache_read(operand, at.stage, name)
    cached: Stage = s.tensor(name)
    *rows, lane = s.loops(cached)
    return s.compute_at(cached, at).unroll(*rows).vectorize(lane)

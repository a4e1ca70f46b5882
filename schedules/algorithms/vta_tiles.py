"""Tile an offloaded layer into VTA's scratchpads, with loads and stores that overlap the GEMM."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple, Self

import tir
from loopwright_runtime.vta.geometry import Geometry, MemoryType
from loopwright_runtime.vta.timing import ALU_STEP_CYCLES, PORT_BYTES
from schedules.algorithm import Algorithm
from schedules.knobs import check_choice, check_condition, check_range, knob
from schedules.machine import Machine
from schedules.workloads.definitions import Offloaded, Workload
from schedules.workloads.offloaded import ConvStep, StepStages, VectorStep, define_stages
from tir import Loop, Schedule, Stage
from tir.vta import VtaIntrinsics, get_intrinsics

MAX_CONFIGURATIONS = 48
MAX_CHUNKS = 1 << 17  # bounds the length of a stream
CONSECUTIVE_TILE_COUNTS = 8
# The simulator's memory is free and has no latency. These terms prefer less traffic and fewer
# instructions among the tilings that it cannot tell apart.
CYCLES_PER_BYTE, CYCLES_PER_TRANSFER = 0.02, 3


class _Chunks(NamedTuple):
    """How one tile runs a convolution: in `chunk_count` chunks of `channel_blocks` blocks."""

    chunk_count: int
    channel_blocks: int
    inp_elements: int  # of one chunk
    wgt_elements: int


@dataclass(frozen=True)
class VtaTiles(Algorithm):
    """Accumulate one output tile at a time, from chunks of input channels.

    A tile has `images`, `filter_blocks`, `rows` and `columns`, and a chunk has at most
    `channel_blocks`. With `keeps_weights`, the weights of a tile's filters stay in the scratchpad
    for all its positions; otherwise each chunk's are double-buffered.
    """

    name = "vta_tiles"

    images: int = knob("images")
    filter_blocks: int = knob("filter_blocks")
    rows: int = knob("rows")
    columns: int = knob("columns")
    channel_blocks: int = knob("channel_blocks")
    keeps_weights: bool = knob("keeps_weights")

    @property
    def tile(self) -> tuple[int, int, int, int]:
        return self.images, self.filter_blocks, self.rows, self.columns

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if isinstance(workload, Offloaded):
            shapes = _strip_immediates(workload)
            yield from (cls(*knobs) for knobs in _list_best_tilings(shapes, _get_geometry(machine)))

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        check_condition(isinstance(workload, Offloaded), "the kernel is not offloaded")
        assert isinstance(workload, Offloaded)
        names = "images", "filter_blocks", "rows", "columns"
        for name, value, extent in zip(names, self.tile, workload.out.max_shape, strict=False):
            check_range(name, value, extent)
        check_range("channel_blocks", self.channel_blocks, _count_channel_blocks(workload))
        check_choice("keeps_weights", self.keeps_weights, (False, True))
        chunks = self._plan_chunks(workload, _get_geometry(machine))
        check_condition(chunks, "the tile does not fit in the scratchpads")
        chunk_count = math.prod(self._count_tiles(workload)) * sum(x.chunk_count for x in chunks)
        check_condition(
            chunk_count <= MAX_CHUNKS or self in self.space(workload, machine),
            f"the tile is too small: the stream would have {chunk_count} chunks",
        )

    def cycles(self, workload: Offloaded, machine: Machine) -> float:
        geometry = _get_geometry(machine)
        return self.estimate_cycles(workload, self._plan_chunks(workload, geometry), geometry)

    def schedule(self, workload: Offloaded, machine: Machine) -> Schedule:
        geometry, inputs = _get_geometry(machine), workload.make_placeholders()
        vta, chunks = get_intrinsics(geometry), iter(self._plan_chunks(workload, geometry))
        stages, out = define_stages(workload.steps, inputs, workload.out.max_shape)
        s = tir.schedule(inputs, [out])
        n, k, h, w, lane = s.loops(out)
        for loop, factor in zip((n, k, h, w), self.tile, strict=True):
            s = s.split(loop, factor)
        s = s.reorder(k.outer, n.outer, h.outer, w.outer, n.inner, k.inner, h.inner, w.inner)
        s = s.tensorize(lane, vta.store)
        for part in reversed(stages):
            s = s.compute_at(part.result, w.outer)
            if isinstance(part.step, VectorStep):
                s = _schedule_vector_step(s, part, k.outer, vta)
        for part in stages:
            if isinstance(part.step, ConvStep):
                weight_loop = k.outer if self.keeps_weights else None
                s = _schedule_conv(s, part, next(chunks).channel_blocks, weight_loop, vta)
        for previous, part in pairwise(stages):
            s = s.reuse_buffer(part.result, previous.result)
        return s.set_scope(stages[0].result, vta.acc, double_buffer=True)

    def _count_tiles(self, workload: Offloaded) -> list[int]:
        return [-(-n // size) for n, size in zip(workload.out.max_shape, self.tile, strict=False)]

    def _plan_chunks(self, workload: Offloaded, geometry: Geometry) -> list[_Chunks]:
        """Return the chunks of each convolution, or [] if the tile does not fit."""
        acc_elements = 2 * math.prod(self.tile) + _count_vectors(workload) * self.filter_blocks
        if acc_elements > geometry.get_depth(MemoryType.ACC):
            return []
        plans, kept_elements = list[_Chunks](), 0
        for step, (_, total_blocks, *window, _, _) in workload.convolutions:
            inp = self.images * math.prod(step.compute_input_extents(window, self.tile[2:]))
            inp *= self.filter_blocks if step.is_blockwise else 1
            wgt = self.filter_blocks * math.prod(window)
            kept_elements += wgt * total_blocks * self.keeps_weights
            blocks = min(
                self.channel_blocks if not plans else total_blocks,
                total_blocks,
                geometry.get_depth(MemoryType.INP) // (2 * inp),
                total_blocks
                if self.keeps_weights
                else geometry.get_depth(MemoryType.WGT) // (2 * wgt),
            )
            if not blocks or kept_elements > geometry.get_depth(MemoryType.WGT):
                return []
            count = -(-total_blocks // blocks)
            blocks = -(-total_blocks // count)
            plans.append(_Chunks(count, blocks, inp * blocks, wgt * blocks))
        return plans

    def estimate_cycles(
        self, workload: Offloaded, chunks: list[_Chunks], geometry: Geometry
    ) -> float:
        """Return the cycles of the slower of loading and computing, plus the pipeline's ends."""
        block, tile_counts = geometry.block_size, self._count_tiles(workload)
        tile_count, vector_count = math.prod(tile_counts), workload.out.typical_size // block
        positions_per_filter = tile_count // tile_counts[1]
        vector_steps = len(workload.steps) - len(chunks)
        alu = vector_count * (1 + ALU_STEP_CYCLES * vector_steps) / tile_count
        gemm = workload.flops / (2 * block * block * tile_count)
        inp_bytes = sum(x.chunk_count * x.inp_elements for x in chunks) * block
        wgt_bytes = sum(math.prod(shape) for _, shape in workload.convolutions) / tile_counts[1]
        chunk_loads = [
            (x.inp_elements + x.wgt_elements * block) * block / PORT_BYTES for x in chunks
        ]

        def estimate_tile_cycles(byte_count: float) -> float:
            # While the ALU runs, the load module can fill only the two buffers.
            return alu + max(gemm, byte_count / PORT_BYTES - min(alu, chunk_loads[0]))

        reloaded_bytes = 0 if self.keeps_weights else wgt_bytes
        cycles = tile_counts[1] * (
            estimate_tile_cycles(inp_bytes + wgt_bytes)
            + (positions_per_filter - 1) * estimate_tile_cycles(inp_bytes + reloaded_bytes)
        )
        last_tile = math.prod(
            (extent - 1) % size + 1
            for extent, size in zip(workload.out.max_shape, self.tile, strict=False)
        )
        cycles += chunk_loads[0] + last_tile * block / PORT_BYTES
        byte_count = tile_count * (inp_bytes + reloaded_bytes)
        byte_count += tile_counts[1] * (wgt_bytes - reloaded_bytes)
        # A tile that is cut short along a row is transferred row by row.
        has_short_rows = workload.out.max_shape[3] % self.columns != 0
        rows_per_block = self.images * (1 + has_short_rows * self.rows / tile_counts[3])
        block_count = self.filter_blocks + sum(x.chunk_count * x.channel_blocks for x in chunks)
        instruction_count = block_count * rows_per_block + 2 * sum(x.chunk_count for x in chunks)
        instruction_count += len(workload.steps)
        return (
            cycles
            + CYCLES_PER_BYTE * byte_count
            + CYCLES_PER_TRANSFER * tile_count * instruction_count
        )


def _schedule_conv(
    s: Schedule, part: StepStages, channel_blocks: int, weight_loop: Loop | None, vta: VtaIntrinsics
) -> Schedule:
    """Schedule a convolution's chunks. Its weights are stored at `weight_loop`, if that is set."""
    padded, weight = part.operands
    assert isinstance(padded, Stage)
    s = s.cache_read(weight, part.result, name := f"{part.result.name}_weight")
    cached = s.tensor(name)
    n, k, h, w, lane, c, r, t, reduced_lane = s.loops(part.result)
    s = s.split(c, channel_blocks).reorder(c.outer, n, k, h, w, c.inner, r, t, lane, reduced_lane)
    s = s.tensorize(lane, vta.gemm).compute_at(padded, c.outer).compute_at(cached, c.outer)
    s = s.set_scope(padded, vta.inp, double_buffer=True).tensorize(
        s.loops(padded)[-1], vta.load_inp
    )
    s = s.set_scope(cached, vta.wgt, double_buffer=weight_loop is None)
    s = s.tensorize(s.loops(cached)[-2], vta.load_wgt)
    # Each tile loads its chunks to the same addresses, so the assembler drops all but the first.
    return s if weight_loop is None else s.store_at(cached, weight_loop)


def _schedule_vector_step(
    s: Schedule, part: StepStages, filter_loop: Loop, vta: VtaIntrinsics
) -> Schedule:
    assert isinstance(part.step, VectorStep)
    intrinsics = vta.alu if part.operands else vta.alu_immediate
    for operand in part.operands:
        s = s.cache_read(operand, part.result, name := f"{part.result.name}_operand")
        cached = s.tensor(name)
        s = s.compute_at(cached, filter_loop).set_scope(cached, vta.acc)
        s = s.tensorize(s.loops(cached)[-1], vta.load_acc)
    return s.tensorize(s.loops(part.result)[-1], intrinsics[part.step.function])


def _get_geometry(machine: Machine) -> Geometry:
    geometry = machine.target.accelerator
    check_condition(geometry, "an offloaded layer needs a target with -accelerator")
    assert geometry is not None
    return geometry


def _count_vectors(workload: Offloaded) -> int:
    return sum(isinstance(step, VectorStep) and step.immediate is None for step in workload.steps)


def _count_channel_blocks(workload: Offloaded) -> int:
    return workload.convolutions[0][1][1]


def _strip_immediates(workload: Offloaded) -> Offloaded:
    """Return `workload` with its immediates at 0, since they do not affect its tilings."""
    steps = (
        VectorStep("add", 0) if isinstance(x, VectorStep) and x.immediate is not None else x
        for x in workload.steps
    )
    return Offloaded(tuple(steps), workload.inputs, workload.out)


def _list_tile_sizes(extent: int, max_size: int) -> list[int]:
    """Return balanced tile sizes up to `max_size`: the largest few, then a geometric series."""
    first_count = -(-extent // max_size)
    counts = [*range(first_count, first_count + CONSECUTIVE_TILE_COUNTS)]
    while counts[-1] < extent:
        counts.append(counts[-1] * 7 // 4)
    return sorted({-(-extent // count) for count in counts})


@lru_cache(maxsize=256)
def _list_best_tilings(
    workload: Offloaded, geometry: Geometry
) -> list[tuple[int, int, int, int, int, bool]]:
    max_tile = geometry.get_depth(MemoryType.ACC) // 2
    total_blocks = _count_channel_blocks(workload)
    axes = [_list_tile_sizes(extent, max_tile) for extent in workload.out.max_shape[:4]]
    costs = {}
    for images, filters, rows, columns in product(*axes):
        if images * filters * rows * columns > max_tile:
            continue
        for keeps_weights in (False, True):
            # Chunks are as small as the instruction overhead allows, which shortens the first load.
            blocks, best_cycles = 1, math.inf
            while blocks < 2 * total_blocks:
                knobs = images, filters, rows, columns, min(blocks, total_blocks), keeps_weights
                tiling = VtaTiles(*knobs)
                if not (chunks := tiling._plan_chunks(workload, geometry)):
                    break
                if (cycles := tiling.estimate_cycles(workload, chunks, geometry)) >= best_cycles:
                    break
                costs[knobs] = best_cycles = cycles
                blocks *= 2
    return sorted(costs, key=costs.__getitem__)[:MAX_CONFIGURATIONS]

"""Compute attention in blocks of query rows, so that the scores stay in cache."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import tir
from loopwright_runtime import UserError
from schedules.algorithms.attention.base import AttentionAlgorithm
from schedules.algorithms.attention.stages import is_groupable
from schedules.components.copies import cache_transpose_tile
from schedules.components.packing import pack_weights
from schedules.components.register_tile import Tile, choose_tail
from schedules.knobs import check_range, knob, split_knob_entries
from schedules.machine import Machine
from schedules.workloads.definitions import NO_BAND, Attention, Workload
from tir import Placeholder, Schedule, Size, Stage, Tensor, sizes

BLOCK_SIZES = (6, 12, 16, 24, 32, 48, 64)  # rows
L1_PRESSURE_PENALTY = 0.05  # the slowdown per L1 capacity that scores and exponentials occupy
MAX_L1_PRESSURE = 2
SOFTMAX_CYCLES = 14  # for a vector of scores
PANEL_LENGTH = 128  # terms per accumulator; bounds the rounding error
DYNAMIC_TILE_CANDIDATES = 4  # per GEMM and block size
MAX_BLOCK = 256  # rows; bounds per-thread scratch memory
ACCUMULATOR_COUNT = 4  # vectors, which hide the latency of a row's sum or maximum


@dataclass(frozen=True)
class QueryBlocks(AttentionAlgorithm):
    """Attention in which a task computes one of `shares` partitions of a head's queries.

    A task processes `block` rows at a time. A dynamic key count is padded to whole register tiles,
    so that no inner loop needs a mask.
    """

    name = "query_blocks"

    block: int = knob("block")
    shares: int = knob("shares")
    tiles: str = knob("tiles")  # the register tiles of the two GEMMs, such as "6x2 4x3"

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if isinstance(workload, Attention) and all(v.size for v in (workload.q, workload.v)):
            if is_groupable(workload) and workload.band != NO_BAND:
                return  # It would read the keys outside the band.
            query_count = workload.q.max_shape[-2]
            for block in sorted({min(n, query_count) for n in BLOCK_SIZES}):
                for tiles in itertools.product(*_list_tiles(workload, machine, block)):
                    text = " ".join(tile.to_string() for tile in tiles)
                    yield from (cls(block, n, text) for n in sorted({1, machine.threads}))

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        if not isinstance(workload, Attention) or not (workload.q.size and workload.v.size):
            raise UserError("the kernel is not a non-empty attention")
        check_range("block", self.block, min(workload.q.max_shape[-2], MAX_BLOCK))
        check_range("shares", self.shares, machine.threads)
        gemm_sizes = _get_gemm_sizes(workload, machine)
        for tile, (vector_count, _) in zip(self._parse_tiles(), gemm_sizes, strict=True):
            tile.check_legal(machine, self.block, sizes.get_max(vector_count))

    def _parse_tiles(self) -> list[Tile]:
        return [Tile.parse(text) for text in split_knob_entries("tiles", self.tiles, 2)]

    def cycles(self, workload: Workload, machine: Machine) -> float:
        assert isinstance(workload, Attention)
        *batch, _, _ = workload.out.typical_shape
        key_count, depth = workload.k.typical_shape[-2:]
        lanes, query_count = machine.get_lane_count(workload.q.dtype), workload.q.shape[-2]
        score_tile, output_tile = self._parse_tiles()
        key_vector_count = math.ceil(key_count / lanes)

        def estimate_gemm_cycles(tile: Tile, vector_count: Size, step_count: Size) -> float:
            """Return the cycles per block. Row tiles are padded if the query count is dynamic."""
            cost = partial(
                Tile.estimate_cycles, machine=machine, steps=sizes.get_typical(step_count)
            )
            if isinstance(query_count, int):
                return tile.sum_tile_costs(self.block, vector_count, cost)
            padded_block = sizes.ceildiv(self.block, tile.rows) * tile.rows
            row_count = max(sizes.get_typical(query_count), 1)
            return tile.sum_tile_costs(query_count, vector_count, cost) * padded_block / row_count

        score_sizes, output_sizes = _get_gemm_sizes(workload, machine)
        block_cycles = estimate_gemm_cycles(score_tile, *score_sizes)
        block_cycles += estimate_gemm_cycles(output_tile, *output_sizes)
        block_cycles += self.block * key_vector_count * SOFTMAX_CYCLES
        footprint = 2 * self.block * key_count * 4 / machine.target.l1_bytes
        block_cycles *= 1 + L1_PRESSURE_PENALTY * min(footprint, MAX_L1_PRESSURE)
        block_count: float = sizes.get_typical(self._count_blocks_per_task(query_count))
        if not isinstance(query_count, int):  # the last block is shorter
            block_count = min(block_count, sizes.get_typical(query_count) / self.block)
        return machine.count_tasks_per_thread(math.prod(batch) * self.shares) * (
            block_count * block_cycles + key_count * depth
        )

    def _count_blocks_per_task(self, query_count: Size) -> Size:
        return sizes.maximum(sizes.ceildiv(query_count, self.block * self.shares), 1)

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        assert isinstance(workload, Attention)
        lanes, (score_tile, output_tile) = (
            machine.get_lane_count(workload.q.dtype),
            self._parse_tiles(),
        )
        inputs, out = _make_padded_definition(workload, score_tile.vectors * lanes, lanes)
        s, (q, k, v) = tir.schedule(inputs, [out]), inputs[:3]
        scores, row_max, exponentials, row_sum = map(
            s.tensor, ("scores", "peak", "powers", "total")
        )

        *batch, m, _, _ = s.loops(out)
        query_count, has_static_keys = out.shape[-2], isinstance(k.shape[-2], int)
        s = s.split(m, self.block, "peel" if isinstance(query_count, int) else "guard")
        s = s.split(m.outer, self._count_blocks_per_task(query_count))
        s, task, block = (
            s.fuse(*batch, m.outer.outer),
            tir.fused(*batch, m.outer.outer),
            m.outer.inner,
        )
        if machine.should_parallelize(workload.max_flops / 2 / lanes):
            s = s.parallel(task)
        s = _schedule_gemm(s, machine, output_tile, out, exponentials, lanes)
        s = _schedule_gemm(s, machine, score_tile, scores, q if q.strides[-1] == 1 else None, lanes)
        for stage in (row_sum, exponentials, row_max):
            s = _vectorize_key_axis(s, stage, lanes, has_static_keys)
        for stage in (row_sum, exponentials, row_max, scores):
            s = s.compute_at(stage, block)

        # Each task packs its head's keys and values in the order that the tiles read them.
        if has_static_keys:
            s = s.cache_read(k, scores, "keys")
        s = s.cache_read(v, out, "values")
        keys, values = s.tensor("keys"), s.tensor("values")
        *heads, t, c = s.loops(keys)
        s = pack_weights(
            s.compute_at(keys, task), keys, score_tile.vectors * lanes, len(heads), column_axis=-2
        )
        s = s.split(t, lanes, "peel").reorder(c, t.inner)
        if has_static_keys:
            s = s.unroll(t.inner)
        elif k.strides[-1] == 1:
            s = s.split(c, lanes, "peel").unroll(c.inner).vectorize(t.inner)
            s = cache_transpose_tile(s, k, -2, -1, c.outer, lanes)
        else:
            s = s.vectorize(t.inner)
        e = s.loops(values)[-1]
        s = pack_weights(
            s.compute_at(values, task), values, output_tile.vectors * lanes, len(heads)
        )
        return s.split(e, lanes, "peel").vectorize(e.inner)


def _make_padded_definition(
    workload: Attention, tile_width: int, lanes: int
) -> tuple[tuple[Placeholder, ...], Stage]:
    """Return the inputs and the output stage, with a dynamic key count padded to `tile_width`."""
    inputs = workload.make_placeholders()
    q, k, *others = inputs
    *batch, key_count, depth = k.shape
    if isinstance(key_count, int):
        return inputs, workload.make_stage(inputs, key_count)
    shape = (*batch, sizes.ceildiv(key_count, tile_width) * tile_width, depth)
    keys = tir.define_stage("keys", shape, (), lambda at: k.padded(0)[at])
    return inputs, workload.make_stage((q, keys, *others), sizes.ceildiv(key_count, lanes) * lanes)


def _get_gemm_sizes(workload: Attention, machine: Machine) -> list[tuple[Size, Size]]:
    """Return the column vector count and the reduction length of the scores and of the output."""
    (key_count, depth), lanes = workload.k.shape[-2:], machine.get_lane_count(workload.q.dtype)
    return [
        (sizes.ceildiv(key_count, lanes), depth),
        (sizes.ceildiv(workload.v.shape[-1], lanes), key_count),
    ]


def _list_tiles(workload: Attention, machine: Machine, block: int) -> Iterator[list[Tile]]:
    """Yield the candidate tiles of each GEMM.

    Dynamic sizes have several candidates, since padding may favor a lower-ranked tile.
    """
    is_static = sizes.is_static((workload.q.shape[-2], workload.k.shape[-2]))
    for vector_count, step_count in _get_gemm_sizes(workload, machine):
        tiles = Tile.rank_candidates(
            machine, block, sizes.get_max(vector_count), sizes.get_typical(step_count)
        )
        yield tiles[: 1 if is_static else DYNAMIC_TILE_CANDIDATES]


def _schedule_gemm(
    s: Schedule, machine: Machine, tile: Tile, stage: Stage, operand: Tensor | None, lanes: int
) -> Schedule:
    *_, m, k, c = s.loops(stage)
    s = tile.split_loops(s, m, k, lanes, choose_tail(stage.shape[-2]))
    is_static = isinstance(s.plans[stage].nests[0].axes[c].extent, int)
    s = s.split(c, PANEL_LENGTH, "peel" if is_static else "guard")
    outer_loops = (k.outer, c.outer, m.outer)
    return tile.schedule_nest(s, machine, outer_loops, (c.inner,), m.inner, k.inner, operand, lanes)


def _vectorize_key_axis(s: Schedule, stage: Stage, lanes: int, is_static: bool) -> Schedule:
    t = s.loops(stage)[-1]
    if is_static:
        s = s.split(t, lanes * ACCUMULATOR_COUNT, "peel").split(t.inner, lanes)
        vector, lane = t.inner.outer, t.inner.inner
    else:  # the padded extent is a whole number of vectors
        s = s.split(t, lanes).split(t.outer, ACCUMULATOR_COUNT, "peel")
        vector, lane = t.outer.inner, t.inner
    if t in s.plans[stage].nests[0].reduction_loops:
        s = s.rfactor(vector, lane)
    return s.unroll(vector).vectorize(lane)

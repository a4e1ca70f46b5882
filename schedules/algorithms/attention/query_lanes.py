"""Attention for many queries: a block's queries lie along the vector lanes.

Keys and values are then broadcast operands, so they are read in place, and the softmax needs no
horizontal reduction and no tail.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import tir
from schedules.algorithms.attention.base import AttentionAlgorithm
from schedules.algorithms.attention.stages import (
    GroupedAttention,
    Index,
    compute_weight,
    is_groupable,
    reduce_over_keys,
    trim_keys,
)
from schedules.components.copies import cache_transpose_tile
from schedules.components.register_tile import Tile
from schedules.knobs import check_choice, check_condition, check_range, knob, split_knob_entries
from schedules.machine import Machine
from schedules.workloads.definitions import NO_BAND, Attention, Workload
from tir import Expr, Schedule, Stage, sizes
from tir.ir import index

MAX_WIDTH = 256  # rows of a block; bounds per-thread scratch memory
TARGET_WIDTHS = (1, 48)  # of the candidate blocks, in rows
TILE_VECTOR_COUNTS = (2, 3, 4)  # of the candidate tiles of scores
PANEL_LENGTH = 64  # keys whose values stay in L1 while a block's tiles read them
ACCUMULATOR_COUNT = 4  # vectors, which hide the latency of the sums and maxima
SOFTMAX_CYCLES = 8  # for a vector of scores
COPY_CYCLES = 2  # for a vector of queries, keys, values or results
BLOCK_CYCLES = 150


@dataclass(frozen=True)
class QueryLanes(AttentionAlgorithm):
    """Attention in blocks of `width` rows: consecutive queries of each head in a group.

    A block reads only the keys in its band. With `pack`, a task first copies its head's keys and
    values to contiguous memory, for all the blocks in one of `shares` partitions of the queries.
    """

    name = "query_lanes"

    width: int = knob("width")
    tiles: str = knob("tiles")  # the register tiles of the two GEMMs, such as "6x2 4x3"
    pack: bool = knob("pack")
    shares: int = knob("shares")

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if not is_groupable(workload):
            return
        assert isinstance(workload, Attention)
        group_size, lanes = GroupedAttention(workload).group_size, machine.target.lanes
        value_size, is_strided = workload.v.channel_count, GroupedAttention(workload).is_strided
        packings = [(False, 1), *((True, n) for n in sorted({1, machine.threads}) if is_strided)]
        for vectors in TILE_VECTOR_COUNTS:
            tiles = Tile.generate_candidates(machine, sizes.get_max(workload.k.shape[-2]), vectors)
            *_, score_tile = tiles
            step = score_tile.vectors * lanes
            widths = {math.ceil(max(n, group_size) / step) * step for n in TARGET_WIDTHS}
            for width in sorted(widths) if score_tile.vectors == vectors else ():
                vector_count = math.ceil(value_size / lanes)
                output_tile = Tile.rank_candidates(machine, width, vector_count, PANEL_LENGTH)[0]
                text = f"{score_tile.to_string()} {output_tile.to_string()}"
                yield from (cls(width, text, *packing) for packing in packings)

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        check_condition(
            is_groupable(workload), "the kernel is not attention with static feature counts"
        )
        assert isinstance(workload, Attention)
        check_range("width", self.width, MAX_WIDTH)
        check_choice("pack", self.pack, (False, True))
        check_range("shares", self.shares, machine.threads)
        (score_tile, output_tile), lanes = self._parse_tiles(), machine.target.lanes
        score_tile.check_legal(machine, sizes.get_max(workload.k.shape[-2]), self.width // lanes)
        output_tile.check_legal(machine, self.width, math.ceil(workload.v.channel_count / lanes))
        check_condition(
            self.width % (score_tile.vectors * lanes) == 0
            and self.width >= GroupedAttention(workload).group_size,
            "width must be a multiple of the first tile's width, and hold a group of heads",
        )

    def _parse_tiles(self) -> list[Tile]:
        return [Tile.parse(text) for text in split_knob_entries("tiles", self.tiles, 2)]

    def cycles(self, workload: Workload, machine: Machine) -> float:
        assert isinstance(workload, Attention)
        attention, lanes = GroupedAttention(workload), machine.target.lanes
        (score_tile, output_tile), length = self._parse_tiles(), self.width // attention.group_size
        depth, value_size = workload.q.channel_count, workload.v.channel_count
        key_count, vector_count = attention.estimate_key_count(length), self.width // lanes
        cycles = math.ceil(key_count / score_tile.rows) * score_tile.estimate_cycles(machine, depth)
        cycles *= vector_count / score_tile.vectors
        panel_count = max(math.ceil(key_count / PANEL_LENGTH), 1)
        cycles += panel_count * output_tile.sum_tile_costs(
            self.width,
            math.ceil(value_size / lanes),
            partial(Tile.estimate_cycles, machine=machine, steps=key_count / panel_count),
        )
        score_cycles: float = SOFTMAX_CYCLES
        if any(operand.strides[-2] for operand in workload.scores.operands):
            score_cycles += lanes * machine.costs.scalar_access_cycles
        cycles += key_count * vector_count * score_cycles
        cycles += BLOCK_CYCLES + vector_count * (3 * depth + value_size) * COPY_CYCLES
        score_bytes = 8 * key_count * self.width
        cycles += attention.estimate_stream_cycles(machine, key_count, score_bytes, self.pack)
        head_count = sizes.get_typical(sizes.compute_product(attention.head_shape))
        block_count = math.ceil(workload.q.typical_shape[-2] / length)
        cycles += attention.estimate_first_read_cycles(machine, key_count, block_count)
        if not self.pack:
            return machine.count_tasks_per_thread(head_count * block_count) * cycles
        copy_cycles = workload.k.typical_shape[-2] * (depth + value_size) / lanes * COPY_CYCLES
        task_cycles = math.ceil(block_count / self.shares) * cycles + copy_cycles
        return machine.count_tasks_per_thread(head_count * self.shares) * task_cycles

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        assert isinstance(workload, Attention)
        attention, lanes = GroupedAttention(workload), machine.target.lanes
        out = _define_blocks(attention, self.width)
        s, length = tir.schedule(attention.inputs, [out]), self.width // attention.group_size
        names = ("weighted", "reciprocal", "powers", "peak", "scores", "queries", "rows")
        weighted, reciprocal, powers, peak, scores, queries, rows = map(s.tensor, names)
        s = trim_keys(s, weighted, reciprocal, peak)

        *batch, m, e = s.loops(out)
        heads, group = batch[: len(attention.head_shape)], batch[len(attention.head_shape) :]
        s = s.split(m, length).reorder(m.outer, m.inner, *group)
        s = s.split(e, lanes, "peel").vectorize(e.inner)
        if self.pack:
            block_count = sizes.ceildiv(attention.query_count, length * self.shares)
            s = s.split(m.outer, sizes.maximum(block_count, 1))
            task_loops = (*heads, m.outer.outer)
        else:
            task_loops = (*heads, m.outer)
        s, task = s.fuse(*task_loops), tir.fused(*task_loops)
        block = m.outer.inner if self.pack else task
        if machine.should_parallelize(workload.max_flops / 2 / lanes):
            s = s.parallel(task)
        score_tile, output_tile = self._parse_tiles()
        s = s.compute_at(weighted, block).widen(s.loop("weighted", "w"))
        s = _schedule_weighted_sum(s, machine, output_tile, weighted, powers)
        for stage in (reciprocal, powers, peak, scores, queries):
            s = s.compute_at(stage, block).widen(s.loop(stage.name, "w"))
        if "offsets" in s.names.values():
            s = s.compute_at(s.tensor("offsets"), task)
        if self.pack:
            s = s.cache_read(attention.inputs[1], scores, "keys")
            s = s.cache_read(attention.inputs[2], weighted, "values")
        keys = s.tensor("keys") if self.pack else attention.inputs[1]
        *_, t, w, c = s.loops(scores)
        is_static = workload.band == NO_BAND and isinstance(attention.key_count, int)
        s = score_tile.split_loops(s, t, w, lanes, "peel" if is_static else "pad")
        operand = keys if keys.strides[-1] == 1 else None
        s = score_tile.schedule_nest(
            s, machine, (t.outer, w.outer), (c,), t.inner, w.inner, operand, lanes, unroll=4
        )
        for copy in map(s.tensor, ("keys", "values") if self.pack else ()):
            c = s.loops(copy)[-1]
            s = s.compute_at(copy, task).split(c, lanes, "peel").vectorize(c.inner)
        for stage in (reciprocal, peak):
            *_, w, t = s.loops(stage)
            s = s.split(w, lanes).split(
                t, math.ceil(ACCUMULATOR_COUNT * lanes / self.width), "peel"
            )
            s = s.rfactor(t.inner).reorder(t.outer, t.inner, w.outer, w.inner)
            s = s.unroll(t.inner, w.outer).vectorize(w.inner)
        *_, t, w = s.loops(powers)
        s = s.split(w, lanes).split(w.outer, score_tile.vectors).reorder(w.outer.outer, t)
        s = s.unroll(w.outer.inner).vectorize(w.inner)
        *_, c, w = s.loops(queries)
        s = s.split(c, lanes, "peel").split(w, lanes).reorder(w.outer, c.inner)
        s = cache_transpose_tile(s.unroll(c.inner).vectorize(w.inner), rows, -2, -1, w.outer, lanes)
        c = s.loops(rows)[-1]
        return s.compute_at(rows, block).split(c, lanes, "peel").vectorize(c.inner)


def _define_blocks(attention: GroupedAttention, width: int) -> Stage:
    """Return the output stage. Row w of a block is its query w // group_size."""
    workload, group_size, key_count = attention.workload, attention.group_size, attention.key_count
    length, depth = width // group_size, workload.q.channel_count
    block_count = sizes.ceildiv(attention.query_count, length)
    define, c = attention.define_stage, tir.axis("c", depth)

    def get_query(block: Expr, w: Expr | int) -> Expr:
        offset = index.minimum(w // group_size, length - 1)
        return index.minimum(block * length + offset, attention.query_count - 1)

    def reduce_keys(kind: str, block: Expr, term: Callable[[Expr], Expr]) -> Expr:
        key_range = attention.get_key_range(block * length, get_query(block, width - 1))
        return reduce_over_keys(kind, key_count, key_range, term)

    rows = define(
        "rows",
        {"block": block_count, "w": width, "c": depth},
        lambda head, b, w, c: attention.read_query(head, w % group_size, get_query(b, w), c),
    )
    queries = define(
        "queries",
        {"block": block_count, "c": depth, "w": width},
        lambda head, b, c, w: rows[*head, b, w, c],
    )
    offsets = tir.compute("offsets", (width,), lambda w: tir.cast(w // group_size, "int32"))

    def compute_score(head: tuple[Expr, ...], b: Expr, t: Expr, w: Expr) -> Expr:
        product = tir.sum(attention.read_key(head, t, c) * queries[*head, b, c, w], c)
        score = attention.apply_score_function(product, head, w % group_size, get_query(b, w), t)
        for bound, comparison in zip(workload.band, ("le", "lt"), strict=True):
            if bound is not None:
                # The comparison is in int32, which fills the same lanes as the scores.
                limit = tir.cast(t - b * length - bound, "int32")
                is_in_band = offsets[w] <= limit if comparison == "le" else limit <= offsets[w]
                score = tir.where(is_in_band, score, -math.inf)
        return score

    matrix_axes = {"block": block_count, "t": key_count, "w": width}
    row_axes = {"block": block_count, "w": width}
    scores = define("scores", matrix_axes, compute_score)
    peak = define(
        "peak", row_axes, lambda head, b, w: reduce_keys("max", b, lambda t: scores[*head, b, t, w])
    )
    powers = define(
        "powers",
        matrix_axes,
        lambda head, b, t, w: compute_weight(scores[*head, b, t, w], peak[*head, b, w]),
    )
    reciprocal = define(
        "reciprocal",
        row_axes,
        lambda head, b, w: 1 / reduce_keys("add", b, lambda t: powers[*head, b, t, w]),
    )
    weighted = define(
        "weighted",
        {**row_axes, "e": workload.v.channel_count},
        lambda head, b, w, e: reduce_keys(
            "add", b, lambda t: powers[*head, b, t, w] * attention.read_value(head, t, e)
        ),
    )

    def read_sums(head: tuple[Expr, ...], member: Index, query: Expr, e: Expr) -> tuple[Expr, Expr]:
        row = (*head, query // length, query % length * group_size + member)
        return weighted[*row, e], reciprocal[row]

    return attention.define_output(read_sums)


def _schedule_weighted_sum(
    s: Schedule, machine: Machine, tile: Tile, weighted: Stage, powers: Stage
) -> Schedule:
    *_, w, e, t = s.loops(weighted)
    lanes = machine.target.lanes
    s = tile.split_loops(s, w, e, lanes).split(t, PANEL_LENGTH)
    outer_loops = (t.outer, e.outer, w.outer)
    s = tile.schedule_nest(s, machine, outer_loops, (t.inner,), w.inner, e.inner, None, lanes)
    if machine.target.broadcast == "lane":  # load the rows' weights as vectors
        s = s.cache_read(powers, weighted, "power_lanes")
        cached = s.tensor("power_lanes")
        row = s.loops(cached)[-1]
        s = s.compute_at(cached, t.inner).split(row, lanes).unroll(row.outer).vectorize(row.inner)
    return s

"""Attention for few queries, which is bound by reading the keys and the values once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import tir
from schedules.algorithms.attention.base import AttentionAlgorithm
from schedules.algorithms.attention.stages import (
    GroupedAttention,
    compute_weight,
    is_groupable,
    reduce_over_keys,
    trim_keys,
)
from schedules.components.register_tile import Tile
from schedules.knobs import check_condition, check_range, knob
from schedules.machine import Machine
from schedules.workloads.definitions import Attention, Workload
from tir import Expr, Loop, Schedule, Stage, sizes
from tir.ir import index

PANEL_LENGTH = 16  # keys whose values stay in L1 while the group's tiles read them
STREAM_COUNT = 4  # interleaved sequences of keys: one alone reaches about 60% of a core's bandwidth
MAX_DOT_ROWS = 8  # queries that share the load of a key
MAX_UNROLLED_VECTORS = 16  # of a dot product
MAX_SPLIT_COUNT = 8
HORIZONTAL_SUM_CYCLES = 2.5
SOFTMAX_CYCLES = 12  # for a vector of scores
TASK_CYCLES = 150


@dataclass(frozen=True)
class SingleQueries(AttentionAlgorithm):
    """Attention in which a task has one query of each head in a group, and a range of the keys.

    A score is a dot product along the lanes. A query's keys are divided into `splits` ranges, so
    that few heads occupy all the threads, and the ranges' sums are combined afterwards.
    """

    name = "single_queries"
    is_for_few_queries = True

    tile: str = knob("tile")  # the register tile of the weighted sum
    splits: int = knob("splits")

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if is_groupable(workload):
            assert isinstance(workload, Attention)
            attention = GroupedAttention(workload)
            vector_count = math.ceil(workload.v.channel_count / machine.target.lanes)
            tile = Tile.rank_candidates(machine, attention.group_size, vector_count, PANEL_LENGTH)[
                0
            ]
            head_count = sizes.get_typical(sizes.compute_product(attention.head_shape))
            split_counts = {1, machine.threads // (head_count or 1) or 1}
            split_counts.add(machine.threads // math.gcd(head_count, machine.threads))
            for split_count in sorted({min(n, MAX_SPLIT_COUNT) for n in split_counts}):
                yield cls(tile.to_string(), split_count)

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        check_condition(
            is_groupable(workload), "the kernel is not attention with static feature counts"
        )
        assert isinstance(workload, Attention)
        check_range("splits", self.splits, machine.threads)
        check_condition(isinstance(self.tile, str), "tile must be a string")
        vector_count = math.ceil(workload.v.channel_count / machine.target.lanes)
        Tile.parse(self.tile).check_legal(
            machine, GroupedAttention(workload).group_size, vector_count
        )

    def cycles(self, workload: Workload, machine: Machine) -> float:
        assert isinstance(workload, Attention)
        attention, target = GroupedAttention(workload), machine.target
        group_size, key_count = attention.group_size, attention.estimate_key_count(1) / self.splits
        depth, value_size = workload.q.channel_count, workload.v.channel_count
        load_count = (group_size + 1) * math.ceil(depth / target.lanes)
        key_cycles = load_count / target.loads_per_cycle + group_size * HORIZONTAL_SUM_CYCLES
        key_cycles += group_size * SOFTMAX_CYCLES / target.lanes
        key_cycles += Tile.parse(self.tile).sum_tile_costs(
            group_size,
            math.ceil(value_size / target.lanes),
            lambda tile: tile.estimate_cycles(machine, PANEL_LENGTH) / PANEL_LENGTH,
        )
        if workload.k.strides[-1] != 1 or workload.v.strides[-1] != 1:
            key_cycles += (depth + value_size) * machine.costs.scalar_access_cycles
        query_count = workload.q.typical_shape[-2]
        row_count = sizes.get_typical(sizes.compute_product(attention.head_shape)) * query_count
        task_count = machine.count_tasks_per_thread(row_count * self.splits)
        combine_cycles = machine.estimate_l3_cycles(4 * group_size * value_size)
        task_cycles = TASK_CYCLES + key_count * key_cycles
        task_cycles += attention.estimate_stream_cycles(machine, key_count, 0)
        # Each key comes from memory once, and every thread that has a task adds bandwidth.
        task_cycles += attention.estimate_first_read_cycles(machine, key_count, query_count)
        combine_count = row_count * self.splits if self.splits > 1 else 0
        return task_count * task_cycles + combine_count * combine_cycles

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        assert isinstance(workload, Attention)
        attention, lanes = GroupedAttention(workload), machine.target.lanes
        out = _define_ranges(attention, self.splits, lanes)
        s = tir.schedule(attention.inputs, [out])
        names = ("weighted", "total", "powers", "peak", "scores", "products")
        weighted, total, powers, peak, scores, products = map(s.tensor, names)
        s = trim_keys(s, weighted, total, peak)
        if self.splits == 1:
            *batch, m, e = s.loops(out)
            heads, group = batch[: len(attention.head_shape)], batch[len(attention.head_shape) :]
            s, task_loops = s.reorder(m, *group), [*heads, m]
        else:
            *task_loops, _, e = s.loops(s.tensor("partial"))
            *_, column, split = s.loops(s.tensor("combined"))
            s = _vectorize_loop(s.reorder(split, column), column, lanes)
            s = _vectorize_loop(s, s.loops(out)[-1], lanes)
        s, task = _vectorize_loop(s, e, lanes).fuse(*task_loops), tir.fused(*task_loops)
        if machine.should_parallelize(workload.max_flops / 2 / lanes):
            s = s.parallel(task)
        for stage in (weighted, total, powers, peak, scores, products):
            s = s.compute_at(stage, task)

        tile, (*_, r, e, t) = Tile.parse(self.tile), s.loops(weighted)
        s = tile.split_loops(s, r, e, lanes).split(t, STREAM_COUNT)
        s = s.split(t.outer, PANEL_LENGTH // STREAM_COUNT)
        outer_loops, steps = (t.outer.outer, e.outer, r.outer), (t.outer.inner, t.inner)
        s = tile.schedule_nest(s, machine, outer_loops, steps, r.inner, e.inner, None, lanes)
        s = s.unroll(t.inner)
        for stage in (total, powers, peak, scores):
            s = _vectorize_loop(s, s.loops(stage)[-1], lanes)
        *_, r, t, c = s.loops(products)
        s = s.split(r, MAX_DOT_ROWS, "peel").split(t, STREAM_COUNT).split(c, lanes, "peel")
        s = s.split(c.outer, MAX_UNROLLED_VECTORS, "peel").rfactor(c.inner)
        s = s.reorder(t.outer, t.inner, r.outer, c.outer.outer, c.outer.inner, r.inner, c.inner)
        return s.unroll(t.inner, c.outer.inner, r.inner).vectorize(c.inner).cache_write(r.outer)


def _vectorize_loop(s: Schedule, loop: Loop, lanes: int) -> Schedule:
    s = s.split(loop, lanes, "peel")
    if loop in s.plans[loop.stage].nests[0].reduction_loops:
        s = s.rfactor(loop.inner)
    return s.vectorize(loop.inner)


def _define_ranges(attention: GroupedAttention, split_count: int, lanes: int) -> Stage:
    """Return the output stage, computed from sums over `split_count` ranges of a query's keys.

    The axis t interleaves `STREAM_COUNT` parts of a range, which is padded to whole vectors.
    """
    workload, define = attention.workload, attention.define_stage
    value_size, c = workload.v.channel_count, tir.axis("c", workload.q.channel_count)
    alignment = math.lcm(lanes, STREAM_COUNT)
    max_length = sizes.ceildiv(attention.key_count, split_count * alignment) * alignment

    def get_range(query: Expr, split: Expr) -> tuple[Expr, Expr, Expr]:
        """Return the start of a range, its padded length, and the stop of all the query's keys."""
        start, stop = attention.get_key_range(query, query)
        key_count = index.maximum(stop - start, 0)
        length = index.ceildiv(key_count, split_count * alignment) * alignment
        return start + split * length, length, stop

    def locate_key(query: Expr, split: Expr, t: Expr) -> tuple[Expr, Expr]:
        """Return the key at `t`, and whether it exists. Padding repeats the last key."""
        start, length, stop = get_range(query, split)
        key = start + t % STREAM_COUNT * (length // STREAM_COUNT) + t // STREAM_COUNT
        return index.maximum(index.minimum(key, stop - 1), 0), key < stop

    def reduce_keys(kind: str, query: Expr, split: Expr, term: Callable[[Expr], Expr]) -> Expr:
        return reduce_over_keys(
            kind, max_length, (index.const(0), get_range(query, split)[1]), term
        )

    def compute_score(head: tuple[Expr, ...], m: Expr, j: Expr, r: Expr, t: Expr) -> Expr:
        key, exists = locate_key(m, j, t)
        score = attention.apply_score_function(products[*head, m, j, r, t], head, r, m, key)
        return tir.where(exists, score, -math.inf)

    row_axes = {"m": attention.query_count, "split": split_count, "r": attention.group_size}
    matrix_axes = {**row_axes, "t": max_length}
    products = define(
        "products",
        matrix_axes,
        lambda head, m, j, r, t: tir.sum(
            attention.read_query(head, r, m, c)
            * attention.read_key(head, locate_key(m, j, t)[0], c),
            c,
        ),
    )
    scores = define("scores", matrix_axes, compute_score)
    peak = define(
        "peak",
        row_axes,
        lambda head, m, j, r: reduce_keys("max", m, j, lambda t: scores[*head, m, j, r, t]),
    )
    powers = define(
        "powers",
        matrix_axes,
        lambda head, m, j, r, t: compute_weight(scores[*head, m, j, r, t], peak[*head, m, j, r]),
    )
    total = define(
        "total",
        row_axes,
        lambda head, m, j, r: reduce_keys("add", m, j, lambda t: powers[*head, m, j, r, t]),
    )
    weighted = define(
        "weighted",
        {**row_axes, "e": value_size},
        lambda head, m, j, r, e: reduce_keys(
            "add",
            m,
            j,
            lambda t: (
                powers[*head, m, j, r, t] * attention.read_value(head, locate_key(m, j, t)[0], e)
            ),
        ),
    )
    if split_count == 1:
        return attention.define_output(
            lambda head, r, m, e: (weighted[*head, m, 0, r, e], 1 / total[*head, m, 0, r])
        )

    def compute_partial(head: tuple[Expr, ...], m: Expr, j: Expr, r: Expr, e: Expr) -> Expr:
        """Return a range's weighted sum, followed by its sum of weights and its maximum."""
        row = (*head, m, j, r)
        statistic = tir.where(tir.equal(e, value_size), total[row], peak[row])
        return tir.where(e < value_size, weighted.padded(0)[*row, e], statistic)

    partial = define("partial", {**row_axes, "e": value_size + 2}, compute_partial)
    split = tir.axis("split", split_count)
    query_axes = {"m": attention.query_count, "r": attention.group_size}
    overall_peak = define(
        "overall_peak",
        query_axes,
        lambda head, m, r: tir.reduce("max", partial[*head, m, split, r, value_size + 1], split),
    )
    factors = define(
        "factors",
        row_axes,
        lambda head, m, j, r: compute_weight(
            partial[*head, m, j, r, value_size + 1], overall_peak[*head, m, r]
        ),
    )
    combined = define(
        "combined",
        {**query_axes, "e": value_size + 1},
        lambda head, m, r, e: tir.sum(
            factors[*head, m, split, r] * partial[*head, m, split, r, e], split
        ),
    )
    return attention.define_output(
        lambda head, r, m, e: (combined[*head, m, r, e], 1 / combined[*head, m, r, value_size])
    )

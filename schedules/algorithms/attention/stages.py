"""The parts of attention's definition that the algorithms with key ranges restate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import tir
from schedules.machine import Machine
from schedules.workloads.definitions import Attention, Workload
from tir import Expr, Placeholder, Schedule, Size, Stage, sizes
from tir.ir import index
from tir.ir.kinds import Op
from tir.ir.stage import find_reduction

type Index = Expr | Size
LOWEST_FLOAT = float(np.finfo(np.float32).min)
MAX_GROUP_SIZE = 128  # bounds the rows of a block
EXPOSED_FRACTION = 0.5  # of the cycles of cache misses, which arithmetic does not hide
MIN_CACHED_KEYS = 128  # that cost models assume, since a cache is short for only a few runs
ROUNDING_BIAS = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
# A minimax fit of 2**r for |r| <= 1/2, lowest power first
EXP2_COEFFICIENTS = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)


def is_groupable(workload: Workload) -> bool:
    """Return whether `workload` is attention over several keys, with static feature counts."""
    return (
        isinstance(workload, Attention)
        and bool(workload.q.size and workload.v.size)
        and sizes.is_static((workload.q.shape[-1], workload.v.shape[-1]))
        and sizes.get_max(workload.k.shape[-2]) > 1
    )


@dataclass(frozen=True)
class GroupedAttention:
    """`workload`, indexed by key-value head and by a query's index in the group that shares it.

    The last batch axis is the group if the keys and the values are broadcast along it. The other
    batch axes index the heads.
    """

    workload: Attention

    @cached_property
    def inputs(self) -> tuple[Placeholder, ...]:
        return self.workload.make_placeholders()

    @cached_property
    def group_size(self) -> int:
        q, k, v = self.workload.q, self.workload.k, self.workload.v
        size = q.shape[-3] if len(q.shape) > 2 and not (k.strides[-3] or v.strides[-3]) else 1
        return size if isinstance(size, int) and size <= MAX_GROUP_SIZE else 1

    @property
    def head_shape(self) -> tuple[Size, ...]:
        return self.workload.q.shape[: -3 if self.group_size > 1 else -2]

    @property
    def query_count(self) -> Size:
        return self.workload.q.shape[-2]

    @property
    def key_count(self) -> Size:
        return self.workload.k.shape[-2]

    @property
    def has_cache(self) -> bool:
        """Whether the count of attended keys varies at run time, other than as the query count."""
        limits = (self.key_count, *(x for x in self.workload.band if x is not None))
        return not set(sizes.find_symbols(limits)) <= set(sizes.find_symbols([self.query_count]))

    @property
    def is_strided(self) -> bool:
        """Whether the rows of a head's keys or values are not contiguous."""
        return any(x.strides[-2:] != (x.shape[-1], 1) for x in (self.workload.k, self.workload.v))

    def estimate_stream_cycles(
        self, machine: Machine, key_count: float, scratch_bytes: float, is_packed: bool = False
    ) -> float:
        """Return the exposed cycles of reading `key_count` keys and values, and the scratch, again.

        Strided rows use half of a cache's sets.
        """
        is_strided = self.is_strided and not is_packed
        head_bytes = 4 * key_count * (self.workload.k.channel_count + self.workload.v.channel_count)
        working_set = scratch_bytes + head_bytes * (1 + is_strided)
        cycles = machine.estimate_l2_miss_rate(working_set) * machine.estimate_l3_cycles(
            working_set
        )
        return EXPOSED_FRACTION * (cycles + is_strided * machine.estimate_l2_cycles(head_bytes))

    def estimate_first_read_cycles(
        self, machine: Machine, key_count: float, task_count: int
    ) -> float:
        """Return the cycles for each of `task_count` tasks to read a cache's keys from memory."""
        key_bytes = 4 * (self.workload.k.channel_count + self.workload.v.channel_count)
        cycles = machine.estimate_memory_cycles(key_count * key_bytes) / max(task_count, 1)
        return EXPOSED_FRACTION * cycles if self.has_cache else 0

    def define_stage(self, name: str, axes: dict[str, Size], define: Callable[..., Expr]) -> Stage:
        """Define a stage over the heads and `axes`. `define` takes the head's indices as one."""
        rank = len(self.head_shape)
        names = (*(f"b{axis}" for axis in range(rank)), *axes)
        shape = (*self.head_shape, *axes.values())
        return tir.define_stage(name, shape, names, lambda at: define(at[:rank], *at[rank:]))

    def _get_batch(self, head: Sequence[Expr], member: Index) -> tuple[Index, ...]:
        return (*head, member) if self.group_size > 1 else tuple(head)

    def read_query(self, head: Sequence[Expr], member: Index, query: Index, c: Index) -> Expr:
        return self.inputs[0][*self._get_batch(head, member), query, c]

    def read_key(self, head: Sequence[Expr], key: Index, c: Index) -> Expr:
        return self.inputs[1][*self._get_batch(head, 0), key, c]

    def read_value(self, head: Sequence[Expr], key: Index, e: Index) -> Expr:
        return self.inputs[2][*self._get_batch(head, 0), key, e]

    def apply_score_function(
        self, product: Expr, head: Sequence[Expr], member: Index, query: Index, key: Index
    ) -> Expr:
        at = tuple(map(tir.to_index, (*self._get_batch(head, member), query, key)))
        return self.workload.scores(product, self.inputs[3:], at)

    def get_key_range(self, first_query: Index, last_query: Index) -> tuple[Expr, Expr]:
        """Return the start and stop of the keys in the band of any of the given queries."""
        lower, upper = self.workload.band
        start = index.const(0) if lower is None else index.maximum(first_query + lower, 0)
        stop = self.key_count if upper is None else last_query + upper + 1
        return start, index.minimum(stop, self.key_count)

    def estimate_key_count(self, block_length: int) -> float:
        """Return the mean number of keys that a block of queries reads, at the typical sizes."""
        query_count, key_count = (
            self.workload.q.typical_shape[-2],
            sizes.get_typical(self.key_count),
        )
        lower, upper = (None if x is None else sizes.get_typical(x) for x in self.workload.band)
        first = np.arange(0, max(query_count, 1), block_length)
        start = 0 * first if lower is None else np.maximum(first + lower, 0)
        last = np.minimum(first + block_length, query_count) - 1
        stop = key_count if upper is None else np.minimum(last + upper + 1, key_count)
        min_count = min(MIN_CACHED_KEYS, sizes.get_max(self.key_count)) if self.has_cache else 0
        return max(float(np.maximum(stop - start, 0).mean()), min_count)

    def define_output(
        self, read_sums: Callable[[tuple[Expr, ...], Index, Expr, Expr], tuple[Expr, Expr]]
    ) -> Stage:
        """Define the output. `read_sums(head, member, query, e)` returns two values.

        They are the weighted sum of the values, and the reciprocal of the sum of the weights.
        """
        workload, rank = self.workload, len(self.head_shape)

        def compute_element(at: tuple[Expr, ...]) -> Expr:
            member = at[rank] if self.group_size > 1 else 0
            weighted_sum, reciprocal = read_sums(at[:rank], member, *at[-2:])
            mean = weighted_sum * reciprocal
            if workload.nan_to_zero:
                return tir.where(reciprocal < np.inf, mean, 0)
            is_masked = tir.equal(reciprocal, np.inf)
            return tir.where(is_masked, 0, mean) if workload.masked_to_zero else mean

        names = (*(f"b{axis}" for axis in range(len(workload.out.shape) - 2)), "m", "k")
        out = tir.define_stage("out", workload.out.shape, names, compute_element)
        return out.strided(workload.out.strides)


def compute_weight(score: Expr, peak: Expr) -> Expr:
    """Return exp(`score` - `peak`), where `score` <= `peak`, in 12 operations where exp takes 19.

    The relative error is under 3e-7, and a result below 2**-126 is 0.
    """
    x, bias = tir.maximum(score - peak, -127 * math.log(2)), ROUNDING_BIAS + 127
    rounded = tir.apply("fma", x, math.log2(math.e), bias)  # its low bits are the biased exponent
    fraction = tir.apply("fma", x, math.log2(math.e), bias - rounded)
    power = tir.const(EXP2_COEFFICIENTS[-1], "float32")
    for coefficient in reversed(EXP2_COEFFICIENTS[:-1]):
        power = tir.apply("fma", power, fraction, coefficient)
    return power * tir.bitcast(tir.apply("shl", tir.bitcast(rounded, "uint32"), 23), "float32")


def reduce_over_keys(
    kind: str, key_count: Size, key_range: tuple[Expr, Expr], term: Callable[[Expr], Expr]
) -> Expr:
    """Reduce `term(key)` over `key_range`. A maximum is finite, so that -inf - maximum is -inf."""
    key, (start, stop) = tir.axis("t", key_count), key_range
    selected = tir.where((key >= start) & (key < stop), term(key), 0 if kind == "add" else -np.inf)
    result = tir.reduce(kind, selected, key)
    return result if kind == "add" else tir.maximum(result, LOWEST_FLOAT)


def trim_keys(s: Schedule, *stages: Stage) -> Schedule:
    """Limit each of `stages`, defined by `reduce_over_keys`, to its range of keys."""
    for stage in stages:
        reduction = find_reduction(stage.body)
        if reduction is not None and reduction.args[0].op is Op.WHERE:
            s = s.trim(s.loops(stage)[-1])
    return s

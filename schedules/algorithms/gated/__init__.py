"""A product with several gates' weights, and the arithmetic that combines the gates.

This is a step of a recurrent layer. It runs thousands of times in sequence on a few rows, so its
weights stay in cache, and its latency matters as much as its throughput.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import tir
from schedules.algorithm import Algorithm
from schedules.algorithms.gated.activations import approximate_activations
from schedules.components.register_tile import MAX_ROWS, Tile, choose_tail
from schedules.knobs import knob
from schedules.machine import MAX_LANES, Machine
from schedules.workloads.definitions import Stages, Workload
from tir import Placeholder, Schedule, Stage, sizes
from tir.ir import dtypes
from tir.ir.expr import iterate_nodes
from tir.ir.stage import find_reads, find_reduction, get_tensor

VECTOR_COUNTS = (1, 2, 4, 8)  # of each gate, in a register tile
BLOCK_VECTORS = 4  # whose gate arithmetic is interleaved, which hides its latency
CYCLES_PER_NODE = 1.5  # of the gate arithmetic on one vector, including its transcendentals
# Each step of a parallel loop pays twice for a fork and join, and for moving its result between
# cores: once in this kernel, and once in the serial kernels that store the result.
EXCHANGE_COUNT = 2


class _Stages(NamedTuple):
    """`gates[d, b, g, j]` sums `x[d, b, k] * weight[d, g, j, k]`, and `state` combines over g."""

    weight: Placeholder
    gates: Stage
    state: Stage


def match_gated_matmul(workload: Workload) -> _Stages | None:
    if not isinstance(workload, Stages) or len(workload.results) != 1:
        return None
    (state,) = workload.results
    producers = {get_tensor(read) for read in find_reads(state.expressions)}
    match [x for x in producers if isinstance(x, Stage)]:
        case [gates] if len(gates.shape) == len(state.shape) == 4:
            reduction = find_reduction(gates.body)
        case _:
            return None
    if (gates.name, state.name) != ("gates", "state") or gates.updates or state.updates:
        return None
    if reduction is not gates.body or len(reduction.args) != 2:
        return None
    match [x for read in find_reads([reduction]) if len((x := get_tensor(read)).shape) == 4]:
        case [Placeholder() as weight] if sizes.is_static(weight.shape):
            return _Stages(weight, gates, state)
    return None


def _list_gate_counts(gate_count: int) -> list[int]:
    """Return how many gates a tile may hold. Every tile reads panels of the last count."""
    return [4, 2] if gate_count == 4 else [gate_count]


@dataclass(frozen=True)
class GatedMatmul(Algorithm):
    """A register tile holds `rows` rows by `vectors` vectors of each of `gates` gates.

    Threads divide the "columns", so that each keeps a part of the weights in its own cache, or the
    "rows", so that they exchange no data. With "none", the step needs no barrier.
    """

    name = "gated_matmul"

    rows: int = knob("rows")
    vectors: int = knob("vectors")
    gates: int = knob("gates")
    partition: str = knob("partition")

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if (stages := match_gated_matmul(workload)) is None:
            return
        _, row_count, gate_count, width = map(sizes.get_max, stages.gates.shape)
        vector_count = math.ceil(width / machine.get_lane_count(stages.gates.dtype))
        partitions = ["none"]
        if machine.threads > 1:
            partitions += ["columns", "rows"][: 1 + (row_count > 1)]
        for vectors in (n for n in VECTOR_COUNTS if n <= vector_count):
            for gates in _list_gate_counts(gate_count) if vectors == 1 else [gate_count]:
                for rows in range(1, min(row_count, MAX_ROWS) + 1):
                    register_count = Tile(rows, vectors * gates).count_registers(machine)
                    if register_count <= machine.target.registers:
                        yield from (cls(rows, vectors, gates, x) for x in partitions)

    def list_size_variants(self, workload: Workload, machine: Machine) -> Iterator[Algorithm]:
        return self.space(workload, machine)

    def _get_block_width(self, lanes: int) -> int:
        return max(self.vectors * lanes, min(BLOCK_VECTORS * lanes, MAX_LANES))

    def cycles(self, workload: Workload, machine: Machine) -> float:
        stages = match_gated_matmul(workload)
        assert stages is not None
        direction_count, gate_count, width, depth = map(sizes.get_max, stages.weight.shape)
        lanes, row_count = machine.get_lane_count(stages.gates.dtype), stages.gates.shape[1]
        block_count = direction_count * math.ceil(width / self._get_block_width(lanes))
        fraction = 1.0  # of the columns, for one thread
        if self.partition == "columns":
            fraction = machine.count_tasks_per_thread(block_count) / block_count
        elif self.partition == "rows":
            row_count = sizes.ceildiv(row_count, machine.threads)
        vector_count = math.ceil(width / lanes)
        itemsize = dtypes.get_itemsize(stages.weight.dtype)
        weight_bytes = fraction * direction_count * gate_count * width * depth * itemsize

        def estimate_tile_cycles(part: Tile) -> float:
            tile = replace(part, vectors=part.vectors * self.gates)
            is_streaming = not machine.fits_in_l1(weight_bytes)
            return (
                gate_count / self.gates * tile.estimate_cycles(machine, depth, False, is_streaming)
            )

        tile = Tile(self.rows, self.vectors)
        cycles = tile.sum_tile_costs(row_count, vector_count, estimate_tile_cycles)
        node_count = sum(1 for _ in iterate_nodes([stages.state.body]))
        cycles += sizes.get_typical(row_count) * vector_count * node_count * CYCLES_PER_NODE
        cycles *= fraction * direction_count
        miss_rate = machine.estimate_l2_miss_rate(weight_bytes)
        cycles += miss_rate * machine.estimate_l2_cycles(weight_bytes)
        if self.partition == "none":
            return cycles
        transfer_cycles = machine.estimate_cross_core_cycles(
            workload.outputs[0].typical_size * itemsize
        )
        return cycles + EXCHANGE_COUNT * (machine.costs.fork_join_cycles + transfer_cycles)

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        stages = match_gated_matmul(workload)
        assert stages is not None
        weight, gates, state = stages
        state = approximate_activations(state)
        s = tir.schedule(workload.make_definition().inputs, [state])
        lanes, row_count = machine.get_lane_count(gates.dtype), gates.shape[1]
        block_width = self._get_block_width(lanes)

        d, b, r, j = s.loops(state)
        s = s.split(j, block_width, "peel").split(j.inner, min(block_width, MAX_LANES))
        vector_loops = (j.inner.outer, r, j.inner.inner)
        if self.partition == "rows":
            s = s.split(b, sizes.maximum(sizes.ceildiv(row_count, machine.threads), 1))
            s = s.reorder(b.outer, d, j.outer, b.inner, *vector_loops).parallel(b.outer)
            block = j.outer
        else:
            s = s.reorder(d, j.outer, b, *vector_loops)
            block = j.outer
            if self.partition == "columns":
                block_count = weight.shape[0] * sizes.ceildiv(weight.shape[2], block_width)
                blocks = tir.fused(d, j.outer)
                s = s.fuse(d, j.outer).split(blocks, sizes.ceildiv(block_count, machine.threads))
                s, block = s.parallel(blocks.outer), blocks.inner
        s = s.unroll(r).vectorize(j.inner.inner).compute_at(gates, block)

        d, b, g, j, k = s.loops(gates)
        tail = "pad" if self.partition == "rows" else choose_tail(row_count)
        s = Tile(self.rows, self.vectors).split_loops(s, b, j, lanes, tail).split(j.inner, lanes)
        s, columns = s.split(g, self.gates), (j.inner.outer, g.inner)
        is_wide = self.vectors * self.gates > self.rows
        tile_loops = (*columns, b.inner) if is_wide else (b.inner, *columns)
        s = s.reorder(d, j.outer, g.outer, b.outer, k, *tile_loops, j.inner.inner)
        s = s.unroll(*tile_loops).vectorize(j.inner.inner).cache_write(b.outer)
        if not weight.constant:
            return s
        s = s.cache_read(weight, gates, "panels")
        panels = s.tensor("panels")
        d, g, j, k = s.loops(panels)
        factors = {j: lanes, g: _list_gate_counts(sizes.get_max(gates.shape[2]))[-1]}
        s = s.storage(panels, d, j.outer, g.outer, k, g.inner, j.inner, split=factors)
        return s.precompute(panels)

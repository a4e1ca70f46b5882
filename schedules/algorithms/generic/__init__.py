"""A vectorized, parallel schedule for any workload, derived from its definition."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import tir
from schedules.algorithm import Algorithm
from schedules.algorithms.gated import match_gated_matmul
from schedules.algorithms.generic.placement import inline_stages, partition_stages
from schedules.algorithms.generic.tiling import Tiler
from schedules.knobs import check_choice, knob
from schedules.machine import Machine
from schedules.workloads.definitions import Matmul, Stages, Workload
from schedules.workloads.views import View
from tir import MAX_SHUFFLED_STRIDE, sizes
from tir.ir import dtypes

# Up to this many rows or columns, dot products read the other operand only once.
MAX_DOT_PRODUCT_EXTENT = 8
SCALAR_CYCLES_PER_FLOP = 2.0
FALLBACK_PENALTY_CYCLES = 1e4  # ranks specialized algorithms first on tiny workloads


@dataclass(frozen=True)
class Generic(Algorithm):
    name = "generic"

    vectors: int = knob("vectors", 4)  # per iteration of a small loop body, or accumulators
    rows: int = knob("rows", 8)  # the maximum per block of intermediate values
    threaded: bool = knob("threaded", True)  # whether all but the smallest nests are parallel

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if not isinstance(workload, Stages) and not _is_skinny_matmul(workload, machine):
            yield cls()
            return
        has_intermediates = isinstance(
            workload, Stages
        ) and workload.flops > _count_output_elements(workload)
        threaded = (True, False) if machine.threads > 1 else (True,)
        for knobs in product((4, 2, 8), (8, 1, 32) if has_intermediates else (8,), threaded):
            yield cls(*knobs)

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        check_choice("vectors", self.vectors, (2, 4, 8))
        check_choice("rows", self.rows, (1, 8, 32))
        check_choice("threaded", self.threaded, (False, True))

    def cycles(self, workload: Workload, machine: Machine) -> float:
        target = machine.target
        if isinstance(workload, Stages) and not match_gated_matmul(workload):
            lanes, operation_count = target.lanes, float(workload.flops)
        elif isinstance(workload, Matmul) and _is_skinny_matmul(workload, machine):
            lanes, depth = machine.get_lane_count(workload.a.dtype), workload.a.typical_shape[-1]
            lane_reduction_cost = math.log2(lanes)  # each result ends in a sum of lanes
            step_cost = (
                1 + sizes.get_typical(workload.b.strides[-2])
            ) / 2  # a strided column takes loads and a shuffle
            operation_count = (
                workload.out.typical_size
                * (math.ceil(depth / lanes) * step_cost + lane_reduction_cost)
                * lanes
            )
        else:
            return SCALAR_CYCLES_PER_FLOP * workload.flops + FALLBACK_PENALTY_CYCLES
        pipeline_utilization = min(self.vectors / target.fma_latency, 1)
        views = (*workload.inputs, *workload.outputs)
        constant_bytes = sum(_count_stored_bytes(view) for view in views if view.constant)
        l2_cycles = machine.estimate_l2_cycles(sum(map(_count_stored_bytes, views)))
        serial_cycles = max(
            operation_count / lanes / pipeline_utilization,
            l2_cycles,
            machine.estimate_memory_cycles(constant_bytes),
        )
        if not self.threaded:
            return serial_cycles
        return min(serial_cycles, serial_cycles / machine.threads + target.costs.fork_join_cycles)

    def schedule(self, workload: Workload, machine: Machine) -> tir.Schedule:
        tiler = Tiler(machine, self.vectors, self.rows, self.threaded)
        s = inline_stages(tir.schedule(*workload.make_definition()))
        for group in partition_stages(s):
            s = tiler.schedule_group(s, group)
        return s


def _count_output_elements(workload: Workload) -> int:
    return sum(view.typical_size for view in workload.outputs)


def _count_stored_bytes(view: View) -> int:
    return sizes.get_typical(view.stored_size) * dtypes.get_itemsize(view.dtype)


def _is_skinny_matmul(workload: Workload, machine: Machine) -> bool:
    if not isinstance(workload, Matmul):
        return False
    can_shuffle = machine.target.masked_memory and workload.b.dtype == "float32"
    has_small_stride = workload.b.strides[-2] in range(
        1, (MAX_SHUFFLED_STRIDE if can_shuffle else 1) + 1
    )
    return (
        workload.a.strides[-1] == 1
        and has_small_stride
        and min(workload.out.typical_shape[-2:]) <= MAX_DOT_PRODUCT_EXTENT
    )

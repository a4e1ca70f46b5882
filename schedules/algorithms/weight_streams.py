"""A matmul of one row at a time, which reads several distant panels of its weights together.

Such a product is bound by memory, and the hardware prefetches only a few lines of each stream.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import tir
from schedules.algorithm import Algorithm
from schedules.components.gemm import GemmProblem, make_gemm_problem
from schedules.components.gemm_stages import make_gemm_stages
from schedules.components.packing import pack_weights
from schedules.knobs import knob
from schedules.machine import Machine
from schedules.workloads.definitions import Matmul, Workload
from tir import Schedule

STREAM_COUNTS = (2, 3, 4)
OPERAND_REGISTERS = 2


@dataclass(frozen=True)
class WeightStreams(Algorithm):
    """A task computes one row of one of `slices` column partitions, as `streams` equal parts.

    The weights are packed as `direct` packs them for the same `vectors`. This algorithm only serves
    as its variant for the smallest sizes, so it has no search space.
    """

    name = "weight_streams"
    may_overwrite_operands = True
    is_for_smallest_sizes = True

    vectors: int = knob("vectors")
    streams: int = knob("streams")
    slices: int = knob("slices")

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        return iter(())

    @classmethod
    def list_variants(cls, gemm: GemmProblem, machine: Machine, vectors: int) -> Iterator[Self]:
        """Yield the configurations for `gemm`, if it has large float32 weights in whole vectors."""
        workload, target = gemm.workload, machine.target
        if not (isinstance(workload, Matmul) and gemm.weight.constant and not gemm.batch):
            return
        is_float32 = gemm.data.dtype == gemm.weight.dtype == "float32"
        if not is_float32 or gemm.weight.channel_count % target.lanes:
            return
        if _count_weight_bytes(gemm) > target.l2_bytes:
            for streams in STREAM_COUNTS:
                if streams * vectors + OPERAND_REGISTERS <= target.registers:
                    yield cls(vectors, streams, machine.threads)

    def _count_panels(self, gemm: GemmProblem, machine: Machine) -> tuple[int, int]:
        """Return the number of panels in the weights, and in each stream."""
        panel_count = math.ceil(gemm.weight.channel_count / (self.vectors * machine.target.lanes))
        return panel_count, math.ceil(panel_count / (self.slices * self.streams))

    def cycles(self, workload: Workload, machine: Machine) -> float:
        assert isinstance(workload, Matmul)
        gemm = make_gemm_problem(workload, machine.target)
        panel_count, length = self._count_panels(gemm, machine)
        task_bytes = _count_weight_bytes(gemm) * length * self.streams / panel_count
        return gemm.sizes[0] * machine.estimate_stream_cycles(task_bytes, self.streams)

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        assert isinstance(workload, Matmul)
        gemm, lanes = make_gemm_problem(workload, machine.target), machine.target.lanes
        stages, (_, length) = make_gemm_stages(gemm), self._count_panels(gemm, machine)
        s = tir.schedule(stages.inputs, [stages.out])
        m, k, c = s.loops(stages.out)
        s = s.split(k, lanes).split(k.outer, self.streams * length * self.vectors)
        task, columns = k.outer.outer, k.outer.inner
        s = s.split(columns, self.vectors).split(columns.outer, length)
        stream, panel, vector = columns.outer.outer, columns.outer.inner, columns.inner
        s = s.reorder(task, m, panel, c, stream, vector, k.inner).parallel(task)
        s = s.unroll(stream, vector).vectorize(k.inner).cache_write(panel)
        s = pack_weights(s.inline(stages.rows), stages.weights, self.vectors * lanes)
        return s.precompute(stages.weights)


def _count_weight_bytes(gemm: GemmProblem) -> int:
    return 4 * gemm.weight.typical_size

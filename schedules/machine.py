"""The machine model: a target, a thread count, and the costs of moving data."""

import math
from dataclasses import dataclass

from tir import Target
from tir.ir import dtypes
from tir.target.cost_parameters import CostParameters

MAX_LANES = 64


@dataclass(frozen=True)
class Machine:
    """A target, and the number of threads to schedule for."""

    target: Target
    threads: int
    multiply_add_cost: float = 1  # issue slots per vector multiply-add
    scratch_registers: int = 0  # that a multiply-add needs besides its operands

    @property
    def costs(self) -> CostParameters:
        return self.target.costs

    def get_lane_count(self, dtype: str) -> int:
        return min(self.target.vector_bytes // dtypes.get_itemsize(dtype), MAX_LANES)

    def fits_in_l1(self, size: float) -> bool:
        """Return whether `size` bytes stay in L1 while other data streams through it."""
        return size <= self.costs.usable_l1_fraction * self.target.l1_bytes

    def estimate_l2_cycles(self, size: float) -> float:
        """Return the cycles to stream `size` bytes from L2."""
        return size / (self.costs.l2_vectors_per_cycle * self.target.vector_bytes)

    def estimate_l3_cycles(self, size: float) -> float:
        """Return the cycles to stream `size` bytes from L3."""
        return size / (self.costs.l3_to_memory_bandwidth_ratio * self.target.memory_bytes_per_cycle)

    def estimate_cross_core_cycles(self, size: float) -> float:
        """Return the cycles to transfer `size` bytes from other cores' caches.

        Kernels partition their work by rows where they can, which avoids this transfer.
        """
        return size / self.costs.cross_core_bytes_per_cycle

    def estimate_memory_cycles(self, size: float) -> float:
        """Return the cycles to stream `size` bytes from DRAM."""
        return size / self.target.memory_bytes_per_cycle

    def estimate_stream_cycles(self, size: float, stream_count: int) -> float:
        """Return the cycles to read `size` bytes of DRAM as `stream_count` interleaved streams."""
        saving = self.costs.interleaving_saving * (1 - 1 / stream_count**2)
        return self.estimate_memory_cycles(size) * (1 - saving)

    def estimate_l2_miss_rate(self, working_set: float) -> float:
        """Return the fraction of `working_set` bytes that is evicted from L2 before its reuse."""
        slope, offset = self.costs.l2_miss_slope, self.costs.l2_miss_offset
        return min(1.0, max(0.0, slope * working_set / self.target.l2_bytes - offset))

    def estimate_spill_cycles(self, size: float) -> float:
        """Return the cycles lost to L2 misses when `size` bytes are written and then read."""
        return self.estimate_l3_cycles(size) * self.estimate_l2_miss_rate(2 * size)

    def should_parallelize(self, vector_operations: float) -> bool:
        """Return whether `vector_operations` amortize the cost of waking other threads."""
        return vector_operations >= self.costs.min_parallel_operations

    def count_tasks_per_thread(self, task_count: int) -> int:
        """Return the maximum number of tasks that one thread runs, out of `task_count`."""
        return math.ceil(task_count / self.threads)

"""The base class of the attention algorithms."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from schedules.algorithm import Algorithm
from schedules.machine import Machine
from schedules.workloads.definitions import Attention


@dataclass(frozen=True)
class AttentionAlgorithm(Algorithm):
    """These pack no weights, so one can replace another on a part of a dynamic range."""

    is_for_few_queries: ClassVar[bool] = False

    def list_size_variants(self, workload: Attention, machine: Machine) -> Iterable[Algorithm]:
        """Return the configurations for the other regime, if few queries can have many keys."""
        if workload.q.shape[-2] == workload.k.shape[-2]:
            return []
        return [
            configuration
            for algorithm in sorted(AttentionAlgorithm.__subclasses__(), key=lambda x: x.name)
            if algorithm.is_for_few_queries != self.is_for_few_queries
            for configuration in algorithm.space(workload, machine)
        ]

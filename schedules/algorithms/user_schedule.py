"""The algorithm that applies a custom operator's own scheduling function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import tir
from loopwright_runtime import UserError
from schedules.algorithm import Algorithm
from schedules.machine import Machine
from schedules.workloads.definitions import Workload

Scheduler = Callable[[tir.Schedule, tir.Target], tir.Schedule]


@dataclass(frozen=True)
class UserSchedule(Algorithm):
    """Apply `scheduler` to the unscheduled workload. It has no knobs and no search space."""

    name = "custom"
    scheduler: Scheduler

    @property
    def knobs(self) -> dict[str, Any]:
        return {}

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        return iter(())

    def cycles(self, workload: Workload, machine: Machine) -> float:
        return workload.flops

    def schedule(self, workload: Workload, machine: Machine) -> tir.Schedule:
        result = self.scheduler(tir.schedule(*workload.make_definition()), machine.target)
        if not isinstance(result, tir.Schedule):
            raise UserError(f"a custom operator's schedule must return a Schedule, not {result!r}")
        return result

"""The VTA accelerator: its geometry, its instruction encoding, and a simulator."""

from loopwright_runtime.vta.errors import SimulationError
from loopwright_runtime.vta.geometry import Geometry
from loopwright_runtime.vta.report import COUNTER_NAMES, RunReport, sum_counters
from loopwright_runtime.vta.simulator import Simulator

__all__ = ["COUNTER_NAMES", "Geometry", "RunReport", "SimulationError", "Simulator", "sum_counters"]

"""The counters and the timeline of one simulated run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loopwright_runtime.vta.encoding import Instruction, Opcode
from loopwright_runtime.vta.geometry import Geometry, MemoryType
from loopwright_runtime.vta.timing import Execution

TRAFFIC_COUNTER_NAMES = (
    "inp_load_nbytes",
    "wgt_load_nbytes",
    "acc_load_nbytes",
    "uop_load_nbytes",
    "out_store_nbytes",
)
COUNTER_NAMES = (*TRAFFIC_COUNTER_NAMES, "gemm_counter", "alu_counter", "cycle_count")


class Span(NamedTuple):
    """An instruction that occupies `module` from cycle `start` to `end`."""

    module: str
    mnemonic: str
    start: int
    end: int


@dataclass(frozen=True)
class RunReport:
    """The `counters` of a run, by `COUNTER_NAMES`, and the span of each of its instructions."""

    counters: Mapping[str, int]
    timeline: Sequence[Span] = field(repr=False)

    @property
    def serial_cycle_count(self) -> int:
        """The cycles that the run would take if the modules did not overlap."""
        return sum(span.end - span.start for span in self.timeline)

    def to_dict(self) -> dict[str, Any]:
        return {"counters": self.counters, "timeline": self.timeline}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "RunReport":
        counters = {name: int(values["counters"][name]) for name in COUNTER_NAMES}
        spans = values["timeline"]
        timeline = [Span(str(a), str(b), int(start), int(end)) for a, b, start, end in spans]
        return RunReport(counters, timeline)


def make_report(
    instructions: Sequence[Instruction], executions: Sequence[Execution], geometry: Geometry
) -> RunReport:
    counters = dict.fromkeys(COUNTER_NAMES, 0)
    for instruction in instructions:
        if instruction.is_transfer:
            memory = MemoryType(instruction.memory_type)
            memory = MemoryType.ACC if memory is MemoryType.ACC_8BIT else memory
            element_count = instruction.x_size * instruction.y_size
            if element_count:
                name = f"{memory.name}_{Opcode(instruction.opcode).name}_nbytes".lower()
                counters[name] += element_count * geometry.get_element_bytes(memory)
        elif instruction.opcode == Opcode.ALU:
            counters["alu_counter"] += instruction.step_count
        elif not instruction.reset:
            counters["gemm_counter"] += instruction.step_count
    counters["cycle_count"] = max(execution.end for execution in executions)
    timeline = [
        Span(instruction.module.name.lower(), instruction.mnemonic, x.start, x.end)
        for instruction, x in zip(instructions, sorted(executions), strict=True)
    ]
    return RunReport(counters, timeline)


def sum_counters(reports: Iterable[RunReport]) -> dict[str, int]:
    """Return the total of each counter over `reports`."""
    runs = [report.counters for report in reports]
    return {name: sum(counters[name] for counters in runs) for name in COUNTER_NAMES}

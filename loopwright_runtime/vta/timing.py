"""The cycle model: when each instruction runs on the three modules, and what it is ordered after.

A GEMM step takes 1 cycle and an ALU step 2. Fetch and each module have their own memory port of
`PORT_BYTES` a cycle, with no latency. Padding takes a cycle per element.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from loopwright_runtime.vta.encoding import INSTRUCTION_BYTES, Instruction, Module, Opcode
from loopwright_runtime.vta.errors import SimulationError
from loopwright_runtime.vta.geometry import Geometry, MemoryType

PORT_BYTES = 8
ALU_STEP_CYCLES = 2
FETCH_CYCLES = INSTRUCTION_BYTES // PORT_BYTES
INSTRUCTION_QUEUE_DEPTH = 512
MAX_QUEUED_TOKENS = 255

Clock = tuple[int, ...]  # for each module, the index of its last instruction that has finished


class Execution(NamedTuple):
    """Instruction `position` runs from cycle `start` to `end`. Tokens order it after `clock`."""

    position: int
    start: int
    end: int
    clock: Clock


def count_cycles(instruction: Instruction, geometry: Geometry) -> int:
    """Return the cycles for which `instruction` occupies its module."""
    if not instruction.is_transfer:
        step_cycles = ALU_STEP_CYCLES if instruction.opcode == Opcode.ALU else 1
        return max(instruction.step_count * step_cycles, 1)
    element_bytes = geometry.get_element_bytes(MemoryType(instruction.memory_type))
    rows, columns = instruction.padded_shape
    padding = rows * columns - instruction.x_size * instruction.y_size
    row_cycles = -(-instruction.x_size * element_bytes // PORT_BYTES)
    return max(instruction.y_size * row_cycles + padding, 1)


def describe_instruction(instructions: Sequence[Instruction], position: int) -> str:
    return f"instruction {position} ({instructions[position].mnemonic})"


def schedule_stream(instructions: Sequence[Instruction], geometry: Geometry) -> list[Execution]:
    """Return the execution of each of `instructions`, in an order that respects the tokens.

    Raise SimulationError for a deadlock, a leftover token, or an instruction that outlives FINISH.
    """
    finishes = [n for n, x in enumerate(instructions) if x.opcode == Opcode.FINISH]
    if finishes != [len(instructions) - 1]:
        raise SimulationError("the stream must have exactly one FINISH, as its last instruction")
    pipeline = _Pipeline(instructions, geometry)
    while len(pipeline.executions) < len(instructions):
        pipeline.fetch_instructions()
        if not sum(map(pipeline.run_module, Module)):
            raise SimulationError(f"deadlock: {pipeline.describe_blocked_modules()}")
    pipeline.check_final_state()
    return pipeline.executions


class _Pipeline:
    def __init__(self, instructions: Sequence[Instruction], geometry: Geometry) -> None:
        self.instructions, self.geometry = instructions, geometry
        self.executions: list[Execution] = []
        self._fetch_count = self._fetch_cycle = 0
        self._queues: list[deque[tuple[int, int]]] = [deque() for _ in Module]  # position, cycle
        self._history: list[list[Execution]] = [[] for _ in Module]
        # For each (source, destination) pair, the executions that pushed and that popped tokens.
        pairs = [(a, b) for a in Module for b in Module if abs(a - b) == 1]
        self._pushes: dict[tuple[int, int], list[Execution]] = {pair: [] for pair in pairs}
        self._pops: dict[tuple[int, int], list[Execution]] = {pair: [] for pair in pairs}

    def fetch_instructions(self) -> None:
        """Dispatch instructions in order, until the queue of the next one is full."""
        while self._fetch_count < len(self.instructions):
            module = self.instructions[self._fetch_count].module
            queue, history = self._queues[module], self._history[module]
            if len(queue) == INSTRUCTION_QUEUE_DEPTH:
                return
            self._fetch_cycle += FETCH_CYCLES
            if (slot_owner := len(history) + len(queue) - INSTRUCTION_QUEUE_DEPTH) >= 0:
                self._fetch_cycle = max(self._fetch_cycle, history[slot_owner].start)
            queue.append((self._fetch_count, self._fetch_cycle))
            self._fetch_count += 1

    def run_module(self, module: Module) -> int:
        """Run `module` until it must wait, and return the number of instructions that it ran."""
        queue, history, count = self._queues[module], self._history[module], 0
        while queue:
            position, start = queue[0]
            instruction = self.instructions[position]
            sources = self._list_neighbors(position, instruction.pop_prev, instruction.pop_next)
            if any(self._count_tokens(source, module) == 0 for source in sources):
                break
            predecessors = history[-1:] + [
                self._pushes[source, module][len(self._pops[source, module])] for source in sources
            ]
            clock = [-1] * len(Module)
            for predecessor in predecessors:
                start = max(start, predecessor.end)
                clock = list(map(max, clock, predecessor.clock))
            clock[module] = position
            end = start + count_cycles(instruction, self.geometry)
            execution = Execution(position, start, end, tuple(clock))
            for source in sources:
                self._pops[source, module].append(execution)
            for other in self._list_neighbors(
                position, instruction.push_prev, instruction.push_next
            ):
                self._pushes[module, other].append(execution)
            queue.popleft()
            history.append(execution)
            self.executions.append(execution)
            count += 1
        return count

    def describe_blocked_modules(self) -> str:
        descriptions = []
        for module, queue in zip(Module, self._queues, strict=True):
            if queue:
                position = queue[0][0]
                instruction = self.instructions[position]
                sources = self._list_neighbors(position, instruction.pop_prev, instruction.pop_next)
                source = next(x for x in sources if not self._count_tokens(x, module))
                descriptions.append(
                    f"{describe_instruction(self.instructions, position)} waits for a token from "
                    f"{source.name.lower()}"
                )
        if self._fetch_count < len(self.instructions):
            descriptions.append(f"fetch waits for queue space at instruction {self._fetch_count}")
        return "; ".join(descriptions)

    def check_final_state(self) -> None:
        for (source, destination), pushes in self._pushes.items():
            name = f"the queue from {Module(source).name} to {Module(destination).name}".lower()
            if count := self._count_tokens(source, destination):
                raise SimulationError(f"leftover tokens: {name} ends with {count}")
            pops = self._pops[source, destination]
            for pop, push in zip(pops, pushes[MAX_QUEUED_TOKENS:], strict=False):
                if push.end < pop.start:
                    raise SimulationError(
                        f"token overflow: {describe_instruction(self.instructions, push.position)} "
                        f"puts more than {MAX_QUEUED_TOKENS} tokens in {name}"
                    )
        finish = self._history[Module.COMPUTE][-1]
        for module, history in enumerate(self._history):
            if history and history[-1].position > finish.clock[module]:
                last = describe_instruction(self.instructions, history[-1].position)
                raise SimulationError(f"race: no token orders FINISH after {last}")

    def _count_tokens(self, source: int, destination: int) -> int:
        return len(self._pushes[source, destination]) - len(self._pops[source, destination])

    def _list_neighbors(self, position: int, has_previous: int, has_next: int) -> list[Module]:
        module = self.instructions[position].module
        neighbors = [module - 1] * has_previous + [module + 1] * has_next
        if any(neighbor not in range(len(Module)) for neighbor in neighbors):
            raise SimulationError(
                f"{describe_instruction(self.instructions, position)} uses a token queue that the "
                f"{module.name.lower()} module does not have"
            )
        return list(map(Module, neighbors))

"""A VTA simulator that decodes a stream from DRAM, and rejects what would fail on hardware."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from loopwright_runtime.arrays import Array
from loopwright_runtime.vta import arithmetic
from loopwright_runtime.vta.access_log import AccessLog
from loopwright_runtime.vta.dram import Allocation, Dram
from loopwright_runtime.vta.encoding import (
    INSTRUCTION_BYTES,
    MAX_PORTABLE_SHIFT,
    MAX_STREAM_BYTES,
    AluOpcode,
    Instruction,
    Opcode,
    decode_stream,
    decode_uops,
)
from loopwright_runtime.vta.errors import SimulationError
from loopwright_runtime.vta.geometry import UOP_BYTES, Geometry, MemoryType
from loopwright_runtime.vta.report import RunReport, make_report
from loopwright_runtime.vta.timing import Execution, describe_instruction, schedule_stream

MAX_STEP_COUNT = 1 << 22  # every accumulator times every weight block, twice
_DEFAULT_GEOMETRY = Geometry()
_DST_HAZARD_DISTANCE = 2  # micro-ops


class Simulator:
    """An accelerator and its `dram`. Scratchpads start undefined, and persist between runs.

    With `is_portable`, a stream must keep to the subset that every hardware design implements.
    """

    def __init__(self, geometry: Geometry = _DEFAULT_GEOMETRY, is_portable: bool = True) -> None:
        self.geometry, self.is_portable, self.dram = geometry, is_portable, Dram()
        block = geometry.block_size
        element_types = {
            MemoryType.UOP: ((), "<u4"),
            MemoryType.WGT: ((block, block), "i1"),
            MemoryType.INP: ((block,), "i1"),
            MemoryType.ACC: ((block,), "<i4"),
        }
        self.scratchpads: dict[MemoryType, Array] = {
            memory: np.zeros((geometry.get_depth(memory), *shape), dtype)
            for memory, (shape, dtype) in element_types.items()
        }
        self.is_defined = {x: np.zeros(geometry.get_depth(x), bool) for x in MemoryType}

    def read_stream(self, address: int, instruction_count: int) -> bytes:
        """Return the bytes of `instruction_count` instructions at the DRAM byte `address`."""
        byte_count = instruction_count * INSTRUCTION_BYTES
        if not 0 < byte_count <= MAX_STREAM_BYTES:
            raise SimulationError(
                f"instruction_count={instruction_count} must be from 1 to "
                f"{MAX_STREAM_BYTES // INSTRUCTION_BYTES}"
            )
        allocation = self.dram.find_allocation(address, byte_count)
        return allocation.data[address - allocation.address :][:byte_count].tobytes()

    def run_stream(self, address: int, instruction_count: int) -> RunReport:
        """Run `instruction_count` instructions from the DRAM byte `address`."""
        instructions = decode_stream(self.read_stream(address, instruction_count), self.geometry)
        executions = schedule_stream(instructions, self.geometry)
        run = _Run(self, instructions)
        for execution in executions:
            try:
                run.execute_instruction(execution)
            except SimulationError as error:
                description = describe_instruction(instructions, execution.position)
                raise SimulationError(f"{description}: {error}") from None
        return make_report(instructions, executions, self.geometry)

    def find_transfer_allocation(self, transfer: Instruction) -> tuple[Allocation, int]:
        """Return the allocation that a nonempty `transfer` accesses, and its byte offset there."""
        element_bytes = self.geometry.get_element_bytes(MemoryType(transfer.memory_type))
        address = transfer.dram_base * element_bytes
        element_count = (transfer.y_size - 1) * transfer.x_stride + transfer.x_size
        allocation = self.dram.find_allocation(address, element_count * element_bytes)
        return allocation, address - allocation.address


class _Run:
    """The state of one run: the accesses so far, in which races are detected."""

    def __init__(self, simulator: Simulator, instructions: Sequence[Instruction]) -> None:
        self.simulator, self.instructions = simulator, instructions
        self.geometry, self.scratchpads = simulator.geometry, simulator.scratchpads
        self.logs: dict[object, AccessLog] = {
            memory: AccessLog(len(array)) for memory, array in self.scratchpads.items()
        }
        # Only an allocation that the store module and another module both access can have a race.
        accessed: dict[int, set[Allocation]] = {Opcode.LOAD: set(), Opcode.STORE: set()}
        for position, x in enumerate(instructions):
            if x.is_transfer and x.x_size and x.y_size:
                try:
                    accessed[x.opcode].add(simulator.find_transfer_allocation(x)[0])
                except SimulationError as error:
                    description = describe_instruction(instructions, position)
                    raise SimulationError(f"{description}: {error}") from None
        for allocation in accessed[Opcode.LOAD] & accessed[Opcode.STORE]:
            self.logs[allocation] = AccessLog(allocation.data.size // UOP_BYTES + 1)

    def execute_instruction(self, execution: Execution) -> None:
        self.execution = execution
        self.instruction = instruction = self.instructions[execution.position]
        if instruction.is_transfer:
            if instruction.x_size:
                (self._load if instruction.opcode == Opcode.LOAD else self._store)(instruction)
        elif instruction.step_count:
            self._compute(instruction)

    def _load(self, load: Instruction) -> None:
        memory = MemoryType(load.memory_type)
        rows, columns = load.padded_shape
        is_padded = (rows, columns) != (load.y_size, load.x_size)
        if memory is MemoryType.OUT:
            raise SimulationError("bad access: OUT cannot be loaded")
        self._check_portable(memory is not MemoryType.ACC_8BIT, "ACC_8BIT")
        self._check_portable(memory is not MemoryType.WGT or not is_padded, "a padded LOAD WGT")
        self._check_portable(
            memory is not MemoryType.UOP or (rows == 1 and not is_padded),
            "a LOAD UOP that is not one unpadded row",
        )
        destination_memory = min(memory, MemoryType.ACC)
        elements = slice(load.sram_base, load.sram_base + rows * columns)
        self._access_scratchpad(destination_memory, elements, is_write=True)
        if destination_memory is MemoryType.ACC:
            self.simulator.is_defined[MemoryType.OUT][elements] = False
        scratchpad = self.scratchpads[destination_memory]
        destination = scratchpad[elements].reshape(rows, columns, *scratchpad.shape[1:])
        destination[...] = 0
        if load.y_size:
            interior = destination[load.y_pad_0 :, load.x_pad_0 :][: load.y_size, : load.x_size]
            dtype = np.dtype(np.int8) if memory is MemoryType.ACC_8BIT else scratchpad.dtype
            interior[...] = self._access_dram(load).view(dtype).reshape(interior.shape)

    def _store(self, store: Instruction) -> None:
        if store.memory_type != MemoryType.OUT or store.padded_shape != (
            store.y_size,
            store.x_size,
        ):
            raise SimulationError("bad access: a STORE must have the type OUT and no padding")
        elements = slice(store.sram_base, store.sram_base + store.y_size * store.x_size)
        self._access_scratchpad(MemoryType.ACC, elements, is_write=False)
        self._check_portable(
            self.simulator.is_defined[MemoryType.OUT][elements].all(),
            "a STORE directly after LOAD ACC or a reset, which do not write OUT",
        )
        if store.y_size:
            values = self.scratchpads[MemoryType.ACC][elements].astype(np.uint8)
            self._access_dram(store)[...] = values.reshape(store.y_size, -1)

    def _compute(self, instruction: Instruction) -> None:
        uops = slice(instruction.uop_bgn, instruction.uop_end)
        self._access_scratchpad(MemoryType.UOP, uops, is_write=False)
        indices = np.array(decode_uops(self.scratchpads[MemoryType.UOP][uops], self.geometry))
        if instruction.step_count > MAX_STEP_COUNT:
            raise SimulationError(
                f"the simulator runs at most {MAX_STEP_COUNT} steps in one instruction"
            )
        pattern, bases = arithmetic.get_step_pattern(instruction, indices), indices[:, 0]
        written, src, wgt = map(np.add, pattern.distinct_indices, bases)
        for distance in range(1, _DST_HAZARD_DISTANCE + 1):
            self._check_portable(
                (indices[0, distance:] != indices[0, :-distance]).all(),
                "a micro-op with the dst of one of the two before it",
            )
        is_gemm, acc = instruction.opcode == Opcode.GEMM, self.scratchpads[MemoryType.ACC]
        is_reset = is_gemm and instruction.reset
        reads = [] if is_reset else [(MemoryType.ACC, written)]
        if is_gemm and not is_reset:
            reads += [(MemoryType.INP, src), (MemoryType.WGT, wgt)]
        elif not is_gemm and not instruction.use_imm:
            reads.append((MemoryType.ACC, src))
        for memory, elements in reads:
            self._access_scratchpad(memory, elements, is_write=False)
        self._access_scratchpad(MemoryType.ACC, written, is_write=True)
        self.simulator.is_defined[MemoryType.OUT][written] = not is_reset
        if is_reset:
            acc[written] = 0
        elif is_gemm:
            inputs, weights = self.scratchpads[MemoryType.INP], self.scratchpads[MemoryType.WGT]
            arithmetic.run_gemm(acc, inputs, weights, pattern, bases)
        else:
            self._check_portable(instruction.alu_opcode != AluOpcode.MUL, "MUL")
            low, high = arithmetic.run_alu(instruction, acc, pattern, bases)
            self._check_portable(
                instruction.alu_opcode != AluOpcode.SHR or 0 <= low <= high <= MAX_PORTABLE_SHIFT,
                f"a shift count outside 0 to {MAX_PORTABLE_SHIFT}",
            )

    def _access_scratchpad(
        self, memory: MemoryType, elements: "Array | slice", is_write: bool
    ) -> None:
        """Check an access to `elements`, a slice or ascending indices, and record it."""
        is_defined = self.simulator.is_defined[memory]
        last = elements.stop - 1 if isinstance(elements, slice) else elements[-1]
        if last >= len(is_defined):
            raise SimulationError(
                f"bad access: index {last} is past the end of {memory.name}, which has "
                f"{len(is_defined)} elements"
            )
        self._record_access(memory, memory.name, elements, is_write)
        if is_write:
            is_defined[elements] = True
        elif not is_defined[elements].all():
            first = np.arange(len(is_defined))[elements][~is_defined[elements]][0]
            raise SimulationError(
                f"undefined read: no instruction that is ordered before this one writes "
                f"{memory.name}[{first}]"
            )

    def _access_dram(self, transfer: Instruction) -> Array:
        """Check the DRAM access of `transfer`, and return a view of its rows of bytes."""
        allocation, offset = self.simulator.find_transfer_allocation(transfer)
        element_bytes = self.geometry.get_element_bytes(MemoryType(transfer.memory_type))
        row_bytes, stride = transfer.x_size * element_bytes, transfer.x_stride * element_bytes
        if allocation in self.logs:
            starts = (offset + np.arange(transfer.y_size) * stride) // UOP_BYTES
            words = np.add.outer(starts, np.arange(row_bytes // UOP_BYTES))
            self._record_access(allocation, "DRAM", words, transfer.opcode == Opcode.STORE)
        return as_strided(allocation.data[offset:], (transfer.y_size, row_bytes), (stride, 1))

    def _record_access(
        self, memory: object, name: str, elements: "Array | slice", is_write: bool
    ) -> None:
        log, module = self.logs[memory], self.instruction.module
        for other, position in log.find_conflicts(module, elements, is_write):
            if position > self.execution.clock[other]:
                raise SimulationError(
                    f"race: it {'writes' if is_write else 'reads'} {name} elements that "
                    f"{describe_instruction(self.instructions, position)} accesses, and no token "
                    "orders the two"
                )
        log.record_access(module, elements, is_write, self.execution.position)

    def _check_portable(self, is_portable: object, feature: str) -> None:
        if self.simulator.is_portable and not is_portable:
            raise SimulationError(f"not portable: some hardware does not support {feature}")

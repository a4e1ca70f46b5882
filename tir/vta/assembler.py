"""Assemble a kernel's commands into a stream, with its micro-op tables and its relocations."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loopwright_runtime.arrays import Array
from loopwright_runtime.vta.encoding import (
    INSTRUCTION_BYTES,
    MAX_PORTABLE_SHIFT,
    MAX_STREAM_BYTES,
    AluOpcode,
    Instruction,
    Opcode,
    encode_uops,
)
from loopwright_runtime.vta.geometry import UOP_BYTES, Geometry, MemoryType
from tir.loop_ir.stmt import Function
from tir.scheduling.errors import ScheduleError
from tir.vta.microcode import fold_loops
from tir.vta.tokens import Access, add_tokens
from tir.vta.tracing import Command, Dimension, trace_commands
from tir.vta.transfers import ZEROS, fold_transfer

_UNKNOWN_TAG, _ZERO_TAG = -2, -1
_TAG_ARGUMENT_SHIFT = 40


class Region(NamedTuple):
    """DRAM that a stream accesses: a kernel's argument, or the constant `data` after those."""

    byte_count: int
    is_input: bool
    is_output: bool = False
    data: bytes | None = None


@dataclass(frozen=True)
class Stream:
    """A kernel for the accelerator.

    `relocations` maps the position of each transfer to the index of the region that its
    `dram_base` is relative to.
    """

    instructions: list[Instruction]
    regions: list[Region]
    relocations: dict[int, int]

    def __str__(self) -> str:
        return "\n".join(
            f"{instruction}  # region {self.relocations[position]}"
            if position in self.relocations
            else str(instruction)
            for position, instruction in enumerate(self.instructions)
        )


def assemble_stream(function: Function, geometry: Geometry) -> Stream:
    """Return the stream that runs the lowered `function`."""
    assembler = _Assembler(len(function.arguments), geometry)
    for command in trace_commands(function, geometry):
        if command.template.is_transfer:
            assembler.add_transfer(command)
        else:
            assembler.add_computation(command)
    loaded = set(assembler.relocations.values())
    regions = [
        # An output with gaps between its elements is also an input, which preserves the gaps.
        Region(buffer.bytes, assembler.stored_bytes[index] != buffer.bytes, True)
        if buffer.kind == "output"
        else Region(buffer.bytes, index in loaded)
        for index, buffer in enumerate(function.arguments)
    ]
    constants = b"".join(assembler.table_offsets), bytes(assembler.zero_bytes)
    regions += [Region(len(data), bool(data), data=data) for data in constants]
    instructions = add_tokens(assembler.instructions, assembler.accesses, geometry)
    return Stream(instructions, regions, assembler.relocations)


class _Assembler:
    def __init__(self, argument_count: int, geometry: Geometry) -> None:
        self.geometry = geometry
        self.uop_region, self.zero_region = argument_count, argument_count + 1
        self.instructions: list[Instruction] = []
        self.accesses: list[list[Access]] = []
        self.relocations: dict[int, int] = {}
        self.stored_bytes: Counter[int] = Counter()
        self.zero_bytes = 0
        self.table_offsets: dict[bytes, int] = {}  # in DRAM, in micro-ops
        self._table_end = 0
        self._resident_tables: dict[bytes, int] = {}
        self._resident_end = 0
        # The DRAM element that each scratchpad element is a copy of.
        self._tags = {x: np.full(geometry.get_depth(x), _UNKNOWN_TAG) for x in MemoryType}

    def add_transfer(self, command: Command) -> None:
        """Add the instructions of `command`, except loads of data that is already in place."""
        memory = MemoryType(command.template.memory_type)
        element_bytes = self.geometry.get_element_bytes(memory)
        for transfer in fold_transfer(command):
            rows, columns = transfer.padded_shape
            elements = slice(transfer.sram_base, transfer.sram_base + rows * columns)
            region = command.argument_index
            if transfer.dram_base == ZEROS and command.mask is not None:
                transfer, region = transfer._replace(dram_base=0), self.zero_region
                self.zero_bytes = max(self.zero_bytes, columns * element_bytes)
            elif transfer.dram_base < 0:
                raise ScheduleError("an accelerator's argument cannot have a negative stride")
            if transfer.opcode == Opcode.STORE:
                self.stored_bytes[region] += rows * columns * element_bytes
                self._append(transfer, [Access(MemoryType.ACC, elements, False)], region)
                continue
            tags = _compute_tags(transfer, region)
            if not np.array_equal(self._tags[memory][elements], tags):
                self._tags[memory][elements] = tags
                self._append(transfer, [Access(memory, elements, True)], region)

    def add_computation(self, command: Command) -> None:
        template = command.template
        is_shift = template.alu_opcode == AluOpcode.SHR
        if is_shift and not 0 <= template.imm <= MAX_PORTABLE_SHIFT:
            raise ScheduleError(f"the shift {template.imm} must be from 0 to {MAX_PORTABLE_SHIFT}")
        outer, inner, tables = fold_loops(
            command.dimensions, self.geometry.get_depth(MemoryType.UOP)
        )
        fields = {"iter_out": outer.extent, "iter_in": inner.extent}
        for operand, name in enumerate(("dst", "src", "wgt")):
            fields[f"{name}_factor_out"] = outer.strides[operand]
            fields[f"{name}_factor_in"] = inner.strides[operand]
        for table in tables:
            uops = table + np.array(command.bases)[:, None]
            accesses = [Access(MemoryType.ACC, _list_elements(uops, 0, outer, inner), True)]
            if template.opcode == Opcode.GEMM and not template.reset:
                accesses += [
                    Access(memory, _list_elements(uops, operand, outer, inner), False)
                    for operand, memory in ((1, MemoryType.INP), (2, MemoryType.WGT))
                ]
            self._tags[MemoryType.ACC][accesses[0].elements] = _UNKNOWN_TAG
            start = self._load_table(encode_uops(list(uops), self.geometry).tobytes())
            self._append(
                template._replace(uop_bgn=start, uop_end=start + uops.shape[1], **fields), accesses
            )

    def _load_table(self, table: bytes) -> int:
        """Return the index of `table` in UOP, loading it unless it is resident."""
        if table not in self._resident_tables:
            count = len(table) // UOP_BYTES
            if table not in self.table_offsets:
                self.table_offsets[table] = self._table_end
                self._table_end += count
            if self._resident_end + count > self.geometry.get_depth(MemoryType.UOP):
                self._resident_tables, self._resident_end = {}, 0
            load = Instruction(
                Opcode.LOAD,
                memory_type=MemoryType.UOP,
                sram_base=self._resident_end,
                dram_base=self.table_offsets[table],
                y_size=1,
                x_size=count,
                x_stride=count,
            )
            self._append(load, [], self.uop_region)  # only the compute module accesses UOP
            self._resident_tables[table] = self._resident_end
            self._resident_end += count
        return self._resident_tables[table]

    def _append(
        self, instruction: Instruction, accesses: list[Access], region: int | None = None
    ) -> None:
        if len(self.instructions) >= MAX_STREAM_BYTES // INSTRUCTION_BYTES - 4:
            raise ScheduleError(
                f"the stream exceeds {MAX_STREAM_BYTES >> 20} MiB: use larger tiles"
            )
        if region is not None:
            self.relocations[len(self.instructions)] = region
        self.instructions.append(instruction)
        self.accesses.append(accesses)


def _compute_tags(load: Instruction, region: int) -> Array:
    """Return a number that identifies the value of each element that `load` writes."""
    tags = np.full(load.padded_shape, _ZERO_TAG)
    starts = (
        (region << _TAG_ARGUMENT_SHIFT) + load.dram_base + np.arange(load.y_size) * load.x_stride
    )
    interior = tags[load.y_pad_0 :, load.x_pad_0 :][: load.y_size, : load.x_size]
    interior[...] = np.add.outer(starts, np.arange(load.x_size))
    return tags.ravel()


def _list_elements(uops: Array, operand: int, *loops: Dimension) -> Array:
    """Return the indices of `operand` that `uops` access in the hardware `loops`."""
    elements = np.unique(uops[operand])
    for extent, strides in loops:
        if strides[operand]:
            elements = np.add.outer(np.arange(extent) * strides[operand], elements).ravel()
    return elements

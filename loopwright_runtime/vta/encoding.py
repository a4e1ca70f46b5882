"""The binary encoding of VTA instructions and micro-ops, for hardware version 0.0.2."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from loopwright_runtime.arrays import Array
from loopwright_runtime.vta.errors import SimulationError
from loopwright_runtime.vta.geometry import Geometry, MemoryType

INSTRUCTION_BYTES = 16
MAX_STREAM_BYTES = 32 << 20
MAX_PAD = 15
MAX_TRANSFER_SIZE = 2**16 - 1  # of y_size, x_size and x_stride
MAX_PORTABLE_SHIFT = 15
IMMEDIATE_RANGE = range(-(2**15), 2**15)
_WORD_BITS = 64


class Opcode(IntEnum):
    LOAD = 0
    STORE = 1
    GEMM = 2
    FINISH = 3
    ALU = 4


class AluOpcode(IntEnum):
    MIN = 0
    MAX = 1
    ADD = 2
    SHR = 3
    MUL = 4


class Module(IntEnum):
    """The modules, in the order of the chain in which tokens pass between neighbors."""

    LOAD = 0
    COMPUTE = 1
    STORE = 2


class Instruction(NamedTuple):
    """The fields of an instruction, by their names in the specification. Unused fields are 0."""

    opcode: int
    pop_prev: int = 0
    pop_next: int = 0
    push_prev: int = 0
    push_next: int = 0
    memory_type: int = 0
    sram_base: int = 0
    dram_base: int = 0
    y_size: int = 0
    x_size: int = 0
    x_stride: int = 0
    y_pad_0: int = 0
    y_pad_1: int = 0
    x_pad_0: int = 0
    x_pad_1: int = 0
    reset: int = 0
    uop_bgn: int = 0
    uop_end: int = 0
    iter_out: int = 0
    iter_in: int = 0
    dst_factor_out: int = 0
    dst_factor_in: int = 0
    src_factor_out: int = 0
    src_factor_in: int = 0
    wgt_factor_out: int = 0
    wgt_factor_in: int = 0
    alu_opcode: int = 0
    use_imm: int = 0
    imm: int = 0

    @property
    def is_transfer(self) -> bool:
        return self.opcode <= Opcode.STORE

    @property
    def module(self) -> Module:
        if self.opcode == Opcode.LOAD and self.memory_type in (MemoryType.WGT, MemoryType.INP):
            return Module.LOAD
        return Module.STORE if self.opcode == Opcode.STORE else Module.COMPUTE

    @property
    def step_count(self) -> int:
        """The number of steps of a GEMM or ALU instruction."""
        return self.iter_out * self.iter_in * max(self.uop_end - self.uop_bgn, 0)

    @property
    def padded_shape(self) -> tuple[int, int]:
        """The rows and columns of a transfer in the scratchpad."""
        if not self.x_size:
            return 0, 0
        return self.y_pad_0 + self.y_size + self.y_pad_1, self.x_pad_0 + self.x_size + self.x_pad_1

    @property
    def mnemonic(self) -> str:
        """The operation, such as "LOAD INP", "ALU SHR" or "GEMM"."""
        if self.is_transfer:
            name = f"{Opcode(self.opcode).name} {MemoryType(self.memory_type).name}"
            return name if self.x_size else "NOP"
        if self.opcode == Opcode.ALU:
            return f"ALU {AluOpcode(self.alu_opcode).name}"
        return "RESET" if self.opcode == Opcode.GEMM and self.reset else Opcode(self.opcode).name

    def __str__(self) -> str:
        fields = self._asdict().items()
        hidden = ("opcode", "memory_type", "alu_opcode", "reset")
        return " ".join([self.mnemonic, *(f"{k}={v}" for k, v in fields if v and k not in hidden)])


class BitField(NamedTuple):
    offset: int
    width: int


@cache
def get_fields(geometry: Geometry, opcode: int) -> Mapping[str, BitField]:
    """Return the fields of an instruction. As in C, none crosses a 64-bit boundary."""
    uop, wgt, inp, acc, *_ = map(geometry.get_index_bits, MemoryType)
    widths = {"opcode": 3, "pop_prev": 1, "pop_next": 1, "push_prev": 1, "push_next": 1}
    if opcode in (Opcode.LOAD, Opcode.STORE):
        widths |= {"memory_type": 3, "sram_base": 16, "dram_base": 32}
        widths |= dict.fromkeys(("y_size", "x_size", "x_stride"), 16)
        widths |= dict.fromkeys(("y_pad_0", "y_pad_1", "x_pad_0", "x_pad_1"), 4)
    elif opcode != Opcode.FINISH:
        widths |= {"reset": 1, "uop_bgn": uop, "uop_end": uop + 1, "iter_out": 14, "iter_in": 14}
        widths |= dict.fromkeys(("dst_factor_out", "dst_factor_in"), acc)
        source = inp if opcode == Opcode.GEMM else acc
        widths |= dict.fromkeys(("src_factor_out", "src_factor_in"), source)
        if opcode == Opcode.GEMM:
            widths |= dict.fromkeys(("wgt_factor_out", "wgt_factor_in"), wgt)
        else:
            widths |= {"alu_opcode": 3, "use_imm": 1, "imm": 16}
    fields, offset = {}, 0
    for name, width in widths.items():
        if offset % _WORD_BITS + width > _WORD_BITS:
            offset += -offset % _WORD_BITS
        fields[name], offset = BitField(offset, width), offset + width
    return fields


def encode_stream(instructions: Iterable[Instruction], geometry: Geometry) -> bytes:
    """Return the bytes of `instructions`. Raise ValueError if a value does not fit its field."""
    stream = bytearray()
    for instruction in instructions:
        bits = 0
        for name, (offset, width) in get_fields(geometry, instruction.opcode).items():
            value = int(getattr(instruction, name))
            if value not in (IMMEDIATE_RANGE if name == "imm" else range(1 << width)):
                raise ValueError(f"{name}={value} does not fit in {width} bits: {instruction}")
            bits |= value % (1 << width) << offset
        stream += bits.to_bytes(INSTRUCTION_BYTES, "little")
    return bytes(stream)


def decode_stream(stream: bytes, geometry: Geometry) -> list[Instruction]:
    """Return the instructions in `stream`. Raise SimulationError for an undefined operation."""
    instructions = []
    for index, start in enumerate(range(0, len(stream), INSTRUCTION_BYTES)):
        bits = int.from_bytes(stream[start : start + INSTRUCTION_BYTES], "little")
        fields = get_fields(geometry, bits & 7).items()
        values = {name: bits >> offset & (1 << width) - 1 for name, (offset, width) in fields}
        if values.get("imm", 0) not in IMMEDIATE_RANGE:
            values["imm"] -= len(IMMEDIATE_RANGE)
        for name, kind in (
            ("opcode", Opcode),
            ("memory_type", MemoryType),
            ("alu_opcode", AluOpcode),
        ):
            if values.get(name, 0) >= len(kind):
                raise SimulationError(
                    f"instruction {index} has the undefined {name} {values[name]}"
                )
        instructions.append(Instruction(**values))
    return instructions


def _get_uop_widths(geometry: Geometry) -> tuple[int, int, int]:
    _, wgt, inp, acc, *_ = map(geometry.get_index_bits, MemoryType)
    return acc, max(acc, inp), wgt


def encode_uops(indices: Sequence[Array], geometry: Geometry) -> Array:
    """Return the uint32 micro-ops with the `dst`, `src` and `wgt` arrays in `indices`."""
    dst_bits, src_bits, _ = _get_uop_widths(geometry)
    dst, src, wgt = indices
    return np.asarray(dst | src << dst_bits | wgt << dst_bits + src_bits, "<u4")


def decode_uops(uops: Array, geometry: Geometry) -> tuple[Array, Array, Array]:
    """Return the `dst`, `src` and `wgt` indices of the uint32 micro-ops `uops`."""
    dst_bits, src_bits, wgt_bits = _get_uop_widths(geometry)
    bits = uops.astype(np.intp)
    return (
        bits & (1 << dst_bits) - 1,
        bits >> dst_bits & (1 << src_bits) - 1,
        bits >> dst_bits + src_bits & (1 << wgt_bits) - 1,
    )

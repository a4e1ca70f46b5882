"""The sizes of a VTA's matrix unit and scratchpads."""

import re
from dataclasses import dataclass
from enum import IntEnum

from loopwright_runtime.errors import UserError

UOP_BYTES = 4
_CONFIGURATION = re.compile(r"vta-1x(\d{1,3})_i8w8a32_(\d\d?)_(\d\d?)_(\d\d?)_(\d\d?)", re.ASCII)
_BLOCK_SIZES = (8, 16, 32, 64)
_MIN_DEPTH = 16
_MAX_UOP_INDEX_BITS = 13


class MemoryType(IntEnum):
    """The `memory_type` field of a LOAD or STORE."""

    UOP = 0
    WGT = 1
    INP = 2
    ACC = 3
    OUT = 4
    ACC_8BIT = 5


@dataclass(frozen=True)
class Geometry:
    """A VTA whose GEMM step multiplies a vector of `block_size` int8 values by a square matrix."""

    block_size: int = 16
    uop_bytes: int = 1 << 15
    inp_bytes: int = 1 << 15
    wgt_bytes: int = 1 << 18
    acc_bytes: int = 1 << 17

    @staticmethod
    def parse(text: str) -> "Geometry":
        """Parse "vta", or "vta-" followed by a configuration name of the VTA project."""
        if text == "vta":
            return Geometry()
        if not (match := _CONFIGURATION.fullmatch(text)):
            raise UserError(
                f"unknown accelerator {text!r}: use vta, or a configuration such as "
                "vta-1x16_i8w8a32_15_15_18_17, which gives the block size and then the base-2 "
                "logarithms of the UOP, INP, WGT and ACC sizes in bytes"
            )
        block_size, *logarithms = map(int, match.groups())
        geometry = Geometry(block_size, *(1 << logarithm for logarithm in logarithms))
        if problem := geometry._find_problem():
            raise UserError(f"invalid accelerator {text!r}: {problem}")
        return geometry

    def __str__(self) -> str:
        if self == Geometry():
            return "vta"
        sizes = self.uop_bytes, self.inp_bytes, self.wgt_bytes, self.acc_bytes
        return f"vta-1x{self.block_size}_i8w8a32" + "".join(f"_{x.bit_length() - 1}" for x in sizes)

    def get_element_bytes(self, memory: MemoryType) -> int:
        """Return the size of one element of `memory` in DRAM."""
        block = self.block_size
        return (UOP_BYTES, block * block, block, 4 * block, block, block)[memory]

    def get_depth(self, memory: MemoryType) -> int:
        """Return the number of elements in the scratchpad of `memory`."""
        memory = min(memory, MemoryType.ACC)  # OUT and ACC_8BIT use the indices of ACC
        capacity = (self.uop_bytes, self.wgt_bytes, self.inp_bytes, self.acc_bytes)[memory]
        return capacity // self.get_element_bytes(memory)

    def get_index_bits(self, memory: MemoryType) -> int:
        return self.get_depth(memory).bit_length() - 1

    def _find_problem(self) -> str | None:
        if self.block_size not in _BLOCK_SIZES:
            return f"the block size must be one of {_BLOCK_SIZES}"
        for memory in MemoryType:
            if self.get_depth(memory) < _MIN_DEPTH:
                return f"{memory.name} must hold at least {_MIN_DEPTH} elements"
        uop, wgt, inp, acc, *_ = map(self.get_index_bits, MemoryType)
        if uop > _MAX_UOP_INDEX_BITS:
            return f"an instruction can address at most {1 << _MAX_UOP_INDEX_BITS} micro-ops"
        if (uop_bits := acc + max(acc, inp) + wgt) > 8 * UOP_BYTES or acc + max(acc, inp) > 22:
            return f"its indices need {uop_bits} bits, which the instructions cannot encode"
        return None

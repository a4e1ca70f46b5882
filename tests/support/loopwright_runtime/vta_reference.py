"""A sequential VTA interpreter for the default geometry, which shares no code with the simulator.

It takes one step at a time, and has the bit positions of the hardware specification as literals.
"""

import numpy as np

UOP, WGT, INP, ACC, OUT, ACC_8BIT = range(6)
ELEMENT_BYTES = (4, 256, 16, 64, 16, 16)


def wrap_int32(values):
    return (values + 2**31) % 2**32 - 2**31


def apply_alu(opcode, a, b):
    if opcode == 3:
        return np.where(b >= 0, a >> np.clip(b, 0, 63), a << np.clip(-b, 0, 32))
    return {0: np.minimum, 1: np.maximum, 2: np.add, 4: np.multiply}[opcode](a, b)


def run_reference(stream, dram):
    """Run the bytes `stream` on the flat uint8 array `dram`, and return the scratchpads."""
    shapes = {UOP: (8192, 1), WGT: (1024, 256), INP: (2048, 16), ACC: (2048, 16)}
    sram = {memory: np.zeros(shape, np.int64) for memory, shape in shapes.items()}
    for start in range(0, len(stream), 16):
        word = int.from_bytes(stream[start : start + 16], "little")

        def get_bits(first, last, word=word):
            return word >> first & (1 << last - first + 1) - 1

        if get_bits(0, 2) in (0, 1):
            run_transfer(get_bits, sram, dram)
        elif get_bits(0, 2) != 3:
            run_steps(get_bits, sram)
    return sram


def run_transfer(get_bits, sram, dram):
    memory, index, base = get_bits(7, 9), get_bits(10, 25), get_bits(26, 57)
    rows, columns, stride = get_bits(64, 79), get_bits(80, 95), get_bits(96, 111)
    top, bottom, left, right = (get_bits(first, first + 3) for first in range(112, 128, 4))
    size, dtype = ELEMENT_BYTES[memory], {UOP: "<u4", ACC: "<i4"}.get(memory, "i1")
    for y in range(-top, rows + bottom) if columns else ():
        for x in range(-left, columns + right):
            element = dram[(base + y * stride + x) * size :][:size]
            if get_bits(0, 2) == 1:
                element[:] = sram[ACC][index] % 256
            else:
                is_inside = 0 <= y < rows and 0 <= x < columns
                sram[min(memory, ACC)][index] = element.view(dtype) if is_inside else 0
            index += 1


def run_steps(get_bits, sram):
    acc = sram[ACC]
    for o in range(get_bits(35, 48)):
        for i in range(get_bits(49, 62)):
            for (uop,) in sram[UOP][get_bits(8, 20) : get_bits(21, 34)].tolist():
                dst = uop % 2048 + o * get_bits(64, 74) + i * get_bits(75, 85)
                src = (uop >> 11) % 2048 + o * get_bits(86, 96) + i * get_bits(97, 107)
                wgt = (uop >> 22) + o * get_bits(108, 117) + i * get_bits(118, 127)
                if get_bits(0, 2) == 4:
                    immediate = (get_bits(112, 127) ^ 0x8000) - 0x8000
                    operand = np.int64(immediate) if get_bits(111, 111) else acc[src]
                    acc[dst] = wrap_int32(apply_alu(get_bits(108, 110), acc[dst], operand))
                elif get_bits(7, 7):
                    acc[dst] = 0
                else:
                    product = sram[WGT][wgt].reshape(16, 16) @ sram[INP][src]
                    acc[dst] = wrap_int32(acc[dst] + product)

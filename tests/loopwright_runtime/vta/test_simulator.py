"""The simulator, on hand-written streams."""

import numpy as np
import pytest

from loopwright_runtime import UserError
from loopwright_runtime.vta import Geometry, SimulationError, Simulator
from loopwright_runtime.vta.encoding import (
    AluOpcode,
    Instruction,
    Opcode,
    decode_stream,
    encode_stream,
)
from loopwright_runtime.vta.geometry import MemoryType
from tests.support.loopwright_runtime.vta_reference import run_reference

UOP, WGT, INP, ACC, OUT, ACC_8BIT = MemoryType
GEOMETRY, DRAM_BYTES = Geometry(), 1 << 16
FINISH = Instruction(Opcode.FINISH)


def make_transfer(memory, x_size=1, y_size=1, **fields):
    opcode = fields.pop("opcode", Opcode.STORE if memory is OUT else Opcode.LOAD)
    fields = {"x_stride": x_size, **fields}
    return Instruction(opcode, memory_type=memory, x_size=x_size, y_size=y_size, **fields)


def make_compute(opcode=Opcode.GEMM, **fields):
    return Instruction(opcode, **{"uop_end": 1, "iter_out": 1, "iter_in": 1, **fields})


def run_instructions(instructions, dram=None, is_portable=True):
    simulator = Simulator(is_portable=is_portable)
    data = simulator.dram.allocate(DRAM_BYTES, address=0).data
    data[:] = 0 if dram is None else dram
    stream = encode_stream(instructions, GEOMETRY)
    code = simulator.dram.allocate(len(stream))
    code.data[:] = np.frombuffer(stream, np.uint8)
    return simulator.run_stream(code.address, len(instructions)), simulator, data


def make_valid_stream():
    return [
        make_transfer(UOP),
        make_compute(reset=1, iter_in=4, dst_factor_in=1),
        make_transfer(INP, 3, x_pad_0=1),
        make_transfer(WGT, push_next=1),
        make_compute(iter_in=4, dst_factor_in=1, src_factor_in=1, pop_prev=1),
        make_compute(Opcode.ALU, iter_in=4, dst_factor_in=1, use_imm=1, push_next=1),
        make_transfer(OUT, 4, dram_base=100, pop_prev=1, push_prev=1),
        make_transfer(UOP, 0, pop_next=1),
        FINISH,
    ]


def test_counters_and_cycles_match_hand_computation():
    report, _, _ = run_instructions(make_valid_stream())
    # Load: fetched at 6, then 6 + 1 cycles for INP and 32 for WGT. GEMM 4, ALU 8, STORE 8, 1, 1.
    assert report.counters == {
        "inp_load_nbytes": 48,
        "wgt_load_nbytes": 256,
        "acc_load_nbytes": 0,
        "uop_load_nbytes": 4,
        "out_store_nbytes": 64,
        "gemm_counter": 4,
        "alu_counter": 4,
        "cycle_count": 6 + 7 + 32 + 4 + 8 + 8 + 1 + 1,
    }
    assert report.serial_cycle_count == 1 + 4 + 7 + 32 + 4 + 8 + 8 + 1 + 1
    assert report.timeline[4] == ("compute", "GEMM", 45, 49)


@pytest.mark.parametrize("seed", range(6))
def test_random_instructions_match_sequential_reference(seed):
    """Loops may revisit an accumulator, and an ALU operand may be an earlier step's result."""
    rng = np.random.default_rng(seed)
    dram = rng.integers(0, 256, DRAM_BYTES, np.uint8)
    dst, src, wgt = rng.integers(0, 8, (3, 32))
    dram[:128] = (dst | src << 11 | wgt << 22).astype("<u4").view(np.uint8)
    pads = {name: int(rng.integers(3)) for name in ("y_pad_0", "y_pad_1", "x_pad_0", "x_pad_1")}
    instructions = [
        make_transfer(UOP, 32),
        make_transfer(ACC, 64, dram_base=9),
        make_transfer(ACC_8BIT, 3, 2, sram_base=20, dram_base=77, x_stride=5, **pads),
        make_transfer(INP, 8, 8, dram_base=50, x_stride=11, **pads),
        make_transfer(WGT, 64, dram_base=3, push_next=1),
        make_transfer(UOP, 0, pop_prev=1),
    ]
    for _ in range(24):
        first, count = int(rng.integers(26)), int(rng.choice([1, 1, 2, 6]))
        fields = {name: int(rng.integers(4)) for name in Instruction._fields if "factor" in name}
        fields |= {"iter_out": int(rng.integers(1, 5)), "iter_in": int(rng.integers(1, 5))}
        fields |= {"uop_bgn": first, "uop_end": first + count}
        if rng.random() < 0.5:
            instructions.append(make_compute(reset=rng.random() < 0.1, **fields))
        else:
            fields |= {"alu_opcode": int(rng.integers(5)), "use_imm": rng.random() < 0.6}
            instructions.append(make_compute(Opcode.ALU, imm=int(rng.integers(-9, 9)), **fields))
    instructions += [
        make_transfer(UOP, 0, push_next=1),
        make_transfer(OUT, 8, 8, dram_base=2000, x_stride=9, pop_prev=1, push_prev=1),
        make_transfer(UOP, 0, pop_next=1),
        FINISH,
    ]
    _, simulator, actual = run_instructions(instructions, dram, is_portable=False)
    scratchpads = run_reference(encode_stream(instructions, GEOMETRY), dram)
    np.testing.assert_array_equal(simulator.scratchpads[ACC], scratchpads[ACC])
    np.testing.assert_array_equal(actual, dram)


def test_long_sum_of_extreme_values_is_exact():
    dram = np.full(DRAM_BYTES, 0x81, np.uint8)  # -127
    dram[:4] = 0
    stream = make_valid_stream()
    stream[2:4] = make_transfer(INP, 4, dram_base=16), make_transfer(WGT, dram_base=1, push_next=1)
    stream[4] = stream[4]._replace(iter_out=999)
    stream[5] = stream[5]._replace(alu_opcode=AluOpcode.ADD)
    assert (run_instructions(stream, dram)[1].scratchpads[ACC][:4] == 999 * 16 * 127**2).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({3: {"push_next": 0}}, r"deadlock: instruction 4 \(GEMM\) waits for a token from load"),
        ({4: {"push_prev": 1}}, "leftover tokens: the queue from compute to load ends with 1"),
        ({5: {"push_next": 0}, 6: {"pop_prev": 0}}, "race: .* ACC elements"),
        ({6: {"push_prev": 0}, 7: {"pop_next": 0}}, "race: no token orders FINISH after"),
        ({2: {"pop_prev": 1}}, "a token queue that the load module does not have"),
        ({1: {"iter_in": 3}}, r"undefined read: .* ACC\[3\]"),
        ({2: {"x_pad_0": 0}}, r"undefined read: .* INP\[3\]"),
        ({4: {"uop_end": 2}}, r"undefined read: .* UOP\[1\]"),
        ({6: {"sram_base": 2046}}, "index 2049 is past the end of ACC"),
        ({4: {"wgt_factor_in": 1000}}, "index 3000 is past the end of WGT"),
        ({6: {"dram_base": DRAM_BYTES // 16 - 3}}, "not inside one allocation"),
        ({6: {"x_pad_1": 1}}, "a STORE must have the type OUT and no padding"),
        ({8: {"opcode": Opcode.LOAD}}, "exactly one FINISH"),
        ({5: {"opcode": 7}}, "instruction 5 has the undefined opcode 7"),
        ({5: {"alu_opcode": AluOpcode.MUL}}, "not portable: .* MUL"),
        ({5: {"alu_opcode": AluOpcode.SHR, "imm": -1}}, "not portable: .* shift count"),
        ({1: make_transfer(ACC_8BIT, 4)._asdict()}, "not portable: .* ACC_8BIT"),
        ({3: {"y_pad_0": 1}}, "not portable: .* padded LOAD WGT"),
        ({0: {"x_size": 2}, 4: {"uop_end": 2}}, "not portable: .* dst of one of the two before"),
        ({5: {"opcode": Opcode.GEMM, "reset": 1}}, "not portable: .* STORE directly after"),
    ],
)
def test_faulty_stream_is_reported(changes, message):
    stream = [x._replace(**changes.get(n, {})) for n, x in enumerate(make_valid_stream())]
    with pytest.raises(SimulationError, match=message):
        run_instructions(stream)


def test_load_of_stored_dram_must_be_ordered_through_compute():
    stream = make_valid_stream()
    reload = make_transfer(INP, sram_base=9, dram_base=103, push_next=1)
    unordered = [*stream[:-1], reload, make_transfer(UOP, 0, pop_prev=1), FINISH]
    with pytest.raises(SimulationError, match=r"race: .* DRAM elements"):
        run_instructions(unordered)
    unordered[7:9] = stream[7]._replace(push_prev=1), reload._replace(pop_next=1)
    assert run_instructions(unordered)[0].counters["inp_load_nbytes"] == 64


def test_queue_limits_are_reported():
    push, pop = make_transfer(INP, 0, push_next=1), make_transfer(UOP, 0, pop_prev=1)
    run_instructions([*[pop] * 512, *[push] * 512, FINISH])
    with pytest.raises(SimulationError, match="fetch waits for queue space at instruction 512"):
        run_instructions([*[pop] * 513, *[push] * 513, FINISH])
    with pytest.raises(SimulationError, match="token overflow"):
        run_instructions([*[push] * 256, *[pop] * 256, FINISH])


@pytest.mark.parametrize("name", ["vta", "vta-1x32_i8w8a32_12_15_17_16"])
def test_encoding_round_trips(name):
    geometry = Geometry.parse(name)
    stream = [*make_valid_stream(), make_compute(Opcode.ALU, imm=-32768, src_factor_in=511)]
    assert str(geometry) == name
    assert decode_stream(encode_stream(stream, geometry), geometry) == stream
    with pytest.raises(ValueError, match="x_pad_0=16 does not fit in 4 bits"):
        encode_stream([make_transfer(INP, x_pad_0=16)], geometry)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("npu", "unknown accelerator"),
        ("vta-1x12_i8w8a32_15_15_18_17", "block size"),
        ("vta-1x16_i8w8a32_15_15_10_17", "WGT must hold at least"),
        ("vta-1x16_i8w8a32_15_16_18_17", "cannot encode"),
    ],
)
def test_invalid_geometry_is_rejected(name, message):
    with pytest.raises(UserError, match=message):
        Geometry.parse(name)

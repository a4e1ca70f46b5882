"""Streams from hand-written schedules, and their tokens."""

import numpy as np
import pytest

import tir
from loopwright_runtime import UserError
from loopwright_runtime.vta import Geometry, SimulationError, Simulator
from loopwright_runtime.vta.encoding import Opcode, encode_stream
from loopwright_runtime.vta.geometry import MemoryType
from tir.vta import get_intrinsics
from tir.vta.assembler import assemble_stream

TARGET, GEOMETRY = "llvm -accelerator=vta", Geometry()
VTA = get_intrinsics(GEOMETRY)


def make_matmul(rows, depth, filters, tile=2, double_buffer=True, keeps_weights=False, shift=9):
    """Return a schedule of int8(x @ w.T >> shift). `depth` and `filters` count blocks."""
    x = tir.placeholder("x", (rows, depth, 16), "int8")
    w = tir.placeholder("w", (filters, depth, 16, 16), "int8")
    c, part = tir.axis("c", depth), tir.axis("part", 16)

    def compute_sum(i, k, lane):
        product = tir.cast(x[i, c, part], "int32") * tir.cast(w[k, c, lane, part], "int32")
        return tir.sum(product, c, part)

    total = tir.compute("total", (rows, filters, 16), compute_sum)
    shifted = tir.compute("shifted", total.shape, lambda *at: tir.apply("shr", total[at], shift))
    out = tir.compute("out", total.shape, lambda *at: tir.cast(shifted[at], "int8"))
    s = tir.schedule([x, w], [out]).cache_read(x, total, "inp").cache_read(w, total, "wgt")
    inp, wgt, (row, _, out_lane) = s.tensor("inp"), s.tensor("wgt"), s.loops(out)
    s = s.split(row, rows).split(row.inner, tile).tensorize(out_lane, VTA.store)
    s = s.compute_at(shifted, row.inner.outer).compute_at(total, row.inner.outer)
    s = s.reuse_buffer(shifted, total).tensorize(s.loops(shifted)[-1], VTA.alu_immediate["shr"])
    i, k, lane, chunk, _ = s.loops(total)
    s = s.reorder(chunk, i, k, lane).tensorize(lane, VTA.gemm)
    s = s.compute_at(inp, chunk).tensorize(s.loops(inp)[-1], VTA.load_inp)
    s = s.compute_at(wgt, chunk).tensorize(s.loops(wgt)[-2], VTA.load_wgt)
    s = s.set_scope(total, VTA.acc, double_buffer).set_scope(inp, VTA.inp, double_buffer)
    s = s.set_scope(wgt, VTA.wgt, double_buffer and not keeps_weights)
    return s.store_at(wgt, row.outer) if keeps_weights else s


def run_matmul(schedule):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-128, 128, tensor.shape, "int8") for tensor in schedule.inputs)
    kernel = tir.build(schedule, TARGET)
    expected = np.einsum("icp,kclp->ikl", x, w, dtype="int32") >> 9
    np.testing.assert_array_equal(kernel(x, w)[0], expected.astype("int8"))
    return kernel.model.get_accelerator_reports()[0]


def simulate_instructions(stream, instructions):
    simulator = Simulator()
    regions = [simulator.dram.allocate(max(region.byte_count, 1)) for region in stream.regions]
    regions[-2].data[:] = np.frombuffer(stream.regions[-2].data, np.uint8)
    relocated = list(instructions)
    for position, index in stream.relocations.items():
        x = relocated[position]
        base = regions[index].address // GEOMETRY.get_element_bytes(MemoryType(x.memory_type))
        relocated[position] = x._replace(dram_base=x.dram_base + base)
    code = simulator.dram.allocate(16 * len(relocated))
    code.data[:] = np.frombuffer(encode_stream(relocated, GEOMETRY), np.uint8)
    return simulator.run_stream(code.address, len(relocated))


def test_double_buffering_overlaps_the_modules():
    single, double = (run_matmul(make_matmul(130, 4, 2, 32, x)) for x in (False, True))
    assert single.counters["gemm_counter"] == double.counters["gemm_counter"] == 130 * 4 * 2
    assert double.counters["cycle_count"] < 0.75 * single.counters["cycle_count"]


def test_resident_weights_are_loaded_once():
    reloaded, kept = (run_matmul(make_matmul(8, 3, 2, keeps_weights=x)) for x in (False, True))
    assert kept.counters["wgt_load_nbytes"] == 3 * 2 * 256
    assert reloaded.counters["wgt_load_nbytes"] == 4 * 3 * 2 * 256


@pytest.mark.parametrize("keeps_weights", [False, True])
def test_removing_any_token_is_reported(keeps_weights):
    schedule = make_matmul(9, 3, 2, keeps_weights=keeps_weights)
    stream = assemble_stream(tir.lower(schedule).run, GEOMETRY)
    simulate_instructions(stream, stream.instructions)
    token_count = 0
    for source, push, pop, destination in (
        (0, "push_next", "pop_prev", 1),
        (1, "push_next", "pop_prev", 2),
        (1, "push_prev", "pop_next", 0),
        (2, "push_prev", "pop_next", 1),
    ):
        pushers, poppers = (
            [
                n
                for n, x in enumerate(stream.instructions)
                if x.module == module and getattr(x, flag)
            ]
            for module, flag in ((source, push), (destination, pop))
        )
        for pusher, popper in zip(pushers, poppers, strict=True):
            token_count += 1
            for removed, message in (
                ([(pusher, push)], "deadlock"),
                ([(popper, pop)], "leftover tokens"),
                ([(pusher, push), (popper, pop)], "race|undefined read"),
            ):
                instructions = list(stream.instructions)
                for position, flag in removed:
                    instructions[position] = instructions[position]._replace(**{flag: 0})
                with pytest.raises(SimulationError, match=message):
                    simulate_instructions(stream, instructions)
    assert token_count > 30


def test_token_queue_stays_under_its_limit_when_loads_can_run_far_ahead():
    """No load overwrites another, so only the queue's limit stops the load module."""
    s = make_matmul(1, 300, 1, tile=1, double_buffer=False, keeps_weights=True)
    s = s.store_at(s.tensor("inp"), s.loops(s.outputs[0])[0])
    stream = assemble_stream(tir.lower(s).run, GEOMETRY)
    assert sum(x.push_next for x in stream.instructions if x.opcode == Opcode.LOAD) > 255
    slowed = list(stream.instructions)
    position = next(n for n, x in enumerate(slowed) if x.reset)
    slowed[position] = slowed[position]._replace(iter_out=16000, iter_in=2)
    assert simulate_instructions(stream, slowed).counters["gemm_counter"] == 300


def test_assembly_lists_the_instructions():
    lines = tir.assembly(make_matmul(2, 1, 1), TARGET).splitlines()
    assert [line.split()[0] for line in lines if "UOP" not in line] == [
        *("RESET", "LOAD", "LOAD", "GEMM", "ALU", "STORE", "NOP", "NOP", "NOP", "FINISH")
    ]


@pytest.mark.parametrize(
    ("arguments", "target", "message"),
    [
        ({}, "llvm", "compile for a target with its accelerator"),
        ({}, f"{TARGET}-1x16_i8w8a32_15_15_17_17", "is not an intrinsic of vta-1x16"),
        ({"rows": 600, "tile": 600}, TARGET, "scope acc holds 131072 bytes, but .* need 153600"),
        ({"shift": 16}, TARGET, "must be from 0 to 15"),
        ({"shift": 40000}, TARGET, "takes a 16-bit constant"),
    ],
)
def test_invalid_schedule_is_rejected(arguments, target, message):
    with pytest.raises(UserError, match=message):
        tir.compile(make_matmul(**{"rows": 4, "depth": 2, "filters": 2, **arguments}), target)

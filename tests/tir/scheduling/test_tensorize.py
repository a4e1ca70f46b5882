"""The `tensorize` primitive, and the instructions that it takes."""

import numpy as np
import pytest

import tir
from loopwright_runtime import UserError
from tests.support.tir.harness import HOST
from tir.instructions import INSTRUCTIONS, INT7, PACKED_DTYPE, add_half_offsets, pack_elements

ROWS, GROUP_COUNT, COLUMNS = 3, 5, 21


def make_matmul(instruction):
    """Return the default schedule and the output of a matmul on packed groups for `instruction`."""
    a = tir.placeholder("a", (ROWS, GROUP_COUNT), PACKED_DTYPE)
    b = tir.placeholder(
        "b", (GROUP_COUNT * instruction.group_size, COLUMNS), instruction.b.replace(INT7, "int8")
    )
    group_indices = range(instruction.group_size)
    packed = tir.compute(
        "packed",
        (GROUP_COUNT, COLUMNS),
        lambda c, j: pack_elements([b[c * len(group_indices) + g, j] for g in group_indices]),
    )
    c, g = tir.axis("c", GROUP_COUNT), tir.axis("g", instruction.group_size)
    term = instruction.term
    out = tir.compute(
        "out", (ROWS, COLUMNS), lambda i, j: tir.sum(term(a[i, c], packed[c, j], g), c, g)
    )
    return tir.schedule([a, b], [out]), out


def make_tensorized_schedule(instruction, lanes):
    s, out = make_matmul(instruction)
    _, j, c, g = s.loops(out)
    return s.tensorize(g, instruction).split(j, lanes).reorder(c, j.inner).vectorize(j.inner)


def make_operands(instruction):
    """Return operands for `instruction`, and their expected product.

    Floats are small integers, so that sums are exact. Integers span their full range.
    """
    rng, depth = np.random.default_rng(0), GROUP_COUNT * instruction.group_size
    limit = 256 if instruction.accumulator_dtype == "int32" else 8
    a = rng.integers(0, limit, (ROWS, depth)).astype(instruction.a)
    b = rng.integers(0, limit, (depth, COLUMNS)).astype(instruction.b.replace(INT7, "int8"))
    a[0], b[:, 0] = np.array(limit - 1).astype(a.dtype), np.array(limit // 2).astype(b.dtype)
    b = b >> 1 if instruction.b == INT7 else b
    a, dtype = a >> 4 if instruction.is_bounded else a, instruction.accumulator_dtype
    return a.view(PACKED_DTYPE), b, a.astype(dtype) @ b.astype(dtype)


@pytest.mark.parametrize(
    "instruction", INSTRUCTIONS, ids=lambda instruction: f"{instruction.name}-{instruction.a}"
)
def test_instruction_and_its_term_match_numpy(instruction):
    a, b, expected = make_operands(instruction)
    default_schedule, out = make_matmul(instruction)
    np.testing.assert_array_equal(
        tir.evaluate([out], dict(zip(default_schedule.inputs, (a, b), strict=True)))[0], expected
    )
    np.testing.assert_array_equal(tir.build(default_schedule)(a, b)[0], expected)
    for lanes in (1, 4, 32) if instruction.supports_target(HOST) else ():
        np.testing.assert_array_equal(
            tir.build(make_tensorized_schedule(instruction, lanes))(a, b)[0], expected
        )


def test_bounded_dot_products_wrap_in_int16_until_their_offsets_are_added():
    target = tir.Target.parse("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3")
    instruction = tir.instructions.dot_product(target, "uint8", "int8", "int32", is_bounded=True)
    a = tir.placeholder("a", (8, COLUMNS), PACKED_DTYPE)
    b, offsets = tir.placeholder("b", (8,), PACKED_DTYPE), tir.placeholder("x", (1,), PACKED_DTYPE)
    c, g = tir.axis("c", 8), tir.axis("g", 4)

    def compute_element(j):
        return add_half_offsets(tir.sum(instruction.term(a[c, j], b[c], g), c, g), offsets[0])

    out = tir.compute("out", (COLUMNS,), compute_element)
    s = tir.schedule([a, b, offsets], [out])
    j, step, part = s.loops(out)
    s = s.tensorize(part, instruction).split(j, 8).reorder(step, j.inner).vectorize(j.inner)
    assert "vpaddw" in tir.assembly(s, target)
    if "avx2" in HOST.features:
        weights = np.random.default_rng(0).integers(-31, 32, (8, COLUMNS, 4))
        data = np.tile(np.array([64, 64, -50, -60], "int8"), (8, 1))
        half_sums = data.reshape(8, 2, 2).sum((0, 2)).astype("int16")
        operands = ((weights + 128).astype("uint8"), data, -half_sums)
        words = [
            x.view(PACKED_DTYPE).reshape(t.shape) for x, t in zip(operands, s.inputs, strict=True)
        ]
        (actual,) = tir.build(s, target)(*words)
        np.testing.assert_array_equal(actual, np.einsum("cjg,cg->j", weights, data))


def test_arm_instructions_match_numpy_on_board(board):
    supported = [
        instruction
        for instruction in INSTRUCTIONS
        if instruction.supports_target(tir.Target.parse(board.target))
    ]
    kernels = [
        tir.build(make_tensorized_schedule(instruction, 4), board.target)
        for instruction in supported
    ]
    jobs = [
        (k.library, k.make_feeds(*make_operands(instruction)[:2]))
        for k, instruction in zip(kernels, supported, strict=True)
    ]
    assert {instruction.name for instruction in supported} == {"sdot", "udot", "widen"}
    for instruction, (actual,) in zip(supported, board.run_all(jobs), strict=True):
        np.testing.assert_array_equal(actual, make_operands(instruction)[2])


def test_tensorize_rejects_mismatched_loop_nest():
    unsigned, signed = (
        next(x for x in INSTRUCTIONS if x.name == name) for name in ("vpdpbusd", "sdot")
    )
    s, out = make_matmul(unsigned)
    _, j, c, g = s.loops(out)
    with pytest.raises(tir.ScheduleError, match=r"sdot sums .* but the term is"):
        s.tensorize(g, signed)
    with pytest.raises(tir.ScheduleError, match="requires a loop of extent 4"):
        s.tensorize(c, unsigned)
    with pytest.raises(tir.ScheduleError, match="unsplit axis of a sum"):
        s.tensorize(j, unsigned)
    with pytest.raises(tir.ScheduleError, match="widened float16"):
        s.cache_write(j, narrow=True)


def test_compile_rejects_instruction_unsupported_by_target():
    sdot = next(instruction for instruction in INSTRUCTIONS if instruction.name == "sdot")
    with pytest.raises(UserError, match="cortex-a53 has no sdot"):
        tir.compile(make_tensorized_schedule(sdot, 4), "llvm -mcpu=cortex-a53")

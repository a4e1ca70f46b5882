"""Each primitive: its printed IR, its result, and its legality checks.

LOOPWRIGHT_REFRESH=1 pytest tests/tir/scheduling/test_primitives.py rewrites the golden files.
"""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import tir
from tests.support.tir import harness
from tir.instructions import INSTRUCTIONS

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"

A = tir.placeholder("A", (10, 20))
B = tir.placeholder("B", (20, 12), constant=True, finite=True)
R = tir.compute("R", A.shape, lambda i, j: tir.maximum(A[i, j], 0))
_k = tir.axis("k", 20)
C = tir.compute("C", (10, 12), lambda i, j: tir.sum(R[i, _k] * B[_k, j], _k))
D = tir.compute("D", (8, 12), lambda y, x: C[y, x] + C[y + 2, x])
E = tir.compute("E", (8, 12), lambda y, x: tir.where(A[y, 0] > 0, D[y, x], 1))
DEFAULT_SCHEDULE = tir.schedule([A, B], [E])
i, j, k = DEFAULT_SCHEDULE.loops(C)
(ri, rj), (dy, dx), (y, x) = (
    DEFAULT_SCHEDULE.loops(R),
    DEFAULT_SCHEDULE.loops(D),
    DEFAULT_SCHEDULE.loops(E),
)


def compute_expected(a, b):
    c = np.maximum(a, 0) @ b
    return np.where(a[:8, :1] > 0, c[:8] + c[2:], 1)


def precompute_weights(s):
    s = s.cache_read(B, C, "P")
    rows, columns = s.loops(P := s.tensor("P"))
    return s.storage(P, columns.outer, rows, columns.inner, split={columns: 8}).precompute(P)


def apply_skip_zeros(s):
    return s.split(k, 8).skip_zeros(k.inner, R)


def apply_paired_skip_zeros(s, rows=2):
    s = s.split(k, 8).split(i, rows).reorder(j, k.outer, k.inner, i.inner)
    return s.skip_zeros(k.inner, R, pair=i.inner)


def compute_mask_at_skip_zeros_loop(s):
    s = apply_skip_zeros(s)
    return s.compute_at(s.tensor("mask"), k.inner)


LEGAL_STEPS = {
    "plain": lambda s: s,
    "split_guard": lambda s: s.split(j, 5),
    "split_peel": lambda s: s.split(j, 5, "peel"),
    "split_shift": lambda s: s.split(j, 5, "shift"),
    "split_pad": lambda s: s.split(i, 4, "pad").reorder(j, k, i.inner),
    "fuse": lambda s: s.fuse(i, j),
    "reorder": lambda s: s.reorder(k, j),
    "vectorize": lambda s: s.split(x, 8).vectorize(x.inner),
    "unroll": lambda s: s.unroll(k),
    "parallel": lambda s: s.parallel(i),
    "rfactor": lambda s: s.split(k, 8).vectorize(k.inner).rfactor(k.inner),
    "cache_write": lambda s: s.split(k, 8).reorder(k.outer, i, k.inner, j).cache_write(i),
    "rfactor_in_panels": lambda s: s.split(k, 8, "peel").cache_write(k.outer).rfactor(k.inner),
    "cache_read": lambda s: s.cache_read(B, C, "P"),
    "inline": lambda s: s.inline(R).inline(D),
    "compute_at": lambda s: s.compute_at(C, dy).compute_at(R, i),
    "store_at": lambda s: (
        s.split(dy, 4).compute_at(C, dy.inner).store_at(C, dy.outer)
        .compute_at(R, dy.inner).store_at(R, dy.outer)
    ),
    "storage": lambda s: s.storage(C, j.outer, i, j.inner, split={j: 8}, pad={i: 1}),
    "precompute": precompute_weights,
    "prefetch": lambda s: s.prefetch(R, i, j),
    "skip_zeros": lambda s: apply_skip_zeros(s).reorder(k.outer, k.inner, j),
    "on_demand": lambda s: s.compute_at(D, y).on_demand(D),
}  # fmt: skip
ILLEGAL_STEPS = [
    ("split", "positive int", lambda s: s.split(i, 0)),
    ("split", "tail must be one of", lambda s: s.split(i, 2, "round")),
    ("split", "stale", lambda s: s.split(i, 2).split(i, 2)),
    ("split", "not a loop", lambda s: s.split(_k, 2)),
    ("split", "split and fuse first", lambda s: s.unroll(i).split(i, 2)),
    ("split", "adds iterations", lambda s: s.split(k, 3, "shift")),
    ("split", "adds iterations", lambda s: s.split(k, 3, "pad")),
    ("fuse", "adjacent", lambda s: s.fuse(j, i)),
    ("fuse", "mixes reduction and spatial", lambda s: s.fuse(j, k)),
    ("reorder", "single definition", lambda s: s.reorder(i, x)),
    ("reorder", "innermost", lambda s: s.vectorize(x).reorder(x, y)),
    ("reorder", "must stay inside", lambda s: apply_skip_zeros(s).reorder(k.inner, k.outer)),
    ("vectorize", "innermost", lambda s: s.vectorize(y)),
    ("unroll", "already marked", lambda s: s.parallel(i).unroll(i)),
    ("unroll", "one or more", lambda s: s.unroll()),
    ("parallel", "rfactor the loop first", lambda s: s.parallel(k)),
    ("parallel", "both parallel", lambda s: s.compute_at(C, dy).parallel(dy).parallel(j)),
    ("parallel", "threads would race", lambda s: s.split(i, 4, "shift").parallel(i.outer)),
    ("rfactor", "not a reduction loop", lambda s: s.rfactor(j)),
    ("cache_write", "no reduction", lambda s: s.cache_write(y)),
    ("cache_write", "inside the tile", lambda s: s.rfactor(k).cache_write(k)),
    ("cache_write", "float16 products", lambda s: s.cache_write(j, narrow=True)),
    ("cache_read", "does not read", lambda s: s.cache_read(B, D, "P")),
    ("cache_read", "already named", lambda s: s.cache_read(B, C, "A")),
    ("inline", "is an output", lambda s: s.inline(E)),
    ("inline", "exactly one reduction", lambda s: s.inline(C)),
    ("inline", "already scheduled", lambda s: s.unroll(ri).inline(R)),
    ("compute_at", "does not depend", lambda s: s.compute_at(D, i)),
    ("compute_at", "compute_at to that consumer first", lambda s: s.compute_at(R, y)),
    ("compute_at", "inside the vectorized loop", lambda s: s.vectorize(x).compute_at(D, x)),
    ("compute_at", "must be computed before", compute_mask_at_skip_zeros_loop),
    ("store_at", "at or inside", lambda s: s.compute_at(C, dy).store_at(C, dx)),
    ("store_at", "would share", lambda s: s.parallel(dx).compute_at(C, dx).store_at(C, dy)),
    ("storage", "must list each", lambda s: s.storage(C, i)),
    ("storage", "negative", lambda s: s.storage(C, i, j, pad={i: -1})),
    ("storage", "must be ints", lambda s: s.storage(C, i, j, pad={i: 4 / 2})),
    ("precompute", "not constant", lambda s: s.precompute(C)),
    ("prefetch", "does not read", lambda s: s.prefetch(A, i)),
    ("prefetch", "or nested inside it", lambda s: s.prefetch(B, j, i)),
    ("skip_zeros", "axis split by one of", lambda s: s.split(k, 5).skip_zeros(k.inner, R)),
    ("skip_zeros", "split by 2", lambda s: apply_paired_skip_zeros(s, 3)),
    ("vectorize", "pair loop", lambda s: apply_paired_skip_zeros(s).vectorize(i.inner)),
    ("skip_zeros", "declared finite", lambda s: s.split(k, 8).skip_zeros(k.inner, B)),
    ("on_demand", "its only consumer", lambda s: s.on_demand(D)),
    ("on_demand", "must be read once", lambda s: s.compute_at(C, dy).on_demand(C)),
]


def assert_matches_golden(name, s):
    text = f"{s if s.steps else tir.show_stages(s.outputs)}\n\n{tir.lower(s)}\n"
    if os.environ.get("LOOPWRIGHT_REFRESH"):
        (GOLDEN_DIRECTORY / f"{name}.txt").write_text(text)
    assert text == (GOLDEN_DIRECTORY / f"{name}.txt").read_text()


@pytest.mark.parametrize("name", LEGAL_STEPS)
def test_printed_ir_matches_golden(name):
    assert_matches_golden(name, LEGAL_STEPS[name](DEFAULT_SCHEDULE))


@pytest.mark.parametrize("name", LEGAL_STEPS)
def test_scheduled_result_matches_numpy(name):
    s, values = LEGAL_STEPS[name](DEFAULT_SCHEDULE), harness.make_small_integer_arrays([A, B])
    harness.verify_every_pass(s)
    harness.assert_arrays_equal(
        harness.run_schedule(s, values), [compute_expected(*values.values())]
    )


@pytest.mark.parametrize("name", LEGAL_STEPS)
def test_schedule_round_trips_through_text_and_pickle(name):
    s = LEGAL_STEPS[name](DEFAULT_SCHEDULE)
    for copy in (harness.replay_schedule(s), pickle.loads(pickle.dumps(s))):
        assert (str(copy), tir.llvm_ir(copy)) == (str(s), tir.llvm_ir(s))


@pytest.mark.parametrize(("primitive", "reason", "apply_steps"), ILLEGAL_STEPS)
def test_illegal_step_raises_schedule_error(primitive, reason, apply_steps):
    with pytest.raises(tir.ScheduleError, match=rf"cannot {primitive}\(.*{reason}"):
        apply_steps(DEFAULT_SCHEDULE)


def test_paired_skip_zeros_skips_each_rows_zeros():
    """The weights violate `finite=True`, so multiplying one of a row's zeros would give NaN."""
    a = np.zeros(A.shape, np.float32)
    a[::2, :10], a[1::2, 5:] = 1, 2
    b = np.ones(B.shape, np.float32)
    b[0, 0] = b[19, 1] = np.inf
    s = apply_paired_skip_zeros(tir.schedule([A, B], [C])).unroll(i.inner)
    harness.verify_every_pass(s)
    (c,) = harness.run_schedule(s, {A: a, B: b})
    np.testing.assert_array_equal(c[:, :3], [[np.inf, 10, 10], [30, np.inf, 30]] * 5)


def make_packed_matmul(instruction):
    a, b = tir.placeholder("a", (3, 8), "uint32"), tir.placeholder("b", (8, 5), "uint32")
    w, part = tir.axis("w", 8), tir.axis("part", instruction.group_size)
    c = tir.compute(
        "c", (3, 5), lambda i, j: tir.sum(instruction.term(a[i, w], b[w, j], part), w, part)
    )
    s = tir.schedule([a, b], [c])
    return s, s.loops(c)


def test_tensorize_matches_golden_and_numpy():
    instruction = next(x for x in INSTRUCTIONS if (x.name, x.a) == ("widen", "uint8"))
    s, (_, j, w, part) = make_packed_matmul(instruction)
    with pytest.raises(tir.ScheduleError, match="requires a loop of extent 4"):
        s.tensorize(w, instruction)
    with pytest.raises(tir.ScheduleError, match=r"sdot sums .*, but the term is"):
        s.tensorize(part, next(x for x in INSTRUCTIONS if x.name == "sdot"))
    s = harness.replay_schedule(s.tensorize(part, instruction).reorder(w, j).vectorize(j))
    assert_matches_golden("tensorize", s)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 2**32, tensor.shape, "uint32") for tensor in s.inputs)
    bytes_ = a.view("uint8").reshape(3, 8, 4), b.view("int8").reshape(8, 5, 4)
    expected_output = np.einsum("iwp,wjp->ij", *bytes_, dtype="int32")
    harness.assert_arrays_equal(
        harness.run_schedule(s, dict(zip(s.inputs, (a, b), strict=True))), [expected_output]
    )


def test_skip_zeros_rejects_packed_floats_not_declared_finite():
    instruction = next(x for x in INSTRUCTIONS if x.accumulator_dtype == "float32")
    s, (_, _, w, part) = make_packed_matmul(instruction)
    with pytest.raises(tir.ScheduleError, match="declared finite"):
        s.tensorize(part, instruction).split(w, 8).skip_zeros(w.inner, s.inputs[0])


def test_inline_rejects_folding_of_reduction_or_float16_factor():
    float16_input, n = tir.placeholder("float16_input", (4,), "float16"), tir.axis("n", 4)
    one = tir.compute("one", (4,), lambda i: tir.const(1, "float16"))
    false_stage = tir.compute("never", (1,), lambda i: tir.const(False, "bool"))
    out = tir.compute(
        "out", (1,), lambda i: tir.where(false_stage[i], tir.sum(float16_input[n] * one[n], n), 7)
    )
    s = tir.schedule([float16_input], [out])
    with pytest.raises(tir.ScheduleError, match="would be constant-folded"):
        s.inline(false_stage)
    with pytest.raises(tir.ScheduleError, match="would lose a float16 factor"):
        s.cache_write(s.loops(out)[0], narrow=True).inline(one)
    assert harness.run_schedule(s.inline(one), {float16_input: 1})[0].tolist() == [7]


def test_schedule_error_underlines_offending_loop():
    with pytest.raises(tir.ScheduleError) as error:
        DEFAULT_SCHEDULE.vectorize(y)
    assert str(error.value).splitlines() == [
        "cannot vectorize(E.y): the vectorized loop E.y must be innermost",
        "  for E.y:  # vectorize",
        "      ^^^",
        "    for E.x:",
    ]


@pytest.mark.parametrize(
    ("mark", "reason"),
    [("vectorize", "at most 64"), ("unroll", "over 4096 copies"), ("rfactor", "at most 1024")],
)
def test_compile_rejects_schedule_over_size_limit(mark, reason):
    long, n = tir.placeholder("long", (5000,)), tir.axis("n", 5000)
    total = tir.compute("total", (), lambda: tir.sum(long[n], n))
    s = tir.schedule([long], [total])
    with pytest.raises(tir.ScheduleError, match=reason):
        tir.compile(getattr(s, mark)(*s.loops(total)), "llvm")


def test_on_demand_rejects_varying_or_unavailable_condition():
    s = DEFAULT_SCHEDULE.reorder(x, y).compute_at(D, x).on_demand(D)
    with pytest.raises(tir.ScheduleError, match="changes inside the loop"):
        tir.lower(s)
    s = DEFAULT_SCHEDULE.cache_read(A, E, "flags")
    with pytest.raises(tir.ScheduleError, match="not available at"):
        s.compute_at(s.tensor("flags"), x).compute_at(D, y).on_demand(D)


def test_on_demand_condition_is_not_folded_in_other_stages():
    source = tir.placeholder("source", (6,))
    rare = tir.compute("rare", (6,), lambda i: tir.where(i < 3, source[i], 7))
    out = tir.compute("out", (6,), lambda i: tir.where(i < 3, rare[5 - i], 1))
    s = tir.schedule([source], [out])
    s = s.compute_at(rare, *s.loops(out)).on_demand(rare)
    assert harness.run_schedule(s, {source: 0})[0].tolist() == [7, 7, 7, 1, 1, 1]

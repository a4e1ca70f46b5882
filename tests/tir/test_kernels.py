"""Compare compiled kernels with numpy: gathers, updates, views, edge shapes and determinism."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tir
from loopwright_runtime import UserError
from tests.support.board import ROOT
from tests.support.tir import harness
from tir.linker.program import Address, Call


def check_schedule(s, values, *expected):
    harness.verify_every_pass(s)
    harness.assert_arrays_equal(tir.evaluate(s.outputs, values), expected)
    harness.assert_arrays_equal(harness.run_schedule(s, values), expected)


def vectorize_innermost(s, stage, update=0, lanes=4):
    loop = s.loops(stage, update)[-1]
    return s.split(loop, lanes).vectorize(loop.inner)


def make_gather(as_index, extent, dtype="int64"):
    table, indices = tir.placeholder("table", (extent,)), tir.placeholder("at", (7,), dtype)
    out = tir.compute("out", (7,), lambda i: table[as_index(indices[i], extent)])
    s = tir.schedule([table, indices], [out])
    threaded = vectorize_innermost(s, out).parallel(s.loops(out)[0].outer)
    return table, indices, (s, threaded)


@pytest.mark.parametrize("extent", [1, 5])
@pytest.mark.parametrize("invalid_index", [-1, 5, 2**32])
def test_checked_index_out_of_range_raises_without_access(invalid_index, extent):
    table, indices, schedules = make_gather(tir.checked_index, extent)
    data, valid_indices = np.arange(extent, dtype="float32") + 1, np.arange(7) % extent
    values = {table: data, indices: np.array([*valid_indices[:6], invalid_index])}
    for s in schedules:
        check_schedule(s, {table: data, indices: valid_indices}, data[valid_indices])
        for run in (harness.run_schedule, lambda s, values: tir.evaluate(s.outputs, values)):
            with pytest.raises(UserError, match="out of range"):
                run(s, values)


def test_checked_index_out_of_range_on_worker_thread_raises():
    kernel = tir.build(make_gather(tir.checked_index, 5)[2][1], threads=2)
    with pytest.raises(UserError, match="out of range"):
        kernel(np.ones(5, "float32"), np.array([0, 0, 0, 0, 0, 0, 5]))


def test_clamped_index_stays_in_range():
    table, indices, schedules = make_gather(tir.clamped_index, 5, "int8")
    data, index_values = (
        np.arange(5, dtype="float32"),
        np.array([-128, -1, 0, 3, 4, 5, 127], "int8"),
    )
    for s in schedules:
        check_schedule(s, {table: data, indices: index_values}, data[index_values.clip(0, 4)])


def make_scan(step):
    x = tir.placeholder("x", (6, 9))
    start = tir.compute("scan", x.shape, lambda i, j: x[i, j])
    t, c = tir.axis("t", 5), tir.axis("c", 9)
    out = start.update([t, c], [t + 1, c], start[t + 1, c] + start.padded(0)[t, c + step])
    return x, out, tir.schedule([x], [out])


def test_scan_accepts_schedules_that_preserve_dependences():
    x, out, s = make_scan(0)
    t, c = s.loops(out, 1)
    values = harness.make_small_integer_arrays([x])
    for variant in (s, s.vectorize(c), s.reorder(c, t).parallel(c), s.split(t, 2, "peel")):
        check_schedule(variant, values, values[x].cumsum(0))
    copy = pickle.loads(pickle.dumps(s.vectorize(c)))
    check_schedule(copy, {copy.inputs[0]: values[x]}, values[x].cumsum(0))


@pytest.mark.parametrize(
    ("step", "transform"),
    [
        (0, lambda s, t, c: s.parallel(t)),
        (0, lambda s, t, c: s.reorder(c, t).vectorize(t)),
        (0, lambda s, t, c: s.split(t, 2).reorder(t.inner, t.outer)),
        (0, lambda s, t, c: s.fuse(t, c).parallel(tir.fused(t, c))),
        (1, lambda s, t, c: s.reorder(c, t)),
    ],
)
def test_schedule_error_reports_violated_dependence(step, transform):
    _, out, s = make_scan(step)
    with pytest.raises(
        tir.ScheduleError, match=r"scan\[t \+ 1, c\] at t=\d, c=\d must come before"
    ):
        transform(s, *s.loops(out, 1))


def test_conditional_scatter_preserves_write_order():
    indices, x = tir.placeholder("at", (7,), "int32"), tir.placeholder("x", (7, 5))
    n, c = tir.axis("n", 7), tir.axis("c", 5)
    start = tir.compute("out", (3, 5), lambda i, j: tir.const(0, "float32"))
    out = start.update(
        [n, c], [tir.checked_index(indices[n], 3), c], x[n, c], where=indices[n] >= 0
    )
    s = tir.schedule([indices, x], [out])
    values = harness.make_small_integer_arrays([x]) | {
        indices: np.array([2, 0, -1, 2, 1, 0, -9], "int32")
    }
    for variant in (s, vectorize_innermost(s, out, 1)):
        check_schedule(variant, values, values[x][[5, 4, 3]])
    with pytest.raises(tir.ScheduleError, match="must come before"):
        s.parallel(s.loops(out, 1)[0])


@pytest.mark.parametrize("strides", [(1, 5), (-11, 1), (11, -1), (-30, -2), (40, 3), (70, 6)])
def test_strided_inputs_and_outputs_match_numpy(strides):
    x = tir.placeholder("x", (5, 11), strides=strides)
    row = tir.placeholder("row", (5, 11), strides=(0, -1), constant=True)
    out = tir.compute("out", x.shape, lambda i, j: x[i, j] * 2 + row[i, j]).strided(strides)
    s = vectorize_innermost(tir.schedule([x, row], [out]), out, lanes=8)
    a, b = np.arange(55, dtype="float32").reshape(5, 11), np.ones((5, 11), "float32").cumsum(1)
    for target in harness.TARGETS:
        harness.assert_arrays_equal(harness.run_schedule(s, {x: a, row: b}, target), [a * 2 + b])
    harness.assert_arrays_equal(tir.build(s, constants={row: b})(a), [a * 2 + b])


@pytest.mark.parametrize(("lanes", "stride"), [(17, 1), (23, 1), (40, 1), (8, 3), (17, 7)])
def test_vector_with_fully_inactive_register_matches_numpy(lanes, stride):
    x = tir.placeholder("x", (2 * lanes + 3,), "int32", strides=[stride])
    out = tir.compute("out", x.shape, lambda i: x[i] + 1).strided([stride])
    s, a = (
        vectorize_innermost(tir.schedule([x], [out]), out, lanes=lanes),
        np.arange(x.size, dtype="int32"),
    )
    for target in harness.TARGETS[:2]:
        harness.assert_arrays_equal(harness.run_schedule(s, {x: a}, target), [a + 1])


@pytest.mark.parametrize("stride", [2, 4])
def test_interleaved_loads_from_temporary_match_numpy(stride):
    x = tir.placeholder("x", (19 * stride,))
    copy = tir.compute("copy", x.shape, lambda i: x[i])
    out = tir.compute("out", (stride, 19), lambda i, j: copy[j * stride + i])
    s, a = tir.schedule([x], [out]), np.arange(x.size, dtype="float32")
    i, j = s.loops(out)
    for tail in ("guard", "peel"):
        check_schedule(
            s.split(j, 8, tail).vectorize(j.inner).unroll(i), {x: a}, a.reshape(19, stride).T
        )


@pytest.mark.parametrize(("m", "depth", "n"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (1, 1, 1)])
def test_matmul_supports_extents_zero_and_one(m, depth, n):
    a, b, k = (
        tir.placeholder("a", (m, depth)),
        tir.placeholder("b", (depth, n)),
        tir.axis("k", depth),
    )
    c = tir.compute("c", (m, n), lambda i, j: tir.sum(a[i, k] * b[k, j], k))
    d = tir.compute("d", (m, n), lambda i, j: c[i, j] + 1)
    s, values = tir.schedule([a, b], [d]), harness.make_small_integer_arrays([a, b])
    rows = s.loops(d)[0]
    s = vectorize_innermost(s, d).parallel(rows)
    s = s.compute_at(c, rows) if c.size else s  # nothing reads an empty stage
    check_schedule(s, values, values[a] @ values[b] + 1)
    harness.assert_arrays_equal(tir.build(s)(*values.values()), [values[a] @ values[b] + 1])


def test_rank_zero_tensors_support_reduction_and_update():
    x, scale, k = tir.placeholder("x", (9,)), tir.placeholder("scale", ()), tir.axis("k", 9)
    total = tir.compute("total", (), lambda: tir.sum(x[k], k) * scale[()])
    out = total.update([k], [], total[()] * 2 - x[k])
    a = np.arange(9, dtype="float32")
    expected = np.array(np.polyval([a.sum() * 3, *-a], 2), "float32")
    s = vectorize_innermost(tir.schedule([x, scale], [out]), out)
    check_schedule(s, {x: a, scale: np.float32(3)}, expected)
    harness.assert_arrays_equal(tir.build(s)(a, np.float32(3)), [expected])


def test_dtype_parameters_accept_numpy_dtypes():
    a, int32 = np.arange(4, dtype="float32"), np.dtype("int32")
    x = tir.placeholder("x", a.shape, a.dtype)
    out = tir.compute(
        "out",
        a.shape,
        lambda i: tir.bitcast(x[i], int32) - tir.cast(x[i], int32) + tir.const(1, int32),
    )
    harness.assert_arrays_equal(
        tir.build(tir.schedule([x], [out]))(a), [a.view(int32) - a.astype(int32) + 1]
    )


def test_expression_deeper_than_recursion_limit_compiles():
    x, k = tir.placeholder("x", (1024,)), tir.axis("k", 1024)
    total = tir.compute("total", (), lambda: tir.sum(x[k], k))
    s, values = tir.schedule([x], [total]), harness.make_small_integer_arrays([x])
    check_schedule(s.rfactor(*s.loops(total)), values, np.array(values[x].sum()))


def test_schedule_with_300_stages_pickles_and_compiles():
    out = x = tir.placeholder("x", (3,))
    for _ in range(300):
        out = tir.compute("step", (3,), lambda i, before=out: before[2 - i] + 1)
    a = np.arange(3, dtype="float32")
    s = pickle.loads(pickle.dumps(tir.schedule([x], [out])))
    check_schedule(s, {s.inputs[0]: a}, a + 300)


def test_llvm_ir_is_independent_of_tensor_names():
    def emit_ir(name):
        x = tir.placeholder(name, (4,))
        out = tir.define_stage(name, (4,), [name], lambda indices: x[indices] + 1)
        s = tir.schedule([x], [out])
        return tir.llvm_ir(harness.replay_schedule(s.vectorize(*s.loops(out))))

    assert emit_ir('"\n%é\\ @kernel') == emit_ir("plain")


X = tir.placeholder("x", (4,))
K = tir.axis("k", 4)
COPY = tir.compute("copy", (4,), lambda i: X[i])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tir.compute("y", (4,), lambda i: X[i + 1]), r"outside x: float32\[4\] at i=3"),
        (lambda: tir.compute("y", (4,), lambda i: tir.where(i > 0, X[i - 2], 0)), "at i=1"),
        (lambda: tir.compute("y", (), lambda: X[4]), "outside x"),
        (lambda: COPY.update([], [4], 1.0), "outside copy"),
        (lambda: COPY.update([K], [K + 1], 1.0), "outside copy"),
        (lambda: tir.compute("y", (4,), lambda i: X[K]), "neither its own axis"),
        (lambda: tir.compute("y", (4,), lambda i: X[i, i]), "takes 1 indices"),
        (lambda: tir.compute("y", (4,), lambda i: X[X[i]]), "checked_index"),
        (lambda: tir.compute("y", (4,), lambda i: i), "has no dtype"),
        (lambda: tir.compute("y", (-1,), lambda i: X[0]), "non-negative integers"),
        (lambda: tir.compute("y", (4, 4), lambda i1, *rest: X[i1]), "duplicate axis names"),
        (
            lambda: tir.compute("y", (), lambda: tir.sum(X[K], K) / tir.sum(-X[K], K)),
            "multiple reductions",
        ),
        (lambda: tir.compute("y", (4, 4), lambda i: X[i]), r"2 axes, but .* takes \(i\)"),
        (lambda: tir.compute("y", 4, lambda i: X[i]), "write a tuple"),
        (lambda: tir.placeholder("y", (None, "N")), "non-negative integers"),
        (lambda: X[:], "must be an integer"),
        (lambda: X[0] + X, "read a tensor's element"),
        (lambda: X[0] + None, "not a number"),
        (lambda: tir.schedule([], [COPY]), "not among the inputs"),
        (lambda: tir.schedule([X, X], [COPY]), "listed once"),
        (lambda: tir.schedule([X], [X]), "a distinct stage"),
        (lambda: tir.schedule(X, COPY), "wrap the tensor in a list"),
        (lambda: tir.evaluate([COPY], {X: np.zeros(4)}), "array for x is float64"),
    ],
)
def test_invalid_definition_raises_user_error(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_pack_output_is_identical_on_every_cpu(board):
    w, k = tir.placeholder("w", (5, 21), constant=True), tir.axis("k", 5)
    half = tir.compute(
        "half", w.shape, lambda i, j: tir.cast(tir.cast(w[i, j], "float64"), "float16")
    )
    mixed = tir.compute(
        "mixed", (21,), lambda j: tir.sum(tir.exp(w[k, j]) * tir.cast(half[k, j], "float32"), k)
    )
    out = tir.compute("out", (21,), lambda j: mixed[j])
    s = tir.schedule([w], [out])
    s = s.reorder(*s.loops(mixed)[::-1]).vectorize(s.loops(mixed)[0]).precompute(mixed)
    values = {w: np.random.default_rng(0).standard_normal(w.shape, "float32")}
    results = [
        harness.run_schedule(s, values, compiled=tir.compile(s, "llvm", pack_target=target))
        for target in harness.TARGETS
    ]
    # As an entry point, `pack` writes its buffer to the output.
    arm = tir.compile(s, board.target, "kernel", board.target)
    library = tir.build(s, board.target, values).library
    (entry,) = library.entries
    addresses = Address("weights"), Address("output"), Address("output")
    entry = replace(entry, calls=[Call(arm.pack.symbol, addresses)])
    library = replace(library, objects=[arm.pack], entries=[entry], weights=values[w].tobytes())
    results.append(board.run(library, {}))
    assert len({result.tobytes() for (result,) in results}) == 1
    np.testing.assert_allclose(results[0], tir.evaluate([out], values), rtol=1e-5)


def test_compilation_is_independent_of_hash_seed():
    script = """
import hashlib, tir
from tests.tir.scheduling.test_random_schedules import iterate_legal_cases
for s, _ in iterate_legal_cases(range(6)):
    compiled = tir.compile(s, "llvm")
    print(hashlib.sha256(compiled.run.code + f"{s}{tir.lower(s)}".encode()).hexdigest())
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second != b""

"""Every operation and cast on edge values: interpreted, and compiled as scalars and as vectors."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import tir
from loopwright_runtime import UserError
from tests.support.tir import harness
from tir.ir import dtypes
from tir.ir.scalar import LIBRARY_FUNCTIONS

NUMPY_NAMES = {
    "sub": "subtract", "mul": "multiply", "div": "divide", "rem": "fmod", "min": "minimum",
    "max": "maximum", "neg": "negative", "pow": "power", "round": "rint", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert", "shl": "left_shift",
    "shr": "right_shift", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
}  # fmt: skip
INEXACT_OPS = {*LIBRARY_FUNCTIONS, "pow"}


def make_edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in dtypes.INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 7, 100, -1, -7, info.bits - 1, info.bits, info.min, info.max]
        return np.array([v for v in values if info.min <= v], dtype)
    info = ml_dtypes.finfo(dtype)
    magnitudes = [
        0,
        0.5,
        1,
        1.5,
        2.5,
        127.5,
        256,
        2**31,
        2**63,
        info.smallest_subnormal,
        info.max,
        np.inf,
    ]
    with np.errstate(over="ignore"):
        values = [sign * float(magnitude) for sign in (1, -1) for magnitude in magnitudes]
        return np.array([np.nan, *values]).astype(dtype)


def wrap_integers(values, dtype):
    """Convert the Python ints `values` to `dtype` with two's complement wraparound."""
    return np.array([value % 2**64 for value in values], "uint64").astype(dtype)


def compute_expected_operation(op, a, b):
    operands = (a, b)[: tir.OPS[op].arity]
    if op == "div" and a.dtype.name in dtypes.INTEGERS:
        pairs = zip(a.tolist(), b.tolist(), strict=True)
        return wrap_integers(
            [y and abs(x) // abs(y) * (1 if x * y > 0 else -1) for x, y in pairs], a.dtype
        )
    if op in INEXACT_OPS:
        function = np.vectorize(math.erf) if op == "erf" else getattr(np, NUMPY_NAMES.get(op, op))
        return function(*(x.astype("float64") for x in operands)).astype(a.dtype)
    return getattr(np, NUMPY_NAMES.get(op, op))(*operands)


def compute_expected_cast(a, dtype):
    if a.dtype.name not in dtypes.FLOATS or dtype not in dtypes.INTEGERS:
        return a.astype(dtype)
    info = np.iinfo(dtype)
    saturated = [0 if math.isnan(x) else int(min(max(x, info.min), info.max)) for x in a.tolist()]
    return np.array(saturated, dtype)


def make_operation_case(dtype, lanes):
    """Return a schedule of every operation on `dtype`, its inputs and its expected outputs."""
    pairs = np.array(list(itertools.product(make_edge_values(dtype), repeat=2)))
    a, b = pairs.T.copy()
    x, y = (tir.placeholder(name, a.shape, dtype) for name in "xy")
    expected = {}

    def add_case(name, define, values):
        expected[tir.compute(name, a.shape, define)] = values

    with np.errstate(all="ignore"):
        for op, spec in tir.OPS.items():
            if dtype in spec.operand_dtypes and op != "fma":
                add_case(
                    op,
                    lambda i, op=op, n=spec.arity: tir.apply(op, *(x[i], y[i])[:n]),
                    compute_expected_operation(op, a, b),
                )
        if dtype in dtypes.FLOATS:  # an exact product, as a CPU without FMA rounds it
            add_case("fma", lambda i: tir.fma(x[i], -1.0, y[i]), b - a)
        for cast_dtype in dtypes.STORABLE:
            output_dtype = (
                "float32" if cast_dtype == "bfloat16" else cast_dtype
            )  # a board's numpy has no bfloat16
            add_case(
                f"to {cast_dtype}",
                lambda i, cast_dtype=cast_dtype, output_dtype=output_dtype: tir.cast(
                    tir.cast(x[i], cast_dtype), output_dtype
                ),
                compute_expected_cast(a, cast_dtype).astype(output_dtype),
            )
            if (
                dtype != "bool"
                and cast_dtype in dtypes.UNSIGNED
                and np.dtype(cast_dtype).itemsize == a.itemsize
            ):
                add_case(
                    "bits",
                    lambda i, cast_dtype=cast_dtype: tir.bitcast(x[i], cast_dtype),
                    a.view(cast_dtype),
                )
    add_case("relu", lambda i: tir.maximum(x[i], 0), np.maximum(a, a.dtype.type(0)))
    s = tir.schedule([x, y], list(expected))
    for stage in expected if lanes > 1 else ():
        (i,) = s.loops(stage)
        s = s.split(i, lanes).vectorize(i.inner)
    return s, {x: a, y: b}, expected


def widen_floats(array):
    """Convert a float `array` to float64, since numpy's assertions mishandle bfloat16 NaN."""
    return array.astype("float64") if array.dtype.name in dtypes.FLOATS else array


def assert_results_match(results, expected):
    for result, (stage, values) in zip(results, expected.items(), strict=True):
        assert result.dtype == values.dtype
        if stage.name in INEXACT_OPS:
            info = ml_dtypes.finfo(stage.dtype)
            bounds = 4 * float(info.eps), float(info.tiny)
            np.testing.assert_allclose(
                widen_floats(result), widen_floats(values), *bounds, err_msg=stage.name
            )
        else:
            np.testing.assert_array_equal(widen_floats(result), widen_floats(values), stage.name)


@pytest.mark.parametrize("dtype", dtypes.STORABLE)
def test_interpreted_operations_match_numpy(dtype):
    s, inputs, expected = make_operation_case(dtype, 1)
    assert_results_match(tir.evaluate(s.outputs, inputs), expected)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("dtype", dtypes.STORABLE)
def test_compiled_operations_match_numpy(dtype, lanes):
    s, inputs, expected = make_operation_case(dtype, lanes)
    for target in {harness.TARGETS[0], harness.TARGETS[-1]}:
        assert_results_match(harness.run_schedule(s, inputs, target), expected)


def test_operations_match_numpy_on_board(board):
    cases = [make_operation_case(dtype, 4) for dtype in ("float16", "float32", "int8", "uint32")]
    kernels = [tir.build(s, board.target) for s, _, _ in cases]
    jobs = [
        (k.library, k.make_feeds(*case[1].values())) for k, case in zip(kernels, cases, strict=True)
    ]
    for results, (_, _, expected) in zip(board.run_all(jobs), cases, strict=True):
        assert_results_match(results, expected)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64"])
def test_constant_folding_matches_kernel_semantics(dtype):
    _, inputs, expected = make_operation_case(dtype, 1)
    a, b = ([tir.const(value, dtype) for value in array.tolist()] for array in inputs.values())
    for stage, values in expected.items():
        if spec := tir.OPS.get(stage.name):
            folded = [tir.apply(stage.name, *pair[: spec.arity]) for pair in zip(a, b, strict=True)]
            assert [constant.value for constant in folded] == values.tolist(), stage.name


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "bfloat16", "float16", "float32"])
def test_vectorized_reductions_match_numpy(dtype):
    x, k = tir.placeholder("x", (9, 11), dtype), tir.axis("k", 11)
    a = np.random.default_rng(0).choice([1, 1, 1, 1, 1, 1, 1, 2, -1, 0], x.shape).astype(dtype)
    if dtype in dtypes.FLOATS:
        a[3, 10] = np.nan
    kinds = [kind for kind in tir.ir.stage.REDUCTIONS if dtype in tir.OPS[kind].operand_dtypes]
    stages = [tir.compute(r, (9,), lambda i, r=r: tir.reduce(r, x[i, k], k)) for r in kinds]
    expected = [getattr(np, NUMPY_NAMES.get(r, r)).reduce(a, 1, dtype) for r in kinds]
    expected = dict(zip(stages, expected, strict=True))
    assert_results_match(tir.evaluate(stages, {x: a}), expected)
    for lanes, use_rfactor in ((3, False), (8, True), (1, True)):
        s = tir.schedule([x], stages)
        for stage in stages:
            loop = s.loops(stage)[1]
            s = s.split(loop, lanes).vectorize(loop.inner)
            s = s.rfactor(loop.inner) if use_rfactor else s
        assert_results_match(harness.run_schedule(s, {x: a}), expected)


@pytest.mark.parametrize(
    ("make_expression", "message"),
    [
        (lambda x, n: x + n, "float32 and int8"),
        (lambda x, n: n + 300, "300 is not representable in int8"),
        (lambda x, n: n * 0.5, "0.5 is not representable in int8"),
        (lambda x, n: tir.exp(n), "exp does not support dtype int8"),
        (lambda x, n: tir.apply("gamma", x), "no operation 'gamma'"),
        (lambda x, n: tir.cast(x, "complex64"), "unknown element type"),
        (lambda x, n: tir.bitcast(x, "float"), "unknown element type"),
        (lambda x, n: tir.bitcast(x, "int8"), "cannot bitcast float32 to int8"),
        (lambda x, n: tir.where(True, x, x), "expected a bool expression"),
        (lambda x, n: tir.checked_index(x, 4), "expected an integer dtype"),
        (lambda x, n: max(x, 0), "no truth value"),
    ],
)
def test_ill_typed_expression_raises_user_error(make_expression, message):
    with pytest.raises(UserError, match=message):
        make_expression(tir.make_symbol("x", "float32"), tir.make_symbol("n", "int8"))

"""Test the documented error bounds of approximate_math, with and without fused multiply-adds."""

import math

import numpy as np
import pytest

import tir
from tests.support.tir import harness

TINY = np.finfo("float32").tiny
SUBNORMAL = np.finfo("float32").smallest_subnormal
FUNCTIONS = {
    "exp": (np.exp, 2e-7),
    "log": (np.log, 2e-7),
    "tanh": (np.tanh, 2e-7),
    "erf": (np.vectorize(math.erf), 3e-7),
    **{name: (getattr(np, name), 3e-7) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{name: (getattr(np, name), 3e-7) for name in ("asin", "acos", "atan")},
    **{name: (getattr(np, name), 3e-7) for name in ("asinh", "acosh", "atanh")},
}
ODD_FUNCTIONS = ("erf", "sin", "tan", "sinh", "tanh", "asin", "atan", "asinh", "atanh")


def make_samples():
    """Return floats of every magnitude, sampled densely in [-10, 10] and near branch thresholds."""
    all_magnitudes = np.arange(0, 2**32, 40_009).astype("uint32").view("float32")
    thresholds = np.float32(
        [TINY * 2, 0.5, 0.625, 0.5**0.5, 1, 2**0.5, 3.95, 87.3365, 88.7228, 89.416, 2**19, 2**30]
    )
    # The floats closest to a zero or a pole, where argument reduction cancels the most.
    multiples = np.arange(1, 400_000) * (np.pi / 2)
    zeros = multiples[np.argsort(abs(np.float32(multiples) - multiples))[:2000]]
    neighbors = (thresholds.view("int32")[:, None] + np.arange(-64, 64, dtype="int32")).view(
        "float32"
    )
    underflow = np.linspace(-180, -87, 10_001)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan]
    parts = [
        all_magnitudes,
        underflow,
        zeros,
        np.linspace(-10, 10, 50_001),
        neighbors.ravel(),
        -neighbors.ravel(),
        special,
    ]
    return np.concatenate(parts, dtype="float32")


def run_function(name, target, *arrays):
    inputs = [tir.placeholder(f"x{n}", a.shape, a.dtype.name) for n, a in enumerate(arrays)]
    y = tir.compute("y", arrays[0].shape, lambda i: tir.apply(name, *(x[i] for x in inputs)))
    s = tir.schedule(inputs, [y])
    (i,) = s.loops(y)
    s = s.split(i, target.lanes).vectorize(i.inner)
    return harness.run_schedule(s, dict(zip(inputs, arrays, strict=True)), target)[0]


@pytest.mark.parametrize("target", harness.TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_approximation_error_is_within_bound(name, target):
    a = make_samples()
    result = run_function(name, target, a)
    reference, bound = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        exact = reference(a.astype("float64"))
        rounded = exact.astype("float32")
    normal = np.isfinite(rounded) & (abs(exact) >= TINY)
    error = abs(result[normal] - exact[normal])
    assert (error / abs(exact[normal])).max() <= bound
    np.testing.assert_allclose(result[~normal], rounded[~normal], rtol=0, atol=2 * SUBNORMAL)
    if name == "erf":
        assert error.max() <= 2e-7
    if name == "exp":
        assert not result[a < -104].any()
    if name in ("erf", "tanh"):
        assert np.nanmax(abs(result)) == 1
    if name in ODD_FUNCTIONS:
        np.testing.assert_array_equal(np.signbit(result[a == 0]), np.signbit(a[a == 0]))
    if name in ("cos", "cosh"):
        np.testing.assert_array_equal(result[a == 0], 1)
    if name in ("sin", "cos"):
        assert np.nanmax(abs(result)) <= 1


@pytest.mark.parametrize("target", harness.TARGETS, ids=lambda target: target.cpu)
def test_float64_tanh_is_within_three_units(target):
    with np.errstate(invalid="ignore"):
        a = make_samples().astype("float64") * 1.9
    expected = np.tanh(a.astype(np.longdouble)).astype("float64")
    np.testing.assert_allclose(run_function("tanh", target, a), expected, 3 * np.finfo(float).eps)


def make_operand_pairs():
    """Return special values in every combination, random bit patterns, and moderate values."""
    generator = np.random.default_rng(0)
    special = np.float32([0, SUBNORMAL, 0.5, 1, 1.5, 2, 3, 7, 10, 2**24, 3e38, np.inf, np.nan])
    special = np.concatenate([special, -special])
    parts = [
        np.reshape(np.meshgrid(special, special), (2, -1)),
        generator.integers(0, 2**32, (2, 20_000), "uint32").view("float32"),
        generator.normal(0, 20, (2, 20_000)),
        [generator.normal(1, 1e-3, 20_000), generator.normal(0, 5e4, 20_000)],
        generator.integers(-12, 12, (2, 2_000)),
    ]
    return np.concatenate(parts, 1, dtype="float32")


@pytest.mark.parametrize("target", harness.TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize(
    ("name", "reference", "bound"), [("pow", np.pow, 1.2e-7), ("rem", np.fmod, 0)]
)
def test_binary_function_matches_float64(name, reference, bound, target):
    a, b = make_operand_pairs()
    result = run_function(name, target, a, b)
    with np.errstate(all="ignore"):
        exact = reference(a.astype("float64"), b.astype("float64"))
        expected = exact.astype("float32")
    np.testing.assert_allclose(result, expected, rtol=bound, atol=SUBNORMAL if bound else 0)
    is_representable = expected == exact
    np.testing.assert_array_equal(
        result[is_representable].view("uint32"), expected[is_representable].view("uint32")
    )

"""Run the examples in docs/schedules.md and check their results."""

import re

import numpy as np

import tir
from tests.support.board import ROOT
from tests.support.manual import run_examples


def test_manual_matmul_example_matches_numpy_and_uses_fma():
    scope = run_examples(ROOT / "docs/schedules.md")
    exact = scope["a"].astype("float64") @ scope["b"]
    np.testing.assert_allclose(scope["c"], exact, rtol=0, atol=1e-5 * abs(exact).max())
    if scope["target"].has_fma:
        assert len(re.findall("vfmadd|fmla", tir.assembly(scope["s"]))) >= 12


def test_manual_intrinsic_example_matches_numpy():
    schedule = run_examples(ROOT / "docs/schedules.md")["z"]
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-999, 999, tensor.shape, "int16") for tensor in schedule.inputs)
    assert "dot16(" in str(tir.lower(schedule))
    np.testing.assert_array_equal(tir.build(schedule)(x, y)[0], x.astype("int32") @ y.T)

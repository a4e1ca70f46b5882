"""A custom operator compiles from an ONNX node to a library, with a custom schedule."""

import sys

import numpy as np
import pytest

import autotune
import relay_like
from examples import custom_operator as example
from schedules.tuning_log.records import read_log

RANDOM = np.random.default_rng(1)
CENTERS = RANDOM.standard_normal((example.FEATURE_COUNT, example.CENTER_COUNT), np.float32)
X = RANDOM.standard_normal((example.ROW_COUNT, example.FEATURE_COUNT), np.float32)
EXPECTED = 0.5 * np.abs(X[:, :, None].astype(np.float64) - CENTERS).sum(axis=1)


@pytest.fixture
def model():
    return example.import_model(example.make_onnx_model(CENTERS), {"rows": 6, "vectors": 2})


def test_example_tunes_and_matches_numpy(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(example, "SPACE", {"rows": [4, 2], "vectors": [1]})
    monkeypatch.setattr(sys, "argv", ["example", "--seconds=60", f"--log={tmp_path}/log"])
    example.main()
    assert "agrees with numpy" in capsys.readouterr().out
    assert {record.knobs["rows"] for record in read_log(tmp_path / "log").records} == {2, 4}


def test_custom_schedule_matches_reference_on_arm(model, board):
    nearest, actual = board.run(relay_like.build(*model, board.target), {"x": X})
    np.testing.assert_allclose(actual, EXPECTED, rtol=1e-5)
    np.testing.assert_array_equal(nearest, EXPECTED.argmin(axis=1))


def test_model_tuning_preserves_custom_schedule(model, tmp_path):
    mod, params = model
    mod, log = relay_like.Module.of(mod.main.params, mod.main.outputs[1]), tmp_path / "log"
    autotune.tune(mod, params, log=log, seconds=60)
    assert {record.algorithm for record in read_log(log).records} == {"custom"}
    with relay_like.build(mod, params, tuning_log=log, strict=True).load() as loaded:
        assert [kernel["algorithm"] for kernel in loaded.kernels()] == ["custom"]
        np.testing.assert_allclose(loaded.run({"x": X})[0], EXPECTED, rtol=1e-5)

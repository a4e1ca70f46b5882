"""Libraries with dynamic shapes, run on boards through a tracker."""

import numpy as np
import pytest

import autotune
import tir
from loopwright_runtime import UserError
from tests.support.loopwright_runtime import kernels
from tests.support.loopwright_runtime.kernels import make_dynamic_feeds


def check_remote_model(remote, target):
    local = kernels.make_dynamic_library().load(1)
    with remote.load(kernels.make_dynamic_library(target), threads=2) as model:
        assert (model.inputs, model.outputs) == (local.inputs, local.outputs)
        for shape in [(0, 5), (1, 41), (8, 401), (1, 41)]:
            feeds = make_dynamic_feeds(shape)
            np.testing.assert_array_equal(model.run(feeds)[0], feeds["x"] + feeds["y"], strict=True)
        out = np.empty((1, 41), np.float32)
        model.run(feeds, out=[out])
        np.testing.assert_array_equal(out, feeds["x"] + feeds["y"])
        assert len(model.time(feeds, runs=2).seconds) == 2
        assert [seconds > 0 for seconds in model.profile(feeds, runs=3)] == [True, False]
        for invalid in (make_dynamic_feeds((9, 5)), feeds | {"y": np.ones((2, 41), np.float32)}):
            with pytest.raises(UserError) as expected:
                local.run(invalid)
            for call in (model.run, model.time):
                with pytest.raises(UserError) as actual:
                    call(invalid)
                assert str(expected.value) in str(actual.value)


def test_dynamic_model_on_host_board(lab):
    with lab.open_remote() as remote:
        check_remote_model(remote, "llvm")


def test_dynamic_model_on_arm_board(empty_lab, board):
    empty_lab.lease_seconds = 10
    empty_lab.start_tracker()
    options = ("--target", board.target, "--no-sandbox")  # qemu-user has no Landlock
    empty_lab.start_board(*options, python=board.python, env=board.make_environment())
    with empty_lab.open_remote() as remote:
        check_remote_model(remote, board.target)


def test_dynamic_kernel_is_tuned_on_a_board(lab, tmp_path):
    def make_exp_schedule(tile):
        x = tir.placeholder("x", (tir.Dim(1, 100_000, typical=10_000),))
        y = tir.compute("y", x.shape, lambda i: tir.exp(x[i]))
        s = tir.schedule([x], [y])
        (i,) = s.loops(y)
        return s.split(i, tile).vectorize(i.inner) if tile > 1 else s

    log = tmp_path / "k.jsonl"
    with lab.open_remote() as remote:
        report = autotune.tune_kernel(make_exp_schedule, {"tile": [1, 8]}, log=log, device=remote)
    assert report.trials == 2 and not report.failures and not report.untuned

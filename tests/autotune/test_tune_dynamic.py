"""Tuning kernels with symbolic sizes: at the typical sizes, without slowing the others."""

import numpy as np
import pytest

import autotune
import relay_like
import tir
from relay_like import Dim, Module, const, ops, var
from schedules.tuning_log.records import read_log
from tests.support.autotune.fakes import FakeDevice, InlineExecutor
from tests.support.relay_like.graph_helpers import make_values

SPACE = {"tile": [4, 8, 16]}


def make_dynamic_schedule(tile):
    x = tir.placeholder("x", (Dim(1, 300, typical=40, name="n"),))
    y = tir.compute("y", x.shape, lambda i: x[i] * 3)
    s = tir.schedule([x], [y])
    (i,) = s.loops(y)
    return s.split(i, tile).vectorize(i.inner)


def make_module(length):
    x, weight = var("x", (length, 8)), make_values((8, 4))
    return Module.of([x], [ops.matmul(x, const(weight))], ["y"]), weight


@pytest.mark.parametrize(
    ("slow_tiles", "slow_size", "expected_tile"),
    [((), None, 16), ((16,), 1, 8), ((16,), 300, 8), ((8, 16), 6, 4)],
)
def test_a_candidate_that_slows_another_size_is_not_selected(
    tmp_path, slow_tiles, slow_size, expected_tile
):
    def get_seconds(text, trial):
        tile = int(text.removesuffix(")").partition("=")[2])
        size = len(device.blobs[trial.inputs[0]]) // 4
        return 1e-3 if tile in slow_tiles and size == slow_size else 1e-3 / tile

    device, log = FakeDevice(get_seconds), tmp_path / "k.jsonl"
    options = {"log": log, "threads": 1}
    autotune.tune_kernel(
        make_dynamic_schedule, SPACE, device=device, executor=InlineExecutor(), **options
    )
    assert autotune.best_knobs(make_dynamic_schedule, SPACE, **options) == {"tile": expected_tile}
    errors = [record.error for record in read_log(log).records if record.error]
    assert errors == [f"slower at n={slow_size}"] * len(slow_tiles)


def test_the_log_replays_in_a_dynamic_build_with_other_symbol_names(tmp_path):
    (mod, weight), log = make_module(Dim(0, 64, typical=12, name="n")), tmp_path / "m.jsonl"
    samples = [{"x": make_values((5, 8))}]
    # Starting from the worst schedule makes a faster candidate likely, which is then probed.
    report = autotune.tune(
        mod, log=log, seconds=8, threads=1, timeout=60, samples=samples, analytic=False
    )
    assert not report.untuned and not report.failures and report.model.tuned_seconds > 0
    renamed, _ = make_module(Dim(0, 64, typical=12))
    with relay_like.build(renamed, tuning_log=log, threads=1, strict=True).load(1) as model:
        assert {kernel["tuning"] for kernel in model.kernels()} == {"tuned"}
        for length in (0, 1, 12, 37, 64):
            x = make_values((length, 8))
            expected = x.astype("float64") @ weight
            np.testing.assert_allclose(model.run({"x": x})[0], expected, atol=1e-5)

"""A matmul uses `vpmaddubsw` only for weights with which it cannot saturate."""

import numpy as np
import pytest

import relay_like
import schedules
import tir
from relay_like import Module, builder, const, var
from relay_like.ops.nn import Matmul

OPTIONS = builder.Options.of("llvm -mcpu=x86-64-v3", 1)


@pytest.mark.parametrize("magnitude", [64, 65])
def test_extreme_products_are_exact(magnitude):
    weight = np.random.default_rng(0).choice([-magnitude, magnitude], (70, 19)).astype(np.int8)
    x, data = var("x", (7, 70), "uint8"), np.full((7, 70), 255, np.uint8)
    mod = Module.of([x], Matmul("int32")(x, const(weight)))
    (actual,) = relay_like.build(mod).load().run({"x": data})
    np.testing.assert_array_equal(actual, data.astype(int) @ weight.astype(int))
    ((workload, choice),) = builder.choose(builder.plan(mod, None, OPTIONS), OPTIONS).items()
    schedule = schedules.make_schedule(workload, choice, OPTIONS.target, 1)
    assert ("vpmaddubsw" in tir.assembly(schedule, OPTIONS.target)) == (magnitude == 64)

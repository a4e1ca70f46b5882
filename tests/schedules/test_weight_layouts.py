"""Builds that are given one `WeightLayouts` pack their weights identically."""

import numpy as np
import pytest

import relay_like
from relay_like import Dim, ops
from relay_like.ir.expr import Module, const, var
from schedules.weight_layouts import WeightLayouts

WEIGHT = np.random.default_rng(0).standard_normal((96, 192), np.float32)


def build_matmul(row_count, target, weight_layouts):
    x = var("x", (row_count, 96))
    mod = Module.of([x], ops.matmul(x, const(WEIGHT)))
    return relay_like.build(mod, None, target, threads=1, weight_layouts=weight_layouts)


def test_later_builds_reuse_the_first_layout():
    target, layouts = "llvm -mcpu=x86-64-v3", WeightLayouts()
    row_counts = (4, 6, Dim(2, 64, typical=30))
    separate = {bytes(build_matmul(n, target, None).weights) for n in row_counts}
    shared = {bytes(build_matmul(n, target, layouts).weights) for n in row_counts}
    assert len(separate) > len(shared) == 1


@pytest.mark.parametrize("first_row_count", [1, 5])
def test_adapted_configuration_is_correct(first_row_count):
    layouts = WeightLayouts()
    build_matmul(first_row_count, "llvm", layouts)
    model = build_matmul(Dim(2, 64, typical=20), "llvm", layouts).load(1)
    for row_count in (2, 23, 64):
        x = np.random.default_rng(row_count).standard_normal((row_count, 96), np.float32)
        np.testing.assert_allclose(model.run({"x": x})[0], x.astype(float) @ WEIGHT, 1e-4, 1e-4)

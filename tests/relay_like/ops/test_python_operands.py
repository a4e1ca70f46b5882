"""Python values that a constructor must capture or reject."""

import numpy as np
import pytest
import torch

import relay_like
import tir
from loopwright_runtime import UserError
from relay_like import Module, ops, var
from tests.support.tolerance import assert_close

X = var("x", (3,))
FEEDS = {"x": np.array([0, 1, 2], "float32")}


def test_custom_operator_captures_its_closure_when_created():
    outputs = []
    for scale in (2.0, 3.0):
        outputs.append(
            ops.custom("scale", lambda v: tir.compute("o", (3,), lambda i: v[i] * scale), X)  # noqa: B023
        )
    mod = Module.of([X], outputs)
    with relay_like.build(mod, threads=1).load(1) as model:
        for results in (model.run(FEEDS), relay_like.evaluate(mod, None, FEEDS)):
            assert [result.tolist() for result in results] == [[0, 2, 4], [0, 3, 6]]


@pytest.mark.parametrize(
    "create",
    [
        lambda: ops.multiply(X, X != 1),
        lambda: ops.add(X == 1, X),
        lambda: ops.where(X == 1, X, 0),
        lambda: ops.where(ops.less(X, 0), X, X == 1),
        lambda: ops.clip(X, 0, X != 1),
    ],
)
def test_a_python_comparison_of_expressions_is_rejected(create):
    with pytest.raises(UserError, match=r"use ops\.equal"):
        create()


def test_a_python_bool_is_valid_beside_a_bool_tensor():
    is_one = ops.equal(X, 1)
    mod = Module.of([X], [ops.bitwise_xor(is_one, True), ops.where(is_one, False, True)])
    assert [x.tolist() for x in relay_like.evaluate(mod, None, FEEDS)] == [[True, False, True]] * 2


def test_pytorch_importer_accepts_bools_as_numbers():
    class Activations(torch.nn.Module):
        def forward(self, x):
            # LeakyReLU(True) and ELU(True) are common mistakes for inplace=True.
            return torch.nn.LeakyReLU(True)(x), torch.nn.ELU(True)(x), x * True + False

    x = torch.tensor([-1.0, 0.0, 2.0])
    mod, params = relay_like.from_pytorch(Activations().eval(), (x,))
    outputs = relay_like.evaluate(mod, params, {"x": x.numpy()})
    assert_close(outputs, [y.numpy() for y in Activations()(x)])

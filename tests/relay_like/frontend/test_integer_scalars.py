"""Python scalars outside the range of the other operand's integer dtype."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import relay_like
import tir
from loopwright_runtime import UserError
from relay_like import ops
from tests.relay_like.frontend.pytorch.test_models import Function, get_import_error
from tests.support.tolerance import assert_close

OPERATORS = {
    "clamp min": lambda x, value: x.clamp(min=value),
    "clamp max": lambda x, value: x.clamp(1, value),
    "clamp by tensor": lambda x, value: x.clamp(max=torch.tensor(value)),
    "hardtanh": lambda x, value: F.hardtanh(x, -abs(value), abs(value)),
    "threshold": lambda x, value: F.threshold(x, value, 7),
    "greater": lambda x, value: x > value,
    "isin": lambda x, value: torch.isin(x, value),
    "where": lambda x, value: torch.where(x > 1, x, value),
    "masked_fill": lambda x, value: x.masked_fill(x > 1, value),
    "full": lambda x, value: torch.full_like(x, value),
    "pad": lambda x, value: F.pad(x, (1, 0), value=value),
    "scatter": lambda x, value: x.scatter(0, torch.tensor([0]), value),
    "pow": lambda x, value: x**value,
    "multiply": lambda x, value: x * value,
    "remainder": lambda x, value: x % value,
    "add alpha": lambda x, value: torch.add(x, x, alpha=value),
    "sub alpha": lambda x, value: torch.sub(x, 3, alpha=value),
    "addcmul": lambda x, value: torch.addcmul(x, x, x, value=value),
    "addmm": lambda x, value: torch.addmm(x, x[None, :1], x[None], beta=value, alpha=value),
}


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.uint8, -5), (torch.uint8, 256), (torch.int8, -500)]
)
def test_out_of_range_scalars_match_eager_results_and_errors(dtype, value):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, 1, 44, limits.max], dtype=dtype)
    expected = {}
    for name, operator in OPERATORS.items():
        try:
            expected[name] = operator(x, value).numpy()
        except RuntimeError:
            message = get_import_error(
                Function(lambda x, operator=operator: operator(x, value)), (x,)
            )
            assert "PyTorch rejects" in message or "cannot trace" in message, name
    module = Function(lambda x: [OPERATORS[name](x, value) for name in expected])
    results = relay_like.evaluate(*relay_like.from_pytorch(module, (x,)), {"x": x.numpy()})
    for name, actual in zip(expected, results, strict=True):
        assert_close([actual], [expected[name]], label=name)


@pytest.mark.parametrize("value", [256, -1, 300.0, np.int64(300), np.float32(0.5), float("nan")])
def test_graph_and_tir_operators_reject_unrepresentable_scalar(value):
    x = relay_like.var("x", (3,), "uint8")
    for create in (
        lambda: ops.clip(x, 0, value),
        lambda: ops.less(x, value),
        lambda: ops.where(ops.less(x, 1), x, value),
        lambda: ops.pad(x, [(1, 0)], value),
    ):
        with pytest.raises(UserError, match="uint8 cannot represent"):
            create()
    with pytest.raises(UserError, match="not representable in uint8"):
        tir.const(value, "uint8")


def test_constants_and_booleans_reject_out_of_range_values():
    with pytest.raises(UserError, match="int8 cannot represent 200"):
        relay_like.const([1, 200], "int8")
    with pytest.raises(UserError, match="bool cannot represent 2"):
        ops.equal(relay_like.var("x", (3,), "bool"), 2)

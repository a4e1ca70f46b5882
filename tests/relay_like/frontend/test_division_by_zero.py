"""Integer division by zero fails, as it does in eager PyTorch and ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper

import relay_like
from loopwright_runtime import UserError
from relay_like.frontend import from_onnx, from_pytorch

DIVISIONS = {
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
    "unselected": lambda a, b: torch.where(b != 0, a // b, a),
}


class Division(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def load_division(function, a, b):
    return relay_like.build(*from_pytorch(Division(function).eval(), (a, b))).load(1)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("floor", torch.int64),
        ("trunc", torch.int32),
        ("remainder", torch.uint8),
        ("fmod", torch.int8),
        ("unselected", torch.int16),
    ],
)
def test_pytorch_division_fails_only_for_a_zero_divisor(name, dtype):
    function = DIVISIONS[name]
    a, b = torch.arange(-37, 37).reshape(2, 37).to(dtype), torch.arange(-35, 39, 2).to(dtype)
    model = load_division(function, a, b)
    np.testing.assert_array_equal(model.run({"a": a.numpy(), "b": b.numpy()})[0], function(a, b))
    for index in (0, 36):  # in a full vector, and in the masked tail
        invalid = b.index_fill(0, torch.tensor(index), 0)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            function(a, invalid)
        with pytest.raises(UserError, match="integer divisor is 0"):
            model.run({"a": a.numpy(), "b": invalid.numpy()})


def test_constant_zero_divisor_is_rejected_at_import():
    a = torch.arange(3)
    with pytest.raises(UserError, match="integer division by zero"):
        load_division(lambda a, b: a // 0 + b, a, a)


def test_float_and_empty_divisions_by_zero_succeed():
    def divide(a, b):
        return a / b, a.float() // b, a[:0, None] % b

    a, b = torch.tensor([1, 0, -1]), torch.zeros(3, dtype=torch.int64)
    outputs = load_division(divide, a, b).run({"a": a.numpy(), "b": b.numpy()})
    for actual, expected in zip(outputs, divide(a, b), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("operator", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})]
)
def test_onnx_zero_divisor_raises_like_onnxruntime(operator, attributes):
    a, b, c = (helper.make_tensor_value_info(name, 7, [3]) for name in "abc")
    node = helper.make_node(operator, ["a", "b"], ["c"], **attributes)
    graph = helper.make_graph([node], "division", [a, b], [c])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    model = relay_like.build(*from_onnx(proto)).load(1)
    feeds = {"a": np.array([7, -7, 0]), "b": np.array([-2, 2, 5])}
    np.testing.assert_array_equal(model.run(feeds), session.run(None, feeds))
    feeds["b"][1] = 0
    with pytest.raises(Exception, match="by zero"):
        session.run(None, feeds)
    with pytest.raises(UserError, match="integer divisor is 0"):
        model.run(feeds)

"""`inputs=` cuts a model at tensors."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from tests.support.relay_like.onnx_models import make_random_array, parse_model
from tests.support.tolerance import assert_close

MODEL = parse_model(
    """(float[n, 4] x, float[2] bias) => (float[] y) <float[2] weight = {2, 3}> {
        features = Relu(x)
        left, right = Split<axis=1, num_outputs=2>(features)
        count = Cast<to=7>(right)
        rounded = Cast<to=1>(count)
        scaled = Mul(left, weight)
        y = Sum(scaled, rounded, bias)
    }"""
)
BIAS = make_random_array(2)


def describe_inputs(mod, params):
    return [(x.name, str(x.shape), x.dtype) for x in mod.main.params if x.name not in params]


def test_cut_keeps_only_the_inputs_that_the_outputs_need():
    mod, params = relay_like.from_onnx(MODEL, dims={"n": Dim(1, 9)}, inputs=["count", "left"])
    assert describe_inputs(mod, params) == [
        ("count", "(n, 2)", "int64"),
        ("left", "(n, 2)", "float32"),
        ("bias", "(2,)", "float32"),
    ]
    feeds = {"count": np.arange(6).reshape(3, 2), "left": make_random_array(3, 2), "bias": BIAS}
    expected = feeds["left"] * [2, 3] + feeds["count"] + BIAS
    assert_close(relay_like.evaluate(mod, params, feeds), [expected.astype("float32")])


def test_cut_replaces_one_output_of_a_node_and_a_weight():
    before = MODEL.SerializeToString()
    mod, params = relay_like.from_onnx(MODEL, {"x": (3, 4)}, inputs=["right", "weight"])
    x, right = make_random_array(3, 4), make_random_array(3, 2) * 3
    feeds = {"right": right, "weight": BIAS, "x": x, "bias": BIAS}
    expected = np.maximum(x[:, :2], 0) * BIAS + np.trunc(right) + BIAS
    assert_close(relay_like.evaluate(mod, params, feeds), [expected])
    assert MODEL.SerializeToString() == before


@pytest.mark.parametrize(
    "sizes", [{"shape": {"x": (5, 4)}}, {"dims": {"n": 5}}, {"shape": {"left": (5, 2)}}]
)
def test_size_comes_from_the_removed_input_or_the_new_one(sizes):
    imported = relay_like.from_onnx(MODEL, inputs=["left"], outputs=["scaled"], **sizes)
    assert describe_inputs(*imported) == [("left", "(5, 2)", "float32")]


def test_cut_removes_an_unsupported_operator(caplog):
    model = parse_model("(float[2] x) => (float[] y) { mel = local.Unknown(x) y = Neg(mel) }")
    with pytest.raises(UserError, match="'mel': its rank is unknown"):
        relay_like.from_onnx(model, inputs=["mel"])
    imported = relay_like.from_onnx(model, {"mel": (2,)}, inputs=["mel"])
    assert_close(relay_like.evaluate(*imported, {"mel": BIAS}), [-BIAS])
    assert "that input is float32" in caplog.text


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["lefts"], "no tensor 'lefts'.*left"),
        ([], "`inputs` is empty"),
        (["count"], r"do not depend on \['count'\]"),
        (["left", "left"], "`inputs` repeats"),
    ],
)
def test_invalid_cut_is_rejected(inputs, message):
    with pytest.raises(UserError, match=message):
        relay_like.from_onnx(MODEL, dims={"n": 1}, inputs=inputs, outputs=["scaled"])

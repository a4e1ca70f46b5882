"""Inputs whose size is an expression of other inputs' sizes, as in a decoder with a cache."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim, Module, from_onnx, ops, var
from tests.support.relay_like.onnx_models import make_random_array, parse_model, run_onnxruntime
from tests.support.tolerance import assert_close
from tir import sizes

ATTENTION = """(float[1, length, 4] x, int64[1, total] mask, float[1, past, 4] past_key,
    float[1, past, 4] past_value) => (float[1, ?, 4] y, float[1, ?, 4] key) {
    new_key = Tanh(x) key = Concat<axis=1>(past_key, new_key) value = Concat<axis=1>(past_value, x)
    transposed = Transpose<perm=[0, 2, 1]>(key) scores = MatMul(x, transposed)
    zero = Constant<value_float=0.0>() lowest = Constant<value_float=-10000.0>()
    is_visible = Cast<to=9>(mask) bias = Where(is_visible, zero, lowest)
    masked = Add(scores, bias) weights = Softmax(masked) y = MatMul(weights, value) }"""
PAST, LENGTH = Dim(0, 20), Dim(1, 9)
RANGES = {"past": PAST, "length": LENGTH}


def make_attention_model(mask_dimension="total"):
    model = parse_model(ATTENTION)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = mask_dimension
    return model


def make_feeds(past, length, total):
    return {
        "x": make_random_array(1, length, 4),
        "mask": (np.arange(total) % 3 != 1).astype("int64")[None],
        "past_key": make_random_array(1, past, 4, seed=1),
        "past_value": make_random_array(1, past, 4, seed=2),
    }


@pytest.fixture(scope="module")
def attention_runners():
    module, params = from_onnx(make_attention_model(), dims=RANGES)
    compiled = relay_like.build(module, params=params).load()
    return compiled.run, lambda feeds: relay_like.evaluate(module, params, feeds)


@pytest.mark.parametrize(("past", "length"), [(0, 1), (0, 9), (1, 1), (7, 3), (20, 1), (20, 9)])
def test_attention_matches_onnxruntime(attention_runners, past, length):
    feeds = make_feeds(past, length, past + length)
    for run_model in attention_runners:
        assert_close(run_model(feeds), run_onnxruntime(make_attention_model(), feeds))


@pytest.mark.parametrize("total", [0, 1, 9, 11, 30])
def test_wrong_mask_length_is_rejected(attention_runners, total):
    message = rf"axis 1 of input 'mask' has size {total}, expected length \+ past = 10, with length"
    for run_model in attention_runners:
        with pytest.raises(UserError, match=message):
            run_model(make_feeds(7, 3, total))


@pytest.mark.parametrize(
    ("mask_dimension", "options", "expected"),
    [
        ("total", {"dims": RANGES}, "length + past"),
        ("", {"dims": RANGES}, "length + past"),
        ("past + length", {"dims": RANGES}, "length + past"),
        ("2*past+length - past", {"dims": RANGES}, "length + past"),
        ("past + length", {"dims": {"past": 5, "length": 2}}, "7"),
        ("total", {"dims": {"past": PAST, "length": 1}}, "past + 1"),
        ("total", {"dims": RANGES | {"total": PAST + LENGTH}}, "length + past"),
        ("past + 1", {"dims": RANGES, "shape": {"mask": (1, PAST + LENGTH)}}, "length + past"),
        (
            "total",
            {"shape": {"x": (1, LENGTH, 4), "mask": (1, PAST + LENGTH), "past_key": (1, PAST, 4)}},
            "length + past",
        ),
    ],
)
def test_mask_length_is_derived(mask_dimension, options, expected, caplog):
    module, _ = from_onnx(make_attention_model(mask_dimension), **options)
    assert str(module.main.params[1].shape[1]) == expected
    assert not caplog.messages


def test_range_of_a_derived_dimension_is_replaced(caplog):
    module, _ = from_onnx(make_attention_model(), dims=RANGES | {"total": Dim(1, 25)})
    assert str(module.main.params[1].shape[1]) == "length + past"
    assert "(Add) requires total = length + past" in caplog.text
    assert "from 1 to 29" in caplog.text


def test_linear_dimension_keeps_its_range():
    dims = {"past": PAST, "length": 2, "total": Dim(1, 12)}
    module, _ = from_onnx(make_attention_model(), dims=dims)
    assert sizes.get_bounds(module.main.params[1].shape[1]) == (2, 12)


@pytest.mark.parametrize("mask_dimension", ["total", "past + length"])
def test_only_independent_dimensions_are_reported_as_unbound(mask_dimension):
    with pytest.raises(UserError, match="input 'past_key': 'past' \\(axis 1\\)") as caught:
        from_onnx(make_attention_model(mask_dimension), dims={"length": LENGTH})
    assert "'mask'" not in str(caught.value)


def test_graph_input_may_be_any_expression_of_other_axes():
    rows, columns = Dim(0, 6), Dim(1, 5)
    flat, matrix = var("flat", (rows * columns,)), var("matrix", (rows, columns))
    module = Module.of([flat, matrix], ops.add(ops.reshape(flat, matrix.shape), matrix))
    compiled, x = relay_like.build(module).load(), make_random_array(3, 4)
    assert_close(compiled.run({"flat": x.ravel(), "matrix": x}), [2 * x])
    with pytest.raises(UserError, match=r"size 4, expected matrix_dim0 \* matrix_dim1 = 12"):
        compiled.run({"flat": x[0], "matrix": x})
    undetermined = Module.of([flat], ops.relu(flat))
    with pytest.raises(UserError, match="no input shape determines"):
        relay_like.evaluate(undetermined, None, {"flat": x[0]})
    with pytest.raises(UserError, match="an expression of Dims that such axes have"):
        relay_like.build(undetermined)

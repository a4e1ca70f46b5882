"""Compiled recurrent layers, and `state=`."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from tests.support.relay_like.onnx_models import make_random_array, parse_model, run_onnxruntime
from tests.support.tolerance import assert_close

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}


def make_model(op_type, weights, inputs, **attributes):
    """Return a model whose node reads x, W, R, B and the names in `inputs`, with their shapes."""
    outputs = ["y", "h_out", "c_out"][: 2 + ("LSTM" in op_type)]
    domain = "com.microsoft" if "Quantize" in op_type else ""
    names = ["x", "W", "R", "B", *inputs, *list(weights)[3:]]
    declared = [
        helper.make_tensor_value_info(name, 6 if name == "lengths" else 1, shape)
        for name, shape in {"x": ["time", "batch", 5], **inputs}.items()
        if name
    ]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, domain=domain, **attributes)],
        "main",
        declared,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def make_weights(op_type, direction_count, size):
    rows = GATE_COUNTS[op_type] * size
    shapes = {"W": (rows, 5), "R": (rows, size), "B": (2 * rows,)}
    return {
        k: make_random_array(direction_count, *x) / (size + 5) ** 0.5 for k, x in shapes.items()
    }


@pytest.mark.parametrize(
    ("op_type", "size", "attributes"),
    [
        ("LSTM", 12, {}),
        ("LSTM", 70, {"clip": 0.8}),
        ("GRU", 33, {"linear_before_reset": 1}),
        ("GRU", 8, {"activations": ["Sigmoid", "Tanh", "HardSigmoid", "Softsign"]}),
        ("RNN", 19, {}),
    ],
)
def test_bidirectional_layer_serves_every_length_and_batch(op_type, size, attributes):
    if "activations" in attributes:
        attributes |= {"activation_alpha": [0.2], "activation_beta": [0.5]}
    inputs = {"lengths": ["batch"], "h": [2, "batch", size]}
    weights = make_weights(op_type, 2, size)
    proto = make_model(
        op_type, weights, inputs, hidden_size=size, direction="bidirectional", **attributes
    )
    imported = relay_like.from_onnx(proto, dims={"time": Dim(1, 20000), "batch": Dim(1, 9)})
    model = relay_like.build(*imported, threads=2).load(threads=2)
    for length, batch in [(1, 1), (300, 1), (7, 9), (4, 2)]:
        feeds = {
            "x": make_random_array(length, batch, 5),
            "lengths": np.maximum(length - np.arange(batch, dtype="int32"), 1),
            "h": make_random_array(2, batch, size),
        }
        assert_close(model.run(feeds), run_onnxruntime(proto, feeds))


@pytest.mark.parametrize("scale_shape", [(2,), (2, 24)], ids=["per tensor", "per channel"])
def test_dynamically_quantized_lstm_matches_onnxruntime(scale_shape):
    weights, random = make_weights("LSTM", 2, 6), np.random.default_rng(0)
    for name in "WR":  # With 7 bits, ONNX Runtime's AVX2 kernel does not saturate.
        weights[name] = random.integers(-63, 64, weights[name].mT.shape, "int8")
    weights["P"] = make_random_array(2, 18)
    for name in "WR":
        weights[f"{name}_scale"] = random.uniform(0.005, 0.01, scale_shape).astype("float32")
        weights[f"{name}_zero_point"] = np.zeros(scale_shape, "int8")
    inputs = {"": None, "h": [2, "batch", 6], "c": [2, "batch", 6]}
    proto = make_model(
        "DynamicQuantizeLSTM", weights, inputs, hidden_size=6, direction="bidirectional"
    )
    imported = relay_like.from_onnx(proto, dims={"time": Dim(1, 9), "batch": 1})
    feeds = {name: make_random_array(2, 1, 6, seed=k) for k, name in enumerate("hc")}
    feeds["x"] = make_random_array(5, 1, 5)
    assert_close(relay_like.build(*imported).load().run(feeds), run_onnxruntime(proto, feeds))


STREAMING = make_model(
    "LSTM",
    make_weights("LSTM", 1, 16),
    {"": None, "h": [1, "batch", 16], "c": [1, "batch", 16]},
    hidden_size=16,
)


def test_streaming_lstm_equals_the_whole_sequence():
    dims, state = {"time": Dim(1, 64), "batch": Dim(1, 4)}, {"h": "h_out", "c": "c_out"}
    imported = relay_like.from_onnx(STREAMING, dims=dims, state=state, outputs=["y", "h_out"])
    model = relay_like.build(*imported).load()
    assert [spec.name for spec in (*model.inputs, *model.outputs)] == ["x", "y", "h_out"]
    x, zeros = make_random_array(40, 3, 5), np.zeros((1, 3, 16), "float32")
    y, h, c = run_onnxruntime(STREAMING, {"x": x, "h": zeros, "c": zeros})
    chunks = [model.run({"x": chunk}) for chunk in np.split(x, [1, 2, 30])]
    assert_close([np.concatenate([chunk[0] for chunk in chunks]), chunks[-1][1]], [y, h])
    assert_close([model.get_state()[name] for name in "hc"], [h, c])
    model.reset_state()
    assert_close(model.run({"x": x}), [y, h])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (["h"], "`state` must be a dict"),
        ({"hh": "h_out"}, "'hh', which is not an input"),
        ({"W": "h_out"}, "'W', which is not an input"),
        ({"h": "hout"}, "no tensor 'hout'; did you mean 'h_out'"),
        ({"h": ["h_out"]}, "no tensor"),
        ({"h": "y"}, "cannot be the next value of the state 'h'"),
    ],
)
def test_invalid_state_is_rejected(state, message):
    with pytest.raises(UserError, match=message):
        relay_like.from_onnx(STREAMING, dims={"time": 3, "batch": 1}, state=state)


DECODER = """(float[1, length, 4] x, float[1, past, 4] past_keys, float[1, 1, total] mask)
    => (y, present_keys) {
    present_keys = Concat<axis=1>(past_keys, x)
    transposed = Transpose<perm=[0, 2, 1]>(present_keys)
    scores = MatMul(x, transposed)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    y = MatMul(weights, present_keys)
}"""


@pytest.mark.parametrize(("length", "steps"), [(1, [1] * 6), (Dim(1, 4), [3, 1, 2])])
def test_past_grows_by_each_run(length, steps):
    proto, dims = parse_model(DECODER), {"length": length, "past": Dim(0, 6)}
    imported = relay_like.from_onnx(proto, dims=dims, state={"past_keys": "present_keys"})
    model, past = relay_like.build(*imported).load(), np.zeros((1, 0, 4), "float32")

    def make_feeds(count, total):
        return {
            "x": make_random_array(1, count, 4, seed=total),
            "mask": make_random_array(1, 1, total),
        }

    for count in steps:
        with pytest.raises(UserError, match="mask"):
            model.run(make_feeds(count, past.shape[1] + count + 1))
        feeds = make_feeds(count, past.shape[1] + count)
        y, past = run_onnxruntime(proto, feeds | {"past_keys": past})
        assert_close(model.run(feeds), [y])
    with pytest.raises(UserError, match="limit 6"):
        model.run(make_feeds(1, 7))
    assert_close([model.get_state()["past_keys"]], [past])

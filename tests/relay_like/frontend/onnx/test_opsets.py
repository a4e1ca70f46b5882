"""Operator semantics before and after each opset change, compared with ONNX Runtime."""

import inspect

import numpy as np
import onnx
import pytest

from loopwright_runtime import UserError
from relay_like.frontend.onnx import operators
from tests.support.relay_like.onnx_models import (
    assert_matches_onnxruntime,
    evaluate_model,
    make_random_array,
    make_single_node_model,
    run_onnxruntime,
)
from tests.support.tolerance import assert_close

X = make_random_array(2, 4, 3, 5)
F = np.float32
CHANNELS = [
    make_random_array(4, seed=1),
    make_random_array(4, seed=2),
    make_random_array(4, seed=3),
    make_random_array(4) ** 2,
]
MAPS = [make_random_array(4, 3, 5, seed=k) ** 2 for k in range(4)]
REDUCTIONS = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

CHANGES = [
    *((f"Reduce{name}", 17, [], {"axes": [1]}) for name in REDUCTIONS),
    *((f"Reduce{name}", 18, [[1]], {}) for name in REDUCTIONS),
    ("ReduceSum", 12, [], {"axes": [-1, 1], "keepdims": 0}),
    ("ReduceSum", 13, [[-1, 1]], {"keepdims": 0}),
    *((name, opset, [], {}) for name in ("Softmax", "LogSoftmax", "Hardmax") for opset in (12, 13)),
    *(("Softmax", opset, [], {"axis": 2}) for opset in (7, 12, 13)),
    ("Clip", 10, [], {"min": -0.5}),
    ("Clip", 11, [None, F(0.5)], {}),
    ("Pad", 10, [], {"pads": [0, 1, 0, 2, 0, 0, 1, 0], "value": 3.0}),
    ("Pad", 11, [[0, 1, 0, 2, 0, 0, 1, 0], F(3)], {}),
    ("Pad", 18, [[1, 2], None, [-1]], {"mode": "reflect"}),
    ("Slice", 9, [], {"starts": [1], "ends": [-1], "axes": [3]}),
    ("Slice", 10, [[1], [-1], [3], [2]], {}),
    ("Split", 12, [], {"split": [1, 3], "axis": 1, "outputs": 2}),
    ("Split", 13, [[1, 3]], {"axis": 1, "outputs": 2}),
    ("Split", 17, [], {"axis": 1, "outputs": 2}),
    ("Split", 18, [], {"axis": 3, "num_outputs": 3, "outputs": 3}),
    ("Unsqueeze", 12, [], {"axes": [-1, 1]}),
    ("Unsqueeze", 13, [[-1, 1]], {}),
    ("TopK", 9, [], {"k": 2, "outputs": 2}),
    ("TopK", 10, [[2]], {"outputs": 2}),
    ("TopK", 11, [[2]], {"largest": 0, "axis": 1, "outputs": 2}),
    ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    ("Upsample", 9, [F([1, 1, 2, 1.5])], {"mode": "linear"}),
    *(("Resize", 10, [F([1, 1, 2.5, 0.6])], {"mode": mode}) for mode in ("nearest", "linear")),
    *(("Resize", 11, [F([]), F([1, 1, 2.5, 0.6])], {"mode": m}) for m in ("nearest", "linear")),
    (
        "Resize",
        11,
        [F([]), F([]), [2, 4, 2, 3]],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
    ),
    ("Resize", 18, [None, None, [2, 3]], {"axes": [2, 3], "antialias": 1, "mode": "linear"}),
    ("BatchNormalization", 7, MAPS, {"spatial": 0}),
    *(("BatchNormalization", opset, CHANNELS, {}) for opset in (7, 9, 14, 15)),
    ("GroupNormalization", 21, CHANNELS[:2], {"num_groups": 2}),
    ("Dropout", 10, [], {"ratio": 0.3}),
    ("Dropout", 12, [F(0.3), False], {"outputs": 2}),
    (
        "GridSample",
        16,
        [make_random_array(2, 3, 3, 2)],
        {"mode": "bicubic", "padding_mode": "reflection"},
    ),
    (
        "GridSample",
        20,
        [make_random_array(2, 3, 3, 2)],
        {"mode": "cubic", "padding_mode": "border"},
    ),
    *(("RoiAlign", v, [F([[0, 1, 6, 2]]), [1]], {"sampling_ratio": 2}) for v in (10, 16)),
    ("Shape", 14, [], {}),
    ("Shape", 15, [], {"start": 1, "end": -1}),
    ("MeanVarianceNormalization", 13, [], {}),
    ("LRN", 13, [], {"size": 3, "beta": 0.6, "alpha": 0.5}),
]


@pytest.mark.parametrize(("op_type", "opset", "constants", "attributes"), CHANGES)
def test_opset_semantics_match_onnxruntime(op_type, opset, constants, attributes):
    assert_matches_onnxruntime(
        *make_single_node_model(op_type, X, *constants, opset=opset, **attributes)
    )


def test_group_norm_scale_is_per_group_before_opset_21():
    scale, bias = F([2, 3]), F([5, 7])
    old = evaluate_model(
        *make_single_node_model("GroupNormalization", X, scale, bias, opset=18, num_groups=2)
    )
    new = evaluate_model(
        *make_single_node_model(
            "GroupNormalization", X, scale.repeat(2), bias.repeat(2), num_groups=2
        )
    )
    assert_close(old, new)


@pytest.mark.parametrize(("opset", "row"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_wraps_negative_indices_since_opset_11(opset, row):
    assert_close(
        evaluate_model(*make_single_node_model("OneHot", np.array([-1]), 3, [0, 1], opset=opset)),
        [np.array([row])],
    )


@pytest.mark.parametrize(
    ("op_type", "opset", "constants", "attributes", "message"),
    [
        ("ReduceMean", 18, [], {"axes": [1]}, r"unknown attributes \['axes'\]"),
        ("ReduceMean", 17, [[1]], {}, "has 2 inputs, but .* allows 1 to 1"),
        ("Relu", 14, [], {"alpha": 0.1}, r"unknown attributes \['alpha'\]"),
        ("Softmax", 13, [], {"axis": 1.0}, "'axis' .* wrong type; expected INT"),
        ("Concat", 13, [], {}, "attribute 'axis' is missing"),
        ("Gelu", 19, [], {}, "not in the model's opset, 19"),
        ("Add", 6, [X], {}, "of opset 6; export with opset 7 to 29"),
        ("Relu", 99, [], {}, "of opset 99"),
    ],
)
def test_node_invalid_for_opset_is_rejected(op_type, opset, constants, attributes, message):
    with pytest.raises(UserError, match=message):
        evaluate_model(*make_single_node_model(op_type, X, *constants, opset=opset, **attributes))


@pytest.mark.parametrize("op_type", operators.CONVERTERS)
def test_converter_takes_every_input_and_attribute_of_every_opset(op_type):
    convert = operators.CONVERTERS[op_type]
    context = {"version", "outputs"} & operators.get_parameter_names(convert)
    opsets = range(operators.MIN_OPSET, operators.MAX_OPSET + 1)
    schemas = [onnx.defs.get_schema(op_type, v) for v in opsets if onnx.defs.has(op_type, v)]
    assert schemas
    for schema in {schema.since_version: schema for schema in schemas}.values():
        accepted = {
            k: a for k, a in schema.attributes.items() if k not in operators.UNUSED_ATTRIBUTES
        }
        always_present = [k for k, a in accepted.items() if a.required or a.default_value.type]
        for count, names in ((len(schema.inputs), accepted), (schema.min_input, always_present)):
            inspect.signature(convert).bind(*range(count), **dict.fromkeys([*names, *context]))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "gates", "activations", "attributes"),
    [
        ("RNN", 1, ["LeakyRelu"], {"activation_alpha": [0.2]}),
        ("GRU", 3, ["Sigmoid", "Softsign"], {"clip": 0.7}),
        ("GRU", 3, ["Sigmoid", "Tanh"], {"linear_before_reset": 1}),
        ("LSTM", 4, ["Sigmoid", "Tanh", "Tanh"], {"clip": 0.7}),
        ("LSTM", 4, ["Sigmoid", "Tanh", "Relu"], {"input_forget": 1}),
    ],
)
def test_recurrent_layers_match_onnxruntime(direction, op_type, gates, activations, attributes):
    direction_count, hidden, is_lstm = 1 + (direction == "bidirectional"), 3, op_type == "LSTM"
    weights = [make_random_array(direction_count, gates * hidden, n) for n in (2, hidden)]
    state = [make_random_array(direction_count, 3, hidden, seed=k) for k in range(1 + is_lstm)]
    optional_inputs = [
        make_random_array(direction_count, 2 * gates * hidden),
        np.int32([4, 1, 3]),
        *state,
    ]
    optional_inputs += [make_random_array(direction_count, 3 * hidden)] * is_lstm
    attributes = {
        k: v * direction_count if isinstance(v, list) else v for k, v in attributes.items()
    }
    attributes |= {
        "direction": direction,
        "hidden_size": hidden,
        "activations": activations * direction_count,
    }
    x = make_random_array(4, 3, 2)
    assert_matches_onnxruntime(
        *make_single_node_model(
            op_type, x, *weights, *optional_inputs, outputs=2 + is_lstm, **attributes
        )
    )


def test_integer_powers_are_exact():
    base, exponent = np.array([3, -1, -1, 2, 0, 7]), np.array([39, 1001, -3, -1, 0, 1])
    assert_close(
        evaluate_model(*make_single_node_model("Pow", base, exponent)),
        [np.array([3**39, -1, -1, 0, 1, 7])],
    )


@pytest.mark.parametrize("op_type", ["Softplus", "Mish", "Elu", "Sigmoid", "HardSwish", "Sign"])
def test_activations_are_finite_for_large_inputs_and_propagate_nan(op_type):
    (y,) = evaluate_model(*make_single_node_model(op_type, F([-1e30, -100, 100, 1e30, np.nan])))
    assert np.isfinite(y[:4]).all() and np.isnan(y[4])


def test_determinant_with_pivoting_matches_numpy():
    x = np.concatenate(
        [make_random_array(2, 6, 6), np.eye(6, dtype=F)[None, ::-1], np.ones((1, 6, 6), F)]
    )
    assert_close(evaluate_model(*make_single_node_model("Det", x)), [np.linalg.det(x)])


def test_single_column_attention_mask_broadcasts_in_opset_23():
    mask = make_random_array(3, 1)
    expected = run_onnxruntime(
        *make_single_node_model("Attention", X, X, X, mask.repeat(3, 1), opset=23)
    )
    assert_close(
        evaluate_model(*make_single_node_model("Attention", X, X, X, mask, opset=23)), expected
    )

"""ONNX Runtime's fused operators and ai.onnx.ml, against ONNX Runtime or their definitions."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from tests.support.relay_like.onnx_models import evaluate_model, run_onnxruntime
from tests.support.relay_like.onnx_models import make_random_array as make_array
from tests.support.tolerance import assert_close

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
BATCH, LENGTH, PAST, HEADS, HIDDEN = 2, 5, 3, 2, 8
X = make_array(BATCH, LENGTH, HIDDEN)
GAMMA, BETA, BIAS = (make_array(HIDDEN, seed=seed) for seed in range(3))
SCALE, ZERO_POINT = np.float32(0.02), np.uint8(120)


def make_model(op_type, *operands, domain=MICROSOFT, outputs="y", opset=14, **attributes):
    """Return a model of one node, and its feeds. "-" in `outputs` is an omitted output."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
    arrays = {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name}
    results = [name.strip("-") for name in outputs]
    feeds = {"x0": arrays.pop("x0")}
    element_type = helper.np_dtype_to_tensor_dtype(feeds["x0"].dtype)
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "main",
        [helper.make_tensor_value_info("x0", element_type, feeds["x0"].shape)],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), (MICROSOFT, 1), (ML, 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def check_operator(*arguments, tolerance=1e-5, **options):
    model, feeds = make_model(*arguments, **options)
    assert_close(evaluate_model(model, feeds), run_onnxruntime(model, feeds), tolerance)


def evaluate_operator(*arguments, **options):
    return evaluate_model(*make_model(*arguments, **options))


def make_integers(*shape, low=0, high=256, dtype="uint8"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def make_mask(kind, key_count):
    keys = make_integers(BATCH, LENGTH, key_count, high=2, dtype="int32")
    keys[..., 0] = 1
    return {
        "none": None,
        "ends": np.int32([key_count, 2]),
        "no keys": np.int32([0, 3]),
        "ends and starts": np.int32([key_count, 4, 0, 0]),
        "keys": keys[:, 0],
        "queries and keys": keys,
    }[kind]


MASKS = ["none", "ends", "no keys", "ends and starts", "keys", "queries and keys"]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("past_length", [0, PAST])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(mask, past_length, unidirectional):
    past = make_array(2, BATCH, HEADS, past_length, HIDDEN // HEADS) if past_length else None
    key_count = past_length + LENGTH
    check_operator(
        *("Attention", X, make_array(HIDDEN, 3 * HIDDEN) / 3, make_array(3 * HIDDEN)),
        *(make_mask(mask, key_count), past),
        outputs="yp",
        num_heads=HEADS,
        unidirectional=unidirectional,
        tolerance=2e-3 if mask == "no keys" else 1e-5,  # Scores near -10000 round to 0.001.
    )


def test_attention_options():
    check_operator(
        *("Attention", X, make_array(HIDDEN, 20), make_array(20), np.int32([5, 4, 1, 2]), None),
        make_array(1, HEADS, LENGTH, LENGTH),
        num_heads=HEADS,
        qkv_hidden_sizes=[4, 4, 12],
        scale=0.1,
        mask_filter_value=-2.0,
    )


def test_attention_masks_that_only_other_providers_take():
    def attend(mask):
        return evaluate_operator("Attention", X, make_array(HIDDEN, 24), None, mask, num_heads=2)

    assert_close(attend(np.int32([5, 2, 0, 5, 10, 0, 5, 10])), attend(np.int32([5, 2])))
    mask = make_integers(BATCH, 1, 9, 9, high=2, dtype="int32")
    assert_close(attend(mask), attend(mask[:, 0, :LENGTH, :LENGTH]))


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "queries and keys"])
@pytest.mark.parametrize("past_length", [0, PAST])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(mask, past_length, unidirectional):
    key_count = past_length + LENGTH
    key, value = (make_array(*X.shape, seed=seed) for seed in (1, 2))
    past = [make_array(BATCH, HEADS, PAST, 4, seed=k) if past_length else None for k in (1, 2)]
    check_operator(
        *("MultiHeadAttention", X, key, value, make_array(3 * HIDDEN), make_mask(mask, key_count)),
        *(make_array(BATCH, 1, LENGTH, key_count), *past),
        outputs="ykv",
        num_heads=HEADS,
        unidirectional=unidirectional,
    )


def test_cross_attention():
    key, value = make_array(BATCH, 7, HIDDEN), make_array(BATCH, 7, 12)
    check_operator("MultiHeadAttention", X, key, value, make_array(28), num_heads=2, scale=0.3)
    key, value = (make_array(BATCH, HEADS, 7, 4, seed=seed) for seed in (1, 2))
    bias = np.concatenate([BIAS, np.zeros(16, "float32")])
    check_operator("MultiHeadAttention", X, key, value, bias, num_heads=2)


def test_multi_head_attention_with_packed_operands():
    packed = make_array(BATCH, LENGTH, HEADS, 3, 4)
    operands = [packed[:, :, :, index].reshape(X.shape) for index in range(3)]
    expected = run_onnxruntime(*make_model("MultiHeadAttention", *operands, num_heads=HEADS))
    for inputs in ([packed], [operands[0], packed[:, :, :, 1:]]):
        assert_close(evaluate_operator("MultiHeadAttention", *inputs, num_heads=HEADS), expected)


@pytest.mark.parametrize("scale", [SCALE, np.abs(make_array(24)) / 50])
def test_quantized_attention(scale):
    weight = make_integers(HIDDEN, 24, low=-60, high=60, dtype="int8")
    check_operator(
        *("QAttention", make_integers(*X.shape), weight, make_array(24), SCALE, scale),
        *(np.int32([5, 3]), ZERO_POINT, np.zeros(scale.shape, "int8")),
        num_heads=HEADS,
    )


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.int64([3]), make_integers(2, 5, high=9, dtype="int64")])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 5, 12), {}),
        ((2, 3, 5, 4), {}),
        ((2, 5, 12), {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(interleaved, positions, shape, attributes):
    operands = make_array(*shape), positions, make_array(9, 2), make_array(9, 2, seed=1)
    check_operator("RotaryEmbedding", *operands, interleaved=interleaved, **attributes)


@pytest.mark.parametrize("skip_shape", [X.shape, X.shape[1:], (1, *X.shape[1:])])
def test_skip_layer_norms(skip_shape):
    operands = X, make_array(*skip_shape, seed=1), GAMMA
    check_operator("SkipLayerNormalization", *operands)
    check_operator("SkipLayerNormalization", *operands, BETA, BIAS, epsilon=0.1, outputs="ymvs")
    check_operator("SkipSimplifiedLayerNormalization", *operands, BIAS, outputs="y-vs")


def test_float16_operator_computes_in_float32():
    operands = [x.astype("float16") for x in (X * 300, X * 200, GAMMA, BETA)]
    check_operator("SkipLayerNormalization", *operands, outputs="y--s", tolerance=1e-3)


def test_layer_norms_of_the_default_domain():
    check_operator("LayerNormalization", X, GAMMA, BETA, domain="", outputs="ymv", stash_type=1)
    check_operator("SimplifiedLayerNormalization", X, GAMMA, domain="", outputs="yv")
    check_operator("SimplifiedLayerNormalization", X, X[0], domain="", axis=1, epsilon=0.5)


@pytest.mark.parametrize("has_options", [False, True])
def test_embed_layer_norms(has_options):
    tokens, mask = (make_integers(BATCH, LENGTH, high=x, dtype="int32") for x in (9, 2))
    segments = mask[::-1] if has_options else None
    rows = [9, 7, 2 * has_options]
    tables = [make_array(count, HIDDEN) if count else None for count in rows]
    optional = [mask, np.int32([[6, 0, 1, 1, 2]])] if has_options else []
    operands = tokens, segments, *tables, GAMMA, BETA, *optional
    check_operator("EmbedLayerNormalization", *operands, outputs="yms")
    values = [make_integers(count, HIDDEN) if count else None for count in rows]
    values += [make_integers(HIDDEN), make_integers(HIDDEN)[::-1]]
    scales = [None if x is None else SCALE * np.float32(k + 1) for k, x in enumerate(values)]
    zero_points = [None if x is None else np.uint8(100 + k) for k, x in enumerate(values)]
    operands = tokens, segments, *values, mask, *scales, *zero_points
    check_operator("QEmbedLayerNormalization", *operands, outputs="ym")


def test_gelus():
    for op_type in ("Gelu", "FastGelu", "QuickGelu"):
        check_operator(op_type, X)
    check_operator("QuickGelu", X, alpha=1.0)
    for op_type in ("BiasGelu", "FastGelu"):
        check_operator(op_type, X, BIAS)


def test_operators_without_a_cpu_kernel_match_pytorch():
    functional, image = torch.nn.functional, make_array(2, 3, 4, HIDDEN)
    weight, matrix, skip = make_array(6, 2, 2, HIDDEN), make_array(HIDDEN, HIDDEN), X[:, 0]

    def to_planar(array):
        return torch.tensor(array).permute(0, 3, 1, 2)

    def normalize(array):
        y = functional.group_norm(to_planar(array), 2, torch.tensor(GAMMA), torch.tensor(BETA))
        return y.permute(0, 2, 3, 1)

    values, gates = torch.tensor(X + BIAS).chunk(2, -1)
    cases = [
        (("BiasAdd", X, BIAS, X * 2), {}, torch.tensor(3 * X + BIAS)),
        (("BiasSplitGelu", X, BIAS), {}, values * functional.gelu(gates)),
        (
            ("GemmFastGelu", X, matrix, BIAS),
            {},
            functional.gelu(torch.tensor(X @ matrix + BIAS), approximate="tanh"),
        ),
        (
            ("GroupNorm", image, GAMMA, BETA),
            {"groups": 2, "activation": 1},
            functional.silu(normalize(image)),
        ),
        (
            ("SkipGroupNorm", image, GAMMA, BETA, skip, BIAS),
            {"groups": 2, "activation": 0},
            normalize(image + skip[:, None, None] + BIAS),
        ),
        (
            ("NhwcConv", image, weight),
            {},
            functional.conv2d(to_planar(image), to_planar(weight)).permute(0, 2, 3, 1),
        ),
    ]
    for arguments, attributes, expected in cases:
        assert_close(evaluate_operator(*arguments, **attributes), [expected.numpy()], 1e-5)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Tanh", "Sigmoid")),
        ("LeakyRelu", {"alpha": 0.3}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Clip", {"min": -1.0, "max": 2.0}),
    ],
)
def test_fused_conv(activation, parameters):
    operands = make_array(1, 4, 6, 6), make_array(8, 2, 3, 3), BIAS, make_array(1, 8, 6, 6)
    attributes = {"activation_params": list(parameters.values())} if parameters else {}
    check_operator(
        "FusedConv", *operands, activation=activation, group=2, pads=[1] * 4, **attributes
    )


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, {"alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 0.3, "gamma": 0.4}),
    ],
)
def test_fused_gemm(activation, parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    operands = X[0], make_array(HIDDEN, HIDDEN), BIAS
    check_operator("FusedGemm", *operands, activation=activation, transB=1, beta=0.5, **attributes)


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(flags):
    names = ("transA", "transB", "transBatchA", "transBatchB")
    attributes = {name: flags >> bit & 1 for bit, name in enumerate(names)}
    operands = (make_array(3, 3, 3, 3, seed=seed) for seed in (0, 1))
    check_operator("FusedMatMul", *operands, alpha=0.5, **attributes)


@pytest.mark.parametrize("scale", [SCALE, np.abs(BETA)])
def test_dynamically_quantized_matmuls(scale):
    weight, zero_point = make_integers(8, 8, high=128), np.full(scale.shape, 60, "uint8")
    check_operator("DynamicQuantizeMatMul", X, weight, scale, zero_point, BIAS)
    operands = make_integers(*X.shape), weight, SCALE, scale, ZERO_POINT, zero_point, BIAS
    check_operator("MatMulIntegerToFloat", *operands)


def test_quantized_operators_with_channels_last():
    image, parameters = make_integers(1, 6, 6, 4), (SCALE, ZERO_POINT)
    weight = make_integers(3, 4, 3, 3, low=-60, high=60, dtype="int8"), SCALE / 20, np.int8(0)
    check_operator("NhwcMaxPool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    check_operator("QLinearConv", image, *parameters, *weight, *parameters, channels_last=1)
    operands = image, *parameters, SCALE * 0.77, ZERO_POINT
    check_operator("QLinearGlobalAveragePool", *operands, channels_last=1)
    check_operator("QLinearAveragePool", *operands, channels_last=1, kernel_shape=[3, 3])


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"])
@pytest.mark.parametrize(("row_count", "labels"), [(1, [3, 7]), (2, [3, 7]), (3, [5, 1, 2])])
def test_linear_models(transform, row_count, labels):
    x = np.concatenate([X[0], np.zeros((1, HIDDEN), "float32")])
    intercepts = [0.5, 0.4 if transform == "PROBIT" else 0.0, 0.3][:row_count]
    coefficients = make_array(row_count * HIDDEN) / (40 if transform == "PROBIT" else 1)
    options = {"coefficients": coefficients.tolist(), "intercepts": intercepts, "domain": ML}
    options |= {"post_transform": transform, "tolerance": 1e-3 if transform == "PROBIT" else 1e-5}
    if row_count > 1 or transform in ("NONE", "PROBIT"):
        check_operator("LinearRegressor", x, targets=row_count, **options)
    if row_count > 1 or transform in ("NONE", "LOGISTIC"):
        check_operator("LinearClassifier", x, classlabels_ints=labels, outputs="ls", **options)


def test_classifier_with_string_labels_has_usable_scores():
    model, feeds = make_model(
        *("LinearClassifier", X[0]),
        domain=ML,
        outputs="ls",
        coefficients=make_array(16).tolist(),
        intercepts=[0.0, 1.0],
        classlabels_strings=["no", "yes"],
    )
    assert_close(evaluate_model(model, feeds, outputs=["s"]), run_onnxruntime(model, feeds)[1:])
    with pytest.raises(UserError, match="output 'l': string tensors are not supported"):
        relay_like.from_onnx(model)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("shape", [(8,), (5, 8)])
def test_preprocessing(dtype, shape):
    x = (make_array(*shape) * 3).astype(dtype)
    x[1] = 0
    check_operator("Scaler", x, domain=ML, offset=BIAS.tolist(), scale=GAMMA.tolist())
    check_operator("Scaler", x, domain=ML, offset=[1.5], scale=[2.0])
    for norm in ("MAX", "L1", "L2"):
        check_operator("Normalizer", x, domain=ML, norm=norm)
    check_operator("ArrayFeatureExtractor", x, np.int64([7, 0, 3]), domain=ML)
    check_operator("FeatureVectorizer", x, x, domain=ML, inputdimensions=[3, 10])
    check_operator("OneHotEncoder", x, domain=ML, cats_int64s=[2, 0, -1])


def test_binarizer_and_imputer():
    check_operator("Binarizer", X, domain=ML, threshold=0.5)
    missing = np.where(X[0] > 0.5, np.nan, X[0])
    for values in ([9.0], BIAS.tolist()):
        check_operator(
            "Imputer", missing, domain=ML, imputed_value_floats=values, replaced_value_float=np.nan
        )
    integers = make_integers(4, 2, high=3, dtype="int64")
    check_operator(
        "Imputer", integers, domain=ML, imputed_value_int64s=[7, 8], replaced_value_int64=1
    )


def test_attention_compiles_for_a_range_of_lengths():
    weight, lengths = make_array(HIDDEN, 24), np.int32([1, 3])
    model, _ = make_model("Attention", X, weight, make_array(24), lengths, num_heads=HEADS)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    with relay_like.build(
        *relay_like.from_onnx(model, dims={"length": Dim(1, 40)})
    ).load() as loaded:
        for length in (1, 17, 40):
            feeds = {"x0": make_array(BATCH, length, HIDDEN)}
            assert_close(loaded.run(feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("arguments", "attributes", "message"),
    [
        (("BiasGelu", X), {}, r"required inputs \['bias'\]"),
        (("Gelu", X, X), {}, "has 2 inputs"),
        (("Gelu", X), {"alpha": 1.0}, r"attributes \['alpha'\] are not supported"),
        (("MultiHeadAttention", X, X, X), {}, r"required attributes \['num_heads'\]"),
        (("MultiHeadAttention", X, X, X), {"num_heads": 3}, "num_heads=3 must be a positive"),
        (("MultiHeadAttention", X, X), {"num_heads": 2}, "a query, a key and a value"),
        (("Attention", X, X[0].T), {"num_heads": 2, "do_rotary": 1}, "do_rotary=1"),
        (("Attention", X, X[0].T), {}, "num_heads"),
        (
            ("LinearRegressor", X[0]),
            {"domain": ML, "coefficients": [1.0] * 8, "post_transform": "SOFTMAX"},
            "post_transform='SOFTMAX'",
        ),
        (("FusedGemm", X[0], X[0].T), {"activation": "Cos"}, "activation='Cos'"),
        (("EmbedLayerNormalization", np.int32([[1]]), None, X[0]), {}, "at most 9 inputs"),
    ],
)
def test_invalid_nodes_are_rejected(arguments, attributes, message):
    with pytest.raises(UserError, match=message):
        evaluate_operator(*arguments, **attributes)

"""The post-training quantizer, and the 16-bit precisions."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Module, builder, const, ops, var
from relay_like.ir.expr import tag_sources
from relay_like.quantizer.ranges import ESTIMATORS, Histogram, QuantizationParams
from tests.support.relay_like.graph_helpers import (
    interpret_on_arena,
    make_feeds,
    make_values,
    make_weight,
)

N1, ZEN4 = "llvm -mcpu=neoverse-n1", "llvm -mcpu=znver4"
SHAPE = (1, 3, 12, 12)


def build_network():
    def conv(name, x, filters, window_size):
        w, bias = make_weight(filters, x.shape[1], window_size, window_size), make_weight(filters)
        return tag_sources([ops.conv(x, w, bias, pads=[(window_size // 2,) * 2] * 2)], [name])[0]

    x = var("x", SHAPE)
    y = tag_sources(
        [ops.pool("max", ops.relu(conv("stem", x, 16, 3)), (2, 2), strides=(2, 2))], ["pool"]
    )[0]
    y = tag_sources([ops.relu(ops.add(conv("block.a", y, 16, 3), y))], ["add"])[0]
    y = tag_sources([ops.mean(ops.relu(conv("block.b", y, 32, 1)), (2, 3))], ["mean"])[0]
    return Module.of([x], tag_sources([ops.matmul(y, make_weight(32, 10))], ["fc"]))


def generate_samples(count=6):
    return ({"x": make_values(SHAPE, seed)} for seed in range(count))


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def plan_module(mod, params, target, precision="fp32"):
    return builder.plan(mod, params, builder.Options.of(target, 1, ["chain"], precision))


def test_quantized_module_builds_and_approximates_float_module():
    mod, reports = build_network(), []
    quantized = relay_like.quantize(mod, {}, generate_samples(), report=reports.append)
    feeds = make_feeds(mod)
    (expected,) = relay_like.evaluate(mod, None, feeds)
    (actual,) = relay_like.build(*quantized, threads=1).load(1).run(feeds)
    assert 0 < compute_relative_error(actual, expected) < 0.02
    assert "dequantize" in str(quantized[0])
    program = plan_module(*quantized, N1)
    assert [k.outputs[0].buffer.dtype for k in program.kernels[:3]] == ["int8"] * 3
    assert compute_relative_error(interpret_on_arena(program, feeds)[0], actual) < 1e-3
    (report,) = reports
    assert [(x.name, x.type) for x in report.layers] == [
        ("stem", "float32"),
        *((name, "int8") for name in ("block.a", "block.b", "fc")),
    ]
    assert "first convolution" in report.layers[0].reason
    assert all(1e-3 < x.error < 0.02 for x in report.layers[1:])
    assert 1e-3 < report.output_errors["output_0"] < 0.02
    assert "3 of 4 layers are int8" in str(report)


def test_keep_float_and_quantize_first_select_layers():
    quantized = relay_like.quantize(
        build_network(),
        {},
        generate_samples(),
        keep_float="block.*",
        quantize_first=True,
        estimator="minmax",
    )
    kernels = plan_module(*quantized, N1).kernels
    accumulator_dtypes = [
        k.workload.accumulator_dtype for k in kernels if {"conv", "matmul"} & set(k.operators)
    ]
    assert accumulator_dtypes == ["int32", None, None, "int32"]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "empty"),
        ({"x": make_values(SHAPE)}, {}, "list of input dicts"),
        ([{"x": make_values((3,))}], {}, "sample 1 does not match"),
        (
            [{"x": make_values(SHAPE)}, {"x": make_values(SHAPE) * np.nan}],
            {},
            "sample 2 produces NaN",
        ),
        (list(generate_samples(1)), {"estimator": "best"}, "mse, percentile, minmax"),
        (list(generate_samples(1)), {"keep_float": ["block.c"]}, "block.b"),
    ],
)
def test_invalid_samples_or_options_raise_user_error(samples, options, message):
    with pytest.raises(UserError, match=message):
        relay_like.quantize(build_network(), {}, samples, **options)


def test_estimators_clip_outliers_and_keep_zero_exact():
    inliers = np.abs(make_values((1_000_000,))) + 1
    histogram = Histogram()
    for part in (inliers, np.float32([60])):
        histogram.add_values(part)

    def compute_squared_error(low, high):
        scale, zero = QuantizationParams.from_range(low, high)
        all_values = np.append(inliers, 60)
        quantized_values = np.clip(np.rint(all_values / scale) + zero, 0, 255)
        return np.square((quantized_values - zero) * scale - all_values).sum()

    assert ESTIMATORS["minmax"](histogram) == (0, 60)
    assert ESTIMATORS["percentile"](histogram)[1] == pytest.approx(
        np.quantile(inliers, 1 - 1e-5), rel=0.02
    )
    min_error = min(compute_squared_error(0, high) for high in range(6, 61, 6))
    assert compute_squared_error(*ESTIMATORS["mse"](histogram)) < 1.02 * min_error
    assert all(
        QuantizationParams.from_range(*estimator(Histogram())) == (1, 0)
        for estimator in ESTIMATORS.values()
    )


@pytest.mark.parametrize(
    ("target", "precision", "dtype", "tolerance"),
    [(N1, "fp16", "float16", 1e-3), (ZEN4, "bf16", "bfloat16", 1e-2)],
)
def test_activations_between_layers_use_reduced_precision(target, precision, dtype, tolerance):
    mod = build_network()
    program, feeds = plan_module(mod, None, target, precision), make_feeds(mod)
    assert [k.outputs[0].buffer.dtype for k in program.kernels[:4]] == [dtype] * 4
    (actual,), (expected,) = (
        interpret_on_arena(program, feeds),
        relay_like.evaluate(mod, None, feeds),
    )
    assert actual.dtype == np.float32 and 0 < compute_relative_error(actual, expected) < tolerance


def test_normalization_attention_and_out_of_range_weights_stay_float32():
    x = var("x", (4, 8))
    normalized = ops.layer_norm(x)
    y = ops.matmul(normalized, make_weight(8, 8))
    y = ops.add(ops.attention(y, y, y), normalized)
    y = ops.matmul(y, const(make_values((8, 8)) * 1e6))
    program = plan_module(Module.of([x], y), None, N1, "fp16")
    float16_operators = [
        k.operators for k in program.kernels if k.outputs[0].buffer.dtype == "float16"
    ]
    assert float16_operators == [("cast",)]
    assert [
        k.workload.accumulator_dtype
        for k in program.kernels
        if hasattr(k.workload, "accumulator_dtype")
    ] == [
        "float32",
        None,
    ]


@pytest.mark.parametrize(
    ("target", "precision", "message"),
    [
        ("llvm -mcpu=cortex-a53", "fp16", "needs an Arm core with fp16"),
        (ZEN4, "fp16", "use fp32 or bf16"),
        (N1, "bf16", "use fp32 or fp16"),
        (N1, "int8", "loopwright quantize"),
    ],
)
def test_build_rejects_precision_unsupported_by_target(target, precision, message):
    with pytest.raises(UserError, match=message):
        relay_like.build(build_network(), target=target, precision=precision)


def test_fp16_matches_reference_on_board(board):
    mod = build_network()
    library, feeds = relay_like.build(mod, None, N1, precision="fp16", threads=1), make_feeds(mod)
    assert {x["type"] for x in library.info["arithmetic"]["layers"]} == {"float16"}
    assert (
        compute_relative_error(
            board.run(library, feeds)[0], relay_like.evaluate(mod, None, feeds)[0]
        )
        < 1e-2
    )


def test_bias_correction_cancels_mean_error_with_padding_and_groups():
    x = var("x", (1, 8, 3, 4))
    y = ops.conv(x, make_weight(6, 4, 3, 2), groups=2, pads=[(2, 1), (1, 1)], dilations=(1, 2))
    mod = Module.of([x], y)
    pixels = np.random.default_rng(0).integers(255, size=x.shape).astype("float32")
    # Every input is then exactly representable, so only the weights are rounded.
    pixels.flat[0] = 255
    feeds = {"x": pixels}
    quantized = relay_like.quantize(mod, {}, [feeds], quantize_first=True, estimator="minmax")
    difference = (
        relay_like.evaluate(*quantized, feeds)[0] - relay_like.evaluate(mod, None, feeds)[0]
    )
    assert np.abs(difference.mean((0, 2, 3))).max() < 1e-3 * np.abs(difference).max()


def test_float16_residual_add_is_accurate_after_precision_conversion():
    def conv(x, seed):
        return ops.conv(x, const(make_values((8, x.shape[1], 1, 1), seed, "float16")))

    x = var("x", SHAPE, "float16")
    y = ops.relu(conv(x, 0))
    mod = Module.of([x], conv(ops.add(conv(y, 1), conv(y, 2)), 3))
    feeds = make_feeds(mod)
    expected = relay_like.evaluate(mod, None, feeds)[0].astype("float32")
    for reduced_precision in (
        (plan_module(mod, None, ZEN4, "bf16").mod, None),
        relay_like.quantize(mod, None, [feeds]),
    ):
        assert (
            0
            < compute_relative_error(relay_like.evaluate(*reduced_precision, feeds)[0], expected)
            < 0.05
        )

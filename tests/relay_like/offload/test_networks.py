"""Quantize, partition and run whole networks."""

import json
from unittest.mock import Mock

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from loopwright_runtime.vta import COUNTER_NAMES, Simulator
from relay_like import ops
from tests.support.board import ROOT
from tests.support.loopwright_runtime.vta_reference import run_reference
from tests.support.manual import extract_examples
from tests.support.relay_like.offloading import (
    TARGET,
    NetworkBuilder,
    check_offloaded_build,
    list_offloaded_kernels,
    make_residual_network,
)


@pytest.fixture(scope="module")
def residual_network():
    mod, samples = make_residual_network()
    quantized = relay_like.quantize(mod, {}, samples, target=TARGET)
    return quantized, relay_like.build(*quantized, TARGET), samples[0]


def test_residual_network_is_partitioned_with_reasons(residual_network):
    quantized, library, feeds = residual_network
    (actual,), (exact,) = (
        library.load().run(feeds),
        relay_like.evaluate(*make_residual_network()[:1], {}, feeds),
    )
    assert np.linalg.norm(actual - exact) < 0.03 * np.linalg.norm(exact)
    placement = {name: x for x in library.info["placement"] for name in x["sources"]}
    assert {placement[x]["device"] for x in ("stem", "residual", "main", "shortcut")} == {"vta"}
    assert placement["main"] is placement["shortcut"]
    assert placement["depthwise"]["device"] == "cpu"
    assert "fill under 12.5% of the 16x16 matrix unit" in placement["depthwise"]["reason"]
    assert any(x["reason"].endswith("include pool") for x in library.info["placement"])
    np.testing.assert_array_equal(relay_like.build(*quantized).load().run(feeds)[0], actual)


def test_counters_are_those_of_the_last_run(residual_network):
    _, library, feeds = residual_network
    model = library.load()
    with pytest.raises(UserError, match="call run first"):
        model.get_counters()
    model.run(feeds)
    counters = model.get_counters()
    assert tuple(counters) == COUNTER_NAMES
    assert min(counters.values()) > 0
    model.time(feeds, runs=2)
    assert model.get_counters() == counters
    assert len(model.get_accelerator_reports()) == len(list_offloaded_kernels(model)) == 5
    with pytest.raises(UserError, match="has no accelerator"):
        relay_like.build(*make_residual_network()[:1]).load().get_counters()


def test_dumped_streams_replay_on_an_independent_interpreter(residual_network, tmp_path):
    _, library, feeds = residual_network
    library.load().dump_streams(feeds, tmp_path / "runs")
    manifests = sorted((tmp_path / "runs").glob("*.json"))
    assert len(manifests) == 5
    for path in manifests:
        manifest, stream = (
            json.loads(path.read_text()),
            path.with_suffix(".stream.bin").read_bytes(),
        )
        dram, after = (
            np.fromfile(path.with_suffix(f".{x}.bin"), "u1") for x in ("before", "after")
        )
        assert dram[manifest["stream_address"] :][: len(stream)].tobytes() == stream
        assert (dram != after).any()
        run_reference(stream, dram)
        np.testing.assert_array_equal(dram, after)


def test_unet_with_pooling_upsampling_and_concatenation():
    net = NetworkBuilder((1, 3, 16, 16))
    skip = ops.relu(net.conv(net.x, 16))
    x = ops.relu(net.conv(ops.pool("max", skip, (2, 2), strides=(2, 2)), 32))
    repeats = relay_like.const(np.arange(16) // 2)
    x = ops.concat([skip, ops.take(ops.take(x, repeats, 2), repeats, 3)], 1)
    model = check_offloaded_build(*net.finish(net.conv(ops.relu(net.conv(x, 16)), 2, 1)))
    assert len(list_offloaded_kernels(model)) == 4


@pytest.mark.parametrize("shape", [(1, 100), (37, 100), (2, 5, 100)])
def test_multilayer_perceptron(shape):
    net = NetworkBuilder(shape)
    x = ops.clip(net.dense(ops.relu(net.dense(net.x, 200)), 90), 0, 1.5)
    model = check_offloaded_build(*net.finish(net.dense(x, 10)))
    assert len(list_offloaded_kernels(model)) == 3


def test_cheap_last_layer_has_a_16_bit_result():
    net = NetworkBuilder((4, 256))
    mod, samples = net.finish(
        net.dense(ops.relu(net.dense(ops.relu(net.dense(net.x, 999)), 32)), 99)
    )
    (logits,) = check_offloaded_build(mod, samples).run(samples[0])
    assert len(np.unique(logits)) > 256


def test_sum_and_relu_of_shared_results_are_offloaded():
    net = NetworkBuilder((2, 20, 33))
    a, b = net.conv(net.x, 20), net.conv(net.x, 20, 5, dilations=(2,), pads=[(4, 4)])
    model = check_offloaded_build(*net.finish(a, b, ops.relu(ops.add(a, b)), ops.relu(b)))
    assert len(list_offloaded_kernels(model)) == 4


@pytest.mark.parametrize("weight_scale", [0, 1e-7, 1e3])
def test_residual_with_extreme_scale_ratio_stays_accurate(weight_scale):
    net = NetworkBuilder((1, 16, 6, 6))
    x = ops.relu(net.conv(net.x, 16))
    check_offloaded_build(*net.finish(ops.add(ops.multiply(net.conv(x, 16), weight_scale), x)))


@pytest.mark.parametrize("magnitude", [1e10, 3e38])
def test_saturating_bias_does_not_affect_other_filters(magnitude):
    net, bias = NetworkBuilder((4, 32)), np.zeros(32, np.float32)
    bias[3], bias[4] = -magnitude, magnitude
    biased = ops.add(ops.matmul(net.x, net.make_weight(32, 32)), relay_like.const(bias))
    check_offloaded_build(*net.finish(ops.clip(biased, 0, 6)))


def test_run_time_slice_of_an_offloaded_result_stays_on_the_cpu():
    net, y = NetworkBuilder((8, 32)), relay_like.var("y", (relay_like.Dim(1, 8), 32))
    rows = ops.relu(ops.slice_axis(net.dense(net.x, 32), 0, 0, y.shape[0]))
    feeds = net.finish(net.x)[1][0] | {"y": np.ones((3, 32), np.float32)}
    check_offloaded_build(relay_like.Module.of([net.x, y], [ops.multiply(rows, y)]), [feeds])


def test_keep_float_and_report():
    reports = []
    mod, samples = make_residual_network()
    quantized = relay_like.quantize(
        mod, {}, samples, target=TARGET, keep_float="stem", report=reports.append
    )
    layers = {layer.name: layer for layer in reports[0].layers}
    assert layers["stem"].reason == "it matches keep_float"
    assert "matrix unit" in layers["depthwise"].reason
    assert 0 < layers["main"].error < 0.03
    placement = relay_like.build(*quantized, TARGET).info["placement"]
    assert placement[0]["reason"] == "the layer was not quantized for the accelerator"


def test_model_with_nothing_to_offload_is_an_error_that_says_why():
    mod, samples = make_residual_network()
    for unsuitable in (mod, {}), relay_like.quantize(mod, {}, samples):
        with pytest.raises(UserError, match=r"no layer can run .*'stem'.*Quantize the float model"):
            relay_like.build(*unsuitable, TARGET)
    with pytest.raises(UserError, match="already quantized: pass its float version"):
        relay_like.quantize(*unsuitable, samples, target=TARGET)
    net = NetworkBuilder((relay_like.Dim(1, 8), 64))
    for output, reason in (net.dense(net.x, 64), "run-time sizes"), (ops.relu(net.x), "no conv"):
        mod, samples = net.finish(output)
        with pytest.raises(UserError, match=f"no layer can run on the accelerator vta .*{reason}"):
            relay_like.quantize(mod, {}, samples, target=TARGET)


def test_exception_in_the_simulator_propagates_and_the_model_stays_usable(
    residual_network, monkeypatch
):
    _, library, feeds = residual_network
    model = library.load()
    (expected,) = model.run(feeds)
    with monkeypatch.context() as patch:
        patch.setattr(Simulator, "run_stream", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            model.run(feeds)
    np.testing.assert_array_equal(model.run(feeds)[0], expected)


def test_static_layer_of_a_dynamic_model_with_a_loop_is_offloaded():
    net = NetworkBuilder((relay_like.Dim(1, 9), 32))
    pooled = ops.reshape(ops.reduce_sum(net.dense(net.x, 32), (0,)), (1, 32))
    weight = net.make_weight(32, 32, fan_in=32)

    def run_iteration(index, carried):
        return [ops.tanh(ops.matmul(carried[0], weight))], [], None

    (final,), _ = ops.loop(run_iteration, [net.dense(pooled, 32)], trip_count=2)
    mod, samples = net.finish(final)
    quantized = relay_like.quantize(mod, {}, samples, target=TARGET)
    library = relay_like.build(*quantized, TARGET)
    expected = relay_like.evaluate(*quantized, samples[0])[0]
    np.testing.assert_allclose(library.load().run(samples[0])[0], expected, atol=1e-5)
    reasons = " ".join(x["reason"] for x in library.info["placement"])
    assert all(x in reasons for x in ("run-time sizes", "int8 products", "a branch or a loop"))


def test_manual_example_runs():
    mod, samples = make_residual_network()
    scope = {"relay_like": relay_like, "mod": mod, "params": {}, "samples": samples}
    exec("\n".join(extract_examples(ROOT / "docs/vta.md")), scope)
    assert scope["counters"]["gemm_counter"] > 0

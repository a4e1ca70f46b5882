"""Quantize models with symbolic sizes, on samples that differ in shape."""

import numpy as np
import onnx
import pytest

import relay_like
from relay_like import Dim, Module, ops, var
from tests.support.relay_like.graph_helpers import make_values, make_weight
from tests.support.relay_like.onnx_models import parse_model


def make_perceptron(row_count):
    x = var("x", (row_count, 32))
    hidden = ops.relu(ops.matmul(x, make_weight(32, 32)))
    return Module.of([x], [ops.matmul(hidden, make_weight(32, 16))])


def test_samples_of_different_lengths_calibrate_like_their_concatenation():
    rows = make_values((40, 32)) + 1
    samples = [{"x": part} for part in np.split(rows, [0, 3, 6, 31])]
    _, dynamic = relay_like.quantize(make_perceptron(Dim(0, 30)), {}, samples)
    _, static = relay_like.quantize(make_perceptron(40), {}, [{"x": rows}])
    assert dynamic.keys() == static.keys()
    for name, value in static.items():
        np.testing.assert_allclose(dynamic[name], value, atol=1e-6)


def test_a_quantized_convolution_stays_dynamic_and_reports_its_error():
    x = var("x", (Dim(1, 2), 8, Dim(3, 12), Dim(3, 12)))
    mod = Module.of([x], [ops.conv(x, make_weight(16, 8, 3, 3), pads=((1, 1), (1, 1)))])
    shapes = [(1, 8, 3, 3), (2, 8, 12, 12), (1, 8, 7, 10)]
    samples, reports = [{"x": make_values(shape)} for shape in shapes], []
    quantized = relay_like.quantize(mod, {}, samples, quantize_first=True, report=reports.append)
    with relay_like.build(*quantized, threads=1).load(1) as model:
        actual = np.concatenate([model.run(feeds)[0].ravel() for feeds in samples])
    expected = np.concatenate([relay_like.evaluate(mod, {}, x)[0].ravel() for x in samples])
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    (layer,) = reports[0].layers
    assert layer.type == "int8" and 0 < error < 0.02
    assert layer.error == pytest.approx(error, rel=0.01)


def import_with_weight(text, **options):
    """Import the ONNX graph `text`, which uses a 16x16 weight `w`."""
    proto = parse_model(text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(make_values((16, 16)) / 8, "w"))
    return relay_like.from_onnx(proto, **options)


def check_quantized_runs(imported, samples):
    """Check that the layer of `imported` becomes int8, and stays accurate over consecutive runs."""
    reports = []
    quantized = relay_like.quantize(*imported, samples, report=reports.append)
    assert [layer.type for layer in reports[0].layers] == ["int8"]
    expected_model, model = (relay_like.build(*x).load() for x in (imported, quantized))
    for feeds in samples:
        np.testing.assert_allclose(model.run(feeds)[0], expected_model.run(feeds)[0], atol=0.05)


def test_layer_that_reads_a_state_is_calibrated_on_consecutive_runs():
    text = """(float[2, 16] x, float[2, 16] h) => (y, next) {
        y = MatMul(h, w)
        sum = Add(x, y)
        next = Tanh(sum)
    }"""
    samples = [{"x": x} for x in make_values((6, 2, 16))]
    check_quantized_runs(import_with_weight(text, state={"h": "next"}), samples)


def test_layer_with_a_data_dependent_row_count_is_quantized():
    text = """(float[4, 16] x, bool[4] mask) => (y) {
        rows = Compress<axis=0>(x, mask)
        y = MatMul(rows, w)
    }"""
    values = make_values((4, 16))
    samples = [{"x": values, "mask": np.arange(4) < count} for count in (2, 2, 0, 4)]
    check_quantized_runs(import_with_weight(text), samples)

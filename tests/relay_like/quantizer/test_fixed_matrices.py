"""Fourier transforms and filter banks stay in float when a model's weights are quantized."""

import numpy as np
import pytest

import relay_like
from relay_like import ops
from relay_like.frontend.decompose.signals.fourier import compute_dft
from relay_like.ir.expr import Module, TensorType, Var, const
from relay_like.quantizer.fixed_matrices import is_signal_matrix


@pytest.mark.parametrize("length", [64, 131, 400, 1024])
@pytest.mark.parametrize("inverse", [False, True])
def test_quantize_weights_preserves_dft(length, inverse):
    shape = (3, length // 2 + 1, 2) if inverse else (3, length, 1)
    x, window = Var("x", TensorType(shape, "float32")), np.float32(np.hanning(length))
    y = compute_dft(x, length, inverse, onesided=True, window=None if inverse else const(window))
    data = np.random.default_rng(0).standard_normal(shape, "float32")
    (actual,) = relay_like.evaluate(
        *relay_like.quantize_weights(Module.of([x], [y]), {}), {"x": data}
    )
    if inverse:
        expected = length * np.fft.irfft(data @ [1, 1j], length)
        np.testing.assert_allclose(actual[..., 0], expected, atol=1e-3)
    else:
        np.testing.assert_allclose(actual @ [1, 1j], np.fft.rfft(data[..., 0] * window), atol=1e-3)


def test_quantize_weights_preserves_weak_bands_of_filter_bank():
    distances = np.arange(128)[:, None] - 4 * np.arange(32)
    filters = np.float32(np.maximum(1 - np.abs(distances) / 4, 0))
    power = np.logspace(0, -8, 128, dtype="float32")[None]
    x = Var("x", TensorType(power.shape, "float32"))
    y = ops.matmul(x, const(filters))
    (actual,) = relay_like.evaluate(
        *relay_like.quantize_weights(Module.of([x], [y]), {}, 8), {"x": power}
    )
    np.testing.assert_allclose(actual, power @ filters, rtol=1e-5)


def test_learned_matrices_are_not_signal_matrices():
    weights = np.random.default_rng(0).standard_normal((64, 64), "float32")
    pruned, normalized = weights * (abs(weights) > 2), weights / np.linalg.norm(weights, axis=0)
    for columns in (weights, abs(weights), np.sign(weights), 0 * weights, pruned, normalized):
        assert not is_signal_matrix(columns)


def test_quantize_keeps_dft_in_float():
    x, rng = Var("x", TensorType((4, 64, 1), "float32")), np.random.default_rng(0)
    spectrum = ops.reshape(compute_dft(x, 64), (4, 128))
    y = ops.matmul(spectrum, const(rng.standard_normal((128, 16), "float32")))
    reports, samples = [], [{"x": rng.standard_normal(x.shape, "float32")}]
    relay_like.quantize(Module.of([x], [y]), {}, samples, report=reports.append)
    assert [layer.type == "int8" for layer in reports[0].layers] == [False, True]

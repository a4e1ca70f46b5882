"""Fourier transforms and complex tensors, against numpy and PyTorch in float64."""

import numpy as np
import pytest
import torch

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from tests.support.relay_like.onnx_models import (
    evaluate_model,
    make_random_array,
    make_single_node_model,
)
from tests.support.tolerance import assert_close

FFT_TOLERANCE = 2e-6


def compute_expected_dft(x, length, inverse, onesided):
    signal = x.astype("float64") @ np.array([1, 1j])[: x.shape[-1]]
    if inverse and onesided:
        return np.fft.irfft(signal, length, 1)[..., None].astype(x.dtype)
    bins = (np.fft.ifft if inverse else np.fft.fft)(signal, length, 1)
    bins = bins[:, : length // 2 + 1] if onesided else bins
    return np.stack([bins.real, bins.imag], -1).astype(x.dtype)


def make_dft(x, length, inverse, onesided):
    attributes = {"inverse": inverse, "onesided": onesided}
    return make_single_node_model("DFT", x, length, 1, **attributes)


@pytest.mark.parametrize(
    ("part_count", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)]
)
def test_dft_of_any_length_matches_numpy(part_count, inverse, onesided):
    lengths = [(n, n) for n in (1, 2, 7, 64, 127, 131, 400, 2 * 127, 1331, 2 * 1009)]
    for sample_count, length in [*lengths, (5, 300), (300, 135), (140, 263)]:
        x = make_random_array(2, sample_count, part_count)
        expected = compute_expected_dft(x, length, inverse, onesided)
        actual = evaluate_model(*make_dft(x, length, inverse, onesided))
        assert_close(actual, [expected], FFT_TOLERANCE, f"length {length}")


@pytest.mark.parametrize("length", [3 * 2**15, 1009])
def test_long_dft_is_accurate_and_small(length, tmp_path):
    x = make_random_array(1, length, 2)
    model, feeds = make_dft(x, length, 0, 0)
    library = relay_like.build(*relay_like.from_onnx(model))
    library.export_library(tmp_path / "m.so")
    assert (tmp_path / "m.so").stat().st_size < 500_000
    assert_close(library.load().run(feeds), [compute_expected_dft(x, length, 0, 0)], FFT_TOLERANCE)


def test_dft_takes_a_run_time_length():
    model, _ = make_single_node_model("DFT", make_random_array(2, 5, 1), None, 1, onesided=1)
    imported = relay_like.from_onnx(model, shape={"x": (2, Dim(1, 150), 1)})
    compiled = relay_like.build(*imported).load()
    for length in (1, 2, 37, 150):
        x = make_random_array(2, length, 1)
        assert_close(compiled.run({"x": x}), [compute_expected_dft(x, length, 0, 1)], FFT_TOLERANCE)


@pytest.mark.parametrize(("length", "part_count"), [(20, 1), (20, 2), (400, 1), (263, 2)])
def test_stft_matches_numpy(length, part_count):
    x, window = make_random_array(1, 900, part_count), np.float32(np.hanning(length))
    frames = np.lib.stride_tricks.sliding_window_view(x[0], length, 0)[::70] * window
    expected = compute_expected_dft(frames.swapaxes(1, 2), length, 0, 0)
    actual = evaluate_model(*make_single_node_model("STFT", x, 70, window, onesided=0))
    assert_close(actual, [expected[None]], FFT_TOLERANCE)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("rotations", torch.polar(torch.ones(30), torch.arange(30.0)))
        self.register_buffer("window", torch.hann_window(12))

    def forward(self, x):
        results = self.function(self, x)
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]


def compute_transforms(module, x):
    fft, z = torch.fft, torch.complex(x, x.flip(0))
    return (
        *(fft.fft(x), fft.ifft(z, 70, 1, "ortho"), fft.rfft(x, 9, 0, "forward"), fft.irfft(z, 7)),
        *(fft.fft2(z), fft.irfft2(fft.rfft2(x) * 2), fft.ifftn(z), fft.hfft(z), fft.ihfft(x).imag),
        *(fft.fftshift(z), fft.fftfreq(60, 0.5) * x, fft.fftfreq(5), fft.rfftfreq(7)),
    )


def compute_short_time_transforms(module, x):
    options = {"win_length": 12, "window": module.window}
    spectra = torch.stft(x[0], 16, 5, **options, return_complex=True)
    both = torch.stft(
        x[1, 0], 16, 4, **options, normalized=True, onesided=False, return_complex=True
    )
    return (
        spectra,
        torch.istft(spectra * 1j, 16, 5, **options),
        torch.istft(spectra, 16, 5, **options, length=58),
        torch.istft(both, 16, 4, **options, normalized=True),
        torch.istft(both * 1j, 16, 4, **options, onesided=False, return_complex=True),
    )


def compute_complex_arithmetic(module, x):
    z = torch.view_as_complex(x.reshape(3, 4, 30, 2))
    w = torch.polar(x[..., :30].abs(), x[0, :, 30:])
    return (
        *(z * module.rotations, z.abs(), z.angle(), x.angle(), z.real, z.conj().imag, z.sgn()),
        *(z + w, z - 2j, 1 - z, z.add(x[..., :30], alpha=2), z / w, 2 / z, z / 3, -z * (1 + 2j)),
        *(z.exp(), z.log(), z.sqrt(), z**2, z**-1.5, z**w, z @ w.mH, z.sum(1), z.mean(), z == w),
        *(torch.cat([z, w], 1)[:, ::2], *z.split(2, 1), torch.where(z.real > 0, z, 1j), z[[2, 0]]),
        *((z * 1e30).abs(), (z * 1e-30).abs(), torch.nn.functional.pad(z, (1, 2)), z != z.conj()),
    )


@pytest.mark.parametrize(
    "function", [compute_transforms, compute_short_time_transforms, compute_complex_arithmetic]
)
def test_aten_signals_match_eager(function):
    module, x = Function(function).eval(), make_random_array(3, 4, 60)
    imported = relay_like.from_pytorch(module, (torch.from_numpy(x),))
    expected = [y.resolve_neg().numpy() for y in module(torch.from_numpy(x))]
    assert_close(relay_like.evaluate(*imported, {"x": x}), expected, 1e-5)


def test_stft_round_trip_takes_a_run_time_length():
    def filter_signal(module, x):
        spectra = torch.stft(x, 12, 4, window=module.window, return_complex=True)
        return (torch.istft(spectra * spectra.abs(), 12, 4, window=module.window),)

    module = Function(filter_signal).eval()
    shapes = {"x": {1: torch.export.Dim("length", min=16, max=500)}}
    imported = relay_like.from_pytorch(module, (torch.randn(2, 50),), dynamic_shapes=shapes)
    compiled = relay_like.build(*imported).load()
    for length in (16, 99, 500):
        x = make_random_array(2, length)
        assert_close(compiled.run({"x": x}), [module(torch.from_numpy(x))[0].numpy()], 1e-5)


def test_complex_output_names_the_fix():
    class Spectrum(torch.nn.Module):
        def forward(self, x):
            return torch.fft.fft(x)

    with pytest.raises(UserError, match="view_as_real"):
        relay_like.from_pytorch(Spectrum().eval(), (torch.ones(4),))


def test_order_statistics_match_eager():
    def compute_statistics(module, x):
        ties = x.round()
        with_nan = torch.where(x > 2, torch.nan, x)
        return (
            *(*ties.cummax(2), *ties.cummin(0), *with_nan.cummax(2), *ties.long().cummin(1)),
            *(x.median(), *x.median(2), *x.median(1, True), *with_nan.median(2), with_nan.median()),
            *(
                *with_nan.nanmedian(2),
                with_nan.nanmedian(),
                *x.kthvalue(7),
                *x.kthvalue(3, 0, True),
            ),
        )

    module, x = Function(compute_statistics).eval(), make_random_array(3, 4, 30)
    imported = relay_like.from_pytorch(module, (torch.from_numpy(x),))
    expected = [y.numpy() for y in module(torch.from_numpy(x))]
    assert_close(relay_like.evaluate(*imported, {"x": x}), expected, 0)

"""Winograd's run-time guard, against a float64 direct convolution."""

from dataclasses import replace

import numpy as np
import pytest
import skimage
from numpy.lib.stride_tricks import sliding_window_view

import schedules
import tir
from schedules import Epilogue
from schedules.algorithms.winograd.arithmetic import Arithmetic
from schedules.algorithms.winograd.stages import make_winograd_stages
from schedules.algorithms.winograd.tiling import Tiling
from schedules.algorithms.winograd.transforms import Transform
from tests.support.schedules import harness
from tests.support.schedules.harness import make_conv, make_dense_view

WORKLOADS = {
    "3x3": make_conv(make_dense_view(1, 14, 13, 16), 19),
    "3x3-stride-2": make_conv(make_dense_view(1, 23, 22, 8), 16, 3, 2),
    "5x5": make_conv(make_dense_view(1, 12, 13, 8), 8, 5),
    "7x7-stride-2": make_conv(make_dense_view(1, 26, 25, 3), 16, 7, 2),
    "3": make_conv(make_dense_view(1, 70, 32), 16),
    "11-dilated": make_conv(make_dense_view(1, 90, 12), 19, 11, dilation=2),
}
OUTLIERS = [sign * 10 ** (power / 3) for power in range(3, 22) for sign in (1, -1)] + [1e20, -3e38]


def convolve_float64(workload, image, weight):
    padded = np.pad(image[0].astype(np.float64), (*workload.pads, (0, 0)))
    axes = tuple(range(len(workload.window)))
    spans = [(n - 1) * d + 1 for n, d in zip(workload.window, workload.dilations, strict=True)]
    steps = (*workload.strides, 1, *workload.dilations)
    windows = sliding_window_view(padded, spans, axes)[*(slice(None, None, n) for n in steps)]
    return np.tensordot(windows, np.moveaxis(weight.astype(np.float64), -2, 0), len(axes) + 1)[None]


def generate_kernels(workload, memory, target):
    """Yield one compiled convolution function per Winograd transform size of `workload`."""
    ranking = schedules.rank_configurations(workload, tir.Target.parse(target), 1)
    by_span = {
        candidate.span: candidate
        for _, candidate in reversed(ranking)
        if candidate.name == "winograd"
    }
    assert by_span
    for configuration in by_span.values():
        kernel, _ = harness.build_kernel(workload, configuration, memory, target, threads=1)
        yield lambda image, kernel=kernel: kernel(image)[0]


@pytest.fixture(params=WORKLOADS.values(), ids=list(WORKLOADS))
def workload(request):
    return replace(request.param, epilogue=Epilogue())


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=x86-64"])
def test_outliers_and_zero_windows_do_not_affect_other_windows(workload, target):
    rng, memory = np.random.default_rng(0), harness.make_random_memory(workload)
    clean_image, weight = map(harness.view_memory, memory, workload.inputs, strict=True)
    weight *= np.logspace(-4, 4, weight.shape[-1], dtype=np.float32)  # Filters differ in scale.
    for convolve in generate_kernels(workload, memory, target):
        for outlier in OUTLIERS:
            image, marker = clean_image.copy(), np.zeros_like(clean_image)
            index = tuple(rng.integers(image.shape))
            image[index], marker[index] = outlier, 1
            is_outside = convolve_float64(workload, marker, np.ones_like(weight)) == 0
            expected = np.where(is_outside, convolve_float64(workload, image, weight), 0)
            error = np.abs(np.where(is_outside, convolve(image), 0) - expected)
            pixels = tuple(range(image.ndim - 1))
            assert (error.max(pixels) <= 1e-4 * np.abs(expected).max(pixels)).all(), outlier

        image = clean_image.copy()
        image[(0, slice(2, 11), slice(1, 10)) if image.ndim == 4 else (0, slice(5, 35))] = 0
        expected = convolve_float64(workload, image, weight)
        assert (expected == 0).any()
        np.testing.assert_array_equal(convolve(image) == 0, expected == 0)


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("name", ["chelsea", "coffee", "astronaut"])
def test_guard_rejects_no_tile_of_natural_images(name, lanes):
    """The image has partial tiles, and the last vector holds a single filter."""
    photograph = getattr(skimage.data, name)()[:300:3, :300:3]
    image = ((photograph / 255 - 0.45) / 0.225).astype(np.float32)[None]
    workload = replace(make_conv(make_dense_view(*image.shape), 17, 7, 2), epilogue=Epilogue())
    weight = np.random.default_rng(0).standard_normal(workload.weight.shape, np.float32)
    transform = Transform(6, 4)
    stages = make_winograd_stages(Tiling(workload, transform), Arithmetic(transform), lanes)
    feeds = dict(zip(stages.inputs, (image, weight), strict=True))
    (rejected,) = tir.evaluate([stages.fallback.guard.rejected], feeds)
    assert rejected.size and not rejected.any()

"""Integer Winograd gives the exact sums of a direct convolution, at the limits of its ranges."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import tir
from loopwright_runtime.cpu import detect_host_features
from relay_like import const, var
from relay_like.backend.analysis.integer_sums import count_sum_bits
from relay_like.ops.nn import Conv
from schedules import FusedLayers, View
from schedules.algorithms.winograd import Winograd
from schedules.machine import Machine
from tests.support.schedules.harness import (
    convert_operand_dtypes,
    make_conv,
    make_dense_view,
    make_pool,
    run_kernel,
    view_memory,
)

TARGET = "llvm -mcpu=x86-64-v3"
needs_target = pytest.mark.skipif(
    not set(tir.Target.parse(TARGET).features) <= detect_host_features(), reason="no AVX2"
)


def make_integer_conv(data, filters, *geometry, pad_value=0, sum_bits=26):
    conv = convert_operand_dtypes(make_conv(data, filters, *geometry), "uint8", "int8", pad_value)
    return replace(conv, sum_bits=sum_bits)


def list_configurations(conv, target=TARGET):
    """Return the first configuration of each span."""
    space = Winograd.space(conv, Machine(tir.Target.parse(target), 2))
    return [next(group) for _, group in itertools.groupby(space, lambda x: x.span)]


def convolve_in_float64(conv, data, weight):
    padded = np.pad(data, ((0, 0), *conv.pads, (0, 0)), constant_values=conv.pad_value)
    x, w = (torch.from_numpy(array.astype(float)) for array in (padded, weight))
    result = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), stride=conv.strides)
    return result.permute(0, 2, 3, 1).numpy()


@needs_target
@pytest.mark.parametrize(
    ("conv", "span_count"),
    [
        (make_integer_conv(make_dense_view(2, 9, 11, 38), 21, pad_value=131), 2),
        (make_integer_conv(make_dense_view(1, 8, 7, 9), 16, pad_value=255), 2),
        (make_integer_conv(make_dense_view(1, 13, 12, 10), 9, 3, 2), 2),
        (make_integer_conv(View((1, 17, 20, 3), (0, 20, 1, 340)), 10, 7, 2, pad_value=114), 1),
        (make_integer_conv(make_dense_view(1, 8, 8, 112), 8), 2),
    ],
)
def test_sums_are_exact_for_extreme_operands(conv, span_count):
    rng, configurations = np.random.default_rng(0), list_configurations(conv)
    assert len(configurations) == span_count
    data = rng.choice(np.array([0, 255], np.uint8), conv.data.size)
    weight = rng.choice(np.array([-128, 127], np.int8), conv.weight.shape)
    weight[..., 0], weight[..., 1] = -128, 127
    view_memory(data, conv.data)[0, :4, :4] = 255
    expected = convolve_in_float64(conv, view_memory(data, conv.data), weight)
    for configuration in configurations:
        actual = run_kernel(conv, configuration, [data, weight.ravel()], TARGET)
        np.testing.assert_array_equal(actual, expected)


@needs_target
def test_fused_max_pool_is_exact():
    conv = make_integer_conv(make_dense_view(2, 9, 11, 18), 13, pad_value=131)
    pool = make_pool(conv.out)
    fused = FusedLayers((conv, replace(pool, out=replace(pool.out, dtype="int32"))))
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, conv.data.shape, np.uint8)
    weight = rng.integers(-128, 128, conv.weight.shape, np.int8)
    sums = torch.from_numpy(convolve_in_float64(conv, data, weight)).permute(0, 3, 1, 2)
    expected = torch.max_pool2d(sums, 3, 2, 1).permute(0, 2, 3, 1).numpy()
    actual = run_kernel(
        fused, list_configurations(fused)[-1], [data.ravel(), weight.ravel()], TARGET
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("sum_bits", "spans"), [(26, [4, 6]), (27, [4]), (30, [4]), (31, [])])
def test_span_is_excluded_if_scaled_sums_may_overflow(sum_bits, spans):
    conv = make_integer_conv(make_dense_view(1, 8, 8, 16), 16, sum_bits=sum_bits)
    assert [x.span for x in list_configurations(conv)] == spans


def test_long_filters_and_byte_dot_products_are_excluded():
    data = make_dense_view(1, 8, 8, 16)
    assert not list_configurations(make_integer_conv(data, 16, 5))
    assert not list_configurations(make_integer_conv(data, 16), "llvm -mcpu=znver5")


@pytest.mark.parametrize(("channels", "expected"), [(114, 26), (115, 27)])
def test_sum_bits_follow_the_largest_filter(channels, expected):
    weight = np.zeros((3, 3, channels, 2), np.int8)
    weight[..., 1] = -128
    op = Conv((1, 1), (1, 1), ((0, 0), (0, 0)), True, groups=1, accumulator_dtype="int32")
    assert count_sum_bits(op(var("x", (1, 3, 3, channels), "uint8"), const(weight))) == expected

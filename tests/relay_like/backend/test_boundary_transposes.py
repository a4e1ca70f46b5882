"""Transposes around a convolution or pool are removed where channels-first is faster."""

import numpy as np
import pytest

import relay_like
from relay_like import Module, ops, var
from tests.support.relay_like.graph_helpers import (
    check_graph,
    get_kernel_names,
    make_values,
    make_weight,
)

SAME_PADDING = [(1, 1), (1, 1)]


def make_depthwise_conv(x):
    return ops.conv(x, make_weight(x.shape[1], 1, 3, 3), pads=SAME_PADDING, groups=x.shape[1])


@pytest.fixture
def x():
    return var("x", (2, 6, 20, 48))


@pytest.mark.parametrize(
    "layer", [make_depthwise_conv, lambda x: ops.conv(x, make_weight(6, 6, 1, 1))]
)
def test_memory_bound_layer_has_no_transposes(x, layer):
    y = ops.relu(ops.add(layer(x), x))
    assert get_kernel_names(check_graph([x], y)) == ["conv add max"]
    assert get_kernel_names(check_graph([x], y, disabled=["drop_transposes"])).count("copy") == 2


def test_pool_writes_into_concat_region(x):
    y = ops.concat([x, ops.pool("max", x, (3, 3), pads=SAME_PADDING)], 1)
    kernels = check_graph([x], ops.conv(y, make_weight(32, 12, 3, 3))).kernels
    (pool,) = [kernel for kernel in kernels if kernel.operators == ("pool",)]
    (conv,) = [kernel for kernel in kernels if kernel.operators == ("conv",)]
    pooled, concatenated = pool.outputs[0], conv.inputs[0]
    assert pooled.buffer is concatenated.buffer
    assert pooled.layout.strides == concatenated.layout.strides
    assert pooled.layout.offset == x.shape[1] * concatenated.layout.strides[-1]


def test_concat_of_pool_is_correct_as_graph_output(x):
    check_graph([x], ops.concat([x, ops.pool("max", x, (3, 3), pads=SAME_PADDING)], 1))


@pytest.mark.parametrize(
    "outputs",
    [
        lambda y: [y, y],
        lambda y: [y, ops.mean(y, (2, 3))],
        lambda y: [ops.transpose(y, (1, 3, 0, 2))],
        lambda y: [ops.reshape(y, (12, -1))],
        lambda y: [ops.conv(y, make_weight(5, 6, 1, 1))],
    ],
)
def test_result_with_other_consumers_is_correct(x, outputs):
    check_graph([x], outputs(make_depthwise_conv(x)))


def test_conv_with_non_constant_weights_is_correct(x):
    w = var("w", (4, 3, 3, 3))
    check_graph([x, w], ops.conv(x, w, pads=SAME_PADDING, groups=2))


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int64"])
@pytest.mark.parametrize("shape", [(37, 45), (13, 512), (512, 21)])
def test_remaining_transposes_are_exact(shape, dtype):
    x, array = var("x", shape, dtype), abs(50 * make_values(shape)).astype(dtype)
    model = relay_like.build(Module.of([x], ops.transpose(x, (1, 0)))).load()
    np.testing.assert_array_equal(model.run({"x": array})[0], array.T)

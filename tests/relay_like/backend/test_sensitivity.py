"""Winograd is excluded where its rounding matters, and the samples of a batch are independent."""

import numpy as np
import pytest
import torch

import relay_like
from relay_like import Module, const, ops, var

RANDOM = np.random.default_rng(0).standard_normal((32, 32, 3, 3), np.float32) / 17
CAUSAL_MASK = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]], np.float32)
X = var("x", (1, 32, 24, 24))


def convolve(x, weight=RANDOM):
    return ops.conv(x, const(weight), pads=[(1, 1), (1, 1)])


def get_rejections(mod, params=None):
    explanation = relay_like.explain(mod, params, "llvm -mcpu=znver3", threads=1)
    rejections = explanation.winograd_rejections
    assert all(explanation.kernels[x["kernel"]]["algorithm"] != "winograd" for x in rejections)
    return [x["reason"] for x in rejections]


@pytest.mark.parametrize(
    ("weight", "reason"),
    [
        (np.abs(RANDOM), "one sign"),
        (-np.abs(RANDOM) * np.eye(32, dtype=np.float32)[:, :, None, None], "one sign"),
        (np.rint(RANDOM * 1000), "integers"),
        (np.sign(RANDOM) / 9, "distinct magnitudes"),
        (RANDOM * CAUSAL_MASK, "tap is zero"),
        (RANDOM * np.kron(np.eye(2), np.ones((16, 16)))[:, :, None, None].astype("f"), "different"),
        (RANDOM - RANDOM[:, :, ::-1, ::-1] + np.pad([[1]], 1).astype(np.float32), "symmetric"),
    ],
)
def test_fixed_filters_exclude_winograd(weight, reason):
    (rejection,) = get_rejections(Module.of([X], [convolve(X, weight)]))
    assert reason in rejection


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda y: ops.sqrt(ops.relu(y)), "sqrt"),
        (lambda y: ops.log(ops.add(y, 1e-6)), "log"),
        (lambda y: ops.divide(X, ops.multiply(y, 2.0)), "div"),
        (lambda y: ops.floor(ops.reshape(y, (-1,))), "floor"),
        (lambda y: ops.cast(y, "int32"), "cast"),
        (lambda y: ops.where(ops.less(y, 0.5), 0.0, X), "lt"),
        (lambda y: ops.equal(y, ops.pool("max", y, (3, 3), pads=[(1, 1), (1, 1)])), "eq"),
        (ops.argsort, "argsort"),
        (
            lambda y: ops.argsort(ops.softmax(ops.conv(y, const(RANDOM[:, :, :1, :1])), 1)),
            "argsort",
        ),
    ],
)
def test_singular_consumers_exclude_winograd_for_the_nearest_convolution(function, operator):
    y = convolve(ops.relu(convolve(X)), -RANDOM)
    (rejection,) = get_rejections(Module.of([X], [function(y)]))
    assert f"reaches {operator}," in rejection


def test_a_head_keeps_winograd_if_the_preceding_layer_already_breaks_ties():
    weight = np.random.default_rng(0).standard_normal((128, 128, 3, 3), np.float32) / 34
    x = var("x", (1, 128, 24, 24))
    y = convolve(ops.relu(convolve(x, weight)), -weight)
    scores = ops.conv(y, const(weight[:3, :, :1, :1]))
    assert get_rejections(Module.of([x], [ops.argsort(scores)])) == []
    assert len(get_rejections(Module.of([x], [ops.sqrt(y)]))) == 1


def test_common_activations_and_norms_keep_winograd():
    nn = torch.nn
    layers = [
        *(nn.LeakyReLU(), nn.PReLU(32), nn.ELU(), nn.SELU(), nn.CELU(), nn.SiLU(), nn.Mish()),
        *(nn.GELU(), nn.GELU("tanh"), nn.Softplus(), nn.Hardswish(), nn.Softsign(), nn.Tanh()),
        *(nn.InstanceNorm2d(32), nn.GroupNorm(4, 32), nn.LocalResponseNorm(5), nn.Softmax(1)),
    ]
    network = nn.Sequential(*(x for y in layers for x in (nn.Conv2d(32, 32, 3, padding=1), y)))
    assert get_rejections(*relay_like.from_pytorch(network.eval(), (torch.zeros(X.shape),))) == []


def test_root_of_a_local_sum_of_squares_is_accurate_everywhere():
    weight, image = np.abs(RANDOM), np.random.default_rng(1).standard_normal(X.shape, np.float32)
    image[:, :, 6:15, 5:18] *= 1e-5
    mod = Module.of([X], [ops.sqrt(convolve(ops.multiply(X, X), weight))])
    (actual,) = relay_like.build(mod).load().run({"x": image})
    squares, filters = torch.tensor(image).double() ** 2, torch.tensor(weight).double()
    np.testing.assert_allclose(actual, torch.conv2d(squares, filters, padding=1).sqrt(), rtol=1e-5)


@pytest.mark.parametrize("shape", [(3, 256, 7, 7), (3, 128, 6, 5), (4, 512, 1, 1), (5, 512)])
def test_sample_result_is_bitwise_equal_at_any_batch_index(shape):
    rng, x = np.random.default_rng(0), var("x", shape)
    y, channel_count = x, shape[1]
    for window in (1, 3, 1):
        if len(shape) == 2:
            weight = rng.standard_normal((channel_count, channel_count), np.float32) / 16
            y = ops.matmul(ops.relu(y), const(weight))
        else:
            weight = rng.standard_normal((channel_count, channel_count, window, window), np.float32)
            y = ops.conv(ops.relu(y), const(weight / 16), pads=[(window // 2,) * 2] * 2)
    model = relay_like.build(Module.of([x], [ops.softmax(ops.multiply(y, 0.1), 1), y])).load()
    batch = rng.standard_normal(shape, np.float32)
    expected = model.run({"x": batch})
    for index in range(shape[0]):
        others = rng.standard_normal(shape, np.float32)
        others[index] = batch[0]
        for actual, reference in zip(model.run({"x": others}), expected, strict=True):
            np.testing.assert_array_equal(actual[index], reference[0])

"""ResNet-18 with pseudo-random weights, written by hand in the graph IR."""

import math

import numpy as np

from relay_like import Expr, Module, const, ops, var
from tir.ir.sizes import to_static

CLASS_COUNT = 1000


def make_resnet18(size: int = 224) -> Module:
    """Return ResNet-18 for one `size` x `size` image.

    Batch normalization is already folded into a bias and variance-preserving weights.
    """
    random = np.random.default_rng(0)

    def make_weights(deviation: float, *shape: int) -> Expr:
        return const(random.standard_normal(shape, np.float32) * np.float32(deviation))

    def count_channels(x: Expr) -> int:
        return to_static(x.shape[1], "a channel count")

    def add_conv(x: Expr, filters: int, window: int, stride: int = 1, gain: float = 2) -> Expr:
        shape = (filters, count_channels(x), window, window)
        kernel = make_weights(math.sqrt(gain / math.prod(shape[1:])), *shape)
        pads = [(window // 2, window // 2)] * 2
        return ops.conv(x, kernel, make_weights(0.1, filters), strides=(stride, stride), pads=pads)

    def add_block(x: Expr, filters: int, stride: int) -> Expr:
        residual = add_conv(ops.relu(add_conv(x, filters, 3, stride)), filters, 3, gain=0.5)
        return ops.relu(ops.add(residual, x if stride == 1 else add_conv(x, filters, 1, stride)))

    image = var("input", (1, 3, size, size))
    x = ops.relu(add_conv(image, 64, 7, stride=2))
    x = ops.pool("max", x, (3, 3), strides=(2, 2), pads=[(1, 1)] * 2)
    for filters, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        x = add_block(add_block(x, filters, stride), filters, 1)
    features, channels = ops.mean(x, (2, 3)), count_channels(x)
    scores = ops.matmul(features, make_weights(channels**-0.5, channels, CLASS_COUNT))
    return Module.of([image], ops.add(scores, make_weights(0.1, CLASS_COUNT)), ["output"])

"""Small float networks to offload, and a check of an offloaded build against the interpreter."""

import numpy as np

import relay_like
from relay_like import ops
from relay_like.ir.expr import tag_sources
from tir import sizes

TARGET = "llvm -accelerator=vta"


class NetworkBuilder:
    """Creates layers with pseudo-random weights. Each is named after its call's `name`."""

    def __init__(self, shape, seed=0):
        self.rng, self.x = np.random.default_rng(seed), relay_like.var("x", shape)

    def make_weight(self, *shape, fan_in=16):
        return relay_like.const(
            self.rng.standard_normal(shape, "float32") / np.float32(fan_in**0.5)
        )

    def conv(self, x, filters, size=3, name=None, groups=1, **options):
        window = (size,) * (x.ndim - 2) if isinstance(size, int) else size
        shape = (filters, x.shape[1] // groups, *window)
        options.setdefault("pads", [(taps // 2, taps // 2) for taps in window])
        weight = self.make_weight(*shape, fan_in=np.prod(shape[1:]))
        y = ops.conv(x, weight, self.make_weight(filters), groups=groups, **options)
        return tag_sources([y], [name or "conv"])[0]

    def dense(self, x, filters):
        weight = self.make_weight(x.shape[-1], filters, fan_in=x.shape[-1])
        return ops.add(ops.matmul(x, weight), self.make_weight(filters))

    def finish(self, *outputs):
        """Return the module with `outputs`, and three samples."""
        shape = list(map(sizes.get_typical, self.x.shape))
        samples = [{"x": self.rng.standard_normal(shape, "float32")} for _ in range(3)]
        return relay_like.Module.of([self.x], outputs), samples


def make_residual_network():
    net = NetworkBuilder((1, 3, 16, 16))
    stem = ops.relu(net.conv(net.x, 24, name="stem"))
    (x,) = tag_sources([ops.pool("max", stem, (2, 2), strides=(2, 2))], ["pool"])
    x = ops.relu(ops.add(net.conv(ops.relu(net.conv(x, 24)), 24, name="residual"), x))
    main = net.conv(x, 40, name="main", strides=(2, 2))
    x = ops.relu(ops.add(main, net.conv(x, 40, 1, "shortcut", strides=(2, 2))))
    x = net.conv(x, 40, name="depthwise", groups=40)
    return net.finish(net.dense(ops.reduce_sum(x, (2, 3)), 10))


def check_offloaded_build(mod, samples, target=TARGET, max_error=0.04, **options):
    """Quantize and run `mod`. It must match the interpreter, and be close to the float model."""
    quantized = relay_like.quantize(mod, {}, samples, target=target, **options)
    model = relay_like.build(*quantized, target).load(1)
    results = model.run(samples[0])
    expected, exact = (relay_like.evaluate(*x, samples[0]) for x in (quantized, (mod, {})))
    for actual, integer_result, float_result in zip(results, expected, exact, strict=True):
        np.testing.assert_array_equal(actual, integer_result)
        assert np.linalg.norm(actual - float_result) <= max_error * np.linalg.norm(float_result)
    return model


def list_offloaded_kernels(model):
    return [kernel for kernel in model.kernels() if kernel["workload"] == "offloaded"]

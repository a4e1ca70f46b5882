"""Pseudo-random graphs with the patterns that passes rewrite: sharing, views and odd channels."""

import math
import random

from relay_like import Dim, Module, const, ops, var
from relay_like.shapes import find_module_symbols
from tests.support.relay_like.graph_helpers import make_values, make_weight
from tir import sizes


def make_random_module(seed, step_count=14):
    """Return a module generated from `seed` by `step_count` attempts to add a random operator."""
    rng = random.Random(seed)
    shape = (
        rng.choice([1, 2]),
        rng.choice([1, 3, 4, 6]),
        rng.choice([1, 4, 5]),
        rng.choice([4, 6]),
    )
    return _GraphGenerator(rng, var("x", shape)).generate_module(step_count)


def make_random_dynamic_module(seed, step_count=14):
    """Return a module like `make_random_module`, whose input has symbolic extents."""
    rng = random.Random(seed)

    def draw_dim(name, max_size):
        return Dim(rng.choice([0, 1, 1, 2]), rng.randint(3, max_size), name=name)

    batch, height, width = draw_dim("n", 3), draw_dim("h", 9), draw_dim("w", 5)
    shape = (
        rng.choice([1, 2, batch, batch]),
        rng.choice([1, 3, 4, 6]),
        rng.choice([height, height, 2 * width + 1]),
        rng.choice([4, 6, width, 2 * width]),
    )
    return _DynamicGraphGenerator(rng, var("x", shape)).generate_module(step_count)


def draw_bindings(mod, rng):
    """Return symbol values for `mod`: all minima, all maxima, and two random choices."""
    symbols = find_module_symbols(mod)
    ends = [{x: x.min for x in symbols}, {x: x.max for x in symbols}]
    return ends + [{x: rng.randint(x.min, x.max) for x in symbols} for _ in range(2)]


class _GraphGenerator:
    def __init__(self, rng, x):
        self.rng, self.nodes = rng, [x]
        self.node_factories = [
            getattr(self, name) for name in dir(self) if name.startswith("make_")
        ]
        self.node_factories += [self.make_conv, self.make_binary, self.make_constant] * 2

    def generate_module(self, step_count):
        for _ in range(step_count):
            self.add_random_node()
        extra_outputs = [self.rng.choice(self.nodes) for _ in range(self.rng.choice([0, 0, 1, 2]))]
        return Module.of(self.nodes[:1], [self.nodes[-1], *extra_outputs])

    def add_random_node(self):
        rng = self.rng
        x = self.nodes[-1] if rng.random() < 0.8 else rng.choice(self.nodes)
        result = rng.choice(self.node_factories)(x, rng.randrange(x.ndim))
        if result is not None and sizes.get_max(result.size) < 4000 and 0 < result.ndim < 6:
            self.nodes.append(result)

    def draw_weight(self, *shape):
        return make_weight(*shape, seed=self.rng.randrange(3))

    def draw_constant(self, shape):
        return const(make_values(shape, self.rng.randrange(3)))

    def choose_node(self, is_compatible):
        return self.rng.choice([x for x in self.nodes if is_compatible(x)])

    def make_conv(self, x, axis):
        if x.ndim not in (3, 4) or not sizes.is_static(x.shape[1:2]):
            return None
        rng, channels, rank = self.rng, x.shape[1], x.ndim - 2
        groups = rng.choice([1, 1, channels, math.gcd(channels, 2)])
        filters = rng.choice([channels, channels, groups * rng.randint(1, 5)])
        window_size = rng.choice([1, 3])
        y = ops.conv(
            x,
            self.draw_weight(filters, channels // groups, *[window_size] * rank),
            rng.choice([None, self.draw_weight(filters)]),
            strides=[rng.choice([1, 1, 1, 2])] * rank,
            pads=[(window_size // 2, window_size // 2)] * rank,
            groups=groups,
        )
        return rng.choice([y, ops.relu(y)])

    def make_pool(self, x, axis):
        if x.ndim != 4 or not sizes.is_static(x.shape[1:2]):
            return None
        kind = self.rng.choice(["max", "add"])
        if axis == 0 and sizes.is_static(x.shape[2:]):
            return ops.pool(kind, x, x.shape[2:])
        return ops.pool(kind, x, (2, 2), pads=[(0, 1), (1, 0)])

    def make_dense(self, x, axis):
        if not sizes.is_static(x.shape[-1:]):
            return None

        def build_layer():
            n = self.rng.choice([x.shape[-1], 4])
            w = self.draw_weight(n, x.shape[-1])
            return ops.add(ops.matmul(x, ops.transpose(w)), self.draw_weight(n))

        return build_layer() if axis else ops.concat([build_layer(), build_layer()], -1)

    def make_attention(self, x, axis):
        if x.ndim < 2 or not sizes.is_static(x.shape[-1:]):
            return None
        k, v = (self.choose_node(lambda y: y.shape == x.shape) for _ in "kv")
        mask = self.rng.choice([None, self.draw_weight(x.shape[-2])])
        return ops.attention(ops.multiply(ops.tanh(x), 0.5), ops.tanh(k), v, mask)

    def make_unary(self, x, axis):
        gated = ops.multiply(x, ops.sigmoid(x))
        return self.rng.choice([ops.relu(x), ops.tanh(x), ops.clip(x, 0, 1), gated])

    def make_binary(self, x, axis):
        def is_compatible(y):
            pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
            return all(a == b or 1 in (a, b) for a, b in pairs)

        operands = self.rng.sample([x, self.choose_node(is_compatible)], 2)
        return self.rng.choice([ops.add, ops.subtract, ops.maximum])(*operands)

    def make_constant(self, x, axis):
        shape = self.rng.choice([(), x.shape[axis:], (x.shape[axis],) + (1,) * (x.ndim - axis - 1)])
        c = self.draw_constant(shape)
        return self.rng.choice([ops.add, ops.multiply, ops.subtract])(x, c)

    def make_transpose(self, x, axis):
        return ops.transpose(x, self.rng.sample(range(x.ndim), x.ndim))

    def make_reshape(self, x, axis):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        divisor = math.gcd(*(scale for _, scale in sizes.get_terms(x.shape[axis])))
        split = (*before, math.gcd(divisor, self.rng.choice([1, 2, 3])), -1, *after)
        existing_shape = self.choose_node(lambda y: y.size == x.size).shape
        return ops.reshape(
            x, self.rng.choice([split, existing_shape, (*before, -1), (*before, -1, *after[1:])])
        )

    def make_shuffle(self, x, axis):
        if x.ndim < 2 or x.shape[1] % 2:
            return None
        pairs = ops.reshape(x, (x.shape[0], 2, -1, *x.shape[2:]))
        return ops.reshape(ops.transpose(pairs, (0, 2, 1, *range(3, pairs.ndim))), x.shape)

    def make_slice(self, x, axis):
        half = x.shape[axis] // 2
        spans = [(half, None, 1), (None, half + 1, 1), (None, None, -1), (None, None, 2)]
        return ops.slice_axis(x, axis, *self.rng.choice(spans))

    def make_concat(self, x, axis):
        axis = self.rng.choice([axis, min(1, axis)])

        def is_compatible(y):
            axis_matches = (
                a == b or k == axis for k, (a, b) in enumerate(zip(x.shape, y.shape, strict=False))
            )
            return y.ndim == x.ndim and all(axis_matches)

        parts = [x, *(self.choose_node(is_compatible) for _ in range(self.rng.randint(1, 2)))]
        return ops.concat(self.rng.sample(parts, len(parts)), axis)

    def make_broadcast(self, x, axis):
        return ops.broadcast_to(x, [3 if extent == 1 else extent for extent in x.shape])

    def make_pad(self, x, axis):
        pads = [(self.rng.randrange(2), 1) if k >= axis else (0, 0) for k in range(x.ndim)]
        return ops.pad(x, pads, self.rng.choice([0, 0, 1]))

    def make_take(self, x, axis):
        if not (n := sizes.get_min(x.shape[axis])):
            return None
        indices = [self.rng.sample(range(n), n), [-1, 0, 0], [[0], [-1]], n - 1]
        return ops.take(x, const(self.rng.choice(indices)), axis)

    def make_reduction(self, x, axis):
        axes = range(axis, self.rng.randint(axis + 1, x.ndim))
        keepdims = self.rng.random() < 0.6
        return self.rng.choice(
            [
                ops.mean(x, axes, keepdims),
                ops.reduce_max(x, axes, keepdims),
                ops.softmax(x, axis),
                ops.layer_norm(x, axes=axes, epsilon=0.1),
                ops.cumsum(x, axis),
            ]
        )


class _DynamicGraphGenerator(_GraphGenerator):
    """Slices constants to symbolic shapes, and adds the operators that take run-time sizes."""

    def draw_weight(self, *shape):
        return self.slice_table(super().draw_weight(*map(sizes.get_max, shape)), shape)

    def draw_constant(self, shape):
        return self.slice_table(super().draw_constant(tuple(map(sizes.get_max, shape))), shape)

    def slice_table(self, table, shape):
        return ops.strided_slice(table, [0] * len(shape), shape)

    def draw_size(self):
        return self.rng.choice(sizes.find_symbols(self.nodes[0].shape)).size

    def make_symbolic_slice(self, x, axis):
        size = self.draw_size()
        start, stop = (self.rng.choice([None, None, 1, -2, size, size - 1, -size]) for _ in "ab")
        y = ops.slice_axis(x, axis, start, stop, self.rng.choice([1, 1, 2, -1]))
        return y if sizes.get_typical(y.size) else None

    def make_symbolic_pad(self, x, axis):
        pair = self.rng.choice([(0, -x.shape[axis] % 4), (self.draw_size(), 0)])
        return ops.pad(x, [pair if k == axis else (0, 0) for k in range(x.ndim)])

    def make_size_scale(self, x, axis):
        size = ops.cast(ops.size_tensor(self.draw_size() + 1), "float32")
        return self.rng.choice([ops.divide, ops.add])(x, size)

    def make_position_embedding(self, x, axis):
        extent = x.shape[axis]
        table = self.draw_constant((2 * sizes.get_max(extent) + 2, *x.shape[axis + 1 :]))
        positions = ops.arange(extent)
        choices = [ops.add(positions, 2), ops.subtract(extent, positions), ops.divide(positions, 2)]
        rows = ops.take(table, self.rng.choice([positions, *choices]))
        return ops.add(x, self.rng.choice([rows, ops.multiply(rows, 0.5)]))

    def make_causal_mask(self, x, axis):
        rows = ops.reshape(ops.arange(x.shape[axis]), (-1,) + (1,) * (x.ndim - axis - 1))
        return ops.where(ops.less_equal(ops.arange(x.shape[-1]), rows), x, 0.5)

    def make_decomposed_norm(self, x, axis):
        centered = ops.subtract(x, ops.mean(x, axis, keepdims=True))
        variance = ops.mean(ops.multiply(centered, centered), axis, keepdims=True)
        return ops.divide(centered, ops.sqrt(ops.add(variance, 0.1)))

    def make_sort(self, x, axis):
        return ops.gather_elements(x, ops.argsort(x, axis), axis)

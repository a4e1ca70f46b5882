"""Pseudo-random ONNX graphs, built from the patterns that graph passes and schedules match."""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 48)
WIDE_CHANNELS = (16, 24, 32, 40, 58, 64, 72, 96, 144)
LARGE_EXTENTS = ((14, 60), (56, 120))  # For Winograd, and for images that exceed the cache.
MAX_ELEMENTS = 1_500_000


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Graph:
    """A graph builder. Each method in `PATTERNS` adds nodes that read `x`.

    It returns their result, or None if the pattern does not apply to the shape of `x`.
    """

    def __init__(self, seed):
        self.random, self.numpy_random = random.Random(seed), np.random.default_rng(seed)
        self.choose, self.randint = self.random.choice, self.random.randint
        self.nodes, self.weights, self.values, self.feeds = [], {}, [], {}
        # Large enough for Winograd, layer fusion and multiple threads.
        self.is_large = self.draw_bool(0.2)
        self.channel_counts = WIDE_CHANNELS if self.is_large else CHANNELS

    def draw_bool(self, probability):
        return self.random.random() < probability

    def add_input(self, shape):
        name = f"input{len(self.feeds)}"
        self.feeds[name] = self.numpy_random.standard_normal(shape, np.float32)
        self.values.append(Value(name, tuple(shape)))
        return self.values[-1]

    def add_constant(self, array):
        name = f"weight{len(self.weights)}"
        self.weights[name] = array
        return Value(name, array.shape)

    def add_int_constant(self, *values):
        return self.add_constant(np.array(values, np.int64))

    def add_scalar(self, value):
        return self.add_constant(np.array(value, np.float32))

    def add_positive_constant(self, shape):
        return self.add_constant(self.numpy_random.uniform(0.5, 2, shape).astype(np.float32))

    def add_weight(self, shape, fan_in=1):
        compatible = [
            n for n, w in self.weights.items() if (w.shape, w.dtype) == (tuple(shape), "f")
        ]
        if compatible and self.draw_bool(0.5):
            return Value(self.choose(compatible), tuple(shape))
        return self.add_constant(
            self.numpy_random.normal(0, fan_in**-0.5, shape).astype(np.float32)
        )

    def add_multi_output_node(self, operator, operands, shapes, **attributes):
        results = [Value(f"v{len(self.nodes)}_{n}", tuple(s)) for n, s in enumerate(shapes)]
        inputs, outputs = ([value.name for value in values] for values in (operands, results))
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        self.values += results
        return results

    def add_node(self, operator, *operands, shape=None, **attributes):
        shape = operands[0].shape if shape is None else shape
        return self.add_multi_output_node(operator, operands, [shape], **attributes)[0]

    def add_reshape(self, x, *shape):
        return self.add_node("Reshape", x, self.add_int_constant(*shape), shape=shape)

    def add_transpose(self, x, *order):
        return self.add_node("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)

    def choose_divisor(self, extent):
        return self.choose([n for n in range(1, extent + 1) if extent % n == 0])

    def choose_axis(self, x):
        return 1 if len(x.shape) == 4 and self.draw_bool(0.6) else self.randint(0, len(x.shape) - 1)

    def choose_window(self, x, sizes=None, is_pool=False):
        """Return random window attributes for `x`, and the resulting spatial shape."""
        extents, is_typical = x.shape[2:], sizes is not None or self.draw_bool(0.5)
        if is_typical:
            sizes = sizes or [self.choose((1, 3, 3, 5))] * len(extents)
            strides, dilations = [self.choose((1, 1, 1, 2))] * len(extents), [1] * len(extents)
            pads = [size // 2 for size in sizes] * 2
        else:
            sizes, strides = ([self.randint(1, limit) for _ in extents] for limit in (4, 3))
            dilations = [1 if is_pool else self.choose((1, 1, 2, 3)) for _ in extents]
            pads = [self.randint(0, size - is_pool) for size in sizes * 2]
        axes = zip(extents, sizes, strides, dilations, pads, pads[len(extents) :], strict=False)
        shape = [
            (n + a + b - dilation * (size - 1) - 1) // s + 1 for n, size, s, dilation, a, b in axes
        ]
        if min(shape) < 1:
            return self.choose_window(x, [1] * len(extents))
        return {
            "kernel_shape": sizes,
            "strides": strides,
            "dilations": dilations,
            "pads": pads,
        }, shape

    def add_conv(self, x, size=None, groups=None, filters=None):
        if len(x.shape) < 3 or x.shape[1] > 400:
            return None
        channels = x.shape[1]
        groups = groups or self.choose((1, 1, 1, channels, self.choose_divisor(channels)))
        filters_per_group = (
            self.choose((1, 1, 2))
            if groups == channels > 1
            else self.choose(self.channel_counts) // groups
        )
        filters = filters or self.choose((channels, groups * max(filters_per_group, 1)))
        attributes, extents = self.choose_window(x, size and [size] * (len(x.shape) - 2))
        taps = (channels // groups, *attributes["kernel_shape"])
        operands = [x, self.add_weight((filters, *taps), math.prod(taps))]
        operands += [self.add_weight((filters,))] * self.draw_bool(0.6)
        shape = (x.shape[0], filters, *extents)
        y = self.add_node("Conv", *operands, shape=shape, group=groups, **attributes)
        y = self.add_batch_norm(y) if self.draw_bool(0.25) else y
        return self.add_activation(y) if self.draw_bool(0.6) else y

    def add_inverted_residual(self, x):
        if len(x.shape) != 4 or x.shape[1] > 400:
            return None
        expanded = self.add_conv(x, self.choose((1, 1, 3)), 1, self.choose(self.channel_counts))
        y = self.add_conv(
            self.add_conv(expanded, self.choose((3, 3, 5)), *[expanded.shape[1]] * 2),
            1,
            1,
            x.shape[1],
        )
        return self.add_node("Add", y, x) if y.shape == x.shape else y

    def add_transposed_conv(self, x):
        if len(x.shape) != 4 or self.is_large:
            return None
        size, stride, filters = self.randint(1, 4), self.randint(1, 3), self.choose(CHANNELS)
        pad = self.randint(0, (size - 1) // 2)
        weight = self.add_weight((x.shape[1], filters, size, size), x.shape[1] * size)
        shape = (x.shape[0], filters, *((n - 1) * stride + size - 2 * pad for n in x.shape[2:]))
        return self.add_node(
            "ConvTranspose", x, weight, shape=shape, strides=[stride] * 2, pads=[pad] * 4
        )

    def add_pool(self, x):
        if len(x.shape) < 3:
            return None
        if self.draw_bool(0.2):
            shape = (*x.shape[:2], *[1] * (len(x.shape) - 2))
            return self.add_node(
                self.choose(("GlobalAveragePool", "GlobalMaxPool")), x, shape=shape
            )
        attributes, extents = self.choose_window(x, is_pool=True)
        del attributes["dilations"]
        operator = self.choose(("MaxPool", "AveragePool"))
        if operator == "AveragePool":
            attributes["count_include_pad"] = self.randint(0, 1)
        return self.add_node(operator, x, shape=(*x.shape[:2], *extents), **attributes)

    def add_activation(self, x):
        if self.draw_bool(0.5):
            return self.add_node("Relu", x)
        if self.draw_bool(0.2):
            return self.add_node(
                "Clip", x, self.add_scalar(self.choose((0, -1))), self.add_scalar(1.5)
            )
        if self.draw_bool(0.2):
            return self.add_node("Mul", x, self.add_node("Sigmoid", x))
        names = "Sigmoid Tanh LeakyRelu HardSwish HardSigmoid Gelu Elu Erf Abs Neg Softplus"
        return self.add_node(self.choose(names.split()), x)

    def add_binary_op(self, x):
        def is_broadcastable(shape):
            pairs = zip(reversed(shape), reversed(x.shape), strict=False)
            return all(1 in (a, b) or a == b for a, b in pairs) and (
                math.prod(np.broadcast_shapes(shape, x.shape)) <= 4 * math.prod(x.shape)
            )

        shape = [self.choose((1, n)) for n in x.shape][self.randint(0, len(x.shape)) :]
        if len(x.shape) == 4 and self.draw_bool(0.5):
            shape = [x.shape[1], 1, 1]
        if self.draw_bool(0.1):
            return self.add_node("Div", x, self.add_positive_constant(shape))
        if self.draw_bool(0.5):
            y = self.choose([value for value in self.values if is_broadcastable(value.shape)])
        else:
            y = self.add_input(shape) if shape and self.draw_bool(0.2) else self.add_weight(shape)
        operator = self.choose(("Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"))
        operands = self.random.sample([x, y], 2)
        return self.add_node(operator, *operands, shape=np.broadcast_shapes(x.shape, y.shape))

    def add_concat(self, x):
        axis = self.choose_axis(x)
        compatible = [
            v
            for v in self.values
            if _replace_extent(v.shape, axis, 0) == _replace_extent(x.shape, axis, 0)
        ]
        parts = [x, *self.random.choices(compatible, k=self.randint(1, 3))]
        self.random.shuffle(parts)
        shape = _replace_extent(x.shape, axis, sum(part.shape[axis] for part in parts))
        return self.add_node("Concat", *parts, shape=shape, axis=axis)

    def add_split(self, x):
        if (size := x.shape[axis := self.choose_axis(x)]) == 1:
            return None
        first = self.choose((size // 2, self.randint(1, size - 1)))
        shapes = [_replace_extent(x.shape, axis, n) for n in (first, size - first)]
        return self.choose(
            self.add_multi_output_node(
                "Split", [x, self.add_int_constant(first, size - first)], shapes, axis=axis
            )
        )

    def add_slice(self, x):
        axis, step = self.choose_axis(x), self.choose((1, 1, 2, 3, -1, -2))
        start = self.randint(0, x.shape[axis] - 1)
        stop = self.randint(start + 1, x.shape[axis]) if step > 0 else -(10**6)
        shape = _replace_extent(x.shape, axis, len(range(x.shape[axis])[start:stop:step]))
        return self.add_node(
            "Slice", x, *map(self.add_int_constant, (start, stop, axis, step)), shape=shape
        )

    def add_gather(self, x):
        size = x.shape[axis := self.choose_axis(x)]
        indices = [self.randint(-size, size - 1) for _ in range(self.randint(1, size + 1))]
        shape = _replace_extent(x.shape, axis, len(indices))
        return self.add_node("Gather", x, self.add_int_constant(*indices), shape=shape, axis=axis)

    def add_pad(self, x):
        mode = self.choose(("constant", "constant", "edge", "reflect"))
        max_pads = [
            min(2, n - 1) * (axis >= 2 or self.draw_bool(0.2)) for axis, n in enumerate(x.shape)
        ]
        pads = [self.randint(0, n) for n in max_pads * 2]
        shape = [n + pads[axis] + pads[axis + len(max_pads)] for axis, n in enumerate(x.shape)]
        pad_value = [self.add_scalar(self.choose((0, 0, 1.5)))] * (mode == "constant")
        return self.add_node(
            "Pad", x, self.add_int_constant(*pads), *pad_value, shape=shape, mode=mode
        )

    def add_resize(self, x):
        if len(x.shape) != 4 or self.is_large:
            return None
        operands = x, Value("", ()), self.add_constant(np.array([1, 1, 2, 2], np.float32))
        shape = (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
        return self.add_node(
            "Resize", *operands, shape=shape, mode=self.choose(("nearest", "linear"))
        )

    def add_shuffle(self, x):
        if len(x.shape) != 4:
            return None
        n, channels, height, width = x.shape
        groups = self.choose_divisor(channels)
        grouped = self.add_reshape(x, n, groups, channels // groups, height, width)
        return self.add_reshape(self.add_transpose(grouped, 0, 2, 1, 3, 4), *x.shape)

    def add_shuffle_unit(self, x):
        if len(x.shape) != 4 or x.shape[1] % 2 or x.shape[1] > 400:
            return None
        half = x.shape[1] // 2
        shortcut, y = self.add_multi_output_node(
            "Split",
            [x, self.add_int_constant(half, half)],
            [_replace_extent(x.shape, 1, half)] * 2,
            axis=1,
        )
        y = self.add_conv(y, self.choose((1, 3)), self.choose((1, half)), half)
        if y.shape != shortcut.shape:
            return y
        return self.add_shuffle(self.add_node("Concat", shortcut, y, shape=x.shape, axis=1))

    def add_random_transpose(self, x):
        return self.add_transpose(x, *self.random.sample(range(len(x.shape)), len(x.shape)))

    def add_random_reshape(self, x):
        axis = self.randint(0, len(x.shape) - 1)
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if after and (len(x.shape) > 4 or self.draw_bool(0.5)):
            return self.add_reshape(x, *before, size * after[0], *after[1:])
        part = self.choose_divisor(size)
        return (
            self.add_reshape(x, *before, part, size // part, *after) if len(x.shape) < 5 else None
        )

    def add_matmul(self, x, columns=None):
        depth = x.shape[-1]
        if len(x.shape) < 2 or depth > 2000:
            return None
        if columns is None and x.shape[-2] < 100 and self.draw_bool(0.2):
            rank = len(x.shape)
            y = self.add_transpose(self.add_node("Tanh", x), *range(rank - 2), rank - 1, rank - 2)
            return self.add_node("MatMul", x, y, shape=(*x.shape[:-1], x.shape[-2]))
        columns = columns or self.choose(self.channel_counts)
        shape, bias = (*x.shape[:-1], columns), self.add_weight((columns,))
        if len(x.shape) == 2 and self.draw_bool(0.5):
            weight = self.add_weight((columns, depth), depth)
            return self.add_node(
                "Gemm", x, weight, bias, shape=shape, transB=1, alpha=0.5, beta=2.0
            )
        batch = [self.choose((1, n)) for n in x.shape[:-2]] * self.draw_bool(0.2)
        y = self.add_node(
            "MatMul", x, self.add_weight((*batch, depth, columns), depth), shape=shape
        )
        return self.add_node("Add", y, bias) if self.draw_bool(0.6) else y

    def add_attention(self, x):
        if len(x.shape) != 3 or max(x.shape) > 200:
            return None
        (n, length, _), heads, depth = x.shape, self.randint(1, 3), self.choose(CHANNELS)
        q, k, v = (
            self.add_transpose(
                self.add_reshape(self.add_matmul(x, heads * depth), n, length, heads, depth), *order
            )
            for order in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
        )
        scores = self.add_node("MatMul", q, k, shape=(n, heads, length, length))
        scores = self.add_node("Mul", scores, self.add_scalar(depth**-0.5))
        if self.draw_bool(0.5):
            mask = np.triu(np.full((length, length), self.choose((-1e4, -np.inf)), np.float32), 1)
            scores = self.add_node("Add", scores, self.add_constant(mask))
        y = self.add_node("MatMul", self.add_node("Softmax", scores), v, shape=v.shape)
        return self.add_reshape(self.add_transpose(y, 0, 2, 1, 3), n, length, heads * depth)

    def add_batch_norm(self, x):
        if len(x.shape) < 2:
            return None
        scale, bias, mean = (self.add_weight(x.shape[1:2]) for _ in range(3))
        return self.add_node(
            "BatchNormalization", x, scale, bias, mean, self.add_positive_constant(x.shape[1:2])
        )

    def add_normalization(self, x):
        """Add a normalization, with a large epsilon because the variance may be near zero."""
        axis = self.randint(0, len(x.shape) - 1)
        if self.draw_bool(0.3):
            return self.add_node(self.choose(("Softmax", "LogSoftmax")), x, axis=axis)
        if len(x.shape) > 2 and self.draw_bool(0.3):
            affine = (self.add_weight(x.shape[1:2]) for _ in range(2))
            return self.add_node("InstanceNormalization", x, *affine, epsilon=0.1)
        axis = self.choose((axis, -1))
        affine = (self.add_weight(x.shape[axis:]) for _ in range(2))
        return self.add_node("LayerNormalization", x, *affine, axis=axis, epsilon=0.1)

    def add_reduction(self, x):
        axes = self.random.sample(range(len(x.shape)), self.randint(1, min(2, len(x.shape))))
        keep = len(axes) == len(x.shape) or self.draw_bool(0.6)
        shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes]
        operator = self.choose(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"))
        return self.add_node(
            operator, x, self.add_int_constant(*axes), shape=shape, keepdims=int(keep)
        )


def _replace_extent(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :]) if axis < len(shape) else None


PATTERNS = {
    Graph.add_conv: 10,
    Graph.add_inverted_residual: 2,
    Graph.add_transposed_conv: 1,
    Graph.add_pool: 4,
    Graph.add_activation: 3,
    Graph.add_binary_op: 8,
    Graph.add_concat: 4,
    Graph.add_split: 2,
    Graph.add_slice: 2,
    Graph.add_gather: 1,
    Graph.add_pad: 2,
    Graph.add_resize: 1,
    Graph.add_shuffle: 2,
    Graph.add_shuffle_unit: 2,
    Graph.add_random_transpose: 3,
    Graph.add_random_reshape: 3,
    Graph.add_matmul: 4,
    Graph.add_attention: 3,
    Graph.add_batch_norm: 1,
    Graph.add_normalization: 3,
    Graph.add_reduction: 2,
}


def make_random_graph(seed):
    """Return the ModelProto and the input feeds generated from `seed`."""
    g = Graph(seed)
    rank = 4 if g.is_large and g.draw_bool(0.8) else g.choose((2, 3, 3, 4, 4, 4, 4, 4, 5))
    min_extent, max_extent = (
        g.choose(LARGE_EXTENTS if rank < 5 else [(8, 16)])
        if g.is_large
        else (1, 14 if rank < 5 else 6)
    )
    channels = g.choose((3, *g.channel_counts))
    x = g.add_input(
        (
            g.choose((1, 1, 2, 3)),
            channels,
            *(g.randint(min_extent, max_extent) for _ in range(rank - 2)),
        )
    )
    patterns = (
        PATTERNS | {Graph.add_conv: 40, Graph.add_inverted_residual: 15} if g.is_large else PATTERNS
    )
    remaining_count = g.randint(2, 4 if g.is_large else 8)
    while remaining_count and (not g.nodes or math.prod(x.shape) < MAX_ELEMENTS):
        (pattern,) = g.random.choices(list(patterns), list(patterns.values()))
        if result := pattern(g, g.choose(g.values) if g.draw_bool(0.2) else x):
            x, remaining_count = result, remaining_count - 1
    consumed_names = {name for node in g.nodes for name in node.input}
    results = [value for value in g.values if value.name not in g.feeds]
    outputs = [
        v for v in results if v == x or g.draw_bool(0.04 if v.name in consumed_names else 0.8)
    ]

    def make_value_info(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    graph = helper.make_graph(
        g.nodes,
        f"seed{seed}",
        [make_value_info(name, array.shape) for name, array in g.feeds.items()],
        [make_value_info(*value) for value in outputs],
        [numpy_helper.from_array(array, name) for name, array in g.weights.items()],
    )
    opset = helper.make_opsetid("", 20)
    return helper.make_model(graph, opset_imports=[opset], ir_version=9), g.feeds

"""Random kernels of several stages. Their values are small integers, so results are exact."""

import math

import numpy as np

import tir
from tests.support.tir.harness import make_small_integer_arrays
from tir.instructions import INSTRUCTIONS
from tir.ir.sizes import ceildiv, get_max, get_min, is_static

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 16, 17, 19, 33)
MAX_ELEMENTS = 700
BYTE_DOT_PRODUCT = next(dot for dot in INSTRUCTIONS if dot.required_feature is None)


class RandomKernel:
    """A random pipeline of stages, with its `inputs` and `outputs`.

    If `is_dynamic`, some axes of the first input are ranges, whose symbols are in `symbols`.
    """

    def __init__(self, rng, is_dynamic=False):
        self.rng, self.inputs, self.limits = rng, [], {}
        count, family = rng.choice([1, 2, 2, 3, 3, 4]), rng.random()
        self.dtype = rng.choice(["float32"] * 5 + ["int32", "int8", "int16", "float64"])
        if family > 0.85:
            self.dtype = rng.choice(["float16", "uint32"])
        self.stages = []
        shape = self.choose_shape(rng.choice([1, 2, 2, 2, 3]))
        for axis in rng.sample(range(len(shape)), rng.randint(1, len(shape))) if is_dynamic else ():
            minimum = min(rng.choice([0, 1, 1, 2, 5]), shape[axis])
            shape[axis] = tir.Dim(minimum, shape[axis] + 1, name=f"n{axis}")
        self.symbols = tir.find_size_symbols(shape)
        last = self.add_placeholder(shape)
        generators = (
            [self.make_stencil] * 4 + [self.make_contraction] * 3 + [self.make_window_reduction] * 2
        )
        generators += [
            self.make_remap,
            self.make_remap,
            self.make_gather,
            self.make_conditional,
            self.make_conditional,
            self.make_scan,
            self.make_scatter,
        ]
        generators += [self.make_convolution] * 2
        if family < 0.25:  # a sliding-window pipeline
            generators = [
                self.make_stencil,
                self.make_stencil,
                self.make_window_reduction,
                self.make_convolution,
            ]
        elif family < 0.5:  # a single reduction, so every scheduling step applies to it
            generators, count = (
                [self.make_contraction, self.make_window_reduction, self.make_convolution],
                1,
            )
        elif family > 0.85:  # a single reduced-precision reduction
            generators, count = [self.make_contraction, self.make_convolution], 1
        sequence = (rng.choice(generators) for _ in range(count))
        if 0.75 < family <= 0.85:  # stages that can be computed in place, and trimmed
            sequence = [self.make_stencil, self.make_elementwise, self.make_partial_sum]
        for generate_stage in sequence:
            last = generate_stage(last)
            self.stages.append(last)
        self.outputs = [last.strided(self.choose_strides(last.shape))]
        if len(self.stages) > 1 and rng.random() < 0.1:
            self.outputs.append(rng.choice(self.stages[:-1]))

    def make_input_arrays(self, bindings=None):
        """Return an array for each input, with the symbols at their values in `bindings`."""
        seed = self.rng.getrandbits(32)
        arrays = make_small_integer_arrays(tir.substitute_sizes(self.inputs, bindings or {}), seed)
        values = dict(zip(self.inputs, arrays.values(), strict=True))
        for tensor, limit in self.limits.items():
            limit, shape = tir.substitute_sizes(limit, bindings or {}), values[tensor].shape
            values[tensor] = np.random.default_rng(seed).integers(0, limit or 1, shape, "int32")
        return values

    def choose_shape(self, rank):
        while math.prod(shape := [self.rng.choice(SIZES) for _ in range(rank)]) > MAX_ELEMENTS:
            pass
        return shape

    def choose_strides(self, shape):
        if self.rng.random() < 0.7:
            return tir.compute_dense_strides(shape)
        strides, step = [0] * len(shape), self.rng.choice([1, 1, 2, 3, 5])
        for axis in self.rng.sample(range(len(shape)), len(shape)):
            strides[axis] = step * self.rng.choice([1, 1, -1])
            step = step * shape[axis] + self.rng.choice([0, 3])
        return strides

    def add_placeholder(self, shape, dtype=None, constant=0.2):
        name, strides = f"x{len(self.inputs)}", self.choose_strides(shape)
        is_constant = self.rng.random() < constant and is_static(shape)
        self.inputs.append(
            tir.placeholder(name, shape, dtype or self.dtype, strides, is_constant, finite=True)
        )
        return self.inputs[-1]

    def add_index_input(self, count, limit):
        """Add an input of `count` indices below `limit`, and return a function that reads it."""
        tensor = self.add_placeholder([count], "int32")
        self.limits[tensor] = limit
        as_index = self.rng.choice([tir.checked_index, tir.clamped_index])
        return lambda indices: as_index(tensor[indices], limit)

    def define_stage(self, shape, define_body):
        return tir.define_stage(f"s{len(self.stages)}", shape, "ijlm"[: len(shape)], define_body)

    def read_earlier_tensor(self, indices):
        """Return a read of a random earlier tensor, so that stages have multiple consumers."""
        tensor = self.rng.choice([*self.stages, self.inputs[0]])
        return tensor.padded(1)[[indices[d % len(indices)] for d in range(len(tensor.shape))]]

    def make_stencil(self, source):
        rng, valid = self.rng, self.rng.random() < 0.5
        radii = [min(rng.choice([0, 1, 2]), max(get_min(size) - 1, 0)) for size in source.shape]
        shape = [size - r * valid for size, r in zip(source.shape, radii, strict=True)]
        padded = source.padded(rng.choice([0, 0, 3]))

        def define_body(indices):
            total = self.read_earlier_tensor(indices) if rng.random() < 0.3 else 1
            for weight in range(1, rng.randint(2, 4)):
                shifted = [
                    x + rng.randint(0 if valid else -r, r)
                    for x, r in zip(indices, radii, strict=True)
                ]
                total = total + padded[shifted] * weight
            return total

        return self.define_stage(shape, define_body)

    def make_elementwise(self, source):
        return self.define_stage(source.shape, lambda indices: source[indices] * 2 + 1)

    def make_partial_sum(self, source):
        k, start = tir.axis("k", source.shape[-1]), self.rng.randint(0, 2)
        is_selected = (k >= start) & (k < source.shape[-1] - 1)
        return self.define_stage(
            [*source.shape[:-1], 3],
            lambda indices: tir.sum(tir.where(is_selected, source[*indices[:-1], k], 0), k),
        )

    def make_remap(self, source):
        rng = self.rng
        if rng.random() < 0.25:
            shape = rng.choice([[source.size], source.shape[::-1]])
            strides = tir.compute_dense_strides(shape)
            flat = lambda indices: sum(x * n for x, n in zip(indices, strides, strict=True))  # noqa: E731
            return self.define_stage(
                shape, lambda indices: source[tir.unravel_index(flat(indices), source.shape)] + 1
            )
        shape = self.choose_shape(rng.choice([1, 2, 2, 3]))

        def choose_index(indices, size):
            x, y = rng.choice(indices), rng.choice(indices)
            clamped = tir.minimum(tir.maximum(x - 1, 0), size - 1)
            candidates = [
                x,
                x * 2,
                x * 3 - 1,
                x // 2,
                x % size,
                size - 1 - x,
                x + y,
                x - y,
                clamped,
            ]
            return rng.choice([*candidates, (x + 2) // 3, tir.apply("abs", x - 2), size // 2])

        return self.define_stage(
            shape,
            lambda indices: source.padded(2)[[choose_index(indices, n) for n in source.shape]],
        )

    def sum_products(self, a, b, *axes):
        """Return the sum of `a` * `b` over `axes`. A uint32 operand packs 4 bytes."""
        if self.dtype != "uint32":
            return tir.sum(a * b, *axes)
        byte = tir.axis("byte", 4)
        return tir.cast(tir.sum(BYTE_DOT_PRODUCT.term(a, b, byte), *axes, byte), self.dtype)

    def add_epilogue(self, value, indices):
        if self.rng.random() < 0.4:
            value = value + self.read_earlier_tensor(indices)
        return tir.maximum(value, 1) if self.rng.random() < 0.3 else value

    def make_contraction(self, source):
        *rows, depth = source.shape
        if get_max(depth) > 40:
            return self.make_window_reduction(source)
        columns = self.rng.choice(
            [n for n in SIZES if n * get_max(math.prod(rows)) <= MAX_ELEMENTS] or [1]
        )
        weights, k = self.add_placeholder([depth, columns], constant=0.6), tir.axis("k", depth)

        def define_body(indices):
            return self.add_epilogue(
                self.sum_products(source[*indices[:-1], k], weights[k, indices[-1]], k), indices
            )

        return self.define_stage([*rows, columns], define_body)

    def make_convolution(self, source):
        if len(source.shape) < 2 or get_max(source.shape[-1]) > 20:
            return self.make_window_reduction(source)
        tap, k = tir.axis("r", self.rng.choice([2, 3])), tir.axis("k", source.shape[-1])
        weights = self.add_placeholder(
            [3, source.shape[-1], self.rng.choice(SIZES[:9])], constant=0.6
        )

        def define_body(indices):
            pixel = source.padded(0)[indices[0] + tap - 1, *indices[1:-1], k]
            return self.add_epilogue(
                self.sum_products(pixel, weights[tap, k, indices[-1]], tap, k), indices
            )

        return self.define_stage([*source.shape[:-1], weights.shape[-1]], define_body)

    def make_window_reduction(self, source):
        rng, stride = self.rng, self.rng.choice([1, 1, 2])
        taps = [tir.axis(f"r{d}", rng.choice([1, 2, 3, 5])) for d in range(len(source.shape))][:2]
        kind, pad = rng.choice(["add", "add", "max", "min"]), rng.randint(0, 1)

        def define_body(indices):
            shifted = [x * stride + r - pad for x, r in zip(indices, taps, strict=False)]
            term = source.padded(0)[*shifted, *indices[2:]]
            return self.add_epilogue(tir.reduce(kind, term, *taps), indices)

        return self.define_stage(
            [ceildiv(n, stride) for n in source.shape[:2]] + [*source.shape[2:]], define_body
        )

    def make_gather(self, source):
        axis, shape = self.rng.randrange(len(source.shape)), list(source.shape)
        if get_min(shape[axis]) == 0:  # No index would be valid.
            return self.make_stencil(source)
        shape[axis] = self.rng.choice(SIZES[:8])
        read_index = self.add_index_input(shape[axis], source.shape[axis])
        return self.define_stage(
            shape,
            lambda indices: source[
                *indices[:axis], read_index(indices[axis]), *indices[axis + 1 :]
            ],
        )

    def make_conditional(self, source):
        """Add two stages that use one condition expression, with a different meaning in each."""
        flags = self.add_placeholder(source.shape[:1])
        predicates = [lambda i: flags[i] > 0, lambda i: i < 3, lambda i: flags.padded(0)[0] < 1]
        predicate = self.rng.choice(predicates)
        conditional_stage = self.define_stage(
            source.shape, lambda indices: tir.where(predicate(indices[0]), source[indices], 5) * 2
        )
        self.stages.append(conditional_stage)
        flip, has_reduction = self.rng.random() < 0.5, self.rng.random() < 0.4

        def define_body(indices):
            row = source.shape[0] - 1 - indices[0] if flip else indices[0]
            tap = tir.axis("r", 3)
            selected = conditional_stage.padded(0)[row + tap * int(has_reduction), *indices[1:]]
            value = tir.where(predicate(indices[0]), selected, self.read_earlier_tensor(indices))
            return tir.sum(value, tap) if has_reduction else value

        return self.define_stage(source.shape, define_body)

    def make_scan(self, source):
        rng, start = (
            self.rng,
            self.rng.choice([self.make_stencil, self.make_window_reduction])(source),
        )
        axes = [tir.axis(f"u{d}", size) for d, size in enumerate(start.shape)]
        before = [x - rng.choice([0, 0, 1, 1, -1, 4]) for x in axes]
        value = tir.maximum(start.padded(0)[before] - 1, start[axes])
        if rng.random() < 0.3:
            return start.update(axes, [*axes[:-1], axes[-1] - 2], value, where=axes[-1] >= 2)
        value += self.read_earlier_tensor(axes) if rng.random() < 0.3 else 0
        return start.update(
            axes, axes, value, rng.choice([None, source[axes] > 0, start[axes] < 4])
        )

    def make_scatter(self, source):
        size = self.rng.choice(SIZES[:8])
        start = self.define_stage(
            [size, *source.shape[1:]], lambda indices: tir.const(1, self.dtype)
        )
        axes = [tir.axis(f"u{d}", n) for d, n in enumerate(source.shape)]
        indices = [self.add_index_input(source.shape[0], size)(axes[0]), *axes[1:]]
        return start.update(
            axes, indices, source[axes] + (start[indices] if self.rng.random() < 0.6 else 0)
        )

"""Compiled sorting and selection against Python's stable sort, for each method, dtype and size."""

import numpy as np
import pytest

import relay_like
from relay_like import Dim, Module, ops
from tir import sizes


def make_values(shape, dtype):
    """Return values with many ties, both extremes and, for floats, NaN and both zeros."""
    generator = np.random.default_rng(0)
    if dtype == "bool":
        return generator.random(shape) < 0.5
    if np.dtype(dtype).kind == "f":
        special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], dtype)
        usual = (generator.integers(-50, 50, shape) + generator.random(shape) * 1e-9).astype(dtype)
    else:
        limits = np.iinfo(dtype)
        special = np.array([limits.min, limits.max, limits.max - 1, 0], dtype)
        usual = generator.integers(limits.min, limits.max, shape, dtype)
    is_special = generator.random(shape) < 8 / max(*shape, 32)
    return np.where(is_special, generator.choice(special, shape), usual)


def compute_expected(values, axis, descending, count):
    """Sort each row in Python, whose sort keeps the order of ties in both directions."""

    def sort_row(row):
        keys = [(value != value, 0 if value != value else value) for value in row.tolist()]
        return np.int64(sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)[:count])

    return np.apply_along_axis(sort_row, axis, values)


@pytest.mark.parametrize(
    ("shape", "axis", "count", "dtype", "descending"),
    [
        ((1, 20_003), 1, 100, "float32", True),
        ((3, 5000), 1, 5000, "float32", False),
        ((2, 67, 21), 1, 3, "float32", True),
        ((40, 50), 1, 50, "float32", True),
        ((700, 9), 0, 20, "float16", False),
        ((2, 1), 1, 1, "float32", True),
        ((2, 900), 1, 900, "bool", True),
        ((2, 900), 1, 5, "int8", False),
        ((2, 1024), 1, 300, "uint32", True),
        ((2, 300), 1, 40, "float64", True),
        ((700,), 0, 700, "int64", False),
    ],
)
def test_argsort_matches_stable_sort(shape, axis, count, dtype, descending):
    values, x = make_values(shape, dtype), relay_like.var("x", shape, dtype)
    module = Module.of([x], ops.argsort(x, axis, descending, count))
    model = relay_like.build(module).load()
    for array in (values, np.sort(values, axis), np.zeros_like(values)):
        expected = compute_expected(array, axis, descending, count)
        np.testing.assert_array_equal(model.run({"x": array})[0], expected)
        np.testing.assert_array_equal(relay_like.evaluate(module, {}, {"x": array})[0], expected)


@pytest.mark.parametrize(
    ("max_length", "max_count", "dtype"),
    [(50_000, 50_000, "float32"), (50_000, 5, "float32"), (40, 40, "int64")],
)
def test_argsort_takes_run_time_length_and_count(max_length, max_count, dtype):
    length, count = Dim(0, max_length, typical=max_length // 2), Dim(0, max_count)
    x, k = relay_like.var("x", (2, length), dtype), relay_like.var("k", (count,))
    top = ops.argsort(x, 1, True, sizes.minimum(count, length))
    model = relay_like.build(Module.of([x, k], [top, ops.argsort(x, 1)]), {}).load()
    for n in (0, 1, 2, 37, max_length // 3, max_length):
        values = make_values((2, n), dtype)
        for m in (0, 1, 4, max_count // 7, max_count):
            selected, order = model.run({"x": values, "k": np.zeros(m, "float32")})
            np.testing.assert_array_equal(selected, compute_expected(values, 1, True, min(m, n)))
        np.testing.assert_array_equal(order, compute_expected(values, 1, False, n))

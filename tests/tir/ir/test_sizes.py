"""Symbolic sizes, against Python's integers."""

import itertools
import operator
import pickle
import random

import pytest

from loopwright_runtime import UserError
from tir.ir import sizes
from tir.ir.sizes import Dim, UndecidableError

BATCH, HEIGHT, WIDTH = Dim(1, 8, name="n"), Dim(32, 640, name="h"), Dim(32, 640, name="w")
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
]


def make_random_size(rng, dims, depth):
    """Return a random size, and a function that computes it from the values of `dims`."""
    if depth == 0:
        index, constant = rng.randrange(len(dims)), rng.randint(-5, 9)
        if rng.random() < 0.3:
            return constant, lambda values: constant
        return dims[index], lambda values: values[index]
    left, compute_left = make_random_size(rng, dims, depth - 1)
    if rng.random() < 0.5:
        divisor, divide = rng.choice([2, 3, 4, -2]), rng.choice([operator.floordiv, operator.mod])
        return divide(left, divisor), lambda values: divide(compute_left(values), divisor)
    right, compute_right = make_random_size(rng, dims, rng.randrange(depth))
    symbolic, concrete = rng.choice(OPERATIONS)
    return symbolic(left, right), lambda xs: concrete(compute_left(xs), compute_right(xs))


@pytest.mark.parametrize("seed", range(8))
def test_random_expressions_have_the_right_values_and_bounds(seed):
    rng, dims = random.Random(seed), [Dim(0, 4, name="a"), Dim(3, 60, name="b")]
    points = list(itertools.product(range(5), range(3, 61)))
    for _ in range(40):
        size, compute = make_random_size(rng, dims, 4)
        expected = [compute(point) for point in points]
        assert sizes.get_min(size) <= min(expected) and max(expected) <= sizes.get_max(size)
        assert pickle.loads(pickle.dumps(size)) == size
        for point in rng.sample(points, 5):
            bindings = {dim.symbol: value for dim, value in zip(dims, point, strict=True)}
            assert sizes.substitute_symbols(size, bindings) == compute(point)
            assert eval(repr(size), dict(zip("ab", point, strict=True))) == compute(point)


def test_strided_window_sizes_share_a_normal_form():
    pointwise, padded = (HEIGHT - 1) // 2 + 1, (HEIGHT + 2 - 3) // 2 + 1
    assert pointwise == padded == sizes.ceildiv(HEIGHT, 2)
    assert sizes.ceildiv(pointwise, 2) == sizes.ceildiv(HEIGHT, 4)
    assert 16 * BATCH // 4 // 2 * 8 == 16 * BATCH


def test_polynomials_divide_exactly():
    rows = BATCH * (HEIGHT // 2 + 1) * (WIDTH - 2)
    assert rows * 6 // ((WIDTH - 2) * 3) == 2 * BATCH * (HEIGHT // 2 + 1)
    assert sizes.divide_exactly(rows, WIDTH) is None


def test_comparisons_are_proven_or_raise():
    samples = Dim(400, 10**9)
    assert (samples - 400) // 160 * 160 + 399 < samples
    assert BATCH * HEIGHT * WIDTH >= (HEIGHT // 2) * (WIDTH // 2) * 4
    assert sizes.minimum(HEIGHT, 640) == HEIGHT
    with pytest.raises(UndecidableError, match=r"h in 32\.\.640, w in 32\.\.640"):
        assert HEIGHT < WIDTH
    with pytest.raises(TypeError):
        range(HEIGHT)


def test_anonymous_dimensions_are_distinct_symbols():
    assert Dim(1, 8) != Dim(1, 8)
    assert Dim(1, 8, name="n") == BATCH
    assert sizes.get_typical(Dim(1, 512, typical=64) * 2) == 128


@pytest.mark.parametrize("arguments", [(-1, 4), (5, 4), (0, 0), (1, 4, 5), (1.5, 4), (1, 2**31)])
def test_invalid_range_is_rejected(arguments):
    with pytest.raises(UserError, match="0 <= min <= typical <= max"):
        Dim(*arguments)

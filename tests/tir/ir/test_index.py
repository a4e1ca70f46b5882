"""Index arithmetic and intervals, against Python's ints."""

import itertools
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tir
from loopwright_runtime import UserError
from tir.ir import index
from tir.lowering.intervals import Interval, compute_interval

EXTENTS = (7, 4, 3)
VARIABLES = [index.make_variable(name, extent) for name, extent in zip("xyz", EXTENTS, strict=True)]
DOMAIN = list(itertools.product(*map(range, EXTENTS)))
# Each operation has an implementation for expressions and a reference for ints.
BINARY_OPS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "min": (tir.minimum, min),
    "max": (tir.maximum, max),
    "distance": (lambda a, b: tir.apply("abs", a - b), lambda a, b: abs(a - b)),
    "where": (lambda a, b: tir.where(a <= b, a + 1, b), lambda a, b: a + 1 if a <= b else b),
    "equal": (lambda a, b: tir.where(tir.equal(a, b), 3, a), lambda a, b: 3 if a == b else a),
}
OPS_WITH_CONSTANT = {
    "scale": lambda a, n: a * n,
    "shift": lambda a, n: a - n,
    "//": operator.floordiv,
    "%": operator.mod,
    "recombine": lambda a, n: a // n * n * 2 + a % n * 2,
    "digits": lambda a, n: a // n % 2 * n + a % n,
}
trees = st.recursive(
    st.sampled_from("xyz") | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", *BINARY_OPS]), inner, inner)
        | st.tuples(
            st.sampled_from(list(OPS_WITH_CONSTANT)), inner, st.sampled_from([1, 2, 3, 4, 6, 12])
        )
    ),
    max_leaves=8,
)


def evaluate_tree(tree, values):
    """Evaluate `tree` with `values` for x, y and z, which are all expressions or all ints."""
    is_symbolic = isinstance(values[0], tir.Expr)
    if isinstance(tree, str):
        return values["xyz".index(tree)]
    if isinstance(tree, int):
        return index.const(tree) if is_symbolic else tree
    op, a, b = tree
    if op in OPS_WITH_CONSTANT:
        return OPS_WITH_CONSTANT[op](evaluate_tree(a, values), b)
    return BINARY_OPS[op][not is_symbolic](evaluate_tree(a, values), evaluate_tree(b, values))


def evaluate_at(expr, coordinates):
    """Return the value of `expr` with `coordinates` substituted for VARIABLES."""
    return tir.substitute_variables(
        expr, dict(zip(VARIABLES, map(index.const, coordinates), strict=True))
    ).value


@settings(max_examples=200)
@given(trees)
def test_simplification_preserves_index_value_and_bounds(tree):
    expr = evaluate_tree(tree, VARIABLES)
    for coordinates in DOMAIN:
        assert (
            expr.lo <= evaluate_tree(tree, coordinates) == evaluate_at(expr, coordinates) <= expr.hi
        )
    assert pickle.loads(pickle.dumps(expr)) is expr


@given(trees, st.integers(0, 3), st.integers(1, 4))
def test_interval_contains_every_value(tree, start, count):
    """x ranges over a window that starts at min(y, start), and z over its full extent."""
    x, y, z = VARIABLES
    lo = index.minimum(y, start)
    ranges = {x: Interval(lo, lo + count - 1, count), z: Interval.from_extent(index.const(3))}
    interval = compute_interval(evaluate_tree(tree, VARIABLES), ranges)
    for fixed in range(EXTENTS[1]):
        first = min(fixed, start)
        domain = itertools.product(range(first, first + count), [fixed], range(3))
        values = [evaluate_tree(tree, coordinates) for coordinates in domain]
        lower_bound, upper_bound = (
            evaluate_at(end, (0, fixed, 0)) for end in (interval.lo, interval.hi)
        )
        assert (
            lower_bound <= min(values) <= max(values) <= upper_bound < lower_bound + interval.width
        )


@given(trees, trees, st.integers(1, 5), st.integers(1, 5))
def test_union_and_intersection_have_exact_bounds_within_width(first, second, m, n):
    a, b = (
        Interval(lo, lo + width - 1, width)
        for lo, width in (
            (evaluate_tree(first, VARIABLES), m),
            (evaluate_tree(second, VARIABLES), n),
        )
    )
    union, intersection = a.union(b), a.intersection(b)
    for coordinates in DOMAIN[::5]:
        x, y = evaluate_tree(first, coordinates), evaluate_tree(second, coordinates)
        for interval, lo, hi in (
            (union, min(x, y), max(x + m, y + n) - 1),
            (intersection, max(x, y), min(x + m, y + n) - 1),
        ):
            assert (
                evaluate_at(interval.lo, coordinates),
                evaluate_at(interval.hi, coordinates),
            ) == (lo, hi)
            assert hi - lo < interval.width


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_dense_offset_of_unraveled_index_simplifies_to_index(shape):
    strides = tir.compute_dense_strides(shape)
    flat = index.make_variable("flat", shape[0] * strides[0])
    assert index.compute_offset(tir.unravel_index(flat, shape), strides) is flat + 0


@pytest.mark.parametrize("divisor", [0, -2, 1.5, VARIABLES[1]])
def test_index_division_rejects_invalid_divisor(divisor):
    with pytest.raises(UserError, match="positive Python int"):
        VARIABLES[0] // divisor

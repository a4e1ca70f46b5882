"""`==` and `!=` build comparisons, as `<` does."""

import numpy as np
import pytest

import tir
from loopwright_runtime import UserError

X = tir.placeholder("x", (3, 3))
DATA = np.float32([[1, 2, 3], [4, 5, np.nan], [7, 8, 9]])


@pytest.mark.parametrize(
    ("condition", "expected_mask"),
    [
        (lambda i, j: i == j, np.eye(3, dtype=bool)),
        (lambda i, j: (i < 2) & (i != j), ~np.eye(3, dtype=bool) & [[True], [True], [False]]),
        (lambda i, j: 1 == j, np.arange(3) == 1),  # noqa: SIM300
        (lambda i, j: X[i, j] != 5, DATA != 5),
        (lambda i, j: X[i, j] == X[i, j], ~np.isnan(DATA)),
    ],
)
def test_equality_operators_compare_values(condition, expected_mask):
    y = tir.compute("y", X.shape, lambda i, j: tir.where(condition(i, j), X[i, j], 0))
    (actual,) = tir.build(tir.schedule([X], [y]))(DATA)
    np.testing.assert_array_equal(actual, np.where(expected_mask, DATA, 0))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (lambda i, j: X[i, j] if i == j else -X[i, j], "no truth value"),
        (lambda i, j: X[i, j] if i in (0, 2) else -X[i, j], "no truth value"),
        (lambda i, j: X[i, j] * (i == j), "tir.cast"),
        (lambda i, j: tir.where(X[i, j] == X, 1.0, 0.0), "read a tensor's element"),
    ],
)
def test_misused_comparison_raises_user_error(definition, message):
    with pytest.raises(UserError, match=message):
        tir.compute("y", X.shape, definition)


def test_expressions_are_dictionary_keys_by_structure():
    indices = {X[0, column] + 1: column for column in range(3)}
    assert [indices.get(X[0, 2] + addend) for addend in (1, 2)] == [2, None]


def test_python_bool_with_numeric_operand_is_rejected():
    x, flag = tir.placeholder("x", (3,)), tir.placeholder("flag", ())
    for define in (lambda i: x[i] * (flag == 0), lambda i: x[i] * (i in {0, 1})):
        with pytest.raises(UserError, match="Python bool"):
            tir.compute("y", (3,), define)

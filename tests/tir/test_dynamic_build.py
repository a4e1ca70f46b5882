"""`tir.build` for kernels with dynamic dimensions, against numpy."""

import numpy as np
import pytest

import tir
from loopwright_runtime import UserError

ROWS, COLUMNS = tir.Dim(0, 40), tir.Dim(1, 70, name="columns")
SHAPES = [(0, 1), (0, 70), (1, 1), (2, 3), (13, 17), (40, 70)]
RNG = np.random.default_rng(0)


def make_values(*shape):
    return RNG.integers(-9, 9, shape).astype(np.float32)


def test_matmul_with_constant_weights():
    a = tir.placeholder("a", (ROWS, 5), "float32")
    b = tir.placeholder("b", (5, 6), "float32", strides=(-1, 5), constant=True)
    k = tir.axis("k", 5)
    c = tir.compute("c", (ROWS, 6), lambda i, j: tir.sum(a[i, k] * b[k, j], k))
    weights = make_values(5, 6)
    kernel = tir.build(tir.schedule([a, b], [c]), constants={b: weights})
    for row_count in (0, 1, 7, 40):
        x = make_values(row_count, 5)
        np.testing.assert_array_equal(kernel(x)[0], x @ weights, strict=True)
    with pytest.raises(UserError, match=r"input 'a' has size 41, .* a_axis0 in 0\.\.40"):
        kernel(make_values(41, 5))
    for invalid in (make_values(4, 6), make_values(5), np.zeros((4, 5))):
        with pytest.raises(UserError, match="the array for a is"):
            kernel(invalid)


@pytest.mark.parametrize(
    ("input_strides", "output_strides"),
    [
        (None, None),
        ((1, ROWS), None),
        (None, (100, 1)),
        ((-2 * COLUMNS, 2), (-1, -ROWS)),
        ((0, 1), (1, ROWS)),
    ],
)
def test_strided_inputs_and_outputs(input_strides, output_strides):
    a = tir.placeholder("a", (ROWS, COLUMNS), "float32", strides=input_strides)
    b = tir.placeholder("b", (COLUMNS,), "float32")
    c = tir.compute("c", (ROWS, (COLUMNS + 1) // 2), lambda i, j: a[i, 2 * j] + b[j])
    kernel = tir.build(tir.schedule([a, b], [c.strided(output_strides) if output_strides else c]))
    for shape in SHAPES:
        x, y = make_values(*shape), make_values(shape[1])
        if input_strides == (0, 1):
            x[...] = x[:1]
        expected = x[:, ::2] + y[: (shape[1] + 1) // 2]
        np.testing.assert_array_equal(kernel(x, y)[0], expected, strict=True)
    with pytest.raises(UserError, match=r"input 'b' has size 2, expected columns = 3.* 1\.\.70"):
        kernel(make_values(2, 3), make_values(2))


@pytest.mark.parametrize("strides", [(1,), (2,)])
def test_dimension_that_no_input_determines_is_rejected(strides):
    a = tir.placeholder("a", (4,), "float32")
    b = tir.compute("b", (COLUMNS,), lambda i: a[0]).strided(strides)
    with pytest.raises(UserError, match=r"no input shape determines columns in 1\.\.70"):
        tir.build(tir.schedule([a], [b]))

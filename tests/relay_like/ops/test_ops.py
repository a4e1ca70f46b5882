import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relay_like
import tir
from loopwright_runtime import UserError
from relay_like import Module, const, fold, ops, var
from tests.support.relay_like.graph_helpers import assert_close, make_values

X = make_values((2, 3, 4))
INDICES = np.array([[[-1, 0, 2, 1]], [[1, 1, -3, 0]]])


def compute_softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


CASES = {
    "broadcast": (lambda x: ops.subtract(x, const(X[0, :, :1])), X - X[0, :, :1]),
    "mod": (lambda x: ops.mod(x, -0.3), np.mod(X, np.float32(-0.3))),
    "where": (lambda x: ops.where(ops.greater(x, 0), x, 2), np.where(X > 0, X, 2)),
    "cast": (lambda x: ops.cast(x, "int32"), X.astype("int32")),
    "sigmoid": (ops.sigmoid, (1 + np.tanh(X / 2)) / 2),
    "reshape": (lambda x: ops.reshape(x, (-1, 2, 2)), X.reshape(-1, 2, 2)),
    "transpose": (lambda x: ops.transpose(x, (1, -1, 0)), X.transpose(1, 2, 0)),
    "slice": (lambda x: ops.strided_slice(x, [1, 9], [9, 0], [1, -2], [0, 2]), X[1:, :, :0:-2]),
    "broadcast_to": (lambda x: ops.broadcast_to(x, (2, 2, 3, 4)), np.stack([X, X])),
    "concat": (lambda x: ops.concat([x, ops.negative(x)], 1), np.hstack([X, -X])),
    "pad": (lambda x: ops.pad(x, [(1, 0)] * 3, 7), np.pad(X, (1, 0), constant_values=7)),
    "take": (lambda x: ops.take(x, const(INDICES), 1), X.take(INDICES, 1)),
    "elements": (
        lambda x: ops.gather_elements(x, const(INDICES), 1),
        np.take_along_axis(X, INDICES, 1),
    ),
    "gather_nd": (lambda x: ops.gather_nd(x, const([[2], [-3]]), 1), X[[0, 1], [2, 0]]),
    "scatter_nd": (
        lambda x: ops.scatter_nd(x, const([[1], [-1]]), x, "add"),
        np.stack([X[0], X[0] + 2 * X[1]]),
    ),
    "scatter_elements": (
        lambda x: ops.scatter_elements(x, const(np.zeros(X.shape, int)), x, 0, "max"),
        np.stack([X.max(0), X[1]]),
    ),
    "prod": (lambda x: ops.reduce_prod(x, (0, 2)), X.prod((0, 2))),
    "mean": (lambda x: ops.mean(x, 1, keepdims=True), X.mean(1, keepdims=True)),
    "cumsum": (lambda x: ops.cumsum(x, 1), X.cumsum(1)),
    "argsort": (lambda x: ops.argsort(x, 1), X.argsort(1)),
    "softmax": (ops.softmax, compute_softmax(X)),
    "layer_norm": (
        lambda x: ops.layer_norm(x, epsilon=0),
        (X - X.mean(-1, keepdims=True)) / X.std(-1, keepdims=True),
    ),
    "vector_matmul": (lambda x: ops.matmul(const(X[0, :, 0]), x), X[0, :, 0] @ X),
    "attention": (lambda x: ops.attention(x, x, x), compute_softmax(X @ X.mT / 2) @ X),
    "conv": (
        lambda x: ops.conv(x, const(X[:, :, :2]), dilations=[3]),
        np.einsum("nct,kct->nk", X[..., ::3], X[..., :2])[..., None],
    ),
    "pool": (lambda x: ops.pool("max", x, [2], strides=[2]), X.reshape(2, 3, 2, 2).max(-1)),
}


def test_interpreted_and_compiled_operators_match_numpy():
    x = var("x", X.shape)
    mod = Module.of([x], [make_call(x) for make_call, _ in CASES.values()])
    expected = [result for _, result in CASES.values()]
    assert_close(relay_like.evaluate(mod, None, {"x": X}), expected)
    assert_close(relay_like.build(mod).load().run({"x": X}), expected)


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 2, np.inf, np.nan]), min_size=1, max_size=40), st.booleans())
def test_argsort_is_stable_and_orders_nan_as_largest(items, descending):
    keys = np.nan_to_num(items, nan=9, posinf=8) * (-1 if descending else 1)
    order = fold(ops.argsort(const(items, "float32"), descending=descending))
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))


@pytest.mark.parametrize(
    ("make_call", "message"),
    [
        (lambda x: ops.add(x, const([1.0, 2.0])), "do not broadcast"),
        (lambda x: ops.add(x, const(1)), "float32 and int64; cast"),
        (lambda x: ops.reshape(x, (5, -1)), "differ in element count"),
        (lambda x: ops.transpose(x, (0, 0, 1)), "not a permutation"),
        (lambda x: ops.softmax(x, 3), "axis 3"),
        (lambda x: ops.matmul(x, x), "inner dimensions"),
        (lambda x: ops.conv(x, x, groups=2), "groups=2 are incompatible"),
        (lambda x: ops.take(x, x), "expected an integer dtype"),
        (lambda x: ops.multiply(ops.cast(x, "int32"), 0.5), "int32 cannot represent 0.5"),
        (lambda x: ops.exp(X), "relay_like.const"),
        (lambda x: var("y", (-1, 3)), "negative"),
    ],
)
def test_constructor_rejects_incompatible_operands(make_call, message):
    with pytest.raises(UserError, match=message):
        make_call(var("x", X.shape))


def test_out_of_range_index_raises_at_run_time():
    i = var("i", (2,), "int64")
    model = relay_like.build(Module.of([i], ops.take(const(X), i, 1))).load()
    assert_close(model.run({"i": np.array([-3, 2])}), [X[:, [0, 2]]])
    for invalid_index in (3, -4, 2**40):
        with pytest.raises(UserError, match="range"):
            model.run({"i": np.array([0, invalid_index])})


@pytest.mark.parametrize("has_schedule", [False, True])
def test_custom_operator_compiles_with_generic_or_user_schedule(has_schedule):
    def define_outer_product(a, b):
        return tir.compute("outer", (*a.shape, *b.shape), lambda i, j: a[i] * b[j])

    def vectorize_columns(s, target):
        return s.vectorize(s.loop("outer", "j"))

    x = var("x", (4,))
    y = ops.custom(
        "outer",
        define_outer_product,
        x,
        const(X[0, :, 0]),
        schedule=vectorize_columns if has_schedule else None,
    )
    mod = Module.of([x], ops.relu(y))
    expected = np.maximum(np.outer(X[0, 0], X[0, :, 0]), 0)
    assert "outer(%x" in str(mod)
    model = relay_like.build(mod).load()
    assert (model.kernels()[0]["algorithm"] == "custom") == has_schedule
    assert_close(model.run({"x": X[0, 0]}), [expected])

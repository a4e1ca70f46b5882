"""Operators on symbolic shapes, against numpy at every size in range."""

import itertools
import pickle

import numpy as np
import pytest

import relay_like
import tir
from loopwright_runtime import UserError
from relay_like import Dim, Module, const, ops, var
from relay_like.interpreter import fold_sizes
from relay_like.ir import ShapeMismatchError
from relay_like.params import bind_params
from relay_like.shapes import bind_symbols, get_typical_bindings, substitute_module
from tests.support.relay_like.graph_helpers import make_values, make_weight
from tests.support.tolerance import assert_close
from tir import sizes

N = Dim(0, 6, name="n")
X = var("x", (N, 4))
TABLE = make_values((8, 4), 1)


def compute_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def compute_layer_norm(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5) if x.size else x


def define_running_sums(v):
    k = tir.axis("k", v.shape[0])
    return tir.compute("sums", v.shape, lambda i, j: tir.sum(tir.where(k <= i, v[k, j], 0), k))


def list_cases():
    """Return (expression, reference) pairs. A reference takes the value of `X` and of `N`."""
    positions, table = ops.arange(N), const(TABLE)
    interleaved = ops.concat([ops.slice_axis(X, 0, start, None, 2) for start in (0, 1)], 0)
    quantized = ops.quantize(X, 0.25, 128)
    return [
        (ops.reshape(X, (2, -1)), lambda x, n: x.reshape(2, 2 * n)),
        (ops.reshape(ops.transpose(X), (N, -1)), lambda x, n: x.T.reshape(n, 4)),
        (ops.add(X, interleaved), lambda x, n: x + np.concatenate([x[::2], x[1::2]])),
        (
            ops.reshape(interleaved, (4, N)),
            lambda x, n: np.concatenate([x[::2], x[1::2]]).reshape(4, n),
        ),
        (ops.pad(X, [(N, -N % 4), (0, 1)]), lambda x, n: np.pad(x, [(n, -n % 4), (0, 1)])),
        (ops.concat([X, table, X], 0), lambda x, n: np.concatenate([x, TABLE, x])),
        (ops.broadcast_to(table, (N, 8, 4)), lambda x, n: np.broadcast_to(TABLE, (n, 8, 4))),
        (ops.mean(ops.concat([X, table], 0), 0), lambda x, n: np.concatenate([x, TABLE]).mean(0)),
        (ops.cumsum(X, 0), lambda x, n: x.cumsum(0)),
        (ops.argsort(X, 0), lambda x, n: x.argsort(0)),
        (ops.softmax(X, 0), lambda x, n: compute_softmax(x, 0)),
        (ops.layer_norm(X, axes=(0, 1)), lambda x, n: compute_layer_norm(x)),
        (ops.take(X, ops.subtract(-1, positions)), lambda x, n: x[::-1]),
        (ops.take(table, ops.size_tensor(N)), lambda x, n: TABLE[n]),
        (
            ops.scatter_nd(table, ops.reshape(positions, (N, 1)), X),
            lambda x, n: np.concatenate([x, TABLE[n:]]),
        ),
        (ops.matmul(ops.transpose(X), X), lambda x, n: x.T @ x),
        (ops.attention(X, X, X), lambda x, n: compute_softmax(x @ x.T / 2, -1) @ x),
        (ops.dequantize(quantized, 0.25, 128), lambda x, n: np.rint(x * 4) / 4),
        (ops.multiply(X, N + 1), lambda x, n: x * (n + 1)),
        (ops.size_tensor([N // 2, 7], "int32"), lambda x, n: np.array([n // 2, 7], "int32")),
        (ops.arange(2 * N, "float32"), lambda x, n: np.arange(2 * n, dtype="float32")),
        (ops.custom("sums", define_running_sums, X), lambda x, n: x.cumsum(0)),
    ]


def test_interpreter_and_library_match_numpy_at_every_size():
    outputs, references = zip(*list_cases(), strict=True)
    mod = Module.of([X], outputs)
    with relay_like.build(mod, threads=1).load(1) as model:
        for n in range(N.max + 1):
            x = make_values((n, 4))
            expected = [reference(x, n) for reference in references]
            assert_close(relay_like.evaluate(mod, None, {"x": x}), expected, label=f"n={n}")
            assert_close(model.run({"x": x}), expected, label=f"n={n}")


def test_an_extent_may_be_zero_at_the_typical_size():
    x = var("x", (Dim(1, 2, typical=1), 3))
    tail = ops.slice_axis(x, 0, 1, None)
    outputs = [ops.cumsum(x, 0), ops.reshape(ops.transpose(tail), (-1,)), ops.reduce_sum(tail, 0)]
    with relay_like.build(Module.of([x], outputs), threads=1).load(1) as model:
        for n in (1, 2):
            data = make_values((n, 3))
            expected = [data.cumsum(0), data[1:].T.ravel(), data[1:].sum(0)]
            assert_close(model.run({"x": data}), expected)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_bounds_are_clamped_as_in_python(step):
    x = var("x", (N,), "int64")
    bounds = [None, 0, 2, -1, -3, 2**63 - 1, -(2**63), N, N - 2, -N, N // 2, 4 - N]
    pairs = list(itertools.product(bounds, repeat=2))
    mod = Module.of([x], [ops.slice_axis(x, 0, *pair, step) for pair in pairs])
    for n in range(N.max + 1):
        results = relay_like.evaluate(mod, None, {"x": np.arange(n)})
        for pair, result in zip(pairs, results, strict=True):
            start, stop = tir.substitute_sizes(pair, {N.symbol: n})
            assert result.tolist() == list(range(n)[start:stop:step]), (pair, n)


def test_slices_of_equal_length_have_equal_shapes():
    assert ops.slice_axis(X, 0, 1, None).shape == ops.slice_axis(X, 0, None, -1).shape
    assert ops.slice_axis(X, 0, -3, None).shape == ops.slice_axis(X, 0, None, 3).shape
    assert ops.slice_axis(const(TABLE), 0, 0, N).shape == X.shape
    assert ops.slice_axis(X, 0, 0, 2**63 - 1) is X


def test_a_value_that_depends_on_a_size_is_not_constant():
    table = const(TABLE)
    for node in (ops.arange(N), ops.size_tensor(N), ops.slice_axis(table, 0, N, N + 1)):
        assert relay_like.fold(ops.negative(node)) is None
    assert relay_like.fold(ops.size_tensor([2, 3])).tolist() == [2, 3]
    assert relay_like.fold(ops.arange(3)).tolist() == [0, 1, 2]


def test_folded_sizes_match_the_interpreter():
    shape = ops.size_tensor([N, 4, N - 3])
    is_small = ops.less(shape, 2)
    expressions = [
        *(
            function(shape, divisor)
            for function in (ops.divide, ops.mod, ops.fmod)
            for divisor in (2, -2, N + 1)
        ),
        ops.where(ops.equal(shape, -1), 1, shape),
        ops.bitwise_xor(ops.bitwise_not(is_small), ops.cast(shape, "bool")),
        ops.cast(ops.bitwise_or(is_small, ops.greater_equal(shape, 4)), "int32"),
        ops.concat([ops.slice_axis(shape, 0, None, None, -1), const([-1])], 0),
        ops.scatter_elements(shape, const([1]), ops.size_tensor([2 * N])),
        ops.take(ops.absolute(shape), const(-1)),
        ops.pad(ops.cumsum(shape, 0), [(1, 0)], 5),
        ops.reduce_prod(shape),
        ops.reduce_max(shape),
    ]
    mod = Module.of([X], expressions)
    for n in range(N.max + 1):
        expected = relay_like.evaluate(mod, None, {"x": make_values((n, 4))})
        for expression, array in zip(expressions, expected, strict=True):
            folded = fold_sizes(expression)
            assert folded.shape == array.shape
            assert tir.substitute_sizes(list(folded.flat), {N.symbol: n}) == list(array.flat)


def test_fold_sizes_rejects_data_floats_symbolic_indices_and_overflow():
    size = ops.size_tensor(N)
    for expression in (
        ops.add(var("i", (), "int64"), size),
        ops.cast(ops.cast(size, "float32"), "int64"),
        ops.arange(N),
        ops.take(const(np.arange(8)), size),
        ops.cast(ops.multiply(size, 100), "int8"),
    ):
        assert fold_sizes(expression) is None


M = Dim(1, 6, name="m")
IMAGE = var("image", (1, 2, M))


@pytest.mark.parametrize(
    ("create", "left", "right"),
    [
        (lambda: ops.add(X, var("y", (M, 4))), N, M),
        (lambda: ops.add(X, const(TABLE)), N, 8),
        (lambda: ops.concat([X, var("y", (M, 4))], 1), N, M),
        (lambda: ops.matmul(IMAGE, X), M, N),
        (lambda: ops.reshape(X, (-1, 8)), 4 * N, 8 * (N // 2)),
    ],
)
def test_a_mismatch_reports_both_extents(create, left, right):
    with pytest.raises(ShapeMismatchError, match=r"must be equal for all of .*n in 0\.\.6") as info:
        create()
    error = pickle.loads(pickle.dumps(info.value))
    assert (error.left, error.right) == (left, right)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: ops.pool("max", var("y", (1, M, 4)), (2,)), "channel count must be constant"),
        (lambda: ops.conv(IMAGE, var("w", (2, 2, M))), "weights must be constant"),
        (lambda: ops.pool("max", IMAGE, (M,)), "`window` must be constant"),
        (
            lambda: ops.conv(IMAGE, make_weight(2, 2, 5)),
            r"m in 1\.\.6 .*increase the range's minimum",
        ),
        (lambda: ops.pad(X, [(0, 3 - N), (0, 0)]), "must be non-negative"),
        (lambda: ops.size_tensor(100 * N, "int8"), "int8 cannot represent"),
        (lambda: var("y", (None, 3)), "expected integers or Dims"),
        (lambda: bind_params(Module.of([X], X), {"x": TABLE}), "weight 'x' must be constant"),
        (lambda: relay_like.verify(Module.of([X], ops.arange(M))), "no input's shape"),
        (lambda: relay_like.verify(Module.of([X, var("y", (N * M,))], X)), "axis 0 of input 'y'"),
        (
            lambda: relay_like.verify(Module.of([X, var("y", (Dim(1, 9, name="n"),))], X)),
            "two Dims are named 'n'",
        ),
    ],
)
def test_errors_name_the_cause(create, message):
    with pytest.raises(UserError, match=message):
        create()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (7, 4), "y": (15,)}, r"input 'x' has size 7, expected n with n in 0\.\.6"),
        ({"x": (2, 4), "y": (7,)}, r"input 'y' has size 7, expected 2 \* n \+ 1 = 5"),
        ({"x": (2, 3), "y": (5,)}, r"input 'x' must be float32 of shape \(n, 4\)"),
        ({"x": (2,), "y": (5,)}, r"input 'x' must be float32 of shape \(n, 4\)"),
        ({"x": (2, 4)}, r"\['y'\] are missing"),
    ],
)
def test_bind_symbols_rejects_invalid_feeds(shapes, message):
    mod = Module.of([X, var("y", (2 * N + 1,))], X)
    with pytest.raises(UserError, match=message):
        bind_symbols(mod, {name: make_values(shape) for name, shape in shapes.items()})


def test_equal_models_with_anonymous_dims_print_and_compile_identically(tmp_path):
    def make_module(rows, columns):
        x = var("x", (rows, columns))
        return Module.of([x], ops.reshape(ops.relu(x), (-1,)))

    first, second, third, fourth = (Dim(1, 8, typical=3) for _ in range(4))
    modules = make_module(first, second), make_module(fourth, third)
    texts = {str(bind_params(mod, None)) for mod in modules}
    assert len(texts) == 1
    assert "(x_dim0 * x_dim1), float32] where x_dim0 in 1..8, x_dim1 in 1..8 {" in texts.pop()
    paths = [tmp_path / "a.so", tmp_path / "b.so"]
    for mod, path in zip(modules, paths, strict=True):
        relay_like.build(mod, threads=1).export_library(path)
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_substitution_gives_a_static_module():
    mod = Module.of([X], [output for output, _ in list_cases()])
    static = substitute_module(mod, get_typical_bindings(mod))
    relay_like.verify(static)
    assert all(sizes.is_static(output.shape) for output in static.main.outputs)
    x = make_values((N.typical, 4))
    expected = [reference(x, N.typical) for _, reference in list_cases()]
    assert_close(relay_like.evaluate(static, None, {"x": x}), expected)

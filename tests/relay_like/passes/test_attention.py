"""Bands are found from masks, and grouped queries and rotations need no copies."""

import numpy as np
import pytest

import relay_like
from relay_like import Dim, Module, const, ops, var
from relay_like.frontend.decompose.linear import repeat_kv_heads
from relay_like.frontend.decompose.reductions import rms_norm
from schedules import Attention
from tests.support.relay_like.graph_helpers import (
    check_graph,
    get_kernel_names,
    make_values,
    plan_program,
)
from tests.support.tolerance import assert_close

LOWEST = float(np.finfo(np.float32).min)
LENGTH, PAST = Dim(1, 30, name="length"), Dim(0, 50, name="past")
QUERY = ops.reshape(ops.add(ops.arange(LENGTH), PAST), (LENGTH, 1))
KEY = ops.arange(PAST + LENGTH)
CAUSAL = ops.less_equal(KEY, QUERY)
PADDING = var("padding", (PAST + LENGTH,), "bool")
TRIANGLE = const(np.tril(np.ones((80, 80), bool)))


def get_attention(program):
    (workload,) = (x.workload for x in program.kernels if isinstance(x.workload, Attention))
    return workload


def make_additive(mask, value=LOWEST):
    return ops.where(mask, const(0.0), value)


MASKS = {
    "bool": (CAUSAL, (None, PAST), 0),
    "additive": (make_additive(CAUSAL), (None, PAST), 0),
    "inverted": (
        ops.multiply(ops.subtract(1.0, ops.cast(CAUSAL, "float32")), LOWEST),
        (None, PAST),
        0,
    ),
    "window": (
        ops.bitwise_and(CAUSAL, ops.greater(KEY, ops.subtract(QUERY, 8))),
        (PAST - 7, PAST),
        0,
    ),
    "sliced_constant": (
        ops.strided_slice(TRIANGLE, [PAST, 0], [PAST + LENGTH] * 2),
        (None, PAST),
        0,
    ),
    "padded": (ops.bitwise_and(CAUSAL, PADDING), (None, PAST), 1),
    # A fully padded row has equal finite scores, so it attends to every key.
    "padded_finite": (make_additive(ops.bitwise_and(CAUSAL, PADDING)), (None, None), 1),
    "prefix": (ops.bitwise_or(CAUSAL, PADDING), (None, None), 1),
    "bias": (make_additive(CAUSAL, -3.0), (None, None), 1),
    "strided": (ops.less_equal(ops.multiply(KEY, 2), QUERY), (None, None), 1),
}


@pytest.mark.parametrize("name", MASKS)
def test_band_is_found_from_the_mask(name):
    mask, band, operand_count = MASKS[name]
    q, past = var("q", (1, 6, LENGTH, 8)), var("past", (1, 2, PAST, 8))
    k, v = (var(name, (1, 2, PAST + LENGTH, 8)) for name in "kv")
    y = ops.attention(q, repeat_kv_heads(k, 6), repeat_kv_heads(v, 6), mask, None, True)
    mod = Module.of([q, past, k, v, PADDING], [y])
    program = plan_program(mod)
    workload = get_attention(program)
    assert (workload.band, len(workload.scores.operands)) == (band, operand_count)
    assert workload.k.strides[2] == workload.v.strides[2] == 0
    assert not any(kernel.is_copy for kernel in program.kernels)
    with relay_like.build(mod, threads=2).load(2) as model:
        for length, past_length in ((1, 0), (1, 41), (23, 0), (30, 17)):
            shapes = {"q": (1, 6, length, 8), "past": (1, 2, past_length, 8)}
            shapes |= dict.fromkeys("kv", (1, 2, past_length + length, 8))
            feeds = {x: make_values(shape, ord(x[0])) for x, shape in shapes.items()}
            feeds["padding"] = np.arange(past_length + length) % 7 > 1
            assert_close(model.run(feeds), relay_like.evaluate(mod, None, feeds))


def test_static_mask_and_flattened_batch():
    q, bias = var("q", (2, 4, 9, 8)), var("bias", (1, 4, 1, 9))
    k, v = (var(name, (2, 2, 9, 8)) for name in "kv")
    keys, values = (ops.reshape(repeat_kv_heads(x, 4), (8, 9, 8)) for x in (k, v))
    products = ops.matmul(ops.reshape(q, (8, 9, 8)), ops.transpose(keys, (0, 2, 1)))
    scores = ops.tanh(ops.add(ops.reshape(products, (2, 4, 9, 9)), bias))
    mask = const(np.triu(np.full((9, 9), -np.inf, np.float32), 1))
    y = ops.matmul(ops.reshape(ops.softmax(ops.add(scores, mask)), (8, 9, 9)), values)
    program = check_graph([q, bias, k, v], [y])
    assert len(program.kernels) == 1
    assert get_attention(program).band == (None, 0)


def test_scores_with_another_consumer_keep_their_mask():
    q = var("q", (2, 9, 8))
    products = ops.matmul(q, ops.transpose(q, (0, 2, 1)))
    weights = ops.softmax(ops.where(const(np.tri(9, dtype=bool)), products, -np.inf))
    check_graph([q], [ops.matmul(weights, q), weights])


@pytest.mark.parametrize("mask_value", [-np.inf, LOWEST])
def test_band_follows_a_position_in_a_tensor(mask_value):
    q, cache, position = var("q", (2, 5, 8)), var("k", (2, 40, 8)), var("position", (1,), "int64")
    query = ops.reshape(ops.add(ops.arange(5), position), (5, 1))
    mask = make_additive(ops.less_equal(ops.arange(40), query), mask_value)
    y = ops.attention(q, cache, cache, mask, None, True)
    mod = Module.of([q, cache, position], [y])
    with relay_like.build(mod).load() as model:
        for offset in (-99, -3, 0, 17, 37, 99):
            feeds = {x.name: make_values(x.shape) for x in (q, cache)}
            feeds["position"] = np.array([offset])
            expected = relay_like.evaluate(mod, None, feeds)
            if offset >= 0:
                feeds["k"][:, offset + 5 :] = np.nan
            assert_close(model.run(feeds), expected)


@pytest.mark.parametrize("is_table", [False, True])
def test_band_covers_a_position_for_each_row(is_table):
    q, cache = var("q", (2, 3, 8)), var("k", (2, 80, 8))
    positions = var("positions", (3,), "int64")
    mask = (
        ops.take(TRIANGLE, positions, 0)
        if is_table
        else ops.less_equal(ops.arange(80), ops.reshape(positions, (3, 1)))
    )
    mod = Module.of([q, cache, positions], [ops.attention(q, cache, cache, mask, None, True)])
    with relay_like.build(mod).load() as model:
        for values in ([0, 1, 2], [30, 4, 11], [9, -70, 5]):
            feeds = {x.name: make_values(x.shape) for x in (q, cache)}
            feeds["positions"] = np.array(values)
            expected = relay_like.evaluate(mod, None, feeds)
            feeds["k"][:, 33:] = np.nan
            assert_close(model.run(feeds), expected)


@pytest.mark.parametrize(
    "make_bias", [ops.log, lambda is_token: ops.multiply(ops.subtract(is_token, 1.0), 1e30)]
)
def test_row_of_padding_attends_past_a_finite_mask(make_bias):
    q, is_token = var("q", (2, 6, 8)), var("is_token", (6,), "bool")
    products = ops.matmul(q, ops.transpose(q, (0, 2, 1)))
    scores = ops.where(const(np.tri(6, dtype=bool)), products, -1e9)
    weights = ops.softmax(ops.add(scores, make_bias(ops.cast(is_token, "float32"))))
    mod = Module.of([q, is_token], [ops.matmul(weights, q)])
    feeds = {"q": make_values(q.shape), "is_token": np.arange(6) > 1}
    with relay_like.build(mod).load() as model:
        assert_close(model.run(feeds), relay_like.evaluate(mod, None, feeds))


def test_largest_window_does_not_overflow():
    q, window = var("q", (2, 6, 8)), var("window", (1,), "int64")
    diagonals = ops.subtract(ops.arange(6), ops.reshape(ops.arange(6), (6, 1)))
    y = ops.attention(q, q, q, ops.less_equal(diagonals, window), None, True)
    mod = Module.of([q, window], [y])
    feeds = {"q": make_values(q.shape), "window": np.array([np.iinfo(np.int64).max])}
    with relay_like.build(mod).load() as model:
        assert_close(model.run(feeds), relay_like.evaluate(mod, None, feeds))


def test_rms_norm_is_one_kernel():
    x, scale = var("x", (5, 24)), var("scale", (24,))
    y = ops.multiply(rms_norm(x, [1], 0.1), scale)
    assert get_kernel_names(check_graph([x, scale], [y])) == ["layer_norm mul"]


@pytest.mark.parametrize("start", [0, 4])
def test_rotation_is_one_kernel(start):
    x, cos, sin = var("x", (3, 5, 16 + start)), var("cos", (5, 16)), var("sin", (5, 16))
    rotated = ops.slice_axis(x, -1, start, None)
    low, high = ops.slice_axis(rotated, -1, 0, 8), ops.slice_axis(rotated, -1, 8, None)
    swapped = ops.concat([ops.negative(high), low], -1)
    y = ops.add(ops.multiply(rotated, cos), ops.multiply(swapped, sin))
    assert get_kernel_names(check_graph([x, cos, sin], [y])) == ["mul", "mul mul add"]

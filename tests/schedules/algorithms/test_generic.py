"""The generic schedule against the interpreter, on every kind of kernel that it serves."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tir
from relay_like.ir.expr import TensorType
from relay_like.ops import movement, reductions
from relay_like.ops.sorting import Argsort
from schedules import Attention, Conv, Machine, Matmul, Pool, Stages, View
from schedules.algorithms.generic import Generic

HOST = Machine(tir.Target.parse("llvm"), 2)
NEON = Machine(tir.Target.parse("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"), 4)


def make_tensor(*shape, name="x", dtype="float32", strides=None):
    return tir.placeholder(name, shape, dtype, strides)


def lower_operator(op, *args):
    result = op.infer_type(*(TensorType(arg.shape, arg.dtype) for arg in args))
    return Stages(args, (op.lower(result, *args),))


def make_elementwise(shape, define, *args):
    return Stages(args, (tir.compute("y", shape, define),))


def make_bias_relu(*shape):
    x, bias = make_tensor(*shape), make_tensor(shape[-1], name="bias")
    return make_elementwise(shape, lambda *i: tir.maximum(x[i] + bias[i[-1]], 0), x, bias)


def make_transpose(shape, order):
    x = make_tensor(*shape)
    return make_elementwise(
        [shape[n] for n in order], lambda *i: x[[i[n] for n in np.argsort(order)]], x
    )


def make_interleave(rows, channels):
    a, b = make_tensor(rows, channels), make_tensor(rows, channels, name="b")
    shape = (rows, 2 * channels)
    return make_elementwise(
        shape, lambda r, c: tir.choose(c % 2, [a[r, c // 2], b[r, c // 2]]), a, b
    )


def make_diamonds(count):
    x = last = make_tensor(5, 37)
    for index in range(count):
        left = tir.compute(f"left{index}", x.shape, lambda *i, t=last: t[i] * 0.5)
        last = tir.compute(f"join{index}", x.shape, lambda *i, t=last, u=left: t[i] - u[i] + 1)
    return Stages((x,), (last,))


def make_residual_norm(*shape):
    a, b = make_tensor(*shape), make_tensor(*shape, name="b")
    total = tir.compute("sum", shape, lambda *i: a[i] + b[i])
    normal = reductions.LayerNorm((len(shape) - 1,), 1e-5).lower(None, total)
    return Stages((a, b), (total, normal))


def make_softmax(axis, *shape):
    return lower_operator(reductions.Softmax(axis), make_tensor(*shape))


def make_reduction(kind, axes, *shape, dtype="float32"):
    return lower_operator(reductions.Reduce(kind, axes), make_tensor(*shape, dtype=dtype))


def make_dot_products(rows, depth, columns):
    b = View((depth, columns), (1, depth))
    return Matmul(View.from_shape((rows, depth)), b, View.from_shape((rows, columns)))


def make_indices(*shape):
    return make_tensor(*shape, name="at", dtype="int64")


WINDOW = (1, 1), (1, 1), ((1, 1), (1, 1))
IMAGE = View.from_shape((1, 7, 6, 10))
KERNELS = {
    "bias": lambda: make_bias_relu(3, 301, 67),
    "bias of three": lambda: make_bias_relu(2001, 3),
    "to channels last": lambda: make_transpose((1, 3, 51, 53), (0, 2, 3, 1)),
    "transpose": lambda: make_transpose((131, 77), (1, 0)),
    "batched transpose": lambda: make_transpose((3, 70, 133), (0, 2, 1)),
    "small transpose": lambda: make_transpose((5, 6), (1, 0)),
    "interleave": lambda: make_interleave(49, 58),
    "diamonds": lambda: make_diamonds(40),
    "residual and norm": lambda: make_residual_norm(2, 67, 197),
    "softmax": lambda: make_softmax(2, 3, 41, 197),
    "softmax of pairs": lambda: make_softmax(1, 333, 2),
    "softmax down columns": lambda: make_softmax(1, 2, 21, 403),
    "softmax of one row": lambda: make_softmax(1, 1, 1000),
    "group norm": lambda: lower_operator(
        reductions.LayerNorm((1, 3), 1e-5), make_tensor(2, 35, 4, 6)
    ),
    "global pool": lambda: make_reduction("add", (1, 2), 1, 7, 7, 1001),
    "tall column sums": lambda: make_reduction("add", (0,), 9001, 20),
    "row maxima": lambda: make_reduction("max", (1,), 77, 203),
    "whole sum": lambda: make_reduction("add", (0, 1), 301, 1003, dtype="int32"),
    "any": lambda: make_reduction("max", (1,), 9, 70, dtype="bool"),
    "empty": lambda: make_reduction("add", (1,), 0, 5),
    "scalar": lambda: make_elementwise((), lambda: tir.const(3, "int8")),
    "pad": lambda: lower_operator(movement.Pad(((1, 2), (3, 1)), 2.0), make_tensor(19, 33)),
    "concat": lambda: lower_operator(
        movement.Concat(1), make_tensor(900, 70), make_tensor(900, 3, name="b")
    ),
    "embedding": lambda: lower_operator(
        movement.Take(0), make_tensor(5, 387), make_indices(2, 131)
    ),
    "scatter": lambda: lower_operator(
        movement.ScatterNd("add"),
        make_tensor(5, 2003),
        make_indices(40, 1),
        make_tensor(40, 2003, name="u"),
    ),
    "scan of rows": lambda: lower_operator(
        reductions.Cumsum(1), make_tensor(90, 70, dtype="int32")
    ),
    "scan of columns": lambda: lower_operator(
        reductions.Cumsum(0), make_tensor(90, 700, dtype="int32")
    ),
    "sort": lambda: lower_operator(Argsort(1, False), make_tensor(3, 13)),
    "dot products": lambda: make_dot_products(3, 203, 101),
    "convolution": lambda: Conv(IMAGE, View.from_shape((3, 3, 5, 10)), IMAGE, *WINDOW, groups=2),
    "pool": lambda: Pool(IMAGE, IMAGE, "max", (3, 3), *WINDOW),
    "attention": lambda: Attention(*[View.from_shape((2, 9, 20))] * 4),
}


def assert_matches_interpreter(workload, configuration=None, machine=HOST):
    s = (configuration or Generic()).schedule(workload, machine)
    random = np.random.default_rng(0)
    arrays = [(random.standard_normal(t.shape) * 2).clip(-4, 4).astype(t.dtype) for t in s.inputs]
    expected_outputs = tir.evaluate(s.outputs, dict(zip(s.inputs, arrays, strict=True)))
    for actual, expected in zip(tir.build(s, threads=2)(*arrays), expected_outputs, strict=True):
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected)
        elif expected.size:
            np.testing.assert_allclose(
                actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max()
            )


@pytest.mark.parametrize("name", KERNELS)
def test_generic_schedule_matches_interpreter(name):
    assert_matches_interpreter(KERNELS[name]())


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 7, 16, 35]), min_size=1, max_size=3))
def test_random_configuration_matches_interpreter_for_any_axes_and_strides(data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    strides = [math.prod(shape[k] for k in order[: order.index(n)]) for n in range(len(shape))]
    axes = tuple(sorted(data.draw(st.sets(st.sampled_from(order), min_size=1))))
    ops = [reductions.Reduce("add", axes), reductions.Softmax(axes[0]), reductions.Cumsum(axes[0])]
    workload = lower_operator(data.draw(st.sampled_from(ops)), make_tensor(*shape, strides=strides))
    machine = data.draw(st.sampled_from([HOST, NEON]))
    assert_matches_interpreter(
        workload, data.draw(st.sampled_from(list(Generic.space(workload, machine)))), machine
    )


def test_softmax_evaluates_exp_once_and_stores_it_per_row():
    s = Generic().schedule(make_softmax(1, 512, 128), NEON)
    assert sum("exp" in repr(plan.body) for plan in s.plans.values()) == 1
    assert all(plan.at is not None for stage, plan in s.plans.items() if stage not in s.outputs)


def test_transpose_emits_no_gather_or_scatter():
    s = Generic().schedule(make_transpose((64, 96), (1, 0)), NEON)
    assert "gather" not in tir.llvm_ir(s, NEON.target)
    assert "scatter" not in tir.llvm_ir(s, NEON.target)


def test_only_large_kernels_use_threads():
    assert "parallel" not in str(Generic().schedule(make_bias_relu(8, 64), HOST))
    assert "parallel" in str(Generic().schedule(make_bias_relu(8000, 64), HOST))


def test_cost_model_assumes_scalar_matmul_except_for_dot_products():
    square = Matmul(*[View.from_shape((64, 64))] * 3)
    assert Generic().cycles(square, HOST) > square.flops
    assert (
        Generic().cycles(make_dot_products(1, 512, 512), HOST)
        < make_dot_products(1, 512, 512).flops / 4
    )

"""The generic schedule with symbolic sizes against the interpreter, over whole ranges."""

import numpy as np
import pytest

import tir
from schedules import Attention, Conv, Machine, Matmul, Pool, Stages, View
from schedules.algorithms.generic import Generic
from tests.support.schedules.size_ranges import assert_matches_interpreter
from tests.support.tir.harness import HOST
from tir import Dim, sizes

MACHINE = Machine(HOST, 2)
BATCH, LENGTH, WIDTH = (
    dim.symbol.size
    for dim in (Dim(0, 5, 1, "batch"), Dim(0, 300, 20, "length"), Dim(1, 150, name="width"))
)


def make_tensor(*shape, name="x", dtype="float32"):
    return tir.placeholder(name, shape, dtype)


def make_bias_relu(*shape):
    x, bias = make_tensor(*shape), make_tensor(shape[-1], name="bias")
    return Stages(
        (x, bias), (tir.compute("y", shape, lambda *i: tir.maximum(x[i] + bias[i[-1]], 0)),)
    )


def make_transpose(shape, order):
    x = make_tensor(*shape)
    y = tir.compute("y", [shape[n] for n in order], lambda *i: x[[i[n] for n in np.argsort(order)]])
    return Stages((x,), (y,))


def reduce_axes(name, kind, x, axes):
    taps = {n: tir.axis(f"r{n}", x.shape[n]) for n in axes}
    shape = [1 if n in axes else size for n, size in enumerate(x.shape)]
    return tir.compute(
        name,
        shape,
        lambda *i: tir.reduce(kind, x[[taps.get(n, at) for n, at in enumerate(i)]], *taps.values()),
    )


def make_reduction(kind, axes, *shape, dtype="float32"):
    x = make_tensor(*shape, dtype=dtype)
    return Stages((x,), (reduce_axes("y", kind, x, axes),))


def make_softmax(axis, *shape):
    def get_row(i):
        return (*i[:axis], 0, *i[axis + 1 :])

    x = make_tensor(*shape)
    row_max = reduce_axes("row_max", "max", x, [axis])
    exponentials = tir.compute("exp", shape, lambda *i: tir.exp(x[i] - row_max[get_row(i)]))
    row_sum = reduce_axes("row_sum", "add", exponentials, [axis])
    return Stages(
        (x,), (tir.compute("y", shape, lambda *i: exponentials[i] / row_sum[get_row(i)]),)
    )


def make_embedding():
    table, at = make_tensor(5, 100), make_tensor(BATCH, LENGTH, name="at", dtype="int64")
    y = tir.compute("y", (*at.shape, 100), lambda b, t, c: table[tir.clamped_index(at[b, t], 5), c])
    return Stages((table, at), (y,))


def make_concat():
    a, b = make_tensor(BATCH, LENGTH), make_tensor(BATCH, WIDTH, name="b")
    y = tir.compute(
        "y",
        (BATCH, LENGTH + WIDTH),
        lambda n, i: tir.where(i < LENGTH, a.padded(0)[n, i], b.padded(0)[n, i - LENGTH]),
    )
    return Stages((a, b), (y,))


def make_upsampling():
    x = make_tensor(BATCH, WIDTH, 20)
    return Stages(
        (x,), (tir.compute("y", (BATCH, 2 * WIDTH, 20), lambda n, w, c: x[n, w // 2, c]),)
    )


def make_dot_products(rows, depth, columns):
    b = View((depth, columns), (1, depth))
    return Matmul(View.from_shape((rows, depth)), b, View.from_shape((rows, columns)))


WINDOW = (1, 1), (1, 1), ((1, 1), (1, 1))
IMAGE = View.from_shape((BATCH, 3, WIDTH, 10))
KERNELS = {
    "bias": lambda: make_bias_relu(BATCH, LENGTH, 67),
    "bias along a symbolic axis": lambda: make_bias_relu(BATCH, 3, LENGTH),
    "to channels last": lambda: make_transpose((BATCH, 3, LENGTH, WIDTH), (0, 2, 3, 1)),
    "to channels first": lambda: make_transpose((BATCH, LENGTH, 40), (0, 2, 1)),
    "transpose": lambda: make_transpose((LENGTH, WIDTH), (1, 0)),
    "softmax": lambda: make_softmax(2, BATCH, WIDTH, LENGTH),
    "softmax of static rows": lambda: make_softmax(2, BATCH, LENGTH, 70),
    "softmax down columns": lambda: make_softmax(1, BATCH, 21, LENGTH),
    "global pool": lambda: make_reduction("add", (1, 2), BATCH, LENGTH, WIDTH, 9),
    "row maxima": lambda: make_reduction("max", (1,), WIDTH, LENGTH),
    "whole sum": lambda: make_reduction("add", (0, 1, 2), BATCH, LENGTH, WIDTH, dtype="int32"),
    "embedding": make_embedding,
    "concat": make_concat,
    "upsampling": make_upsampling,
    "dot products": lambda: make_dot_products(BATCH, LENGTH, 21),
    "convolution": lambda: Conv(IMAGE, View.from_shape((3, 3, 5, 10)), IMAGE, *WINDOW, groups=2),
    "pool": lambda: Pool(IMAGE, IMAGE, "max", (3, 3), *WINDOW),
    "attention": lambda: Attention(*[View.from_shape((2, WIDTH, 20))] * 4),
}


@pytest.mark.parametrize("name", KERNELS)
def test_dynamic_generic_schedule_matches_interpreter(name):
    workload = KERNELS[name]()
    assert_matches_interpreter(Generic().schedule(workload, MACHINE), workload)


def test_kernel_that_is_large_only_at_its_maximum_uses_threads():
    rows = sizes.to_size(Dim(1, 100_000, typical=1))
    assert "parallel" in str(Generic().schedule(make_bias_relu(rows, 64), MACHINE))
    assert "parallel" not in str(Generic().schedule(make_bias_relu(BATCH, 64), MACHINE))

"""Strided and partial vector accesses touch exactly their elements, without needless masks."""

import numpy as np
import pytest

import tir
from schedules import Machine, Stages
from schedules.algorithms.generic import Generic
from tests.support.tir import harness
from tir.ir.sizes import Dim

AVX2 = tir.Target.parse("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3")


def make_interleaving_schedule(count, length, dtype):
    x = tir.placeholder("x", (count, length), dtype)
    y = tir.compute("y", (length, count), lambda i, member: x[member, i])
    s = tir.schedule([x], [y])
    i, member = s.loops(y)
    s = s.split(i, 8, "peel").reorder(i.outer, member, i.inner)
    return s.unroll(member).vectorize(i.inner)


@pytest.mark.parametrize("target", harness.TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize(
    ("count", "dtype"), [(2, "float32"), (3, "uint8"), (4, "bool"), (5, "int64"), (8, "float16")]
)
@pytest.mark.parametrize("length", [21, Dim(0, 30)], ids=["static", "dynamic"])
def test_interleaved_stores_merge(count, dtype, length, target):
    s = make_interleaving_schedule(count, length, dtype)
    compiled = tir.compile(s, target)
    for size in [length] if isinstance(length, int) else (0, 1, 7, 8, 30):
        a = np.random.default_rng(size).integers(0, 3, (count, size)).astype(dtype)
        results = harness.run_schedule(s, {s.inputs[0]: a}, target, compiled)
        harness.assert_arrays_equal(results, [a.T])


@pytest.mark.parametrize("stride", [1, -1, 2, -3, 9])
def test_static_lanes_are_stored_without_a_mask(stride):
    x = tir.placeholder("x", (21,))
    y = tir.compute("y", (21,), lambda i: x[i] + 1).strided((stride,))
    s = tir.schedule([x], [y])
    (i,) = s.loops(y)
    s = s.split(i, 8, "guard").unroll(i.outer).vectorize(i.inner)
    a = np.arange(21, dtype="float32")
    harness.assert_arrays_equal(harness.run_schedule(s, {x: a}), [a + 1])
    assert not any(f"masked.{name}" in tir.llvm_ir(s, AVX2) for name in ("store", "scatter"))


def test_store_that_reads_an_earlier_one_is_not_merged():
    x = tir.placeholder("x", (16, 3), "int32")
    row, step = tir.axis("row", 16), tir.axis("step", 2)
    y = tir.compute("y", (16, 3), lambda i, j: x[i, j])
    y = y.update((row, step), (row, step + 1), y[row, step] + y[row, step + 1])
    s = Generic().schedule(Stages((x,), (y,)), Machine(harness.HOST, 1))
    a = np.arange(48, dtype="int32").reshape(16, 3)
    harness.assert_arrays_equal(harness.run_schedule(s, {x: a}), [a.cumsum(1, dtype="int32")])


@pytest.mark.parametrize(("channels", "factor", "width"), [(16, 2, 24), (11, 3, 13), (8, 4, 9)])
def test_pixel_shuffle_from_channels_last_is_transposed_in_registers(channels, factor, width):
    x = tir.placeholder("x", (width, factor, channels))
    y = tir.compute("y", (channels, width, factor), lambda c, i, phase: x[i, phase, c])
    s = Generic().schedule(Stages((x,), (y,)), Machine(harness.HOST, 1))
    a = np.arange(x.size, dtype="float32").reshape(x.shape)
    harness.assert_arrays_equal(harness.run_schedule(s, {x: a}), [a.transpose(2, 0, 1)])


@pytest.mark.parametrize("target", harness.TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize(("dtype", "step"), [("uint8", 1), ("int16", 3), ("float32", -2)])
def test_padded_loads_stay_inside_the_input(dtype, step, target):
    x = tir.placeholder("x", (3, 70), dtype, (70 * abs(step), step))
    y = tir.compute("y", (5, 91), lambda i, j: x.padded(7)[i - 1, j - 10])
    s = tir.schedule([x], [y])
    _, column = s.loops(y)
    s = s.split(column, 8, "peel").vectorize(column.inner)
    a = np.arange(210).reshape(3, 70).astype(dtype)
    expected = np.pad(a, [(1, 1), (10, 11)], constant_values=7)
    harness.assert_arrays_equal(harness.run_schedule(s, {x: a}, target), [expected])

"""Kernels are identified by structure, even where their printed definitions are equal."""

import numpy as np

import relay_like
import tir
from relay_like import Module, ops, var
from relay_like.builder import Options, plan
from schedules.workloads.keys import compute_workload_key

DATA = np.arange(9, dtype=np.float32).reshape(3, 3)


def define_row_sums(x):
    k = tir.axis("i", 3)
    return tir.compute("out", (3,), lambda i: tir.sum(x[i, k], k))


def define_column_sums(x):
    k = tir.axis("i", 3)
    return tir.compute("out", (3,), lambda i: tir.sum(x[k, i], k))


def make_module(*definitions):
    x = var("x", DATA.shape)
    return Module.of([x], [ops.custom("sums", definition, x) for definition in definitions])


def run_module(*definitions):
    return relay_like.build(make_module(*definitions)).load().run({"x": DATA})


def test_operators_in_one_module_get_distinct_kernels():
    actual = run_module(define_row_sums, define_column_sums)
    np.testing.assert_array_equal(actual, [DATA.sum(1), DATA.sum(0)])


def test_separate_builds_get_distinct_cache_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path))
    actual = [*run_module(define_row_sums), *run_module(define_column_sums)]
    np.testing.assert_array_equal(actual, [DATA.sum(1), DATA.sum(0)])


def test_only_structurally_equal_kernels_share_a_workload_and_a_log_key():
    module = make_module(define_row_sums, define_column_sums, lambda x: define_row_sums(x))
    workloads = [kernel.workload for kernel in plan(module, None, Options.of()).kernels]
    assert (len(workloads), len(set(workloads))) == (3, 2)
    assert len(set(map(compute_workload_key, workloads))) == 2

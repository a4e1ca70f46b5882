"""The log keys of workloads with symbolic sizes."""

import tir
from schedules import Stages
from schedules.workloads.keys import compute_workload_key
from tests.support.schedules.harness import make_dense_view, make_matmul


def make_dense_layer(row_count):
    return make_matmul(make_dense_view(row_count, 8), make_dense_view(8, 16, constant=True))


def make_scaling(length):
    x = tir.placeholder("x", (length,))
    return Stages((x,), (tir.compute("y", x.shape, lambda i: x[i] / tir.cast(length, "float32")),))


def test_key_depends_on_range_and_typical_size_but_not_on_name():
    for make_workload in (make_dense_layer, make_scaling):
        dims = [tir.Dim(1, 64, 8), 8, tir.Dim(2, 64, 8), tir.Dim(1, 65, 8), tir.Dim(1, 64, 9)]
        keys = [compute_workload_key(make_workload(dim)) for dim in dims]
        assert len(set(keys)) == len(dims)
        assert compute_workload_key(make_workload(tir.Dim(1, 64, 8, "length"))) == keys[0]


def test_key_shows_ranges():
    key = compute_workload_key(make_dense_layer(tir.Dim(1, 64)))
    assert key.startswith("matmul [1..64]x8 8x16 -> [1..64]x16 #")

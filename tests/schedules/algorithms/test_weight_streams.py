"""The one-row variant of a dynamic float32 matmul."""

import numpy as np
import pytest

import schedules
import tir
from schedules.algorithms.weight_streams import WeightStreams
from tests.support.schedules.harness import assert_close, make_dense_view, make_matmul
from tests.support.tir.harness import HOST, run_schedule

ROWS = tir.Dim(1, 512, typical=64)


def make_layer(depth, width):
    return make_matmul(make_dense_view(ROWS, depth), make_dense_view(depth, width, constant=True))


@pytest.mark.parametrize(("vector_count", "streams", "slices"), [(24, 3, 2), (21, 4, 2), (5, 2, 4)])
def test_product_matches_numpy(vector_count, streams, slices):
    rng, width = np.random.default_rng(0), vector_count * HOST.lanes
    s = schedules.make_schedule(make_layer(37, width), WeightStreams(2, streams, slices), HOST, 2)
    a, b, bias = (rng.standard_normal(x, np.float32) for x in ((2, 37), (37, width), width))
    inputs = dict(zip(s.inputs, (a, b, np.broadcast_to(bias, (2, width))), strict=True))
    assert_close(run_schedule(s, inputs)[0], np.maximum(a.astype(float) @ b + bias, 0))


@pytest.mark.parametrize("threads", [1, 2])
def test_one_row_of_a_large_layer_reads_interleaved_streams(threads):
    workload, target = make_layer(576, 1536), tir.Target.parse("llvm -mcpu=znver3")
    default = schedules.choose_default_configuration(workload, target, threads)
    variants = schedules.choose_variants(workload, default, target, threads)
    for row_count in (1, 2):
        bound = tir.substitute_sizes(variants, {ROWS.symbol: row_count})
        (selected,) = (x for condition, x in bound if all(size >= 1 for size in condition))
        assert isinstance(selected, WeightStreams) == (row_count == 1)
        assert selected.vectors == default.vectors

"""The attention algorithms with key ranges, against the definition and against float64."""

from dataclasses import replace

import numpy as np
import pytest

import tir
from schedules import Attention, Epilogue, Machine, View
from schedules.algorithms.attention.query_lanes import QueryLanes
from schedules.algorithms.attention.single_queries import SingleQueries
from schedules.algorithms.attention.stages import compute_weight
from schedules.ranking import choose_default_configuration
from schedules.variants import choose_variants
from tests.support.schedules import harness
from tests.support.schedules.size_ranges import assert_matches_interpreter

HOST = tir.Target.parse("llvm")
QUERIES, PAST = tir.Dim(1, 40, name="queries"), tir.Dim(0, 90, name="past")
ALGORITHMS = [QueryLanes, SingleQueries]
SCALED = Epilogue.make_result_symbol() * 0.25


def make_attention(query_count, key_count, band, group_size=3, depth=20, mask_strides=None):
    """Return attention with two key heads, whose rows are interleaved."""
    queries = View.from_shape((2, group_size, query_count, depth))
    keys = View((2, group_size, key_count, depth), (depth, 0, 2 * depth, 1))
    scores = Epilogue(SCALED)
    if mask_strides:
        mask = View((2, group_size, query_count, key_count), mask_strides)
        scores = Epilogue(SCALED + Epilogue.make_operand_symbol(0), (mask,))
    return Attention(queries, keys, keys, queries, scores, band=band)


WORKLOADS = {
    "causal": make_attention(QUERIES, PAST + QUERIES, (None, PAST)),
    "window": make_attention(QUERIES, PAST + QUERIES, (PAST - 6, PAST), 1, 16, (0, 0, 0, 1)),
    "empty_rows": replace(make_attention(QUERIES, 23, (PAST - 50, PAST - 40)), masked_to_zero=True),
    "nan_guard": replace(make_attention(30, 11, (None, -4), 7), nan_to_zero=True),
    "bias": make_attention(19, 70, (None, None), 2, 9, (2660, 1330, 70, 1)),
}


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_schedule_matches_definition(algorithm, name):
    workload, index = WORKLOADS[name], list(WORKLOADS).index(name)
    target = replace(HOST, broadcast="lane") if index % 2 else HOST
    machine = Machine(target, 1 + 2 * (index % 3))
    configurations = list(algorithm.space(workload, machine))
    for configuration in configurations:
        configuration.check_legal(workload, machine)
    configuration = configurations[5 * index % len(configurations)]
    assert_matches_interpreter(configuration.schedule(workload, machine), workload, target)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_keys_outside_the_band_are_not_read(algorithm):
    workload = make_attention(5, 60, (20, 30))
    configuration = next(algorithm.space(workload, Machine(HOST, 4)))
    memory = harness.make_random_memory(workload)
    expected = harness.compute_expected(workload, memory)
    for array in memory[1:]:
        rows = array.view("float32")[: 60 * 40].reshape(60, 40)
        rows[:20] = rows[35:] = np.nan
    harness.assert_close(harness.run_kernel(workload, configuration, memory, threads=4), expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_fully_masked_range_of_keys_has_no_weight(algorithm):
    workload = make_attention(2, 60, (None, None), mask_strides=(0, 0, 60, 1))
    configuration = next(algorithm.space(workload, Machine(HOST, 4)))
    memory = harness.make_random_memory(workload)
    memory[3].view("float32")[:45] = memory[3].view("float32")[60:120] = -np.inf
    expected = harness.compute_expected(workload, memory)
    assert np.isnan(expected[..., 1, :]).all() and np.isfinite(expected[..., 0, :]).all()
    harness.assert_close(harness.run_kernel(workload, configuration, memory, threads=4), expected)


def test_weights_match_exp():
    scores = np.append(np.linspace(-100, 0, 100_000), [-np.inf, np.nan]).astype(np.float32)
    x = tir.placeholder("x", scores.shape)
    y = tir.compute("y", x.shape, lambda i: compute_weight(x[i], tir.const(0, "float32")))
    (actual,) = tir.build(tir.schedule([x], [y]))(scores)
    expected = np.exp(scores.astype(np.float64))
    is_large = scores > -8
    np.testing.assert_allclose(actual[is_large], expected[is_large], rtol=3e-7)
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2**-126)
    assert actual[-2] == 0


@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4", "neoverse-n1"])
@pytest.mark.parametrize(("group_size", "threads"), [(1, 1), (3, 2), (7, 16)])
def test_a_decoder_has_a_variant_for_each_regime(cpu, group_size, threads):
    target = tir.Target.parse(f"llvm -mcpu={cpu}")
    length, past = tir.Dim(1, 2048, 64, "length"), tir.Dim(0, 2048, 128, "past")
    workload = make_attention(length, past + length, (None, past), group_size, 64)
    default = choose_default_configuration(workload, target, threads)
    variants = choose_variants(workload, default, target, threads)
    for token_count, algorithm in ((1, SingleQueries), (512, QueryLanes)):
        bindings = {length.symbol: token_count, past.symbol: 300}
        (chosen,) = (x for c, x in variants if min(tir.substitute_sizes(c, bindings)) >= 1)
        assert isinstance(chosen, algorithm)

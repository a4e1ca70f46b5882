"""The gated matmul of a recurrent step, compared with its definition."""

import random

import numpy as np
import pytest

import schedules
import tir
from schedules.algorithms.gated.activations import approximate_activations
from tests.schedules.algorithms.test_algorithms import TARGETS
from tests.support.schedules import harness


def compute_sigmoid(x):
    return 1 / (1 + tir.exp(-x))


def make_workload(direction_count, row_count, gate_count, width, is_constant=True):
    x = tir.placeholder("x", (direction_count, row_count, 11))
    weight = tir.placeholder("w", (direction_count, gate_count, width, 11), constant=is_constant)
    k, shape = tir.axis("k", 11), (direction_count, row_count, gate_count, width)
    gates = tir.compute(
        "gates", shape, lambda d, b, g, j: tir.sum(x[d, b, k] * weight[d, g, j, k], k)
    )

    def compute_state(d, b, r, j):
        total = sum(compute_sigmoid(gates[d, b, g, j] + g) for g in range(gate_count))
        return tir.choose(r, [total, tir.apply("tanh", total - 1)])

    state = tir.compute("state", (*shape[:2], 2, width), compute_state)
    return schedules.Stages((x, weight), (state,))


WORKLOADS = [
    make_workload(2, 7, 4, 37),
    make_workload(1, 1, 3, 70),
    make_workload(1, 5, 1, 3, False),
]


def sample_configurations(workload, target):
    """Return the best configuration, and a random one for each partition."""
    ranked = [x for _, x in schedules.rank_configurations(workload, tir.Target.parse(target), 2)]
    assert ranked[0].name == "gated_matmul"
    candidates = [x for x in ranked if x.name == "gated_matmul"]
    random.Random(0).shuffle(candidates)
    return [ranked[0], *{x.partition: x for x in candidates}.values()]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_configurations_match_the_definition(workload):
    memory = harness.make_random_memory(workload)
    expected = harness.compute_expected(workload, memory)
    for target in TARGETS:
        for configuration in sample_configurations(workload, target)[
            : 1 if target != "llvm" else 4
        ]:
            harness.assert_close(
                harness.run_kernel(workload, configuration, memory, target), expected
            )


@pytest.mark.parametrize("board", ["neoverse-n1"], indirect=True)
def test_configurations_match_the_definition_on_arm(board):
    workload = WORKLOADS[0]
    memory = harness.make_random_memory(workload)
    built = [
        harness.build_kernel(workload, configuration, memory, board.target)
        for configuration in sample_configurations(workload, board.target)[:2]
    ]
    for (actual,) in board.run_all([(x.library, x.make_feeds(*arrays)) for x, arrays in built]):
        expected = harness.compute_expected(workload, memory)
        harness.assert_close(harness.view_output(workload, actual), expected)


@pytest.mark.parametrize(
    ("function", "reference"),
    [(compute_sigmoid, lambda x: 1 / (1 + np.exp(-x))), (lambda x: tir.apply("tanh", x), np.tanh)],
    ids=["sigmoid", "tanh"],
)
def test_short_activations_are_accurate(function, reference):
    magnitudes = np.geomspace(1e-30, 200, 100_000)
    values = np.float32([*magnitudes, *-magnitudes, 0, np.inf, -np.inf, np.nan])
    x = tir.placeholder("x", values.shape)
    exact = tir.compute("y", x.shape, lambda i: function(x[i]))
    short = approximate_activations(exact)
    assert short.body is not exact.body
    (actual,) = tir.build(tir.schedule([x], [short]))(values)
    np.testing.assert_allclose(actual, reference(values.astype("float64")), 4e-7, 2e-38)

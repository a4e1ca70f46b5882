"""Seeded programs with nested loops, branches, slice updates and state, against plain numpy."""

import random

import numpy as np
import pytest

import relay_like
from relay_like import Module, const, ops, var
from relay_like.interpreter import Evaluator
from relay_like.state import make_stateful
from tests.support.relay_like.graph_helpers import interpret_on_arena, make_values, plan_program
from tests.support.tolerance import assert_close

EXTENT = 4
SHAPE = (EXTENT, EXTENT)
WEIGHT = make_values(SHAPE) / 2


class NumpyBackend:
    add, transpose, tanh = map(staticmethod, (np.add, np.transpose, np.tanh))

    def project(self, x):
        return x @ WEIGHT.astype(np.float64)

    def update_row(self, x, source, row):
        result = x.copy()
        result[row] = source[row]
        return result

    def branch(self, flags, index, then_function, else_function):
        return then_function() if flags[index] else else_function()

    def loop(self, body, carried, trip_count):
        total = np.zeros(SHAPE)
        for index in range(trip_count):
            carried, stacked = body(index, carried)
            total = total + stacked * (index + 1)
        return [*carried, total]


class GraphBackend:
    add, transpose, tanh = map(staticmethod, (ops.add, ops.transpose, ops.tanh))

    def project(self, x):
        return ops.matmul(x, const(WEIGHT))

    def update_row(self, x, source, row):
        return ops.update_slice(x, ops.dynamic_slice(source, (row, 0), (1, EXTENT)), (row, 0))

    def branch(self, flags, index, then_function, else_function):
        predicate = ops.reshape(ops.dynamic_slice(flags, [index], [1]), ())
        return list(ops.cond(predicate, then_function, else_function))

    def loop(self, body, carried, trip_count):
        finals, (stacked,) = ops.loop(
            lambda index, values: ((result := body(index, list(values)))[0], [result[1]], None),
            carried,
            trip_count,
        )
        factors = ops.reshape(
            ops.add(ops.arange(stacked.shape[0], "float32"), const(1.0)), (-1, 1, 1)
        )
        return [*finals, ops.reshape(ops.reduce_sum(ops.multiply(stacked, factors), [0]), SHAPE)]


def run_block(backend, seed, values, indices, flags, depth=0):
    """Return two tensors computed from `values`. The structure depends only on `seed`."""
    rng, values = random.Random(seed), list(values)

    def run_nested(nested_seed, extra_values=(), extra_indices=()):
        scope = [*values, *extra_values], [*indices, *extra_indices]
        return run_block(backend, nested_seed, *scope, flags, depth + 1)

    def run_iteration(nested_seed, index, carried):
        results = run_nested(nested_seed, carried, [index])
        return results, results[nested_seed % 2]

    def choose_value():
        return values[-1 - min(int(rng.expovariate(0.6)), len(values) - 1)]

    kinds = ["add", "project", "transpose", "update", "update"] + ["branch", "loop"] * (depth < 2)
    for _ in range(rng.randint(3 - depth, 4 - depth)):
        a, b, index, first = (
            choose_value(),
            choose_value(),
            rng.choice(indices),
            rng.getrandbits(30),
        )
        match rng.choice(kinds):
            case "add":
                values.append(backend.tanh(backend.add(a, b)))
            case "project":
                values.append(backend.project(a))
            case "transpose":
                values.append(backend.transpose(a))
            case "update":
                values.append(backend.update_row(a, b, index))
            case "branch":
                branches = (lambda x=x: run_nested(x) for x in (first, first + 1))
                values += backend.branch(flags, index, *branches)
            case "loop":
                values += backend.loop(
                    lambda i, carried, x=first: run_iteration(x, i, carried), [a, b], index
                )
    return [values[-1], choose_value()]


def run_program(backend, seed, x, states, indices, flags):
    """Return the output and the two next states."""
    next_states = run_block(backend, seed, [x, *states], indices, flags)
    return [backend.add(next_states[0], x), *next_states]


def make_module(seed):
    x, first, second = (var(name, SHAPE) for name in ("x", "first", "second"))
    row, flags = var("row", (), "int64"), var("flags", (EXTENT,), "bool")
    indices = [ops.define_size(row, 0, EXTENT - 1, "row"), 2]
    outputs = run_program(GraphBackend(), seed, x, [first, second], indices, flags)
    mod = Module.of([x, row, flags, first, second], outputs, ["y", "first_out", "second_out"])
    pairs = {"first": "first_out", "second": "second_out"}
    return make_stateful(mod, pairs, {"second": make_values(SHAPE, 1)})


def list_runs(seed):
    """Yield the feeds, expected output and expected states of consecutive runs."""
    rng, states = np.random.default_rng(seed), [np.zeros(SHAPE), make_values(SHAPE, 1)]
    for row in (3, 0, 1):
        x, flags = make_values(SHAPE, 2 + row), rng.random(EXTENT) < 0.5
        y, *states = run_program(NumpyBackend(), seed, x.astype(float), states, [row, 2], flags)
        feeds = {"x": x, "row": np.array(row), "flags": flags}
        yield feeds, y.astype(np.float32), [state.astype(np.float32) for state in states]


def check_runs(model, seed):
    for feeds, y, states in list_runs(seed):
        assert_close(model.run(feeds), [y])
        assert_close(list(model.get_state().values()), states)


@pytest.mark.parametrize("seed", range(60))
def test_interpreters_match_numpy(seed):
    mod = make_module(seed)
    check_runs(Evaluator(mod), seed)
    program = plan_program(mod)
    check_runs(Evaluator(program.mod), seed)
    feeds, y, _ = next(list_runs(seed))
    assert_close(interpret_on_arena(program, feeds), [y])


@pytest.mark.parametrize("seed", range(60, 72))
def test_library_matches_numpy(seed):
    with relay_like.build(make_module(seed), threads=2).load(2) as model:
        check_runs(model, seed)

"""State in graphs: in-place updates, growth, and failed runs."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim, Module, const, ops, var
from relay_like.interpreter import Evaluator
from relay_like.state import make_stateful
from tests.support.relay_like.graph_helpers import make_values, plan_program
from tests.support.tolerance import assert_close

LOADERS = pytest.mark.parametrize("load", [lambda x: relay_like.build(x).load(), Evaluator])


def make_growing_cache():
    x, past = var("x", (2, Dim(1, 4), 3)), var("past", (2, Dim(0, 6), 3))
    present = ops.concat([past, ops.negative(x)], 1)
    mod = Module.of([x, past], [ops.reduce_sum(present, [1]), present], ["total", "present"])
    return make_stateful(mod, {"past": "present"})


def make_fixed_cache():
    """Return a module that updates a row of its state, and then reads at an unchecked index."""
    x, cache = var("x", (1, 3)), var("cache", (5, 3))
    position, index = var("position", (), "int64"), var("index", (1,), "int64")
    updated = ops.update_slice(cache, x, (ops.define_size(position, 0, 9, "position"), 0))
    outputs = [ops.take(updated, index, 0), updated, ops.add(position, const(1, "int64"))]
    mod = Module.of([x, index, cache, position], outputs, ["row", "updated", "next_position"])
    pairs = {"cache": "updated", "position": "next_position"}
    return make_stateful(mod, pairs, {"cache": np.full((5, 3), 7, np.float32)})


@LOADERS
def test_cache_grows_until_its_limit(load):
    model, chunks = load(make_growing_cache()), [make_values((2, n, 3)) for n in (3, 1, 2)]
    for count, chunk in enumerate(chunks, 1):
        expected = -np.concatenate(chunks[:count], 1)
        assert_close(model.run({"x": chunk}), [expected.sum(1)])
    with pytest.raises(UserError, match=r"7.*6.*reset"):
        model.run({"x": chunks[1]})
    np.testing.assert_array_equal(model.get_state()["past"], expected)
    model.reset_state()
    assert_close(model.run({"x": chunks[1]}), [-chunks[1][:, 0]])


@LOADERS
def test_failed_run_undoes_an_in_place_update(load):
    model, x = load(make_fixed_cache()), np.ones((1, 3), np.float32)
    assert model.run({"x": x, "index": np.array([0])})[0].tolist() == [[1, 1, 1]]
    with pytest.raises(UserError):
        model.run({"x": 2 * x, "index": np.array([5])})
    state = model.get_state()
    assert (state["position"], state["cache"][:, 0].tolist()) == (1, [1, 7, 7, 7, 7])


def test_updates_write_only_the_new_elements():
    growing, fixed = plan_program(make_growing_cache()), plan_program(make_fixed_cache())
    assert [x.is_in_place for x in growing.states + fixed.states] == [True, True, False]
    assert not any(kernel.is_copy for kernel in growing.kernels)
    assert max(kernel.output_size for kernel in fixed.kernels) == 3


@LOADERS
def test_sliding_window_reads_its_old_value(load):
    x, window = var("x", (1,)), var("window", (3,))
    shifted = ops.slice_axis(ops.concat([window, x], 0), 0, 1, None)
    mod = Module.of([x, window], [window, shifted], ["old", "new"])
    model = load(make_stateful(mod, {"window": "new"}))
    outputs = [model.run({"x": np.array([n], np.float32)})[0].tolist() for n in (1, 2, 3)]
    assert outputs == [[0, 0, 0], [0, 0, 1], [0, 1, 2]]


@LOADERS
def test_random_state_differs_in_each_run_and_iteration(load):
    _, stacked = ops.loop(lambda index, carried: ([], [ops.random_state()], None), [], 3)
    model = load(Module.of([], stacked))
    first, second = (model.run({})[0].tolist() for _ in range(2))
    assert len({tuple(pair) for pair in first + second}) == 6
    model.set_seed(0)
    assert (model.run({})[0].tolist(), model.get_state()) == (first, {})


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"hidden": "y"}, "'hidden', which is not an input"),
        ({"x": "z"}, "'z', which is not an output"),
        ({"x": "y"}, "cannot be the next value of the state 'x'"),
        (["x"], "must map each input to an output"),
    ],
)
def test_invalid_pairs_are_rejected(pairs, message):
    x = var("x", (2,))
    with pytest.raises(UserError, match=message):
        make_stateful(Module.of([x], [ops.concat([x, x], 0)], ["y"]), pairs)

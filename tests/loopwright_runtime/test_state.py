"""The state of a context, in libraries whose kernels are in C."""

import re

import numpy as np
import pytest

from loopwright_runtime import UserError, load
from tests.loopwright_runtime.test_dynamic_shapes import get_resident_bytes
from tests.support.loopwright_runtime.kernels import IN, OUT, make_library
from tests.support.loopwright_runtime.programs import (
    make_call,
    make_decoder_feeds,
    make_decoder_library,
    make_words,
)
from tir import Dim
from tir.linker.program import Address, Checkpoint, EntryPoint, LoadSize, StateTensor

STATE = Address("state")
INITIAL_STATE = {"cache": [[], []], "count": 100, "total": [0]}


@pytest.fixture(scope="module")
def decoder_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "m.so"
    make_decoder_library().export_library(path)
    return path


@pytest.fixture
def model(decoder_path):
    with load(decoder_path, 2) as model:
        yield model


def get_lists(model):
    return {name: array.tolist() for name, array in model.get_state().items()}


def load_stateful(inputs, outputs, steps, *states, weights=b""):
    entry = EntryPoint("main", inputs, outputs, steps, 0, states)
    return make_library(entry, weights=weights).load(1)


def test_runs_update_the_state_and_reset_restores_it(model):
    assert list(map(str, model.states)) == [
        "'cache': int64[2, past=0..8]",
        "'count': int64[]",
        "'total': int64[1]",
    ]
    for _ in range(2):
        assert get_lists(model) == INITIAL_STATE
        for tokens in [(1, 2), (3,), (4,)]:
            model.run(make_decoder_feeds(*tokens))
        cache = [[1, 2, 3, 4], [-1, -2, -3, -4]]
        assert get_lists(model) == {"cache": cache, "count": 103, "total": [306]}
        model.reset_state()


def test_contexts_share_no_state(model, decoder_path):
    model.run(make_decoder_feeds(1))
    assert get_lists(load(decoder_path, 1)) == INITIAL_STATE
    assert get_lists(load(decoder_path, share_with=model)) == INITIAL_STATE


def test_failed_and_timed_runs_leave_the_state_unchanged(model):
    model.run(make_decoder_feeds(*range(6)))
    expected = get_lists(model)
    with pytest.raises(UserError, match="an index is out of range"):
        model.run(make_decoder_feeds(7, delay=-1))
    with pytest.raises(UserError, match="would grow to 9 along past, past its limit 8: call reset"):
        model.run(make_decoder_feeds(7, 8, 9))
    model.time(make_decoder_feeds(7, 8), runs=3)
    model.profile(make_decoder_feeds(7, 8), runs=3)
    assert get_lists(model) == expected
    assert model.run(make_decoder_feeds(7, 8))[0].tolist() == [0, 1]


def test_only_set_seed_and_runs_change_the_random_state(model):
    model.set_seed(2**63 + 5)
    model.run(make_decoder_feeds(1))
    model.reset_state()
    assert model.run(make_decoder_feeds(1))[0].view(np.uint64).tolist() == [2**63 + 5, 1]
    with pytest.raises(UserError, match="seed must be an integer from 0"):
        model.set_seed(-1)


def test_set_state_replaces_the_named_states(model):
    model.run(make_decoder_feeds(1))
    model.set_state({"cache": np.arange(6).reshape(3, 2).T, "count": 5})
    model.run(make_decoder_feeds(9))
    assert get_lists(model) == {"cache": [[0, 2, 4, 9], [1, 3, 5, -9]], "count": 6, "total": [107]}
    model.set_state(INITIAL_STATE)
    assert get_lists(model) == INITIAL_STATE


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"cach": 1}, "unknown state 'cach': did you mean 'cache'?"),
        ({"total": np.zeros(1)}, "state 'total' must be int64, but got float64"),
        ({"total": [1, 2]}, "state 'total' must have the shape (1,)"),
        ({"cache": [[1] * 9] * 2}, "axis 1 of state 'cache' has size 9, expected past in 0..8"),
        ({"cache": [[1]]}, "axis 0 of state 'cache' has size 1, expected 2"),
    ],
)
def test_invalid_set_state_changes_nothing(model, arrays, message):
    with pytest.raises(UserError, match=re.escape(message)):
        model.set_state({"count": 1, **arrays})
    assert get_lists(model) == INITIAL_STATE


def test_batch_is_free_after_a_reset_and_then_must_match():
    batch = Dim(1, 4, name="batch")
    states = [StateTensor(x, (batch, 2), "int64", (batch, 2), (4, 2), False, 0) for x in "hc"]
    steps = [
        make_call("add_words", IN, Address("state", x), Address("next_state", x), 2 * batch)
        for x in range(2)
    ]
    model = load_stateful([make_words("x", batch, 2)], [], steps, *states, weights=np.array([3, 4]))
    assert get_lists(model) == {"h": [[3, 4]], "c": [[3, 4]]}
    model.time({"x": np.ones((4, 2), np.int64)}, runs=1)
    model.run({"x": [[1, 1], [2, 2]]})
    assert get_lists(model)["h"] == [[4, 5], [5, 6]]
    with pytest.raises(UserError, match="inputs have batch = 1, but the state has batch = 2"):
        model.run({"x": [[1, 1]]})
    with pytest.raises(UserError, match="change from 2 to 1, which resizes the state 'c'"):
        model.set_state({"h": [[1, 1]]})
    with pytest.raises(UserError, match="state 'c' has size 3, expected batch = 1"):
        model.set_state({"h": [[1, 1]], "c": [[1, 1]] * 3})
    model.reset_state()
    model.set_state({"h": [[1, 1]] * 3})
    assert get_lists(model) == {"h": [[1, 1]] * 3, "c": [[3, 4]] * 3}


def test_input_and_output_axes_may_depend_on_the_state():
    past = Dim(0, 3, name="past")
    state = StateTensor("cache", (past,), "int64", (past + 1,), (4,), True)
    steps = [make_call("copy_words", IN, OUT, past + 1)]
    model = load_stateful([make_words("mask", past + 1)], [make_words("y", past + 1)], steps, state)
    assert [model.run({"mask": mask})[0].tolist() for mask in ([5], [6, 7])] == [[5], [6, 7]]
    message = "has size 2, expected past + 1 = 3, with past in 0..3 set by the state"
    with pytest.raises(UserError, match=re.escape(message)):
        model.run({"mask": [1, 1]})


def test_data_dependent_growth_is_checked():
    past, count = Dim(0, 3, name="past"), Dim(0, 3)
    state = StateTensor("cache", (past,), "int64", (past + count,), (6,), True)
    model = load_stateful([make_words("x")], [], [LoadSize(count.symbol, IN, "x")], state)
    model.run({"x": 2})
    with pytest.raises(UserError, match="would grow to 4"):
        model.run({"x": 2})
    assert model.get_state()["cache"].shape == (2,)


def test_overlapping_strided_checkpoints_are_restored_in_reverse_order():
    column = Address("state", 0, 8)
    steps = [
        Checkpoint(column, (3, 1), (24, 8), 8),
        *(make_call("store_size", Address("state", 0, 8 + 24 * row), -1) for row in range(3)),
        Checkpoint(STATE, (2, 2), (24, 8), 8),
        make_call("store_size", column, -2),
        make_call("reject_negative", IN),
    ]
    state = StateTensor("s", (3, 3), "int64", (3, 3), (3, 3), True, 0)
    model = load_stateful([make_words("x")], [], steps, state, weights=np.arange(9))
    with pytest.raises(UserError):
        model.run({"x": -1})
    assert model.get_state()["s"].ravel().tolist() == list(range(9))
    model.run({"x": 1})
    assert model.get_state()["s"][:, 1].tolist() == [-2, -1, -1]


def test_large_states_take_memory_only_where_they_were_written():
    resident_before, size = get_resident_bytes(), 1 << 27
    growing = make_decoder_library(size).load(1)
    last = Address("state", 0, 8 * (size - 1))
    steps = [
        Checkpoint(last, (), (), 8),
        make_call("add_size", last, 1),
        make_call("copy_word", last, OUT),
    ]
    state = StateTensor("s", (size,), "int64", (size,), (size,), True)
    static = load_stateful([], [make_words("y")], steps, state)
    for _ in range(2):
        growing.run(make_decoder_feeds(1))
        assert get_lists(growing)["cache"] == [[1], [-1]]
        assert [static.run({})[0] for _ in range(2)] == [1, 2]
        growing.reset_state()
        static.reset_state()
    assert get_resident_bytes() - resident_before < 32 << 20


def test_model_without_state_accepts_the_state_calls():
    model = load_stateful([], [], [])
    assert model.description["format"] == 1
    model.reset_state()
    model.set_seed(1)
    model.set_state(model.get_state())
    with pytest.raises(UserError, match="unknown state 'h': The model has no state"):
        model.set_state({"h": 1})

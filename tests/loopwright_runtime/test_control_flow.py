"""Branches, loops, checks and data-dependent shapes, in libraries whose kernels are in C."""

import itertools
import re
import threading

import numpy as np
import pytest

from loopwright_runtime import Dimension, UserError, read_attachment
from tests.loopwright_runtime.test_dynamic_shapes import get_resident_bytes
from tests.support.loopwright_runtime.kernels import IN, OUT, make_library
from tests.support.loopwright_runtime.programs import (
    make_call,
    make_decoder_feeds,
    make_decoder_library,
    make_range_library,
    make_words,
)
from tests.support.loopwright_runtime.signals import send_signals
from tir import Dim, sizes
from tir.linker.program import Address, Branch, Check, EntryPoint, LoadSize, Loop, TensorType
from tir.linker.size_bounds import compute_upper_bound


def load_program(inputs, outputs, steps, arena_bytes=0):
    return make_library(EntryPoint("main", inputs, outputs, steps, arena_bytes)).load(1)


def test_nested_loops_and_branches_recompute_their_sizes():
    n, row, column, width = Dim(0, 9), Dim(0, 8), Dim(0, 99), Dim(0, 100)
    inner = Loop(column.symbol, width, None, [make_call("add_size", OUT, row * column // 2 + n)])
    body = [
        LoadSize(width.symbol, Address("input", 0, 8 * row), "the width"),
        Branch(Address("input", 1, row), [inner], [make_call("add_size", OUT, -width)]),
    ]
    steps = [make_call("store_size", OUT, 0), Loop(row.symbol, n, None, body)]
    inputs = [make_words("widths", n), TensorType("flags", (n,), "bool")]
    model = load_program(inputs, [make_words("sum")], steps)
    assert model.description["format"] == 3
    rng = np.random.default_rng(0)
    for size in range(10):
        widths, flags = rng.integers(0, 20, size), rng.random(size) < 0.7
        expected = sum(
            sum(i * j // 2 + size for j in range(widths[i])) if flags[i] else -widths[i]
            for i in range(size)
        )
        assert model.run({"widths": widths, "flags": flags})[0] == expected
    seconds = model.profile({"widths": [5, 5], "flags": np.ones(2, bool)}, runs=3)
    assert [x > 0 for x in seconds] == [True, True, False]
    assert [x["symbol"] for x in model.kernels()] == ["store_size", "add_size", "add_size"]
    with pytest.raises(UserError, match=r"^the width is -4, outside the range 0 to 100$"):
        model.run({"widths": [1, -4], "flags": np.ones(2, bool)})


def test_loop_with_a_predicate_counts_its_iterations_up_to_the_limit():
    index, count = Dim(0, 3), Dim(0, 4)
    body = [make_call("store_size", Address("output", 0, 8 * index), index * index)]
    loop = Loop(index.symbol, None, Address("input", 0, index), body, count.symbol, "'w'", "do so")
    model = load_program([TensorType("flags", (5,), "bool")], [make_words("y", count)], [loop])
    for length in range(5):
        (y,) = model.run({"flags": np.arange(5) < length})
        assert y.tolist() == [x * x for x in range(length)]
    with pytest.raises(UserError, match=r"^'w' would exceed its limit of 4 iterations: do so$"):
        model.run({"flags": np.ones(5, bool)})


def test_check_formats_its_values_and_keeps_text():
    n = Dim(0, 9)
    steps = [Check((1, 5 - n), "{{%s\x1b}} {} > {}", (2 * n, 8))]
    model = load_program([make_words("x", n)], [], steps)
    assert model.run({"x": [0] * 4}) == []
    with pytest.raises(UserError, match=re.escape(r"{%s\x1b} 10 > 8")):
        model.run({"x": [0] * 5})


def test_symbol_of_a_branch_is_out_of_scope_after_it():
    size = Dim(0, 9)
    steps = [Branch(IN, [LoadSize(size.symbol, IN, "x")], [])]
    with pytest.raises(ValueError, match="outside the scope"):
        load_program([make_words("x")], [make_words("y", size)], steps)


def test_data_dependent_output_takes_memory_for_its_actual_shape():
    resident_before = get_resident_bytes()
    model = make_range_library().load(1)
    assert model.outputs[0].shape == (Dimension("size0", 0, 2**31 - 1, 46341),)
    assert model.compute_output_shapes({"count": 3}) == [(2**31 - 1,), ()]
    counts = [3, 0, 20_000, 1]
    results = [model.run({"count": count}) for count in counts]
    for count, (values, length) in zip(counts, results, strict=True):
        np.testing.assert_array_equal(values, np.arange(count), strict=True)
        assert length == count
    assert len(model.time({"count": 3}, runs=2).seconds) == 2
    assert get_resident_bytes() - resident_before < 32 << 20


def test_out_has_the_bound_and_the_result_is_a_view_of_it():
    model = make_range_library(5).load(1)
    out = [np.full(5, -1), np.empty((), np.int64)]
    values, length = model.run({"count": 2}, out=out)
    assert (values.tolist(), out[0].tolist()) == ([0, 1], [0, 1, -1, -1, -1])
    assert values.base is out[0] and length is out[1]
    with pytest.raises(UserError, match="is 6, outside the range 0 to 5: raise max_dynamic_size"):
        model.run({"count": 6})


def test_upper_bound_follows_the_known_symbols():
    n, count = Dim(0, 6), Dim(0, 5)
    least = sizes.minimum(count, n)
    for size in [least, n - least, 2 * least + n, (least * n + 1) // 2, n // (count + 1)]:
        bound = compute_upper_bound(size, {n.symbol})
        for value in range(7):
            known = {n.symbol: value}
            values = [sizes.evaluate_size(size, known | {count.symbol: x}) for x in range(6)]
            assert sizes.evaluate_size(bound, known) == max(values)


@pytest.mark.parametrize("method", ["run", "time", "profile"])
def test_signal_handler_interrupts_an_endless_loop(method):
    model = make_decoder_library().load(2)
    model.run(make_decoder_feeds(1))
    expected = model.get_state()
    calls = itertools.count(1)

    def interrupt_second_call(*_):
        """The first call returns, so the run continues."""
        if next(calls) == 2:
            raise KeyboardInterrupt

    for _ in range(2):
        calls = itertools.count(1)
        with send_signals(interrupt_second_call), pytest.raises(KeyboardInterrupt):
            getattr(model, method)(make_decoder_feeds(2, delay=10**9))
    np.testing.assert_equal(model.get_state(), expected)
    assert model.run(make_decoder_feeds(3, delay=100))[0].tolist() == [0, 1]


def test_signal_handler_that_uses_the_running_model_gets_an_error():
    model = make_decoder_library().load(1)
    with (
        send_signals(lambda *_: model.reset_state()),
        pytest.raises(UserError, match="the model is running on this thread"),
    ):
        model.run(make_decoder_feeds(2, delay=10**9))


def test_threads_get_their_own_data_dependent_outputs():
    model, results = make_range_library().load(1), {}

    def run_repeatedly(count):
        results[count] = {tuple(model.run({"count": count})[0]) for _ in range(200)}

    threads = [threading.Thread(target=run_repeatedly, args=(count,)) for count in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {count: {tuple(range(count))} for count in range(4)}


def test_attachments_are_read_without_loading(tmp_path):
    entry = EntryPoint(
        "main", [], [make_words("y")], [make_call("copy_word", Address("weights"), OUT)]
    )
    attachments = {"a": b"first", "empty": b"", "b": bytes(range(256))}
    library = make_library(entry, weights=np.array([42]), attachments=attachments)
    library.export_library(tmp_path / "m.so")
    assert {name: read_attachment(tmp_path / "m.so", name) for name in attachments} == attachments
    assert library.load(1).run({})[0] == 42
    with pytest.raises(UserError, match="has no attachment 'c'"):
        read_attachment(tmp_path / "m.so", "c")

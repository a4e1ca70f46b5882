"""Libraries with state, control flow and data-dependent shapes, built from the C kernels."""

import numpy as np

from loopwright_runtime import RANDOM_STATE
from tests.support.loopwright_runtime.kernels import IN, OUT, make_library
from tir import Dim
from tir.linker.program import (
    Address,
    Call,
    Checkpoint,
    EntryPoint,
    LoadSize,
    Loop,
    StateTensor,
    TensorType,
)


def make_call(symbol, *args):
    """Return a call of the kernel `symbol`. An argument that is not an address is a size."""
    return Call(symbol, tuple(x if isinstance(x, Address) else Address("size", 0, x) for x in args))


def make_words(name, *shape):
    return TensorType(name, shape, "int64")


def make_decoder_library(max_length=8, target="llvm"):
    """Return a library with one state of each kind, whose run ends in a loop and a check.

    A run appends the two rows of `tokens` to `cache`, adds 1 to `count` in place, adds `count` to
    `total`, and returns the random state. It then loops `delay` times, or fails if `delay` is
    negative. `count` starts at 100.
    """
    n, past = Dim(1, max_length, name="n"), Dim(0, max_length, name="past")
    delay, index = Dim(0, 2**31 - 1), Dim(0, 2**31 - 1)
    row_bytes = 8 * 2 * max_length
    states = [
        StateTensor(RANDOM_STATE, (2,), "uint64", (2,), (2,), True),
        StateTensor("cache", (2, past), "int64", (2, past + n), (2, 2 * max_length), True),
        StateTensor("count", (), "int64", (), (), True, initial_offset=8),
        StateTensor("total", (1,), "int64", (1,), (1,), False),
    ]
    random, count, total = (Address("state", x) for x in (0, 2, 3))
    steps = [
        make_call("copy_words", random, OUT, 2),
        Checkpoint(random, (2,), (8,), 8),
        make_call("add_size", Address("state", 0, 8), 1),
        *(
            make_call(
                "copy_words",
                Address("input", 0, 8 * n * row),
                Address("state", 1, row * row_bytes + 8 * past),
                n,
            )
            for row in range(2)
        ),
        Checkpoint(count, (), (), 8),
        make_call("add_size", count, 1),
        make_call("add_words", count, total, Address("next_state", 3), 1),
        make_call("reject_negative", Address("input", 1)),
        LoadSize(delay.symbol, Address("input", 1), "the delay"),
        Loop(index.symbol, delay * delay, None, [make_call("clear", Address("arena"))]),
    ]
    inputs = [make_words("tokens", 2, n), make_words("delay")]
    entry = EntryPoint("main", inputs, [make_words("random", 2)], steps, 8000, states)
    return make_library(entry, weights=np.array([7, 100]), target=target)


def make_decoder_feeds(*tokens, delay=0):
    return {"tokens": [list(tokens), [-token for token in tokens]], "delay": delay}


def make_range_library(max_count=2**31 - 1, target="llvm"):
    """Return a library whose outputs are `range(count)`, computed in a loop, and `count`."""
    count, index = Dim(0, max_count), Dim(0, max_count - 1)
    steps = [
        LoadSize(count.symbol, IN, "the count", "raise max_dynamic_size"),
        Loop(
            index.symbol,
            count,
            None,
            [make_call("store_size", Address("output", 0, 8 * index), index)],
        ),
        make_call("copy_word", IN, Address("output", 1)),
    ]
    outputs = [make_words("values", count), make_words("length")]
    return make_library(EntryPoint("main", [make_words("count")], outputs, steps), target=target)

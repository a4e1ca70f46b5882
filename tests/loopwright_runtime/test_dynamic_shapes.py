"""Libraries with dynamic shapes, run from Python. Their kernels are written in C."""

import random
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from loopwright_runtime import Dimension, TensorSpec, UserError
from tests.support.loopwright_runtime import kernels
from tests.support.loopwright_runtime.kernels import IN, OUT, make_dynamic_feeds
from tir import Dim, sizes
from tir.linker.library import Address, Call, EntryPoint, TensorType


@pytest.fixture(scope="module")
def model():
    with kernels.make_dynamic_library().load(2) as model:
        yield model


def test_specs_and_description_give_the_ranges(model):
    batch, width = Dimension("batch", 0, 8, 3), Dimension("4 * n + 1", 5, 401, 41)
    assert model.inputs[0] == TensorSpec("x", (batch, width), "float32")
    assert str(model.inputs[0]) == "'x': float32[batch=0..8, 4 * n + 1=5..401]"
    assert (model.inputs[0].typical_shape, model.inputs[0].nbytes) == ((3, 41), 8 * 401 * 4)
    assert model.description["format"] == 2
    assert model.description["entries"][0]["symbols"] == [
        {"name": "batch", "min": 0, "max": 8, "typical": 3},
        {"name": "n", "min": 1, "max": 100, "typical": 10},
    ]


@pytest.mark.parametrize("shape", [(0, 5), (0, 401), (1, 5), (3, 41), (8, 401)])
def test_outputs_have_the_shapes_of_the_call(model, shape):
    feeds = make_dynamic_feeds(shape)
    expected = feeds["x"] + feeds["y"]
    np.testing.assert_array_equal(model.run(feeds)[0], expected, strict=True)
    assert model.compute_output_shapes(feeds) == [shape]
    transposed = {name: np.asfortranarray(array) for name, array in feeds.items()}
    np.testing.assert_array_equal(model.run(transposed)[0], expected, strict=True)
    for out in (np.empty(shape, np.float32, order="F"), feeds["x"]):
        assert model.run(feeds, out=[out])[0] is out
        np.testing.assert_array_equal(out, expected)


def test_out_must_have_the_shape_of_the_call(model):
    with pytest.raises(UserError, match=r"'sum': float32\[2, 5\], but got float32\[8, 401\]"):
        model.run(make_dynamic_feeds((2, 5)), out=[np.empty((8, 401), np.float32)])


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "message"),
    [
        ((9, 5), (9, 5), "axis 0 of input 'x' has size 9, expected batch with batch in 0..8"),
        ((1, 1), (1, 1), "axis 1 of input 'x' has size 1, expected 4 * n + 1 with n in 1..100"),
        ((1, 405), (1, 405), "has size 405, expected 4 * n + 1 with n in 1..100"),
        ((1, 6), (1, 6), "has size 6, expected 4 * n + 1 with n in 1..100"),
        (
            (1, 5),
            (1, 9),
            "axis 1 of input 'y' has size 9, expected 4 * n + 1 = 5, "
            "with n in 1..100 set by axis 1 of input 'x'",
        ),
        ((1, 5), (5,), "must have 2 axes, but has the shape (5,)"),
    ],
)
def test_invalid_shape_is_rejected_before_any_write(model, x_shape, y_shape, message):
    feeds = {"x": np.ones(x_shape, np.float32), "y": np.ones(y_shape, np.float32)}
    out = np.zeros(x_shape, np.float32)
    for call in (lambda: model.run(feeds, out=[out]), lambda: model.time(feeds, runs=1)):
        with pytest.raises(UserError, match=re.escape(message)):
            call()
    assert not out.any()


def test_skipped_calls_take_no_time(model):
    for batch, expected in [(0, [False, False]), (1, [True, False]), (2, [False, True])]:
        feeds = make_dynamic_feeds((batch, 401))
        assert [seconds > 0 for seconds in model.profile(feeds, runs=3)] == expected
        assert len(model.time(feeds, runs=2).seconds) == 2


def test_more_shapes_than_the_cache_holds(model, monkeypatch):
    monkeypatch.setattr("loopwright_runtime.model._MAX_CACHED_SHAPES", 4)
    for width in [*range(5, 45, 4)] * 2:
        feeds = make_dynamic_feeds((7, width))
        np.testing.assert_array_equal(model.run(feeds)[0], feeds["x"] + feeds["y"])
    assert len(model._get_entry("main").cached_shapes) <= 4


def test_c_code_evaluates_sizes_as_python_does():
    formulas = [
        lambda a, b, low, high: (a - 7) // 3,
        lambda a, b, low, high: (a * b - 40) // (b + 1) + a % 4,
        lambda a, b, low, high: low(a, 2 * b) * high(a - b, 3) - (a + 1) // 2,
        lambda a, b, low, high: a * a * (2**40) - b,
        lambda a, b, low, high: (a + 5) // high(b, 1),
        lambda a, b, low, high: -12,
    ]
    a, b = Dim(0, 20), Dim(0, 9)
    args = [Address("size", 0, f(a, b, sizes.minimum, sizes.maximum)) for f in formulas]
    calls = [Call("addresses", (Address("output", 0, 8 * x), *args[x : x + 3])) for x in (0, 3)]
    inputs = [TensorType("x", (a * b, 20 - a, b, 2), "uint8")]
    outputs = [TensorType("values", (6,), "int64"), TensorType("y", ((a + b) // 3,), "uint8")]
    model = kernels.make_library(EntryPoint("main", inputs, outputs, calls)).load(1)
    assert model.inputs[0].shape[2].text == "x_axis2"
    rng = random.Random(0)
    for a, b in [(0, 0), (20, 9), *((rng.randint(0, 20), rng.randint(0, 9)) for _ in range(50))]:
        values, y = model.run({"x": np.empty((a * b, 20 - a, b, 2), np.uint8)})
        assert values.tolist() == [formula(a, b, min, max) for formula in formulas]
        assert y.shape == ((a + b) // 3,)
    with pytest.raises(UserError, match=r"axis 0 of input 'x' has size 5, expected .* = 6"):
        model.run({"x": np.empty((5, 18, 3, 2), np.uint8)})
    with pytest.raises(UserError, match="axis 3 of input 'x' has size 1, expected 2"):
        model.run({"x": np.empty((6, 18, 3, 1), np.uint8)})


@pytest.mark.parametrize("name", ['é */ "%s%n" \\ ??/ \U0001f600', "a\n#error\0b", "n" * 1000])
def test_symbol_and_input_names_stay_text(name):
    inputs = [TensorType(name, (Dim(1, 4, name=name),), "uint8")]
    model = kernels.make_library(EntryPoint("main", inputs, [], [])).load(1)
    assert model.inputs[0].shape[0].text == name
    with pytest.raises(UserError, match=r"has size 5, expected .* in 1\.\.4") as error:
        model.run({name: np.zeros(5, np.uint8)})
    assert name in str(error.value) or not name.isprintable() or len(name) > 100


def test_undetermined_or_conflicting_symbols_are_rejected():
    n, x = Dim(1, 4, name="n"), TensorType("x", (3,), "uint8")
    with pytest.raises(UserError, match=r"no input shape determines n in 1\.\.4"):
        kernels.make_library(EntryPoint("main", [x], [TensorType("y", (n,), "uint8")], []))
    x = TensorType("x", (n, Dim(1, 5, name="n")), "uint8")
    with pytest.raises(UserError, match="two dimensions named 'n' differ"):
        kernels.make_library(EntryPoint("main", [x], [], []))


def test_output_buffers_do_not_accumulate_over_shapes():
    n = Dim(1, 1000)
    inputs, outputs = [TensorType("x", (n,), "int64")], [TensorType("y", (n, 1 << 16), "int64")]
    entry = EntryPoint("main", inputs, outputs, [Call("copy_word", (IN, OUT))])
    model = kernels.make_library(entry).load(1)
    tracemalloc.start()
    try:
        for size in [*range(1, 65), *range(64, 0, -1)]:
            (y,) = model.run({"x": np.full(size, size)})
            assert (y.shape, y[0, 0]) == ((size, 1 << 16), size)
            del y
        assert tracemalloc.get_traced_memory()[0] < 33 << 20
    finally:
        tracemalloc.stop()


def get_resident_bytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_arena_larger_than_the_machine_is_resident_only_where_used():
    n, arena_bytes = Dim(1, 2**31 - 1), 1 << 40
    temporary = Address("arena", 0, arena_bytes // 2)
    calls = [Call("copy_word", (IN, temporary)), Call("copy_word", (temporary, OUT))]
    x = [TensorType("x", (n,), "int64")]
    library = kernels.make_library(EntryPoint("main", x, x, calls, arena_bytes))
    resident_before = get_resident_bytes()
    with library.load(2) as model:
        assert model.run({"x": [7]})[0].tolist() == [7]
        assert get_resident_bytes() - resident_before < 32 << 20

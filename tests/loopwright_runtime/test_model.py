"""The inputs, outputs and errors of `Model.run`."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loopwright_runtime import TensorSpec, UserError
from tests.support.loopwright_runtime import kernels
from tests.support.loopwright_runtime.kernels import (
    IN,
    OUT,
    SIZE,
    make_float_specs,
    make_integer_specs,
)
from tir.linker.library import Address, Call, EntryPoint

X = np.arange(SIZE, dtype=np.float32)


@pytest.fixture(scope="module")
def model():
    """Yield a model with mirrored = reversed(x) + 1, doubled = x + x, and an entry "lookup"."""
    main = [Call("mirror", (IN, OUT)), Call("add", (IN, IN, Address("output", 1)))]
    lookup = [Call("gather", (IN, Address("input", 1), OUT), {"nodes": ["/embed/Gather"]})]
    library = kernels.make_library(
        EntryPoint("main", make_float_specs("x"), make_float_specs("mirrored", "doubled"), main),
        EntryPoint(
            "lookup",
            make_float_specs("table") + make_integer_specs("ids"),
            make_float_specs("rows"),
            lookup,
        ),
    )
    with library.load(threads=2) as loaded:
        yield loaded


def assert_outputs(outputs, x=X):
    np.testing.assert_array_equal(outputs[0], x[::-1] + 1)
    np.testing.assert_array_equal(outputs[1], x + x)


def make_unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype)
    copy[...] = array
    assert not copy.flags.aligned
    return copy


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: np.repeat(x, 2)[::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(x.tobytes(), np.float32),
        lambda x: x.astype(">f4"),
        make_unaligned,
        memoryview,
        np.ndarray.tolist,
    ],
)
def test_run_accepts_array_likes_with_matching_shape_and_dtype(model, convert):
    assert_outputs(model.run({"x": convert(X)}))


def test_run_accepts_npz_file(model, tmp_path):
    np.savez(tmp_path / "in.npz", x=X)
    with np.load(tmp_path / "in.npz") as feeds:
        assert_outputs(model.run(feeds))


def test_later_run_does_not_modify_earlier_outputs(model):
    first = model.run({"x": X})
    model.run({"x": -X})
    assert_outputs(first)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"missing input 'x'\. The model takes 'x': float32\[1000\]"),
        ({"x": X, "y": X}, "unknown input 'y'"),
        ({"X": X}, "missing input 'x'; unknown input 'X'"),
        ({"x": X[None]}, r"shape \(1000,\), but has \(1, 1000\)"),
        ({"x": X.astype(np.float64)}, "must be float32, but got float64"),
        ({"x": None}, "must be float32, but got NoneType"),
        ({"x": [[1], [2, 3]]}, "cannot be read as an array"),
        (X, "must be a dict from name to array, not ndarray"),
    ],
)
def test_invalid_inputs_are_reported(model, feeds, message):
    with pytest.raises(UserError, match=message):
        model.run(feeds)


def test_python_floats_are_not_truncated_to_indices(model):
    with pytest.raises(UserError, match="'ids' must be int64, but got float64"):
        model.run({"table": X, "ids": [0.5] * SIZE}, entry="lookup")


@pytest.mark.parametrize("convert", [np.copy, make_unaligned, lambda x: np.repeat(x, 2)[::2]])
def test_out_arrays_are_filled_and_returned(model, convert):
    out = [convert(X), convert(X)]
    returned = model.run({"x": X}, out=out)
    assert all(a is b for a, b in zip(returned, out, strict=True))
    assert_outputs(out)


@pytest.mark.parametrize("shift", [0, 1, SIZE - 1])
def test_out_may_overlap_an_input(model, shift):
    memory = np.concatenate([X, X])
    assert_outputs(model.run({"x": memory[:SIZE]}, out=[memory[shift : shift + SIZE], X.copy()]))


def test_out_arrays_may_interleave_but_not_overlap(model):
    memory = np.empty(2 * SIZE, np.float32)
    assert_outputs(model.run({"x": X}, out=[memory[::2], memory[1::2]]))
    with pytest.raises(UserError, match="'mirrored' and 'doubled' overlap"):
        model.run({"x": X}, out=[memory[1 : SIZE + 1], memory[:SIZE]])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (X.copy(), "out must be a list"),
        ([X.copy()], "out must be a list"),
        ([X.copy(), X[1:].copy()], r"'doubled'.*but got float32\[999\]"),
        ([X.copy(), X.astype(int)], r"but got int64\[1000\]"),
        ([X.copy(), np.frombuffer(X.tobytes(), np.float32)], "read-only"),
        ([X.copy(), None], "NoneType"),
    ],
)
def test_invalid_out_arrays_are_reported(model, out, message):
    with pytest.raises(UserError, match=message):
        model.run({"x": X}, out=out)


@pytest.mark.parametrize("position", [0, SIZE - 1])
def test_out_of_range_index_reports_node_and_model_remains_usable(model, position):
    ids = np.arange(SIZE)[::-1].copy()
    bad = ids.copy()
    bad[position] = SIZE
    with pytest.raises(UserError, match=r"out of range.*/embed/Gather"):
        model.run({"table": X, "ids": bad}, entry="lookup")
    np.testing.assert_array_equal(model.run({"table": X, "ids": ids}, entry="lookup")[0], X[ids])


def test_unknown_entry_error_lists_entry_points(model):
    with pytest.raises(
        UserError, match="no entry point 'pack': the entry points are 'main', 'lookup'"
    ):
        model.run({}, entry="pack")


def test_run_supports_scalars_and_empty_tensors():
    inputs = [TensorSpec("n", (), "int64"), TensorSpec("none", (0, 3), "float32")]
    entry = EntryPoint("main", inputs, inputs, [Call("copy_word", (IN, OUT))])
    with kernels.make_library(entry).load() as model:
        for scalar in (7, np.int64(7), np.array(7)):
            scalar_output, empty = model.run({"n": scalar, "none": np.empty((0, 3), np.float32)})
            assert (scalar_output.shape, scalar_output, empty.shape) == ((), 7, (0, 3))


@pytest.mark.parametrize(
    "make_view", [lambda y: y, lambda y: y[:1][::-1], memoryview, np.from_dlpack]
)
def test_large_output_buffer_is_reused_only_when_unreferenced(make_view):
    large_spec = TensorSpec("big", (2**19,), "int64")
    entry = EntryPoint(
        "main", [TensorSpec("n", (), "int64")], [large_spec], [Call("copy_word", (IN, OUT))]
    )
    with kernels.make_library(entry).load() as model:
        views = [make_view(model.run({"n": n})[0]) for n in range(4)]
        assert [view[0] for view in views] == [0, 1, 2, 3]
        address = np.asarray(views.pop()).ctypes.data
        assert model.run({"n": 9})[0].ctypes.data == address and address % 64 == 0
    assert [view[0] for view in views] == [0, 1, 2]


def test_model_exposes_specs_kernels_and_description(model):
    assert model.inputs == (TensorSpec("x", (SIZE,), "float32"),)
    assert [spec.name for spec in model.outputs] == ["mirrored", "doubled"]
    assert model.kernels("lookup") == [{"nodes": ["/embed/Gather"], "symbol": "gather"}]
    assert (model.threads, model.description["format"]) == (2, 1)


def test_time_and_profile_return_per_run_and_per_kernel_seconds(model):
    timing = model.time({"x": X}, runs=5)
    assert len(timing.seconds) == 5
    assert 0 < timing.best <= timing.median
    assert len(model.time({"x": X}, seconds=0).seconds) == 3
    assert [seconds > 0 for seconds in model.profile({"x": X}, runs=5)] == [True, True]
    with pytest.raises(UserError, match="runs must be an integer"):
        model.time({"x": X}, runs=0)


def test_python_threads_may_share_a_model():
    with kernels.make_mirror_library(20).load(threads=2) as model, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: model.run({"x": X + n})[0], range(200))
        for n, result in enumerate(results):
            np.testing.assert_array_equal(result, X + n + 42)


def test_closing_while_another_thread_runs_is_safe():
    model, running = kernels.make_mirror_library(200).load(threads=2), threading.Event()

    def run_until_closed():
        while True:
            np.testing.assert_array_equal(model.run({"x": X})[0], X + 402)
            running.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_until_closed)
        running.wait(60)
        model.close()
        with pytest.raises(UserError, match="closed"):
            future.result()
    model.close()


def test_model_cannot_be_pickled(model):
    with pytest.raises(UserError, match="reload the library"):
        pickle.dumps(model)

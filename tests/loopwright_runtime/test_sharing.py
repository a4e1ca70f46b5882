"""Models from separate libraries that share one thread pool and their identical weights."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopwright_runtime
from loopwright_runtime import UserError
from tests.support.loopwright_runtime import kernels
from tests.support.loopwright_runtime.kernels import IN, OUT, SIZE
from tir import Dim
from tir.linker.library import Address, Call, EntryPoint, TensorType

TENSOR_BYTES = 256 << 10
X = np.arange(SIZE, dtype=np.float32)


def make_library(values, target="llvm", **options):
    """Return a library with three weight tensors, each filled with one of `values`.

    Its outputs are x plus each tensor, then the tensors' addresses.
    """
    weights = np.repeat(np.float32(values), TENSOR_BYTES // 4)
    offsets = range(0, weights.nbytes, TENSOR_BYTES)
    tensors = [Address("weights", 0, offset) for offset in offsets]
    calls = [Call("add", (IN, x, Address("output", index))) for index, x in enumerate(tensors)]
    calls.append(Call("addresses", (Address("output", 3), *tensors)))
    outputs = kernels.make_float_specs(*"abc") + kernels.make_integer_specs("addresses", 3)
    entry = EntryPoint("main", kernels.make_float_specs("x"), outputs, calls)
    return kernels.make_library(
        entry, weights=weights, weight_offsets=offsets, target=target, **options
    )


def run_and_get_addresses(model, values):
    *sums, addresses = model.run({"x": X})
    np.testing.assert_array_equal(sums, [X + value for value in values])
    return addresses.tolist()


def test_identical_tensors_are_shared_at_any_offset_and_through_any_source():
    first = make_library([1, 2, 3]).load(2)
    second = make_library([3, 4, 1]).load(share_with=first)
    third = make_library([4, 2, 5], cold_bytes=TENSOR_BYTES).load(share_with=second)
    one, two, three = run_and_get_addresses(first, [1, 2, 3])
    shared_three, four, shared_one = run_and_get_addresses(second, [3, 4, 1])
    assert (shared_three, shared_one) == (three, one)
    assert four not in (one, two, three)
    assert four % 64 == 0
    first.close()
    second.close()
    gc.collect()
    assert run_and_get_addresses(third, [4, 2, 5])[:2] == [four, two]


def test_tensor_that_differs_only_in_its_last_byte_is_not_shared():
    first, library = make_library([1, 2, 3]).load(1), make_library([1, 2, 3])
    library.weights.view(np.uint8)[TENSOR_BYTES - 1] ^= 1
    expected = run_and_get_addresses(first, [1, 2, 3])
    actual = run_and_get_addresses(library.load(share_with=first), [1, 2, 3])
    assert actual[0] != expected[0]
    assert actual[1:] == expected[1:]


def test_symbolic_weight_offset_keeps_the_tensors_in_its_range_contiguous():
    n = Dim(0, 2)
    call = Call("add", (IN, Address("weights", 0, n * TENSOR_BYTES), OUT))
    inputs = [*kernels.make_float_specs("x"), TensorType("n", (n,), "uint8")]
    template = make_library([3, 4, 1])
    library = kernels.make_library(
        EntryPoint("main", inputs, kernels.make_float_specs("y"), [call]),
        weights=template.weights,
        weight_offsets=template.weight_offsets,
    )
    model = library.load(share_with=make_library([1, 2, 3]).load(1))
    for size, value in enumerate([3, 4, 1]):
        np.testing.assert_array_equal(model.run({"x": X, "n": [0] * size})[0], X + value)


def test_models_use_one_thread_pool_and_separate_scratch():
    library = kernels.make_barrier_library()
    first = library.load(3)
    threads_before = set(os.listdir("/proc/self/task"))
    second = library.load(share_with=first)
    assert set(os.listdir("/proc/self/task")) <= threads_before
    assert second.threads == 3
    models = [first, second] * 10
    with ThreadPoolExecutor(4) as executor:
        scratch = [set(rows[:, 0]) for rows in executor.map(kernels.run_barrier, models)]
    assert scratch == scratch[:2] * 10
    assert len(scratch[0] | scratch[1]) == 6


UNLOAD_AFTER_FORK = """
import os, sys, loopwright_runtime
first = loopwright_runtime.load("1.so", threads=2)
second = loopwright_runtime.load("2.so", share_with=first)
if pid := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
second.run({"count": [2]})
second.close()
print(first.run({"count": [2]})[0][0])
"""


def test_workers_that_a_sharing_model_starts_after_fork_outlive_it(tmp_path):
    for name in ("1.so", "2.so"):
        kernels.make_barrier_library().export_library(tmp_path / name)
    command = [sys.executable, "-c", UNLOAD_AFTER_FORK]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60) == "2\n"


SHARE_ON_BOARD = """
import loopwright_runtime
first = loopwright_runtime.load("1.so", threads=2)
second = loopwright_runtime.load("2.so", share_with=first)
feeds = {"x": [0.0] * 1000}
*sums, addresses = second.run(feeds)
print([int(x[-1]) for x in sums], addresses[0] == first.run(feeds)[3][2])
"""


def test_sharing_on_the_board(board, tmp_path):
    make_library([1, 2, 3], board.target).export_library(tmp_path / "1.so")
    make_library([3, 4, 1], board.target).export_library(tmp_path / "2.so")
    assert board.run_script(SHARE_ON_BOARD, cwd=tmp_path, timeout=60) == "[3, 4, 1] True\n"


def test_invalid_share_with_is_rejected(tmp_path):
    path = tmp_path / "m.so"
    kernels.make_add_library(X).export_library(path)
    first = loopwright_runtime.load(path)
    with pytest.raises(UserError, match="do not pass threads or cores"):
        loopwright_runtime.load(path, threads=1, share_with=first)
    first.close()
    for source in (first, "m.so"):
        with pytest.raises(UserError, match="share_with must be an open model"):
            loopwright_runtime.load(path, share_with=source)

"""The thread pool: work distribution, core affinity, worker wakeup and fork."""

import ctypes
import os
import platform
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwright_runtime import UserError, cpu, load
from tests.support.board import ROOT
from tests.support.loopwright_runtime import kernels
from tests.support.loopwright_runtime.kernels import IN, OUT, SIZE, make_integer_specs, run_barrier
from tir.linker.library import Address, Call, EntryPoint, Library, ObjectCode, TensorSpec
from tir.linker.toolchain import compile_c
from tir.target import Target

X = np.arange(SIZE, dtype=np.float32)
CORES = sorted(core for core in os.sched_getaffinity(0) if core < 63)  # masks come back as int64


@pytest.fixture(scope="module")
def barrier_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("pool") / "barrier.so"
    kernels.make_barrier_library().export_library(path)
    return path


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_item_runs_exactly_once(threads):
    calls = [Call("clear", (OUT,)), Call("visit", (IN, OUT))]
    entry = EntryPoint("main", make_integer_specs("count", 1), make_integer_specs("visits"), calls)
    with kernels.make_library(entry).load(threads) as model:

        @given(st.integers(0, 40) | st.integers(0, SIZE))
        def check_visit_counts(count):
            (visits,) = model.run({"count": [count]})
            np.testing.assert_array_equal(visits, np.arange(SIZE) < count)

        check_visit_counts()


@pytest.mark.parametrize("threads", [2, 5])
def test_kernel_observes_all_writes_of_previous_kernel(threads):
    with kernels.make_mirror_library(1000).load(threads) as model:
        for n in range(10):
            np.testing.assert_array_equal(model.run({"x": X + n})[0], X + n + 2002)


def test_thread_pool_runs_on_arm(board):
    (result,) = board.run(kernels.make_mirror_library(200, board.target), {"x": X}, threads=3)
    np.testing.assert_array_equal(result, X + 402)


def test_sleeping_workers_wake_with_separate_scratch_buffers(barrier_library):
    with load(barrier_library, threads=4) as model:
        for _ in range(3):
            time.sleep(0.02)
            scratch = np.sort(run_barrier(model)[:, 0])
            assert (np.diff(scratch) >= 100).all()
            assert not (scratch % 64).any()


def test_caller_blocked_on_slow_worker_is_woken():
    entry = EntryPoint("main", [], make_integer_specs("done", 2), [Call("sleep_and_write", (OUT,))])
    with kernels.make_library(entry).load(threads=2) as model:
        for _ in range(3):
            assert model.run({})[0].tolist() == [1, 2]


def test_threads_are_pinned_to_cores_and_caller_mask_is_restored(barrier_library):
    before = os.sched_getaffinity(0)
    with load(barrier_library, threads=3, cores=CORES[-1:]) as model:
        assert set(run_barrier(model)[:, 1]) == {1 << CORES[-1]}
    with load(barrier_library, threads=len(CORES[:2]), cores=CORES[:2]) as model:
        assert sorted(run_barrier(model)[:, 1]) == [1 << core for core in CORES[:2]]
    assert os.sched_getaffinity(0) == before


def test_default_threads_and_pinning_respect_affinity_mask(barrier_library):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES[:1])
    try:
        assert load(barrier_library).threads == 1
        assert set(run_barrier(load(barrier_library, threads=2))[:, 1]) == {1 << CORES[0]}
        with pytest.raises(UserError, match=f"core {CORES[0] + 1} is not in .* affinity mask"):
            load(barrier_library, cores=[CORES[0] + 1])
    finally:
        os.sched_setaffinity(0, before)


@pytest.fixture(scope="module")
def read_native_quota():
    """Yield the C runtime's cgroup quota function, applied to directories that a test creates."""
    source = """
        #define _GNU_SOURCE
        #include "program.h"
        #include "system.h"
        int32_t quota(void *const *args, lw_frame *frame) {
            *(int64_t *)args[2] = limit_to_cpu_quota(64, args[0], args[1]);
            return 0;
        }"""
    target = Target.parse("llvm")
    code = ObjectCode("quota", compile_c(source, target.architecture, "-O1"))
    paths = [TensorSpec(name, (4096,), "uint8") for name in ("proc", "mount")]
    call = Call("quota", (IN, Address("input", 1), OUT))
    with Library(
        target, [code], [EntryPoint("main", paths, make_integer_specs("cores", 1), [call])]
    ).load() as model:

        def read_quota(**directories):
            feeds = {key: list(bytes(path).ljust(4096, b"\0")) for key, path in directories.items()}
            return model.run(feeds)[0][0]

        yield read_quota


V1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {}, 64),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "150000 50000\n"}, 3),
        ("0::/a/b\n", {"a/b/cpu.max": "200000 100000\n", "a/cpu.max": "800000 100000\n"}, 2),
        ("", {"cpu.max": "400000 100000\n"}, 64),
        ("0::/a:b\rc\n", {"a:b\rc/cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "0 0\n"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        (
            V1,
            {"cpu/docker/abc/cpu.cfs_quota_us": "50", "cpu/docker/abc/cpu.cfs_period_us": "10"},
            5,
        ),
        (V1, {"cpu/other/cpu.cfs_quota_us": "50", "cpu/other/cpu.cfs_period_us": "10"}, 64),
    ],
)
def test_default_thread_count_respects_cgroup_quota(
    read_native_quota, tmp_path, groups, files, cores
):
    (tmp_path / "cgroup").write_text(groups)
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(text)
    assert read_native_quota(proc=tmp_path, mount=tmp_path / "fs") == cores
    assert cpu.apply_cpu_quota(64, tmp_path, tmp_path / "fs") == cores


def test_count_usable_cores_matches_library_default(barrier_library):
    with load(barrier_library) as model:
        assert model.threads == cpu.count_usable_cores()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be an integer from 1 to 1024, not 0"),
        ({"threads": 2**40}, "threads must be"),
        ({"threads": "2"}, "threads must be"),
        ({"cores": []}, "cores must be a list"),
        ({"cores": 1}, "cores must be a list"),
        ({"cores": [-1]}, "a core index must be"),
        ({"cores": [10**6]}, "core 1000000 is not in"),
        ({"cores": CORES[:1] * 2}, "listed twice"),
    ],
)
def test_invalid_thread_options_are_reported(barrier_library, options, message):
    with pytest.raises(UserError, match=message):
        load(barrier_library, **options)


def test_workers_inherit_and_preserve_caller_rounding_mode(barrier_library):
    libm = ctypes.CDLL("libm.so.6")
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    with load(barrier_library, threads=3) as model:
        libm.fesetround(upward)
        try:
            assert run_barrier(model)[:, 2].all()
            assert libm.fegetround() == upward
        finally:
            libm.fesetround(0)
        assert not run_barrier(model)[:, 2].any()


FORK_SCRIPT = """
import os, signal, sys, threading, numpy as np, loopwright_runtime as runtime
model, barrier = runtime.load(sys.argv[1], threads=2), runtime.load(sys.argv[2], threads=2)
x = np.arange(1000, dtype="float32")

def is_output_correct():
    return (model.run({"x": x})[0] == x + 402).all()

def run_until_mismatch():
    while is_output_correct(): pass
    os._exit(3)

assert is_output_correct()
threading.Thread(target=run_until_mismatch, daemon=True).start()
for attempt in range(10):
    child = os.fork()
    if not child:
        signal.alarm(60)
        if attempt % 2:
            assert is_output_correct()
            barrier.run({"count": [2]})
        model.close()
        barrier.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
assert is_output_correct()
"""


def test_child_forked_during_run_starts_new_workers(barrier_library, tmp_path):
    kernels.make_mirror_library(200).export_library(tmp_path / "m.so")
    command = [sys.executable, "-c", FORK_SCRIPT, tmp_path / "m.so", barrier_library]
    subprocess.run(command, cwd=ROOT, check=True, timeout=120)

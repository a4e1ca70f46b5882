"""Test that kernels with large frames probe the stack and do not use the caller's stack."""

import re
import subprocess
import sys

import pytest

import tir
from tests.support.board import ROOT

ROW_COUNT, ROW_LENGTH = 24, 2000

RUN_ON_A_SMALL_STACK = f"""
import sys, threading, numpy as np, loopwright_runtime
x = np.arange({ROW_COUNT * ROW_LENGTH}, dtype="float32").reshape({ROW_COUNT}, -1)
results = []

def load_and_run():
    with loopwright_runtime.load(sys.argv[1], threads=2) as model:
        results.extend(model.run({{"x": x}}))

threading.stack_size(int(sys.argv[2]))
thread = threading.Thread(target=load_and_run)
thread.start()
thread.join()
print(np.array_equal(results[0], (2 * x + 1).sum(0, dtype="float64")[::-1]))
"""


def create_schedule(row_count):
    """Return a schedule that keeps `row_count` rows of 8 KB on the stack simultaneously."""
    x = tir.placeholder("x", (row_count, ROW_LENGTH))
    rows = [
        tir.compute(f"row{index}", (ROW_LENGTH,), lambda j: x[index, j] * 2 + 1)  # noqa: B023
        for index in range(row_count)
    ]
    y = tir.compute("y", (ROW_LENGTH,), lambda j: sum(row[ROW_LENGTH - 1 - j] for row in rows))
    return tir.schedule([x], [y])


@pytest.mark.parametrize(
    ("cpu", "probe"),
    [("x86-64-v3", r"subq\s+\$4096, %rsp"), ("neoverse-n1", r"(str|ldr)\s+xzr, \[sp\]")],
)
def test_stack_probe_is_emitted_only_for_frames_larger_than_page(cpu, probe):
    target = f"llvm -mcpu={cpu}"
    assert re.search(probe, tir.assembly(create_schedule(ROW_COUNT), target))
    x = tir.placeholder("x", (8,))
    small = tir.schedule([x], [tir.compute("y", (8,), lambda i: x[i] + 1)])
    assert not re.search(probe, tir.assembly(small, target))


def test_large_frame_runs_from_small_stack_thread(tmp_path):
    tir.build(create_schedule(ROW_COUNT)).library.export_library(tmp_path / "m.so")
    command = [sys.executable, "-c", RUN_ON_A_SMALL_STACK, tmp_path / "m.so", str(160 << 10)]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "True\n"


def test_large_frame_runs_from_small_stack_thread_on_board(board, tmp_path):
    tir.build(create_schedule(ROW_COUNT), board.target).library.export_library(tmp_path / "m.so")
    assert board.run_script(RUN_ON_A_SMALL_STACK, tmp_path / "m.so", str(160 << 10)) == "True\n"

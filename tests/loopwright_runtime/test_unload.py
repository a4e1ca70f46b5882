"""dlclose and exit, with contexts that were never destroyed."""

import subprocess
import sys

import numpy as np

from tests.support.board import ROOT
from tests.support.loopwright_runtime import kernels

X = np.arange(kernels.SIZE, dtype=np.float32)

UNLOAD_WITHOUT_DESTROY = """
import _ctypes, array, ctypes, os, shutil, sys, time

def list_threads():
    return set(os.listdir("/proc/self/task"))

ones, result = array.array("f", [1] * 1000), array.array("f", [0] * 1000)
inputs, outputs = (ctypes.byref(ctypes.c_void_p(x.buffer_info()[0])) for x in (ones, result))
threads_before = list_threads()
for source in sys.argv[1:]:
    os.replace(shutil.copy(source, "new.so"), "current.so")
    library = ctypes.CDLL("./current.so")
    contexts = [ctypes.c_void_p() for _ in range(3)]
    for context in contexts:
        options = (ctypes.c_int32 * 4)(3)
        assert not library.lw_create(ctypes.byref(context), ctypes.c_uint64(0), options, None)
    library.lw_destroy(contexts[1])
    assert not library.lw_run(contexts[0], inputs, outputs, None)
    _ctypes.dlclose(library._handle)
    while list_threads() != threads_before:  # A joined thread leaves /proc a moment later.
        time.sleep(0.01)
    print(result[-1], "current.so" in open("/proc/self/maps").read())
"""
EXPECTED = "1000.0 False\n1999.0 False\n"


def export_two_libraries(directory, target):
    for scale in (1, 2):
        kernels.make_add_library(X * scale, target).export_library(directory / f"{scale}.so")
    return "1.so", "2.so"


def test_dlclose_stops_the_workers_and_unmaps_the_library(tmp_path):
    names = export_two_libraries(tmp_path, "llvm")
    command = [sys.executable, "-c", UNLOAD_WITHOUT_DESTROY, *names]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60) == EXPECTED


def test_dlclose_stops_the_workers_on_the_board(board, tmp_path):
    names = export_two_libraries(tmp_path, board.target)
    assert board.run_script(UNLOAD_WITHOUT_DESTROY, *names, cwd=tmp_path, timeout=60) == EXPECTED


EXIT_DURING_A_RUN = """
import sys, threading, loopwright_runtime
model = loopwright_runtime.load(sys.argv[1], threads=2)
started = threading.Event()

def run_forever():
    started.set()
    model.run({"count": [3]})  # It waits for a third thread.

threading.Thread(target=run_forever, daemon=True).start()
started.wait()
threading.Event().wait(0.1)
"""


def test_exit_does_not_wait_for_a_run(tmp_path):
    kernels.make_barrier_library().export_library(tmp_path / "m.so")
    command = [sys.executable, "-c", EXIT_DURING_A_RUN, tmp_path / "m.so"]
    assert subprocess.run(command, cwd=ROOT, timeout=60).returncode == 0

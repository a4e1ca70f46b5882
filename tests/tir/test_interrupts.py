"""Test that compiling and running still work after a program catches KeyboardInterrupt."""

import subprocess
import sys

import pytest

from tests.support.board import ROOT
from tir.codegen.llvm import compile_object
from tir.target import Target

# Sends SIGINT at each successive call or C call that returns in `file_names`, on any thread.
INTERRUPT_EACH_CALL = """
import gc, itertools, os, signal, sys, threading
import numpy as np, tir, loopwright_runtime
from tir.compiler import compile

signal.signal(signal.SIGINT, signal.default_int_handler)

def count_interrupts(action, file_names):
    for interrupt_index in itertools.count():
        counter = itertools.count()

        def profile(frame, event, argument):
            if event in ("return", "c_return") and frame.f_code.co_filename.endswith(file_names):
                if next(counter) == interrupt_index:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        try:
            threading.setprofile_all_threads(profile)
            try:
                action()
            finally:
                threading.setprofile_all_threads(None)
        except KeyboardInterrupt as interrupt:
            sys.last_exc = interrupt  # A notebook keeps the traceback until the next one.
        action()
        if next(counter) <= interrupt_index:
            gc.collect()
            return interrupt_index

x = tir.placeholder("x", (8,))
y = tir.compute("y", (8,), lambda i: x[i] + 1)
schedule = tir.schedule([x], [y])
schedule = schedule.parallel(schedule.loops(y)[0])
values = np.arange(8, dtype="float32")
"""


def run_script(script, *arguments):
    command = [sys.executable, "-c", INTERRUPT_EACH_CALL + script, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def test_interrupt_in_llvm_or_jit_propagates_and_preserves_state():
    result = run_script("""
def compile_and_call():
    result = np.zeros(8, "float32")
    tir.linker.jit.call_in_process(compile(schedule, "llvm").run, [values, result])
    assert (result == values + 1).all()

compile_and_call()
file_names = "tir/linker/jit.py", "llvm_module.py", "binding/module.py"
print(count_interrupts(compile_and_call, file_names))
""")
    assert int(result.stdout) > 10
    assert not result.stderr  # an interrupt discarded by a callback would be reported here


def test_interrupt_in_load_run_or_close_preserves_state(tmp_path):
    script = """
tir.build(schedule).library.export_library(sys.argv[1])

def load_run_and_close():
    with loopwright_runtime.load(sys.argv[1], threads=2) as model:
        assert (model.run({"x": values})[0] == values + 1).all()

print(count_interrupts(load_run_and_close, ("runtime/native.py", "runtime/model.py")))
"""
    assert int(run_script(script, tmp_path / "m.so").stdout) > 10


def test_llvm_verifier_error_survives_context_disposal():
    invalid = "define i32 @f() {\n %a = add i32 %a, 1\n ret i32 %a\n}"
    with pytest.raises(RuntimeError, match="Only PHI nodes may reference their own value"):
        compile_object(invalid, Target.parse("llvm"))

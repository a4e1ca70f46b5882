"""A short, seeded run of the leak and mutation checks."""

import subprocess
import sys

from tests.support.board import ROOT

SHORT_RUN = """
from tests.support.robustness import run_checks
assert run_checks(["leaks", "models", "logs", "inputs"], range(40), 2000, 100)
"""
HARNESS = """
import os, signal
from tests.support.robustness import iter_outcomes
steps = iter([lambda: "ok", lambda: os.kill(os.getpid(), signal.SIGSEGV)])
def check_mutant(rng, set_crash_outcome):
    return bytearray(1 << 33) if rng.random() > 0.9 else next(steps)()
print(*(outcome for _, outcome in iter_outcomes(check_mutant, range(4))), sep="\\n")
"""


def run_python(*arguments):
    """Run Python with `arguments` and return its stdout. The checks fork, so need a subprocess."""
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_no_resource_leaks_or_mutant_faults():
    report = run_python("-c", SHORT_RUN)
    assert all(f"40 {kind}: " in report for kind in ("models", "logs", "inputs"))


def test_harness_detects_crash_and_limits_memory():
    assert run_python("-c", HARNESS).splitlines() == [
        "ok",
        "FAULT terminated by SIGSEGV",
        "out of memory",
        "ok",
    ]

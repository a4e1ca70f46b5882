"""Compute a digest of the compiler's source code, which is equal in every process."""

import hashlib
import sys
from pathlib import Path

import llvmlite.binding
import numpy as np

import schedules
import tir
from loopwright_runtime import vta
from tir.analysis.fingerprint import compute_fingerprint


def compute_source_fingerprint(*directories: Path) -> str:
    """Return a digest of the Python files under `directories`."""
    sources = [
        (str(path.relative_to(directory)), hashlib.sha256(path.read_bytes()).hexdigest())
        for directory in directories
        for path in sorted(directory.rglob("*.py"))
        if path.is_file()
    ]
    return compute_fingerprint(sources)


def compute_compiler_fingerprint(*directories: Path) -> str:
    """Return a digest of the sources in `directories` and Python, LLVM and numpy versions."""
    versions = (llvmlite.binding.llvm_version_info, llvmlite.__version__, np.__version__)
    return compute_fingerprint((sys.version, versions, compute_source_fingerprint(*directories)))


# Computed on import: after an upgrade, the files no longer contain the code that this process runs.
COMPILER_FINGERPRINT = compute_compiler_fingerprint(
    Path(tir.__path__[0]),
    Path(schedules.__path__[0]),
    Path(vta.__path__[0]),
    Path(__file__).parents[1],
)

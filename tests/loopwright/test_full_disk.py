"""A failed write reports its cause and leaves no partial file. RLIMIT_FSIZE simulates it."""

import errno
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import numpy as np
import pytest

from loopwright.io.outputs import write_outputs
from loopwright_runtime import UserError
from loopwright_runtime.files import create_temporary_directory
from tests.support.board import ROOT
from tests.support.loopwright_runtime import kernels
from tir.linker.toolchain import run_zig


@contextmanager
def limit_file_size(byte_count):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@pytest.mark.parametrize("byte_count", [0, 2000, 20_000, 100_000])
def test_export_and_load_report_write_failure(tmp_path, byte_count):
    library = kernels.make_add_library(np.ones(100_000, np.float32))
    (tmp_path / "m.so").write_bytes(b"previous")
    for action in (lambda: library.export_library(tmp_path / "m.so"), library.load):
        with pytest.raises(UserError, match="File too large"), limit_file_size(byte_count):
            action()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"m.so": b"previous"}


def test_unwritable_temporary_directories_are_reported(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    expected = pytest.raises(UserError, match="every temporary directory is full")
    with expected, limit_file_size(0), create_temporary_directory():
        pass


def test_c_compiler_enospc_raises_os_error(tmp_path):
    (tmp_path / "source.c").write_text("int value;")
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        run_zig(tmp_path, "clang", "-c", "source.c", "-o", "/dev/full")


@pytest.mark.parametrize("name", ["y.npy", "y.npz"])
def test_output_write_failure_is_reported_and_leaves_no_file(tmp_path, name):
    with pytest.raises(UserError, match="File too large"), limit_file_size(1000):
        write_outputs(str(tmp_path / name), {"y": np.ones(10_000)})
    assert not list(tmp_path.iterdir())


def test_stdout_enospc_reports_error_without_traceback(tmp_path):
    kernels.make_add_library(np.ones(kernels.SIZE, np.float32)).export_library(tmp_path / "m.so")
    command = [sys.executable, "-m", "loopwright", "bench", tmp_path / "m.so", "--runs", "1"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("error: input or output failed: No space left")
    assert "Traceback" not in result.stderr

"""Loading: invalid files, CPU mismatches, resource leaks and standalone installation."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

import numpy as np
import pytest

from loopwright_runtime import UserError, load, read_description
from loopwright_runtime.cpu import get_host_architecture
from tests.support.board import ROOT
from tests.support.loopwright_runtime import kernels
from tests.support.loopwright_runtime.kernels import SIZE

X = np.arange(SIZE, dtype=np.float32)


@pytest.fixture(scope="module")
def library_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("load") / "m.so"
    kernels.make_add_library(np.ones(100_000, np.float32)).export_library(path)
    return path


def test_truncated_library_is_rejected(library_path, tmp_path):
    contents = library_path.read_bytes()
    for size in [0, 3, 6, 63, 64, 700, *range(1000, len(contents), 9973), len(contents) - 1]:
        (tmp_path / "cut.so").write_bytes(contents[:size])
        with pytest.raises(UserError, match="truncated" if size >= 6 else "not a loopwright"):
            load(tmp_path / "cut.so")


def test_non_library_paths_are_rejected(library_path, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path / "absent.so", "No such file"),
        (tmp_path, "is not a file"),
        (tmp_path / "pipe", "is not a file"),
        (library_path.with_suffix(".h"), "not a loopwright library"),
        (np._core._multiarray_umath.__file__, "not a loopwright library"),
        (None, "expected the path of a file"),
    ]:
        with pytest.raises(UserError, match=message):
            load(path)


def test_format_mismatch_reports_both_versions(library_path, tmp_path):
    (tmp_path / "new.so").write_bytes(
        library_path.read_bytes().replace(b'"format":1', b'"format":4')
    )
    with pytest.raises(UserError, match="format 4, but this runtime reads formats 1 to 3"):
        load(tmp_path / "new.so")


def test_relative_path_resolves_in_working_directory(library_path, monkeypatch):
    monkeypatch.chdir(library_path.parent)
    np.testing.assert_array_equal(load("m.so").run({"x": X})[0], X + 1)


def test_architecture_mismatch_is_reported(tmp_path):
    other = {"x86_64": "aarch64", "aarch64": "x86_64"}[get_host_architecture()]
    kernels.make_add_library(X, f"llvm -mtriple={other}-linux-gnu").export_library(
        tmp_path / "m.so"
    )
    assert read_description(tmp_path / "m.so")["architecture"] == other
    with pytest.raises(
        UserError, match=f"built for {other}.*this machine is {get_host_architecture()}"
    ):
        load(tmp_path / "m.so")


@pytest.mark.parametrize("board", ["cortex-a53"], indirect=True)
def test_missing_cpu_features_are_reported_at_load(board):
    with pytest.raises(UserError, match="this CPU lacks fullfp16, dotprod, which the library"):
        board.run(kernels.make_add_library(X, "llvm -mcpu=neoverse-n1"), {"x": X})


def test_overwriting_library_file_does_not_affect_loaded_model(tmp_path):
    path, models = tmp_path / "m.so", []
    for n in range(4):
        kernels.make_add_library(X * n).export_library(path)
        models.append(load(path))
        load(path).close()
    for n, model in enumerate(models):
        np.testing.assert_array_equal(model.run({"x": X})[0], X * (n + 1))


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)


LOAD_CYCLES_SCRIPT = """
import json, os, sys, time, numpy as np, loopwright_runtime as runtime

def count_resources_after(cycles):
    for _ in range(cycles):
        with runtime.load(sys.argv[1], threads=2) as model:
            model.run({"x": np.zeros(1000, "float32")})
        try:
            runtime.load(sys.argv[1], cores=[4000])
        except runtime.UserError:
            pass
    time.sleep(0.05)  # a joined thread leaves /proc a moment later
    with open("/proc/self/maps") as file:
        maps = file.readlines()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "files": len(os.listdir("/proc/self/fd")),
        "libraries": sum("m.so" in line.split("/")[-1][:4] for line in maps),
        "mappings": len(maps),
    }

print(json.dumps([count_resources_after(50), count_resources_after(300)]))
"""


def test_close_releases_threads_files_and_mappings(library_path):
    early, late = run_python(LOAD_CYCLES_SCRIPT, library_path)
    assert late.pop("mappings") <= early.pop("mappings") + 2  # Python's own heap may grow
    assert late == early
    assert late["libraries"] == 0


def test_load_does_not_import_compiler(library_path):
    script = "import json, sys, loopwright_runtime as r; r.load(sys.argv[1]); "
    modules = set(run_python(script + "print(json.dumps(list(sys.modules)))", library_path))
    assert not modules & {"tir", "llvmlite", "islpy", "onnx", "ziglang", "grpc"}


def test_documented_command_installs_standalone_runtime(board, tmp_path):
    (command,) = re.findall(r"^pip install \S+_runtime$", (ROOT / "docs/arm.md").read_text(), re.M)
    shutil.copytree(ROOT / "loopwright_runtime", tmp_path / "loopwright_runtime")
    site = tmp_path / "site"
    # The board has numpy already, and the test stays off the network.
    offline = ["--target", site, "--no-deps", "--no-index", "--no-build-isolation", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", *shlex.split(command), *offline], cwd=tmp_path, check=True
    )
    shutil.rmtree(tmp_path / "loopwright_runtime")

    installed = PathDistribution(next(site.glob("*.dist-info")))
    assert [item.split(">=")[0] for item in installed.requires if "extra" not in item] == ["numpy"]
    kernels.make_add_library(X, board.target).export_library(tmp_path / "m.so")
    script = """
import numpy as np, loopwright_runtime as runtime
print(runtime.__file__, runtime.load("m.so").run({"x": np.ones(1000, "float32")})[0][-1])"""
    module, last = board.run_script(script, cwd=tmp_path, env=board.make_environment(site)).rsplit(
        " ", 1
    )
    assert Path(module).is_relative_to(site)
    assert float(last) == SIZE


def test_bfloat16_spec_reports_missing_ml_dtypes():
    def create_spec_in_subprocess(setup):
        use = "print(loopwright_runtime.TensorSpec('x', [3], 'bfloat16').nbytes)"
        script = f"import sys, loopwright_runtime; {setup}; {use}"
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert create_spec_in_subprocess("pass").stdout == "6\n"
    assert (
        "pip install ml-dtypes"
        in create_spec_in_subprocess("sys.modules['ml_dtypes'] = None").stderr
    )

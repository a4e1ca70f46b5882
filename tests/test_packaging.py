"""The declared Python and library versions agree, and make's environment follows them."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from scripts.print_lower_bounds import pin_lower_bound, read_requirements
from tests.support.board import ROOT

RUNNING_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def read_pyproject(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())


def create_venv(directory, version, **environment):
    command = [ROOT / "scripts/create_venv.sh", directory, version]
    environment = os.environ | {"PYTHON": ""} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_readme_and_metadata_require_same_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert read_pyproject(ROOT)["project"]["requires-python"] == f">={version}"
    readme = (ROOT / "README.md").read_text()
    assert set(re.findall(r"[Pp]ython ?(3\.\d+)", readme)) == {version}


def test_ruff_target_matches_runtime_python_version():
    required = read_pyproject(ROOT / "loopwright_runtime")["project"]["requires-python"]
    targets = read_pyproject(ROOT)["tool"]["ruff"]["per-file-target-version"]
    assert targets["loopwright_runtime/**"] == "py" + required.removeprefix(">=").replace(".", "")


@pytest.mark.parametrize("directory", [".", "loopwright_runtime"])
def test_each_requirement_has_one_lower_bound(directory):
    pins = [pin_lower_bound(x) for x in read_requirements(ROOT / directory / "pyproject.toml")]
    names = [pin.partition("==")[0] for pin in pins]
    assert names == list(dict.fromkeys(names))


def test_wheel_includes_all_data_files():
    settings = read_pyproject(ROOT)["tool"]
    patterns = ["*.py", "*.pyc*", "pyproject.toml", *settings["setuptools"]["package-data"]["*"]]
    packages = settings["importlinter"]["root_packages"]
    files = [path for name in packages for path in (ROOT / name).rglob("*") if path.is_file()]
    sources = [path for path in files if path.parent.suffix != ".egg-info"]
    assert sources and [path for path in sources if not any(map(path.match, patterns))] == []


def test_create_venv_replaces_only_stale_environment(tmp_path):
    venv, stamp = tmp_path / "a venv", tmp_path / "a venv/product"
    (venv / "bin").mkdir(parents=True)
    (venv / "bin/python").symlink_to(tmp_path / "uninstalled-python")
    stamp.touch()
    assert create_venv(venv, RUNNING_VERSION, PYTHON=sys.executable).returncode == 0
    assert (venv / "bin/pip").exists() and not stamp.exists()
    stamp.touch()
    assert create_venv(venv, "3.0+").returncode == 0
    assert stamp.exists()


def test_create_venv_reports_missing_python_without_deleting_files(tmp_path):
    (tmp_path / "product").touch()
    result = create_venv(tmp_path, "3.99")
    assert result.returncode == 2
    assert "Python 3.99 is required" in result.stderr and "install 3.99" in result.stderr
    assert (tmp_path / "product").exists()

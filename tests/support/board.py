"""An AArch64 machine for tests: the emulated board, or this machine if it is one."""

import os
import pickle
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from loopwright_runtime import UserError
from loopwright_runtime.cpu import detect_host_features

ROOT = Path(__file__).parents[2]
DEFAULT_CPU = "neoverse-n1"

_RUN_SCRIPT = """
import functools, pickle, loopwright_runtime as runtime
load = functools.cache(runtime.load)  # jobs with one path share a model and its state
with open("job", "rb") as file:
    jobs, threads = pickle.load(file)
try:
    result = [load(path, threads).run(feeds) for path, feeds in jobs]
except runtime.UserError as error:
    result = error
with open("result", "wb") as file:
    pickle.dump(result, file)
"""


def skip_or_fail(reason):
    """Skip the test with `reason`, or fail it in CI, where all dependencies are installed."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason)
    pytest.skip(reason)


@dataclass(frozen=True)
class Board:
    """An AArch64 machine. `directory` is from scripts/arm_board.sh, or None for this machine."""

    directory: Path | None
    cpu: str

    @staticmethod
    def find(cpu=DEFAULT_CPU):
        is_n1_or_later = platform.machine() == "aarch64" and detect_host_features() >= {
            "dotprod",
            "fullfp16",
        }
        if cpu == DEFAULT_CPU and is_n1_or_later:
            return Board(None, cpu)
        directory = Path(os.environ.get("LOOPWRIGHT_BOARD") or ROOT / ".board").resolve()
        if not (directory / "bin/python").exists():
            skip_or_fail(f"there is no emulated board in {directory}: run `make board`")
        return Board(directory, cpu)

    @property
    def target(self):
        return f"llvm -mcpu={self.cpu}"

    @property
    def python(self):
        """The path of the board's interpreter, which needs `make_environment()`."""
        return str(self.directory / "bin/python") if self.directory else sys.executable

    def make_environment(self, python_path=ROOT):
        return {**os.environ, "QEMU_CPU": self.cpu, "PYTHONPATH": str(python_path)}

    def execute(self, program, *arguments, **options):
        """Run a native AArch64 program. `options` are those of `subprocess.run`."""
        prefix = [self.directory / "bin/run"] if self.directory else []
        return self._run_process([*prefix, program, *arguments], **options)

    def run_script(self, text, *arguments, **options):
        """Run the Python source `text`, which can import loopwright_runtime. Return its stdout."""
        process = self._run_process([self.python, "-c", text, *arguments], text=True, **options)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def run(self, library, feeds, threads=2):
        """Run a `Library` or an exported file on `feeds`. Re-raise the board's UserError."""
        return self.run_all([(library, feeds)], threads)[0]

    def run_all(self, jobs, threads=2):
        """Run each (library, feeds) pair of `jobs` in one process, to amortize Python's startup."""
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            exported = []
            for index, (library, feeds) in enumerate(jobs):
                if hasattr(library, "export_library"):
                    library.export_library(directory / f"{index}.so")
                    library = directory / f"{index}.so"
                arrays = {key: np.asarray(value) for key, value in feeds.items()}
                exported.append((os.path.abspath(library), arrays))
            (directory / "job").write_bytes(pickle.dumps((exported, threads)))
            self.run_script(_RUN_SCRIPT, cwd=directory)
            result = pickle.loads((directory / "result").read_bytes())
        if isinstance(result, UserError):
            raise result
        return result

    def _run_process(self, command, **options):
        defaults = {"env": self.make_environment(), "capture_output": True, "timeout": 600}
        return subprocess.run(command, **defaults | options)

"""A tracker, boards and clients as real processes on loopback, for tests and benchmarks."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from autotune import Remote
from autotune.rpc.client.listing import list_boards
from loopwright_runtime import UserError
from tests.support.board import ROOT
from tests.support.loopwright_runtime.sandboxed import has_sandbox

TIMEOUT_SECONDS = 90.0  # for operations that take a second or two on an idle machine
KEY = "lab"


def wait_until(condition, description="the condition", timeout=TIMEOUT_SECONDS):
    """Poll `condition` and return its first true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.02)
    return value


def list_child_pids(process):
    """Return the IDs of the child processes of `process`."""
    pids = []
    for task in Path(f"/proc/{process.pid}/task").glob("*/children"):
        try:
            pids += map(int, task.read_text().split())
        except OSError:  # the thread has ended
            continue
    return pids


def is_alive(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def get_cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def wait_for_busy_child(board):
    """Wait until the only child of `board` runs an infinite loop, and return its ID.

    The child must have started already.
    """
    (child,) = wait_until(lambda: len(pids := list_child_pids(board)) == 1 and pids)
    start = get_cpu_seconds(child)
    wait_until(lambda: get_cpu_seconds(child) > start + 0.05, "the kernel to spin")
    return child


def get_peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


class Lab:
    """A context in which this process and its children keep their credentials in `directory`."""

    def __init__(self, directory, lease_seconds=10):
        self.directory, self.lease_seconds = Path(directory), lease_seconds
        self.config_directory = self.directory / "config/loopwright"
        self.address = "127.0.0.1:0"
        self._logs = {}

    def __enter__(self):
        self._environment = dict(os.environ)
        for name in ("TOKEN", "BOARD_TOKEN", "TRACKER", "CERTIFICATE", "WAIT", "RUN_TIMEOUT"):
            os.environ.pop(f"LOOPWRIGHT_{name}", None)
        os.environ["XDG_CONFIG_HOME"] = str(self.config_directory.parent)
        return self

    def __exit__(self, *exception):
        for process in self._logs:
            self.kill_process(process)
        os.environ.clear()
        os.environ.update(self._environment)

    def start_process(self, *arguments, python=sys.executable, env=None):
        log = self.directory / f"{len(self._logs)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [python, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=self.directory,
                env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
            )
        self._logs[process] = log
        return process

    def get_output(self, process=None):
        """Return what `process`, or every process if it is None, has printed so far."""
        logs = [self._logs[process]] if process else self._logs.values()
        return "".join(log.read_text() for log in logs)

    def wait_for_output(self, process, pattern):
        def search_output():
            ended = process.poll() is not None
            match = re.search(pattern, self.get_output(process))
            assert match or not ended, self.get_output(process)
            return match

        return wait_until(search_output, f"{pattern!r} to be printed")

    def get_error_output(self, process):
        """Assert that `process` exits with a user error, and return its output."""
        assert process.wait(TIMEOUT_SECONDS) == 2, self.get_output(process)
        assert "Traceback" not in self.get_output(process)
        return self.get_output(process)

    def start_tracker(self, **options):
        """Start a tracker. A restarted tracker listens on the same address."""
        listen = ["--listen", self.address, "--lease-seconds", self.lease_seconds]
        self.tracker = self.start_process("-m", "loopwright", "tracker", *listen, **options)
        self.address = self.wait_for_output(self.tracker, r"listening on (\S+)\s")[1]
        return self.tracker

    def start_board(self, *arguments, key=KEY, wait=True, **options):
        tracker_options = [
            "--tracker",
            self.address,
            "--key",
            key,
            "--folder",
            self.directory / "boards",
        ]
        if not has_sandbox():
            arguments = (*arguments, "--no-sandbox")
        board = self.start_process(
            "-m", "loopwright_runtime.board", *tracker_options, *arguments, **options
        )
        if wait:
            self.wait_for_output(board, "registered with")
        return board

    def open_remote(self, key=KEY, **options):
        remote = Remote(self.address, key, **options)
        remote.open()
        return remote

    def list_boards(self, key=KEY):
        """Return the boards under `key`, or an empty list if the tracker is unreachable."""
        try:
            return [board for board in list_boards(self.address).boards if board.key == key]
        except UserError:
            return []

    def list_holders(self, key=KEY):
        return [board.holder for board in self.list_boards(key) if board.holder]

    @staticmethod
    def kill_process(process):
        process.kill()
        process.wait()

    @staticmethod
    def suspend_process(process):
        process.send_signal(signal.SIGSTOP)

    @staticmethod
    def resume_process(process):
        process.send_signal(signal.SIGCONT)

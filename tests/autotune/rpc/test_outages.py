"""Recovery from boards, trackers and clients that are killed or suspended."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from autotune.measurement.device import DeviceLostError
from autotune.rpc.client import jobs
from loopwright_runtime.board.worker import Worker
from tests.support.autotune import samples
from tests.support.autotune.lab import (
    KEY,
    TIMEOUT_SECONDS,
    Lab,
    is_alive,
    wait_for_busy_child,
    wait_until,
)
from tests.support.autotune.samples import FakeWorker, X, measure_sample, start_fake_board

HOLD_LEASE_SCRIPT = """
import sys, time
from loopwright_runtime.wire import calls, credentials, wire_pb2
connection = calls.Connection(sys.argv[1], credentials.CLIENT)
stream = connection.request_lease(wire_pb2.Acquire(key=sys.argv[2]))
stream.receive(), stream.receive()
print("holding", flush=True)
time.sleep(300)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), lease_seconds=2) as lab:
        lab.start_tracker()
        yield lab


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_lease_is_held_only_while_client_responds(lab, fault):
    with closing(start_fake_board(lab, fault, "only")):
        wait_until(lambda: lab.list_boards(fault))
        client = lab.start_process("-c", HOLD_LEASE_SCRIPT, lab.address, fault)
        lab.wait_for_output(client, "holding")
        if fault == "suspend":
            time.sleep(1.3 * lab.lease_seconds)
        assert lab.list_holders(fault)
        getattr(lab, f"{fault}_process")(client)
        with lab.open_remote(fault) as remote:
            assert measure_sample(remote).status == "ok"
        lab.kill_process(client)


def test_trials_fail_over_from_suspended_board_until_it_resumes(lab):
    board = lab.start_board(key="pair")
    with lab.open_remote("pair") as remote:
        assert measure_sample(remote, pinned=True).error == ""
        lab.suspend_process(board)
        with closing(start_fake_board(lab, "pair", "spare")):
            assert measure_sample(remote, pinned=True).error == "spare"
        lab.resume_process(board)
        wait_until(lambda: measure_sample(remote).error == "")
    lab.kill_process(board)


def test_trial_is_retried_after_killed_board_restarts(lab):
    board = lab.start_board()
    with lab.open_remote() as remote, ThreadPoolExecutor(1) as threads:
        assert measure_sample(remote).status == "ok"
        trial = threads.submit(measure_sample, remote, "endless", timeout=2)
        child = wait_for_busy_child(board)
        lab.kill_process(board)
        wait_until(lambda: not is_alive(child), "the kernel to end with its agent")
        board = lab.start_board()
        assert trial.result(TIMEOUT_SECONDS).status == "timeout"
    lab.kill_process(board)


def test_missing_or_changed_board_raises_device_lost_error(lab):
    connection = start_fake_board(lab, "gone", "only")
    wait_until(lambda: lab.list_boards("gone"))
    with lab.open_remote("gone", wait=0.5) as remote:
        connection.close()
        with pytest.raises(DeviceLostError, match="no board is registered under the key 'gone'"):
            measure_sample(remote)
        with closing(start_fake_board(lab, "gone", "unlike", cpu_id="another")):
            wait_until(lambda: lab.list_boards("gone"))
            with pytest.raises(DeviceLostError, match=r"but are now .*another"):
                measure_sample(remote)


def test_trial_that_makes_boards_unresponsive_is_reported_as_crashed(lab, monkeypatch):
    class UnresponsiveWorker(FakeWorker):
        """Its agent answers pings, but the first two jobs last until they are interrupted."""

        remaining_hangs, interrupted = 2, threading.Event()

        def run_job(self, *job):
            self.remaining_hangs -= 1
            self.interrupted.clear()
            self.interrupted.wait(TIMEOUT_SECONDS if self.remaining_hangs >= 0 else 0)
            return super().run_job(*job)

        def interrupt_job(self):
            self.interrupted.set()
            Worker.interrupt_job(self)

    with closing(start_fake_board(lab, "mute", "only", UnresponsiveWorker("only"))):
        wait_until(lambda: lab.list_boards("mute"))
        with lab.open_remote("mute") as remote:
            with monkeypatch.context() as patch:
                patch.setattr(jobs, "GRACE_SECONDS", 0.4)
                result = measure_sample(remote, timeout=0.1)
            assert result.status == "crashed" and "stopped responding" in result.error
            assert measure_sample(remote).status == "ok"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_stops_board_and_tracker_without_traceback(empty_lab, signal_number):
    lab = empty_lab
    lab.lease_seconds = 10
    lab.start_tracker()
    board = lab.start_board()
    with ExitStack() as stack:
        for name in "abcde":
            stack.enter_context(closing(start_fake_board(lab, "idle", name)))
        wait_until(lambda: len(lab.list_boards("idle")) == 5)
        stack.enter_context(stack.enter_context(lab.open_remote()).load(samples.make_library()))
        assert (
            measure_sample(stack.enter_context(lab.open_remote("idle")), pinned=True).status == "ok"
        )
        for process in (board, lab.tracker):
            process.send_signal(signal_number)
            assert process.wait(TIMEOUT_SECONDS) == 0
    assert "Traceback" not in lab.get_output()


def test_remote_model_runs_after_tracker_restart(lab):
    board = lab.start_board()
    with lab.open_remote() as remote, remote.load(samples.make_library()) as model:
        lab.kill_process(lab.tracker)
        lab.wait_for_output(board, "cannot reach the tracker")
        lab.start_tracker()
        np.testing.assert_array_equal(model.run({"x": X})[0], 2 * X)
    assert len(lab.list_boards(KEY)) == 1
    lab.kill_process(board)

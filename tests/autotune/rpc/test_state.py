"""Libraries with state and data-dependent shapes, run on boards through a tracker."""

import os
import signal
import threading

import numpy as np
import pytest

from loopwright_runtime import UserError
from tests.support.autotune.lab import list_child_pids, wait_for_busy_child
from tests.support.loopwright_runtime.programs import (
    make_decoder_feeds,
    make_decoder_library,
    make_range_library,
)

ENDLESS_FEEDS = make_decoder_feeds(9, delay=10**9)


def check_run_fails(model, feeds):
    with pytest.raises(UserError, match=r"index is out of range|past its limit"):
        model.run(feeds)


def check_remote_models(remote, target):
    local = make_decoder_library().load(1)
    with remote.load(make_decoder_library(target=target), threads=2) as model:
        assert model.states == local.states
        for call in [
            lambda x: x.set_seed(2**64 - 1),
            lambda x: x.run(make_decoder_feeds(1, 2)),
            lambda x: len(x.time(make_decoder_feeds(3), runs=2).seconds),
            lambda x: check_run_fails(x, make_decoder_feeds(3, delay=-1)),
            lambda x: check_run_fails(x, make_decoder_feeds(*range(7))),
            lambda x: x.set_state({"count": 5, "cache": [[1], [2]]}),
            lambda x: x.run(make_decoder_feeds(4, delay=10)),
            lambda x: x.reset_state(),
        ]:
            np.testing.assert_equal(call(model), call(local))
            np.testing.assert_equal(model.get_state(), local.get_state())
    with remote.load(make_range_library(target=target)) as model:
        for count in (3, 0, 5000):
            values, length = model.run({"count": count})
            np.testing.assert_array_equal(values, np.arange(count), strict=True)
            assert length == count


def test_models_on_host_board(lab):
    with lab.open_remote() as remote:
        check_remote_models(remote, "llvm")


def test_models_on_arm_board(empty_lab, board):
    empty_lab.lease_seconds = 10
    empty_lab.start_tracker()
    options = ("--target", board.target, "--no-sandbox")  # qemu-user has no Landlock
    empty_lab.start_board(*options, python=board.python, env=board.make_environment())
    with empty_lab.open_remote() as remote:
        check_remote_models(remote, board.target)


@pytest.mark.parametrize("method", ["run", "time"])
def test_ctrl_c_stops_an_endless_loop_and_keeps_the_state(lab, method):
    def interrupt_when_busy():
        wait_for_busy_child(lab.board)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with lab.open_remote() as remote, remote.load(make_decoder_library(), threads=1) as model:
        model.run(make_decoder_feeds(1))
        threading.Thread(target=interrupt_when_busy).start()
        with pytest.raises(KeyboardInterrupt):
            getattr(model, method)(ENDLESS_FEEDS)
        model.run(make_decoder_feeds(2))
        assert model.get_state()["cache"][0].tolist() == [1, 2]


def test_timeout_keeps_the_state(lab):
    with lab.open_remote() as remote, remote.load(make_decoder_library(), threads=1) as model:
        model.run(make_decoder_feeds(1))
        model._timeout = 0.2
        with pytest.raises(UserError, match=r"exceeded its timeout of 0\.2 s"):
            model.run(ENDLESS_FEEDS)
        assert model.get_state()["count"] == 101


def test_run_whose_outputs_did_not_arrive_is_reverted(lab, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with lab.open_remote() as remote, remote.load(make_decoder_library(), threads=1) as model:
        model.run(make_decoder_feeds(1))
        expected = model.get_state()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("autotune.rpc.client.model._split_arrays", interrupt)
            model.run(make_decoder_feeds(2))
        np.testing.assert_equal(model.get_state(), expected)
        assert model.run(make_decoder_feeds(2))[0].tolist() == [0, 1]


def test_lost_state_is_an_error_until_a_reset(lab):
    with lab.open_remote() as remote, remote.load(make_decoder_library(), threads=1) as model:
        model.set_seed(7)
        model.run(make_decoder_feeds(1))
        (child,) = list_child_pids(lab.board)
        os.kill(child, signal.SIGKILL)
        with pytest.raises(UserError, match="got SIGKILL"):
            model.get_state()
        for _ in range(2):
            with pytest.raises(UserError, match=r"state was lost.*call reset_state"):
                model.run(make_decoder_feeds(2))
        model.reset_state()
        assert model.run(make_decoder_feeds(2))[0].tolist() == [7, 0]

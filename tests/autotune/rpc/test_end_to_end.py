"""Complete tuning runs through a tracker: on an Arm board, with injected faults, and with Dask."""

import json
import socket

import numpy as np
import onnxruntime
import pytest

import autotune
import relay_like
from autotune import cluster
from autotune.measurement.device import DeviceLostError
from loopwright_runtime import UserError
from tests.support.autotune import fault_injection, samples
from tests.support.autotune.lab import TIMEOUT_SECONDS
from tir.target import Target


class TrialLimitError(Exception):
    pass


def tune_until(trial_count, *arguments, **options):
    """Tune until `trial_count` trials, since a time budget is unreliable on a loaded machine."""

    def stop_at_limit(progress):
        if progress.trials >= trial_count:
            raise TrialLimitError

    with pytest.raises(TrialLimitError):
        autotune.tune(
            *arguments,
            seconds=2 * TIMEOUT_SECONDS,
            timeout=TIMEOUT_SECONDS,
            progress=stop_at_limit,
            **options,
        )


def read_records(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture
def network(tmp_path):
    feeds = samples.save_network(tmp_path / "m.onnx")
    (expected,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feeds)
    return *relay_like.from_onnx(tmp_path / "m.onnx"), feeds, expected


def test_tune_replay_and_run_on_arm_board(empty_lab, board, network):
    lab, (mod, params, feeds, expected) = empty_lab, network
    lab.lease_seconds = 10
    lab.start_tracker()
    options = ("--target", board.target, "--no-sandbox")  # qemu-user has no Landlock
    lab.start_board(*options, python=board.python, env=board.make_environment())
    log = lab.directory / "m.jsonl"
    remote = autotune.Remote(lab.address, key="lab")
    assert Target.parse(remote.target).cpu == "neoverse-n1"

    tune_until(10, mod, params, log=log, threads=2, device=remote)
    assert {record["status"] for record in read_records(log)} <= {"ok", "refused"}
    report = autotune.tune(
        mod, params, log=log, seconds=3, timeout=TIMEOUT_SECONDS, threads=2, device=remote
    )
    assert report.best and not report.untuned

    target = "llvm -mcpu=neoverse-n1"
    library = relay_like.build(mod, params, target=target, tuning_log=log, threads=2, strict=True)
    with remote, remote.load(library, threads=2) as model:
        np.testing.assert_allclose(model.run(feeds)[0], expected, rtol=1e-4, atol=1e-5)


def test_tuning_resumes_after_injected_faults(empty_lab):
    kinds = [("kill", "board"), ("suspend", "tracker"), ("kill", "tracker"), ("kill", "client")]
    outcomes = fault_injection.inject_faults(
        empty_lab, fault_injection.plan_faults(len(kinds), seed=1, kinds=kinds)
    )
    assert sorted(outcome.kind for outcome in outcomes) == sorted(kinds)


def test_losing_last_board_saves_log_and_reports_cause(empty_lab, network):
    lab, (mod, params, _, _) = empty_lab, network
    lab.start_tracker()
    board, log = lab.start_board(), lab.directory / "m.jsonl"

    def kill_board(progress):
        if progress.trials >= 2:
            lab.kill_process(board)

    with pytest.raises(DeviceLostError, match=r"timed out waiting.*no board.*m\.jsonl"):
        device = lab.open_remote(wait=0.5)
        autotune.tune(
            mod, params, log=log, seconds=TIMEOUT_SECONDS, device=device, progress=kill_board
        )
    assert len(read_records(log)) >= 2


CLUSTER = """
import asyncio, sys, distributed

async def main(address=None):
    quiet = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    node = distributed.Worker(address, nthreads=1, **quiet) if address else None
    async with node or distributed.Scheduler(port=0, **quiet) as node:
        print("ready at", node.address, flush=True)
        await node.finished()

asyncio.run(main(*sys.argv[1:]))
"""


def test_candidates_compile_on_dask_cluster(empty_lab, network, monkeypatch):
    import distributed

    lab, (mod, params, _, _) = empty_lab, network
    address = lab.wait_for_output(lab.start_process("-c", CLUSTER), r"ready at (\S+)\s")[1]
    with monkeypatch.context() as patch, pytest.raises(UserError, match="has no workers"):
        patch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 0.1)
        cluster.dask_executor(address).__enter__()
    for worker in [lab.start_process("-c", CLUSTER, address) for _ in range(2)]:
        lab.wait_for_output(worker, "ready at")

    log = lab.directory / "m.jsonl"
    with cluster.dask_executor(address) as executor:
        tune_until(8, mod, params, log=log, executor=executor)
    assert sum(record["status"] == "ok" for record in read_records(log)) >= 4
    with distributed.Client(address, set_as_default=False) as client:
        jobs = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(jobs) == 2 and all(jobs.values())


def test_unreachable_dask_scheduler_raises_user_error(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(UserError, match="cannot reach the Dask scheduler"):
            cluster.dask_executor(address).__enter__()

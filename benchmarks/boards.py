"""Measure the tracker, with real processes on loopback: python -m benchmarks.boards [PART...]

faults     kill or freeze a board, the tracker or the client 30 times during a tuning run
crowd      200 simulated boards and 50 clients on one tracker
scaling    trial throughput of four simulated boards against one
overhead   the latency that the tracker adds to a trial
upload     the time and the tracker's memory for a 100 MB library
"""

import argparse
import itertools
import json
import logging
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from autotune import Device, Host, Remote
from autotune.rpc.client import jobs, leases
from tests.support.autotune import fault_injection, samples
from tests.support.autotune.lab import (
    KEY,
    TIMEOUT_SECONDS,
    Lab,
    get_cpu_seconds,
    get_peak_memory,
    wait_until,
)

MB = 1e6
LOAD_TRIAL_SECONDS = 4.0


def measure_fault_recovery(lab: Lab) -> None:
    outcomes = fault_injection.inject_faults(lab, fault_injection.plan_faults(30, seed=0))
    for kind in fault_injection.KINDS:
        matching = [outcome for outcome in outcomes if outcome.kind == kind]
        line = f"{' '.join(kind)}: {len(matching)} times"
        line += f", tuning resumed within {max(x.resumed for x in matching):.1f} s of recovery"
        if kind[1] == "client":
            line += f", board free within {max(x.freed for x in matching):.1f} s"
        print(line)
    print(f"{outcomes[-1].trials} trials logged; none lost or logged twice")


def _simulate_boards(lab: Lab, stack: ExitStack, key: str, count: int) -> None:
    for index in range(count):
        stack.enter_context(closing(samples.start_fake_board(lab, key, str(index))))
    wait_until(lambda: len(lab.list_boards(key)) == count)


def _run_trials(device: Device, trial_seconds: float, deadline: float) -> list[float]:
    """Run trials on `device` until `deadline`. Return their completion times."""
    trial, blobs = samples.make_trial(seconds=trial_seconds)
    finished = []
    while time.monotonic() < deadline:
        assert device.measure_trial(trial, blobs, deadline + TIMEOUT_SECONDS).status == "ok"
        finished.append(time.monotonic())
    return finished


def measure_load(lab: Lab, boards: int = 200, clients: int = 50, seconds: float = 20) -> None:
    """Load-test one tracker. Boards and clients run in several processes because of the GIL."""
    lab.start_tracker()
    groups = 5

    def start_worker(call: str) -> Any:
        return lab.start_process("-c", f"from benchmarks import boards; boards.{call}")

    for group in range(groups):
        start_worker(
            f"_run_boards({str(lab.directory)!r}, {lab.address!r}, {group}, {boards // groups})"
        )
    threads = 3 * boards // (2 * clients)  # 1.5 times the boards per client
    call = f"_run_clients({lab.address!r}, {clients // groups}, {threads}, {seconds})"
    processes = [start_worker(call) for _ in range(groups)]
    for process in processes:
        lab.wait_for_output(process, "ready")
    wait_until(lambda: lab.get_output(lab.tracker).count(" joined ") >= boards)
    (lab.directory / "go").touch()
    reports = [
        json.loads(lab.wait_for_output(process, r"report (.*)\n")[1]) for process in processes
    ]
    intervals = sorted(lease for report in reports for lease in report["leases"])
    overlap_count = sum(a[0] == b[0] and b[1] < a[2] for a, b in itertools.pairwise(intervals))
    times = [client for report in reports for client in report["finished"]]
    counts = [len(client) for client in times]
    max_gap = max(np.diff([0, *client]).max() for client in times)
    board_count = len({interval[0] for interval in intervals})
    print(f"{len(intervals)} leases of {board_count} boards, {overlap_count} overlapping")
    print(f"{sum(counts)} trials; {min(counts)} to {max(counts)} for each of {len(counts)} clients")
    print(f"no client went more than {max_gap:.1f} s without a result")
    print(f"the tracker's peak memory: {get_peak_memory(lab.tracker) / MB:.0f} MB")


def _run_boards(directory: str, address: str, group: int, count: int) -> None:
    lab = Lab(directory)
    lab.address = address
    for index in range(count):
        samples.start_fake_board(lab, KEY, f"{group}-{index}")
    time.sleep(5 * TIMEOUT_SECONDS)  # the parent's Lab terminates this process


def _run_clients(address: str, count: int, threads: int, seconds: float) -> None:
    """Run `count` clients, and print each lease's board, grant time and release time as JSON."""
    intervals: list[list[Any]] = []

    class RecordingLease(jobs.Lease):
        def __init__(self, stream: Any, board: Any, known: set[bytes]) -> None:
            super().__init__(stream, board, known)
            interval, close = [board.name, time.monotonic(), math.inf], stream.close
            intervals.append(interval)

            def release() -> None:
                interval[2] = min(interval[2], time.monotonic())
                close()

            stream.close = release

    samples.make_trial()
    print("ready", flush=True)
    wait_until(Path("go").exists)
    with ExitStack() as stack, patch.object(leases, "Lease", RecordingLease):
        remotes = [stack.enter_context(Remote(address, KEY)) for _ in range(count)]
        for remote in remotes:
            remote.open()
        pool = stack.enter_context(ThreadPoolExecutor(count * threads))
        start = time.monotonic()
        futures = [
            [
                pool.submit(_run_trials, remote, LOAD_TRIAL_SECONDS, start + seconds)
                for _ in range(threads)
            ]
            for remote in remotes
        ]
        finished = [
            sorted(timestamp - start for future in group for timestamp in future.result())
            for group in futures
        ]
    print("report", json.dumps({"leases": intervals, "finished": finished}), flush=True)


def measure_scaling(lab: Lab, trial_seconds: float = 0.05, seconds: float = 8) -> None:
    lab.start_tracker()
    counts = {}
    for count in (1, 4):
        with ExitStack() as stack:
            _simulate_boards(lab, stack, str(count), count)
            remote = stack.enter_context(lab.open_remote(str(count)))
            threads = stack.enter_context(ThreadPoolExecutor(remote.get_slot_count()))
            samples.make_trial()
            end = time.monotonic() + seconds
            futures = [
                threads.submit(_run_trials, remote, trial_seconds, end) for _ in range(count)
            ]
            counts[count] = sum(
                timestamp <= end for future in futures for timestamp in future.result()
            )
    print(
        f"trials of {trial_seconds} s in {seconds} s: {counts[1]} on one board, {counts[4]} on four"
    )
    print(f"{counts[4] / counts[1]:.2f} times as many")


def measure_overhead(lab: Lab, trials: int = 200) -> None:
    """Compare local and remote trial latency. Each trial has new code, so it needs an upload."""
    processes = [os.getpid(), lab.start_tracker().pid, lab.start_board().pid]
    with closing(Host()) as host, lab.open_remote() as remote:
        samples.make_trial()
        cpu = -sum(map(get_cpu_seconds, processes))
        seconds: dict[Device, list[float]] = {host: [], remote: []}
        for variant in range(trials):
            trial, blobs = samples.make_trial(variant=variant)
            for device, times in seconds.items():
                start = time.monotonic()
                assert device.measure_trial(trial, blobs, start + TIMEOUT_SECONDS).status == "ok"
                times.append(time.monotonic() - start)
        cpu += sum(map(get_cpu_seconds, processes))
    print(f"CPU time of the client, tracker and agent: {1e3 * cpu / trials:.2f} ms a trial")
    for name, average in (("median", statistics.median), ("mean", statistics.mean)):
        local_ms, remote_ms = (1e3 * average(times[1:]) for times in seconds.values())
        print(
            f"{name}: {local_ms:.2f} ms local, {remote_ms:.2f} ms through the tracker, "
            f"{remote_ms - local_ms:.2f} ms overhead"
        )


def measure_upload(lab: Lab) -> None:
    lab.start_tracker()
    lab.start_board()
    path = lab.directory / "large.so"
    samples.make_library(np.random.default_rng(0).bytes(100 << 20)).export_library(path)
    before = get_peak_memory(lab.tracker)
    with lab.open_remote() as remote:
        for label in ("uploaded and loaded", "loaded from the board's cache"):
            start = time.monotonic()
            with remote.load(path):
                print(
                    f"{path.stat().st_size / MB:.0f} MB {label}: {time.monotonic() - start:.2f} s"
                )
    print(
        f"the tracker's peak memory grew by {(get_peak_memory(lab.tracker) - before) / MB:.0f} MB"
    )


BENCHMARKS: dict[str, Callable[[Lab], None]] = {
    "faults": measure_fault_recovery,
    "crowd": measure_load,
    "scaling": measure_scaling,
    "overhead": measure_overhead,
    "upload": measure_upload,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of them")
    names = parser.parse_args().parts or list(BENCHMARKS)
    if unknown := set(names).difference(BENCHMARKS):
        parser.error(f"unknown PART: {', '.join(sorted(unknown))}")
    logging.getLogger("loopwright_runtime").setLevel(logging.ERROR)  # hide shutdown warnings
    for name in names:
        print(f"== {name} (load average {os.getloadavg()[0]:.1f})", flush=True)
        with tempfile.TemporaryDirectory() as directory, Lab(directory) as lab:
            BENCHMARKS[name](lab)


if __name__ == "__main__":
    main()

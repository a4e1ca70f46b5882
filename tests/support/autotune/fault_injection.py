"""Kill and suspend a lab's processes at random times while `loopwright tune` runs on it."""

import json
import random
import time
from dataclasses import dataclass
from itertools import cycle, islice, product

from tests.support.autotune import samples
from tests.support.autotune.lab import KEY, wait_until

KINDS = list(product(("kill", "suspend"), ("board", "tracker", "client")))
BUDGET_SECONDS = 1500  # longer than any fault plan, so only a fault ends the run


@dataclass(frozen=True)
class Fault:
    kind: tuple[str, str]
    delay_seconds: float  # seconds of tuning
    duration: float  # as a multiple of the lease time


@dataclass(frozen=True)
class Outcome:
    kind: tuple[str, str]
    freed: float  # seconds until a failed client's board was free
    resumed: float  # seconds from the process's recovery to a new record
    trials: int


def plan_faults(count, seed, kinds=KINDS):
    """Return `count` faults, evenly split among `kinds`. A third last longer than a lease."""
    generator = random.Random(seed)
    selected_kinds = list(islice(cycle(kinds), count))
    generator.shuffle(selected_kinds)
    return [
        Fault(kind, generator.uniform(0, 0.3), generator.choice((0.05, 0.2, 1.2)))
        for kind in selected_kinds
    ]


def inject_faults(lab, faults):
    """Inject `faults`, asserting that the log only grows, no trial repeats and tuning resumes."""
    model, log = lab.directory / "network.onnx", lab.directory / "log.jsonl"
    samples.save_network(model, channels=48, pixels=28)

    def start_client():
        tracker_options = ["--tracker", lab.address, "--key", KEY]
        return lab.start_process(
            "-m",
            "loopwright",
            "tune",
            model,
            "--log",
            log,
            "--seconds",
            BUDGET_SECONDS,
            *tracker_options,
        )

    def read_log_lines():
        return log.read_bytes().split(b"\n")[:-1] if log.exists() else []

    def wait_for_records(extra_count):
        count = len(read_log_lines()) + extra_count

        def has_enough_records():
            assert processes["client"].poll() is None, lab.get_output(processes["client"])
            return len(read_log_lines()) >= count

        wait_until(has_enough_records, "tuning to resume")

    start_functions = {
        "tracker": lab.start_tracker,
        "board": lab.start_board,
        "client": start_client,
    }
    processes = {name: start() for name, start in start_functions.items()}
    wait_for_records(1)
    outcomes = []
    for fault in faults:
        action, name = fault.kind
        time.sleep(fault.delay_seconds)
        wait_until(lab.list_holders, "the client to hold the board")
        finished = read_log_lines()
        getattr(lab, f"{action}_process")(processes[name])
        fault_time = time.monotonic()
        if name == "client":
            wait_until(lambda: lab.list_boards() and not lab.list_holders(), "the board to be free")
        else:
            time.sleep(fault.duration * lab.lease_seconds)
        recovery_time = time.monotonic()
        if action == "suspend":
            lab.resume_process(processes[name])
        else:
            processes[name] = start_functions[name]()
        wait_for_records(3)  # more than can have been in flight
        assert read_log_lines()[: len(finished)] == finished
        outcomes.append(
            Outcome(
                fault.kind,
                recovery_time - fault_time,
                time.monotonic() - recovery_time,
                len(read_log_lines()),
            )
        )
    trials = [
        _get_record_key(json.loads(line)) for line in read_log_lines() if b'"final"' not in line
    ]
    assert len(set(trials)) == len(trials)
    return outcomes


def _get_record_key(record):
    return json.dumps([record[name] for name in ("workload", "algorithm", "knobs")])

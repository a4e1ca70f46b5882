"""The tuner's guarantees, tested on a user-defined kernel."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import autotune
import tir
from autotune.measurement.device import DeviceLostError
from loopwright_runtime import UserError
from loopwright_runtime.measurement.trial import Result
from schedules.tuning_log.records import read_log
from tests.support.autotune.fakes import (
    FakeDevice,
    InlineExecutor,
    list_configuration_texts,
    make_scale_schedule,
)

TILES = {"tile": [1, 2, 4, 8, 16]}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "k.jsonl"


def run_tuner(log, device, space=TILES, **options):
    options = {"seconds": 300, "executor": InlineExecutor(), "threads": 1, **options}
    return autotune.tune_kernel(make_scale_schedule, space, log=log, device=device, **options)


def get_best_knobs(log, space=TILES):
    return autotune.best_knobs(make_scale_schedule, space, log=log, threads=1)


def parse_tile(text):
    return int(text.partition("tile=")[2].rstrip(")"))


def test_fastest_configuration_is_selected_and_builds(log):
    device = FakeDevice(lambda text, trial: 1e-3 * (1 + abs(parse_tile(text) - 8)))
    report = run_tuner(log, device)
    assert (report.trials, get_best_knobs(log), device.closed) == (5, {"tile": 8}, True)
    x = np.arange(256, dtype=np.float32)
    np.testing.assert_array_equal(
        tir.build(make_scale_schedule(**get_best_knobs(log)))(x)[0], 3 * x
    )


def test_fast_incorrect_kernel_is_rejected_and_reported(log):
    class BiasedHost(autotune.Host):
        """Checks outputs for real, but reports the incorrect kernel as the fastest."""

        def measure_trial(self, trial, blobs, deadline, pinned=False):
            result = super().measure_trial(trial, blobs, deadline, pinned)
            times = [
                (1e-6 if "wrong" in text else 1e-3,) * trial.rounds
                for text in list_configuration_texts(trial)
            ]
            return replace(result, seconds=tuple(times)) if result.status == "ok" else result

    space = {"tile": [4], "fault": ["none", "wrong", "illegal"]}
    report = run_tuner(log, BiasedHost(), space)
    assert get_best_knobs(log, space) == {"tile": 4, "fault": "none"}
    assert report.failures == {"wrong": 1, "refused": 1}
    assert "256 of the 256 values of 'output 0' exceed the tolerance" in str(report)
    assert all(not r.seconds for r in read_log(log).records if r.status != "ok")


def test_bfloat16_outputs_are_compared_numerically(log):
    def make_bfloat16_schedule(factor):
        x = tir.placeholder("x", (256,))
        y = tir.compute("y", (256,), lambda i: tir.cast(x[i] * factor, "bfloat16"))
        return tir.schedule([x], [y])

    space = {"factor": [1.0, 1.002, 1.1]}
    autotune.tune_kernel(
        make_bfloat16_schedule, space, log=log, seconds=300, threads=1, executor=InlineExecutor()
    )
    assert {r.knobs["factor"] for r in read_log(log).records if r.status != "ok"} == {1.1}


def test_remeasurement_interleaves_with_default_and_rejects_outlier(log):
    def get_seconds(text, trial):
        is_outlier = parse_tile(text) == 2 and trial.early_stop_seconds is not None
        return 1e-5 if is_outlier else {1: 1e-3, 8: 8e-4}.get(parse_tile(text), 2e-3)

    device = FakeDevice(get_seconds)
    run_tuner(log, device)
    remeasurement, pinned = device.trials[-1]
    assert [parse_tile(text) for text in list_configuration_texts(remeasurement)] == [1, 2, 8]
    assert pinned and remeasurement.rounds >= 5
    assert get_best_knobs(log) == {"tile": 8}


def test_single_fast_remeasurement_round_does_not_replace_default(log):
    rounds = iter([1e-6, *[1.1e-3] * 20])

    def get_seconds(text, trial):
        if parse_tile(text) == 2:
            return 9e-4 if trial.early_stop_seconds else next(rounds)
        return 1e-3 if parse_tile(text) == 1 else 2e-3

    run_tuner(log, FakeDevice(get_seconds))
    assert get_best_knobs(log) == {"tile": 1}


def test_intermittently_failing_candidate_is_not_selected(log):
    def get_seconds(text, trial):
        if parse_tile(text) == 4 and trial.early_stop_seconds is None:
            return Result("wrong", "a race")
        return {1: 1e-3, 4: 1e-4, 8: 5e-4}.get(parse_tile(text), 2e-3)

    assert run_tuner(log, FakeDevice(get_seconds)).failures == {"wrong": 1}
    assert get_best_knobs(log) == {"tile": 8}


def test_error_for_all_failed_trials_has_counts_and_example(log):
    def get_seconds(text, trial):
        return (
            Result("timeout", "slow") if parse_tile(text) > 4 else Result("crashed", "got SIGILL")
        )

    with pytest.raises(UserError, match=r"no valid trial \(3 crashed, 2 timeout\).*got SIGILL"):
        run_tuner(log, FakeDevice(get_seconds))
    with pytest.raises(UserError, match="every trial failed"):
        get_best_knobs(log)
    assert run_tuner(log, FakeDevice()).trials == 5  # after the cause is fixed


def test_next_configuration_replaces_failing_default(log):
    device = FakeDevice(
        lambda text, trial: Result("crashed", "x") if parse_tile(text) == 1 else 1e-3
    )
    assert run_tuner(log, device).failures == {"crashed": 1}
    assert get_best_knobs(log) == {"tile": 2}


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), DeviceLostError("no board is left")])
def test_interrupted_run_resumes_without_repeating_trials(log, stop):
    def get_seconds(text, trial):
        if len({list_configuration_texts(previous)[0] for previous, _ in first.trials}) == 4:
            raise stop
        return 1e-3 / parse_tile(text)

    first, second = FakeDevice(get_seconds), FakeDevice(lambda text, trial: 1e-3 / parse_tile(text))
    with pytest.raises(type(stop)):
        run_tuner(log, first)
    with log.open("ab") as file:
        file.write(b'{"format":1,"workl')
    report = run_tuner(log, second)
    trials = [r.knobs["tile"] for r in read_log(log).records if r.stage == "trial"]
    assert sorted(trials) == TILES["tile"]
    assert (report.earlier_trials, report.trials, get_best_knobs(log)) == (3, 2, {"tile": 16})
    third = FakeDevice()
    assert run_tuner(log, third).trials == 0
    assert not third.trials


def test_search_stops_when_budget_expires(log):
    device, space, updates = (
        FakeDevice(delay_seconds=0.1),
        {"tile": list(range(1, 65)), "size": [256]},
        [],
    )
    report = run_tuner(log, device, space, seconds=1, progress=updates.append)
    assert 1 <= report.trials <= 30
    assert get_best_knobs(log, space)["tile"] == 1
    assert updates[-1].trials == report.trials


def test_trials_end_within_budget_plus_one_timeout(log):
    deadlines = []

    def get_seconds(text, trial):
        deadlines.append(time.monotonic() + trial.timeout)
        return 1e-3

    start = time.monotonic()
    run_tuner(log, FakeDevice(get_seconds), seconds=0.01, timeout=20)
    assert deadlines and max(deadlines) <= start + 20.01


def test_compilation_does_not_overlap_timing_on_host(log):
    jobs, overlaps = [], []

    class RecordingExecutor(ThreadPoolExecutor):
        def submit(self, *arguments):
            jobs.append(super().submit(*arguments))
            return jobs[-1]

    def get_seconds(text, trial):
        overlaps.append(any(not job.done() for job in jobs))
        return 1e-3

    with RecordingExecutor(1) as executor:
        run_tuner(log, FakeDevice(get_seconds), {"tile": list(range(1, 21))}, executor=executor)
    assert len(jobs) == 20
    assert overlaps and not any(overlaps)


def test_trials_run_concurrently_on_multiple_boards(log):
    barrier = threading.Barrier(4, timeout=60)

    class MultiBoardDevice(FakeDevice):
        shares_compiler_cores = False

        def get_slot_count(self):
            return 4

        def measure_trial(self, trial, *rest):
            if trial.early_stop_seconds:
                barrier.wait()
            return super().measure_trial(trial, *rest)

    assert run_tuner(log, MultiBoardDevice()).trials == 5


def test_executor_failure_is_not_logged_as_candidate_failure(log):
    class FailingExecutor(InlineExecutor):
        def submit(self, *arguments):
            future = Future()
            future.set_exception(ConnectionError("the scheduler is gone"))
            return future

    with pytest.raises(UserError, match=r"executor failed.*scheduler is gone"):
        run_tuner(log, FakeDevice(), executor=FailingExecutor())
    assert not read_log(log).records


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "seconds must be"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"timeout": "10"}, "timeout must be"),
        ({"threads": 0}, "threads must be"),
        ({"executor": "dask"}, "concurrent.futures.Executor"),
        ({"target": "llvm -mcpu=neoverse-n1"}, "cannot be timed on the device"),
        ({"space": {"tile": []}}, "requires a non-empty list"),
        ({"space": {"tiles": [1]}}, "cannot call make_scale_schedule"),
        ({"space": {"tile": range(10**9)}}, "over 100000 combinations"),
        ({"space": {"tile": [1], "fault": ["illegal"]}}, "are invalid"),
        ({"inputs": [np.zeros(3, np.float32)]}, r"float32\[3\], expected float32\[256\]"),
    ],
)
def test_invalid_arguments_raise_user_error(log, options, message):
    with pytest.raises(UserError, match=message):
        run_tuner(log, FakeDevice(target="llvm -mcpu=haswell"), **options)


def test_non_log_file_is_not_modified(log):
    log.write_text("my notes\n")
    with pytest.raises(UserError, match="not a tuning log"):
        run_tuner(log, FakeDevice())
    assert log.read_text() == "my notes\n"


@pytest.mark.parametrize("default", [32, 12], ids=["new", "logged"])
def test_ratios_to_previous_default_do_not_displace_faster_candidates(log, default):
    """The logged trials' speedup over the old default exceeds the best one's over the new."""
    times, older = {1: 10e-3, default: 4e-3, 16: 3e-3}, list(range(1, 13))
    device = FakeDevice(lambda text, trial: times.get(parse_tile(text), 5e-3))
    run_tuner(log, device, {"tile": older})
    space = {"tile": [default, 16, *older]}
    assert run_tuner(log, device, space).trials == len({default, 16} - set(older))
    assert get_best_knobs(log, space) == {"tile": 16}

"""The best trial of an interrupted run is not applied until it has been re-measured."""

import json

import pytest

import autotune
import relay_like
from loopwright import cli
from loopwright_runtime import UserError
from loopwright_runtime.measurement.trial import Result
from schedules.tuning_log.records import append_records, read_log
from tests.autotune.test_tune_model import list_tasks, make_pointwise_module, run_tuner
from tests.support.autotune.fakes import FakeDevice, InlineExecutor, make_scale_schedule

MODULE = make_pointwise_module(4096)


def build_kernel_info(log_path, **options):
    library = relay_like.build(MODULE, tuning_log=log_path, threads=1, **options)
    return library.entries[0].calls[0].info


def test_interrupted_run_is_unconfirmed_until_tune_runs_again(tmp_path, capsys):
    default, fastest = list_tasks(MODULE)[0].configurations[:2]
    device = FakeDevice(lambda text, _: 1e-4 if text == fastest.text else 1e-3)
    complete_path, log_path = tmp_path / "complete.jsonl", tmp_path / "interrupted.jsonl"
    run_tuner(MODULE, complete_path, device)
    append_records(log_path, [r for r in read_log(complete_path).records if r.stage == "trial"])

    info = build_kernel_info(log_path)
    assert info["knobs"] == default.knobs
    assert info["tuning"].startswith("default: the best trial is unconfirmed")
    with pytest.raises(UserError, match="unconfirmed"):
        build_kernel_info(log_path, strict=True)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["log", str(log_path), "--json"])
    (task,) = json.loads(capsys.readouterr().out)["tasks"]
    assert (task["best"], task["unconfirmed"]) == (None, True)

    report = run_tuner(MODULE, log_path, device)
    assert (report.trials, report.untuned) == (0, {})
    info = build_kernel_info(log_path, strict=True)
    assert (info["knobs"], info["tuning"]) == (fastest.knobs, "tuned")


def test_remaining_candidates_are_confirmed_after_one_crashes(tmp_path):
    def get_seconds(text, trial):
        if "tile=16" in text and device.trials[-1][1]:
            return Result("crashed", "only when re-measured")
        return 1e-3 if "tile=4" in text else 1e-4

    device, space, log_path = FakeDevice(get_seconds), {"tile": [4, 8, 16]}, tmp_path / "log.jsonl"
    autotune.tune_kernel(
        make_scale_schedule,
        space,
        log=log_path,
        device=device,
        executor=InlineExecutor(),
        threads=1,
    )
    assert autotune.best_knobs(make_scale_schedule, space, log=log_path, threads=1) == {"tile": 8}

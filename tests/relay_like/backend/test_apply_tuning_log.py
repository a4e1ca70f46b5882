"""Building with a tuning log."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import relay_like
import schedules
from loopwright_runtime import UserError
from relay_like import ops
from relay_like.backend.passes.apply_tuning_log import TuningOutcome, apply_tuning_log
from relay_like.backend.program.verify import verify_program
from relay_like.builder import Options, plan
from schedules.tuning_log.records import Cpu, Log, Record, append_records, read_log
from schedules.workloads.keys import compute_workload_key, get_densities
from tests.support.autotune.fakes import make_network
from tir import Target

HASWELL = Target.parse("llvm -mcpu=haswell")
MOD = make_network(64, 64, tail=False)


def plan_program(target=HASWELL, samples=None, disabled=()):
    return plan(MOD, None, Options.of(target, 2, disabled), samples)


def make_records(target=HASWELL, threads=2):
    """Return a record of a non-default configuration per kernel; `skip_zeros` for the matmul."""
    records = []
    for workload in (kernel.workload for kernel in plan_program(target).kernels):
        others = [
            configuration
            for _, configuration in schedules.rank_configurations(workload, target, threads)[1:]
        ]
        configuration = next((other for other in others if other.name == "skip_zeros"), others[0])
        context = compute_workload_key(workload), Cpu.from_target(target), threads
        record = Record(
            *context, configuration.name, configuration.knobs, "ok", (1e-4,), (2e-4,), "final", True
        )
        records.append(replace(record, density=get_densities(workload)))
    return records


def replay_records(records, target=HASWELL, threads=2, disabled=(), samples=None, strict=False):
    program = plan_program(target, samples, disabled)
    log = Log("log", tuple(records), {})
    result = apply_tuning_log(program, log, target, threads, disabled, strict)
    verify_program(result.program)
    return result


def get_knobs(result):
    return [result.choices[kernel.workload].knobs for kernel in result.program.kernels]


def test_replay_in_new_process_builds_identical_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    records = make_records(Target.parse("llvm"))
    append_records(tmp_path / "here.jsonl", records)
    append_records(tmp_path / "there.jsonl", records[::-1] * 2)
    library = relay_like.build(MOD, tuning_log=tmp_path / "here.jsonl", threads=2, strict=True)
    library.export_library(tmp_path / "here.so")
    script = (
        "import sys, relay_like; from tests.support.autotune.fakes import make_network; "
        "relay_like.build(make_network(64, 64, False), tuning_log=sys.argv[1], threads=2)"
        ".export_library(sys.argv[2])"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "there.jsonl", tmp_path / "there.so"],
        env={**os.environ, "PYTHONHASHSEED": "7"},
        cwd=Path(__file__).parents[3],
        check=True,
    )
    assert (tmp_path / "here.so").read_bytes() == (tmp_path / "there.so").read_bytes()
    model, feeds = library.load(), {"x": np.random.default_rng(0).standard_normal((64, 64), "f")}
    described = [(kernel["tuning"], kernel["knobs"]) for kernel in model.kernels()]
    assert described == [("tuned", record.knobs) for record in records]
    expected = relay_like.evaluate(MOD, None, feeds)[0]
    np.testing.assert_allclose(model.run(feeds)[0], expected, atol=1e-4)


def test_missing_record_is_logged_and_fails_strict_build(caplog):
    with caplog.at_level(logging.WARNING, "loopwright"):
        result = replay_records(make_records()[:1])
    assert result.notes == ("tuned", "default: the log has no record of this kernel")
    outcomes = [status.outcome for status in result.statuses]
    assert outcomes == [TuningOutcome.EXACT, TuningOutcome.DEFAULT]
    assert "1 of 2 kernels are tuned" in caplog.text and "no record" in caplog.text
    with pytest.raises(UserError, match="only 1 of 2 kernels are tuned"):
        replay_records(make_records()[:1], strict=True)


def test_missing_log_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        relay_like.build(MOD, tuning_log=tmp_path / "typo.jsonl")
    with pytest.raises(UserError, match="needs a tuning log"):
        relay_like.build(MOD, strict=True)


def test_invalid_line_is_logged(tmp_path, caplog):
    (tmp_path / "log").write_bytes(make_records()[0].encode_line() + b"oops\n")
    apply_tuning_log(plan_program(), read_log(tmp_path / "log"), HASWELL, 2)
    assert "line 2 is not JSON" in caplog.text


@pytest.mark.parametrize(
    ("other", "fragments"),
    [
        ("llvm -mcpu=neoverse-n1", ["neoverse-n1", "haswell"]),
        ("llvm -mcpu=haswell -mattr=+avx512f", ["+avx512f", "not haswell"]),
    ],
)
def test_replay_skips_record_for_other_cpu_and_names_both(other, fragments):
    foreign = make_records(Target.parse(other))
    result = replay_records(foreign)
    assert result.tuned_count == 0 and all(fragment in result.notes[0] for fragment in fragments)
    assert get_knobs(replay_records(foreign + make_records())) == [
        record.knobs for record in make_records()
    ]


def test_records_apply_under_options_that_preserve_workloads():
    expected, dense = [record.knobs for record in make_records()], [{"x": np.ones((64, 64), "f")}]
    target = Target.parse("llvm -mcpu=haswell -num-cores=8")
    for options in ({"target": target}, {"samples": dense}, {"disabled": ["winograd"]}):
        assert get_knobs(replay_records(make_records(), strict=True, **options)) == expected


def test_nearest_thread_count_is_used_and_reported():
    result = replay_records(
        make_records(threads=1) + make_records(threads=4), threads=3, strict=True
    )
    assert set(result.notes) == {"tuned for a thread count of 4, the nearest to 3"}
    assert {status.outcome for status in result.statuses} == {TuningOutcome.FALLBACK}
    assert get_knobs(result) == [record.knobs for record in make_records(threads=4)]


def test_default_record_for_other_thread_count_uses_current_default():
    records = [replace(record, default=True) for record in make_records(threads=1)]
    assert get_knobs(replay_records(records, threads=8, strict=True)) == get_knobs(
        replay_records([], threads=8)
    )


def test_record_of_disabled_algorithm_is_skipped():
    result = replay_records(make_records(), disabled=["skip_zeros"])
    assert result.notes[1] == "default: the best record was skipped: skip_zeros is disabled"
    assert all(choice.name != "skip_zeros" for choice in result.choices.values())


@pytest.mark.parametrize("rows", [10**12, -1, "__import__('os')", [1], None, float("nan")])
def test_illegal_knobs_are_skipped(rows):
    record = make_records()[1]
    result = replay_records([replace(record, knobs={**record.knobs, "rows": rows})])
    assert "not legal for this kernel: rows must be an integer" in result.notes[1]


@pytest.mark.parametrize(("value", "used"), [(True, True), (2, False), ("yes", False)])
def test_variant_replays_only_with_legal_knob_value(value, used):
    first, matmul = make_records()
    result = replay_records([first, replace(matmul, knobs={**matmul.knobs, "pack_data": value})])
    assert (result.notes[1] == "tuned", "pack_data" in get_knobs(result)[1]) == (used, used)


def test_skipped_record_falls_back_to_next_ranked():
    valid_record = make_records()[1]
    for change in ({"algorithm": "gone"}, {"knobs": {"gone": 1}}):
        result = replay_records([replace(valid_record, seconds=(1e-6,), **change), valid_record])
        assert result.notes[1].startswith("tuned; the best record was skipped")
        assert "gone" in result.notes[1] and get_knobs(result)[1] == valid_record.knobs


def test_log_with_only_failures_tunes_no_kernel():
    result = replay_records(
        [replace(record, status="crashed", seconds=()) for record in make_records()]
    )
    assert set(result.notes) == {"default: every trial failed (1 crashed)"}


def test_format_version_1_log_replays():
    """The log is from a real tuning run on a model with a convolution and this tanh."""
    path, x = Path(__file__).with_name("tuning_log_v1.jsonl"), relay_like.var("x", (4096,))
    log, mod = read_log(path), relay_like.Module.of([x], [ops.tanh(x)], ["y"])
    assert (len(log.records), log.warning) == (25, None)
    library = relay_like.build(mod, target=HASWELL, threads=1, tuning_log=path, strict=True)
    built = library.entries[0].calls[0].info["knobs"]
    assert built.items() >= {"vectors": 4, "rows": 8, "threaded": True}.items()

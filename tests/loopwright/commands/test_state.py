"""The commands on models with state, control flow, random operators and data-dependent shapes."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import schedules
from tests.support.loopwright_runtime.signals import send_signals
from tests.support.relay_like.onnx_models import make_random_array, parse_model, run_onnxruntime
from tests.support.relay_like.streaming_models import make_filter_model, make_lstm_model
from tests.support.tolerance import assert_close

LSTM = "lstm.onnx --dim steps=1..50:5 --state h_in=h_out --state c_in=c_out --threads 1"
FILTER = "filter.onnx --dim length=0..40 --state past=present --threads 1"
FEEDS = {"x": make_random_array(12, 8), "use_first": np.array(True)}


@pytest.fixture
def working_directory(tmp_path):
    onnx.save(make_lstm_model(), tmp_path / "lstm.onnx")
    onnx.save(make_filter_model(), tmp_path / "filter.onnx")
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    return tmp_path


def run_json(run_cli, line):
    result = run_cli(f"{line} --json")
    assert result.code == 0, result.out + result.err
    return json.loads(result.out)


def test_compile_run_and_bench(run_cli):
    assert "state   'past': float32[length=0..40, 8]" in run_cli(f"compile {FILTER} -o m.so").out
    run_cli("run m.so --inputs feeds.npz --outputs y.npz")
    feeds = FEEDS | {"past": np.zeros((0, 8), np.float32)}
    assert_close(list(np.load("y.npz").values()), run_onnxruntime(make_filter_model(), feeds)[:2])
    assert run_json(run_cli, "bench m.so --runs 50")["runs"] == 50
    assert "--state cannot be applied" in run_cli("run m.so --state a=b").err
    assert "did you mean 'past'" in run_cli("run filter.onnx --dim length=3 --state pas=y").err


def test_profile_counts_the_flops_of_every_iteration(run_cli):
    kernels = run_json(run_cli, f"profile {LSTM} --runs 2")["kernels"]
    single_runs = run_json(run_cli, f"explain {LSTM}")["kernels"]
    assert {x["flops"] / y["flops"] for x, y in zip(kernels, single_runs, strict=True)} == {1, 5}
    assert "FLOPs are not counted" in run_cli(f"profile {FILTER} --runs 2 --html p.html").out


@pytest.mark.parametrize("source", [LSTM, FILTER])
def test_explain_shows_every_section(run_cli, source):
    assert "== kernels" in run_cli(f"explain {source}").out
    report = run_json(run_cli, f"explain {source} --program --memory --kernel all --after all")
    assert all(kernel["assembly"] for kernel in report["kernels"])


def test_compare_checks_states_and_reports_skipped_kernels(run_cli):
    report = run_json(run_cli, f"compare {LSTM}")
    assert list(report["outputs"]) == ["y", "h_in (state)", "c_in (state)"]
    assert report["fault"] is None and not report["skipped_kernels"]
    result = run_cli(f"compare {FILTER} --inputs feeds.npz")
    assert result.code == 0 and "not run" in result.out and "amplifies" not in result.out


def test_compare_finds_a_faulty_kernel_in_a_branch(run_cli, monkeypatch):
    def make_faulty_schedule(workload, *rest, original=schedules.make_schedule):
        if isinstance(workload, schedules.Matmul) and workload.a.shape == (12, 8):
            workload = replace(workload, a=replace(workload.a, strides=(7, 1)))
        return original(workload, *rest)

    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    monkeypatch.setattr(schedules, "make_schedule", make_faulty_schedule)
    result = run_cli(f"compare {FILTER} --inputs feeds.npz")
    assert result.code == 1 and result.out.count("DIFFERS") == 1
    assert "is the first that differs, from a" in result.out


@pytest.mark.parametrize("source", [LSTM, FILTER])
def test_tuning_log_covers_every_kernel(run_cli, source):
    report = run_json(run_cli, f"tune {source} --log t.jsonl --seconds 6 --timeout 120")
    assert not report["failures"] and report["model"]["tuned_seconds"] > 0
    assert run_cli(f"run {source} --log t.jsonl --strict").code == 0


def test_cut_input_and_max_dynamic_size(run_cli):
    text = """(int64 a) => (int64[?] y) {
        zero = Constant<value_int = 0>() one = Constant<value_int = 1>()
        n = Add(a, a) y = Range(zero, n, one)
    }"""
    onnx.save(parse_model(text), "range.onnx")
    np.save("n.npy", np.array(5))
    command = "run range.onnx --inputs n.npy --max-dynamic-size 8"
    assert run_json(run_cli, f"{command} --cut-input n")["outputs"][0]["shape"] == [5]
    assert "is 10, outside the range 0 to 8" in run_cli(command).err


def test_seed_selects_the_random_values(run_cli):
    onnx.save(parse_model("(float[6] x) => (float[6] y) { y = RandomUniformLike(x) }"), "r.onnx")
    values = [run_json(run_cli, f"run r.onnx --seed {x}")["outputs"] for x in (1, 2, 1)]
    assert values[0] == values[2] != values[1]
    assert run_json(run_cli, "compare r.onnx --seed 3")["fault"] is None


def test_ctrl_c_stops_an_endless_loop(run_cli):
    text = """(float[2] x, bool go) => (float[2] y) {
        y = Loop(, go, x) <body = step(int64 i, bool c, float[2] a) => (bool d, float[2] b) {
            d = Identity(c) b = Neg(a)
        }>
    }"""
    onnx.save(parse_model(text), "endless.onnx")
    assert run_cli("compile endless.onnx -o endless.so").code == 0

    def interrupt_run(_, frame):
        if frame.f_code.co_name == "_poll_signals":
            raise KeyboardInterrupt

    with send_signals(interrupt_run):
        result = run_cli("run endless.so --outputs y.npy")
    assert (result.code, result.out) == (130, "") and not Path("y.npy").exists()

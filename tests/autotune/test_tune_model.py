"""Tuning whole models: task extraction, reference data and the end-to-end measurement."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import autotune
import relay_like
from autotune.session import compute_time_ratio
from autotune.tuner import prepare_network
from loopwright.cli import main
from loopwright_runtime import read_description
from loopwright_runtime.measurement.trial import Result
from relay_like import ops
from relay_like.tuning import Options, extract_tasks
from schedules.tuning_log.records import read_log
from tests.support.autotune.fakes import FakeDevice, InlineExecutor, make_network
from tests.support.autotune.lab import wait_until

MODEL = """<ir_version: 9, opset_import: ["": 17]>
g (float[8, 64] x) => (float[8, 64] y) { y = Softmax(x) }"""


def run_tuner(mod, log, device, **options):
    options = {"seconds": 300, "threads": 1, "executor": InlineExecutor(), **options}
    return autotune.tune(mod, {}, "llvm", log=log, device=device, **options)


def make_pointwise_module(*sizes):
    """Return a module with one kernel, of three configurations, for each of `sizes`."""
    inputs = [relay_like.var(f"x{n}", (size,)) for n, size in enumerate(sizes)]
    outputs = [ops.relu(x) for x in inputs]
    return relay_like.Module.of(inputs, outputs, [f"y{n}" for n in range(len(sizes))])


def list_tasks(mod, feeds=None):
    model_tasks = extract_tasks(mod, None, Options.of("llvm", 1))
    return list(prepare_network(replace(model_tasks, sample_feeds=feeds)).tasks.values())


def get_task_inputs(task):
    pairs = zip(task.data.input_blobs, task.data.inputs, strict=True)
    return [np.frombuffer(task.data.blobs[name], x.spec.dtype) for name, x in pairs]


def test_tune_then_build_on_host(tmp_path):
    mod, log = make_pointwise_module(4096, 100), tmp_path / "m.jsonl"
    report = autotune.tune(mod, {}, target="llvm", log=log, seconds=300, threads=2, timeout=60)
    assert not report.untuned and not report.failures
    assert report.model.tuned_seconds > 0 and "whole model" in str(report)
    library = relay_like.build(mod, tuning_log=log, threads=2, strict=True)
    feeds = {x.name: np.linspace(-1, 1, x.size, dtype="f") for x in mod.main.params}
    for actual, x in zip(library.load(2).run(feeds), feeds.values(), strict=True):
        np.testing.assert_array_equal(actual, np.maximum(x, 0))


def test_task_inputs_are_deterministic_finite_and_keep_sparsity():
    (_, matmul), (_, repeated) = (
        list_tasks(make_network(64, tail=False)),
        list_tasks(make_network(64, tail=False)),
    )
    assert matmul.data.input_blobs == repeated.data.input_blobs
    data, weight = get_task_inputs(matmul)
    assert 0.4 < np.mean(data == 0) < 0.6 and np.isfinite(data).all() and weight.std() > 0.5
    assert matmul.data.weights == (1,)
    sample = np.where(np.arange(1024) % 10, -1, np.arange(1024)).astype("f").reshape(64, 16)
    data, _ = get_task_inputs(list_tasks(make_network(64, tail=False), [sample])[1])
    np.testing.assert_array_equal(data, np.maximum(sample, 0).ravel())


@pytest.mark.parametrize(("shape", "axis"), [((1, 3, 32, 40), 3), ((2, 32, 40, 3), 2)])
def test_generated_image_has_low_frequency_spectrum(shape, axis):
    x = relay_like.var("x", shape)
    (image,) = get_task_inputs(list_tasks(relay_like.Module.of([x], [ops.relu(x)]))[0])
    assert image.std() == pytest.approx(1, abs=0.01)
    assert np.diff(image.reshape(shape), axis=axis).std() < 0.6  # white noise has 1.4


def test_degenerate_activations_and_weights_are_replaced():
    x = relay_like.var("x", (8, 16))
    y = ops.matmul(ops.log(x), relay_like.const(np.ones((16, 16), np.float32)))
    mod = relay_like.Module.of([x], [y], ["y"])
    for feeds in (None, [np.ones((8, 16), np.float32)]):
        for array in (array for task in list_tasks(mod, feeds) for array in get_task_inputs(task)):
            assert np.isfinite(array).all() and array.std() > 0


def test_generated_indices_are_in_range_for_single_row_table():
    ids = relay_like.var("ids", (32,), "int64")
    rows = ops.take(relay_like.const(np.arange(8, dtype="f")[None]), ids, 0)
    assert len(list_tasks(relay_like.Module.of([ids], [rows], ["y"]))) == 1


def test_trial_with_noisy_baseline_is_measured_again(tmp_path):
    mod, log = make_pointwise_module(4096), tmp_path / "m.jsonl"
    default = list_tasks(mod)[0].configurations[0].text

    def get_seconds(text, trial):
        disturbed = len(device.trials) == 2
        return 1.5e-3 if text != default else 3e-3 if disturbed else 1e-3

    device = FakeDevice(get_seconds)
    run_tuner(mod, log, device)
    ratios = [
        compute_time_ratio(record) for record in read_log(log).records if record.default_seconds
    ]
    assert ratios == [1.5, 1.5]


def test_kernel_shared_by_models_is_tuned_once(tmp_path):
    log = tmp_path / "m.jsonl"
    first = run_tuner(make_pointwise_module(64, 64), log, FakeDevice())
    second = run_tuner(make_pointwise_module(96, 64), log, FakeDevice())
    assert len(first.best) == 1 and len(second.best) == 2
    assert second.trials == second.earlier_trials == first.trials


@pytest.mark.parametrize(
    ("kernel_ratio", "model_ratio", "is_selected"),
    [(0.5, 0.6, True), (1.2, 1.2, False), (0.5, 1.2, False)],
)
def test_configuration_slower_end_to_end_reverts_to_default(
    tmp_path, kernel_ratio, model_ratio, is_selected
):
    def measure_model(trial, blobs):
        def make_round_times(ratio):
            return [(1e-3 * (ratio if n else 1),) * 3 for n in range(len(trial.candidates))]

        return Result(
            "ok",
            "",
            tuple(make_round_times(model_ratio)),
            tuple((argument,) for argument in make_round_times(kernel_ratio)),
        )

    mod, log = make_pointwise_module(4096), tmp_path / "m.jsonl"
    default, alternative = list_tasks(mod)[0].configurations[:2]
    report = run_tuner(
        mod,
        log,
        FakeDevice(lambda text, _: 1e-4 if text == alternative.text else 1e-3, measure_model),
    )
    built = relay_like.build(mod, tuning_log=log, threads=1, strict=True)
    assert (
        built.entries[0].calls[0].info["knobs"] == (alternative if is_selected else default).knobs
    )
    assert report.model.gain == pytest.approx(1 / model_ratio if is_selected else 1)


def test_report_lists_untuned_tasks_when_budget_expires(tmp_path):
    log = tmp_path / "m.jsonl"
    report = run_tuner(
        make_pointwise_module(8, 16, 24), log, FakeDevice(), seconds=1e-6, timeout=1e-6
    )
    assert len(report.untuned) == 3 and "the time budget expired" in str(report)
    assert relay_like.build(make_pointwise_module(8), tuning_log=log).info["tuning"]["tuned"] == 0


def test_disabled_algorithms_are_not_tried():
    options = Options.of("llvm", 1, ["skip_zeros"])
    tasks = prepare_network(extract_tasks(make_network(64, 64), None, options)).tasks.values()
    names = {configuration.algorithm for task in tasks for configuration in task.configurations}
    assert "direct" in names and "skip_zeros" not in names


@pytest.fixture
def model(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()


def test_tune_log_and_compile_commands(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("autotune.driver.Host", FakeDevice)
    monkeypatch.setattr("autotune.driver.WorkerPool", lambda *_: InlineExecutor())
    log, best, library = (tmp_path / name for name in ("m.jsonl", "best.jsonl", "m.so"))
    exit_code, out, _ = run_command(capsys, "tune", model, "--log", log, "--threads", 1)
    assert exit_code == 0 and "1 of 1 distinct kernels are tuned" in out
    exit_code, out, _ = run_command(capsys, "log", log, "-o", best, "--json")
    assert exit_code == 0 and json.loads(out)["tasks"][0]["trials"] > 1
    assert len(read_log(best).records) == 1
    assert "1.00x" in run_command(capsys, "log", best)[1]
    assert run_command(capsys, "log", best, "-o", log)[0] == 2
    compile = ("compile", model, "-o", library, "--log", best, "--strict", "--threads", 1)
    exit_code, _, stderr = run_command(capsys, *compile)
    assert exit_code == 0 and "1 of 1 kernels are tuned" in stderr
    assert read_description(library)["entries"][0]["kernels"][0]["tuning"] == "tuned"
    best.write_text("")
    exit_code, _, stderr = run_command(capsys, *compile)
    assert exit_code == 2 and "no record of this kernel" in stderr


def test_tune_command_fails_when_all_trials_fail(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "autotune.driver.Host", lambda: FakeDevice(lambda *_: Result("wrong", "by 1"))
    )
    monkeypatch.setattr("autotune.driver.WorkerPool", lambda *_: InlineExecutor())
    exit_code, _, stderr = run_command(
        capsys, "tune", model, "--log", tmp_path / "m.jsonl", "--threads", 1
    )
    assert exit_code == 2 and " wrong)" in stderr and "by 1" in stderr


def find_processes(marker):
    pids = []
    for entry in Path("/proc").glob("[0-9]*/environ"):
        try:
            pids += [entry.parent.name] * (marker in entry.read_bytes())
        except OSError:
            continue
    return pids


# A background job inherits an ignored SIGINT. A preexec_fn could undo that, but it would fork this
# process, whose gRPC threads do not always survive a fork.
INTERRUPTIBLE = """
import signal, loopwright.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
loopwright.cli.main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_leaves_no_child_processes_or_temporary_files(model, tmp_path, signal_number):
    log, scratch = tmp_path / "m.jsonl", tmp_path / "scratch"
    scratch.mkdir()
    marker = f"TMPDIR={scratch}".encode()
    tuner = subprocess.Popen(
        [sys.executable, "-c", INTERRUPTIBLE, "tune", model, "--log", log],
        env={**os.environ, "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
    )
    try:
        assert wait_until(lambda: tuner.poll() is not None or (log.exists() and log.stat().st_size))
        assert tuner.poll() is None, tuner.stderr.read()
        assert len(find_processes(marker)) >= 3
        tuner.send_signal(signal_number)
        stderr = tuner.communicate(timeout=60)[1].decode()
    finally:
        tuner.kill()
    assert wait_until(lambda: not find_processes(marker), timeout=20)
    assert read_log(log).records and "Traceback" not in stderr
    if signal_number == signal.SIGINT:
        assert tuner.returncode == 130 and "rerun the command to resume" in stderr
        assert not list(scratch.iterdir())

"""Tune offloaded kernels by simulated cycles."""

import pytest

import autotune
import relay_like
from autotune import tuner
from relay_like import ops
from schedules.tuning_log.records import read_log
from tests.support.autotune.fakes import InlineExecutor
from tests.support.autotune.lab import Lab
from tests.support.relay_like.offloading import TARGET, NetworkBuilder, list_offloaded_kernels

CONFIGURATION_COUNT = 4


@pytest.fixture
def network(monkeypatch):
    """Return a quantized layer and its feeds. Only its first few configurations are searched."""
    list_configurations = tuner._list_configurations

    def list_first_configurations(*arguments):
        configurations = list_configurations(*arguments)
        return configurations[: CONFIGURATION_COUNT if "vta" in configurations[0].text else 1]

    monkeypatch.setattr(tuner, "_list_configurations", list_first_configurations)
    net = NetworkBuilder((1, 32, 12, 12))
    mod, samples = net.finish(ops.relu(net.conv(net.x, 48)))
    return relay_like.quantize(mod, {}, samples, target=TARGET), samples[0]


def tune_network(quantized, log, **options):
    return autotune.tune(
        *quantized, TARGET, log=log, threads=1, executor=InlineExecutor(), **options
    )


def test_log_replays_the_fewest_cycles_with_any_cpu_and_thread_count(network, tmp_path):
    (quantized, feeds), log = network, tmp_path / "m.jsonl"
    report = tune_network(quantized, log, analytic=False)
    cycles = [record.cycles for record in read_log(log).records if record.cycles]
    assert len(cycles) == CONFIGURATION_COUNT
    assert (report.accelerator.untuned_cycles, report.accelerator.tuned_cycles) == (
        cycles[0],
        min(cycles),
    )
    assert report.model is None and f"{cycles[0]:,} simulated cycles untuned" in str(report)
    model = relay_like.build(*quantized, TARGET, tuning_log=log, threads=3).load(1)
    model.run(feeds)
    assert model.get_counters()["cycle_count"] == min(cycles) < cycles[0]

    def get_tuning_note(target):
        kernels = relay_like.explain(*quantized, target, tuning_log=log).kernels
        return next(kernel["tuning"] for kernel in kernels if kernel["workload"] == "offloaded")

    assert get_tuning_note(f"{TARGET} -mcpu=cortex-a53") == "tuned"
    assert "records are for vta (simulator)" in get_tuning_note(
        f"{TARGET}-1x16_i8w8a32_15_15_17_17"
    )
    tune_network(quantized, log, analytic=False)
    assert sum(bool(record.cycles) for record in read_log(log).records) == CONFIGURATION_COUNT


def test_board_simulates_trials_and_reports_counters(network, tmp_path):
    (quantized, feeds), log = network, tmp_path / "m.jsonl"
    with Lab(tmp_path) as lab:
        lab.start_tracker()
        lab.start_board()
        with lab.open_remote() as remote:
            report = tune_network(quantized, log, device=remote)
            library = relay_like.build(*quantized, TARGET, tuning_log=log, threads=1)
            with remote.load(library) as on_board, library.load() as local:
                assert (on_board.run(feeds)[0] == local.run(feeds)[0]).all()
                assert on_board.get_accelerator_reports() == local.get_accelerator_reports()
                assert on_board.get_counters()["cycle_count"] == report.accelerator.tuned_cycles
                assert list_offloaded_kernels(local)[0]["tuning"] == "tuned"

"""The cost models read their machine properties from the target."""

from dataclasses import replace

import pytest

import schedules
import tir
from tests.support.schedules.harness import make_conv, make_dense_view

TARGET = tir.Target.parse("llvm -mcpu=znver5")
WORKLOAD = make_conv(make_dense_view(1, 56, 56, 64), 64)


def override_costs(**values):
    return replace(TARGET, costs=replace(TARGET.costs, **values))


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("znver5", True), ("bdver2", True), ("x86-64-v3", False), ("neoverse-n1", False)],
)
def test_calibration_flag_depends_on_cpu(cpu, expected):
    assert tir.Target.parse(f"llvm -mcpu={cpu}").is_calibrated is expected


def test_transform_cost_changes_default_algorithm():
    targets = TARGET, override_costs(winograd_input_cycles=1000)
    names = [schedules.choose_default_configuration(WORKLOAD, t, 1).name for t in targets]
    assert names == ["winograd", "direct"]


def test_parallel_threshold_controls_threading():
    configuration = schedules.choose_default_configuration(WORKLOAD, TARGET, 2, ["winograd"])
    serial_target = override_costs(min_parallel_operations=1e12)
    assert "parallel" in str(schedules.make_schedule(WORKLOAD, configuration, TARGET, 2))
    assert "parallel" not in str(schedules.make_schedule(WORKLOAD, configuration, serial_target, 2))

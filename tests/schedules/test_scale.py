"""Default schedules for very large workloads, compiled but not run."""

import pytest

import schedules
import tir
from tests.support.schedules.harness import make_conv, make_dense_view


@pytest.mark.parametrize(
    "workload",
    [
        make_conv(make_dense_view(4096, 16, 16, 1), 32, 5),
        make_conv(make_dense_view(1, 128, 128, 128, 4), 32),
    ],
    ids=["batch", "volume"],
)
def test_scratch_size_is_bounded_for_large_inputs(workload):
    target = tir.Target.parse("llvm -mcpu=x86-64-v4")
    schedule = schedules.make_schedule(
        workload, schedules.choose_default_configuration(workload, target, 1), target, 1
    )
    assert tir.compile(schedule, target).run.thread_bytes < 8 << 20

"""Random schedules of random kernels are rejected, or preserve results and stay in bounds.

For a longer run, set the seed range in the environment: LOOPWRIGHT_FUZZ=1000:5000.
"""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

import tir
from tests.support.tir import harness
from tests.support.tir.random_schedules import TAILS, RandomSchedule
from tests.support.tir.random_stages import RandomKernel

SEEDS = range(*map(int, os.environ.get("LOOPWRIGHT_FUZZ", "0:70").split(":")))


def make_case(seed):
    """Return the random schedule for `seed`, and its input arrays."""
    rng = random.Random(seed)
    kernel = RandomKernel(rng)
    return RandomSchedule(rng, kernel).schedule, kernel.make_input_arrays()


def iterate_legal_cases(seeds):
    """Yield the cases of `seeds` that lower, since size limits are checked only in lowering."""
    for seed in seeds:
        schedule, values = make_case(seed)
        try:
            harness.verify_every_pass(schedule)
        except tir.ScheduleError:
            continue
        yield schedule, values


def build_kernel(schedule, values, target):
    """Return the kernel built from `schedule`, and its non-constant arguments."""
    kernel = tir.build(schedule, target, values, threads=3)
    return kernel, [values[tensor] for tensor in schedule.inputs if not tensor.constant]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_schedule_matches_interpreter(seed, monkeypatch):
    if seed % 2:  # the stack has no guard pages and no poison
        monkeypatch.setattr("tir.codegen.function.MAX_STACK_BUFFER_BYTES", 0)
    for schedule, values in iterate_legal_cases([seed]):
        print(tir.show_stages(schedule.outputs), schedule, sep="\n")
        expected = tir.evaluate(schedule.outputs, values)
        compiled = tir.compile(schedule, harness.TARGETS[seed % len(harness.TARGETS)])
        harness.assert_arrays_equal(
            harness.run_schedule(schedule, values, compiled=compiled), expected
        )
        if any(plan.at for plan in schedule.plans.values()):
            bounds_checked = replace(compiled, run=harness.compile_with_bounds_checks(schedule))
            harness.run_schedule(schedule, values, compiled=bounds_checked)
        if seed % 5 == 0:
            assert str(tir.lower(harness.replay_schedule(schedule))) == str(tir.lower(schedule))


def iterate_dynamic_inputs(rng, kernel):
    """Yield input arrays at both ends of the ranges of `kernel`, and at random sizes."""
    for choose in (min, max, rng.randint, rng.randint, lambda *ends: rng.choice(ends)):
        yield kernel.make_input_arrays({x: choose(x.min, x.max) for x in kernel.symbols})


@pytest.mark.parametrize("seed", SEEDS)
def test_random_schedule_with_symbolic_sizes_matches_interpreter(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr("tir.codegen.function.MAX_STACK_BUFFER_BYTES", 0)
    rng = random.Random(seed)
    kernel = RandomKernel(rng, is_dynamic=True)
    schedule = RandomSchedule(rng, kernel).schedule
    print(tir.show_stages(schedule.outputs), schedule, sep="\n")
    try:
        harness.verify_every_pass(schedule)
    except tir.ScheduleError:
        schedule = tir.schedule(kernel.inputs, kernel.outputs)
    compiled = tir.compile(schedule, harness.TARGETS[seed % len(harness.TARGETS)])
    for values in iterate_dynamic_inputs(rng, kernel):
        harness.assert_arrays_equal(
            harness.run_schedule(schedule, values, compiled=compiled),
            tir.evaluate(schedule.outputs, values),
        )


def test_float64_accumulators_match_interpreter(monkeypatch):
    """With lower thresholds, the generator's short sums and scans accumulate in float64."""
    thresholds = ["MAX_SERIAL_SUM_LENGTH", "BLOCK_LENGTH"]
    thresholds += ["MAX_GEMM_SERIAL_SUM_LENGTH", "GEMM_BLOCK_LENGTH", "MAX_GEMM_DEPTH"]
    for name in thresholds:
        monkeypatch.setattr(f"tir.lowering.reductions.summation.{name}", 2)
    monkeypatch.setattr("tir.analysis.scans.MAX_FLOAT32_STEPS", 1)
    cases = [
        test_case
        for test_case in iterate_legal_cases(SEEDS)
        if "float64[" in str(tir.lower(test_case[0]))
    ]
    assert len(cases) >= 10
    for schedule, values in cases:
        harness.assert_arrays_equal(
            harness.run_schedule(schedule, values), tir.evaluate(schedule.outputs, values)
        )


def test_parallel_random_schedules_match_interpreter():
    threaded = (seed for seed in SEEDS[::4] if ".parallel(" in str(make_case(seed)[0]))
    for schedule, values in iterate_legal_cases(threaded):
        kernel, arrays = build_kernel(schedule, values, "llvm")
        harness.assert_arrays_equal(kernel(*arrays), tir.evaluate(schedule.outputs, values))


def test_random_schedules_match_interpreter_on_board(board):
    jobs, cases = [], []
    for schedule, values in iterate_legal_cases(SEEDS[1::7]):
        kernel, arrays = build_kernel(schedule, values, board.target)
        jobs.append((kernel.library, kernel.make_feeds(*arrays)))
        cases.append((kernel, tir.evaluate(schedule.outputs, values)))
    for results, (kernel, expected) in zip(board.run_all(jobs), cases, strict=True):
        harness.assert_arrays_equal(kernel.unpack_outputs(results), expected)


def test_generator_covers_every_primitive_and_long_schedules():
    schedules = [schedule for schedule, _ in iterate_legal_cases(range(100))]
    steps = [step for schedule in schedules for step in schedule.steps]
    counts = Counter(step.primitive for step in steps)
    public = {name: f for name, f in vars(tir.Schedule).items() if not name.startswith("_")}
    primitives = {name for name, f in public.items() if hasattr(f, "__wrapped__")}
    assert set(counts) == primitives
    assert {step.args[2] for step in steps if step.primitive == "split"} == set(TAILS)
    assert len(schedules) >= 90
    assert sum(len(schedule.steps) >= 15 for schedule in schedules) >= 25
    assert sum(str(schedule).count("store_at") >= 2 for schedule in schedules) >= 10

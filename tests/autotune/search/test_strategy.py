"""The search, on spaces whose times are a known function of their knobs."""

import itertools
import math
import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest

from autotune.search.strategy import Search
from autotune.tasks.task import Configuration, Task
from loopwright_runtime.child_process import ChildDiedError
from tir.workers import JobTimeoutError, WorkerPool


def compute_true_seconds(configuration):
    a, b, c = configuration.knobs.values()
    return 1 + 0.1 * abs(a - 6) + 0.1 * abs(b - 2) + 0.05 * abs(c - 4)


def make_task(key, estimate_cycles=lambda configuration: None, use_count=1):
    grid = itertools.product(range(8), repeat=3)
    configurations = [
        Configuration("f", dict(zip("abc", values, strict=True)), None) for values in grid
    ]
    estimated = [Configuration("f", p.knobs, None, estimate_cycles(p)) for p in configurations]
    return Task(
        key, sorted(estimated, key=lambda configuration: configuration.cycles or 0), None, use_count
    )


def run_search(tasks, trials, **options):
    search = Search(tasks, **options)
    for task, index in search.propose_baselines():
        search.record_success(task, index, compute_true_seconds(task.configurations[index]), None)
    for _ in range(trials // 8):
        for task, index in search.propose_candidates(8):
            seconds = compute_true_seconds(task.configurations[index])
            search.record_success(
                task, index, seconds, seconds / compute_true_seconds(task.configurations[0])
            )
    return search.histories


def test_learned_model_outperforms_random_sampling_and_wrong_ranking():
    misranked = make_task(
        "t", lambda configuration: 1000 * (1 + 0.02 * sum(configuration.knobs.values()))
    )
    best_seconds = {
        learn: compute_true_seconds(misranked.configurations[0])
        * math.exp(run_search([misranked], 48, learn=learn)[misranked].best_log_ratio)
        for learn in (True, False)
    }
    times, generator = (
        [compute_true_seconds(configuration) for configuration in misranked.configurations],
        np.random.default_rng(0),
    )
    sampled = np.mean([generator.choice(times, 48, replace=False).min() for _ in range(100)])
    assert best_seconds[True] < min(sampled, best_seconds[False])


def test_task_with_largest_expected_gain_gets_most_trials():
    heavy, light = make_task("heavy", use_count=20), make_task("light")
    histories = run_search([heavy, light], 40)
    assert len(histories[heavy].visited) > 3 * len(histories[light].visited)


def test_each_configuration_is_proposed_exactly_once():
    small = Task("t", make_task("t").configurations[:11], None)
    assert sorted(run_search([small], 24)[small].log_ratios) == list(range(11))


def test_variants_are_tried_only_for_fastest_configurations():
    coarse = make_task(
        "t", lambda configuration: 1000 * compute_true_seconds(configuration)
    ).configurations[::32]
    variants = [replace(configuration, parent=index) for index, configuration in enumerate(coarse)]
    varied = Task("t", [*coarse, *variants], None)
    tried = {varied.configurations[n].parent for n in run_search([varied], 80)[varied].log_ratios}
    assert tried == {None, 0, 1, 2}


def test_compiler_crash_or_hang_fails_only_one_job():
    with WorkerPool(1, timeout=60) as workers:
        with pytest.raises(ChildDiedError, match="SIGKILL"):
            workers.submit(os.kill, workers.submit(os.getpid).result(), signal.SIGKILL).result()
        assert workers.submit(abs, -1).result() == 1
        workers._timeout = 0.05
        with pytest.raises(JobTimeoutError):
            workers.submit(time.sleep, 600).result()

"""Measure every configuration of a few tasks, then replay search strategies on the results."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from html import escape
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from autotune.driver import open_tuning_run
from autotune.phases.search_loop import run_search_loop
from autotune.search.strategy import Search
from autotune.session import Session
from autotune.tasks.task import Task
from autotune.tuner import prepare_network
from relay_like.tuning import Options, extract_tasks

SEED_COUNT = 20
BATCH_SIZE = 16
TRIALS_PER_TASK = 40
COLORS = ("#999999", "#e69f00", "#0072b2")

Table = Mapping[Task, "TaskMeasurements"]
Proposals = Iterator[tuple[Task, int]]


@dataclass(frozen=True)
class TaskMeasurements:
    seconds: float  # the default configuration's time
    ratios: list[float]  # each configuration's time divided by `seconds`


def measure_exhaustively(
    mod: Any, params: Any, log: Path, threads: int, count: int, seconds: float
) -> Table:
    """Measure `count` tasks, evenly spaced among the costlier half.

    Configurations that were not measured within `seconds` are omitted from the result.
    """
    with open_tuning_run(log, None, threads, seconds, 10, None, None, None) as run:
        options = Options.of(run.settings.target, threads)
        tasks = list(
            dict.fromkeys(prepare_network(extract_tasks(mod, params, options)).tasks.values())
        )
        tasks = [
            replace(t, configurations=[p for p in t.configurations if p.parent is None])
            for t in tasks
        ]
        by_cost = sorted(
            tasks, key=lambda task: -task.use_count * (task.configurations[0].cycles or 0)
        )
        selected = by_cost[:: max(len(by_cost) // (2 * count), 1)][:count]
        # Keep the other tasks, with only their defaults, so the cache state matches the network's.
        other_tasks = [
            replace(task, configurations=task.configurations[:1])
            for task in tasks
            if task not in selected
        ]
        session = Session(
            run.settings, run.device, run.compiler, selected + other_tasks, run.logged_records
        )
        run_search_loop(session, run.settings.end)
    table = {}
    for task in selected:
        history = session.search.histories[task]
        indices = sorted(history.log_ratios)
        print(f"{task.key}: {len(indices)} of {len(task.configurations)} configurations measured")
        if len(history.visited) < len(task.configurations):
            print("  INCOMPLETE, so biased: increase --seconds and pass the same --table")
        if indices:
            measured_task = replace(
                task, configurations=[task.configurations[index] for index in indices]
            )
            table[measured_task] = TaskMeasurements(
                history.baseline_seconds, [np.exp(history.log_ratios[n]) for n in indices]
            )
    return table


def _interleave_tasks(orders: Mapping[Task, list[int]]) -> Proposals:
    for indices in zip_longest(*orders.values()):
        yield from ((task, n) for task, n in zip(orders, indices, strict=True) if n is not None)


def _propose_randomly(table: Table, seed: int) -> Proposals:
    rng = random.Random(seed)
    sizes = {task: len(task.configurations) for task in table}
    return _interleave_tasks({task: rng.sample(range(1, n), n - 1) for task, n in sizes.items()})


def _propose_by_rank(table: Table, seed: int) -> Proposals:
    return _interleave_tasks({task: list(range(1, len(task.configurations))) for task in table})


def _propose_by_cost_model(table: Table, seed: int) -> Proposals:
    search = Search(list(table), seed)
    for task, index in search.propose_baselines():
        search.record_success(task, index, table[task].seconds, None)
    while candidates := search.propose_candidates(BATCH_SIZE):
        for task, index in candidates:
            yield task, index
            search.record_success(task, index, 0.0, table[task].ratios[index])


STRATEGIES: Mapping[str, Callable[[Table, int], Proposals]] = {
    "random sampling": _propose_randomly,
    "analytic ranking": _propose_by_rank,
    "ranking, then learned model": _propose_by_cost_model,
}


def _compute_regret_curve(table: Table, proposals: Proposals, trials: int) -> list[float]:
    """Return the regret after each trial: the best time so far over the optimum, in percent."""
    weights = {task: task.use_count * table[task].seconds for task in table}
    optimum = sum(weights[task] * min(table[task].ratios) for task in table)
    best, totals = dict.fromkeys(table, 1.0), [sum(weights.values())]
    for task, index in islice(proposals, trials):
        best[task] = min(best[task], table[task].ratios[index])
        totals.append(sum(weights[task] * best[task] for task in table))
    return [100 * (total / optimum - 1) for total in totals]


def compare_searches(table: Table, model: str) -> str:
    """Print each strategy's regret from the default configuration, and return an SVG plot."""
    total = sum(len(task.configurations) - 1 for task in table)
    if total < 4:
        raise SystemExit(f"only {total} configurations were measured: increase --seconds")
    trials = min(TRIALS_PER_TASK * len(table), total)
    curves = {
        name: np.mean(
            [_compute_regret_curve(table, propose(table, s), trials) for s in range(SEED_COUNT)],
            axis=0,
        )
        for name, propose in STRATEGIES.items()
    }
    ticks = [trials * quarter // 4 for quarter in range(5)]
    for name, curve in curves.items():
        print(f"{name:28}", ", ".join(f"{curve[n]:.2f}% after {n}" for n in ticks))
    title = f"{len(table)} kernels of {model}, {total} configurations, mean of {SEED_COUNT} seeds"
    return _plot_curves(curves, ticks, title)


def _plot_curves(curves: Mapping[str, Any], ticks: list[int], title: str) -> str:
    y_max = max(max(curve[0] for curve in curves.values()), 1e-3)

    def to_coordinates(trial: float, percent: float) -> tuple[float, float]:
        return round(70 + 540 * trial / ticks[-1], 1), round(300 - 250 * percent / y_max, 1)

    def format_text(
        x: float, y: float, label: str, anchor: str = "middle", fill: str = "black"
    ) -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{fill}">{escape(label)}</text>'

    parts = [format_text(340, 20, title), format_text(340, 342, "trials")]
    parts.append(format_text(10, 40, "slower than the best configuration by", "start"))
    for step, trial in enumerate(ticks):
        x, y = to_coordinates(trial, y_max * step / 4)
        parts += [
            format_text(x, 320, str(trial)),
            format_text(62, y + 4, f"{y_max * step / 4:.1f}%", "end"),
        ]
        parts.append(f'<path d="M70 {y}H610" stroke="#dddddd"/>')
    for row, ((name, curve), color) in enumerate(zip(curves.items(), COLORS, strict=True)):
        line = " ".join(
            "{},{}".format(*to_coordinates(n, float(value))) for n, value in enumerate(curve)
        )
        parts.append(f'<polyline points="{line}" fill="none" stroke="{color}" stroke-width="2"/>')
        parts.append(format_text(606, 68 + 18 * row, name, "end", color))
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 352" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="640" height="352" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )

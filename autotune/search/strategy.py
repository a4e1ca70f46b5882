"""Select the next task and configuration to try. This module neither compiles nor measures."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune.search.cost_model import CostModel
from autotune.tasks.task import Task
from loopwright_runtime.arrays import Array

MAX_BASELINE_FAILURES = 12  # then the task is abandoned; illegal schedules do not count
_FIRST_FIT_TRIAL_COUNT = 8
_SIGNIFICANT_TIME_RATIO = 0.97
_REFINED_CONFIGURATION_COUNT = 3  # variants are tried for this many fastest configurations
_REFIT_GROWTH = 1.05
_JITTER = 0.03  # this and the next three constants are log time ratios
_NEW_VALUE_BONUS = 0.1
_NEW_ALGORITHM_BONUS = 0.4
_UNKNOWN_GAIN = 0.4
_DEFAULT_COST_SECONDS = 0.2  # to compile and measure one configuration


@dataclass
class History:
    """The search state of one task, by configuration index.

    `log_ratios` holds the log of each configuration's time divided by the baseline's.
    """

    task: Task
    baseline: int | None = None  # the index of the first valid configuration
    baseline_seconds: float = 0.0
    log_ratios: dict[int, float] = field(default_factory=dict)
    absolute_seconds: dict[int, float] = field(default_factory=dict)  # until there is a baseline
    visited: set[int] = field(default_factory=set)  # tried or in flight
    failed: set[int] = field(default_factory=set)
    failure_count: int = 0
    costs: dict[str, float] = field(default_factory=dict)  # seconds per trial, by algorithm

    def __post_init__(self) -> None:
        # Assign an ID to each algorithm and knob value, to count how often it has been tried.
        ids: dict[object, int] = {}
        configurations = self.task.configurations
        self.feature_ids = np.full(
            (
                len(configurations),
                1 + max(len(configuration.knobs) for configuration in configurations),
            ),
            -1,
        )
        self.parents = np.array(
            [
                -1 if configuration.parent is None else configuration.parent
                for configuration in configurations
            ]
        )
        for row, configuration in zip(self.feature_ids, configurations, strict=True):
            for column, knob in enumerate((None, *configuration.knobs.items())):
                row[column] = ids.setdefault((configuration.algorithm, knob), len(ids))

    @property
    def best_log_ratio(self) -> float:
        return min(self.log_ratios.values(), default=0.0)

    def is_top_candidate(self, count: int, seconds: float, baseline_seconds: float) -> bool:
        """Return whether `seconds` is significantly below `baseline_seconds` and in the top
        `count`.
        """
        faster = (r for r in self.log_ratios.values() if math.exp(r) * baseline_seconds <= seconds)
        return (
            seconds < _SIGNIFICANT_TIME_RATIO * baseline_seconds and sum(1 for _ in faster) < count
        )

    def refine_predictions(self, predicted: Array) -> Array:
        """Return `predicted`, with each variant shifted by its parent's prediction error.

        The prediction is infinity for a variant whose parent is not among the fastest measured
        configurations.
        """
        coarse = (index for index in self.log_ratios if self.parents[index] < 0)
        shifts = np.append(np.full(len(predicted), np.inf), 0)  # index -1: no parent
        fastest = sorted(coarse, key=self.log_ratios.__getitem__)[:_REFINED_CONFIGURATION_COUNT]
        for index in fastest:
            shifts[index] = self.log_ratios[index] - predicted[index]
        return np.asarray(predicted + shifts[self.parents])

    def convert_absolute_times(self) -> None:
        """Convert `absolute_seconds` to `log_ratios`, if there is a baseline."""
        if self.baseline is not None:
            ratios = {
                index: math.log(seconds / self.baseline_seconds)
                for index, seconds in self.absolute_seconds.items()
            }
            self.log_ratios, self.absolute_seconds = ratios | self.log_ratios, {}
            self.visited.update(ratios)

    def estimate_cost(self, index: int) -> float:
        return self.costs.get(self.task.configurations[index].algorithm, _DEFAULT_COST_SECONDS)

    def list_fastest(self, count: int) -> list[int]:
        """Return the indices of the `count` fastest configurations, excluding the baseline."""
        others = (index for index in self.log_ratios if index != self.baseline)
        return sorted(others, key=self.log_ratios.__getitem__)[:count]


class Search:
    """Proposes configurations of `tasks`.

    If `learn` is false, only the analytic ranking is used.
    """

    def __init__(self, tasks: Sequence[Task], seed: int = 0, learn: bool = True) -> None:
        self.histories = {task: History(task) for task in tasks}
        self._model = CostModel(tasks, seed)
        self._random = np.random.default_rng(seed)
        self._next_fit = _FIRST_FIT_TRIAL_COUNT if learn else math.inf

    def propose_baselines(self) -> list[tuple[Task, int]]:
        """Return a (task, index) pair for each task with no baseline, measured or in flight."""
        proposals = []
        for task, history in self.histories.items():
            pending = history.visited - history.failed - history.log_ratios.keys()
            has_baseline_or_pending = history.baseline is not None or pending
            if not has_baseline_or_pending and history.failure_count < MAX_BASELINE_FAILURES:
                remaining = (
                    index
                    for index in range(len(task.configurations))
                    if index not in history.failed
                )
                proposals += [
                    (task, index) for index in [next(remaining, None)] if index is not None
                ]
        for task, index in proposals:
            self.histories[task].visited.add(index)
            self.histories[task].log_ratios.pop(index, None)
        return proposals

    def propose_candidates(self, count: int) -> list[tuple[Task, int]]:
        """Return up to `count` untried (task, index) pairs, by expected saving per second."""
        self._refit_model()
        ready = [h for h in self.histories.values() if h.baseline is not None]
        scores = {h.task: score for h in ready if (score := self._score_next_candidate(h))}
        proposals: list[tuple[Task, int]] = []
        while scores and len(proposals) < count:
            task = max(scores, key=scores.__getitem__)
            history, (_, index) = self.histories[task], scores.pop(task)
            history.visited.add(index)
            proposals.append((task, index))
            if score := self._score_next_candidate(history):
                scores[task] = score
        return proposals

    def record_success(self, task: Task, index: int, seconds: float, ratio: float | None) -> None:
        """Record the time of configuration `index`. `ratio` is None for the baseline."""
        history = self.histories[task]
        history.visited.add(index)
        if ratio is None:
            history.baseline, history.baseline_seconds = index, seconds
        history.log_ratios[index] = 0.0 if ratio is None else math.log(ratio)
        history.convert_absolute_times()

    def record_absolute_time(self, task: Task, index: int, seconds: float) -> None:
        """Record `seconds` for configuration `index`, which was logged against another baseline."""
        self.histories[task].absolute_seconds[index] = seconds
        self.histories[task].convert_absolute_times()

    def record_failure(self, task: Task, index: int, illegal: bool = False) -> None:
        history = self.histories[task]
        history.visited.add(index)
        history.failed.add(index)
        history.log_ratios.pop(index, None)
        history.absolute_seconds.pop(index, None)
        history.failure_count += not illegal
        if history.baseline == index:
            history.baseline = None

    def record_cost(self, task: Task, index: int, seconds: float) -> None:
        """Record that configuration `index` of `task` took `seconds` to compile and measure."""
        costs, name = self.histories[task].costs, task.configurations[index].algorithm
        costs[name] = (costs.get(name, seconds) + seconds) / 2

    @property
    def gain(self) -> float:
        """The speedup of the measured kernels, estimated from single trials."""
        weights = [
            (h.task.use_count * h.baseline_seconds, h.best_log_ratio)
            for h in self.histories.values()
        ]
        tuned = sum(weight * math.exp(best) for weight, best in weights)
        return sum(weight for weight, _ in weights) / tuned if tuned else 1.0

    def _refit_model(self) -> None:
        count = sum(max(len(h.log_ratios) - 1, 0) for h in self.histories.values())
        if count >= self._next_fit:
            self._model.fit({task: history.log_ratios for task, history in self.histories.items()})
            self._next_fit = count * _REFIT_GROWTH + 1

    def _score_next_candidate(self, history: History) -> tuple[float, int] | None:
        """Return the score and index of the best untried configuration in `history`, or None.

        The score is the expected run time saved per second of tuning.
        """
        task, visited = history.task, list(history.visited)
        predicted = history.refine_predictions(self._model.predict(task))
        acquisition_scores = (
            predicted
            - _compute_novelty_bonus(history)
            + self._random.normal(0, _JITTER, len(predicted))
        )
        acquisition_scores[visited] = np.inf
        if acquisition_scores[index := int(acquisition_scores.argmin())] == np.inf:
            return None
        # The expected gain falls with the trial count and with the predicted slowdown.
        predicted_gain = history.best_log_ratio - predicted[index]
        exploration_gain = _UNKNOWN_GAIN / (1 + len(visited)) * math.exp(3 * min(predicted_gain, 0))
        expected_fraction = max(predicted_gain, 0) / math.sqrt(len(visited)) + exploration_gain
        saved_seconds = (
            task.use_count
            * history.baseline_seconds
            * math.exp(history.best_log_ratio)
            * expected_fraction
        )
        return saved_seconds / history.estimate_cost(index), index


def _compute_novelty_bonus(history: History) -> Array:
    """Return each configuration's bonus for algorithms and knob values rare in `history`.

    The analytic and learned models are least reliable for such configurations.
    """
    feature_ids = history.feature_ids
    counts = Counter(feature_ids[list(history.visited)].ravel().tolist())
    rarity = np.array(
        [1 / (1 + counts[feature_id]) for feature_id in range(feature_ids.max() + 1)] + [0.0]
    )
    values = rarity[feature_ids[:, 1:]].max(axis=1, initial=0)
    return np.asarray(_NEW_ALGORITHM_BONUS * rarity[feature_ids[:, 0]] + _NEW_VALUE_BONUS * values)

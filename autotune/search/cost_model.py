"""Gradient-boosted trees that learn the analytic model's error from the trials of all tasks."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from autotune.tasks.task import Configuration, Task
from loopwright_runtime.arrays import Array

_REGRESSOR_PARAMETERS = {
    "max_iter": 50,
    "max_depth": 5,
    "learning_rate": 0.2,
    "max_features": 0.7,
    "min_samples_leaf": 2,
    "l2_regularization": 2.0,
    "max_bins": 64,
    "early_stopping": False,
}
_MAX_LOG_SLOWDOWN = math.log(3)  # larger slowdowns relative to the best are clipped


class CostModel:
    """Predicts the log ratio of a configuration's time to its task's first configuration's time."""

    def __init__(self, tasks: Sequence[Task], seed: int = 0) -> None:
        self._seed = seed
        self._priors = {task: _compute_prior(task) for task in tasks}
        self._predicted = dict(self._priors)
        self._features: dict[Task, Array] = {}

    def predict(self, task: Task) -> Array:
        return self._predicted[task]

    def fit(self, measured: Mapping[Task, Mapping[int, float]]) -> None:
        """Fit the model to `measured`, the log time ratios by task and configuration index."""
        # Imported here because it is slow to import, and only a search needs it.
        from sklearn.ensemble import HistGradientBoostingRegressor
        from threadpoolctl import threadpool_limits

        if not self._features:
            self._features = _build_feature_tables(self._priors)
        rows, errors, weights, offsets = [], [], [], {}
        for task, values in measured.items():
            if len(values) < 2:
                continue
            indices, log_ratios = list(values), np.array(list(values.values()))
            slowdown = np.minimum(log_ratios - log_ratios.min(), _MAX_LOG_SLOWDOWN)
            error = log_ratios.min() + slowdown - self._priors[task][indices]
            weight = np.exp(-slowdown)  # accuracy matters most for fast configurations
            offsets[task] = np.average(error, weights=weight)
            rows.append(self._features[task][indices])
            errors.append(error - offsets[task])
            weights.append(weight)
        if not rows:
            return
        trees = HistGradientBoostingRegressor(**_REGRESSOR_PARAMETERS, random_state=self._seed)
        with threadpool_limits(1, "openmp"):  # more threads would disturb the trials' timing
            trees.fit(np.concatenate(rows), np.concatenate(errors), np.concatenate(weights))
            for task, prior in self._priors.items():
                learned = trees.predict(self._features[task])
                self._predicted[task] = prior + offsets.get(task, -learned[0]) + learned


def _compute_prior(task: Task) -> Array:
    cycles = np.log(
        [max(configuration.cycles or 1.0, 1.0) for configuration in task.configurations]
    )
    return np.asarray(cycles - cycles[0])


def _build_feature_tables(priors: Mapping[Task, Array]) -> dict[Task, Array]:
    columns: dict[str, int] = {}
    sparse_rows = {
        task: [
            {
                columns.setdefault(name, len(columns)): value
                for name, value in {
                    **task.features,
                    "prior": prior_value,
                    **_extract_features(configuration),
                }.items()
            }
            for configuration, prior_value in zip(task.configurations, prior, strict=True)
        ]
        for task, prior in priors.items()
    }
    tables = {}
    for task, rows in sparse_rows.items():
        tables[task] = np.full((len(rows), len(columns)), np.nan, np.float32)
        for dense_row, row in zip(tables[task], rows, strict=True):
            dense_row[list(row)] = list(row.values())
    return tables


def _extract_features(configuration: Configuration) -> dict[str, float]:
    """Return the features of `configuration`: its algorithm, its knobs and their pairwise products.

    The products are tile and block sizes, which trees cannot compute from the knobs.
    """
    numeric = {
        name: float(value)
        for name, value in configuration.knobs.items()
        if isinstance(value, int | float)
    }
    categorical = {
        f"{name}={value}": 1.0 for name, value in configuration.knobs.items() if name not in numeric
    }
    products = {f"{a}*{b}": numeric[a] * numeric[b] for a, b in combinations(sorted(numeric), 2)}
    return {f"algorithm={configuration.algorithm}": 1.0, **numeric, **categorical, **products}

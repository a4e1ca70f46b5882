"""Confirm that a dynamic kernel's candidate is not slower at smaller or larger sizes."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from autotune.measurement.compilation import get_compile_result
from autotune.measurement.linking import link_candidates
from autotune.session import OutOfTimeError, Session
from autotune.tasks.task import Configuration, Task

MAX_TIME_RATIO = 1.02  # a smaller slowdown is indistinguishable from noise
_MAX_CHECKED_CANDIDATES = 3
_ROUND_COUNT = 5
_ROUND_SECONDS = 0.002

Times = dict[Configuration, Sequence[float]]


def filter_by_other_sizes(session: Session, task: Task, times: Times, deadline: float) -> Times:
    """Filter `times`, keeping at most one of the candidates that are faster than the baseline.

    That candidate must not be slower at any size probe. `times` was measured at the typical sizes,
    and its first entry is the baseline. A rejected candidate is logged with its times at the size
    where it is slower, so that no build applies it.
    """
    baseline, *candidates = times
    ratios = {x: _compute_median_ratio(times[x], times[baseline]) for x in candidates}
    faster = sorted((x for x in candidates if ratios[x] < 1), key=ratios.__getitem__)
    others = {x: seconds for x, seconds in times.items() if x not in faster}
    for candidate in faster[:_MAX_CHECKED_CANDIDATES]:
        if time.monotonic() >= deadline:
            raise OutOfTimeError
        if _check_candidate(session, task, baseline, candidate, deadline):
            return others | {candidate: times[candidate]}
    return others


def _check_candidate(
    session: Session, task: Task, baseline: Configuration, candidate: Configuration, deadline: float
) -> bool:
    """Return whether `candidate` passes every probe of `task`, and log the reason if not."""
    compiler = session.compiler
    selected = [(x, list(map(x.select_variant, (baseline, candidate)))) for x in task.probes]
    pairs = {
        replace(task, data=probe.make_data()): pair
        for probe, pair in selected
        if probe.make_data is not None and pair[0] is not pair[1]
    }
    variants = [*(pair[1] for _, pair in selected), *(pair[0] for pair in pairs.values())]
    futures = list(map(compiler.request_compilation, variants))
    if compiler.wait_for_pending(deadline):
        raise OutOfTimeError
    compiled = {}
    for variant, outcome in zip(variants, map(get_compile_result, futures), strict=True):
        if outcome.code is None:
            error = f"its variant {variant.text} does not compile: {outcome.error}"
            session.append_record(task, candidate, outcome.status, error=error, stage="final")
            return False
        compiled[variant] = outcome.code
    linked = link_candidates(
        {(probe, x): compiled[x] for probe, pair in pairs.items() for x in pair},
        session.settings.target,
    )
    for probe, pair in pairs.items():
        trial = session.make_trial(probe, pair, linked, rounds=_ROUND_COUNT, seconds=_ROUND_SECONDS)
        result = session.measure_trial(*trial, pinned=True)
        values = ", ".join(f"{x.name}={value}" for x, value in probe.data.bindings.items())
        if result.status != "ok":
            error = f"at {values}: {result.error}"
            session.append_record(task, candidate, result.status, error=error, stage="final")
            return False
        baseline_seconds, seconds = result.seconds
        if _compute_median_ratio(seconds, baseline_seconds) > MAX_TIME_RATIO:
            session.append_record(
                task,
                candidate,
                "ok",
                seconds=seconds,
                default_seconds=baseline_seconds,
                stage="final",
                error=f"slower at {values}",
            )
            return False
    return True


def _compute_median_ratio(seconds: Sequence[float], baseline_seconds: Sequence[float]) -> float:
    rounds = zip(seconds, baseline_seconds, strict=True)
    return statistics.median(value / max(baseline, 1e-9) for value, baseline in rounds)

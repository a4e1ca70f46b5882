"""Partition the range of a dynamic workload among a few configurations."""

from collections.abc import Collection, Sequence

import tir
from schedules.algorithm import Algorithm
from schedules.machine import Machine
from schedules.size_samples import move_typical_sizes, sample_symbols
from schedules.workloads.definitions import Workload
from tir import Size, Target

SAMPLE_COUNT = 8  # on each side of the typical sizes
MIN_MEAN_GAIN = 0.02  # the fraction of cycles a variant must save over one side's samples
MIN_SMALLEST_GAIN = 0.15  # the same, for a variant that serves only the smallest sizes

type Condition = tuple[Size, ...]  # holds if every size is at least 1


def choose_variants(
    workload: Workload,
    configuration: Algorithm,
    target: Target,
    threads: int,
    disabled: Collection[str] = (),
) -> list[tuple[Condition, Algorithm]]:
    """Return up to four (condition, configuration) pairs that partition the range of `workload`.

    The first pair has `configuration`, and covers the typical sizes. All configurations pack the
    weights identically.
    """
    if not tir.find_size_symbols(workload):
        return [((), configuration)]
    machine, size = Machine(target, threads), workload.outputs[0].size
    candidates = [
        x for x in configuration.list_size_variants(workload, machine) if x.name not in disabled
    ]
    variants: list[tuple[Condition, Algorithm]] = []
    general = [x for x in candidates if not x.is_for_smallest_sizes]
    for direction in (-1, 1) if general else ():
        if found := _find_variant(workload, configuration, general, machine, direction):
            threshold, variant = found
            variants.append(((direction * (size - threshold) + 1,), variant))
    variants = [(tuple(1 - margin for (margin,), _ in variants), configuration), *variants]
    return _split_off_smallest(workload, variants, candidates, machine) if candidates else variants


def _split_off_smallest(
    workload: Workload,
    variants: list[tuple[Condition, Algorithm]],
    candidates: Sequence[Algorithm],
    machine: Machine,
) -> list[tuple[Condition, Algorithm]]:
    """Add a variant for the smallest sizes, such as a decoder's one row, if it saves enough."""
    sample, bindings = move_typical_sizes(workload, -1), sample_symbols(workload, -1)
    if (threshold := sample.outputs[0].typical_size) >= workload.outputs[0].typical_size:
        return variants
    conditions = tir.substitute_sizes([condition for condition, _ in variants], bindings)
    index = next(n for n, x in enumerate(conditions) if all(margin >= 1 for margin in x))
    condition, current = variants[index]
    best = min(candidates, key=lambda x: x.cycles(sample, machine))
    if best.cycles(sample, machine) > (1 - MIN_SMALLEST_GAIN) * current.cycles(sample, machine):
        return variants
    excess = workload.outputs[0].size - threshold
    remainder = ((*condition, excess), current)
    return [*variants[:index], remainder, *variants[index + 1 :], ((1 - excess,), best)]


def _find_variant(
    workload: Workload,
    configuration: Algorithm,
    candidates: Sequence[Algorithm],
    machine: Machine,
    direction: int,
) -> tuple[int, Algorithm] | None:
    """Return the candidate that saves the most cycles at one end of the range, if any.

    Savings are relative to `configuration`. The candidate applies from the returned output size,
    inclusive, downward if `direction` is -1 and upward if `direction` is 1.
    """
    typical_size = workload.outputs[0].typical_size
    positions = (direction * step / SAMPLE_COUNT for step in range(SAMPLE_COUNT, 0, -1))
    gains = dict.fromkeys(candidates, 0.0)
    best, best_gain = None, MIN_MEAN_GAIN * SAMPLE_COUNT
    for position in positions:
        sample = move_typical_sizes(workload, position)
        size = sample.outputs[0].typical_size
        if direction * (size - typical_size) <= 0:
            break
        baseline_cycles = configuration.cycles(sample, machine)
        for candidate in gains:
            gains[candidate] += 1 - candidate.cycles(sample, machine) / baseline_cycles
            if gains[candidate] > best_gain:
                best, best_gain = (size, candidate), gains[candidate]
    return best

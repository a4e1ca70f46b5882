"""Sample the range of a dynamic workload, so that cost models can evaluate it at other sizes."""

import math
from dataclasses import replace

import tir
from schedules.workloads.definitions import Workload
from tir.ir.sizes import Symbol


def sample_symbols(workload: Workload, position: float) -> dict[Symbol, int]:
    """Return a value for each symbol of `workload`, on a logarithmic scale.

    `position` is -1 for the minima (but at least 1), 0 for the typical values and 1 for the maxima.
    """

    def interpolate_value(symbol: Symbol) -> int:
        start, end = symbol.typical or 1, symbol.max if position > 0 else symbol.min or 1
        return round(start * math.pow(end / start, abs(position)))

    return {symbol: interpolate_value(symbol) for symbol in tir.find_size_symbols(workload)}


def move_typical_sizes(workload: Workload, position: float) -> Workload:
    """Return `workload` with the same ranges, and `sample_symbols` as its typical sizes."""
    values = sample_symbols(workload, position).items()
    bindings = {symbol: replace(symbol, typical=value).size for symbol, value in values}
    return tir.substitute_sizes(workload, bindings)

"""Fold the loops of a GEMM or ALU command into two hardware loops and tables of micro-ops."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from loopwright_runtime.arrays import Array
from tir.vta.tracing import Dimension

MAX_ITERATIONS = 2**14 - 1
MIN_DST_PERIOD = 3  # a micro-op's dst must differ from those of the two before it
_INSTRUCTION_COST = 16  # in micro-ops
_UNIT = Dimension(1, (0, 0, 0))


class Folding(NamedTuple):
    """Each of `tables` is one instruction with the loops `outer` and `inner`.

    A table has a row for each of dst, src and wgt, relative to the command's bases.
    """

    outer: Dimension
    inner: Dimension
    tables: tuple[Array, ...]


@lru_cache(maxsize=256)
def fold_loops(dimensions: tuple[Dimension, ...], max_uop_count: int) -> Folding:
    """Return the folding with the fewest micro-ops. Integer sums may be reordered freely."""
    loops = _merge_dimensions(dimensions)
    eligible = [
        n for n, x in enumerate(loops) if min(x.strides) >= 0 and x.extent <= MAX_ITERATIONS
    ]

    def estimate_cost(choice: tuple[int, ...]) -> tuple[bool, int]:
        spatial, reduction = _partition_loops(loops, choice)
        period, repeats = (math.prod(x.extent for x in part) for part in (spatial, reduction))
        instruction_count = repeats if period < MIN_DST_PERIOD else 1
        # A hardware loop over a reduction would make consecutive steps update one accumulator.
        has_hazard = period < MIN_DST_PERIOD and any(not loops[n].strides[0] for n in choice)
        is_avoidable = math.prod(x.extent for x in loops if x.strides[0]) >= MIN_DST_PERIOD
        return has_hazard and is_avoidable, period * repeats + _INSTRUCTION_COST * instruction_count

    choices = (choice for count in range(3) for choice in combinations(eligible, count))
    choice = min(choices, key=estimate_cost)
    spatial, reduction = _partition_loops(loops, choice)
    uops = _list_offsets([*reduction, *spatial])
    period = math.prod(loop.extent for loop in spatial)
    size = period if period < MIN_DST_PERIOD else max_uop_count
    tables = tuple(uops[:, start : start + size] for start in range(0, uops.shape[1], size))
    outer, inner, *_ = *(loops[n] for n in choice), _UNIT, _UNIT
    return Folding(outer, inner, tables)


def _list_offsets(dimensions: Sequence[Dimension]) -> Array:
    """Return the offset of each operand (rows) at each point of `dimensions` (columns)."""
    offsets = np.zeros((len(_UNIT.strides), 1), np.int64)
    for extent, strides in dimensions:
        steps = np.outer(strides, np.arange(extent))
        offsets = (offsets[:, :, None] + steps[:, None, :]).reshape(len(offsets), -1)
    return offsets


def _partition_loops(
    loops: Sequence[Dimension], excluded: tuple[int, ...]
) -> tuple[list[Dimension], list[Dimension]]:
    """Return the spatial and the reduction `loops`, without the indices in `excluded`."""
    rest = [loop for n, loop in enumerate(loops) if n not in excluded]
    return [x for x in rest if x.strides[0]], [x for x in rest if not x.strides[0]]


def _merge_dimensions(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Drop unit dimensions, and merge any two that are contiguous in every operand."""
    loops = [dimension for dimension in dimensions if dimension.extent > 1]
    for first, second in permutations(range(len(loops)), 2):
        outer, inner = loops[first], loops[second]
        if outer.strides == tuple(stride * inner.extent for stride in inner.strides):
            loops[second] = inner._replace(extent=outer.extent * inner.extent)
            del loops[first]
            return _merge_dimensions(loops)
    return loops

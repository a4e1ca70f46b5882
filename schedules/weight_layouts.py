"""Make successive builds of one model pack weights identically, so that they can be shared."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from loopwright_runtime import UserError
from schedules.algorithm import Algorithm
from schedules.machine import Machine
from schedules.ranking import rank_configurations
from schedules.workloads.definitions import Conv, Matmul, Workload
from tir import Target

MAX_SLOWDOWN = 1.25  # in estimated cycles. Above this, the weight is packed again.
_MAX_BASE_CONFIGURATIONS = 8


class _Layout(NamedTuple):
    """The algorithm and the knobs that determine how a weight is packed."""

    algorithm: str
    span: int | None
    vectors: int | None


class WeightLayouts:
    """The layouts in which earlier builds packed the weights of each shape."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[Hashable, _Layout], None] = {}  # an ordered set

    def record_choices(self, choices: Mapping[Workload, Algorithm]) -> None:
        entries = ((_describe_weight(w), _get_layout(x)) for w, x in choices.items())
        self._layouts = self._layouts | dict.fromkeys(entries)

    def adapt_choice(
        self,
        workload: Workload,
        default: Algorithm,
        target: Target,
        threads: int,
        disabled: Collection[str],
    ) -> Algorithm:
        """Return the best configuration that has a recorded layout.

        Return `default` if that configuration's estimated slowdown exceeds `MAX_SLOWDOWN`.
        """
        weight, machine = _describe_weight(workload), Machine(target, threads)
        layouts = [layout for key, layout in self._layouts if key == weight]
        if weight is None or not layouts or _get_layout(default) in layouts:
            return default
        ranked = [x for _, x in rank_configurations(workload, target, threads, disabled)]
        cycles = {
            candidate: candidate.cycles(workload, machine)
            for layout in layouts
            for candidate in _list_candidates(workload, ranked, layout, machine)
        }
        best = min(cycles, key=cycles.__getitem__, default=default)
        limit = MAX_SLOWDOWN * default.cycles(workload, machine)
        return best if cycles.get(best, 0) <= limit else default


def _list_candidates(
    workload: Workload, ranked: Sequence[Algorithm], layout: _Layout, machine: Machine
) -> Iterator[Algorithm]:
    """Yield the `ranked` configurations that have `layout`, or else legal variations of them."""
    if matches := [x for x in ranked if _get_layout(x) == layout]:
        yield matches[0]
        return
    bases: list[Any] = [x for x in ranked if _get_layout(x)[:2] == layout[:2]]
    for base in bases[:_MAX_BASE_CONFIGURATIONS] if layout.vectors else ():
        for rows in range(1, machine.target.registers):
            candidate = replace(base, rows=rows, vectors=layout.vectors)
            try:
                candidate.check_legal(workload, machine)
            except UserError:
                continue
            yield candidate


def _describe_weight(workload: Workload) -> Hashable:
    """Return a key for the constant weight of a GEMM `workload`, or None if it has none."""
    if not isinstance(workload, Conv | Matmul):
        return None
    weight = workload.weight if isinstance(workload, Conv) else workload.b
    return (weight.dtype, *(n for n in weight.shape if n != 1)) if weight.constant else None


def _get_layout(configuration: Algorithm) -> _Layout:
    span, vectors = (getattr(configuration, knob, None) for knob in ("span", "vectors"))
    return _Layout(configuration.name, span, vectors if hasattr(configuration, "rows") else None)

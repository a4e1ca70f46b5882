"""Choose where each stage is computed: inline, per block of its consumer's rows, or at the root."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from schedules.algorithms.generic.access_analysis import count_operations, estimate_extent
from tir import Expr, Schedule, ScheduleError, Size, Stage
from tir.ir import scalar, sizes
from tir.ir.expr import iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import find_reduction, get_tensor, make_bounds_check
from tir.scheduling.stage_schedule import Plan, find_consumers, find_required_stages

MAX_INLINED_NODES = 240
MAX_REPEATED_OPERATIONS = 2  # such as a load and a cast; costlier stages are stored
MAX_REEVALUATION_FACTOR = 2  # evaluations per element of an inlined stage with one use
MIN_DOMINANT_WORK_FRACTION = 0.25  # of the root's size, for a stage to constrain the row axes
Alignment = Mapping[Expr, Expr]  # maps some of a stage's axes to the root's corresponding axes


@dataclass(frozen=True)
class StageGroup:
    """A `root` stage, and `members` (consumers first) computed per block of its axes `rows`."""

    root: Stage
    rows: frozenset[Expr]
    members: Mapping[Stage, Alignment]


def inline_stages(s: Schedule) -> Schedule:
    """Inline the stages of `s` that are cheap or used once.

    Consumers are visited first, so that the branches of a diamond merge before their producer is
    evaluated.
    """
    for stage in reversed(find_required_stages(s.plans, s.outputs)):
        if stage not in s.outputs and _should_inline(s, stage):
            with suppress(ScheduleError):
                s = s.inline(stage)
    return s


def _find_uses(s: Schedule, stage: Stage) -> Iterator[tuple[Stage, int, Expr]]:
    """Yield (consumer, definition index, read) for each distinct read of `stage`."""
    for consumer in find_consumers(s.plans, stage):
        for definition, reads in enumerate(s.plans[consumer].reads):
            yield from ((consumer, definition, read) for read in reads if get_tensor(read) is stage)


def _count_iterations(plan: Plan, definition: int = 0) -> Size:
    return sizes.compute_product(axis.extent for axis in plan.nests[definition].axes.values())


def _count_nodes(plan: Plan) -> int:
    roots = [plan.body, *(expr for update in plan.updates for expr in update.expressions)]
    return sum(1 for _ in iterate_nodes(roots))


def _should_inline(s: Schedule, stage: Stage) -> bool:
    plan, uses = s.plans[stage], list(_find_uses(s, stage))
    if plan.updates or not uses:
        return False
    if any(
        _count_nodes(s.plans[use[0]]) + len(uses) * _count_nodes(plan) > MAX_INLINED_NODES
        for use in uses
    ):
        return False
    if find_reduction(plan.body) is not None:
        consumer, definition, read = uses[0]
        is_one_to_one = (
            make_bounds_check(read.args, stage.shape) is scalar.TRUE and consumer.size == stage.size
        )
        aligned = all(at.op in (Op.VAR, Op.CONST) for at in read.args)
        return len(uses) == 1 and not definition and is_one_to_one and aligned
    evaluation_count: Size = 0
    for consumer, definition, read in uses:
        after_reduction = not definition and not any(v.op is Op.AXIS for v in read.free_variables)
        evaluation_count += (
            consumer.size if after_reduction else _count_iterations(s.plans[consumer], definition)
        )
    max_count = MAX_REEVALUATION_FACTOR * sizes.get_max(stage.size)
    has_single_use = len(uses) == 1 and sizes.get_max(evaluation_count) <= max_count
    from_stages = any(producer not in (*s.inputs, *s.outputs) for producer in plan.producers)
    is_cheap = count_operations([plan.body]) <= (1 if from_stages else MAX_REPEATED_OPERATIONS)
    return has_single_use or is_cheap


def partition_stages(s: Schedule) -> Iterator[StageGroup]:
    """Partition the stages of `s` into groups, and yield each group."""
    remaining = find_required_stages(s.plans, s.outputs)[::-1]
    while remaining:
        root, *remaining = remaining
        group = _make_group(s, root, [stage for stage in remaining if stage not in s.outputs])
        remaining = [stage for stage in remaining if stage not in group.members]
        if root.size:
            yield group


def _make_group(s: Schedule, root: Stage, candidates: list[Stage]) -> StageGroup:
    rows = frozenset(axis for axis in root.axes if axis.hi)
    root_alignment = {root: {axis: axis for axis in rows}}
    # The stages that dominate the work determine the row axes. Smaller ones join if aligned.
    for stage, alignment in _find_aligned_stages(
        s, root_alignment, candidates, frozenset()
    ).items():
        common_axes = rows.intersection(alignment.values())
        work = estimate_extent(_count_iterations(s.plans[stage]))
        if common_axes and work >= MIN_DOMINANT_WORK_FRACTION * estimate_extent(root.size):
            rows = common_axes
    members = _find_aligned_stages(s, root_alignment, candidates, rows) if rows else {}
    return StageGroup(root, rows, members)


def _find_aligned_stages(
    s: Schedule, root: Mapping[Stage, Alignment], candidates: list[Stage], rows: frozenset[Expr]
) -> dict[Stage, Alignment]:
    """Return the `candidates` that only `root` depends on, and that have every axis in `rows`."""
    alignments = dict(root)
    for stage in candidates:
        uses = list(_find_uses(s, stage))
        if stage.updates or any(
            consumer not in alignments or update for consumer, update, _ in uses
        ):
            continue
        alignment = {}
        for dimension, axis in enumerate(stage.axes):
            root_axes = {
                alignments[consumer].get(read.args[dimension]) for consumer, _, read in uses
            }
            if len(root_axes) == 1 and (root_axis := root_axes.pop()) is not None:
                alignment[axis] = root_axis
        if alignment and rows <= set(alignment.values()):
            alignments[stage] = alignment
    return {stage: alignment for stage, alignment in alignments.items() if stage not in root}

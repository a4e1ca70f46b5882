"""Bounds inference: compute the region of each stage that one loop iteration requires."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tir.ir import index, scalar
from tir.ir.expr import Expr
from tir.ir.stage import Stage, Tensor, get_tensor
from tir.lowering.intervals import Interval, compute_interval
from tir.lowering.iteration import IterationState
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop, Nest
from tir.scheduling.stage_schedule import Plans

Box = tuple[Interval, ...]
Boxes = Mapping[Stage, Box]


class SlidingWindow(NamedTuple):
    """A region that slides along `axis`. Each iteration reads `box` and computes `new_region`."""

    axis: int
    box: Box
    new_region: Box


def get_full_box(tensor: Tensor) -> Box:
    return tuple(Interval.from_extent(index.to_index(size)) for size in tensor.shape)


def infer_bounds(
    plans: Plans,
    loop: Loop,
    state: IterationState,
    inner: Sequence[Stage],
    enclosing: Boxes,
    fixed: Boxes,
) -> dict[Stage, Box]:
    """Return the boxes of `inner`, the stages computed inside `loop`, which `state` just opened.

    `enclosing` holds their boxes at the enclosing loop, and `fixed` holds the boxes that are
    already determined.
    """
    boxes: dict[Stage, Box] = {}

    def include_reads(reads: Iterable[Expr], get_interval: Callable[[Expr], Interval]) -> None:
        for read in reads:
            producer = get_tensor(read)
            if isinstance(producer, Stage) and producer in inner:
                box = []
                for read_index, size, limit in zip(
                    read.args, producer.shape, enclosing[producer], strict=True
                ):
                    interval = get_interval(read_index)
                    safe = interval.is_safe and index.is_within(read_index, size)
                    box.append(interval if safe else interval.intersection(limit))
                boxes[producer] = tuple(
                    map(Interval.union, boxes.get(producer, box), box, strict=True)
                )

    # Substituting loop variables recovers the contiguous range of a fused index.
    innermost_state = state.open_all_loops()
    varying = innermost_state.get_variable_ranges(
        x for x in innermost_state.nest.order if x not in state.opened
    )
    substitute_axes = scalar.Substitution(innermost_state.get_axis_values())
    exact = innermost_state.build_guard(padding=True) is scalar.TRUE

    def compute_loop_interval(read_index: Expr) -> Interval:
        interval = compute_interval(substitute_axes(read_index), varying)
        return interval if exact else interval._replace(is_safe=False)

    include_reads(plans[loop.stage].reads[loop.definition], compute_loop_interval)
    for stage in reversed(inner):
        plan = plans[stage]
        box = (
            get_full_box(stage)
            if plan.updates
            else fixed.get(stage, boxes.get(stage, enclosing[stage]))
        )
        boxes[stage] = box = _widen_box(plan.nests[0], stage, box)
        for nest, reads in zip(plan.nests, plan.reads, strict=True):
            ranges = {
                nest.axes[x]: interval for x, interval in get_axis_ranges(nest, stage, box).items()
            }
            producer_reads = (read for read in reads if get_tensor(read) is not stage)
            include_reads(producer_reads, partial(compute_interval, ranges=ranges))
    return boxes


def _widen_box(nest: Nest, stage: Stage, box: Box) -> Box:
    if not nest.widened:
        return box
    widened_axes = {nest.axes[loop] for loop in nest.widened}
    intervals = zip(stage.axes, get_full_box(stage), box, strict=True)
    return tuple(full if axis in widened_axes else part for axis, full, part in intervals)


def get_axis_ranges(nest: Nest, stage: Stage, box: Box) -> dict[Loop, Interval]:
    """Return the range of each axis of `nest` when `stage` is computed over `box`."""
    own_ranges = dict(zip(stage.axes, box, strict=True))
    ranges = {
        x: own_ranges.get(axis) or Interval.from_extent(index.to_index(axis.extent))
        for x, axis in nest.axes.items()
    }
    for loop, (start, stop) in nest.trimmed.items():
        lo, end = compute_interval(start, own_ranges).lo, compute_interval(stop, own_ranges).hi
        ranges[loop] = Interval.from_bounds(
            lo, index.maximum(end, lo) - 1, ranges[loop].width, is_safe=False
        )
    return ranges


def check_trimmed_ranges(nest: Nest, stage: Stage, box: Box) -> None:
    """Raise ScheduleError if the range of a trimmed axis of `nest` varies within `box`."""
    for loop, (start, stop) in nest.trimmed.items():
        for axis, interval in zip(stage.axes, box, strict=True):
            if interval.width > 1 and axis in start.free_variables | stop.free_variables:
                reason = (
                    f"the range of the trimmed loop {loop} depends on {axis}: compute "
                    f"{stage.name} at a loop that fixes {axis}"
                )
                raise ScheduleError(reason, nest, list(nest.find_leaves(loop)))


def find_sliding_window(box: Box, step: Expr) -> SlidingWindow | None:
    """Return the window if `box` depends on the variable `step` along exactly one axis."""
    varying = [
        n
        for n, interval in enumerate(box)
        if step in interval.lo.free_variables | interval.hi.free_variables
    ]
    if len(varying) != 1:
        return None
    (axis,) = varying
    current = box[axis]
    lo, hi = (
        scalar.substitute_variables(end, {step: step - 1}) for end in (current.lo, current.hi)
    )
    start = scalar.where(
        (step > 0) & (lo <= current.lo), index.maximum(current.lo, hi + 1), current.lo
    )
    new_interval = Interval(start, current.hi, current.width, is_safe=False)
    return SlidingWindow(axis, box, (*box[:axis], new_interval, *box[axis + 1 :]))

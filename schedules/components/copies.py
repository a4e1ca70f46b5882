"""Define and schedule the copies that algorithms make of their operands."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import tir
from schedules.machine import Machine
from tir import Expr, Loop, Schedule, Size, Stage, Tensor, sizes


def make_padded_copy(
    name: str,
    data: Tensor,
    pads: Sequence[tuple[Size, Size]],
    pad_value: int,
    group_size: int = 1,
    pack: Callable[[Sequence[Expr]], Expr] = itemgetter(0),
) -> Stage:
    """Return a stage that copies `data` with explicit padding, so taps need no bounds checks.

    `pads` has a (before, after) pair for each axis but the last. Along the last axis, `pack`
    combines each `group_size` channels into one element.
    """
    padded = data.padded(pad_value)

    def compute_element(at: tuple[Expr, ...]) -> Expr:
        pixel = [x - before for x, (before, _) in zip(at[:-1], pads, strict=True)]
        return pack([padded[*pixel, at[-1] * group_size + n] for n in range(group_size)])

    shape = [size + sum(pad) for size, pad in zip(data.shape[:-1], pads, strict=True)]
    group_count = sizes.ceildiv(data.shape[-1], group_size)
    return tir.define_stage(name, (*shape, group_count), (), compute_element)


def schedule_contiguous_copy(
    s: Schedule,
    machine: Machine,
    copy: Stage,
    strides: Sequence[Size],
    at: Loop,
    row_padding: int = 0,
) -> Schedule:
    """Compute `copy` at the loop `at`, in the memory order of its source's `strides`.

    `row_padding` unused elements after each row avoid cache set conflicts between long rows.
    """
    loops = s.loops(copy)
    order = sorted(
        range(len(loops)),
        key=lambda axis: (
            -sizes.get_max(abs(strides[axis])) if copy.shape[axis] not in (0, 1) else -(2**62)
        ),
    )
    ordered = [loops[axis] for axis in order]
    pad = {"pad": {ordered[-2]: row_padding}} if row_padding else {}
    s = s.compute_at(copy, at).storage(copy, *ordered, **pad).reorder(*ordered)
    return s.split(ordered[-1], machine.get_lane_count(copy.dtype), "peel").vectorize(
        ordered[-1].inner
    )


def cache_transpose_tile(
    s: Schedule, source: Tensor, row_axis: int, column_axis: int, at: Loop, width: int
) -> Schedule:
    """Cache `width` elements of each row of `source` at `at`, for a transpose by shuffles.

    `row_axis` is the axis of `source` along the vector lanes, and `column_axis` is its contiguous
    axis.
    """
    name = f"{s.names[source]}.tile{len(s.names)}"
    s = s.cache_read(source, at.stage, name)
    tile = s.tensor(name)
    loops = s.loops(tile)
    row, column = loops[row_axis], loops[column_axis]
    others = [loop for loop in loops if loop not in (row, column)]
    s = s.storage(tile, column.outer, *others, row, column.inner, split={column: width})
    return s.compute_at(tile, at).reorder(*others, row, column).unroll(row).vectorize(column)

"""Recognize the updates that are long running sums or products, which accumulate in float64."""

from dataclasses import dataclass, replace
from operator import is_

from tir.ir import index, scalar, sizes
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.stage import Stage, Update, find_reads, find_reduction, is_read_of

MAX_FLOAT32_STEPS = 32


@dataclass(frozen=True)
class Scan:
    """The update `stage[indices] = combine(previous, term)`.

    `previous` reads the element that the preceding iteration of `axis` wrote.
    """

    axis: Expr
    combine: Op
    previous: Expr
    term: Expr


def match_long_scan(stage: Stage, update: Update) -> Scan | None:
    """Match `update` of `stage` as a float32 scan of more than MAX_FLOAT32_STEPS iterations."""
    value = update.value
    if (
        stage.dtype != "float32"
        or value.op not in (Op.ADD, Op.MUL)
        or update.where is not scalar.TRUE
    ):
        return None
    if not _writes_each_element_once(update):
        return None
    for axis in update.axes:
        previous_indices = tuple(
            scalar.substitute_variables(coordinate, {axis: axis - 1})
            for coordinate in update.indices
        )
        for previous, term in (value.args, value.args[::-1]):
            is_previous = is_read_of(previous, stage) and all(
                map(is_, previous.args, previous_indices, strict=True)
            )
            self_reads = (read for read in find_reads([term]) if is_read_of(read, stage))
            is_independent = all(
                all(map(is_, read.args, update.indices, strict=True)) for read in self_reads
            )
            if is_previous and is_independent and axis.hi >= MAX_FLOAT32_STEPS:
                return Scan(axis, value.op, previous, term)
    return None


def forward_initial_values(
    stage: Stage, body: Expr, update: Update, scan: Scan
) -> tuple[int, Scan] | None:
    """Return the scanned dimension of `stage`, and `scan` with `body` in place of reads of `stage`.

    `body` is then needed only at index 0 of that dimension. Return None unless `update` overwrites
    every other element.
    """
    dimensions = []
    for dimension, (at, extent) in enumerate(zip(update.indices, stage.shape, strict=True)):
        if at is scan.axis + 1 and scan.axis.extent == sizes.maximum(extent - 1, 0):
            dimensions.append(dimension)
        elif extent != 1 and not (at.op in (Op.VAR, Op.AXIS) and at.extent == extent):
            return None
    if len(dimensions) != 1 or find_reduction(body) is not None:
        return None
    initial = scalar.substitute_variables(body, dict(zip(stage.axes, update.indices, strict=True)))
    term = scalar.rewrite_expression(scan.term, lambda x: initial if is_read_of(x, stage) else x)
    return dimensions[0], replace(scan, term=term)


def _writes_each_element_once(update: Update) -> bool:
    """Return whether each non-unit axis of `update` is the sole variable of some store index."""
    atoms = [set(index.get_terms(coordinate)[0]) for coordinate in update.indices]
    return all({axis} in atoms for axis in update.axes if axis.hi)

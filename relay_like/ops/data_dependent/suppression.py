"""The kernels of non-maximum suppression.

The candidates form consecutive segments, and a box can suppress only boxes of its own segment.
"""

from dataclasses import dataclass

import tir
from relay_like.ir.expr import Op, TensorType
from tir import Size, sizes

BLOCK_SIZE = 32  # The boxes that one iteration compares with a selected box.


def _to_int32(index: tir.Expr | Size) -> tir.Expr:
    return tir.cast(tir.to_index(index), "int32")


def _scan(stage: tir.Stage, combine: str, is_reversed: bool = False) -> tir.Stage:
    """Return the running `combine` of the vector `stage`."""
    step = tir.axis("step", sizes.maximum(stage.size - 1, 0))
    last = stage.size - 1
    previous, current = (last - step, last - 1 - step) if is_reversed else (step, step + 1)
    return stage.update([step], [current], tir.apply(combine, stage[previous], stage[current]))


@dataclass(frozen=True)
class SegmentBounds(Op):
    """The start and the end of each interval's segment, as two rows.

    The operands are the intervals' lower and upper limits. A segment starts where all preceding
    intervals lie below all remaining ones.
    """

    name = "segment_bounds"

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType((2, *args[0].shape), "int32")

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        lows, highs = args
        shape, count = lows.shape, _to_int32(lows.size)
        highest = _scan(tir.compute("highest", shape, lambda k: highs[k]), "max")
        lowest = _scan(tir.compute("lowest", shape, lambda k: lows[k]), "min", is_reversed=True)

        def select_start(k: tir.Expr) -> tir.Expr:
            return tir.where(highest.padded()[k - 1] <= lowest[k], _to_int32(k), 0)

        def select_end(k: tir.Expr) -> tir.Expr:
            return tir.where(highest[k] <= lowest.padded()[k + 1], _to_int32(k + 1), count)

        starts = _scan(tir.compute("starts", shape, select_start), "max")
        ends = _scan(tir.compute("ends", shape, select_end), "min", is_reversed=True)
        return tir.compute(
            self.name, result.shape, lambda row, k: tir.choose(row, [starts[k], ends[k]])
        )


@dataclass(frozen=True)
class SegmentPositions(Op):
    """The position of each element after a stable counting sort by segment.

    The operand is the position at which each element's segment starts.
    """

    name = "segment_positions"

    def infer_type(self, *args: TensorType) -> TensorType:
        return args[0]

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (starts,) = args
        count = starts.size
        k, step = tir.axis("k", count), tir.axis("step", 2)
        # An update has one store, so step 0 saves a segment's cursor, and step 1 advances it.
        table = tir.compute("table", (2, count), lambda row, column: _to_int32(column))
        segment = tir.clamped_index(starts[k], count)
        column = tir.clamped_index(tir.choose(step, [_to_int32(k), starts[k]]), count)
        table = table.update([k, step], [step, column], table[1, segment] + _to_int32(step))
        return tir.compute(self.name, result.shape, lambda k: table[0, k])


@dataclass(frozen=True)
class ReorderColumns(Op):
    """The columns of a matrix in a given order, followed by BLOCK_SIZE columns of zeros.

    Unlike those of a gather, the result's rows are contiguous whatever the operand's layout.
    """

    name = "reorder_columns"

    def infer_type(self, *args: TensorType) -> TensorType:
        row_count, column_count = args[0].shape
        return TensorType((row_count, column_count + BLOCK_SIZE), args[0].dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        x, order = args
        k, row = tir.axis("k", order.size), tir.axis("row", x.shape[0])
        zeros = tir.compute(self.name, result.shape, lambda *i: tir.const(0, x.dtype))
        return zeros.update([row, k], [row, k], x[row, tir.clamped_index(order[k], order.size)])


@dataclass(frozen=True)
class SuppressionRanks(Op):
    """For each box, the number of boxes that greedy suppression selects before it in its segment.

    A box is selected if that rank is below the limit, and a suppressed box has at least the limit.
    The operands are the boxes as four rows (x1, y1, x2, y2), the end of each box's segment, the
    maximum intersection over union, and the limit. Each segment is sorted by decreasing score, and
    has at most `max_length` boxes. The boxes and the result have BLOCK_SIZE columns of padding.
    """

    name = "suppression_ranks"

    max_length: Size

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType((args[1].shape[0] + BLOCK_SIZE,), "int32")

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        boxes, ends, max_overlap, limit = args
        count = ends.size
        i, lane = tir.axis("box", count), tir.axis("lane", BLOCK_SIZE)
        block = tir.axis("block", sizes.ceildiv(self.max_length, BLOCK_SIZE))
        first = i + 1 + block * BLOCK_SIZE
        j = tir.maximum(tir.minimum(first, count), i + 1) + lane  # Provably after i, and in range.

        def compute_area(k: tir.Expr) -> tir.Expr:
            return (boxes[2, k] - boxes[0, k]) * (boxes[3, k] - boxes[1, k])

        def compute_overlap(axis: int) -> tir.Expr:
            # Unlike minimum and maximum, which propagate NaN, these are one instruction each.
            (a, b), (c, d) = ((boxes[row, i], boxes[row, j]) for row in (axis, axis + 2))
            length = tir.where(c < d, c, d) - tir.where(a < b, b, a)
            return tir.where(length > 0, length, 0)

        intersection = compute_overlap(0) * compute_overlap(1)
        ratio = intersection / (compute_area(i) + compute_area(j) - intersection)
        ranks = tir.compute(self.name, result.shape, lambda k: tir.const(0, "int32"))
        is_in_segment = _to_int32(lane) < ends[i] - _to_int32(first)
        # Selecting the old rank instead would become a masked store, which is slow on some CPUs.
        min_rank = tir.where(is_in_segment & (ratio > max_overlap[()]), limit[()], 0)
        return ranks.update(
            [i, block, lane],
            [j],
            tir.maximum(ranks[j] + tir.cast(is_in_segment, "int32"), min_rank),
            (ranks[i] < limit[()]) & (_to_int32(first) < ends[i]),
        )

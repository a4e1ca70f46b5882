"""Non-maximum suppression, and pooling over regions of interest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.data_dependent.extents import (
    Element,
    define_bounded_size,
    define_unbounded_size,
    to_scalar,
)
from relay_like.frontend.decompose.data_dependent.scope import open_body_scope
from relay_like.frontend.decompose.data_dependent.selection import (
    count_true,
    find_true_positions,
    flatten,
)
from relay_like.frontend.decompose.movement import flatten as flatten_axes
from relay_like.frontend.decompose.movement import select, stack
from relay_like.frontend.decompose.tables import make_index_table
from relay_like.frontend.decompose.values import full
from relay_like.ir.expr import Expr, const
from relay_like.ops.data_dependent.masks import list_true_positions
from relay_like.ops.data_dependent.regions import RegionPool
from relay_like.ops.data_dependent.suppression import (
    ReorderColumns,
    SegmentBounds,
    SegmentPositions,
    SuppressionRanks,
)
from relay_like.ops.elementwise import promote_float16
from relay_like.patterns import make_slice
from tir import Size, sizes

MIN_PRUNING_RATIO = 8  # Of boxes to samples, above which suppression starts with the best boxes.
EXTRA_SAMPLES = 8  # Beyond the number of boxes to select.
SAMPLE_GROWTH = 8


def _find_max(values: Expr) -> Expr:
    """Return the largest of `values` and 0, as an int64 scalar."""
    return ops.cast(ops.maximum(ops.reduce_max(values), 0), "int64")


def suppress_boxes(
    corners: Expr,
    scores: Expr,
    max_overlap: Expr,
    max_count: Element,
    groups: Expr | None = None,
    group_count: Size = 1,
) -> Expr:
    """Return the indices of the boxes that greedy suppression selects, by decreasing score.

    `corners` has the rows x1, y1, x2 and y2. `groups` assigns the boxes, in non-decreasing order,
    to `group_count` groups that are processed one after the other, and `max_count` applies to each.
    """
    count = scores.size
    if count == 0:
        return full([0], 0, "int64")
    if groups is None:
        # Exporters separate classes by adding offsets to their boxes, which this recovers.
        bounds = SegmentBounds()(select(corners, 0, 0), select(corners, 0, 2))
    else:
        bounds = SegmentBounds()(groups, ops.add(groups, 1))
    starts, ends = select(bounds, 0, 0), select(bounds, 0, 1)
    max_length = define_bounded_size(
        _find_max(ops.subtract(ends, starts)), "the number of boxes of one class", count
    )
    by_score = ops.argsort(scores, descending=True)
    positions = SegmentPositions()(ops.take(starts, by_score))
    by_segment = ops.scatter_elements(by_score, positions, by_score)
    limit = ops.clip(to_scalar(max_count), 0, sizes.get_max(count))
    sorted_corners = ReorderColumns()(corners, by_segment)
    padded_ranks = SuppressionRanks(max_length)(
        sorted_corners, ends, max_overlap, ops.cast(limit, "int32")
    )
    is_selected: Expr = ops.less(make_slice(padded_ranks, 0, 0, 1, count), ops.cast(limit, "int32"))
    selected_count, order = count_true(is_selected), by_segment
    if groups is None:
        selected_count, order = ops.minimum(selected_count, limit), by_score
        is_selected = ops.take(is_selected, positions)
    bound = count
    if not isinstance(max_count, Expr):
        bound = sizes.minimum(count, sizes.maximum(max_count, 0) * group_count)
    size = define_bounded_size(selected_count, "the number of selected boxes", bound)
    return ops.take(order, list_true_positions(is_selected, size))


@dataclass(frozen=True)
class ClassSuppression:
    """Non-maximum suppression for each image and class.

    `boxes` is [images, boxes, 4], which `convert_to_corners` maps from rows of four to the rows of
    `suppress_boxes`. `scores` is [images, classes, boxes], and a candidate's exceeds `min_score`.
    """

    boxes: Expr
    convert_to_corners: Callable[[Expr], Expr]
    scores: Expr
    max_count: Element
    max_overlap: Expr
    min_score: Expr | None

    def select_boxes(self) -> Expr:
        """Return the (image, class, box) indices of the selected boxes, one in each row."""
        _, class_count, box_count = self.scores.shape
        rows = flatten_axes(self.scores, 2)
        min_count = 0 if isinstance(self.max_count, Expr) else sizes.get_min(self.max_count)
        if rows.size and sizes.get_max(box_count) > MIN_PRUNING_RATIO * (min_count + EXTRA_SAMPLES):
            selected = self._select_among_best(rows)
        else:
            selected = self._select_among(self._exceeds_min_score(rows))
        if rows.shape[0] == 1:
            return ops.pad(ops.reshape(selected, (selected.size, 1)), [(0, 0), (2, 0)])
        row_indices = ops.divide(selected, box_count)
        columns = ops.divide(row_indices, class_count), ops.fmod(row_indices, class_count)
        return stack([*columns, ops.fmod(selected, box_count)], 1)

    def _exceeds_min_score(self, scores: Expr) -> Expr | None:
        return self.min_score and ops.greater(scores, self.min_score)

    def _select_among(self, is_candidate: Expr | None) -> Expr:
        """Return the flat indices in `scores` of the selected candidates. None stands for all."""
        image_count, class_count, box_count = self.scores.shape
        scores, boxes = flatten(self.scores), flatten_axes(self.boxes, 2)
        candidates, row_count = ops.arange(scores.size), image_count * class_count
        if is_candidate is not None:
            candidates = find_true_positions(is_candidate)
            scores = ops.take(scores, candidates)
        rows, box_indices = None, candidates
        if row_count != 1:
            rows = ops.divide(candidates, box_count)
            first_boxes = ops.multiply(ops.divide(rows, class_count), box_count)
            box_indices = ops.add(first_boxes, ops.fmod(candidates, box_count))
        if is_candidate is not None or class_count != 1:
            boxes = ops.take(boxes, box_indices)
        corners = self.convert_to_corners(boxes)
        selected = suppress_boxes(
            corners, scores, self.max_overlap, self.max_count, rows, row_count
        )
        return selected if is_candidate is None else ops.take(candidates, selected)

    def _select_among_best(self, rows: Expr) -> Expr:
        """Select among the best scores of `rows`, and repeat with more until no row falls short.

        A row's cutoff is the smallest maximum of `sample_count` interleaved parts. So at least that
        many scores pass it, and for a random order about `sample_count * log(sample_count)`.
        """
        row_count, box_count = rows.shape
        limit = ops.clip(to_scalar(self.max_count), 0, box_count)
        capacity = row_count * define_bounded_size(
            limit, "the number of boxes to select", box_count
        )

        def select_once(_: Size, carried: Sequence[Expr]) -> tuple[list[Expr], list[Expr], Expr]:
            sample_count, buffer = carried[:2]
            width = define_bounded_size(
                ops.minimum(sample_count, box_count), "the number of sampled scores", box_count
            )
            depth = box_count // sizes.maximum(width, 1)
            parts = ops.reshape(make_slice(rows, 1, 0, 1, depth * width), (row_count, depth, width))
            cutoffs = ops.reduce_min(ops.reduce_max(parts, 1), 1, keepdims=True)
            is_candidate = ops.bitwise_not(ops.less(rows, cutoffs))
            is_exhausted = ops.greater_equal(sample_count, box_count)
            if self.min_score is not None:
                is_candidate = ops.bitwise_and(is_candidate, ops.greater(rows, self.min_score))
                is_low = ops.less_equal(flatten(cutoffs), self.min_score)
                is_exhausted = ops.bitwise_or(is_exhausted, is_low)
            selected = self._select_among(is_candidate)
            ones, zeros = full(selected.shape, 1, "int64"), full([row_count], 0, "int64")
            counts = ops.scatter_elements(zeros, ops.divide(selected, box_count), ones, 0, "add")
            is_complete = ops.bitwise_or(is_exhausted, ops.equal(counts, limit))
            next_carried = [
                ops.multiply(sample_count, SAMPLE_GROWTH),
                ops.update_slice(buffer, selected, [0]),
                ops.size_tensor(selected.size),
            ]
            return next_carried, [], ops.bitwise_not(ops.reduce_min(is_complete))

        initial = [ops.add(limit, EXTRA_SAMPLES), full([capacity], 0, "int64"), to_scalar(0)]
        (_, buffer, count), _ = ops.loop(open_body_scope()(select_once), initial, None, const(True))
        size = define_bounded_size(count, "the number of selected boxes", capacity)
        return make_slice(buffer, 0, 0, 1, size)


def align_regions(
    x: Expr,
    regions: Expr,
    image_indices: Expr,
    bins: Sequence[int],
    scale: float,
    sampling_ratio: int,
    is_aligned: bool,
    combine: str = "add",
) -> Expr:
    """Pool the `regions`, [R, 4], of the images `x`, [N, C, H, W], to [R, C, *bins].

    A bin has `sampling_ratio` samples along each axis, or one per pixel if that is not positive.
    With `combine="add"`, the samples are averaged.
    """
    if x.ndim != 4 or regions.ndim != 2 or regions.shape[1] != 4 or min(bins) < 1:
        raise UserError(
            "expected images of rank 4, regions of shape [R, 4] and a positive output size, got "
            f"{x.shape}, {regions.shape} and {tuple(bins)}"
        )
    images, region_count = promote_float16(x), regions.shape[0]
    dtype = images.dtype
    image_indices = ops.broadcast_to(image_indices, (region_count,))
    boxes = ops.subtract(ops.multiply(ops.cast(regions, dtype), scale), 0.5 * is_aligned)
    tables, sample_counts = [], []
    for axis, (bin_count, extent) in enumerate(zip(bins, x.shape[2:], strict=True)):
        start, end = (
            ops.reshape(select(boxes, 1, corner - axis), (region_count, 1, 1)) for corner in (1, 3)
        )
        length = ops.subtract(end, start)
        bin_length = ops.divide(length if is_aligned else ops.maximum(length, 1), bin_count)
        max_count: Size = sampling_ratio
        counts: Expr = const(sampling_ratio, dtype)
        if sampling_ratio < 1:
            counts = ops.maximum(ops.ceil(bin_length), 0)
            sample_counts.append(flatten(ops.cast(counts, "int64")))
            max_count = define_unbounded_size(
                _find_max(sample_counts[-1]), "the number of samples along a region's bin"
            )
        bin_indices = const(np.arange(bin_count, dtype=dtype).reshape(-1, 1))
        centers = ops.add(make_index_table(max_count, dtype), 0.5)
        positions = ops.add(
            ops.add(start, ops.multiply(bin_indices, bin_length)),
            ops.divide(ops.multiply(centers, bin_length), counts),
        )
        tables += _make_linear_taps(positions, extent, counts if combine == "add" else 1)
    pooled = RegionPool(combine)(
        ops.transpose(images, (0, 2, 3, 1)), image_indices, *tables, *sample_counts
    )
    return ops.cast(ops.transpose(pooled, (0, 3, 1, 2)), x.dtype)


def _make_linear_taps(positions: Expr, extent: Size, divisor: Expr | int) -> list[Expr]:
    """Return the two pixel indices around each of `positions`, and their weights over `divisor`.

    The weights are 0 for a position that is more than one pixel outside `extent`.
    """
    is_inside = ops.bitwise_and(ops.greater_equal(positions, -1), ops.less_equal(positions, extent))
    clamped = ops.clip(positions, 0, extent - 1)
    low = ops.floor(clamped)
    fraction = ops.subtract(clamped, low)
    is_high = const(np.array([False, True]).reshape(2, 1, 1, 1))
    weights = ops.divide(ops.where(is_high, fraction, ops.subtract(1, fraction)), divisor)
    indices = ops.add(ops.cast(low, "int32"), ops.cast(is_high, "int32"))
    return [indices, ops.where(is_inside, weights, 0)]

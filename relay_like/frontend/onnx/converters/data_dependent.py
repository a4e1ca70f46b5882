"""Operators whose result shapes depend on the values of their inputs."""

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.data_dependent import detection, selection
from relay_like.frontend.decompose.data_dependent.extents import get_sole_element
from relay_like.frontend.decompose.values import select_option
from relay_like.frontend.onnx.converter import Converter
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.expr import Expr, const
from relay_like.ops.axes import normalize_axis
from tir import sizes


def _flatten_without_axis(x: Expr, axis: int | None) -> tuple[Expr, int]:
    return (selection.flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))


def convert_compress(x: Expr, condition: Expr, *, axis: int | None = None) -> Expr:
    x, axis = _flatten_without_axis(x, axis)
    if condition.ndim != 1:
        raise UserError(f"condition has shape {condition.shape}, expected a vector")
    if not sizes.is_at_most(condition.size, x.shape[axis]):
        condition = ops.slice_axis(condition, 0, 0, x.shape[axis])
    return ops.take(x, selection.find_true_positions(condition), axis)


def convert_unique(x: Expr, *, sorted: int, axis: int | None = None) -> list[Expr]:
    x, axis = _flatten_without_axis(x, axis)
    groups = selection.group_equal(x, axis, bool(sorted))
    return [ops.take(x, groups.first_indices, axis), *groups]


def convert_non_max_suppression(
    boxes: Expr,
    scores: Expr,
    max_count: Expr | None = None,
    max_overlap: Expr | None = None,
    min_score: Expr | None = None,
    *,
    center_point_box: int,
) -> Expr:
    message = (
        f"boxes has shape {boxes.shape} and scores {scores.shape}, expected [images, boxes, 4] and "
        "[images, classes, boxes]"
    )
    if scores.ndim != 3:
        raise UserError(message)
    check_equal_extents(boxes.shape, (scores.shape[0], scores.shape[2], 4), message)
    is_centered = select_option({0: False, 1: True}, center_point_box, "center_point_box")

    def convert_to_corners(rows: Expr) -> Expr:
        first, second = movement.split(ops.transpose(rows), [2, 2], 0)
        if not is_centered:
            return ops.concat([ops.minimum(first, second), ops.maximum(first, second)], 0)
        radii = ops.multiply(second, 0.5)
        return ops.concat([ops.subtract(first, radii), ops.add(first, radii)], 0)

    return detection.ClassSuppression(
        boxes,
        convert_to_corners,
        scores,
        0 if max_count is None else get_sole_element(max_count, "max_output_boxes_per_class"),
        const(0.0) if max_overlap is None else ops.reshape(max_overlap, ()),
        min_score and ops.reshape(min_score, ()),
    ).select_boxes()


CONVERTERS: dict[str, Converter] = {
    "Compress": convert_compress,
    "NonMaxSuppression": convert_non_max_suppression,
    "NonZero": selection.find_nonzero_coordinates,
    "Unique": convert_unique,
}

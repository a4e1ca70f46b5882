"""Image sampling at coordinates that are known only at run time."""

import functools
import itertools
from collections.abc import Callable, Sequence

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.arithmetic import square
from relay_like.frontend.decompose.movement import move_axis, reshape_per_channel, select, unsqueeze
from relay_like.frontend.decompose.tables import (
    clamp_indices,
    fold_table,
    make_index_table,
    make_size_scalar,
)
from relay_like.frontend.decompose.values import full, select_option
from relay_like.ir.expr import Expr
from relay_like.ops import add, multiply, subtract
from relay_like.ops.elementwise import promote_float16
from tir import Size, sizes

Taps = list[tuple[Expr, Expr]]  # Integer coordinates along one axis, as floats, and their weights.


def compute_nearest_taps(coordinate: Expr) -> Taps:
    return [(ops.rint(coordinate), full((), 1, coordinate.dtype))]


def compute_linear_taps(coordinate: Expr) -> Taps:
    low = ops.floor(coordinate)
    fraction = subtract(coordinate, low)
    return [(low, subtract(1, fraction)), (add(low, 1), fraction)]


def compute_cubic_taps(coordinate: Expr) -> Taps:
    """Return the four taps at `coordinate` of Keys' cubic filter with a = -0.75."""
    (low, complement), (high, fraction) = compute_linear_taps(coordinate)

    def compute_inner_weight(distance: Expr) -> Expr:
        return add(multiply(subtract(multiply(distance, 1.25), 2.25), square(distance)), 1)

    def compute_outer_weight(beyond: Expr, remaining: Expr) -> Expr:
        return multiply(multiply(beyond, -0.75), square(remaining))

    return [
        (subtract(low, 1), compute_outer_weight(fraction, complement)),
        (low, compute_inner_weight(fraction)),
        (high, compute_inner_weight(complement)),
        (add(high, 1), compute_outer_weight(complement, fraction)),
    ]


def sample_pixels(
    x: Expr,
    taps: Sequence[Taps],
    combine: Callable[[Expr, Expr], Expr] = add,
    batch_indices: Expr | None = None,
) -> Expr:
    """Sample `x`, [N, C, *spatial], giving [R, C, *samples]. Out-of-bounds pixels are 0.

    `taps` has [R, *samples] taps for each spatial axis. `batch_indices` selects the image that each
    of the R rows reads. By default, row i reads image i.
    """
    batch, channels, *spatial = x.shape
    pixels = ops.reshape(move_axis(x, 1, -1), (batch * sizes.compute_product(spatial), channels))
    identity_indices = make_index_table(batch)
    # The gather bounds-checks `batch_indices`.
    rows = identity_indices if batch_indices is None else ops.take(identity_indices, batch_indices)
    terms = []
    for corner in itertools.product(*taps):
        index, inside = reshape_per_channel(rows, corner[0][0].ndim, 0), full((), True, "bool")
        for (coordinate, _), size in zip(corner, spatial, strict=True):
            clamped = clamp_indices(ops.cast(coordinate, "int64"), size)
            index = add(multiply(index, size), clamped)
            inside = ops.bitwise_and(
                inside, ops.equal(ops.cast(clamped, coordinate.dtype), coordinate)
            )
        weight = ops.cast(functools.reduce(multiply, (weight for _, weight in corner)), x.dtype)
        values = multiply(ops.take(pixels, index), unsqueeze(weight, [-1]))
        terms.append(ops.where(unsqueeze(inside, [-1]), values, 0))
    return move_axis(functools.reduce(combine, terms), -1, 1)


def _reflect_coordinates(coordinate: Expr, size: Size, align_corners: bool) -> Expr:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    phase = ops.mod(subtract(coordinate, low), 2 * sizes.maximum(span, 1))
    return add(subtract(span, ops.absolute(subtract(phase, span))), low)


def grid_sample(x: Expr, grid: Expr, mode: str, padding: str, align_corners: bool) -> Expr:
    """Sample `x` at the normalized coordinates in `grid`.

    `grid` is [N, *samples, rank], ranges from -1 to 1, and lists the last spatial axis first.
    """
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2:
        raise UserError(
            f"grid has shape {grid.shape}, but an input of shape {x.shape} requires a grid of rank "
            f"{x.ndim} whose last axis has size {x.ndim - 2}"
        )
    compute_taps = select_option(
        {
            "nearest": compute_nearest_taps,
            "linear": compute_linear_taps,
            "cubic": compute_cubic_taps,
        },
        mode,
        "mode",
    )
    reflects = select_option(
        {"zeros": None, "border": False, "reflection": True}, padding, "padding_mode"
    )

    def apply_padding(coordinate: Expr, size: Size) -> Expr:
        if reflects is None:
            return coordinate
        return clamp_indices(
            _reflect_coordinates(coordinate, size, align_corners) if reflects else coordinate, size
        )

    taps = []
    for axis, size in enumerate(x.shape[2:]):
        shifted = add(promote_float16(select(grid, -1, -1 - axis)), 1)
        span = make_size_scalar(size - 1 if align_corners else size, shifted.dtype)
        scaled = multiply(shifted, fold_table(multiply(span, 0.5)))
        coordinate = scaled if align_corners else subtract(scaled, 0.5)
        if mode == "cubic":
            taps.append(
                [(apply_padding(tap, size), weight) for tap, weight in compute_taps(coordinate)]
            )
        else:
            taps.append(compute_taps(apply_padding(coordinate, size)))
    return sample_pixels(x, taps)

"""Separable resizing, as gathers at a table of indices multiplied by a table of weights."""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from relay_like import ops
from relay_like.frontend.decompose.arithmetic import square
from relay_like.frontend.decompose.movement import (
    gather_by_table,
    repeat_elements,
    select,
    unsqueeze,
)
from relay_like.frontend.decompose.tables import (
    SizeRatio,
    Table,
    add_outer,
    clamp_indices,
    fold_table,
    is_in_range,
    make_axis_constant,
    make_index_table,
    make_indices,
    make_size_scalar,
)
from relay_like.frontend.decompose.values import (
    get_static_array,
    is_float,
    make_unroll_range,
)
from relay_like.interpreter import evaluate, fold
from relay_like.ir.expr import Call, Expr, Function, Module, list_postorder
from relay_like.ops import add, divide, multiply, subtract, where
from relay_like.shapes import substitute_module
from tir import Size, find_size_symbols, sizes

MIN_SPARSE_GATHER_STEP = 6
MAX_EXACT_COORDINATE = 2**24  # Coordinates are rounded to float32.


@dataclass(frozen=True)
class Filter:
    """An interpolation filter: `weight` maps each distance below `radius` to a weight.

    If `sums_to_one`, the weights at unit spacing need no normalization.
    """

    radius: int
    weight: Callable[[Expr], Expr]
    sums_to_one: bool = True


def _compute_sinc(x: Expr) -> Expr:
    angle = multiply(x, math.pi)
    return where(ops.equal(x, 0), 1, divide(ops.sin(angle), angle))


def _compute_lanczos_weight(distance: Expr) -> Expr:
    weight = multiply(_compute_sinc(distance), _compute_sinc(divide(distance, 3)))
    return where(ops.less(distance, 3), weight, 0)


LINEAR = Filter(1, lambda distance: ops.relu(subtract(1, distance)))
LANCZOS = Filter(3, _compute_lanczos_weight, sums_to_one=False)


def make_cubic_filter(a: float) -> Filter:
    """Return Keys' cubic convolution filter with the coefficient `a`."""

    def compute_weight(d: Expr) -> Expr:
        inner_lobe = add(multiply(multiply(subtract(multiply(d, a + 2), a + 3), d), d), 1)
        outer_lobe = multiply(multiply(subtract(d, 1), a), square(subtract(d, 2)))
        return where(ops.less_equal(d, 1), inner_lobe, where(ops.less(d, 2), outer_lobe, 0))

    return Filter(2, compute_weight)


def resample_axis(x: Expr, axis: int, taps: Table, weights: Table) -> Expr:
    """Compute weighted sums along `axis` of `x`. `taps` and `weights` are [output, tap]."""
    taps, weights, terms = fold_table(taps), fold_table(weights), []
    if not weights.is_constant:
        weights = ops.cast(weights, x.dtype)  # One cast for all taps fuses into its producer.
    for tap in make_unroll_range(taps.shape[1], "the tap count"):
        gathered, weight = gather_by_table(x, select(taps, 1, tap), axis), select(weights, 1, tap)
        values = fold(weight)
        if values is not None and (values == 1).all():
            terms.append(gathered)
        elif values is None or values.any():
            terms.append(multiply(gathered, make_axis_constant(weight, axis, x.ndim, x.dtype)))
    return functools.reduce(add, terms)


def _clamp_table(indices: Table, size: Size) -> Expr:
    """Return `indices` as integers that are clamped to an axis of `size` elements."""
    clamped = clamp_indices(fold_table(indices, "int64"), size)
    # A gather does not test unsigned indices for negative values.
    is_unsigned = not clamped.is_constant and sizes.get_max(size) <= 2**32
    return fold_table(clamped, "uint32" if is_unsigned else "int64")


def _find_repeat_count(indices: Expr, size: Size) -> int | None:
    """Return the number of times `indices` repeats each index below `size`, if it is constant.

    A symbolic table is tested at both ends of its ranges. Coordinates deviate most at the maximum.
    """
    count = sizes.divide_exactly(indices.size, size)
    if not isinstance(count, int):
        return None
    if not indices.is_constant and sizes.get_max(indices.size) > MAX_EXACT_COORDINATE:
        return None
    # The function has no size definitions, because every symbol is substituted.
    symbols, module = sizes.find_symbols([size]), Module(Function((), (indices,), ("indices",)))
    nodes = list_postorder([indices], lambda node: node.args if isinstance(node, Call) else ())
    operators = tuple(node.op for node in nodes if isinstance(node, Call))
    if not set(find_size_symbols(operators)) <= set(symbols):
        return None  # The table also depends on another axis.
    for bindings in ({x: x.min for x in symbols}, {x: x.max for x in symbols}):
        (table,) = evaluate(substitute_module(module, bindings), None, {})
        expected = make_indices(sizes.substitute_symbols(size, bindings)).repeat(count)
        if not np.array_equal(table, expected):
            return None
    return count


def resize_nearest(x: Expr, source_indices: Mapping[int, Table]) -> Expr:
    """Gather `x` at `source_indices`, which maps each resized axis to integer indices."""
    repeats, tables = [1] * x.ndim, {}
    for axis, positions in source_indices.items():
        clamped = _clamp_table(positions, x.shape[axis])
        if (count := _find_repeat_count(clamped, x.shape[axis])) is not None:
            repeats[axis] = count
        else:
            tables[axis] = clamped
    height_axis, width_axis = x.ndim - 2, x.ndim - 1
    if tables.keys() == {height_axis, width_axis} and (
        sizes.get_typical(x.shape[-1])
        >= MIN_SPARSE_GATHER_STEP * sizes.get_typical(tables[width_axis].size)
    ):  # One gather reads only the selected pixels, and not their whole rows.
        rows, columns = (ops.cast(tables[axis], "int64") for axis in (height_axis, width_axis))
        planes = ops.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
        x, tables = planes, {height_axis: add_outer(multiply(rows, x.shape[-1]), columns)}
    for axis, table in tables.items():
        x = gather_by_table(x, table, axis)
    return repeat_elements(x, repeats)


def _compute_support(kernel: Filter, stretch: float | SizeRatio) -> int:
    """Return the number of taps on each side that `kernel` needs for every `stretch`."""
    if not isinstance(stretch, SizeRatio):
        return math.ceil(kernel.radius * max(stretch, 1))
    width, divisor = kernel.radius * stretch.numerator, sizes.maximum(stretch.denominator, 1)
    supports = range(kernel.radius, sizes.get_max(width))
    index = bisect.bisect(supports, False, key=lambda n: sizes.is_at_most(width, n * divisor))
    return kernel.radius + index


def compute_taps(
    coordinates: Table,
    size: Size,
    kernel: Filter,
    stretch: float | SizeRatio,
    exclude_outside: bool,
) -> tuple[Expr, Expr]:
    """Return the [output, tap] indices and weights for fractional `coordinates` on one axis.

    A `stretch` above 1 widens `kernel` for antialiasing. Out-of-bounds taps are clamped to the
    `size` of the axis, or have zero weight if `exclude_outside` is set.
    """
    coordinates, support = fold_table(coordinates, "float64"), _compute_support(kernel, stretch)
    offsets = subtract(
        make_index_table(len(make_unroll_range(2 * support)), "float64"), support - 1
    )
    if coordinates.is_constant:
        taps = indices = fold_table(add_outer(ops.floor(coordinates), offsets))
    else:
        # Both tables equal floor(coordinate) + offset, but share no operator, so each fuses into
        # one kernel. Rounding the coordinates to `precision` makes the sums exact.
        precision = 2.0 ** ((sizes.get_max(size) + 2 * support).bit_length() - 52)
        coordinates = multiply(ops.rint(divide(coordinates, precision)), precision)
        column = unsqueeze(coordinates, [1])
        indices = ops.floor(add(column, offsets))
        taps = ops.negative(ops.ceil(subtract(ops.negative(offsets), column)))
    distances = ops.absolute(subtract(taps, unsqueeze(coordinates, [1])))
    weights = kernel.weight(divide(distances, ops.maximum(make_size_scalar(stretch, "float64"), 1)))
    if exclude_outside:
        weights = where(is_in_range(taps, 0, size), weights, 0)
    # At run time, normalization costs two kernels, so it is not done only to undo rounding.
    if weights.is_constant or exclude_outside or support > kernel.radius or not kernel.sums_to_one:
        totals = ops.reduce_sum(weights, 1, keepdims=True)
        weights = divide(weights, where(ops.equal(totals, 0), 1, totals))
    return _clamp_table(indices, size), fold_table(weights)


def resample_axes(x: Expr, tables: Mapping[int, tuple[Table, Table]]) -> Expr:
    """Resample each axis in `tables` by its taps and weights, in floating point."""

    def compute_scale(axis: int) -> float:
        output_size = sizes.get_typical(tables[axis][0].shape[0])
        return output_size / max(sizes.get_typical(x.shape[axis]), 1)

    y = ops.cast(x, "float64" if x.dtype == "float64" else "float32")
    # Resample shrinking axes first, so that later axes process fewer elements.
    for axis in sorted(tables, key=compute_scale):
        y = resample_axis(y, axis, *tables[axis])
    return ops.cast(y if is_float(x) else ops.rint(y), x.dtype)


def resample_fixed_point(x: Expr, axis: int, taps: Table, weights: Table) -> Expr:
    """Resample uint8 pixels as PyTorch does: with int16 weights, and a saturated uint8 result."""
    size, _ = sizes.to_static_shape((x.shape[axis], taps.shape[0]), "a resized uint8 axis")
    taps, weights = (get_static_array(fold_table(table), "the scale") for table in (taps, weights))
    # Taps that read the same edge pixel share one weight, which is rounded once.
    merged = np.zeros_like(weights)
    np.add.at(merged, (make_indices(len(taps))[:, None], taps - taps[:, :1]), weights)
    taps = np.minimum(taps[:, :1] + make_indices(taps.shape[1]), size - 1)
    shift = max(bits for bits in range(23) if merged.max() * 2**bits + 0.5 < 2**15)
    rounded = np.trunc(merged * 2**shift + np.copysign(0.5, merged))
    total = ops.add(resample_axis(ops.cast(x, "int32"), axis, taps, rounded), 2 ** (shift - 1))
    return ops.cast(ops.clip(ops.right_shift(total, shift), 0, 255), "uint8")


def interpolate_axes(
    x: Expr,
    coordinates: Mapping[int, Table],
    kernel: Filter,
    stretches: Mapping[int, float | SizeRatio],
    exclude_outside: bool = False,
) -> Expr:
    """Interpolate `x` at the fractional `coordinates` of each axis. See `compute_taps`."""
    tables = {
        axis: compute_taps(
            positions, x.shape[axis], kernel, stretches.get(axis, 1), exclude_outside
        )
        for axis, positions in coordinates.items()
    }
    return resample_axes(x, tables)

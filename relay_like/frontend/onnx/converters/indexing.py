"""Gathers, scatters and other operators that select elements by index."""

from collections.abc import Callable

from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.data_dependent.extents import (
    get_sole_element,
    limit_to_extent,
    resolve_size,
)
from relay_like.frontend.decompose.reductions import find_extremum_index, top_k
from relay_like.frontend.decompose.tables import iota, make_axis_constant, make_index_table
from relay_like.frontend.decompose.values import Static, full, is_float, select_option
from relay_like.frontend.onnx.converter import Converter
from relay_like.ir.expr import Expr


def _scatter_with_reduction(
    scatter: Callable[[Expr, Expr, str], Expr], x: Expr, updates: Expr, reduction: str
) -> Expr:
    """Call `scatter`, and add the `reduction` "mean", which counts `x` and rounds integers down."""
    if reduction != "mean":
        return scatter(x, updates, reduction)
    dtype = "float64" if is_float(x) else "uint64" if x.dtype == "uint64" else "int64"
    sums = scatter(ops.cast(x, dtype), ops.cast(updates, dtype), "add")
    counts = scatter(full(x.shape, 1, dtype), full(updates.shape, 1, dtype), "add")
    multiples = sums if is_float(x) else ops.subtract(sums, ops.mod(sums, counts))
    return ops.cast(ops.divide(multiples, counts), x.dtype)


def convert_scatter_elements(
    x: Expr, indices: Expr, updates: Expr, *, axis: int, reduction: str = "none"
) -> Expr:
    return _scatter_with_reduction(
        lambda data, values, combine: ops.scatter_elements(data, indices, values, axis, combine),
        x,
        updates,
        reduction,
    )


def convert_scatter_nd(x: Expr, indices: Expr, updates: Expr, *, reduction: str = "none") -> Expr:
    return _scatter_with_reduction(
        lambda data, values, combine: ops.scatter_nd(data, indices, values, combine),
        x,
        updates,
        reduction,
    )


def convert_tensor_scatter(
    cache: Expr, update: Expr, starts: Expr | None = None, *, axis: int, mode: str
) -> Expr:
    positions = iota(update, axis)
    if starts is not None:
        positions = ops.add(positions, movement.reshape_per_channel(starts, update.ndim, 0))
    if select_option({"linear": False, "circular": True}, mode, "mode"):
        positions = ops.mod(positions, cache.shape[axis])
    return ops.scatter_elements(cache, ops.broadcast_to(positions, update.shape), update, axis)


def convert_one_hot(indices: Expr, depth: Expr, values: Expr, *, axis: int, version: int) -> Expr:
    count = resolve_size(depth, "depth")
    positions = movement.unsqueeze(ops.cast(indices, "int64"), [axis])
    if version >= 11:
        positions = ops.where(ops.less(positions, 0), ops.add(positions, count), positions)
    is_on = ops.equal(positions, make_axis_constant(make_index_table(count), axis, positions.ndim))
    return ops.where(is_on, movement.select(values, 0, 1), movement.select(values, 0, 0))


def convert_reverse_sequence(x: Expr, lengths: Expr, *, batch_axis: int, time_axis: int) -> Expr:
    time, ends = iota(x, time_axis), movement.reshape_per_channel(lengths, x.ndim, batch_axis)
    positions = ops.where(ops.less(time, ends), ops.subtract(ends, ops.add(time, 1)), time)
    return ops.gather_elements(x, ops.broadcast_to(positions, x.shape), time_axis)


def _make_arg_extremum_converter(combine: str) -> Converter:
    def convert_arg_extremum(
        x: Expr, *, axis: int, keepdims: int, select_last_index: int = 0
    ) -> Expr:
        return find_extremum_index(combine, x, axis, bool(keepdims), bool(select_last_index))

    return convert_arg_extremum


def convert_top_k(
    x: Expr, k: Static, *, axis: int, largest: int = 1, sorted: int = 1
) -> list[Expr]:
    """Return the top `k` values and their indices, always sorted."""
    x, count = limit_to_extent(x, get_sole_element(k, "k"), axis, "k")
    return list(top_k(x, count, axis, bool(largest)))


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _make_arg_extremum_converter("max"),
    "ArgMin": _make_arg_extremum_converter("min"),
    "Gather": movement.take,
    "GatherElements": ops.gather_elements,
    "GatherND": ops.gather_nd,
    "OneHot": convert_one_hot,
    "ReverseSequence": convert_reverse_sequence,
    "Scatter": convert_scatter_elements,
    "ScatterElements": convert_scatter_elements,
    "ScatterND": convert_scatter_nd,
    "TensorScatter": convert_tensor_scatter,
    "TopK": convert_top_k,
}

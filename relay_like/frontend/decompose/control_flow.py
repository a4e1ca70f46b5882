"""Scans, and the branches and loops whose tensors change their shapes.

`ops.cond` and `ops.loop` need fixed shapes. A tensor whose extent varies passes through them padded
to a bound, beside the extent.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.data_dependent.scope import (
    get_max_dynamic_size,
    open_body_scope,
    open_iteration_scope,
)
from relay_like.frontend.decompose.movement import stack
from relay_like.frontend.decompose.values import full, make_unroll_range
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.expr import ComputedSymbol, Expr, allocate_serial_number
from relay_like.ops.axes import replace_item
from relay_like.ops.control.loops import LoopBody
from relay_like.ops.control.run_time_sizes import Enlarge
from relay_like.ops.movement import Concat
from relay_like.ops.views import Slice
from relay_like.patterns import match_op
from tir import Size, sizes

Tensors = Sequence[Expr]
# Maps the carried values and one element of each sequence to the next carried values and outputs.
ScanBody = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]
_Axis = tuple[int, int]  # The index of a tensor, and one of its axes.
_GROWTH_FIX = "raise max_dynamic_size"


def is_computed_since(extent: Size, serial_number: int) -> bool:
    """Return whether `extent` has a data-dependent size that was defined after `serial_number`."""
    return any(
        isinstance(symbol, ComputedSymbol) and symbol.serial_number > serial_number
        for symbol in sizes.find_symbols([extent])
    )


def _take_block(x: Expr, starts: Sequence[Size], shape: Sequence[Size]) -> Expr:
    """Return the block of `x` with `shape` at `starts`, which is in range by construction."""
    return x if tuple(shape) == x.shape else Slice(tuple(starts), (1,) * x.ndim, tuple(shape))(x)


def _crop_to_shape(x: Expr, shape: Sequence[Size]) -> Expr:
    return _take_block(x, [0] * x.ndim, shape)


def _pad_to_shape(x: Expr, shape: Sequence[Size]) -> Expr:
    return x if tuple(shape) == x.shape else Enlarge(tuple(shape))(x)


def _select_element(x: Expr, index: Size) -> Expr:
    if x.shape[0] == 0:  # The loop does not run.
        return full(x.shape[1:], 0, x.dtype)
    starts, shape = replace_item([0] * x.ndim, 0, index), replace_item(x.shape, 0, 1)
    return ops.reshape(_take_block(x, starts, shape), x.shape[1:])


def scan(
    body: ScanBody, initial: Tensors, sequences: Tensors, is_unrolled: bool = False
) -> tuple[Tensors, Tensors]:
    """Apply `body` along the first axis of `sequences`. Return its last state and its outputs.

    With `is_unrolled`, the length must be static.
    """
    length = sequences[0].shape[0]
    for x in sequences:
        check_equal_extents([length], x.shape[:1], "the scanned inputs differ in length")

    def run_iteration(index: Size, carried: Tensors) -> tuple[Tensors, Tensors, None]:
        return *body(carried, [_select_element(x, index) for x in sequences]), None

    if length == 0 or not (is_unrolled or length == 1):
        return ops.loop(open_body_scope()(run_iteration), initial, length)
    carried, iterations = initial, []
    for index in make_unroll_range(length, "the length"):
        with open_iteration_scope(index):
            carried, outputs, _ = run_iteration(index, carried)
        iterations.append(outputs)
    return carried, [stack(column) for column in zip(*iterations, strict=True)]


def branch(
    predicate: Expr, then_function: Callable[[], Tensors], else_function: Callable[[], Tensors]
) -> list[Expr]:
    """Return `ops.cond(...)`, for branches whose results may have different extents."""
    first_local_number = allocate_serial_number()
    pairs: list[tuple[Expr, Expr]] = []
    bounds: dict[tuple[Size, Size], Size] = {}  # of each pair of extents that may differ

    def is_local(extent: Size) -> bool:
        return is_computed_since(extent, first_local_number)

    def pad_results(side: int) -> Tensors:
        padded = [
            _pad_to_shape(pair[side], [bounds.get(x, x[side]) for x in _zip_extents(*pair)])
            for pair in pairs
        ]
        return [*padded, *(ops.size_tensor(extents[side]) for extents in bounds)]

    def build_both_branches() -> Tensors:
        # The padding of either branch depends on the other, and `ops.cond` keeps only what it uses.
        results = [open_body_scope()(function)() for function in (then_function, else_function)]
        pairs.extend(_pair_results(*results))
        for extents in (x for pair in pairs for x in _zip_extents(*pair)):
            if not sizes.are_equal(*extents) or any(map(is_local, extents)):
                outer = (sizes.get_max(x) if is_local(x) else x for x in extents)
                bounds[extents] = functools.reduce(sizes.maximum, outer)
        return pad_results(0)

    results = ops.cond(predicate, build_both_branches, lambda: pad_results(1))
    chosen = {
        extents: ops.define_size(
            value,
            max(min(map(sizes.get_min, extents)), 0),
            sizes.get_max(bound),
            "the extent of a branch's result",
            max(map(sizes.get_typical, extents)),
        )
        for (extents, bound), value in zip(bounds.items(), results[len(pairs) :], strict=True)
    }
    return [
        _crop_to_shape(result, [chosen.get(x, x[0]) for x in _zip_extents(*pair)])
        for result, pair in zip(results, pairs, strict=False)
    ]


def _zip_extents(first: Expr, second: Expr) -> list[tuple[Size, Size]]:
    return list(zip(first.shape, second.shape, strict=True))


def _pair_results(first: Tensors, second: Tensors) -> list[tuple[Expr, Expr]]:
    if [(x.dtype, x.ndim) for x in first] != [(x.dtype, x.ndim) for x in second]:
        types = (", ".join(str(x.type) for x in results) for results in (first, second))
        raise UserError(
            "the condition is known only at run time, so both branches must return the same dtypes "
            f"and ranks, but they return {' and '.join(types)}"
        )
    return list(zip(first, second, strict=True))


@dataclass(frozen=True)
class _VaryingExtent:
    """An extent of at least `min` that changes between iterations, and that all `axes` have."""

    axes: tuple[_Axis, ...]
    min: int


class _ExtentsChangedError(Exception):
    """A traced body showed that the carried values have the varying `extents`."""

    def __init__(self, extents: list[_VaryingExtent]) -> None:
        self.extents = extents


def loop(
    body: LoopBody,
    initial: Tensors,
    trip_count: Size | None,
    condition: Expr | None,
    max_stacked: int | None = None,
) -> tuple[Tensors, Tensors]:
    """Return `ops.loop(...)`, for carried values whose extents may change.

    The body is traced again until its varying extents are known.
    """
    varying: list[_VaryingExtent] = []
    while True:
        padding = _LoopPadding(initial, varying)
        try:
            padded_body = open_body_scope()(functools.partial(padding.run_body, body))
            finals, stacked = ops.loop(
                padded_body, padding.pad_initial(), trip_count, condition, max_stacked
            )
        except _ExtentsChangedError as error:
            varying = error.extents
        else:
            return padding.crop_values(finals), stacked


def _find_changed_block(value: Expr, next_value: Expr) -> tuple[Expr, Sequence[Size]]:
    """Return the part of `next_value` that is not a prefix equal to `value`, and its position."""
    origin, concat = [0] * value.ndim, match_op(next_value, Concat)
    if concat is None or next_value.args[0] is not value or len(next_value.args) < 2:
        return next_value, origin
    appended = ops.concat(next_value.args[1:], concat.axis)
    return appended, replace_item(origin, concat.axis, value.shape[concat.axis])


class _LoopPadding:
    """Carries the `initial` values padded along their `varying` extents, followed by those."""

    def __init__(self, initial: Tensors, varying: Sequence[_VaryingExtent]) -> None:
        self._initial, self._varying = initial, varying
        self._positions = {axis: k for k, extent in enumerate(varying) for axis in extent.axes}
        self._bounds = [min(map(self._compute_bound, extent.axes)) for extent in varying]

    def _compute_bound(self, axis: _Axis) -> int:
        index, shape = axis[0], self._initial[axis[0]].shape
        fixed = [n for k, n in enumerate(shape) if (index, k) not in self._positions]
        limit = get_max_dynamic_size(len(shape) - len(fixed), sizes.compute_product(fixed))
        return max(limit, sizes.get_max(shape[axis[1]]))

    def _get_shape(self, index: int, extents: Sequence[Size]) -> list[Size]:
        return [
            extents[self._positions[index, axis]] if (index, axis) in self._positions else extent
            for axis, extent in enumerate(self._initial[index].shape)
        ]

    def _get_extents(self, values: Tensors) -> list[Size]:
        return [values[index].shape[axis] for index, axis in (x.axes[0] for x in self._varying)]

    def pad_initial(self) -> Tensors:
        values = enumerate(self._initial)
        padded = [_pad_to_shape(x, self._get_shape(k, self._bounds)) for k, x in values]
        return [*padded, *map(ops.size_tensor, self._get_extents(self._initial))]

    def crop_values(self, carried: Tensors) -> Tensors:
        count = len(self._initial)
        extents = [
            ops.define_size(value, extent.min, bound, "the extent of a loop-carried value")
            for value, extent, bound in zip(
                carried[count:], self._varying, self._bounds, strict=True
            )
        ]
        return [_crop_to_shape(carried[k], self._get_shape(k, extents)) for k in range(count)]

    def run_body(
        self, body: LoopBody, index: Size, carried: Tensors
    ) -> tuple[Tensors, Tensors, Expr | None]:
        values = self.crop_values(carried)
        next_values, outputs, keep_going = body(index, tuple(values))
        if (varying := self._find_varying_extents(values, next_values)) != self._varying:
            raise _ExtentsChangedError(varying)
        padded = list(next_values)
        for k, x in enumerate(next_values):
            if any((k, axis) in self._positions for axis in range(x.ndim)):
                limits = carried[k].shape
                margins = [limit - n + 1 for n, limit in zip(x.shape, limits, strict=True)]
                message = f"a loop-carried value grows beyond the shape {limits}: {_GROWTH_FIX}"
                block, starts = _find_changed_block(values[k], x)
                padded[k] = ops.update_slice(
                    carried[k], ops.require(block, margins, message), starts
                )
        return [*padded, *map(ops.size_tensor, self._get_extents(next_values))], outputs, keep_going

    def _find_varying_extents(self, values: Tensors, next_values: Tensors) -> list[_VaryingExtent]:
        """Group the axes that change by their initial, current and next extents."""
        groups: dict[tuple[Size, Size, Size], list[_Axis]] = {}
        for index, (first, x, y) in enumerate(zip(self._initial, values, next_values, strict=True)):
            if (x.dtype, x.ndim) != (y.dtype, y.ndim):
                raise UserError(
                    f"loop-carried value {index} starts as {first.type} and becomes {y.type}, but "
                    "a loop that runs at run time must keep its dtype and rank"
                )
            for axis, extents in enumerate(zip(first.shape, x.shape, y.shape, strict=True)):
                if (index, axis) in self._positions or not sizes.are_equal(*extents[1:]):
                    groups.setdefault(extents, []).append((index, axis))
        varying = []
        for (_, extent, next_extent), axes in groups.items():
            lowest = sizes.get_min(extent)
            # Lowering the minimum gradually would trace a shrinking value many times.
            if sizes.get_min(next_extent) < lowest:
                lowest = min(max(sizes.get_min(next_extent), 0), 1)
            varying.append(_VaryingExtent(tuple(axes), lowest))
        return varying

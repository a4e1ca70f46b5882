"""Define sizes from data, check them at run time, and read or replace blocks at such offsets."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import tir
from loopwright_runtime import UserError
from relay_like.ir.expr import (
    ComputedSymbol,
    Expr,
    Op,
    TensorType,
    allocate_serial_number,
    check_operands,
    to_shape,
)
from relay_like.ops.elementwise import cast
from relay_like.ops.views import Slice, reshape
from tir import Size, sizes
from tir.ir.dtypes import INTEGERS
from tir.ir.layout import Shape
from tir.ir.sizes import Bindings, Symbol


def define_size(
    value: Expr, min: int, max: int, description: str, typical: int | None = None, fix: str = ""
) -> Size:
    """Return a new symbol whose value is the integer tensor `value`, which has one element.

    A run fails if the value is outside [`min`, `max`]. The error has `description` and `fix`.
    """
    check_operands("define_size", [value])
    if value.dtype not in INTEGERS or value.size != 1 or min > max:
        raise UserError(
            f"define_size: expected one integer and min <= max, got {value.type}, {min} and {max}"
        )
    if typical is None:
        typical = min + math.isqrt(max - min)
    scalar, number = cast(reshape(value, ()), "int64"), allocate_serial_number()
    name = f"?size{number:012}"
    return ComputedSymbol(name, min, max, typical, scalar, description, fix, number).size


def validate_size(symbol: Symbol, value: int, description: str, fix: str) -> int:
    """Return `value`, or raise a UserError if it is outside the range of `symbol`."""
    if not symbol.min <= value <= symbol.max:
        message = f"{description} is {value}, outside the range {symbol.min} to {symbol.max}"
        raise UserError(f"{message}: {fix}" if fix else message)
    return value


@dataclass(frozen=True)
class Require(Op):
    """Its operand, with `shape`. The run fails unless each size of `condition` is at least 1.

    `message` is a format string with one field for each of `values`.
    """

    name = "require"

    shape: Shape
    condition: Shape
    message: str = field(repr=False)
    values: Shape = field(repr=False)

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType(self.shape, args[0].dtype)


def check_condition_values(
    condition: Shape, message: str, values: Shape, bindings: Bindings
) -> None:
    """Raise a UserError with `message` and `values` if a size of `condition` is below 1."""
    if any(size < 1 for size in tir.substitute_sizes(condition, bindings)):
        raise UserError(message.format(*tir.substitute_sizes(values, bindings)))


def require(
    x: Expr, condition: Sequence[Size], message: str, shape: Sequence[Size] | None = None
) -> Expr:
    """Return `x`, after a run-time check that each size of `condition` is at least 1.

    With `shape`, also check that `x` has that shape, and return it with that type.
    """
    expected = x.shape if shape is None else to_shape(shape)
    if len(expected) != x.ndim:
        raise UserError(f"{message}: shapes {x.shape} and {expected} differ in rank")
    template, values = message.replace("{", "{{").replace("}", "}}"), x.shape + expected
    fields = ", ".join(["{}"] * x.ndim)
    differences = [a - b for a, b in zip(x.shape, expected, strict=True)]
    tests = [*to_shape(condition), *(1 + sign * n for n in differences for sign in (1, -1))]
    if shape is None:
        return _make_requirement(x, expected, tests, template, ())
    return _make_requirement(x, expected, tests, f"{template}: ({fields}) != ({fields})", values)


def _make_requirement(
    x: Expr, shape: Shape, condition: Sequence[Size], message: str, values: Shape
) -> Expr:
    """Return `x` with `shape`, and a check of each size of `condition` that may be below 1."""
    unproven = tuple(dict.fromkeys(size for size in condition if sizes.get_min(size) < 1))
    if unproven and sizes.is_static(unproven):
        raise UserError(message.format(*values))
    return Require(shape, unproven, message, values)(x) if unproven or shape != x.shape else x


def _require_block(x: Expr, starts: Shape, shape: Shape, checked: Expr, operator_name: str) -> Expr:
    """Return `checked`, after a check that the block of `shape` at `starts` lies inside `x`."""
    if not len(starts) == len(shape) == x.ndim:
        raise UserError(
            f"{operator_name}: starts={starts} and shape={shape} must have the rank of {x.shape}"
        )
    for axis, (start, count, extent) in enumerate(zip(starts, shape, x.shape, strict=True)):
        message = f"{{}} elements at index {{}} do not fit axis {axis}, which has size {{}}"
        condition = start + 1, extent - start - count + 1
        values = count, start, extent
        checked = _make_requirement(checked, checked.shape, condition, message, values)
    return checked


def dynamic_slice(x: Expr, starts: Sequence[Size], shape: Sequence[Size]) -> Expr:
    """Return the block of `x` with `shape` at `starts`. A block outside `x` is a run-time error."""
    offsets, extents = to_shape(starts), to_shape(shape)
    checked = _require_block(x, offsets, extents, x, "dynamic_slice")
    return Slice(offsets, (1,) * x.ndim, extents)(checked)


@dataclass(frozen=True)
class UpdateSlice(Op):
    """Its first operand, with the block at `starts` replaced by its second operand."""

    name = "update_slice"

    starts: Shape

    def infer_type(self, *args: TensorType) -> TensorType:
        x, update = args
        self.check_condition(x.dtype == update.dtype, f"{x} and {update} differ in dtype")
        return x

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        x, update = args

        def compute_element(*indices: tir.Expr) -> tir.Expr:
            if 0 in update.shape:
                return x[indices]
            offsets = tuple(i - start for i, start in zip(indices, self.starts, strict=True))
            tests = [(i >= 0) & (i < n) for i, n in zip(offsets, update.shape, strict=True)]
            is_inside = functools.reduce(operator.and_, tests, tir.const(True, "bool"))
            return tir.where(is_inside, update.padded(0)[offsets], x[indices])

        return tir.compute(self.name, result.shape, compute_element)


def update_slice(x: Expr, update: Expr, starts: Sequence[Size]) -> Expr:
    """Return `x` with the block at `starts` replaced by `update`, in place if `x` is then dead.

    A block outside `x` is a run-time error.
    """
    check_operands("update_slice", (x, update))
    offsets = to_shape(starts)
    return UpdateSlice(offsets)(x, _require_block(x, offsets, update.shape, update, "update_slice"))


@dataclass(frozen=True)
class Enlarge(Op):
    """A tensor of `shape` that starts with its operand, which must fit. The rest is undefined.

    It passes a tensor of varying extents through control flow, at the cost of its actual size.
    """

    name = "enlarge"
    is_foldable = False

    shape: Shape

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType(self.shape, args[0].dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        return tir.compute(self.name, result.shape, lambda *indices: args[0].padded(0)[indices])

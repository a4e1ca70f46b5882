"""Tensors, and stages, which are tensors computed from other tensors."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from loopwright_runtime import UserError
from tir.ir import dtypes, index, scalar, sizes
from tir.ir.dtypes import INDEX
from tir.ir.expr import Expr, Operand, iterate_nodes, make_node
from tir.ir.index import Index
from tir.ir.kinds import Op
from tir.ir.sizes import Size
from tir.ir.traversal import iterate_postorder

REDUCTIONS = (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An array. A kernel argument is a view, with `strides` in elements from its first element."""

    name: str
    shape: tuple[Size, ...]
    dtype: str
    strides: tuple[Size, ...]

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        return make_read(self, indices)

    def __iter__(self) -> NoReturn:
        raise UserError(
            f"{self!r} is a tensor, expected a sequence of tensors: wrap the tensor in a list"
        )

    @property
    def size(self) -> Size:
        return sizes.compute_product(self.shape)

    @property
    def span(self) -> int:
        """The largest number of elements from the lowest address to the highest, inclusive."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sizes.get_max(sum((n - 1) * abs(s) for n, s in pairs)) if self.size else 0

    def check_array(self, value: ArrayLike) -> np.ndarray:
        """Return `value` as an array, or raise UserError if its shape or dtype differs."""
        array = np.asarray(value)
        if array.shape != self.shape or array.dtype != self.dtype:
            raise UserError(
                f"the array for {self.name} is {array.dtype}{list(array.shape)}, "
                f"expected {self.dtype}{list(self.shape)}"
            )
        return array

    def padded(self, fill: float = 0) -> PaddedTensor:
        """Return a view of this tensor whose out-of-bounds reads return `fill`."""
        return PaddedTensor(self, scalar.const(fill, self.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class Placeholder(Tensor):
    """A kernel input.

    A `constant` input is known at packing time, and a `finite` input has no NaN or infinity.
    """

    constant: bool = False
    finite: bool = False


@dataclass(frozen=True, eq=False)
class Update:
    """The ordered stores `for axes: if where: stage[indices] = value`."""

    axes: tuple[Expr, ...]
    indices: tuple[Expr, ...]
    value: Expr
    where: Expr

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.where, *self.indices, self.value)

    def map_expressions(self, transform: Callable[[Expr], Expr]) -> Update:
        """Return this update with `transform` applied to its indices, value and condition."""
        indices = tuple(map(transform, self.indices))
        return Update(self.axes, indices, transform(self.value), transform(self.where))


@dataclass(frozen=True, eq=False, repr=False)
class Stage(Tensor):
    """A computed tensor: `stage[axes] = body` for every element, followed by `updates` in order."""

    axes: tuple[Expr, ...]
    body: Expr
    updates: tuple[Update, ...] = ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.body, *(expr for update in self.updates for expr in update.expressions))

    def strided(self, strides: Sequence[Size]) -> Stage:
        """Return this stage as an output that is written through a view with `strides`."""
        return self.copy_with_updates(
            self.updates, strides=_normalize_strides(self.name, self.shape, strides)
        )

    def update(
        self,
        axes: Sequence[Expr],
        indices: Sequence[Index],
        value: Operand,
        where: Expr | None = None,
    ) -> Stage:
        """Return a stage that then stores `value` at `indices`, iterating over `axes` in order.

        The store is skipped in iterations where `where` is false. A read of this stage inside the
        update returns its contents at that iteration.
        """
        target = self[indices]
        stored = value if isinstance(value, Expr) else scalar.const(value, self.dtype)
        if stored.dtype != self.dtype:
            raise UserError(
                f"an update of {self!r} stores a value of dtype {stored.dtype}: use tir.cast"
            )
        if any(axis.extent == 0 for axis in _check_axes(axes)) or not self.size:
            return self
        condition = scalar.TRUE if where is None else where
        update = Update(tuple(axes), target.args, stored, condition)
        if any(expr.op is Op.REDUCE for expr in iterate_nodes(update.expressions)):
            raise UserError(
                f"an update of {self.name} contains a reduction: move the reduction to a separate "
                "stage"
            )
        for access in (target, stored):
            _check_reads(self.name, scalar.where(condition, access, 0), axes)
        return self.copy_with_updates((*self.updates, update))

    def copy_with_updates(self, updates: tuple[Update, ...], **changes: Any) -> Stage:
        """Return a copy of this stage with `updates`, and with the field values in `changes`.

        Reads of this stage in `updates` are redirected to the copy.
        """
        successor = replace(self, **changes)

        def redirect_read(expr: Expr) -> Expr:
            if not is_read_of(expr, self):
                return expr
            return make_read(successor, expr.args, get_pad_value(expr))

        redirected = tuple(
            update.map_expressions(lambda expr: scalar.rewrite_expression(expr, redirect_read))
            for update in updates
        )
        object.__setattr__(successor, "updates", redirected)  # its updates read the stage itself
        return successor

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the updates as state, since they refer back to the stage."""
        fields = self.name, self.shape, self.dtype, self.strides, self.axes, self.body
        return Stage, fields, {"updates": self.updates}


@dataclass(frozen=True, eq=False)
class PaddedTensor:
    """A view of `tensor` whose out-of-bounds reads return `pad_value`."""

    tensor: Tensor
    pad_value: Expr

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        return make_read(self.tensor, indices, self.pad_value)


def make_read(
    tensor: Tensor, indices: Index | Sequence[Index], pad_value: Expr | None = None
) -> Expr:
    """Return a READ of `tensor` at `indices`. Out of bounds, it evaluates to `pad_value` if set."""
    args = tuple(map(index.to_index, indices if isinstance(indices, Sequence) else (indices,)))
    if len(args) != len(tensor.shape):
        raise UserError(f"{tensor!r} takes {len(tensor.shape)} indices, got {len(args)}")
    if tensor.size == 0:
        return scalar.const(0, tensor.dtype) if pad_value is None else pad_value
    if pad_value is not None and make_bounds_check(args, tensor.shape) is scalar.TRUE:
        pad_value = None
    return make_node(Op.READ, args, tensor.dtype, (tensor, pad_value))


def get_tensor(read: Expr) -> Tensor:
    """Return the tensor that the READ node `read` accesses."""
    tensor: Tensor = read.get_payload(Op.READ)[0]
    return tensor


def get_pad_value(read: Expr) -> Expr | None:
    """Return the out-of-bounds value of the READ node `read`, or None if it is not padded."""
    pad_value: Expr | None = read.get_payload(Op.READ)[1]
    return pad_value


def is_read_of(expr: Expr, tensor: Tensor) -> bool:
    """Return whether `expr` is a READ of `tensor`."""
    return expr.op is Op.READ and get_tensor(expr) is tensor


def make_bounds_check(indices: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    """Return the condition that `indices` lie inside `shape`."""
    conditions = []
    for coordinate, size in zip(indices, shape, strict=True):
        if not index.is_within(coordinate, size):
            conditions.append((coordinate >= 0) & (coordinate < size))
        if coordinate.is_symbolic and index.may_divide_by_zero(coordinate):
            conditions.append(index.less(0, size))
    return scalar.make_conjunction(conditions)


def find_reads(expressions: Iterable[Expr]) -> Iterator[Expr]:
    """Yield each distinct READ node in `expressions`."""
    return (expr for expr in iterate_nodes(expressions) if expr.op is Op.READ)


def find_reduction(body: Expr) -> Expr | None:
    """Return the REDUCE node in the stage body `body`, or None."""
    return next((expr for expr in iterate_nodes([body]) if expr.op is Op.REDUCE), None)


def placeholder(
    name: str,
    shape: Sequence[Size],
    dtype: str = "float32",
    strides: Sequence[Size] | None = None,
    constant: bool = False,
    finite: bool = False,
) -> Placeholder:
    """Declare a kernel input. `strides` are in elements, and default to row-major."""
    extents = _normalize_shape(name, shape)
    layout = _normalize_strides(name, extents, strides)
    return Placeholder(name, extents, dtypes.check_dtype(dtype), layout, constant, finite)


def axis(name: str, extent: Size) -> Expr:
    """Return a reduction or update axis. Axes with equal `name` and `extent` are identical."""
    (size,) = _normalize_shape(name, [extent])
    return make_node(Op.AXIS, (), INDEX, (name, size), 0, max(sizes.get_max(size), 1) - 1)


def get_reduction_identity(kind: str, dtype: str) -> Expr:
    """Return the identity element of the reduction `kind` in `dtype`."""
    min_value, max_value = dtypes.get_limits(dtype)
    all_ones = -1 if dtype in dtypes.SIGNED else max_value
    identities = {
        Op.ADD: 0,
        Op.MUL: 1,
        Op.MAX: min_value,
        Op.MIN: max_value,
        Op.AND: all_ones,
        Op.OR: 0,
    }
    return scalar.const(identities[Op(kind)], dtype)


def reduce(kind: str, value: Expr, *axes: Expr) -> Expr:
    """Reduce `value` over `axes` with the operation `kind`. The schedule determines the order."""
    if not isinstance(value, Expr):
        raise UserError(
            f"cannot reduce value={value!r}, which has no dtype: use tir.const(value, dtype)"
        )
    if kind not in REDUCTIONS or value.dtype not in scalar.OPS[kind].operand_dtypes:
        raise UserError(
            f"cannot reduce dtype {value.dtype} with kind={kind!r}: "
            f"the kinds are {', '.join(REDUCTIONS)}"
        )
    if any(axis.extent == 0 for axis in _check_axes(axes)):
        return get_reduction_identity(kind, value.dtype)
    if value.dtype == dtypes.BFLOAT16 or (value.dtype == "float16" and kind in (Op.ADD, Op.MUL)):
        # A 16-bit accumulator would lose too much precision.
        factors = value.args if value.op is Op.MUL else (value,)
        widened = [scalar.cast(factor, "float32") for factor in factors]
        return scalar.cast(
            reduce(kind, math.prod(widened[1:], start=widened[0]), *axes), value.dtype
        )
    return make_node(Op.REDUCE, (value, *axes), value.dtype, Op(kind)) if axes else value


def compute(name: str, shape: Sequence[Size], define: Callable[..., Expr]) -> Stage:
    """Define a stage whose element (i, j, ...) is `define(i, j, ...)`.

    The body may contain one reduction. The axes are named after the parameters of `define`.
    """
    extents = _normalize_shape(name, shape)
    signature = inspect.signature(define, annotation_format=Format.FORWARDREF)
    try:
        signature.bind(*extents)
    except TypeError:
        raise UserError(
            f"{name} has {len(extents)} axes, but its definition takes {signature}"
        ) from None
    names = [p.name for p in signature.parameters.values() if _is_axis(p)]
    return define_stage(name, extents, names, lambda indices: define(*indices))


def _is_axis(parameter: inspect.Parameter) -> bool:
    return (
        parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
    )


def define_stage(
    name: str,
    shape: Sequence[Size],
    axis_names: Sequence[str],
    define: Callable[[tuple[Expr, ...]], Expr],
) -> Stage:
    """Define a stage like `compute`, for any rank: `define` takes a tuple of indices.

    Axes beyond `axis_names` are named by their dimension: i2, i3 and so on.
    """
    if len(axis_names) > len(shape):
        raise UserError(f"{name} has {len(shape)} axes, but {len(axis_names)} axis names")
    names = [*axis_names, *(f"i{dimension}" for dimension in range(len(axis_names), len(shape)))]
    if len(set(names)) < len(names):
        raise UserError(f"{name} has duplicate axis names {names}: use unique names")
    shape = tuple(map(sizes.to_size, shape))
    axes = tuple(map(index.make_variable, names, shape, strict=True))
    body = define(axes)
    if not isinstance(body, Expr) or body.dtype == INDEX:
        raise UserError(
            f"the body of {name} is {body!r}, which has no dtype: use tir.const or tir.cast"
        )
    if sum(expr.op is Op.REDUCE for expr in iterate_nodes([body])) > 1:
        raise UserError(f"{name} contains multiple reductions: define one stage per reduction")
    if 0 not in shape:
        _check_reads(name, body, axes)
    return Stage(name, shape, body.dtype, index.compute_dense_strides(shape), axes, body)


def sort_topologically(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Return `outputs` and every tensor that they depend on, producers first."""
    return list(iterate_postorder(outputs, _list_producers))


def _list_producers(tensor: Tensor) -> list[Tensor]:
    return (
        [get_tensor(expr) for expr in find_reads(tensor.expressions)]
        if isinstance(tensor, Stage)
        else []
    )


def _normalize_shape(name: str, shape: Sequence[Size]) -> tuple[Size, ...]:
    if dtypes.is_number(shape) or sizes.is_size(shape):
        raise UserError(f"{name} has shape {shape}: write a tuple, such as ({shape},)")
    if not all(sizes.is_size(size) and sizes.get_min(size) >= 0 for size in shape):
        raise UserError(f"{name} has shape {list(shape)}: expected non-negative integers or Dims")
    return tuple(map(sizes.to_size, shape))


def _normalize_strides(
    name: str, shape: Sequence[Size], strides: Sequence[Size] | None
) -> tuple[Size, ...]:
    if strides is not None and len(strides) != len(shape):
        raise UserError(f"{name} has {len(shape)} axes but {len(strides)} strides")
    return (
        index.compute_dense_strides(shape)
        if strides is None
        else tuple(map(sizes.to_size, strides))
    )


def _check_axes(axes: Sequence[Expr]) -> Sequence[Expr]:
    if any(not isinstance(axis, Expr) or axis.op is not Op.AXIS for axis in axes):
        raise UserError(f"cannot reduce or update over {list(axes)}: create axes with tir.axis")
    if len(set(axes)) < len(axes):
        raise UserError(f"axes={list(axes)} has a duplicate axis: make the axis names unique")
    return axes


def _check_reads(name: str, body: Expr, axes: Sequence[Expr]) -> None:
    """Raise UserError if `body` uses a variable outside `axes`, or can read out of bounds."""
    if unbound := body.free_variables - set(axes):
        names = ", ".join(sorted(map(repr, unbound)))
        raise UserError(f"{name} uses {names}, which is neither its own axis nor a reduction axis")
    unproven_reads = [
        expr
        for expr in find_reads([body])
        if get_pad_value(expr) is None
        and make_bounds_check(expr.args, get_tensor(expr).shape) is not scalar.TRUE
    ]
    if not unproven_reads:
        return
    reduction = find_reduction(body)
    loops = (*axes, *(reduction.args[1:] if reduction is not None else ()))
    # Counterexamples are searched at the typical sizes, where an empty loop reads nothing.
    if all(sizes.get_typical(loop.extent) for loop in loops):
        from tir.ir.polyhedral import find_out_of_bounds_read  # islpy is slow to import

        for expr in unproven_reads:
            in_bounds = make_bounds_check(expr.args, get_tensor(expr).shape)
            if counterexample := find_out_of_bounds_read(body, expr, in_bounds):
                raise UserError(
                    f"{name} reads {expr} outside {get_tensor(expr)!r} at {counterexample}: "
                    "guard the read with tir.where, or read from .padded(fill)"
                )

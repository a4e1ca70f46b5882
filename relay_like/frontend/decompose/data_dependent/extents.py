"""Convert the elements of run-time tensors to sizes, and check those sizes at run time."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.data_dependent.scope import (
    find_defined_size,
    get_max_dynamic_size,
    memoize_size,
)
from relay_like.frontend.decompose.size_folding import (
    depends_only_on_shapes,
    fold_shape_arithmetic,
    is_shape_tensor,
)
from relay_like.frontend.decompose.values import Static, get_sizes
from relay_like.interpreter import evaluate_call
from relay_like.ir import ShapeMismatchError
from relay_like.ir.expr import Array, Call, ComputedSymbol, Constant, Expr, list_nodes
from relay_like.ops.axes import broadcast_index, normalize_axis, replace_item
from relay_like.ops.control.run_time_sizes import Require
from relay_like.ops.elementwise import Cast, Pointwise, Where
from relay_like.ops.generators import SizeTensor
from relay_like.ops.movement import Concat
from relay_like.ops.reductions import Reduce
from relay_like.ops.views import View
from relay_like.patterns import fold_if_constant, is_function, make_slice, match_op
from tir import Size, sizes

MAX_EXTENT_COMPLEXITY = 2  # In symbols, and in minima and maxima.
MAX_TRACED_DEPTH = 10  # Of the operators through which an element is traced.

# An element of a shape argument: a size, or an int64 scalar that only a run computes.
type Element = Size | Expr


def is_data_dependent(*extents: Size) -> bool:
    return any(isinstance(symbol, ComputedSymbol) for symbol in sizes.find_symbols(extents))


def split_elements(value: Static, description: str) -> list[Element]:
    """Return the elements of `value`, as sizes where they depend only on shapes."""
    if not isinstance(value, Expr) or value.is_constant:
        return [*get_sizes(value, description)]
    integers = ops.cast(value, "int64")
    if (folded := fold_shape_arithmetic(integers)) is not None:
        return [sizes.to_size(size) for size in folded.flat]
    return list(map(fold_element, split_scalars(integers, description)))


def split_scalars(x: Expr, description: str) -> list[Expr]:
    """Return the elements of `x`, each of which is a constant if it depends only on constants."""
    if not is_shape_tensor(x):
        raise UserError(f"{description} has shape {x.shape}, expected a short vector")
    return [_trace_element(x, index) for index in np.ndindex(x.static_shape)]


def get_known_sizes(elements: Iterable[Element]) -> list[Size] | None:
    """Return `elements` if all are sizes, or else None."""
    items = list(elements)
    known = [item for item in items if not isinstance(item, Expr)]
    return known if len(known) == len(items) else None


def get_sole_element(value: Static, description: str) -> Element:
    elements = split_elements(value, description)
    if len(elements) != 1:
        raise UserError(f"{description} must be a scalar, but has {len(elements)} elements")
    return elements[0]


def fold_element(element: Element) -> Element:
    """Return `element` as a size if it depends only on shapes or is already defined as one."""
    if not isinstance(element, Expr):
        return element
    folded = fold_shape_arithmetic(element)
    size = find_defined_size(element) if folded is None else sizes.to_size(folded.item())
    return element if size is None else size


def to_scalar(element: Element) -> Expr:
    return element if isinstance(element, Expr) else ops.size_tensor(element)


def _trace_element(x: Expr, index: Sequence[Any], depth: int = 0) -> Expr:
    """Return the scalar `x[index]`, computed from only the elements that it depends on."""
    op = x.op if isinstance(x, Call) and not x.is_constant else None
    is_traceable = depth < MAX_TRACED_DEPTH and all(map(is_shape_tensor, x.args))
    if isinstance(op, SizeTensor):
        return ops.size_tensor(op.values[index[0] if index else 0], x.dtype)
    if is_traceable and isinstance(op, View):
        source_index: Any = op.compute_source_index(index, x.args[0].shape)
        if sizes.is_static(source_index):
            return _trace_element(x.args[0], source_index, depth + 1)
    if is_traceable and isinstance(op, Concat):
        position = index[op.axis]
        for part in x.args:
            if position < part.shape[op.axis]:
                return _trace_element(part, replace_item(index, op.axis, position), depth + 1)
            position -= part.shape[op.axis]
    if is_traceable and isinstance(op, Pointwise):
        operands = [_trace_element(a, broadcast_index(index, a.shape), depth + 1) for a in x.args]
        condition = fold_shape_arithmetic(operands[0]) if isinstance(op, Where) else None
        if condition is not None and isinstance(condition.item(), int):
            return operands[1 if condition.item() else 2]
        scalar: Expr = op(*operands)
    else:
        scalar = ops.reshape(ops.strided_slice(x, index, [k + 1 for k in index]), ())
    size = find_defined_size(scalar)
    return fold_if_constant(scalar) if size is None else ops.size_tensor(size)


def _find_upper_bound(x: Expr, depth: int = 0) -> float:
    """Return an upper bound of the elements of `x` that its operators imply, or infinity."""
    if x.dtype == "bool":
        return 1
    if (folded := fold_shape_arithmetic(x) if is_shape_tensor(x) else None) is not None:
        return max(map(sizes.get_max, folded.flat), default=0)
    reduction = match_op(x, Reduce)
    combine = "min" if is_function(x, "min") else "max" if is_function(x, "max") else None
    is_copy = match_op(x, View) or match_op(x, Concat) or match_op(x, Cast)
    if depth == MAX_TRACED_DEPTH or not (combine or is_copy or reduction):
        return math.inf
    bound = (min if combine == "min" else max)(_find_upper_bound(a, depth + 1) for a in x.args)
    if reduction is None or reduction.combine in ("min", "max"):
        return bound
    term_count = sizes.compute_product(x.args[0].shape[axis] for axis in reduction.axes)
    return max(bound, 0) * sizes.get_max(term_count) if reduction.combine == "add" else math.inf


def define_bounded_size(
    element: Element, description: str, bound: Size, typical: int | None = None
) -> Size:
    """Return `element` as a size. A valid run has it from 0 to `bound`.

    By default, its typical value is half that of `bound`.
    """
    element = fold_element(element)
    if not isinstance(element, Expr):
        return element
    scalar, highest = element, sizes.get_max(bound)
    expected = sizes.ceildiv(sizes.get_typical(bound), 2) if typical is None else typical
    return memoize_size(scalar, lambda: ops.define_size(scalar, 0, highest, description, expected))


def define_unbounded_size(element: Element, description: str, limit: int | None = None) -> Size:
    """Return `element` as a size, up to its implied bound, or else `limit` or max_dynamic_size."""
    element = fold_element(element)
    if not isinstance(element, Expr):
        return element
    if (bound := _find_upper_bound(element)) <= sizes.MAX_DIMENSION:
        return define_bounded_size(element, description, max(int(bound), 0))
    scalar, highest = element, limit or get_max_dynamic_size()
    fix = "a size above that range needs a larger max_dynamic_size"

    def define() -> Size:
        typical = _evaluate_at_typical_sizes(scalar)
        clamped = None if typical is None else min(max(typical, 0), highest)
        return ops.define_size(scalar, 0, highest, description, clamped, fix)

    return memoize_size(scalar, define)


def _evaluate_at_typical_sizes(scalar: Expr) -> int | None:
    """Return the typical value of `scalar` if it depends only on shapes, as a scaled size does."""
    if not depends_only_on_shapes(scalar):
        return None
    values: dict[Expr, Array] = {}
    for node in list_nodes([scalar]):
        if isinstance(node, Constant):
            values[node] = node.value
        elif isinstance(node, Call) and not node.op.bodies and not isinstance(node.op, Require):
            bindings = {symbol: symbol.typical for symbol in node.symbols}
            values[node] = evaluate_call(node, [values[arg] for arg in node.args], bindings)
        else:
            return None
    return int(values[scalar])


def define_shape(
    elements: Sequence[Element], description: str, other_elements: Size = 1
) -> list[Size]:
    """Return `elements` as the extents of a tensor with `other_elements` along its other axes."""
    known = [sizes.get_max(x) or 1 for x in elements if not isinstance(x, Expr)]
    limit = get_max_dynamic_size(len(elements) - len(known), math.prod(known) * other_elements)
    return [
        define_unbounded_size(element, f"element {index} of {description}", limit)
        for index, element in enumerate(elements)
    ]


def resolve_sizes(value: Static, description: str, other_elements: Size = 1) -> list[Size]:
    """Return the elements of `value`, which may depend on data. See `define_shape`."""
    return define_shape(split_elements(value, description), description, other_elements)


def resolve_size(value: Static, description: str) -> Size:
    """Return the only element of `value`, which may depend on data."""
    return define_unbounded_size(get_sole_element(value, description), description)


def name_extent(x: Expr, axis: int) -> Expr:
    """Return `x` with one new symbol for its extent along `axis`, if that depends on data."""
    extent = x.shape[axis]
    if not is_data_dependent(extent) or sizes.split_linear_size(extent):
        return x
    value, (lowest, highest) = ops.size_tensor(extent), sizes.get_bounds(extent)
    description, typical = "the extent of a tensor", sizes.get_typical(extent)
    symbol = memoize_size(
        value, lambda: ops.define_size(value, lowest, highest, description, typical)
    )
    return make_slice(x, axis, 0, 1, symbol)


def simplify_extents(x: Expr) -> Expr:
    """Apply `name_extent` where an extent of `x` has many symbols, minima or maxima.

    Each kernel takes all the symbols of its extents, and proofs about nested extrema often fail.
    """
    for axis, extent in enumerate(x.shape):
        if max(len(sizes.find_symbols([extent])), _count_extrema(extent)) > MAX_EXTENT_COMPLEXITY:
            x = name_extent(x, axis)
    return x


def _count_extrema(size: Size) -> int:
    atoms = (atom for monomial, _ in sizes.get_terms(size) for atom in monomial)
    return sum(
        (atom.kind != "floordiv") + _count_extrema(atom.left) + _count_extrema(atom.right)
        for atom in atoms
        if isinstance(atom, sizes.Operation)
    )


def require_extent(x: Expr, axis: int, extent: Size, message: str) -> Expr:
    """Return `x` with `extent` along `axis`, which each run checks unless it is proven."""
    return ops.require(x, (), message, replace_item(x.shape, axis, extent))


def limit_to_extent(x: Expr, count: Element, axis: int, description: str) -> tuple[Expr, Size]:
    """Return `x`, and `count` as a size. Runs check a data-dependent one against `axis`."""
    extent = x.shape[normalize_axis(axis, x.ndim)]
    size = define_bounded_size(count, description, extent)
    if not is_data_dependent(size, extent) or sizes.is_at_most(size, extent):
        return x, size
    message = f"{description} must not exceed the size of axis {axis}"
    return ops.require(x, [extent - size + 1], message), sizes.minimum(size, extent)


def call_with_equal_extents[Result](
    convert: Callable[..., Result], arguments: Iterable[Any], description: str
) -> Result:
    """Return `convert(*arguments)`, with run-time checks of the extents that it needs equal.

    That applies to data-dependent extents. `description` names the operator in a check's message.
    """
    operands, replaced = list(arguments), set[Size]()
    while True:
        try:
            return convert(*operands)
        except ShapeMismatchError as error:
            extents = {n for x in _list_tensors(operands) for n in x.shape} - replaced
            for old, new in itertools.permutations((error.right, error.left)):
                if old in extents and is_data_dependent(old):
                    message = f"{description} needs operands of matching shapes"
                    operands = _replace_extent(operands, old, new, message)
                    replaced.add(old)
                    break
            else:
                raise


def _list_tensors(value: object) -> list[Expr]:
    if isinstance(value, list | tuple):
        return [x for item in value for x in _list_tensors(item)]
    return [value] if isinstance(value, Expr) else []


def _replace_extent(value: Any, old: Size, new: Size, message: str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_replace_extent(item, old, new, message) for item in value)
    if not isinstance(value, Expr):
        return value
    return ops.require(value, (), message, [new if n == old else n for n in value.shape])

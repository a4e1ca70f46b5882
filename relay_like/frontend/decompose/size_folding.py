"""Folding of shape arithmetic that passes through floats, such as `int(floor(n * 0.6))`.

The float arithmetic is evaluated for every value of the size that it depends on, so rounding is
exact. The results then define a size of the form `(a * n + b) // c`, if there is one.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from relay_like import ops
from relay_like.interpreter import fold, fold_sizes
from relay_like.ir.expr import (
    Array,
    Call,
    Expr,
    Var,
    const,
    list_nodes,
    replace_args,
    substitute_nodes,
)
from relay_like.ops.elementwise import Elementwise, Pointwise
from relay_like.ops.generators import SizeTensor
from relay_like.ops.movement import Concat, Take
from relay_like.ops.views import View
from tir import Size, sizes
from tir.ir.dtypes import FLOATS

MAX_SHAPE_TENSOR_SIZE = 64
MAX_NODE_COUNT = 64  # Importers fold after each operator, so longer computations depend on data.
MAX_SAMPLE_COUNT = 2**24 + 1  # float32 cannot represent all larger sizes.


@dataclass(frozen=True, eq=False)
class _SampledFunction:
    """A scalar's `values` for each integer from the minimum of `size` to its maximum."""

    size: Size
    values: Array


def is_shape_tensor(x: Expr) -> bool:
    """Return whether `x` is small enough to be an operand of shape arithmetic."""
    return isinstance(x.size, int) and x.size <= MAX_SHAPE_TENSOR_SIZE


def depends_only_on_shapes(x: Expr) -> bool:
    """Return whether `x` is a short computation on shape tensors that reads no input data."""
    nodes = [x]
    for node in nodes:
        if isinstance(node, Var) or not is_shape_tensor(node) or len(nodes) > MAX_NODE_COUNT:
            return False
        nodes += [arg for arg in dict.fromkeys(node.args) if arg not in nodes]
    return True


def fold_shape_arithmetic(x: Expr) -> Array | None:
    """Return `x` as an array of sizes, or None if it is a float or depends on data."""
    folded = fold_sizes(x)
    if folded is not None or not depends_only_on_shapes(x):
        return folded
    functions: dict[Expr, Array] = {}
    integers: dict[Expr, Expr] = {}
    for node in list_nodes([x]):
        is_float = node.dtype in FLOATS
        if not is_float and not any(arg in functions for arg in node.args):
            continue
        if (sampled := _sample_node(node, functions, integers)) is None:
            return None
        if is_float:
            functions[node] = sampled
            continue
        fitted = [size for element in sampled.flat if (size := _fit_size(element)) is not None]
        if len(fitted) < sampled.size:
            return None
        integers[node] = ops.reshape(ops.size_tensor(fitted, node.dtype), node.shape)
    return fold_sizes(*substitute_nodes([x], integers)) if integers else None


def _sample_node(
    node: Expr, functions: dict[Expr, Array], integers: dict[Expr, Expr]
) -> Array | None:
    """Return a `_SampledFunction` per element of `node`, or None if any cannot be sampled.

    `functions` contains the results for the preceding float nodes, and `integers` contains the size
    tensors that replace their integer consumers.
    """
    if (value := fold(node)) is not None:
        return _pack_elements([_SampledFunction(0, np.array([x])) for x in value.flat], node)
    if not isinstance(node, Call):
        return None
    if isinstance(node.op, SizeTensor):
        return _sample_sizes(node.op.values, node)
    if isinstance(node.op, View | Concat | Take):
        return _move_elements(node, functions)
    if not isinstance(node.op, Pointwise):
        return None
    operands = []
    for arg in node.args:
        operand = functions[arg] if arg in functions else _sample_integers(arg, integers)
        if operand is None:
            return None
        operands.append(np.broadcast_to(operand, node.static_shape).flat)
    elements = [_apply_operator(node.op, scalars) for scalars in zip(*operands, strict=True)]
    return None if None in elements else _pack_elements(elements, node)


def _pack_elements(elements: Sequence[object], node: Expr) -> Array:
    return np.array(elements, object).reshape(node.static_shape)


def _sample_size(size: Size, dtype: str) -> _SampledFunction | None:
    lowest, highest = sizes.get_min(size), sizes.get_max(size)
    if highest - lowest >= MAX_SAMPLE_COUNT:
        return None
    return _SampledFunction(size, np.arange(lowest, highest + 1).astype(dtype))


def _sample_integers(x: Expr, integers: dict[Expr, Expr]) -> Array | None:
    folded = fold_sizes(*substitute_nodes([x], integers))
    return None if folded is None else _sample_sizes(folded.flat, x)


def _sample_sizes(values: Iterable[Size], node: Expr) -> Array | None:
    elements = [_sample_size(size, node.dtype) for size in values]
    return None if None in elements else _pack_elements(elements, node)


def _move_elements(call: Call, functions: dict[Expr, Array]) -> Array | None:
    """Apply the data movement `call` to its operands' functions, by folding it on their indices."""
    elements: list[object] = []
    args = list(call.args)
    for index, arg in enumerate(args):
        if arg in functions:
            args[index] = const(
                len(elements) + np.arange(functions[arg].size).reshape(arg.static_shape)
            )
            elements.extend(functions[arg].flat)
    indices = fold(replace_args(call, args))
    return None if indices is None else _pack_elements([elements[k] for k in indices.flat], call)


def _apply_operator(op: Pointwise, operands: Sequence[_SampledFunction]) -> _SampledFunction | None:
    symbolic = {operand.size for operand in operands if not isinstance(operand.size, int)}
    if len(symbolic) > 1:
        return _combine_sizes(op, operands)
    values = fold(op(*(const(operand.values) for operand in operands)))
    assert values is not None
    if (values == values[0]).all():
        return _SampledFunction(0, values[:1])
    result = _SampledFunction(symbolic.pop(), values)
    if values.dtype.name in FLOATS and _fit_size(result) is None:
        # A periodic result, such as the padding 2 * ceil(n / 2) - n, becomes a size of its own.
        return _combine_sizes(op, operands) or result
    return result


def _combine_sizes(op: Pointwise, operands: Sequence[_SampledFunction]) -> _SampledFunction | None:
    """Convert `operands` to sizes and apply `op`, if all values are exact integers."""
    exact = [
        size
        for operand in operands
        if (size := _fit_size(operand)) is not None and sizes.get_max(abs(size)) < MAX_SAMPLE_COUNT
    ]
    if not isinstance(op, Elementwise) or len(exact) != 2:
        return None
    left, right = exact
    results = {
        "add": left + right,
        "sub": left - right,
        "mul": left * right,
        "div": sizes.divide_exactly(left, right),
        "rem": left % right if sizes.get_min(left) >= 0 < sizes.get_min(right) else None,
        "min": sizes.minimum(left, right),
        "max": sizes.maximum(left, right),
    }
    result = results.get(op.function)
    return None if result is None else _sample_size(result, operands[0].values.dtype.name)


def _fit_size(function: _SampledFunction) -> Size | None:
    """Return the size `(a * n + b) // c` with the smallest `c` that equals `function` of `n`."""
    values = function.values.astype(np.int64)
    if (values != function.values).any():
        return None
    if (values == values[0]).all():
        return int(values[0])
    if function.values.dtype == bool:
        return None
    sign = 1 if values[-1] >= values[0] else -1
    arguments = sign * (sizes.get_min(function.size) + np.arange(len(values)))
    low, high = Fraction(0), Fraction(int(np.ptp(values)) + 1)
    while low < high:
        slope = _find_simplest_fraction(low, high)
        residuals = values * slope.denominator - arguments * slope.numerator
        above, below = int(residuals.argmax()), int(residuals.argmin())
        min_offset = int(residuals[above])
        max_offset = int(residuals[below]) + slope.denominator - 1
        if min_offset <= max_offset:
            offset = min(max(min_offset, 0), max_offset)
            return (function.size * (sign * slope.numerator) + offset) // slope.denominator
        # The two extreme samples exclude this slope, and all on one side of it.
        distance = int(arguments[above] - arguments[below])
        bound = Fraction(int(values[above] - values[below]) - 1, distance)
        low, high = (bound, high) if distance > 0 else (low, bound)
    return None


def _find_simplest_fraction(low: Fraction, high: Fraction) -> Fraction:
    """Return the fraction with the smallest denominator strictly between `low` and `high`."""
    whole = math.floor(low)
    if whole + 1 < high:
        return Fraction(whole + 1)
    inverse_low = 1 / (high - whole)
    inverse_high = inverse_low + 2 if low == whole else 1 / (low - whole)
    return whole + 1 / _find_simplest_fraction(inverse_low, inverse_high)

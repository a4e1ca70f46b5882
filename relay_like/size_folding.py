"""Evaluate integer and boolean operators on object arrays of sizes. A boolean is 0 or 1."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from relay_like.ir.expr import Array, Call
from relay_like.ops.elementwise import Cast, Elementwise, Where
from relay_like.ops.generators import SizeTensor
from relay_like.ops.reductions import Cumsum, Reduce
from tir import Size, sizes


def _is_positive(value: Size) -> Size:
    return sizes.minimum(sizes.maximum(value, 0), 1)


def _is_nonzero(value: Size) -> Size:
    return _is_positive(value) + _is_positive(-value)


def _get_sign(value: Size) -> Size:
    """Return -1 where `value` is negative, and 1 elsewhere."""
    return 1 - 2 * _is_positive(-value)


def _divide_truncating(a: Size, b: Size) -> Size:
    return _get_sign(a) * _get_sign(b) * (abs(a) // abs(b)) if b else 0


def _compute_floored_remainder(a: Size, b: Size) -> Size:
    return _get_sign(b) * (_get_sign(b) * a % abs(b)) if b else 0


_INTEGER_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": operator.abs,
    "div": _divide_truncating,
    "rem": lambda a, b: a - _divide_truncating(a, b) * b if b else 0,
    "mod": _compute_floored_remainder,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "eq": lambda a, b: 1 - _is_nonzero(a - b),
    "ne": lambda a, b: _is_nonzero(a - b),
    "lt": lambda a, b: _is_positive(b - a),
    "le": lambda a, b: 1 - _is_positive(a - b),
}
_BOOLEAN_FUNCTIONS: dict[str, Callable[..., Size]] = {
    **_INTEGER_FUNCTIONS,
    "and": sizes.minimum,
    "or": sizes.maximum,
    "xor": _INTEGER_FUNCTIONS["ne"],
    "not": lambda a: 1 - a,
}


def evaluate_size_arithmetic(call: Call, operands: Sequence[Array]) -> Array | None:
    """Evaluate `call` on the object arrays `operands`. Return None for an unsupported operator."""
    functions = _BOOLEAN_FUNCTIONS if call.dtype == "bool" else _INTEGER_FUNCTIONS
    match call.op:
        case SizeTensor(values=values):
            return np.array(values, object).reshape(call.static_shape)
        case Elementwise(function=function) if function in functions:
            return _map_elements(functions[function], operands)
        case Cast(dtype=dtype):
            return _map_elements(_is_nonzero, operands) if dtype == "bool" else operands[0]
        case Where():
            return _map_elements(lambda condition, a, b: b + condition * (a - b), operands)
        case Cumsum(axis=axis, combine="add"):
            return np.cumsum(operands[0], axis)
        case Reduce(combine=combine, axes=axes) if operands[0].size or combine in ("add", "mul"):
            result = np.empty(call.static_shape, object)
            for index in itertools.product(*map(range, result.shape)):
                selection = tuple(slice(None) if k in axes else i for k, i in enumerate(index))
                values = tuple(operands[0][selection].flat) or (int(combine == "mul"),)
                result[index] = functools.reduce(functions[combine], values)
            return result
    return None


def _map_elements(function: Callable[..., Size], operands: Sequence[Array]) -> Array:
    elements = np.broadcast(*operands)
    arguments = elements if len(operands) > 1 else zip(operands[0].flat)
    return np.array([function(*args) for args in arguments], object).reshape(elements.shape)

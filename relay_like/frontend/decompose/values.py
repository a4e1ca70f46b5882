"""Values that must be known at import time, and small constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.size_folding import (
    depends_only_on_shapes,
    fold_shape_arithmetic,
    is_shape_tensor,
)
from relay_like.interpreter import fold
from relay_like.ir.expr import Array, Expr, const
from relay_like.patterns import fold_if_constant
from tir import Size, sizes
from tir.ir.dtypes import FLOATS, HALF_FLOATS

# An operand, or the equivalent attribute of an older opset.
Static = Expr | Sequence[float] | float
MAX_UNROLLED_STEPS = 10_000


def get_static_array(value: Static, description: str) -> Array:
    """Return `value` as an array. It determines a shape, so it must be constant.

    `description` names the operand in the error message.
    """
    array = fold(value) if isinstance(value, Expr) else np.asarray(value)
    if array is not None:
        return array
    assert isinstance(value, Expr)
    if (folded := fold_shape_arithmetic(value)) is None:
        raise _make_run_time_error(description)
    return np.array(sizes.to_static_shape(folded.flat, description), value.dtype).reshape(
        folded.shape
    )


def _make_run_time_error(description: str) -> UserError:
    return UserError(
        f"{description} is known only at run time, but determines a shape; use a constant or "
        "integer arithmetic on shapes, or truncate the model before this node (outputs=[...] for "
        "an ONNX model)"
    )


def get_sizes(value: Static, description: str) -> list[Size]:
    """Return the elements of `value`, which may depend on shapes but not on data."""
    if not isinstance(value, Expr) or value.is_constant:
        return [*get_static_ints(value, description)]
    folded = fold_shape_arithmetic(ops.cast(value, "int64"))
    if folded is None:
        raise _make_run_time_error(description)
    return [sizes.to_size(size) for size in folded.flat]


def get_size(value: Static, description: str) -> Size:
    """Return the only element of `value`. See `get_sizes`."""
    elements = get_sizes(value, description)
    if len(elements) != 1:
        raise UserError(f"{description} must be a scalar, but has {len(elements)} elements")
    return elements[0]


def get_static_ints(value: Static, description: str) -> list[int]:
    return [int(item) for item in get_static_array(value, description).flat]


def get_static_scalar(value: Static, description: str) -> Any:
    array = get_static_array(value, description)
    if array.size != 1:
        raise UserError(f"{description} must be a scalar, but has {array.size} elements")
    return array.item()


def select_option[Option](options: Mapping[Any, Option], key: object, description: str) -> Option:
    """Return `options[key]`, or raise a `UserError` that names the parameter `description`."""
    if key not in options:
        raise UserError(
            f"{description}={key!r} is not supported; use one of {', '.join(map(repr, options))}"
        )
    return options[key]


def make_unroll_range(count: Size, description: str = "the iteration count") -> range:
    """Return `range(count)` for an unrolled loop. `description` names `count` in errors."""
    count = sizes.to_static(count, f"the operator is unrolled, so {description}")
    if count > MAX_UNROLLED_STEPS:
        raise UserError(
            f"unrolling requires {count} iterations, but at most {MAX_UNROLLED_STEPS} are "
            "supported; reduce the trip count or size"
        )
    return range(count)


def full(shape: Sequence[Size], value: float, dtype: str) -> Expr:
    return ops.broadcast_to(const(value, dtype), shape)


def is_float(x: Expr) -> bool:
    return x.dtype in FLOATS


def promote_to_float(x: Expr) -> Expr:
    """Cast `x` to a float dtype that is wide enough for intermediate results."""
    return ops.cast(x, "float32" if x.dtype in (*HALF_FLOATS, "float32") else "float64")


def fold_if_small(x: Expr) -> Expr:
    """Fold `x` to a constant or to sizes if it is small, so shape arithmetic is evaluated once."""
    if not is_shape_tensor(x):
        return x
    if is_float(x):
        return fold_if_constant(x) if x.size in (0, 1) else x
    if x.is_constant or not depends_only_on_shapes(x):
        return fold_if_constant(x)
    if (folded := fold_shape_arithmetic(x)) is None:
        return x
    values = [_simplify_size(size) for size in folded.flat]
    return fold_if_constant(ops.reshape(ops.size_tensor(values, x.dtype), x.shape))


def _simplify_size(size: Size) -> Size:
    """Return the symbol that `size` always equals, as in `where(n == 1, 1, n)`, or else `size`."""
    candidates = (symbol.size for symbol in sizes.find_symbols([size]))
    return next((x for x in candidates if sizes.are_equal(x, size)), size)

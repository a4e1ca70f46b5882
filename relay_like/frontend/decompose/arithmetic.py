"""Element-wise functions and activations."""

import math
from collections.abc import Callable

from relay_like import ops
from relay_like.frontend.decompose.movement import expand
from relay_like.frontend.decompose.values import full, is_float, select_option
from relay_like.interpreter import fold
from relay_like.ir.expr import Expr
from relay_like.ops import add, divide, multiply, subtract, where

Unary = Callable[[Expr], Expr]

TRANSCENDENTAL: dict[str, Unary] = {
    name: getattr(ops, name)
    for name in (
        *("sqrt", "exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    )
}


def square(x: Expr) -> Expr:
    return multiply(x, x)


def multiply_by_scalar(x: Expr, factor: float) -> Expr:
    """Multiply `x` by `factor`, in float64 if `x` is an integer and `factor` is fractional."""
    if factor == 1:
        return x
    if is_float(x) or factor == int(factor):
        return multiply(x, factor)
    return ops.cast(multiply(ops.cast(x, "float64"), factor), x.dtype)


def reciprocal(x: Expr) -> Expr:
    return divide(1, x)


def sign(x: Expr) -> Expr:
    positive = where(ops.greater(x, 0), full((), 1, x.dtype), x)
    return positive if x.dtype.startswith("u") else where(ops.less(x, 0), -1, positive)


def trunc(x: Expr) -> Expr:
    return where(ops.less(x, 0), ops.ceil(x), ops.floor(x))


def is_infinite(x: Expr) -> Expr:
    return ops.equal(ops.absolute(x), math.inf) if is_float(x) else full(x.shape, False, "bool")


def clip(x: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


def log1p(x: Expr) -> Expr:
    """Compute log(1 + `x`) accurately for `x` near 0."""
    # x / (sum - 1) undoes the rounding of the sum, which is all the error for small x.
    total = add(x, 1)
    correction = where(is_infinite(x), 1, divide(x, subtract(total, 1)))
    return where(ops.equal(total, 1), x, multiply(ops.log(total), correction))


def expm1(x: Expr) -> Expr:
    """Compute exp(`x`) - 1 accurately for `x` near 0."""
    return multiply(ops.tanh(multiply(x, 0.5)), add(ops.exp(x), 1))


def _compute_expm1_by_tanh(x: Expr) -> Expr:
    """Compute exp(`x`) - 1 through tanh, which has no cancellation for any `x` below 0.5."""
    half = ops.tanh(multiply(x, 0.5))
    return divide(add(half, half), subtract(1, half))


def atan2(y: Expr, x: Expr) -> Expr:
    def is_negative(v: Expr) -> Expr:  # -0.0 included
        return ops.less(ops.bitcast(v, v.dtype.replace("float", "int")), 0)

    abs_y, abs_x = ops.absolute(y), ops.absolute(x)
    ratio = ops.where(
        ops.equal(abs_y, abs_x), ops.where(ops.equal(abs_x, 0), abs_x, 1), ops.divide(abs_y, abs_x)
    )
    angle = ops.atan(ratio)
    angle = ops.where(is_negative(x), ops.subtract(math.pi, angle), angle)
    return ops.where(is_negative(y), ops.negative(angle), angle)


def power(x: Expr, exponent: Expr) -> Expr:
    """Raise `x` to `exponent`, which may have any dtype.

    Constant exponents from 1 to 4 become multiplications, which are fast and exact.
    """
    value = fold(exponent) if exponent.size == 1 else None
    if value is not None and value.item() in (1, 2, 3, 4):
        squared = square(x)
        products = (x, squared, multiply(squared, x), square(squared))
        return expand(products[int(value.item()) - 1], exponent.shape)
    if is_float(x) and value is not None and value.item() == 0.5:
        return expand(ops.sqrt(x), exponent.shape)
    if is_float(x):
        return ops.power(x, ops.cast(exponent, x.dtype))
    if is_float(exponent):
        return ops.cast(ops.power(ops.cast(x, "float64"), ops.cast(exponent, "float64")), x.dtype)
    return _compute_integer_power(x, ops.cast(exponent, "int64"))


def _compute_integer_power(x: Expr, exponent: Expr) -> Expr:
    """Raise the integer `x` to `exponent` by repeated squaring."""
    # Above 63, only powers of -1, 0 and 1 fit an integer dtype, and they depend only on parity.
    bits = where(ops.greater(exponent, 63), ops.bitwise_or(exponent, 62), exponent)
    result, factor = full((), 1, x.dtype), x
    for bit in range(6):
        is_set = ops.not_equal(ops.bitwise_and(bits, 1 << bit), 0)
        result, factor = where(is_set, multiply(result, factor), result), square(factor)
    is_fraction = ops.bitwise_and(ops.less(exponent, 0), ops.not_equal(ops.absolute(x), 1))
    return where(is_fraction, 0, result)


def leaky_relu(x: Expr, alpha: Expr | float) -> Expr:
    return where(ops.less(x, 0), multiply(x, alpha), x)


def thresholded_relu(x: Expr, alpha: float) -> Expr:
    return where(ops.greater(x, alpha), x, 0)


def elu(x: Expr, alpha: float, gamma: float = 1, rate: float = 1) -> Expr:
    negative = multiply_by_scalar(
        (_compute_expm1_by_tanh if rate > 0 else expm1)(multiply_by_scalar(x, rate)), alpha
    )
    return multiply_by_scalar(where(ops.less(x, 0), negative, x), gamma)


def hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return ops.clip(add(multiply(x, alpha), beta), 0, 1)


def hard_swish(x: Expr) -> Expr:
    return multiply(x, hard_sigmoid(x, 1 / 6, 0.5))


def swish(x: Expr, alpha: float = 1) -> Expr:
    return multiply(x, ops.sigmoid(multiply_by_scalar(x, alpha)))


def softplus(x: Expr) -> Expr:
    return add(ops.relu(x), log1p(ops.exp(ops.negative(ops.absolute(x)))))


def softsign(x: Expr) -> Expr:
    return divide(x, add(ops.absolute(x), 1))


def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and rounds to 1 well before x = 20.
    e = ops.exp(ops.minimum(x, 20))
    n = multiply(e, add(e, 2))
    return multiply(x, divide(n, add(n, 2)))


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if select_option({"none": False, "tanh": True}, approximate, "approximate"):
        root = math.sqrt(2 / math.pi)
        gate = ops.tanh(multiply(x, add(multiply(square(x), 0.044715 * root), root)))
    else:
        gate = ops.erf(multiply(x, math.sqrt(0.5)))
    return multiply(multiply(x, 0.5), add(gate, 1))

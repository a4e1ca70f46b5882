"""Arithmetic, logic, casts and activations."""

import functools
import math
from collections.abc import Callable

from relay_like import ops
from relay_like.frontend.decompose import arithmetic
from relay_like.frontend.decompose.division import check_divisor
from relay_like.frontend.decompose.values import (
    full,
    is_float,
    select_option,
)
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.protos import get_dtype_name
from relay_like.ir.expr import Expr


def _make_variadic_converter(combine: Callable[[Expr, Expr], Expr]) -> Converter:
    return lambda *parts: functools.reduce(combine, parts)


def convert_mean(*parts: Expr) -> Expr:
    return ops.divide(functools.reduce(ops.add, parts), len(parts))


def convert_mod(a: Expr, b: Expr, *, fmod: int) -> Expr:
    return (ops.fmod if fmod else ops.mod)(a, check_divisor(a, b))


def convert_bit_shift(x: Expr, count: Expr, *, direction: str) -> Expr:
    shifts = {"LEFT": ops.left_shift, "RIGHT": ops.right_shift}
    return select_option(shifts, direction, "direction")(x, count)


def convert_bit_cast(x: Expr, *, to: int) -> Expr:
    dtype = get_dtype_name(to)
    bits = ops.cast(x, "uint8") if x.dtype == "bool" else x
    return ops.cast(ops.bitcast(bits, "uint8" if dtype == "bool" else dtype), dtype)


def convert_is_inf(x: Expr, *, detect_negative: int, detect_positive: int) -> Expr:
    if detect_negative and detect_positive:
        return arithmetic.is_infinite(x)
    if detect_negative or detect_positive:
        return ops.equal(x, math.inf if detect_positive else -math.inf)
    return full(x.shape, False, "bool")


def convert_clip(x: Expr, min: Expr | float | None = None, max: Expr | float | None = None) -> Expr:
    # Some exporters give the bounds one axis of size 1, which must not change the result's rank.
    low, high = (ops.reshape(b, ()) if isinstance(b, Expr) else b for b in (min, max))
    return arithmetic.clip(x, low, high)


def convert_shrink(x: Expr, *, bias: float, lambd: float) -> Expr:
    promoted = x if is_float(x) else ops.cast(x, "float64")
    above = ops.where(ops.greater(promoted, lambd), ops.subtract(promoted, bias), 0)
    return ops.cast(ops.where(ops.less(promoted, -lambd), ops.add(promoted, bias), above), x.dtype)


CONVERTERS: dict[str, Converter] = {
    **{name.capitalize(): function for name, function in arithmetic.TRANSCENDENTAL.items()},
    "Abs": ops.absolute,
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitCast": convert_bit_cast,
    "BitShift": convert_bit_shift,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.bitwise_not,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Cast": lambda x, to: ops.cast(x, get_dtype_name(to)),
    "CastLike": lambda x, like: ops.cast(x, like.dtype),
    "Ceil": ops.ceil,
    "Celu": lambda x, alpha: arithmetic.elu(x, alpha, rate=1 / alpha),
    "Clip": convert_clip,
    "Div": lambda a, b: ops.divide(a, check_divisor(a, b)),
    "Elu": arithmetic.elu,
    "Equal": ops.equal,
    "Expm1": arithmetic.expm1,
    "Floor": ops.floor,
    "Gelu": arithmetic.gelu,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "HardSigmoid": arithmetic.hard_sigmoid,
    "HardSwish": arithmetic.hard_swish,
    "IsInf": convert_is_inf,
    "IsNaN": ops.isnan,
    "LeakyRelu": arithmetic.leaky_relu,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log1p": arithmetic.log1p,
    "Max": _make_variadic_converter(ops.maximum),
    "Mean": convert_mean,
    "Min": _make_variadic_converter(ops.minimum),
    "Mish": arithmetic.mish,
    "Mod": convert_mod,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Not": ops.bitwise_not,
    "Or": ops.bitwise_or,
    "PRelu": arithmetic.leaky_relu,
    "Pow": arithmetic.power,
    "Reciprocal": arithmetic.reciprocal,
    "Relu": ops.relu,
    "Round": ops.rint,
    "Selu": arithmetic.elu,
    "Shrink": convert_shrink,
    "Sigmoid": ops.sigmoid,
    "Sign": arithmetic.sign,
    "Softplus": arithmetic.softplus,
    "Softsign": arithmetic.softsign,
    "Sub": ops.subtract,
    "Sum": _make_variadic_converter(ops.add),
    "Swish": arithmetic.swish,
    "ThresholdedRelu": arithmetic.thresholded_relu,
    "Where": ops.where,
    "Xor": ops.bitwise_xor,
}

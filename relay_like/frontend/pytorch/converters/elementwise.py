"""Arithmetic, logic and activations, with torch's type promotion."""

import math
from collections.abc import Callable
from typing import Any

from relay_like import ops
from relay_like.frontend.decompose import arithmetic
from relay_like.frontend.decompose.division import check_divisor
from relay_like.frontend.decompose.values import is_float
from relay_like.frontend.pytorch.converter import (
    Converter,
    NodeContext,
    Operand,
    cast_operand,
    infer_common_dtype,
)
from relay_like.frontend.pytorch.converters import special_functions
from relay_like.ir.expr import Expr
from tir.ir.dtypes import get_limits


def _get_compute_dtype(dtype: str) -> str:
    """Return the dtype in which torch computes arithmetic on `dtype`."""
    return {"float16": "float32", "bfloat16": "float32", "bool": "uint8"}.get(dtype, dtype)


def _make_promoting_converter(function: Callable[..., Expr], operand_count: int = 1) -> Converter:
    """Return a converter that casts `operand_count` operands, then calls `function`.

    The leading operands are cast to the compute dtype of the result.
    """

    def convert_with_promotion(context: NodeContext, *args: Any, **keywords: Any) -> Expr:
        leading = (
            x if x is None else cast_operand(x, _get_compute_dtype(context.dtype))
            for x in args[:operand_count]
        )
        return function(*leading, *args[operand_count:], **keywords)

    return convert_with_promotion


def _make_comparison_converter(function: Callable[[Expr, Expr], Expr]) -> Converter:
    """Return a converter that calls `function` on two operands in their promoted dtype."""

    def convert(context: NodeContext, a: Operand, b: Operand) -> Expr:
        dtype = infer_common_dtype(context)
        return function(cast_operand(a, dtype), cast_operand(b, dtype))

    return convert


def _make_logical_converter(function: Callable[..., Expr]) -> Converter:
    return lambda context, *operands: function(*(cast_operand(x, "bool") for x in operands))


def _make_bitwise_converter(function: Callable[..., Expr]) -> Converter:
    return lambda context, *operands: function(*(cast_operand(x, context.dtype) for x in operands))


def _make_rounding_converter(function: arithmetic.Unary) -> Converter:
    return lambda context, x: function(x) if is_float(x) else x


def _make_log_converter(base: int) -> Converter:
    """Return a converter for the logarithm to `base`.

    It computes in float64, so that integer powers of `base` give exact float32 results.
    """
    return lambda context, x: ops.divide(ops.log(ops.cast(x, "float64")), math.log(base))


def _convert_div(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    b = check_divisor(a, b)
    if rounding_mode == "floor":
        # Flooring a / b would be off by one wherever the quotient rounds up to an integer.
        remainder = ops.fmod(a, b)
        quotient = ops.divide(ops.subtract(a, remainder), b)
        floor = ops.where(ops.equal(remainder, ops.mod(a, b)), quotient, ops.subtract(quotient, 1))
        return (
            ops.where(ops.equal(b, 0), ops.divide(a, b), ops.rint(floor)) if is_float(a) else floor
        )
    quotient = ops.divide(a, b)
    return arithmetic.trunc(quotient) if rounding_mode and is_float(a) else quotient


def _compute_real_angle(x: Expr) -> Expr:
    return ops.where(ops.isnan(x), x, ops.multiply(ops.cast(ops.less(x, 0), x.dtype), math.pi))


def _compute_rsqrt(x: Expr) -> Expr:
    return arithmetic.reciprocal(ops.sqrt(x))


def _convert_pow(context: NodeContext, x: Operand, exponent: Operand) -> Any:
    if exponent == -0.5:  # torch takes rsqrt, which differs from pow at -0.0 and -inf.
        return _make_promoting_converter(_compute_rsqrt)(context, x)
    return _make_promoting_converter(arithmetic.power, 2)(context, x, exponent)


def _convert_round(x: Expr, decimals: int = 0) -> Expr:
    if not decimals:
        return ops.rint(x) if is_float(x) else x
    return ops.divide(ops.rint(ops.multiply(x, 10.0**decimals)), 10.0**decimals)


def _convert_clamp(
    context: NodeContext, x: Expr, min: Operand | None = None, max: Operand | None = None
) -> Expr:
    """Clamp `x` to `min` and `max`, ignoring a scalar bound beyond the range of its dtype."""
    dtype = _get_compute_dtype(context.dtype)
    lowest, highest = get_limits(dtype)
    if isinstance(min, int | float) and min < lowest:
        min = None
    if isinstance(max, int | float) and max > highest:
        max = None
    low, high = (None if bound is None else cast_operand(bound, dtype) for bound in (min, max))
    return arithmetic.clip(cast_operand(x, dtype), low, high)


def _scale_by_alpha(x: Expr, alpha: float) -> Expr:
    return x if alpha == 1 else ops.multiply(x, cast_operand(alpha, x.dtype))


def _convert_where(context: NodeContext, condition: Expr, a: Operand, b: Operand) -> Expr:
    return ops.where(
        cast_operand(condition, "bool"),
        cast_operand(a, context.dtype),
        cast_operand(b, context.dtype),
    )


CONVERTERS: dict[str, Converter] = {
    **{
        name: _make_promoting_converter(function)
        for name, function in arithmetic.TRANSCENDENTAL.items()
    },
    "abs": _make_promoting_converter(ops.absolute),
    "add": _make_promoting_converter(
        lambda a, b, alpha=1: ops.add(a, _scale_by_alpha(b, alpha)), 2
    ),
    "angle": _make_promoting_converter(_compute_real_angle),
    "atan2": _make_promoting_converter(arithmetic.atan2, 2),
    "bitwise_and": _make_bitwise_converter(ops.bitwise_and),
    "bitwise_left_shift": _make_bitwise_converter(ops.left_shift),
    "bitwise_not": _make_bitwise_converter(ops.bitwise_not),
    "bitwise_or": _make_bitwise_converter(ops.bitwise_or),
    "bitwise_right_shift": _make_bitwise_converter(ops.right_shift),
    "bitwise_xor": _make_bitwise_converter(ops.bitwise_xor),
    "__lshift__": _make_bitwise_converter(ops.left_shift),
    "__rshift__": _make_bitwise_converter(ops.right_shift),
    "ceil": _make_rounding_converter(ops.ceil),
    "clamp": _convert_clamp,
    "div": _make_promoting_converter(_convert_div, 2),
    "elu": _make_promoting_converter(
        lambda x, alpha=1, scale=1, input_scale=1: arithmetic.elu(
            x, float(alpha), scale, input_scale
        )
    ),
    "eq": _make_comparison_converter(ops.equal),
    "erfc": _make_promoting_converter(special_functions.erfc),
    "exp2": _make_promoting_converter(lambda x: ops.power(2, x)),
    "expm1": _make_promoting_converter(arithmetic.expm1),
    "floor": _make_rounding_converter(ops.floor),
    "fmod": _make_promoting_converter(lambda a, b: ops.fmod(a, check_divisor(a, b)), 2),
    "ge": _make_comparison_converter(ops.greater_equal),
    "gelu": _make_promoting_converter(arithmetic.gelu),
    "gt": _make_comparison_converter(ops.greater),
    "hardsigmoid": _make_promoting_converter(lambda x: arithmetic.hard_sigmoid(x, 1 / 6, 0.5)),
    "hardswish": _make_promoting_converter(arithmetic.hard_swish),
    "hardtanh": lambda context, x, min_val=-1, max_val=1: _convert_clamp(
        context, x, min_val, max_val
    ),
    "isinf": lambda context, x: arithmetic.is_infinite(x),
    "isnan": lambda context, x: ops.isnan(x),
    "le": _make_comparison_converter(ops.less_equal),
    "leaky_relu": _make_promoting_converter(
        lambda x, negative_slope=0.01: arithmetic.leaky_relu(x, float(negative_slope))
    ),
    "log10": _make_log_converter(10),
    "log1p": _make_promoting_converter(arithmetic.log1p),
    "log2": _make_log_converter(2),
    "logical_and": _make_logical_converter(ops.bitwise_and),
    "logical_not": _make_logical_converter(ops.bitwise_not),
    "logical_or": _make_logical_converter(ops.bitwise_or),
    "logical_xor": _make_logical_converter(ops.bitwise_xor),
    "lt": _make_comparison_converter(ops.less),
    "maximum": _make_promoting_converter(ops.maximum, 2),
    "minimum": _make_promoting_converter(ops.minimum, 2),
    "mish": _make_promoting_converter(arithmetic.mish),
    "mul": _make_promoting_converter(ops.multiply, 2),
    "ne": _make_comparison_converter(ops.not_equal),
    "_neg_view": _make_promoting_converter(ops.negative),
    "neg": _make_promoting_converter(ops.negative),
    "pow": _convert_pow,
    "reciprocal": _make_promoting_converter(arithmetic.reciprocal),
    "relu": _make_promoting_converter(ops.relu),
    "remainder": _make_promoting_converter(lambda a, b: ops.mod(a, check_divisor(a, b)), 2),
    "round": _make_promoting_converter(_convert_round),
    "rsqrt": _make_promoting_converter(_compute_rsqrt),
    "sigmoid": _make_promoting_converter(ops.sigmoid),
    "sign": _make_promoting_converter(lambda x: ops.where(ops.isnan(x), 0, arithmetic.sign(x))),
    "special_erfcx": _make_promoting_converter(special_functions.erfcx),
    "sub": _make_promoting_converter(
        lambda a, b, alpha=1: ops.subtract(a, _scale_by_alpha(b, alpha)), 2
    ),
    "trunc": _make_rounding_converter(arithmetic.trunc),
    "where.self": _convert_where,
}

"""Approximate the float32 functions that derive from exp and log, by near-minimax polynomials."""

import math

from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.scalar import apply, bitcast, cast, const, where
from tir.lowering.transforms.polynomials import (
    ROUNDING_BIAS,
    PolynomialBuilder,
    copy_sign,
    get_bits,
)

# (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2
EXP = (0.49999994, 0.16666521, 0.04166839, 0.00836871, 0.0013814613)
# (2**r - 1) / r for |r| <= 1/2
EXP2 = (0.6931472, 0.2402265, 0.05550357, 0.009618057, 0.0013390867, 0.00015461448)
# (log(1 + m) - m) / m**2 for 1 + m between sqrt(1/2) and sqrt(2)
LOG = (
    -0.49999988, 0.33333325, -0.25001583, 0.20001976, -0.16609077, 0.14181778, -0.13242978,
    0.12904698, -0.07622114,
)  # fmt: skip
TANH_ONE = 20.0  # beyond which tanh rounds to 1, in float64 too
# log2(erfc(x)) / x for 0 <= x <= ERF_ONE, beyond which erf rounds to 1
ERFC, ERF_ONE = (
    -1.627907, -0.91844344, -0.14832991, 0.027875554, -0.00029707252, -0.0018056871, 0.00054959825,
    -5.8719863e-05,
), 3.95  # fmt: skip
# (sinh(x) / x - 1) / x**2, in powers of x**2, for |x| < 1
SINH = (0.16666716, 0.008330274, 0.00020372833)
# In float64: log2((1 + s) / (1 - s)) / s, in powers of s**2, for |s| <= 0.1716
WIDE_LOG2 = (
    2.8853900817901583, 0.9617966732576168, 0.5770835998573919, 0.41167187703645186,
    0.34074496177841496,
)  # fmt: skip
# In float64: the function of EXP
WIDE_EXP = tuple(1 / math.factorial(power) for power in range(2, 14))
# In float64: 2**r for |r| <= 1/2
WIDE_EXP2 = (
    1.0, 0.6931471805416539, 0.24022651075853374, 0.05550410962572469, 0.009618036910835074,
    0.0013333430786801673, 0.0001546711034798472, 1.5314946825280285e-05,
)  # fmt: skip

LOG2_HIGH = 0.693359375  # few enough bits that a small integer times it is exact
LOG2_LOW = math.log(2) - LOG2_HIGH
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
# At EXP_MIN_INPUT both factors of 2**n are exactly 0. So a masked attention score gives 0 with no
# underflow, which takes a microcode assist on some CPUs.
EXP_MIN_INPUT, EXP_MAX_INPUT = -2 * EXPONENT_BIAS * math.log(2), 89.0
WIDE_ROUNDING_BIAS, WIDE_MANTISSA_BITS, WIDE_EXPONENT_BIAS = 1.5 * 2**52, 52, 1023
MAX_POWER_EXPONENT = 200.0  # 2 to this power overflows float32, and its reciprocal rounds to 0
MIN_LARGE_ARGUMENT = 2.0**30  # from here, asinh(x) and acosh(x) round to log(2 * x)


def _scale_by_power_of_two(value: Expr, rounded: Expr) -> Expr:
    """Return `value` * 2**n, where `rounded` is ROUNDING_BIAS + n."""
    exponent = apply(Op.SHL, bitcast(rounded, "int32"), MANTISSA_BITS)
    return bitcast(bitcast(value, "int32") + exponent, "float32")


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """Return (m, n) with `x` = m * 2**n and sqrt(1/2) <= m < sqrt(2), for a positive `x`."""
    subnormal = x < 2.0**-126
    bits = bitcast(where(subnormal, x * 2.0**MANTISSA_BITS, x), "int32")
    exponent = apply(Op.SHR, bits - 0x3F3504F3, MANTISSA_BITS)  # the bits of sqrt(1/2)
    mantissa = bitcast(bits - apply(Op.SHL, exponent, MANTISSA_BITS), "float32")
    n = cast(exponent, "float32") - where(subnormal, float(MANTISSA_BITS), 0.0)
    return mantissa, n


class ExponentialExpander(PolynomialBuilder):
    def expand_exp(self, x: Expr, is_halved: bool = False) -> Expr:
        """Return exp(`x`) as exp(r) * 2**n, with 2**n in two factors for gradual underflow.

        With `is_halved`, `x` must be nonnegative, and the result is exp(`x`) / 2.
        """
        x = x if is_halved else apply(Op.MAX, x, EXP_MIN_INPUT)
        x = apply(Op.MIN, x, EXP_MAX_INPUT + is_halved)
        bias = ROUNDING_BIAS + 2 * EXPONENT_BIAS - is_halved
        rounded = self.build_fma(x, 1 / math.log(2), bias)
        n = rounded - bias
        r = self.build_fma(n, -LOG2_LOW, self.build_fma(n, -LOG2_HIGH, x))
        exponents = bitcast(rounded, "uint32")  # the low bits are the sum of both biased exponents
        first = apply(Op.SHL, apply(Op.SHR, exponents, 1), MANTISSA_BITS)
        second = apply(Op.SHL, exponents, MANTISSA_BITS) - first
        value = self.evaluate_polynomial(r, (1.0, 1.0, *EXP))
        return value * bitcast(first, "float32") * bitcast(second, "float32")

    def expand_log(self, x: Expr) -> Expr:
        mantissa, n = _split_exponent(x)
        m = mantissa - 1.0
        small = self.build_fma(self.evaluate_polynomial(m, LOG), m * m, n * LOG2_LOW)
        value = self.build_fma(n, LOG2_HIGH, small + m)
        special_value = where(apply(Op.EQ, x, 0.0), -math.inf, math.nan)
        return where(x > 0.0, where(x < math.inf, value, x), special_value)

    def expand_erf(self, x: Expr) -> Expr:
        """Return erf(`x`) as 1 - 2**t, arranged to avoid cancellation near 0."""
        magnitude = apply(Op.MIN, apply(Op.ABS, x), ERF_ONE)
        t = magnitude * self.evaluate_polynomial(magnitude, ERFC)
        rounded = t + ROUNDING_BIAS
        r = t - (rounded - ROUNDING_BIAS)
        scale = _scale_by_power_of_two(const(1.0, "float32"), rounded)
        negated = self.evaluate_polynomial(r, [-coefficient for coefficient in EXP2]) * r
        return copy_sign(self.build_fma(scale, negated, 1.0 - scale), x)

    def expand_tanh(self, x: Expr) -> Expr:
        """Return tanh(`x`) as h / (h + 1), where h = (exp(2 * `x`) - 1) / 2 does not cancel.

        `x` may also be float64.
        """
        bias, mantissa_bits, exp_coefficients = (
            (ROUNDING_BIAS + EXPONENT_BIAS, MANTISSA_BITS, EXP)
            if x.dtype == "float32"
            else (WIDE_ROUNDING_BIAS + WIDE_EXPONENT_BIAS, WIDE_MANTISSA_BITS, WIDE_EXP)
        )
        magnitude = apply(Op.MIN, apply(Op.ABS, x), TANH_ONE)
        rounded = self.build_fma(magnitude, 2 / math.log(2), bias)
        r = self.build_fma(rounded - bias, -math.log(2) / 2, magnitude)
        coefficients = [value * 2 ** (power + 1) for power, value in enumerate(exp_coefficients)]
        reduced = self.build_fma(self.evaluate_polynomial(r, coefficients), r * r, r)
        scale = bitcast(apply(Op.SHL, get_bits(rounded), mantissa_bits), x.dtype)
        half = self.build_fma(scale, reduced, self.build_fma(scale, 0.5, -0.5))
        return copy_sign(half / (half + 1.0), x)

    def expand_sinh(self, x: Expr) -> Expr:
        magnitude = apply(Op.ABS, x)
        half = self.expand_exp(magnitude, is_halved=True)
        near_zero = self.evaluate_odd_polynomial(magnitude, x * x, SINH)
        return copy_sign(where(magnitude < 1.0, near_zero, half - 0.25 / half), x)

    def expand_cosh(self, x: Expr) -> Expr:
        half = self.expand_exp(apply(Op.ABS, x), is_halved=True)
        return half + 0.25 / half

    def expand_asinh(self, x: Expr) -> Expr:
        magnitude, square = apply(Op.ABS, x), x * x
        offset = magnitude + square / (1.0 + apply(Op.SQRT, square + 1.0))
        return copy_sign(self._expand_area_function(magnitude, offset), x)

    def expand_acosh(self, x: Expr) -> Expr:
        excess = x - 1.0
        offset = excess + apply(Op.SQRT, self.build_fma(excess, excess, excess + excess))
        return where(x < 1.0, math.nan, self._expand_area_function(x, offset))

    def expand_atanh(self, x: Expr) -> Expr:
        magnitude = apply(Op.ABS, x)
        return copy_sign(0.5 * self._expand_log1p((magnitude + magnitude) / (1.0 - magnitude)), x)

    def _expand_area_function(self, x: Expr, offset: Expr) -> Expr:
        """Return log(1 + `offset`), or log(2 * `x`) for a large `x`, where `offset` overflows."""
        is_large = x > MIN_LARGE_ARGUMENT
        return self._expand_log1p(where(is_large, x, offset)) + where(is_large, math.log(2), 0.0)

    def _expand_log1p(self, x: Expr) -> Expr:
        total = x + 1.0
        rounding_error = (x - (total - 1.0)) / total
        return self.expand_log(total) + where(total < math.inf, rounding_error, 0.0)

    def expand_pow(self, x: Expr, y: Expr) -> Expr:
        """Return `x`**`y` with the special cases of C's `pow`."""
        magnitude = apply(Op.ABS, x)
        is_one = (y == 0.0) | (x == 1.0) | ((x == -1.0) & (apply(Op.ABS, y) == math.inf))
        value = where(is_one, 1.0, self._expand_positive_pow(magnitude, y))
        is_integer, half = apply(Op.FLOOR, y) == y, y * 0.5
        value = where(is_integer & (apply(Op.FLOOR, half) != half), copy_sign(value, x), value)
        return where(~is_integer & (x < 0.0) & (magnitude < math.inf), math.nan, value)

    def _expand_positive_pow(self, x: Expr, y: Expr) -> Expr:
        """Return 2**(`y` * log2(`x`)) through float64, so that a representable power is exact."""
        mantissa, exponent = _split_exponent(x)
        exponent = where(x == 0.0, -math.inf, where(x < math.inf, exponent, x))
        m = cast(mantissa, "float64")
        s = (m - 1.0) / (m + 1.0)
        ratio = self.evaluate_polynomial(s * s, WIDE_LOG2)
        t = self.build_fma(ratio, s, cast(exponent, "float64")) * cast(y, "float64")
        t = apply(Op.MIN, apply(Op.MAX, t, -MAX_POWER_EXPONENT), MAX_POWER_EXPONENT)
        bias = WIDE_ROUNDING_BIAS + WIDE_EXPONENT_BIAS
        rounded = t + bias
        scale = bitcast(apply(Op.SHL, bitcast(rounded, "uint64"), WIDE_MANTISSA_BITS), "float64")
        return cast(self.evaluate_polynomial(t - (rounded - bias), WIDE_EXP2) * scale, "float32")

"""Approximate the float32 trigonometric functions and their inverses, and expand fmod."""

import math

from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.scalar import apply, bitcast, cast, make_rare_select, where
from tir.lowering.transforms.polynomials import (
    ROUNDING_BIAS,
    SIGN_BIT,
    PolynomialBuilder,
    copy_sign,
)

# Each is a near-minimax fit of (f(x) / x - 1) / x**2, in powers of x**2.
SIN = (-0.16666658, 0.00833303, -0.00019806848, 2.5994946e-06)  # |x| <= 1.02 * pi / 2
TAN = (  # |x| <= 1.1 * pi / 4
    0.33333415, 0.13330592, 0.054276824, 0.02024714, 0.013316193, -0.0028197612, 0.005705559,
)  # fmt: skip
ASIN = (0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306)  # |x| <= 1/2
ATAN = (  # |x| <= 1
    -0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652,
    0.0029203598,
)  # fmt: skip

PI_PARTS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)  # in float32
# In float64. The product of the first part and a 24-bit factor is exact.
WIDE_PI_PARTS = (3.141592651605606, 1.984187159361081e-09)
MAX_REDUCED_ARGUMENT = 2.0**19  # a vector with a larger argument calls libm
MAX_EXACT_QUOTIENT = 2.0**28  # up to here, the product with a float32 divisor is exact in float64


def _xor_sign(value: Expr, sign: Expr) -> Expr:
    return bitcast(bitcast(value, "uint32") ^ sign, "float32")


def _get_parity_sign(rounded: Expr) -> Expr:
    """Return the sign bit if n is odd and otherwise 0, where `rounded` is ROUNDING_BIAS + n."""
    return apply(Op.SHL, bitcast(rounded, "uint32"), 31)


def _call_libm_if_huge(op: Op, x: Expr, approximation: Expr) -> Expr:
    return make_rare_select(apply(Op.ABS, x) > MAX_REDUCED_ARGUMENT, apply(op, x), approximation)


class PeriodicExpander(PolynomialBuilder):
    def _subtract_pi_multiple(self, x: Expr, n: Expr, scale: float = 1.0) -> Expr:
        """Return `x` - `n` * `scale` * pi, accurately even if the terms almost cancel."""
        dtype, parts = ("float32", PI_PARTS) if self.fuse else ("float64", WIDE_PI_PARTS)
        remainder = cast(x, dtype)
        for part in parts:
            remainder = self.build_fma(cast(n, dtype), -scale * part, remainder)
        return cast(remainder, "float32")

    def _expand_reduced_sin(self, r: Expr) -> Expr:
        """Return sin(`r`) for |`r`| <= pi / 2, clamped because rounding can exceed 1."""
        value = self.evaluate_odd_polynomial(r, r * r, SIN)
        return apply(Op.MIN, apply(Op.MAX, value, -1.0), 1.0)

    def expand_sin(self, x: Expr) -> Expr:
        magnitude = apply(Op.ABS, x)
        rounded = self.build_fma(magnitude, 1 / math.pi, ROUNDING_BIAS)
        r = self._subtract_pi_multiple(magnitude, rounded - ROUNDING_BIAS)
        sign = _get_parity_sign(rounded) ^ (bitcast(x, "uint32") & SIGN_BIT)
        value = _xor_sign(self._expand_reduced_sin(r), sign)
        return _call_libm_if_huge(Op.SIN, x, value)

    def expand_cos(self, x: Expr) -> Expr:
        """Return cos(`x`) as (-1)**n * sin(|`x`| - (n - 1/2) * pi)."""
        magnitude = apply(Op.ABS, x)
        rounded = self.build_fma(magnitude, 1 / math.pi, 0.5) + ROUNDING_BIAS
        r = self._subtract_pi_multiple(magnitude, rounded - ROUNDING_BIAS - 0.5)
        value = _xor_sign(self._expand_reduced_sin(r), _get_parity_sign(rounded))
        return _call_libm_if_huge(Op.COS, x, where(magnitude < 2.0**-12, 1.0, value))

    def expand_tan(self, x: Expr) -> Expr:
        magnitude = apply(Op.ABS, x)
        rounded = self.build_fma(magnitude, 2 / math.pi, ROUNDING_BIAS)
        r = self._subtract_pi_multiple(magnitude, rounded - ROUNDING_BIAS, 0.5)
        value = self.evaluate_odd_polynomial(r, r * r, TAN)
        value = where(_get_parity_sign(rounded) == 0, value, -1.0 / value)
        return _call_libm_if_huge(Op.TAN, x, _xor_sign(value, bitcast(x, "uint32") & SIGN_BIT))

    def _expand_reduced_asin(self, x: Expr) -> tuple[Expr, Expr]:
        """Return whether |`x`| < 1/2, and asin(|`x`|) if so, otherwise acos(|`x`|) / 2."""
        magnitude = apply(Op.ABS, x)
        is_small = magnitude < 0.5
        square = where(is_small, x * x, self.build_fma(magnitude, -0.5, 0.5))
        root = where(is_small, magnitude, apply(Op.SQRT, square))
        return is_small, self.evaluate_odd_polynomial(root, square, ASIN)

    def expand_asin(self, x: Expr) -> Expr:
        is_small, angle = self._expand_reduced_asin(x)
        return copy_sign(where(is_small, angle, self.build_fma(angle, -2.0, math.pi / 2)), x)

    def expand_acos(self, x: Expr) -> Expr:
        is_small, angle = self._expand_reduced_asin(x)
        large = where(x < 0.0, self.build_fma(angle, -2.0, math.pi), angle + angle)
        return where(is_small, math.pi / 2 - copy_sign(angle, x), large)

    def expand_atan(self, x: Expr) -> Expr:
        magnitude = apply(Op.ABS, x)
        is_large = magnitude > 1.0
        r = where(is_large, 1.0 / magnitude, magnitude)
        angle = self.evaluate_odd_polynomial(r, r * r, ATAN)
        return copy_sign(where(is_large, math.pi / 2 - angle, angle), x)

    def expand_rem(self, x: Expr, y: Expr) -> Expr:
        """Return fmod(`x`, `y`) exactly. A huge quotient or an infinite `y` calls libm."""
        magnitudes = apply(Op.ABS, x), apply(Op.ABS, y)
        dividend, divisor = (cast(magnitude, "float64") for magnitude in magnitudes)
        remainder = dividend - apply(Op.FLOOR, dividend / divisor) * divisor
        is_rare = (magnitudes[0] > magnitudes[1] * MAX_EXACT_QUOTIENT) | (magnitudes[1] == math.inf)
        value = copy_sign(cast(remainder, "float32"), x)
        return make_rare_select(is_rare, apply(Op.REM, x, y), value)

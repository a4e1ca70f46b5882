"""The building blocks of polynomial approximations."""

from collections.abc import Sequence
from dataclasses import dataclass

from tir.ir.expr import Expr, Operand
from tir.ir.kinds import Op
from tir.ir.scalar import apply, bitcast, const

ROUNDING_BIAS = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
SIGN_BIT = 0x80000000


def get_bits(x: Expr) -> Expr:
    """Return the float `x` reinterpreted as an unsigned integer."""
    return bitcast(x, x.dtype.replace("float", "uint"))


def copy_sign(magnitude: Expr, x: Expr) -> Expr:
    """Return the nonnegative `magnitude` with the sign of `x`."""
    sign = get_bits(x) & (SIGN_BIT if x.dtype == "float32" else SIGN_BIT << 32)
    return bitcast(get_bits(magnitude) | sign, x.dtype)


@dataclass(frozen=True)
class PolynomialBuilder:
    """Builds polynomials, with FMA instructions if `fuse`. Coefficients are lowest power first."""

    fuse: bool

    def build_fma(self, a: Operand, b: Operand, c: Operand) -> Expr:
        return apply(Op.FMA, a, b, c) if self.fuse else apply(Op.MUL, a, b) + c

    def evaluate_polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        total = const(coefficients[-1], x.dtype)
        for coefficient in reversed(coefficients[:-1]):
            total = self.build_fma(total, x, coefficient)
        return total

    def evaluate_odd_polynomial(self, x: Expr, square: Expr, coefficients: Sequence[float]) -> Expr:
        """Return `x` + `x`**3 * p(`square`), where p has `coefficients` and `square` is `x`**2."""
        return self.build_fma(self.evaluate_polynomial(square, coefficients) * square, x, x)

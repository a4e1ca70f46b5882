"""Complex tensors, each represented by two real tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from relay_like import ops
from relay_like.frontend.decompose import arithmetic
from relay_like.frontend.decompose.movement import move_axis, select, stack
from relay_like.frontend.decompose.values import full
from relay_like.ir.expr import Expr
from relay_like.ops import add, divide, multiply, subtract, where


@dataclass(frozen=True)
class Complex:
    real: Expr
    imag: Expr

    @staticmethod
    def from_real(real: Expr) -> Complex:
        return Complex(real, full(real.shape, 0, real.dtype))

    @staticmethod
    def from_pairs(pairs: Expr) -> Complex:
        """Split `pairs`, whose last axis holds a real and an imaginary part."""
        return Complex(select(pairs, -1, 0), select(pairs, -1, 1))

    @staticmethod
    def from_polar(magnitude: Expr, angle: Expr) -> Complex:
        return Complex(multiply(magnitude, ops.cos(angle)), multiply(magnitude, ops.sin(angle)))

    def to_pairs(self) -> Expr:
        """Invert `from_pairs`. The parts of each row are stored one after the other."""
        axis = max(self.real.ndim - 1, 0)
        return move_axis(stack([self.real, self.imag], axis), axis, -1)

    def map_parts(self, function: Callable[[Expr], Expr]) -> Complex:
        return Complex(function(self.real), function(self.imag))


def conjugate(z: Complex) -> Complex:
    return Complex(z.real, ops.negative(z.imag))


def compute_product(
    a: Complex | Expr, b: Complex | Expr, product: Callable[[Expr, Expr], Expr] = multiply
) -> Complex:
    """Extend the real, bilinear `product` to `a` and `b`, of which at least one is complex."""
    if isinstance(a, Expr):
        assert isinstance(b, Complex)
        return b.map_parts(lambda part: product(a, part))
    if isinstance(b, Expr):
        return a.map_parts(lambda part: product(part, b))
    return Complex(
        subtract(product(a.real, b.real), product(a.imag, b.imag)),
        add(product(a.real, b.imag), product(a.imag, b.real)),
    )


def compute_quotient(a: Complex | Expr, b: Complex | Expr) -> Complex:
    """Divide `a` by `b`, of which at least one is complex, without squaring a magnitude."""
    if isinstance(b, Expr):
        assert isinstance(a, Complex)
        return a.map_parts(lambda part: divide(part, b))
    magnitude = compute_magnitude(b)
    direction = compute_quotient(conjugate(b), magnitude)
    return compute_quotient(compute_product(a, direction), magnitude)


def compute_magnitude(z: Complex) -> Expr:
    """Return the absolute value of `z`, with no intermediate overflow or underflow."""
    a, b = ops.absolute(z.real), ops.absolute(z.imag)
    larger, smaller = ops.maximum(a, b), ops.minimum(a, b)
    ratio = where(ops.equal(smaller, 0), 0, divide(smaller, larger))
    magnitude = multiply(larger, ops.sqrt(add(arithmetic.square(ratio), 1)))
    is_infinite = ops.bitwise_or(ops.equal(a, math.inf), ops.equal(b, math.inf))
    return where(is_infinite, math.inf, magnitude)


def compute_angle(z: Complex) -> Expr:
    return arithmetic.atan2(z.imag, z.real)


def compute_exp(z: Complex) -> Complex:
    return Complex.from_polar(ops.exp(z.real), z.imag)


def compute_log(z: Complex) -> Complex:
    return Complex(ops.log(compute_magnitude(z)), compute_angle(z))


def compute_power(z: Complex, exponent: Expr) -> Complex:
    """Raise `z` to the real `exponent`."""
    magnitude = arithmetic.power(compute_magnitude(z), exponent)
    return Complex.from_polar(magnitude, multiply(compute_angle(z), exponent))

"""The complementary error functions, with a small relative error in the tail."""

from relay_like import ops
from relay_like.ir.expr import Expr

# (1 + 2x) erfcx(x) for x >= 0, in powers of (x - _CENTER) / (x + _CENTER), the highest first.
_CENTER = 4
_COEFFICIENTS = (
    9.655408225523027e-10, 1.5712153638342643e-09, -1.2544825403877473e-08, -1.635738398213717e-08,
    1.068344292674979e-07, 7.111912428013234e-08, -8.218020654813745e-07, 2.9805960553224094e-07,
    5.707239573693316e-06, -1.1225140354449629e-05, -2.4398117942079984e-05, 0.00015062311785162067,
    -0.00019925700412184812, -0.0007577737141838885, 0.005031970032548695, -0.01619773397992426,
    0.0371675155318432, -0.06633036582050367, 0.09373283499865172, -0.10103906603585294,
    0.0680970542546862, 0.015379652102610162, -0.1396211168405625, 1.2329951186255526,
)  # fmt: skip
_MAX_ROOT = 28  # The exponential of its square is beyond the range of float64.
_GRID = 256  # The square of a multiple of 1 / _GRID, below 16, is exact in float32.


def _compute_nonnegative_erfcx(x: Expr) -> Expr:
    ratio = ops.subtract(1, ops.divide(2 * _CENTER, ops.add(x, _CENTER)))
    total = ops.add(ops.multiply(ratio, _COEFFICIENTS[0]), _COEFFICIENTS[1])
    for coefficient in _COEFFICIENTS[2:]:
        total = ops.add(ops.multiply(total, ratio), coefficient)
    return ops.divide(ops.multiply(total, 0.5), ops.add(x, 0.5))


def _compute_exp_of_square(magnitude: Expr, sign: int) -> Expr:
    """Return exp(`sign` * `magnitude`**2), without amplifying the rounding error of the square."""
    x = ops.minimum(magnitude, _MAX_ROOT)
    high = ops.multiply(ops.rint(ops.multiply(x, _GRID)), 1 / _GRID)
    parts = ops.multiply(high, high), ops.multiply(ops.subtract(x, high), ops.add(x, high))
    return ops.multiply(*(ops.exp(ops.multiply(part, sign)) for part in parts))


def erfc(x: Expr) -> Expr:
    magnitude = ops.absolute(x)
    tail = ops.multiply(
        _compute_nonnegative_erfcx(magnitude), _compute_exp_of_square(magnitude, -1)
    )
    return ops.where(ops.less(x, 0), ops.subtract(2, tail), tail)


def erfcx(x: Expr) -> Expr:
    """Return exp(`x`**2) * erfc(`x`)."""
    magnitude = ops.absolute(x)
    scaled = _compute_nonnegative_erfcx(magnitude)
    reflected = ops.subtract(ops.multiply(_compute_exp_of_square(magnitude, 1), 2), scaled)
    return ops.where(ops.less(x, 0), reflected, scaled)

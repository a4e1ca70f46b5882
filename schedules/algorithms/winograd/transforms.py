"""Winograd's one-dimensional transforms, with zero terms omitted and common sums reused.

The interpolation points are 0, pairs +-p, and infinity. With p = 3/4 and 3/2, every coefficient is
exact and near 1, and the error of F(4, 3) is less than half its error with the usual p = 1 and 2.
Integer transforms use 1 and 2, and scale the weights to clear the denominators.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tir import Expr, fma
from tir.ir.dtypes import FLOATS

Vector = Sequence[Expr]
# The positive interpolation points, by `span`.
INTERPOLATION_POINTS: Mapping[int, tuple[float, ...]] = {
    4: (1.0,),
    6: (0.75, 1.5),
    8: (0.5, 1.0, 2.0),
    10: (0.4375, 0.75, 1.25, 2.5),
}
MAX_WEIGHT_GAIN = 15  # per axis: 15 * 15 * 128 fits in int16


@dataclass(frozen=True)
class Transform:
    """F(size, taps): computes `size` outputs of a `taps`-tap filter in `span` multiplications."""

    span: int
    taps: int

    @property
    def size(self) -> int:
        return self.span - self.taps + 1

    @property
    def points(self) -> tuple[float, ...]:
        """The positive interpolation points."""
        return INTERPOLATION_POINTS[self.span]

    def compute_weight_matrix(self) -> list[list[float]]:
        """Return the weight transform matrix G."""
        points = [0.0, *(sign * p for p in self.points for sign in (1, -1))]
        rows = [
            [x**power / math.prod(x - y for y in points if y != x) for power in range(self.taps)]
            for x in points
        ]
        return [*rows, [0.0] * (self.taps - 1) + [1.0]]

    def transform_input(self, d: Vector) -> Vector:
        """Return the input transform B' `d`."""
        if self.span == 4:
            return d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]
        pairs = []
        for point in self.points:
            others = [other for other in self.points if other != point]
            even, odd = (_apply_even_factors(d[n:-1:2], others) for n in (2, 1))
            pairs += [_multiply_add(odd, point, even), _multiply_add(odd, -point, even)]
        first, last = (_apply_even_factors(d[n::2], self.points) for n in (0, 1))
        return first, *pairs, last

    def transform_output(self, m: Vector) -> Vector:
        """Return the output transform A' `m`."""
        results = []
        for power in range(self.size):
            total = m[0] if power == 0 else m[-1] if power == self.size - 1 else None
            for point, plus, minus in zip(self.points, m[1:-1:2], m[2:-1:2], strict=True):
                total = _add_scaled_term(
                    total, plus - minus if power % 2 else plus + minus, point**power
                )
            assert total is not None
            results.append(total)
        return results


@dataclass(frozen=True)
class IntegerTransform(Transform):
    """A transform of bytes whose operands fit in int16. Each axis multiplies results by `scale`."""

    @property
    def points(self) -> tuple[float, ...]:
        return tuple(range(1, self.span // 2))

    @property
    def scale(self) -> int:
        """The least common denominator of the unscaled weight transform."""
        return math.factorial(self.span - 2)

    @property
    def output_factors(self) -> list[int]:
        """The part of `scale` that would overflow each row of G, and is applied to the products."""
        rows = super().compute_weight_matrix()
        sums = (round(self.scale * sum(map(abs, row))) for row in rows)
        return [math.ceil(total / MAX_WEIGHT_GAIN) for total in sums]

    @property
    def is_exact(self) -> bool:
        """Whether G has integer elements, which fails for long filters."""
        matrix = self.compute_weight_matrix()
        return all(math.isclose(x, round(x)) for row in matrix for x in row)

    def compute_weight_matrix(self) -> list[list[float]]:
        rows = zip(super().compute_weight_matrix(), self.output_factors, strict=True)
        return [[x * self.scale / factor for x in row] for row, factor in rows]

    def transform_output(self, m: Vector) -> Vector:
        scaled = zip(m, self.output_factors, strict=True)
        return super().transform_output([_add_scaled_term(None, x, n) for x, n in scaled])


@dataclass(frozen=True)
class IdentityTransform(Transform):
    """The transform of an axis with one tap."""

    def compute_weight_matrix(self) -> list[list[float]]:
        return [[1.0]]

    def transform_input(self, d: Vector) -> Vector:
        return d

    def transform_output(self, m: Vector) -> Vector:
        return m


IDENTITY = IdentityTransform(1, 1)


def _apply_even_factors(terms: Vector, points: Sequence[float]) -> Expr:
    """Weight `terms` by the coefficients of the product of z - p**2 over `points`, lowest first."""
    total = terms[-1]
    for term, scale in zip(terms[-2::-1], np.poly(np.square(points))[1:].tolist(), strict=True):
        total = _multiply_add(term, scale, total)
    return total


def _multiply_add(term: Expr, scale: float, total: Expr) -> Expr:
    if term.dtype in FLOATS:
        return fma(term, scale, total)
    return total - term * int(-scale) if scale < 0 else total + term * int(scale)


def _add_scaled_term(total: Expr | None, term: Expr, scale: float) -> Expr:
    if scale == 1:
        return term if total is None else total + term
    return term * scale if total is None else _multiply_add(term, scale, total)

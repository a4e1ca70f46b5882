"""Symbolic intervals: the index range of an access, given the ranges of its variables."""

from collections.abc import Mapping
from typing import NamedTuple

from tir.ir import index
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op


class Interval(NamedTuple):
    """The inclusive range `lo`..`hi`, which has at most `width` values.

    If `is_safe`, it is nonempty and lies within the region inferred at every enclosing loop.
    """

    lo: Expr
    hi: Expr
    width: int
    is_safe: bool = True

    @staticmethod
    def from_extent(extent: Expr) -> Interval:
        may_be_empty = extent.lo < 1 and extent.is_symbolic and not extent.free_variables
        return Interval(index.const(0), extent - 1, extent.hi, not may_be_empty)

    @staticmethod
    def from_bounds(lo: Expr, hi: Expr, width: int, is_safe: bool) -> Interval:
        return Interval(lo, hi, max(min(width, (hi - lo).hi + 1), 1), is_safe)

    @property
    def extent(self) -> Expr:
        return index.minimum(self.hi - self.lo + 1, self.width)

    def union(self, other: Interval) -> Interval:
        distance = self.lo - other.lo
        width = max(self.width + max(distance.hi, 0), other.width + max(-distance.lo, 0))
        lo, hi = index.minimum(self.lo, other.lo), index.maximum(self.hi, other.hi)
        return Interval.from_bounds(lo, hi, width, self.is_safe and other.is_safe)

    def intersection(self, other: Interval) -> Interval:
        lo, hi = index.maximum(self.lo, other.lo), index.minimum(self.hi, other.hi)
        return Interval.from_bounds(lo, hi, min(self.width, other.width), (hi - lo).lo >= 0)


def compute_interval(expr: Expr, ranges: Mapping[Expr, Interval]) -> Interval:
    """Return the interval of the index `expr` as each variable in `ranges` covers its range."""
    if expr in ranges:
        return ranges[expr]
    if expr.free_variables.isdisjoint(ranges) and all(
        e.op not in (Op.READ, Op.LOAD) for e in iterate_nodes([expr])
    ):
        return Interval(expr, expr, 1)
    if expr.op is Op.MUL and expr.args[1].op is Op.SIZE and expr.args[1].lo >= 0:
        base, size = compute_interval(expr.args[0], ranges), expr.args[1]
        width = (base.width - 1) * size.hi + 1
        return Interval.from_bounds(base.lo * size, base.hi * size, width, base.is_safe)
    if expr.op is Op.QUOTIENT:
        base, divisor = compute_interval(expr.args[0], ranges), index.get_divisor(expr)
        min_divisor = max(expr.args[1].lo, 1)
        width = min((base.width + min_divisor - 2) // min_divisor + 1, expr.hi - expr.lo + 1)
        return Interval.from_bounds(base.lo // divisor, base.hi // divisor, width, base.is_safe)
    if expr.op is Op.REMAINDER:
        return Interval.from_extent(expr.args[1])._replace(is_safe=False)
    if expr.op not in (Op.LINEAR, Op.FLOORDIV, Op.MOD, Op.MIN, Op.MAX):
        return _get_static_bounds(expr)
    parts = [compute_interval(arg, ranges) for arg in expr.args]
    varying = [v for arg in expr.args for v in arg.free_variables if v in ranges]
    is_safe = all(part.is_safe for part in parts) and len(varying) == len(set(varying))
    first = parts[0]
    if expr.op is Op.LINEAR:
        scales, offset = expr.coefficients, expr.constant_term
        pairs = list(zip(parts, scales, strict=True))
        lo = index.make_linear([(p.lo if scale > 0 else p.hi, scale) for p, scale in pairs], offset)
        hi = index.make_linear([(p.hi if scale > 0 else p.lo, scale) for p, scale in pairs], offset)
        return Interval.from_bounds(
            lo, hi, 1 + sum(abs(s) * (p.width - 1) for p, s in pairs), is_safe
        )
    if expr.op is Op.FLOORDIV:
        width = (first.width + expr.divisor - 2) // expr.divisor + 1
        return Interval.from_bounds(
            first.lo // expr.divisor, first.hi // expr.divisor, width, is_safe
        )
    if expr.op is Op.MOD:
        if first.lo // expr.divisor is not first.hi // expr.divisor:
            return _get_static_bounds(expr)
        return Interval.from_bounds(
            first.lo % expr.divisor, first.hi % expr.divisor, first.width, False
        )
    combine = index.minimum if expr.op is Op.MIN else index.maximum
    lo, hi = combine(first.lo, parts[1].lo), combine(first.hi, parts[1].hi)
    return Interval.from_bounds(lo, hi, max(first.width, parts[1].width), is_safe)


def _get_static_bounds(expr: Expr) -> Interval:
    return Interval(index.const(expr.lo), index.const(expr.hi), expr.hi - expr.lo + 1, False)

"""Bounds of an index in terms of run-time sizes, which prove facts such as i * 2 + 1 < n.

Constant bounds cannot relate a variable to its extent when that extent is a range.
"""

import itertools
from collections.abc import Iterable
from functools import lru_cache

from tir.ir import sizes
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.sizes import Size

MAX_ALTERNATIVES = 8  # A minimum has one upper bound for each operand, and sums multiply them.

# The coefficient of each atom that is not a size. The key None holds the sum of the other terms.
type Coefficients = dict[Expr | None, Size]


def split_product(atom: Expr) -> tuple[Expr | None, Size]:
    """Factor `atom` into (index factor, run-time size). A missing factor is None or 1."""
    if atom.op is Op.SIZE:
        return None, atom.size
    if atom.op is Op.MUL and atom.args[1].op is Op.SIZE:
        return atom.args[0], atom.args[1].size
    return atom, 1


def collect_term_coefficients(terms: Iterable[tuple[Expr, int]], offset: int) -> Coefficients:
    """Return the coefficients of the sum of `offset` and the (atom, scale) pairs in `terms`."""
    coefficients: Coefficients = {None: offset}
    for atom, scale in terms:
        base, factor = split_product(atom)
        coefficients[base] = coefficients.get(base, 0) + factor * scale
    return coefficients


def collect_coefficients(index: Expr) -> Coefficients:
    """Return `index` as a linear combination whose coefficients are sizes."""
    if index.op is Op.LINEAR:
        terms = zip(index.args, index.coefficients, strict=True)
        return collect_term_coefficients(terms, index.constant_term)
    return {None: index.value} if index.is_const else collect_term_coefficients([(index, 1)], 0)


def is_at_most(index: Expr, limit: int) -> bool:
    return any(sizes.get_max(bound) <= limit for bound in _list_bounds(index, is_upper=True))


def is_at_least(index: Expr, limit: int) -> bool:
    return any(sizes.get_min(bound) >= limit for bound in _list_bounds(index, is_upper=False))


def choose_upper_bound(index: Expr) -> Size:
    """Return the upper bound of `index` that is lowest at the typical sizes."""
    return min(_list_bounds(index, is_upper=True), key=_get_typical_and_max)


def _get_typical_and_max(size: Size) -> tuple[int, int]:
    return sizes.get_typical(size), sizes.get_max(size)


def list_quotient_bounds(dividend: Expr, divisor: Size) -> list[Size]:
    """Return upper bounds of the floored quotient of `dividend` by `divisor`."""
    bounds = []
    for bound in _list_bounds(dividend, is_upper=True):
        exact = sizes.divide_exactly(bound + 1, divisor)
        bounds.append(bound // divisor if exact is None else exact - 1)
    return bounds


@lru_cache(maxsize=4096)
def _list_bounds(index: Expr, is_upper: bool) -> list[Size]:
    """Return independently valid bounds of `index`: upper if `is_upper`, otherwise lower."""
    constant = index.hi if is_upper else index.lo
    if not index.is_symbolic:
        return [constant]
    match index.op:
        case Op.VAR | Op.AXIS if is_upper:
            return [index.extent - 1]
        case Op.CHECKED | Op.CLAMPED if is_upper:
            return [sizes.maximum(index.extent - 1, 0)]
        case Op.FLOORDIV:
            return [bound // index.divisor for bound in _list_bounds(index.args[0], is_upper)]
        case Op.QUOTIENT if is_upper:
            return list_quotient_bounds(index.args[0], collect_coefficients(index.args[1])[None])
        case Op.REMAINDER if is_upper:
            return [collect_coefficients(index.args[1])[None] - 1]
        case Op.MIN | Op.MAX:
            left, right = (_list_bounds(arg, is_upper) for arg in index.args)
            if is_upper == (index.op is Op.MIN):
                return (left + right)[:MAX_ALTERNATIVES]
            combine = sizes.maximum if is_upper else sizes.minimum
            return list(itertools.starmap(combine, itertools.product(left[:2], right[:2])))
        case Op.LINEAR | Op.SIZE | Op.MUL if index not in collect_coefficients(index):
            return _list_sum_bounds(collect_coefficients(index), is_upper) or [constant]
    return [constant]


def _list_sum_bounds(coefficients: Coefficients, is_upper: bool) -> list[Size]:
    alternatives = []
    for base, coefficient in coefficients.items():
        is_increasing = sizes.get_min(coefficient) >= 0
        if base is None:
            alternatives.append([coefficient])
        elif is_increasing or sizes.get_max(coefficient) <= 0:
            bounds = _list_bounds(base, is_upper == is_increasing)
            alternatives.append([bound * coefficient for bound in bounds])
        else:
            return []
    return [sum(x) for x in itertools.islice(itertools.product(*alternatives), MAX_ALTERNATIVES)]

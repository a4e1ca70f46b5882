"""Bound a size by an expression of only some of its symbols."""

from collections.abc import Container, Iterable
from functools import reduce

from tir.ir import sizes
from tir.ir.sizes import Atom, Size, Symbol

type Interval = tuple[Size, Size]


def compute_upper_bound(size: Size, known: Container[Symbol]) -> Size:
    """Return an upper bound of the extent `size` in which only `known` symbols occur."""
    if all(symbol in known for symbol in sizes.find_symbols([size])):
        return size
    return sizes.clamp(_compute_interval(size, known)[1], 0, sizes.get_max(size))


def _compute_interval(size: Size, known: Container[Symbol]) -> Interval:
    low: Size = 0
    high: Size = 0
    for monomial, scale in sizes.get_terms(size):
        term: Interval = scale, scale
        for atom in monomial:
            factor = _compute_atom_interval(atom, known)
            term = _find_extremes(left * right for left in term for right in factor)
        low, high = low + term[0], high + term[1]
    return low, high


def _compute_atom_interval(atom: Atom, known: Container[Symbol]) -> Interval:
    if isinstance(atom, Symbol):
        return (atom.size, atom.size) if atom in known else (atom.min, atom.max)
    left, right = _compute_interval(atom.left, known), _compute_interval(atom.right, known)
    if atom.kind == "floordiv":
        return _find_extremes(x // sizes.maximum(divisor, 1) for x in left for divisor in right)
    choose = sizes.minimum if atom.kind == "min" else sizes.maximum
    return choose(left[0], right[0]), choose(left[1], right[1])


def _find_extremes(values: Iterable[Size]) -> Interval:
    distinct = list(dict.fromkeys(values))
    return reduce(sizes.minimum, distinct), reduce(sizes.maximum, distinct)

"""Bounded symbolic sizes: integers that are known only when a kernel runs.

A `SymbolicSize` is a polynomial over symbols, quotients, minima and maxima, in a normal form.
Arithmetic returns a plain int whenever the result is constant, so static shapes contain only ints.

- `a == b` is true if the normal forms are equal, so `a != b` means "may differ", and `bool(a)`
  means "may be non-zero". `are_equal` also uses the symbols' ranges.
- `<`, `<=`, `>` and `>=` raise `UndecidableError` if the answer depends on the symbols' values. Use
  `is_at_most` for a proof, `minimum` or `maximum` for a value, and `get_typical` for a heuristic.
- There is no conversion to int or float, so code that needs a constant fails instead of guessing.
"""

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, overload

import numpy as np

from loopwright_runtime import UserError
from tir.ir.dtypes import is_integral

MAX_DIMENSION = 2**31 - 1
MAX_GRID_POINTS = 1 << 20  # Bounds are exact if they need at most this many evaluations.
MAX_QUOTIENT_GRID_POINTS = 1 << 12  # The same for run-time divisors, which nest deeply.
MAX_SAMPLED_SYMBOLS = 8
_ANONYMOUS_PREFIX = "?"
_anonymous_counter = itertools.count()


class UndecidableError(UserError):
    """A condition on symbolic sizes is true for some symbol values and false for others."""


@dataclass(frozen=True, order=True)
class Symbol:
    """A named integer from `min` to `max` inclusive. Schedules are optimized for `typical`."""

    name: str
    min: int
    max: int
    typical: int

    @property
    def is_anonymous(self) -> bool:
        return self.name.startswith(_ANONYMOUS_PREFIX)

    @property
    def size(self) -> Size:
        """This symbol as a size, which is an int if its range has one value."""
        return self.min if self.min == self.max else SymbolicSize((((self,), 1),))


@dataclass(frozen=True)
class Operation:
    """A factor that is not a polynomial: a floored quotient, a minimum or a maximum."""

    kind: Literal["floordiv", "min", "max"]
    left: Size
    right: Size


type Atom = Symbol | Operation
type Monomial = tuple[Atom, ...]
type Bindings = Mapping[Symbol, Size]


class SymbolicSize:
    """The sum of `terms`, which are (monomial, coefficient) pairs in a canonical order."""

    __slots__ = ("_hash", "terms")
    __array_ufunc__ = None  # numpy scalars defer to the reflected operators.

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms, self._hash = terms, hash(terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return SymbolicSize, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolicSize) and self.terms == other.terms

    def __repr__(self) -> str:
        return format_size(self)

    def __add__(self, other: Size) -> Size:
        return _add(self, to_size(other)) if is_size(other) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, to_size(other)) if is_size(other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, to_size(other)) if is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(to_size(other), self) if is_size(other) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if is_size(other) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self if is_size(other) else NotImplemented

    def __abs__(self) -> Size:
        return maximum(self, -self)

    def __le__(self, other: Size) -> bool:
        return _decide_at_most(self, other) if is_size(other) else NotImplemented

    def __ge__(self, other: Size) -> bool:
        return _decide_at_most(other, self) if is_size(other) else NotImplemented

    def __lt__(self, other: Size) -> bool:
        return not _decide_at_most(other, self) if is_size(other) else NotImplemented

    def __gt__(self, other: Size) -> bool:
        return not _decide_at_most(self, other) if is_size(other) else NotImplemented


type Size = int | SymbolicSize


class Dim(SymbolicSize):
    """A dimension that may have any size from `min` to `max` inclusive.

    Tuning and default schedules optimize for `typical`, which defaults to the range's geometric
    mean. Using one `Dim` for several axes, or giving several `Dim`s the same `name`, makes their
    sizes equal.
    """

    __slots__ = ("max", "min", "symbol", "typical")

    def __init__(
        self, min: int, max: int, typical: int | None = None, name: str | None = None
    ) -> None:
        values = (min, max) if typical is None else (min, typical, max)
        if not all(map(is_integral, values)) or not (
            0 <= min <= max <= MAX_DIMENSION and list(values) == sorted(values) and max
        ):
            raise UserError(
                f"Dim(min={min!r}, max={max!r}, typical={typical!r}) is not a valid range: "
                f"expected integers with 0 <= min <= typical <= max and 1 <= max <= {MAX_DIMENSION}"
            )
        if typical is None:
            typical = round(math.sqrt((min or 1) * max))
        if name is None:
            name = f"{_ANONYMOUS_PREFIX}{next(_anonymous_counter):06}"
        self.min, self.max, self.typical = int(min), int(max), int(typical)
        self.symbol = Symbol(name, self.min, self.max, self.typical)
        super().__init__((((self.symbol,), 1),))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.min, self.max, self.typical, self.symbol.name)


def is_size(value: object) -> bool:
    return isinstance(value, SymbolicSize) or is_integral(value)


def to_size(value: Any) -> Size:
    """Return the integer or symbolic size `value` in normal form."""
    if isinstance(value, Dim):
        return value.symbol.size
    return value if isinstance(value, SymbolicSize) else operator.index(value)


def is_static(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, SymbolicSize) for size in sizes)


def to_static(size: Size, description: str) -> int:
    """Return `size` as an int, or raise a UserError that says `description` must be constant."""
    if isinstance(size, SymbolicSize):
        raise UserError(
            f"{description} must be constant, but is {size} with {format_ranges([size])}: set "
            "that dimension to a fixed size instead of a range"
        )
    return size


def to_static_shape(shape: Iterable[Size], description: str) -> tuple[int, ...]:
    """Convert each size in `shape` to an int with `to_static`."""
    return tuple(to_static(size, description) for size in shape)


def get_terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, SymbolicSize):
        return size.terms
    return (((), size),) if size else ()


def is_increasing_linear(size: Size) -> bool:
    """Return whether `size` is a constant plus positive multiples of symbols."""
    terms = (term for term in get_terms(size) if term[0])
    return all(isinstance(atom, Symbol) and not rest and n > 0 for (atom, *rest), n in terms)


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """Return the sum of `terms`, whose monomials are already in canonical order."""
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    nonzero = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in nonzero):
        return total.get((), 0)
    return SymbolicSize(tuple(sorted(nonzero, key=lambda term: _get_monomial_key(term[0]))))


@lru_cache(maxsize=4096)
def _get_atom_key(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return f"0{atom.name}\0{atom.min}\0{atom.max}\0{atom.typical}"
    return "1" + _format_atom(atom, _get_atom_key)


def _get_monomial_key(monomial: Monomial) -> tuple[int, list[str]]:
    """Return a key for a graded monomial order, with the highest degree first."""
    return -len(monomial), list(map(_get_atom_key, monomial))


@lru_cache(maxsize=4096)
def _add(left: Size, right: Size) -> Size:
    return from_terms((*get_terms(left), *get_terms(right)))


@lru_cache(maxsize=4096)
def _multiply(left: Size, right: Size) -> Size:
    pairs = itertools.product(get_terms(left), get_terms(right))
    return from_terms((tuple(sorted(a + b, key=_get_atom_key)), x * y) for (a, x), (b, y) in pairs)


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    """Return the polynomial quotient `dividend / divisor`, or None if the division is inexact."""
    if not divisor:
        return None
    leading_monomial, leading_coefficient = get_terms(divisor)[0]
    quotient: Size = 0
    while dividend:
        monomial, coefficient = get_terms(dividend)[0]
        remaining = list(monomial)
        for atom in leading_monomial:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if coefficient % leading_coefficient:
            return None
        term = from_terms([(tuple(remaining), coefficient // leading_coefficient)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _from_operation(operation: Operation) -> Size:
    size = SymbolicSize((((operation,), 1),))
    lowest, highest = get_bounds(size)
    return lowest if lowest == highest else size


@lru_cache(maxsize=4096)
def _floordiv(dividend: Size, divisor: Size) -> Size:
    """Return `dividend

    divisor`. A symbolic `divisor` that evaluates to 0 is treated as 1.
    """
    if isinstance(divisor, SymbolicSize):
        if get_min(divisor) < 0:
            raise UndecidableError(f"the divisor {divisor} is negative for some sizes in range")
        exact = divide_exactly(dividend, divisor)
        return _from_operation(Operation("floordiv", dividend, divisor)) if exact is None else exact
    if isinstance(dividend, int):
        return dividend // divisor
    if divisor < 0:
        return _floordiv(-dividend, -divisor)
    quotient = from_terms((monomial, scale // divisor) for monomial, scale in dividend.terms)
    remainder = dividend - quotient * divisor
    if not isinstance(remainder, SymbolicSize):
        return quotient
    common = math.gcd(divisor, *(scale for monomial, scale in remainder.terms if monomial))
    if common > 1:
        reduced = from_terms((monomial, scale // common) for monomial, scale in remainder.terms)
        return quotient + reduced // (divisor // common)
    for monomial, scale in remainder.terms:
        match monomial:
            case (Operation("floordiv", inner, int(inner_divisor)),) if scale == 1:
                others = remainder - from_terms([(monomial, 1)])
                return quotient + (inner + others * inner_divisor) // (inner_divisor * divisor)
    return quotient + _from_operation(Operation("floordiv", remainder, divisor))


@overload
def ceildiv(dividend: int, divisor: int) -> int: ...
@overload
def ceildiv(dividend: Size, divisor: Size) -> Size: ...
def ceildiv(dividend: Size, divisor: Size) -> Size:
    return (dividend + divisor - 1) // divisor


def _make_extremum(kind: Literal["min", "max"], left: Size, right: Size) -> Size:
    for lower, upper in ((left, right), (right, left)):
        if is_at_most(lower, upper):
            return lower if kind == "min" else upper
    operands = sorted((left, right), key=lambda size: format_size(size, _get_atom_key))
    return _from_operation(Operation(kind, *operands))


def minimum(left: Size, right: Size) -> Size:
    return _make_extremum("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _make_extremum("max", left, right)


def clamp(size: Size, lowest: int, highest: int) -> Size:
    """Clamp `size` to [`lowest`, `highest`]. `get_bounds` of the result is also in that range."""
    if not isinstance(size, SymbolicSize):
        return max(min(size, highest), lowest)
    # `minimum` would omit a limit that it can prove, although a quotient's bounds are looser.
    return _from_operation(
        Operation("max", _from_operation(Operation("min", size, highest)), lowest)
    )


def get_min(size: Size) -> int:
    """Return a lower bound of `size` over the ranges of its symbols."""
    return get_bounds(size)[0] if isinstance(size, SymbolicSize) else size


def get_max(size: Size) -> int:
    """Return an upper bound of `size` over the ranges of its symbols."""
    return get_bounds(size)[1] if isinstance(size, SymbolicSize) else size


@lru_cache(maxsize=4096)
def get_typical(size: Size) -> int:
    """Evaluate `size` with every symbol set to its typical value."""
    if not isinstance(size, SymbolicSize):
        return size
    return int(_evaluate(size, lambda symbol: symbol.typical, {}))


def is_at_most(left: Size, right: Size) -> bool:
    """Return whether `left <= right` is proven for all values of the symbols."""
    return get_max(left - right) <= 0


def are_equal(left: Size, right: Size) -> bool:
    """Return whether `left` and `right` are proven equal for all values of the symbols."""
    return left == right or (is_at_most(left, right) and is_at_most(right, left))


def _decide_at_most(left: Size, right: Size) -> bool:
    if is_at_most(left, right) or is_at_most(right + 1, left):
        return is_at_most(left, right)
    raise UndecidableError(
        f"the order of {left} and {right} varies with {format_ranges([left - right])}: "
        "narrow the range"
    )


def find_symbols(sizes: Iterable[Size]) -> tuple[Symbol, ...]:
    """Return the distinct symbols of `sizes`, in order of first occurrence."""
    atoms = (atom for size in sizes for monomial, _ in get_terms(size) for atom in monomial)
    return tuple(dict.fromkeys(symbol for atom in atoms for symbol in _find_atom_symbols(atom)))


def _find_atom_symbols(atom: Atom) -> tuple[Symbol, ...]:
    return (atom,) if isinstance(atom, Symbol) else find_symbols((atom.left, atom.right))


def split_linear_size(size: Size) -> tuple[Symbol, int, int] | None:
    """Return (symbol, scale, offset) if `size` is `scale * symbol + offset`."""
    terms = dict(get_terms(size))
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((Symbol() as symbol,), scale)]:
            return symbol, scale, offset
    return None


def check_symbols_solvable(symbols: Iterable[Symbol], solved: Container[Symbol]) -> None:
    """Raise UserError unless all `symbols` are in `solved`, the set determined by input axes."""
    for symbol in symbols:
        if symbol not in solved:
            raise UserError(
                f"no input shape determines {format_ranges([symbol.size])}: give an input "
                "an axis whose size is `scale * dimension + offset`, or make that size constant"
            )


def bind_symbols(
    shapes: Iterable[tuple[str, Sequence[Size], Sequence[int]]],
) -> dict[Symbol, int]:
    """Return the symbols' values, given (input name, declared shape, actual shape) triples.

    A symbol is solved from the first axis whose size is `scale * symbol + offset`, and the
    other symbolic axes are checked. The caller checks ranks and static axes.
    """
    bindings: dict[Symbol, int] = {}
    axes = [
        (f"axis {axis} of input {name!r} has size {actual}", size, actual)
        for name, declared_shape, actual_shape in shapes
        for axis, (size, actual) in enumerate(zip(declared_shape, actual_shape, strict=False))
        if isinstance(size, SymbolicSize)
    ]
    for description, size, actual in axes:
        if linear := split_linear_size(size):
            symbol, scale, offset = linear
            value = (actual - offset) // scale
            if not symbol.min <= value <= symbol.max:
                raise UserError(f"{description}, expected {size} with {format_ranges([size])}")
            bindings.setdefault(symbol, value)
    check_symbols_solvable(find_symbols(size for _, size, _ in axes), bindings)
    for description, size, actual in axes:
        if (expected := substitute_symbols(size, bindings)) != actual:
            raise UserError(
                f"{description}, expected {size} = {expected}, with {format_ranges([size])}"
            )
    return bindings


def substitute_symbols(size: Size, bindings: Bindings) -> Size:
    """Return `size` with each symbol in `bindings` replaced by its bound value."""

    def substitute_atom(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return bindings.get(atom, atom.size)
        left, right = (substitute_symbols(side, bindings) for side in (atom.left, atom.right))
        if atom.kind == "floordiv":
            return left // (right or 1)
        return _make_extremum(atom.kind, left, right)

    total: Size = 0
    for monomial, coefficient in get_terms(size):
        total += compute_product([coefficient, *map(substitute_atom, monomial)])
    return total


@overload
def compute_product(sizes: Iterable[int]) -> int: ...
@overload
def compute_product(sizes: Iterable[Size]) -> Size: ...
def compute_product(sizes: Iterable[Any]) -> Size:
    product: Size = math.prod(sizes)
    return product


def evaluate_size(size: Size, values: Mapping[Symbol, Any]) -> Any:
    """Evaluate `size` at the symbols' `values`, which are integers or arrays that broadcast."""
    return _evaluate(size, values.__getitem__, {})


def _evaluate(size: Size, get_value: Callable[[Symbol], Any], known: Mapping[Atom, Any]) -> Any:
    """Evaluate `size` on integers or arrays. `known` maps atoms to precomputed values."""

    def evaluate_atom(atom: Atom) -> Any:
        if atom in known:
            return known[atom]
        if isinstance(atom, Symbol):
            return get_value(atom)
        left, right = (_evaluate(side, get_value, {}) for side in (atom.left, atom.right))
        if atom.kind == "floordiv":
            return left // np.maximum(right, 1)
        return np.minimum(left, right) if atom.kind == "min" else np.maximum(left, right)

    return sum(math.prod(map(evaluate_atom, atoms), start=n) for atoms, n in get_terms(size))


@lru_cache(maxsize=8192)
def get_bounds(size: Size) -> tuple[int, int]:
    """Return a lower and an upper bound of `size`.

    Interval arithmetic cannot show that n - 2 * (n // 2) is not negative. So where it is feasible,
    `size` is evaluated at every point at which it can have an extremum.
    """
    terms = get_terms(size)
    term_bounds = [_get_term_bounds(*term) for term in terms]
    lowest, highest = sum(low for low, _ in term_bounds), sum(high for _, high in term_bounds)
    atoms = list(dict.fromkeys(atom for monomial, _ in terms for atom in monomial))
    if len(terms) < 2 or sum(max(-low, high) for low, high in term_bounds) >= 2**62:
        return lowest, highest
    if (
        sum(len(find_symbols([SymbolicSize((term,))])) for term in terms)
        == len(find_symbols([size]))
        > MAX_SAMPLED_SYMBOLS
    ):
        return lowest, highest  # No two terms share a symbol.
    axes = _choose_grid(size, atoms)
    has_quotient = any(map(_has_symbolic_divisor, atoms))
    max_point_count = MAX_QUOTIENT_GRID_POINTS if has_quotient else MAX_GRID_POINTS
    if math.prod(map(len, axes.values())) > max_point_count:
        return _tighten_by_operands(size, lowest, highest)
    grid = dict(zip(axes, np.ix_(*(np.asarray(axis) for axis in axes.values())), strict=True))
    values = _evaluate(size, grid.__getitem__, grid)
    return int(np.min(values)), int(np.max(values))


def _get_term_bounds(monomial: Monomial, scale: int) -> tuple[int, int]:
    """Return the bounds of `scale * monomial`, using that `d * (n // d)` is at most `n`."""
    lowest, highest = _multiply_bounds([(scale, scale), *map(_get_atom_bounds, monomial)])
    for index, atom in enumerate(monomial if lowest >= 0 and len(monomial) > 1 else ()):
        if isinstance(atom, Operation) and atom.kind == "floordiv" and get_min(atom.left) >= 0:
            cofactor = from_terms([(monomial[:index] + monomial[index + 1 :], scale)])
            if isinstance(atom.right, SymbolicSize) and (
                rest := divide_exactly(cofactor, atom.right)
            ):
                highest = min(highest, get_max(rest) * get_max(atom.left))
    return lowest, highest


def _tighten_by_operands(size: Size, lowest: int, highest: int) -> tuple[int, int]:
    """Tighten the bounds of `size` by replacing a minimum or maximum with each of its operands."""
    for monomial, scale in get_terms(size):
        match monomial:
            case (Operation("min" | "max" as kind, left, right),):
                rest = size - from_terms([(monomial, scale)])
                if set(find_symbols([rest])).isdisjoint(find_symbols([left, right])):
                    continue  # Its interval is exact, and each replacement doubles the cost.
                lows, highs = zip(
                    *(get_bounds(rest + scale * x) for x in (left, right)), strict=True
                )
                choose = min if (kind == "min") == (scale > 0) else max
                return max(lowest, choose(lows)), min(highest, choose(highs))
    return lowest, highest


def _has_symbolic_divisor(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return False
    if atom.kind == "floordiv" and isinstance(atom.right, SymbolicSize):
        return True
    terms = (*get_terms(atom.left), *get_terms(atom.right))
    return any(_has_symbolic_divisor(factor) for monomial, _ in terms for factor in monomial)


def _choose_grid(size: Size, atoms: Sequence[Atom]) -> dict[Atom, Sequence[int]]:
    """Return the sample values at which to evaluate `size` in order to find its extrema.

    An independent atom is sampled directly. For other `atoms`, their symbols are sampled.
    """
    symbols_of = {atom: set(_find_atom_symbols(atom)) for atom in atoms}
    axes: dict[Atom, Sequence[int]] = {}
    for atom, symbols in symbols_of.items():
        related = [other for other in atoms if symbols & symbols_of[other]]
        is_linear = all(sum(x in related for x in monomial) <= 1 for monomial, _ in get_terms(size))
        if is_linear and related == [atom]:
            axes[atom] = _get_atom_bounds(atom)
            continue
        periods = [_get_period(other) for other in related]
        period = math.lcm(*periods) if is_linear else 0
        for symbol in symbols:
            values = range(symbol.min, symbol.max + 1)
            is_periodic = 0 < 2 * period < min(len(values), MAX_GRID_POINTS)
            chosen = [*values[:period], *values[-period:]] if is_periodic else values
            axes[symbol] = max(axes.get(symbol, ()), chosen, key=len)
    return axes


def _get_period(atom: Atom) -> int:
    """Return a period p such that `atom` is linear in steps of p of any single symbol.

    Return 0 if `atom` has no such period.
    """
    if isinstance(atom, Symbol):
        return 1
    if atom.kind != "floordiv" or isinstance(atom.right, SymbolicSize):
        return 0
    monomials = [monomial for monomial, _ in get_terms(atom.left)]
    for monomial in monomials:
        symbols = [symbol for factor in monomial for symbol in _find_atom_symbols(factor)]
        if len(set(symbols)) < len(symbols):
            return 0
    return atom.right * math.lcm(*(_get_period(x) for monomial in monomials for x in monomial))


def _get_atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.min, atom.max
    left, right = get_bounds(atom.left), get_bounds(atom.right)
    if atom.kind == "floordiv":
        corners = [dividend // max(divisor, 1) for dividend in left for divisor in right]
        return min(corners), max(corners)
    choose = min if atom.kind == "min" else max
    return choose(left[0], right[0]), choose(left[1], right[1])


def _multiply_bounds(factors: Iterable[tuple[int, int]]) -> tuple[int, int]:
    corners = list(map(math.prod, itertools.product(*factors)))
    return min(corners), max(corners)


def _get_symbol_name(symbol: Symbol) -> str:
    return f"Dim({symbol.min}, {symbol.max})" if symbol.is_anonymous else symbol.name


def format_size(size: Size, get_name: Callable[[Symbol], str] = _get_symbol_name) -> str:
    """Format `size` as a Python expression. `get_name` returns the name of each symbol."""
    text = ""
    for monomial, coefficient in get_terms(size):
        is_alone = len(monomial) == 1 and coefficient == 1
        factors = [
            f"({part})" if isinstance(atom, Operation) and not is_alone else part
            for atom in monomial
            for part in [_format_atom(atom, get_name)]
        ]
        scale = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
        sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
        text += sign + " * ".join(scale + factors)
    return text or "0"


def _format_atom(atom: Atom, get_name: Callable[[Symbol], str]) -> str:
    if isinstance(atom, Symbol):
        return get_name(atom)
    sides = atom.left, atom.right
    if atom.kind != "floordiv":
        return f"{atom.kind}({', '.join(format_size(side, get_name) for side in sides)})"
    is_simple = [isinstance(x, int) or x == find_symbols([x])[0].size for x in sides]
    texts = (format_size(side, get_name) for side in sides)
    return " // ".join(x if bare else f"({x})" for x, bare in zip(texts, is_simple, strict=True))


def format_ranges(sizes: Iterable[Size]) -> str:
    """Return the range of each symbol of `sizes`, as in "n in 1..8"."""
    return ", ".join(f"{_get_symbol_name(x)} in {x.min}..{x.max}" for x in find_symbols(sizes))

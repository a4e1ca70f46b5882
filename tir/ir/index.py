"""Index arithmetic, kept in a normal form so that equal terms cancel as they are built.

An index is a constant, an atom (a variable, quotient, remainder, min, max, ...) or a linear
combination of atoms. Every index has constant bounds, which the simplification rules use.

A run-time size is a linear combination of SIZE atoms. Multiplication by a run-time size distributes
over sums, so offsets stay linear in products of one atom and one SIZE.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import cast, overload

from loopwright_runtime import UserError
from tir.ir import sizes, symbolic_bounds
from tir.ir.dtypes import BOOL, INDEX, is_integral
from tir.ir.expr import Expr, iterate_nodes, make_node
from tir.ir.kinds import Op
from tir.ir.sizes import Size, SymbolicSize

Index = Expr | int | SymbolicSize
Terms = dict[Expr, int]


def _memoize_rule[Rule: Callable[..., Expr]](rule: Rule) -> Rule:
    """Cache the results of `rule`, since lowering recomputes the same bounds at every loop."""
    return cast(Rule, lru_cache(maxsize=4096, typed=True)(rule))


@_memoize_rule
def const(value: int) -> Expr:
    """Return the index constant `value`."""
    return make_node(Op.CONST, (), INDEX, value, value, value)


def to_index(value: Index) -> Expr:
    """Convert `value` to an index expression, or raise UserError."""
    if not isinstance(value, Expr):
        if isinstance(value, SymbolicSize):
            return _convert_size(value)
        if not is_integral(value):
            raise UserError(f"an index must be an integer or an index expression, got {value!r}")
        return const(int(value))
    if value.dtype != INDEX:
        raise UserError(
            f"`{value}` has dtype {value.dtype}, expected an index: use tir.checked_index"
        )
    return value


@_memoize_rule
def _convert_size(size: SymbolicSize) -> Expr:
    monomials = [(sizes.from_terms([(monomial, 1)]), scale) for monomial, scale in size.terms]
    return make_linear(
        (const(1) if x == 1 else make_node(Op.SIZE, (), INDEX, x, *sizes.get_bounds(x)), scale)
        for x, scale in monomials
    )


def to_size(index: Expr) -> Size | None:
    """Convert `index` to a size, or return None if it depends on more than run-time sizes."""
    if index.is_const:
        return int(index.value)
    if not index.is_symbolic or index.free_variables:
        return None
    coefficients = symbolic_bounds.collect_coefficients(index)
    return coefficients[None] if len(coefficients) == 1 else None


def make_lane(width: int) -> Expr:
    """Return the lane index of a vector of `width` lanes."""
    return make_node(Op.LANE, (), INDEX, "lane", 0, max(width, 1) - 1)


def make_variable(name: str, extent: Size, kind: Op = Op.VAR) -> Expr:
    """Return the variable `name`, which iterates over range(`extent`)."""
    payload = (name, extent) if isinstance(extent, SymbolicSize) else name
    return make_node(kind, (), INDEX, payload, 0, max(sizes.get_max(extent), 1) - 1)


def get_terms(index: Expr) -> tuple[Terms, int]:
    """Return the coefficient of each atom of `index`, and its constant term."""
    if index.op is Op.LINEAR:
        return dict(zip(index.args, index.coefficients, strict=True)), index.constant_term
    if index.op is Op.CONST:
        return {}, index.value
    return {index: 1}, 0


def make_linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """Return the sum of index * coefficient over the pairs in `parts`, plus `offset`."""
    coefficients: Terms = {}
    for part, scale in parts:
        if part.lo == part.hi:
            offset += part.lo * scale
        elif part.op is Op.LINEAR:
            offset += part.constant_term * scale
            for atom, coefficient in zip(part.args, part.coefficients, strict=True):
                coefficients[atom] = coefficients.get(atom, 0) + coefficient * scale
        else:
            coefficients[part] = coefficients.get(part, 0) + scale
    terms = [(atom, scale) for atom, scale in coefficients.items() if scale]
    symbolic_count = 0
    for atom, scale in terms:
        symbolic_count += atom.is_symbolic
        if (
            atom.op is Op.MOD
            and (recombined := _recombine_div_mod(atom, scale, coefficients, offset)) is not None
        ):
            return recombined
    if symbolic_count and (recombined := _recombine_symbolic(terms, offset)) is not None:
        return recombined
    if not terms:
        return const(offset)
    if len(terms) == 1 and terms[0][1] == 1 and not offset:
        return terms[0][0]
    terms.sort(key=lambda term: (-abs(term[1]), term[0].sort_key))
    lo = hi = offset
    for atom, scale in terms:
        lo += scale * (atom.lo if scale > 0 else atom.hi)
        hi += scale * (atom.hi if scale > 0 else atom.lo)
    atoms, scales = zip(*terms, strict=True)
    if symbolic_count > 1 and all(atom.op is Op.SIZE for atom in atoms):
        lo, hi = sizes.get_bounds(sum((atom.size * scale for atom, scale in terms), offset))
    return make_node(Op.LINEAR, atoms, INDEX, (scales, offset), lo, hi)


def _recombine_symbolic(terms: Sequence[tuple[Expr, int]], offset: int) -> Expr | None:
    """Rewrite `x // d * d * c + x % d * c` as `x * c`, where d or c may be a run-time size."""
    bases = [symbolic_bounds.split_product(atom)[0] for atom, _ in terms]
    remainders = [x for x in bases if x is not None and x.op in (Op.MOD, Op.REMAINDER)]
    if not remainders:
        return None
    coefficients = symbolic_bounds.collect_term_coefficients(terms, offset)
    for remainder in remainders:
        dividend, divisor, scale = (
            remainder.args[0],
            get_divisor(remainder),
            coefficients[remainder],
        )
        quotient = floordiv(dividend, divisor)
        for atom, coefficient in get_terms(quotient)[0].items():
            is_division = atom.op in (Op.FLOORDIV, Op.QUOTIENT)
            if is_division and coefficients.get(atom) == coefficient * scale * divisor:
                corrections = [
                    (mul(remainder, to_index(scale)), -1),
                    (mul(quotient, to_index(scale * divisor)), -1),
                    (mul(dividend, to_index(scale)), 1),
                ]
                return make_linear([*terms, *corrections], offset)
    return None


def get_divisor(division: Expr) -> Size:
    """Return the divisor of a FLOORDIV, MOD, QUOTIENT or REMAINDER."""
    if division.op in (Op.FLOORDIV, Op.MOD):
        return division.divisor
    return symbolic_bounds.collect_coefficients(division.args[1])[None]


def _recombine_div_mod(
    remainder: Expr, scale: int, coefficients: Terms, offset: int
) -> Expr | None:
    """Rewrite `x // c * c + x % c` as x in a sum, or return None if the quotient is absent.

    The sum is `coefficients` and `offset`, and `remainder` is its atom x % c, with coefficient
    `scale`. This gives a fused loop over a dense tensor a constant stride.
    """
    dividend, divisor = remainder.args[0], remainder.divisor
    quotient = floordiv(dividend, divisor)
    for atom, coefficient in get_terms(quotient)[0].items():
        if atom.op is Op.FLOORDIV and coefficients.get(atom) == coefficient * scale * divisor:
            corrections = [(remainder, -scale), (quotient, -scale * divisor), (dividend, scale)]
            return make_linear([*coefficients.items(), *corrections], offset)
    return None


@_memoize_rule
def add(a: Index, b: Index) -> Expr:
    return make_linear(((to_index(a), 1), (to_index(b), 1)))


@_memoize_rule
def sub(a: Index, b: Index) -> Expr:
    return make_linear(((to_index(a), 1), (to_index(b), -1)))


@_memoize_rule
def mul(a: Expr, b: Expr) -> Expr:
    if a.is_const or b.is_const:
        return make_linear([(b, a.value) if a.is_const else (a, b.value)])
    for index, other in ((a, b), (b, a)):
        if (factor := to_size(other)) is not None:
            coefficients = symbolic_bounds.collect_coefficients(index)
            return _build_sum({base: scale * factor for base, scale in coefficients.items()})
    return _make_product(a, b)


def _build_sum(coefficients: symbolic_bounds.Coefficients) -> Expr:
    """Return the index whose `collect_coefficients` are `coefficients`."""
    parts = []
    for base, coefficient in coefficients.items():
        if base is None:
            parts.append((to_index(coefficient), 1))
        else:
            monomials, constant = get_terms(to_index(coefficient))
            parts += [(_make_product(base, size), scale) for size, scale in monomials.items()]
            parts.append((base, constant))
    return make_linear(parts)


def _make_product(a: Expr, b: Expr) -> Expr:
    bound_products = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    return make_node(Op.MUL, (a, b), INDEX, None, min(bound_products), max(bound_products))


def compute_offset(indices: Sequence[Index], strides: Sequence[Size]) -> Expr:
    """Return the offset, in elements, of `indices` in a layout with `strides`."""
    return make_linear(
        (mul(index, to_index(stride)), 1) if isinstance(stride, SymbolicSize) else (index, stride)
        for index, stride in zip(map(to_index, indices), strides, strict=True)
    )


@overload
def compute_dense_strides(shape: Sequence[int]) -> tuple[int, ...]: ...
@overload
def compute_dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]: ...
def compute_dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    """Return the row-major strides of `shape`, in elements."""
    return tuple(sizes.compute_product(shape[axis + 1 :]) for axis in range(len(shape)))


def unravel_index(flat: Index, shape: Sequence[Size]) -> tuple[Expr, ...]:
    """Return the row-major coordinates of the offset `flat`, which must lie inside `shape`."""
    extents = [extent or 1 for extent in shape]
    outermost_axis = next((axis for axis, extent in enumerate(extents) if extent != 1), None)
    coordinates, quotient = [], to_index(flat)
    for axis, extent in reversed(list(enumerate(extents))):
        coordinates.append(quotient if axis == outermost_axis else mod(quotient, extent))
        quotient = floordiv(quotient, extent)
    return tuple(reversed(coordinates))


def _divide_by_size(index: Expr, divisor: SymbolicSize) -> tuple[Expr, Expr]:
    """Return the quotient and the remainder of `index` by the run-time size `divisor`."""
    if (dividend := to_size(index)) is not None:
        return to_index(dividend // divisor), to_index(dividend % divisor)
    if sizes.get_min(divisor) < 0:
        raise UserError(
            f"the divisor of an index must not be negative, but {divisor} has minimum "
            f"{sizes.get_min(divisor)}"
        )
    coefficients = symbolic_bounds.collect_coefficients(index)
    quotients = {base: sizes.divide_exactly(x, divisor) for base, x in coefficients.items()}
    quotient = _build_sum({base: x for base, x in quotients.items() if x is not None})
    rest = _build_sum({base: x for base, x in coefficients.items() if quotients[base] is None})
    if is_within(rest, divisor):
        return quotient, rest
    args, max_divisor = (rest, to_index(divisor)), sizes.get_max(divisor)
    lo = min(rest.lo // max(sizes.get_min(divisor), 1), 0)
    hi = max(min(map(sizes.get_max, symbolic_bounds.list_quotient_bounds(rest, divisor))), 0)
    return (
        add(quotient, make_node(Op.QUOTIENT, args, INDEX, None, lo, hi)),
        make_node(Op.REMAINDER, args, INDEX, None, 0, max_divisor - 1),
    )


def _split_by_divisor(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Return (q, r) with `index` = q * `divisor` + r, where q collects all divisible terms."""
    if not isinstance(divisor, int) or divisor < 1:
        raise UserError(f"the divisor of an index must be a positive Python int, got {divisor!r}")
    parts, offset = get_terms(to_index(index))
    divisible_terms = [
        (atom, scale // divisor) for atom, scale in parts.items() if scale % divisor == 0
    ]
    remaining_terms = [(atom, scale) for atom, scale in parts.items() if scale % divisor]
    return make_linear(divisible_terms, offset // divisor), make_linear(
        remaining_terms, offset % divisor
    )


def _find_common_factor(index: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """Return (g, q, r) with `index` = q * g + r and 0 <= r < g, where g divides `divisor`."""
    factors = {math.gcd(scale, divisor) for scale in get_terms(index)[0].values()}
    for factor in sorted(factors - {1}, reverse=True):
        quotient, remainder = _split_by_divisor(index, factor)
        if remainder.lo >= 0 and remainder.hi < factor:
            return factor, quotient, remainder
    return None


@_memoize_rule
def floordiv(index: Expr, divisor: Size) -> Expr:
    """Return the floored quotient of `index` by `divisor`, simplified."""
    if isinstance(divisor, SymbolicSize):
        return _divide_by_size(index, divisor)[0]
    quotient, remainder = _split_by_divisor(index, divisor)
    lo, hi = remainder.lo // divisor, remainder.hi // divisor
    if lo == hi:
        return add(quotient, lo)
    if remainder.is_symbolic and (size := to_size(remainder)) is not None:
        return add(quotient, size // divisor)
    if remainder.op is Op.FLOORDIV:
        return add(quotient, floordiv(remainder.args[0], remainder.divisor * divisor))
    if remainder.op is Op.MOD and remainder.divisor % divisor == 0:
        return add(
            quotient, mod(floordiv(remainder.args[0], divisor), remainder.divisor // divisor)
        )
    if factorization := _find_common_factor(remainder, divisor):
        return add(quotient, floordiv(factorization[1], divisor // factorization[0]))
    return add(quotient, make_node(Op.FLOORDIV, (remainder,), INDEX, divisor, lo, hi))


@_memoize_rule
def mod(index: Expr, divisor: Size) -> Expr:
    """Return `index` % `divisor`, simplified."""
    if isinstance(divisor, SymbolicSize):
        return _divide_by_size(index, divisor)[1]
    _, remainder = _split_by_divisor(index, divisor)
    if remainder.lo // divisor == remainder.hi // divisor:
        return sub(remainder, remainder.lo // divisor * divisor)
    if remainder.op is Op.MOD and remainder.divisor % divisor == 0:
        return mod(remainder.args[0], divisor)
    if factorization := _find_common_factor(remainder, divisor):
        factor, quotient, low_part = factorization
        return make_linear([(mod(quotient, divisor // factor), factor), (low_part, 1)])
    return make_node(Op.MOD, (remainder,), INDEX, divisor, 0, divisor - 1)


def ceildiv(index: Expr, divisor: Size) -> Expr:
    return floordiv(add(index, divisor - 1), divisor)


@_memoize_rule
def _make_min_max(op: Op, a: Expr, b: Expr) -> Expr:
    difference = sub(a, b)
    if difference.hi <= 0 or difference.lo >= 0:
        return a if (difference.hi <= 0) == (op is Op.MIN) else b
    if difference.is_symbolic:
        a_size, b_size = to_size(a), to_size(b)
        if a_size is not None and b_size is not None:
            return to_index((sizes.minimum if op is Op.MIN else sizes.maximum)(a_size, b_size))
        for lower, upper in ((a, b), (b, a)):
            # A redundant minimum with a size stays if it tightens `hi`, which sizes tiles.
            is_bound = op is Op.MIN and not upper.free_variables and upper.hi < lower.hi
            if not is_bound and symbolic_bounds.is_at_most(sub(lower, upper), 0):
                return lower if op is Op.MIN else upper
    for outer, inner in ((a, b), (b, a)):
        if outer.op == op and inner in set(outer.args):
            return outer
    select_bound = min if op is Op.MIN else max
    args = (a, b) if a.sort_key <= b.sort_key else (b, a)
    return make_node(op, args, INDEX, None, select_bound(a.lo, b.lo), select_bound(a.hi, b.hi))


def minimum(a: Index, b: Index) -> Expr:
    return _make_min_max(Op.MIN, to_index(a), to_index(b))


def maximum(a: Index, b: Index) -> Expr:
    return _make_min_max(Op.MAX, to_index(a), to_index(b))


@_memoize_rule
def make_bool(value: bool) -> Expr:
    return make_node(Op.CONST, (), BOOL, value)


@_memoize_rule
def less(a: Index, b: Index) -> Expr:
    """Return the condition `a` < `b`, constant-folded if the operands' bounds determine it."""
    difference = sub(a, b)
    if difference.hi < 0 or difference.lo >= 0:
        return make_bool(difference.hi < 0)
    if difference.is_symbolic:
        if symbolic_bounds.is_at_most(difference, -1):
            return make_bool(True)
        if symbolic_bounds.is_at_least(difference, 0):
            return make_bool(False)
    return _make_comparison(Op.LT, difference)


def is_within(index: Expr, extent: Size) -> bool:
    """Return whether `index` is proven to lie in range(`extent`)."""
    if not index.is_symbolic and isinstance(extent, int):
        return index.lo >= 0 and index.hi < extent
    return less(-1, index) is less(index, extent) is make_bool(True)


def may_divide_by_zero(index: Expr) -> bool:
    """Return whether `index` divides by a size that can be 0, which invalidates its bounds."""
    nodes = iterate_nodes([index], attrgetter("is_symbolic"))
    return any(x.op in (Op.QUOTIENT, Op.REMAINDER) and x.args[1].lo < 1 for x in nodes)


def equal(a: Index, b: Index) -> Expr:
    """Return the condition `a` == `b`, constant-folded if the operands' bounds determine it."""
    difference = sub(a, b)
    if difference.is_const or difference.lo > 0 or difference.hi < 0:
        return make_bool(difference.lo == difference.hi == 0)
    return _make_comparison(Op.EQ, difference)


def _make_comparison(op: Op, difference: Expr) -> Expr:
    """Return the comparison `op` of `difference` with 0, with the constant on the right.

    Unrolled copies of a comparison then share their left operand.
    """
    parts, offset = get_terms(difference)
    return make_node(op, (make_linear(parts.items()), const(-offset)), BOOL)

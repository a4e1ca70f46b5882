"""Inference of the constraints on dynamic input sizes that a model's operators require."""

import bisect
import itertools
import logging
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import tir
from loopwright_runtime import UserError
from relay_like.ir import ShapeMismatchError
from relay_like.ir.expr import Var
from tir import Size, sizes
from tir.ir.sizes import Bindings, Operation, Symbol

LOGGER = logging.getLogger("loopwright")
MAX_PERIOD = 1 << 16
MAX_OFFSET_MULTIPLE = 64  # Larger multiples are tried only with a remainder of 0.


class UnboundSymbolsError(UserError):
    """No operator determines `symbols`, and the user specified no range for them."""

    def __init__(self, symbols: Collection[Symbol]) -> None:
        super().__init__(f"the dimensions {[x.name for x in symbols]} need a size or a range")
        self.symbols = symbols


def convert_with_constraints[Result](
    inputs: Sequence[Var],
    convert: Callable[[list[Var]], Result],
    unbound: Collection[Symbol] = (),
) -> Result:
    """Return `convert(inputs)`, after constraining the inputs' symbols as its operators require.

    If that fails, but succeeds for narrower ranges, the error reports them. The symbols in
    `unbound` have provisional ranges, so each must be derived from the other symbols.
    """
    try:
        result, notices = _convert_until_consistent(inputs, convert, unbound)
    except UnboundSymbolsError:
        raise
    except UserError as error:
        if advice := _suggest_ranges(inputs, convert, unbound):
            raise UserError(f"{error}\n{advice}") from None
        raise
    for notice in notices:
        LOGGER.warning("notice: %s", notice)
    return result


def _get_axis_sizes(inputs: Sequence[Var]) -> list[Size]:
    return list(dict.fromkeys(size for x in inputs for size in x.shape))


def _substitute_inputs(inputs: Sequence[Var], bindings: Bindings) -> list[Var]:
    return [Var(x.name, tir.substitute_sizes(x.type, bindings)) for x in inputs]


def _convert_until_consistent[Result](
    inputs: Sequence[Var], convert: Callable[[list[Var]], Result], unbound: Collection[Symbol]
) -> tuple[Result, list[str]]:
    """Return the result of `convert`, and a description of each symbol that was constrained."""
    solution = {symbol: symbol.size for symbol in sizes.find_symbols(_get_axis_sizes(inputs))}
    causes: dict[Symbol, str] = {}
    while True:
        constrained = _substitute_inputs(inputs, solution)
        pending = [symbol for symbol in unbound if solution[symbol] == symbol.size]
        try:
            result = convert(constrained)
        except UserError as error:
            bindings = None
            if isinstance(error, ShapeMismatchError):
                axis_sizes = _get_axis_sizes(constrained)
                bindings = _find_constraint(error.left, error.right, axis_sizes, pending)
            if bindings is None and pending:
                raise UnboundSymbolsError(pending) from None
            if bindings is None:
                raise
            for symbol, size in solution.items():
                solution[symbol] = sizes.substitute_symbols(size, bindings)
                if solution[symbol] != size and symbol not in unbound:
                    causes[symbol] = str(error).partition(": ")[0]
        else:
            if pending:
                raise UnboundSymbolsError(pending)
            return result, [
                f"{cause} requires {symbol.name} = {size}, so the model accepts only sizes of "
                f"that form, from {sizes.get_min(size)} to {sizes.get_max(size)}"
                for symbol, cause in causes.items()
                for size in [solution[symbol]]
            ]


def _find_constraint(
    left: Size, right: Size, axis_sizes: Sequence[Size], unbound: Collection[Symbol]
) -> Bindings | None:
    """Return the weakest substitution of the inputs' symbols that makes `left` equal `right`."""

    def is_solution(bindings: Bindings) -> bool:
        return sizes.are_equal(sizes.substitute_symbols(left - right, bindings), 0)

    symbols = sizes.find_symbols([left, right])
    if pending := [symbol for symbol in symbols if symbol in unbound]:
        definitions = ({x: size} for x, size in _list_definitions(pending, left, right))
        return next(filter(is_solution, definitions), None)
    replaceable = [symbol for symbol in symbols if symbol.size in axis_sizes]
    ties = list(_list_ties(symbols, replaceable, axis_sizes))
    derivations = list_derivations(replaceable, left, right)
    candidates = (*ties, *_list_ties(symbols, replaceable, (left, right)), *derivations)
    if solution := next(filter(is_solution, candidates), None):
        return solution
    for tie in ({}, *ties):
        difference = sizes.substitute_symbols(left - right, tie)
        for multiples in _list_multiples(difference, sizes.find_symbols(axis_sizes)):
            if sizes.are_equal(sizes.substitute_symbols(difference, multiples), 0):
                tied = {x: sizes.substitute_symbols(size, multiples) for x, size in tie.items()}
                return {**multiples, **tied}
    return None


def list_derivations(symbols: Sequence[Symbol], left: Size, right: Size) -> Iterator[Bindings]:
    """Yield the results of `_list_definitions` whose range overlaps the defined symbol's range."""
    for symbol, size in _list_definitions(symbols, left, right):
        if sizes.get_min(size) <= symbol.max and symbol.min <= sizes.get_max(size):
            yield {symbol: size}


def _list_definitions(
    symbols: Sequence[Symbol], left: Size, right: Size
) -> Iterator[tuple[Symbol, Size]]:
    """Pair each of `symbols` with sizes in other symbols that may make `left` equal `right`.

    For example, the length of a decoder's attention mask is `past + length`.
    """
    for symbol in symbols:
        solved = (symbol.size + left - right, symbol.size + right - left)
        for size in (left, right, *filter(sizes.is_increasing_linear, solved)):
            operands = sizes.find_symbols([size])
            if operands and symbol not in operands and sizes.get_min(size) >= 0:
                yield symbol, size


def _narrow_symbol(symbol: Symbol, lowest: int, highest: int) -> Symbol:
    return Symbol(symbol.name, lowest, highest, min(max(symbol.typical, lowest), highest))


def _list_ties(
    symbols: Sequence[Symbol], replaceable: Sequence[Symbol], candidates: Sequence[Size]
) -> Iterator[Bindings]:
    """Yield the substitutions of a linear size in `candidates` for a symbol in `replaceable`.

    The size's symbol is one of `symbols`, and is narrowed to respect the replaced symbol's range.
    """
    for size, replaced in itertools.product(candidates, replaceable):
        match sizes.split_linear_size(size):
            case (kept, scale, offset) if kept in symbols and kept != replaced and scale > 0:
                lowest = max(kept.min, sizes.ceildiv(replaced.min - offset, scale))
                highest = min(kept.max, (replaced.max - offset) // scale)
                if lowest <= highest:
                    narrowed = _narrow_symbol(kept, lowest, highest).size
                    yield {kept: narrowed, replaced: scale * narrowed + offset}


def _compute_period(size: Size) -> int:
    """Return a number whose multiples make every division by a constant in `size` exact."""
    periods = [
        math.lcm(_compute_period(atom.left), _compute_period(atom.right))
        * (atom.right if atom.kind == "floordiv" and isinstance(atom.right, int) else 1)
        for monomial, _ in sizes.get_terms(size)
        for atom in monomial
        if isinstance(atom, Operation)
    ]
    return math.lcm(*periods)


def _list_multiples(size: Size, input_symbols: Sequence[Symbol]) -> Iterator[Bindings]:
    """Yield the substitutions of `multiple * quotient + offset` for the symbols of `size`.

    Substitutions without an offset come first, followed by those that allow the most sizes.
    """
    period, symbols = _compute_period(size), sizes.find_symbols([size])
    multiples = [n for n in range(2, min(period, MAX_PERIOD) + 1) if period % n == 0]
    classes = [(multiple, 0) for multiple in multiples]
    classes += [
        (n, offset) for n in multiples if n <= MAX_OFFSET_MULTIPLE for offset in range(1, n)
    ]
    used_names = {symbol.name for symbol in input_symbols}
    for (multiple, offset), count in itertools.product(classes, range(1, len(symbols) + 1)):
        for selected in itertools.combinations(symbols, count):
            quotients = {x: _make_quotient(x, multiple, offset, used_names) for x in selected}
            if all(quotient.min < quotient.max for quotient in quotients.values()):
                yield {x: multiple * quotient.size + offset for x, quotient in quotients.items()}


def _make_quotient(symbol: Symbol, multiple: int, offset: int, used_names: set[str]) -> Symbol:
    """Return the symbol for `(symbol - offset) / multiple`, such as height_div_16 for height."""
    parts = re.fullmatch(r"(.*)_div_(\d+)", symbol.name)
    name = (
        f"{parts[1]}_div_{int(parts[2]) * multiple}" if parts else f"{symbol.name}_div_{multiple}"
    )
    while name in used_names:
        name += "_"
    quotient = replace(symbol, name=name, typical=round((symbol.typical - offset) / multiple))
    lowest = sizes.ceildiv(symbol.min - offset, multiple)
    return _narrow_symbol(quotient, lowest, (symbol.max - offset) // multiple)


def _suggest_ranges(
    inputs: Sequence[Var], convert: Callable[[list[Var]], object], unbound: Collection[Symbol]
) -> str | None:
    """Return a hint to raise minima or lower maxima, if `convert` succeeds with those ranges."""

    def is_convertible(ranges: dict[Symbol, tuple[int, int]]) -> bool:
        bindings = {x: _narrow_symbol(x, *bounds).size for x, bounds in ranges.items()}
        try:
            _convert_until_consistent(_substitute_inputs(inputs, bindings), convert, unbound)
        except UserError:
            return False
        return True

    def widen_range(
        ranges: dict[Symbol, tuple[int, int]], symbol: Symbol, raises_minimum: bool
    ) -> tuple[int, int]:
        """Return the widest convertible range of `symbol`, given the other symbols' `ranges`."""
        lowest, highest = ranges[symbol]

        def get_range(step: int) -> tuple[int, int]:
            return (symbol.min + step, highest) if raises_minimum else (lowest, symbol.max - step)

        def is_valid_step(step: int) -> bool:
            return is_convertible(ranges | {symbol: get_range(step)})

        steps = range(lowest - symbol.min + symbol.max - highest)
        return get_range(0 if is_valid_step(0) else bisect.bisect(steps, False, key=is_valid_step))

    symbols = [x for x in sizes.find_symbols(_get_axis_sizes(inputs)) if x not in unbound]
    for raises_minimum in (True, False) if symbols else ():
        ranges = {
            x: (x.max - sizes.ceildiv(x.max - x.min, 8), x.max)
            if raises_minimum
            else (x.min, x.min + 1)
            for x in symbols
        }
        if is_convertible(ranges):
            for symbol in symbols:
                ranges[symbol] = widen_range(ranges, symbol, raises_minimum)
            changes = [
                f"the minimum of {x.name} raised to {lowest}"
                if raises_minimum
                else f"the maximum of {x.name} lowered to {highest}"
                for x, (lowest, highest) in ranges.items()
                if (lowest, highest) != (x.min, x.max)
            ]
            return f"The model imports with {' and '.join(changes)}."
    return None

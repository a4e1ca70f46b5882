"""Store sizes in a library's description as JSON formulas over the extents of its inputs.

A formula is an integer, ["axis", input index, axis], or [operator name, formula, formula, ...].
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tir import Size, sizes
from tir.ir.sizes import Atom, Symbol
from tir.linker.program import SymbolSource

type Formula = int | list[Any]

_OPERATORS: Mapping[str, Callable[[list[int]], int]] = {
    "add": sum,
    "mul": math.prod,
    "min": min,
    "max": max,
    "floordiv": lambda operands: operands[0] // (operands[1] or 1),
}


def serialize_size(size: Size, sources: Mapping[Symbol, SymbolSource]) -> Formula:
    """Return the formula of `size`. `sources` maps symbols to input axes. Others are typical."""

    def serialize_atom(atom: Atom) -> Formula:
        if not isinstance(atom, Symbol):
            return [atom.kind, *(serialize_size(side, sources) for side in (atom.left, atom.right))]
        if (source := sources.get(atom)) is None:
            return atom.typical
        extent = ["axis", source.input_index, source.axis]
        if (source.scale, source.offset) == (1, 0):
            return extent
        return ["floordiv", ["add", extent, -source.offset], source.scale]

    if isinstance(size, int):
        return size
    terms = sizes.get_terms(size)
    return ["add", *(["mul", scale, *map(serialize_atom, atoms)] for atoms, scale in terms)]


def evaluate_formula(formula: Formula, input_shapes: Sequence[Sequence[int]]) -> int:
    """Return the value of `formula` for a run on inputs with `input_shapes`."""
    match formula:
        case int():
            return formula
        case ["axis", int(input_index), int(axis)]:
            return input_shapes[input_index][axis]
    name, *operands = formula
    return _OPERATORS[name]([evaluate_formula(operand, input_shapes) for operand in operands])

"""The conditions on input dimensions under which a traced program is valid."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from relay_like.frontend.pytorch.symbolic import (
    MAX_GRID_POINTS,
    SizeTranslator,
    get_expression,
    get_traced_value,
    is_size_scalar,
    make_grid,
)
from tir import Size, sizes

Shapes = Mapping[str, tuple[Size, ...]]  # by input name


def get_input_examples(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """Return the fake tensor of each tensor input of `program`, by name."""
    specs = program.graph_signature.input_specs
    nodes = zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return {
        node.name: node.meta["val"]
        for spec, node in nodes
        if spec.kind == InputKind.USER_INPUT and isinstance(node.meta.get("val"), torch.Tensor)
    }


def is_size_assertion(node: Node) -> bool:
    """Return whether `node` asserts a condition that depends only on input dimensions."""
    return node.target is torch.ops.aten._assert_scalar.default and all(
        is_size_scalar(operand.meta.get("val")) for operand in node.all_input_nodes
    )


def collect_guards(program: ExportedProgram) -> list[Any]:
    """Return the sympy conditions that tracing assumed, and those that `program` asserts."""
    symbolic_sizes: list[Any] = [
        size
        for example in get_input_examples(program).values()
        for size in example.shape
        if isinstance(size, torch.SymInt)
    ]
    if not symbolic_sizes:
        return []
    shape_env = symbolic_sizes[0].node.shape_env
    guards = [guard.expr for guard in shape_env.guards]
    guards += [item.expr for items in shape_env.deferred_runtime_asserts.values() for item in items]
    for node in filter(is_size_assertion, program.graph.nodes):
        guards += [get_expression(operand.meta["val"]) for operand in node.all_input_nodes]
    for size in symbolic_sizes:
        if (symbol := size.node.expr).is_Symbol:
            bounds = shape_env.var_to_range[symbol]
            guards += [symbol >= bounds.lower]
            guards += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    replaced = (shape_env.replace(guard) for guard in guards if not free_unbacked_symbols(guard))
    return [guard for guard in dict.fromkeys(replaced) if guard is not sympy.true]


def make_translator(program: ExportedProgram, shapes: Shapes) -> SizeTranslator:
    """Return a translator that binds each of torch's symbols to its first axis in `shapes`."""
    bindings: dict[Any, Size] = {}
    for name, example in get_input_examples(program).items():
        for traced, declared in zip(example.shape, shapes.get(name, ()), strict=False):
            if (expression := get_expression(traced)).is_Symbol:
                bindings.setdefault(expression, declared)
    return SizeTranslator(bindings)


def find_shape_symbols(shapes: Shapes) -> tuple[sizes.Symbol, ...]:
    return sizes.find_symbols(size for shape in shapes.values() for size in shape)


def substitute_shapes(shapes: Shapes, bindings: sizes.Bindings) -> Shapes:
    return {
        name: tuple(sizes.substitute_symbols(size, bindings) for size in shape)
        for name, shape in shapes.items()
    }


def restrict_symbol(symbol: sizes.Symbol, lowest: int, highest: int, step: int = 1) -> Size:
    """Return a size with every `step`-th value from `lowest` to `highest`, to replace `symbol`."""
    first, last = lowest // step, highest // step
    typical = min(max(symbol.typical // step, first), last)
    name = symbol.name if step == 1 else f"{symbol.name}_div_{step}"
    return step * sizes.Symbol(name, first, last, typical).size + lowest % step


def tie_dimensions(program: ExportedProgram, shapes: Shapes) -> Shapes:
    """Return `shapes` with the symbols that tracing found constant or dependent substituted."""
    for name, example in get_input_examples(program).items():
        for axis, traced in enumerate(example.shape):
            declared = shapes[name][axis]
            required = make_translator(program, shapes).translate_size(get_expression(traced))
            if declared == required:
                continue
            for size, value in ((declared, required), (required, declared)):
                symbols = sizes.find_symbols([size])
                if not symbols or size != symbols[0].size:
                    continue
                others = sizes.find_symbols([value])
                if symbols[0] in others:
                    continue
                shapes = substitute_shapes(shapes, {symbols[0]: value})
                if len(others) == 1:
                    limits = [value - symbols[0].min, symbols[0].max - value]
                    shapes = _narrow_symbol(program, shapes, others[0], limits)
                break
    return shapes


def narrow_ranges(program: ExportedProgram, shapes: Shapes, guards: Sequence[Any]) -> Shapes:
    """Return `shapes` restricted to the values that satisfy the single-symbol `guards`."""
    translator = make_translator(program, shapes)
    slacks = [
        translator.translate_condition(guard)
        for guard in guards
        if guard.free_symbols <= translator.bindings.keys()
    ]
    for symbol in find_shape_symbols(shapes):
        relevant = [slack for slack in slacks if sizes.find_symbols([slack]) == (symbol,)]
        shapes = _narrow_symbol(program, shapes, symbol, relevant)
    return shapes


def _narrow_symbol(
    program: ExportedProgram, shapes: Shapes, symbol: sizes.Symbol, slacks: Iterable[Size]
) -> Shapes:
    """Restrict `symbol` to an arithmetic progression on which no slack is negative.

    The progression nearest to the traced value is selected. Only values within `MAX_GRID_POINTS` of
    the symbol's minimum are tested, so the caller must still verify the guards.
    """
    slacks = [slack for slack in slacks if sizes.get_min(slack) < 0]
    if not slacks:
        return shapes
    values = np.arange(symbol.min, min(symbol.max + 1, symbol.min + MAX_GRID_POINTS))
    conditions = [sizes.evaluate_size(slack, {symbol: values}) >= 0 for slack in slacks]
    valid = values[np.all(conditions, axis=0)]
    if not valid.size:
        return shapes
    step = int(np.gcd.reduce(np.diff(valid))) or 1
    traced = _solve_traced_value(program, shapes, symbol)
    runs = np.split(valid, np.flatnonzero(np.diff(valid) != step) + 1)
    run = min(runs, key=lambda run: max(int(run[0]) - traced, traced - int(run[-1])))
    lowest, highest = int(run[0]), int(run[-1])
    if highest + step > values[-1]:
        highest += (symbol.max - highest) // step * step
    return substitute_shapes(shapes, {symbol: restrict_symbol(symbol, lowest, highest, step)})


def _solve_traced_value(program: ExportedProgram, shapes: Shapes, symbol: sizes.Symbol) -> int:
    for name, example in get_input_examples(program).items():
        for traced, declared in zip(example.shape, shapes[name], strict=True):
            if (linear := sizes.split_linear_size(declared)) and linear[0] == symbol:
                return (int(get_traced_value(traced)) - linear[2]) // linear[1]
    return symbol.typical


def _exclude_proven_values(slack: Size, symbol: sizes.Symbol) -> sizes.Symbol:
    """Return `symbol` without an upper part of its range in which `slack` is never negative."""
    for exponent in range((symbol.max - symbol.min).bit_length()):
        start = symbol.min + 2**exponent
        upper_part = restrict_symbol(symbol, start, symbol.max)
        if sizes.get_min(sizes.substitute_symbols(slack, {symbol: upper_part})) >= 0:
            return sizes.Symbol(symbol.name, symbol.min, start - 1, symbol.min)
    return symbol


def find_violations(slack: Size) -> list[dict[sizes.Symbol, int]] | None:
    """Return the first and last values of the symbols at which `slack` is negative.

    The list is empty if there are none. The result is None if the ranges are too large to decide.
    """
    if sizes.get_min(slack) >= 0:
        return []
    symbols = sizes.find_symbols([slack])
    narrowed = tuple(_exclude_proven_values(slack, symbol) for symbol in symbols)
    if (grid := make_grid(narrowed)) is None:
        return None
    shape = [symbol.max - symbol.min + 1 for symbol in narrowed]
    values = dict(zip(symbols, grid.values(), strict=True))
    is_violated = np.broadcast_to(sizes.evaluate_size(slack, values) < 0, shape)
    indices = np.flatnonzero(is_violated)
    return [
        {
            symbol: symbol.min + int(offset)
            for symbol, offset in zip(symbols, np.unravel_index(index, shape or 1), strict=False)
        }
        for index in (indices[[0, -1]] if indices.size else ())
    ]

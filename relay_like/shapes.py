"""Find, bind and replace the symbols in a module's shapes."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

import tir
from loopwright_runtime import UserError
from relay_like.ir.expr import Array, Call, Expr, Function, Module, Var, list_functions, list_nodes
from relay_like.ops.control.loops import While
from relay_like.ops.views import Reshape, match_element_count
from tir import Size, sizes
from tir.ir.sizes import Bindings, Symbol


def find_module_symbols(mod: Module) -> tuple[Symbol, ...]:
    """Return the symbols in the input and state shapes of `mod`, in order of occurrence."""
    return sizes.find_symbols(extent for x in mod.main.variables for extent in x.shape)


def find_internal_symbols(mod: Module) -> list[Symbol]:
    """Return the symbols that a run of `mod` computes: data-dependent sizes and loop indices."""
    symbols = []
    for function in list_functions(mod.main):
        symbols += [definition.symbol for definition in function.size_definitions]
        calls = (node for node in list_nodes(function.roots) if isinstance(node, Call))
        symbols += [call.op.index for call in calls if isinstance(call.op, While)]
    return list(dict.fromkeys(symbols))


def get_typical_bindings(mod: Module) -> dict[Symbol, int]:
    """Map each symbol of `mod` to its typical value."""
    return {symbol: symbol.typical for symbol in find_module_symbols(mod)}


def bind_symbols(mod: Module, feeds: Mapping[str, Array]) -> dict[Symbol, int]:
    """Return the value of each symbol of `mod`, solved from the shapes of the arrays in `feeds`.

    `feeds` may include states. A symbol that only the other states have is at its minimum.
    """
    dynamic_inputs = [param for param in mod.main.params if not sizes.is_static(param.shape)]
    if missing := [param.name for param in dynamic_inputs if param.name not in feeds]:
        raise UserError(f"the inputs {missing[:20]} are missing; got {list(feeds)[:20]}")
    for param in dynamic_inputs:
        validate_value(param, feeds[param.name], "input")
    known = [x for x in mod.main.variables if x.name in feeds]
    linear = (sizes.split_linear_size(extent) for x in known for extent in x.shape)
    solved = {parts[0] for parts in linear if parts}
    state_extents = (extent for state in mod.main.states for extent in state.var.shape)
    initial = {x: x.min for x in sizes.find_symbols(state_extents) if x not in solved}
    return initial | sizes.bind_symbols(
        (x.name, tir.substitute_sizes(x.shape, initial), np.shape(feeds[x.name])) for x in known
    )


def validate_value(param: Var, value: Array, role: str) -> Array:
    """Return `value` as an array, if it has the dtype, rank and static extents of `param`."""
    array = np.asarray(value)
    extents = zip(param.shape, array.shape, strict=False)
    if (array.ndim, array.dtype.name) != (param.ndim, param.dtype) or any(
        isinstance(expected, int) and expected != actual for expected, actual in extents
    ):
        raise UserError(
            f"{role} {param.name!r} must be {param.dtype} of shape {param.shape}, "
            f"got {array.dtype.name} of shape {array.shape}"
        )
    return array


def substitute_module(mod: Module, bindings: Bindings) -> Module:
    """Return `mod` with each symbol in `bindings` replaced by its bound value."""
    return Module(_substitute_function(mod.main, bindings)) if bindings else mod


def _substitute_function(function: Function, bindings: Bindings) -> Function:
    def rename_symbol(symbol: Symbol) -> Symbol:
        renamed = sizes.find_symbols([bindings.get(symbol, 0)])
        return renamed[0] if renamed else symbol

    variables = {x: Var(x.name, tir.substitute_sizes(x.type, bindings)) for x in function.variables}
    rewritten: dict[Expr, Expr] = dict(variables.items())
    for node in list_nodes(function.roots):
        if isinstance(node, Call) and not node.is_constant:
            args = tuple(rewritten.get(arg, arg) for arg in node.args)
            op = tir.substitute_sizes(node.op, bindings)
            if isinstance(op, While):
                op = replace(op, index=rename_symbol(op.index))
            op = op.with_bodies([_substitute_function(body, bindings) for body in op.bodies])
            if isinstance(op, Reshape):
                args = (match_element_count(args[0], op.shape),)
            rewritten[node] = Call(op, args, node.sources)
    result = function.with_roots(rewritten.get(x, x) for x in function.roots)
    return replace(
        result,
        params=tuple(variables[x] for x in function.params),
        size_definitions=tuple(
            replace(x, symbol=rename_symbol(x.symbol)) for x in result.size_definitions
        ),
        states=tuple(replace(x, var=variables[x.var]) for x in result.states),
    )


def name_anonymous_symbols(mod: Module) -> Module:
    """Name each anonymous symbol of `mod` after the first input and axis that determine it.

    The symbols that a run computes are numbered.
    """
    internal = find_internal_symbols(mod)
    used_names = {symbol.name for symbol in (*find_module_symbols(mod), *internal)}
    stems = [
        (parts[0], re.sub(r"\W", "_", f"{x.name}_dim{axis}", flags=re.ASCII))
        for x in mod.main.variables
        for axis, extent in enumerate(x.shape)
        if (parts := sizes.split_linear_size(extent))
    ]
    stems += [(symbol, f"size{number}") for number, symbol in enumerate(internal)]
    bindings: dict[Symbol, Size] = {}
    for symbol, name in stems:
        if symbol.is_anonymous and symbol not in bindings:
            while name in used_names:
                name += "_"
            used_names.add(name)
            bindings[symbol] = Symbol(name, symbol.min, symbol.max, symbol.typical).size
    return substitute_module(mod, bindings)

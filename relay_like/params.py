"""Convert weights between constants in a module and entries of `params`."""

from collections.abc import Mapping

import numpy as np

import tir
from loopwright_runtime import UserError
from relay_like.ir.expr import (
    Array,
    Constant,
    Expr,
    Module,
    State,
    Var,
    const,
    list_nodes,
    substitute_nodes,
)
from relay_like.ops.control.random_state import attach_random_state
from relay_like.shapes import bind_symbols, name_anonymous_symbols, validate_value
from tir import sizes
from tir.ir.sizes import Bindings


def extract_params(mod: Module, names: Mapping[Constant, str]) -> tuple[Module, dict[str, Array]]:
    """Convert the constants of `mod` in `names` to parameters, the form that importers return."""
    used_names = {param.name for param in mod.main.variables}
    weights: dict[Expr, Var] = {}
    params: dict[str, Array] = {}
    for node in list_nodes(mod.main.roots):
        if isinstance(node, Constant) and node in names:
            name = names[node]
            while name in used_names:
                name += "_"
            used_names.add(name)
            weights[node], params[name] = Var(name, node.type), node.value
    roots = substitute_nodes(mod.main.roots, weights)
    return mod.with_roots(roots, (*mod.main.params, *weights.values())), params


def bind_params(mod: Module, params: Mapping[str, Array] | None) -> Module:
    """Replace each parameter of `mod` in `params` with a constant. Other parameters are inputs.

    Anonymous symbols are named, so that equal models compile to identical libraries.
    """
    if not isinstance(mod, Module):
        raise UserError(
            f"expected a relay_like.Module, got a {type(mod).__name__}; "
            "import the model first: mod, params = relay_like.from_onnx(...)"
        )
    if params is None:
        params = {}
    if not isinstance(params, Mapping):
        raise UserError(
            f"`params` must be a dict of weights, got a {type(params).__name__}; the order is "
            'build(mod, params, target="llvm"), with the target after the weights'
        )
    declared = {param.name: param for param in mod.main.params}
    if unknown := [name for name in params if name not in declared]:
        raise UserError(
            f"`params` contains {unknown[:5]}, which the module does not take; "
            "pass the params that were imported with this module"
        )
    for name in params:
        sizes.to_static_shape(declared[name].shape, f"each extent of the weight {name!r}")
    values: dict[Expr, Expr] = {
        declared[name]: const(validate_value(declared[name], value, "parameter"))
        for name, value in params.items()
    }
    inputs = (param for param in mod.main.params if param not in values)
    bound = mod.with_roots(substitute_nodes(mod.main.roots, values), inputs)
    return name_anonymous_symbols(attach_random_state(bound))


def validate_feeds(mod: Module, feeds: Mapping[str, Array]) -> dict[Expr, Array]:
    """Check `feeds` against `mod`, whose weights are bound, and return each input's array."""
    names = [param.name for param in mod.main.params]
    if not isinstance(feeds, Mapping):
        raise UserError(f"inputs must be a dict with the keys {names}, got {type(feeds).__name__}")
    if set(feeds) != set(names):
        raise UserError(f"the model's inputs are {names[:20]}, but got {list(feeds)[:20]}")
    if not mod.main.states:  # Otherwise the shapes may depend on the state.
        bind_symbols(mod, feeds)
    return {param: validate_value(param, feeds[param.name], "input") for param in mod.main.params}


def make_input_values(
    mod: Module, feeds: Mapping[str, Array], state: Mapping[str, Array] | None = None
) -> dict[Expr, Array]:
    """Return the array of each input and state of `mod`. One absent from `state` is initial."""
    values, state = validate_feeds(mod, feeds), state or {}
    bindings = bind_symbols(mod, {**feeds, **state})
    for x in mod.main.states:
        name = x.var.name
        values[x.var] = state[name] if name in state else make_initial_value(x, bindings)
    return values


def make_initial_value(state: State, bindings: Bindings) -> Array:
    """Return the value of `state` after a reset, for the symbols' values `bindings`."""
    if state.initial is not None:
        return state.initial
    shape = tir.substitute_sizes(state.var.shape, bindings)
    return np.zeros(sizes.to_static_shape(shape, "each extent of a state"), state.var.dtype)

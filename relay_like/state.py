"""Turn pairs of inputs and outputs into state."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from loopwright_runtime import UserError
from loopwright_runtime.errors import suggest_names
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.expr import Array, Expr, Module, State, Var
from relay_like.shapes import validate_value
from tir import Size, sizes
from tir.ir.sizes import Symbol


def make_stateful(
    mod: Module, pairs: Mapping[str, str], initial: Mapping[str, Array] | None = None
) -> Module:
    """Return `mod` with each input named in `pairs` as a state, whose next value is that output.

    Both leave the interface, unless no output would remain. A state starts at its array in
    `initial`, or at zeros. A symbol that no remaining input determines starts at its minimum, and
    takes the next value's extent after each run.
    """
    if not isinstance(pairs, Mapping):
        raise UserError(
            f"state must map each input to an output, as in {{'h_in': 'h_out'}}, got {pairs!r}"
        )
    main, initial = mod.main, initial or {}
    inputs = {param.name: param for param in main.params}
    outputs = dict(zip(main.output_names, main.outputs, strict=True))
    for input_name, output_name in pairs.items():
        _check_name(input_name, list(inputs), "input")
        _check_name(output_name, list(outputs), "output")
    params = tuple(param for param in main.params if param.name not in pairs)
    linear = (sizes.split_linear_size(extent) for param in params for extent in param.shape)
    input_symbols = {parts[0] for parts in linear if parts}
    next_extents: dict[Symbol, Size] = {}
    states = []
    for name, output_name in pairs.items():
        var, next_value = inputs[name], outputs[output_name]
        _check_next_value(var, next_value, output_name, input_symbols, next_extents)
        value = None
        if name in initial:
            sizes.to_static_shape(var.shape, f"each extent of {name!r}, which has an initial value")
            value = validate_value(var, initial[name], "the initial value of the state")
        states.append(State(var, next_value, value))
    state_outputs = set(pairs.values())
    named = list(zip(main.output_names, main.outputs, strict=True))
    names, results = zip(*([x for x in named if x[0] not in state_outputs] or named), strict=True)
    return Module(
        replace(
            main, params=params, outputs=results, output_names=names, states=(*main.states, *states)
        )
    )


def _check_name(name: str, names: Sequence[str], role: str) -> None:
    if name not in names:
        hint = suggest_names(str(name), names) or f"the first {role}s are {names[:8]}"
        raise UserError(f"state names {name!r}, which is not an {role} of the model: {hint}")


def _check_next_value(
    var: Var,
    next_value: Expr,
    output_name: str,
    input_symbols: Container[Symbol],
    next_extents: dict[Symbol, Size],
) -> None:
    """Check that `next_value` can replace `var`. Record its symbols' values in `next_extents`."""
    message = (
        f"the output {output_name!r} is {next_value.type}, so it cannot be the next value of the "
        f"state {var.name!r}, which is {var.type}"
    )
    if (var.dtype, var.ndim) != (next_value.dtype, next_value.ndim):
        raise UserError(message)
    for extent, next_extent in zip(var.shape, next_value.shape, strict=True):
        expected = extent
        if symbols := sizes.find_symbols([extent]):
            if extent != symbols[0].size:
                raise UserError(
                    f"the state {var.name!r} has the extent {extent}: expected an integer or a Dim"
                )
            # An input may repeat the length of a growing state, as a mask of `past + 1` does.
            is_growing = symbols[0] in sizes.find_symbols([next_extent])
            may_change = is_growing or symbols[0] not in input_symbols
            expected = next_extents.setdefault(symbols[0], next_extent if may_change else extent)
        check_equal_extents((expected,), (next_extent,), message)

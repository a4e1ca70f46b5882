"""Check the invariants of a graph. Tests run this after every graph pass."""

from collections import Counter

from loopwright_runtime import RANDOM_STATE, UserError
from relay_like.ir.expr import Call, Constant, Function, Module, Var, list_nodes
from tir import sizes
from tir.ir.sizes import Symbol


def verify(mod: Module) -> None:
    """Raise a UserError if `mod` has an invalid signature, a free variable or an ill-typed call."""
    main = mod.main
    if not main.outputs or len(main.outputs) != len(main.output_names):
        raise UserError(
            f"the module has {len(main.outputs)} outputs and {len(main.output_names)} output "
            "names; expected at least one output, and one name per output"
        )
    for name, count in Counter(param.name for param in main.variables).items():
        if count > 1:
            raise UserError(f"{count} parameters are named {name!r}; names must be unique")
    _verify_function(main, _find_input_symbols(mod))


def _verify_function(function: Function, outer_symbols: set[Symbol]) -> None:
    declared = set(function.variables)
    defined = Counter(definition.symbol for definition in function.size_definitions)
    if repeated := [symbol.name for symbol, count in defined.items() if count > 1]:
        raise UserError(f"the size {repeated[0]} has several definitions; expected one")
    symbols = outer_symbols | set(defined)
    for node in list_nodes(function.roots):
        if isinstance(node, Var):
            if node not in declared and node.name != RANDOM_STATE:
                raise UserError(
                    f"the module has the free variable {node.name!r}; add the variable to the "
                    "module's parameters"
                )
        elif isinstance(node, Call):
            if node.op.infer_type(*(arg.type for arg in node.args)) != node.type:
                raise UserError(
                    f"{node.op.name}: infer_type is not deterministic; expected {node.type}"
                )
            if unbound := [x.size for x in node.symbols if x not in symbols]:
                raise UserError(
                    f"{node.op.name} uses {sizes.format_ranges(unbound)}, which no input's shape "
                    "contains; use the same Dim in the shape of an input"
                )
            for body in node.op.bodies:
                _verify_function(body, symbols | set(node.op.bound_symbols))
        elif not isinstance(node, Constant):
            raise UserError(f"a {type(node).__name__} is not a Var, a Constant or a Call")


def _find_input_symbols(mod: Module) -> set[Symbol]:
    """Return the symbols of `mod`, after checking that its inputs' shapes determine them."""
    symbols: dict[str, Symbol] = {}
    for param in mod.main.variables:
        for extent in param.shape:
            match sizes.split_linear_size(extent):
                case (symbol, _, _):
                    if (other := symbols.setdefault(symbol.name, symbol)) != symbol:
                        raise UserError(
                            f"two Dims are named {symbol.name!r}, with (min, max, typical) = "
                            f"{other.min, other.max, other.typical} and "
                            f"{symbol.min, symbol.max, symbol.typical}; use one Dim, or two names"
                        )
    for param in mod.main.params:
        for axis, extent in enumerate(param.shape):
            if not set(sizes.find_symbols([extent])) <= set(symbols.values()):
                raise UserError(
                    f"axis {axis} of input {param.name!r} has size {extent}; expected an integer, "
                    "a Dim, `scale * Dim + offset`, or an expression of Dims that such axes have"
                )
    return set(symbols.values())

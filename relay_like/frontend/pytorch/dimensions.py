"""The ranges that a user declares for input dimensions, in torch's notation or with `Dim`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export import dynamic_shapes as torch_shapes

from loopwright_runtime import UserError
from relay_like.frontend.errors import format_suggestion
from relay_like.frontend.pytorch.guards import get_input_examples
from relay_like.frontend.pytorch.symbolic import get_expression, get_traced_value
from tir import Dim, Size, sizes
from tir.ir.dtypes import is_integral

UNBOUNDED = sizes.MAX_DIMENSION


@dataclass(frozen=True)
class Axis:
    """An input dimension, which has the size `traced` during export.

    The model's guards may narrow `size`, but not past `required_min` or `required_max`.
    """

    size: Size
    traced: int
    required_min: int | None = None
    required_max: int | None = None
    must_vary: bool = False


class AxisFactory:
    """Creates axes from specifications. The same `Dim` always maps to the same symbol."""

    def __init__(self) -> None:
        self._symbols: dict[str, sizes.Symbol] = {}
        self._traced: dict[str, int] = {}

    def make_axis(self, spec: Any, example: int, label: str, is_typical: bool = True) -> Axis:
        """Create the axis named `label` from `spec`. `example` is its size in the example input.

        Unless `is_typical`, the example is only a hint, and may be out of range.
        """
        if spec is None or is_integral(spec):
            if is_typical and spec not in (None, example):
                raise UserError(f"{label} has the size {example}, but dynamic_shapes gives {spec}")
            fixed = example if spec is None else int(spec)
            return Axis(fixed, fixed)
        if isinstance(spec, torch_shapes._DimHint):
            # As in torch, a bare AUTO leaves a size of 0 or 1 static: it may have to broadcast.
            is_bare_auto = (spec.type.name, spec.min, spec.max) == ("AUTO", None, None)
            if spec.type.name == "STATIC" or (is_bare_auto and example <= 1):
                return Axis(example, example)
            lowest = min(example, 1) if spec.min is None else spec.min
            symbol = Dim(lowest, UNBOUNDED if spec.max is None else spec.max).symbol
            size, traced = self._declare_symbol(symbol, 1, 0, example, label, is_typical)
            return Axis(size, traced, must_vary=spec.type.name == "DYNAMIC")
        if isinstance(spec, torch.export.Dim):
            root, derive = getattr(spec, "root", spec), getattr(spec, "fn", lambda n: n)
            scale, offset = derive(1) - derive(0), derive(0)
            lowest = max(root.min, sizes.ceildiv(-offset, scale))
            highest = int(min(root.max, UNBOUNDED))
            symbol = Dim(lowest, highest, name=root.__name__).symbol
            size, traced = self._declare_symbol(symbol, scale, offset, example, label, is_typical)
            required_max = derive(highest) if highest < UNBOUNDED else None
            return Axis(size, traced, derive(lowest) if root.min else None, required_max, True)
        if not sizes.is_size(spec):
            raise UserError(
                f"{label} is given as {spec!r}; expected None, an int, a torch.export.Dim or a "
                "relay_like.Dim"
            )
        if _is_sum(spec):
            return self._make_sum_axis(spec, label)
        if (linear := sizes.split_linear_size(spec)) is None or linear[1] < 0:
            raise UserError(f"{label} is given as {spec}; expected the form scale * Dim + offset")
        size, traced = self._declare_symbol(*linear, example, label, is_typical)
        return Axis(size, traced, *sizes.get_bounds(size), must_vary=not isinstance(size, int))

    def _make_sum_axis(self, total: Size, label: str) -> Axis:
        """Return the axis whose size `total` is a sum of the symbols of earlier axes."""
        symbols = sizes.find_symbols([total])
        if any(symbol.name not in self._symbols for symbol in symbols):
            raise UserError(f"{label} is given as {total}, but no axis has one of its Dims alone")
        declared = {symbol: self._symbols[symbol.name].size for symbol in symbols}
        traced = sizes.substitute_symbols(total, {x: self._get_traced(x.name) for x in symbols})
        return Axis(sizes.substitute_symbols(total, declared), sizes.to_static(traced, label))

    def _get_traced(self, name: str) -> int:
        # A trace at size 0 or 1 would take the branches that are special to that size.
        return min(max(self._traced[name], 2), self._symbols[name].max)

    def _declare_symbol(
        self,
        symbol: sizes.Symbol,
        scale: int,
        offset: int,
        example: int,
        label: str,
        is_typical: bool,
    ) -> tuple[Size, int]:
        """Return `scale * symbol + offset`, and its value for tracing."""
        value, remainder = divmod(example - offset, scale)
        is_in_range = not remainder and symbol.min <= value <= symbol.max
        if is_typical and not is_in_range:
            expected = scale * symbol.size + offset
            raise UserError(
                f"{label} has the size {example} in example_inputs, expected {expected} with "
                f"{sizes.format_ranges([expected])}"
            )
        value = value if is_in_range else symbol.typical
        if symbol.name not in self._symbols:
            has_default_typical = symbol.typical == Dim(symbol.min, symbol.max).typical
            typical = value if has_default_typical else symbol.typical
            self._symbols[symbol.name] = sizes.Symbol(symbol.name, symbol.min, symbol.max, typical)
            self._traced[symbol.name] = value
        known, known_value = self._symbols[symbol.name], self._traced[symbol.name]
        if (known.min, known.max) != (symbol.min, symbol.max):
            raise UserError(
                f"the dimension {symbol.name!r} has the ranges {known.min}..{known.max} and "
                f"{symbol.min}..{symbol.max}; give it one range, or use different names"
            )
        if is_typical and known_value != value:
            raise UserError(
                f"{label} has the size {example} in example_inputs, expected "
                f"{scale * known_value + offset} from an earlier axis with the same Dim"
            )
        return scale * known.size + offset, scale * self._get_traced(symbol.name) + offset


def _is_sum(spec: Any) -> bool:
    """Return whether `spec` is a sum of several symbols, such as `past + length`."""
    is_linear = isinstance(spec, sizes.SymbolicSize) and sizes.is_increasing_linear(spec)
    return is_linear and len(sizes.find_symbols([spec])) > 1


def declare_example_axes(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> dict[int, list[Axis]]:
    """Return the axes of each tensor in `args` and `kwargs`, by the tensor's `id`."""
    entries: list[tuple[int, int, Any, int, str]] = []
    ranks: dict[int, int] = {}

    def declare_tensor(path: Any, value: object, spec: Any) -> None:
        name = torch.utils._pytree.keystr(path)
        if not isinstance(value, torch.Tensor):
            if spec is not None:
                raise UserError(
                    f"dynamic_shapes{name} is {spec!r}, but only a tensor's axes can be dynamic"
                )
            return
        if isinstance(spec, tuple | list) and len(spec) == value.ndim:
            spec = dict(enumerate(spec))
        spec = {} if spec is None else spec
        if not isinstance(spec, dict) or not spec.keys() <= set(range(value.ndim)):
            raise UserError(
                f"dynamic_shapes{name} is {spec!r}; expected a dict with keys below {value.ndim}, "
                f"or a tuple of {value.ndim} dimensions"
            )
        ranks[id(value)] = value.ndim
        entries.extend(
            (id(value), axis, spec.get(axis), size, f"axis {axis} of the input {name}")
            for axis, size in enumerate(value.shape)
        )

    try:
        arguments = torch_shapes._combine_args(module, args, kwargs)
        specs = torch_shapes._normalize_dynamic_shapes(dynamic_shapes, module, args, kwargs)
        inputs = arguments if isinstance(specs, dict) else type(dynamic_shapes)(arguments.values())
        torch_shapes._tree_map_with_path(declare_tensor, inputs, specs, tree_name="inputs")
    except UserError:
        raise
    except Exception as error:
        summary = str(error).partition("\n")[0]
        raise UserError(f"dynamic_shapes does not match example_inputs: {summary}") from error
    factory = AxisFactory()
    axes = {
        (key, axis): factory.make_axis(spec, size, label)
        for key, axis, spec, size, label in sorted(entries, key=lambda entry: _is_sum(entry[2]))
    }
    return {key: [axes[key, axis] for axis in range(rank)] for key, rank in ranks.items()}


def declare_program_axes(
    program: ExportedProgram,
    shape: Mapping[str, Sequence[Any]],
    dims: Mapping[str, Any],
    example_shapes: Sequence[Sequence[int]] | None,
) -> dict[str, list[Axis]]:
    """Return the axes of each tensor input of `program`, by name.

    The range of an axis is looked up in `shape`, then by symbol in `dims`, then in `program`.
    """
    examples = get_input_examples(program)
    _check_overrides(examples, shape, dims)
    factory = AxisFactory()
    axes: dict[tuple[str, int], Axis] = {}
    symbol_values: dict[Any, int] = {}
    entries = [
        (name, axis, size, example_shapes[index][axis] if example_shapes else None)
        for index, (name, example) in enumerate(examples.items())
        for axis, size in enumerate(example.shape)
    ]
    for is_overridden in (True, False):  # The overridden axes determine the others' traced sizes.
        for name, axis, size, example_size in entries:
            expression, label = get_expression(size), f"axis {axis} of input {name!r}"
            spec = shape[name][axis] if name in shape else _substitute_dims(expression, dims)
            if (spec is not None) != is_overridden:
                continue
            hint = expression.xreplace(symbol_values)
            if example_size is None:
                example_size = (
                    int(hint) if sympy.sympify(hint).is_number else get_traced_value(size)
                )
            bounds = program.range_constraints.get(expression)
            if spec is None and bounds is not None:
                highest = int(bounds.upper) if bounds.upper.is_Integer else None
                spec = torch.export.Dim.AUTO(min=int(bounds.lower), max=highest)
            declared = factory.make_axis(spec, example_size, label, example_shapes is not None)
            if bounds is not None and declared.must_vary:
                _check_lower_bound(declared, int(bounds.lower), label)
            axes[name, axis] = declared
            for symbol in expression.free_symbols - symbol_values.keys():
                solutions = sympy.solve(expression - declared.traced, symbol)
                symbol_values.update((symbol, int(x)) for x in solutions if x.is_Integer)
    return {name: [axes[name, axis] for axis in range(x.ndim)] for name, x in examples.items()}


def _check_lower_bound(axis: Axis, lowest: int, label: str) -> None:
    if axis.required_min is not None and axis.required_min < lowest:
        raise UserError(
            f"{label} has the minimum {axis.required_min}, but the program was exported for sizes "
            f"from {lowest}; raise the minimum, export it with Dim(name, min={axis.required_min}), "
            "or import the module with dynamic_shapes="
        )


def _substitute_dims(expression: Any, dims: Mapping[str, Any]) -> Any:
    """Return the linear `expression` in terms of its symbol's entry in `dims`, or None."""
    for symbol in expression.free_symbols:
        if (spec := dims.get(str(symbol))) is not None:
            offset = int(expression.subs(symbol, 0))
            scale = int(expression.subs(symbol, 1)) - offset
            return spec if expression.is_Symbol else scale * spec + offset
    return None


def _check_overrides(
    examples: Mapping[str, torch.Tensor],
    shape: Mapping[str, Sequence[Any]],
    dims: Mapping[str, Any],
) -> None:
    for name, given in shape.items():
        if name not in examples:
            raise UserError(f"the model has no input {name!r}; {format_suggestion(name, examples)}")
        if len(given) != examples[name].ndim or any(is_integral(n) and n < 0 for n in given):
            raise UserError(
                f"input {name!r} has shape {tuple(given)}, expected {examples[name].ndim} "
                "dimensions that are not negative"
            )
    expressions = [get_expression(size) for x in examples.values() for size in x.shape]
    names = sorted({str(symbol) for item in expressions for symbol in item.free_symbols})
    for name in dims.keys() - names:
        raise UserError(f"the model has no dimension {name!r}; {format_suggestion(name, names)}")

"""Validation of a model's input shapes, and binding of their symbolic dimensions."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import onnx

from loopwright_runtime import UserError
from relay_like.frontend.errors import add_error_context, format_suggestion
from relay_like.frontend.onnx.protos import get_dtype_name
from relay_like.ir.expr import Var, var
from tir import Size
from tir.ir.sizes import (
    MAX_DIMENSION,
    Dim,
    Symbol,
    SymbolicSize,
    check_symbols_solvable,
    compute_product,
    find_symbols,
    get_min,
    is_static,
    split_linear_size,
    substitute_symbols,
)

# Sizes and symbols ("" if unnamed), or None if the rank is unknown.
DeclaredShape = list[int | str] | None


def _read_declared_shape(value: onnx.ValueInfoProto) -> DeclaredShape:
    if not value.type.HasField("tensor_type"):
        raise UserError(f"input {value.name!r} is not a tensor; export the model with tensors only")
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param)
        for dim in value.type.tensor_type.shape.dim
    ]


def _validate_size(value: Any, description: str) -> Size:
    if isinstance(value, SymbolicSize):
        return value
    if not isinstance(value, Integral) or int(value) < 0:
        raise UserError(
            f"{description} is {value!r}, but a size must be a non-negative integer or a range; "
            "set the actual size or a Dim(min, max) (shape= or dims=; --shape or --dim on the "
            "command line)"
        )
    return int(value)


class _SymbolNamer:
    """Names anonymous symbols after the model's dimensions, with one symbol per name."""

    def __init__(self) -> None:
        self.renamed: dict[Symbol, Size] = {}
        self._by_dimension: dict[str, Symbol] = {}

    def name_symbol(self, symbol: Symbol, dimension: str, fallback: str) -> None:
        """Add `symbol` to `renamed`, with the name `dimension`, or else `fallback`."""
        is_dimension = dimension not in ("", "?")
        first = self._by_dimension.setdefault(dimension, symbol) if is_dimension else symbol
        if not symbol.is_anonymous:
            self.renamed[symbol] = symbol.size
        elif first != symbol and replace(symbol, name=first.name) == first:
            self.renamed.setdefault(symbol, self.renamed[first])
        elif symbol not in self.renamed:
            used_names = {x.name for x in find_symbols(self.renamed.values())}
            name = dimension if is_dimension and dimension not in used_names else fallback
            while name in used_names:
                name += "_"
            self.renamed[symbol] = replace(symbol, name=name).size


def _validate_shape(name: str, shape: Any) -> list[Size]:
    if isinstance(shape, str) or not hasattr(shape, "__iter__"):
        raise UserError(
            f"the shape of {name!r} is {shape!r}; expected a tuple such as (1, 3, 224, 224)"
        )
    return [
        _validate_size(size, f"axis {axis} of input {name!r}") for axis, size in enumerate(shape)
    ]


def _name_symbols(
    declared: Mapping[str, DeclaredShape],
    shapes: Mapping[str, Sequence[Size]],
    dims: Mapping[str, Size],
) -> dict[Symbol, Size]:
    """Return the substitution that names the anonymous symbols of `dims` and `shapes`."""
    uses = [(size, name, f"{name}_factor") for name, size in dims.items()]
    for name, shape in shapes.items():
        axes = declared[name] or []
        for axis, size in enumerate(shape):
            dim = axes[axis] if axis < len(axes) else ""
            fallback = re.sub(r"\W", "_", f"{name}_dim{axis}", flags=re.ASCII)
            uses.append((size, dim if isinstance(dim, str) else "", fallback))
    namer = _SymbolNamer()
    for size, dimension, fallback in uses:
        if linear := split_linear_size(size):
            namer.name_symbol(linear[0], dimension if linear[1:] == (1, 0) else "", fallback)
    return namer.renamed


def _check_declared_shape(
    name: str, sizes: list[Size], declared: DeclaredShape, dims: Mapping[str, Size], has_range: bool
) -> None:
    if declared is not None:
        fixed = [dims.get(dim, dim) if isinstance(dim, str) else dim for dim in declared]
        if len(fixed) != len(sizes) or any(
            expected != size and (dim in dims if isinstance(dim, str) else not has_range)
            for dim, expected, size in zip(declared, fixed, sizes, strict=True)
        ):
            raise UserError(
                f"input {name!r} has shape {[dim if dim != '' else '?' for dim in fixed]}, which "
                f"conflicts with {sizes}; a symbolic size can be set only once, and only a shape "
                "with a range overrides fixed sizes"
            )


def _parse_dimension(text: str, names: Collection[str]) -> list[list[int | str]] | None:
    """Return the factors of each term, if `text` is a sum of products of integers and `names`."""
    terms: list[list[int | str]] = []
    for sign, product in re.findall(r"([+-])([^+-]*)", f"+{text}"):
        factors = (factor.strip() for factor in product.split("*"))
        terms.append([int(x) if re.fullmatch("[0-9]{1,10}", x) else x for x in factors])
        terms[-1].append(-1 if sign == "-" else 1)
    operands = {factor for term in terms for factor in term if isinstance(factor, str)}
    return terms if operands and all(x in names and x not in ("", text) for x in operands) else None


def _make_unbound_dims_error(declared: Mapping[str, Sequence[Size | str] | None]) -> UserError:
    lines = []
    symbols: dict[str, None] = {}
    for name, shape in declared.items():
        unbound_axes = {axis: dim for axis, dim in enumerate(shape or ()) if isinstance(dim, str)}
        symbols |= dict.fromkeys(filter(None, unbound_axes.values()))
        axes = (
            f"{dim!r} (axis {axis})" if dim else f"axis {axis}"
            for axis, dim in unbound_axes.items()
        )
        lines.append(f"  input {name!r}: {', '.join(axes) or 'its rank is unknown'}")
    name, shape = next(iter(declared.items()))
    axis_dims = shape or ("", "")

    def format_shape(unbound: str, separator: str) -> str:
        texts = (str(dim) if isinstance(dim, int) else unbound for dim in axis_dims)
        return separator.join(texts)

    for kind, python, command_line in (("size", "1", "1"), ("range", "Dim(1, 512)", "1..512")):
        shape_text = format_shape(python, ", ") + "," * (len(axis_dims) == 1)
        shape_argument = f"{name}={format_shape(command_line, 'x')}"
        lines.append(
            f"Give each a {kind}, as in shape={{{name!r}: ({shape_text})}} or "
            f"--shape {shape_argument!r}."
        )
        if symbols:
            items = ", ".join(f"{symbol!r}: {python}" for symbol in symbols)
            flags = " ".join(f"--dim {f'{symbol}={command_line}'!r}" for symbol in symbols)
            lines.append(f"  Or by name, as in dims={{{items}}} or {flags}.")
    return UserError("\n".join(["these dimensions are unbound:", *lines]))


@dataclass(frozen=True)
class ModelInputs:
    """The inputs of a model. `unbound` maps each provisional symbol to its dimension's name."""

    variables: list[Var]
    unbound: dict[Symbol, str]

    def make_unbound_error(
        self, symbols: Collection[Symbol], unknown_rank_inputs: Collection[str] = ()
    ) -> UserError:
        """Return an error that requests sizes for `symbols` and `unknown_rank_inputs`."""
        names = {symbol.size: self.unbound[symbol] for symbol in symbols}
        return _make_unbound_dims_error(
            {
                x.name: [names.get(size, size) for size in x.shape] or None
                for x in self.variables
                if x.name in unknown_rank_inputs or not names.keys().isdisjoint(x.shape)
            }
        )


def bind_inputs(
    values: Sequence[onnx.ValueInfoProto],
    shape: Mapping[str, Sequence[Size]],
    dims: Mapping[str, Size],
) -> ModelInputs:
    """Return a variable for each input in `values`, with sizes from `shape` and `dims`.

    A symbolic dimension that one input's shape binds also applies to the other inputs. A dimension
    whose name is a sum of other dimensions is computed. Any other dimension gets a provisional
    symbol.
    """
    declared = {value.name: _read_declared_shape(value) for value in values}
    symbols = [dim for axes in declared.values() for dim in axes or () if isinstance(dim, str)]
    for specified, known, kind in (
        (shape, declared, "input"),
        (dims, symbols, "symbolic dimension"),
    ):
        names = list(dict.fromkeys(filter(None, known)))
        for name in specified:
            if name not in names:
                raise UserError(
                    f"the model has no {kind} {name!r}; {format_suggestion(name, names)}"
                )
    bound = {x: _validate_size(dims[x], f"dimension {x!r}") for x in symbols if x in dims}
    requested = {name: _validate_shape(name, shape[name]) for name in declared if name in shape}
    renamed = _name_symbols(declared, requested, bound)
    bound = {name: substitute_symbols(size, renamed) for name, size in bound.items()}
    shapes = {name: [substitute_symbols(x, renamed) for x in requested[name]] for name in requested}
    for name, sizes in shapes.items():
        _check_declared_shape(name, sizes, declared[name], bound, not is_static(requested[name]))
    seen: dict[int | str, set[Size]] = defaultdict(set)
    for name, sizes in shapes.items():
        for dim, size in zip(declared[name] or (), sizes, strict=False):
            seen[dim].add(size)
    bound |= {
        dim: s.pop() for dim, s in seen.items() if isinstance(dim, str) and dim and len(s) == 1
    }
    ranges = find_symbols(size for sizes in (bound.values(), *shapes.values()) for size in sizes)
    provisional_max = min(max(sum(symbol.max for symbol in ranges), 2), MAX_DIMENSION)
    unbound: dict[Symbol, str] = {}

    def resolve_dimension(dim: int | str) -> Size:
        if isinstance(dim, int):
            return dim
        if dim in bound:
            return bound[dim]
        terms = _parse_dimension(dim, symbols)
        size = sum(compute_product(map(resolve_dimension, term)) for term in terms or ())
        if terms is None or get_min(size) < 0:
            symbol = Dim(1, provisional_max).symbol
            size, unbound[symbol] = symbol.size, dim
        return bound.setdefault(dim, size) if dim else size

    unknown_rank_inputs = [x for x, axes in declared.items() if axes is None and x not in shapes]
    for name, axes in declared.items():
        if name not in shapes:
            shapes[name] = list(map(resolve_dimension, axes or ()))
    inputs = ModelInputs([_make_input_var(x, shapes[x.name]) for x in values], unbound)
    if unknown_rank_inputs or (unbound and not ranges):
        raise inputs.make_unbound_error(unbound, unknown_rank_inputs)
    axis_sizes = [size for sizes in shapes.values() for size in sizes]
    solved = {linear[0] for linear in map(split_linear_size, axis_sizes) if linear}
    check_symbols_solvable(find_symbols(axis_sizes), solved)
    return inputs


def _make_input_var(value: onnx.ValueInfoProto, shape: Sequence[Size]) -> Var:
    with add_error_context(f"input {value.name!r}", ()):
        return var(value.name, shape, get_dtype_name(value.type.tensor_type.elem_type))

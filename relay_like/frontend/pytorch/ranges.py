"""Verification that a traced program is valid over the declared ranges of its inputs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves

from loopwright_runtime import UserError
from relay_like.frontend.constraints import list_derivations
from relay_like.frontend.pytorch.converter import get_memory_format
from relay_like.frontend.pytorch.dimensions import UNBOUNDED, Axis
from relay_like.frontend.pytorch.guards import (
    Shapes,
    collect_guards,
    find_shape_symbols,
    find_violations,
    make_translator,
    narrow_ranges,
    restrict_symbol,
    substitute_shapes,
    tie_dimensions,
)
from relay_like.ir.expr import Module, var
from relay_like.shapes import name_anonymous_symbols
from tir import sizes

_GENERAL_SIZE = 2  # torch traces as if no dynamic size were smaller.
_RELATIVE_TOLERANCE = 1e-3
_logger = logging.getLogger("loopwright")

Point = Mapping[sizes.Symbol, int]


def resize_example(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return a new tensor of `shape` that repeats the elements of `example`."""
    resized = example.detach() if example.numel() else example.new_zeros([1] * example.ndim)
    for axis, size in enumerate(shape):
        resized = resized.index_select(axis, torch.arange(size) % max(resized.shape[axis], 1))
    return resized.clone(memory_format=get_memory_format(example))


def resolve_shapes(
    program: ExportedProgram,
    axes: Mapping[str, Sequence[Axis]],
    examples: Sequence[torch.Tensor],
    run_eagerly: Callable[[Sequence[torch.Tensor]], Any],
) -> Shapes:
    """Return the input shapes, within the declared `axes`, for which `program` is valid.

    A guard must be proven over the ranges, which may be restricted to multiples for the proof. The
    exceptions are the sizes 0 and 1 and the `!=` guards, which mostly come from torch's choice of
    strides. At those sizes, `program` is compared with `run_eagerly`, on resized `examples`.
    """
    declared = _name_symbols({name: tuple(x.size for x in shape) for name, shape in axes.items()})
    shapes = tie_dimensions(program, declared)
    guards = collect_guards(program)
    translator = make_translator(program, substitute_shapes(shapes, _exclude_unit_sizes(shapes)))
    strict_guards = [
        guard
        for guard in guards
        if not isinstance(guard, sympy.Ne)
        and find_violations(translator.translate_condition(guard)) != []
    ]
    reasons = [make_translator(program, shapes).format_expression(x) for x in strict_guards]
    shapes = narrow_ranges(program, _tie_sums(program, shapes, strict_guards), strict_guards)
    _check_bounded(program, shapes)
    requirement = " and ".join(reasons[:4]) or "it to match an axis with a narrower range"
    _check_required_ranges(axes, shapes, f"the traced model requires {requirement}")
    _check_guards(program, shapes, strict_guards)

    def make_inputs(point: Point) -> list[torch.Tensor]:
        fixed = {symbol: point.get(symbol, symbol.typical) for symbol in find_shape_symbols(shapes)}
        resized = zip(examples, substitute_shapes(shapes, fixed).values(), strict=True)
        return [resize_example(x, sizes.to_static_shape(shape, "size")) for x, shape in resized]

    def make_probe(symbol: sizes.Symbol, value: int) -> Point:
        """Bind `symbol` to `value`, and also the symbols with its range if the model requires it.

        Tracing misses an equality that only indexing requires, as in `mask[arange(batch)]`.
        """
        equals = [x for x in find_shape_symbols(shapes) if replace(x, name=symbol.name) == symbol]
        if len(equals) > 1 and _raises_error(run_eagerly, make_inputs({symbol: value})):
            return dict.fromkeys(equals, value)
        return {symbol: value}

    def find_difference(point: Point) -> str | None:
        inputs = make_inputs(point)
        difference = _compare_with_eager(program, run_eagerly, inputs)
        described = ", ".join(
            f"{name} {list(x.shape)}" for name, x in zip(shapes, inputs, strict=True)
        )
        return difference and f"for the input shapes {described}, {difference}"

    for symbol in find_shape_symbols(shapes):
        for value in reversed(range(symbol.min, min(_GENERAL_SIZE, symbol.max + 1))):
            if difference := find_difference(make_probe(symbol, value)):
                narrowed = restrict_symbol(symbol, value + 1, max(symbol.max, value + 1))
                shapes = substitute_shapes(shapes, {symbol: narrowed})
                _check_required_ranges(axes, shapes, difference)
                break
    for point in _list_unproven_points(program, shapes, guards):
        if difference := find_difference(point):
            raise UserError(f"the trace is not valid over the ranges: {difference}; narrow them")
    for name, shape in shapes.items():
        if list(map(str, shape)) != list(map(str, declared[name])) and not sizes.is_static(shape):
            _logger.warning("notice: the model constrains input %r to %s", name, shape)
    return shapes


def _tie_sums(program: ExportedProgram, shapes: Shapes, guards: Sequence[Any]) -> Shapes:
    """Convert guards like `past + length <= total` to equalities, if equal at typical sizes."""
    for guard in guards:
        slack = make_translator(program, shapes).translate_condition(guard)
        symbols = sizes.find_symbols([slack])
        if len(symbols) > 2 and sizes.get_typical(slack) == 0:
            derivations = list_derivations(symbols, slack, 0)
            solutions = (x for x in derivations if sizes.substitute_symbols(slack, x) == 0)
            shapes = substitute_shapes(shapes, next(solutions, {}))
    return shapes


def _name_symbols(shapes: Shapes) -> Shapes:
    """Return `shapes` with each anonymous symbol named after its first input and axis."""
    inputs = [var(name, shape) for name, shape in shapes.items()]
    named = name_anonymous_symbols(Module.of(inputs, inputs))
    return {param.name: param.shape for param in named.main.params}


def _exclude_unit_sizes(shapes: Shapes) -> sizes.Bindings:
    return {
        symbol: replace(symbol, min=_GENERAL_SIZE, typical=max(symbol.typical, _GENERAL_SIZE)).size
        for symbol in find_shape_symbols(shapes)
        if symbol.min < _GENERAL_SIZE <= symbol.max
    }


def _list_unproven_points(
    program: ExportedProgram, shapes: Shapes, guards: Sequence[Any]
) -> list[Point]:
    """Return bindings for the minimum sizes, and for sizes that violate one of `guards`."""
    symbols, translator = find_shape_symbols(shapes), make_translator(program, shapes)
    points = [{symbol: max(symbol.min, lowest) for symbol in symbols} for lowest in (0, 1)]
    for guard in guards:
        violations = find_violations(translator.translate_condition(guard))
        if violations is None:
            raise _make_guard_error(program, shapes, guard, "cannot be proven")
        points += violations
    return list({tuple(point.items()): point for point in points if point}.values())


def _check_guards(program: ExportedProgram, shapes: Shapes, guards: Sequence[Any]) -> None:
    translator = make_translator(program, shapes)
    for guard in guards:
        violations = find_violations(translator.translate_condition(guard))
        if violations != []:
            outcome = "cannot be proven" if violations is None else "is false for some sizes"
            raise _make_guard_error(program, shapes, guard, outcome)


def _make_guard_error(
    program: ExportedProgram, shapes: Shapes, guard: Any, outcome: str
) -> UserError:
    translator = make_translator(program, shapes)
    ranges = sizes.format_ranges([translator.translate_condition(guard)])
    return UserError(
        f"the traced model requires {translator.format_expression(guard)}, which {outcome} with "
        f"{ranges}; narrow the ranges, use one Dim for equal sizes, or give a multiple of a Dim"
    )


def _check_bounded(program: ExportedProgram, shapes: Shapes) -> None:
    for name, shape in shapes.items():
        unbounded = [sizes.get_max(size) > UNBOUNDED // 2 for size in shape]
        if any(unbounded):
            axis = unbounded.index(True)
            example = ", ".join(
                str(size) if isinstance(size, int) else "Dim(2, 512)" for size in shape
            )
            option = "x".join(str(size) if isinstance(size, int) else "2..512" for size in shape)
            raise UserError(
                f"axis {axis} of input {name!r} is dynamic but has no maximum. Give a range: in "
                'dynamic_shapes, torch.export.Dim("n", max=512) or Dim.AUTO(max=512); for an '
                f"exported program, shape={{{name!r}: ({example}{',' * (len(shape) == 1)})}} with "
                f"relay_like.Dim, or --shape {name}={option}"
            )


def _check_required_ranges(axes: Mapping[str, Sequence[Axis]], shapes: Shapes, reason: str) -> None:
    for name, shape in shapes.items():
        for index, (axis, size) in enumerate(zip(axes[name], shape, strict=True)):
            lowest, highest = sizes.get_bounds(size)
            step = linear[1] if (linear := sizes.split_linear_size(size)) else 1
            if isinstance(size, int) and axis.must_vary:
                raise UserError(
                    f"axis {index} of input {name!r} is declared dynamic, but the model fixes its "
                    f"size at {size}; remove its range"
                )
            if (axis.required_min is not None and lowest - step >= axis.required_min) or (
                axis.required_max is not None and highest + step <= axis.required_max
            ):
                declared = "{}..{}".format(*sizes.get_bounds(axis.size))
                raise UserError(
                    f"axis {index} of input {name!r} has the range {declared}, but {reason}; "
                    f"narrow the range to {lowest}..{highest}"
                )


def _raises_error(
    run_eagerly: Callable[[Sequence[torch.Tensor]], Any], inputs: Sequence[torch.Tensor]
) -> bool:
    try:
        with torch.no_grad():
            run_eagerly(inputs)
    except Exception:
        return True
    return False


def _compare_with_eager(
    program: ExportedProgram,
    run_eagerly: Callable[[Sequence[torch.Tensor]], Any],
    inputs: Sequence[torch.Tensor],
) -> str | None:
    """Describe the mismatch between `program` and `run_eagerly` on `inputs`, or return None."""
    generator = torch.Generator().manual_seed(0)
    for tensor in inputs:  # An example of zeros would hide most differences.
        if tensor.is_floating_point() and not tensor.any():
            tensor.uniform_(generator=generator)
    with torch.no_grad():
        try:
            expected = tree_leaves(run_eagerly([tensor.clone() for tensor in inputs]))
        except Exception as error:
            return f"the model raises {type(error).__name__}: {str(error).partition('\n')[0]}"
        try:
            actual = _run_program(program, inputs)
        except Exception as error:
            return f"its trace raises {type(error).__name__}: {str(error).partition('\n')[0]}"
    if len(actual) == len(expected) and all(map(_are_close, actual, expected, strict=True)):
        return None
    return "the model computes something other than its trace"


def _run_program(program: ExportedProgram, inputs: Sequence[torch.Tensor]) -> list[Any]:
    """Run the graph of `program` on its tensor `inputs`, without its guards."""
    signature, remaining = program.graph_signature, iter(inputs)
    stored = {**program.state_dict, **program.constants}
    arguments = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(signature.input_specs, placeholders, strict=True):
        value = node.meta.get("val")
        if spec.kind != InputKind.USER_INPUT:
            value = stored.get(str(spec.target))
        elif isinstance(value, torch.Tensor):
            value = next(remaining)
        arguments.append(value)
    results = zip(signature.output_specs, program.graph_module(*arguments), strict=True)
    return [result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]


def _are_close(actual: Any, expected: Any) -> bool:
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return type(actual) is type(expected) and bool(actual == expected)
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return actual.equal(expected)
    tolerance = max(_RELATIVE_TOLERANCE, 16 * torch.finfo(expected.dtype).eps)
    magnitude = float(expected.nan_to_num(0, 0, 0).abs().max())
    return actual.allclose(expected, rtol=0, atol=tolerance * magnitude, equal_nan=True)

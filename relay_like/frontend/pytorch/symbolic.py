"""Translation of torch's symbolic scalars, which are sympy expressions over input dimensions.

torch records an expression for every SymInt, SymFloat and SymBool in a graph, so the nodes that
compute them (`sym_size`, `operator.mul` and so on) need no converters.
"""

import functools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import arithmetic
from relay_like.ir.expr import Array, Expr, const
from tir import Size, sizes

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
MAX_GRID_POINTS = 1 << 22
_MAX_DENOMINATOR = 10_000

_SIZE_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("FloorToInt", "floor"), np.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), np.ceil),
    "TruncToInt": np.trunc,
}
_FLOAT_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": lambda *terms: functools.reduce(ops.add, terms),
    "Mul": lambda *factors: functools.reduce(ops.multiply, factors),
    "Min": lambda *values: functools.reduce(ops.minimum, values),
    "Max": lambda *values: functools.reduce(ops.maximum, values),
    "IntTrueDiv": ops.divide,
    "FloatTrueDiv": ops.divide,
    "Pow": ops.power,
    "FloatPow": ops.power,
    "ToFloat": lambda x: x,
    "TruncToFloat": arithmetic.trunc,
    "OpaqueUnaryFn_log2": lambda x: ops.divide(ops.log(x), math.log(2)),
    **{f"OpaqueUnaryFn_{name}": function for name, function in arithmetic.TRANSCENDENTAL.items()},
}


def is_data_dependent(value: object) -> bool:
    """Return whether a size or scalar in the node metadata `value` depends on tensor elements."""
    if isinstance(value, tuple | list):
        return any(map(is_data_dependent, value))
    if isinstance(value, torch.Tensor):
        return is_data_dependent(tuple(value.shape))
    return isinstance(value, SYMBOLIC_TYPES) and bool(free_unbacked_symbols(get_expression(value)))


def is_size_scalar(value: object) -> bool:
    """Return whether the node metadata `value` is a scalar computed from input dimensions."""
    return isinstance(value, (*SYMBOLIC_TYPES, int, float)) and not is_data_dependent(value)


def is_size_node(node: torch.fx.Node) -> bool:
    """Return whether `node` computes a scalar from input dimensions alone."""
    return (
        node.op == "call_function"
        and is_size_scalar(node.meta.get("val"))
        and node.target is not torch.ops.aten._local_scalar_dense.default
    )


def get_expression(value: Any) -> Any:
    """Return the sympy expression of a symbolic scalar or a number."""
    return value.node.expr if isinstance(value, SYMBOLIC_TYPES) else sympy.sympify(value)


def get_traced_value(value: Any) -> Any:
    """Return the value that a symbolic scalar had during tracing, without recording a guard.

    A data-dependent scalar had no value, and gives 1 in its type.
    """
    if not isinstance(value, SYMBOLIC_TYPES):
        return value
    return value.node.pytype(1) if value.node.hint is None else value.node.hint


def make_grid(symbols: tuple[sizes.Symbol, ...]) -> dict[sizes.Symbol, Array] | None:
    """Return arrays that broadcast to all values of `symbols`, or None if the grid is too large."""
    if math.prod(symbol.max - symbol.min + 1 for symbol in symbols) > MAX_GRID_POINTS:
        return None
    axes = np.ix_(*(np.arange(symbol.min, symbol.max + 1) for symbol in symbols))
    return dict(zip(symbols, axes, strict=True))


class SizeTranslator:
    """Translates expressions over torch's symbols, whose sizes are in `bindings`."""

    def __init__(self, bindings: Mapping[Any, Size]) -> None:
        self.bindings = bindings
        self._sizes: dict[Any, Size] = {}

    def translate_shape(self, shape: tuple[int | torch.SymInt, ...]) -> tuple[Size, ...]:
        return tuple(
            size if isinstance(size, int) else self.translate_size(size.node.expr) for size in shape
        )

    def translate_scalar(self, value: object) -> Size | float | Expr:
        """Return a SymInt as a size, and a SymFloat or SymBool as a number or a scalar tensor."""
        if isinstance(value, int | float):
            return value
        expression = get_expression(value)
        if isinstance(value, torch.SymInt):
            return self.translate_size(expression)
        if isinstance(value, torch.SymFloat):
            return float(expression) if expression.is_number else self._translate_float(expression)
        slack = self.translate_condition(expression)
        if isinstance(slack, int):
            return slack >= 0
        return ops.greater_equal(ops.size_tensor(slack), 0)

    def translate_size(self, expression: Any) -> Size:
        if expression not in self._sizes:
            self._sizes[expression] = self._translate_size(expression)
        return self._sizes[expression]

    def _translate_size(self, expression: Any) -> Size:
        name, operands = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if expression in self.bindings:
            return self.bindings[expression]
        if name in _SIZE_FUNCTIONS:
            return functools.reduce(_SIZE_FUNCTIONS[name], map(self.translate_size, operands))
        if name in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] >= 0:
            return sizes.compute_product([self.translate_size(operands[0])] * int(operands[1]))
        if name == "Abs":
            return abs(self.translate_size(operands[0]))
        if name in _ROUNDINGS:
            return self._translate_rounding(expression)
        raise _make_expression_error(expression)

    def _translate_rounding(self, expression: Any) -> Size:
        """Return the integer quotient that equals a rounded float `expression` over the range."""
        round_values, (operand,) = _ROUNDINGS[type(expression).__name__], expression.args
        dividend, divisor = self._translate_fraction(operand)
        floor, ceiling = dividend // divisor, sizes.ceildiv(dividend, divisor)
        if round_values is np.trunc:
            size = sizes.maximum(floor, 0) + sizes.minimum(ceiling, 0)
        else:
            size = floor if round_values is np.floor else ceiling
        grid = make_grid(sizes.find_symbols([dividend, divisor]))
        if grid is None:
            is_exact = all(map(_is_exact_constant, operand.atoms(sympy.Float))) and isinstance(
                divisor, int
            )
        else:  # A product such as 0.7 * 90 rounds to just below the integer.
            with np.errstate(all="ignore"):
                expected = round_values(self._evaluate_float(operand, grid))
            is_exact = bool(np.all(sizes.evaluate_size(size, grid) == expected))
        if not is_exact:
            raise UserError(
                f"the size {self.format_expression(expression)} depends on floating-point rounding "
                f"with {sizes.format_ranges([size])}; compute it with integers, as in n * 7 // 10"
            )
        return size

    def _translate_fraction(self, expression: Any) -> tuple[Size, Size]:
        """Return the numerator and the denominator of the real-valued `expression`."""
        name = type(expression).__name__
        if expression.is_Number:
            fraction = Fraction(float(expression)).limit_denominator(_MAX_DENOMINATOR)
            return fraction.numerator, fraction.denominator
        if name not in ("ToFloat", "Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self.translate_size(expression), 1
        (a, b), *others = map(self._translate_fraction, expression.args)
        for c, d in others:
            if name == "Add":
                a, b = a * d + c * b, b * d
            else:
                a, b = (a * c, b * d) if name == "Mul" else (a * d, b * c)
        return a, b

    def _evaluate_float(self, expression: Any, grid: Mapping[sizes.Symbol, Array]) -> Any:
        """Evaluate an `expression` that `_translate_fraction` accepts, in float64 on `grid`."""
        name = type(expression).__name__
        if expression.is_Number:
            return float(expression)
        if name not in ("ToFloat", "Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return sizes.evaluate_size(self.translate_size(expression), grid)
        combine = {"Add": np.add, "Mul": np.multiply}.get(name, np.true_divide)
        return functools.reduce(combine, (self._evaluate_float(x, grid) for x in expression.args))

    def _translate_float(self, expression: Any) -> Expr:
        if expression.is_number:
            return const(float(expression), "float64")
        function = _FLOAT_FUNCTIONS.get(type(expression).__name__)
        if function is None:
            return ops.cast(ops.size_tensor(self.translate_size(expression)), "float64")
        return function(*map(self._translate_float, expression.args))

    def translate_condition(self, condition: Any) -> Size:
        """Return the slack of `condition`: a size that is negative if and only if it is false."""
        if condition in (sympy.true, sympy.false):
            return 0 if condition else -1
        if isinstance(condition, sympy.Not):
            return -1 - self.translate_condition(condition.args[0])
        if isinstance(condition, sympy.And | sympy.Or):
            combine = sizes.minimum if isinstance(condition, sympy.And) else sizes.maximum
            return functools.reduce(combine, map(self.translate_condition, condition.args))
        if not isinstance(condition, sympy.Rel):
            raise _make_expression_error(condition)
        real_sides = [side for side in condition.args if not side.is_integer]
        if not all(_is_exact_constant(x) for side in real_sides for x in side.atoms(sympy.Float)):
            raise _make_expression_error(condition)
        (a, b), (c, d) = map(self._translate_fraction, condition.args)
        difference = a * d - c * b
        if condition.rel_op in ("==", "!="):
            return -abs(difference) if condition.rel_op == "==" else abs(difference) - 1
        if sizes.get_min(b * d) < 0:
            raise _make_expression_error(condition)
        is_strict = "=" not in condition.rel_op
        return (difference if ">" in condition.rel_op else -difference) - int(is_strict)

    def format_expression(self, expression: Any) -> str:
        """Return `expression` as text, in terms of the declared dimensions."""
        names = {
            symbol: sympy.Symbol(text if text.isidentifier() else f"({text})")
            for symbol in expression.free_symbols & self.bindings.keys()
            for text in [str(self.bindings[symbol])]
        }
        with sympy.evaluate(False):
            return str(expression.xreplace(names))


def _is_exact_constant(value: Any) -> bool:
    return Fraction(float(value)).denominator <= _MAX_DENOMINATOR


def _make_expression_error(expression: Any) -> UserError:
    return UserError(
        f"the symbolic expression {expression} is not supported: sizes may use +, -, *, //, %, min "
        "and max; give its dimensions one size instead of a range"
    )

"""Translation of torch's unbacked symbols, whose values depend on the elements of tensors."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from relay_like import ops
from relay_like.frontend.decompose import arithmetic
from relay_like.frontend.decompose.data_dependent.extents import (
    define_bounded_size,
    define_unbounded_size,
)
from relay_like.frontend.decompose.data_dependent.scope import get_max_dynamic_size
from relay_like.frontend.pytorch.symbolic import SizeTranslator, get_expression
from relay_like.ir.expr import Expr, const
from tir import Size, sizes


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return ops.divide(ops.subtract(a, ops.mod(a, b)), b)


_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "TruncToInt": arithmetic.trunc,
    "FloorToInt": ops.floor,
    "CeilToInt": ops.ceil,
    "RoundToInt": ops.rint,
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **_ROUNDINGS,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), ops.mod),
    "Abs": ops.absolute,
    "PowByNatural": ops.power,
}
_COMPARISONS = {
    **{"==": ops.equal, "!=": ops.not_equal, "<": ops.less, "<=": ops.less_equal},
    **{">": ops.greater, ">=": ops.greater_equal},
}
# Their converters take an item as a tensor.
_INDEXING = (torch.ops.aten.slice.Tensor, torch.ops.aten.select.int)


class UnbackedTranslator(SizeTranslator):
    """Also translates the symbols of data-dependent extents and of `item()`.

    An item stays a scalar tensor, and needs no bound, unless a shape uses it.
    """

    def __init__(self, translator: SizeTranslator) -> None:
        self._extents = dict(translator.bindings)
        super().__init__(self._extents)
        self._items: dict[Any, Expr] = {}
        self._ranges: dict[Any, Any] = {}

    def create_nested(self) -> UnbackedTranslator:
        """Return a translator for a subgraph, whose new bindings do not affect this one."""
        nested = UnbackedTranslator(self)
        nested._items, nested._ranges = dict(self._items), dict(self._ranges)
        return nested

    def bind_item(self, value: Any, scalar: Expr) -> None:
        """Record that the symbolic scalar `value` equals `scalar`."""
        for symbol in self._find_unbound_symbols(value):
            # A bool item is the condition that its symbol is 1.
            self._items[symbol] = ops.cast(scalar, "int64" if symbol.is_integer else "float64")
            self._ranges[symbol] = value.node.shape_env.var_to_range[symbol]

    def bind_extents(self, traced_shape: Sequence[Any], shape: Sequence[Size]) -> None:
        """Bind each new symbol that is an extent of `traced_shape` to that extent of `shape`."""
        for traced, extent in zip(traced_shape, shape, strict=False):
            if self._find_unbound_symbols(traced) == {expression := get_expression(traced)}:
                self._extents[expression] = extent

    def resolve_arguments(
        self, node: Node, keywords: Mapping[str, Any], values: Mapping[Node, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the `values` of the arguments of `node`, with sizes for its integer parameters."""
        parameters = node.target._schema.arguments if isinstance(node.target, OpOverload) else ()
        is_integer = {
            x.name: "int" in str(x.type) and node.target not in _INDEXING for x in parameters
        }

        def resolve_argument(name: str, argument: Any) -> Any:
            def get_value(operand: Node) -> Any:
                if is_integer.get(name) and isinstance(operand.meta.get("val"), torch.SymInt):
                    return self.translate_size(get_expression(operand.meta["val"]))
                return values[operand]

            return map_arg(argument, get_value)

        names = itertools.chain(is_integer, itertools.repeat(""))
        resolved = {name: resolve_argument(name, value) for name, value in keywords.items()}
        return list(map(resolve_argument, names, node.args, strict=False)), resolved

    def _find_unbound_symbols(self, value: Any) -> set[Any]:
        symbols = set(free_unbacked_symbols(get_expression(value)))
        return symbols - self._extents.keys() - self._items.keys()

    def _has_item(self, expression: Any) -> bool:
        return not self._items.keys().isdisjoint(expression.free_symbols)

    def translate_scalar(self, value: object) -> Size | float | Expr:
        expression = get_expression(value)
        if not self._has_item(expression):
            return super().translate_scalar(value)
        if isinstance(value, torch.SymBool):
            return self._translate_predicate(expression)
        if expression in self._items:
            return self._items[expression]
        scalar = self._translate_float(expression)
        return ops.cast(scalar, "int64") if isinstance(value, torch.SymInt) else scalar

    def _translate_predicate(self, condition: Any) -> Expr:
        if isinstance(condition, sympy.Rel):
            return _COMPARISONS[condition.rel_op](*map(self._translate_float, condition.args))
        if isinstance(condition, sympy.Not):
            return ops.bitwise_not(self._translate_predicate(condition.args[0]))
        combine = ops.bitwise_and if isinstance(condition, sympy.And) else ops.bitwise_or
        result: Expr = const(isinstance(condition, sympy.And))
        for operand in condition.args:
            result = combine(result, self._translate_predicate(operand))
        return result

    def _translate_float(self, expression: Any) -> Expr:
        if expression in self._items:
            return ops.cast(self._items[expression], "float64")
        function = _FUNCTIONS.get(type(expression).__name__)
        if function is None or not self._has_item(expression):
            return super()._translate_float(expression)
        return function(*map(self._translate_float, expression.args))

    def _translate_size(self, expression: Any) -> Size:
        description = "a size that item() reads"
        if type(expression).__name__ in _ROUNDINGS and self._has_item(expression):
            rounded = ops.cast(self._translate_float(expression), "int64")
            return define_unbounded_size(rounded, description)
        if expression not in self._items:
            return super()._translate_size(expression)
        item, bounds = self._items[expression], self._ranges[expression]
        if bounds.lower < 0:
            limit, fix = get_max_dynamic_size(), "raise max_dynamic_size"
            return ops.define_size(item, -limit, limit, description, 1, fix)
        if bounds.upper <= sizes.MAX_DIMENSION:
            return define_bounded_size(item, description, int(bounds.upper))
        return define_unbounded_size(item, description)

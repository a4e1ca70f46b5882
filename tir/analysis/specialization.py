"""Replace the symbols of run-time sizes inside expressions, tensors and dataclasses."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from tir.ir import index, scalar, sizes
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.sizes import Bindings, Size, Symbol, SymbolicSize
from tir.ir.stage import (
    Stage,
    Tensor,
    axis,
    get_pad_value,
    get_tensor,
    make_read,
    reduce,
    sort_topologically,
)


def substitute_sizes[Value](value: Value, bindings: Bindings) -> Value:
    """Return `value` with the symbols in `bindings` replaced.

    `value` may be a size, an expression, a tensor, or a tuple, list or dataclass of these types.
    Subvalues that contain no symbol in `bindings` are returned unchanged, as are dataclass fields
    with the metadata `is_opaque`.
    """
    result: Value = _SizeMapper(lambda size: sizes.substitute_symbols(size, bindings)).map_value(
        value
    )
    return result


def find_size_symbols(value: object) -> tuple[Symbol, ...]:
    """Return the distinct symbols in `value`, of any type that `substitute_sizes` accepts."""
    visited: list[Size] = []

    def record_size(size: SymbolicSize) -> Size:
        visited.append(size)
        return size

    _SizeMapper(record_size).map_value(value)
    return sizes.find_symbols(visited)


def specialize_to_typical[Value](value: Value) -> Value:
    """Return `value` with every symbol replaced by its typical value."""
    result: Value = _SizeMapper(sizes.get_typical).map_value(value)
    return result


def substitute_tensors[Value](value: Value, replacements: Mapping[Tensor, Tensor]) -> Value:
    """Return `value` with each tensor `x` in `replacements` replaced by `replacements[x]`."""
    result: Value = _SizeMapper(lambda size: size, replacements).map_value(value)
    return result


class _SizeMapper:
    """Applies `transform` to every symbolic size, mapping each tensor once."""

    def __init__(
        self,
        transform: Callable[[SymbolicSize], Size],
        replacements: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self._transform = transform
        self._tensors = dict(replacements or {})

    def map_value(self, value: Any) -> Any:
        if isinstance(value, SymbolicSize):
            return value if (size := self._transform(value)) == value else size
        if isinstance(value, Expr):
            return scalar.rewrite_expression(value, self._map_node)
        if isinstance(value, Tensor):
            for tensor in () if value in self._tensors else sort_topologically([value]):
                if tensor not in self._tensors:
                    self._tensors[tensor] = self._map_tensor(tensor)
            return self._tensors[value]
        if isinstance(value, tuple | list):
            items = [self.map_value(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if is_dataclass(value) and not isinstance(value, type):
            changes = self._map_fields(value)
            return replace(value, **changes) if changes else value
        return value

    def _map_fields(self, value: Any) -> dict[str, Any]:
        """Apply `map_value` to the dataclass `value`'s fields. Return changed fields by name."""
        names = (x.name for x in fields(value) if x.init and not x.metadata.get("is_opaque"))
        originals = {name: getattr(value, name) for name in names}
        mapped = {name: self.map_value(original) for name, original in originals.items()}
        return {name: new for name, new in mapped.items() if new is not originals[name]}

    def _map_tensor(self, tensor: Tensor) -> Tensor:
        self._tensors[tensor] = tensor  # Its updates read it, and are redirected below.
        changes = self._map_fields(tensor)
        if not changes or not isinstance(tensor, Stage):
            return replace(tensor, **changes) if changes else tensor
        updates = changes.pop("updates", tensor.updates)
        nonempty = tuple(x for x in updates if all(axis.extent for axis in x.axes))
        return tensor.copy_with_updates(nonempty, **changes)

    def _map_node(self, expr: Expr) -> Expr:
        match expr.op:
            case Op.READ:
                return make_read(self.map_value(get_tensor(expr)), expr.args, get_pad_value(expr))
            case Op.REDUCE if not all(axis.extent for axis in expr.args[1:]):
                return reduce(expr.combiner, *expr.args)
            case Op.SIZE:
                return index.to_index(self._transform(expr.size))
            case Op.VAR if expr.is_symbolic:
                return index.make_variable(expr.name, self.map_value(expr.extent))
            case Op.AXIS if expr.is_symbolic:
                return axis(expr.name, self.map_value(expr.extent))
            case Op.CHECKED | Op.CLAMPED if expr.is_symbolic:
                make_index = scalar.checked_index if expr.op is Op.CHECKED else scalar.clamped_index
                return make_index(expr.args[0], self.map_value(expr.extent) or 1)
        return expr

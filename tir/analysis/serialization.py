"""The stable serialization of expressions and stages, which tuning log keys hash.

Any change to this text invalidates users' tuning records. It therefore shares nothing with
`tir.ir.printer`, and orders commutative operands itself, so that the printer and the representation
of `Expr` are free to change. `tests/released/test_golden_keys.py` pins the output.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tir.ir import dtypes, index
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.scalar import TRUE
from tir.ir.sizes import to_static_shape
from tir.ir.stage import Placeholder, Stage, Tensor, get_pad_value, get_tensor
from tir.ir.traversal import iterate_postorder

_INFIX_OPERATORS = {
    "mul": ("*", 6), "div": ("/", 6), "add": ("+", 5), "sub": ("-", 5), "and": ("&", 2),
    "xor": ("^", 2), "or": ("|", 2), "lt": ("<", 1), "le": ("<=", 1), "eq": ("==", 1),
    "ne": ("!=", 1),
}  # fmt: skip
_ATOM_PRECEDENCE = 9
_IMPLICIT_DTYPES = (dtypes.INDEX, dtypes.BOOL, "float32")
_MIN_BOUND_LENGTH = 60  # of a shared subexpression that is written once, as `(t0 := ...)`
_MIN_SCIENTIFIC_MAGNITUDE = {"float16": 1e3, "float32": 1e6, "float64": 1e16}

_Fragment = tuple[str, int]  # text and precedence


def serialize_expression(root: Expr) -> str:
    """Return the stable serialization of `root`, which must contain no tensor reads."""
    return _Serializer([]).serialize_expression(root, {})


def serialize_stages(inputs: Sequence[Placeholder], outputs: Sequence[Stage]) -> str:
    """Return a kernel's stable serialization: its definitions, and then its signature."""
    serializer = _Serializer([*inputs, *outputs])
    tensors = list(serializer.tensor_names)
    layouts = [
        f"View(shape={tensor.shape}, strides={_get_significant_strides(tensor)}, "
        f"dtype={tensor.dtype!r}, constant={tensor.constant}, finite={tensor.finite})"
        for tensor in inputs
    ]
    input_tuple = f"({', '.join(layouts)}{',' * (len(layouts) == 1)})"
    lines = [line for tensor in tensors for line in serializer.serialize_tensor(tensor)]
    return "\n".join([*lines, f"[{[tensors.index(output) for output in outputs]}, {input_tuple}]"])


class _Serializer:
    """Names and serializes `roots` and the tensors that they read, in dependency order."""

    def __init__(self, roots: Iterable[Tensor]) -> None:
        self._sort_keys: dict[Expr, int] = {}
        self._operands: dict[Expr, list[Expr]] = {}
        self.tensor_names: dict[Tensor, str] = {}
        used_names: set[str] = set()
        for tensor in iterate_postorder(roots, self._list_producers):
            name = tensor.name
            while name in used_names:
                name += f"_{len(self.tensor_names)}"
            self.tensor_names[tensor] = name
            used_names.add(name)

    def serialize_tensor(self, tensor: Tensor) -> list[str]:
        """Return the declaration of `tensor`, and a line for its body and for each update."""
        name = self.tensor_names[tensor]
        is_dense = tensor.strides == index.compute_dense_strides(tensor.shape)
        layout = "" if is_dense else f" strides {list(tensor.strides)}"
        lines = [f"{name}: {tensor.dtype}{list(tensor.shape)}{layout}"]
        if not isinstance(tensor, Stage):
            return lines
        variables = self._name_variables([*tensor.axes, tensor.body])
        axes = ", ".join(variables[axis] for axis in tensor.axes)
        lines.append(f"  {name}[{axes}] = {self.serialize_expression(tensor.body, variables)}")
        for update in tensor.updates:
            variables = self._name_variables([*update.axes, *update.expressions])
            condition, *indices, value = (
                self.serialize_expression(expr, variables) for expr in update.expressions
            )
            loops = ", ".join(f"{variables[axis]} < {axis.hi + 1}" for axis in update.axes)
            guard = "" if update.where is TRUE else f" if {condition}"
            lines.append(f"  for {loops}{guard}: {name}[{', '.join(indices)}] = {value}")
        return lines

    def serialize_expression(self, root: Expr, variable_names: Mapping[Expr, str]) -> str:
        """Serialize `root`. `variable_names` overrides the names of its variables."""
        nodes = self._list_nodes([root])
        use_counts = Counter(operand for expr in nodes for operand in expr.args)
        fragments: dict[Expr, _Fragment] = {}
        bindings: dict[Expr, str] = {}
        for expr in nodes:
            operands = []
            for operand in self._operands[expr]:
                operands.append(fragments[operand])
                if operand in bindings:
                    fragments[operand] = bindings[operand], _ATOM_PRECEDENCE
            if expr.op in (Op.VAR, Op.AXIS):
                name = variable_names.get(expr, expr.name)
                fragments[expr] = name, _ATOM_PRECEDENCE
            else:
                fragments[expr] = self._format_node(expr, operands)
            if use_counts[expr] > 1 and len(fragments[expr][0]) >= _MIN_BOUND_LENGTH:
                bindings[expr] = f"t{len(bindings)}"
                fragments[expr] = f"({bindings[expr]} := {fragments[expr][0]})", _ATOM_PRECEDENCE
        return fragments[root][0]

    def _format_node(self, expr: Expr, operands: list[_Fragment]) -> _Fragment:
        operator: str = expr.op
        arguments = [text for text, _ in operands]
        match expr.op:
            case Op.CONST:
                return _format_constant(expr), _ATOM_PRECEDENCE
            case Op.LINEAR:
                return _format_linear(expr, self._operands[expr], operands), 5
            case Op.FLOORDIV | Op.MOD:
                sign = "%" if expr.op is Op.MOD else "//"
                return f"{_parenthesize(operands[0], 6)} {sign} {expr.divisor}", 6
            case Op.READ:
                tensor, pad_value = get_tensor(expr), get_pad_value(expr)
                padding = "" if pad_value is None else f".padded({_format_constant(pad_value)})"
                name = self.tensor_names.get(tensor, tensor.name)
                return f"{name}{padding}[{', '.join(arguments)}]", _ATOM_PRECEDENCE
            case Op.CAST:
                operator = expr.dtype
            case Op.BITCAST | Op.BIT:
                arguments.append(expr.dtype)
            case Op.REDUCE:
                operator = f"reduce_{expr.combiner}"
                axes = zip(arguments[1:], expr.args[1:], strict=True)
                arguments[1:] = [f"{name} < {axis.hi + 1}" for name, axis in axes]
            case Op.CHECKED | Op.CLAMPED:
                arguments.append(str(expr.extent))
        if operator not in _INFIX_OPERATORS:
            return f"{operator}({', '.join(arguments)})", _ATOM_PRECEDENCE
        sign, precedence = _INFIX_OPERATORS[operator]
        is_mixed_logic = precedence <= 2 and expr.args[0].op != operator
        left = _parenthesize(operands[0], precedence + is_mixed_logic)
        return f"{left} {sign} {_parenthesize(operands[1], precedence + 1)}", precedence

    def _name_variables(self, roots: Sequence[Expr]) -> dict[Expr, str]:
        """Assign unique names to the variables in `roots`, appending primes to duplicates."""
        names: dict[Expr, str] = {}
        for expr in self._list_nodes(roots):
            if expr.op in (Op.VAR, Op.AXIS):
                name = expr.name
                while name in names.values():
                    name += "'"
                names[expr] = name
        return names

    def _list_producers(self, tensor: Tensor) -> list[Tensor]:
        nodes = self._list_nodes(tensor.expressions) if isinstance(tensor, Stage) else []
        return [get_tensor(expr) for expr in nodes if expr.op is Op.READ]

    def _list_nodes(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return the nodes under `roots` in postorder, with operands in serialized order."""
        for expr in iterate_nodes(roots, lambda expr: expr not in self._operands):
            operands = list(expr.args)
            if expr.op is Op.LINEAR:
                scales = index.get_terms(expr)[0]
                operands.sort(key=lambda atom: (-abs(scales[atom]), self._sort_keys[atom]))
            elif expr.op in (Op.MIN, Op.MAX) and expr.dtype == dtypes.INDEX:
                operands.sort(key=self._sort_keys.__getitem__)
            label = f"{expr.op}{_format_payload(expr, operands)}".encode(errors="replace")
            operand_keys = [self._sort_keys[operand] for operand in operands]
            self._sort_keys[expr] = hash((zlib.crc32(label), expr.hi, *operand_keys))
            self._operands[expr] = operands
        return list(iterate_postorder(roots, self._operands.__getitem__))


def _get_significant_strides(tensor: Tensor) -> tuple[int, ...]:
    pairs = zip(tensor.shape, tensor.strides, strict=True)
    return to_static_shape((0 if size in (0, 1) else stride for size, stride in pairs), "a stride")


def _format_payload(expr: Expr, operands: Sequence[Expr]) -> str:
    """Format the payload of `expr` for its sort key, with `operands` in serialized order.

    Except for LINEAR and READ, this is the repr of a built-in value. A float constant is formatted
    with `float.hex`.
    """
    if expr.op is Op.LINEAR:
        scales, offset = index.get_terms(expr)
        return repr((tuple(scales[atom] for atom in operands), offset))
    if expr.op is Op.READ:
        tensor, pad_value = get_tensor(expr), get_pad_value(expr)
        padding = None if pad_value is None else _format_constant(pad_value)
        return f"({tensor.name}: {tensor.dtype}{list(tensor.shape)}, {padding})"
    return repr(expr.get_payload(expr.op))


def _parenthesize(fragment: _Fragment, min_precedence: int) -> str:
    text, precedence = fragment
    return text if precedence >= min_precedence else f"({text})"


def _format_linear(expr: Expr, atoms: Sequence[Expr], fragments: Sequence[_Fragment]) -> str:
    scales, offset = index.get_terms(expr)
    terms = []
    for atom, fragment in zip(atoms, fragments, strict=True):
        factor = f" * {abs(scales[atom])}" if abs(scales[atom]) > 1 else ""
        terms.append((scales[atom], _parenthesize(fragment, 6) + factor))
    if offset:
        terms.append((offset, str(abs(offset))))
    joined = "".join(f" {'-' if sign < 0 else '+'} {text}" for sign, text in terms)
    return ("-" if terms[0][0] < 0 else "") + joined[3:]


def _format_constant(constant: Expr) -> str:
    value, dtype = constant.value, constant.dtype
    text = _format_float(value, dtype) if dtype in dtypes.FLOATS else str(value)
    return text if dtype in _IMPLICIT_DTYPES else f"{dtype}({text})"


def _format_float(value: float, dtype: str) -> str:
    """Format `value` as numpy 2.3's `str` does, regardless of numpy's version and print options."""
    if dtype == dtypes.BFLOAT16 or not math.isfinite(value):
        return f"{value:g}"
    typed_value = np.dtype(dtype).type(value)
    if value == 0 or 1e-4 <= abs(value) < _MIN_SCIENTIFIC_MAGNITUDE[dtype]:
        return np.format_float_positional(typed_value, trim="0")
    return np.format_float_scientific(typed_value, trim="-")

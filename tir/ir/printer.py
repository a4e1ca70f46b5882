"""The printer for expressions and stages."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from tir.ir import dtypes, index
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.scalar import TRUE
from tir.ir.stage import Stage, Tensor, get_pad_value, get_tensor, sort_topologically

_INFIX_OPERATORS: dict[Op, tuple[str, int]] = {
    Op.MUL: ("*", 6), Op.DIV: ("/", 6), Op.ADD: ("+", 5), Op.SUB: ("-", 5),
    Op.AND: ("&", 2), Op.XOR: ("^", 2), Op.OR: ("|", 2),
    Op.LT: ("<", 1), Op.LE: ("<=", 1), Op.EQ: ("==", 1), Op.NE: ("!=", 1),
}  # fmt: skip
_IMPLICIT_DTYPES = (dtypes.INDEX, dtypes.BOOL, "float32")
_ATOM_PRECEDENCE = 9
# A shared subexpression of this length is printed once, so the text is linear in the DAG size.
_MIN_NAMED_LENGTH = 60
Fragment = tuple[str, int]  # text and precedence


def format_expression(root: Expr, tensor_names: Mapping[Tensor, str] | None = None) -> str:
    """Format `root` as one line. `tensor_names` overrides the names of the tensors it reads.

    A long shared subexpression is bound to a name at its first use: `(t0 := ...)`.
    """
    nodes = list(iterate_nodes([root]))
    use_counts = Counter(arg for expr in nodes for arg in expr.args)
    fragments: dict[Expr, Fragment] = {}
    bindings: dict[Expr, str] = {}
    for expr in nodes:
        args = []
        for arg in expr.args:
            args.append(fragments[arg])
            if arg in bindings:
                fragments[arg] = bindings[arg], _ATOM_PRECEDENCE
        fragments[expr] = _format_node(expr, args, tensor_names or {})
        if use_counts[expr] > 1 and len(fragments[expr][0]) >= _MIN_NAMED_LENGTH:
            bindings[expr] = f"t{len(bindings)}"
            fragments[expr] = f"({bindings[expr]} := {fragments[expr][0]})", _ATOM_PRECEDENCE
    return fragments[root][0]


def _parenthesize_operand(fragment: Fragment, min_precedence: int) -> str:
    text, precedence = fragment
    return text if precedence >= min_precedence else f"({text})"


def _format_node(expr: Expr, args: list[Fragment], tensor_names: Mapping[Tensor, str]) -> Fragment:
    """Format `expr`, given its formatted arguments `args`."""
    op, arguments = expr.op, [text for text, _ in args]
    function_name: str = op
    match op:
        case Op.CONST:
            text = str(np.array(expr.value, dtypes.to_numpy(expr.dtype)))
            is_implicit = expr.dtype in _IMPLICIT_DTYPES
            return text if is_implicit else f"{expr.dtype}({text})", _ATOM_PRECEDENCE
        case Op.VAR | Op.AXIS:
            return expr.name, _ATOM_PRECEDENCE
        case Op.LANE:
            return f"0:{expr.hi + 1}", 4
        case Op.SIZE:
            text = repr(expr.size)
            return text, _ATOM_PRECEDENCE if text.isidentifier() else 5
        case Op.QUOTIENT | Op.REMAINDER:
            symbol = "%" if op is Op.REMAINDER else "//"
            dividend, divisor = _parenthesize_operand(args[0], 6), _parenthesize_operand(args[1], 7)
            return f"{dividend} {symbol} {divisor}", 6
        case Op.LINEAR:
            return _format_linear(expr, args), 5
        case Op.FLOORDIV | Op.MOD:
            symbol = "%" if op is Op.MOD else "//"
            return f"{_parenthesize_operand(args[0], 6)} {symbol} {expr.divisor}", 6
        case Op.READ:
            tensor, pad_value = get_tensor(expr), get_pad_value(expr)
            padding = "" if pad_value is None else f".padded({pad_value})"
            name = tensor_names.get(tensor, tensor.name)
            return f"{name}{padding}[{', '.join(arguments)}]", _ATOM_PRECEDENCE
        case Op.LOAD:
            guard = "" if expr.args[1] is TRUE else f" if {arguments[1]} else {arguments[2]}"
            return f"{expr.get_payload(op).name}[{arguments[0]}{guard}]", _ATOM_PRECEDENCE
        case Op.CAST:
            function_name = expr.dtype
        case Op.BITCAST | Op.BIT:
            arguments.append(expr.dtype)
        case Op.REDUCE:
            function_name = f"reduce_{expr.combiner}"
            arguments[1:] = [f"{axis} < {axis.extent}" for axis in expr.args[1:]]
        case Op.DOT:
            function_name = expr.get_payload(op).name
        case Op.ACROSS:
            function_name = f"across_{expr.combiner}"
        case Op.CHECKED | Op.CLAMPED:
            arguments.append(str(expr.extent))
    if op in _INFIX_OPERATORS:
        symbol, precedence = _INFIX_OPERATORS[op]
        is_mixed_logic = precedence <= 2 and expr.args[0].op is not op
        left = _parenthesize_operand(args[0], precedence + is_mixed_logic)
        return f"{left} {symbol} {_parenthesize_operand(args[1], precedence + 1)}", precedence
    return f"{function_name}({', '.join(arguments)})", _ATOM_PRECEDENCE


def _format_linear(expr: Expr, atoms: list[Fragment]) -> str:
    terms = []
    for atom, coefficient in zip(atoms, expr.coefficients, strict=True):
        factor = f" * {abs(coefficient)}" if abs(coefficient) > 1 else ""
        terms.append((coefficient, _parenthesize_operand(atom, 6) + factor))
    if expr.constant_term:
        terms.append((expr.constant_term, str(abs(expr.constant_term))))
    joined = "".join(f" {'-' if sign < 0 else '+'} {text}" for sign, text in terms)
    return ("-" if terms[0][0] < 0 else "") + joined[3:]


def assign_unique_names(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """Map each of `tensors` to its name, with a numeric suffix if that name is already in use."""
    names: dict[Tensor, str] = {}
    used_names: set[str] = set()
    for tensor in tensors:
        name = tensor.name
        while name in used_names:
            name += f"_{len(names)}"
        names[tensor] = name
        used_names.add(name)
    return names


def show_stages(outputs: Iterable[Tensor]) -> str:
    """Format the definitions of `outputs` and of every tensor that they depend on."""
    names, lines = assign_unique_names(sort_topologically(outputs)), []
    for tensor, name in names.items():
        is_dense = tensor.strides == index.compute_dense_strides(tensor.shape)
        layout = "" if is_dense else f" strides {list(tensor.strides)}"
        lines.append(f"{name}: {tensor.dtype}{list(tensor.shape)}{layout}")
        if isinstance(tensor, Stage):
            lines.append(f"  {name}{list(tensor.axes)} = {format_expression(tensor.body, names)}")
            for update in tensor.updates:
                condition, *indices, value = (
                    format_expression(expr, names) for expr in update.expressions
                )
                loops = ", ".join(f"{axis} < {axis.extent}" for axis in update.axes)
                guard = "" if update.where is TRUE else f" if {condition}"
                lines.append(f"  for {loops}{guard}: {name}[{', '.join(indices)}] = {value}")
    return "\n".join(lines)

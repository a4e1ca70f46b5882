"""Scalar operations: the table of their semantics, and constructors that check and simplify.

Float arithmetic is never reassociated here. NaN propagates through `min` and `max`. Integers wrap;
`div` and `rem` truncate, and give 0 for a zero divisor. A cast from float to integer truncates
and saturates, with NaN as 0.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from operator import is_
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from tir.ir import dtypes, index, sizes
from tir.ir.dtypes import BOOL, FLOATS, INDEX, INTEGERS
from tir.ir.expr import Expr, Operand, iterate_nodes, make_node
from tir.ir.kinds import OPS_BY_NAME, Op
from tir.ir.sizes import Size, SymbolicSize


@dataclass(frozen=True)
class ScalarOp:
    """The signature of a scalar operation, and its reference implementation in numpy."""

    arity: int
    operand_dtypes: tuple[str, ...]
    numpy: Callable[..., Any]
    returns_bool: bool = False


def _compute_quotient(a: Any, b: Any) -> Any:
    return a / b if a.dtype.name in FLOATS else (a - np.fmod(a, b)) // b


def _compute_erf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _compute_fma(a: Any, b: Any, c: Any) -> Any:
    return (a.astype(np.float64) * b + c).astype(a.dtype)


def _compute_in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to compute in float64, since numpy's float32 rounding varies by CPU."""
    return lambda *args: function(*(x.astype(np.float64) for x in args)).astype(args[0].dtype)


_NUMERIC_DTYPES = INTEGERS + FLOATS
_BITWISE_DTYPES = (BOOL, *INTEGERS)
_ALL_DTYPES = (BOOL, *_NUMERIC_DTYPES)
LIBRARY_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.EXP: np.exp, Op.LOG: np.log, Op.ERF: _compute_erf, Op.TANH: np.tanh,
    Op.SIN: np.sin, Op.COS: np.cos, Op.TAN: np.tan, Op.SINH: np.sinh, Op.COSH: np.cosh,
    Op.ASIN: np.arcsin, Op.ACOS: np.arccos, Op.ATAN: np.arctan,
    Op.ASINH: np.arcsinh, Op.ACOSH: np.arccosh, Op.ATANH: np.arctanh,
}  # fmt: skip
OPS: dict[str, ScalarOp] = {
    Op.ADD: ScalarOp(2, _NUMERIC_DTYPES, np.add),
    Op.SUB: ScalarOp(2, _NUMERIC_DTYPES, np.subtract),
    Op.MUL: ScalarOp(2, _NUMERIC_DTYPES, np.multiply),
    Op.DIV: ScalarOp(2, _NUMERIC_DTYPES, _compute_quotient),
    Op.REM: ScalarOp(2, _NUMERIC_DTYPES, np.fmod),
    Op.MIN: ScalarOp(2, _ALL_DTYPES, np.minimum),
    Op.MAX: ScalarOp(2, _ALL_DTYPES, np.maximum),
    Op.NEG: ScalarOp(1, _NUMERIC_DTYPES, np.negative),
    Op.ABS: ScalarOp(1, _NUMERIC_DTYPES, np.abs),
    Op.FMA: ScalarOp(3, FLOATS, _compute_fma),
    Op.POW: ScalarOp(2, FLOATS, _compute_in_float64(np.power)),
    Op.SQRT: ScalarOp(1, FLOATS, np.sqrt),
    Op.FLOOR: ScalarOp(1, FLOATS, np.floor),
    Op.CEIL: ScalarOp(1, FLOATS, np.ceil),
    Op.ROUND: ScalarOp(1, FLOATS, np.rint),  # ties to even
    **{
        op.value: ScalarOp(1, FLOATS, _compute_in_float64(function))
        for op, function in LIBRARY_FUNCTIONS.items()
    },
    Op.AND: ScalarOp(2, _BITWISE_DTYPES, np.bitwise_and),
    Op.OR: ScalarOp(2, _BITWISE_DTYPES, np.bitwise_or),
    Op.XOR: ScalarOp(2, _BITWISE_DTYPES, np.bitwise_xor),
    Op.NOT: ScalarOp(1, _BITWISE_DTYPES, np.invert),
    Op.SHL: ScalarOp(2, INTEGERS, np.left_shift),  # 0 if the count is the width or more
    Op.SHR: ScalarOp(2, INTEGERS, np.right_shift),
    Op.EQ: ScalarOp(2, _ALL_DTYPES, np.equal, returns_bool=True),
    Op.NE: ScalarOp(2, _ALL_DTYPES, np.not_equal, returns_bool=True),
    Op.LT: ScalarOp(2, _NUMERIC_DTYPES, np.less, returns_bool=True),
    Op.LE: ScalarOp(2, _NUMERIC_DTYPES, np.less_equal, returns_bool=True),
}
_INDEX_OPS: dict[Op, Callable[..., Expr]] = {
    Op.ADD: index.add,
    Op.SUB: index.sub,
    Op.MUL: index.mul,
    Op.MIN: index.minimum,
    Op.MAX: index.maximum,
    Op.NEG: lambda a: index.sub(0, a),
    Op.ABS: lambda a: index.maximum(index.maximum(a, index.sub(0, a)), 0),
    Op.EQ: index.equal,
    Op.NE: lambda a, b: apply(Op.NOT, index.equal(a, b)),
    Op.LT: index.less,
    Op.LE: lambda a, b: index.less(a, index.add(b, 1)),
}
TRUE, FALSE = index.make_bool(True), index.make_bool(False)


def const(value: Any, dtype: str) -> Expr:
    """Return the number or run-time size `value`, rounded to `dtype`."""
    if dtype == INDEX:
        return index.to_index(value)
    if isinstance(value, SymbolicSize):
        return cast(index.to_index(value), dtype)
    if not dtypes.is_number(value):
        raise UserError(f"{value!r} is not a number: read a tensor's element, as in T[i, j]")
    dtype = dtypes.check_dtype(dtype)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):  # stored as hex text, so NaN and -0.0 intern correctly
            return make_node(Op.CONST, (), dtype, float(np.dtype(dtype).type(value)).hex())
    min_value, max_value = dtypes.get_limits(dtype)
    if not min_value <= value <= max_value or value != int(value):
        raise UserError(f"{value!r} is not representable in {dtype}: cast the other operand")
    return make_node(Op.CONST, (), dtype, bool(value) if dtype == BOOL else int(value))


def make_symbol(name: str, dtype: str) -> Expr:
    """Return a variable `name` of type `dtype`, for `substitute_variables` to replace."""
    return make_node(Op.VAR, (), dtypes.check_dtype(dtype), name)


def _unify_dtypes(op_name: str, operands: Sequence[Operand]) -> tuple[Expr, ...]:
    """Convert the Python numbers in `operands` to the dtype of the expression operands."""
    dtype = None
    for operand in operands:
        if isinstance(operand, Expr) and operand.dtype != dtype:
            if dtype is not None:
                dtype_names = " and ".join(sorted((dtype, operand.dtype)))
                raise UserError(
                    f"{op_name} got dtypes {dtype_names}: convert an operand with tir.cast"
                )
            dtype = operand.dtype
    if dtype is None:
        integral_dtype = BOOL if isinstance(operands[0], bool) else INDEX
        dtype = "float32" if any(isinstance(x, float) for x in operands) else integral_dtype
    elif dtype != BOOL and bool in map(type, operands):
        raise UserError(
            f"{op_name} mixes a Python bool with dtype {dtype}: `in`, `is` and `==` on whole "
            "tensors are evaluated once by Python, so compare elements, as in `x[i] == 0`"
        )
    return tuple([x if isinstance(x, Expr) else const(x, dtype) for x in operands])


def apply(op: str, *operands: Operand) -> Expr:
    """Apply the operation `op`, a key of OPS, to `operands`, with type checks and folding."""
    definition = OPS.get(op)
    if definition is None or definition.arity != len(operands):
        raise UserError(
            f"no operation {op!r} takes {len(operands)} operands: "
            f"the operations are {', '.join(OPS)}"
        )
    kind = OPS_BY_NAME[op]
    args = _unify_dtypes(op, operands)
    dtype = args[0].dtype
    if dtype == INDEX and kind in _INDEX_OPS:
        return _INDEX_OPS[kind](*args)
    if dtype not in definition.operand_dtypes:
        raise UserError(f"{op} does not support dtype {dtype}: convert the operands with tir.cast")
    if dtype == BOOL and kind in (Op.AND, Op.OR):
        for operand, other in (args, args[::-1]):
            if operand is other:
                return operand
            if operand.is_const:
                return other if operand.value == (kind is Op.AND) else operand
    result_dtype = BOOL if definition.returns_bool else dtype
    if dtype not in FLOATS and all(arg.is_const for arg in args):
        with np.errstate(all="ignore"):
            folded = definition.numpy(*(np.array(arg.value, dtype) for arg in args))
        return const(folded.item(), result_dtype)
    return make_node(kind, args, result_dtype)


def make_conjunction(conditions: Iterable[Expr]) -> Expr:
    """Return the logical AND of `conditions`, which is TRUE if there are none."""
    return fold(lambda a, b: a & b, conditions, TRUE)


def split_conjunction(condition: Expr) -> list[Expr]:
    """Return the operands of the nested logical ANDs in `condition`."""
    if condition.op is not Op.AND:
        return [condition]
    return [part for operand in condition.args for part in split_conjunction(operand)]


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """Select `then` where `condition` is true, and `otherwise` elsewhere.

    A read in either branch must be in bounds only where that branch is selected.
    """
    if not isinstance(condition, Expr) or condition.dtype != BOOL:
        raise UserError(
            f"where: condition={condition!r}, expected a bool expression such as `x[i] > 0`"
        )
    a, b = _unify_dtypes("where", (then, otherwise))
    if condition.is_const or a is b:
        return b if condition is FALSE else a
    return make_node(Op.WHERE, (condition, a, b), a.dtype, None, min(a.lo, b.lo), max(a.hi, b.hi))


def mark_unlikely(condition: Expr) -> Expr:
    """Return the scalar `condition`, with a hint that it is usually false."""
    return condition if condition.is_const else make_node(Op.UNLIKELY, (condition,), BOOL)


def make_rare_select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Return a `where` that branches around the costly `then`, for a rarely true `condition`."""
    return make_node(Op.RARE, (condition, then, otherwise), then.dtype)


def choose(position: index.Index, options: Sequence[Operand]) -> Expr:
    """Select `options[position]`. Unrolling the loop over `position` folds the selection."""
    if not options:
        raise UserError("choose: options is empty, expected at least one option")
    selector, values = index.to_index(position), _unify_dtypes("choose", options)
    if selector.is_const:
        return values[min(max(selector.value, 0), len(values) - 1)]
    lo, hi = min(value.lo for value in values), max(value.hi for value in values)
    return make_node(Op.CHOOSE, (selector, *values), values[0].dtype, None, lo, hi)


def cast(value: Operand, dtype: str) -> Expr:
    """Convert `value` to `dtype`, folding constants."""
    if not isinstance(value, Expr):
        return const(value, dtype)
    if value.dtype == dtype:
        return value
    if value.is_const:
        source = np.array(value.value, dtypes.to_numpy(value.dtype))
        return const(cast_array(source, dtypes.check_dtype(dtype)).item(), dtype)
    return make_node(Op.CAST, (value,), dtypes.check_dtype(dtype))


def cast_array(values: Any, dtype: str) -> Any:
    """Convert the numpy array `values` to `dtype`, with the semantics of `cast`."""
    with np.errstate(all="ignore"):
        if dtypes.BFLOAT16 in (dtype, values.dtype):
            values = values.astype(np.float32)
        result = values.astype(dtype)
        if values.dtype.kind != "f" or dtype not in INTEGERS:
            return result
        min_value, max_value = (np.array(limit, dtype) for limit in dtypes.get_limits(dtype))
        widened = values.astype(np.float64)
        result = np.where(widened >= float(max_value), max_value, result)
        result = np.where(widened <= float(min_value), min_value, result)
        return np.where(np.isnan(widened), np.zeros((), dtype), result)


def bitcast(value: Expr, dtype: str) -> Expr:
    """Reinterpret the bits of `value` as `dtype`, which must have the same size."""
    dtype = dtypes.check_dtype(dtype)
    is_same_size = dtypes.get_itemsize(dtype) == dtypes.get_itemsize(value.dtype)
    if not is_same_size or BOOL in (dtype, value.dtype):
        raise UserError(
            f"cannot bitcast {value.dtype} to {dtype}: expected non-bool dtypes of equal size"
        )
    if value.is_const and dtype in INTEGERS:
        return const(np.array(value.value, dtypes.to_numpy(value.dtype)).view(dtype).item(), dtype)
    return make_node(Op.BITCAST, (value,), dtype)


def make_mask_bit(condition: Expr, bit_index: index.Index, dtype: str) -> Expr:
    """Return a `dtype` integer with bit `bit_index` set to `condition`, and other bits 0."""
    return make_node(Op.BIT, (condition, index.to_index(bit_index)), dtypes.check_dtype(dtype))


def make_across(combiner: Op, value: Expr, lane: Expr) -> Expr:
    """Return the horizontal reduction of `value` over `lane` with `combiner`."""
    return make_node(Op.ACROSS, (value, lane), value.dtype, combiner)


def _make_bounded_index(op: Op, value: Expr, extent: Size) -> Expr:
    if value.dtype not in INTEGERS:
        raise UserError(f"{op}_index: value has dtype {value.dtype}, expected an integer dtype")
    max_extent = sizes.get_max(extent)
    if max_extent < 1:
        raise UserError(f"{op}_index: extent={extent}, so no index is in range")
    # A checked index has hi >= 1, or extent=1 would constant-fold the index and drop its check.
    return make_node(
        op, (value,), INDEX, sizes.to_size(extent), 0, max(max_extent - 1, op is Op.CHECKED)
    )


def checked_index(value: Expr, extent: Size) -> Expr:
    """Convert the integer `value` to an index, with a run-time error outside range(`extent`)."""
    return _make_bounded_index(Op.CHECKED, value, extent)


def clamped_index(value: Expr, extent: Size) -> Expr:
    """Convert the integer `value` to an index, clamped to range(`extent`)."""
    return _make_bounded_index(Op.CLAMPED, value, extent)


def rebuild_node(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """Return `expr` with `args` as its arguments, simplified."""
    op = expr.op
    if all(map(is_, args, expr.args, strict=True)):
        return expr
    if op is Op.LINEAR:
        return index.make_linear(zip(args, expr.coefficients, strict=True), expr.constant_term)
    if op in (Op.FLOORDIV, Op.MOD):
        return (index.floordiv if op is Op.FLOORDIV else index.mod)(args[0], expr.divisor)
    if op in (Op.QUOTIENT, Op.REMAINDER):
        divisor = index.to_size(args[1]) or 1  # where it is 0, no valid index uses the result
        return (index.floordiv if op is Op.QUOTIENT else index.mod)(args[0], divisor)
    if op in OPS and args[0].dtype not in FLOATS:
        return apply(op, *args)
    if op is Op.WHERE:
        return where(*args)
    if op is Op.UNLIKELY:
        return mark_unlikely(args[0])
    if op is Op.CHOOSE:
        return choose(args[0], args[1:])
    if op is Op.CAST:
        return cast(args[0], expr.dtype)
    if op is Op.LOAD and args[1] is FALSE:
        return args[2]
    return expr.replace_args(args)


def rewrite_expression(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node under `root`, after its arguments."""
    results: dict[Expr, Expr] = {}
    for expr in iterate_nodes([root]):
        results[expr] = rule(rebuild_node(expr, tuple([results[arg] for arg in expr.args])))
    return results[root]


def substitute_variables(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace the variables of `root` that are keys of `values`, simultaneously."""
    return Substitution(values)(root)


class Substitution:
    """A variable substitution that caches its results across the expressions it is applied to."""

    def __init__(self, values: Mapping[Expr, Expr]) -> None:
        self._variables = frozenset(values)
        self._results = dict(values)

    def __call__(self, root: Expr) -> Expr:
        results, variables = self._results, self._variables
        stack = [root]
        while stack:
            expr = stack[-1]
            if expr in results or variables.isdisjoint(expr.free_variables):
                stack.pop()
                continue
            args = expr.args
            if (
                expr.op is Op.CHOOSE
                and (selector := results.get(args[0])) is not None
                and selector.is_const
            ):
                args = (choose(selector, args[1:]),)  # skip substitution in the unselected options
            pending = [
                a for a in args if a not in results and not variables.isdisjoint(a.free_variables)
            ]
            if pending:
                stack.extend(pending[:1] if expr.op is Op.CHOOSE else pending)
                continue
            new_args = tuple([results.get(arg, arg) for arg in args])
            results[expr] = rebuild_node(expr, new_args) if args is expr.args else new_args[0]
        return results.get(root, root)

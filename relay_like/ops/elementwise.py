"""Element-wise operators with NumPy broadcasting. Operands share a dtype, and are not promoted."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import tir
from loopwright_runtime import UserError
from relay_like.ir.expr import COMPARISON_HINT, Call, Constant, Expr, Op, TensorType, const
from relay_like.ops.axes import broadcast_index, broadcast_shape
from relay_like.ops.generators import size_tensor
from tir.ir.dtypes import HALF_FLOATS, get_kind
from tir.ir.sizes import SymbolicSize

Operand = Expr | bool | int | float | SymbolicSize


@dataclass(frozen=True)
class Pointwise(Op):
    """An operator whose result at an index depends on its operands at that index alone."""

    def infer_dtype(self, *dtypes: str) -> str:
        raise NotImplementedError

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        raise NotImplementedError

    def infer_type(self, *args: TensorType) -> TensorType:
        dtype = self.infer_dtype(*(arg.dtype for arg in args))
        return TensorType(broadcast_shape(*(arg.shape for arg in args)), dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        return tir.compute(
            self.name,
            result.shape,
            lambda *i: self.compute_scalar(*(arg[broadcast_index(i, arg.shape)] for arg in args)),
        )


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """A scalar function of `tir`. `kinds` lists the NumPy dtype kinds that it accepts."""

    function: str = field(repr=False)
    kinds: str = field(repr=False)
    is_predicate: bool = field(default=False, repr=False)

    @property
    def name(self) -> str:
        return self.function

    def infer_dtype(self, *dtypes: str) -> str:
        self.check_condition(
            len(set(dtypes)) == 1,
            f"operand dtypes are {' and '.join(dtypes)}; cast both to the same dtype",
        )
        self.check_condition(
            get_kind(dtypes[0]) in self.kinds,
            f"dtype {dtypes[0]} is unsupported; cast the operand",
        )
        return "bool" if self.is_predicate else dtypes[0]

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        if self.function in _COMPOSITES:
            return _COMPOSITES[self.function](*values)
        return tir.apply(self.function, *values)


def _compute_floored_remainder(a: tir.Expr, b: tir.Expr) -> tir.Expr:
    remainder = tir.apply("rem", a, b)
    return tir.where(
        tir.apply("ne", remainder, 0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder
    )


_COMPOSITES: dict[str, Callable[..., tir.Expr]] = {
    "mod": _compute_floored_remainder,
    "sigmoid": lambda x: 1 / (1 + tir.exp(-x)),
}


@dataclass(frozen=True)
class Cast(Pointwise):
    name = "cast"

    dtype: str

    def infer_dtype(self, *dtypes: str) -> str:
        return self.dtype

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        return tir.cast(values[0], self.dtype)


@dataclass(frozen=True)
class Bitcast(Pointwise):
    name = "bitcast"

    dtype: str

    def infer_dtype(self, *dtypes: str) -> str:
        same_width = np.dtype(dtypes[0]).itemsize == np.dtype(self.dtype).itemsize
        self.check_condition(same_width, f"dtypes {dtypes[0]} and {self.dtype} differ in bit width")
        self.check_condition(
            "bool" not in (dtypes[0], self.dtype),
            f"dtype bool is unsupported, got {dtypes[0]} to {self.dtype}",
        )
        return self.dtype

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        return tir.bitcast(values[0], self.dtype)


@dataclass(frozen=True)
class Where(Pointwise):
    name = "where"

    def infer_dtype(self, *dtypes: str) -> str:
        self.check_condition(
            dtypes[0] == "bool", f"the condition has dtype {dtypes[0]}, expected bool"
        )
        self.check_condition(
            dtypes[1] == dtypes[2],
            f"branch dtypes are {dtypes[1]} and {dtypes[2]}; cast both to the same dtype",
        )
        return dtypes[1]

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        return tir.where(*values)


def _convert_operands(*values: Operand) -> list[Expr]:
    """Convert the scalars and sizes in `values` to tensors of the first tensor's dtype."""
    dtype = next((value.dtype for value in values if isinstance(value, Expr)), None)
    return [convert_operand(value, dtype) for value in values]


def convert_operand(value: Operand, dtype: str | None) -> Expr:
    """Return `value` if it is a tensor, and otherwise convert it to a scalar of `dtype`."""
    if isinstance(value, bool) and dtype not in (None, "bool"):
        raise UserError(
            f"the operands mix a {dtype} tensor with the Python bool {value}; {COMPARISON_HINT}"
        )
    if isinstance(value, SymbolicSize):
        return size_tensor(value, dtype or "int64")
    return value if isinstance(value, Expr) else convert_scalar(value, dtype)


def convert_scalar(value: float, dtype: str | None) -> Constant:
    """Convert `value` to a constant of `dtype`. Rounding is allowed only for a float `dtype`."""
    is_fraction = isinstance(value, float | np.floating) and not value.is_integer()
    if (dtype in tir.ir.dtypes.INTEGERS and is_fraction) or (
        dtype == "bool" and value not in (0, 1)
    ):
        raise UserError(f"{dtype} cannot represent {value}: cast the tensor operand to float32")
    return const(value, dtype)


def _make_unary_constructor(
    function: str, kinds: str, is_predicate: bool = False
) -> Callable[[Expr], Expr]:
    op = Elementwise(function, kinds, is_predicate)
    return lambda x: op(x)


def _make_binary_constructor(
    function: str, kinds: str, is_predicate: bool = False
) -> Callable[[Operand, Operand], Call]:
    op = Elementwise(function, kinds, is_predicate)
    return lambda a, b: op(*_convert_operands(a, b))


_FLOAT, _INTEGER, _NUMBER, _BITS, _ANY = "f", "iu", "iuf", "biu", "biuf"

add = _make_binary_constructor("add", _NUMBER)
subtract = _make_binary_constructor("sub", _NUMBER)
multiply = _make_binary_constructor("mul", _NUMBER)
divide = _make_binary_constructor("div", _NUMBER)  # Integers truncate toward zero.
mod = _make_binary_constructor("mod", _NUMBER)  # The result has the divisor's sign.
fmod = _make_binary_constructor("rem", _NUMBER)  # The result has the dividend's sign.
power = _make_binary_constructor("pow", _FLOAT)
maximum = _make_binary_constructor("max", _ANY)  # Propagates NaN.
minimum = _make_binary_constructor("min", _ANY)
equal = _make_binary_constructor("eq", _ANY, True)
not_equal = _make_binary_constructor("ne", _ANY, True)
less = _make_binary_constructor("lt", _NUMBER, True)
less_equal = _make_binary_constructor("le", _NUMBER, True)
bitwise_and = _make_binary_constructor("and", _BITS)  # On bool these are the logical operators.
bitwise_or = _make_binary_constructor("or", _BITS)
bitwise_xor = _make_binary_constructor("xor", _BITS)
bitwise_not = _make_unary_constructor("not", _BITS)
left_shift = _make_binary_constructor("shl", _INTEGER)
right_shift = _make_binary_constructor("shr", _INTEGER)
negative = _make_unary_constructor("neg", _NUMBER)
absolute = _make_unary_constructor("abs", _NUMBER)
floor = _make_unary_constructor("floor", _FLOAT)
ceil = _make_unary_constructor("ceil", _FLOAT)
rint = _make_unary_constructor("round", _FLOAT)  # Rounds ties to even.
sqrt = _make_unary_constructor("sqrt", _FLOAT)
exp = _make_unary_constructor("exp", _FLOAT)
log = _make_unary_constructor("log", _FLOAT)
erf = _make_unary_constructor("erf", _FLOAT)
tanh = _make_unary_constructor("tanh", _FLOAT)
sigmoid = _make_unary_constructor("sigmoid", _FLOAT)
sin = _make_unary_constructor("sin", _FLOAT)
cos = _make_unary_constructor("cos", _FLOAT)
tan = _make_unary_constructor("tan", _FLOAT)
sinh = _make_unary_constructor("sinh", _FLOAT)
cosh = _make_unary_constructor("cosh", _FLOAT)
asin = _make_unary_constructor("asin", _FLOAT)
acos = _make_unary_constructor("acos", _FLOAT)
atan = _make_unary_constructor("atan", _FLOAT)
asinh = _make_unary_constructor("asinh", _FLOAT)
acosh = _make_unary_constructor("acosh", _FLOAT)
atanh = _make_unary_constructor("atanh", _FLOAT)


def greater(a: Operand, b: Operand) -> Expr:
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> Expr:
    return less_equal(b, a)


def isnan(x: Expr) -> Expr:
    return not_equal(x, x)


def relu(x: Expr) -> Expr:
    return maximum(x, 0)


def clip(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def cast(x: Expr, dtype: str) -> Expr:
    return x if x.dtype == dtype else Cast(dtype)(x)


def promote_float16(x: Expr) -> Expr:
    """Cast `x` to float32 if it is a 16-bit float, so that intermediates keep their accuracy."""
    return cast(x, "float32") if x.dtype in HALF_FLOATS else x


def bitcast(x: Expr, dtype: str) -> Expr:
    return x if x.dtype == dtype else Bitcast(dtype)(x)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    return Where()(condition, *_convert_operands(a, b))

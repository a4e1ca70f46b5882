"""The operators that take or return a complex tensor, which is represented by a `Complex`."""

import functools
from collections.abc import Callable
from typing import Any

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import linear
from relay_like.frontend.decompose.movement import stack
from relay_like.frontend.decompose.signals import complex_numbers
from relay_like.frontend.decompose.signals.complex_numbers import Complex, compute_product
from relay_like.frontend.decompose.values import full
from relay_like.frontend.pytorch.converter import Converter, NodeContext, cast_operand
from relay_like.frontend.pytorch.converters import elementwise, indexing, reductions, shapes
from relay_like.ir.expr import Expr

MAX_MULTIPLIED_EXPONENT = 4

_REAL_CONVERTERS = (
    elementwise.CONVERTERS | indexing.CONVERTERS | reductions.CONVERTERS | shapes.CONVERTERS
)
# The operators that act on each part separately, with the positions of their complex operands.
_LINEAR_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "cat"), (0,)),
    **dict.fromkeys(("view.default", "unsqueeze", "squeeze", "permute", "expand", "repeat"), (0,)),
    **dict.fromkeys(("select.int", "slice.Tensor", "split_with_sizes", "flip", "roll"), (0,)),
    **dict.fromkeys(("diagonal", "unfold", "index.Tensor", "index_select", "gather"), (0,)),
    **dict.fromkeys(("embedding", "neg", "sum", "mean", "cumsum", "scalar_tensor"), (0,)),
    **{f"{mode}_pad{rank}d": (0,) for mode in ("reflection", "replication") for rank in "123"},
    **dict.fromkeys(("add", "sub", "copy", "select_scatter", "slice_scatter"), (0, 1)),
    **dict.fromkeys(("constant_pad_nd", "index_put"), (0, 2)),
    **dict.fromkeys(("fill", "full", "full_like"), (1,)),
    "empty": (),
    "where.self": (1, 2),
}


def _get_part(value: Any, index: int) -> Any:
    """Return the real (`index` 0) or imaginary part of a tensor, a scalar or a list of tensors."""
    if isinstance(value, list):
        return [_get_part(item, index) for item in value]
    if isinstance(value, Complex | complex):
        return (value.real, value.imag)[index]
    if isinstance(value, Expr) and index:
        return full(value.shape, 0, value.dtype)
    return 0 if index else value


def _make_linear_converter(name: str) -> Converter:
    convert, positions = _REAL_CONVERTERS[name], _LINEAR_OPERANDS[name]

    @functools.wraps(convert, assigned=())  # The signature selects the supported overloads.
    def convert_parts(context: NodeContext, *args: Any, **keywords: Any) -> Any:
        if any(isinstance(value, complex) for value in keywords.values()):
            raise UserError(f"the options {keywords} must be real; multiply the operand instead")
        real, imag = (
            convert(
                context,
                *(_get_part(x, index) if n in positions else x for n, x in enumerate(args)),
                **keywords,
            )
            for index in range(2)
        )
        if not context.results[0].is_complex():  # A cast, which keeps the real part.
            is_bool = context.dtype == "bool"
            return ops.maximum(ops.absolute(real), ops.absolute(imag)) if is_bool else real
        if isinstance(real, Expr):
            return Complex(real, imag)
        return list(map(Complex, real, imag, strict=True))

    return convert_parts


def _cast_value(value: Any, dtype: str) -> Complex | Expr:
    if isinstance(value, Complex | complex):
        return Complex(cast_operand(value.real, dtype), cast_operand(value.imag, dtype))
    return cast_operand(value, dtype)


def _make_promoting_converter(function: Callable[..., Complex | Expr]) -> Converter:
    """Return a converter that calls `function` on operands with the precision of the result."""
    return lambda context, *operands: function(*(_cast_value(x, context.dtype) for x in operands))


def _convert_div(context: NodeContext, a: Any, b: Any) -> Complex:
    return complex_numbers.compute_quotient(*(_cast_value(x, context.dtype) for x in (a, b)))


def _convert_pow(context: NodeContext, x: Any, exponent: Any) -> Complex:
    z, power = (_cast_value(value, context.dtype) for value in (x, exponent))
    z = z if isinstance(z, Complex) else Complex.from_real(z)
    if isinstance(power, Complex):
        return complex_numbers.compute_exp(compute_product(complex_numbers.compute_log(z), power))
    if isinstance(exponent, int | float) and exponent in range(1, MAX_MULTIPLIED_EXPONENT + 1):
        return functools.reduce(compute_product, [z] * int(exponent))
    return complex_numbers.compute_power(z, power)


def _convert_equal(context: NodeContext, a: Any, b: Any) -> Expr:
    real, imag = (
        ops.equal(*(cast_operand(_get_part(x, index), "float64") for x in (a, b)))
        for index in range(2)
    )
    return ops.bitwise_and(real, imag)


def _convert_linear(
    context: NodeContext, x: Complex, weight: Complex, bias: Complex | None = None
) -> Complex:
    y = compute_product(x, weight, lambda a, b: linear.apply_linear(a, b, None))
    if bias is None:
        return y
    return Complex(ops.add(y.real, bias.real), ops.add(y.imag, bias.imag))


CONVERTERS: dict[str, Converter] = {
    **{name: _make_linear_converter(name) for name in _LINEAR_OPERANDS},
    **dict.fromkeys(
        ("_conj", "_conj_physical", "conj_physical"),
        _make_promoting_converter(complex_numbers.conjugate),
    ),
    **dict.fromkeys(("bmm", "mm"), lambda context, a, b: compute_product(a, b, ops.matmul)),
    "abs": _make_promoting_converter(complex_numbers.compute_magnitude),
    "angle": _make_promoting_converter(complex_numbers.compute_angle),
    "complex": lambda context, *parts: Complex(
        *(ops.broadcast_to(part, context.shape) for part in parts)
    ),
    "div": _convert_div,
    "eq": _convert_equal,
    "exp": _make_promoting_converter(complex_numbers.compute_exp),
    "linear": _convert_linear,
    "log": _make_promoting_converter(complex_numbers.compute_log),
    "mul": _make_promoting_converter(compute_product),
    "ne": lambda context, a, b: ops.bitwise_not(_convert_equal(context, a, b)),
    "polar": _make_promoting_converter(Complex.from_polar),
    "pow": _convert_pow,
    "reciprocal": lambda context, x: _convert_div(context, 1, x),
    "sqrt": lambda context, x: _convert_pow(context, x, 0.5),
    "view_as_complex": lambda context, x: Complex.from_pairs(x),
    "view_as_real": lambda context, x: stack([x.real, x.imag], -1),
}

"""Replace float32 math functions by polynomials, which vectorize, and widen 16-bit functions.

docs/schedules.md gives the error bounds. In float64, all but tanh call libm.
"""

from collections.abc import Callable, Mapping
from functools import partial

from tir.ir.dtypes import BFLOAT16
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.scalar import LIBRARY_FUNCTIONS, OPS, apply, bitcast, cast, rewrite_expression, where
from tir.loop_ir.stmt import Block, map_expressions, transform_block
from tir.lowering.transforms.exponential_functions import ExponentialExpander
from tir.lowering.transforms.periodic_functions import PeriodicExpander

_WIDENED_OPS = (*LIBRARY_FUNCTIONS, Op.POW, Op.REM, Op.FMA, Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND)
Expansions = Mapping[Op, Callable[..., Expr]]


def expand_functions(block: Block, fuse: bool) -> Block:
    """Return `block` with math functions expanded, using FMA instructions if `fuse`."""
    expand = partial(_expand_node, _make_expansions(fuse))
    return transform_block(
        block, lambda stmt: (map_expressions(stmt, lambda e: rewrite_expression(e, expand)),)
    )


def _make_expansions(fuse: bool) -> Expansions:
    exponential, periodic = ExponentialExpander(fuse), PeriodicExpander(fuse)
    return {
        Op.FMA: exponential.build_fma,
        Op.EXP: exponential.expand_exp,
        Op.LOG: exponential.expand_log,
        Op.POW: exponential.expand_pow,
        Op.ERF: exponential.expand_erf,
        Op.SINH: exponential.expand_sinh,
        Op.COSH: exponential.expand_cosh,
        Op.TANH: exponential.expand_tanh,
        Op.ASINH: exponential.expand_asinh,
        Op.ACOSH: exponential.expand_acosh,
        Op.ATANH: exponential.expand_atanh,
        Op.SIN: periodic.expand_sin,
        Op.COS: periodic.expand_cos,
        Op.TAN: periodic.expand_tan,
        Op.ASIN: periodic.expand_asin,
        Op.ACOS: periodic.expand_acos,
        Op.ATAN: periodic.expand_atan,
        Op.REM: periodic.expand_rem,
    }


def _expand_node(expansions: Expansions, expr: Expr) -> Expr:
    if expr.op is Op.CAST and BFLOAT16 in (expr.dtype, expr.args[0].dtype):
        return _expand_cast(expr.args[0], expr.dtype)
    if expr.op in OPS and expr.args[0].dtype == BFLOAT16:
        wide = apply(expr.op, *(_expand_cast(arg, "float32") for arg in expr.args))
        return _expand_cast(_expand_node(expansions, wide), expr.dtype)
    if expr.dtype == "float16" and expr.op in _WIDENED_OPS:
        wide = apply(expr.op, *(cast(arg, "float32") for arg in expr.args))
        return cast(_expand_node(expansions, wide), "float16")
    is_wide_tanh = expr.op is Op.TANH and expr.dtype == "float64"
    if expr.op is Op.FMA or is_wide_tanh or (expr.dtype == "float32" and expr.op in expansions):
        return expansions[expr.op](*expr.args)
    return expr


def _expand_cast(value: Expr, dtype: str) -> Expr:
    """Cast `value` to `dtype`, treating bfloat16 as the high 16 bits of a float32, ties to even."""
    if value.dtype == BFLOAT16 and not value.is_const:
        value = bitcast(apply(Op.SHL, cast(bitcast(value, "uint16"), "uint32"), 16), "float32")
    if dtype != BFLOAT16 or value.is_const:
        return cast(value, dtype)
    wide = cast(value, "float32")
    bits = bitcast(wide, "uint32")
    rounded = apply(Op.SHR, bits + (apply(Op.SHR, bits, 16) & 1) + 0x7FFF, 16)
    return bitcast(cast(where(apply(Op.EQ, wide, wide), rounded, 0x7FC0), "uint16"), BFLOAT16)

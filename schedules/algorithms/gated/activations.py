"""Short float32 forms of the logistic function and of tanh, for the gates of a recurrent step.

They take half the operations of `tir`'s `exp` and `tanh`. Each has a relative error under 4e-7,
except that the logistic function stops falling at 2e-38.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import tir
from tir import Expr, Stage
from tir.ir.kinds import Op
from tir.ir.scalar import rewrite_expression

# tanh(x) / x as a quotient of polynomials in x**2, lowest power first, for |x| <= TANH_LIMIT
TANH_NUMERATOR = (1.0, 0.1338398, 0.0034989961, 2.0661266e-05, 1.3419826e-08)
TANH_DENOMINATOR = (1.0, 0.467173, 0.025890207, 0.00032910387, 7.804731e-07)
TANH_LIMIT = 9.0  # where the quotient rounds to 1
# exp(r) for |r| <= log(2) / 2
EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.00836871, 0.0013814613)
EXP_LIMIT = 87.0  # The power of two is a normal number up to here.
LOG2_HIGH = 0.693359375  # few enough bits that a small integer times it is exact
ROUNDING_BIAS = 1.5 * 2**23 + 127  # Adding it leaves a biased exponent in the low bits.
MANTISSA_BITS = 23


def approximate_activations(stage: Stage) -> Stage:
    """Return `stage` with each float32 `tanh(x)` and `1 / (1 + exp(x))` in its short form."""
    return replace(stage, body=rewrite_expression(stage.body, _approximate_node))


def _approximate_node(expr: Expr) -> Expr:
    if expr.dtype != "float32":
        return expr
    if expr.op is Op.TANH:
        x = _clip(expr.args[0], TANH_LIMIT)
        numerator = x * _evaluate_polynomial(x * x, TANH_NUMERATOR)
        return numerator / _evaluate_polynomial(x * x, TANH_DENOMINATOR)
    for term in expr.args[1].args if expr.op is Op.DIV else ():
        if term.op is Op.EXP and expr is 1 / (1 + term):
            return 1 / _add_one_to_exp(term.args[0])
    return expr


def _clip(x: Expr, limit: float) -> Expr:
    return tir.minimum(tir.maximum(x, -limit), limit)


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = tir.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = tir.fma(total, x, coefficient)
    return total


def _add_one_to_exp(x: Expr) -> Expr:
    x = _clip(x, EXP_LIMIT)
    rounded = tir.fma(x, 1 / math.log(2), ROUNDING_BIAS)
    n = rounded - ROUNDING_BIAS
    remainder = tir.fma(n, LOG2_HIGH - math.log(2), tir.fma(n, -LOG2_HIGH, x))
    power = tir.bitcast(tir.apply(Op.SHL, tir.bitcast(rounded, "uint32"), MANTISSA_BITS), "float32")
    return tir.fma(_evaluate_polynomial(remainder, EXP), power, 1.0)

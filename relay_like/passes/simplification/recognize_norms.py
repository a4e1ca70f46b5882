"""Recognize the layer norms and softmaxes that exporters decompose, so that each is one kernel."""

import math
from dataclasses import replace

from relay_like import ops
from relay_like.ir.expr import Call, Expr, Module
from relay_like.ops.elementwise import Where
from relay_like.ops.reductions import LayerNorm, Reduce, Softmax
from relay_like.ops.views import BroadcastTo
from relay_like.passes.rewrite import RewriteContext, rewrite_graph
from relay_like.patterns import (
    get_scalar_size,
    get_scalar_value,
    is_function,
    match_commutative,
    match_constant_operand,
    match_op,
    strip_reshape,
)
from tir import Size, sizes
from tir.ir.dtypes import FLOATS

Reduction = tuple[Expr, tuple[int, ...]]  # The operand and the reduction axes.


def recognize_norms(mod: Module) -> Module:
    """Return `mod` with decomposed normalizations replaced by `LayerNorm` and `Softmax`."""
    return rewrite_graph(
        mod,
        _recognize_layer_norm,
        _recognize_rms_norm,
        _recognize_softmax,
        _recognize_masked_softmax,
    )


def _recognize_layer_norm(call: Call, context: RewriteContext) -> Expr | None:
    """Match `call` against (x - mean(x)) / sqrt(mean((x - mean(x))**2) + epsilon)."""
    for centered, deviation in _match_quotients(call):
        if not (is_function(centered, "sub") and is_function(deviation, "sqrt")):
            continue
        x, mean = centered.args[0], _match_mean(centered.args[1])
        variance_sum = match_constant_operand(deviation.args[0], "add")
        if not (variance_sum and mean and mean[0] is x and x.shape == call.shape):
            continue
        variance, epsilon = _match_mean(variance_sum[0]), get_scalar_value(variance_sum[1])
        if variance and epsilon is not None and variance[1] == mean[1]:
            square = variance[0]
            if is_function(square, "mul") and square.args == (centered, centered):
                return LayerNorm(mean[1], epsilon)(x)
    return None


def _recognize_rms_norm(call: Call, context: RewriteContext) -> Expr | None:
    """Match `call` against x / sqrt(mean(x**2) + epsilon), along one axis."""
    for x, deviation in _match_quotients(call):
        if not (is_function(deviation, "sqrt") and x.shape == call.shape):
            continue
        square_sum = match_constant_operand(deviation.args[0], "add")
        mean = square_sum and _match_mean(_restore_reduced_axes(square_sum[0]))
        if square_sum and mean and len(mean[1]) == 1 and is_function(mean[0], "mul"):
            epsilon = get_scalar_value(square_sum[1])
            if mean[0].args == (x, x) and epsilon is not None and call.dtype == "float32":
                return LayerNorm(mean[1], epsilon, is_centered=False)(x)
    return None


def _restore_reduced_axes(node: Expr) -> Expr:
    """Return reshape(reshape(x) / c) as x / c if it has the shape of x, and otherwise `node`."""
    scaled = match_constant_operand(strip_reshape(node), "div")
    if scaled and scaled[1].ndim == 0 and strip_reshape(scaled[0]).shape == node.shape:
        return ops.divide(strip_reshape(scaled[0]), scaled[1])
    return node


def _recognize_softmax(call: Call, context: RewriteContext) -> Expr | None:
    """Match `call` against exp(x - max(x)) / sum(exp(x - max(x)))."""
    for exponentials, row_sum in _match_quotients(call):
        sum_reduction = _match_reduction(row_sum, "add")
        if not (sum_reduction and sum_reduction[0] is exponentials and len(sum_reduction[1]) == 1):
            continue
        if is_function(exponentials, "exp") and is_function(exponentials.args[0], "sub"):
            x, row_max = exponentials.args[0].args
            if _match_reduction(row_max, "max") == (x, sum_reduction[1]) and x.shape == call.shape:
                return Softmax(sum_reduction[1][0])(x)
    return None


def _recognize_masked_softmax(call: Call, context: RewriteContext) -> Expr | None:
    """Match `call` against where(all(x == -inf), 0, softmax(x)).

    `all` may be expressed as not(any(not(...))).
    """
    if not (isinstance(call.op, Where) and get_scalar_value(call.args[1]) == 0):
        return None
    condition, _, probabilities = call.args
    op = match_op(probabilities, Softmax)
    if op is None or probabilities.shape != call.shape:
        return None
    condition, is_outer_negated = _strip_negations(condition)
    reduction = _match_reduction(condition, "max" if is_outer_negated else "min")
    if reduction is None or reduction[1] != (op.axis,):
        return None
    predicate, is_inner_negated = _strip_negations(reduction[0])
    equality = match_constant_operand(predicate, "eq")
    x = probabilities.args[0]
    if (
        equality
        and is_inner_negated == is_outer_negated
        and equality[0] is x
        and get_scalar_value(equality[1]) == -math.inf
    ):
        return replace(op, zero_masked_rows=True)(x)
    return None


def _strip_negations(node: Expr) -> tuple[Expr, bool]:
    """Return `node` without broadcasts and negations, and whether the negation count is odd."""
    negated = False
    while match_op(node, BroadcastTo) or (is_function(node, "not") and node.dtype == "bool"):
        node, negated = node.args[0], negated != is_function(node, "not")
    return node, negated


def _match_quotients(call: Call) -> list[tuple[Expr, ...]]:
    """Return each pair (a, b) for which `call` is a / b or a * (1 / b)."""
    if call.dtype not in FLOATS:
        return []
    if is_function(call, "div"):
        return [call.args]
    return [
        (a, b.args[1])
        for a, b in match_commutative(call, "mul")
        if is_function(b, "div") and get_scalar_value(b.args[0]) == 1
    ]


def _match_reduction(node: Expr, combine: str) -> Reduction | None:
    op = match_op(node, Reduce)
    return (node.args[0], op.axes) if op and op.combine == combine else None


def _match_mean(node: Expr) -> Reduction | None:
    """Match `node` as a sum that is divided by its term count."""
    for function, power in (("div", 1), ("mul", -1)):
        if (scaled := match_constant_operand(node, function)) and (
            reduction := _match_reduction(scaled[0], "add")
        ):
            count, factor = _count_terms(reduction), get_scalar_value(scaled[1])
            if (
                factor
                and isinstance(count, int)
                and math.isclose(factor**power, count, rel_tol=2e-7)
            ):
                return reduction
    if is_function(node, "div") and (reduction := _match_reduction(node.args[0], "add")):
        is_mean = get_scalar_size(node.args[1]) == _count_terms(reduction)
        return reduction if is_mean and node.shape == node.args[0].shape else None
    return None


def _count_terms(reduction: Reduction) -> Size:
    x, axes = reduction
    return sizes.compute_product(x.shape[axis] for axis in axes)

"""Find the band of diagonals outside which a mask excludes every score, and remove that mask.

The score's expression is partially evaluated under the assumption that the diagonal, key index -
query index, lies in some range. So the result does not depend on how a model writes its mask.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from relay_like import ops
from relay_like.ir.expr import Call, Constant, Expr, list_postorder, replace_args
from relay_like.ops.elementwise import Pointwise, Where
from relay_like.ops.nn import Matmul
from relay_like.ops.views import View
from relay_like.passes.attention.steps import Indices, StepMatcher, get_operand_indices
from relay_like.passes.rewrite import fold_call
from relay_like.patterns import get_scalar_value, is_function, match_op
from schedules.workloads.definitions import Band
from tir import Size, sizes
from tir.ir import index

MAX_MASK_VALUE = -1e9  # A score at most this is masked: its weight is 0 beside any real score.
MAX_DEPTH = 32


class _Range(NamedTuple):
    """The diagonals that are at least each of `starts`, and less than each of `stops`."""

    starts: tuple[Size, ...] = ()
    stops: tuple[Size, ...] = ()


def extract_band(scores: Expr, matcher: StepMatcher) -> tuple[Expr, Band] | None:
    """Return `scores` without its causal or sliding-window mask, and the band that it keeps."""
    at = tuple(index.make_variable(f"i{axis}", size) for axis, size in enumerate(scores.shape))
    thresholds: dict[Size, None] = {}

    def evaluate(diagonals: _Range, is_exact: bool) -> Expr:
        evaluator = _Evaluator(matcher, at[-2:], diagonals, is_exact, thresholds)
        return evaluator.simplify(scores, at, MAX_DEPTH)

    evaluate(_Range(), is_exact=True)  # Collects the thresholds.
    # The mask value below each start, and from each stop on.
    starts: dict[Size, float] = {}
    stops: dict[Size, float] = {}
    for x in list(thresholds):
        for bounds, outside in ((starts, _Range(stops=(x,))), (stops, _Range(starts=(x,)))):
            if value := _get_mask_value(evaluate(outside, is_exact=False)):
                bounds[x] = value
    if not starts and not stops:
        return None
    *_, query_count, key_count = scores.shape
    lower = functools.reduce(sizes.maximum, starts or [1 - query_count])
    upper = functools.reduce(sizes.minimum, stops or [key_count]) - 1
    # Each margin is negative if some row has no key in the band.
    margins = upper, key_count - query_count - lower, upper - lower
    unmasked = evaluate(_Range(tuple(starts), tuple(stops)), is_exact=True)
    if min(map(sizes.get_typical, margins)) < 0 or unmasked.shape != scores.shape:
        return None
    if max((*starts.values(), *stops.values())) > -math.inf:
        # A row whose scores all have a finite mask value attends to every key, in the band or not.
        if _may_contain_mask(unmasked):
            return None
        if min(map(sizes.get_min, margins)) < 0:
            deficit = sum(sizes.clamp(-margin, 0, 1) for margin in margins)
            slack = deficit * sizes.get_max(abs(lower) + abs(upper) + query_count + key_count)
            unmasked, lower, upper = scores, lower - slack, upper + slack
    return unmasked, (lower if starts else None, upper if stops else None)


def _get_mask_value(node: Expr) -> float | None:
    value = get_scalar_value(node) if node.size == 1 else None
    return value if value is not None and value <= MAX_MASK_VALUE else None


def _may_contain_mask(scores: Expr) -> bool:
    """Return whether a float in `scores` is an input, or may have the magnitude of a mask value."""

    def list_operands(node: Expr) -> tuple[Expr, ...]:
        is_division = is_function(node, "div") and not node.args[1].is_constant
        has_pole = is_division or is_function(node, "log")
        is_link = match_op(node, Pointwise) or match_op(node, View)
        return node.args if is_link and not has_pole else ()

    return any(
        bool((np.abs(node.value) >= -MAX_MASK_VALUE).any())
        if isinstance(node, Constant)
        else not (list_operands(node) or match_op(node, Matmul))
        for node in list_postorder([scores], list_operands)
        if np.dtype(node.dtype).kind == "f"
    )


class _Evaluator:
    """Simplifies expressions for the elements whose column - row is in the range `diagonals`.

    Unless `is_exact`, a mask value absorbs what is added to it. The thresholds of every step
    function are added to `thresholds`.
    """

    def __init__(
        self,
        matcher: StepMatcher,
        row_and_column: Indices,
        diagonals: _Range,
        is_exact: bool,
        thresholds: dict[Size, None],
    ) -> None:
        self.matcher, self.row_and_column, self.diagonals = matcher, row_and_column, diagonals
        self.is_exact, self.thresholds = is_exact, thresholds
        self.results: dict[object, tuple[Indices, Expr]] = {}

    def simplify(self, node: Expr, at: Indices, depth: int) -> Expr:
        """Return a tensor that broadcasts to `node`, and equals it at the indices `at`."""
        key = node, tuple(map(id, at))  # Indices are interned, and `results` keeps them alive.
        if key not in self.results:
            self.results[key] = at, self._simplify_node(node, at, depth)
        return self.results[key][1]

    def _simplify_node(self, node: Expr, at: Indices, depth: int) -> Expr:
        if steps := self.matcher.match_steps(node, at, *self.row_and_column):
            self.thresholds |= dict.fromkeys(x for bounds in steps.thresholds for x in bounds)
            starts, stops = self.diagonals
            passed = [any(sizes.is_at_most(x, y) for y in starts) for _, x in steps.thresholds]
            ahead = [any(sizes.is_at_most(y, x) for y in stops) for x, _ in steps.thresholds]
            is_known = all(a != b for a, b in zip(passed, ahead, strict=True))
            return steps.values[sum(passed)] if is_known else node
        if not (depth and isinstance(node, Call) and isinstance(node.op, Pointwise | View)):
            return node
        operands = [
            self.simplify(arg, arg_at, depth - 1)
            for arg, arg_at in zip(node.args, get_operand_indices(node, at), strict=True)
        ]
        if all(new is old for new, old in zip(operands, node.args, strict=True)):
            return node
        operands = list(map(_shrink_constant, operands))
        if not isinstance(node.op, View):
            return self._apply_identities(node, operands) or fold_call(replace_args(node, operands))
        if isinstance(operands[0], Constant) and not operands[0].ndim:
            return operands[0]
        return replace_args(node, [ops.broadcast_to(operands[0], node.args[0].shape)])

    def _apply_identities(self, call: Call, operands: list[Expr]) -> Expr | None:
        """Return the result of `call` on `operands`, if some constant operands determine it."""
        values = [None if x.ndim else get_scalar_value(x) for x in operands]
        if isinstance(call.op, Where):
            if values[0] is not None:
                return operands[1 if values[0] else 2]
            masks = list(map(_get_mask_value, operands[1:]))
            if not self.is_exact and masks[0] and masks[1]:
                return operands[1 if masks[0] > masks[1] else 2]
            return None
        if values.count(None) != 1 or len(values) != 2:
            return None
        unknown, known = (operands[::-1], operands)[values[0] is None]
        value = get_scalar_value(known)
        if call.dtype == "bool" and is_function(call, "and", "mul", "min", "or", "max"):
            return unknown if value == is_function(call, "and", "mul", "min") else known
        if is_function(call, "add") and not self.is_exact and _get_mask_value(known):
            return known
        is_identity = is_function(call, "add") and value == 0
        return unknown if is_identity or (is_function(call, "mul") and value == 1) else None


def _shrink_constant(node: Expr) -> Expr:
    """Return `node` as a scalar if it is a view of a constant with one value."""
    base = node
    while match_op(base, View):
        base = base.args[0]
    if isinstance(base, Constant) and get_scalar_value(base) is not None:
        return Constant(np.array(base.value.flat[0]))
    return node

"""Restrict a reduction axis to the range in which its terms differ from the identity."""

from dataclasses import replace

from tir.ir import index, scalar
from tir.ir.dtypes import INDEX
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import find_reduction, get_reduction_identity, reduce
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop
from tir.scheduling.stage_schedule import Plans, get_nest


def trim(plans: Plans, loop: Loop) -> Plans:
    """Move the bounds on the reduction axis `loop` from the term's condition to the loop."""
    plan, nest = plans[loop.stage], get_nest(plans, loop)
    reduction = find_reduction(plan.body)
    if reduction is None or loop not in nest.axes or loop not in nest.reduction_loops:
        raise ScheduleError(f"{loop} must be an unsplit reduction axis", nest, [loop])
    if loop in nest.trimmed or nest.mask is not None:
        raise ScheduleError(f"{loop} is already trimmed, or skips zeros", nest, [loop])
    axis, (term, *reduction_axes) = nest.axes[loop], reduction.args
    identity = get_reduction_identity(reduction.combiner, term.dtype)
    if term.op is not Op.WHERE or term.args[2] is not identity:
        reason = f"the term of {plan.name} must be where(condition, value, {identity})"
        raise ScheduleError(reason, nest, [loop])
    start, stop, remaining = index.const(0), index.to_index(axis.extent), []
    for condition in scalar.split_conjunction(term.args[0]):
        match _solve_comparison(condition, axis, set(loop.stage.axes)):
            case (1, bound):
                stop = index.minimum(stop, bound)
            case (-1, bound):
                start = index.maximum(start, bound)
            case _:
                remaining.append(condition)
    new_term = scalar.where(scalar.make_conjunction(remaining), term.args[1], identity)
    new_reduction = reduce(reduction.combiner, new_term, *reduction_axes)
    body = scalar.rewrite_expression(plan.body, lambda x: new_reduction if x is reduction else x)
    new_nest = replace(nest, trimmed={**nest.trimmed, loop: (start, stop)})
    return {**plans, loop.stage: replace(plan, body=body, nests=(new_nest, *plan.nests[1:]))}


def _solve_comparison(condition: Expr, axis: Expr, variables: set[Expr]) -> tuple[int, Expr] | None:
    """Return (1, stop) if `condition` is `axis < stop`, or (-1, start) if it is `axis >= start`.

    The bound depends only on `variables` and run-time sizes.
    """
    if condition.op is not Op.LT or condition.args[0].dtype != INDEX:
        return None
    difference = condition.args[0] - condition.args[1]
    sign = index.get_terms(difference)[0].get(axis, 0)
    rest = difference - axis * sign
    reads_data = any(x.op is Op.READ for x in iterate_nodes([rest]))
    if abs(sign) != 1 or reads_data or not rest.free_variables <= variables:
        return None
    return sign, 0 - rest if sign == 1 else rest + 1

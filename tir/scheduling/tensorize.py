"""The `tensorize` primitive: match loops against the definition of an intrinsic."""

from dataclasses import replace

from tir.instructions import DotProduct, make_dot
from tir.intrinsic import Intrinsic, MismatchError, list_axes, match_definition
from tir.ir import scalar
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.stage import find_reduction, reduce
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop, Nest, Tensorization
from tir.scheduling.stage_schedule import Plan, Plans, get_nest


def tensorize(plans: Plans, loop: Loop, intrinsic: Intrinsic) -> Plans:
    """Replace `loop` and the loops inside it with `intrinsic`."""
    if not isinstance(intrinsic, Intrinsic):
        raise ScheduleError(f"expected a tir.Intrinsic, got {intrinsic!r}")
    plan, nest = plans[loop.stage], get_nest(plans, loop)
    if loop.definition or nest.tensorization is not None:
        raise ScheduleError(f"{loop} belongs to an update or to a tensorized nest", nest, [loop])
    match = _match_dot_product if isinstance(intrinsic, DotProduct) else _match_nest
    try:
        body, new_nest = match(plan, loop, intrinsic)
    except MismatchError as error:
        raise ScheduleError(f"{intrinsic.name} {error}", nest, [loop]) from None
    return {**plans, loop.stage: replace(plan, body=body, nests=(new_nest, *plan.nests[1:]))}


def _match_nest(plan: Plan, loop: Loop, intrinsic: Intrinsic) -> tuple[Expr, Nest]:
    """Mark the loops from `loop` inward. Lowering checks the layouts, which later steps change."""
    nest, definition = plan.nests[0], intrinsic.definition
    loops, axes = nest.order[nest.position[loop] :], list_axes(definition)
    if len(loops) != len(axes):
        raise MismatchError(f"has the loops {list(axes)}, but the nest has {list(loops)}")
    for actual, axis in zip(loops, axes, strict=True):
        if (actual in nest.reduction_loops) != (axis.op is Op.AXIS):
            kind = "a reduction" if axis.op is Op.AXIS else "a spatial"
            raise MismatchError(f"has {kind} loop {axis} at the level of {actual}")
        split = nest.split_from.get(actual)
        if split and actual == split.parent.inner and split.factor != axis.extent:
            raise MismatchError(
                f"requires a loop of extent {axis.extent} for {axis}, but {actual} has extent "
                f"{split.factor}"
            )
    expected, reduction = find_reduction(definition.body), find_reduction(plan.body)
    combiners = [None if x is None else x.combiner for x in (expected, reduction)]
    if combiners[0] is not combiners[1]:
        expected_kind, kind = (f"a reduction by {x}" if x else "no reduction" for x in combiners)
        raise MismatchError(f"has {expected_kind}, but {plan.name} has {kind}")
    match_definition(definition, plan.body if reduction is None else reduction.args[0], None)
    return plan.body, replace(nest, tensorization=Tensorization(loops, intrinsic))


def _match_dot_product(plan: Plan, loop: Loop, intrinsic: Intrinsic) -> tuple[Expr, Nest]:
    """Replace `loop` with a node in the sum's term, so that the other loops can be vectorized."""
    assert isinstance(intrinsic, DotProduct)
    nest = plan.nests[0]
    reduction, group_axis = find_reduction(plan.body), nest.axes.get(loop)
    if (
        reduction is None
        or reduction.combiner is not Op.ADD
        or group_axis is None
        or loop not in nest.reduction_loops
    ):
        raise MismatchError(f"requires that {loop} is an unsplit axis of a sum")
    term, other_axes = reduction.args[0], [x for x in reduction.args[1:] if x is not group_axis]
    if group_axis.extent != intrinsic.group_size or not other_axes:
        raise MismatchError(
            f"requires a loop of extent {intrinsic.group_size} and another reduction axis, but "
            f"{loop} has extent {group_axis.hi + 1} and the sum has {len(other_axes)} other axes"
        )
    operands = match_definition(intrinsic.definition, term, [group_axis])[0]
    dot = make_dot(intrinsic, tuple(operands[x] for x in intrinsic.operands))
    new_reduction = reduce(Op.ADD, dot, *other_axes)
    body = scalar.rewrite_expression(plan.body, lambda x: new_reduction if x is reduction else x)
    axes = {other: variable for other, variable in nest.axes.items() if other != loop}
    return body, replace(nest, axes=axes, order=tuple(x for x in nest.order if x != loop))

"""The primitives that add, remove, rewrite or lay out stages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from tir.ir import index, scalar
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import (
    Stage,
    Tensor,
    define_stage,
    find_reduction,
    get_pad_value,
    get_tensor,
    is_read_of,
    make_bounds_check,
    make_read,
)
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop, Nest
from tir.scheduling.stage_schedule import (
    Dimension,
    Layout,
    Plan,
    Plans,
    find_consumers,
    match_float16_term,
)


def _replace_reads(plan: Plan, tensor: Tensor, replacement: Callable[[Expr], Expr]) -> Plan:
    """Return `plan` with `replacement` applied to each read of `tensor`."""
    if plan.nests[0].mask is not None:
        raise ScheduleError(
            f"{plan.name} already uses skip_zeros: apply inline and cache_read first"
        )
    if any(prefetch.tensor is tensor for nest in plan.nests for prefetch in nest.prefetches):
        raise ScheduleError(f"{plan.name} already prefetches {tensor.name}")

    def rewrite_reads(root: Expr) -> Expr:
        return scalar.rewrite_expression(
            root, lambda expr: replacement(expr) if is_read_of(expr, tensor) else expr
        )

    return replace(
        plan,
        body=rewrite_reads(plan.body),
        updates=tuple(update.map_expressions(rewrite_reads) for update in plan.updates),
    )


def inline(plans: Plans, stage: Stage) -> Plans:
    """Substitute the body of `stage` into its consumers, and remove its plan."""
    plan = plans[stage]
    if plan.updates:
        raise ScheduleError(f"{plan.name} has updates and requires a buffer")
    nest = plan.nests[0]
    has_attached_stages = any(other.at and other.at.stage is stage for other in plans.values())
    has_loop_steps = nest.splits or nest.fusions or nest.marks or nest.tensorization
    if has_loop_steps or plan.at or plan.packed or plan.scope or plan.reused or has_attached_stages:
        raise ScheduleError(f"{plan.name} is already scheduled")
    can_fail = any(expr.op is Op.CHECKED for expr in iterate_nodes([plan.body]))

    def expand_read(access: Expr) -> Expr:
        indices, pad_value = access.args, get_pad_value(access)
        if can_fail:  # an unselected element must not report an out-of-range index
            indices = tuple(
                index.minimum(index.maximum(coordinate, 0), size - 1)
                for coordinate, size in zip(indices, stage.shape, strict=True)
            )
        value = scalar.substitute_variables(plan.body, dict(zip(stage.axes, indices, strict=True)))
        if pad_value is not None and value.op is Op.READ and get_pad_value(value) is None:
            # A padded read lets lowering merge the two bounds checks.
            value = make_read(get_tensor(value), value.args, pad_value)
        return (
            value
            if pad_value is None
            else scalar.where(make_bounds_check(access.args, stage.shape), value, pad_value)
        )

    result = {other: other_plan for other, other_plan in plans.items() if other is not stage}
    reduction = find_reduction(plan.body)
    for consumer in find_consumers(plans, stage):
        new_plan = _replace_reads(plans[consumer], stage, expand_read)
        if new_plan.nests[0].reduction_loops and find_reduction(new_plan.body) is None:
            raise ScheduleError(f"the reduction in {new_plan.name} would be constant-folded")
        if new_plan.nests[0].is_float16_tile and match_float16_term(new_plan.body) is None:
            raise ScheduleError(f"the float16 tile of {new_plan.name} would lose a float16 factor")
        if reduction is not None:
            update_nodes = iterate_nodes(
                expr for update in new_plan.updates for expr in update.expressions
            )
            reduction_count = sum(expr.op is Op.REDUCE for expr in iterate_nodes([new_plan.body]))
            if (
                reduction_count != 1
                or new_plan.nests[0].reduction_loops
                or any(expr.op is Op.REDUCE for expr in update_nodes)
            ):
                raise ScheduleError(
                    f"{new_plan.name} must have exactly one reduction after inlining {plan.name}"
                )
            extended_nest = new_plan.nests[0].append_axes(
                consumer, 0, reduction.args[1:], is_reduction=True
            )
            new_plan = replace(new_plan, nests=(extended_nest, *new_plan.nests[1:]))
        result[consumer] = new_plan
    return result


def cache_read(plans: Plans, tensor: Tensor, consumer: Stage, name: str) -> Plans:
    """Add a stage `name` that copies `tensor`, and make `consumer` read that copy."""
    if tensor is consumer or tensor not in plans[consumer].producers:
        raise ScheduleError(f"{plans[consumer].name} does not read {tensor.name}")
    axis_names = list(map(repr, tensor.axes)) if isinstance(tensor, Stage) else []
    copy = define_stage(name, tensor.shape, axis_names, lambda indices: tensor[indices])
    new_plan = _replace_reads(
        plans[consumer], tensor, lambda read: make_read(copy, read.args, get_pad_value(read))
    )
    return {**plans, consumer: new_plan, copy: Plan.from_stage(copy, name)}


def make_layout(
    nest: Nest, order: Sequence[Loop], split: Mapping[Loop, int], pad: Mapping[Loop, int]
) -> Layout:
    """Return the layout with dimensions `order`, block sizes `split` and stride padding `pad`."""
    dimensions: dict[Loop, Dimension] = {}
    for axis_index, loop in enumerate(
        loop for loop in nest.axes if loop not in nest.reduction_loops
    ):
        if loop in split:
            dimensions[loop.outer] = Dimension(axis_index, divisor=split[loop])
            dimensions[loop.inner] = Dimension(axis_index, modulus=split[loop])
        else:
            dimensions[loop] = Dimension(axis_index)
    if sorted(map(repr, order)) != sorted(map(repr, dimensions)) or {*order, *pad} - {*dimensions}:
        raise ScheduleError(
            f"order={list(order)} must list each of {list(dimensions)} exactly once"
        )
    if not all(isinstance(size, Integral) for size in (*split.values(), *pad.values())):
        raise ScheduleError(f"the values of split={split} and pad={pad} must be ints")
    if min(split.values(), default=1) < 1 or min(pad.values(), default=0) < 0:
        raise ScheduleError(f"split={split} must be positive and pad={pad} non-negative")
    return Layout(tuple(replace(dimensions[loop], pad=pad.get(loop, 0)) for loop in order))

"""The `skip_zeros` primitive: its nonzero mask, and the checks that it preserves the result."""

import math
from dataclasses import replace

from tir.instructions import pack_elements
from tir.ir import dtypes, scalar, sizes
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import (
    Placeholder,
    Stage,
    Tensor,
    axis,
    define_stage,
    find_reduction,
    get_pad_value,
    get_tensor,
    is_read_of,
    make_read,
    reduce,
)
from tir.scheduling import loop_transforms
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop
from tir.scheduling.stage_schedule import Plan, Plans, get_nest

MASK_WIDTHS = (8, 16, 32, 64)


def skip_zeros(plans: Plans, loop: Loop, tensor: Tensor, name: str, pair: Loop | None) -> Plans:
    """Make `loop` skip the zeros of `tensor`, using a new mask stage called `name`.

    `pair` is an optional loop over two rows, each with its own mask.
    """
    plan, nest = plans[loop.stage], get_nest(plans, loop)
    reduction = find_reduction(plan.body)
    if loop not in nest.reduction_loops or reduction is None or nest.mask is not None:
        raise ScheduleError(
            f"{loop} must be a reduction loop, in a stage with no other skip_zeros loop",
            nest,
            [loop],
        )
    term = reduction.args[0]
    factors = term.args if reduction.combiner is Op.ADD and term.op in (Op.MUL, Op.DOT) else ()
    factors = tuple(factor.args[0] if _is_widening_cast(factor) else factor for factor in factors)
    sparse_read = next((factor for factor in factors if is_read_of(factor, tensor)), None)
    pad_value = None if sparse_read is None else get_pad_value(sparse_read)
    if sparse_read is None or (pad_value is not None and pad_value.value != 0):
        raise ScheduleError(
            f"the reduction must be a sum of products with {tensor.name}[...] as a factor"
        )
    if term.dtype in dtypes.FLOATS and not _is_finite(plans, factors[sparse_read is factors[0]]):
        raise ScheduleError(
            f"the multiplier of {tensor.name} must be declared finite, since 0 * inf is NaN"
        )
    split = nest.split_from.get(loop)
    reduction_axis = nest.axes.get(split.parent) if split and loop == split.parent.inner else None
    width = next((n for n in MASK_WIDTHS if split and split.factor == n), None)
    if split is None or reduction_axis is None or width is None:
        reason = f"{loop} must be the inner loop of an axis split by one of {MASK_WIDTHS}"
        raise ScheduleError(reason, nest, [loop])
    *rows, column = sparse_read.args
    if (
        column is not reduction_axis
        or reduction_axis.extent != tensor.shape[-1]
        or any(reduction_axis in row.free_variables for row in rows)
    ):
        raise ScheduleError(
            f"{split.parent} must iterate over the entire last axis of {tensor.name}"
        )
    pair_split = nest.split_from.get(pair) if pair else None
    if pair and not (pair_split and pair_split.factor == 2 and pair == pair_split.parent.inner):
        raise ScheduleError(f"pair={pair} must be the inner loop of a split by 2", nest, [pair])
    mask = _make_mask_stage(name, tensor, width)
    mask_read = make_read(mask, (*rows, column // width), scalar.const(0, mask.dtype))
    marked_nest = replace(
        loop_transforms.mark_loops(nest, [loop], "skip_zeros"), mask=mask_read, paired=pair
    )
    new_plan = replace(plan, nests=(marked_nest, *plan.nests[1:]))
    return {**plans, loop.stage: new_plan, mask: Plan.from_stage(mask, name)}


def _make_mask_stage(name: str, tensor: Tensor, width: int) -> Stage:
    """Define the stage `name`, with one nonzero mask per `width` elements of a row of `tensor`."""
    bit = axis("bit", width)

    def make_nonzero_mask(indices: tuple[Expr, ...]) -> Expr:
        element = tensor.padded(0)[*indices[:-1], indices[-1] * width + bit]
        return reduce(
            Op.OR, scalar.make_mask_bit(scalar.apply(Op.NE, element, 0), bit, f"uint{width}"), bit
        )

    return define_stage(
        name, (*tensor.shape[:-1], sizes.ceildiv(tensor.shape[-1], width)), (), make_nonzero_mask
    )


def _is_widening_cast(value: Expr) -> bool:
    return value.op is Op.CAST and dtypes.get_itemsize(value.dtype) > dtypes.get_itemsize(
        value.args[0].dtype
    )


def _is_finite(plans: Plans, value: Expr) -> bool:
    """Return whether `value` only copies finite inputs and constants."""
    if value.is_const:
        return math.isfinite(value.value) if value.dtype in dtypes.FLOATS else value.value == 0
    if value.op is Op.OR:
        integer_nodes = iterate_nodes([value], lambda expr: expr.dtype not in dtypes.FLOATS)
        elements = [expr.args[0] for expr in integer_nodes if expr.op is Op.BITCAST]
        return (
            bool(elements)
            and pack_elements(elements) is value
            and all(_is_finite(plans, element) for element in elements)
        )
    if _is_widening_cast(value):
        return _is_finite(plans, value.args[0])
    if value.op is Op.WHERE:
        return all(_is_finite(plans, branch) for branch in value.args[1:])
    if value.op is not Op.READ:
        return False
    if (pad_value := get_pad_value(value)) is not None and not _is_finite(plans, pad_value):
        return False
    producer = get_tensor(value)
    if isinstance(producer, Placeholder):
        return producer.finite and producer.dtype in dtypes.FLOATS
    assert isinstance(producer, Stage)
    return not producer.updates and _is_finite(plans, plans[producer].body)

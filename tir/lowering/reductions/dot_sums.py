"""Choose the accumulator of a sum of integer dot products.

It starts at the value that is added to the sum. Bounded dot products accumulate in the two int16
halves of each lane, which wrap separately.
"""

from dataclasses import replace
from typing import NamedTuple

from tir.instructions import (
    HALF_OFFSET_BITS,
    INSTRUCTIONS,
    PACKED_DTYPE,
    add_half_offsets,
    get_instruction,
    make_dot,
    pack_elements,
)
from tir.ir import scalar
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import find_reduction
from tir.scheduling.loops import Nest


class DotSum(NamedTuple):
    """The node `result` is computed by accumulating each `term` onto `initial`, or onto zero."""

    result: Expr
    term: Expr
    initial: Expr | None

    def finish_total(self, total: Expr) -> Expr:
        """Return `result` from the accumulator `total`, whose halves are added if it is narrow."""
        instruction = get_instruction(self.term)
        if not instruction.is_narrow:
            return total
        key = ("int16", instruction.vector_bytes)
        pair_sum = next(x for x in INSTRUCTIONS if (x.a, x.vector_bytes) == key)
        ones = pack_elements([scalar.const(1, "int16")] * pair_sum.group_size)
        return make_dot(pair_sum, (scalar.bitcast(total, PACKED_DTYPE), ones))


def match_dot_sum(body: Expr, nest: Nest) -> DotSum | None:
    """Return the reduction in `body`, if `nest` sums its integer dot products in one lane."""
    reduced = find_reduction(body)
    assert reduced is not None
    term = reduced.args[0]
    if term.op is not Op.DOT or term.dtype != "int32" or nest.rfactor_loops:
        return None
    if any(nest.marks.get(loop) == "vectorize" for loop in nest.reduction_loops):
        return None
    nodes = list(iterate_nodes([body], lambda x: x is not reduced))
    consumers = [x for x in nodes if any(arg is reduced for arg in x.args)]
    addition = consumers[0] if len(consumers) == 1 and consumers[0].op is Op.ADD else None
    if not get_instruction(term).is_bounded:
        if addition is None or not addition.args[1].is_const:
            return None
        return DotSum(addition, term, addition.args[1])
    term = make_dot(replace(get_instruction(term), is_narrow=True), term.args)
    for offsets in (x for x in nodes if x.dtype == PACKED_DTYPE):
        if add_half_offsets(reduced, offsets) is addition:
            half_mask = (0xFFFF << HALF_OFFSET_BITS) & 0xFFFF
            halves = scalar.apply(Op.SHL, offsets, HALF_OFFSET_BITS) & half_mask * 0x10001
            return DotSum(addition, term, scalar.bitcast(halves, "int32"))
    return DotSum(reduced, term, None)

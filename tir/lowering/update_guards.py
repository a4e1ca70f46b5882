"""Test the condition of an update outside the loops that it does not depend on.

An iteration whose condition is false stores nothing, so the condition stays false in the rest of
those loops, even if it reads the stage that is being updated.
"""

from tir.ir import scalar
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.stage import find_reads, get_tensor
from tir.loop_ir.stmt import Block, make_branch
from tir.lowering.iteration import IterationState
from tir.lowering.scope import Scope
from tir.scheduling.loops import Loop
from tir.scheduling.stage_schedule import Plans


def guard_inner_loops(
    plans: Plans, loop: Loop, state: IterationState, scope: Scope, inner_loops: Block
) -> Block:
    """Wrap `inner_loops` in the tests on data for which `loop` is the last one to be opened."""
    plan, nest = plans[loop.stage], state.nest
    updates = [u for u, other in zip(plan.updates, plan.nests[1:], strict=True) if other is nest]
    if not updates or loop == nest.order[-1]:
        return inner_loops
    values = state.get_axis_values()
    new_axes = {axis for root, axis in nest.axes.items() if loop in nest.find_leaves(root)}

    def is_decided_here(test: Expr) -> bool:
        tensors = {get_tensor(read) for read in find_reads([test])}
        return (
            bool(tensors)
            and test.free_variables <= values.keys()
            and not new_axes.isdisjoint(test.free_variables)
            and all(plan.at is None for stage, plan in plans.items() if stage in tensors)
            and all(node.op is not Op.CHECKED for node in iterate_nodes([test]))
        )

    tests = list(filter(is_decided_here, scalar.split_conjunction(updates[0].where)))
    if not tests:
        return inner_loops
    condition = scope.lower_expression(scalar.make_conjunction(tests), values)
    return make_branch(state.build_guard(), make_branch(condition, inner_loops))

"""Move a condition out of the loops that it does not depend on, so that they have no branch."""

from dataclasses import replace

from tir.ir.expr import iterate_nodes
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Block, For, If, Stmt, transform_block


def hoist_conditions(block: Block) -> Block:
    return transform_block(block, _hoist_from_loop)


def _hoist_from_loop(loop: Stmt) -> Block:
    if not (isinstance(loop, For) and len(loop.body) == 1):
        return (loop,)
    (branch,) = loop.body
    if (
        not isinstance(branch, If)
        or branch.otherwise
        or loop.var in branch.condition.free_variables
    ):
        return (loop,)
    if any(node.op is Op.LOAD for node in iterate_nodes([branch.condition])):
        return (loop,)
    return (If(branch.condition, (replace(loop, body=branch.body),)),)

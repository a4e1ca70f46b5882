"""Expand accumulating stores, such as `+=`, into a load, an operation and a store."""

from tir.instructions import get_instruction, make_dot
from tir.ir import dtypes, scalar
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Block, Stmt, Store, transform_block


def expand_accumulation(block: Block, fuse: bool) -> Block:
    """Expand the accumulating stores in `block`. With `fuse`, float multiply-adds become FMAs."""

    def expand_store(stmt: Stmt) -> Block:
        if not isinstance(stmt, Store) or stmt.combine is None:
            return (stmt,)
        value, previous = stmt.value, stmt.buffer.make_load(stmt.offset, stmt.mask)
        if value.op is Op.DOT:
            updated = make_dot(get_instruction(value), (*value.args, previous))
        elif (
            fuse and stmt.combine is Op.ADD and value.op is Op.MUL and value.dtype in dtypes.FLOATS
        ):
            updated = scalar.apply(Op.FMA, *value.args, previous)
        else:
            updated = scalar.apply(stmt.combine, previous, value)
        return (Store(stmt.buffer, stmt.offset, updated, stmt.mask),)

    return transform_block(block, expand_store)

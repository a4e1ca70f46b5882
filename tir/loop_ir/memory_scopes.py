"""Check the capacity of each memory scope, and which statements access it."""

from collections import Counter
from collections.abc import Iterator

from tir.ir.expr import iterate_nodes
from tir.ir.kinds import Op
from tir.loop_ir.stmt import (
    Allocate,
    Block,
    Buffer,
    IntrinsicCall,
    Stmt,
    get_buffer,
    get_expressions,
)


def find_scope_violation(block: Block, live: tuple[Buffer, ...] = ()) -> str | None:
    """Return the first misuse of a scope in `block`, where the scoped buffers `live` exist."""
    for stmt in block:
        inner = live
        if isinstance(stmt, Allocate):
            inner += tuple(buffer for buffer in stmt.buffers if buffer.scope is not None)
            if violation := _find_overflow(inner):
                return violation
        for buffer in _list_plain_accesses(stmt) if live else ():
            if buffer.scope is not None and not buffer.scope.is_addressable:
                return (
                    f"only intrinsics can access scope {buffer.scope.name}, but a plain load or "
                    f"store accesses {buffer.name}: tensorize its producer and its consumers"
                )
        nested = (*getattr(stmt, "body", ()), *getattr(stmt, "otherwise", ()))
        if violation := find_scope_violation(nested, inner):
            return violation
    return None


def _find_overflow(live: tuple[Buffer, ...]) -> str | None:
    used_bytes: Counter[object] = Counter()
    for buffer in live:
        used_bytes[buffer.scope] += buffer.bytes * buffer.copy_count
    for scope in (buffer.scope for buffer in live):
        if scope is not None and used_bytes[scope] > scope.capacity_bytes:
            sizes = ", ".join(
                f"{x.name}: {x.copy_count} x {x.bytes}" for x in live if x.scope == scope
            )
            return (
                f"scope {scope.name} holds {scope.capacity_bytes} bytes, but its buffers need "
                f"{used_bytes[scope]} ({sizes}): use smaller tiles, or compute_at an inner loop"
            )
    return None


def _list_plain_accesses(stmt: Stmt) -> Iterator[Buffer]:
    roots = get_expressions(stmt)
    if isinstance(stmt, IntrinsicCall):
        operands = zip(stmt.intrinsic.operands, stmt.operands, strict=True)
        roots = [x for tensor, value in operands for x in (value.args if tensor.shape else [value])]
    elif (buffer := getattr(stmt, "buffer", None)) is not None:
        yield buffer
    yield from (get_buffer(expr) for expr in iterate_nodes(roots) if expr.op is Op.LOAD)

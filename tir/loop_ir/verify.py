"""The loop IR verifier. A failure indicates a bug in the compiler."""

from tir.ir import scalar
from tir.ir.dtypes import BOOL, INDEX, UNSIGNED
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.loop_ir.stmt import (
    Allocate,
    Block,
    Buffer,
    For,
    ForSetBits,
    Function,
    If,
    IntrinsicCall,
    PrefetchHint,
    Stmt,
    Store,
    get_buffer,
    get_expressions,
)

_STAGE_ONLY_OPS = frozenset((Op.AXIS, Op.READ, Op.REDUCE))  # lowering must eliminate these


class InvalidIR(Exception):
    """A violated invariant of the loop IR."""


def verify_function(function: Function) -> None:
    """Raise InvalidIR if `function` violates a scope, dtype or loop nesting invariant."""
    _verify_block(function.body, frozenset(function.arguments), frozenset(), in_parallel_loop=False)


def _check_invariant(condition: bool, message: str, subject: object) -> None:
    if not condition:
        raise InvalidIR(f"{message}: {subject}")


def _verify_block(
    block: Block, buffers: frozenset[Buffer], scope: frozenset[Expr], in_parallel_loop: bool
) -> None:
    for stmt in block:
        _verify_expressions(stmt, buffers, scope)
        match stmt:
            case Store(buffer, offset, value, mask):
                _check_invariant(
                    buffer in buffers and buffer.kind != "input",
                    "store to an input or out-of-scope buffer",
                    buffer,
                )
                store_dtypes = offset.dtype, value.dtype, mask.dtype
                _check_invariant(
                    store_dtypes == (INDEX, buffer.dtype, BOOL),
                    f"store has (offset, value, mask) dtypes {store_dtypes}, expected "
                    f"{(INDEX, buffer.dtype, BOOL)}",
                    buffer,
                )
            case IntrinsicCall(buffer=buffer):
                _check_invariant(
                    buffer in buffers and buffer.kind != "input",
                    "intrinsic writes an input or out-of-scope buffer",
                    buffer,
                )
            case PrefetchHint(buffer, offset):
                _check_invariant(
                    buffer in buffers and offset.dtype == INDEX,
                    "prefetch has a non-index offset or an out-of-scope buffer",
                    buffer,
                )
            case Allocate(new_buffers, body):
                _check_invariant(
                    buffers.isdisjoint(new_buffers), "buffer is already allocated", new_buffers
                )
                _verify_block(body, buffers.union(new_buffers), scope, in_parallel_loop)
            case For(var, extent, kind, body):
                _check_invariant(
                    var not in scope and extent.hi <= var.hi + 1,
                    "loop variable is already bound, or its range is less than the extent",
                    var,
                )
                _check_invariant(
                    not (in_parallel_loop and kind == "parallel"), "nested parallel loop", var
                )
                _verify_block(body, buffers, scope | {var}, in_parallel_loop or kind == "parallel")
            case ForSetBits(var, bit_mask, body):
                _check_invariant(
                    var not in scope and bit_mask.dtype in UNSIGNED,
                    "set-bit loop has an already bound variable or a mask that is not unsigned",
                    var,
                )
                _verify_block(body, buffers, scope | {var}, in_parallel_loop)
            case If(condition, body, otherwise):
                _check_invariant(condition.dtype == BOOL, "condition is not bool", condition)
                _verify_block(body + otherwise, buffers, scope, in_parallel_loop)
            case _:
                raise InvalidIR(f"unknown statement: {stmt}")


def _verify_expressions(stmt: Stmt, buffers: frozenset[Buffer], scope: frozenset[Expr]) -> None:
    for root in get_expressions(stmt):
        unbound = root.free_variables - scope
        is_vector_store = isinstance(stmt, Store) and len(unbound) == 1
        _check_invariant(
            all(is_vector_store and v.op is Op.LANE for v in unbound),
            "expression has an unbound variable",
            root,
        )
    for expr in iterate_nodes(get_expressions(stmt)):
        _check_invariant(expr.op not in _STAGE_ONLY_OPS, "operation was not lowered", expr.op)
        if expr.op is Op.LOAD:
            buffer = get_buffer(expr)
            _check_invariant(buffer in buffers, "load from an out-of-scope buffer", buffer)
        elif expr.op in scalar.OPS:
            _check_invariant(
                len({arg.dtype for arg in expr.args}) == 1, "operands have different dtypes", expr
            )

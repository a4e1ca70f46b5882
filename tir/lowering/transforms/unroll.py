"""Unroll annotated and single-iteration loops, and remove conditions that become constant."""

from collections.abc import Mapping
from dataclasses import replace

from tir.ir import index
from tir.ir.expr import Expr
from tir.ir.scalar import Substitution
from tir.loop_ir.stmt import Block, For, Stmt, make_branch, map_bodies, map_expressions
from tir.scheduling.errors import ScheduleError

MAX_COPIES = 4096


def unroll_loops(block: Block) -> Block:
    return _unroll_block(block, {}, 1)


def _has_single_iteration(loop: For) -> bool:
    return loop.var.hi == 0 or loop.extent.hi <= (loop.kind != "vectorize")


def _unroll_block(block: Block, values: Mapping[Expr, Expr], copy_count: int) -> Block:
    substitute = Substitution(values)
    result: list[Stmt] = []
    for original in block:
        stmt = map_expressions(original, substitute) if values else original
        if isinstance(stmt, For) and stmt.extent.hi > stmt.var.hi + 1:
            # Substitution can give a symbolic extent a form with looser bounds.
            stmt = replace(stmt, extent=index.minimum(stmt.extent, stmt.var.hi + 1))
        if isinstance(stmt, For) and (stmt.kind == "unroll" or _has_single_iteration(stmt)):
            total_count = copy_count * stmt.extent.hi
            if total_count > MAX_COPIES:
                raise ScheduleError(
                    f"unrolling {stmt.var} makes over {MAX_COPIES} copies of its body "
                    f"({total_count}): split the loop"
                )
            for step in range(stmt.extent.hi):
                body = _unroll_block(
                    stmt.body, {**values, stmt.var: index.const(step)}, total_count
                )
                result += make_branch(stmt.extent > step, body)
        else:
            result += map_bodies(stmt, lambda body: _unroll_block(body, values, copy_count))
    return tuple(result)

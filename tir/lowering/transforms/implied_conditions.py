"""Remove the comparisons with run-time sizes that an enclosing branch implies.

In a full tile of a symbolic loop, only the branch proves that interior accesses are in bounds.
"""

from collections.abc import Callable, Iterator
from functools import cache

from tir.ir import index, scalar
from tir.ir.dtypes import INDEX
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Block, If, Stmt, make_branch, map_bodies, map_expressions


def fold_implied_conditions(block: Block) -> Block:
    return _fold_block(block, ())


def _fold_block(block: Block, slacks: tuple[Expr, ...]) -> Block:
    """Simplify `block`, assuming that every index expression in `slacks` is nonnegative."""
    result: list[Stmt] = []
    simplify = _make_simplifier(slacks)
    for original in block:
        stmt = map_expressions(original, simplify) if slacks else original
        if isinstance(stmt, If) and _is_symbolic_comparison(stmt.condition):
            body = _fold_block(stmt.body, (*slacks, *_list_slacks(_get_slack(stmt.condition))))
            result += make_branch(stmt.condition, body, _fold_block(stmt.otherwise, slacks))
        else:
            result += map_bodies(stmt, lambda body: _fold_block(body, slacks))
    return tuple(result)


def _make_simplifier(slacks: tuple[Expr, ...]) -> Callable[[Expr], Expr]:
    @cache
    def fold_node(expr: Expr) -> Expr:
        is_implied = _is_symbolic_comparison(expr) and any(
            _is_implied(_get_slack(expr), slack) for slack in slacks
        )
        return scalar.TRUE if is_implied else expr

    return lambda root: scalar.rewrite_expression(root, fold_node) if root.is_symbolic else root


def _is_symbolic_comparison(expr: Expr) -> bool:
    return expr.op is Op.LT and expr.is_symbolic and expr.args[0].dtype == INDEX


def _get_slack(comparison: Expr) -> Expr:
    """Return an index expression that is nonnegative if and only if `comparison` is true."""
    left, right = comparison.args
    return right - left - 1


def _list_slacks(slack: Expr) -> Iterator[Expr]:
    """Yield upper bounds of `slack` by replacing each minimum with each of its operands."""
    for atom, scale in index.get_terms(slack)[0].items():
        if atom.op is Op.MIN and scale > 0:
            for operand in atom.args:
                yield from _list_slacks(slack + (operand - atom) * scale)
            return
    # A store may change the value of a load.
    if slack.free_variables and all(x.op is not Op.LOAD for x in iterate_nodes([slack])):
        yield slack


def _is_implied(slack: Expr, known: Expr) -> bool:
    """Return whether `known` >= 0 implies `slack` >= 0, by eliminating a shared variable."""
    scales = index.get_terms(slack)[0]
    for atom, known_scale in index.get_terms(known)[0].items():
        if atom.free_variables and scales.get(atom, 0) * known_scale > 0:
            difference = slack * abs(known_scale) - known * abs(scales[atom])
            return index.less(-abs(known_scale), difference) is scalar.TRUE
    return False

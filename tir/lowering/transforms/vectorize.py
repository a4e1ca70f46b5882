"""Convert vector loops to statements over a `lane` variable, and their conditions into masks.

Loops must be unrolled first, so that peeled tails have constant lengths. Afterwards no inactive
lane accesses the caller's memory, reports an invalid index or contributes to a reduction.
"""

from tir.ir import index, scalar
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.ir.stage import get_reduction_identity
from tir.loop_ir.stmt import (
    Block,
    For,
    If,
    Stmt,
    Store,
    get_buffer,
    make_branch,
    map_expressions,
    transform_block,
)
from tir.scheduling.errors import ScheduleError

MAX_LANES = 64


def vectorize_loops(block: Block) -> Block:
    return transform_block(block, _vectorize_statement)


def get_vector_width(lanes: int) -> int:
    """Return the smallest power of two that is at least `lanes`."""
    return 1 << (lanes - 1).bit_length()


def get_lane_stride(offset: Expr, lane: Expr) -> int | None:
    """Return the stride of `offset` between adjacent values of `lane`, or None if it varies."""
    parts, _ = index.get_terms(offset)
    is_affine = all(atom is lane or lane not in atom.free_variables for atom in parts)
    return parts.get(lane, 0) if is_affine else None


def _vectorize_statement(stmt: Stmt) -> Block:
    if not isinstance(stmt, For) or stmt.kind != "vectorize":
        return (stmt,)
    if stmt.extent.hi > MAX_LANES:
        raise ScheduleError(
            f"{stmt.var} has extent {stmt.extent.hi}, but a vector has at most {MAX_LANES} lanes: "
            "split the loop"
        )
    # A short last vector keeps the width of the others, or a tile would not stay in registers.
    lane = index.make_lane(min(stmt.var.hi + 1, MAX_LANES))
    vectorizer = _Vectorizer(lane, scalar.Substitution({stmt.var: lane}), lane < stmt.extent)
    return make_branch(stmt.extent > 0, vectorizer.vectorize_block(stmt.body, scalar.TRUE))


class _Vectorizer:
    def __init__(self, lane: Expr, substitute: scalar.Substitution, prefix: Expr) -> None:
        self.lane, self.substitute = lane, substitute
        self.prefix = prefix  # the lanes inside the loop's extent, which always include the first

    def vectorize_block(self, block: Block, condition: Expr) -> Block:
        result: list[Stmt] = []
        for original in block:
            stmt = map_expressions(
                original, lambda e: self._mask_expression(self.substitute(e), condition)
            )
            if isinstance(stmt, Store):
                result.append(self._vectorize_store(stmt, self.prefix & condition))
                continue
            assert isinstance(stmt, If), "a vector loop must contain only stores and conditions"
            if self.lane not in stmt.condition.free_variables:
                result += make_branch(
                    stmt.condition,
                    self.vectorize_block(stmt.body, condition),
                    self.vectorize_block(stmt.otherwise, condition),
                )
                continue
            assert not stmt.otherwise
            inner_condition = condition & stmt.condition
            any_active = scalar.make_across(Op.OR, self.prefix & inner_condition, self.lane)
            result += make_branch(any_active, self.vectorize_block(stmt.body, inner_condition))
        return tuple(result)

    def _vectorize_store(self, store: Store, mask: Expr) -> Store:
        if store.combine is None or self.lane in store.offset.free_variables:
            can_store_unmasked = store.buffer.kind == "tile" and mask is self.prefix
            return Store(
                store.buffer,
                store.offset,
                store.value,
                scalar.TRUE if can_store_unmasked else mask,
                store.combine,
            )
        terms = scalar.where(
            mask, store.value, get_reduction_identity(store.combine, store.value.dtype)
        )
        total = scalar.make_across(store.combine, terms, self.lane)
        return Store(store.buffer, store.offset, total, combine=store.combine)

    def _mask_expression(self, root: Expr, condition: Expr) -> Expr:
        mask = self.prefix & condition

        def mask_node(expr: Expr) -> Expr:
            if self.lane not in expr.free_variables:
                return expr
            if expr.op is Op.CHECKED:
                return scalar.rebuild_node(expr, (scalar.where(mask, expr.args[0], 0),))
            if expr.op is not Op.LOAD:
                return expr
            offset, load_condition, pad_value = expr.args
            may_overrun = get_buffer(expr).has_slack and get_lane_stride(offset, self.lane) == 1
            extra = (
                condition
                if may_overrun and self.lane not in load_condition.free_variables
                else mask
            )
            return scalar.rebuild_node(expr, (offset, load_condition & extra, pad_value))

        return root if mask is scalar.TRUE else scalar.rewrite_expression(root, mask_node)

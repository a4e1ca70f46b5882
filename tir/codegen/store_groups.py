"""Find consecutive strided vector stores that together write a dense range."""

from collections.abc import Sequence

from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Block, Stmt, Store, get_buffer
from tir.lowering.transforms.vectorize import get_lane_stride

MAX_MERGED_STORES = 8


def find_lane_variable(*expressions: Expr) -> Expr | None:
    """Return the lane variable that `expressions` depend on, or None if they are scalar."""
    return next((v for expr in expressions for v in expr.free_variables if v.op is Op.LANE), None)


def group_stores(block: Block) -> dict[int, Sequence[Store]]:
    """Map the index of each store in `block` that starts a group to the group's stores.

    The other members of a group map to no stores.
    """
    groups: dict[int, Sequence[Store]] = {}
    for index, stmt in enumerate(block):
        if isinstance(stmt, Store) and index not in groups:
            stores = _match_dense_group(stmt, block[index : index + MAX_MERGED_STORES]) or [stmt]
            groups |= {index: stores} | dict.fromkeys(range(index + 1, index + len(stores)), ())
    return groups


def _match_dense_group(first: Store, statements: Sequence[Stmt]) -> list[Store]:
    """Return the leading `statements` if the n-th writes n elements after `first` in each lane."""
    lane = find_lane_variable(first.offset)
    stride = 0 if lane is None else get_lane_stride(first.offset, lane) or 0
    stores = [
        stmt
        for index, stmt in enumerate(statements[: max(stride, 0)])
        if isinstance(stmt, Store)
        and stmt.buffer == first.buffer
        and stmt.mask is first.mask
        and stmt.offset is first.offset + index
    ]
    if not len(stores) == stride > 1:
        return []
    nodes = iterate_nodes(store.value for store in stores)
    reads_buffer = any(x.op is Op.LOAD and get_buffer(x) == first.buffer for x in nodes)
    return [] if reads_buffer else stores

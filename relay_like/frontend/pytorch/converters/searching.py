"""Binary search, and the embedding bags that it delimits."""

import math
from typing import Any

from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.reductions import read_rows, search_sorted
from relay_like.frontend.decompose.tables import fold_table, make_index_table
from relay_like.frontend.decompose.values import full
from relay_like.frontend.pytorch.converter import (
    Converter,
    NodeContext,
    Operand,
    cast_operand,
    infer_common_dtype,
)
from relay_like.frontend.pytorch.converters.indexing import invalidate_negative_indices
from relay_like.ir.expr import Expr
from relay_like.ops.elementwise import promote_float16

_SUM, _MEAN, _MAX = range(3)


def _convert_searchsorted(
    context: NodeContext,
    sequence: Expr,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Expr | None = None,
) -> Expr:
    dtype = infer_common_dtype(context)
    sequence = sequence if sorter is None else read_rows(sequence, sorter)
    operands = cast_operand(sequence, dtype), cast_operand(values, dtype)
    return search_sorted(*operands, right or side == "right")


def _convert_bucketize(
    context: NodeContext, values: Operand, boundaries: Expr, **options: Any
) -> Expr:
    return _convert_searchsorted(context, boundaries, values, **options)


def _convert_embedding_bag(
    context: NodeContext,
    table: Expr,
    indices: Expr,
    offsets: Expr,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Expr | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Expr]:
    """Return the bags. The other results serve only the backward pass."""
    bag_count = context.shape[0]
    rows = promote_float16(
        movement.take(table, invalidate_negative_indices(indices, table.shape[0]), 0)
    )
    if per_sample_weights is not None:
        rows = ops.multiply(rows, movement.unsqueeze(promote_float16(per_sample_weights), [1]))
    positions = make_index_table(indices.size, offsets.dtype)
    # Row k + 1 of the accumulator is bag k. The first and last rows take what is in no bag.
    bags = fold_table(search_sorted(offsets, positions, right=True))
    bags = ops.where(ops.equal(indices, padding_idx), 0, bags) if padding_idx >= 0 else bags

    def accumulate(updates: Expr, initial: float, combine: str) -> Expr:
        accumulator = full((bag_count + 2, updates.shape[1]), initial, updates.dtype)
        totals = ops.scatter_nd(accumulator, movement.unsqueeze(bags, [1]), updates, combine)
        return ops.slice_axis(totals, 0, 1, bag_count + 1)

    counts = accumulate(full((indices.size, 1), 1, rows.dtype), 0, "add")
    if mode == _MAX:
        return [ops.where(ops.equal(counts, 0), 0, accumulate(rows, -math.inf, "max"))]
    sums = accumulate(rows, 0, "add")
    return [ops.divide(sums, ops.maximum(counts, 1)) if mode == _MEAN else sums]


CONVERTERS: dict[str, Converter] = {
    "_embedding_bag": _convert_embedding_bag,
    "_embedding_bag_forward_only": _convert_embedding_bag,
    "bucketize": _convert_bucketize,
    "searchsorted": _convert_searchsorted,
}

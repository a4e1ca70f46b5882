"""ONNX Runtime's GroupQueryAttention, decomposed into the pattern that the graph passes fuse."""

import math

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.linear import repeat_kv_heads
from relay_like.frontend.decompose.size_folding import depends_only_on_shapes
from relay_like.frontend.decompose.tables import iota, make_index_table
from relay_like.frontend.decompose.values import full, get_size
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.domains.rotary import rotate_features
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.expr import Expr
from tir import Size, sizes


def convert_group_query_attention(
    query: Expr,
    key: Expr | None = None,
    value: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    last_positions: Expr | None = None,
    total_length: Expr | None = None,
    cos_cache: Expr | None = None,
    sin_cache: Expr | None = None,
    position_ids: Expr | None = None,
    attention_bias: Expr | None = None,
    head_sink: Expr | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[Expr]:
    """Take a float cache that grows or has a fixed length. A batch of 1 updates it in place."""
    if last_positions is None or total_length is None:
        raise UserError("the inputs seqlens_k and total_sequence_length are required")
    q, k, v = _split_heads(query, key, value, num_heads, kv_num_heads)
    batch, length, _, head_size = q.shape
    if past_key is None or past_value is None:
        past_key = past_value = full((batch, kv_num_heads, 0, head_size), 0, q.dtype)
    ends = ops.add(ops.cast(ops.reshape(last_positions, (batch, 1)), "int64"), 1)
    # Only a first prompt can be padded, on the right.
    starts: Expr | Size = ops.maximum(ops.subtract(ends, length), 0)
    past_length = past_key.shape[2]
    total = _get_total_length(total_length, past_length, length)
    is_append = batch == 1 and not isinstance(past_length, int) and total == past_length + length
    is_update = batch == 1 and not isinstance(total, int) and sizes.is_at_most(total, past_length)
    if is_append:
        excess, starts = _define_start(starts, past_length) - past_length, past_length
        message = (
            "GroupQueryAttention: seqlens_k + 1 differs from total_sequence_length; the attention "
            "mask of a growing cache must have no padding"
        )
        k = ops.require(k, (1 + excess, 1 - excess), message)
    positions = ops.add(movement.unsqueeze(make_index_table(length), [0]), starts)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise UserError("do_rotary=1 requires the inputs cos_cache and sin_cache")
        angles: Expr = positions
        if position_ids is not None:  # A first prompt counts up from the first of them.
            first = ops.slice_axis(ops.reshape(position_ids, (position_ids.size,)), 0, 0, 1)
            counted = ops.add(make_index_table(length, position_ids.dtype), first)
            angles = ops.where(ops.equal(total_length, length), counted, position_ids)
        cos, sin = (
            movement.unsqueeze(movement.take(x, angles, 0), [2]) for x in (cos_cache, sin_cache)
        )
        q, k = (rotate_features(x, cos, sin, bool(rotary_interleaved)) for x in (q, k))
    q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
    if is_append:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    elif is_update:
        offsets = (0, 0, _define_start(starts, past_length), 0)
        k, v = ops.update_slice(past_key, k, offsets), ops.update_slice(past_value, v, offsets)
    else:
        present_length = sizes.maximum(total, past_length)
        k, v = (_insert_rows(*x, starts, present_length) for x in ((past_key, k), (past_value, v)))

    scores = ops.matmul(q, ops.transpose(repeat_kv_heads(k, num_heads), (0, 1, 3, 2)))
    scores = ops.multiply(scores, scale or sizes.to_static(head_size, "the head size") ** -0.5)
    if softcap > 0:
        scores = ops.multiply(ops.tanh(ops.divide(scores, softcap)), softcap)
    if attention_bias is not None:
        pads = [*[(0, 0)] * 3, (0, k.shape[2] - attention_bias.shape[3])]
        scores = ops.add(scores, ops.pad(attention_bias, pads, 0))
    keys, queries = iota(scores, -1), movement.unsqueeze(positions, [1, 3])
    is_token = ops.less(keys, movement.unsqueeze(ends, [2, 3]))
    is_attended = ops.less_equal(keys, queries) if causal else is_token
    if causal and length != 1 and not (is_append or is_update):  # For the queries that are padding.
        is_attended = ops.bitwise_and(is_attended, is_token)
    if local_window_size >= 0:
        is_recent = ops.greater(keys, ops.subtract(queries, local_window_size))
        is_attended = ops.bitwise_and(is_attended, is_recent)
    scores = ops.where(is_attended, scores, -math.inf)
    if head_sink is None and smooth_softmax == 1:
        head_sink = full((num_heads,), 0, q.dtype)
    y = ops.matmul(_apply_softmax(scores, head_sink), repeat_kv_heads(v, num_heads))
    return [
        ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (batch, length, num_heads * head_size)),
        k,
        v,
    ]


def _split_heads(
    query: Expr, key: Expr | None, value: Expr | None, head_count: int, key_head_count: int
) -> list[Expr]:
    """Return the queries, keys and values as [batch, length, heads, head size]."""
    counts = (head_count, key_head_count, key_head_count)
    stored_count = sum(counts) if key is None else head_count
    if query.ndim != 3 or min(counts) < 1 or query.shape[2] % stored_count:
        raise UserError(
            f"the query of shape {query.shape} must be [batch, length, features], with features "
            f"divisible among num_heads={head_count} and kv_num_heads={key_head_count}"
        )
    batch, length, feature_count = query.shape
    head_size = feature_count // stored_count
    parts = (
        movement.split(query, [count * head_size for count in counts], 2)
        if key is None or value is None
        else [query, key, value]
    )
    return [
        ops.reshape(x, (batch, length, n, head_size)) for x, n in zip(parts, counts, strict=True)
    ]


def _get_total_length(total_length: Expr, past_length: Size, length: Size) -> Size:
    """Return the value of `total_length`, from the shapes if they determine it."""
    if depends_only_on_shapes(total_length):
        total = get_size(total_length, "total_sequence_length")
        if not isinstance(past_length, int):
            message = f"total_sequence_length is {total}, expected {past_length + length}"
            check_equal_extents([total], [past_length + length], message)
        return total
    if not isinstance(past_length, int) or past_length == 0:
        return past_length + length
    clamped = ops.maximum(total_length, past_length)
    max_length = past_length + sizes.get_max(length)
    return ops.define_size(clamped, past_length, max_length, "total_sequence_length")


def _define_start(starts: Expr | Size, past_length: Size) -> Size:
    assert isinstance(starts, Expr)
    return ops.define_size(starts, 0, sizes.get_max(past_length), "the count of cached tokens")


def _insert_rows(past: Expr, rows: Expr, starts: Expr | Size, length: Size) -> Expr:
    """Return `length` rows for each sample: `past` up to its start, then `rows`, then zeros."""
    batch, head_count, row_count, head_size = rows.shape
    offsets: Expr = ops.subtract(movement.unsqueeze(make_index_table(length), [0]), starts)
    offsets = movement.unsqueeze(offsets, [1, 3])
    indices: Expr = ops.maximum(ops.minimum(offsets, row_count - 1), 0)
    indices = ops.broadcast_to(indices, (batch, head_count, length, head_size))
    new_rows = ops.where(ops.less(offsets, row_count), ops.gather_elements(rows, indices, 2), 0)
    padded = ops.pad(past, [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)], 0)
    return ops.where(ops.less(offsets, 0), padded, new_rows)


def _apply_softmax(scores: Expr, sinks: Expr | None) -> Expr:
    """Return the softmax of `scores`, with one more score for each head in `sinks`."""
    if sinks is None:
        return ops.softmax(scores, -1, zero_masked_rows=True)
    column = ops.broadcast_to(movement.reshape_per_channel(sinks, 4, 1), (*scores.shape[:3], 1))
    return ops.slice_axis(ops.softmax(ops.concat([column, scores], -1), -1), -1, 1, None)


CONVERTERS: dict[str, Converter] = {"GroupQueryAttention": convert_group_query_attention}

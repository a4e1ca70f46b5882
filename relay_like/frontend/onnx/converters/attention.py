"""The Attention operator, decomposed into the pattern that the graph passes fuse."""

import functools
import math

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.linear import repeat_kv_heads
from relay_like.frontend.decompose.tables import iota
from relay_like.frontend.decompose.values import select_option
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.protos import get_dtype_name
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.expr import Expr
from relay_like.ops.elementwise import promote_float16
from tir import Size
from tir.ir.sizes import get_min, to_static


def _split_heads(x: Expr, heads: int | None) -> Expr:
    if x.ndim == 4:
        return x
    if not heads:
        raise UserError(
            f"an input of shape {x.shape} requires the attributes q_num_heads and kv_num_heads"
        )
    batch, length, features = x.shape
    return ops.transpose(ops.reshape(x, (batch, length, heads, features // heads)), (0, 2, 1, 3))


def _make_window_conditions(scores: Expr, offset: Expr | Size, left: int, right: int) -> list[Expr]:
    """Return the conditions for a key to be in a query's window.

    A negative `left` or `right` leaves that side unbounded.
    """
    if max(left, right) < 0:
        return []
    key_offset = ops.subtract(iota(scores, -1), ops.add(iota(scores, -2), offset))
    sides = ((key_offset, right), (ops.negative(key_offset), left))
    return [ops.less_equal(distance, bound) for distance, bound in sides if bound >= 0]


def convert_attention(
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    lengths: Expr | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    version: int,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Expr]:
    q = _split_heads(query, q_num_heads)
    k, v = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    batch, heads, length, features = q.shape
    offset: Expr | Size = 0
    if past_key is not None and past_value is not None:
        k, v, offset = (
            ops.concat([past_key, k], 2),
            ops.concat([past_value, v], 2),
            past_key.shape[2],
        )
    keys = ops.transpose(repeat_kv_heads(promote_float16(k), heads), (0, 1, 3, 2))
    products = ops.matmul(promote_float16(q), keys)
    factor = to_static(features, "the head size") ** -0.5 if scale is None else scale
    scaled_scores = ops.multiply(products, factor)
    scores: Expr = scaled_scores
    if softcap > 0:
        scores = ops.multiply(ops.tanh(ops.divide(scores, softcap)), softcap)
    capped, conditions = scores, []
    if mask is not None:
        if version < 24 and mask.shape[-1] == 1:  # Later opsets pad it, like any short mask.
            mask = movement.expand(mask, k.shape[2:3])
        if get_min(k.shape[2] - mask.shape[-1]) < 0:
            message = f"the mask of shape {mask.shape} is longer than the keys of shape {k.shape}"
            check_equal_extents(mask.shape[-1:], k.shape[2:3], message)
        pads = [*[(0, 0)] * (mask.ndim - 1), (0, k.shape[2] - mask.shape[-1])]
        if mask.dtype == "bool":
            conditions.append(ops.pad(mask, pads, False))
        else:
            scores = ops.add(scores, ops.pad(ops.cast(mask, scores.dtype), pads, -math.inf))
    if lengths is not None:
        ends = movement.reshape_per_channel(lengths, 4, 0)
        conditions.append(ops.less(iota(scores, -1), ends))
        offset = ops.subtract(ends, length)
    conditions += _make_window_conditions(
        scores, offset, left_window_size, 0 if is_causal else right_window_size
    )
    if conditions:
        scores = ops.where(functools.reduce(ops.bitwise_and, conditions), scores, -math.inf)
    # Softmax computes in at least float32, so only float64 changes the result.
    is_double = softmax_precision is not None and get_dtype_name(softmax_precision) == "float64"
    promoted = ops.cast(scores, "float64") if is_double else scores
    weights = ops.cast(ops.softmax(promoted, -1, zero_masked_rows=scores is not capped), q.dtype)
    y = ops.matmul(ops.cast(weights, v.dtype), repeat_kv_heads(v, heads))
    if query.ndim == 3:
        y = ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (batch, length, heads * v.shape[3]))
    qk_output = select_option(
        dict(enumerate((scaled_scores, capped, scores, weights))),
        qk_matmul_output_mode,
        "qk_matmul_output_mode",
    )
    return [ops.cast(y, q.dtype), k, v, ops.cast(qk_output, q.dtype)]


CONVERTERS: dict[str, Converter] = {"Attention": convert_attention}

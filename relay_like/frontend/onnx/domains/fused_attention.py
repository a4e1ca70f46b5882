"""ONNX Runtime's attention operators, in terms of the standard one."""

from collections.abc import Sequence
from typing import Any

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.tables import make_index_table
from relay_like.frontend.decompose.values import full
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.converters import attention
from relay_like.frontend.onnx.domains.fused_layers import convert_matmul_integer_to_float
from relay_like.ir.errors import check_equal_extents
from relay_like.ir.expr import Expr
from tir import Size
from tir.ir.sizes import to_static


def _split_heads(x: Expr, head_count: int) -> Expr:
    """Convert `x` from [batch, length, features] to [batch, heads, length, head size]."""
    batch, length, features = x.shape
    if head_count < 1 or features % head_count:
        raise UserError(f"num_heads={head_count} must be a positive divisor of {features} features")
    heads = ops.reshape(x, (batch, length, head_count, features // head_count))
    return ops.transpose(heads, (0, 2, 1, 3))


def _find_attended_keys(mask: Expr, batch: Size, query_count: Size, key_count: Size) -> Expr:
    """Return `mask` as booleans that broadcast to [batch, heads, queries, keys].

    A vector holds each sample's end index, optionally followed by its start index, or by the
    offsets of packed sequences. Any other mask has a positive value for each attended key.
    """
    if mask.ndim == 4:  # Sized for the maximum length.
        mask = ops.strided_slice(mask, [key_count - query_count, 0], [key_count] * 2, axes=[2, 3])
    if mask.ndim != 1:
        return ops.greater(movement.unsqueeze(mask, range(1, 5 - mask.ndim)), 0)
    if mask.size not in (2 * batch, 3 * batch + 2):
        message = (
            f"a mask vector of {mask.size} values must have 1 or 2 for each of {batch} samples"
        )
        check_equal_extents(mask.shape, [batch], message)

    def read_bounds(start: Size) -> Expr:
        return movement.reshape_per_channel(ops.slice_axis(mask, 0, start, start + batch), 4, 0)

    keys = make_index_table(key_count, mask.dtype)
    is_attended = ops.less(keys, read_bounds(0))
    if mask.size == 2 * batch:
        return ops.bitwise_and(is_attended, ops.greater_equal(keys, read_bounds(batch)))
    return is_attended


def _attend(
    heads: Sequence[Expr],
    past: Sequence[Expr | None],
    mask: Expr | None,
    bias: Expr | None,
    *,
    scale: float = 0,
    mask_filter_value: float = -10000,
    unidirectional: int = 0,
) -> list[Expr]:
    """Attend with the queries, keys and values `heads`, after the `past` keys and values.

    Return the result with its heads merged, all keys, all values, and the scaled scores.
    """
    query, key, value = heads
    past_key, past_value = past
    batch, head_count, length, _ = query.shape
    if mask is not None:
        key_count = key.shape[2] + (0 if past_key is None else past_key.shape[2])
        is_attended = _find_attended_keys(mask, batch, length, key_count)
        penalties = ops.where(is_attended, full((), 0, query.dtype), mask_filter_value)
        bias = penalties if bias is None else ops.add(bias, penalties)
    y, *others = attention.convert_attention(
        *(query, key, value, bias, past_key, past_value),
        is_causal=unidirectional,
        qk_matmul_output_mode=2,
        softcap=0,
        version=23,
        scale=scale or None,
    )
    merged_shape = (batch, length, head_count * value.shape[3])
    return [ops.reshape(ops.transpose(y, (0, 2, 1, 3)), merged_shape), *others]


def _attend_to_projection(
    projection: Expr,
    mask: Expr | None,
    past: Expr | None,
    bias: Expr | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> list[Expr]:
    """Attend with `projection`, the concatenated queries, keys and values."""
    if do_rotary or past_present_share_buffer:
        raise UserError(
            f"do_rotary={do_rotary} and past_present_share_buffer={past_present_share_buffer} must "
            "be 0, as for ONNX Runtime's CPU provider; optimize the model for the CPU"
        )
    parts = movement.split(projection, qkv_hidden_sizes or [projection.shape[2] // 3] * 3, 2)
    heads = [_split_heads(part, num_heads) for part in parts]
    cached = [None if past is None else movement.select(past, 0, index) for index in (0, 1)]
    y, keys, values, _ = _attend(heads, cached, mask, bias, **options)
    return [y, movement.stack([keys, values])] if keys.shape == values.shape else [y]


def convert_attention(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    past: Expr | None = None,
    attention_bias: Expr | None = None,
    **attributes: Any,
) -> list[Expr]:
    """Take each mask format. `do_rotary` and `past_present_share_buffer` must be 0."""
    projection = ops.matmul(x, weight)
    projection = projection if bias is None else ops.add(projection, bias)
    return _attend_to_projection(projection, mask, past, attention_bias, **attributes)


def convert_quantized_attention(
    x: Expr,
    weight: Expr,
    bias: Expr,
    x_scale: Expr,
    weight_scale: Expr,
    mask: Expr | None = None,
    x_zero: Expr | None = None,
    weight_zero: Expr | None = None,
    past: Expr | None = None,
    **attributes: Any,
) -> list[Expr]:
    projection = convert_matmul_integer_to_float(
        x, weight, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return _attend_to_projection(projection, mask, past, None, **attributes)


def _unpack_operands(query: Expr, key: Expr | None, value: Expr | None) -> list[Expr]:
    """Return the queries, keys and values, of which the last two or all three may be packed."""
    operands = [x for x in (query, key, value) if x is not None]
    if (packed := operands[-1]).ndim == 5:  # [batch, length, heads, 2 or 3, head size]
        batch, length, head_count, count, head_size = packed.shape
        operands[-1:] = (
            ops.reshape(movement.select(packed, 3, index), (batch, length, head_count * head_size))
            for index in range(to_static(count, "the number of packed operands"))
        )
    if len(operands) != 3:
        raise UserError(f"expected a query, a key and a value, but got {len(operands)} of them")
    return operands


def convert_multi_head_attention(
    query: Expr,
    key: Expr | None = None,
    value: Expr | None = None,
    bias: Expr | None = None,
    mask: Expr | None = None,
    attention_bias: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> list[Expr]:
    """Take each mask format and packed operands, but no `past_sequence_length`."""
    heads: list[Expr] = []
    bias_start: Size = 0
    for x in _unpack_operands(query, key, value):
        if x.ndim == 4:  # A cached key or value, which already includes its bias.
            heads.append(x)
            continue
        if bias is not None:
            x = ops.add(x, ops.slice_axis(bias, 0, bias_start, bias_start + x.shape[2]))
        bias_start += x.shape[2]
        heads.append(_split_heads(x, num_heads))
    return _attend(heads, (past_key, past_value), mask, attention_bias, **options)


CONVERTERS: dict[str, Converter] = {
    "Attention": convert_attention,
    "MultiHeadAttention": convert_multi_head_attention,
    "QAttention": convert_quantized_attention,
}

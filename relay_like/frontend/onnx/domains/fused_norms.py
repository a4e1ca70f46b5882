"""ONNX Runtime's normalizations, with their fused residual additions and embeddings."""

import functools
from collections.abc import Sequence
from typing import Any

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement, reductions
from relay_like.frontend.decompose.arithmetic import square, swish
from relay_like.frontend.decompose.tables import make_index_table
from relay_like.frontend.decompose.values import full, promote_to_float
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.converters.quantized import convert_dequantize_linear
from relay_like.frontend.onnx.converters.reductions import convert_layer_norm, convert_rms_norm
from relay_like.ir.expr import Expr
from relay_like.ops.axes import normalize_axis

SKIP_EPSILON, EPSILON = 1e-12, 1e-5


def _add_present(*terms: Expr | None) -> Expr:
    return functools.reduce(ops.add, [term for term in terms if term is not None])


def convert_early_layer_norm(
    x: Expr,
    scale: Expr,
    bias: Expr | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = EPSILON,
) -> list[Expr]:
    """Accept the operator below opset 17, where ONNX Runtime defines it."""
    return convert_layer_norm(x, scale, bias, axis=axis, epsilon=epsilon, outputs=outputs)


def _compute_inverse_rms(x: Expr, axis: int, epsilon: float) -> Expr:
    axes = range(normalize_axis(axis, x.ndim), x.ndim)
    mean_square = ops.mean(square(promote_to_float(x)), axes, keepdims=True)
    return ops.cast(reductions.compute_inverse_stddev(mean_square, epsilon), "float32")


def convert_simplified_layer_norm(
    x: Expr, scale: Expr, *, axis: int = -1, epsilon: float = EPSILON
) -> list[Expr]:
    y = convert_rms_norm(x, scale, axis=axis, epsilon=epsilon)
    return [y, _compute_inverse_rms(x, axis, epsilon)]


def convert_skip_layer_norm(
    x: Expr,
    skip: Expr,
    gamma: Expr,
    beta: Expr | None = None,
    bias: Expr | None = None,
    *,
    epsilon: float = SKIP_EPSILON,
) -> list[Expr]:
    total = _add_present(x, bias, skip)  # In this order, `bias` folds into the producer of `x`.
    return [*convert_layer_norm(total, gamma, beta, axis=-1, epsilon=epsilon, outputs=3), total]


def convert_skip_simplified_layer_norm(
    x: Expr, skip: Expr, gamma: Expr, bias: Expr | None = None, *, epsilon: float = SKIP_EPSILON
) -> list[Expr]:
    total = _add_present(x, bias, skip)
    y, inverse_rms = convert_simplified_layer_norm(total, gamma, epsilon=epsilon)
    return [y, full(inverse_rms.shape, 0, "float32"), inverse_rms, total]


def _normalize_embeddings(
    embeddings: Sequence[Expr], gamma: Expr, beta: Expr, mask: Expr | None, epsilon: float
) -> list[Expr]:
    """Return the normalized sum of `embeddings`, each sample's token count, and the sum."""
    total = _add_present(*embeddings)
    token_counts = (
        full(total.shape[:1], 0, "int32")
        if mask is None
        else ops.reduce_sum(ops.cast(ops.equal(mask, 1), "int32"), 1)
    )
    return [ops.layer_norm(total, gamma, beta, -1, epsilon), token_counts, total]


def _look_up_embeddings(
    tables: Sequence[Expr | None], tokens: Expr, positions: Expr | None, segments: Expr | None
) -> list[Expr]:
    """Return the rows of the word, position and (if present) segment `tables`."""
    if (tables[2] is None) != (segments is None):
        raise UserError("segment_ids and segment_embedding must both be present, or both omitted")
    indices = tokens, positions or make_index_table(tokens.shape[1]), segments
    pairs = zip(tables, indices, strict=True)
    return [movement.take(table, rows, 0) for table, rows in pairs if table and rows]


def convert_embed_layer_norm(
    tokens: Expr,
    segments: Expr | None = None,
    *inputs: Any,
    epsilon: float = SKIP_EPSILON,
    mask_index_type: int = 1,
) -> list[Expr]:
    *tables, gamma, beta, mask, positions = _pad_inputs(inputs, 7, required=(0, 1, 3, 4))
    embeddings = _look_up_embeddings(tables, tokens, positions, segments)
    return _normalize_embeddings(embeddings, gamma, beta, mask, epsilon)


def convert_quantized_embed_layer_norm(
    tokens: Expr, segments: Expr | None = None, *inputs: Any, epsilon: float = SKIP_EPSILON
) -> list[Expr]:
    required = [first + index for first in (0, 6, 11) for index in (0, 1, 3, 4)]
    inputs = _pad_inputs(inputs, 16, required)
    values, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    rows = _look_up_embeddings(values[:3], tokens, None, segments)
    embeddings = [
        convert_dequantize_linear(x, scales[k], zero_points[k]) for k, x in enumerate(rows)
    ]
    gamma, beta = (convert_dequantize_linear(values[k], scales[k], zero_points[k]) for k in (3, 4))
    return _normalize_embeddings(embeddings, gamma, beta, mask, epsilon)[:2]


def _pad_inputs(inputs: Sequence[Any], count: int, required: Sequence[int]) -> tuple[Any, ...]:
    """Pad `inputs`, which follow the token and segment indices, to `count` with None."""
    padded = (*inputs, *[None] * (count - len(inputs)))
    if len(padded) > count or any(padded[index] is None for index in required):
        raise UserError(
            f"expected at most {count + 2} inputs, including those at the indices "
            f"{[index + 2 for index in required]}; export the model again"
        )
    return padded


def convert_group_norm(
    x: Expr,
    gamma: Expr,
    beta: Expr,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = EPSILON,
) -> Expr:
    channel_axis = -1 if channels_last else 1
    y = reductions.group_norm(movement.move_axis(x, channel_axis, 1), gamma, beta, groups, epsilon)
    return movement.move_axis(swish(y) if activation else y, 1, channel_axis)


def convert_skip_group_norm(
    x: Expr,
    gamma: Expr,
    beta: Expr,
    skip: Expr,
    bias: Expr | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> list[Expr]:
    if not channels_last:
        raise UserError("channels_last=0 is not supported; optimize the model with channels last")
    total = _add_present(x, bias, movement.unsqueeze(skip, [1, 2]) if skip.ndim == 2 else skip)
    return [convert_group_norm(total, gamma, beta, **attributes), total]


DEFAULT_DOMAIN_CONVERTERS: dict[str, Converter] = {
    "LayerNormalization": convert_early_layer_norm,
    "SimplifiedLayerNormalization": convert_simplified_layer_norm,
}
CONVERTERS: dict[str, Converter] = {
    "EmbedLayerNormalization": convert_embed_layer_norm,
    "GroupNorm": convert_group_norm,
    "QEmbedLayerNormalization": convert_quantized_embed_layer_norm,
    "SkipGroupNorm": convert_skip_group_norm,
    "SkipLayerNormalization": convert_skip_layer_norm,
    "SkipSimplifiedLayerNormalization": convert_skip_simplified_layer_norm,
}

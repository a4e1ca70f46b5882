"""Rotary position embeddings."""

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import movement
from relay_like.frontend.decompose.tables import make_index_table
from relay_like.frontend.onnx.converter import Converter
from relay_like.ir.expr import Expr, const
from tir.ir.sizes import to_static


def rotate_features(x: Expr, cos: Expr, sin: Expr, interleaved: bool) -> Expr:
    """Rotate pairs of the leading features of `x`, one pair for each column of `cos` and `sin`.

    The members of a pair are adjacent if `interleaved`, and otherwise in opposite halves.
    """
    *batch, feature_count = x.shape
    pair_count = to_static(cos.shape[-1], "the number of rotated pairs")
    rotated, unchanged = movement.split(x, [2 * pair_count, feature_count - 2 * pair_count], -1)
    axis, pair_shape = (-1, (pair_count, 2)) if interleaved else (-2, (2, pair_count))
    pairs = ops.reshape(rotated, (*batch, *pair_shape))
    signs = movement.reshape_per_channel(const([-1, 1], x.dtype), pairs.ndim, axis)
    cos, sin = (movement.unsqueeze(table, [axis]) for table in (cos, sin))
    partners = ops.multiply(movement.flip(pairs, [axis]), ops.multiply(sin, signs))
    y = ops.reshape(ops.add(ops.multiply(pairs, cos), partners), rotated.shape)
    return ops.concat([y, unchanged], -1) if unchanged.shape[-1] else y


def convert_rotary_embedding(
    x: Expr,
    positions: Expr,
    cos_cache: Expr,
    sin_cache: Expr,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Expr:
    if x.ndim not in (3, 4) or (x.ndim == 3 and rotary_embedding_dim and not num_heads):
        raise UserError(
            f"the input of shape {x.shape} must have rank 4, or rank 3 with num_heads if "
            "rotary_embedding_dim is set"
        )
    heads = x
    if x.ndim == 3:
        head_size = x.shape[2] // num_heads if num_heads else 2 * cos_cache.shape[1]
        heads = ops.reshape(x, (*x.shape[:2], x.shape[2] // head_size, head_size))
    length_axis, head_axis = (1, 2) if x.ndim == 3 else (2, 1)
    if positions.ndim < 2:  # The position of the first token.
        offsets = make_index_table(x.shape[length_axis], positions.dtype)
        positions = movement.unsqueeze(ops.add(positions, offsets), [0])
    pair_count = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = (
        movement.unsqueeze(
            movement.take(ops.slice_axis(table, 1, 0, pair_count), positions, 0), [head_axis]
        )
        for table in (cos_cache, sin_cache)
    )
    return ops.reshape(rotate_features(heads, cos, sin, bool(interleaved)), x.shape)


CONVERTERS: dict[str, Converter] = {"RotaryEmbedding": convert_rotary_embedding}

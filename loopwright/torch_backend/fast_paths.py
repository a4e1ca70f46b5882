"""Decompositions of the fused operators that `torch.nn`'s transformer layers call in inference.

PyTorch has no decomposition for them, so a whole layer would otherwise stay uncompiled.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

_PADDING_MASK = 1  # [batch, keys]; the other kinds broadcast over the scores as they are


def expand_fast_paths(graph: GraphModule) -> None:
    """Replace the fused transformer operators in `graph` with their decompositions, in place."""
    decompositions = {
        "_native_multi_head_attention": _compute_attention,
        "_transformer_encoder_layer_fwd": _compute_encoder_layer,
    }
    for node in graph.graph.nodes:
        node.target = decompositions.get(getattr(node.target, "__name__", ""), node.target)
    graph.recompile()


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, head_count: int,
    in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    q, k, v = (
        torch.unflatten(functional.linear(*operands), -1, (head_count, -1)).transpose(1, 2)
        for operands in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (width // head_count) ** -0.5
    if mask is not None:  # The fused operators mask every nonzero entry, even in a float mask.
        broadcast_mask = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(broadcast_mask.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average else weights) if need_weights else None


def _compute_encoder_layer(x: Tensor, width: int, head_count: int, *rest: Any) -> Tensor:
    w_in, b_in, w_out, b_out, use_gelu, norm_first, epsilon = rest[:7]
    projections = w_in, b_in, w_out, b_out
    first_norm, second_norm, first_linear, second_linear = (
        rest[index : index + 2] for index in range(7, 15, 2)
    )
    mask, mask_type = rest[15:]

    def apply_attention(x: Tensor) -> Tensor:
        return _compute_attention(
            x, x, x, width, head_count, *projections, mask, False, False, mask_type
        )[0]

    def apply_feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *first_linear)), *second_linear)

    for block, (scale, bias) in ((apply_attention, first_norm), (apply_feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, bias, epsilon)
    return x

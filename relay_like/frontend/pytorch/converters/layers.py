"""Convolution, pooling, matrix products and attention."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import linear, movement
from relay_like.frontend.decompose.tables import make_axis_constant, make_index_table
from relay_like.frontend.decompose.transposed_conv import conv_transpose
from relay_like.frontend.decompose.values import get_static_scalar, is_float
from relay_like.frontend.decompose.windows import pooling
from relay_like.frontend.pytorch.converter import (
    Converter,
    NodeContext,
    Sizes,
    cast_operand,
    expand_per_axis,
)
from relay_like.ir.expr import Expr
from relay_like.ops.elementwise import promote_float16
from tir import Size


def _convert_convolution(
    context: NodeContext, x: Expr, weight: Expr, bias: Expr | None, *arguments: Any
) -> Expr:
    stride, padding, dilation, transposed, output_padding, groups = arguments
    strides, pad_sizes, dilations, output_pads = (
        expand_per_axis(values, x.ndim - 2)
        for values in (stride, padding, dilation, output_padding)
    )
    if transposed:
        pads = [
            (size, size - output_pad)
            for size, output_pad in zip(pad_sizes, output_pads, strict=True)
        ]
        return conv_transpose(x, weight, bias, strides, dilations, pads, groups)
    pads = [(size, size) for size in pad_sizes]
    return ops.conv(x, weight, bias, strides=strides, dilations=dilations, pads=pads, groups=groups)


def _make_pool_converter(rank: int, pool: Callable[..., Sequence[Expr]]) -> Converter:
    """Return a converter that applies `pool` to the last `rank` axes, batched or unbatched."""

    def convert_pool(context: NodeContext, x: Expr, *arguments: Any) -> Expr | list[Expr]:
        batched = movement.unsqueeze(x, range(rank + 2 - x.ndim))
        results = [ops.reshape(y, context.shape) for y in pool(batched, *arguments)]
        return results if len(context.results) > 1 else results[0]

    return convert_pool


def _make_window(
    x: Expr, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> pooling.Window:
    shape, strides, pad_sizes, dilations = (
        expand_per_axis(values, x.ndim - 2)
        for values in (kernel, stride or kernel, padding, dilation)
    )
    return pooling.Window(
        shape, strides, dilations, [(size, size) for size in pad_sizes], ceil_mode
    )


def _convert_max_pool(
    x: Expr,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> list[Expr]:
    window = _make_window(x, kernel, stride, padding, dilation, ceil_mode)
    return [window.apply_pool("max", x), pooling.compute_max_pool_indices(x, window)]


def _convert_average_pool(
    x: Expr,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: Size | None = None,
) -> list[Expr]:
    window = _make_window(x, kernel, stride, padding, 1, ceil_mode)
    if divisor:
        sums = window.apply_pool("add", promote_float16(x))
        return [ops.divide(sums, cast_operand(divisor, sums.dtype))]
    return [pooling.average_pool(x, window, count_include_pad)]


def _convert_adaptive_average_pool(x: Expr, sizes: Sequence[Size]) -> list[Expr]:
    return [pooling.adaptive_average_pool(x, sizes)]


def _convert_attention(
    context: NodeContext,
    q: Expr,
    k: Expr,
    v: Expr,
    attn_mask: Expr | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | Expr | None = None,
    enable_gqa: bool = False,
) -> Expr:
    if dropout_p:
        raise UserError(
            f"dropout_p={dropout_p} is for training and is not supported; pass dropout_p=0"
        )
    if isinstance(scale, Expr):  # It depends on a dynamic dimension.
        q, scale = ops.multiply(q, ops.cast(scale, q.dtype)), 1
    if enable_gqa:
        k, v = linear.repeat_kv_heads(k, q.shape[-3]), linear.repeat_kv_heads(v, q.shape[-3])
    mask = (
        attn_mask
        if attn_mask is None or attn_mask.dtype == "bool"
        else ops.cast(attn_mask, promote_float16(q).dtype)
    )
    if is_causal:
        causal = ops.less_equal(
            *(make_axis_constant(make_index_table(x.shape[-2]), a, 2) for x, a in ((k, 1), (q, 0)))
        )
        masked_value = False if mask is None or mask.dtype == "bool" else -np.inf
        mask = causal if mask is None else ops.where(causal, mask, masked_value)
    return ops.attention(q, k, v, mask, scale, zero_masked_rows=attn_mask is not None)


def _convert_addmm(
    context: NodeContext, c: Expr, a: Expr, b: Expr, beta: float = 1, alpha: float = 1
) -> Expr:
    if not is_float(a):
        alpha, beta = (
            get_static_scalar(cast_operand(factor, a.dtype), "factor") for factor in (alpha, beta)
        )
    return linear.gemm(a, b, c, alpha, beta)


CONVERTERS: dict[str, Converter] = {
    **{f"avg_pool{n}d": _make_pool_converter(n, _convert_average_pool) for n in (2, 3)},
    **{f"max_pool{n}d_with_indices": _make_pool_converter(n, _convert_max_pool) for n in (2, 3)},
    **{
        f"_adaptive_avg_pool{n}d": _make_pool_converter(n, _convert_adaptive_average_pool)
        for n in (2, 3)
    },
    **{
        f"adaptive_max_pool{n}d": _make_pool_converter(n, pooling.adaptive_max_pool) for n in (2, 3)
    },
    "addmm": _convert_addmm,
    "bmm": lambda context, a, b: ops.matmul(a, b),
    "convolution": _convert_convolution,
    "linear": lambda context, x, weight, bias=None: linear.apply_linear(x, weight, bias),
    "mm": lambda context, a, b: ops.matmul(a, b),
    "scaled_dot_product_attention": _convert_attention,
}

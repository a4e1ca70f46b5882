"""Convolution, pooling and matrix products."""

from collections.abc import Sequence
from typing import Any

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import linear, reductions, transposed_conv
from relay_like.frontend.decompose.arithmetic import power
from relay_like.frontend.decompose.data_dependent.extents import resolve_sizes
from relay_like.frontend.decompose.movement import move_axis
from relay_like.frontend.decompose.tables import fold_table, make_axis_constant, make_index_table
from relay_like.frontend.decompose.values import (
    full,
    get_sizes,
    get_static_ints,
    promote_to_float,
    select_option,
)
from relay_like.frontend.decompose.windows import col2im, pooling
from relay_like.frontend.onnx.converter import Converter, parse_pads
from relay_like.ir.expr import Expr, const
from tir import Size
from tir.ir.sizes import compute_product, is_at_most, maximum, to_static_shape

Sizes = Sequence[int] | None
_IS_SAME = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def _split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def _compute_same_pads(size: Size, span: int, stride: int, auto_pad: str) -> tuple[Size, Size]:
    total = maximum((size - 1) // stride * stride + span - size, 0)
    before, after = _split_padding(total, auto_pad)
    if isinstance(before, int) and not isinstance(after, int):
        return before, span - 1 - before  # The excess is too short for one more window.
    return before, after


def make_window(
    spatial: Sequence[Size],
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    ceil_mode: int = 0,
) -> pooling.Window:
    """Return the window for convolution or pooling attributes, with `auto_pad` resolved."""
    rank = len(spatial)
    steps, axis_dilations = strides or [1] * rank, dilations or [1] * rank
    if not rank == len(kernel_shape) == len(steps) == len(axis_dilations):
        raise UserError(
            f"kernel_shape={kernel_shape}, strides={steps} and dilations={axis_dilations} must "
            f"each have {rank} values, one for each spatial axis"
        )
    if not select_option(_IS_SAME, auto_pad, "auto_pad"):
        axis_pads = parse_pads(None if auto_pad == "VALID" else pads, rank)
        return pooling.Window(kernel_shape, steps, axis_dilations, axis_pads, bool(ceil_mode))
    same_pads = [
        _compute_same_pads(size, (taps - 1) * dilation + 1, step, auto_pad)
        for size, taps, step, dilation in zip(
            spatial, kernel_shape, steps, axis_dilations, strict=True
        )
    ]
    return pooling.Window(kernel_shape, steps, axis_dilations, same_pads)


def make_conv_window(
    x: Expr, weight: Expr, kernel_shape: Sizes = None, **geometry: Any
) -> pooling.Window:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise UserError(
            f"kernel_shape={kernel_shape} does not match the weight shape {weight.shape}"
        )
    window = to_static_shape(weight.shape[2:], "the kernel size")
    return make_window(x.shape[2:], kernel_shape=window, **geometry)


def convert_conv(
    x: Expr, weight: Expr, bias: Expr | None = None, *, group: int, **geometry: Any
) -> Expr:
    """Convolve over any number of spatial axes."""
    w = make_conv_window(x, weight, **geometry)
    x, pads = w.pad_symbolically(x, 0)
    return ops.conv(
        x, weight, bias, strides=w.strides, dilations=w.dilations, pads=pads, groups=group
    )


def convert_conv_transpose(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    **geometry: Any,
) -> Expr:
    """Compute a transposed convolution over any number of spatial axes."""
    is_same = select_option(_IS_SAME, auto_pad, "auto_pad")
    w = make_conv_window(
        x, weight, auto_pad="VALID" if auto_pad == "VALID" else "NOTSET", **geometry
    )
    pads = []
    for axis, size in enumerate(x.shape[2:]):
        extra, (before, after) = output_padding[axis] if output_padding else 0, w.pads[axis]
        full_size = (
            (size - 1) * w.strides[axis] + (w.shape[axis] - 1) * w.dilations[axis] + 1 + extra
        )
        if output_shape or is_same:
            output_size = (
                output_shape[axis + 2 - x.ndim] if output_shape else size * w.strides[axis]
            )
            before, after = (
                _split_padding(full_size - output_size, auto_pad)
                if full_size > output_size
                else (0, full_size - output_size)
            )
        pads.append((before, after - extra))
    return transposed_conv.conv_transpose(x, weight, bias, w.strides, w.dilations, pads, group)


def convert_max_pool(
    x: Expr, *, outputs: int, storage_order: int = 0, **geometry: Any
) -> list[Expr]:
    batch, channels, *spatial = x.shape
    window, area = make_window(spatial, **geometry), compute_product(spatial)
    if outputs == 1:
        return [window.apply_pool("max", x)]
    flat_indices = pooling.compute_max_pool_indices(x, window)
    if storage_order:
        table = ops.transpose(ops.reshape(make_index_table(area), spatial[::-1]))
        flat_indices = ops.take(fold_table(ops.reshape(table, [area])), flat_indices)
    planes = make_axis_constant(ops.multiply(make_index_table(batch * channels), area), 1, x.ndim)
    planes = ops.reshape(planes, (batch, channels, *planes.shape[1:]))
    return [window.apply_pool("max", x), ops.add(flat_indices, planes)]


def convert_average_pool(x: Expr, *, count_include_pad: int, **geometry: Any) -> Expr:
    """Average each window. With `count_include_pad`, dilated windows must fit the padded input."""
    window = make_window(x.shape[2:], **geometry)
    y = pooling.average_pool(x, window, bool(count_include_pad))
    axes = zip(window.compute_ends(y), x.shape[2:], window.pads, strict=True)
    overhangs = not all(is_at_most(end, size + after) for end, size, (_, after) in axes)
    if count_include_pad and overhangs and max(window.dilations) > 1:
        raise UserError(
            f"with count_include_pad=1 and dilations={list(window.dilations)}, a window overhangs "
            "the padding, and the ONNX tests and runtimes disagree on its divisor; set "
            "count_include_pad=0, or pad explicitly"
        )
    return y


def convert_lp_pool(x: Expr, *, p: int, **geometry: Any) -> Expr:
    terms = power(ops.absolute(promote_to_float(x)), const(p))
    window_sums = make_window(x.shape[2:], **geometry).apply_pool("add", terms)
    return ops.cast(power(window_sums, const(1 / p, window_sums.dtype)), x.dtype)


def convert_max_unpool(x: Expr, indices: Expr, shape: Expr | None = None, **geometry: Any) -> Expr:
    w = make_window(x.shape[2:], **geometry)
    axes = zip(x.shape[2:], w.shape, w.strides, w.pads, strict=True)
    sizes = [*x.shape[:2], *((n - 1) * step + taps - sum(pair) for n, taps, step, pair in axes)]
    sizes = sizes if shape is None else resolve_sizes(shape, "output shape")
    zeros = full([compute_product(sizes)], 0, x.dtype)
    scattered = ops.scatter_elements(
        zeros, ops.reshape(indices, [x.size]), ops.reshape(x, [x.size])
    )
    return ops.reshape(scattered, sizes)


def convert_col2im(x: Expr, image: Expr, block: Expr, **geometry: Any) -> Expr:
    sizes = get_sizes(image, "image shape")
    w = make_window(sizes, kernel_shape=get_static_ints(block, "block shape"), **geometry)
    return col2im.fold_blocks(x, sizes, w.shape, w.dilations, w.pads, w.strides)


def convert_gemm(
    a: Expr, b: Expr, c: Expr | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Expr:
    if not a.ndim or b.ndim != 2:
        raise UserError(
            f"input A must have an axis and B rank 2, but their shapes are {a.shape} and {b.shape}"
        )
    a, b = move_axis(a, -1, -2) if transA and a.ndim > 1 else a, ops.transpose(b) if transB else b
    return linear.gemm(a, b, c, alpha, beta)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": convert_average_pool,
    "Col2Im": convert_col2im,
    "Conv": convert_conv,
    "ConvTranspose": convert_conv_transpose,
    "Det": linear.compute_determinant,
    "Einsum": lambda *operands, equation: linear.einsum(equation, operands),
    "Gemm": convert_gemm,
    "GlobalAveragePool": lambda x: ops.mean(x, range(2, x.ndim), keepdims=True),
    "GlobalLpPool": lambda x, p: reductions.compute_norm(x, p, range(2, x.ndim), keepdims=True),
    "GlobalMaxPool": lambda x: ops.reduce_max(x, range(2, x.ndim), keepdims=True),
    "LpPool": convert_lp_pool,
    "MatMul": ops.matmul,
    "MaxPool": convert_max_pool,
    "MaxUnpool": convert_max_unpool,
}

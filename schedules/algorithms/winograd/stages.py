"""A convolution by Winograd's minimal filtering, as stages.

A tile's result is A' [(G w G') * (B' d B)] A. A tile that fails the accuracy guard is recomputed
by direct convolution; integer results are exact and need none. A strided convolution is first
converted to an unstrided one with a smaller window, by moving each block of pixels into the
channels.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import tir
from schedules.algorithms.winograd.arithmetic import Arithmetic
from schedules.algorithms.winograd.guard import GuardStages, make_guard_stages
from schedules.algorithms.winograd.tiling import Tiling
from schedules.algorithms.winograd.transforms import Transform, Vector
from schedules.components.channel_groups import find_byte_pairs
from schedules.workloads.definitions import Conv, get_image_axis_names
from tir import Expr, Placeholder, Size, Stage, Tensor, sizes
from tir.ir.layout import Shape


class Fallback(NamedTuple):
    """The `direct` convolution by `plain_weights` of the tiles that `guard` rejects."""

    guard: GuardStages
    plain_weights: Stage
    direct: Stage


class WinogradStages(NamedTuple):
    """In an integer convolution, each element along `c` is a packed pair of channels."""

    inputs: tuple[Placeholder, ...]
    phases: Stage | None  # [n, h, w, row in block, column in block, c]
    weights: Stage  # [a, b, c, k]
    data_rows: Stage  # the data, transformed along one axis
    data: Stage  # [a, b, tile, c]
    products: Stage  # [a, b, tile, k]
    result_rows: Stage
    result: Stage  # [a, b, tile, k]
    fallback: Fallback | None
    tiles: Stage  # [n, tile's row, tile's column, a, b, k], after the epilogue
    out: Stage


def needs_input_copy(conv: Conv) -> bool:
    """Return whether the input of `conv` needs a space-to-depth copy before its transform."""
    has_unpaired_bytes = conv.data.dtype == "uint8" and not find_byte_pairs(conv.data)
    return conv.strides[0] > 1 or conv.data.strides[-1] != 1 or has_unpaired_bytes


def _transform_weights(
    weight: Tensor, block: Shape, tiling: Tiling, arithmetic: Arithmetic, filters: int
) -> Stage:
    """Return the stage G w G' of `weight`. `block` is the shape of the flattened channel axis.

    Lanes past the last filter repeat the first filters, so that the guard has a full vector.
    """
    along_a, along_b = tiling.transforms

    def apply_matrix(transform: Transform, position: Expr, source: Callable[[int], Expr]) -> Expr:
        matrix, taps = transform.compute_weight_matrix(), range(transform.taps)
        columns = ([arithmetic.make_coefficient(row[n]) for row in matrix] for n in taps)
        return reduce(add, (tir.choose(position, g) * source(n) for n, g in enumerate(columns)))

    def compute_element(a: Expr, b: Expr, c: Expr, k: Expr) -> Expr:
        *part, group = tir.unravel_index(c, block)

        def transform_channel(channel: Expr) -> Expr:
            def read_tap(r: int, s: int) -> Expr:
                at = *tiling.get_tap(part, r, s), channel, k % weight.shape[-1]
                return tir.cast(weight.padded(0)[at], arithmetic.weight_dtype)

            return apply_matrix(
                along_a, a, lambda r: apply_matrix(along_b, b, lambda s: read_tap(r, s))
            )

        size = arithmetic.group_size
        return arithmetic.pack_weights([transform_channel(group * size + n) for n in range(size)])

    shape = (along_a.span, along_b.span, sizes.compute_product(block), filters)
    return tir.compute("weights", shape, compute_element)


def _make_transform_stages(
    name: str,
    transforms: Sequence[Transform],
    apply: Callable[[Transform, Vector], Vector],
    shape: Sequence[Size],
    source: Callable[..., Expr],
    finish: Callable[[Expr], Expr],
) -> tuple[Stage, Stage]:
    """Return two stages that `apply` the `transforms` along the first and second axes of a tile.

    The second stage applies `finish` to each result.
    """
    along_a, along_b = transforms

    def transform_columns(a: Expr, b: Expr, t: Expr, k: Expr) -> Expr:
        return tir.choose(a, apply(along_a, [source(n, b, t, k) for n in range(along_a.span)]))

    def transform_rows(a: Expr, b: Expr, t: Expr, k: Expr) -> Expr:
        return finish(
            tir.choose(b, apply(along_b, [rows[a, n, t, k] for n in range(along_b.span)]))
        )

    rows = tir.compute(f"{name}_rows", (shape[0], along_b.span, *shape[2:]), transform_columns)
    return rows, tir.compute(name, shape, transform_rows)


def make_winograd_stages(tiling: Tiling, arithmetic: Arithmetic, lanes: int) -> WinogradStages:
    """Define the stages of `tiling` in `arithmetic`, with filters padded to `lanes`."""
    conv, transforms, grid = tiling.conv, tiling.transforms, tiling.grid
    image = (find_byte_pairs(conv.data) or conv.data).make_placeholder("input")
    weight, *operands = conv.make_parameters()
    spans, tile_shape = zip(*((x.span, x.size) for x in transforms), strict=True)
    step_count = sizes.ceildiv(conv.data.channel_count, arithmetic.group_size)
    block = (*tiling.part_counts, tiling.count_steps(step_count, lanes))
    tile_count, channels = sizes.compute_product(grid), sizes.compute_product(block)
    filters = conv.weight.channel_count
    # Round the filters up to whole vectors: a partial one would mask the tiles of every pass.
    width = math.ceil(filters / lanes) * lanes

    def read_padded(pixel: Sequence[Expr], tap: Sequence[Expr | int], c: Expr) -> Expr:
        return arithmetic.read_data(image, tiling.get_input_index(pixel, tap), c, conv.pad_value)

    def get_pixel(t: Expr, a: Expr | int, b: Expr | int) -> tuple[Expr, Expr, Expr]:
        return tiling.get_pixel(tir.unravel_index(t, grid), a, b)

    def read_pixel(a: int, b: Expr, t: Expr, c: Expr) -> Expr:
        *part, step = tir.unravel_index(c, block)
        if phases is None:
            return read_padded(get_pixel(t, a, b), tiling.get_tap(part, 0, 0), step)
        return phases[*get_pixel(t, a, b), *part, step]

    def make_phases() -> Stage:
        size, taps = tiling.transform.size, tiling.transform.taps
        shape = (grid[0], *(tiles * size + taps - 1 for tiles in grid[1:]), *block)
        return tir.compute(
            "phases", shape, lambda n, h, w, y, x, c: read_padded((n, h, w), (y, x), c)
        )

    phases = make_phases() if needs_input_copy(conv) else None
    weights = _transform_weights(weight, block, tiling, arithmetic, width)
    data_rows, data = _make_transform_stages(
        "data",
        transforms,
        lambda transform, d: transform.transform_input(d),
        (*spans, tile_count, channels),
        read_pixel,
        arithmetic.finish_data,
    )
    c = tir.axis("c", channels)
    products = tir.compute(
        "products",
        (*spans, tile_count, width),
        lambda a, b, t, k: arithmetic.sum_products(data[a, b, t, c], weights[a, b, c, k], c),
    )
    shape = (*tile_shape, tile_count, width)
    result_rows, result = _make_transform_stages(
        "result",
        transforms,
        lambda transform, m: transform.transform_output(m),
        shape,
        lambda *at: products[at],
        arithmetic.finish_result,
    )

    def make_fallback() -> Fallback:
        guard = make_guard_stages(result, weight, tiling, lanes)
        plain_weights = tir.compute("plain_weights", weight.shape, lambda *at: weight[at])
        reduction_axes = (*conv.taps, tir.axis("c", weight.shape[-2]))
        direct = tir.compute(
            "direct",
            (*shape[:-1], filters),
            lambda a, b, t, k: tir.sum(
                read_padded(get_pixel(t, a, b), conv.taps, reduction_axes[-1])
                * tir.cast(plain_weights[*reduction_axes, k], "float32"),
                *reduction_axes,
            ),
        )
        return Fallback(guard, plain_weights, direct)

    fallback = None if arithmetic.instruction else make_fallback()

    def compute_output(n: Expr, y: Expr, x: Expr, a: Expr, b: Expr, k: Expr) -> Expr:
        t = (n * grid[1] + y) * grid[2] + x
        value = result[a, b, t, k]
        if fallback:
            is_rejected = fallback.guard.rejected[t, k // lanes]
            value = tir.where(is_rejected, fallback.direct[a, b, t, k], value)
        at = *tiling.get_output_index(tiling.get_pixel((n, y, x), a, b)), k
        return conv.epilogue(
            tir.cast(value, conv.accumulator_dtype or conv.data.dtype), operands, at
        )

    tiles = tir.compute("tiles", (*grid, *tile_shape, filters), compute_output)
    out = tir.define_stage(
        "image",
        conv.out.shape,
        get_image_axis_names(len(conv.out.shape)),
        lambda at: tiles[*tiling.locate_output(at[:-1]), at[-1]],
    ).strided(conv.out.strides)
    return WinogradStages(
        (image, weight, *operands), phases, weights, data_rows, data, products, result_rows,
        result, fallback, tiles, out,
    )  # fmt: skip

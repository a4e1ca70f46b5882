"""The stages of a convolution or pool that is vectorized over pixels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import tir
from schedules.components.gemm import split_channel_groups
from schedules.workloads.definitions import Conv, Pool
from schedules.workloads.views import View
from tir import Expr, Placeholder, Stage
from tir.ir.stage import get_reduction_identity


class PlanarStages(NamedTuple):
    inputs: tuple[Placeholder, ...]
    copy: Stage | None  # [n, group, c, row phase, column phase, y, x]
    weights: Stage | None  # [group, k, c, *taps]
    out: Stage  # [n, group, k, h, w]


@lru_cache(maxsize=64)
def reshape_to_2d(layer: Conv | Pool) -> Conv | Pool | None:
    """Return `layer` with two spatial axes, or None if it has no such form.

    A pointwise layer becomes a single row.
    """
    rank, views = len(layer.window), (layer.data, layer.out, *layer.epilogue.operands)
    is_pointwise = math.prod(layer.window + layer.strides) == 1 and not layer.has_padding
    sizes = zip(layer.data.shape[1:], layer.out.shape[1:], layer.window, layer.pads, strict=False)
    nontrivial_axes = [
        n for n, axis_sizes in enumerate(sizes) if axis_sizes != (1, 1, 1, (0, 0))
    ] or [0]
    if nontrivial_axes[1:] and not (
        is_pointwise and all(view.merge_axes(1, rank + 1) for view in views)
    ):
        return layer if rank == 2 else None
    axis = nontrivial_axes[0]

    def reshape_to_row(view: View, first: int = 1) -> View:
        merged = view.merge_axes(first, first + rank)
        assert merged is not None
        shape, strides = ((*x[:first], 1, *x[first:]) for x in (merged.shape, merged.strides))
        return replace(merged, shape=shape, strides=strides)

    data, out, *operands = map(reshape_to_row, views)
    layer = replace(layer, data=data, out=out, pads=((0, 0), layer.pads[axis]))
    layer = replace(layer, strides=(1, layer.strides[axis]), dilations=(1, layer.dilations[axis]))
    layer = replace(layer, epilogue=replace(layer.epilogue, operands=tuple(operands)))
    if isinstance(layer, Pool):
        return replace(layer, window=(1, layer.window[axis]))
    return replace(layer, weight=reshape_to_row(layer.weight, 0))


def get_group_sizes(layer: Conv | Pool) -> tuple[int, int, int]:
    """Return the group count of `layer`, and the channel and filter counts per group."""
    groups = layer.groups if isinstance(layer, Conv) else layer.out.channel_count
    return groups, layer.data.channel_count // groups, layer.out.channel_count // groups


def compute_tap_phases(layer: Conv | Pool, flat: bool) -> tuple[Expr, Expr]:
    """Return the row and column phases, which select the plane of the copy that a tap reads."""
    steps = zip(layer.taps, layer.dilations, layer.strides, strict=True)
    row, column = (tap * dilation % stride for tap, dilation, stride in steps)
    return row, layer.taps[1] if flat else column


def make_planar_stages(layer: Conv | Pool, copied: bool, flat: bool) -> PlanarStages:
    """Define the stages of `layer`, reading a copy of its input if `copied`.

    The copy includes the padding, and has one plane per phase of the stride, so that taps read
    contiguously. A `flat` copy has one plane per column of the window instead. Its rows are then as
    long as the output's, so that a vector may cross a row boundary.
    """
    groups, channels, filters = get_group_sizes(layer)

    def split_into_planes(view: View) -> View:
        split = split_channel_groups(view, groups)
        shape, strides = ((x[0], *x[3:], *x[1:3]) for x in (split.shape, split.strides))
        return replace(view, shape=shape, strides=strides)

    data, out = split_into_planes(layer.data).make_placeholder("data"), split_into_planes(layer.out)
    epilogue = replace(
        layer.epilogue, operands=tuple(map(split_into_planes, layer.epilogue.operands))
    )
    operands, c, taps = epilogue.make_placeholders(), tir.axis("c", channels), layer.taps
    pad_value = (
        layer.pad_value
        if isinstance(layer, Conv)
        else get_reduction_identity(layer.kind, data.dtype).value
    )
    tap_offsets = [tap * dilation for tap, dilation in zip(taps, layer.dilations, strict=True)]
    row_stride, column_stride = layer.strides
    phases = compute_tap_phases(layer, flat)
    shifts = (
        tap_offsets[0] // row_stride,
        tir.ir.index.const(0) if flat else tap_offsets[1] // column_stride,
    )

    def read_input(plane: Sequence[Expr], y: Expr, x: Expr, row: Expr, column: Expr) -> Expr:
        indices = layer.compute_input_index(0, y, row), layer.compute_input_index(1, x, column)
        return data.padded(pad_value)[*plane, *indices]

    def compute_copy(at: tuple[Expr, ...]) -> Expr:
        *plane, row, column, y, x = at
        column *= layer.dilations[1] if flat else 1
        return read_input(plane, y, x, row, column)

    extents = (size + shift.hi for size, shift in zip(out.shape[3:], shifts, strict=True))
    shape = (*data.shape[:3], *(phase.hi + 1 for phase in phases), *extents)
    copy = tir.define_stage("copy", shape, ("n", "g", "c", "a", "b", "y", "x"), compute_copy)

    def read_tap(at: tuple[Expr, ...]) -> Expr:
        n, g, _, y, x = at
        if copied:
            return copy[n, g, c, *phases, y + shifts[0], x + shifts[1]]
        return read_input((n, g, c), y, x, *tap_offsets)

    def make_output_stage(kind: str, term: Callable[[tuple[Expr, ...]], Expr]) -> Stage:
        def compute_element(at: tuple[Expr, ...]) -> Expr:
            return epilogue(tir.reduce(kind, term(at), c, *taps), operands, at)

        return tir.define_stage("out", out.shape, (*"ngkhw",), compute_element).strided(out.strides)

    if isinstance(layer, Pool):
        pooled = make_output_stage(layer.kind, read_tap)
        return PlanarStages((data, *operands), copy if copied else None, None, pooled)
    weight = layer.weight.make_placeholder("weight")
    weights = tir.define_stage(
        "weights",
        (groups, filters, channels, *layer.window),
        ("g", "k", "c", "r0", "r1"),
        lambda at: weight[*at[3:], at[2], at[0] * filters + at[1]],
    )
    convolved = make_output_stage("add", lambda at: read_tap(at) * weights[*at[1:3], c, *taps])
    return PlanarStages((data, weight, *operands), copy if copied else None, weights, convolved)

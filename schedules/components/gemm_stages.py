"""The stages of a `GemmProblem`, with the reduction in the steps of its register tile."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import tir
from schedules.components.channel_groups import BYTE_PAIR_FACTOR, find_byte_pairs, widen_byte_pair
from schedules.components.copies import make_padded_copy
from schedules.components.gemm import GemmProblem
from schedules.workloads.definitions import multiply_operands
from tir import Expr, Placeholder, Size, Stage, Tensor, sizes
from tir.instructions import pack_elements


class GemmStages(NamedTuple):
    inputs: tuple[Placeholder, ...]
    data: Tensor  # the source of `rows`: the input or its copy
    rows: Stage  # [*batch, m, *taps, c]
    weights: Stage  # [*batch, *taps, c, k], with size 1 where the batch shares them
    out: Stage


def make_gemm_stages(gemm: GemmProblem) -> GemmStages:
    """Define the stages that compute `gemm`."""
    rank, (row_count, _, _, depth) = len(gemm.batch), gemm.extents
    byte_pairs = find_byte_pairs(gemm.data) if gemm.group_size == 2 else None
    data = (gemm.in_place_view or byte_pairs or gemm.data).make_placeholder("data")
    weight_view = gemm.weight
    if not sizes.is_static(gemm.batch):  # packing must not depend on a run-time size
        weight_view = replace(weight_view, shape=(*gemm.weight_batch, *weight_view.shape[rank:]))
    weight, operands = weight_view.make_placeholder("weight"), gemm.epilogue.make_placeholders()
    taps = [tir.axis(f"r{index}", size) for index, size in enumerate(gemm.taps)]
    c = tir.axis("c", depth)
    batch, reduction_names = [f"b{index}" for index in range(rank)], [*map(repr, taps), "c"]
    conv, source = gemm.conv, data if gemm.in_place_view else _make_data_copy(gemm, data)
    if conv is not None and not gemm.in_place_view:
        conv = replace(conv, pads=((0, 0),) * len(conv.pads))

    def read_data(at: tuple[Expr, ...]) -> Expr:
        if conv is None:
            return source[at]
        if gemm.steps_over_last_tap:
            at = (*at, tir.to_index(0))
        pixel = (*at[1:rank], *tir.unravel_index(at[rank], conv.out.shape[rank - 1 : -1]))
        tap_indices = dict(zip(conv.taps, at[rank + 1 : -1], strict=True))
        input_indices = [
            tir.substitute_variables(x, tap_indices)
            for x in conv.compute_input_indices((*pixel, c))
        ]
        pad_value = _pack_step_operand(
            gemm, [tir.const(conv.pad_value, gemm.data.dtype)] * gemm.group_size
        )
        return source.padded(pad_value.value)[*input_indices, at[0], at[-1]]

    def read_weight(at: tuple[Expr, ...]) -> Expr:
        if gemm.steps_over_last_tap:  # the weights past the window are 0
            at = (*at[:-1], tir.to_index(0), at[-1])
        channels = (at[-2] * gemm.group_size + n for n in range(gemm.group_size))
        return _pack_step_operand(gemm, [weight.padded(0)[*at[:-2], x, at[-1]] for x in channels])

    shape = (*gemm.batch, row_count, *gemm.taps, depth)
    rows = tir.define_stage("rows", shape, (*batch, "m", *reduction_names), read_data)
    shape = (*gemm.weight_batch, *gemm.taps, depth, weight.shape[-1])
    weights = tir.define_stage("weights", shape, (*batch, *reduction_names, "k"), read_weight)

    def compute_output(at: tuple[Expr, ...]) -> Expr:
        batch_indices = [x if n != 1 else 0 for x, n in zip(at, gemm.weight_batch, strict=False)]
        a, b = rows[*at[:-1], *taps, c], weights[*batch_indices, *taps, c, at[-1]]
        if gemm.instruction is None:
            accumulator = tir.sum(multiply_operands(a, b, gemm.accumulator_dtype), *taps, c)
        else:
            part = tir.axis("part", gemm.group_size)
            accumulator = tir.sum(gemm.instruction.term(a, b, part), *taps, c, part)
        return gemm.epilogue(tir.cast(accumulator, gemm.result_dtype), operands, at)

    out = tir.define_stage("out", gemm.out.shape, (*batch, "m", "k"), compute_output)
    inputs = (data, weight, *operands)
    return GemmStages(inputs, source, rows, weights, out.strided(gemm.out.strides))


def _pack_step_operand(gemm: GemmProblem, channels: Sequence[Expr]) -> Expr:
    """Return one reduction step's operand: `channels` as a packed group, or a single channel."""
    if gemm.instruction is None:
        return tir.cast(channels[0], gemm.step_dtype)
    is_widened = gemm.instruction.a == "int16"
    return pack_elements([tir.cast(x, "int16") for x in channels] if is_widened else channels)


def _make_data_copy(gemm: GemmProblem, data: Tensor) -> Stage:
    """Return a copy of `data` in the step type of `gemm`, with explicit padding."""
    pads: list[tuple[Size, Size]] = [(0, 0)] * (len(data.shape) - 1)
    pad_value = 0
    if gemm.conv is not None:
        pads[1:-1], pad_value = gemm.conv.pads, gemm.conv.pad_value
        if gemm.steps_over_last_tap:
            before, after = pads[-2]
            pads[-2] = before, after + gemm.extents[3] - gemm.conv.window[-1]
    if data.dtype != gemm.data.dtype:
        pair = pad_value * BYTE_PAIR_FACTOR
        return make_padded_copy("copy", data, pads, pair, pack=lambda x: widen_byte_pair(x[0]))
    pack = partial(_pack_step_operand, gemm)
    return make_padded_copy("copy", data, pads, pad_value, gemm.group_size, pack)

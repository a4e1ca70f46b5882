"""Line-buffered convolutions and pools, whose intermediate images stay in cache."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import tir
from loopwright_runtime import UserError
from schedules.algorithm import Algorithm
from schedules.algorithms.depthwise import Window, is_channelwise
from schedules.components.copies import make_padded_copy, schedule_contiguous_copy
from schedules.components.gemm import MIN_IN_PLACE_CHANNELS
from schedules.components.packing import cache_packed_weights
from schedules.components.register_tile import Tile, choose_tail
from schedules.knobs import check_range, knob, split_knob_entries
from schedules.machine import Machine
from schedules.workloads.definitions import Conv, FusedLayers, Pool, Workload
from tir import Loop, Schedule, Size, Stage, Tensor, sizes

Layer = Conv | Pool
MAX_END_TILE_CANDIDATES = 3  # for the first layer and for the last
MAX_BANDS, MAX_STEP = 16, 16
MAX_WEIGHT_BYTES = 128 * 1024  # per layer, since every row reads all of them
STEP_PENALTY_ROWS = 0.01  # per row of `step`; breaks ties in favor of smaller ring buffers


def _supports_line_buffering(layer: Layer) -> bool:
    """Return whether `layer` can be line-buffered.

    Convolutions that could use Winograd or skip zeros are excluded, since those algorithms save
    more cycles.
    """
    if (
        len(layer.window) != 2
        or {layer.data.dtype, layer.out.dtype} != {"float32"}
        or not layer.out.size
    ):
        return False
    if isinstance(layer, Pool) or is_channelwise(layer):
        return layer.data.strides[-1] == 1
    has_small_weights = layer.weight.constant and layer.weight.typical_size * 4 <= MAX_WEIGHT_BYTES
    return (
        has_small_weights
        and layer.groups == 1
        and (layer.window == (1, 1) or layer.data.channel_count < MIN_IN_PLACE_CHANNELS)
    )


@dataclass(frozen=True)
class Rows(Algorithm):
    """Fused layers computed `step` rows at a time in ring buffers, in `bands` bands per thread.

    `tiles` has each layer's serialized `Tile` or `Window`, such as "6x2 5:inner 4x3".
    """

    name = "rows"

    bands: int = knob("bands")
    step: int = knob("step")
    tiles: str = knob("tiles")

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if not isinstance(workload, FusedLayers) or not all(
            map(_supports_line_buffering, workload.layers)
        ):
            return
        first, *inner, last = (_rank_tiles(layer, machine) for layer in workload.layers)
        options = (
            first[:MAX_END_TILE_CANDIDATES],
            *(tiles[:1] for tiles in inner),
            last[:MAX_END_TILE_CANDIDATES],
        )
        texts = [" ".join(tile.to_string() for tile in row) for row in itertools.product(*options)]
        yield from itertools.starmap(cls, itertools.product((1, 2), (1, 2, 4), texts))

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        if not isinstance(workload, FusedLayers) or not all(
            map(_supports_line_buffering, workload.layers)
        ):
            raise UserError("the kernel is not a fused layer sequence that supports line buffering")
        check_range("bands", self.bands, MAX_BANDS)
        check_range("step", self.step, MAX_STEP)
        for layer, tile in zip(workload.layers, self._parse_tiles(workload), strict=True):
            if isinstance(tile, Window):
                tile.check_legal(layer, machine)
            else:
                tile.check_legal(machine, *_get_max_row_size(layer, machine))

    def _parse_tiles(self, workload: FusedLayers) -> list[Window | Tile]:
        texts = split_knob_entries("tiles", self.tiles, len(workload.layers))
        return [
            Window.parse(text) if is_channelwise(layer) else Tile.parse(text)
            for layer, text in zip(workload.layers, texts, strict=True)
        ]

    def cycles(self, workload: Workload, machine: Machine) -> float:
        assert isinstance(workload, FusedLayers)
        batch, height = (max(size, 1) for size in workload.outputs[0].typical_shape[:2])
        tiled_layers = zip(workload.layers, self._parse_tiles(workload), strict=True)
        total_cycles = sum(_estimate_cycles(layer, tile, machine) for layer, tile in tiled_layers)
        band_count = self.bands * _compute_min_band_count(batch, machine)
        band = (
            math.ceil(height / band_count) + 1 + STEP_PENALTY_ROWS * self.step
        )  # bands overlap by about a row
        return (
            total_cycles
            / batch
            / height
            * band
            * machine.count_tasks_per_thread(batch * band_count)
        )

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        assert isinstance(workload, FusedLayers)
        layers, first = list(workload.layers), workload.layers[0]
        inputs = [first.data.make_placeholder("data")]
        source: Tensor = inputs[0]
        if (
            isinstance(first, Conv)
            and first.data.channel_count < MIN_IN_PLACE_CHANNELS
            and first.has_padding
        ):
            source = make_padded_copy("halo", source, ((0, 0), *first.pads), first.pad_value)
            layers[0] = replace(first, pads=((0, 0), (0, 0)))
        layer_stages = []
        for index, layer in enumerate(layers):
            parameters = layer.make_parameters(f"link{index}_")
            stage = layer.make_stage(f"link{index}", source, parameters)
            layer_stages.append((layer, source, parameters, stage))
            inputs += parameters
            source = stage
        out = layer_stages[-1][-1]
        s = tir.schedule(inputs, [out])
        for (layer, data, parameters, stage), tile in zip(
            layer_stages, self._parse_tiles(workload), strict=True
        ):
            if isinstance(tile, Window):
                s = tile.schedule_nest(s, machine, layer, stage, parameters)
            else:
                s = _schedule_conv(s, machine, tile, stage, data, parameters[0])

        s, band, step = split_into_bands(s, out, machine, self.bands, self.step)
        for layer, _, _, stage in reversed(layer_stages[:-1]):
            s = s.compute_at(stage, step)
            consumer = layers[layers.index(layer) + 1]
            if consumer.window[0] > consumer.strides[0]:
                s = s.store_at(stage, band)
        if isinstance(padded_input := layer_stages[0][1], Stage):
            s = schedule_contiguous_copy(s, machine, padded_input, first.data.strides, step)
        return s


def split_into_bands(
    s: Schedule, out: Stage, machine: Machine, bands_per_thread: int = 1, rows_per_step: int = 1
) -> tuple[Schedule, Loop, Loop]:
    """Split the rows of `out` into `bands_per_thread` bands, in steps of `rows_per_step`.

    Return the schedule, the parallel loop over bands, and the loop over a band's steps.
    """
    n, h = s.loops(out)[:2]
    batch, height = out.shape[:2]
    if isinstance(batch, int):
        min_band_count: Size = _compute_min_band_count(batch, machine)
    else:  # whole images, if the threads can share them evenly
        min_band_count = 1 + (machine.threads - 1) * sizes.minimum(batch % machine.threads, 1)
    band_count = bands_per_thread * min_band_count
    band_height = sizes.clamp((height - 1) // band_count + 1, 1, sizes.get_max(height))
    s = s.split(h, band_height).split(h.inner, rows_per_step).fuse(n, h.outer)
    return s.parallel(tir.fused(n, h.outer)), tir.fused(n, h.outer), h.inner.outer


def _compute_min_band_count(image_count: int, machine: Machine) -> int:
    return machine.threads // math.gcd(machine.threads, image_count)


def _get_max_row_size(layer: Layer, machine: Machine) -> tuple[int, int]:
    """Return the maximum pixel count of one output row, and the vector count of one pixel."""
    *_, width, filters = layer.out.max_shape
    return width, math.ceil(filters / machine.target.lanes)


def _rank_tiles(layer: Layer, machine: Machine) -> Sequence[Window | Tile]:
    if is_channelwise(layer):
        return [Window.choose_fastest(layer, replace(machine, threads=1))[1]]
    tiles = Tile.generate_candidates(machine, *_get_max_row_size(layer, machine))
    return sorted(tiles, key=lambda tile: _estimate_cycles(layer, tile, machine))


def _estimate_cycles(layer: Layer, tile: Window | Tile, machine: Machine) -> float:
    """Return the estimated cycles of `layer` with `tile` on one thread."""
    if isinstance(tile, Window):
        return tile.cycles(layer, replace(machine, threads=1))
    assert isinstance(layer, Conv)
    steps = math.prod(layer.weight.typical_shape[:-1])
    row_cycles = tile.sum_tile_costs(
        layer.out.shape[-2],
        _get_max_row_size(layer, machine)[1],
        lambda part: part.estimate_cycles(machine, steps),
    )
    return math.prod(layer.out.typical_shape[:2]) * row_cycles


def _schedule_conv(
    s: Schedule, machine: Machine, tile: Tile, stage: Stage, data: Tensor, weight: Tensor
) -> Schedule:
    """Schedule the convolution `stage` with `tile` over the pixels of one output row."""
    *_, w, k, r0, r1, c = s.loops(stage)
    lanes = machine.target.lanes
    s = cache_packed_weights(s, weight, stage, tile.vectors * lanes, is_constant=True)
    s = tile.split_loops(s, w, k, lanes, choose_tail(stage.shape[-2]))
    has_few_channels = sizes.get_max(data.shape[-1]) < min(lanes, MIN_IN_PLACE_CHANNELS)
    operand = data if not has_few_channels and data.strides[-1] == 1 else None
    s = tile.schedule_nest(
        s, machine, (k.outer, w.outer), (r0, r1, c), w.inner, k.inner, operand, lanes
    )
    return s.unroll(c) if has_few_channels else s

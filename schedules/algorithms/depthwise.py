"""Depthwise convolution and pooling, vectorized over channels and tiled over a row's pixels."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import tir
from loopwright_runtime import UserError
from schedules.algorithm import Algorithm
from schedules.components.packing import cache_packed_weights
from schedules.components.register_tile import (
    compute_smooth_max,
    estimate_block_count,
    split_extent,
)
from schedules.knobs import check_choice, check_condition, check_range, knob
from schedules.machine import Machine
from schedules.workloads.definitions import Conv, Pool, Workload
from tir import Loop, Schedule, Stage, Tensor, sizes
from tir.ir import dtypes

MAX_UNROLLED_TAPS = 11
MAX_PIXELS = 8
REGISTERS_PER_PIXEL = 3
TEMPORARY_REGISTERS = 4  # needed besides the weights and accumulators
OVERLAPPED_TILES = 2  # whose dependency chains the core executes concurrently
TILE_OVERHEAD_CYCLES = 2
STRIDED_STREAM_SLOWDOWN = 1.5  # of L2 traffic when the channel loop is outermost


def is_channelwise(workload: object) -> bool:
    """Return whether each output channel of `workload` reads exactly one input channel."""
    if isinstance(workload, Conv):
        return workload.groups > 1 and workload.weight.shape[-2] == 1
    return isinstance(workload, Pool)


def _get_lane_count(layer: Conv | Pool, machine: Machine) -> int:
    """Return the lanes per vector for `layer`.

    Only integer max pooling uses lanes narrower than 32 bits.
    """
    keeps_dtype = (
        isinstance(layer, Pool) and layer.kind == "max" and layer.data.dtype in dtypes.INTEGERS
    )
    lanes = machine.get_lane_count(layer.data.dtype)
    return lanes if keeps_dtype else min(lanes, machine.target.lanes)


@dataclass(frozen=True)
class Window(Algorithm):
    """A sliding window that computes one vector of channels for `pixels` pixels at a time.

    With `channels_inner`, memory is read sequentially. Otherwise, weights stay in registers.
    """

    name = "window"

    pixels: int = knob("pixels")
    channels_inner: bool = knob("channels_inner")

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if not isinstance(workload, Conv | Pool) or not is_channelwise(workload):
            return
        if workload.out.size and workload.data.size:
            max_pixels = min(
                workload.out.max_shape[-2],
                MAX_PIXELS,
                machine.target.registers // REGISTERS_PER_PIXEL,
            )
            yield from (cls(n, inner) for n in range(1, max_pixels + 1) for inner in (True, False))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text`, as written by `to_string`."""
        if not (match := re.fullmatch(r"([0-9]{1,3}):(inner|outer)", text)):
            raise UserError(f"a window must be PIXELS:inner or PIXELS:outer, not {text[:20]!r}")
        return cls(int(match[1]), match[2] == "inner")

    def to_string(self) -> str:
        """Serialize this configuration for the knob of a fused-layer algorithm."""
        return f"{self.pixels}:{'inner' if self.channels_inner else 'outer'}"

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        check_condition(
            any(self.space(workload, machine)),
            "the kernel is not a non-empty depthwise convolution or pool",
        )
        check_range("pixels", self.pixels, min(workload.outputs[0].max_shape[-2], MAX_PIXELS))
        check_choice("channels_inner", self.channels_inner, (False, True))

    @classmethod
    def choose_fastest(cls, layer: Conv | Pool, machine: Machine) -> tuple[float, Self]:
        """Return (estimated cycles, configuration) for the fastest configuration of `layer`."""
        candidates = cls.space(layer, machine)
        return min(
            ((candidate.cycles(layer, machine), candidate) for candidate in candidates),
            key=lambda x: x[0],
        )

    def cycles(self, workload: Workload, machine: Machine) -> float:
        assert isinstance(workload, Conv | Pool)
        target, taps = machine.target, math.prod(workload.window)
        *rows, width, channels = workload.out.typical_shape
        weight_count = taps * isinstance(workload, Conv)
        weights_in_registers = (
            not self.channels_inner
            and weight_count + self.pixels + TEMPORARY_REGISTERS <= target.registers
        )
        lanes, multiplier = (
            _get_lane_count(workload, machine),
            channels // workload.data.channel_count,
        )
        gather_cycles = lanes * (lanes % multiplier > 0 and multiplier % lanes > 0)

        def estimate_tile_cycles(pixels: int) -> float:
            columns = min(
                (pixels - 1) * workload.strides[-1] + workload.window[-1],
                pixels * workload.window[-1],
            )
            loads = taps // workload.window[-1] * columns + (
                0 if weights_in_registers else weight_count
            )
            limits = (
                pixels * taps / target.fma_pipes,
                loads / target.loads_per_cycle,
                taps * target.fma_latency / OVERLAPPED_TILES,
            )
            return (
                compute_smooth_max(limits) + pixels + TILE_OVERHEAD_CYCLES + gather_cycles * loads
            )

        tile_counts: Sequence[tuple[int, float]] = split_extent(width, self.pixels)
        if not isinstance(workload.out.shape[-2], int):  # a tail costs about as much as a full tile
            tile_counts = [(self.pixels, estimate_block_count(workload.out.shape[-2], self.pixels))]
        row_cycles = sum(count * estimate_tile_cycles(pixels) for pixels, count in tile_counts)
        vectors = math.ceil(channels / lanes)
        transferred_bytes = (
            workload.data.typical_size + workload.out.typical_size
        ) * dtypes.get_itemsize(workload.data.dtype)
        memory_cycles = machine.estimate_l2_cycles(transferred_bytes) * (
            1 if self.channels_inner else STRIDED_STREAM_SLOWDOWN
        )
        return (row_cycles * vectors * math.prod(rows) + memory_cycles) / min(
            machine.threads, max(math.prod(rows), 1)
        )

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        assert isinstance(workload, Conv | Pool)
        inputs, (out,) = workload.make_definition()
        s = tir.schedule(inputs, [out])
        rows = s.loops(out)[: len(out.shape) - 2]
        s = self.schedule_nest(s, machine, workload, out, inputs[1:]).fuse(*rows)
        if machine.should_parallelize(
            sizes.get_max(workload.out.size) * math.prod(workload.window) / machine.target.lanes
        ):
            s = s.parallel(tir.fused(*rows))
        return s

    def schedule_nest(
        self,
        s: Schedule,
        machine: Machine,
        layer: Conv | Pool,
        stage: Stage,
        parameters: Sequence[Tensor],
    ) -> Schedule:
        """Schedule `stage`, which computes `layer`, except for its loops over rows."""
        reduction_rank = len(layer.window) + isinstance(layer, Conv)
        *_, w, k = s.loops(stage)[:-reduction_rank]
        taps: Sequence[Loop] = s.loops(stage)[-reduction_rank:]
        lanes = _get_lane_count(layer, machine)
        s = s.split(w, self.pixels, "peel").split(k, lanes, "peel")
        outer_loops = (w.outer, k.outer) if self.channels_inner else (k.outer, w.outer)
        s = s.reorder(*outer_loops, *taps, w.inner, k.inner).unroll(w.inner).vectorize(k.inner)
        if math.prod(layer.window) <= MAX_UNROLLED_TAPS:
            s = s.unroll(*taps)
        elif layer.window[-1] <= MAX_UNROLLED_TAPS:
            s = s.unroll(taps[len(layer.window) - 1])
        if isinstance(layer, Conv):
            s = cache_packed_weights(s, parameters[0], stage, lanes, layer.weight.constant)
        return s

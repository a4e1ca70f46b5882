"""The Winograd schedule: both transforms and the GEMM, fused over blocks of tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import tir
from loopwright_runtime import UserError
from schedules.algorithm import Algorithm
from schedules.algorithms.depthwise import Window, is_channelwise
from schedules.algorithms.direct import Direct
from schedules.algorithms.skip_zeros import SkipZeros
from schedules.algorithms.winograd.arithmetic import INTEGER_DTYPES, Arithmetic, IntegerArithmetic
from schedules.algorithms.winograd.stage_schedules import (
    count_channels,
    is_integer,
    prefetch_signals,
    schedule_input_transform,
    schedule_line_buffer,
    schedule_output_transform,
    schedule_space_to_depth,
    set_padded_layout,
)
from schedules.algorithms.winograd.stages import (
    WinogradStages,
    make_winograd_stages,
    needs_input_copy,
)
from schedules.algorithms.winograd.tiling import SignalTiling, Tiling, get_tiling_class
from schedules.algorithms.winograd.transforms import (
    INTERPOLATION_POINTS,
    IntegerTransform,
    Transform,
)
from schedules.components.channel_groups import find_widened_dot_product
from schedules.components.packing import pack_weights
from schedules.components.register_tile import (
    Tile,
    balance_block_size,
    choose_tail,
    compute_smooth_max,
    list_block_sizes,
)
from schedules.knobs import (
    check_choice,
    check_condition,
    check_range,
    knob,
    optional_knob,
    split_knob_entries,
)
from schedules.machine import Machine
from schedules.size_samples import move_typical_sizes
from schedules.workloads.definitions import Conv, FusedLayers, Pool, Workload
from tir import Loop, Schedule, Size, sizes
from tir.scheduling.loops import Tail

MIN_CHANNELS = 8
MIN_MULTIPLICATION_RATIO = 1.25  # of direct convolution to Winograd
MAX_TILE_CANDIDATES = 8
BLOCK_SIZES = (4, 6, 12, 18, 28, 50, 100)  # tiles
DIRECT_VARIANT_POSITIONS = (-0.75, -0.4)  # as `move_typical_sizes` takes them
MAX_DIRECT_VECTORS = 4  # the tile width of a direct variant
MAX_BLOCK = 256  # tiles; bounds per-thread scratch memory
COPY_ELEMENTS_PER_CYCLE = 4  # of an input with contiguous channels
PREFETCH_L2_FRACTION = 0.25  # weights that occupy more of L2 than this are prefetched


def _make_arithmetic(conv: Conv, span: int, machine: Machine) -> Arithmetic:
    transform = _make_tiling(conv, span).transform
    if isinstance(transform, IntegerTransform):
        return IntegerArithmetic(
            transform, find_widened_dot_product(machine.target, *INTEGER_DTYPES)
        )
    return Arithmetic(transform)


def _make_tiling(conv: Conv, span: int) -> Tiling:
    tiling_class = get_tiling_class(conv)
    transform_class = IntegerTransform if is_integer(conv) else Transform
    return tiling_class(conv, transform_class(span, tiling_class.count_taps(conv, span)))


def _count_steps(conv: Conv, span: int) -> int:
    """Return the length of the GEMM's reduction: channels, or pairs of them for integers."""
    group_size, part_counts = 2 if is_integer(conv) else 1, _make_tiling(conv, span).part_counts
    return math.ceil(conv.weight.typical_shape[-2] / group_size) * math.prod(part_counts)


def _add_scratch_registers(conv: Conv, machine: Machine) -> Machine:
    dot = _make_arithmetic(conv, min(INTERPOLATION_POINTS), machine).instruction
    return replace(machine, scratch_registers=dot.scratch_registers) if dot else machine


def _count_vectors(conv: Conv, machine: Machine) -> int:
    return math.ceil(conv.out.channel_count / machine.target.lanes)


def _count_tiles(conv: Conv, consumer: Conv | Pool | None, span: int) -> Size:
    """Return the number of tiles that are divided into blocks: one row if there is a `consumer`."""
    grid = _make_tiling(conv, span).grid
    return grid[-1] if consumer else sizes.compute_product(grid)


def _unpack_layers(workload: Workload) -> tuple[Conv | None, Conv | Pool | None]:
    """Return the convolution of `workload` and its fused channelwise consumer, or None for each."""
    layers = workload.layers if isinstance(workload, FusedLayers) else (workload,)
    if (
        not isinstance(layers[0], Conv)
        or len(layers) > min(len(layers[0].window), 2)  # A consumer reads rows of an image.
        or not all(map(is_channelwise, layers[1:]))
    ):
        return None, None
    return layers[0], workload.layers[1] if isinstance(workload, FusedLayers) and layers[
        1:
    ] else None


def _is_applicable(conv: Conv, span: int, machine: Machine) -> bool:
    tiling = _make_tiling(conv, span)
    if conv.groups != 1 or not tiling.is_supported or (is_integer(conv) and len(conv.window) == 1):
        return False
    if not (conv.weight.constant and conv.weight.finite):
        return False
    if not _make_arithmetic(conv, span, machine).supports_convolution(conv):
        return False
    if conv.winograd_rejection is not None:
        return False
    size, tile_size = tiling.transform.size, math.prod(x.size for x in tiling.transforms)
    multiplication_count = math.prod(tiling.part_counts) * tiling.plane_count
    multiplication_ratio = math.prod(conv.window) * tile_size / multiplication_count
    has_enough_channels = min(count_channels(conv), conv.out.channel_count) >= MIN_CHANNELS
    return (
        1 < size < span
        and multiplication_ratio >= MIN_MULTIPLICATION_RATIO
        and has_enough_channels
        and conv.out.size * conv.data.size != 0
    )


@dataclass(frozen=True)
class Winograd(Algorithm):
    """Winograd convolution. `span` is the transformed tile size: 6 for F(4, 3), 4 for F(2, 3).

    A task transforms `block` tiles. For one of `slices` partitions of the filters, it then runs the
    GEMM and the output transform, one register tile width at a time. With a fused consumer, each
    block lies within one row of tiles.
    """

    name = "winograd"
    may_overwrite_operands = True
    min_uncalibrated_saving = 0.2

    span: int = knob("span")
    rows: int = knob("rows")
    vectors: int = knob("vectors")
    block: int = knob("block")
    slices: int = knob("slices")
    unroll: int = optional_knob("unroll", 1, 2, 4)  # reduction steps
    window: str = optional_knob("window", "")  # the serialized `Window` of a fused consumer

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        conv, consumer = _unpack_layers(workload)
        if conv is None:
            return
        vectors, machine = _count_vectors(conv, machine), _add_scratch_registers(conv, machine)
        window = Window.choose_fastest(consumer, machine)[1].to_string() if consumer else ""
        spans = get_tiling_class(conv).spans
        for span in (span for span in spans if _is_applicable(conv, span, machine)):
            tile_count = _count_tiles(conv, consumer, span)
            blocks = (
                list_block_sizes(tile_count, BLOCK_SIZES, machine)
                if isinstance(tile_count, int)
                else sorted({min(block, sizes.get_max(tile_count)) for block in BLOCK_SIZES})
            )
            for block in blocks:
                tiles = Tile.rank_candidates(machine, block, vectors, _count_steps(conv, span))
                for tile in tiles[:MAX_TILE_CANDIDATES]:
                    max_slices = (
                        1 if consumer else min(machine.threads, math.ceil(vectors / tile.vectors))
                    )
                    yield from (
                        cls(span, tile.rows, tile.vectors, block, n, window=window)
                        for n in sorted({1, max_slices})
                    )

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        conv, consumer = _unpack_layers(workload)
        if conv is None:
            raise UserError("the kernel is not a convolution")
        check_condition(conv.winograd_rejection is None, str(conv.winograd_rejection))
        check_choice("span", self.span, list(get_tiling_class(conv).spans))
        check_condition(
            _is_applicable(conv, self.span, machine),
            f"span={self.span} does not apply to this convolution",
        )
        max_tile_count = sizes.get_max(_count_tiles(conv, consumer, self.span))
        check_range("block", self.block, min(max_tile_count, MAX_BLOCK))
        vectors = _count_vectors(conv, machine)
        Tile(self.rows, self.vectors).check_legal(machine, self.block, vectors)
        check_range("slices", self.slices, 1 if consumer else math.ceil(vectors / self.vectors))
        check_choice("unroll", self.unroll, (1, 2, 4))
        if consumer is None:
            check_choice("window", self.window, ("",))
        else:
            Window.parse(*split_knob_entries("window", self.window, 1)).check_legal(
                consumer, machine
            )

    def list_size_variants(self, workload: Workload, machine: Machine) -> Iterator[Algorithm]:
        """Yield variants for small images: fewer tile rows, filter partitions, or `Direct`.

        A direct convolution reads fewer weights, and shares them with the guard's fallback.
        """
        conv, consumer = _unpack_layers(workload)
        assert conv is not None
        if consumer is None and not isinstance(_count_tiles(conv, None, self.span), int):
            pass_count = math.ceil(_count_vectors(conv, machine) / self.vectors)
            for rows in range(self.rows, 0, -1):
                for slices in sorted({1, min(machine.threads, pass_count)}):
                    yield replace(self, rows=rows, slices=slices)
            if conv.data.dtype == conv.weight.dtype == "float32" and not needs_input_copy(conv):
                yield from _list_direct_variants(conv, machine)

    def _can_vary_knob(self, knob: str, workload: Workload, machine: Machine) -> bool:
        return machine.target.broadcast != "lane"

    def _compute_block_size(
        self, conv: Conv, consumer: Conv | Pool | None, machine: Machine, is_typical: bool = False
    ) -> Size:
        """Return the number of tiles per block, at the typical sizes if `is_typical`.

        A run-time count is divided evenly among the threads, in whole register tiles.
        """
        tile_count = _count_tiles(conv, consumer, self.span)
        if isinstance(tile_count, int):
            return self.block
        threads = 1 if consumer else machine.threads // math.gcd(machine.threads, self.slices)
        max_height = math.ceil(self.block / self.rows)
        height = sizes.ceildiv(
            sizes.get_typical(tile_count) if is_typical else tile_count, self.rows
        )
        return self.rows * balance_block_size(height, max_height, threads)

    def cycles(self, workload: Workload, machine: Machine) -> float:
        conv, consumer = _unpack_layers(workload)
        assert conv is not None
        grid = [max(sizes.get_typical(count), 1) for count in _make_tiling(conv, self.span).grid]
        block = sizes.get_typical(
            self._compute_block_size(conv, consumer, machine, is_typical=True)
        )
        if consumer is None:
            block_count = math.ceil(math.prod(grid) / block)
            task_count, other_cycles = (
                machine.count_tasks_per_thread(block_count * self.slices),
                0.0,
            )
        else:
            band_overlap = machine.threads > 1
            row_count = machine.count_tasks_per_thread(grid[0] * grid[1]) + band_overlap
            task_count = row_count * math.ceil(grid[2] / block)
            other_cycles = Window.choose_fastest(consumer, machine)[0]
        if needs_input_copy(conv):
            copy_rate = COPY_ELEMENTS_PER_CYCLE if conv.data.strides[-1] == 1 else 1
            other_cycles += conv.data.typical_size / copy_rate / machine.threads
            # A large copy is evicted to memory, and is read back a tile at a time.
            copy_bytes, costs = (
                (2 if is_integer(conv) else 4) * conv.data.typical_size,
                machine.costs,
            )
            miss_rate = machine.estimate_l2_miss_rate(copy_bytes / costs.winograd_copy_cache_ratio)
            spill_cycles = costs.winograd_copy_slowdown * machine.estimate_memory_cycles(copy_bytes)
            other_cycles += spill_cycles * miss_rate / machine.threads
        cold_cycles, warm_cycles = self._estimate_task_cycles(conv, block, machine)
        return cold_cycles + (task_count - 1) * warm_cycles + other_cycles

    def _estimate_task_cycles(
        self, conv: Conv, block: int, machine: Machine
    ) -> tuple[float, float]:
        """Return the cycles of a thread's first task (weights in DRAM) and of each later task."""
        target, channels = machine.target, _count_steps(conv, self.span)
        plane_count = _make_tiling(conv, self.span).plane_count
        vectors = _count_vectors(conv, machine)
        pass_count = math.ceil(math.ceil(vectors / self.vectors) / self.slices)
        filter_fraction = pass_count / math.ceil(
            vectors / self.vectors
        )  # of the filters, in the largest slice
        streaming = not machine.fits_in_l1(channels * self.vectors * target.vector_bytes)
        tile = Tile(self.rows, self.vectors)
        gemm_cycles = tile.sum_tile_costs(
            block, vectors, lambda t: t.estimate_cycles(machine, channels, streaming=streaming)
        )
        gemm_cycles *= plane_count * filter_fraction
        weight_bytes = plane_count * channels * vectors * target.vector_bytes * filter_fraction
        product_bytes = plane_count * block * self.vectors * target.vector_bytes
        working_set = plane_count * block * channels * 4 + product_bytes
        l3_bytes = working_set * pass_count * machine.estimate_l2_miss_rate(working_set)
        l3_bytes += weight_bytes * machine.estimate_l2_miss_rate(working_set + weight_bytes)
        costs, exposed_fraction = target.costs, target.costs.winograd_exposed_transfer_fraction
        transform_cycles = costs.winograd_input_cycles * math.ceil(channels / target.lanes)
        transform_cycles += costs.winograd_output_cycles * vectors * filter_fraction
        l3_cycles = machine.estimate_l3_cycles(l3_bytes)
        sharing_cycles = machine.estimate_l3_cycles(working_set * (self.slices > 1))
        overhead = plane_count * block * transform_cycles + l3_cycles * exposed_fraction
        overhead += (
            machine.estimate_l2_cycles(weight_bytes) * exposed_fraction
            + sharing_cycles * costs.winograd_exposed_sharing_fraction
        )
        if not machine.fits_in_l1(product_bytes / 2):
            overhead += machine.estimate_l2_cycles(product_bytes * pass_count) * exposed_fraction
        slowdown = costs.winograd_streaming_slowdown if streaming else 1
        memory_cycles = machine.estimate_memory_cycles(weight_bytes) * slowdown
        return (
            overhead + compute_smooth_max([gemm_cycles, memory_cycles]),
            overhead + compute_smooth_max([gemm_cycles, l3_cycles]),
        )

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        conv, consumer = _unpack_layers(workload)
        assert conv is not None
        lanes, tiling = machine.target.lanes, _make_tiling(conv, self.span)
        arithmetic = _make_arithmetic(conv, self.span, machine)
        stages = make_winograd_stages(tiling, arithmetic, lanes)
        if consumer is None:
            s = tir.schedule(stages.inputs, [stages.out]).inline(stages.tiles)
            k = s.loops(stages.out)[-1]
            s, t, pixels = tiling.split_output(s, stages.out)
        else:
            s = schedule_line_buffer(stages, consumer, Window.parse(self.window), machine)
            _, _, t, a, b, k = s.loops(stages.tiles)
            pixels = a, b
        pass_count = math.ceil(conv.out.channel_count / lanes / self.vectors)
        block = self._compute_block_size(conv, consumer, machine)
        tile_count = _count_tiles(conv, consumer, self.span)
        s = s.split(t, block, "peel" if isinstance(tile_count, int) else "guard").split(
            k, self.vectors * lanes, "peel"
        )
        s = s.split(k.outer, math.ceil(pass_count / self.slices)).split(k.inner, lanes, "peel")
        filters, vector, lane = k.outer.inner, k.inner.outer, k.inner.inner
        s = s.reorder(k.outer.outer, t.outer, filters, t.inner, vector, *pixels, lane)
        s, task = s.fuse(k.outer.outer, t.outer), tir.fused(k.outer.outer, t.outer)
        s = s.unroll(*pixels).vectorize(lane)
        s = schedule_output_transform(s if consumer else s.parallel(task), stages, vector, lanes)
        if stages.fallback and not isinstance(tile_count, int):  # as a direct variant reads them
            s = pack_weights(
                s, stages.fallback.plain_weights, _get_direct_vector_count(conv, machine) * lanes
            )
        if arithmetic.instruction:
            s = s.tensorize(s.loops(stages.products)[-1], arithmetic.instruction)
        s = self._schedule_gemm(s, machine, stages, filters, choose_tail(tile_count))
        if isinstance(tiling, SignalTiling):
            s = prefetch_signals(s, stages, tiling, self.block)
        s = schedule_input_transform(s, stages, task, lanes)
        return (
            s if stages.phases is None else schedule_space_to_depth(s, conv, stages.phases, lanes)
        )

    def _schedule_gemm(
        self, s: Schedule, machine: Machine, stages: WinogradStages, at: Loop, tail: Tail
    ) -> Schedule:
        lanes, tile = machine.target.lanes, Tile(self.rows, self.vectors)
        a, b, t, k, c = s.loops(stages.products)
        s = set_padded_layout(s.compute_at(stages.products, at), stages.products, lanes)
        s = s.split(t, self.rows, tail)
        nest = (a, b, t.outer), (c,), t.inner, k
        s = tile.schedule_nest(s, machine, *nest, stages.data, lanes, unroll=self.unroll)
        s = pack_weights(s, stages.weights, self.vectors * lanes).precompute(stages.weights)
        if sizes.get_max(stages.weights.size) * 4 > machine.target.l2_bytes * PREFETCH_L2_FRACTION:
            s = s.prefetch(
                stages.weights, b, tile.get_step_loop(s, c), level=machine.target.prefetch_level
            )
        a, b, c, k = s.loops(stages.weights)
        return s.split(k, 4).reorder(c, k.outer, a, b, k.inner).unroll(b).vectorize(k.inner)


def _get_direct_vector_count(conv: Conv, machine: Machine) -> int:
    return min(_count_vectors(conv, machine), MAX_DIRECT_VECTORS)


def _list_direct_variants(conv: Conv, machine: Machine) -> Iterator[Algorithm]:
    """Yield the fastest direct configurations for small sizes that read `plain_weights`' layout."""
    vectors = _get_direct_vector_count(conv, machine)
    pixel_count = sizes.get_max(sizes.compute_product(conv.out.shape[1:-1]))
    max_rows = machine.costs.address_register_count
    tiles = Tile.generate_candidates(machine, pixel_count, vectors, max_rows=max_rows)
    rows = max(tile.rows for tile in tiles if tile.vectors == vectors)
    samples = [move_typical_sizes(conv, position) for position in DIRECT_VARIANT_POSITIONS]
    for algorithm in (Direct, SkipZeros):
        if first := next(algorithm.space(conv, machine), None):
            tallest = replace(first, rows=rows, vectors=vectors)
            candidates = list(tallest.list_size_variants(conv, machine))
            for sample in samples if candidates else ():
                cycles = {x: x.cycles(sample, machine) for x in candidates}
                yield min(cycles, key=cycles.__getitem__)

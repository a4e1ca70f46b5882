"""Convolution and pooling of channels-first images, vectorized over pixels."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import tir
from schedules.algorithm import Algorithm
from schedules.algorithms.planar.stages import (
    compute_tap_phases,
    get_group_sizes,
    make_planar_stages,
    reshape_to_2d,
)
from schedules.components.packing import pack_weights
from schedules.components.register_tile import (
    Tile,
    compute_smooth_max,
    split_extent,
)
from schedules.knobs import check_choice, check_condition, check_range, knob
from schedules.machine import Machine
from schedules.workloads.definitions import Conv, Pool, Workload
from schedules.workloads.views import View
from tir import MAX_SHUFFLED_STRIDE, Loop, Schedule, Size, Stage, sizes
from tir.scheduling.loops import Tail

BLOCK_SIZES = (64, 200, 800, 3200)  # pixels
MAX_BLOCK = 16384  # pixels; bounds per-thread scratch memory
MAX_FILTERS, MAX_VECTORS = 12, 8  # in a tile
MAX_UNROLLED_MULTIPLIES = 100
MAX_UNROLLED_COPIES = 8  # vectors in a row, whose masks are then constants
MAX_WIDTH_TO_TYPICAL_RATIO = 2  # a longer symbolic row is divided among tasks
TASK_CYCLES = 30
DYNAMIC_ROW_CYCLES = 30  # per copied row, for masks that are computed at run time
TILE_OVERHEAD_CYCLES = 4
TEMPORARY_REGISTERS = 2  # needed besides the accumulators and data vectors
MIN_GROUP_TASKS = 8  # groups are merged into tasks only while this many tasks remain
GATHER_COST_PER_LANE = 1.5  # in contiguous accesses
EMULATED_MASK_COST_PER_LANE = 2  # on targets without masked loads
UNALIGNED_PENALTY_BYTES = 128  # the vector size at which an unaligned load costs double
SINGLE_CHANNEL_LATENCY_FRACTION = 0.5  # short dependency chains of adjacent tiles overlap
MULTI_STREAM_SLOWDOWN = 4  # of short reads from many planes, relative to one sequential stream


def _get_2d_layer(workload: Workload) -> Conv | Pool:
    assert isinstance(workload, Conv | Pool)
    layer = reshape_to_2d(workload)
    assert layer is not None
    return layer


def _is_planar(workload: Workload) -> bool:
    if not isinstance(workload, Conv | Pool) or (layer := reshape_to_2d(workload)) is None:
        return False
    if any(view.dtype != "float32" or not view.size for view in (*layer.inputs, layer.out)):
        return False
    return math.prod(layer.out.max_shape[1:3]) > 1 and _is_small_stride(
        _get_pixel_stride(layer.out)
    )


def _is_small_stride(stride: Size) -> bool:
    return isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED_STRIDE


def _choose_task_tail(extent: Size) -> Tail:
    """Return the tail strategy for splitting `extent` into tasks.

    A peeled tail of a symbolic extent would not have a constant length.
    """
    return "peel" if isinstance(extent, int) else "guard"


def _has_dynamic_width(layer: Conv | Pool) -> bool:
    return not isinstance(layer.out.shape[2], int)


def _can_flatten(layer: Conv | Pool) -> bool:
    views = (layer.out, *layer.epilogue.operands)
    return sizes.is_static(layer.out.shape[1:]) and all(view.merge_axes(1, 3) for view in views)


def _get_pixel_stride(view: View) -> Size:
    """Return the stride between adjacent pixels of `view`."""
    return view.strides[2] or view.strides[1]


def _estimate_access_cost(step: Size, machine: Machine) -> float:
    """Return the cost of a vector access with lane stride `step`, in contiguous accesses."""
    if step in (0, 1):
        return 1
    shuffled = _is_small_stride(step) and machine.target.masked_memory
    return abs(sizes.get_typical(step)) if shuffled else GATHER_COST_PER_LANE * machine.target.lanes


@dataclass(frozen=True)
class Planar(Algorithm):
    """Tasks of about `block` pixels, in tiles of `filters` by `rows` by `vectors`.

    With `flat`, vectors cross row boundaries. With `copied`, a task first copies its input.
    """

    name = "planar"

    filters: int = knob("filters")
    rows: int = knob("rows")
    vectors: int = knob("vectors")
    block: int = knob("block")
    flat: bool = knob("flat")
    copied: bool = knob("copied")

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        if not _is_planar(workload):
            return
        layer = _get_2d_layer(workload)
        _, height, width, _ = layer.out.max_shape
        lanes, filters = machine.target.lanes, get_group_sizes(layer)[2]
        may_flatten = height > 1 and width % lanes and _can_flatten(layer)
        blocks = sorted({min(block, height * width) for block in BLOCK_SIZES})
        for flat in (False, True) if may_flatten else (False,):
            vector_count = math.ceil(width * (height if flat else 1) / lanes)
            tiles = cls._list_tile_shapes(machine, filters, 1 if flat else height, vector_count)
            copies = (False, True) if cls._can_read_in_place(layer, flat, machine) else (True,)
            for tile, block, copied in itertools.product(tiles, blocks, copies):
                yield cls(*tile, block, flat, copied)

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        check_condition(
            _is_planar(workload),
            "the kernel is not a float32 convolution or pool with channels-first output",
        )
        layer = _get_2d_layer(workload)
        _, height, width, _ = layer.out.max_shape
        can_flatten = height > 1 and _can_flatten(layer)
        check_choice("flat", self.flat, (False, True) if can_flatten else (False,))
        can_read_in_place = self._can_read_in_place(layer, self.flat, machine)
        check_choice("copied", self.copied, (False, True) if can_read_in_place else (True,))
        check_range("filters", self.filters, min(get_group_sizes(layer)[2], MAX_FILTERS))
        check_range("rows", self.rows, 1 if self.flat else min(height, MAX_VECTORS))
        vector_count = math.ceil(width * (height if self.flat else 1) / machine.target.lanes)
        check_range("vectors", self.vectors, min(vector_count, MAX_VECTORS // self.rows))
        check_range("block", self.block, min(height * width, MAX_BLOCK))

    @staticmethod
    def _can_read_in_place(layer: Conv | Pool, flat: bool, machine: Machine) -> bool:
        """Return whether vectors can be loaded from the input of `layer` without a copy."""
        if layer.has_padding:
            return False
        row = layer.out.shape[2] * layer.strides[1] * layer.data.strides[2]
        return not flat or layer.strides[0] * layer.data.strides[1] == row

    @staticmethod
    def _list_tile_shapes(
        machine: Machine, filters: int, rows: int, vectors: int
    ) -> list[tuple[int, int, int]]:
        """Return candidate (filters, rows, vectors) tile shapes.

        Each has the largest filter count that fits in registers and partitions `filters` evenly.
        """
        tiles = []
        for width in range(1, min(vectors, MAX_VECTORS) + 1):
            allows_multiple_rows = width == vectors or filters == 1
            for height in range(
                1, min(rows, MAX_VECTORS // width) + 1 if allows_multiple_rows else 2
            ):
                free_registers = machine.target.registers - TEMPORARY_REGISTERS - width * height
                if max_filters := min(free_registers // (width * height), MAX_FILTERS):
                    tiles.append(
                        (math.ceil(filters / math.ceil(filters / max_filters)), height, width)
                    )
        return tiles

    def _compute_task_shape(self, layer: Conv | Pool, machine: Machine) -> tuple[int, int, int]:
        """Return the group, row and column counts of one task."""
        (groups, channels, _), (_, height, width, _) = get_group_sizes(layer), layer.out.max_shape
        tile_width = self.vectors * machine.target.lanes
        if not sizes.is_static(layer.out.shape[1:]):
            typical_width = max(layer.out.typical_shape[2], 1)
            columns = min(self.block, MAX_WIDTH_TO_TYPICAL_RATIO * typical_width)
            rows = self.rows * max(self.block // typical_width // self.rows, 1)
            return 1, min(rows, height), min(math.ceil(columns / tile_width) * tile_width, width)

        def choose_block_size(size: int, target_size: float, unit: int) -> int:
            return min(size, unit * math.ceil(size / math.ceil(size / target_size) / unit))

        if width > self.block and not self.flat:
            return (
                1,
                self.rows,
                choose_block_size(width, self.block, tile_width),
            )
        groups_per_task = max(
            1, min(groups // MIN_GROUP_TASKS, self.block // (height * width * channels))
        )
        return (
            groups_per_task,
            choose_block_size(height, max(self.block / width, 1), self.rows),
            width,
        )

    def _estimate_load_fraction(self, layer: Conv | Pool, rows: int) -> float:
        """Return the fraction of loads that remain when `rows` rows reuse them across taps."""
        taps = layer.window[0]
        if self.filters * self.rows * self.vectors * taps > MAX_UNROLLED_MULTIPLIES:
            return 1
        input_rows = {
            y * layer.strides[0] + r * layer.dilations[0] for y in range(rows) for r in range(taps)
        }
        return len(input_rows) / (rows * taps)

    @classmethod
    def estimate_layout_cycles(cls, workload: Workload, machine: Machine) -> float:
        """Return 0, because `cycles` already accounts for the strides of `workload`."""
        return 0

    def cycles(self, workload: Workload, machine: Machine) -> float:
        layer, target = _get_2d_layer(workload), machine.target
        (groups, channels, filters), taps = get_group_sizes(layer), math.prod(layer.window)
        batch, height, width, _ = (max(size, 1) for size in layer.out.typical_shape)
        groups_per_task, rows, columns = self._compute_task_shape(layer, machine)
        lanes, rows, columns = target.lanes, min(rows, height), min(columns, width)
        read_cost = _estimate_access_cost(
            layer.data.strides[2] * layer.strides[1] or _get_pixel_stride(layer.data), machine
        )
        row_phase_count, column_phase_count = (
            phase.hi + 1 for phase in compute_tap_phases(layer, self.flat)
        )
        spans = [
            (n - 1) * dilation for n, dilation in zip(layer.window, layer.dilations, strict=True)
        ]
        row_count = (
            channels * row_phase_count * column_phase_count * (rows + spans[0] // layer.strides[0])
        )
        vectors_per_row = math.ceil(
            (columns + (0 if self.flat else spans[1] // layer.strides[1])) / lanes
        )
        data_bytes = row_count * vectors_per_row * target.vector_bytes
        streaming = not machine.fits_in_l1(data_bytes)
        aligned = self.copied and not self.flat and layer.window[1] == 1
        load_cost = (1 if self.copied else read_cost) * (
            1 if aligned else 1 + target.vector_bytes / UNALIGNED_PENALTY_BYTES
        )
        store_cost = sum(
            _estimate_access_cost(_get_pixel_stride(x), machine)
            for x in (layer.out, *layer.epilogue.operands)
        )

        def estimate_tile_cycles(tile: Tile, rows: int) -> float:
            """Return the cycles of `tile.rows` filters by `rows` rows by `tile.vectors`."""
            multiply_add_count, vectors = tile.rows * rows * tile.vectors, rows * tile.vectors
            loads = vectors * load_cost * self._estimate_load_fraction(layer, rows)
            loads += tile.rows * (channels * filters > 1 or taps > target.registers // 2)
            limits = (
                multiply_add_count / target.fma_pipes,
                loads / (target.loads_per_cycle * target.costs.sustained_load_fraction),
                target.fma_latency * (1 if channels > 1 else SINGLE_CHANNEL_LATENCY_FRACTION),
                machine.estimate_l2_cycles(vectors * target.vector_bytes)
                * load_cost
                * streaming
                / taps,
            )
            return (
                channels * taps * compute_smooth_max(limits)
                + multiply_add_count * store_cost
                + TILE_OVERHEAD_CYCLES
            )

        def estimate_band_cycles(rows: int) -> float:
            shapes = [(1, 1)] if self.flat else split_extent(rows, self.rows)
            vectors = math.ceil(columns * (rows if self.flat else 1) / lanes)
            tile = Tile(self.filters, self.vectors)
            return sum(
                count * tile.sum_tile_costs(filters, vectors, partial(estimate_tile_cycles, rows=n))
                for n, count in shapes
            )

        compute_cycles = sum(
            count * estimate_band_cycles(n) for n, count in split_extent(height, rows)
        ) / math.ceil(height / rows)
        if self.copied:
            masked = layer.has_padding and not target.masked_memory
            compute_cycles += (
                row_count
                * vectors_per_row
                * (read_cost + 1 + streaming + EMULATED_MASK_COST_PER_LANE * lanes * masked)
            )
            compute_cycles += row_count * DYNAMIC_ROW_CYCLES * _has_dynamic_width(layer)
        pass_count = math.ceil(filters / self.filters)
        weight_bytes = 4 * filters * channels * taps
        compute_cycles += (
            MULTI_STREAM_SLOWDOWN
            * machine.estimate_memory_cycles(data_bytes * pass_count)
            * machine.estimate_l2_miss_rate(data_bytes)
        )
        weight_miss_rate = machine.estimate_l2_miss_rate(data_bytes + weight_bytes)
        compute_cycles += machine.estimate_l3_cycles(weight_bytes) * weight_miss_rate
        # Every pass starts new memory streams.
        compute_cycles += TASK_CYCLES * pass_count * (streaming or pass_count > 1)
        task_count = batch * math.ceil(groups / groups_per_task)
        task_count *= math.ceil(height / rows) * math.ceil(width / columns)
        compute_cycles = machine.count_tasks_per_thread(task_count) * (
            groups_per_task * compute_cycles + TASK_CYCLES
        )
        return compute_smooth_max(
            [compute_cycles, machine.estimate_memory_cycles(weight_bytes * groups)]
        )

    def schedule(self, workload: Workload, machine: Machine) -> Schedule:
        layer, lanes = _get_2d_layer(workload), machine.target.lanes
        stages = make_planar_stages(layer, self.copied, self.flat)
        s = tir.schedule(stages.inputs, [stages.out])
        n, g, k, h, w, c, *taps = s.loops(stages.out)
        order = -1 if self.rows > 1 else 1  # the taps that share loads go innermost
        taps, window = taps[::order], layer.window[::order]
        groups_per_task, rows, columns = self._compute_task_shape(layer, machine)
        s = s.split(g, groups_per_task).split(k, self.filters, "peel")
        s = s.split(h, rows, _choose_task_tail(layer.out.shape[1]))
        tasks: tuple[Loop, ...] = (n, g.outer, h.outer)
        if self.flat:
            s, pixels = s.fuse(h.inner, w), tir.fused(h.inner, w)
            row_loops, tile_row_loops = [], []
        else:
            s, pixels = (
                s.split(w, columns, _choose_task_tail(layer.out.shape[2])).split(
                    h.inner, self.rows, "peel"
                ),
                w.inner,
            )
            tasks, row_loops, tile_row_loops = (*tasks, w.outer), [h.inner.outer], [h.inner.inner]
        # A run-time tail tests each vector, so that loop goes first if few weights are live.
        is_by_vector = _has_dynamic_width(layer) and self.filters <= self.rows * self.vectors
        s = s.split(pixels, self.vectors * lanes, "peel")
        s = s.split(pixels.inner, lanes, "guard" if is_by_vector else "peel")
        tile, lane = (k.inner, *tile_row_loops, pixels.inner.outer), pixels.inner.inner
        tile = tile[::-1] if is_by_vector else tile
        s = s.reorder(*tasks, g.inner, k.outer, *row_loops, pixels.outer, c, *taps, *tile, lane)
        s, task = s.fuse(*tasks), tir.fused(*tasks)
        s = s.unroll(*tile).vectorize(lane).cache_write(pixels.outer)
        multiply_add_count = self.filters * self.rows * self.vectors
        for tap, size in zip(taps[::-1], window[::-1], strict=True):
            if (multiply_add_count := multiply_add_count * size) <= MAX_UNROLLED_MULTIPLIES:
                s = s.unroll(tap)
        if machine.should_parallelize(sizes.get_max(workload.count_flops()) / lanes):
            s = s.parallel(task)
        if stages.weights is not None:
            assert isinstance(layer, Conv)
            s = self._schedule_weights(s, stages.weights, layer.weight.constant)
        return (
            s if stages.copy is None else self._schedule_copy(s, stages.copy, task, columns, lanes)
        )

    def _schedule_weights(self, s: Schedule, weights: Stage, constant: bool) -> Schedule:
        if not constant:
            return s.inline(weights)
        s = pack_weights(s, weights, self.filters, outer_axis_count=1, column_axis=1)
        return s.precompute(weights)

    def _schedule_copy(
        self, s: Schedule, copy: Stage, task: Loop, columns: int, lanes: int
    ) -> Schedule:
        *planes, phase, y, x = s.loops(copy)
        length = columns + sizes.get_max(copy.shape[-1] - s.outputs[0].shape[-1])
        if not self.flat:
            # Align rows to vectors. An odd vector count per row avoids cache set conflicts.
            padding = (math.ceil(length / lanes) | 1) * lanes - length
            s = s.storage(copy, *planes, phase, y, x, pad={y: padding})
        s = s.compute_at(copy, task).split(x, lanes, "peel").reorder(y, x.outer, phase, x.inner)
        s = s.unroll(phase) if sizes.get_max(copy.shape[-3]) <= MAX_UNROLLED_COPIES else s
        s = s.unroll(x.outer) if length <= MAX_UNROLLED_COPIES * lanes else s
        return s.vectorize(x.inner)

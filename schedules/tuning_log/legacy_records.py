"""Upgrade the records of release 0.1.0 whose tiles were selected by the cost model.

In that release, `rows` stored cost model ranks instead of tiles, and `query_blocks` and a fused
`winograd` used the model's best tiles without storing them. This module is a frozen copy of that
model and its CPU parameters, so that such a record always builds the code that was timed. The
module must share no code with the current cost model, and must never be refitted.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from schedules.algorithms.depthwise import Window, is_channelwise
from schedules.components.register_tile import Tile
from schedules.tuning_log.records import Cpu, Record
from schedules.workloads.definitions import Attention, Conv, FusedLayers, Pool, Workload
from tir.ir import dtypes

# FMA pipes, bytes, latency | load pipes, bytes | issue width, mispredict cycles
_X86_64_BASELINE = (2, 128, 4, 2, 128, 4, 16)
_AARCH64_BASELINE = (2, 32, 4, 2, 32, 4, 12)
_CPU_NAMES_BY_PARAMETERS = {
    (1, 32, 5, 2, 32, 4, 15): ("nehalem", "sandybridge", "ivybridge"),
    (2, 64, 5, 2, 64, 4, 16): ("haswell", "core-avx2", "broadwell"),
    (2, 64, 4, 2, 64, 4, 16): ("skylake",),
    (2, 64, 4, 2, 128, 5, 16): ("icelake-client", "rocketlake", "tigerlake"),
    (2, 128, 4, 2, 128, 5, 16): ("icelake-server",),
    (2, 64, 4, 3, 96, 6, 17): ("alderlake", "raptorlake", "meteorlake", "arrowlake", "lunarlake"),
    (2, 128, 4, 3, 128, 6, 17): ("sapphirerapids", "emeraldrapids", "graniterapids"),
    (2, 32, 5, 2, 32, 5, 18): ("znver1",),
    (2, 64, 5, 2, 64, 5, 18): ("znver2",),
    (2, 64, 4, 2, 64, 6, 14): ("znver3", "znver4"),
    (2, 128, 4, 2, 128, 8, 16): ("znver5",),
    (1, 16, 8, 1, 8, 2, 8): ("cortex-a53",),
    (1, 16, 4, 1, 8, 2, 8): ("cortex-a55",),
    (1, 16, 7, 1, 16, 3, 15): ("cortex-a72",),
    (2, 32, 4, 2, 32, 4, 11): ("cortex-a76",),
    (2, 32, 4, 2, 32, 3, 11): ("neoverse-n1",),
    (2, 32, 4, 3, 48, 5, 10): ("neoverse-n2",),
    (4, 64, 4, 3, 48, 8, 11): ("neoverse-v1", "neoverse-v2"),
}


class _Core(NamedTuple):
    vector_bytes: int
    register_count: int
    has_fma: bool
    has_lane_broadcast: bool
    fma_pipes: int
    fma_latency: int
    loads_per_cycle: float
    issue_width: int
    mispredict_cycles: int

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4


def upgrade_record(record: Record, workload: Workload) -> Record:
    """Return `record` with explicit tiles, or unchanged if it is not a valid legacy record."""
    if "tiles" in record.knobs or not all(v.size for v in (*workload.inputs, *workload.outputs)):
        return record
    knobs: Mapping[str, Any] | None = None
    if record.algorithm == "rows" and isinstance(workload, FusedLayers):
        knobs = _upgrade_rows(record.knobs, workload, _describe_core(record.target))
    elif record.algorithm == "query_blocks" and isinstance(workload, Attention):
        knobs = _upgrade_query_blocks(record.knobs, workload, _describe_core(record.target))
    elif record.algorithm == "winograd" and isinstance(workload, FusedLayers):
        window = _select_window(workload.layers[-1], _describe_core(record.target), record.threads)
        knobs = {"window": window.to_string(), **record.knobs}
    return record if knobs is None else replace(record, knobs=knobs)


def _upgrade_rows(
    knobs: Mapping[str, Any], workload: FusedLayers, core: _Core
) -> dict[str, Any] | None:
    upgraded = dict(knobs)
    ranks = [upgraded.pop("first", 0), *[0] * (len(workload.layers) - 2), upgraded.pop("last", 0)]
    if not all(type(rank) is int and 0 <= rank < 3 for rank in ranks):
        return None
    tiles = []
    for layer, rank in zip(workload.layers, ranks, strict=False):
        if isinstance(layer, Pool) or is_channelwise(layer):
            tiles.append(_select_window(layer, core, 1).to_string())
            continue
        *outer_sizes, width, filter_count = layer.out.max_shape
        vector_count = math.ceil(filter_count / core.lanes)
        step_count = math.prod(layer.weight.max_shape[:-1])
        ranking = _rank_tiles(core, width, vector_count, step_count, math.prod(outer_sizes))
        tiles.append(ranking[min(rank, len(ranking) - 1)].to_string())
    return upgraded | {"tiles": " ".join(tiles)}


def _upgrade_query_blocks(
    knobs: Mapping[str, Any], attention: Attention, core: _Core
) -> dict[str, Any] | None:
    block = knobs.get("block")
    if type(block) is not int or not 1 <= block <= 64:
        return None
    key_count, depth = attention.k.max_shape[-2:]
    lanes = core.vector_bytes // dtypes.get_itemsize(attention.q.dtype)
    scores = _rank_tiles(core, block, math.ceil(key_count / lanes), depth)[0]
    values = _rank_tiles(core, block, math.ceil(attention.v.max_shape[-1] / lanes), key_count)[0]
    return {**knobs, "tiles": f"{scores.to_string()} {values.to_string()}"}


def _describe_core(cpu: Cpu) -> _Core:
    features = set(cpu.features)
    has_neon = "neon" in features
    rows = (row for row, names in _CPU_NAMES_BY_PARAMETERS.items() if cpu.cpu in names)
    fma_pipes, fma_bytes, fma_latency, load_pipes, load_bytes, issue_width, mispredict = next(
        rows, _AARCH64_BASELINE if has_neon else _X86_64_BASELINE
    )
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    return _Core(
        vector_bytes,
        register_count=32 if has_neon or "avx512f" in features else 16,
        has_fma=has_neon or "fma" in features,
        has_lane_broadcast=has_neon,
        fma_pipes=max(1, min(fma_pipes, fma_bytes // vector_bytes)),
        fma_latency=fma_latency,
        loads_per_cycle=min(load_pipes, load_bytes / vector_bytes),
        issue_width=issue_width,
        mispredict_cycles=mispredict,
    )


@lru_cache(maxsize=256)
def _rank_tiles(
    core: _Core, row_count: int, vector_count: int, step_count: int, repeat_count: int = 1
) -> list[Tile]:
    """Return the candidate register tiles for a matrix, fastest first."""

    def estimate_cycles(tile: Tile) -> float:
        return repeat_count * sum(
            row_tile_count
            * column_tile_count
            * _estimate_tile_cycles(core, height, width, step_count)
            for height, row_tile_count in _split_extent(row_count, tile.rows)
            for width, column_tile_count in _split_extent(vector_count, tile.vectors)
        )

    tiles = []
    for width in range(1, min(vector_count, core.register_count // 2) + 1):
        heights = range(1, min(row_count, 14) + 1)
        fitting = [n for n in heights if _count_registers(core, n, width) <= core.register_count]
        selected = {*fitting[-2:], *[n for n in fitting if row_count % n == 0][-1:]}
        tiles += [Tile(height, width) for height in sorted(selected)]
    return sorted(tiles, key=estimate_cycles)


def _count_registers(core: _Core, height: int, width: int) -> int:
    if core.has_lane_broadcast:
        return height * width + height + min(width, 4) + 1
    return height * width + min(height, width) + 1 + (not core.has_fma)


def _estimate_tile_cycles(core: _Core, height: int, width: int, step_count: int) -> float:
    products = height * width
    steps_per_load = core.lanes if core.has_lane_broadcast else 1
    loads = width + height / steps_per_load
    loop_instructions = 3 * (1 / steps_per_load) + width * core.has_lane_broadcast
    limits = (
        products / core.fma_pipes,
        loads / (core.loads_per_cycle * 0.85),
        (products + loads + loop_instructions) / core.issue_width,
        core.fma_latency,
    )
    overhead = products * max(0.5, 3 / core.issue_width) + height + core.mispredict_cycles * 0.3
    return step_count * _combine_limits(limits) + overhead


@lru_cache(maxsize=256)
def _select_window(layer: Conv | Pool, core: _Core, thread_count: int) -> Window:
    """Return the fastest `window` configuration for `layer`."""
    *outer_sizes, width, channel_count = layer.out.max_shape
    tap_count, row_count = math.prod(layer.window), math.prod(outer_sizes)
    weight_count = tap_count * isinstance(layer, Conv)
    lanes = core.vector_bytes // dtypes.get_itemsize(layer.data.dtype)
    if not (
        isinstance(layer, Pool) and layer.kind == "max" and layer.data.dtype in dtypes.INTEGERS
    ):
        lanes = min(lanes, core.lanes)
    multiplier = max(channel_count // layer.data.max_shape[-1], 1)
    gather_cycles = lanes * (lanes % multiplier > 0 and multiplier % lanes > 0)
    moved_bytes = (layer.data.typical_size + layer.out.typical_size) * dtypes.get_itemsize(
        layer.data.dtype
    )

    def estimate_tile_cycles(window: Window, pixels: int) -> float:
        fits_registers = weight_count + window.pixels + 4 <= core.register_count
        columns = min(
            (pixels - 1) * layer.strides[-1] + layer.window[-1], pixels * layer.window[-1]
        )
        loads = tap_count // layer.window[-1] * columns
        loads += weight_count * (window.channels_inner or not fits_registers)
        limits = (
            pixels * tap_count / core.fma_pipes,
            loads / core.loads_per_cycle,
            tap_count * core.fma_latency / 2,
        )
        return _combine_limits(limits) + pixels + 2 + gather_cycles * loads

    def estimate_cycles(window: Window) -> float:
        tiles = _split_extent(width, window.pixels)
        row_cycles = sum(count * estimate_tile_cycles(window, pixels) for pixels, count in tiles)
        memory = moved_bytes / (0.5 * core.vector_bytes) * (1 if window.channels_inner else 1.5)
        total = row_cycles * math.ceil(channel_count / lanes) * row_count + memory
        return total / min(thread_count, row_count)

    pixel_counts = range(1, min(width, 8, core.register_count // 3) + 1)
    windows = (Window(pixels, is_inner) for pixels in pixel_counts for is_inner in (True, False))
    return min(windows, key=estimate_cycles)


def _split_extent(extent: int, factor: int) -> list[tuple[int, int]]:
    """Return (length, count) for the full tiles of `extent`, and for its tail."""
    tiles = ((factor, extent // factor), (extent % factor, 1))
    return [(length, count) for length, count in tiles if length and count]


def _combine_limits(limits: Sequence[float]) -> float:
    return float(sum(limit**8 for limit in limits) ** (1 / 8))

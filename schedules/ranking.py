"""Rank the configurations of every algorithm that applies to a workload."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tir
from loopwright_runtime import UserError
from schedules.algorithm import Algorithm
from schedules.algorithms.attention.query_blocks import QueryBlocks
from schedules.algorithms.attention.query_lanes import QueryLanes
from schedules.algorithms.attention.single_queries import SingleQueries
from schedules.algorithms.block_dots import BlockDots
from schedules.algorithms.depthwise import Window
from schedules.algorithms.direct import Direct
from schedules.algorithms.gated import GatedMatmul
from schedules.algorithms.generic import Generic
from schedules.algorithms.line_buffered import Rows
from schedules.algorithms.matrix_tiles import MatrixTiles
from schedules.algorithms.planar import Planar
from schedules.algorithms.skip_zeros import SkipZeros
from schedules.algorithms.vta_tiles import VtaTiles
from schedules.algorithms.weight_streams import WeightStreams
from schedules.algorithms.winograd import Winograd
from schedules.layout_costs import estimate_transpose_cycles
from schedules.machine import Machine
from schedules.size_samples import move_typical_sizes
from schedules.workloads.definitions import Conv, FusedLayers, Offloaded, Pool, Workload
from schedules.workloads.views import View
from tir import Schedule, Target
from tir.ir import dtypes, index
from tir.ir.stage import sort_topologically

ALGORITHMS: Mapping[str, type[Algorithm]] = {
    algorithm.name: algorithm
    for algorithm in (
        *(Direct, SkipZeros, Winograd, Window, Planar, Rows, QueryBlocks),
        *(QueryLanes, SingleQueries),
        GatedMatmul,
        BlockDots,
        WeightStreams,
        VtaTiles,
        MatrixTiles,
        Generic,
    )
}
OPTIONAL_ALGORITHMS = ("winograd", "skip_zeros")  # the names that `disabled_passes` may hold
MIN_FUSED_IMAGE_L2_FRACTION = 0.25  # smaller intermediate images stay in L2 without fusion
# The weights in a dynamic workload's cost, by position for `move_typical_sizes`.
TYPICAL_WEIGHT, SAMPLE_WEIGHTS = 0.4, {-0.4: 0.2, 0.1: 0.2, 0.75: 0.2}


def rank_configurations(
    workload: Workload, target: Target, threads: int, disabled: Collection[str] = ()
) -> list[tuple[float, Algorithm]]:
    """Return (estimated cycles, configuration) pairs for `workload`, fastest first.

    The algorithms named in `disabled` are excluded. A dynamic workload is ranked over its whole
    range, with the estimates scaled to its typical sizes.
    """
    machine = Machine(target, threads)
    algorithms = ALGORITHMS if _reads_data(workload) else {Generic.name: Generic}
    if isinstance(workload, Offloaded):
        algorithms = {VtaTiles.name: VtaTiles}
    configurations = [
        configuration
        for name, algorithm in algorithms.items()
        if name not in disabled
        for configuration in algorithm.space(workload, machine)
    ]
    cycles = _estimate_cycles(workload, configurations, machine)
    if len(configurations) > 1 and tir.find_size_symbols(workload):
        costs = _estimate_mean_cycles(workload, configurations, machine, cycles)
        scale = min(cycles) / min(costs)
        cycles = [cost * scale for cost in costs]
    return sorted(zip(cycles, configurations, strict=True), key=lambda entry: entry[0])


def _estimate_cycles(
    workload: Workload, configurations: Sequence[Algorithm], machine: Machine
) -> list[float]:
    """Return the cycles of each of `configurations` at the typical sizes of `workload`."""
    cycles = []
    for algorithm, group in itertools.groupby(configurations, lambda x: type(x)):
        margin = 1 if machine.target.is_calibrated else 1 / (1 - algorithm.min_uncalibrated_saving)
        layout_cycles = algorithm.estimate_layout_cycles(workload, machine)
        cycles += [margin * x.cycles(workload, machine) + layout_cycles for x in group]
    return cycles


def _estimate_mean_cycles(
    workload: Workload,
    configurations: Sequence[Algorithm],
    machine: Machine,
    typical_cycles: Sequence[float],
) -> list[float]:
    """Return each configuration's geometric mean of cycles, weighted by `SAMPLE_WEIGHTS`."""
    means = [(cycles + 1) ** TYPICAL_WEIGHT for cycles in typical_cycles]
    for position, weight in SAMPLE_WEIGHTS.items():
        sample = _estimate_cycles(move_typical_sizes(workload, position), configurations, machine)
        means = [mean * (cycles + 1) ** weight for mean, cycles in zip(means, sample, strict=True)]
    return means


def _reads_data(workload: Workload) -> bool:
    """Return whether the output of `workload` depends on its first input.

    A reduction that covers only padding, or whose result the epilogue ignores, has no loops to
    tile.
    """
    for layer in workload.layers if isinstance(workload, FusedLayers) else (workload,):
        if isinstance(layer, Conv | Pool):
            last_indices = [index.const(size - 1) for size in layer.out.max_shape]
            if any(input_index.hi < 0 for input_index in layer.compute_input_indices(last_indices)):
                return False
    inputs, outputs = workload.make_definition()
    return bool(inputs) and inputs[0] in sort_topologically(outputs)


def choose_default_configuration(
    workload: Workload, target: Target, threads: int, disabled: Collection[str] = ()
) -> Algorithm:
    """Return the configuration for `workload` with the lowest estimated cycles."""
    return rank_configurations(workload, target, threads, disabled)[0][1]


def make_schedule(
    workload: Workload, configuration: Algorithm, target: Target, threads: int
) -> Schedule:
    """Return the schedule of `workload` under `configuration` for `target`."""
    return configuration.schedule(workload, Machine(target, threads))


def parse_configuration(name: str, knobs: Mapping[str, Any]) -> Algorithm:
    """Return the configuration of the algorithm `name` with the serialized `knobs`."""
    if name not in ALGORITHMS:
        raise UserError(f"unknown algorithm {name!r}: expected one of {', '.join(ALGORITHMS)}")
    return ALGORITHMS[name].from_knobs(knobs)


def check_legal(workload: Workload, configuration: Algorithm, target: Target, threads: int) -> None:
    """Raise a UserError unless `configuration` can schedule `workload`, ignoring its cost."""
    if isinstance(workload, Offloaded) and not isinstance(configuration, VtaTiles):
        raise UserError(f"the kernel is offloaded, so its algorithm must be {VtaTiles.name}")
    configuration.check_legal(workload, Machine(target, threads))
    if not isinstance(configuration, Generic) and not _reads_data(workload):
        raise UserError("the kernel reads no input data, so its algorithm must be generic")


def estimate_cycles_with_transposes(
    layer: Workload, transposed: Sequence[View], target: Target, disabled: Collection[str] = ()
) -> float:
    """Return the cycles of `layer` plus those of transposing each image in `transposed`."""
    transpose_cycles = sum(
        estimate_transpose_cycles(view, Machine(target, 1)) for view in transposed
    )
    return rank_configurations(layer, target, 1, disabled)[0][0] + transpose_cycles


def should_fuse_layers(
    layers: Sequence[Conv | Pool], target: Target, disabled: Collection[str] = ()
) -> bool:
    """Return whether `layers` are estimated to run faster line-buffered than separately."""
    machine, fused_layers = Machine(target, 1), FusedLayers(tuple(layers))
    image_bytes = [
        layer.out.typical_size * dtypes.get_itemsize(layer.out.dtype) for layer in layers[:-1]
    ]
    spaces = (
        algorithm.space(fused_layers, machine)
        for algorithm in ALGORITHMS.values()
        if algorithm is not Generic
    )
    if min(image_bytes) < target.l2_bytes * MIN_FUSED_IMAGE_L2_FRACTION or not any(
        map(any, spaces)
    ):
        return False
    unfused_cycles = sum(rank_configurations(layer, target, 1, disabled)[0][0] for layer in layers)
    unfused_cycles += sum(map(machine.estimate_spill_cycles, image_bytes))
    return rank_configurations(fused_layers, target, 1, disabled)[0][0] < unfused_cycles

"""The empirical machine properties that the cost models in `schedules` read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CostParameters:
    """Cost model parameters. Per-CPU measurements override the defaults, fitted on Zen 5."""

    # Cache capacities
    usable_l1_fraction: float = 0.7  # that retains data while other data streams through L1
    l3_to_l2_size_ratio: float = 12
    # The L2 miss rate is `slope * working_set / l2_bytes - offset`, clamped to [0, 1].
    l2_miss_slope: float = 2
    l2_miss_offset: float = 1.2

    # Bandwidths
    sustained_load_fraction: float = 0.85  # of the load ports' peak throughput, in a long loop
    l2_vectors_per_cycle: float = 0.5
    l3_to_memory_bandwidth_ratio: float = 2
    cross_core_bytes_per_cycle: float = 4
    prefetch_slowdown: float = 1.1  # of software prefetch, relative to a sequential stream
    interleaving_saving: float = 0.25  # of the time of one stream from DRAM, with many streams
    max_outstanding_misses: int = 24  # a longer burst of prefetches stalls

    # Pipeline
    address_register_count: int = 9  # available for tile rows that have no constant stride
    narrow_issue_width: int = 3  # a wider core hides part of the misprediction penalty

    # Transposes and strided accesses
    transpose_cycles_per_vector: float = 3.5
    scalar_access_cycles: float = 2.0  # per gathered or scattered element
    strided_broadcast_cycles: float = 0.2  # stall per multiply-add that reads another plane

    # Winograd
    winograd_input_cycles: float = 3.5  # to transform one vector of one plane
    winograd_output_cycles: float = 2.5
    winograd_exposed_transfer_fraction: float = 0.25  # of L2 and L3 time not hidden by arithmetic
    winograd_exposed_sharing_fraction: float = 0.125  # the same, when slices repeat a block
    winograd_streaming_slowdown: float = 1.4  # of weights from memory whose panel exceeds L1
    winograd_copy_slowdown: float = 5  # of writing the input copy and reading it back in tiles
    winograd_copy_cache_ratio: float = 8  # the cache capacity for that copy, in units of L2

    # Threading
    fork_join_cycles: float = 3000
    # Schedules read these two thresholds, so changing one changes the code that existing tuning
    # records build. The second is below `fork_join_cycles`, because a serial kernel would also
    # have to fetch its input rows from the other cores' caches.
    min_parallel_operations: float = 10_000  # vector operations, for register-tiled algorithms
    min_parallel_cycles: float = 1000  # for the generic schedule

"""Workloads, the algorithms that compute them, and the cost models that select an algorithm."""

from typing import TYPE_CHECKING

from loopwright_runtime.lazy import make_lazy_getattr

__all__ = [
    "OPTIONAL_ALGORITHMS",
    "Algorithm",
    "Attention",
    "BlockMatmul",
    "Conv",
    "Epilogue",
    "FusedLayers",
    "Machine",
    "Matmul",
    "Offloaded",
    "Pool",
    "Scheduler",
    "Stages",
    "UserSchedule",
    "View",
    "Workload",
    "choose_default_configuration",
    "choose_variants",
    "estimate_cycles_with_transposes",
    "make_schedule",
    "parse_configuration",
    "rank_configurations",
    "should_fuse_layers",
]

if TYPE_CHECKING:
    from schedules.algorithm import Algorithm
    from schedules.algorithms.user_schedule import Scheduler, UserSchedule
    from schedules.machine import Machine
    from schedules.ranking import (
        OPTIONAL_ALGORITHMS,
        choose_default_configuration,
        estimate_cycles_with_transposes,
        make_schedule,
        parse_configuration,
        rank_configurations,
        should_fuse_layers,
    )
    from schedules.variants import choose_variants
    from schedules.workloads.definitions import (
        Attention,
        BlockMatmul,
        Conv,
        FusedLayers,
        Matmul,
        Offloaded,
        Pool,
        Stages,
        Workload,
    )
    from schedules.workloads.views import Epilogue, View
else:
    _MODULES = [
        "workloads.views",
        "workloads.definitions",
        "machine",
        "algorithm",
        "algorithms.user_schedule",
        "ranking",
        "variants",
    ]
    __getattr__ = make_lazy_getattr(__name__, __all__, _MODULES)

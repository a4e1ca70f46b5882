"""The parameters of each CPU. To add a CPU, add a row here or in `ARM_CPUS`.

The values are nominal, from vendors' optimization guides. They rank schedules and are never
measured at build time, so a row gives the same code on every build machine.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from loopwright_runtime.arm_cpus import ARM_CPUS
from tir.target.cost_parameters import CostParameters

_KB = 1024


@dataclass(frozen=True)
class Cpu:
    """The parameters of one core. `fma_bytes` and `load_bytes` are per cycle, over all pipes."""

    features: frozenset[str]
    fma_pipes: int
    fma_bytes: int
    fma_latency: int
    load_pipes: int
    load_bytes: int
    issue_width: int
    mispredict_cycles: int
    l1_bytes: int
    l2_bytes: int
    memory_bytes_per_cycle: float
    prefetch_level: int = 2
    is_calibrated: bool = False  # the cost model was fitted on CPUs of this family
    costs: CostParameters = field(default_factory=CostParameters)
    prefers_single_loads: bool = False  # to paired ones, which take more dispatch slots


_CalibratedCpu = partial(Cpu, is_calibrated=True)

_V1 = frozenset({"sse2"})
_V2 = _V1 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_V3 = _V2 | {"avx", "avx2", "f16c", "fma", "bmi", "bmi2", "lzcnt"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_VNNI = _V4 | {"avx512vnni"}
_BF16 = _VNNI | {"avx512bf16"}

_V8_0 = frozenset({"neon"})
_V8_2 = _V8_0 | {"fullfp16", "dotprod"}
_V8_6 = _V8_2 | {"bf16", "i8mm"}

# features | FMA pipes, bytes, latency | load pipes, bytes | issue, mispredict | L1, L2 | DRAM
_X86_64 = Cpu(_V1, 2, 128, 4, 2, 128, 4, 16, 32 * _KB, 512 * _KB, 4.0)
_SANDY_BRIDGE = _CalibratedCpu(_V2 | {"avx"}, 1, 32, 5, 2, 32, 4, 15, 32 * _KB, 256 * _KB, 4.0)
_HASWELL = _CalibratedCpu(_V3, 2, 64, 5, 2, 64, 4, 16, 32 * _KB, 256 * _KB, 4.0)
_SKYLAKE = _CalibratedCpu(_V3, 2, 64, 4, 2, 64, 4, 16, 32 * _KB, 256 * _KB, 5.0)
_SKYLAKE_SERVER = _CalibratedCpu(_V4, 2, 128, 4, 2, 128, 4, 16, 32 * _KB, 1024 * _KB, 4.0)
_ICE_LAKE = _CalibratedCpu(_VNNI, 2, 64, 4, 2, 128, 5, 16, 48 * _KB, 512 * _KB, 5.0)
_ICE_LAKE_SERVER = _CalibratedCpu(_VNNI, 2, 128, 4, 2, 128, 5, 16, 48 * _KB, 1280 * _KB, 4.0)
_ALDER_LAKE = _CalibratedCpu(_V3 | {"avxvnni"}, 2, 64, 4, 3, 96, 6, 17, 48 * _KB, 1280 * _KB, 6.0)
_SAPPHIRE_RAPIDS = _CalibratedCpu(
    _BF16 | {"avxvnni"}, 2, 128, 4, 3, 128, 6, 17, 48 * _KB, 2048 * _KB, 4.0
)
_ZEN1 = _CalibratedCpu(_V3, 2, 32, 5, 2, 32, 5, 18, 32 * _KB, 512 * _KB, 5.0)
_ZEN2 = _CalibratedCpu(_V3, 2, 64, 5, 2, 64, 5, 18, 32 * _KB, 512 * _KB, 6.0)
_ZEN3 = _CalibratedCpu(_V3, 2, 64, 4, 2, 64, 6, 14, 32 * _KB, 512 * _KB, 7.0)
_ZEN4 = _CalibratedCpu(_BF16, 2, 64, 4, 2, 64, 6, 14, 32 * _KB, 1024 * _KB, 9.0)
# Memory-bound layers were measured 10% faster on Zen 5 with prefetches into L1.
_ZEN5 = _CalibratedCpu(_BF16 | {"avxvnni"}, 2, 128, 4, 2, 128, 8, 16, 48 * _KB, 1024 * _KB, 10.0, 1)

_ARMV8 = Cpu(_V8_0, 2, 32, 4, 2, 32, 4, 12, 32 * _KB, 512 * _KB, 4.0)
_ARM_PIPELINES = {
    "a53": Cpu(_V8_0, 1, 16, 8, 1, 8, 2, 8, 32 * _KB, 256 * _KB, 1.5),
    "a55": Cpu(_V8_2, 1, 16, 4, 1, 8, 2, 8, 32 * _KB, 128 * _KB, 2.0),
    "a72": Cpu(_V8_0, 1, 16, 7, 1, 16, 3, 15, 32 * _KB, 512 * _KB, 2.5),
    "a76": Cpu(_V8_2, 2, 32, 4, 2, 32, 4, 11, 64 * _KB, 512 * _KB, 4.0),
    # It decodes four instructions a cycle. LLVM's model, fitted to measurements, sustains three.
    "n1": Cpu(_V8_2, 2, 32, 4, 2, 32, 3, 11, 64 * _KB, 1024 * _KB, 6.0),
    "n2": Cpu(_V8_6, 2, 32, 4, 3, 48, 5, 10, 64 * _KB, 1024 * _KB, 6.0),
    "v1": Cpu(_V8_6, 4, 64, 4, 3, 48, 8, 11, 64 * _KB, 1024 * _KB, 10.0),
    "v2": Cpu(_V8_6, 4, 64, 4, 3, 48, 8, 11, 64 * _KB, 2048 * _KB, 10.0, prefers_single_loads=True),
}

# By architecture, then by LLVM's name. The first of each is the baseline.
CPUS: Mapping[str, Mapping[str, Cpu]] = {
    "x86_64": {
        "x86-64": _X86_64,
        "x86-64-v2": replace(_X86_64, features=_V2),
        "x86-64-v3": replace(_X86_64, features=_V3),
        "x86-64-v4": replace(_X86_64, features=_V4, l2_bytes=1024 * _KB),
        "nehalem": replace(_SANDY_BRIDGE, features=_V2),
        "sandybridge": _SANDY_BRIDGE,
        "ivybridge": replace(_SANDY_BRIDGE, features=_V2 | {"avx", "f16c"}),
        "haswell": _HASWELL,
        "core-avx2": _HASWELL,
        "broadwell": _HASWELL,
        "skylake": _SKYLAKE,
        "skylake-avx512": _SKYLAKE_SERVER,
        "cascadelake": replace(_SKYLAKE_SERVER, features=_VNNI),
        "cooperlake": replace(_SKYLAKE_SERVER, features=_BF16),
        "icelake-client": _ICE_LAKE,
        "rocketlake": _ICE_LAKE,
        "tigerlake": replace(_ICE_LAKE, l2_bytes=1280 * _KB),
        "icelake-server": _ICE_LAKE_SERVER,
        "alderlake": _ALDER_LAKE,
        "raptorlake": _ALDER_LAKE,
        "meteorlake": _ALDER_LAKE,
        "arrowlake": _ALDER_LAKE,
        "lunarlake": _ALDER_LAKE,
        "sapphirerapids": _SAPPHIRE_RAPIDS,
        "emeraldrapids": _SAPPHIRE_RAPIDS,
        "graniterapids": _SAPPHIRE_RAPIDS,
        "znver1": _ZEN1,
        "znver2": _ZEN2,
        "znver3": _ZEN3,
        "znver4": _ZEN4,
        "znver5": _ZEN5,
    },
    "aarch64": {
        "generic": _ARMV8,
        **{cpu.name: _ARM_PIPELINES[cpu.pipeline] for cpu in ARM_CPUS if cpu.pipeline},
    },
}

# The rows for CPUs that LLVM knows and `CPUS` does not list.
_DEFAULT_CPUS = {"x86_64": replace(_X86_64, is_calibrated=True), "aarch64": _ARMV8}

# LLVM features that no kernel uses directly, mapped to the used features that they imply.
IMPLIED_FEATURES: Mapping[str, frozenset[str]] = {
    **dict.fromkeys(("v8.4a", "v8.5a", "v9a"), frozenset({"dotprod"})),
    **dict.fromkeys(
        ("v8.6a", "v8.7a", "v8.8a", "v8.9a", *(f"v9.{minor}a" for minor in range(1, 8))),
        frozenset({"dotprod", "bf16", "i8mm"}),
    ),
    **dict.fromkeys(("fp16fml", "sve", "sve2"), frozenset({"fullfp16"})),
    **dict.fromkeys(("avx512fp16", "avx512vbmi", "avx512vbmi2"), frozenset({"avx512bw"})),
    **dict.fromkeys(("avx10.1", "avx10.2"), _BF16),
}


def get_baseline_cpu(architecture: str) -> str:
    """Return the name of the CPU whose code runs on every machine of `architecture`."""
    return next(iter(CPUS[architecture]))


def get_cpu_parameters(architecture: str, name: str) -> Cpu:
    """Return the row for the CPU `name`, or the default row of `architecture`.

    The default row has only the baseline features, so use `get_cpu_features` to get a CPU's
    features.
    """
    return CPUS[architecture].get(name, _DEFAULT_CPUS[architecture])

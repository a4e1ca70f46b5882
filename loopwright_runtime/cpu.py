"""CPU features that generated code may use, host feature detection, and core counts."""

import ctypes
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loopwright_runtime.affinity import get_process_affinity


@dataclass(frozen=True)
class Feature:
    """The location of a feature flag: a bit in a word that `lw_cpu_words` reads."""

    word: int
    bit: int
    implies: tuple[str, ...] = ()
    linux_flag: str | None = None  # x86 only: its name in /proc/cpuinfo, if not LLVM's


# x86 words, by CPUID leaf and register.
_ECX_1, _EDX_1, _EBX_7, _ECX_7, _EAX_7_1, _ECX_EXTENDED = range(6)
# AArch64 words, from the auxiliary vector.
_HWCAP, _HWCAP2 = range(2)
_AUXV_KEYS = (16, 26)

# By architecture, then by LLVM's name. The first of each is the baseline.
FEATURES: Mapping[str, Mapping[str, Feature]] = {
    "x86_64": {
        "sse2": Feature(_EDX_1, 26),
        "sse3": Feature(_ECX_1, 0, ("sse2",), "pni"),
        "ssse3": Feature(_ECX_1, 9, ("sse3",)),
        "sse4.1": Feature(_ECX_1, 19, ("ssse3",), "sse4_1"),
        "sse4.2": Feature(_ECX_1, 20, ("sse4.1",), "sse4_2"),
        "popcnt": Feature(_ECX_1, 23),
        "avx": Feature(_ECX_1, 28, ("sse4.2",)),
        "f16c": Feature(_ECX_1, 29, ("avx",)),
        "fma": Feature(_ECX_1, 12, ("avx",)),
        "avx2": Feature(_EBX_7, 5, ("avx",)),
        "bmi": Feature(_EBX_7, 3, (), "bmi1"),
        "bmi2": Feature(_EBX_7, 8),
        "lzcnt": Feature(_ECX_EXTENDED, 5, (), "abm"),
        "avxvnni": Feature(_EAX_7_1, 4, ("avx2",), "avx_vnni"),
        "avx512f": Feature(_EBX_7, 16, ("avx2", "fma", "f16c")),
        "avx512dq": Feature(_EBX_7, 17, ("avx512f",)),
        "avx512cd": Feature(_EBX_7, 28, ("avx512f",)),
        "avx512bw": Feature(_EBX_7, 30, ("avx512f",)),
        "avx512vl": Feature(_EBX_7, 31, ("avx512f",)),
        "avx512vnni": Feature(_ECX_7, 11, ("avx512f",), "avx512_vnni"),
        "avx512bf16": Feature(_EAX_7_1, 5, ("avx512bw",), "avx512_bf16"),
    },
    "aarch64": {
        "neon": Feature(_HWCAP, 1),
        "fullfp16": Feature(_HWCAP, 10, ("neon",)),
        "dotprod": Feature(_HWCAP, 20, ("neon",)),
        "i8mm": Feature(_HWCAP2, 13, ("neon",)),
        "bf16": Feature(_HWCAP2, 14, ("neon",)),
    },
}


def get_host_architecture() -> str:
    """Return the host architecture, which is a key of `FEATURES` on supported hosts."""
    return platform.machine()


def detect_host_features() -> frozenset[str]:
    """Return the LLVM names of the `FEATURES` that the host supports."""
    architecture = get_host_architecture()
    table = FEATURES.get(architecture, {})
    if architecture == "aarch64":
        # Not /proc/cpuinfo, which describes the underlying host under an emulator.
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        words = [getauxval(key) for key in _AUXV_KEYS]
        return frozenset(
            name for name, feature in table.items() if words[feature.word] >> feature.bit & 1
        )
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith("flags")), "").split()
    return frozenset(
        name for name, feature in table.items() if (feature.linux_flag or name) in flags
    )


def count_usable_cores() -> int:
    """Return the default thread count of a library in this process."""
    return apply_cpu_quota(len(get_process_affinity()), Path("/proc/self"), Path("/sys/fs/cgroup"))


def apply_cpu_quota(core_count: int, proc: Path, mount: Path) -> int:
    """Return `core_count` limited to the CPU quota of the cgroups in `proc`, under `mount`.

    Each library applies the quota in C, for callers without Python. This function is needed before
    a library exists. Both implementations share their test cases.
    """
    for line in filter(None, _read_text(proc / "cgroup").split("\n")):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            directory = mount / "cpu" / level if controllers else mount / level
            names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            limit = " ".join(_read_text(directory / name) for name in names).split()
            if len(limit) == 2 and all(value.isdigit() and int(value) for value in limit):
                core_count = min(core_count, int(limit[0]) // int(limit[1]))
    return max(core_count, 1)


def _read_text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""

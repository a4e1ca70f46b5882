"""A target: the CPU to compile for, as plain data that schedules read."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from loopwright_runtime.vta.geometry import Geometry
from tir.target.cost_parameters import CostParameters
from tir.target.cpu_features import get_cpu_features
from tir.target.cpus import get_cpu_parameters
from tir.target.parser import detect_host_cpu, parse_target_string

CACHE_LINE = 64  # bytes, on every CPU that is described


@dataclass(frozen=True)
class Target:
    """A CPU description. Create one with `Target.parse`, which also accepts its `str`."""

    triple: str
    cpu: str
    features: tuple[str, ...]  # LLVM's names: code may use these, and a library requires them
    vector_bytes: int
    registers: int  # vector registers
    has_fma: bool
    fma_pipes: int  # full vectors a cycle
    fma_latency: int
    loads_per_cycle: float  # full vectors
    issue_width: int
    mispredict_cycles: int
    l1_bytes: int
    l2_bytes: int
    memory_bytes_per_cycle: float  # one core streaming from DRAM
    prefetch_level: int  # the cache level that weights are prefetched into
    broadcast: Literal["scalar", "lane"]  # splat a scalar load, or read a lane of a vector
    masked_memory: bool  # has masked vector loads and stores
    has_mask_registers: bool  # a masked store costs no more than a plain one
    has_paired_loads: bool  # loads vectors in pairs, which take extra issue slots
    is_calibrated: bool  # the cost model was fitted on CPUs of this family
    costs: CostParameters = field(hash=False)  # hashing it would slow every cache lookup
    cores: int | None = None
    accelerator: Geometry | None = None  # runs the layers that can be offloaded
    is_host: bool = field(default=False, compare=False)  # matches the host CPU
    is_native: bool = field(default=False, compare=False)  # was detected, not named

    @property
    def lanes(self) -> int:
        """The number of float32 elements in a vector."""
        return self.vector_bytes // 4

    @property
    def architecture(self) -> str:
        """The architecture name, for the toolchain only. Schedules read the other fields."""
        return self.triple.partition("-")[0]

    @staticmethod
    def parse(text: str | Mapping[str, object] | Target) -> Target:
        """Parse `text`, a TVM target string or its JSON form. "llvm" selects the host CPU."""
        if isinstance(text, Target):
            return text
        selection = parse_target_string(text)
        cpu = get_cpu_parameters(selection.architecture, selection.cpu)
        features = selection.features
        vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
        host = detect_host_cpu()
        return Target(
            triple=get_triple(selection.architecture),
            cpu=selection.cpu,
            features=tuple(sorted(features)),
            vector_bytes=vector_bytes,
            registers=32 if features & {"avx512f", "neon"} else 16,
            has_fma=bool(features & {"fma", "neon"}),
            fma_pipes=max(1, min(cpu.fma_pipes, cpu.fma_bytes // vector_bytes)),
            fma_latency=cpu.fma_latency,
            loads_per_cycle=float(min(cpu.load_pipes, cpu.load_bytes / vector_bytes)),
            issue_width=cpu.issue_width,
            mispredict_cycles=cpu.mispredict_cycles,
            l1_bytes=cpu.l1_bytes,
            l2_bytes=cpu.l2_bytes,
            memory_bytes_per_cycle=cpu.memory_bytes_per_cycle,
            prefetch_level=cpu.prefetch_level,
            broadcast="lane" if "neon" in features else "scalar",
            masked_memory="avx" in features,
            has_mask_registers="avx512f" in features,
            has_paired_loads="neon" in features and not cpu.prefers_single_loads,
            is_calibrated=cpu.is_calibrated,
            costs=cpu.costs,
            cores=selection.cores,
            accelerator=selection.accelerator,
            is_host=selection.cpu == host.cpu and features <= host.features,
            is_native=selection.is_native,
        )

    def __str__(self) -> str:
        default_features = get_cpu_features(self.architecture, self.cpu)
        changes = [f"-{name}" for name in sorted(default_features.difference(self.features))]
        changes += [f"+{name}" for name in self.features if name not in default_features]
        arguments = ["llvm", f"-mtriple={self.triple}", f"-mcpu={self.cpu}"]
        if changes:
            arguments.append(f"-mattr={','.join(changes)}")
        if self.cores is not None:
            arguments.append(f"-num-cores={self.cores}")
        if self.accelerator is not None:
            arguments.append(f"-accelerator={self.accelerator}")
        return shlex.join(arguments)


def get_triple(architecture: str) -> str:
    """Return the target triple that loopwright uses for `architecture`."""
    return f"{architecture}-linux-gnu"

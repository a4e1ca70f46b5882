"""Identify this machine's CPU without LLVM."""

import re
from collections.abc import Collection
from pathlib import Path

from loopwright_runtime.affinity import get_process_affinity
from loopwright_runtime.arm_cpus import ARM_CPUS
from loopwright_runtime.cpu import get_host_architecture

_ID_FIELDS = {
    "aarch64": ("CPU implementer", "CPU part"),
    "x86_64": ("vendor_id", "cpu family", "model"),
}
_CPU_NAMES = {identifier: cpu.name for cpu in ARM_CPUS for identifier in cpu.identifiers.split()}


def identify_host_cpu() -> tuple[str, str]:
    """Return the result of `identify_cpu` for the cores in this process's affinity mask."""
    return identify_cpu(
        Path("/proc/cpuinfo").read_text(), get_host_architecture(), get_process_affinity()
    )


def identify_cpu(cpuinfo: str, architecture: str, cores: Collection[int]) -> tuple[str, str]:
    """Return the vendor's CPU IDs of `cores`, and LLVM's name for the fastest of them.

    `cpuinfo` is the text of /proc/cpuinfo. Either result may be empty.
    """
    id_fields = _ID_FIELDS.get(architecture, ())
    cpu_ids = set()
    for paragraph in cpuinfo.split("\n\n"):
        fields = dict(re.findall(r"^(.*?)[ \t]*: (.*)$", paragraph, re.MULTILINE))
        core_index = fields.get("processor", "")
        if (
            core_index.isdigit()
            and int(core_index) in cores
            and all(name in fields for name in id_fields)
        ):
            cpu_ids.add("/".join(fields[name] for name in id_fields))
    names = [name for cpu_id, name in _CPU_NAMES.items() if cpu_id in cpu_ids]
    return "+".join(sorted(cpu_ids)), names[-1] if names and len(names) == len(cpu_ids) else ""

"""The table of Arm CPUs: identifiers for the board agent, and pipelines for the compiler."""

from typing import NamedTuple


class ArmCpu(NamedTuple):
    name: str  # LLVM's CPU name
    identifiers: str  # each is "implementer/part", as /proc/cpuinfo gives them
    pipeline: str | None = None  # the key of its pipeline parameters in tir/target/cpus.py


# Slowest first, so that the last match is the fastest core of a heterogeneous board.
ARM_CPUS = (
    ArmCpu("cortex-a35", "0x41/0xd04"),
    ArmCpu("cortex-a53", "0x41/0xd03", "a53"),
    ArmCpu("cortex-a55", "0x41/0xd05", "a55"),
    ArmCpu("cortex-a510", "0x41/0xd46"),
    ArmCpu("cortex-a520", "0x41/0xd80"),
    ArmCpu("cortex-a57", "0x41/0xd07"),
    ArmCpu("cortex-a72", "0x41/0xd08", "a72"),
    ArmCpu("cortex-a73", "0x41/0xd09"),
    ArmCpu("cortex-a75", "0x41/0xd0a"),
    ArmCpu("thunderx2t99", "0x43/0x0af 0x42/0x516"),
    ArmCpu("carmel", "0x4e/0x004"),
    ArmCpu("tsv110", "0x48/0xd01"),  # Kunpeng 920
    ArmCpu("a64fx", "0x46/0x001"),
    ArmCpu("cortex-a76", "0x41/0xd0b", "a76"),
    ArmCpu("neoverse-n1", "0x41/0xd0c", "n1"),  # Graviton2, Ampere Altra
    ArmCpu("cortex-a77", "0x41/0xd0d"),
    ArmCpu("cortex-a78", "0x41/0xd41"),
    ArmCpu("cortex-a78ae", "0x41/0xd42"),
    ArmCpu("cortex-a78c", "0x41/0xd4b"),
    ArmCpu("ampere1", "0xc0/0xac3"),
    ArmCpu("ampere1a", "0xc0/0xac4"),
    ArmCpu("ampere1b", "0xc0/0xac5"),
    ArmCpu("ampere1c", "0xc0/0xac7"),
    ArmCpu("cortex-a710", "0x41/0xd47"),
    ArmCpu("neoverse-n2", "0x41/0xd49 0x6d/0xd49", "n2"),  # Yitian 710, Cobalt 100
    ArmCpu("cobalt-100", "", "n2"),
    ArmCpu("cortex-a715", "0x41/0xd4d"),
    ArmCpu("cortex-a720", "0x41/0xd81"),
    ArmCpu("cortex-a725", "0x41/0xd87"),
    ArmCpu("neoverse-n3", "0x41/0xd8e"),
    ArmCpu("cortex-x1", "0x41/0xd44"),
    ArmCpu("cortex-x1c", "0x41/0xd4c"),
    ArmCpu("neoverse-v1", "0x41/0xd40", "v1"),  # Graviton3
    ArmCpu("cortex-x2", "0x41/0xd48"),
    ArmCpu("cortex-x3", "0x41/0xd4e"),
    ArmCpu("neoverse-v2", "0x41/0xd4f", "v2"),  # Graviton4, Grace, Axion
    ArmCpu("grace", "", "v2"),
    ArmCpu("fujitsu-monaka", "0x46/0x003"),
    ArmCpu("cortex-x4", "0x41/0xd82"),
    ArmCpu("neoverse-v3ae", "0x41/0xd83"),
    ArmCpu("neoverse-v3", "0x41/0xd84"),  # Cobalt 200
    ArmCpu("oryon-1", "0x51/0x001"),
    ArmCpu("cortex-x925", "0x41/0xd85"),
    ArmCpu("olympus", "0x4e/0x010"),  # Vera
)

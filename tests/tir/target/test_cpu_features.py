"""The features of every CPU that LLVM knows, and the identification of Arm CPUs."""

import re

import pytest

import tir
from autotune.rpc.tracker.targets import resolve_board_target
from loopwright_runtime.arm_cpus import ARM_CPUS
from loopwright_runtime.board.identity import identify_cpu
from loopwright_runtime.cpu import FEATURES
from loopwright_runtime.wire.wire_pb2 import Board
from tir.linker.toolchain import compile_c
from tir.target import Target
from tir.target.cpu_features import _query_llvm
from tir.target.cpus import CPUS
from tir.target.parser import _query_llvm_names

# Clang's attribute rejects LLVM's 32-bit CPUs and its aliases for `cpu_specific`.
CLANG_UNSUPPORTED_CPUS = re.compile(
    r".*_.*|generic|i\d86|pentium.*|k6.*|c3.*|winchip.*|athlon(-(tbird|4|xp|mp))?"
    r"|geode|lakemont|yonah|prescott"
)


def list_targets(architecture):
    names = sorted(_query_llvm_names(architecture)["CPUs"])
    return {name: Target.parse(f"llvm -mtriple={architecture} -mcpu={name}") for name in names}


def query_clang(architecture, cpus):
    """Return the features of `cpus` from clang's tables, which are separate from LLVM's."""
    key = {"x86_64": "arch", "aarch64": "cpu"}[architecture]
    source = "".join(
        f'[[gnu::target("{key}={cpu}")]] void function{index}(void) {{}}\n'
        for index, cpu in enumerate(cpus)
    )
    text = compile_c(source, architecture, "-S", "-emit-llvm", "-w", libc=False).decode()
    pattern = r'attributes #\d+ = .*"target-cpu"="(.*?)" "target-features"="(.*?)"'
    return {
        cpu: FEATURES[architecture].keys() & set(re.findall(r"\+([^,]+)", features))
        for cpu, features in re.findall(pattern, text)
    }


@pytest.mark.parametrize("architecture", CPUS)
def test_cpu_features_match_clang(architecture):
    targets = list_targets(architecture)
    cpus = [cpu for cpu in targets if not CLANG_UNSUPPORTED_CPUS.fullmatch(cpu)]
    expected = query_clang(architecture, cpus)
    if architecture == "aarch64":
        expected["oryon-1"].add("fullfp16")  # The CPU has it, and clang's table omits it.
    assert len(cpus) > 60
    assert {cpu: set(targets[cpu].features) for cpu in cpus} == {cpu: expected[cpu] for cpu in cpus}


@pytest.mark.parametrize("architecture", CPUS)
def test_cpu_features_match_llvm_and_round_trip_through_str(architecture):
    baseline_feature = next(iter(FEATURES[architecture]))
    for cpu, target in list_targets(architecture).items():
        assert set(target.features) == _query_llvm(architecture, cpu) | {baseline_feature}, cpu
        assert "-mattr" not in str(target)
        assert Target.parse(str(target)) == target


@pytest.mark.parametrize("architecture", CPUS)
def test_every_cpu_compiles_with_its_features(architecture):
    x = tir.placeholder("x", (4, 16))
    y = tir.compute("y", (4, 16), lambda i, j: tir.exp(x[i, j] * x[i, j] + 1))
    schedule = tir.schedule([x], [y])
    schedule = schedule.vectorize(schedule.loops(y)[1])
    for target in list_targets(architecture).values():
        assert bool(re.search("vfn?madd|fml[as]", tir.assembly(schedule, target))) == target.has_fma


def test_arm_cpu_names_exist_in_llvm_and_identifiers_are_unique():
    assert {cpu.name for cpu in ARM_CPUS} <= _query_llvm_names("aarch64")["CPUs"]
    identifiers = [identifier for cpu in ARM_CPUS for identifier in cpu.identifiers.split()]
    assert len(identifiers) == len(set(identifiers))


@pytest.mark.parametrize(
    ("implementer", "part", "expected"),
    [
        ("0x41", "0xd40", "neoverse-v1"),
        ("0x41", "0xd4f", "neoverse-v2"),
        ("0x41", "0xd84", "neoverse-v3"),
        ("0x41", "0xd49", "neoverse-n2"),
        ("0x6d", "0xd49", "neoverse-n2"),
        ("0x41", "0xd8e", "neoverse-n3"),
        ("0xc0", "0xac3", "ampere1"),
        ("0xc0", "0xac4", "ampere1a"),
        ("0x46", "0x001", "a64fx"),
    ],
)
def test_board_target_has_identified_cpu_and_only_reported_features(implementer, part, expected):
    cpuinfo = f"processor\t: 0\nCPU implementer\t: {implementer}\nCPU part\t: {part}\n"
    cpu_id, cpu = identify_cpu(cpuinfo, "aarch64", {0})
    board = Board(architecture="aarch64", cpu=cpu, cpu_id=cpu_id, features=["neon", "dotprod"])
    target = resolve_board_target(board)
    assert (target.cpu, target.features) == (expected, ("dotprod", "neon"))

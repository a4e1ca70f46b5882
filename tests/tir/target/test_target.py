"""Target strings, and that LLVM uses exactly the features that a target lists."""

import pickle
import re

import llvmlite.binding as llvm
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwright_runtime import UserError
from loopwright_runtime.cpu import FEATURES
from tir.codegen.llvm import compile_assembly, format_function_attributes
from tir.target import Target
from tir.target.cpus import CPUS
from tir.target.parser import _query_llvm_names

LISTED_CPUS = [(architecture, cpu) for architecture, rows in CPUS.items() for cpu in rows]


@pytest.mark.parametrize(
    "text",
    [
        "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1",
        "llvm -mattr=+neon,+v8.2a,+dotprod -mcpu=neoverse-n1 -device=arm_cpu",
        "llvm -mcpu=neoverse-n1 -mtriple=aarch64-none-linux-gnu -mattr=+neon -mattr=+crypto",
        "llvm -keys=arm_cpu,cpu -model=altra -mcpu=neoverse-n1 -mtriple=arm64-linux-gnu",
        " LLVM\t--mcpu='Neoverse-N1' -mattr=+neon, +dotprod\n",
        "llvm -mcpu neoverse-n1 -mattr +neon --device  'arm_cpu'",
        '{"kind": "llvm", "mcpu": "neoverse-n1", "mattr": ["+neon", "+fullfp16"]}',
        {"kind": "llvm", "mcpu": "neoverse-n1"},
    ],
)
def test_equivalent_target_strings_parse_equal(text):
    assert Target.parse(text) == Target.parse("llvm -mcpu=neoverse-n1")


def test_option_value_may_follow_a_space():
    assert Target.parse("llvm -num-cores 4 -mcpu=cortex-a72").cores == 4


@pytest.mark.parametrize(
    ("options", "lanes", "registers", "has_fma", "pipes", "broadcast"),
    [
        ("-mcpu=neoverse-n1", 4, 32, True, 2, "lane"),
        ("-mcpu=neoverse-v2", 4, 32, True, 4, "lane"),
        ("-mcpu=x86-64", 4, 16, False, 2, "scalar"),
        ("-mcpu=x86-64-v3", 8, 16, True, 2, "scalar"),
        ("-mcpu=x86-64-v4", 16, 32, True, 2, "scalar"),
        ("-mcpu=znver4", 16, 32, True, 1, "scalar"),
        ("-mcpu=znver4 -mattr=-avx512f", 8, 16, True, 2, "scalar"),
        ("-mtriple=x86_64-pc-linux-gnu -mattr=+avx2", 8, 16, False, 2, "scalar"),
    ],
)
def test_vector_parameters_match_cpu(options, lanes, registers, has_fma, pipes, broadcast):
    target = Target.parse(f"llvm {options}")
    actual = (target.lanes, target.registers, target.has_fma, target.fma_pipes, target.broadcast)
    assert actual == (lanes, registers, has_fma, pipes, broadcast)


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ("-mcpu=cortex-a72", ("neon",)),
        ("-mtriple=aarch64-linux-gnu", ("neon",)),
        ("-mcpu=cortex-a78", ("dotprod", "fullfp16", "neon")),
        ("-mcpu=cortex-a57 -mattr=+dotprod", ("dotprod", "neon")),
        ("-device=arm_cpu -mattr=+v8.4a,+sve", ("dotprod", "fullfp16", "neon")),
        ("-mcpu=neoverse-n1 -mattr=-dotprod", ("fullfp16", "neon")),
    ],
)
def test_features_follow_mcpu_and_mattr(options, features):
    assert Target.parse(f"llvm {options}").features == features


def test_host_features_match_llvm_detection():
    host = Target.parse("llvm")
    assert host.is_host
    assert Target.parse(str(host)).is_host
    assert host == Target.parse("llvm -mcpu=native") == Target.parse(host)
    reported = llvm.get_host_cpu_features()
    for name in FEATURES[host.architecture].keys() & reported.keys():
        assert (name in host.features) == reported[name], name
    assert not Target.parse("llvm -mcpu=cortex-a34").is_host


def test_board_features_include_target_features(board):
    script = "from loopwright_runtime.cpu import detect_host_features as f; print(*f())"
    assert set(board.run_script(script).split()) >= set(Target.parse(board.target).features)


@given(st.sampled_from(LISTED_CPUS), st.none() | st.integers(1, 999), st.data())
def test_target_round_trips_through_str_and_pickle(listed_cpu, cores, data):
    architecture, cpu = listed_cpu
    optional = list(FEATURES[architecture])[1:]
    changes = data.draw(st.lists(st.sampled_from([s + name for s in "+-" for name in optional])))
    text = f"llvm -mtriple={architecture} -mcpu={cpu} -mattr={','.join(changes)}"
    target = Target.parse(text + (f" -num-cores={cores}" if cores else ""))
    assert target.cores == cores
    assert Target.parse(str(target)) == pickle.loads(pickle.dumps(target)) == target
    for name in target.features:
        assert set(FEATURES[architecture][name].implies) <= set(target.features)


@pytest.mark.parametrize("architecture", CPUS)
def test_table_cpu_and_feature_names_exist_in_llvm(architecture):
    assert CPUS[architecture].keys() <= _query_llvm_names(architecture)["CPUs"]
    assert FEATURES[architecture].keys() <= _query_llvm_names(architecture)["features"]


def test_llvm_name_query_imports_nothing_from_working_directory(tmp_path, monkeypatch):
    (tmp_path / "platform.py").write_text("raise SystemExit(1)")
    (tmp_path / "ctypes.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    assert "cortex-a78" in _query_llvm_names.__wrapped__("aarch64")["CPUs"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cuda", 'starts with "llvm"'),
        ("lvm", "Did you mean 'llvm'"),
        ("", "unknown target"),
        ("neoverse-n1", 'Did you mean "llvm -mcpu=neoverse-n1"'),
        (None, "target must be a string"),
        ("llvm -mcpu='a", "cannot parse the target"),
        ("{kind", "cannot parse the target"),
        ("llvm -mcpu=neoverse_n1", "Did you mean 'neoverse-n1'"),
        ("llvm -mcpu=icelake", "icelake-server"),
        ("llvm -mcpu=help", "unknown CPU"),
        ("llvm -mcpu -num-cores=2", "write -mcpu=VALUE"),
        ("llvm -cpu=znver4", "Did you mean '-mcpu'"),
        ("llvm -libs=mkl", "unknown target option '-libs'"),
        ("llvm -mcpu=znver4 -mcpu=znver3", "twice"),
        ("llvm -device=arm_cpu -mtriple=armv7l-linux-gnueabihf -mattr=+neon", "32-bit Arm"),
        ("llvm -mcpu=cortex-a7", "32-bit Arm"),
        ("llvm -mtriple=aarch64-linux-android", "64-bit Linux with glibc"),
        ("llvm -mtriple=arm64-apple-darwin", "64-bit Linux with glibc"),
        ("llvm -mtriple=riscv64-linux-gnu", "unsupported triple"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=neoverse-n1", "two architectures"),
        ("llvm -device=arm_cpu -mcpu=skylake", "two architectures"),
        ("llvm -device=mali", "unknown target device"),
        ("llvm -mcpu=skylake -mattr=+neon", "a feature of aarch64"),
        ("llvm -mcpu=cortex-a55 -mattr=+fp16", "fullfp16"),
        ("llvm -mcpu=cortex-a55 -mattr=-neon", "needs neon"),
        ("llvm -num-cores=0", "-num-cores must be"),
    ],
)
def test_invalid_target_raises_user_error(text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        Target.parse(text)


@pytest.mark.parametrize(
    ("cpu", "expected", "unexpected"),
    [
        ("sapphirerapids", r"vfmadd\w+\s+%zmm", "ymm"),
        ("skylake-avx512", r"vfmadd\w+\s+%zmm", "ymm"),
        ("znver5 -mattr=-avx512f", r"vfmadd\w+\s+%ymm", "zmm"),
        ("neoverse-v1", r"fmla\s+v\d+\.4s", r"\bz\d+\."),
    ],
)
def test_assembly_uses_target_vector_width(cpu, expected, unexpected):
    target = Target.parse(f"llvm -mcpu={cpu}")
    vector = "<16 x float>"
    text = f"""
        define void @square(ptr %p) #0 {{
            %a = load {vector}, ptr %p
            %b = call {vector} @llvm.fma.v16f32({vector} %a, {vector} %a, {vector} %a)
            store {vector} %b, ptr %p
            ret void
        }}
        attributes #0 = {{ {format_function_attributes(target)} }}"""
    code = compile_assembly(text, target)
    assert re.search(expected, code)
    assert not re.search(unexpected, code)

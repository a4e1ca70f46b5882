"""Parse TVM target strings. Every name is validated, since LLVM can exit on an invalid name."""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from loopwright_runtime import UserError
from loopwright_runtime.cpu import FEATURES, detect_host_features, get_host_architecture
from loopwright_runtime.errors import suggest_names
from loopwright_runtime.vta.geometry import Geometry
from tir.target.cpu_features import get_cpu_features
from tir.target.cpus import CPUS, IMPLIED_FEATURES, get_baseline_cpu, get_cpu_parameters
from tir.target.llvm_thread import run_on_llvm_thread

_EXAMPLE = 'such as "llvm" (this CPU) or "llvm -mcpu=neoverse-n1"'
_ARM32_MESSAGE = (
    "is 32-bit Arm, which loopwright does not support. On a board with a 64-bit system, use "
    'AArch64: for a Raspberry Pi 4, "llvm -mcpu=cortex-a72"'
)
_ARM32_CPU = re.compile(r"arm\d.*|cortex-(a(5|7|8|9|12|15|17|32)|m\d.*|r[4-8]f?|r52)")
_ARCHITECTURE_NAMES = {"arm64": "aarch64", "amd64": "x86_64", "x86-64": "x86_64"}
_OPTIONS = ("mcpu", "mtriple", "mattr", "device", "num-cores", "accelerator")
# Options that TVM's presets and printed targets carry, and that change nothing here.
_IGNORED_OPTIONS = ("keys", "model", "link-params", "opt-level", "mfloat-abi", "tag")


@dataclass(frozen=True)
class CpuSelection:
    """The CPU and features that a target string selects."""

    architecture: str
    cpu: str
    features: frozenset[str]
    cores: int | None = None
    is_native: bool = False
    accelerator: Geometry | None = None


@cache
def detect_host_cpu() -> CpuSelection:
    """Return the host CPU and its reported features, some of which a hypervisor may mask."""
    architecture = get_host_architecture()
    if architecture not in CPUS:
        return CpuSelection(architecture, "generic", frozenset())
    reported = (
        detect_host_features()
        | get_cpu_parameters(architecture, get_baseline_cpu(architecture)).features
    )
    usable = frozenset(
        name for name in reported if _get_implied_features(architecture, name) <= reported
    )
    name = run_on_llvm_thread(llvm.get_host_cpu_name)()
    return CpuSelection(
        architecture, get_baseline_cpu(architecture) if name == "generic" else name, usable
    )


def parse_target_string(text: object) -> CpuSelection:
    """Resolve `text`, a target string or its JSON form, to one CPU and its features."""
    options = _parse_options(text)
    cpu = options.get("mcpu")
    changes = [change.strip() for change in options.get("mattr", "").split(",") if change.strip()]
    architecture = _resolve_architecture(options)
    host = detect_host_cpu()
    # Features are added to the baseline, as in TVM, but removed from the host CPU.
    implicitly_host = "mtriple" not in options and all(c.startswith("-") for c in changes)
    is_native = cpu == "native" or (
        architecture == host.architecture and not cpu and implicitly_host
    )
    if is_native:
        cpu, features = host.cpu, host.features
    else:
        cpu = get_baseline_cpu(architecture) if cpu in (None, "generic") else cpu
        assert cpu is not None
        features = get_cpu_features(architecture, cpu)
    for change in changes:
        features = _change_features(architecture, features, change)
    cores = _parse_core_count(options.get("num-cores"))
    accelerator = Geometry.parse(options["accelerator"]) if "accelerator" in options else None
    return CpuSelection(architecture, cpu, features, cores, is_native, accelerator)


def _parse_options(text: object) -> dict[str, str]:
    kind, pairs = _tokenize_target(text)
    if kind != "llvm":
        known_cpu = any(kind in rows for rows in CPUS.values())
        hint = (
            f' Did you mean "llvm -mcpu={kind}"?'
            if known_cpu
            else _format_suggestion(kind, ["llvm"])
        )
        raise UserError(
            f"unknown target {kind!r}: loopwright compiles for CPUs, so a target starts with "
            f'"llvm", {_EXAMPLE}.{hint}'
        )
    options: dict[str, str] = {}
    for name, value in pairs:
        if name in _IGNORED_OPTIONS:
            continue
        if name not in _OPTIONS:
            known = [f"-{option}" for option in _OPTIONS]
            raise UserError(
                f"unknown target option {'-' + name!r}: the options are {', '.join(known)}."
                + _format_suggestion("-" + name, known)
            )
        if name == "mattr":
            options[name] = f"{options.get(name, '')},{value}"
        elif not value:
            raise UserError(f"the target option -{name} needs a value: write -{name}=VALUE")
        elif options.setdefault(name, value) != value:
            raise UserError(
                f"the target sets -{name} twice, to {options[name]!r} and {value!r}: remove one "
                "value"
            )
    return options


def _tokenize_target(text: object) -> tuple[str, list[tuple[str, str]]]:
    """Return the kind and the (name, value) options of the target `text`, in lowercase."""
    try:
        if isinstance(text, str) and text.lstrip().startswith("{"):
            text = json.loads(text)
        if isinstance(text, Mapping) and isinstance(text.get("kind"), str):
            tokens = [text["kind"]] + [
                f"{name}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"
                for name, value in text.items()
                if name != "kind"
            ]
        elif isinstance(text, str):
            joined = re.sub(r"(\s-[-\w]+)\s+(?=[^-\s])", r"\1=", text)  # as in -num-cores 4
            tokens = shlex.split(re.sub(r",\s+(?=[+\w])", ",", joined))
        else:
            raise UserError(f"target must be a string, {_EXAMPLE}, not {type(text).__name__}")
    except ValueError as error:
        raise UserError(f"cannot parse the target {text!r}: {error}") from None
    kind, *rest = [token.lower() for token in tokens] or [""]
    return kind, [(name, value) for name, _, value in (w.lstrip("-").partition("=") for w in rest)]


def _resolve_architecture(options: Mapping[str, str]) -> str:
    """Return the architecture that `options` imply, defaulting to the host architecture."""
    option_by_architecture: dict[str, str] = {}
    if "mtriple" in options:
        option_by_architecture[_parse_triple(options["mtriple"])] = f"-mtriple={options['mtriple']}"
    if options.get("mcpu", "generic") != "generic":
        option_by_architecture[_find_cpu_architecture(options["mcpu"])] = f"-mcpu={options['mcpu']}"
    device = options.get("device", "cpu")
    if device == "arm_cpu":
        option_by_architecture["aarch64"] = "-device=arm_cpu"
    elif device == "vta":
        raise UserError('-device=vta is TVM\'s spelling: use "llvm -accelerator=vta"')
    elif device != "cpu":
        raise UserError(f"unknown target device {device!r}: use -device=arm_cpu, or omit -device")
    if len(option_by_architecture) > 1:
        conflict = " but ".join(
            f"{option} is {name}" for name, option in option_by_architecture.items()
        )
        raise UserError(
            f"the target specifies two architectures: {conflict}. Remove one of these options"
        )
    architecture = next(iter(option_by_architecture), get_host_architecture())
    if architecture not in CPUS:
        raise UserError(
            f"the host architecture is {architecture}, but loopwright compiles for x86_64 and "
            'aarch64: set -mcpu, as in "llvm -mcpu=neoverse-n1"'
        )
    return architecture


def _parse_triple(triple: str) -> str:
    match = re.fullmatch(r"(x86-64|[^-]*)(.*)", triple, re.DOTALL)
    assert match is not None
    name, system = _ARCHITECTURE_NAMES.get(match[1], match[1]), match[2]
    if name.startswith(("arm", "thumb")):
        raise UserError(f"the triple {triple!r} {_ARM32_MESSAGE}")
    if name not in CPUS or not re.fullmatch(r"((-\w+)?-linux(-gnu)?)?", system):
        known = [f"{architecture}-linux-gnu" for architecture in CPUS]
        raise UserError(
            f"unsupported triple {triple!r}: loopwright compiles for 64-bit Linux with glibc, "
            f"so use -mtriple={' or '.join(known)}"
        )
    return name


def _find_cpu_architecture(cpu: str) -> str:
    if cpu == "native":
        return get_host_architecture()
    for architecture, rows in CPUS.items():
        if cpu in rows:
            return architecture
    if _ARM32_CPU.fullmatch(cpu):
        raise UserError(f"the CPU {cpu!r} {_ARM32_MESSAGE}")
    for architecture in CPUS:
        if cpu in _query_llvm_names(architecture)["CPUs"]:
            return architecture
    known = {name for architecture in CPUS for name in _query_llvm_names(architecture)["CPUs"]}
    hint = _format_suggestion(cpu, known) or " Omit -mcpu to compile for the host CPU."
    raise UserError(f"unknown CPU {cpu!r} in -mcpu.{hint}")


def _change_features(architecture: str, features: frozenset[str], change: str) -> frozenset[str]:
    """Return `features` with `change`, a single -mattr item, applied.

    A feature that no kernel uses is neither enabled nor required.
    """
    name = change[1:] if change[0] in "+-" else change
    table = FEATURES[architecture]
    if name not in table and name not in _query_llvm_names(architecture)["features"]:
        for other, other_table in FEATURES.items():
            if name in other_table:
                raise UserError(
                    f"{name!r} in -mattr is a feature of {other}, but the target is "
                    f"{architecture}: remove the feature, or use -mtriple={other}-linux-gnu"
                )
        known = {*table, *_query_llvm_names(architecture)["features"]}
        raise UserError(
            f"unknown {architecture} feature {name!r} in -mattr."
            + (_format_suggestion(name, known) or f" Kernels use {', '.join(table)}.")
        )
    if not change.startswith("-"):
        added = [name] if name in table else IMPLIED_FEATURES.get(name, frozenset())
        return features.union(*(_get_implied_features(architecture, feature) for feature in added))
    if name in (next(iter(table)), "sse", "fp-armv8"):
        raise UserError(f"every kernel for {architecture} needs {name}: remove -{name} from -mattr")
    return frozenset(
        feature for feature in features if name not in _get_implied_features(architecture, feature)
    )


def _get_implied_features(architecture: str, feature: str) -> frozenset[str]:
    """Return `feature` and all the features that it implies, transitively."""
    direct = FEATURES[architecture][feature].implies
    return frozenset({feature}).union(
        *(_get_implied_features(architecture, dependency) for dependency in direct)
    )


def _parse_core_count(value: str | None) -> int | None:
    if value is None:
        return None
    if not re.fullmatch(r"0*[1-9][0-9]{0,3}", value):
        raise UserError(f"-num-cores must be an integer from 1 to 9999, not {value!r}")
    return int(value)


@cache
def _query_llvm_names(architecture: str) -> Mapping[str, frozenset[str]]:
    """Return the "CPUs" and "features" that LLVM knows for `architecture`.

    This needs a subprocess, because LLVM only prints them, and only once per process.
    """
    script = (
        "import llvmlite.binding as llvm; llvm.initialize_all_targets(); "
        f"llvm.Target.from_triple('{architecture}').create_target_machine(cpu='help')"
    )
    command = [sys.executable, "-P", "-c", script]  # -P: import nothing from the working directory
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    sections = re.split(r"^Available (\w+) for this target:$", listing, flags=re.MULTILINE)
    return {
        title: frozenset(re.findall(r"^  (\S+)", body, flags=re.MULTILINE))
        for title, body in zip(sections[1::2], sections[2::2], strict=True)
    }


def _format_suggestion(name: str, known: Collection[str]) -> str:
    """Return `suggest_names` as a sentence to append to an error message, or ""."""
    suggestion = suggest_names(name, known)
    return f" {suggestion[0].upper()}{suggestion[1:]}" if suggestion else ""

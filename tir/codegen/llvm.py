"""Compile LLVM IR text to machine code for a target."""

from tir.target import Target
from tir.target.cpus import CPUS, get_baseline_cpu
from tir.target.llvm_module import create_machine, format_features, optimize_module
from tir.target.llvm_thread import run_on_llvm_thread


def format_function_attributes(target: Target) -> str:
    """Return the contents of `attributes #0 = { ... }`, which every function for `target` needs.

    The CPU is named only for tuning: as "target-cpu" it would enable features that the
    target does not list. The vector widths stop LLVM from halving 512-bit vectors on Intel.
    Stack probes touch each page of a large frame in order, so it cannot skip a guard page.
    """
    # LLVM's scheduling models for some other Arm CPUs, such as oryon-1, abort the process.
    is_unverified = target.architecture == "aarch64" and target.cpu not in CPUS["aarch64"]
    baseline_cpu = get_baseline_cpu(target.architecture)
    tuning_cpu = baseline_cpu if is_unverified else target.cpu
    bits = 8 * target.vector_bytes
    return (
        f'nounwind "target-cpu"="{baseline_cpu}" "tune-cpu"="{tuning_cpu}" '
        f'"target-features"="{format_features(_list_codegen_features(target))}" '
        '"probe-stack"="inline-asm" '
        f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    )


@run_on_llvm_thread
def compile_object(ir_text: str, target: Target) -> bytes:
    """Optimize `ir_text` and return a position-independent ELF object for `target`."""
    machine = create_machine(target.architecture, target.features)
    with optimize_module(ir_text, machine) as module:
        return bytes(machine.emit_object(module))


@run_on_llvm_thread
def compile_assembly(ir_text: str, target: Target) -> str:
    """Optimize `ir_text` and return the assembly of the code that `compile_object` emits."""
    machine = create_machine(target.architecture, target.features)
    with optimize_module(ir_text, machine) as module:
        return str(machine.emit_assembly(module))


def _list_codegen_features(target: Target) -> tuple[str, ...]:
    """Return the features of `target`, with the tuning features that no CPU requires."""
    avoids_pairs = target.architecture == "aarch64" and not target.has_paired_loads
    return (*target.features, *["disable-ldp"] * avoids_pairs)

"""The features that a CPU name implies, among those that kernels may use."""

from functools import cache

from loopwright_runtime.cpu import FEATURES
from tir.target.cpus import CPUS, get_cpu_parameters
from tir.target.llvm_module import create_machine, optimize_module
from tir.target.llvm_thread import run_on_llvm_thread


@cache
def get_cpu_features(architecture: str, cpu: str) -> frozenset[str]:
    """Return the features of `cpu`, which must be a name that LLVM knows.

    For a CPU in `CPUS`, the features come from its row, and tuning logs store them. For any other
    CPU, they are queried from LLVM.
    """
    features = get_cpu_parameters(architecture, cpu).features
    return features if cpu in CPUS[architecture] else features | _query_llvm(architecture, cpu)


@run_on_llvm_thread
def _query_llvm(architecture: str, cpu: str) -> frozenset[str]:
    """Return the features that LLVM assigns to `cpu`.

    LLVM's C interface has no such query, so this uses the inliner: it inlines a function for `cpu`
    plus one feature into a function for `cpu` alone only if `cpu` has that feature. LLVM exits on a
    32-bit x86 CPU unless "+64bit" is set.
    """
    mode = "+64bit" if architecture == "x86_64" else "+neon"
    attributes = f'"target-cpu"="{cpu}" "target-features"'
    ir_text = "".join(
        f"""
        define internal i32 @"{name}"(ptr %p) {attributes}="{mode},+{name}" {{
            %value = load volatile i32, ptr %p
            ret i32 %value
        }}
        define i32 @"call.{name}"(ptr %p) {attributes}="{mode}" {{
            %value = call i32 @"{name}"(ptr %p)
            ret i32 %value
        }}"""
        for name in FEATURES[architecture]
    )
    with optimize_module(ir_text, create_machine(architecture, ())) as module:
        remaining = {function.name for function in module.functions}
    return frozenset(FEATURES[architecture].keys() - remaining)

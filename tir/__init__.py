"""The tensor IR: define stages, schedule them with checked primitives, and compile them."""

from tir.analysis.interpreter import evaluate
from tir.analysis.specialization import find_size_symbols, specialize_to_typical, substitute_sizes
from tir.codegen.memory import MAX_SHUFFLED_STRIDE
from tir.codegen.store_groups import MAX_MERGED_STORES
from tir.compiler import CompiledKernel, assembly, compile, llvm_ir
from tir.intrinsic import ANY_STRIDE, Intrinsic, MemoryScope
from tir.ir import sizes
from tir.ir.expr import Expr
from tir.ir.index import compute_dense_strides, to_index, unravel_index
from tir.ir.kinds import Op
from tir.ir.operators import equal, exp, fma, maximum, minimum, sum
from tir.ir.printer import show_stages
from tir.ir.scalar import (
    OPS,
    apply,
    bitcast,
    cast,
    checked_index,
    choose,
    clamped_index,
    const,
    make_symbol,
    substitute_variables,
    where,
)
from tir.ir.sizes import Dim, Size
from tir.ir.stage import (
    Placeholder,
    Stage,
    Tensor,
    axis,
    compute,
    define_stage,
    placeholder,
    reduce,
)
from tir.kernel import Kernel, build
from tir.lowering import lower
from tir.lowering.transforms.vectorize import get_lane_stride
from tir.scheduling.errors import ScheduleError
from tir.scheduling.loops import Loop, fused
from tir.scheduling.schedule import Schedule, schedule
from tir.target import Target

__all__ = [
    "ANY_STRIDE",
    "MAX_MERGED_STORES",
    "MAX_SHUFFLED_STRIDE",
    "OPS",
    "CompiledKernel",
    "Dim",
    "Expr",
    "Intrinsic",
    "Kernel",
    "Loop",
    "MemoryScope",
    "Op",
    "Placeholder",
    "Schedule",
    "ScheduleError",
    "Size",
    "Stage",
    "Target",
    "Tensor",
    "apply",
    "assembly",
    "axis",
    "bitcast",
    "build",
    "cast",
    "checked_index",
    "choose",
    "clamped_index",
    "compile",
    "compute",
    "compute_dense_strides",
    "const",
    "define_stage",
    "equal",
    "evaluate",
    "exp",
    "find_size_symbols",
    "fma",
    "fused",
    "get_lane_stride",
    "llvm_ir",
    "lower",
    "make_symbol",
    "maximum",
    "minimum",
    "placeholder",
    "reduce",
    "schedule",
    "show_stages",
    "sizes",
    "specialize_to_typical",
    "substitute_sizes",
    "substitute_variables",
    "sum",
    "to_index",
    "unravel_index",
    "where",
]

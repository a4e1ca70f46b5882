"""VTA's scratchpads as memory scopes, and its operations on one element as intrinsics."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from loopwright_runtime.vta.encoding import AluOpcode, Instruction, Opcode
from loopwright_runtime.vta.geometry import Geometry, MemoryType
from tir.intrinsic import Intrinsic, MemoryScope
from tir.ir import scalar
from tir.ir.kinds import Op
from tir.ir.stage import Stage, axis, compute, define_stage, placeholder, reduce
from tir.loop_ir.stmt import Function, IntrinsicCall, iterate_statements

ALU_OPCODES: Mapping[str, AluOpcode] = {
    Op.MIN: AluOpcode.MIN,
    Op.MAX: AluOpcode.MAX,
    Op.ADD: AluOpcode.ADD,
    Op.SHR: AluOpcode.SHR,
}


@dataclass(frozen=True)
class Operation:
    """The `emit` of an intrinsic: the instruction `template`, without its operands."""

    geometry: Geometry
    template: Instruction


@dataclass(frozen=True)
class VtaIntrinsics:
    """The scopes and intrinsics of one geometry. The ALU tables are keyed by operation."""

    inp: MemoryScope
    wgt: MemoryScope
    acc: MemoryScope
    load_inp: Intrinsic
    load_wgt: Intrinsic
    load_acc: Intrinsic
    store: Intrinsic
    gemm: Intrinsic
    alu: Mapping[str, Intrinsic]
    alu_immediate: Mapping[str, Intrinsic]


def uses_accelerator(function: Function) -> bool:
    """Return whether `function` calls an intrinsic of an accelerator."""
    calls = (x for x in iterate_statements(function.body) if isinstance(x, IntrinsicCall))
    return any(isinstance(call.intrinsic.emit, Operation) for call in calls)


@cache
def get_intrinsics(geometry: Geometry) -> VtaIntrinsics:
    """Return the portable operations of `geometry`."""
    block = geometry.block_size
    inp = MemoryScope("inp", geometry.inp_bytes, is_addressable=False)
    wgt = MemoryScope("wgt", geometry.wgt_bytes, is_addressable=False)
    acc = MemoryScope("acc", geometry.acc_bytes, is_addressable=False)

    def declare(
        name: str,
        definition: Stage,
        template: Instruction,
        scopes: Mapping[str, MemoryScope],
        reset: Intrinsic | None = None,
    ) -> Intrinsic:
        in_place = "value" if template.opcode == Opcode.ALU else None
        padded = ["source"] if template.memory_type == MemoryType.INP else []
        operation = Operation(geometry, template)
        return Intrinsic(name, definition, operation, scopes, in_place, padded, reset)

    def declare_load(scope: MemoryScope, shape: tuple[int, ...], dtype: str) -> Intrinsic:
        copy = define_stage("result", shape, (), placeholder("source", shape, dtype).__getitem__)
        template = Instruction(Opcode.LOAD, memory_type=MemoryType[scope.name.upper()])
        return declare(f"load_{scope.name}", copy, template, {"result": scope})

    value, operand = (placeholder(name, (block,), "int32") for name in ("value", "operand"))
    immediate = placeholder("immediate", (), "int32")

    def declare_alu(op: str, uses_immediate: bool) -> Intrinsic:
        definition = compute(
            "result",
            (block,),
            lambda j: scalar.apply(op, value[j], immediate[()] if uses_immediate else operand[j]),
        )
        template = Instruction(Opcode.ALU, alu_opcode=ALU_OPCODES[op], use_imm=uses_immediate)
        names = ("result", "value") if uses_immediate else ("result", "value", "operand")
        name = f"alu_{op}{'_immediate' * uses_immediate}"
        return declare(name, definition, template, dict.fromkeys(names, acc))

    vector = placeholder("vector", (block,), "int8")
    matrix, k = placeholder("matrix", (block, block), "int8"), axis("k", block)
    product = compute(
        "result",
        (block,),
        lambda j: reduce(
            Op.ADD, scalar.cast(vector[k], "int32") * scalar.cast(matrix[j, k], "int32"), k
        ),
    )
    zeros = compute("result", (block,), lambda j: scalar.const(0, "int32"))
    low_bytes = compute("result", (block,), lambda j: scalar.cast(value[j], "int8"))
    return VtaIntrinsics(
        inp,
        wgt,
        acc,
        declare_load(inp, (block,), "int8"),
        declare_load(wgt, (block, block), "int8"),
        declare_load(acc, (block,), "int32"),
        declare(
            "store",
            low_bytes,
            Instruction(Opcode.STORE, memory_type=MemoryType.OUT),
            {"value": acc},
        ),
        declare(
            "gemm",
            product,
            Instruction(Opcode.GEMM),
            {"result": acc, "vector": inp, "matrix": wgt},
            declare("reset", zeros, Instruction(Opcode.GEMM, reset=1), {"result": acc}),
        ),
        {op: declare_alu(op, False) for op in ALU_OPCODES},
        {op: declare_alu(op, True) for op in ALU_OPCODES},
    )

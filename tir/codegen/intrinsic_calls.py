"""Emit the call of an intrinsic whose `emit` is the body of an LLVM function."""

import hashlib
from functools import cache

import llvmlite.binding as llvm

from loopwright_runtime import UserError
from tir.codegen.ir_writer import Value, get_element_type
from tir.codegen.values import ExpressionEmitter
from tir.intrinsic import Intrinsic
from tir.ir import scalar
from tir.ir.kinds import Op
from tir.loop_ir.stmt import IntrinsicCall, get_buffer
from tir.target.llvm_thread import run_on_llvm_thread


def emit_intrinsic_call(values: ExpressionEmitter, call: IntrinsicCall) -> None:
    """Define the intrinsic of `call` as a function that is always inlined, and call it."""
    intrinsic, target = call.intrinsic, values.target
    if not isinstance(intrinsic.emit, str):
        raise UserError(
            f"the intrinsic {intrinsic.name} has no LLVM IR: compile for a target with its "
            "accelerator, or set emit to the body of an LLVM function"
        )
    if intrinsic.required_feature not in (None, *target.features):
        raise UserError(
            f"the intrinsic {intrinsic.name} requires {intrinsic.required_feature}, which CPU "
            f"{target.cpu} lacks: select another target or intrinsic"
        )
    arguments = [values.memory.emit_address(call.buffer, call.offset)]
    for tensor, operand in zip(intrinsic.operands, call.operands, strict=True):
        if not tensor.shape:
            arguments.append(values.emit_expression(operand))
            continue
        is_load = operand.op is Op.LOAD  # otherwise it was folded to the padding
        arguments.append(
            values.memory.emit_address(get_buffer(operand), operand.args[0])
            if is_load
            else Value("ptr", 1, "null")
        )
        if tensor.name in intrinsic.padded:
            arguments.append(values.emit_expression(operand.args[1] if is_load else scalar.FALSE))
    arguments += map(values.emit_expression, call.strides)
    function = f"({', '.join(_list_parameters(intrinsic))}) alwaysinline #0 {{\n"
    function += f"{intrinsic.emit}\n  ret void\n}}"
    if error := _find_llvm_error(f"define void @f{function}\nattributes #0 = {{ nounwind }}"):
        raise UserError(f"emit of the intrinsic {intrinsic.name} is not valid LLVM IR: {error}")
    name = f"intrinsic.{hashlib.sha256(function.encode()).hexdigest()[:16]}"
    values.out.globals[name] = f"define internal void @{name}{function}"
    values.out.emit_instruction(f"call void @{name}({', '.join(map(str, arguments))})")


def _list_parameters(intrinsic: Intrinsic) -> list[str]:
    parameters = [f"ptr %{intrinsic.definition.name}"]
    for tensor in intrinsic.operands:
        parameters.append(
            f"{'ptr' if tensor.shape else get_element_type(tensor.dtype)} %{tensor.name}"
        )
        if tensor.shape and tensor.name in intrinsic.padded:
            parameters.append(f"i1 %{tensor.name}.is_in_bounds")
    return parameters + [
        f"i64 %{tensor.name}.stride{axis}"
        for tensor in (intrinsic.definition, *intrinsic.operands)
        for axis, stride in enumerate(tensor.strides)
        if not isinstance(stride, int)
    ]


@cache
@run_on_llvm_thread
def _find_llvm_error(text: str) -> str | None:
    try:
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.verify()
    except RuntimeError as error:
        return str(error).strip()
    return None

"""Compile a schedule to object code, and run its `pack` function in this process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tir.codegen import llvm
from tir.codegen.function import EmittedModule, compute_padded_bytes, emit_module
from tir.ir.expr import iterate_nodes
from tir.ir.kinds import Op
from tir.ir.sizes import Symbol
from tir.linker.jit import call_in_process
from tir.linker.program import ObjectCode
from tir.loop_ir.stmt import Function, get_buffer, get_expressions, iterate_statements
from tir.lowering import lower, run_passes
from tir.scheduling.schedule import Schedule
from tir.scheduling.stage_schedule import find_consumers
from tir.target import Target
from tir.vta.assembler import Stream, assemble_stream
from tir.vta.embedding import emit_stream_kernel
from tir.vta.intrinsics import uses_accelerator


@dataclass(frozen=True)
class PackedBuffer:
    """A zero-initialized buffer that `pack` fills. `is_cold` is true if it is rarely read."""

    bytes: int
    is_cold: bool


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel's object code. `run` and `pack` take the inputs, the outputs, then `packed`.

    `run` reads only the inputs whose indices are in `run_inputs`, and `pack` reads only the inputs
    in `pack_inputs`. Other inputs, and the outputs of `pack`, may be passed any address.
    """

    run: ObjectCode
    run_inputs: frozenset[int]
    pack: ObjectCode | None
    pack_inputs: frozenset[int]
    packed: tuple[PackedBuffer, ...]
    output_count: int
    symbols: tuple[Symbol, ...] = ()  # `run` takes their values last, each in a pointer's slot

    def run_pack(self, inputs: Sequence[np.ndarray | None], packed: Sequence[np.ndarray]) -> None:
        """Run `pack` to fill `packed`. Each of `inputs` must have its placeholder's strides."""
        if self.pack is not None:
            call_in_process(self.pack, [*inputs, *[None] * self.output_count, *packed])


def compile(
    schedule: Schedule,
    target: Target | str,
    symbol: str = "kernel",
    pack_target: Target | str = "llvm",
) -> CompiledKernel:
    """Compile `schedule` for `target`, as a kernel named `symbol`.

    `pack` is compiled for `pack_target`, by default the host. Its output is the same on any CPU.
    """
    lowered, input_count = lower(schedule), len(schedule.inputs)
    run = _compile_function(lowered.run, Target.parse(target), symbol, fuse=True)
    buffers = lowered.run.arguments[input_count + len(schedule.outputs) :]
    packed = tuple(
        PackedBuffer(
            compute_padded_bytes(buffer),
            all(schedule.plans[s].on_demand for s in find_consumers(schedule.plans, stage)),
        )
        for stage, buffer in zip(lowered.packed, buffers, strict=True)
    )
    pack, pack_inputs = None, frozenset[int]()
    if lowered.pack is not None:
        pack = _compile_function(
            lowered.pack, Target.parse(pack_target), f"{symbol}_pack", fuse=False
        )
        pack_inputs = _find_loaded_inputs(lowered.pack, input_count)
    return CompiledKernel(
        run,
        _find_loaded_inputs(lowered.run, input_count),
        pack,
        pack_inputs,
        packed,
        len(schedule.outputs),
        lowered.run.symbols,
    )


def llvm_ir(schedule: Schedule, target: Target | str = "llvm") -> str:
    """Return the unoptimized LLVM IR of `schedule` for `target`."""
    return _emit_function(lower(schedule).run, Target.parse(target), "kernel", fuse=True).text


def assembly(schedule: Schedule, target: Target | str = "llvm") -> str:
    """Return the assembly of `schedule` for `target`, or its accelerator's instructions."""
    if stream := _assemble_if_offloaded(lower(schedule).run, Target.parse(target)):
        return str(stream)
    return llvm.compile_assembly(llvm_ir(schedule, target), Target.parse(target))


def _assemble_if_offloaded(function: Function, target: Target) -> Stream | None:
    if target.accelerator is None or not uses_accelerator(function):
        return None
    return assemble_stream(function, target.accelerator)


def _emit_function(function: Function, target: Target, symbol: str, fuse: bool) -> EmittedModule:
    if stream := _assemble_if_offloaded(function, target):
        return EmittedModule(emit_stream_kernel(stream, target, symbol), 0, 0)
    return emit_module(run_passes(function, fuse and target.has_fma), target, symbol)


def _compile_function(function: Function, target: Target, symbol: str, fuse: bool) -> ObjectCode:
    emitted = _emit_function(function, target, symbol, fuse)
    code = llvm.compile_object(emitted.text, target)
    return ObjectCode(symbol, code, emitted.shared_bytes, emitted.thread_bytes)


def _find_loaded_inputs(function: Function, input_count: int) -> frozenset[int]:
    roots = (expr for stmt in iterate_statements(function.body) for expr in get_expressions(stmt))
    loaded = {get_buffer(expr) for expr in iterate_nodes(roots) if expr.op is Op.LOAD}
    return frozenset(
        n for n, buffer in enumerate(function.arguments[:input_count]) if buffer in loaded
    )

"""Emit LLVM IR for loop IR statements: control flow, threads and scratch memory.

A kernel is `i32 kernel(ptr arguments, ptr frame)`, with the frame that program.h describes. The
body of a parallel loop becomes a task that takes a range of iterations.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tir.codegen.intrinsic_calls import emit_intrinsic_call
from tir.codegen.ir_writer import IRWriter, Value, make_integer
from tir.codegen.llvm import format_function_attributes
from tir.codegen.memory import get_storage_type
from tir.codegen.store_groups import group_stores
from tir.codegen.values import ExpressionEmitter
from tir.ir import dtypes, index
from tir.loop_ir.stmt import (
    Allocate,
    Block,
    Buffer,
    For,
    ForSetBits,
    Function,
    If,
    IntrinsicCall,
    PrefetchHint,
    Store,
    iterate_statements,
)
from tir.lowering.transforms.vectorize import MAX_LANES
from tir.target import CACHE_LINE, Target

INTERLEAVED_STORE_COUNT = 4
MAX_STACK_BUFFER_BYTES = 8192  # a larger buffer goes in scratch
MAX_FRAME_BYTES = 1 << 18  # unrolling duplicates buffers, all of which use stack space
_FRAME_PARALLEL, _FRAME_SHARED = 0, 1


@dataclass(frozen=True)
class EmittedModule:
    """A kernel's LLVM IR, with the sizes of its shared and per-thread scratch memory."""

    text: str
    shared_bytes: int
    thread_bytes: int


def emit_module(function: Function, target: Target, symbol: str) -> EmittedModule:
    """Emit `function`, a result of `tir.lowering.run_passes`, as the kernel `symbol`."""
    module = _ModuleState(function, target, symbol)
    kernel = _FunctionEmitter(module, is_task=False)
    out, frame = kernel.out, Value("ptr", 1, "%frame")
    kernel.emit_prologue(Value("ptr", 1, "%arguments"), _load_field(out, frame, _FRAME_SHARED), {})
    kernel.emit_block(function.body)
    module.functions.append(
        kernel.finish_function(f"define dso_local i32 @{symbol}(ptr %arguments, ptr %frame)")
    )
    attributes = f"attributes #0 = {{ {format_function_attributes(target)} }}"
    text = "\n".join([*module.globals.values(), *module.functions, attributes, "!0 = !{}", ""])
    return EmittedModule(text, module.scratch_bytes[False], module.scratch_bytes[True])


def compute_padded_bytes(buffer: Buffer) -> int:
    """Return the byte size of `buffer`, padded for a vector that starts at its last element."""
    size = (buffer.size + MAX_LANES) * dtypes.get_itemsize(buffer.dtype)
    return -(-size // CACHE_LINE) * CACHE_LINE


def _load_field(out: IRWriter, record: Value, field_index: int, element: str = "ptr") -> Value:
    return out.emit_value(
        element, 1, f"load {element}, {out.emit_gep(record, 'i64', make_integer(field_index))}"
    )


def _find_stored_buffers(block: Block) -> frozenset[Buffer]:
    statements = iterate_statements(block)
    return frozenset(x.buffer for x in statements if isinstance(x, Store | IntrinsicCall))


def _is_parallel(stmt: object) -> bool:
    return isinstance(stmt, For) and stmt.kind == "parallel"


class _ModuleState:
    def __init__(self, function: Function, target: Target, symbol: str) -> None:
        self.arguments, self.target, self.symbol = function.arguments, target, symbol
        local_buffers = (
            stmt.buffers for stmt in iterate_statements(function.body) if isinstance(stmt, Allocate)
        )
        self.written = _find_stored_buffers(function.body).union(*local_buffers)
        self.symbols = function.symbols
        self.globals: dict[str, str] = {}
        self.functions: list[str] = []
        self.scratch_bytes = {False: 0, True: 0}  # keyed by is_task: shared or per-thread


class _FunctionEmitter:
    def __init__(self, module: _ModuleState, is_task: bool) -> None:
        self.module, self.is_task = module, is_task
        self.out = IRWriter(module.globals)
        self.values = ExpressionEmitter(self.out, module.target, module.written)
        self.shared_offsets: dict[Buffer, int] = {}
        self.scratch_used = self.stack_used = 0

    def emit_prologue(
        self, arguments: Value, shared: Value, shared_offsets: dict[Buffer, int]
    ) -> None:
        self.arguments, self.shared = arguments, shared
        for argument_index, buffer in enumerate(self.module.arguments):
            self.values.pointers[buffer] = _load_field(self.out, arguments, argument_index)
        for argument_index, symbol in enumerate(self.module.symbols, len(self.module.arguments)):
            value = _load_field(self.out, arguments, argument_index, "i64")
            self.values.sizes.bind_symbol(symbol, value)
        for buffer, offset in shared_offsets.items():
            self.values.pointers[buffer] = self.out.emit_gep(shared, "i8", make_integer(offset))

    def finish_function(self, header: str) -> str:
        self.out.emit_instruction(
            f"ret {self.out.emit_conversion('zext', self.values.load_failure_flag(), 'i32')}"
        )
        return self.out.format_function(header)

    def emit_block(self, block: Block) -> None:
        values = self.values
        store_count, store_groups = 0, group_stores(block)
        for stmt_index, stmt in enumerate(block):
            match stmt:
                case Store(buffer):
                    if store_count % INTERLEAVED_STORE_COUNT == 0:
                        values.interleave_stores(
                            block[stmt_index : stmt_index + INTERLEAVED_STORE_COUNT]
                        )
                    store_count += 1
                    values.memory.emit_stores(store_groups[stmt_index])
                    values.invalidate_loads([buffer])
                case IntrinsicCall(buffer=buffer):
                    emit_intrinsic_call(values, stmt)
                    values.invalidate_loads([buffer])
                case PrefetchHint(buffer, offset, level):
                    pointer = values.memory.emit_address(buffer, offset)
                    self.out.emit_call(
                        "void", 1, "llvm.prefetch.p0", pointer, "i32 0", f"i32 {4 - level}", "i32 1"
                    )
                case Allocate():
                    self._emit_allocate(stmt)
                case If():
                    self._emit_if(stmt)
                case ForSetBits():
                    self._emit_set_bit_loop(stmt)
                case For(kind="parallel"):
                    self._emit_parallel_loop(stmt)
                case For():
                    self._emit_counted_loop(
                        stmt, make_integer(0), values.emit_expression(stmt.extent)
                    )

    def _emit_allocate(self, stmt: Allocate) -> None:
        scratch_offset = self.scratch_used
        is_private = self.is_task or not any(map(_is_parallel, iterate_statements(stmt.body)))
        for buffer in stmt.buffers:
            self.values.pointers[buffer] = self._allocate_buffer(buffer, is_private)
        self.emit_block(stmt.body)
        for buffer in stmt.buffers:
            self.shared_offsets.pop(buffer, None)
            self.values.private.discard(buffer)
        self.scratch_used = scratch_offset

    def _allocate_buffer(self, buffer: Buffer, is_private: bool) -> Value:
        """Allocate `buffer` on the stack if it is small and `is_private`, otherwise in scratch."""
        out, scratch_offset = self.out, self.scratch_used
        if (
            is_private
            and buffer.bytes <= MAX_STACK_BUFFER_BYTES
            and self.stack_used < MAX_FRAME_BYTES
        ):
            element = get_storage_type(buffer.dtype)
            # A vector's inactive lanes may extend past either end.
            allocation = out.emit_alloca(element, buffer.size + 2 * MAX_LANES)
            pointer = out.emit_gep(allocation, element, make_integer(MAX_LANES))
            self.stack_used += buffer.bytes
            self.values.private.add(buffer)
        else:
            scratch = Value("ptr", 1, "%scratch") if self.is_task else self.shared
            pointer = out.emit_gep(scratch, "i8", make_integer(scratch_offset))
            self.shared_offsets[buffer] = scratch_offset
            self.scratch_used += compute_padded_bytes(buffer)
            sizes = self.module.scratch_bytes
            sizes[self.is_task] = max(sizes[self.is_task], self.scratch_used)
        return pointer

    def _emit_if(self, stmt: If) -> None:
        out = self.out
        condition = self.values.emit_expression(stmt.condition)
        then, otherwise, done = out.make_name(), out.make_name(), out.make_name()
        out.emit_instruction(f"br {condition}, label %{then}, label %{otherwise}")
        for label, body in ((then, stmt.body), (otherwise, stmt.otherwise)):
            out.start_block(label)
            with self.values.enter_scope():
                self.emit_block(body)
            out.emit_instruction(f"br label %{done}")
        out.start_block(done)

    def _emit_loop(
        self,
        body: Block,
        initial: Value,
        emit_condition: Callable[[Value], Value],
        emit_step: Callable[[Value], Value],
    ) -> None:
        """Emit a loop whose state starts at `initial`, with the exit test at the bottom.

        `emit_step` emits `body` and returns the next state. The loop runs while `emit_condition` of
        the state is true.
        """
        out, stored = self.out, _find_stored_buffers(body)
        header, done, state = (
            out.make_name(),
            out.make_name(),
            initial._replace(name=f"%{out.make_name()}"),
        )
        out.emit_instruction(f"br {emit_condition(initial)}, label %{header}, label %{done}")
        preheader = out.block
        out.start_block(header)
        phi = len(out.lines)
        out.emit_instruction("")
        self.values.invalidate_loads(stored)
        with self.values.enter_scope():
            next_state = emit_step(state)
        out.emit_instruction(f"br {emit_condition(next_state)}, label %{header}, label %{done}")
        incoming = f"[{initial.name}, %{preheader}], [{next_state.name}, %{out.block}]"
        out.lines[phi] = f"  {state.name} = phi {state.type} {incoming}"
        out.start_block(done)

    def _emit_counted_loop(self, loop: For, begin: Value, end: Value) -> None:
        def emit_step(counter: Value) -> Value:
            self.values.variables[loop.var] = counter
            self.emit_block(loop.body)
            return self.out.emit_binary("add nsw", counter, make_integer(1))

        self._emit_loop(
            loop.body,
            begin,
            lambda counter: self.out.emit_binary("icmp slt", counter, end),
            emit_step,
        )

    def _emit_set_bit_loop(self, loop: ForSetBits) -> None:
        out = self.out

        def emit_step(mask: Value) -> Value:
            self.values.variables[loop.var] = out.emit_intrinsic("cttz", mask, "i1 true")
            self.emit_block(loop.body)
            return out.emit_binary("and", mask, out.emit_binary("add", mask, make_integer(-1)))

        initial = out.emit_conversion("zext", self.values.emit_expression(loop.mask), "i64")
        self._emit_loop(
            loop.body,
            initial,
            lambda mask: out.emit_binary("icmp ne", mask, make_integer(0)),
            emit_step,
        )

    def _emit_parallel_loop(self, loop: For) -> None:
        """Outline the body of `loop` as a task, and emit the call that runs it on the pool."""
        out, values, module = self.out, self.values, self.module
        captured = [self.arguments, self.shared, *values.variables.values()]
        closure = out.emit_alloca("i64", len(captured))
        for field_index, value in enumerate(captured):
            out.emit_instruction(
                f"store {value}, {out.emit_gep(closure, 'i64', make_integer(field_index))}"
            )

        task = _FunctionEmitter(module, is_task=True)
        record = Value("ptr", 1, "%closure")
        arguments, shared, *outer = (
            _load_field(task.out, record, n, v.element) for n, v in enumerate(captured)
        )
        task.emit_prologue(arguments, shared, self.shared_offsets)
        task.values.variables.update(zip(values.variables, outer, strict=True))
        task._emit_counted_loop(loop, Value("i64", 1, "%begin"), Value("i64", 1, "%end"))
        name = f"@{module.symbol}.task{len(module.functions)}"
        header = (
            f"define internal i32 {name}(ptr %closure, i64 %begin, i64 %end, ptr noalias %scratch)"
        )
        module.functions.append(task.finish_function(header))

        count = values.emit_expression(index.maximum(loop.extent, 0))
        run_parallel = _load_field(out, Value("ptr", 1, "%frame"), _FRAME_PARALLEL)
        status = out.emit_value(
            "i32", 1, f"call i32 {run_parallel.name}(ptr %frame, ptr {name}, {closure}, {count})"
        )
        values.update_failure_flag(out.emit_binary("icmp ne", status, make_integer(0, "i32")))
        values.invalidate_loads(_find_stored_buffers(loop.body))

"""Run a kernel's outer loops at compile time, and yield a command for each affine inner nest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from loopwright_runtime.arrays import Array
from loopwright_runtime.vta.encoding import IMMEDIATE_RANGE, Instruction, Opcode
from loopwright_runtime.vta.geometry import Geometry, MemoryType
from tir.analysis.interpreter import evaluate_elementwise
from tir.ir import dtypes, index
from tir.ir.expr import Expr
from tir.loop_ir.stmt import (
    Allocate,
    Block,
    Buffer,
    For,
    Function,
    If,
    IntrinsicCall,
    Stmt,
    get_buffer,
)
from tir.scheduling.errors import ScheduleError
from tir.vta.intrinsics import Operation

Values = Mapping[Expr, Any]


class Dimension(NamedTuple):
    """A loop of `extent` iterations, with the stride of each operand in hardware elements."""

    extent: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Command:
    """The operation `template` at every point of `dimensions`, outermost first.

    `bases` has the first element of each operand: (scratchpad, DRAM) for a transfer, and otherwise
    (dst, src, wgt). The DRAM operand is the kernel's argument `argument_index`. `mask`, if not
    None, has an axis for each dimension, and is false where a load reads padding.
    """

    template: Instruction
    bases: tuple[int, ...]
    dimensions: tuple[Dimension, ...]
    argument_index: int = 0
    mask: Array | None = None


class _AffineNest(NamedTuple):
    """Perfectly nested `loops` around `call`. No extent or condition depends on their variables."""

    loops: tuple[For, ...]
    conditions: tuple[Expr, ...]
    call: IntrinsicCall


def trace_commands(function: Function, geometry: Geometry) -> Iterator[Command]:
    """Yield the commands of `function` in program order, with scratchpad addresses assigned."""
    if function.symbols:
        raise ScheduleError("an accelerator's stream is static, but the kernel has run-time sizes")
    return _Tracer(function, geometry).trace_block(function.body, {})


class _Scratchpad:
    """A stack with two ends. A double-buffered allocation alternates between them."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free_ranges = [(0, capacity_bytes)]
        self._uses_top: dict[int, bool] = {}  # for each stack depth

    def allocate(self, buffer: Buffer) -> int:
        """Return the byte address of `buffer`. Lowering has checked that it fits."""
        depth, (start, stop) = len(self._free_ranges), self._free_ranges[-1]
        uses_top = buffer.copy_count > 1 and not self._uses_top.get(depth, True)
        self._uses_top[depth] = uses_top
        self._free_ranges.append(
            (start, stop - buffer.bytes) if uses_top else (start + buffer.bytes, stop)
        )
        return stop - buffer.bytes if uses_top else start

    def release(self) -> None:
        self._free_ranges.pop()


class _Tracer:
    def __init__(self, function: Function, geometry: Geometry) -> None:
        self.arguments, self.geometry = function.arguments, geometry
        self.scratchpads: dict[object, _Scratchpad] = {}
        self.addresses: dict[Buffer, int] = dict.fromkeys(function.arguments, 0)
        self.nests: dict[int, _AffineNest | None] = {}  # by the identity of a statement
        self.evaluate_bound = cache(_evaluate_bound)

    def trace_block(self, block: Block, values: Values) -> Iterator[Command]:
        for stmt in block:
            if id(stmt) not in self.nests:
                self.nests[id(stmt)] = _match_affine_nest(stmt)
            if nest := self.nests[id(stmt)]:
                yield from self._trace_nest(nest, values)
            elif isinstance(stmt, For):
                for step in range(self._evaluate(stmt.extent, values)):
                    yield from self.trace_block(stmt.body, {**values, stmt.var: step})
            elif isinstance(stmt, If):
                is_true = self._evaluate(stmt.condition, values)
                yield from self.trace_block(stmt.body if is_true else stmt.otherwise, values)
            elif isinstance(stmt, Allocate):
                scratchpads = list(map(self._allocate_buffer, stmt.buffers))
                yield from self.trace_block(stmt.body, values)
                for scratchpad in scratchpads:
                    scratchpad.release()
            else:
                raise ScheduleError(
                    "an accelerator's kernel has only its intrinsics, but this one has a "
                    f"{type(stmt).__name__} statement: tensorize every stage"
                )

    def _allocate_buffer(self, buffer: Buffer) -> _Scratchpad:
        if buffer.scope is None or buffer.scope.is_addressable:
            raise ScheduleError(
                f"{buffer.name} is not in a scratchpad of the accelerator: use set_scope, or "
                "compute it in a separate kernel"
            )
        scratchpad = self.scratchpads.setdefault(
            buffer.scope, _Scratchpad(buffer.scope.capacity_bytes)
        )
        self.addresses[buffer] = scratchpad.allocate(buffer)
        return scratchpad

    def _evaluate(self, expr: Expr, values: Values) -> int:
        return self.evaluate_bound(expr, tuple(values.get(x, 0) for x in expr.free_variables))

    def _trace_nest(self, nest: _AffineNest, values: Values) -> Iterator[Command]:
        call, operation = nest.call, nest.call.intrinsic.emit
        if not isinstance(operation, Operation) or operation.geometry != self.geometry:
            raise ScheduleError(
                f"{call.intrinsic.name} is not an intrinsic of {self.geometry}: use "
                "tir.vta.get_intrinsics(target.accelerator)"
            )
        extents = [self._evaluate(loop.extent, values) for loop in nest.loops]
        if min(extents, default=1) < 1 or not all(
            self._evaluate(condition, values) for condition in nest.conditions
        ):
            return
        template, accesses = operation.template, _list_accesses(call)
        if template.opcode == Opcode.STORE:
            accesses.reverse()
        elif template.opcode == Opcode.ALU:
            del accesses[1]  # the operand that the result overwrites
        if template.use_imm:
            template = template._replace(imm=_get_immediate(call))
        memories = _list_memories(template)
        located = [
            self._locate_access(*access, memory, nest.loops, values)
            for access, memory in zip(accesses, memories, strict=False)
        ]
        located += [[0] * (1 + len(extents))] * (len(memories) - len(located))
        bases, *strides = zip(*located, strict=True)
        dimensions = tuple(map(Dimension, extents, strides, strict=True))
        if not template.is_transfer:
            yield Command(template, bases, dimensions)
            return
        buffer = accesses[1][0]
        if template.opcode == Opcode.LOAD and buffer.kind == "output":
            raise ScheduleError(f"the kernel loads its output {buffer.name}: use two kernels")
        grid = zip((loop.var for loop in nest.loops), np.ix_(*map(range, extents)), strict=True)
        scalars = {variable: np.array(value) for variable, value in values.items()}
        is_in_bounds = evaluate_elementwise(call.operands[0].args[1], scalars | dict(grid))
        mask = None if is_in_bounds.all() else np.broadcast_to(is_in_bounds, extents)
        yield Command(template, bases, dimensions, self.arguments.index(buffer), mask)

    def _locate_access(
        self, buffer: Buffer, offset: Expr, memory: MemoryType, loops: Sequence[For], values: Values
    ) -> list[int]:
        """Return the first element of an access, and then its stride in each of `loops`."""
        itemsize, scales = dtypes.get_itemsize(buffer.dtype), index.get_terms(offset)[0]
        byte_counts = [self.addresses[buffer] + self._evaluate(offset, values) * itemsize]
        byte_counts += [scales.get(loop.var, 0) * itemsize for loop in loops]
        is_accumulator = buffer.scope is not None and memory is MemoryType.OUT
        element_bytes = self.geometry.get_element_bytes(
            MemoryType.ACC if is_accumulator else memory
        )
        if any(count % element_bytes for count in byte_counts):
            raise ScheduleError(
                f"{buffer.name}[{offset}] is not aligned to the accelerator's elements of "
                f"{element_bytes} bytes: pad or block its innermost axes"
            )
        return [count // element_bytes for count in byte_counts]


def _evaluate_bound(expr: Expr, values: tuple[int, ...]) -> int:
    """Return `expr`, given the value of each of its free variables."""
    bindings: Values = dict(zip(expr.free_variables, map(np.int64, values), strict=True))
    return int(evaluate_elementwise(expr, bindings))


def _list_memories(template: Instruction) -> tuple[MemoryType, ...]:
    if template.is_transfer:
        return (MemoryType(template.memory_type),) * 2
    source = MemoryType.INP if template.opcode == Opcode.GEMM else MemoryType.ACC
    return MemoryType.ACC, source, MemoryType.WGT


def _list_accesses(call: IntrinsicCall) -> list[tuple[Buffer, Expr]]:
    """Return the buffer and offset of the result of `call`, and of each tensor operand."""
    operands = zip(call.intrinsic.operands, call.operands, strict=True)
    loads = [load for tensor, load in operands if tensor.shape]
    return [(call.buffer, call.offset), *((get_buffer(load), load.args[0]) for load in loads)]


def _get_immediate(call: IntrinsicCall) -> int:
    immediate = call.operands[-1]
    if not immediate.is_const or immediate.value not in IMMEDIATE_RANGE:
        raise ScheduleError(
            f"{call.intrinsic.name} takes a 16-bit constant, not {immediate}: load a vector into "
            "scope acc instead"
        )
    return int(immediate.value)


def _match_affine_nest(stmt: Stmt) -> _AffineNest | None:
    if isinstance(stmt, IntrinsicCall):
        return _AffineNest((), (), stmt)
    if not isinstance(stmt, For | If) or len(stmt.body) != 1:
        return None
    if isinstance(stmt, If) and stmt.otherwise:
        return None
    if (inner := _match_affine_nest(stmt.body[0])) is None:
        return None
    if isinstance(stmt, If):
        return inner._replace(conditions=(stmt.condition, *inner.conditions))
    atoms = (x for _, offset in _list_accesses(inner.call) for x in index.get_terms(offset)[0])
    invariants = [
        *inner.conditions,
        *(loop.extent for loop in inner.loops),
        *(atom for atom in atoms if atom is not stmt.var),
    ]
    if any(stmt.var in expr.free_variables for expr in invariants):
        return None
    return inner._replace(loops=(stmt, *inner.loops))

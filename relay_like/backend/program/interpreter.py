"""Run a program in numpy, by evaluating the unscheduled definition of each workload."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import tir
from loopwright_runtime import UserError
from relay_like.backend.program.ir import Program
from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.backend.program.steps import (
    Branch,
    Loop,
    SizeCheck,
    SizeLoad,
    Step,
    list_accessed_buffers,
    rewrite_steps,
    walk_steps,
)
from relay_like.ir.expr import Array
from relay_like.ops.control.loops import MAX_ITERATIONS, check_iteration_index
from relay_like.ops.control.run_time_sizes import check_condition_values, validate_size
from schedules import Stages, Workload
from tir import sizes
from tir.ir.layout import Layout
from tir.ir.sizes import Symbol

_SAMPLED_ITERATION_COUNT = 3


class KernelValues(NamedTuple):
    """The arrays that `kernel` reads and computes, with the shapes of its workload's views.

    `bindings` has the values of the symbols that the run has computed.
    """

    kernel: Kernel
    inputs: list[Array]
    results: list[Array]
    bindings: Mapping[Symbol, int]


class Memory:
    """The contents of a program's buffers. A buffer with no storage is allocated on first use."""

    def __init__(self) -> None:
        self._arrays: dict[Buffer, Array] = {}

    def bind_arrays(self, buffers: Sequence[Buffer], arrays: Sequence[Array]) -> None:
        """Use `arrays` as the contents of `buffers`. Contiguous arrays are not copied."""
        self._arrays.update(zip(buffers, map(np.ravel, arrays), strict=True))

    def bind_arena(self, arena: Array, byte_offsets: Mapping[Buffer, int]) -> None:
        """Store each buffer of `byte_offsets` at its offset in the uint8 array `arena`."""
        for buffer, offset in byte_offsets.items():
            self._arrays[buffer] = arena[offset : offset + buffer.nbytes].view(buffer.dtype)

    def get_array(self, location: Location) -> Array:
        """Return a numpy view of the elements at `location`."""
        buffer = location.buffer
        if buffer not in self._arrays:
            element_count = sizes.get_max(buffer.size)
            value = np.zeros(element_count, buffer.dtype) if buffer.value is None else buffer.value
            self._arrays[buffer] = np.ravel(value)
        return location.layout.make_array_view(self._arrays[buffer])

    def release_buffer(self, buffer: Buffer) -> None:
        self._arrays.pop(buffer, None)


def evaluate_workload(workload: Workload, inputs: Sequence[Array]) -> list[Array]:
    """Return the outputs of the unscheduled definition of `workload` for `inputs`."""
    placeholders, outputs = workload.make_definition()
    if isinstance(workload, Stages) and workload.evaluate:
        return [workload.evaluate(outputs[0].shape, *inputs)]
    values: Mapping[tir.Tensor, Array] = dict(zip(placeholders, inputs, strict=True))
    return tir.evaluate(outputs, values)


def trace_program(
    program: Program,
    feeds: Sequence[Array],
    memory: Memory | None = None,
    state: Mapping[str, Array] | None = None,
) -> Iterator[KernelValues]:
    """Run `program` on `feeds`, its inputs in order, and yield each executed kernel's values.

    The input and state shapes must be static. A state that is not in `state` is initial. A kernel's
    results are stored in `memory` when the next kernel is requested. Temporaries and constants are
    released after their last use.
    """
    memory = memory or Memory()
    memory.bind_arrays(program.inputs, feeds)
    for x, storage in zip(program.mod.main.states, program.states, strict=True):
        if (value := (state or {}).get(x.var.name, x.initial)) is not None:
            memory.get_array(storage.make_location(storage.buffer, x.var.shape))[...] = value
    last_users = {x: step for step in program.steps for x in list_accessed_buffers([step])}
    bindings: dict[Symbol, int] = {}
    for step in program.steps:
        yield from _trace_steps([step], memory, bindings)
        for buffer in list_accessed_buffers([step]):
            if last_users[buffer] is step and buffer.space in ("arena", "weights"):
                memory.release_buffer(buffer)


def sample_program(
    program: Program, feeds: Sequence[Array], state: Mapping[str, Array] | None = None
) -> Iterator[KernelValues]:
    """Like `trace_program`, but leave each loop after a few iterations, which is much faster.

    The values are realistic, but not those of a run. If they are invalid, the whole run follows.
    """

    def truncate_loop(step: Step) -> Step:
        if not isinstance(step, Loop):
            return step
        limit = _SAMPLED_ITERATION_COUNT if step.trip_count is None else step.trip_count
        return replace(step, trip_count=sizes.minimum(limit, _SAMPLED_ITERATION_COUNT))

    truncated = replace(program, steps=rewrite_steps(program.steps, truncate_loop))
    try:
        yield from trace_program(truncated, feeds, state=state)
    except UserError:
        if not any(isinstance(step, Loop) for step in walk_steps(program.steps)):
            raise
        yield from trace_program(program, feeds, state=state)


def _trace_steps(
    steps: Sequence[Step], memory: Memory, bindings: dict[Symbol, int]
) -> Iterator[KernelValues]:
    def read_scalar(location: Location) -> int:
        layout = tir.substitute_sizes(location.layout, bindings)
        return int(memory.get_array(location.with_layout(layout)))

    for step in steps:
        match step:
            case Kernel():
                yield from _trace_kernel(step, memory, bindings)
            case SizeLoad(symbol, source, description, fix):
                bindings[symbol] = validate_size(symbol, read_scalar(source), description, fix)
            case SizeCheck(condition, message, values):
                check_condition_values(condition, message, values, bindings)
            case Branch(predicate, then_steps, else_steps):
                chosen = then_steps if read_scalar(predicate) else else_steps
                yield from _trace_steps(chosen, memory, bindings)
            case Loop(index, trip_count, predicate, body):
                limit = MAX_ITERATIONS if trip_count is None else trip_count
                for iteration in range(sizes.evaluate_size(limit, bindings)):
                    if predicate is not None and not read_scalar(predicate):
                        break
                    check_iteration_index(index, iteration)
                    bindings[index] = iteration
                    yield from _trace_steps(body, memory, bindings)


def _trace_kernel(
    kernel: Kernel, memory: Memory, bindings: Mapping[Symbol, int]
) -> Iterator[KernelValues]:
    workload, offsets = kernel.workload, [x.layout.offset for x in kernel.arguments]
    if bindings:
        workload, offsets = tir.substitute_sizes((workload, offsets), bindings)
    views = workload.inputs + workload.outputs
    arrays = [
        memory.get_array(x.with_layout(Layout(view.shape, view.strides, offset)))
        for x, view, offset in zip(kernel.arguments, views, offsets, strict=True)
    ]
    inputs, destinations = arrays[: len(kernel.inputs)], arrays[len(kernel.inputs) :]
    is_empty = not any(array.size for array in destinations)
    results = destinations if is_empty else evaluate_workload(workload, inputs)
    yield KernelValues(kernel, inputs, results, dict(bindings))
    for array, result in zip(destinations, results, strict=True):
        array[...] = result

"""Run each kernel of a program on its own copy of the operands that the interpreter gave it.

Loops and in-place updates overwrite their temporaries, so these cannot be read after a whole run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

import tir
from loopwright_runtime import Model
from relay_like.backend.memory import align_size
from relay_like.backend.program.interpreter import KernelValues, sample_program
from relay_like.backend.program.ir import Program
from relay_like.backend.program.specialization import specialize_program
from relay_like.ir.expr import Array
from relay_like.shapes import bind_symbols
from tir import sizes
from tir.ir.layout import Layout
from tir.linker.library import Library
from tir.linker.program import Address, EntryPoint, TensorType, find_calls

ISOLATED_ENTRY_NAME = "isolated"


class _PackedArrays:
    """Strided arrays in one buffer of bytes."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._arrays: list[tuple[int, Layout, Array]] = []

    def add_array(self, array: Array, layout: Layout) -> int:
        """Reserve memory for `array` with `layout`, and return its first element's byte offset."""
        span, start = layout.span, self.nbytes
        self._arrays.append((start, replace(layout, offset=-span.start), array))
        self.nbytes += align_size(len(span) * array.itemsize)
        return start - span.start * array.itemsize

    def view_arrays(self, buffer: Array) -> list[tuple[Array, Array]]:
        """Return each array's view of `buffer`, with the array itself."""
        return [
            (layout.make_array_view(buffer[start:].view(array.dtype)), array)
            for start, layout, array in self._arrays
        ]


class IsolatedKernels:
    """`library` with an entry point that repeats one execution of each kernel of `program`."""

    def __init__(
        self,
        library: Library,
        program: Program,
        feeds: Mapping[str, Array],
        state: Mapping[str, Array],
    ) -> None:
        self.executions = _trace_last_executions(program, feeds, state)
        self._operands, self._results = _PackedArrays(), _PackedArrays()
        addresses = {index: self._add_arguments(x) for index, x in self.executions.items()}
        (main,) = library.entries
        calls = []
        for call_index, call in enumerate(find_calls(main.calls)):
            index = call.info.get("kernel", call_index)
            if index not in addresses:
                continue
            args, condition = tir.substitute_sizes(
                (call.args, call.condition), self.executions[index].bindings
            )
            args = tuple(addresses[index].get(position, x) for position, x in enumerate(args))
            calls.append(replace(call, args=args, condition=condition))
        entry = EntryPoint(
            ISOLATED_ENTRY_NAME,
            [TensorType("operands", (self._operands.nbytes,), "uint8")],
            [TensorType("results", (self._results.nbytes,), "uint8")],
            calls,
        )
        self.library = replace(library, entries=[main, entry])

    def run_kernels(self, model: Model) -> dict[int, list[Array]]:
        """Return the results of each of `executions` in `model`, which is the loaded `library`."""
        operands = np.zeros(self._operands.nbytes, np.uint8)
        for view, array in self._operands.view_arrays(operands):
            view[...] = array
        (buffer,) = model.run({"operands": operands}, entry=ISOLATED_ENTRY_NAME)
        views = (view for view, _ in self._results.view_arrays(buffer))
        return {index: [next(views) for _ in x.results] for index, x in self.executions.items()}

    def _add_arguments(self, execution: KernelValues) -> dict[int, Address]:
        """Return the new address of each argument of `execution` that is not a constant."""
        kernel, addresses = execution.kernel, {}
        views = tir.substitute_sizes(
            (*kernel.workload.inputs, *kernel.workload.outputs), execution.bindings
        )
        arrays = [*execution.inputs, *execution.results]
        for position, (view, array) in enumerate(zip(views, arrays, strict=True)):
            if position >= len(kernel.inputs):
                offset = self._results.add_array(array, view.layout)
                addresses[position] = Address("output", 0, offset)
            elif kernel.inputs[position].buffer.space != "weights":
                offset = self._operands.add_array(array, view.layout)
                addresses[position] = Address("input", 0, offset)
        return addresses


def _trace_last_executions(
    program: Program, feeds: Mapping[str, Array], state: Mapping[str, Array]
) -> dict[int, KernelValues]:
    """Return the values of the last sampled execution of each non-empty kernel, by index."""
    bindings = bind_symbols(program.mod, {**feeds, **state})
    static = specialize_program(program, bindings)
    indices = {kernel: index for index, kernel in enumerate(static.kernels)}
    inputs: Sequence[Array] = [np.asarray(feeds[x.name]) for x in program.mod.main.params]
    executions = {}
    for kernel, operands, results, run_bindings in sample_program(static, inputs, state=state):
        all_bindings = {**bindings, **run_bindings}
        if sizes.substitute_symbols(kernel.output_size, all_bindings):
            copies = [
                array if location.buffer.space == "weights" else np.array(array)
                for array, location in zip(operands, kernel.inputs, strict=True)
            ]
            results = list(map(np.array, results))
            executions[indices[kernel]] = KernelValues(kernel, copies, results, all_bindings)
    return executions

"""Assign an address to every argument of every call, and create the library."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relay_like.backend.compilation.description import (
    describe_kernels,
    describe_sizes,
    describe_variant,
)
from relay_like.backend.compilation.size_formulas import serialize_size
from relay_like.backend.compilation.weights import WeightSection
from relay_like.backend.memory import plan_variant_memory
from relay_like.backend.program import steps
from relay_like.backend.program.ir import Program
from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.ops.control.loops import ITERATION_COUNT_DESCRIPTION, ITERATION_COUNT_FIX
from relay_like.shapes import find_internal_symbols, find_module_symbols
from schedules import Algorithm, Workload
from schedules.variants import Condition
from tir import CompiledKernel, Size, Target, sizes
from tir.linker.library import Library
from tir.linker.program import (
    Address,
    Branch,
    Call,
    Check,
    Checkpoint,
    EntryPoint,
    LoadSize,
    Loop,
    StateTensor,
    Step,
    TensorType,
)


class CompiledVariant(NamedTuple):
    """The `code` of a workload's `configuration`, which runs where `condition` holds."""

    condition: Condition
    configuration: Algorithm
    code: CompiledKernel


def link_program(
    program: Program,
    variants: Mapping[Workload, Sequence[CompiledVariant]],
    target: Target,
    threads: int,
    report_progress: Callable[[int], None] = lambda done: None,
) -> Library:
    """Link `program` with one call for each of the `variants` of each kernel's workload.

    In a dynamic program, a call's description also has its kernel's index and its condition, and
    the library's description has each kernel's shape, flops and bytes as formulas.
    """
    configurations = {w: [x.configuration for x in compiled] for w, compiled in variants.items()}
    memory = plan_variant_memory(program.steps, configurations)
    main = program.mod.main
    initial_states = {
        state: Buffer("weights", value.size, value.dtype.name, value=value)
        for state in main.states
        if (value := state.initial) is not None and np.ravel(value).view(np.uint8).any()
    }
    codes = [(k, [x.code for x in variants[k.workload]]) for k in program.kernels]
    weights = WeightSection(codes, list(initial_states.values()))
    weights.pack_weights(report_progress)

    def compute_address(location: Location) -> Address:
        buffer = location.buffer
        offset = location.layout.offset * buffer.itemsize
        if buffer.space == "arena":
            offset += memory.blocks[buffer].offset
        elif buffer.space == "weights":  # A constant that only `pack` reads is not stored.
            offset = weights.offsets[buffer] + offset if buffer in weights.offsets else 0
        return Address(buffer.space, buffer.index, offset)

    calls: dict[Kernel, list[Call]] = {kernel: [] for kernel in program.kernels}
    is_dynamic = bool(find_module_symbols(program.mod) or find_internal_symbols(program.mod))
    choices = {workload: compiled[0].configuration for workload, compiled in variants.items()}
    for index, info in enumerate(describe_kernels(program.kernels, choices, memory)):
        kernel = program.kernels[index]
        for condition, configuration, code in variants[kernel.workload]:
            args = (
                *map(compute_address, kernel.arguments),
                *(Address("weights", 0, x) for x in weights.get_packed_offsets(kernel, code)),
                *(Address("size", 0, symbol.size) for symbol in code.symbols),
            )
            condition = (*condition, *_make_nonempty_condition(kernel))
            if is_dynamic:
                info = info | {"kernel": index} | describe_variant(condition, configuration)
            calls[kernel].append(Call(code.run.symbol, args, info, condition))
    states = [
        StateTensor(
            state.var.name,
            state.var.shape,
            state.var.dtype,
            state.next_value.shape,
            storage.shape,
            storage.is_in_place,
            weights.offsets[initial_states[state]] if state in initial_states else None,
        )
        for state, storage in zip(main.states, program.states, strict=True)
    ]
    outputs = zip(main.output_names, main.outputs, strict=True)
    entry = EntryPoint(
        "main",
        [TensorType(x.name, x.shape, x.dtype) for x in main.params],
        [TensorType(name, x.shape, x.dtype) for name, x in outputs],
        list(_link_steps(program.steps, calls, compute_address)),
        memory.arena_bytes,
        states,
    )
    entry.check_symbols()
    objects = list(dict.fromkeys(x.code.run for compiled in variants.values() for x in compiled))
    library_info: dict[str, object] = {"threads": threads}
    if is_dynamic:
        counts = steps.count_executions(program.steps)
        library_info["kernel_sizes"] = [
            _serialize_kernel_sizes(kernel, count, entry)
            for kernel, count in zip(program.kernels, counts, strict=True)
        ]
    offsets = tuple(weights.offsets.values())
    return Library(
        target, objects, [entry], weights.bytes, library_info, weights.cold_bytes, offsets
    )


def _serialize_kernel_sizes(
    kernel: Kernel, execution_count: Size, entry: EntryPoint
) -> dict[str, object]:
    """Return the formulas of `kernel`. Its count is 0 unless input shapes determine its work."""
    symbols = sizes.find_symbols([execution_count, kernel.workload.count_flops()])
    count = execution_count if entry.symbols.keys() >= set(symbols) else 0
    formulas = describe_sizes(kernel, lambda size: serialize_size(size, entry.symbols))
    return formulas | ({} if count == 1 else {"count": serialize_size(count, entry.symbols)})


def _link_steps(
    block: Sequence[steps.Step],
    calls: Mapping[Kernel, Sequence[Call]],
    compute_address: Callable[[Location], Address],
) -> Iterator[Step]:
    """Yield the library's steps for `block`. `calls` has the variants of each kernel."""

    def link_block(nested: Sequence[steps.Step]) -> list[Step]:
        return list(_link_steps(nested, calls, compute_address))

    for step in block:
        match step:
            case Kernel():
                yield from calls[step]
            case steps.SizeLoad(symbol, source, description, fix):
                yield LoadSize(symbol, compute_address(source), description, fix)
            case steps.SizeCheck(condition, message, values):
                yield Check(condition, message, values)
            case steps.Overwrite(region) if region.buffer.space == "state":
                itemsize = region.buffer.itemsize
                strides = tuple(stride * itemsize for stride in region.layout.strides)
                yield Checkpoint(compute_address(region), region.layout.shape, strides, itemsize)
            case steps.Branch(predicate, then_steps, else_steps):
                yield Branch(compute_address(predicate), *map(link_block, (then_steps, else_steps)))
            case steps.Loop(index, trip_count, test, body):
                yield Loop(
                    index,
                    trip_count,
                    None if test is None else compute_address(test),
                    link_block(body),
                    description=ITERATION_COUNT_DESCRIPTION,
                    fix=ITERATION_COUNT_FIX,
                )


def _make_nonempty_condition(kernel: Kernel) -> Condition:
    """Return the condition that `kernel` has an element to write."""
    return () if sizes.get_min(kernel.output_size) >= 1 else (kernel.output_size,)

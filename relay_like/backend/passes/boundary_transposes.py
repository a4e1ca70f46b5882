"""Run a convolution or pool on channels-first memory where that is faster than transposing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import schedules
from relay_like.backend.program.ir import Program
from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.backend.program.steps import list_accessed_buffers, list_segments
from schedules import Conv, Pool, View
from tir import Target
from tir.ir.layout import Layout


def drop_transposes(program: Program, target: Target, disabled: frozenset[str]) -> Program:
    """Remove the transposes around each layer of `program` if that lowers the estimated cost.

    Each layer stays at its index, which is safe because no element is overwritten within a segment.
    """
    access_counts = Counter(list_accessed_buffers(program.steps))
    replacements: dict[Kernel, Kernel | None] = {}
    for segment in list_segments(program.steps):
        replacements |= _choose_layouts(segment, access_counts, target, disabled)
    return program.replace_kernels(replacements)


def _choose_layouts(
    kernels: Sequence[Kernel],
    access_counts: Counter[Buffer],
    target: Target,
    disabled: frozenset[str],
) -> dict[Kernel, Kernel | None]:
    """Return the replacement of each changed layer of `kernels`, and None for each dropped copy."""
    copies = [k for k in kernels if k.is_copy and len(k.inputs) == 1]
    copies_by_destination = {copy.outputs[0]: copy for copy in copies}
    copies_by_source = {copy.inputs[0].buffer: copy for copy in copies}

    def has_one_other_access(location: Location, use_count: int) -> bool:
        """Return whether `location` is a temporary that is accessed `use_count` + 1 times."""
        return location.buffer.space == "arena" and access_counts[location.buffer] == use_count + 1

    changes: dict[Kernel | None, Kernel | None] = {}
    for kernel in kernels:
        if not isinstance(kernel.workload, Conv | Pool):
            continue
        data, out = kernel.inputs[0], kernel.outputs[0]
        sources: dict[Kernel | None, Location] = {None: data}
        destinations: dict[Kernel | None, Location] = {None: out}
        copy, use_count = copies_by_destination.get(data), kernel.inputs.count(data)
        if copy and copy not in changes and has_one_other_access(data, use_count):
            sources[copy] = copy.inputs[0]
        copy = copies_by_source.get(out.buffer)
        if (
            copy
            and has_one_other_access(out, 1)
            and (destination := _find_copy_destination(out, copy))
        ):
            destinations[copy] = destination
        if len(sources) + len(destinations) == 2:
            continue
        candidates = []
        for input_copy, output_copy in product(sources, destinations):
            candidate, layer = (
                _relocate_kernel(kernel, sources[input_copy], destinations[output_copy]),
                kernel.workload,
            )
            transposed_views = [layer.data] * (input_copy is None and len(sources) > 1)
            transposed_views += [layer.out] * (output_copy is None and len(destinations) > 1)
            cycles = schedules.estimate_cycles_with_transposes(
                candidate.workload, transposed_views, target, disabled
            )
            candidates.append((cycles, {input_copy: None, output_copy: None, kernel: candidate}))
        changes |= min(candidates, key=lambda scored: scored[0])[1]
    return {old: new for old, new in changes.items() if old is not None}


def _find_copy_destination(result: Location, copy: Kernel) -> Location | None:
    """Return the destination of `result`, if `copy` reads all of it and only permutes axes."""
    layout, read, destination = result.layout, copy.inputs[0].layout, copy.outputs[0]
    axes = list(zip(layout.shape, layout.strides, strict=True))
    read_axes = list(zip(read.shape, read.strides, strict=True))
    if layout.offset != read.offset or Counter(axes) != Counter(read_axes):
        return None
    strides = tuple(destination.layout.strides[read_axes.index(axis)] for axis in axes)
    return destination.with_layout(Layout(layout.shape, strides, destination.layout.offset))


def _relocate_kernel(kernel: Kernel, data: Location, out: Location) -> Kernel:
    """Return a copy of `kernel` that reads `data` and writes `out`.

    The data may also be an epilogue operand or the weights, so every use of it is replaced.
    """
    layer = kernel.workload
    assert isinstance(layer, Conv | Pool)
    inputs = tuple(data if x == kernel.inputs[0] else x for x in kernel.inputs)

    def update_strides(view: View, location: Location) -> View:
        return replace(view, strides=location.layout.strides)

    first, *others = map(update_strides, layer.inputs, inputs, strict=True)
    if isinstance(layer, Conv):
        layer = replace(layer, weight=others.pop(0))
    epilogue = replace(layer.epilogue, operands=tuple(others))
    layer = replace(layer, data=first, out=update_strides(layer.out, out), epilogue=epilogue)
    return replace(kernel, workload=layer, inputs=inputs, outputs=(out,))

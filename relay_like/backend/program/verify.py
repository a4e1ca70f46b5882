"""Check the invariants of a kernel program. Tests run this after every program pass.

Initialization is tracked per element, since several kernels may write parts of one buffer. That
takes time proportional to the tensor sizes, so a build does not run the verifier.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np

import tir
from relay_like.backend.program.ir import Program
from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.backend.program.steps import (
    Branch,
    Loop,
    Overwrite,
    SizeCheck,
    SizeLoad,
    Step,
    get_accesses,
    get_blocks,
)
from relay_like.ir.expr import Array, Expr
from relay_like.shapes import find_internal_symbols, find_module_symbols
from schedules import Stages, View, Workload
from tir import sizes
from tir.ir.layout import Layout
from tir.ir.sizes import Symbol


class InvalidProgramError(Exception):
    """A program violates an invariant, which indicates a bug in lowering or in a pass."""


def verify_program(program: Program) -> None:
    """Raise InvalidProgramError for the first invariant that `program` violates.

    A dynamic program is checked with its symbols at their minimum, typical and maximum values.
    """
    _check_interface("input", program.inputs, program.mod.main.params)
    _check_interface("output", program.outputs, program.mod.main.outputs)
    symbols = find_module_symbols(program.mod)
    _check_symbol_scopes(program.steps, set(symbols))
    symbols += tuple(find_internal_symbols(program.mod))
    for values in dict.fromkeys(
        tuple(map(attrgetter(field), symbols)) for field in ("min", "typical", "max")
    ):
        _AccessChecker(program, dict(zip(symbols, values, strict=True))).check_program()


def _check_symbol_scopes(steps: Sequence[Step], outer_symbols: set[Symbol]) -> None:
    """Check that each of `steps` has a known type, and uses only symbols defined before it."""
    defined = set(outer_symbols)
    for step in steps:
        if not isinstance(step, Kernel | SizeLoad | SizeCheck | Overwrite | Branch | Loop):
            raise InvalidProgramError(f"a step has the unknown type {type(step).__name__}")
        used: list[object] = [x.layout for x in get_accesses(step)]
        used.append(step.workload if isinstance(step, Kernel) else None)
        used.append(step.trip_count if isinstance(step, Loop) else None)
        used.append(step if isinstance(step, SizeCheck) else None)
        if undefined := [x.name for x in tir.find_size_symbols(used) if x not in defined]:
            raise InvalidProgramError(
                f"a {type(step).__name__} uses the symbols {undefined} before their definition"
            )
        if isinstance(step, SizeLoad):
            defined.add(step.symbol)
        for block in get_blocks(step):
            _check_symbol_scopes(
                block, defined | {step.index} if isinstance(step, Loop) else defined
            )


class _AccessChecker:
    """Checks each kernel's locations, with the symbols at the values `bindings`.

    Each block is visited once. So a write inside a branch or a loop marks its whole buffer.
    """

    def __init__(self, program: Program, bindings: Mapping[Symbol, int]) -> None:
        self._program, self._bindings = program, bindings
        self._indices = {kernel: index for index, kernel in enumerate(program.kernels)}
        self._written_masks: dict[Buffer, Array] = {}
        self._nested_buffers: set[Buffer] = set()

    def check_program(self) -> None:
        if not self._check_steps(self._program.steps, is_nested=False):
            return
        for buffer in self._program.outputs:
            mask = self._get_written_mask(buffer)
            if count := np.count_nonzero(~mask):
                raise InvalidProgramError(
                    f"{count} of the {mask.size} elements of output {buffer.index} are never "
                    "written"
                )

    def _check_steps(self, steps: Sequence[Step], is_nested: bool) -> bool:
        """Check `steps`. Return False at a size check that fails, since the run stops there."""
        for step in steps:
            if isinstance(step, Kernel):
                self._check_kernel(step, is_nested)
            elif isinstance(step, SizeCheck):
                if any(size < 1 for size in self._specialize(step.condition)):
                    return False
            elif isinstance(step, Overwrite):
                if not is_nested and step.region.buffer not in self._nested_buffers:
                    self._get_region_mask(self._specialize_location(step.region))[...] = False
            else:
                for location in get_accesses(step):
                    self._check_read(
                        f"a {type(step).__name__}", self._specialize_location(location)
                    )
                if isinstance(step, Loop) and self._specialize(step.trip_count) == 0:
                    continue
                if not all(self._check_steps(block, True) for block in get_blocks(step)):
                    return False
        return True

    def _check_kernel(self, kernel: Kernel, is_nested: bool) -> None:
        _check_signature(f"kernel {self._indices[kernel]}", kernel)
        if not self._specialize(kernel.output_size):
            return
        workload = self._specialize(kernel.workload)
        for role, locations, views in (
            ("input", kernel.inputs, workload.inputs),
            ("output", kernel.outputs, workload.outputs),
        ):
            for position, (symbolic, view) in enumerate(zip(locations, views, strict=True)):
                label = f"{role} {position} of kernel {self._indices[kernel]}"
                location = self._specialize_location(symbolic)
                _check_buffer(label, location.buffer, self._program)
                sized = Location(self._specialize(location.buffer), location.layout)
                _check_location(label, sized, view, isinstance(workload, Stages))
                if role == "input":
                    self._check_read(label, location)
                else:
                    self._record_write(label, location, is_nested)

    def _specialize[Value](self, value: Value) -> Value:
        return tir.substitute_sizes(value, self._bindings) if self._bindings else value

    def _specialize_location(self, location: Location) -> Location:
        return location.with_layout(self._specialize(location.layout))

    def _get_written_mask(self, buffer: Buffer) -> Array:
        if buffer not in self._written_masks:
            size = sizes.get_max(self._specialize(buffer.size))
            self._written_masks[buffer] = np.zeros(size, bool)
        return self._written_masks[buffer]

    def _get_region_mask(self, location: Location) -> Array:
        return location.layout.make_array_view(self._get_written_mask(location.buffer))

    def _check_read(self, label: str, location: Location) -> None:
        if location.buffer.space in ("input", "weights", "state"):
            return
        if not (mask := self._get_region_mask(location)).all():
            raise InvalidProgramError(
                f"{label} reads {np.count_nonzero(~mask)} elements that no earlier kernel writes"
            )

    def _record_write(self, label: str, location: Location, is_nested: bool) -> None:
        buffer = location.buffer
        if buffer.space in ("input", "weights"):
            raise InvalidProgramError(f"{label} writes to the read-only space {buffer.space!r}")
        buffer_mask = self._get_written_mask(buffer)
        if is_nested:
            buffer_mask[...] = True
            self._nested_buffers.add(buffer)
        if buffer in self._nested_buffers or buffer.space == "state":
            return
        mask = self._get_region_mask(location)
        expected_count = np.count_nonzero(buffer_mask) + mask.size
        mask[...] = True
        if count := expected_count - np.count_nonzero(buffer_mask):
            raise InvalidProgramError(
                f"{label} overwrites {count} elements; each is written only once"
            )


def _check_interface(space: str, buffers: Sequence[Buffer], nodes: Sequence[Expr]) -> None:
    actual = [(x.space, x.index, x.size, x.dtype) for x in buffers]
    expected = [(space, index, node.size, node.dtype) for index, node in enumerate(nodes)]
    if actual != expected:
        raise InvalidProgramError(
            f"the {space} buffers have (space, index, size, dtype) {actual}, "
            f"but the graph requires {expected}"
        )


def _check_signature(label: str, kernel: Kernel) -> None:
    workload = kernel.workload
    if not isinstance(workload, Workload):
        raise InvalidProgramError(f"{label} has the unknown workload {type(workload).__name__}")
    actual = len(kernel.inputs), len(kernel.outputs), len(kernel.results)
    expected = len(workload.inputs), len(workload.outputs), len(workload.outputs)
    if actual != expected:
        raise InvalidProgramError(
            f"{label} has {actual} inputs, outputs and results, but its workload has {expected}"
        )


def _check_buffer(label: str, buffer: Buffer, program: Program) -> None:
    if buffer.space not in ("input", "output", "state", "next_state", "arena", "weights"):
        raise InvalidProgramError(f"{label} is in the unknown space {buffer.space!r}")
    if buffer.space in ("input", "output") and buffer not in program.inputs + program.outputs:
        raise InvalidProgramError(f"{label} is in an undeclared {buffer.space} buffer")
    actual = None if buffer.value is None else (buffer.value.size, buffer.value.dtype.name)
    expected = (buffer.size, buffer.dtype) if buffer.space == "weights" else None
    if actual != expected:
        raise InvalidProgramError(
            f"{label} is in a buffer whose value has (size, dtype) {actual}, "
            f"but space={buffer.space!r} requires {expected}"
        )


def _check_location(label: str, location: Location, view: View, may_reorder_axes: bool) -> None:
    """Check that `location` lies in its buffer, and addresses the same elements as `view`."""
    buffer, layout = location.buffer, location.layout
    if view.dtype != buffer.dtype:
        raise InvalidProgramError(
            f"{label} has dtype {buffer.dtype}, but the workload's view has {view.dtype}"
        )
    if view.constant and buffer.space != "weights":
        raise InvalidProgramError(
            f"{label} has space={buffer.space!r}, but the workload's view is constant"
        )
    actual, expected = layout, Layout(view.shape, view.strides, layout.offset)
    if may_reorder_axes:
        actual, expected = _sort_axes(actual), _sort_axes(expected)
    if sizes.compute_product(actual.shape) != view.size or (
        view.size and actual.reshape(expected.shape) != expected
    ):
        raise InvalidProgramError(
            f"{label} has shape={layout.shape} and strides={layout.strides}, but the workload's "
            f"view has shape={view.shape} and strides={view.strides}"
        )
    if (span := layout.span) and (span.start < 0 or span.stop > buffer.size):
        raise InvalidProgramError(
            f"{label} is out of bounds: it spans elements {span.start} to {span.stop - 1} "
            f"of a buffer of size {buffer.size}"
        )


def _sort_axes(layout: Layout) -> Layout:
    strides = layout.strides
    return layout.transpose(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))

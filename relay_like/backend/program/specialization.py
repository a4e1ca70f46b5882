"""Specialize a dynamic kernel program to one value of each symbol."""

from dataclasses import replace
from functools import cache

import tir
from relay_like.backend.program.ir import Program
from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.backend.program.steps import Loop, SizeCheck, Step, map_locations, rewrite_steps
from relay_like.shapes import substitute_module
from tir.ir.sizes import Bindings


def specialize_program(program: Program, bindings: Bindings) -> Program:
    """Return `program` with the input and state symbols in `bindings` replaced.

    Every kernel keeps its index and its `results`, even if its outputs become empty.
    """
    if not bindings:
        return program

    @cache
    def specialize_buffer(buffer: Buffer) -> Buffer:
        return tir.substitute_sizes(buffer, bindings)

    def specialize_location(location: Location) -> Location:
        layout = tir.substitute_sizes(location.layout, bindings)
        return Location(specialize_buffer(location.buffer), layout)

    def specialize_step(step: Step) -> Step:
        if isinstance(step, Kernel):
            step = replace(step, workload=tir.substitute_sizes(step.workload, bindings))
        elif isinstance(step, Loop):
            step = replace(step, trip_count=tir.substitute_sizes(step.trip_count, bindings))
        elif isinstance(step, SizeCheck):
            step = tir.substitute_sizes(step, bindings)
        return map_locations(step, specialize_location)

    return replace(
        program,
        mod=substitute_module(program.mod, bindings),
        inputs=tuple(map(specialize_buffer, program.inputs)),
        outputs=tuple(map(specialize_buffer, program.outputs)),
        steps=rewrite_steps(program.steps, specialize_step),
    )

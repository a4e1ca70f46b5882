"""Print a kernel program. The text is deterministic: it depends only on the program's structure."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.backend.program.steps import (
    Branch,
    Loop,
    Overwrite,
    SizeCheck,
    SizeLoad,
    Step,
    list_accessed_buffers,
)
from relay_like.ir.printer import quote_name
from schedules.workloads.keys import get_workload_kind
from tir import sizes
from tir.ir.layout import Layout

_NAME_PREFIXES = {
    "input": "in",
    "output": "out",
    "weights": "const",
    "arena": "tmp",
    "state": "state",
    "next_state": "next",
}


def format_program(interface: Mapping[Buffer, str], steps: Sequence[Step]) -> str:
    """Return the buffer declarations, followed by one line for each of `steps`.

    `interface` maps the input, output and state buffers to their names in the model. Other buffers
    are numbered in order of first use.
    """
    names: dict[Buffer, str] = {}
    counts: Counter[str] = Counter()
    ranges = sizes.format_ranges(buffer.size for buffer in interface)
    lines = [f"program {{  // {ranges}" if ranges else "program {"]
    for buffer in dict.fromkeys([*interface, *list_accessed_buffers(steps)]):
        names[buffer] = f"%{_NAME_PREFIXES[buffer.space]}{counts[buffer.space]}"
        counts[buffer.space] += 1
        comment = f"  // {quote_name(interface[buffer])}" if buffer in interface else ""
        lines.append(f"  {buffer.space} {names[buffer]}: {buffer.dtype}[{buffer.size}]{comment}")
    return "\n".join([*lines, *_format_block(steps, names, itertools.count()), "}"])


def _format_block(
    steps: Sequence[Step], names: Mapping[Buffer, str], indices: Iterator[int]
) -> list[str]:
    """Return the indented lines of `steps`. Each kernel takes its number from `indices`."""
    lines = []
    for step in steps:
        match step:
            case Kernel():
                lines.append(f"{next(indices)}: {_format_kernel(step, names)}")
            case SizeLoad(symbol, source):
                ranges = sizes.format_ranges([symbol.size])
                lines.append(f"size {ranges} = {_format_location(source, names)}")
            case SizeCheck(condition):
                lines.append(f"check {', '.join(f'{size} >= 1' for size in condition)}")
            case Overwrite(region):
                lines.append(f"overwrite {_format_location(region, names)}")
            case Branch(predicate, then_steps, else_steps):
                lines.append(f"if {_format_location(predicate, names)} {{")
                lines += [*_format_block(then_steps, names, indices), "} else {"]
                lines += [*_format_block(else_steps, names, indices), "}"]
            case Loop(index, trip_count, predicate, body):
                limit = "" if trip_count is None else f" < {trip_count}"
                test = "" if predicate is None else f" while {_format_location(predicate, names)}"
                lines += [f"for {index.size}{limit}{test} {{", *_format_block(body, names, indices)]
                lines.append("}")
    return [f"  {line}" for line in lines]


def _format_location(location: Location, names: Mapping[Buffer, str]) -> str:
    return f"{names[location.buffer]}[{_format_layout(location.layout)}]"


def _format_kernel(kernel: Kernel, names: Mapping[Buffer, str]) -> str:
    def format_locations(locations: Iterable[Location]) -> str:
        return ", ".join(_format_location(x, names) for x in locations)

    kind = "copy" if kernel.is_copy else get_workload_kind(kernel.workload)
    call = f"{format_locations(kernel.outputs)} = {kind}({format_locations(kernel.inputs)})"
    comment = [] if kernel.is_copy else list(map(quote_name, kernel.operators))
    if kernel.sources:
        comment += ["from", ", ".join(map(quote_name, kernel.sources))]
    return f"{call}  // {' '.join(comment)}" if comment else call


def _format_layout(layout: Layout) -> str:
    """Return the shape of `layout`, its strides unless row-major, and its offset unless zero."""
    extents = (str(n) if isinstance(n, int) else f"({n})" for n in layout.shape)
    parts = ["x".join(extents) or "scalar"]
    if layout != Layout.dense(layout.shape, layout.offset):
        parts.append(f"strides={layout.strides}")
    if layout.offset:
        parts.append(f"offset={layout.offset}")
    return ", ".join(parts)

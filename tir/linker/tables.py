"""Generate a library's call tables as C data, using the types in native/program.h."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from loopwright_runtime.cpu import FEATURES
from tir.ir import sizes
from tir.ir.sizes import Size, Symbol
from tir.linker.c_text import (
    format_array,
    format_array_literal,
    format_c_string,
    format_fields,
    shorten_text,
)
from tir.linker.header import compute_signature
from tir.linker.instructions import InstructionEmitter
from tir.linker.program import (
    Address,
    EntryPoint,
    ObjectCode,
    find_calls,
    get_addresses,
    get_shape,
    walk_steps,
)
from tir.linker.size_bounds import compute_upper_bound
from tir.linker.size_table import SizeTable
from tir.linker.state_tables import format_state_layout, make_state_checks, order_states
from tir.target import CACHE_LINE, Target

_ARENA_ALIGNMENT = 4096


class _EntryTables(NamedTuple):
    """The `fields` of an `lw_entry`, and the `lw_state_layout` of its states."""

    fields: dict[str, object]
    state_layout: str


def generate_tables(
    target: Target,
    objects: Sequence[ObjectCode],
    entries: Sequence[EntryPoint],
    hot_weight_bytes: int,
    weight_offsets: Iterable[int],
) -> str:
    """Return the C source that defines `lw_tables` for `entries` and the kernels in `objects`."""
    kernels = {code.symbol: f"kernel_{index}" for index, code in enumerate(objects)}
    lines = ['#include "program.h"']
    lines += [
        f"lw_kernel {name} __asm__({format_c_string(symbol)});" for symbol, name in kernels.items()
    ]
    segment_starts = _find_segment_starts(entries, hot_weight_bytes, weight_offsets)
    segments = (f"{a}, {b - a}" for a, b in pairwise([*segment_starts, hot_weight_bytes]))
    entry_rows, arena_bytes, max_size_count, state_layout = [], 0, 0, "{}"
    for entry_index, entry in enumerate(entries):
        table = SizeTable(f"compute_sizes_{entry_index}")
        entry_tables = _generate_entry_tables(entry, table, kernels, segment_starts)
        lines += table.emit_functions()
        max_size_count = max(max_size_count, table.count)
        entry_rows.append(format_fields(entry_tables.fields | {"arena_offset": arena_bytes}))
        if entry.states:
            state_layout = entry_tables.state_layout
        arena_bytes += entry.arena_bytes + -entry.arena_bytes % _ARENA_ALIGNMENT
    features = (
        f"{format_c_string(name)}, {feature.word}, {feature.bit}"
        for name, feature in FEATURES[target.architecture].items()
        if name in target.features
    )
    fields = {
        "signature": f"{compute_signature(entries)}u",
        "target": format_c_string(str(target)),
        "features": "features",
        "entries": "entries",
        "segments": "segments",
        "state": state_layout,
        "segment_count": len(segment_starts),
        "feature_count": len(target.features),
        "entry_count": len(entries),
        "max_argument_count": max(
            (len(c.args) for entry in entries for c in find_calls(entry.calls)), default=0
        ),
        "max_size_count": max_size_count,
        "is_dynamic": int(any(entry.symbol_names for entry in entries)),
        "main_entry": next((n for n, entry in enumerate(entries) if entry.name == "main"), -1),
        "arena_bytes": arena_bytes,
        "shared_bytes": max((code.shared_bytes for code in objects), default=0),
        "thread_bytes": max((code.thread_bytes for code in objects), default=0),
        "hot_weight_bytes": hot_weight_bytes,
    }
    lines += [
        format_array("lw_entry", "entries", entry_rows),
        format_array("lw_feature", "features", features),
        format_array("lw_segment", "segments", segments),
    ]
    return "\n".join([*lines, f"const lw_program lw_tables = {{{format_fields(fields)}}};", ""])


def _find_segment_starts(
    entries: Sequence[EntryPoint], hot_weight_bytes: int, weight_offsets: Iterable[int]
) -> list[int]:
    """Return the start offsets of the hot weight segments. No address range spans two segments."""
    starts = {x for x in weight_offsets if x < hot_weight_bytes and not x % CACHE_LINE}
    steps = (step for entry in entries for step in walk_steps(entry.calls))
    for address in (x for step in steps for x in get_addresses(step)):
        if address.space == "weights" and isinstance(address.offset, sizes.SymbolicSize):
            lowest, highest = sizes.get_bounds(address.offset)
            starts = {start for start in starts if not lowest < start <= highest}
    return sorted({0, *starts})


def _generate_entry_tables(
    entry: EntryPoint, table: SizeTable, kernels: Mapping[str, str], segment_starts: Sequence[int]
) -> _EntryTables:
    """Return the tables of `entry`, and add its sizes to `table`.

    `kernels` maps kernel symbols to C names.
    """
    state_rows = {index: row for row, index in enumerate(order_states(entry))}

    def format_address(address: Address) -> str:
        index = address.index
        if address.space == "weights":
            index = bisect_right(segment_starts, sizes.get_max(address.offset)) - 1
        elif address.space in ("state", "next_state"):
            index = state_rows[index]
        return f"LW_{address.space.upper()}, {index}, {table.add_size(address.offset)}"

    # `lw_output_shapes` has no context, and computes only the sizes in the first block.
    compute_shape_sizes = table.start_block(entry.symbols)
    for size in (size for tensor in entry.inputs for size in get_shape(tensor)):
        if table.is_defined(size):
            table.add_size(size)
    bounds = [
        [table.add_size(compute_upper_bound(size, entry.symbols)) for size in get_shape(tensor)]
        for tensor in entry.outputs
    ]
    shape_size_count = table.count
    table.close_blocks()
    compute_call_sizes = table.start_block(x for x in entry.state_symbols if x not in entry.symbols)
    input_axes = [
        [table.add_size(size) + _format_axis_details(entry, size) for size in get_shape(tensor)]
        for tensor in entry.inputs
    ]
    emitter = InstructionEmitter(table, kernels, format_address)
    instructions = emitter.emit_program(entry.calls, make_state_checks(entry))
    output_axes = [list(map(table.add_size, get_shape(tensor))) for tensor in entry.outputs]
    symbols = (
        f"{source.input_index}, {source.axis}, {source.scale}, {source.offset}, "
        f"{symbol.min}, {symbol.max}, {format_c_string(_format_range(entry, symbol))}"
        for symbol, source in entry.symbols.items()
    )
    output_names = [tensor.name for tensor in entry.outputs]
    fields: dict[str, object] = {
        "instructions": format_array_literal("lw_instruction", instructions),
        "addresses": format_array_literal("lw_address", emitter.address_rows),
        "inputs": _format_tensors([tensor.name for tensor in entry.inputs], input_axes),
        "output_bounds": _format_tensors(output_names, bounds),
        "outputs": _format_tensors(output_names, output_axes),
        "symbols": format_array_literal("lw_symbol", symbols),
        "compute_shape_sizes": compute_shape_sizes,
        "compute_call_sizes": compute_call_sizes,
        "dynamic_reason": next(map(format_c_string, _describe_dynamic_tensors(entry)), 0),
        "call_count": emitter.call_count,
        "input_count": len(entry.inputs),
        "output_count": len(entry.outputs),
        "symbol_count": len(entry.symbols),
        "shape_size_count": shape_size_count,
        "has_dynamic_input": int(any(spec.is_dynamic for spec in entry.input_specs)),
        "has_state": int(bool(entry.states)),
    }
    return _EntryTables(fields, format_state_layout(entry, table, format_address))


def _format_tensors(names: Sequence[str], axes: Sequence[Sequence[str]]) -> str:
    """Return an array of `lw_tensor`, given the `lw_axis` rows of each."""
    rows = (
        f"{format_c_string(shorten_text(repr(name)))}, "
        f"{format_array_literal('lw_axis', axis_rows)}, {len(axis_rows)}"
        for name, axis_rows in zip(names, axes, strict=True)
    )
    return format_array_literal("lw_tensor", rows)


def _describe_dynamic_tensors(entry: EntryPoint) -> Iterator[str]:
    for role, tensors in (("input", entry.inputs), ("output", entry.outputs)):
        for tensor in tensors:
            for symbol in sizes.find_symbols(get_shape(tensor)):
                name = shorten_text(repr(tensor.name))
                yield f"{role} {name} has a dynamic shape, with {_format_range(entry, symbol)}"


def _format_axis_details(entry: EntryPoint, size: Size) -> str:
    """Return initializers for the fields of an input's `lw_axis` after `size`, if it is dynamic."""
    symbols = sizes.find_symbols([size])
    if not symbols:
        return ""
    descriptions = (f"{_format_range(entry, x)} set by {_format_source(entry, x)}" for x in symbols)
    texts = shorten_text(entry.format_size(size)), ", ".join(descriptions)
    depends_on_state = any(symbol not in entry.symbols for symbol in symbols)
    return f", {', '.join(map(format_c_string, texts))}, {int(depends_on_state)}"


def _format_source(entry: EntryPoint, symbol: Symbol) -> str:
    if (source := entry.symbols.get(symbol)) is None:
        return "the state"
    name = shorten_text(repr(entry.inputs[source.input_index].name))
    return f"axis {source.axis} of input {name}"


def _format_range(entry: EntryPoint, symbol: Symbol) -> str:
    return f"{shorten_text(entry.symbol_names[symbol])} in {symbol.min}..{symbol.max}"

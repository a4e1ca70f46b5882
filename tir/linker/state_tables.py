"""Lay out an entry point's states, and generate the tables and checks that native/state.h needs."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from loopwright_runtime import RANDOM_STATE
from tir.ir import sizes
from tir.ir.sizes import Size
from tir.linker.c_text import format_array_literal, format_c_string, format_fields, shorten_text
from tir.linker.program import Address, Check, Checkpoint, EntryPoint, StateTensor, walk_steps
from tir.linker.size_table import SizeTable
from tir.target import CACHE_LINE

_MAX_PAGE_BYTES = 64 * 1024
# A buffer of this size has pages of its own, which a reset discards instead of writing zeros.
_MIN_PAGED_BYTES = 256 * 1024


def order_states(entry: EntryPoint) -> list[int]:
    """Return the indices of `entry.states` in table order, in which the random state is last."""
    return sorted(range(len(entry.states)), key=lambda x: entry.states[x].name == RANDOM_STATE)


def make_state_checks(entry: EntryPoint) -> list[Check]:
    """Return the checks that the next value of each state has a valid shape."""
    checks = []
    for symbol, extent in entry.state_symbols.items():
        name = _escape_braces(shorten_text(entry.symbol_names[symbol]))
        if symbol.size != extent:
            too_large = (
                f"the state would grow to {{}} along {name}, past its limit {symbol.max}: call "
                "reset_state, or recompile with a larger maximum"
            )
            too_small = (
                f"the state would shrink to {{}} along {name}, below its minimum {symbol.min}"
            )
            checks.append(Check((symbol.max + 1 - extent,), too_large, (extent,)))
            checks.append(Check((extent + 1 - symbol.min,), too_small, (extent,)))
    for state in entry.states:
        for axis, (size, actual) in enumerate(zip(state.shape, state.next_shape, strict=True)):
            expected = sizes.substitute_symbols(sizes.to_size(size), entry.state_symbols)
            if difference := sizes.to_size(actual) - expected:
                name = _escape_braces(shorten_text(repr(state.name)))
                message = f"axis {axis} of the next value of state {name} is {{}}, expected {{}}"
                checks.append(Check((1 + difference, 1 - difference), message, (actual, expected)))
    return checks


def format_state_layout(
    entry: EntryPoint, table: SizeTable, format_address: Callable[[Address], str]
) -> str:
    """Return an `lw_state_layout` initializer. `table` is in the scope at the end of `entry`."""
    states = [entry.states[index] for index in order_states(entry)]
    rows, end = [], 0
    for state in states:
        nbytes = math.prod(state.storage_shape) * _get_itemsize(state)
        is_paged = nbytes >= _MIN_PAGED_BYTES
        alignment = _MAX_PAGE_BYTES if is_paged else CACHE_LINE
        start, nbytes = _round_up(end, alignment), _round_up(nbytes, alignment)
        next_start = start if state.is_in_place else start + nbytes
        end = next_start + nbytes
        fields = {
            "name": format_c_string(shorten_text(repr(state.name))),
            "axes": format_array_literal("lw_state_axis", _format_axes(entry, state)),
            "rank": len(state.shape),
            "itemsize": _get_itemsize(state),
            "offsets": f"{{{start}, {next_start}}}",
            "page_bytes": nbytes * is_paged,
        }
        if state.initial_offset is not None:
            address = format_address(Address("weights", 0, state.initial_offset))
            fields["initial_value"] = format_array_literal("lw_address", [address])
        rows.append(format_fields(fields))
    symbols = [
        f"{format_c_string(shorten_text(entry.symbol_names[symbol]))}, {symbol.min}, {symbol.max}, "
        f"{table.get_index(symbol)}, {int(symbol in entry.symbols)}, {table.add_size(extent)}"
        for symbol, extent in entry.state_symbols.items()
    ]
    checkpoints = (step for step in walk_steps(entry.calls) if isinstance(step, Checkpoint))
    layout = {
        "states": format_array_literal("lw_state", rows),
        "symbols": format_array_literal("lw_state_symbol", symbols),
        "count": len(entry.state_specs),
        "symbol_count": len(symbols),
        "has_random_state": int(entry.has_random_state),
        "buffer_bytes": _round_up(end, CACHE_LINE),
        "checkpoint_bytes": sum(map(_compute_checkpoint_bytes, checkpoints)),
    }
    return f"{{{format_fields(layout)}}}"


def _format_axes(entry: EntryPoint, state: StateTensor) -> Iterator[str]:
    """Yield the `lw_state_axis` rows of `state`."""
    shape: list[Size] = list(map(sizes.to_size, state.shape))
    symbols = [next(iter(sizes.find_symbols([size])), None) for size in shape]
    is_broadcast = [symbol in entry.symbols for symbol in symbols]
    initial_shape = [
        1 if flag else sizes.get_min(size) for size, flag in zip(shape, is_broadcast, strict=True)
    ]
    strides = _compute_byte_strides(state.storage_shape, _get_itemsize(state))
    initial_strides = _compute_byte_strides(initial_shape, _get_itemsize(state))
    for axis, symbol in enumerate(symbols):
        symbol_index = -1 if symbol is None else list(entry.state_symbols).index(symbol)
        initial_stride = 0 if is_broadcast[axis] else initial_strides[axis]
        yield f"{symbol_index}, {initial_shape[axis]}, {strides[axis]}, {initial_stride}"


def _compute_byte_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]


def _compute_checkpoint_bytes(checkpoint: Checkpoint) -> int:
    """Return the largest size of the record that `save_checkpoint` in native/state.h writes."""
    element_count = math.prod(max(sizes.get_max(size), 0) for size in checkpoint.shape)
    return _round_up(element_count * checkpoint.itemsize, 8) + 16 * (len(checkpoint.shape) + 1)


def _get_itemsize(state: StateTensor) -> int:
    return np.dtype(state.dtype).itemsize


def _round_up(value: int, unit: int) -> int:
    return value + -value % unit


def _escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")

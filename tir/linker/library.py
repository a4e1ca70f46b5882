"""A compiled model that can be exported as one shared library or loaded in this process."""

import math
import mmap
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from loopwright_runtime import Model, TensorSpec, UserError, load
from loopwright_runtime.arrays import Array
from loopwright_runtime.description import CONTROL_FLOW_FORMAT, DYNAMIC_FORMAT, STATIC_FORMAT
from loopwright_runtime.files import (
    PathLike,
    create_temporary_directory,
    expand_path,
    write_atomically,
)
from tir.ir import sizes
from tir.linker.header import can_replace_header, generate_header
from tir.linker.link import write_library
from tir.linker.program import (
    Address,
    Call,
    Checkpoint,
    EntryPoint,
    Loop,
    ObjectCode,
    TensorType,
    find_calls,
    get_addresses,
    get_shape,
    walk_steps,
)
from tir.linker.tables import generate_tables
from tir.target import Target

__all__ = ["Address", "Call", "EntryPoint", "Library", "ObjectCode", "TensorSpec", "TensorType"]


@dataclass(frozen=True, eq=False)
class Library:
    """Kernels, the entry points that call them, and their weights.

    The last `cold_bytes` bytes of `weights` are rarely read, so they stay file-mapped when the rest
    are copied to huge pages. No tensor may cross that boundary, or any of `weight_offsets`. These
    offsets split the weights into the segments that `load(share_with=...)` compares and shares.
    `attachments` are stored after the weights, for `loopwright_runtime.read_attachment`.
    """

    target: Target
    objects: Sequence[ObjectCode] = field(repr=False)
    entries: Sequence[EntryPoint] = field(repr=False)
    weights: bytes | bytearray | memoryview | Array = field(default=b"", repr=False)
    info: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cold_bytes: int = 0
    weight_offsets: Sequence[int] = field(default=(), repr=False)
    attachments: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        """Validate symbols and addresses, which the runtime trusts. A failure is a compiler bug."""
        symbols = {code.symbol for code in self.objects}
        weight_bytes = self._weights.nbytes
        if not 0 <= self.cold_bytes <= weight_bytes:
            raise ValueError(
                f"cold_bytes={self.cold_bytes} is not between 0 and weight_bytes={weight_bytes}"
            )
        for entry in self.entries:
            entry.check_symbols()
            _check_steps(entry, symbols, weight_bytes)

    @property
    def description(self) -> dict[str, Any]:
        """Return the JSON description that is embedded in the library."""
        attachments, offset = {}, self._weights.nbytes
        for name, content in self.attachments.items():
            attachments[name] = {"offset": offset, "bytes": len(content)}
            offset += len(content)
        return {
            "format": max(map(_choose_format, self.entries), default=STATIC_FORMAT),
            "target": str(self.target),
            "architecture": self.target.architecture,
            "features": list(self.target.features),
            **({"accelerator": str(self.target.accelerator)} if self.target.accelerator else {}),
            "weight_bytes": self._weights.nbytes,
            "cold_weight_bytes": self.cold_bytes,
            "entries": list(map(_serialize_entry, self.entries)),
            "info": dict(self.info),
            **({"attachments": attachments} if attachments else {}),
        }

    def export_library(self, path: PathLike) -> None:
        """Atomically write the library to `path`, and its C header to the same stem with ".h"."""
        destination = Path(expand_path(path))
        with write_atomically(path) as file:
            header = destination.with_suffix(".h")
            if header == destination:
                raise UserError(
                    f"path {str(header)!r} is the header's name: use the suffix .so for the library"
                )
            if not can_replace_header(header):
                raise UserError(
                    f"the library's header would replace {str(header)!r}, which loopwright did "
                    "not write: move that file, or rename the library"
                )
            self.write(file)
            file.flush()
            with write_atomically(header) as header_file:
                header_file.write(generate_header(destination.stem, self.entries).encode())

    def write(self, file: BinaryIO) -> None:
        """Write the library, without its header, to `file`. The output is deterministic."""
        weights = self._weights
        objects = list(dict.fromkeys(self.objects))
        tables = generate_tables(
            self.target,
            objects,
            self.entries,
            weights.nbytes - self.cold_bytes,
            self.weight_offsets,
        )
        parts = [weights, *(memoryview(x) for x in self.attachments.values())]
        write_library(file, self.target.architecture, objects, tables, self.description, parts)

    def load(
        self,
        threads: int | None = None,
        cores: Iterable[int] | None = None,
        share_with: Model | None = None,
    ) -> Model:
        """Link the library and load it with `loopwright_runtime.load`."""
        with create_temporary_directory() as directory:
            path = directory / "model.so"
            with path.open("wb") as file:
                self.write(file)
            model = load(path, threads, cores, share_with)
            if share_with is not None:
                self._deallocate_hot_weights(path)
            return model

    def _deallocate_hot_weights(self, path: Path) -> None:
        """Free the blocks of the hot weights in `path`, which a sharing model no longer reads."""
        weight_bytes = self._weights.nbytes
        length = (weight_bytes - self.cold_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if length:
            offset = path.stat().st_size - weight_bytes - sum(map(len, self.attachments.values()))
            with (
                path.open("r+b") as file,
                suppress(OSError),  # Some file systems do not support sparse files.
                mmap.mmap(file.fileno(), length, offset=offset) as pages,
            ):
                pages.madvise(mmap.MADV_REMOVE)

    @property
    def _weights(self) -> memoryview:
        return np.frombuffer(self.weights, np.uint8).data


def _check_steps(entry: EntryPoint, kernel_symbols: Container[str], weight_bytes: int) -> None:
    if entry.states and entry.name != "main":
        raise ValueError(f"entry point {entry.name!r} has states, which only 'main' may have")
    state_bytes = [math.prod(x.storage_shape) * np.dtype(x.dtype).itemsize for x in entry.states]
    bytes_by_space = {
        "input": [spec.nbytes for spec in entry.input_specs],
        "output": [spec.nbytes for spec in entry.output_specs],
        "arena": [entry.arena_bytes],
        "weights": [weight_bytes],
        "state": state_bytes,
        "next_state": state_bytes,
    }
    for step in walk_steps(entry.calls):
        name = step.symbol if isinstance(step, Call) else type(step).__name__
        if isinstance(step, Call) and name not in kernel_symbols:
            raise ValueError(f"entry point {entry.name!r} calls undefined symbol {name!r}")
        if isinstance(step, Loop) and Checkpoint in map(type, walk_steps(step.steps)):
            raise ValueError(f"entry point {entry.name!r} has a checkpoint in a loop")
        for address in get_addresses(step):
            if address.space != "size" and not _is_in_range(address, bytes_by_space[address.space]):
                raise ValueError(f"argument {address} of {name!r} is out of range")


def _choose_format(entry: EntryPoint) -> int:
    if entry.states or not all(isinstance(step, Call) for step in entry.calls):
        return CONTROL_FLOW_FORMAT
    return DYNAMIC_FORMAT if entry.symbols else STATIC_FORMAT


def _is_in_range(address: Address, buffer_sizes: Sequence[int]) -> bool:
    """Return whether `address` can be inside its buffer. An empty view's offset may be outside."""
    return (
        0 <= address.index < len(buffer_sizes)
        and sizes.get_max(address.offset) >= 0
        and sizes.get_min(address.offset) <= buffer_sizes[address.index]
    )


def _serialize_entry(entry: EntryPoint) -> dict[str, Any]:
    symbols = [asdict(symbol) | {"name": source.name} for symbol, source in entry.symbols.items()]
    # The extents of a data-dependent shape cannot always reach their bounds together.
    max_sizes = [sizes.get_max(sizes.compute_product(get_shape(x))) for x in entry.outputs]
    optional_fields = {
        "symbols": symbols,
        "states": list(map(asdict, entry.state_specs)),
        "bounded_outputs": list(entry.bounded_outputs),
        "max_output_sizes": max_sizes if entry.bounded_outputs else [],
        "has_random_state": entry.has_random_state,
    }
    return {
        "name": entry.name,
        "inputs": list(map(asdict, entry.input_specs)),
        "outputs": list(map(asdict, entry.output_specs)),
        **{key: value for key, value in optional_fields.items() if value},
        "arena_bytes": entry.arena_bytes,
        "kernels": [{**call.info, "symbol": call.symbol} for call in find_calls(entry.calls)],
    }

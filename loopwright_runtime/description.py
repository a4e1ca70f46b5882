"""Read a library's description without executing its code."""

import json
import math
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from loopwright_runtime.elf import ForeignFileError, TruncatedFileError, read_elf, read_exactly
from loopwright_runtime.errors import UserError
from loopwright_runtime.files import PathLike, expand_path

# A library uses the oldest format version that can describe it.
STATIC_FORMAT = 1
DYNAMIC_FORMAT = 2
CONTROL_FLOW_FORMAT = 3  # with states, or with steps other than calls
DESCRIPTION_SECTION = ".lw_description"
WEIGHTS_SECTION = ".lw_weights"
# The name of the state of random operators: uint64[2], the seed and the number of runs since.
RANDOM_STATE = "loopwright.random_state"


@dataclass(frozen=True)
class Dimension:
    """A dynamic dimension: the expression `text` over named symbols, from `min` to `max`."""

    text: str
    min: int
    max: int
    typical: int

    def __str__(self) -> str:
        return f"{self.text}={self.min}..{self.max}"


@dataclass(frozen=True)
class TensorSpec:
    """An input, output or state tensor: dense, in C order, with a numpy dtype name."""

    name: str
    shape: tuple[int | Dimension, ...]
    dtype: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(_parse_dimension, self.shape)))
        if self.dtype == "bfloat16":
            _register_bfloat16(self.name)
        object.__setattr__(self, "dtype", np.dtype(self.dtype).name)

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(size, Dimension) for size in self.shape)

    @property
    def min_shape(self) -> tuple[int, ...]:
        return tuple(size.min if isinstance(size, Dimension) else size for size in self.shape)

    @property
    def max_shape(self) -> tuple[int, ...]:
        return tuple(size.max if isinstance(size, Dimension) else size for size in self.shape)

    @property
    def typical_shape(self) -> tuple[int, ...]:
        return tuple(size.typical if isinstance(size, Dimension) else size for size in self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes at `max_shape`."""
        return math.prod(self.max_shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.name!r}: {self.dtype}[{', '.join(map(str, self.shape))}]"


def _parse_dimension(size: int | Dimension | Mapping[str, Any]) -> int | Dimension:
    if isinstance(size, Mapping):
        return Dimension(**size)
    return size if isinstance(size, Dimension) else int(size)


def _register_bfloat16(tensor: str) -> None:
    try:
        import ml_dtypes  # noqa: F401 (numpy knows the type once this is imported)
    except ImportError:
        raise UserError(
            f"{tensor!r} is bfloat16, which numpy lacks: run `pip install ml-dtypes`, or make the "
            "model's inputs and outputs float32"
        ) from None


def read_description(path: PathLike) -> dict[str, Any]:
    """Return the description of the library at `path`, which may be for any architecture."""
    with open_library(path) as (_, description):
        return description


def read_attachment(path: PathLike, name: str) -> bytes:
    """Return the data that the library at `path` stores under `name`, without loading it."""
    with open_library(path) as (file, description):
        location = description.get("attachments", {}).get(name)
        if location is None:
            raise UserError(f"the library {expand_path(path)!r} has no attachment {name!r}")
        elf = read_elf(file)
        weights = elf.sections[elf.header_offset_by_name[WEIGHTS_SECTION]]
        return read_exactly(file, weights.offset + location["offset"], location["bytes"])


@contextmanager
def open_library(path: PathLike) -> Iterator[tuple[BinaryIO, dict[str, Any]]]:
    """Open and validate the library at `path`, and yield the file and its description."""
    name = expand_path(path)
    try:
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise UserError(f"{name!r} is not a file: pass the path of a compiled library")
        file = open(name, "rb")  # noqa: SIM115 (the caller's errors must not be caught here)
    except OSError as error:
        raise UserError(f"cannot open the library {name!r}: {error.strerror}") from None
    with file:
        yield file, _parse_description(file, name)


def _parse_description(file: BinaryIO, name: str) -> dict[str, Any]:
    try:
        elf = read_elf(file)
        section = elf.sections[elf.header_offset_by_name[DESCRIPTION_SECTION]]
        text = read_exactly(file, section.offset, section.size).rstrip(b"\0")
        description: dict[str, Any] = json.loads(text)
        version = description["format"]
    except (ForeignFileError, KeyError):
        raise UserError(
            f"{name!r} is not a loopwright library: create a library with `loopwright compile "
            "MODEL -o m.so`"
        ) from None
    except (TruncatedFileError, ValueError, TypeError):
        raise UserError(
            f"the library {name!r} is truncated or damaged: copy or compile the library again"
        ) from None
    if version not in (STATIC_FORMAT, DYNAMIC_FORMAT, CONTROL_FLOW_FORMAT):
        raise UserError(
            f"{name!r} has library format {version!r}, but this runtime reads formats "
            f"{STATIC_FORMAT} to {CONTROL_FLOW_FORMAT}: compile and run the library with the "
            "same version of loopwright"
        )
    return description

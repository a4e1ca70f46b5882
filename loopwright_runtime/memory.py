"""Array addresses and output allocation. This code runs on every inference call."""

import math
import mmap
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopwright_runtime.description import TensorSpec
from loopwright_runtime.errors import UserError

Array = NDArray[Any]
Shape = tuple[int, ...]

_CACHE_LINE = 64
_MIN_ALIGNED_BYTES = 16 * 1024
_MIN_REUSED_BYTES = 4 * 1024 * 1024
_MAP_NORESERVE = 0x4000  # The `mmap` module lacks it before Python 3.13.

_get_first_byte: Callable[[Any], c_char] = c_char.from_buffer
_pack_pointer = struct.Struct("P").pack


def pack_addresses(arrays: Sequence[Array]) -> bytes:
    """Return a packed C array of pointers to the data of `arrays`."""
    pointers = []
    for array in arrays:
        try:
            address = addressof(_get_first_byte(array))  # several times faster than `array.ctypes`
        except (TypeError, ValueError):  # it is read-only or empty
            address = array.ctypes.data
        pointers.append(_pack_pointer(address))
    return b"".join(pointers)


def reserve_memory(nbytes: int, spec: TensorSpec) -> Array:
    """Return `nbytes` bytes for `spec`, of which only the pages that are written take memory."""
    if nbytes < _MIN_ALIGNED_BYTES:
        return np.empty(nbytes, np.uint8)
    try:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, OverflowError):
        raise UserError(
            f"cannot reserve {nbytes >> 20} MB of address space for {spec}: compile with smaller "
            "bounds, such as max_dynamic_size"
        ) from None
    return np.frombuffer(pages, np.uint8)


class Allocator:
    """Allocates the arrays for one output.

    Arrays are aligned to a cache line, since a vector access that spans two lines costs twice as
    much. Each new page costs a page fault, so a large array's memory is reused once it is
    unreferenced.
    """

    def __init__(self, spec: TensorSpec, max_size: int | None = None) -> None:
        self._spec, self._dtype = spec, np.dtype(spec.dtype)
        self._max_bytes = spec.nbytes if max_size is None else max_size * self._dtype.itemsize
        self._itemsize, self._is_small = self._dtype.itemsize, spec.nbytes < _MIN_ALIGNED_BYTES
        self.release_memory()

    def release_memory(self) -> None:
        """Free the cached buffer. Buffers that callers still reference will not be reused."""
        self._spare: deque[Array] = deque(maxlen=1)
        self._spare_reservation: deque[Array] = deque(maxlen=1)

    def reserve_buffer(self, bound: Shape) -> Array:
        """Return a buffer of bytes for an output of at most the shape `bound`."""
        nbytes = min(math.prod(bound) * self._itemsize, self._max_bytes)
        try:
            buffer = self._spare_reservation.pop()
        except IndexError:
            return reserve_memory(nbytes, self._spec)
        return buffer if buffer.size >= nbytes else reserve_memory(nbytes, self._spec)

    def copy_from_buffer(self, buffer: Array, shape: Shape) -> Array:
        """Return a copy of the array of `shape` in `buffer`, and recycle the buffer."""
        array = self.allocate_array(shape)
        array[...] = np.ndarray(shape, self._dtype, buffer)
        self._spare_reservation.append(buffer)
        return array

    def allocate_array(self, shape: Shape) -> Array:
        if self._is_small or (nbytes := math.prod(shape) * self._itemsize) < _MIN_ALIGNED_BYTES:
            return np.empty(shape, self._dtype)
        memory = (
            self._allocate_memory(nbytes)
            if nbytes < _MIN_REUSED_BYTES
            else self._lease_buffer(nbytes)
        )
        offset = -addressof(_get_first_byte(memory)) % _CACHE_LINE
        return np.ndarray(shape, self._dtype, memory, offset)

    def _allocate_memory(self, nbytes: int) -> Array:
        try:
            return np.empty(nbytes + _CACHE_LINE, np.uint8)
        except (MemoryError, ValueError):  # ValueError: it exceeds the address space
            raise UserError(
                f"there is not enough memory for the output {self._spec}: "
                "compile for smaller inputs"
            ) from None

    def _lease_buffer(self, nbytes: int) -> Any:
        """Return a buffer for at least `nbytes` that is recycled when unreferenced.

        It is not an ndarray, so numpy keeps it as the base of every view, which keeps it alive.
        Capacities are powers of two, so that an output that grows is rarely reallocated.
        """
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or memory.size < nbytes + _CACHE_LINE:
            memory = self._allocate_memory(min(1 << (nbytes - 1).bit_length(), self._max_bytes))
        lease = (c_char * memory.size).from_buffer(memory.data)
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        return lease

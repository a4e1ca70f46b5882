"""Detect any change to a weight, without reading the weight on every call.

A tensor's version counter does not record writes through `.data`. A weight's storage is therefore
marked copy-on-write with no second owner: PyTorch clears the mark whenever it returns a mutable
pointer, and copies no data.

The mark does not cover a pointer that a DLPack view, or an operator still running in another
thread, obtained earlier. The holder of such a pointer either references the tensor or its storage,
or increments the version counter when it finishes. A weight is therefore *tracked*, and not hashed
again, only if it was unreferenced when it was marked, and only until its mark or version changes.
A weight in a privately mapped file is *mapped*, and the page table shows whether it was written.
Every other weight is hashed on every call.
"""

import ctypes
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from xxhash import xxh3_128_intdigest

from loopwright.torch_backend.mapped_files import find_mapped_regions


class _Record(NamedTuple):
    """The digest of `byte_count` bytes at `address`. `version` is None if they are untracked."""

    address: int
    byte_count: int
    version: int | None
    digest: int


# Shared by all graphs: a graph that renewed a mark would hide the change from the others.
_tracked_records: WeakKeyDictionary[torch.UntypedStorage, _Record] = WeakKeyDictionary()
_lock = threading.Lock()
_is_marked = torch._C._is_cow_tensor
_get_version = attrgetter("_version")
_UNSHARED_STORAGE_USE_COUNT = 2  # one tensor, and the storage's Python object


class Snapshot:
    """The content hashes of a list of tensors: `digests` has one hash per tensor.

    Shapes and strides are assumed to be constant. A snapshot holds no reference to the tensors.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # The files' versions precede the hashes, so that a change between the two is detected.
        external = [k for k, x in enumerate(tensors) if not x.untyped_storage().resizable()]
        regions = [_get_region(tensors[index]) for index in external]
        self._mappings = find_mapped_regions(regions)
        self._mapped = {external[k]: regions[k][0] for x in self._mappings for k in x.indices}
        with _lock:
            records = list(map(_read_record, tensors))
        self.digests = [record.digest for record in records]
        self._is_tracked = [record.version is not None for record in records]
        self._is_hashed = [
            x.version is None and k not in self._mapped for k, x in enumerate(records)
        ]
        self._tracked = list(compress(records, self._is_tracked))
        self._hashed = list(compress(records, self._is_hashed))
        self._addresses = [record.address for record in self._tracked]
        self._has_version = [not t.is_inference() for t in compress(tensors, self._is_tracked)]
        self._versions = [record.version for record in compress(self._tracked, self._has_version)]

    def is_current(self, tensors: Sequence[Tensor]) -> bool:
        """Return False if `tensors` may have changed. This is a hot path, so it uses `map`."""
        tracked = list(compress(tensors, self._is_tracked))
        storages = map(Tensor.untyped_storage, tracked)
        with _lock:
            return (
                list(map(_tracked_records.get, storages)) == self._tracked
                and all(map(_is_marked, tracked))
                and list(map(Tensor.const_data_ptr, tracked)) == self._addresses
                and list(map(_get_version, compress(tracked, self._has_version))) == self._versions
                and all(tensors[k].const_data_ptr() == x for k, x in self._mapped.items())
                and all(mapping.is_unchanged() for mapping in self._mappings)
                and list(map(_read_record, compress(tensors, self._is_hashed))) == self._hashed
            )


def copy_weight(tensor: Tensor) -> tuple[Tensor, int]:
    """Return a copy of `tensor` and its `Snapshot` digest, consistent under concurrent writes."""
    memory = tensor.detach().as_strided((count_spanned_elements(tensor),), (1,)).clone()
    digest = _hash_memory(memory.const_data_ptr(), memory.nbytes)
    return memory.as_strided(tensor.shape, tensor.stride()), digest


def _get_region(tensor: Tensor) -> tuple[int, int]:
    """Return the address of `tensor`, and the number of bytes that it spans."""
    return tensor.const_data_ptr(), count_spanned_elements(tensor) * tensor.element_size()


def _read_record(tensor: Tensor) -> _Record:
    storage = tensor.untyped_storage()
    address, byte_count = _get_region(tensor)
    version = 0 if tensor.is_inference() else tensor._version
    record = _tracked_records.get(storage)
    state = (address, byte_count, version)
    if record is not None and _is_marked(tensor) and record[:3] == state:
        return record
    _tracked_records.pop(storage, None)
    is_tracked = _mark_storage(tensor)
    address = tensor.const_data_ptr()
    digest = _hash_memory(address, byte_count)
    record = _Record(address, byte_count, version if is_tracked else None, digest)
    if is_tracked:
        _tracked_records[storage] = record
    return record


def _mark_storage(tensor: Tensor) -> bool:
    """Mark `tensor` copy-on-write, and return whether every later write is detectable."""
    # A storage that is not resizable is shared with numpy or a mapped file.
    if not (tensor.untyped_storage().resizable() and _is_unreferenced(tensor)):
        return False
    with suppress(RuntimeError):  # Memory shared between processes cannot be marked.
        torch._lazy_clone(tensor.detach())
    if tensor.is_inference() and len(sys._current_frames()) > 1:
        return False  # It has no version counter to report a write that another thread has begun.
    return _is_marked(tensor) and _is_unreferenced(tensor)  # Another thread may have taken a view.


def _is_unreferenced(tensor: Tensor) -> bool:
    storage_use_count = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return tensor._use_count() == 1 and storage_use_count == _UNSHARED_STORAGE_USE_COUNT


def count_spanned_elements(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _hash_memory(address: int, byte_count: int) -> int:
    return xxh3_128_intdigest(memoryview((ctypes.c_char * byte_count).from_address(address)))

"""Detect changes to memory that privately maps a file, as a loaded checkpoint does.

Linux replaces a page of such a mapping with an anonymous copy on the first write. So the memory is
unchanged while its pages belong to the file, and the file is unmodified. The page table shows that
for 8 bytes a page.
"""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from loopwright_runtime.arrays import Array

# The top byte of an entry of /proc/self/pagemap, in the kernel's admin-guide/mm/pagemap.rst
_PRESENT_OR_SWAPPED, _FILE_PAGE = 0xC0, 0x20
_ENTRY_BYTES = 8


class MappedRegions:
    """The `regions`, each an address and a byte count, that lie in clean pages of the file `path`.

    `indices` lists them. The mapping covers the addresses `span`.
    """

    def __init__(self, path: str, span: range, regions: Sequence[tuple[int, int]]) -> None:
        self._path, self._file_version = path, _read_file_version(path)
        self._first_page = span.start // mmap.PAGESIZE
        self._is_watched = np.zeros(len(span) // mmap.PAGESIZE, bool)
        self.indices = []
        is_copied = self._find_copied_pages()
        for index, (address, byte_count) in enumerate(regions):
            first, last = (x - span.start for x in (address, address + byte_count - 1))
            pages = slice(first // mmap.PAGESIZE, last // mmap.PAGESIZE + 1)
            if 0 <= first <= last < len(span) and not is_copied[pages].any():
                self._is_watched[pages] = True
                self.indices.append(index)

    def _find_copied_pages(self) -> Array:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            byte_count = _ENTRY_BYTES * self._is_watched.size
            entries = os.pread(file.fileno(), byte_count, _ENTRY_BYTES * self._first_page)
        flags = np.frombuffer(entries, np.uint8)[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].copy()
        is_copied: Array = (flags & _PRESENT_OR_SWAPPED != 0) & (flags & _FILE_PAGE == 0)
        return is_copied

    def is_unchanged(self) -> bool:
        with suppress(OSError):
            is_written = (self._find_copied_pages() & self._is_watched).any()
            return not is_written and _read_file_version(self._path) == self._file_version
        return False


def _read_file_version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_ctime_ns


def find_mapped_regions(regions: Sequence[tuple[int, int]]) -> list[MappedRegions]:
    """Group those of `regions` that are unwritten parts of privately mapped files, by mapping."""
    mappings = []
    for line in Path("/proc/self/maps").read_bytes().splitlines() if regions else ():
        addresses, permissions, _, _, inode, *path = os.fsdecode(line).split(maxsplit=5)
        span = range(*(int(address, 16) for address in addresses.split("-")))
        if int(inode) and permissions.endswith("p") and any(x in span for x, _ in regions):
            with suppress(OSError):  # The file is deleted, or the page table is not readable.
                mappings.append(MappedRegions(path[0], span, regions))
    return mappings

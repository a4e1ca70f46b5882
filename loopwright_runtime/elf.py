"""A minimal 64-bit little-endian ELF reader, to validate a library before it is mapped."""

import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

MACHINES: Mapping[int, str] = {62: "x86_64", 183: "aarch64"}
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
SECTION = struct.Struct("<IIQQQQIIQQ")
_MAGIC = b"\x7fELF\x02\x01"
_SHARED_OBJECT = 3


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_bytes: int
    memory_bytes: int
    alignment: int


class Section(NamedTuple):
    name_offset: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_bytes: int


@dataclass(frozen=True)
class Elf:
    """A parsed ELF file. Segments and sections are keyed by the file offsets of their headers."""

    architecture: str
    segments: Mapping[int, Segment]
    sections: Mapping[int, Section]
    header_offset_by_name: Mapping[str, int]


class ForeignFileError(Exception):
    """The file is not a 64-bit ELF shared object."""


class TruncatedFileError(Exception):
    """The file is shorter than its headers specify."""


def read_elf(file: BinaryIO) -> Elf:
    """Read the headers of the shared object `file`, and check that no segment is truncated."""
    file.seek(0)
    if file.read(len(_MAGIC)) != _MAGIC:
        raise ForeignFileError
    header = HEADER.unpack(read_exactly(file, 0, HEADER.size))
    _, kind, machine, _, _, segments_offset, sections_offset, _, _, _, segment_count = header[:11]
    section_count, names_index = header[12:]
    if kind != _SHARED_OBJECT or names_index >= section_count:
        raise ForeignFileError

    def read_table(layout: struct.Struct, start: int, count: int) -> dict[int, tuple[int, ...]]:
        rows = layout.iter_unpack(read_exactly(file, start, count * layout.size))
        return {start + index * layout.size: row for index, row in enumerate(rows)}

    segments = {
        offset: Segment(*row)
        for offset, row in read_table(SEGMENT, segments_offset, segment_count).items()
    }
    sections = {
        offset: Section(*row)
        for offset, row in read_table(SECTION, sections_offset, section_count).items()
    }
    for segment in segments.values():
        read_exactly(file, segment.offset + segment.file_bytes, 0)
    name_table = sections[sections_offset + names_index * SECTION.size]
    names = read_exactly(file, name_table.offset, name_table.size)
    offset_by_name = {
        names[section.name_offset :].partition(b"\0")[0].decode("latin-1"): offset
        for offset, section in sections.items()
    }
    return Elf(MACHINES.get(machine, f"ELF machine {machine}"), segments, sections, offset_by_name)


def read_exactly(file: BinaryIO, offset: int, size: int) -> bytes:
    """Read `size` bytes at `offset` of `file`, or raise `TruncatedFileError`."""
    if offset + size > file.seek(0, os.SEEK_END):
        raise TruncatedFileError
    file.seek(offset)
    return file.read(size)

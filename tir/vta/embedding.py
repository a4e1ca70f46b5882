"""Embed a stream in a kernel, which passes it to the library's runtime (native/accelerator.h)."""

import struct

from loopwright_runtime.vta.encoding import encode_stream
from loopwright_runtime.vta.geometry import Geometry, MemoryType
from tir.codegen.llvm import format_function_attributes
from tir.target import Target
from tir.vta.assembler import Stream

_HEADER = struct.Struct("<IIQ")  # lw_stream
_REGION = struct.Struct("<QI??2x")  # lw_stream_region
_RELOCATION = struct.Struct("<III")  # lw_relocation
_FRAME_STREAM_FIELD = 3
_KERNEL_OFFLOADED = 2


def serialize_stream(stream: Stream, geometry: Geometry) -> bytes:
    """Return the header, regions, relocations, instructions and constants of `stream`."""
    instructions, regions = stream.instructions, stream.regions
    body = b"".join(
        _RELOCATION.pack(
            position,
            region,
            geometry.get_element_bytes(MemoryType(instructions[position].memory_type)),
        )
        for position, region in stream.relocations.items()
    )
    body += encode_stream(instructions, geometry)
    head = _HEADER.pack(len(regions), len(stream.relocations), len(instructions))
    for byte_count, is_input, is_output, data in regions:
        data_offset = 0 if data is None else _HEADER.size + len(regions) * _REGION.size + len(body)
        head += _REGION.pack(byte_count, data_offset, is_input, is_output)
        body += data or b""
    return head + body


def emit_stream_kernel(stream: Stream, target: Target, symbol: str) -> str:
    """Return the LLVM IR of the kernel `symbol`, which requests a run of `stream`."""
    assert target.accelerator is not None
    data = serialize_stream(stream, target.accelerator)
    escaped = "\\" + data.hex("\\")
    return f"""@stream = private constant [{len(data)} x i8] c"{escaped}", align 8
define dso_local i32 @{symbol}(ptr %arguments, ptr %frame) #0 {{
  %field = getelementptr ptr, ptr %frame, i64 {_FRAME_STREAM_FIELD}
  store ptr @stream, ptr %field
  ret i32 {_KERNEL_OFFLOADED}
}}
attributes #0 = {{ {format_function_attributes(target)} }}
"""

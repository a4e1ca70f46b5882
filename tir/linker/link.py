"""Link kernels, tables and the runtime into a shared library, then append the weights."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from loopwright_runtime import UserError
from loopwright_runtime.description import DESCRIPTION_SECTION, WEIGHTS_SECTION
from loopwright_runtime.elf import SECTION, SEGMENT, read_elf
from loopwright_runtime.files import create_temporary_directory
from tir.linker.c_text import format_c_string
from tir.linker.program import ObjectCode
from tir.linker.toolchain import NATIVE_DIRECTORY, compile_c, run_zig
from tir.workers import run_jobs

_MAX_PAGE_BYTES = 64 * 1024
_EMULATIONS: Mapping[str, tuple[str, ...]] = {
    "x86_64": ("-m", "elf_x86_64"),
    "aarch64": ("-m", "aarch64linux", "--fix-cortex-a53-843419"),
}

# The symbols that a library may import from glibc 2.28. The linker rejects any other undefined
# symbol, which would otherwise fail only when the library is loaded on the board.
_MATH_FUNCTIONS = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf exp
    exp10 exp2 expm1 floor fma fmax fmin fmod ldexp log log10 log1p log2 nearbyint pow rint round
    roundeven sin sincos sinh sqrt tan tanh trunc"""
_IMPORTS: Mapping[str, str] = {
    "libm.so.6": " ".join(f"{name} {name}f" for name in _MATH_FUNCTIONS.split()),
    "libpthread.so.0": "pthread_attr_setstacksize pthread_create pthread_join pthread_sigmask",
    "libc.so.6": """aligned_alloc bcmp clock_gettime close free getauxval getpid madvise memcmp
        memcpy memmove memset mmap mprotect munmap open pthread_attr_destroy pthread_attr_init read
        sched_getcpu sched_yield sigdelset sigfillset snprintf strcmp strerror strlen strrchr strsep
        strtoll syscall vsnprintf""",
}
_EXPORTS = """lw_create lw_create_shared lw_description lw_destroy lw_get_state lw_interrupt
    lw_output_shapes lw_reset_state lw_revert_run lw_run lw_run_entry lw_run_entry_shaped
    lw_run_shaped lw_run_with_options lw_set_driver
    lw_set_seed lw_set_state lw_state_shapes lw_threads"""
_RESERVED_SYMBOLS = frozenset(" ".join([*_IMPORTS.values(), _EXPORTS]).split())


def write_library(
    file: BinaryIO,
    architecture: str,
    objects: Sequence[ObjectCode],
    tables: str,
    description: Mapping[str, Any],
    weights: Sequence[memoryview],
) -> None:
    """Link `objects` and `tables` into `file`, then append `weights` without the linker."""
    for kernel in objects:
        if kernel.symbol in _RESERVED_SYMBOLS:
            raise UserError(
                f"a kernel cannot be named {kernel.symbol!r}: the runtime reserves that C symbol"
            )
    text = json.dumps(description, separators=(",", ":"), default=np.generic.item)
    data = (
        f'{tables}[[gnu::section("{DESCRIPTION_SECTION}")]] '
        f"const char lw_json[] = {format_c_string(text)};\n"
        f'[[gnu::section("{WEIGHTS_SECTION}")]] const char lw_weights[1] = {{0}};\n'
    )

    def compile_tables() -> bytes:
        _build_stub_libraries(architecture)
        return compile_c(data, architecture, libc=False)

    # The runtime takes as long as the other C files.
    jobs = (lambda: _compile_runtime(architecture), compile_tables)
    compiled = dict(run_jobs(lambda job: job(), jobs, worker_count=1, use_threads=True))
    runtime_objects = [compiled[index] for index in range(len(jobs))]
    image = _link_objects(architecture, [*runtime_objects, *(kernel.code for kernel in objects)])
    weight_bytes = sum(part.nbytes for part in weights)
    file.write(_resize_weights_section(image, architecture, weight_bytes))
    file.writelines(weights if weight_bytes else [b"\0"])


def _link_objects(architecture: str, objects: Sequence[bytes]) -> bytes:
    inputs = {f"{index}.o": code for index, code in enumerate(objects)}
    inputs |= _build_stub_libraries(architecture)
    scripts = {
        "exports": f"{{ global: {'; '.join(_EXPORTS.split())}; local: *; }};",
        # Weights are mapped last, so their size cannot overflow the code's relative addresses.
        "layout": f"SECTIONS {{ {WEIGHTS_SECTION} ALIGN({_MAX_PAGE_BYTES}) : "
        f"{{ *({WEIGHTS_SECTION}) }} }} INSERT AFTER .bss;",
        "inputs": "\n".join(inputs),
    }
    return _run_linker(
        architecture,
        inputs | {name: text.encode() for name, text in scripts.items()},
        *("--no-undefined", "--version-script=exports", "--script=layout", "--eh-frame-hdr"),
        *("-z", "now", "-z", "noexecstack", "-z", f"max-page-size={_MAX_PAGE_BYTES}", "@inputs"),
    )


def _run_linker(architecture: str, files: Mapping[str, bytes], *arguments: str) -> bytes:
    # A mapped output file would turn a full disk into SIGBUS.
    common = ("-shared", "--threads=1", "--no-mmap-output-file", *_EMULATIONS[architecture])
    with create_temporary_directory() as directory:
        for file, content in files.items():
            (directory / file).write_bytes(content)
        run_zig(directory, "ld.lld", *common, "-o", "linked", *arguments)
        return (directory / "linked").read_bytes()


def _resize_weights_section(image: bytes, architecture: str, weight_bytes: int) -> bytearray:
    """Patch the one-byte weights section and segment to cover `weight_bytes` after `image`."""
    elf = read_elf(io.BytesIO(image))
    section_offset = elf.header_offset_by_name[WEIGHTS_SECTION]
    section = elf.sections[section_offset]
    segment_offset, segment = max(elf.segments.items(), key=lambda item: item[1].address)
    if elf.architecture != architecture or segment.address != section.address:
        raise RuntimeError(
            f"expected a library for {architecture} whose last segment is {WEIGHTS_SECTION}, "
            f"but the linker produced one for {elf.architecture} with that section at "
            f"{section.address:#x} and the last segment at {segment.address:#x}"
        )
    patched = bytearray(image) + bytes(-len(image) % _MAX_PAGE_BYTES)
    offset, size = len(patched), max(weight_bytes, 1)
    SECTION.pack_into(patched, section_offset, *section._replace(offset=offset, size=size))
    segment = segment._replace(offset=offset, file_bytes=size, memory_bytes=size)
    SEGMENT.pack_into(patched, segment_offset, *segment)
    return patched


@cache
def _compile_runtime(architecture: str) -> bytes:
    sources = b"".join(path.read_bytes() for path in sorted(NATIVE_DIRECTORY.glob("*.[ch]")))
    digest = f"-DLW_RUNTIME_DIGEST=0x{hashlib.sha256(sources).hexdigest()[:16]}u"
    return compile_c('#include "runtime.c"\n', architecture, "-O2", digest)


@cache
def _build_stub_libraries(architecture: str) -> dict[str, bytes]:
    """Build stubs of glibc's libraries, against which the linker resolves imported symbols."""
    stubs = {}
    for library, symbols in _IMPORTS.items():
        source = "".join(f"void {symbol}(void) {{}}\n" for symbol in symbols.split())
        code = compile_c(source, architecture, "-fvisibility=default", libc=False)
        stubs[library] = _run_linker(architecture, {"stub.o": code}, "stub.o", "-soname", library)
    return stubs

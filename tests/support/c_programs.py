"""Build and run C programs that use an exported library."""

import subprocess

from loopwright_runtime import read_description
from tir.linker.toolchain import compile_c, run_zig

LOADERS = {"x86_64": "/lib64/ld-linux-x86-64.so.2", "aarch64": "/lib/ld-linux-aarch64.so.1"}
# Replaces glibc's startup files, which zig takes many seconds to build.
STARTUP_CODE = """
#include <stdlib.h>
#ifdef __x86_64__
__attribute__((force_align_arg_pointer))
#endif
void _start(void) { exit(main()); }
"""


def build_program(source, library, directory, name="m.so"):
    library.export_library(directory / name)
    return link_program(source, directory, name)


def link_program(source, directory, name="m.so"):
    """Compile `source` against the library `name` that was exported to `directory`."""
    architecture = read_description(directory / name)["architecture"]
    flags = ("-std=c99", "-pedantic", "-Werror", "-I", str(directory))
    (directory / "main.o").write_bytes(compile_c(source + STARTUP_CODE, architecture, *flags))
    run_zig(
        directory,
        *("ld.lld", "-pie", "main.o", name, "-o", "main", "-rpath", "$ORIGIN"),
        *("--unresolved-symbols=ignore-all", f"--dynamic-linker={LOADERS[architecture]}"),
    )
    return directory / "main"


def run_program(program, data=b""):
    return subprocess.run([program], input=data, capture_output=True, env={}, timeout=60)

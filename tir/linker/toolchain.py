"""Run the C compiler and linker in the ziglang wheel. The system toolchain is never used."""

import errno
import importlib.util
import os
import re
import subprocess
from pathlib import Path

from loopwright_runtime import UserError
from loopwright_runtime.affinity import use_process_affinity
from loopwright_runtime.files import create_temporary_directory

NATIVE_DIRECTORY = Path(__file__).with_name("native")

_C_FLAGS = ("-std=gnu23", "-fPIC", "-fvisibility=hidden", "-g0", "-fno-stack-protector", "-Wall")
# The messages with which LLVM's tools and zig report a failed write.
_WRITE_ERRORS = {
    errno.ENOSPC: "No space left on device|NoSpaceLeft",
    errno.EDQUOT: "[Qq]uota exceeded|DiskQuota",
    errno.EFBIG: "File too large|File size limit exceeded|FileTooBig",
}


def find_zig() -> Path:
    """Return the zig executable's path. Call this before a long compilation to fail early."""
    spec = importlib.util.find_spec("ziglang")
    path = Path(spec.origin).with_name("zig") if spec and spec.origin else None
    if path is None or not os.access(path, os.X_OK):
        raise UserError("the linker is missing: run `pip install ziglang`")
    return path


def run_zig(directory: Path, *arguments: str) -> None:
    """Run zig with `arguments` in `directory`, isolated from the user's environment and $HOME.

    A write that fails for lack of space is raised as an OSError.
    """
    environment = {"ZIG_GLOBAL_CACHE_DIR": "cache", "ZIG_LOCAL_CACHE_DIR": "cache", "TMPDIR": "."}
    with use_process_affinity():
        result = subprocess.run(
            [find_zig(), *arguments],
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            restore_signals=False,  # Python ignores SIGXFSZ, so a write fails with EFBIG.
        )
    if not result.returncode:
        return
    for code, pattern in _WRITE_ERRORS.items():
        if re.search(pattern, result.stderr):
            raise OSError(code, os.strerror(code))
    raise RuntimeError(
        f"zig {arguments[0]} failed with exit status {result.returncode}:\n{result.stderr}"
    )


def compile_c(source: str, architecture: str, *flags: str, libc: bool = True) -> bytes:
    """Compile `source` for the baseline CPU of `architecture`, and return the object code.

    The include path has native/ and, if `libc` is true, the headers of glibc 2.28.
    """
    # Without libc's headers, clang can be called directly, which is several times faster.
    driver = (
        ("cc", "-target", f"{architecture}-linux-gnu.2.28", "-mcpu=baseline")
        if libc
        else ("clang", f"--target={architecture}-linux-gnu", "-ffreestanding", "-nostdinc")
    )
    builtin_headers = () if libc else ("-isystem", str(find_zig().parent / "lib" / "include"))
    options = (*_C_FLAGS, "-I", str(NATIVE_DIRECTORY), *builtin_headers, *flags)
    with create_temporary_directory() as directory:
        (directory / "source.c").write_text(source)
        run_zig(directory, *driver, *options, "-c", "source.c", "-o", "source.o")
        return (directory / "source.o").read_bytes()

"""Confine a process that runs a client's code, with Landlock and a seccomp filter."""

import ctypes
import errno
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loopwright_runtime.cpu import get_host_architecture

# The prefixes of the environment variables that the interpreter needs in order to start.
ENVIRONMENT_PREFIXES = ("PATH=", "HOME=", "LANG=", "LC_", "LD_LIBRARY_PATH=", "PYTHON")

# <linux/landlock.h>. The system call numbers are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_CREATE_RULESET_VERSION = _RULE_PATH_BENEATH = 1
_WRITE_FILE, _READ_FILE, _READ_DIR, _MAKE_REG = 1 << 1, 1 << 2, 1 << 3, 1 << 8
_ACCESS_BIT_COUNTS = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}  # by ABI version
_SCOPE_SIGNAL, _SCOPE_ABI_VERSION = 1 << 1, 6

# <linux/prctl.h>, <linux/capability.h>, <linux/sched.h>, <linux/seccomp.h> and <linux/filter.h>
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_CAPABILITY_VERSION_3 = 0x20080522
_CLONE_THREAD = 0x10000
_RET_ALLOW, _RET_ERRNO = 0x7FFF0000, 0x50000
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _FIRST_ARGUMENT_OFFSET = 0, 4, 16
_LOAD, _JUMP_EQUAL, _JUMP_AT_LEAST, _JUMP_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06

# Each tuple has a value for each of _ARCHITECTURES. None is a call that the architecture lacks.
_ARCHITECTURES = ("x86_64", "aarch64")
_AUDIT_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_CLONE = (56, 220)
# System calls from this number up return ENOSYS, so libc uses older calls that the filter checks.
_CLONE3 = 435
_DENIED_SYSCALLS = {
    # A local service, such as the session bus, would read files on the process's behalf.
    "socket": (41, 198),
    "socketpair": (53, 199),
    "io_uring_setup": (425, 425),
    # The user's keyrings
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Nothing may survive when the process group is killed.
    "fork": (57, None),
    "vfork": (58, None),
    "setpgid": (109, 154),
    # Changes to files that some or all versions of Landlock allow
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
}

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Sandbox:
    """The only directories that a process may use, besides `list_runtime_paths()`."""

    read_directory: str
    write_directory: str

    def enter(self) -> None:
        """Confine this process irreversibly. It must have only one thread."""
        with suppress(ImportError):
            import ml_dtypes  # noqa: F401 (site-packages is unreadable afterwards)
        if (thread_count := len(os.listdir("/proc/self/task"))) != 1:
            raise RuntimeError(
                "the sandbox requires a single-threaded process, but the thread count is "
                f"{thread_count}"
            )
        # Left open: procfs gives an evicted entry a new inode, which its rule would not match.
        with suppress(FileNotFoundError):
            os.open("/proc/self/cgroup", os.O_PATH)
        rules = {
            str(path): _READ_FILE | (_READ_DIR if path.is_dir() else 0)
            for path in list_runtime_paths()
        }
        rules[self.read_directory] = _READ_FILE
        # Regular files only: the parent would follow a symbolic link with its own rights.
        rules[self.write_directory] = _READ_FILE | _WRITE_FILE | _MAKE_REG
        _restrict_thread(rules)


def list_runtime_paths() -> list[Path]:
    """Return the paths that every sandbox may read: libraries, modules and the CPU quota."""
    libraries = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
    paths = [Path(name) for name in (*libraries, "/proc/self/cgroup", "/sys/fs/cgroup")]
    paths += [Path(file).resolve().parent for file in (os.__file__, np.__file__)]
    return [path.resolve() for path in paths if path.exists()]


def check_sandbox_support() -> None:
    """Raise OSError if sandboxing is unsupported. The check confines only a temporary thread."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(_restrict_thread, {}).result()


def _restrict_thread(rules: dict[str, int]) -> None:
    _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _apply_landlock(rules)
    # Root's capabilities would bypass the rest, for example by loading a kernel module.
    _call_libc("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
    instructions = _build_seccomp_filter(get_host_architecture())
    buffer = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(buffer))
    _call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0)


def _apply_landlock(rules: dict[str, int]) -> None:
    """Restrict file access to `rules` (path -> access mask), and deny ptrace access."""
    version = _call_libc("syscall", _CREATE_RULESET, 0, 0, _CREATE_RULESET_VERSION)
    handled_access = (1 << _ACCESS_BIT_COUNTS[min(version, max(_ACCESS_BIT_COUNTS))]) - 1
    scope = _SCOPE_SIGNAL if version >= _SCOPE_ABI_VERSION else 0
    attributes = struct.pack("QQQ", handled_access, 0, scope)
    ruleset = _call_libc("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path, access in rules.items():
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", access, descriptor)
            _call_libc("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
            os.close(descriptor)
        _call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _build_seccomp_filter(architecture: str) -> list[bytes]:
    """Return BPF instructions for `architecture` that deny `_DENIED_SYSCALLS`.

    The filter also denies `clone`, except to create a thread.
    """
    if architecture not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"there is no seccomp filter for {architecture}")
    index = _ARCHITECTURES.index(architecture)

    def encode_instruction(
        opcode: int, operand: int, true_offset: int = 0, false_offset: int = 0
    ) -> bytes:
        return struct.pack("HBBI", opcode, true_offset, false_offset, operand)

    deny = encode_instruction(_RETURN, _RET_ERRNO | errno.EPERM)
    instructions = [
        encode_instruction(_LOAD, _ARCHITECTURE_OFFSET),
        encode_instruction(_JUMP_EQUAL, _AUDIT_ARCHITECTURES[index], true_offset=1),
        deny,
        encode_instruction(_LOAD, _NUMBER_OFFSET),
        encode_instruction(_JUMP_AT_LEAST, _CLONE3, false_offset=1),
        encode_instruction(_RETURN, _RET_ERRNO | errno.ENOSYS),
    ]
    for numbers in _DENIED_SYSCALLS.values():
        if (number := numbers[index]) is not None:
            instructions += [encode_instruction(_JUMP_EQUAL, number, false_offset=1), deny]
    return [
        *instructions,
        encode_instruction(_JUMP_EQUAL, _CLONE[index], false_offset=3),
        encode_instruction(_LOAD, _FIRST_ARGUMENT_OFFSET),
        encode_instruction(_JUMP_ANY_BIT, _CLONE_THREAD, true_offset=1),
        deny,
        encode_instruction(_RETURN, _RET_ALLOW),
    ]


def _call_libc(name: str, *arguments: int | bytes) -> int:
    c_arguments = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, name)(*c_arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

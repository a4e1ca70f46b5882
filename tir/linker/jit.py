"""Run one kernel's object code in this process, single-threaded and without a library."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from loopwright_runtime import UserError
from tir.linker.program import ObjectCode
from tir.linker.toolchain import compile_c
from tir.target import Target
from tir.target.llvm_thread import run_on_llvm_thread

_TASK = CFUNCTYPE(c_int32, c_void_p, c_int64, c_int64, c_void_p)
_PARALLEL = CFUNCTYPE(c_int32, c_void_p, _TASK, c_void_p, c_int64)
_KERNEL = CFUNCTYPE(c_int32, c_void_p, c_void_p)
_FLOAT16_HELPERS = b"__trunc", b"__extend"


@cache
def _compile_float16_helpers() -> bytes:
    """Compile the float16 conversions that libraries include and this process may lack."""
    return compile_c('#include "half.h"\n', Target.parse("llvm").architecture, "-O2")


def _allocate_bytes(count: int) -> np.ndarray:
    return np.empty(count, np.uint8)


@run_on_llvm_thread
def call_in_process(
    code: ObjectCode,
    arguments: Sequence[np.ndarray | int | None],
    allocate: Callable[[int], np.ndarray] = _allocate_bytes,
) -> None:
    """Link and call `code`, passing the address of the first element of each of `arguments`.

    An int argument is passed by value. `allocate` returns scratch memory of a given size in bytes.
    """
    shared_scratch, thread_scratch = allocate(code.shared_bytes), allocate(code.thread_bytes)
    parallel = _PARALLEL(
        lambda _, task, closure, count: task(closure, 0, count, thread_scratch.ctypes.data)
    )
    frame = (c_void_p * 3)(
        ctypes.cast(parallel, c_void_p), shared_scratch.ctypes.data, thread_scratch.ctypes.data
    )
    addresses = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    builder = llvm.JITLibraryBuilder().add_object_img(code.code)
    if any(helper in code.code for helper in _FLOAT16_HELPERS):
        builder.add_object_img(_compile_float16_helpers())
    builder.add_current_process().export_symbol(code.symbol)
    # JITLink keeps an object's sections contiguous. MCJIT maps them separately, and aborts when a
    # fragmented address space puts the code more than 2 GB from its constants.
    with (
        llvm.create_lljit_compiler(use_jit_link=True) as engine,
        builder.link(engine, "kernel") as linked,
    ):
        failed = _KERNEL(linked[code.symbol])((c_void_p * len(addresses))(*addresses), frame)
    if failed:
        raise UserError(f"kernel {code.symbol!r} read an index that is out of range from a tensor")

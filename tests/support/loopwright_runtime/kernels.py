"""Small libraries with kernels written in C, to test the runtime without the compiler."""

from functools import cache
from itertools import pairwise

import numpy as np

from tir import Dim
from tir.linker.library import (
    Address,
    Call,
    EntryPoint,
    Library,
    ObjectCode,
    TensorSpec,
    TensorType,
)
from tir.linker.toolchain import compile_c
from tir.target import Target

SIZE = 1000
IN, OUT = Address("input"), Address("output")

# name -> (body of a task over [begin, end) with closure `args`, trip count)
_TASKS = {
    "add": (
        "for (int64_t i = begin; i < end; i++) F(2)[i] = F(0)[i] + F(1)[i];",
        SIZE,
    ),
    "add_dynamic": (
        "for (int64_t i = begin; i < end; i++) F(2)[i] = F(0)[i] + F(1)[i];",
        "(int64_t)args[3]",
    ),
    # Each element is read from the opposite end, which another thread wrote.
    "mirror": (
        f"for (int64_t i = begin; i < end; i++) F(1)[i] = F(0)[{SIZE - 1} - i] + 1;",
        SIZE,
    ),
    "gather": (
        f"""for (int64_t i = begin; i < end; i++) {{
            if (I(1)[i] < 0 || I(1)[i] >= {SIZE}) return 1;
            F(2)[i] = F(0)[I(1)[i]];
        }}""",
        SIZE,
    ),
    "clear": (f"for (int64_t i = 0; i < {SIZE}; i++) I(0)[i] = 0;", 1),
    "visit": ("for (int64_t i = begin; i < end; i++) I(1)[i] += 1;", "I(0)[0]"),
    # A barrier for the first `count` items, so each must run on a separate thread.
    # Each records its scratch address, affinity mask and rounding direction.
    "barrier": (
        """int64_t arrived = __atomic_add_fetch(&I(1)[0], 1, __ATOMIC_SEQ_CST);
        while (arrived < I(0)[0]) {
            sched_yield();
            arrived = __atomic_load_n(&I(1)[0], __ATOMIC_SEQ_CST);
        }
        int64_t mask[64] = {0}, *row = I(1) + 1 + 3 * begin;
        syscall(SYS_sched_getaffinity, 0, sizeof mask, mask);
        volatile float tiny = 0x1p-30f;
        row[0] = (int64_t)scratch, row[1] = mask[0], row[2] = 1.0f + tiny > 1.0f;""",
        "I(0)[0]",
    ),
    # The second item takes longer than the caller's spin-wait.
    "sleep_and_write": (
        """struct timespec pause = {0, begin ? 8000000 : 2000000};
        syscall(SYS_nanosleep, &pause, 0);
        for (int64_t i = begin; i < end; i++) I(0)[i] = i + 1;""",
        2,
    ),
    "addresses": ("for (int i = 0; i < 3; i++) I(0)[i] = (int64_t)args[i + 1];", 1),
    "copy_word": ("I(1)[0] = I(0)[0];", 1),
    "copy_words": ("for (int64_t i = begin; i < end; i++) I(1)[i] = I(0)[i];", "(int64_t)args[2]"),
    "add_words": (
        "for (int64_t i = begin; i < end; i++) I(2)[i] = I(0)[i] + I(1)[i];",
        "(int64_t)args[3]",
    ),
    "store_size": ("I(0)[0] = (int64_t)args[1];", 1),
    "add_size": ("I(0)[0] += (int64_t)args[1];", 1),
    "reject_negative": ("if (I(0)[0] < 0) return 1;", 1),
}
_PRELUDE = """
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include "program.h"
long syscall(long, ...);
#define F(n) ((float *)args[n])
#define I(n) ((int64_t *)args[n])
"""


@cache
def _compile_objects(architecture):
    """Compile all kernels into one object for `architecture`. Other symbols get an empty one."""
    source = _PRELUDE + "".join(
        f"""
        static int32_t {name}_task(void *closure, int64_t begin, int64_t end, char *scratch) {{
            void **args = closure;
            {body}
            return 0;
        }}
        int32_t {name}(void *const *args, lw_frame *frame) {{
            return frame->parallel(frame, {name}_task, (void *)args, {count});
        }}"""
        for name, (body, count) in _TASKS.items()
    )
    combined, empty = (
        compile_c(source, architecture, "-O1"),
        compile_c("", architecture, libc=False),
    )
    return [
        ObjectCode(name, empty if index else combined, shared_bytes=100, thread_bytes=100)
        for index, name in enumerate(_TASKS)
    ]


def make_library(*entries, weights=b"", target="llvm", **options):
    target = Target.parse(target)
    return Library(target, _compile_objects(target.architecture), entries, weights, **options)


def make_float_specs(*names, shape=(SIZE,)):
    return [TensorSpec(name, shape, "float32") for name in names]


def make_integer_specs(name, size=SIZE):
    return [TensorSpec(name, (size,), "int64")]


def make_add_library(weights, target="llvm", name="x"):
    """Return a library that computes y = x + `weights`."""
    calls = [Call("add", (IN, Address("weights"), OUT), {"nodes": ["sum"], "flops": SIZE})]
    return make_library(
        EntryPoint("main", make_float_specs(name), make_float_specs("y"), calls),
        weights=weights,
        target=target,
    )


def make_dynamic_library(target="llvm"):
    """Return a library that computes x + y, with one call for one row and another for more."""
    batch, width = Dim(0, 8, name="batch"), 4 * Dim(1, 100, name="n") + 1
    x, y, total = (TensorType(name, (batch, width), "float32") for name in ("x", "y", "sum"))
    args = (IN, Address("input", 1), OUT, Address("size", 0, batch * width))
    calls = [Call("add_dynamic", args, condition=c) for c in [(batch, 2 - batch), (batch - 1,)]]
    return make_library(EntryPoint("main", [x, y], [total], calls), target=target)


def make_dynamic_feeds(shape):
    rng = np.random.default_rng(shape)
    return {name: rng.random(shape, np.float32) for name in "xy"}


def make_mirror_library(pair_count, target="llvm"):
    """Return a library that computes y = x + 2 * (`pair_count` + 1) via two arena buffers."""
    first, second = Address("arena"), Address("arena", offset=4096)
    addresses = [IN, *[first, second] * pair_count, first, OUT]
    calls = [Call("mirror", pair) for pair in pairwise(addresses)]
    return make_library(
        EntryPoint("main", make_float_specs("x"), make_float_specs("y"), calls, 8192), target=target
    )


def make_barrier_library(target="llvm"):
    calls = [Call("clear", (OUT,)), Call("barrier", (IN, OUT))]
    return make_library(
        EntryPoint("main", make_integer_specs("count", 1), make_integer_specs("records"), calls),
        target=target,
    )


def run_barrier(model):
    """Run `model` and return a row per thread: scratch address, affinity mask, rounds upward."""
    (records,) = model.run({"count": [model.threads]})
    return records[1 : 1 + 3 * model.threads].reshape(-1, 3)

"""Run schedules with guard pages and poisoned memory, to detect out-of-bounds accesses."""

import ctypes
import mmap
import platform
from dataclasses import replace

import numpy as np

import tir
from tir import compiler
from tir.ir import scalar
from tir.linker.jit import call_in_process
from tir.loop_ir.stmt import Store, get_buffer, map_expressions, transform_block
from tir.loop_ir.verify import verify_function
from tir.lowering import list_passes

POISON = 0xFF  # NaN in every float type
X86_TARGETS = (
    ["llvm -mcpu=x86-64-v3", "llvm -mcpu=x86-64"] if platform.machine() == "x86_64" else []
)
HOST = tir.Target.parse("llvm")
TARGETS = [
    HOST,
    *(t for t in map(tir.Target.parse, X86_TARGETS) if {*t.features} <= {*HOST.features}),
]

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def allocate_guarded(byte_count, at_end):
    """Allocate `byte_count` poisoned bytes between two guard pages.

    The bytes adjoin the trailing guard page if `at_end`, and otherwise the leading one.
    """
    page = mmap.PAGESIZE
    rounded_size = -(-byte_count // page) * page
    memory = np.frombuffer(mmap.mmap(-1, rounded_size + 2 * page), np.uint8)
    memory[:] = POISON
    for start in (0, page + rounded_size):
        assert _mprotect(memory.ctypes.data + start, page, 0) == 0
    return memory[page + (rounded_size - byte_count) * at_end :][:byte_count]


def allocate_guarded_view(tensor, at_end):
    """Return a guarded array with the strides of `tensor`, and the bytes that it spans."""
    itemsize = np.dtype(tensor.dtype).itemsize
    strides = [stride * itemsize for stride in tensor.strides]
    if not tensor.size:
        return np.empty(tensor.shape, tensor.dtype), allocate_guarded(0, at_end)
    axis_spans = [(size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True)]
    span = allocate_guarded(itemsize + sum(map(abs, axis_spans)), at_end)
    base_offset = -sum(min(axis_span, 0) for axis_span in axis_spans)
    return np.ndarray(tensor.shape, tensor.dtype, span, base_offset, strides), span


def run_schedule(schedule, inputs, target=HOST, compiled=None, bindings=None):
    """Run `schedule` on `inputs` and return its outputs.

    It runs twice, with each end of the buffers at a guard page, and the outputs must be identical.
    `bindings` gives the symbols' values if the shapes of `inputs` do not determine them.
    """
    declared_shapes = ((x.name, x.shape, np.shape(inputs[x])) for x in schedule.inputs)
    bindings = bindings or tir.ir.sizes.bind_symbols(declared_shapes)
    compiled = compiled or tir.compile(schedule, target)
    first, second = (
        _run_guarded(schedule, compiled, inputs, bindings, at_end) for at_end in (False, True)
    )
    assert [array.tobytes() for array in first] == [array.tobytes() for array in second]
    return first


def _run_guarded(schedule, compiled, inputs, bindings, at_end):
    input_tensors, output_tensors = tir.substitute_sizes(
        (schedule.inputs, schedule.outputs), bindings
    )
    input_views = [allocate_guarded_view(tensor, at_end)[0] for tensor in input_tensors]
    for tensor, view in zip(schedule.inputs, input_views, strict=True):
        view[...] = inputs[tensor]
    outputs = [allocate_guarded_view(tensor, at_end) for tensor in output_tensors]
    packed = [allocate_guarded(packed_buffer.bytes, at_end) for packed_buffer in compiled.packed]
    for buffer in packed:
        buffer[:] = 0
    for code, input_indices, results in (
        (compiled.pack, compiled.pack_inputs, [None] * len(outputs)),
        (compiled.run, compiled.run_inputs, [view for view, _ in outputs]),
    ):
        if code is not None:
            arguments = [
                view if input_index in input_indices else None
                for input_index, view in enumerate(input_views)
            ]
            call_in_process(
                code,
                [*arguments, *results, *packed, *(bindings[x] for x in compiled.symbols)],
                lambda count: allocate_guarded(count, at_end),
            )
    copies = [view.copy() for view, _ in outputs]
    for view, span in outputs:
        view[...] = np.full(view.itemsize, POISON, np.uint8).view(view.dtype)[0]
        assert view.dtype == bool or (span == POISON).all(), "store outside the output view"
    return copies


def assert_arrays_equal(actual, expected):
    """Assert that the arrays in `actual` and `expected` have equal values, shapes and dtypes."""
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def verify_every_pass(schedule):
    """Lower `schedule`, and verify the loop IR before and after every pass."""
    lowered = tir.lower(schedule)
    for function in filter(None, (lowered.run, lowered.pack)):
        verify_function(function)
        for _, apply in list_passes(fuse=True):
            function = replace(function, body=apply(function.body))
            verify_function(function)


def compile_with_bounds_checks(schedule):
    """Compile `schedule` with a bounds check on each access to a temporary buffer.

    Temporaries share one allocation, so guard pages do not detect an overrun between them.
    """

    def add_offset_check(buffer, offset, when=scalar.TRUE):
        if not buffer.has_slack:
            return offset
        return tir.checked_index(tir.cast(tir.where(when, offset, 0), "int64"), buffer.size)

    def add_load_check(expr):
        if expr.op is not tir.Op.LOAD:
            return expr
        offset, when, default = expr.args
        buffer = get_buffer(expr)
        return buffer.make_load(add_offset_check(buffer, offset, when), when, default)

    def add_statement_checks(stmt):
        stmt = map_expressions(stmt, lambda expr: scalar.rewrite_expression(expr, add_load_check))
        if isinstance(stmt, Store) and stmt.buffer.kind != "tile" and stmt.combine is None:
            stmt = Store(stmt.buffer, add_offset_check(stmt.buffer, stmt.offset), stmt.value)
        return (stmt,)

    lowered = tir.lower(schedule).run
    function = replace(lowered, body=transform_block(lowered.body, add_statement_checks))
    return compiler._compile_function(function, HOST, "kernel", fuse=True)


def replay_schedule(schedule):
    """Rebuild `schedule` by executing its printed text."""
    scope = {"tir": tir, "s": tir.schedule(schedule.inputs, schedule.outputs)}
    exec(str(schedule), scope)
    return scope["s"]


def make_small_integer_arrays(tensors, seed=0):
    """Return arrays of small integers for `tensors`, about half zero, so that sums are exact."""
    rng = np.random.default_rng(seed)
    return {
        tensor: np.asarray(
            rng.integers(-2, 4, tensor.shape) * rng.integers(0, 2, tensor.shape)
        ).astype(tensor.dtype)
        for tensor in tensors
    }

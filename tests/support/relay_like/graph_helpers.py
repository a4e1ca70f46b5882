"""Helpers for graph tests: pseudo-random arrays, and functions that plan and check a module."""

import numpy as np

import relay_like
import tir
from relay_like import Module, builder, const, passes
from relay_like.backend.memory import plan_memory
from relay_like.backend.program.interpreter import Memory, trace_program
from relay_like.backend.program.verify import verify_program
from tests.support.tolerance import assert_close


def make_values(shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def make_weight(*shape, seed=1):
    return const(make_values(shape, seed) / np.float32(np.sqrt(np.prod(shape[1:]) or 1)))


def make_feeds(mod):
    return {x.name: make_values(x.shape, 100 + k, x.dtype) for k, x in enumerate(mod.main.params)}


def plan_program(mod, params=None, disabled=(), samples=None):
    """Return the program for `mod`, verified after lowering and after each program pass."""
    options = builder.Options.of("llvm", 1, disabled)
    for _, program in builder.trace_planning(mod, params, options, samples):
        verify_program(program)
    return program


def get_kernel_names(program):
    return [" ".join(kernel.operators) for kernel in program.kernels]


def interpret_on_arena(program, feeds):
    """Interpret `program` on the planned arena, which starts filled with NaN bytes."""
    main, plan, memory = program.mod.main, plan_memory(program.steps), Memory()
    outputs = [np.full(x.shape, 99, x.dtype) for x in main.outputs]
    offsets = {buffer: block.offset for buffer, block in plan.blocks.items()}
    memory.bind_arena(np.full(plan.arena_bytes, 0xFF, np.uint8), offsets)
    memory.bind_arrays(program.outputs, outputs)
    for kernel, inputs, *_ in trace_program(program, [feeds[x.name] for x in main.params], memory):
        static_outputs = (x for x in kernel.outputs if not tir.find_size_symbols(x.layout))
        for output in map(memory.get_array, static_outputs):
            assert not any(np.shares_memory(output, array) for array in inputs)
    return outputs


def check_graph(inputs, outputs, feeds=None, disabled=()):
    """Check each pass, the program and the library against the graph, and return the program."""
    mod = Module.of(inputs, outputs)
    feeds = feeds or make_feeds(mod)
    expected = relay_like.evaluate(mod, None, feeds)
    before = mod
    for _, after in passes.steps(mod, disabled):
        relay_like.verify(after)
        if after.main.outputs != before.main.outputs:
            assert_close(relay_like.evaluate(after, None, feeds), expected)
        before = after
    program = plan_program(mod, disabled=disabled)
    assert_close(interpret_on_arena(program, feeds), expected)
    with relay_like.build(mod, disabled_passes=disabled, threads=2).load(2) as model:
        assert_close(model.run(feeds), expected)
    return program

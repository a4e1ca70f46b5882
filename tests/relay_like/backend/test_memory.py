from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

import relay_like
import schedules
from relay_like import Module, builder, ops, var
from relay_like.backend.memory import plan_memory
from relay_like.backend.program.kernel import Kernel, Location
from tests.support.relay_like.graph_helpers import assert_close, make_feeds, make_weight


def make_kernels(steps):
    locations, kernels = [], []
    for size, distances in steps:
        inputs = tuple(locations[-distance] for distance in distances if distance <= len(locations))
        locations.append(Location.for_node(var("t", (size,))))
        kernels.append(Kernel(None, inputs, (locations[-1],), (), (), ()))
    return kernels


@given(st.lists(st.tuples(st.integers(1, 200), st.lists(st.integers(1, 8), max_size=3))))
def test_buffers_with_overlapping_lifetimes_are_disjoint(steps):
    kernels = make_kernels(steps)
    plan = plan_memory(kernels)
    for step, kernel in enumerate(kernels):
        for location in kernel.inputs + kernel.outputs:
            block = plan.blocks[location.buffer]
            assert block.first <= step <= block.last
            assert block.offset % 64 == 0
            assert location.buffer.nbytes <= block.size <= plan.arena_bytes - block.offset
    for a, b in combinations(plan.blocks.values(), 2):
        if a.first <= b.last and b.first <= a.last:
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_linear_sequence_uses_two_buffers():
    assert plan_memory(make_kernels([(256, [1])] * 50)).arena_bytes == 2 * 1024


def make_conv(x, seed):
    return ops.conv(x, make_weight(37, 37, 3, 3, seed=seed), pads=((1, 1), (1, 1)))


def make_branch(r):
    return make_conv(ops.relu(make_conv(r, 2)), 3)


BLOCKS = {  # A block around the residual `r`, and whether its first sum may overwrite `r`.
    "plain": (lambda r: ops.add(make_branch(r), r), True),
    "also the data": (lambda r: ops.add(make_conv(r, 2), r), False),
    "read later": (lambda r: ops.add(make_conv(ops.add(make_branch(r), r), 4), r), False),
    "transposed": (lambda r: ops.add(make_branch(r), ops.transpose(r, (0, 1, 3, 2))), False),
}


@pytest.mark.parametrize("algorithm", ["direct", "skip_zeros", "winograd", "generic"])
@pytest.mark.parametrize("case", BLOCKS)
def test_result_overwrites_residual_only_at_its_last_use(case, algorithm):
    (block, allowed), x = BLOCKS[case], var("x", (2, 37, 9, 9))
    mod = Module.of([x], [make_conv(ops.relu(block(ops.relu(make_conv(x, 0)))), 1)])
    options = builder.Options.of("llvm", 2, ["chain", "drop_transposes"])
    program = builder.plan(mod, None, options)
    choices = builder.choose(program, options)
    first, summing = (
        next(k for k in program.kernels if "conv" in k.operators and len(k.inputs) > count)
        for count in (1, 2)
    )
    ranking = schedules.rank_configurations(summing.workload, options.target, 2)
    choices[summing.workload] = next(
        configuration for _, configuration in ranking if configuration.name == algorithm
    )
    blocks = plan_memory(program.kernels, choices).blocks
    residual, result = (blocks[kernel.outputs[0].buffer] for kernel in (first, summing))
    assert (residual.offset == result.offset) == (allowed and algorithm != "generic")
    with builder.assemble(program, choices, options).load(2) as model:
        assert_close(model.run(make_feeds(mod)), relay_like.evaluate(mod, None, make_feeds(mod)))

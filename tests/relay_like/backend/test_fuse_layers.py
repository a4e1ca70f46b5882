"""The cost model fuses layers only where their intermediate tensors overflow the L2 cache."""

import pytest

import relay_like
import schedules
from relay_like import Module, builder, ops, var
from relay_like.backend.program.verify import verify_program
from schedules import FusedLayers
from tests.support.relay_like.graph_helpers import check_graph, make_feeds, make_weight
from tests.support.schedules.harness import convert_operand_dtypes, make_conv, make_dense_view
from tests.support.tolerance import assert_close
from tir import Target

TARGETS = ["llvm -mcpu=x86-64-v3", "llvm -mcpu=znver5", "llvm -mcpu=neoverse-n1"]


def create_layers(image_size):
    """Return the workloads of an expanding convolution and of a depthwise one after it."""
    expansion = make_conv(make_dense_view(1, image_size, image_size, 16), 96, window=1)
    return [expansion, make_conv(expansion.out, 96, groups=96)]


def create_inverted_bottleneck(image_size):
    x = var("x", (1, 4, image_size, image_size))
    y = ops.relu(ops.conv(x, make_weight(96, 4, 1, 1)))
    y = ops.relu(ops.conv(y, make_weight(96, 1, 3, 3), pads=[(1, 1)] * 2, groups=96))
    return Module.of([x], ops.conv(y, make_weight(4, 96, 1, 1)))


def get_fused_layer_counts(program):
    workloads = [kernel.workload for kernel in program.kernels]
    return [len(workload.layers) for workload in workloads if isinstance(workload, FusedLayers)]


@pytest.mark.parametrize("target", TARGETS)
def test_layers_fuse_only_for_large_intermediate_tensors(target):
    assert schedules.should_fuse_layers(create_layers(112), Target.parse(target))
    assert not schedules.should_fuse_layers(create_layers(8), Target.parse(target))


@pytest.mark.parametrize("target", TARGETS)
def test_layers_without_line_buffered_schedule_are_not_fused(target):
    expansion, depthwise = create_layers(112)
    int8_layers = [convert_operand_dtypes(expansion, "uint8", "int8"), depthwise]
    assert not schedules.should_fuse_layers(int8_layers, Target.parse(target))
    grouped_layers = [expansion, make_conv(expansion.out, 96, groups=2)]
    assert not schedules.should_fuse_layers(grouped_layers, Target.parse(target))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("image_size", "disabled_passes", "layer_counts"),
    [(112, [], [3]), (8, [], []), (112, ["chain"], [])],
)
def test_planning_follows_the_cost_model(target, image_size, disabled_passes, layer_counts):
    options = builder.Options.of(target, 1, disabled_passes)
    for _, program in builder.trace_planning(create_inverted_bottleneck(image_size), None, options):
        verify_program(program)
    assert get_fused_layer_counts(program) == layer_counts


def test_default_build_of_large_block_matches_reference():
    main = create_inverted_bottleneck(112).main
    check_graph(main.params, main.outputs)


def test_fused_block_matches_reference_on_board(board):
    mod = create_inverted_bottleneck(56)
    assert get_fused_layer_counts(builder.plan(mod, None, builder.Options.of(board.target))) == [3]
    feeds = make_feeds(mod)
    outputs = board.run(relay_like.build(mod, target=board.target), feeds, threads=2)
    assert_close(outputs, relay_like.evaluate(mod, None, feeds))

"""The passes fire on symbolic shapes as they do on static ones."""

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Call, Dim, Module, const, ops, passes, var
from relay_like.ir.expr import list_nodes
from relay_like.shapes import find_module_symbols, get_typical_bindings, substitute_module
from tests.support.relay_like.graph_helpers import (
    get_kernel_names,
    make_feeds,
    make_values,
    make_weight,
    plan_program,
)
from tests.support.tolerance import assert_close

BATCH, LENGTH = Dim(1, 3, typical=2, name="batch"), Dim(0, 12, typical=5, name="length")
HEIGHT, WIDTH = Dim(1, 9, typical=6, name="height"), Dim(1, 9, typical=7, name="width")
SEQUENCE, IMAGE = var("x", (BATCH, LENGTH, 8)), var("x", (BATCH, 8, HEIGHT, WIDTH))


def list_operator_names(mod):
    return [node.op.name for node in list_nodes(mod.main.outputs) if isinstance(node, Call)]


def check_optimized_values(mod):
    """Return `mod` optimized, after checking it at the typical sizes and at both range ends."""
    optimized, symbols = passes.optimize_graph(mod), find_module_symbols(mod)
    for field in ("min", "typical", "max"):
        static = substitute_module(mod, {symbol: getattr(symbol, field) for symbol in symbols})
        feeds = make_feeds(static)
        expected = relay_like.evaluate(static, None, feeds)
        assert_close(relay_like.evaluate(optimized, None, feeds), expected)
    return optimized


def apply_dense(x, seed):
    rows = ops.reshape(x, (-1, 8))
    y = ops.add(ops.matmul(rows, make_weight(8, 8, seed=seed)), make_weight(8, seed=seed))
    return ops.reshape(y, x.shape)


def apply_decomposed_norm(x, axis):
    centered = ops.subtract(x, ops.mean(x, axis, keepdims=True))
    variance = ops.mean(ops.power(centered, 2), axis, keepdims=True)
    return ops.divide(centered, ops.sqrt(ops.add(variance, 0.1)))


def build_encoder_layer(x):
    q, k, v = (
        ops.transpose(ops.reshape(apply_dense(x, seed), (BATCH, LENGTH, 2, 4)), (0, 2, 1, 3))
        for seed in range(3)
    )
    context = ops.reshape(ops.transpose(ops.attention(q, k, v), (0, 2, 1, 3)), x.shape)
    return apply_decomposed_norm(ops.add(apply_dense(context, 3), x), -1)


def apply_conv(x, window=3, **options):
    weight = make_weight(8, 8 // options.get("groups", 1), window, window)
    y = ops.conv(x, weight, pads=[(window // 2, window // 2)] * 2, **options)
    return ops.relu(ops.add(ops.multiply(y, make_weight(8, 1, 1)), make_weight(8, 1, 1, seed=2)))


def build_residual_block(x):
    y = apply_conv(ops.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)]), strides=(2, 2))
    return ops.mean(ops.add(apply_conv(y, groups=8), y), (2, 3))


def build_channel_shuffle(x):
    pairs = ops.reshape(apply_conv(x, 1), (BATCH, 2, 4, HEIGHT, WIDTH))
    return apply_conv(ops.reshape(ops.transpose(pairs, (0, 2, 1, 3, 4)), x.shape), 1)


def build_group_norm(x):
    groups = ops.reshape(apply_conv(x, 1), (BATCH, 2, -1))
    return apply_conv(ops.reshape(ops.layer_norm(groups), x.shape), 1)


def build_quantized_conv(x):
    weight = const((make_values((8, 8, 3, 3)) * 30).astype("int8"))
    data = ops.dequantize(ops.quantize(x, 0.03125, 120), 0.03125, 120)
    y = ops.relu(ops.conv(data, ops.dequantize(weight, 0.0078125), pads=[(1, 1)] * 2))
    return ops.mean(ops.dequantize(ops.quantize(y, 0.125), 0.125), (2, 3))


@pytest.mark.parametrize(
    ("x", "build"),
    [
        (SEQUENCE, build_encoder_layer),
        (IMAGE, build_residual_block),
        (IMAGE, build_channel_shuffle),
        (IMAGE, build_group_norm),
        (IMAGE, build_quantized_conv),
    ],
)
def test_optimized_graph_has_the_operators_of_the_static_one(x, build):
    mod = Module.of([x], build(x))
    names = [x for x in list_operator_names(check_optimized_values(mod)) if x != "size_tensor"]
    static = substitute_module(mod, get_typical_bindings(mod))
    assert names == list_operator_names(passes.optimize_graph(static))


def test_norm_over_a_dynamic_axis_is_recognized_and_then_split():
    mod = Module.of([SEQUENCE], apply_decomposed_norm(SEQUENCE, 1))
    assert list_operator_names(passes.optimize_graph(mod, ["split_group_norms"])) == ["layer_norm"]
    assert "layer_norm" not in list_operator_names(check_optimized_values(mod))


@pytest.mark.parametrize(
    "positions",
    [
        ops.arange(LENGTH),
        ops.cast(ops.add(ops.multiply(ops.arange(LENGTH), 2), 3), "int32"),
        ops.subtract(LENGTH, ops.arange(LENGTH)),
        ops.broadcast_to(ops.add(ops.arange(LENGTH), BATCH), (BATCH, LENGTH)),
        ops.slice_axis(const(np.arange(30)[None]), 1, 0, LENGTH),
    ],
)
def test_a_position_embedding_is_a_view_of_its_table(positions):
    mod = Module.of([SEQUENCE], ops.add(SEQUENCE, ops.take(make_weight(30, 8), positions)))
    check_optimized_values(mod)
    assert get_kernel_names(plan_program(mod)) == ["add"]


def test_a_quantized_position_table_is_dequantized_at_build_time():
    table = const((make_values((12, 8)) * 30).astype("int8"))
    rows = ops.dequantize(ops.take(table, ops.arange(LENGTH)), 0.1, 3)
    mod = Module.of([SEQUENCE], ops.add(SEQUENCE, rows))
    assert list_operator_names(check_optimized_values(mod)) == ["slice", "add"]


def test_positions_that_may_exceed_the_table_are_checked_at_run_time():
    mod = Module.of([SEQUENCE], ops.take(make_weight(10, 8), ops.arange(LENGTH)))
    optimized = passes.optimize_graph(mod)
    with pytest.raises(UserError, match="range"):
        relay_like.evaluate(optimized, None, {"x": make_values((1, 11, 8))})


def test_sizes_and_positions_fuse_into_their_consumers():
    x = var("x", (LENGTH,))
    ramp = ops.divide(ops.cast(ops.arange(LENGTH), "float32"), LENGTH)
    assert len(plan_program(Module.of([x], ops.multiply(x, ramp))).kernels) == 1


def test_window_taps_are_trimmed_only_if_no_size_reads_them():
    def get_optimized_window(max_length):
        x = var("x", (1, 2, Dim(1, max_length, typical=2, name="length")))
        y = ops.conv(x, make_weight(2, 2, 3), dilations=[4], pads=[(4, 4)])
        nodes = list_nodes(check_optimized_values(Module.of([x], y)).main.outputs)
        return (
            next(x for x in nodes if isinstance(x, Call) and x.op.name == "conv").args[1].shape[0]
        )

    assert (get_optimized_window(4), get_optimized_window(5)) == (1, 3)


def test_a_statically_empty_tensor_keeps_its_symbolic_extents():
    empty = ops.exp(ops.slice_axis(SEQUENCE, 2, 0, 0))
    outputs = [empty, ops.concat([empty, SEQUENCE], 2), ops.reduce_sum(empty, 2)]
    assert "exp" not in list_operator_names(check_optimized_values(Module.of([SEQUENCE], outputs)))


def test_instance_norm_over_a_dynamic_length_is_split():
    mod = Module.of([SEQUENCE], ops.layer_norm(SEQUENCE, axes=1))
    assert list_operator_names(check_optimized_values(mod)).count("reduce") == 2

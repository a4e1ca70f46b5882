"""Build graphs with symbolic sizes, and check them against numpy and the static build."""

import numpy as np
import pytest

import relay_like
from relay_like import Dim, Module, builder, const, ops, var
from relay_like.backend.program.specialization import specialize_program
from relay_like.shapes import find_module_symbols, substitute_module
from tests.support.relay_like.graph_helpers import (
    get_kernel_names,
    interpret_on_arena,
    make_feeds,
    make_values,
    make_weight,
    plan_program,
)
from tests.support.tolerance import assert_close


def check_dynamic_graph(inputs, outputs, reference=None):
    """Check the library at both ends of each range and at random sizes, and return the program."""
    mod = relay_like.params.bind_params(Module.of(inputs, outputs), None)
    program, symbols = plan_program(mod), find_module_symbols(mod)
    generator = np.random.default_rng(0)
    samples = [{x: x.min for x in symbols}, {x: x.max for x in symbols}]
    samples += [{x: int(generator.integers(x.min, x.max + 1)) for x in symbols} for _ in range(3)]
    with relay_like.build(mod, threads=2).load(2) as model:
        for bindings in samples:
            static = substitute_module(mod, bindings)
            feeds = make_feeds(static)
            expected = relay_like.evaluate(static, None, feeds)
            if reference is not None:
                exact = reference(*(x.astype("float64") for x in feeds.values()))
                expected = [x.astype(y.dtype) for x, y in zip(exact, expected, strict=True)]
            assert_close(interpret_on_arena(specialize_program(program, bindings), feeds), expected)
            assert_close(model.run(feeds), expected)
    with relay_like.build(static, threads=2).load(2) as model:
        assert_close(model.run(feeds), expected)
    return program


def test_batch_and_length_merge_into_the_rows_of_a_matmul():
    x = var("x", (Dim(0, 3), Dim(0, 19), 24))
    weight, bias = make_weight(24, 24), make_weight(24)
    hidden = ops.relu(ops.add(ops.matmul(x, weight), bias))
    y = ops.matmul(ops.add(ops.matmul(hidden, weight), hidden), weight)

    def reference(x):
        hidden = np.maximum(x @ weight.value + bias.value, 0)
        return [(hidden @ weight.value + hidden) @ weight.value]

    program = check_dynamic_graph([x], [y], reference)
    assert [len(kernel.workload.out.shape) for kernel in program.kernels] == [2, 2, 2]


def test_concat_parts_are_written_in_place_at_symbolic_offsets():
    a, b = var("a", (2, Dim(0, 5), 8)), var("b", (2, Dim(0, 7), 8))
    y = ops.concat([ops.exp(a), ops.relu(b), ops.tanh(a)], 1)
    program = check_dynamic_graph(
        [a, b], [y], lambda a, b: [np.concatenate([np.exp(a), np.maximum(b, 0), np.tanh(a)], 1)]
    )
    assert not any(kernel.is_copy for kernel in program.kernels)
    assert "offset=8 * a_dim1" in str(program)


def test_a_prefix_of_a_constant_table_is_read_in_place():
    length = Dim(0, 12)
    x, table = var("x", (length, 8)), const(make_values((12, 8)))
    prefix = ops.slice_axis(table, 0, 0, length)
    check_dynamic_graph(
        [x],
        [ops.add(x, prefix), ops.matmul(ops.transpose(x, (1, 0)), prefix)],
        lambda x: [x + table.value[: len(x)], x.T @ table.value[: len(x)]],
    )


def test_reversed_views_may_be_empty():
    x = var("x", (Dim(0, 6), 5))
    reversed_rows = ops.slice_axis(x, 0, None, None, -1)
    check_dynamic_graph([x], [ops.exp(reversed_rows)], lambda x: [np.exp(x[::-1])])


def test_size_tensors_and_ranges_need_no_kernels():
    length = Dim(0, 9)
    x, weight = var("x", (length, 16)), make_weight(16, 16)
    v = var("v", (length,))
    scale = ops.size_tensor(length + 1, "float32")
    outputs = [
        ops.multiply(ops.matmul(x, weight), scale),
        ops.add(ops.multiply(v, scale), ops.arange(length, "float32")),
    ]
    program = check_dynamic_graph(
        [x, v],
        outputs,
        lambda x, v: [x @ weight.value * (len(v) + 1), v * (len(v) + 1) + np.arange(len(v))],
    )
    assert len(program.kernels) == 2


def test_a_size_tensor_may_be_an_output():
    x = var("x", (Dim(0, 9), 2))
    sizes = [ops.size_tensor(x.shape), ops.size_tensor(x.size)]
    check_dynamic_graph([x], sizes, lambda x: [np.array(x.shape), np.array(x.size)])


@pytest.mark.parametrize(("min_key_count", "kernel_count"), [(1, 1), (0, 3)])
def test_attention_is_fused_if_every_query_has_a_key(min_key_count, kernel_count):
    batch, key_count = Dim(1, 2), Dim(min_key_count, 21)
    q = var("q", (batch, Dim(0, 18), 16))
    k, v = var("k", (batch, key_count, 16)), var("v", (batch, key_count, 16))
    scores = ops.multiply(ops.matmul(q, ops.transpose(k, (0, 2, 1))), 0.25)
    y = ops.matmul(ops.softmax(scores, -1), v)

    def reference(q, k, v):
        weights = np.exp(q @ k.transpose(0, 2, 1) * 0.25)
        return [weights / weights.sum(-1, keepdims=True) @ v]

    assert len(get_kernel_names(check_dynamic_graph([q, k, v], [y], reference))) == kernel_count


def test_convolutions_with_a_residual():
    x = var("x", (Dim(0, 2), 3, Dim(2, 13), Dim(2, 11)))
    stem = ops.relu(ops.conv(x, make_weight(16, 3, 3, 3), strides=(2, 2), pads=((1, 1), (1, 1))))
    depthwise = ops.conv(stem, make_weight(16, 1, 3, 3), pads=((1, 1), (1, 1)), groups=16)
    y = ops.add(ops.conv(depthwise, make_weight(16, 16, 1, 1)), stem)
    check_dynamic_graph([x], [ops.conv(y, make_weight(8, 16, 1, 1))])


def make_perceptron(row_count):
    x = hidden = var("x", (row_count, 128))
    for seed, width in enumerate((512, 64, 256, 128)):
        hidden = ops.relu(ops.matmul(hidden, make_weight(hidden.shape[-1], width, seed=seed)))
    return Module.of([x], [hidden])


def test_variants_share_their_weights():
    dynamic, static = (
        relay_like.build(make_perceptron(rows), threads=1).description["weight_bytes"]
        for rows in (Dim(1, 512, typical=64), 64)
    )
    assert dynamic <= 1.05 * static


def test_the_described_condition_holds_exactly_where_a_call_runs():
    with relay_like.build(make_perceptron(Dim(0, 99, 48, "n")), threads=1).load(1) as model:
        conditions = [kernel["condition"] for kernel in model.kernels()]
        assert len(conditions) > 4
        for n in range(100):
            times = model.profile({"x": np.zeros((n, 128), "float32")}, runs=1, warmup=0)
            assert [x > 0 for x in times] == [eval(text, {"n": n}) for text in conditions]


def test_temporaries_start_at_few_offsets():
    explanation = relay_like.explain(make_perceptron(Dim(1, 512)))
    assert len({block.offset for block in explanation.memory.blocks.values()}) == 2


def test_cached_kernels_keep_their_symbols(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path))
    x = var("x", (Dim(1, 9), 3))
    mod = Module.of([x], [ops.exp(x)])
    first = relay_like.build(mod)
    monkeypatch.delattr(builder, "_compile_kernel")
    assert relay_like.build(mod).entries == first.entries


def test_constants_broadcast_over_a_symbolic_batch():
    x, weight = var("x", (Dim(0, 3), 16, Dim(0, 20))), make_weight(16, 16)
    rows = ops.transpose(x, (0, 2, 1))
    check_dynamic_graph(
        [x],
        [ops.matmul(rows, weight), ops.matmul(weight, x)],
        lambda x: [x.transpose(0, 2, 1) @ weight.value, weight.value @ x],
    )


def test_a_mask_from_broadcast_ranges():
    length = Dim(0, 9)
    x, positions = var("x", (length, length)), ops.arange(length)
    mask = ops.less(ops.reshape(positions, (length, 1)), positions)
    check_dynamic_graph([x], [ops.where(mask, 0.0, x)], lambda x: [np.tril(x)])


def test_a_result_overwrites_its_residual():
    x, weight = var("x", (Dim(0, 40), 32)), make_weight(32, 32)
    residual = ops.matmul(x, weight)
    total = ops.add(ops.matmul(ops.softmax(residual, 1), weight), residual)
    outputs = [ops.softmax(ops.matmul(total, weight), 1)]
    check_dynamic_graph([x], outputs)
    explanation = relay_like.explain(Module.of([x], outputs), threads=2)
    first, _, third, *_ = (kernel["blocks"] for kernel in explanation.kernels)
    assert first[0]["offset"] == third[0]["offset"]


def test_consecutive_layers_are_fused():
    x = var("x", (1, Dim(3, 120, typical=112), Dim(3, 120, typical=112), 16))
    image = ops.transpose(x, (0, 3, 1, 2))
    expanded = ops.relu(ops.conv(image, make_weight(96, 16, 1, 1)))
    y = ops.conv(expanded, make_weight(96, 1, 3, 3), strides=(2, 2), pads=[(1, 1)] * 2, groups=96)
    y = ops.transpose(ops.conv(ops.relu(y), make_weight(24, 96, 1, 1)), (0, 2, 3, 1))
    check_dynamic_graph([x], [y])
    explanation = relay_like.explain(Module.of([x], [y]), target="llvm -mcpu=znver3", threads=1)
    assert explanation.kernels[0]["workload"] == "chain"

"""`quantize_weights`, the passes on packed weights, and the use of blocks by `quantize`."""

import logging

import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Call, Dim, Module, builder, ops
from relay_like.ir.expr import list_functions, list_nodes
from relay_like.ops.block_quantized import BlockLookup, BlockMatmul
from relay_like.state import make_stateful

RNG = np.random.default_rng(0)
VOCABULARY_SIZE, WIDTH = 500, 64
TOKENS = {"tokens": RNG.integers(VOCABULARY_SIZE, size=(1, 40))}


def make_weight(*shape, dtype="float32"):
    return relay_like.const((RNG.standard_normal(shape) / shape[0] ** 0.5).astype(dtype))


def make_language_model(is_tied=True):
    """Return a model with sibling projections, a gated MLP, and a few large channels."""
    tokens = relay_like.var("tokens", (1, Dim(1, 100)), "int64")
    table = make_weight(VOCABULARY_SIZE, WIDTH)
    gain = relay_like.const(np.where(np.arange(WIDTH) % 16, 1, 20).astype("float32"))
    x = ops.multiply(ops.take(table, tokens, 0), gain)
    projections = [ops.add(ops.matmul(x, make_weight(WIDTH, n)), make_weight(n)) for n in (24, 40)]
    x = ops.concat(projections, -1)
    gate, up = (ops.matmul(x, make_weight(WIDTH, 96)) for _ in range(2))
    x = ops.add(x, ops.matmul(ops.multiply(ops.tanh(gate), up), make_weight(96, WIDTH)))
    head = table if is_tied else make_weight(VOCABULARY_SIZE, WIDTH)
    return Module.of([tokens], ops.matmul(x, ops.transpose(head, (1, 0))))


def list_block_ops(mod):
    nodes = (x for function in list_functions(mod.main) for x in list_nodes(function.roots))
    return [
        x.op for x in nodes if isinstance(x, Call) and isinstance(x.op, BlockMatmul | BlockLookup)
    ]


def measure_error(mod, quantized, feeds):
    (expected,), (actual,) = (
        relay_like.evaluate(mod, {}, feeds),
        relay_like.evaluate(*quantized, feeds),
    )
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def make_layer(weight, rows=(64,)):
    x = relay_like.var("x", (*rows, weight.shape[-2]), weight.dtype)
    return Module.of([x], ops.matmul(x, weight))


def test_language_model_compiles_to_merged_kernels_and_one_table(board):
    mod = make_language_model()
    quantized = relay_like.quantize_weights(mod, {})
    assert [op.block_format.bits for op in list_block_ops(quantized[0])] == [8, 4, 4, 4, 4, 4, 8]
    assert measure_error(mod, quantized, TOKENS) < 0.1
    kernels = builder.plan(*quantized, builder.Options.of()).kernels
    assert sum("block_matmul" in kernel.operators for kernel in kernels) == 5
    assert kernels[0].inputs[1].buffer.value is kernels[-1].inputs[1].buffer.value
    (expected,) = relay_like.evaluate(*quantized, TOKENS)
    library = relay_like.build(*quantized, threads=2)
    assert len(library.weights) < 1.6 * VOCABULARY_SIZE * WIDTH
    with library.load() as model:
        results = [model.run(TOKENS)[0], model.run({"tokens": TOKENS["tokens"][:, :1]})[0]]
    results += board.run_all([(relay_like.build(*quantized, board.target), TOKENS)])[0]
    for actual in results:  # A rounding difference can change a code of the data by one.
        difference = actual - expected[:, : actual.shape[1]]
        assert np.linalg.norm(difference) < 2e-3 * np.linalg.norm(actual)


def test_untied_head_keeps_eight_bits():
    mod, _ = relay_like.quantize_weights(make_language_model(is_tied=False), {})
    assert [op.block_format.bits for op in list_block_ops(mod)] == [4, 4, 4, 4, 4, 4, 8]


def test_tied_float_table_is_stored_once():
    tokens, table = relay_like.var("tokens", (1, 40), "int64"), make_weight(VOCABULARY_SIZE, 70)
    copy = relay_like.const(table.value.T.copy())
    library = relay_like.build(Module.of([tokens], ops.matmul(ops.take(table, tokens, 0), copy)))
    assert len(library.weights) < 1.5 * table.value.nbytes
    with library.load() as model:
        expected = table.value[TOKENS["tokens"]].astype(float) @ copy.value
        np.testing.assert_allclose(model.run(TOKENS)[0], expected, atol=1e-7)
        with pytest.raises(UserError, match="out of range"):
            model.run({"tokens": np.full((1, 40), VOCABULARY_SIZE)})


def test_scales_have_less_error_than_those_of_the_largest_magnitude():
    weight = make_weight(256, 128)
    blocks = weight.value.T.reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    rounded = np.clip(np.rint(blocks / scales), -8, 7) * scales
    mod = make_layer(weight, (256,))
    error = measure_error(
        mod, relay_like.quantize_weights(mod, {}), {"x": np.eye(256, dtype="float32")}
    )
    assert error < 0.96 * np.linalg.norm(rounded - blocks) / np.linalg.norm(blocks)


@pytest.mark.parametrize("bits", [4, 8])
def test_samples_reduce_the_error_on_similar_data(bits):
    mod, mixing = make_layer(make_weight(96, 48)), RNG.standard_normal((6, 96))

    def make_sample():
        x = RNG.standard_normal((64, 6)) @ mixing + 0.2 * RNG.standard_normal((64, 96))
        return {"x": x.astype("float32")}

    feeds, samples = make_sample(), (make_sample() for _ in range(8))
    plain = measure_error(mod, relay_like.quantize_weights(mod, {}, bits), feeds)
    calibrated = measure_error(
        mod, relay_like.quantize_weights(mod, {}, bits, samples=samples), feeds
    )
    assert calibrated < {4: 0.5, 8: 0.9}[bits] * plain


def test_random_tokens_reveal_the_large_channels():
    tokens, table = relay_like.var("tokens", (1, 40), "int64"), make_weight(VOCABULARY_SIZE, WIDTH)
    gain, weight = np.where(np.arange(WIDTH) % 32, 1, 50).astype("float32"), make_weight(WIDTH, 256)
    x = ops.multiply(ops.take(table, tokens, 0), relay_like.const(gain))
    y = ops.matmul(x, weight)
    mod = Module.of([tokens], [ops.add(y, ops.multiply(y, 1)), x])
    quantized = relay_like.quantize_weights(mod, {})
    actual, data = relay_like.evaluate(*quantized, TOKENS)
    expected, layer = data @ weight.value, make_layer(weight, (1, 40))
    uncalibrated = measure_error(layer, relay_like.quantize_weights(layer, {}), {"x": data})
    assert np.linalg.norm(actual / 2 - expected) < 0.7 * uncalibrated * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("bits", "block_size", "factor", "dtype"),
    [
        (8, 32, 1e-9, "float32"),
        (8, 32, 1e9, "float32"),
        (8, 7, 1, "float32"),
        (8, 1000, 1, "float32"),
        (4, 48, 1, "float16"),
    ],
)
def test_odd_sizes_and_extreme_scales(bits, block_size, factor, dtype):
    values = make_weight(1, 101, 37, dtype=dtype).value * np.array(factor, dtype)
    values[:, :32, :5] = 0
    mod = make_layer(relay_like.const(values), (9,))
    quantized = relay_like.quantize_weights(mod, {}, bits, block_size)
    assert len(list_block_ops(quantized[0])) == 1
    feeds = {"x": RNG.standard_normal((9, 101)).astype(dtype)}
    assert measure_error(mod, quantized, feeds) < {4: 0.1, 8: 0.012}[bits]


@pytest.mark.parametrize("bits", [4, np.int64(8)])
@pytest.mark.parametrize("small", [np.s_[:, 3:4], np.s_[:32, :]], ids=["column", "channels"])
def test_scales_of_small_weights_do_not_underflow(bits, small):
    values = make_weight(64, 32).value.copy()
    values[small] *= 1e-8
    quantized = relay_like.quantize_weights(make_layer(relay_like.const(values)), {}, bits)
    (rounded,) = relay_like.evaluate(*quantized, {"x": np.eye(64, dtype="float32")})
    error = np.linalg.norm((rounded - values)[small]) / np.linalg.norm(values[small])
    assert error < {4: 0.12, 8: 0.012}[bits]


def test_weights_in_a_loop_body_and_as_first_operand_of_a_stateful_module():
    x, state = relay_like.var("x", (2, WIDTH)), relay_like.var("state", (2, WIDTH))
    inner, outer = make_weight(WIDTH, WIDTH), make_weight(WIDTH, WIDTH)
    (looped,), _ = ops.loop(
        lambda index, carried: ((ops.tanh(ops.matmul(carried[0], inner)),), (), None),
        [ops.add(x, state)],
        trip_count=3,
    )
    y = ops.transpose(ops.matmul(outer, ops.transpose(looped, (1, 0))), (1, 0))
    mod = make_stateful(Module.of([x, state], [y, looped], ["y", "next"]), {"state": "next"})
    feeds = {"x": RNG.standard_normal((2, WIDTH), np.float32)}
    quantized = relay_like.quantize_weights(mod, {}, 8, samples=[feeds])
    assert len(list_block_ops(quantized[0])) == 2
    reference = relay_like.interpreter.Evaluator(mod)
    with relay_like.build(*quantized).load() as model:
        for _ in range(2):
            np.testing.assert_allclose(model.run(feeds)[0], reference.run(feeds)[0], atol=0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits=3: expected 4 or 8"),
        ({"block_size": 0}, "block_size"),
        ({"samples": []}, "`samples` is empty"),
        ({"samples": [{"y": np.zeros(3)}]}, "sample 1 does not match"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        relay_like.quantize_weights(make_layer(make_weight(64, 32)), {}, **options)


def test_weights_that_are_not_finite_stay_in_float_with_a_warning(caplog):
    mod = make_layer(relay_like.const(np.full((64, 32), np.inf, "float32")))
    with caplog.at_level(logging.WARNING, "loopwright"):
        assert not list_block_ops(relay_like.quantize_weights(mod, {})[0])
    assert "no weight was quantized" in caplog.text


def test_quantize_uses_blocks_for_a_language_model():
    mod, reports = make_language_model(is_tied=False), []
    quantized = relay_like.quantize(mod, {}, [TOKENS], report=reports.append)
    assert len(list_block_ops(quantized[0])) == 7
    assert measure_error(mod, quantized, TOKENS) < 0.02
    assert all(x.type == "int8" and "language model" in x.reason for x in reports[0].layers)


def test_quantize_uses_blocks_only_for_layers_with_outliers():
    x = relay_like.var("x", (50, WIDTH))
    mod = Module.of(
        [x], ops.matmul(ops.tanh(ops.matmul(x, make_weight(WIDTH, 32))), make_weight(32, 32))
    )
    feeds, reports = {"x": RNG.standard_normal((50, WIDTH), np.float32)}, []
    feeds["x"][0, 0] = 1e4
    quantized = relay_like.quantize(mod, {}, [feeds], report=reports.append)
    assert measure_error(mod, quantized, feeds) < 0.05
    first, second = reports[0].layers
    assert (first.type, second.type, second.reason) == ("int8", "int8", None)
    assert "its input has outliers" in first.reason

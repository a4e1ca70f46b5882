"""Quantized ONNX models run on integer kernels, with the results that ONNX defines."""

import logging
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import relay_like
from relay_like import Module, builder, ops
from relay_like.ir.expr import list_nodes, replace_args
from tests.support.relay_like.graph_generator import make_random_module
from tests.support.relay_like.graph_helpers import (
    assert_close,
    get_kernel_names,
    interpret_on_arena,
    make_feeds,
)
from tests.support.relay_like.onnx_models import make_random_array, run_onnxruntime

X86, N1, A53 = "llvm -mcpu=cascadelake", "llvm -mcpu=neoverse-n1", "llvm -mcpu=cortex-a53"
BYTE_DTYPES = st.sampled_from(["uint8", "int8"])
QUICK_SETTINGS = settings(max_examples=25, deadline=None, derandomize=True, database=None)


class Graph:
    """An ONNX model builder. Scales are powers of two, so that float results are exact."""

    def __init__(self, seed=0):
        self.nodes, self.constants, self.feeds = [], [], {}
        self.random = np.random.default_rng(seed)

    def draw_quantized(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return np.asarray(self.random.integers(limits.min, limits.max + 1, shape), dtype)

    def draw_scales(self, power, *shape):
        return np.asarray(2.0 ** (power - self.random.integers(0, 2, shape)), "float32")

    def add_input(self, value):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = value
        return name

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"c{len(self.constants)}")
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        name = f"{op_type}{len(self.nodes)}"
        results = [f"{name}_{k}" for k in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def add_fake_quantize(self, x, scale, zero):
        quantization_params = np.float32(scale), zero
        return self(
            "DequantizeLinear",
            self("QuantizeLinear", x, *quantization_params),
            *quantization_params,
        )

    def add_weight(self, *shape, axis=0):
        scales = self.draw_scales(-8, shape[axis])
        return self("DequantizeLinear", self.draw_quantized("int8", *shape), scales, axis=axis)

    def make_model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        output_infos = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "main", inputs, output_infos, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def plan_model(model, target=X86):
    return builder.plan(*relay_like.from_onnx(model), builder.Options.of(target, 1, ["chain"]))


def list_anchor_workloads(program):
    return [k.workload for k in program.kernels if {"conv", "matmul"} & set(k.operators)]


def run_reference(model, feeds):
    """Run ONNX's reference evaluator: without VNNI, ONNX Runtime's int16 sums saturate."""
    return ReferenceEvaluator(model).run(None, feeds)


def assert_exact_integer_kernels(graph, *outputs, target=X86, reference=run_reference):
    """Assert that `graph` runs on integer kernels and is bit-exact. Return its program."""
    model = graph.make_model(*outputs)
    program = plan_model(model, target)
    assert_close(
        interpret_on_arena(program, graph.feeds), reference(model, graph.feeds), tolerance=0
    )
    data = "uint8" if target == X86 else "int8"
    assert {
        (w.inputs[0].dtype, w.inputs[1].dtype, w.accumulator_dtype)
        for w in list_anchor_workloads(program)
    } == {(data, "int8", "int32")}
    return program


@QUICK_SETTINGS
@given(
    BYTE_DTYPES,
    BYTE_DTYPES,
    st.sampled_from([1, 2, 4]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_conv_integer_is_exact_for_any_zero_points(
    data, weights, groups, is_runtime_operand, is_arm, seed
):
    g = Graph(seed)
    x, w = g.draw_quantized(data, 2, 4, 5, 6), g.draw_quantized(weights, 8, 4 // groups, 3, 2)
    x_zero, w_zero = g.draw_quantized(data), g.draw_quantized(weights, *[8] * (seed % 2))
    geometry = {"group": groups, "pads": [1, 0, 2, 1], "strides": [1, 2]}
    operands = (g.add_input(w), g.add_input(x_zero)) if is_runtime_operand else (w, x_zero)
    y = g("ConvInteger", g.add_input(x), *operands, w_zero, **geometry)
    float_graph = Graph()
    centered = x - np.float32(x_zero), w - w_zero.astype("float32").reshape(-1, 1, 1, 1)
    accumulator = float_graph("Conv", float_graph.add_input(centered[0]), centered[1], **geometry)
    expected = run_onnxruntime(float_graph.make_model(accumulator), float_graph.feeds)[0].astype(
        "int32"
    )
    assert_exact_integer_kernels(
        g, y, target=N1 if is_arm else X86, reference=lambda *_: [expected]
    )


@QUICK_SETTINGS
@given(
    BYTE_DTYPES,
    BYTE_DTYPES,
    st.sampled_from([(7,), (3, 7), (2, 3, 7)]),
    st.booleans(),
    st.integers(0, 99),
)
def test_matmul_integer_is_exact_for_any_zero_points(
    data, weights, shape, is_runtime_operand, seed
):
    g = Graph(seed)
    a, b = g.draw_quantized(data, *shape), g.draw_quantized(weights, 7, 5)
    per_row = len(shape) == 2 and seed % 3 == 0
    a_zero, b_zero = (
        g.draw_quantized(data, *[3] * per_row),
        g.draw_quantized(weights, *[5] * (seed % 2)),
    )
    operands = map(g.add_input, (b, a_zero, b_zero)) if is_runtime_operand else (b, a_zero, b_zero)
    y = g("MatMulInteger", g.add_input(a), *operands)
    rows = a_zero[:, None] if per_row else a_zero
    expected = (a.astype("int32") - rows) @ (b.astype("int32") - b_zero)
    assert_exact_integer_kernels(
        g, y, target=N1 if seed % 5 < 2 else X86, reference=lambda *_: [expected]
    )


@pytest.mark.parametrize("target", [X86, N1])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_qlinear_operators_round_and_saturate_as_defined(dtype, target):
    g = Graph()
    x = g.add_input(g.draw_quantized(dtype, 1, 3, 6, 6)), g.draw_scales(-4), g.draw_quantized(dtype)
    w = g.draw_quantized(dtype, 4, 3, 3, 3), g.draw_scales(-6, 4), np.full(4, 3, dtype)
    middle = g.draw_scales(-2), np.array(101, dtype)
    y = g(
        "QLinearConv", *x, *w, *middle, g.draw_quantized("int16", 4).astype("int32"), pads=[1] * 4
    )
    b = g.draw_quantized(dtype, 6, 5), g.draw_scales(-6), g.draw_quantized(dtype)
    z = g("QLinearMatMul", y, *middle, *b, g.draw_scales(0), np.array(7, dtype))
    assert_exact_integer_kernels(g, z, y, target=target)


def build_residual_network(dtype, zero):
    """Build a stem, a max pool, a block with a projection shortcut, a concat and a classifier."""
    g = Graph()
    zero, middle = np.array(zero, dtype), np.array(np.iinfo(dtype).min + 131, dtype)
    image = g.add_input(g.random.standard_normal((1, 3, 12, 12)).astype("float32"))

    def conv(x, filters, channels, window_size):
        bias = g(
            "DequantizeLinear", g.draw_quantized("int8", filters).astype("int32"), np.float32(2**-6)
        )
        weight = g.add_weight(filters, channels, window_size, window_size)
        return g("Conv", x, weight, bias, pads=[window_size // 2] * 4)

    x = g.add_fake_quantize(
        g("Relu", conv(g.add_fake_quantize(image, 2**-5, middle), 8, 3, 3)), 2**-5, zero
    )
    x = g.add_fake_quantize(
        g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 2**-5, zero
    )
    main, shortcut = (
        g.add_fake_quantize(conv(x, 16, 8, window_size), 2**-3, middle) for window_size in (3, 1)
    )
    y = g.add_fake_quantize(g("Relu", g("Add", main, shortcut)), 2**-4, zero)
    clipped = g("Clip", conv(y, 8, 16, 1), np.float32(0), np.float32(6))
    y = g.add_fake_quantize(g("Concat", y, clipped, axis=1), 2**-4, zero)
    y = g("Pad", y, np.array([0, 0, 0, 0, 0, 0, 1, 1]))
    y = g.add_fake_quantize(conv(g.add_fake_quantize(y, 2**-4, zero), 4, 24, 3), 2**-2, middle)
    return g, g("Gemm", g("Flatten", y), g.add_weight(5, 4 * 7 * 7), transB=1)


@pytest.mark.parametrize("target", [X86, N1])
@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("int8", -128), ("uint8", 9)])
def test_qdq_network_has_8_bit_intermediate_tensors(dtype, zero, target):
    program = assert_exact_integer_kernels(*build_residual_network(dtype, zero), target=target)
    assert {k.outputs[0].buffer.itemsize for k in program.kernels[:-1]} == {1}
    assert len(list_anchor_workloads(program)) == 6
    assert not any({"recode", "pad", "div"} & set(k.operators) for k in program.kernels)
    (residual,) = [k for k in program.kernels if "dequantize" in k.operators]
    assert "conv" in residual.operators


def test_symmetric_quantization_after_relu_has_zero_point_0_on_x86():
    g = Graph()
    x = g.add_input(g.random.standard_normal((1, 4, 5, 5)).astype("float32") * 9)
    y = g(
        "Conv",
        g.add_fake_quantize(g("Relu", x), 2**-4, np.int8(0)),
        g.add_weight(4, 4, 3, 3),
        pads=[1] * 4,
    )
    (conv,) = list_anchor_workloads(assert_exact_integer_kernels(g, y))
    assert conv.pad_value == 0 and conv.density < 1


def test_quantized_results_are_bit_identical_across_cpus(board):
    g, y = build_residual_network("uint8", 0)
    for tensor in g.constants:  # With these scales, every multiplication rounds.
        if tensor.data_type == onnx.TensorProto.FLOAT:
            value = numpy_helper.to_array(tensor) * np.float32(1.137)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(value), tensor.name))
    imported = relay_like.from_onnx(g.make_model(y))
    (host_result,) = relay_like.build(*imported, threads=1).load(1).run(g.feeds)
    assert_close([host_result], run_reference(g.make_model(y), g.feeds), tolerance=0.02)
    libraries = [relay_like.build(*imported, target, threads=1) for target in (N1, A53)]
    for (board_result,) in board.run_all([(library, g.feeds) for library in libraries]):
        np.testing.assert_array_equal(board_result, host_result)


@pytest.mark.parametrize("target", [X86, N1])
def test_dynamic_projections_share_one_quantize_and_one_matmul(target):
    g = Graph()
    x = g.add_input(g.random.standard_normal((1, 6, 8)).astype("float32"))
    quantized, scale, zero = g("DynamicQuantizeLinear", x, outputs=3)

    def add_projection(perm):
        accumulator = g(
            "MatMulInteger", quantized, g.draw_quantized("int8", 8, 8), zero, np.zeros(8, "int8")
        )
        real = g("Mul", g("Cast", accumulator, to=1), g("Mul", scale, g.draw_scales(-8, 8)))
        heads = g("Reshape", g("Add", g.draw_scales(0, 8), real), np.array([1, 6, 2, 4]))
        return g("Transpose", heads, perm=perm)

    q, k, v = map(add_projection, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    model = g.make_model(g("MatMul", g("Softmax", g("MatMul", q, k)), v))
    program = plan_model(model, target)
    assert_close(
        interpret_on_arena(program, g.feeds), run_reference(model, g.feeds), tolerance=1e-5
    )
    assert [type(w).__name__ for w in list_anchor_workloads(program)] == ["Matmul", "Attention"]
    assert get_kernel_names(program).count("extremes") == 1
    assert "recode" not in get_kernel_names(program)


def test_precision_report_lists_float_layers_with_rejection_reasons(caplog):
    g = Graph()
    x = g.add_fake_quantize(g.add_input(np.ones((2, 4), "float32")), 0.5, np.uint8(3))
    y = g.add_fake_quantize(g("MatMul", x, g.add_weight(4, 4, axis=1)), 0.5, np.uint8(3))
    y = g("MatMul", g("MatMul", y, g.add_weight(4, 4, axis=0)), g.add_weight(4, 4, axis=1))
    with caplog.at_level(logging.WARNING):
        library = relay_like.build(*relay_like.from_onnx(g.make_model(y)), A53, threads=1)
    layers = library.description["info"]["arithmetic"]["layers"]
    assert [(layer["type"], layer["reason"]) for layer in layers] == [
        ("int8", None),
        ("float32", "the weight has a scale or zero point that varies along a reduction axis"),
        ("float32", "the input is not quantized"),
    ]
    assert "no integer dot-product instruction" in caplog.text


def test_matmul_stays_float_if_int32_accumulator_could_overflow():
    g = Graph()
    x = g("DequantizeLinear", g.add_input(np.full((1, 70_000), 255, "uint8")), np.float32(1))
    y = g("MatMul", x, g("DequantizeLinear", np.full((70_000, 1), 127, "int8"), np.float32(1)))
    (matmul,) = list_anchor_workloads(plan_model(g.make_model(y)))
    assert matmul.accumulator_dtype is None


def test_weights_quantized_in_graph_run_on_integer_kernels():
    g = Graph()
    x = g.add_fake_quantize(g.add_input(g.draw_scales(1, 3, 4)), 2**-4, np.int8(0))
    weight = g.add_fake_quantize(
        g.random.standard_normal((5, 4)).astype("float32"), 2**-5, np.int8(0)
    )
    assert_exact_integer_kernels(g, g("MatMul", x, g("Transpose", weight)))


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_models_quantized_by_onnxruntime_run_on_integer_kernels(form, tmp_path):
    g = Graph()
    x = g.add_input(make_random_array(1, 4, 8, 8))
    y = g(
        "Relu", g("Conv", x, make_random_array(8, 4, 3, 3) / 6, make_random_array(8), pads=[1] * 4)
    )
    y = g("Add", g("Conv", y, make_random_array(8, 8, 1, 1) / 3), y)
    y = g("Concat", g("Mul", y, g("Sigmoid", y)), g("LeakyRelu", y, alpha=0.2), axis=1)
    y = g("GlobalAveragePool", g("AveragePool", y, kernel_shape=[3, 3], pads=[1] * 4))
    logits = g(
        "Gemm", g("Flatten", y), make_random_array(5, 16) / 4, make_random_array(5), transB=1
    )
    model = onnx.shape_inference.infer_shapes(g.make_model(logits, g("Softmax", logits)))
    feeds = iter([g.feeds])
    # Only ONNX Runtime runs its contrib operators. `reduce_range` prevents its int16 saturation.
    quantization.quantize_static(
        model, tmp_path / "m.onnx", SimpleNamespace(get_next=lambda: next(feeds, None)),
        quantization.QuantFormat[form], per_channel=True, reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )  # fmt: skip
    model = onnx.load(tmp_path / "m.onnx")
    assert ("QLinearAdd" in {node.op_type for node in model.graph.node}) == (form == "QOperator")
    program = plan_model(model)
    assert [w.accumulator_dtype for w in list_anchor_workloads(program)] == ["int32"] * 3
    assert_close(
        interpret_on_arena(program, g.feeds), run_onnxruntime(model, g.feeds), tolerance=0.01
    )


@QUICK_SETTINGS
@given(st.integers(0, 2**32), st.sampled_from([X86, N1]))
def test_passes_preserve_values_of_random_qdq_graphs(seed, target):
    mod, random, rewritten = make_random_module(seed), np.random.default_rng(seed), {}
    quantization_params = [(128, "uint8"), (0, "int8"), (0, "uint8"), (-5, "int8")]
    for node in list_nodes(mod.main.outputs):
        rewritten[node] = replace_args(node, map(rewritten.get, node.args)) if node.args else node
        if node.dtype == "float32" and node.size > 1 and random.random() < 0.8:
            zero, dtype = quantization_params[random.integers(4) if seed % 3 == 0 else seed % 4]
            rewritten[node] = ops.dequantize(
                ops.quantize(rewritten[node], 2**-4, zero, dtype), 2**-4, zero
            )
    mod = Module.of(mod.main.params, map(rewritten.get, mod.main.outputs))
    program, feeds = builder.plan(mod, None, builder.Options.of(target, 1)), make_feeds(mod)
    assert_close(interpret_on_arena(program, feeds), relay_like.evaluate(mod, None, feeds))

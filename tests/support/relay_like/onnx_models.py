"""Helpers that build small ONNX models and run them in the evaluator and ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import relay_like
from tests.support.tolerance import assert_close
from tir import sizes


def make_random_array(*shape, dtype="float32", seed=0):
    """Return standard normal values that are determined by `shape` and `seed`."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def parse_model(text, opset=18, functions=""):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} main {text} {functions}")


def make_single_node_model(op_type, x, *constants, opset=22, outputs=1, **attributes):
    """Return a model with one `op_type` node, and its feeds.

    `x` is the model's input. A None in `constants` is an omitted optional input.
    """
    names = ["" if value is None else f"c{k}" for k, value in enumerate(constants)]
    results = [f"y{k}" for k in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], results, **attributes)],
        "main",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [
            numpy_helper.from_array(np.asarray(value), name)
            for name, value in zip(names, constants, strict=True)
            if name
        ],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {"x": x}


def evaluate_model(model, feeds, **options):
    return relay_like.evaluate(*relay_like.from_onnx(model, **options), feeds)


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_matches_onnxruntime(model, feeds):
    assert_close(evaluate_model(model, feeds), run_onnxruntime(model, feeds))


def sample_shapes(shape):
    """Return `shape` at both ends of its symbols' ranges, and at two random sizes."""
    symbols, random = sizes.find_symbols(shape), np.random.default_rng(0)
    samples = [{x: x.min for x in symbols}, {x: x.max for x in symbols}]
    samples += [{x: int(random.integers(x.min, x.max + 1)) for x in symbols} for _ in range(2)]
    return [tuple(sizes.substitute_symbols(size, values) for size in shape) for values in samples]

"""MatMulNBits, GatherBlockQuantized and blocked DequantizeLinear, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import relay_like
from loopwright_runtime import UserError
from relay_like.ir.expr import Call, list_nodes
from relay_like.params import bind_params
from relay_like.passes import optimize_graph
from tests.support.relay_like.onnx_models import make_random_array, run_onnxruntime

RNG = np.random.default_rng(0)


def make_model(nodes, feeds, constants):
    def describe_input(name, x):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )

    graph = helper.make_graph(
        nodes,
        "main",
        [describe_input(name, x) for name, x in feeds.items()],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def make_microsoft_model(op_type, names, feeds, constants, **attributes):
    inputs = [name if name in feeds or name in constants else "" for name in names]
    node = helper.make_node(op_type, inputs, ["y"], domain="com.microsoft", **attributes)
    return make_model([node], feeds, constants)


def make_bytes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def make_scales(*shape, dtype="float32"):
    return RNG.uniform(0.01, 0.05, shape).astype(dtype)


def make_matmul_n_bits(
    depth=96, bits=4, block_size=32, extras=(), fed=(), dtype="float32", rows=(2, 3), **attributes
):
    width, block_count = 21, -(-depth // block_size)
    optional = {
        "packed_zero_points": ("zero_points", make_bytes(width, -(-block_count * bits // 8))),
        "float_zero_points": ("zero_points", 200 * make_scales(width, block_count, dtype=dtype)),
        "permutation": ("g_idx", RNG.permutation(depth).astype("int32") // block_size),
        "uneven_blocks": ("g_idx", RNG.integers(0, block_count, depth, np.int32)),
        "bias": ("bias", make_random_array(width, dtype=dtype)),
    }
    constants = {
        "b": make_bytes(width, block_count, block_size * bits // 8),
        "scales": make_scales(width, block_count, dtype=dtype),
        **dict(optional[name] for name in extras),
    }
    feeds = {"a": make_random_array(*rows, depth, dtype=dtype)} | {x: constants.pop(x) for x in fed}
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": block_size} | attributes
    names = ("a", "b", "scales", "zero_points", "g_idx", "bias")
    return make_microsoft_model("MatMulNBits", names, feeds, constants, **attributes), feeds


def check_model(model, feeds, packed_op, tolerance=1e-5):
    """Require ONNX Runtime's result, and that only `packed_op` reads packed codes."""
    mod, params = relay_like.from_onnx(model)
    nodes = list_nodes(optimize_graph(bind_params(mod, params)).main.roots)
    names = [x.op.name for x in nodes if isinstance(x, Call) and x.op.name.startswith("block_")]
    assert names == [packed_op] * bool(packed_op)
    with relay_like.build(mod, params).load() as compiled:
        (actual,) = compiled.run(feeds)
    (expected,) = run_onnxruntime(model, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    "options",
    [
        {"rows": ()},
        {"accuracy_level": 4, "extras": ["bias"]},
        {"accuracy_level": 4, "depth": 200, "block_size": 128, "extras": ["packed_zero_points"]},
        {"accuracy_level": 4, "bits": 8, "block_size": 16, "extras": ["packed_zero_points"]},
        {"accuracy_level": 4, "extras": ["float_zero_points"]},
        {"accuracy_level": 1, "bits": 8, "depth": 50, "block_size": 64},
        {"bits": 2, "extras": ["packed_zero_points"]},
        {"extras": ["permutation", "float_zero_points"]},
    ],
    ids=str,
)
def test_matmul_n_bits_stays_packed(options):
    check_model(*make_matmul_n_bits(**options), "block_matmul")


def test_matmul_n_bits_in_float16():
    check_model(*make_matmul_n_bits(dtype="float16", extras=["bias"]), "block_matmul", 2e-3)


@pytest.mark.parametrize("options", [{"fed": ["b", "scales"]}, {"extras": ["uneven_blocks"]}])
def test_matmul_n_bits_that_cannot_be_packed_is_dequantized(options):
    check_model(*make_matmul_n_bits(**options), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"K": 200}, "B has shape .* require 21 rows of 112"), ({"bits": 3}, "bits=3")],
)
def test_matmul_n_bits_rejects_inconsistent_attributes(options, message):
    with pytest.raises(UserError, match=message):
        relay_like.from_onnx(make_matmul_n_bits(**options)[0])


def make_codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return RNG.integers(int(limits.min), int(limits.max) + 1, shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "axis", "block_size", "has_zero_points"),
    [
        (ml_dtypes.int4, 0, 32, False),
        (ml_dtypes.uint4, 1, 10, True),
        (np.int8, 0, 64, True),
        (np.uint8, 1, 16, False),
    ],
)
def test_blocked_dequantize_linear_stays_packed(dtype, axis, block_size, has_zero_points):
    order = slice(None, None, 1 if axis else -1)
    block_shape = (19, -(-70 // block_size))[order]
    constants = {"codes": make_codes(dtype, *(19, 70)[order]), "scales": make_scales(*block_shape)}
    constants |= {"zero_points": make_codes(dtype, *block_shape)} if has_zero_points else {}
    nodes = [
        helper.make_node("DequantizeLinear", constants, ["w"], axis=axis, block_size=block_size),
        helper.make_node("Gemm", ["x", "w"], ["y"], transB=axis),
    ]
    feeds = {"x": make_random_array(5, 70)}
    check_model(make_model(nodes, feeds, constants), feeds, "block_matmul")


@pytest.mark.parametrize(
    ("dtype", "bits", "gather_axis", "has_zero_points"),
    [
        (ml_dtypes.int4, 4, 0, False),
        (ml_dtypes.uint4, 4, 0, True),
        (ml_dtypes.uint4, 4, 1, False),
        (np.uint8, 4, 0, True),
        (np.uint8, 8, 0, False),
    ],
)
def test_gather_block_quantized(dtype, bits, gather_axis, has_zero_points):
    per_element = 8 // bits if dtype == np.uint8 else 1
    constants = {"data": make_codes(dtype, 20, 64 // per_element), "scales": make_scales(20, 4)}
    constants |= {"zero_points": make_codes(dtype, 20, 4 // per_element)} if has_zero_points else {}
    feeds = {"indices": np.array([[0, 19, -3], [7, 7, 1]])}
    attributes = {"bits": bits, "block_size": 16, "gather_axis": gather_axis}
    names = ("data", "indices", "scales", "zero_points")
    model = make_microsoft_model("GatherBlockQuantized", names, feeds, constants, **attributes)
    check_model(model, feeds, None if gather_axis else "block_lookup")

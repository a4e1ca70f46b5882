"""GroupQueryAttention against ONNX Runtime, with and without state."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from schedules import Attention
from tests.support.relay_like.graph_helpers import plan_program
from tests.support.relay_like.onnx_models import evaluate_model, make_random_array, run_onnxruntime
from tests.support.tolerance import assert_close

ANGLES = np.arange(64)[:, None] * 0.7 ** np.arange(8)
TABLES = {"cos": np.cos(ANGLES).astype("float32"), "sin": np.sin(ANGLES).astype("float32")}
STATE = {"past_key": "present_key", "past_value": "present_value"}


def make_model(shapes, inputs, **attributes):
    """Return a model that derives its lengths from `mask`, as ONNX Runtime GenAI's builder does."""
    nodes = [
        helper.make_node("ReduceSum", ["mask", "one"], ["count"], keepdims=0),
        helper.make_node("Sub", ["count", "one"], ["last"]),
        helper.make_node("Cast", ["last"], ["seqlens"], to=TensorProto.INT32),
        helper.make_node("Shape", ["mask"], ["width"], start=1),
        helper.make_node("Cast", ["width"], ["total"], to=TensorProto.INT32),
        helper.make_node(
            "GroupQueryAttention",
            inputs.split(","),
            ["y", *STATE.values()],
            domain="com.microsoft",
            num_heads=6,
            kv_num_heads=2,
            **attributes,
        ),
    ]
    types = {"mask": TensorProto.INT64, "positions": TensorProto.INT64, "limit": TensorProto.INT32}
    graph = helper.make_graph(
        nodes,
        "main",
        [helper.make_tensor_value_info(x, types.get(x, 1), shape) for x, shape in shapes.items()],
        [helper.make_tensor_value_info(x, 1, None) for x in ("y", *STATE.values())],
        [numpy_helper.from_array(x, name) for name, x in (TABLES | {"one": np.array([1])}).items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


PACKED = "qkv,,,past_key,past_value,seqlens,total"
CASES = {
    "prompt": (2, 5, 0, [5, 5], "q,k,v,,,seqlens,total", {}),
    "chunk": (1, 4, 7, [11], PACKED + ",cos,sin", {"do_rotary": 1, "softcap": 2.0, "scale": 0.4}),
    "ragged": (2, 1, 9, [10, 4], PACKED + ",cos,sin", {"do_rotary": 1, "rotary_interleaved": 1}),
    "window": (1, 6, 5, [11], PACKED, {"local_window_size": 3}),
    "padded_prompt": (2, 6, 0, [6, 2], PACKED, {"local_window_size": 2}),
    "buffer": (2, 1, 16, [7, 3], "q,k,v,past_key,past_value,seqlens,limit", {}),
    "positions": (2, 1, 3, [4, 4], PACKED + ",cos,sin,positions", {"do_rotary": 1}),
    "prompt_positions": (2, 3, 0, [3, 3], PACKED + ",cos,sin,positions", {"do_rotary": 1}),
    "bias": (1, 3, 2, [5], PACKED + ",,,,bias", {"softcap": 1.5}),
    "sinks": (1, 3, 2, [5], PACKED + ",,,,,sinks", {}),
    "smooth": (1, 3, 2, [5], PACKED, {"smooth_softmax": 1}),
    "bidirectional": (1, 3, 2, [5], PACKED, {"causal": 0}),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name):
    batch, length, past_length, lengths, inputs, attributes = CASES[name]
    widths = {"qkv": 160, "q": 96, "k": 32, "v": 32}
    shapes = {x: (batch, length, width) for x, width in widths.items()}
    shapes |= dict.fromkeys(STATE, (batch, 2, past_length, 16))
    shapes |= {"bias": (1, 6, length, max(lengths)), "sinks": (6,)}
    feeds = {x: make_random_array(*shapes[x], seed=index) for index, x in enumerate(shapes)}
    feeds["limit"] = np.array([max(lengths)], "int32")
    feeds["positions"] = np.array([[9], [30]]) + 2 * np.arange(length)
    feeds = {x: array for x, array in feeds.items() if x in inputs.split(",")}
    feeds["mask"] = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype("int64")
    model = make_model({x: array.shape for x, array in feeds.items()}, inputs, **attributes)
    assert_close(evaluate_model(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("is_growing", [True, False])
def test_state_is_updated_in_place(is_growing):
    shapes = {"qkv": (1, "length", 160), "mask": (1, "total")}
    shapes |= dict.fromkeys(STATE, (1, 2, "past", 16))
    model = make_model(shapes, PACKED + ",cos,sin", do_rotary=1)
    dims = {"length": Dim(1, 20), "past": Dim(0, 40) if is_growing else 40, "total": Dim(1, 40)}
    mod, params = relay_like.from_onnx(model, dims=dims, state=STATE)
    program = plan_program(mod, params)
    (attention,) = (x.workload for x in program.kernels if isinstance(x.workload, Attention))
    assert attention.band[1] is not None and not attention.scores.operands
    assert all(x.buffer is x.next_buffer for x in program.states)
    cache, total = dict.fromkeys(STATE, np.zeros((1, 2, 0, 16), "float32")), 0
    with relay_like.build(mod, params).load() as compiled:
        for length in (9, 1, 1, 14, 1):
            total += length
            feeds = {"qkv": make_random_array(1, length, 160, seed=total)}
            feeds["mask"] = np.ones((1, total), "int64")
            expected, cache["past_key"], cache["past_value"] = run_onnxruntime(model, feeds | cache)
            assert_close(compiled.run(feeds), [expected])
        if is_growing:
            with pytest.raises(UserError, match="must have no padding"):
                compiled.run(feeds | {"mask": (np.arange(total + 1) > 0).astype("int64")[None]})

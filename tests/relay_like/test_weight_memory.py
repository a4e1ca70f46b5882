"""A weight is stored once, regardless of its consumer count and of the passes that rewrite it."""

import weakref

import numpy as np
import pytest

import relay_like
from relay_like import Constant, Module, const, ops, passes, var
from relay_like.ir.expr import list_nodes
from relay_like.passes.precision.quantized_values import Arithmetic
from relay_like.passes.rewrite import fold_call, rewrite_graph
from tests.support.relay_like.graph_helpers import make_feeds, make_values
from tests.support.relay_like.onnx_models import (
    assert_matches_onnxruntime,
    make_random_array,
    parse_model,
)

WIDTH = 40
WEIGHT = const(make_values((WIDTH, WIDTH)) / 8)
FLOAT16_WEIGHT = const(WEIGHT.value, "float16")
INT8_WEIGHT = const(WEIGHT.value * 100, "int8")


def make_unrolled_loop(step, dtype="float32"):
    state = x = var("x", (1, WIDTH), dtype)
    for _ in range(4):
        state = ops.tanh(step(state))
    return Module.of([x], state)


def count_weight_copies(mod):
    weights = (x for x in list_nodes(mod.main.outputs) if isinstance(x, Constant))
    return len({x.value.ctypes.data for x in weights if x.size == WIDTH**2})


@pytest.mark.parametrize(
    ("mod", "floats"),
    [
        (make_unrolled_loop(lambda x: ops.matmul(x, FLOAT16_WEIGHT), "float16"), "float32"),
        (make_unrolled_loop(lambda x: ops.matmul(x, ops.transpose(WEIGHT))), "bfloat16"),
        (make_unrolled_loop(lambda x: ops.multiply(ops.matmul(x, WEIGHT), 0.5)), "float32"),
        (make_unrolled_loop(lambda x: ops.matmul(x, ops.dequantize(INT8_WEIGHT, 0.01))), "float32"),
    ],
)
def test_passes_do_not_duplicate_weight_per_iteration(mod, floats):
    for name, after in passes.steps(mod, (), Arithmetic(float_dtype=floats)):
        assert count_weight_copies(after) == 1, name


def test_quantizer_stores_shared_weight_once():
    mod = make_unrolled_loop(lambda x: ops.matmul(x, WEIGHT))
    _, params = relay_like.quantize(mod, None, [make_feeds(mod)])
    assert sum(value.dtype == np.int8 for value in params.values()) == 1


def test_constant_folding_releases_intermediate_values():
    references, live_counts = [], []

    def fold_and_track(call, site):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(result := fold_call(call)))
        return result

    weight = WEIGHT
    for _ in range(8):
        weight = ops.negative(weight)
    rewrite_graph(Module.of([], weight), fold_and_track)
    assert max(live_counts) <= 2


def test_onnx_loop_body_constants_are_imported_once():
    literals = ", ".join(map(str, WEIGHT.value.flat))
    model = parse_model(
        f"""(float[1, 40] x) => (float[1, 40] y) <int64 n = {{3}}, bool yes = {{1}}> {{
            y = Loop<body = step (int64 i, bool go, float[1, 40] h) => (bool on, float[1, 40] z) {{
                on = Identity(go)
                a = Constant<value = float[40, 40] {{{literals}}}>()
                p = MatMul(h, a)
                z = If<
                    then_branch = taken () => (float[1, 40] t) <float[40, 40] b = {{{literals}}}> {{
                        t = MatMul(p, b)
                    }},
                    else_branch = other () => (float[1, 40] e) {{ e = Relu(p) }}
                >(go)
            }}>(n, yes, x)
        }}"""
    )
    mod, params = relay_like.from_onnx(model)
    assert (count_weight_copies(mod), list(params)) == (1, ["b"])
    assert_matches_onnxruntime(model, {"x": make_random_array(1, WIDTH)})

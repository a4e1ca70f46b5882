import io
import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Module, builder, ops, var
from tests.support.relay_like.graph_helpers import (
    assert_close,
    check_graph,
    make_values,
    make_weight,
    plan_program,
)

NETWORK = """
<ir_version: 9, opset_import: ["": 18]>
net (float[1, 3, 12, 12] x) => (float[1, 5] y, float[1, 16, 6, 6] features) {
    c = Conv<pads = [1, 1, 1, 1]>(x, stem)
    n = BatchNormalization(c, scale, shift, shift, scale)
    r = Relu(n)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    d = Conv<pads = [1, 1, 1, 1], group = 8>(p, depthwise)
    e = Conv(d, pointwise)
    s = Add(e, p)
    features = Concat<axis = 1>(s, p)
    f = Flatten(features)
    g = Gemm<transB = 1>(f, head)
    y = Softmax(g)
}
"""


def make_network():
    model = onnx.parser.parse_model(NETWORK)
    shapes = {"stem": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "pointwise": (8, 8, 1, 1)}
    arrays = {name: make_weight(*shape).value for name, shape in shapes.items()}
    arrays |= {
        "head": make_weight(5, 576).value,
        "shift": make_values((8,)),
        "scale": make_values((8,)) ** 2 + 1,
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    return model


def serialize_library(library):
    file = io.BytesIO()
    library.write(file)
    return file.getvalue()


@pytest.mark.parametrize("disabled", [(), relay_like.passes.OPTIONAL_PASSES])
def test_network_matches_onnxruntime(disabled):
    model, feeds = make_network(), {"x": make_values((1, 3, 12, 12))}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    mod, params = relay_like.from_onnx(model)
    reports = []
    library = relay_like.build(
        mod, params, disabled_passes=disabled, progress=lambda *report: reports.append(report)
    )
    assert_close(library.load().run(feeds), expected)
    assert_close(relay_like.evaluate(mod, params, feeds), expected)
    assert {step for step, done, total in reports if done == total} == {
        "optimise",
        "compile",
        "pack",
    }
    assert {"sources", "algorithm", "knobs", "flops"} <= set(library.entries[0].calls[0].info)


@pytest.mark.parametrize("board", ["neoverse-n1", "cortex-a53"], indirect=True)
def test_network_matches_onnxruntime_on_board(board):
    model, feeds = make_network(), {"x": make_values((1, 3, 12, 12))}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    library = relay_like.build(*relay_like.from_onnx(model), target=board.target)
    assert_close(board.run(library, feeds, threads=2), expected)


def test_default_thread_count_equals_runtime_default(monkeypatch):
    x = var("x", (4,))
    library = relay_like.build(Module.of([x], ops.relu(x)))
    assert builder.Options.of().threads == library.load().threads
    monkeypatch.setattr("loopwright_runtime.cpu.apply_cpu_quota", lambda *_: 3)
    assert builder.Options.of().threads == 3


def test_equal_kernels_and_shared_weights_are_deduplicated():
    x = var("x", (8, 64))
    w, sizes = make_weight(64, 64), []
    for depth in (1, 5):
        y = x
        for _ in range(depth):
            y = ops.tanh(ops.matmul(y, w))
        library = relay_like.build(Module.of([x], y))
        assert (len(library.objects), len(library.entries[0].calls)) == (1, depth)
        sizes.append(len(library.weights))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    "layer",
    [
        lambda y, w: ops.conv(y, ops.reshape(w[0], (40, 40, 1))),
        lambda y, w: ops.multiply(ops.matmul(y, ops.transpose(w[0], (1, 0))), 0.5),
        lambda y, w: ops.attention(*(ops.matmul(y, operand) for operand in w)),
    ],
    ids=["transposed", "scaled", "merged"],
)
def test_rewritten_shared_weight_is_stored_once(layer):
    x = y = var("x", (1, 40, 40))
    w = [make_weight(40, 40, seed=seed) for seed in range(3)]
    for _ in range(4):
        y = ops.tanh(layer(y, w))
    kernels = check_graph([x], y).kernels
    assert (
        len(
            {
                location.buffer
                for k in kernels
                for location in k.inputs
                if location.buffer.space == "weights"
            }
        )
        == 1
    )


@pytest.mark.parametrize("position", range(4))
def test_weights_differing_in_one_element_are_not_merged(position):
    x, first = var("x", (4096,)), make_values((4096,))
    second = first.copy()
    second[position] += 1
    check_graph([x], [ops.add(x, relay_like.const(operand)) for operand in (first, second)])


def test_anchor_masked_by_constant_false_compiles():
    x, false_mask = var("x", (1, 16, 9, 9)), relay_like.const(False)
    pads = [(1, 1)] * 2
    anchors = [
        ops.conv(x, make_weight(16, 16, 3, 3), pads=pads),
        ops.conv(x, make_weight(16, 1, 3, 3), pads=pads, groups=16),
        ops.pool("max", x, (3, 3), pads=pads),
        ops.matmul(x, make_weight(9, 9)),
    ]
    outputs = [ops.where(false_mask, y, x) for y in anchors]
    mod = Module.of([x], [*outputs, ops.attention(x, x, x, false_mask, zero_masked_rows=True)])
    feeds = {"x": make_values(x.shape)}
    expected = [*[feeds["x"]] * len(anchors), 0 * feeds["x"]]
    assert_close(relay_like.build(mod).load().run(feeds), expected)


def test_fused_layers_with_padding_only_window_return_zeros(monkeypatch):
    monkeypatch.setattr("schedules.should_fuse_layers", lambda *_: True)
    x = var("x", (1, 16, 9, 9))
    y = ops.conv(x, make_weight(16, 16, 3, 3))
    y = ops.pool("add", y, (1, 3), strides=(20, 1), pads=[(2, 0), (1, 1)])
    (actual,) = relay_like.build(Module.of([x], y)).load().run({"x": make_values(x.shape)})
    assert actual.shape == y.shape
    assert not actual.any()


def test_deep_graph_does_not_exceed_recursion_limit():
    x = y = var("x", (2, 4))
    w = make_weight(4, 4)
    for _ in range(1200):
        y = ops.transpose(ops.relu(ops.matmul(ops.transpose(y, (0, 1)), w)), (0, 1))
    mod = Module.of([x], y)
    assert len(plan_program(mod).kernels) == 1200
    assert str(mod).count("\n") > 2400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": "llvm"}, "target after the weights"),
        ({"params": {"w": make_values((2,))}}, "does not take"),
        ({"params": {"x": make_values((3,))}}, r"must be float32 of shape \(2,\)"),
        ({"disabled_passes": ["winograf"]}, "did you mean 'winograd'"),
        ({"threads": 0}, "threads"),
        ({"samples": []}, "empty"),
        ({"samples": {"x": make_values((2,))}}, "list of input dicts"),
        ({"samples": [{"y": make_values((2,))}]}, "inputs are"),
    ],
)
def test_invalid_arguments_raise_user_error(arguments, message):
    x = var("x", (2,))
    with pytest.raises(UserError, match=message):
        relay_like.build(Module.of([x], ops.relu(x)), **arguments)


def test_library_bytes_are_equal_across_processes(tmp_path, monkeypatch):
    """The script has no main guard, and builds with workers inside a daemonic, forked child."""
    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    onnx.save(make_network(), tmp_path / "m.onnx")
    (tmp_path / "script.py").write_text(
        "import multiprocessing, relay_like\n"
        "relay_like.builder.MIN_KERNELS_PER_PROCESS = 1\n"
        "def build_model():\n"
        "    relay_like.build(*relay_like.from_onnx('m.onnx'), threads=2).export_library('m.so')\n"
        "child = multiprocessing.get_context('fork').Process(target=build_model, daemon=True)\n"
        "child.start()\n"
        "child.join()\n"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, check=True)
    library = builder.build(*relay_like.from_onnx(make_network()), threads=2)
    assert (tmp_path / "m.so").read_bytes() == serialize_library(library)


def test_manual_examples_run():
    text = (Path(__file__).parents[2] / "docs" / "graphs.md").read_text()
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, scope)
    assert_close(scope["outputs"], scope["expected"])
    assert all(f"`{name}`" in text for name in relay_like.passes.OPTIONAL_PASSES)


def test_build_succeeds_after_main_thread_exits(tmp_path):
    onnx.save(make_network(), tmp_path / "m.onnx")
    script = (
        "import threading, relay_like\n"
        "imported, build = relay_like.from_onnx('m.onnx'), relay_like.build\n"
        "def build_model():\n"
        "    threading.main_thread().join()\n"
        "    build(*imported, threads=2).export_library('m.so')\n"
        "threading.Thread(target=build_model).start()\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    library = builder.build(*relay_like.from_onnx(make_network()), threads=2)
    assert (tmp_path / "m.so").read_bytes() == serialize_library(library)

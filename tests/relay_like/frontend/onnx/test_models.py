"""ONNX model import: files, inputs, outputs, functions, control flow and error messages."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import relay_like
from loopwright_runtime import UserError
from relay_like import from_onnx, ops
from tests.support.relay_like.onnx_models import (
    assert_matches_onnxruntime,
    evaluate_model,
    make_random_array,
    make_single_node_model,
    parse_model,
)
from tests.support.tolerance import assert_close

X = make_random_array(2, 3)
SYMBOLIC = "(float[batch, length] a, float[batch, ?] b) => (float[] y) { y = Concat<axis=1>(a, b) }"
DETECTOR = """(float[2, 3] x) => (int64[2, ?] indices) {
    scores = Sigmoid(x)
    indices = local.Detect(scores)
}"""


def get_import_error(model, **options):
    with pytest.raises(UserError) as caught:
        from_onnx(model, **options)
    return str(caught.value)


def test_onnx_and_torch_are_imported_lazily():
    code = "import sys, relay_like; assert not {'onnx', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[4])


def test_only_onnx_frontend_imports_onnx():
    root = Path(relay_like.__file__).parents[1]
    packages = ("relay_like", "tir", "schedules", "autotune", "loopwright", "loopwright_runtime")
    importing_packages = {
        path.parent.relative_to(root).as_posix()
        for package in packages
        for path in (root / package).rglob("*.py")
        if any(
            line.split()[:2] in (["import", "onnx"], ["from", "onnx"])
            for line in path.read_text().splitlines()
        )
    }
    assert importing_packages == {"relay_like/frontend/onnx"}


def test_initializers_become_params_with_same_names():
    model, _ = make_single_node_model("MatMul", X, make_random_array(3, 4))
    mod, params = from_onnx(model)
    assert [param.name for param in mod.main.params] == ["x", "c0"]
    assert_close([params["c0"]], [make_random_array(3, 4)])
    assert mod.main.outputs[0].sources == ("y0",)


@pytest.mark.parametrize("content", [b"", b"not a model\n", b"PK\x03\x04" + bytes(40)])
def test_non_onnx_file_is_rejected(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    assert "is not an ONNX model" in get_import_error(tmp_path / "m.onnx")


def test_missing_file_directory_and_wrong_type_are_rejected(tmp_path):
    assert "No such file" in get_import_error(tmp_path / "m.onnx")
    assert "directory" in get_import_error(tmp_path)
    assert "takes a path or an onnx.ModelProto" in get_import_error(object())


def test_file_truncated_at_any_byte_is_rejected(tmp_path):
    serialized = make_single_node_model("MatMul", X, make_random_array(3, 4))[0].SerializeToString()
    for length in range(len(serialized)):
        (tmp_path / "m.onnx").write_bytes(serialized[:length])
        assert "truncated" in get_import_error(tmp_path / "m.onnx")


@settings(max_examples=200)
@given(st.data())
def test_corrupt_file_imports_or_raises_user_error(tmp_path_factory, data):
    model, _ = make_single_node_model(
        "Conv",
        make_random_array(1, 1, 3, 3),
        make_random_array(1, 1, 2, 2),
        pads=[0, 1, 0, 1],
        group=1,
    )
    corrupted = bytearray(model.SerializeToString())
    corrupted[data.draw(st.integers(0, len(corrupted) - 1))] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "corrupt.onnx"
    path.write_bytes(corrupted)
    try:
        relay_like.verify(from_onnx(path)[0])
    except UserError as error:
        assert str(error)


def test_external_data_loads_and_invalid_data_file_is_reported(tmp_path):
    model, feeds = make_single_node_model("MatMul", X, make_random_array(3, 400))
    path = tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data")
    assert_close(evaluate_model(path, feeds), [X @ make_random_array(3, 400)])
    assert "pass the model's path" in get_import_error(onnx.load(path, load_external_data=False))
    (tmp_path / "m.data").write_bytes(bytes(100))
    assert "complete data file" in get_import_error(path)
    (tmp_path / "m.data").unlink()
    assert "m.data" in get_import_error(path)


def test_external_data_in_parent_directory_is_rejected(tmp_path):
    model, _ = make_single_node_model("MatMul", X, make_random_array(3, 400))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    assert "cannot read tensor 'c0'" in get_import_error(tmp_path / "inner/m.onnx")


def test_sparse_and_int4_initializers_are_imported():
    model, feeds = make_single_node_model("Add", X, X)
    del model.graph.initializer[:]
    parts = numpy_helper.from_array(np.float32([5]), "c0"), numpy_helper.from_array(np.array([4]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, X.shape))
    assert_close(evaluate_model(model, feeds), [X + np.float32([[0, 0, 0], [0, 5, 0]])])
    model = parse_model("(float s) => (float[3] y) { y = DequantizeLinear(w, s) }", opset=21)
    model.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.INT4, [3], [-8, 0, 7]))
    assert_close(evaluate_model(model, {"s": np.float32(2)}), [np.float32([-16, 0, 14])])


def test_unbound_dimension_error_lists_dimensions_and_options():
    message = get_import_error(parse_model(SYMBOLIC))
    for part in ("'a': 'batch' (axis 0), 'length' (axis 1)", "'b': 'batch' (axis 0), axis 1"):
        assert part in message
    assert all(option in message for option in ("--shape", "--dim", "shape=", "dims="))


@pytest.mark.parametrize(
    "options",
    [
        {"shape": {"a": (2, 3), "b": [2, np.int64(4)]}},
        {"shape": {"b": (2, 4)}, "dims": {"length": 3}},
    ],
)
def test_dimensions_bind_by_input_and_by_name(options):
    assert from_onnx(parse_model(SYMBOLIC), **options)[0].main.outputs[0].shape == (2, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": {"a": (-1, 3)}}, "axis 0 of input 'a' is -1"),
        ({"shape": {"a": (1.5, 3)}}, "non-negative integer"),
        ({"shape": {"a": "2x3"}}, "expected a tuple"),
        ({"shape": {"a": (2,)}}, "conflicts with [2]"),
        ({"shape": {"aa": (2, 3)}}, "did you mean 'a'"),
        ({"shape": (2, 3)}, "must be a dict"),
        ({"dims": {"batch": -1}}, "dimension 'batch' is -1"),
        ({"dims": {"bach": 1}}, "did you mean 'batch'"),
        ({"dims": {"batch": 1}, "shape": {"a": (2, 3)}}, "conflicts with [2, 3]"),
        ({"shape": {"a": (2, 3), "b": (3, 3)}}, "node 'y' (Concat)"),
        ({"outputs": ["z"]}, "no tensor 'z'"),
    ],
)
def test_invalid_import_options_are_rejected(options, message):
    assert message in get_import_error(parse_model(SYMBOLIC), **options)


def test_one_error_lists_all_unsupported_operators():
    graph = """(float[2] x, bool c) => (float[2] y) {
        [first] a = local.Frobnicate(x)
        b = local.Frobnicate(a)
        d = local.Wrapper(b)
        y = If(c) <
            then_branch = t () => (float[2] r) { [inner] r = local.Select(d) },
            else_branch = e () => (float[2] r) { r = Identity(d) }>
    }"""
    wrapper = '<domain: "local", opset_import: ["": 20]> Wrapper (p) => (q) { q = ImageDecoder(p) }'
    message = get_import_error(parse_model(graph, functions=wrapper))
    assert "local::Frobnicate: 2 nodes, such as 'first'" in message
    assert "local::Select: 1 node, such as 'inner'" in message
    assert "ImageDecoder" in message


def test_outputs_option_removes_unsupported_nodes():
    assert "Detect" in get_import_error(parse_model(DETECTOR))
    assert_close(
        evaluate_model(parse_model(DETECTOR), {"x": X}, outputs=["scores"]), [1 / (1 + np.exp(-X))]
    )


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[4] x, int64 a) => (float[] y) { y = CumSum(x, a) }", "axis is known only"),
        ("(float8e5m2[2] x) => (float[2] y) { y = Cast<to=1>(x) }", "float8_e5m2 tensors"),
        ("(float[2] x) => (string[2] y) { y = Cast<to=8>(x) }", "string tensors"),
        ("(float[2] x) => (float[2] y) { y = Add(x, undefined) }", "'undefined'"),
        ("(float[2] x) => (float[2] y) { y = Relu(z) z = Relu(y) }", "is undefined"),
        (
            "(float[2] x) => (float[2] y) { y = Relu(x) y = Abs(x) }",
            "'y' has more than one producer",
        ),
        ("(float[2] x) => (float[2] y) { y = DepthToSpace<blocksize=2>(x) }", "are incompatible"),
        ("(float[2] x) => (float y) <int64 i = {2}> { y = Gather(x, i) }", "out of range"),
    ],
)
def test_invalid_and_unsupported_graphs_are_rejected(graph, message):
    assert message in get_import_error(parse_model(graph))


def test_out_of_range_index_raises_at_run_time():
    model = parse_model("(float[2, 3] x, int64 i) => (float[3] y) { y = Gather(x, i) }")
    with pytest.raises(UserError, match="out of range"):
        evaluate_model(model, {"x": X, "i": np.int64(2)})


def test_deep_unsorted_graph_imports_without_recursion_error():
    body = " ".join(f"v{k + 1} = Neg(v{k})" for k in reversed(range(2001)))
    assert_close(
        evaluate_model(parse_model(f"(float[2, 3] v0) => (float[] v2001) {{ {body} }}"), {"v0": X}),
        [-X],
    )


def test_local_functions_take_attributes_and_defaults():
    graph = "(float[2, 3] x) => (float[] y, float[] z) { y = local.F<a=0.5>(x) z = local.F(x) }"
    functions = """
        <domain: "local", opset_import: ["local": 1]> F <a: float = 0.25> (p) => (q) {
            q = local.G<b: float = @a>(p)
        }
        <domain: "local", opset_import: ["": 18]> G <b> (p) => (q) {
            q = LeakyRelu<alpha: float = @b>(p)
        }"""
    expected = [np.maximum(X, X * slope) for slope in (0.5, 0.25)]
    assert_close(evaluate_model(parse_model(graph, functions=functions), {"x": X}), expected)


def test_recursive_function_is_rejected():
    function = '<domain: "local", opset_import: ["local": 1]> F (p) => (q) { q = local.F(p) }'
    graph = "(float[2] x) => (float[2] y) { y = local.F(x) }"
    assert "64 nested" in get_import_error(parse_model(graph, functions=function))


def test_if_with_static_condition_skips_untaken_branch():
    graph = """(float[n, 3] x) => (float[] y) <int64 six = {6}> {
        size = Size(x)
        fits = Equal(size, six)
        doubled = Add(x, x)
        y = If(fits) <
            then_branch = t () => (float[] r) { r = Neg(doubled) },
            else_branch = e () => (float[] r) { r = local.Unknown(x) }>
    }"""
    assert_close(evaluate_model(parse_model(graph), {"x": X}, dims={"n": 2}), [-2 * X])
    assert "local::Unknown" in get_import_error(parse_model(graph), dims={"n": 3})


WHILE = """(float[2, 3] x) => (float[2, 3] y, float[?, 2, 3] all)
    <int64 limit = {9223372036854775807}, int64 last = {LAST}, bool yes = {1}> {
    y, all = Loop(limit, yes, x) <body = b (int64 i, bool c, float[2, 3] v) =>
        (bool go, float[2, 3] next, float[2, 3] seen) {
            go = Less(i, last)
            next = Add(v, x)
            seen = Identity(v)
        }>
}"""


def test_loop_terminates_when_condition_is_false():
    assert_matches_onnxruntime(parse_model(WHILE.replace("LAST", "3")), {"x": X})


def test_sequence_operators_match_onnxruntime():
    graph = """(float[2, 3] x) => (float[?, ?] y, int64 n) <int64 at = {-2}> {
        parts = SplitToSequence<axis=1, keepdims=0>(x)
        middle = SequenceAt(parts, at)
        more = SequenceInsert(parts, middle)
        fewer = SequenceErase(more, at)
        mapped = SequenceMap<body = b (float[2] v) => (float[2] w) { w = Neg(v) }>(fewer)
        y = ConcatFromSequence<axis=0, new_axis=1>(mapped)
        n = SequenceLength(more)
    }"""
    assert_matches_onnxruntime(parse_model(graph), {"x": X})


@pytest.mark.parametrize("key", ["local::Scale", "Scale"])
def test_custom_node_calls_registered_converter(key):
    model = parse_model(
        "(float[2, 3] x) => (float[] y, float[] z) { y, z = local.Scale<by=2.0>(x) }"
    )
    custom = {key: lambda x, by: (ops.multiply(x, by), ops.divide(x, by))}
    assert_close(evaluate_model(model, {"x": X}, custom_ops=custom), [X * 2, X / 2])
    assert "['by'] as keywords" in get_import_error(model, custom_ops={key: lambda x: x})
    assert "must return" in get_import_error(model, custom_ops={key: lambda x, by: 3})
    assert "returns 1 outputs, but the node declares 2" in get_import_error(
        model, custom_ops={key: lambda x, by: x}
    )


def test_constant_loop_state_is_folded_each_iteration():
    model = parse_model(
        """(float[100] x) => (float[100] y, float[100] total) <int64 n = {30}, int64[1] s = {100}> {
            start = ConstantOfShape<value = float[1] {0.5}>(s)
            y, total = Loop<body = step (int64 i, bool go, float[100] h, float[100] a)
                => (bool on, float[100] next_h, float[100] next_a) {
                on = Identity(go)
                next_a = Cos(a)
                factor = Gather(next_a, i)
                next_h = Add(h, factor)
            }>(n, , x, start)
        }"""
    )
    mod, _ = relay_like.from_onnx(model)
    assert isinstance(mod.main.outputs[1], relay_like.Constant)
    assert_matches_onnxruntime(model, {"x": make_random_array(100)})

"""The commands, for a target with an accelerator."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

MODEL = """<ir_version: 10, opset_import: ["": 13]>
network (float[1, 16, 8, 8] x) => (float[1, 32, 4, 4] y) {
    [first] a = Conv<pads = [1, 1, 1, 1]>(x, filters)
    [relu] b = Relu(a)
    [pool] c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    [depthwise] y = Conv<group = 32>(c, scales)
}"""
TARGET = "--target", "llvm -accelerator=vta"
GEMM_STEP_COUNT = 8 * 8 * 9 * 2


@pytest.fixture
def working_directory(tmp_path):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(MODEL)
    for name, shape in {"filters": (32, 16, 3, 3), "scales": (32, 1, 1, 1)}.items():
        values = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=rng.standard_normal((1, 16, 8, 8), np.float32))
    return tmp_path


def test_quantized_library_reports_placement_and_counters(run_cli):
    result = run_cli("quantize m.onnx --samples in.npz -o m.so", *TARGET)
    lines = [" ".join(line.split()[1:]) for line in result.out.splitlines()]
    assert "vta first, relu int8 products, with scales that shifts apply" in lines
    assert "cpu pool no offloaded layer can include pool" in lines
    assert any(line.startswith("cpu depthwise its channels would fill") for line in lines)

    counters = json.loads(run_cli("run m.so --json --dump-streams runs").out)["counters"]
    assert counters["gemm_counter"] == GEMM_STEP_COUNT
    assert json.loads(Path("runs/run000.json").read_text())["counters"] == counters
    assert f"{counters['cycle_count']:,}" in run_cli("run m.so").out
    assert "is not that of any board" in run_cli("bench m.so --runs 1").err

    report = json.loads(run_cli("profile m.so --runs 1 --json --html p.html").out)
    (layer,) = report["accelerator"]["layers"]
    assert layer["counters"] == counters and layer["sources"] == ["first", "relu"]
    assert layer["gemm_utilization"] == GEMM_STEP_COUNT / counters["cycle_count"]
    assert report["kernels"][layer["number"]]["seconds"] == 0
    page = Path("p.html").read_text()
    assert all(f">{module}</text>" in page for module in ("load", "compute", "store"))
    assert f"{layer['gemm_utilization']:.1%}" in run_cli("profile m.so --runs 1").out


@pytest.mark.parametrize("command", ["compile", "explain"])
def test_samples_quantize_a_float_model_for_the_accelerator(run_cli, command):
    line = f"{command} m.onnx" + " -o m.so" * (command == "compile")
    failure = run_cli(line, *TARGET)
    assert failure.code and "no layer can run on the accelerator" in failure.err
    assert "--samples" in failure.err
    assert "matrix unit" in run_cli(f"{line} --samples in.npz", *TARGET).out
    placement = json.loads(run_cli(f"{line} --samples in.npz --json", *TARGET).out)["placement"]
    assert [x["sources"] for x in placement if x["device"] == "vta"] == [["first", "relu"]]


def test_explain_and_compare_cover_offloaded_kernels(run_cli):
    text = run_cli("explain m.onnx --samples in.npz --kernel first --after partition", *TARGET).out
    assert all(x in text for x in ("offloaded(", "s.set_scope(", "load_inp(", "FINISH"))
    assert run_cli("compare m.onnx --samples in.npz --inputs in.npz", *TARGET).code == 0

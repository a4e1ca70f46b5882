"""`run --top` applies a softmax only if the selected output holds logits."""

import json

import numpy as np
import onnx
import pytest

from loopwright.io.labels import find_top_classes

SCORES = np.float32([[0.2, 0.9, 0.4]])
SOFTMAX = np.exp(SCORES[0], dtype=np.float64) / np.exp(SCORES[0], dtype=np.float64).sum()
SIGMOID = 1 / (1 + np.exp(-SCORES[0], dtype=np.float64))


@pytest.fixture
def working_directory(tmp_path):
    np.save(tmp_path / "x.npy", SCORES)
    return tmp_path


@pytest.mark.parametrize(
    ("nodes", "output_names", "expected"),
    [
        ("logits = Abs(x) p = Softmax(logits)", ["logits", "p"], SOFTMAX),
        ("logits = Abs(x) p = Softmax(logits)", ["p", "logits"], SOFTMAX),
        ("logits = Abs(x) p = Sigmoid(logits)", ["logits", "p"], SOFTMAX),
        ("logits = Abs(x) p = Sigmoid(logits)", ["p", "logits"], SIGMOID),
        ("p = Sigmoid(x) q = Neg(p)", ["p", "q"], SIGMOID),
    ],
)
def test_top_uses_activation_of_selected_output(run_cli, nodes, output_names, expected):
    outputs = ", ".join(f"float[1, 3] {name}" for name in output_names)
    header = f'<ir_version: 10, opset_import: ["": 13]> m (float[1, 3] x) => ({outputs})'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {nodes} }}"), "m.onnx")
    top = json.loads(run_cli("run m.onnx --inputs x.npy --top 3 --json").out)["top"]
    assert top["output"] == output_names[0]
    actual = {entry["class"]: entry["probability"] for entry in top["rows"][0]}
    assert actual == pytest.approx(dict(enumerate(expected)), rel=1e-5)


def test_top_detects_sigmoid_in_description_without_outputs_key():
    kernels = [{"operators": ["abs"], "reads": []}, {"operators": ["sigmoid"], "reads": [0]}]
    ((best,),) = find_top_classes({"y": SCORES}, 1, None, kernels)["rows"]
    assert best["probability"] == pytest.approx(0.9)

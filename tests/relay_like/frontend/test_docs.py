"""The manual's pages on importing are current, and their examples run."""

import re
import runpy

import onnx
import torch

import relay_like
from tests.support.board import ROOT
from tests.support.relay_like.onnx_models import parse_model


class Relu(torch.nn.Module):
    def forward(self, x):
        return x.relu()


def test_generated_operator_list_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/generate_operators.py"))
    assert script["OUTPUT_PATH"].read_text() == script["generate_page"](), (
        "run scripts/generate_operators.py"
    )


def test_importing_page_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        parse_model("(float[n, 3, h, w] input) => (float[] y) { y = Relu(input) }"), "model.onnx"
    )
    onnx.save(
        parse_model("(float[2] x) => (float[] y) { y = my.domain.Scale<by=2.0>(x) }"), "custom.onnx"
    )
    module, x = Relu().eval(), torch.ones(4, 5)
    torch.export.save(torch.export.export(module, (x,)), "model.pt2")
    dynamic_shapes = [[torch.export.Dim.AUTO] * 2]
    torch.export.save(
        torch.export.export(module, (x,), None, dynamic_shapes=dynamic_shapes), "dynamic.pt2"
    )
    scope = {"relay_like": relay_like, "torch": torch, "Dim": relay_like.Dim}
    scope, shapes = scope | {"module": module, "x": x}, []
    for example in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/importing.md").read_text(), re.S
    ):
        exec(example, scope)
        shapes.append(scope["mod"].main.outputs[0].shape)
    assert list(map(str, shapes)) == ["(1, 3, 224, 224)", "(2,)", "(4, 5)", "(x_dim0, x_dim1)"]

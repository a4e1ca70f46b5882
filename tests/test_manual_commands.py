"""The manual's command lines are valid, and the introductory ones run."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

from loopwright import cli, options
from tests.support.board import ROOT
from tests.support.manual import PAGES

MODEL = """<ir_version: 10, opset_import: ["": 13]>
classifier (float[1, 3, 224, 224] input) => (float[1, 4] y) {
    a = MaxPool<kernel_shape = [2, 2], strides = [56, 56]>(input)
    b = Conv(a, filters)
    c = ReduceMean<axes = [2, 3], keepdims = 0>(b)
    d = MatMul(c, weights)
    y = Softmax(d)
}"""
SEQUENCE_MODEL = """<ir_version: 10, opset_import: ["": 13]>
doubled (int64[batch_size, sequence_length] ids) => (int64[] y) { y = Add(ids, ids) }"""


def extract_commands(page):
    text = page.read_text().replace("\\\n", " ")
    lines = re.findall(rf"^ *loopwright ((?:{'|'.join(cli.COMMANDS)})(?: .*)?)$", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def assert_command_succeeds(arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(arguments)
    assert exit_info.value.code == 0, arguments


@pytest.mark.parametrize("page", [x for x in PAGES if extract_commands(x)], ids=lambda x: x.name)
def test_documented_commands_parse(page, monkeypatch):
    # Parse the arguments without running the command.
    monkeypatch.setattr(options, "_call_with_groups", lambda command, values: None)
    for arguments in extract_commands(page):
        assert_command_succeeds(arguments)


@pytest.mark.parametrize("page", ["README.md", "docs/cli.md"])
def test_introductory_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(MODEL)
    for name, shape in {"filters": (8, 3, 1, 1), "weights": (8, 4)}.items():
        values = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    for name in ("model.onnx", "resnet.onnx"):
        onnx.save(model, name)
    onnx.save(onnx.parser.parse_model(SEQUENCE_MODEL), "minilm.onnx")
    np.savez("in.npz", input=rng.standard_normal((1, 3, 224, 224), np.float32))
    Path("photos").mkdir()
    for name in ("cat.jpg", "photos/cat.jpg"):
        Image.radial_gradient("L").save(name)
    Path("imagenet.txt").write_text("cat\ndog\nfox\nowl\n")
    for arguments in extract_commands(ROOT / page):
        if not {"demo", "smollm.so"} & set(arguments):  # These have tests of their own.
            assert_command_succeeds(
                [*arguments, "--seconds=1"] if "--seconds" in arguments else arguments
            )
    assert np.load("out.npz")["y"].sum() == pytest.approx(1)

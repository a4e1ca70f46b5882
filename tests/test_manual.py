"""The manual's Python examples run, its links and paths resolve, and its listings are current."""

import re
import runpy
from functools import partial

import numpy as np
import onnx
import pytest
import torch

import autotune.tuner
import loopwright_runtime
import relay_like
import tir
from tests.support.autotune.fakes import InlineExecutor
from tests.support.autotune.lab import Lab
from tests.support.board import ROOT
from tests.support.manual import PAGES, extract_examples

TESTED_ELSEWHERE = ("graphs.md", "importing.md", "schedules.md", "vta.md")
MODEL = """<ir_version: 10, opset_import: ["": 13]>
doubled (float[1, 3, 224, 224] input) => (float[] y) { y = Add(input, input) }"""
X = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """Create a directory with the files that the examples read."""
    example_directory, model = tmp_path_factory.mktemp("manual"), onnx.parser.parse_model(MODEL)
    onnx.save(model, example_directory / "model.onnx")
    onnx.save(model, example_directory / "float.onnx")
    relay_like.build(*relay_like.from_onnx(model)).export_library(example_directory / "m.so")
    (example_directory / "m.jsonl").touch()
    return example_directory


@pytest.mark.parametrize(
    "page",
    [x for x in PAGES if extract_examples(x) and x.name not in TESTED_ELSEWHERE],
    ids=lambda x: x.name,
)
def test_python_examples_run(page, example_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(example_directory)
    # Two configurations exercise each call, where the full search takes minutes.
    list_configurations = autotune.tuner._list_configurations
    monkeypatch.setattr(
        autotune.tuner,
        "_list_configurations",
        lambda *arguments: list_configurations(*arguments)[:2],
    )
    monkeypatch.setattr(autotune, "tune", partial(autotune.tune, executor=InlineExecutor()))
    mod, params = relay_like.from_onnx("model.onnx")
    scope = {
        module.__name__: module for module in (autotune, loopwright_runtime, relay_like, tir, torch)
    }
    scope |= {"mod": mod, "params": params, "x": X, "samples": [{"input": X}]}
    if page.name == "pytorch.md":
        scope |= {"model": torch.nn.ReLU(), "x": torch.from_numpy(X)}
    with Lab(tmp_path) as lab:
        for example in extract_examples(page):
            if "lab:9190" in example:
                lab.start_tracker()
                lab.start_board(key="altra")
            exec(example.replace("lab:9190", lab.address), scope)
    if scope["mod"].main.params[0].name == "input" and "outputs" in scope:
        np.testing.assert_array_equal(scope["outputs"][0], X + X)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x.name != "CHANGELOG.md"], ids=lambda x: x.name
)
def test_source_paths_exist(page):
    directories = "|".join(path.name for path in ROOT.iterdir() if path.name.isidentifier())
    paths = re.findall(rf"`((?:{directories})/[\w/.]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_walkthrough_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/generate_walkthrough.py"))
    assert script["OUTPUT_PATH"].read_text() == script["generate_page"](), (
        "run `python scripts/generate_walkthrough.py`, then check the prose of docs/walkthrough.md"
    )

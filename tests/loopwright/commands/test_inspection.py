"""`explain`, `compare` and `profile --html`, on a small residual network."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import schedules
from relay_like import const, passes
from relay_like.backend.compilation import linking
from relay_like.ir.expr import Constant, Module, list_nodes, substitute_nodes

MARKUP_NAME = "</style><script>alert(1)</script>\"' onload=x &lt; \x1b[2J"


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("inspection"), np.random.default_rng(0)
    shapes = {"w1": (8, 3, 1, 1), "w2": (8, 8, 3, 3), "w3": (8, 5)}
    weights = [
        numpy_helper.from_array(random.standard_normal(s, "f"), n) for n, s in shapes.items()
    ]
    layers = [
        helper.make_node("Conv", ["x", "w1"], ["a"], "stem"),
        helper.make_node("Relu", ["a"], ["b"], MARKUP_NAME),
        helper.make_node("Conv", ["b", "w2"], ["c"], "middle", pads=[1] * 4),
        helper.make_node("Add", ["c", "b"], ["d"], "skip"),
        helper.make_node("ReduceMean", ["d"], ["e"], "pool", axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["e", "w3"], ["y"], "head"),
    ]
    x, y = (helper.make_tensor_value_info(n, 1, s) for n, s in [("x", (1, 3, 5, 5)), ("y", (1, 5))])
    graph = helper.make_graph(layers, "model", [x], [y], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), directory / "m.onnx"
    )
    (directory / "empty.jsonl").touch()
    return directory


def test_explain_report_matches_compiled_kernels(run_cli, tmp_path):
    report = json.loads(run_cli("explain m.onnx --json").out)
    built = json.loads(run_cli("compile m.onnx --json -o", tmp_path / "m.so").out)["kernels"]
    for explained, kernel in zip(report["kernels"], built, strict=True):
        assert all(explained[key] == value for key, value in kernel.items() if key != "symbol")
    stem, middle, *_ = report["kernels"]
    assert (middle["sources"], middle["reads"]) == (["middle", "skip"], [0])
    assert "epilogue" in middle["fusion"] and stem["tuning"] == "default: no tuning log"
    assert any(
        "also reads the result" in x["reason"]
        for x in report["refused_fusions"]
        if MARKUP_NAME in x["sources"]
    )
    blocks = [block for kernel in report["kernels"] for block in kernel["blocks"]]
    assert max(x["offset"] + x["size"] for x in blocks) == report["arena_bytes"]
    for a, b in combinations(sorted(blocks, key=lambda x: x["offset"]), 2):
        assert (
            a["offset"] + a["size"] <= b["offset"]
            or a["last"] < b["first"]
            or b["last"] < a["first"]
        )


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        (
            "",
            [
                "channels_last",
                "fusions refused",
                "also reads the result",
                "an arena of",
                "\\x1b[2J",
            ],
        ),
        ("--log empty.jsonl", ["default: the log has no record"]),
        ("--disable fuse", ["fusion is disabled"]),
        ("--after import --after channels_last", ["after import", "transpose("]),
        ("--after simplify:2 --after last", ["after simplify:2", "after eliminate_common:3"]),
        ("--kernel middle --target=llvm~-mcpu=neoverse-n1", [".vectorize(", "for ", "fmla"]),
        ("--program", ["the kernel program", "input %in0: float32[", "from middle"]),
        ("--memory", ["from kernel", "middle, skip"]),
    ],
)
def test_explain_prints_requested_sections(run_cli, options, texts):
    result = run_cli(
        "explain m.onnx", *(argument.replace("~", " ") for argument in options.split())
    )
    assert result.code == 0
    assert [text for text in texts if text not in result.out] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain m.onnx --after nothing", "channels_last"),
        ("explain m.onnx --kernel 99", "4 kernels"),
        ("compare m.onnx --tolerance nan", "--tolerance"),
        ("profile m.onnx --html m.onnx", "another file"),
    ],
)
def test_invalid_option_reports_error(run_cli, line, message):
    result = run_cli(line)
    assert (result.code, result.out) == (2, "") and message in result.err


def test_compare_accepts_correct_build(run_cli):
    result = run_cli("compare m.onnx")
    assert result.code == 0 and "no kernel differs" in result.out


def test_compare_reports_only_faulty_kernel(run_cli, monkeypatch):
    def make_faulty_schedule(workload, *rest, original=schedules.make_schedule):
        if getattr(workload, "pads", None) == ((1, 1), (1, 1)):
            workload = replace(workload, pads=((1, 1), (2, 0)))
        return original(workload, *rest)

    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    monkeypatch.setattr(schedules, "make_schedule", make_faulty_schedule)
    result = run_cli("compare m.onnx")
    assert result.code == 1 and result.out.count("DIFFERS") == 1
    assert "kernel 1 is the first that differs, from middle, skip" in result.out


def test_compare_reports_faulty_pass(run_cli, monkeypatch):
    def fold_scales(mod):
        (weight,) = (
            x for x in list_nodes(mod.main.outputs) if isinstance(x, Constant) and x.size == 576
        )
        outputs = substitute_nodes(mod.main.outputs, {weight: const(weight.value * 2)})
        return Module.of(mod.main.params, outputs, mod.main.output_names)

    patched_passes = [
        (name, fold_scales if name == "fold_scales" else run) for name, run in passes.PASSES
    ]
    monkeypatch.setattr(passes, "PASSES", patched_passes)
    result = run_cli("compare m.onnx --json")
    fault = json.loads(result.out)["fault"]
    assert result.code == 1
    assert (fault["kind"], fault["name"], fault["sources"]) == ("pass", "fold_scales", ["middle"])


def test_compare_reports_overlapping_arena_blocks(run_cli, monkeypatch):
    def plan_overlapping_memory(kernels, choices, original=linking.plan_variant_memory):
        plan = original(kernels, choices)
        return replace(plan, blocks={x: replace(b, offset=0) for x, b in plan.blocks.items()})

    monkeypatch.setattr(linking, "plan_variant_memory", plan_overlapping_memory)
    result = run_cli("compare m.onnx")
    assert result.code == 1 and "share the arena" in result.out


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def test_profile_page_is_self_contained_and_escapes_names(run_cli, tmp_path):
    library = tmp_path / "<img src=x>.so"
    assert run_cli("compile m.onnx -o", library).code == 0
    assert run_cli("profile --runs 3 --html", tmp_path / "p.html", library).code == 0
    page = ParsedPage((tmp_path / "p.html").read_text())
    assert (page.tags.count("svg"), page.tags.count("tr"), page.tags.count("path")) == (3, 5, 3)
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "onload"} & {name for name, _ in page.attributes}
    ids = {f"#{value}" for name, value in page.attributes if name == "id"}
    assert {value for name, value in page.attributes if name == "href"} == ids
    assert f"stem, {MARKUP_NAME}".replace("\x1b", "\\x1b") in page.texts

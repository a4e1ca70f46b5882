"""Test the accelerator example with the published weights, which the first run downloads."""

import runpy
import sys
from pathlib import Path

import skimage.data
import timm
from PIL import Image

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "classify_on_vta.py")
# TVM's published counts, for the 19 convolutions after the first.
TVM_GEMM_STEPS, TVM_TRAFFIC_BYTES = 6623232, 26820944
FIRST_AND_LAST_LAYER_STEPS = 112 * 112 * 10 * 4 + 32 * 125


def test_cat_has_the_float_top_class_with_less_traffic_than_tvm(tmp_path, monkeypatch, capsys):
    cat = Image.fromarray(skimage.data.chelsea())
    cat.save(tmp_path / "cat.png")
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / "cat.png")])
    runpy.run_path(EXAMPLE, run_name="__main__")
    label_text, counter_text = capsys.readouterr().out.split("\nsimulated counters\n")
    labels = [line.partition("%  ")[2] for line in label_text.splitlines()]
    pairs = (line.replace(",", "").split() for line in counter_text.splitlines())
    counters = {name: int(value) for value, name in pairs}

    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    top_class = int(network(preprocess(cat)[None]).argmax())
    assert len(labels) == 5 and "cat" in labels[0]
    assert labels[0] == timm.data.ImageNetInfo().index_to_description(top_class)
    assert 1 <= (counters["gemm_counter"] - FIRST_AND_LAST_LAYER_STEPS) / TVM_GEMM_STEPS <= 1.01
    assert counters["gemm_counter"] >= 0.8 * counters["cycle_count"]
    # This includes the first convolution and the classifier, which TVM leaves on the CPU.
    assert sum(x for name, x in counters.items() if "nbytes" in name) < 0.76 * TVM_TRAFFIC_BYTES

"""Test the example on a small Faster R-CNN with pseudo-random weights."""

import json
import runpy
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
import torchvision
from PIL import Image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "detect_objects.py")


class Backbone(torch.nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, self.out_channels, 8, 8)

    def forward(self, x):
        features = self.convolution(x)
        return OrderedDict({"0": features, "1": features[:, :, ::2, ::2]})


def make_detector(*_, **__):
    torch.manual_seed(0)
    detector = FasterRCNN(
        Backbone(),
        min_size=96,
        rpn_anchor_generator=AnchorGenerator(((16,), (64,)), ((1.0,), (1.0,))),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=32),
        box_head=TwoMLPHead(72, 16),
        box_predictor=FastRCNNPredictor(16, 4),
        box_detections_per_img=10,
    )
    return detector.eval()


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(torchvision.models, "get_model", make_detector)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
    runpy.run_path(EXAMPLE, run_name="__main__")


@pytest.mark.filterwarnings("ignore")  # The exporter warns about tracing.
def test_drawn_boxes_match_pytorch(tmp_path, monkeypatch, capsys):
    photo = Image.fromarray(skimage.data.chelsea()).resize((128, 96))
    photo.save(tmp_path / "cat.png")
    run_example(monkeypatch, tmp_path / "cat.png", tmp_path / "boxes.png", "--min-score", 0)
    lines = [line.strip().split("  ") for line in capsys.readouterr().out.splitlines()]

    with torch.no_grad():
        (expected,) = make_detector()([torchvision.transforms.functional.to_tensor(photo)])
    assert len(lines) == 10
    boxes = np.array([json.loads(box) for _, _, box in lines])
    assert boxes == pytest.approx(expected["boxes"].numpy(), abs=0.51)
    scores = [float(score.removesuffix("%")) / 100 for score, _, _ in lines]
    assert scores == pytest.approx(expected["scores"].tolist(), abs=6e-4)
    left, top = map(int, expected["boxes"][0, :2])
    assert Image.open(tmp_path / "boxes.png").getpixel((left + 1, top + 1)) == (255, 0, 0)


def test_non_image_file_reports_error(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example(monkeypatch, EXAMPLE, tmp_path / "boxes.png")
    assert "cannot read the photograph" in capsys.readouterr().err

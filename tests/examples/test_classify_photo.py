"""Test the example with the published weights, which the first run downloads."""

import runpy
import sys
from pathlib import Path

import pytest
import skimage.data
import timm
from PIL import ExifTags, Image

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "classify_photo.py")


def run_example(monkeypatch, path):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(path)])
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_rotated_photo_labels_match_pytorch(tmp_path, monkeypatch, capsys):
    cat, exif = Image.fromarray(skimage.data.chelsea()), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    cat.rotate(90, expand=True).convert("RGBA").save(tmp_path / "cat.png", exif=exif)
    run_example(monkeypatch, tmp_path / "cat.png")
    lines = [line.split("%  ") for line in capsys.readouterr().out.splitlines()]

    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    percentages, indices = (100 * network(preprocess(cat)[None]).softmax(1)[0]).topk(3)
    get_label = timm.data.ImageNetInfo().index_to_description
    assert [label for _, label in lines] == [get_label(index) for index in indices.tolist()]
    assert [float(percentage) for percentage, _ in lines] == pytest.approx(
        percentages.tolist(), abs=0.06
    )
    assert all("cat" in label for _, label in lines[:2])


def test_non_image_file_reports_error(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example(monkeypatch, EXAMPLE)
    assert "cannot read the photograph" in capsys.readouterr().err

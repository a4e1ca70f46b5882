"""The commands on models and libraries with ranges of sizes."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from loopwright.io.images import ImagePreprocessor
from loopwright.io.inputs import InputFiles
from loopwright.options.shapes import SizeRange, parse_shape
from loopwright_runtime import Dimension, TensorSpec, UserError
from tests.support.relay_like.graph_helpers import make_values

MODEL = """<ir_version: 9, opset_import: ["": 17]>
g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) s = MatMul(h, w) y = Sigmoid(s) }"""
WEIGHT = make_values((64, 64)) / 8
RANGE = "--dim n=0..200:48 --threads 1"


@pytest.fixture
def working_directory(tmp_path):
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "samples").mkdir()
    for length in (0, 1, 5, 200):
        np.savez(tmp_path / f"samples/{length}.npz", x=make_values((length, 64)))
    np.savez(tmp_path / "long.npz", x=make_values((201, 64)))
    return tmp_path


def test_a_library_runs_at_the_given_or_typical_size(run_cli):
    result = run_cli(f"compile m.onnx -o m.so {RANGE} --samples samples")
    assert "2 kernels" in result.out and "'x': float32[n=0..200, 64]" in result.out
    assert json.loads(run_cli("run m.so --json").out)["outputs"][0]["shape"] == [48, 64]
    assert "median" in run_cli("bench m.so --runs 2").out
    run_cli("run m.so --inputs samples/5.npz --outputs y.npy")
    expected = 1 / (1 + np.exp(-make_values((5, 64)).astype("float64") @ WEIGHT @ WEIGHT))
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-5)
    top = json.loads(run_cli("run m.so --inputs samples/1.npz --top 1 --json").out)["top"]
    assert top["rows"][0][0]["probability"] == top["rows"][0][0]["score"]
    for source in ("m.so", f"m.onnx {RANGE}"):
        result = run_cli(f"run {source} --inputs long.npz")
        assert result.code == 2 and "0..200" in result.err and "201" in result.err


@pytest.mark.parametrize("length", [0, 1, 200])
def test_reports_describe_the_variant_that_runs_at_the_given_size(run_cli, length):
    options = f"m.onnx {RANGE} --inputs samples/{length}.npz --json"
    results = [run_cli(f"{name} {options}") for name in ("profile --runs 1", "explain", "compare")]
    assert [result.code for result in results] == [0, 0, 0]
    reports = [json.loads(result.out)["kernels"] for result in results]
    for kernels in reports:
        assert [(x["number"], x["shape"], x["flops"]) for x in kernels] == [
            (index, [length, 64], 2 * length * 64 * 64) for index in range(2)
        ]
        assert not length or [x["knobs"] for x in kernels] == [x["knobs"] for x in reports[0]]


def test_explain_shows_the_ranges(run_cli):
    assert "n is in 0..200, and shown at 48" in run_cli(f"explain m.onnx {RANGE}").out
    assert "%out0[(n)x64]" in run_cli(f"explain m.onnx {RANGE} --program --kernel 0").out


def test_quantize_takes_samples_of_different_shapes(run_cli):
    result = run_cli("quantize m.onnx --shape x=0..200x64 --samples samples -o m.so")
    assert "2 of 2 layers are int8" in result.out
    report = json.loads(run_cli("run m.so --inputs samples/5.npz --json").out)
    assert report["outputs"][0]["shape"] == [5, 64]


@pytest.mark.parametrize("text", ["1..8:2x3", "(1..8:2, 3)", " 1 .. 8 : 2 x 3", "1..8:2 3"])
def test_ranges_are_parsed_in_every_form_of_shape(text):
    assert parse_shape(text) == (SizeRange(1, 8, 2), 3)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--dim n=1-8", "batch=1..8"),
        ("--dim n=1:8", "batch=1..8"),
        ("--dim n=1,8", "batch=1..8"),
        ("--dim n=1...8", "MIN..MAX"),
        ("--dim n=1\N{HORIZONTAL ELLIPSIS}8", "MIN..MAX"),
        ("--dim n=1..", "MIN..MAX"),
        ("--dim n=..8", "MIN..MAX"),
        ("--dim n=-1..8", "MIN..MAX"),
        ("--dim n=1..8:", "MIN..MAX:TYPICAL"),
        ("--dim n=8..1", "the minimum 8 exceeds the maximum 1"),
        ("--dim n=0..0", "the maximum must be from 1"),
        ("--dim n=1..9999999999", "the maximum must be from 1"),
        ("--dim n=1..8:9", "the typical size 9 is outside 1..8"),
        ("--dim n=1..8 --dim n=1..9", "two values"),
        ("--shape x=1..x64", "MIN..MAX"),
        ("--shape x=1-8x64", "input=1..8x3x224x224"),
    ],
)
def test_malformed_range_is_an_error(run_cli, option, message):
    result = run_cli(f"compile m.onnx -o m.so {option}")
    assert result.code == 2 and message in result.err


HEIGHT, WIDTH = Dimension("h", 8, 40, 16), Dimension("w", 8, 40, 16)


@pytest.mark.parametrize(
    ("extents", "image_shape", "expected_shape"),
    [
        ((HEIGHT, WIDTH), (9, 33), (9, 33)),
        ((HEIGHT, WIDTH), (40, 80), (20, 40)),
        ((HEIGHT, WIDTH), (4, 6), (8, 12)),
        ((HEIGHT, WIDTH), (4, 400), (8, 40)),
        ((HEIGHT, HEIGHT), (9, 33), (9, 9)),
        ((10, WIDTH), (20, 50), (10, 25)),
        ((Dimension("8 * h", 8, 40, 16), WIDTH), (18, 33), (16, 33)),
    ],
)
def test_images_are_resized_only_to_fit_the_ranges(tmp_path, extents, image_shape, expected_shape):
    pixels = np.random.default_rng(0).integers(256, size=(*image_shape, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    spec = TensorSpec("x", (Dimension("n", 1, 3, 2), *extents, 3), "uint8")

    def read_images(count):
        files = InputFiles.from_paths([str(path)] * count, ImagePreprocessor())
        return files.make_feeds([spec])["x"]

    assert [read_images(n).shape for n in (1, 3)] == [(n, *expected_shape, 3) for n in (1, 3)]
    if image_shape == expected_shape:
        np.testing.assert_array_equal(read_images(1)[0], pixels)
    with pytest.raises(UserError, match="cannot hold 4 images"):
        read_images(4)

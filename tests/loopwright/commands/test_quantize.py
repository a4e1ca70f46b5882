"""`loopwright quantize`, and images as samples."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import loopwright_runtime
from loopwright.io.images import ImagePreprocessor
from loopwright.io.inputs import read_samples
from loopwright_runtime import TensorSpec, UserError
from tests.support.relay_like.onnx_models import (
    make_random_array,
    make_single_node_model,
    run_onnxruntime,
)

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
SPEC = TensorSpec("x", (1, 3, 6, 8), "float32")


@pytest.fixture
def working_directory(tmp_path):
    onnx.save(
        make_single_node_model(
            "Conv", make_random_array(*SPEC.shape), make_random_array(4, 3, 1, 1)
        )[0],
        tmp_path / "m.onnx",
    )
    (tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "photos/a.PNG")
    (tmp_path / "cut.png").write_bytes((tmp_path / "photos/a.PNG").read_bytes()[:60])
    np.savez(tmp_path / "in.npz", x=make_random_array(*SPEC.shape))
    return tmp_path


def test_quantize_writes_library_and_reports_layer_errors(run_cli):
    line = "quantize m.onnx --samples photos -o m.so --quantize-first --mean 0.5 --std 0.25"
    result = run_cli(line)
    assert result.code == 0 and "1 of 1 layers are int8" in result.out
    assert "(pixel / 255 - 0.5) / 0.25" in result.err
    feeds = {"x": np.float32(PIXELS.transpose(2, 0, 1)[None] / 255 - 0.5) * 4}
    (actual,) = loopwright_runtime.load("m.so").run(feeds)
    (expected,) = run_onnxruntime(onnx.load("m.onnx"), feeds)
    (layer,) = json.loads(run_cli(f"{line} --json").out)["layers"]
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert 0 < error < 0.02 and layer["error"] == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "add --samples"),
        ("--samples cut.png", "cannot read the image"),
        ("--samples photos --mean 1,2", "one for each"),
        ("--samples photos --std x", "cannot parse --std"),
        ("--samples in.npz --bgr", "are for images"),
        ("--samples in.npz --keep-float fc", "no layer is named 'fc'"),
        ("--samples in.npz --precision int4", "unknown precision 'int4'"),
    ],
)
def test_invalid_option_reports_error_and_writes_no_library(run_cli, tmp_path, options, message):
    result = run_cli(f"quantize m.onnx -o m.so {options}")
    assert result.code == 2 and message in result.err
    assert not (tmp_path / "m.so").exists()


def test_samples_decode_exif_rotation_alpha_and_16_bit_images(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(PIXELS).convert("RGBA").save(tmp_path / "b.png")
    Image.fromarray(PIXELS[..., 0] * np.uint16(257)).save(tmp_path / "c.png")
    spec = TensorSpec("x", (3, 6, 8, 3), "uint8")
    (batch,) = (
        feeds["x"] for feeds in read_samples(str(tmp_path), [spec], ImagePreprocessor(bgr=True))
    )
    np.testing.assert_array_equal(batch, [PIXELS[..., ::-1]] * 2 + [PIXELS[..., [0, 0, 0]]])


def test_sample_images_are_never_repeated(tmp_path, capfd):
    def read_batches(batch_size):
        spec = TensorSpec("x", (batch_size, 6, 8, 3), "uint8")
        return [
            x["x"][:, 0, 0, 0].tolist()
            for x in read_samples(str(tmp_path), [spec], ImagePreprocessor())
        ]

    for level in range(5):
        Image.new("L", (8, 6), level).save(tmp_path / f"{level}.png")
    assert read_batches(2) == [[0, 1], [2, 3]]
    assert "the last 1 of 5 images were not used" in capfd.readouterr().err
    with pytest.raises(UserError, match="takes 6 images, but got 5"):
        read_batches(6)


@pytest.mark.parametrize("command", ["quantize -o m.so", "compile -o m.so", "run", "explain"])
def test_named_samples_set_symbolic_shapes(run_cli, command):
    model = onnx.load("m.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "m.onnx")
    np.savez("in.npz", x=make_random_array(5, 3, 6, 8))
    assert "unbound" in run_cli(f"{command} m.onnx --samples photos").err
    assert run_cli(f"{command} m.onnx --samples in.npz").code == 0
    assert "does not match" in run_cli(f"{command} m.onnx --samples in.npz --shape x=2x3x6x8").err


@pytest.mark.parametrize(("cpu", "warning_count"), [("haswell", 0), ("cortex-a53", 1)])
def test_dot_product_warning_depends_only_on_target(run_cli, caplog, cpu, warning_count):
    line = "quantize m.onnx --samples in.npz -o m.so --quantize-first --target"
    assert run_cli(line, f"llvm -mcpu={cpu}").code == 0
    warnings = [message for message in caplog.messages if "dot-product" in message]
    assert len(warnings) == warning_count and all(cpu in message for message in warnings)

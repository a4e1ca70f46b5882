"""External data behind symbolic links, and locations outside the model's directory."""

import os

import onnx
import pytest

import relay_like
from loopwright_runtime import UserError
from tests.support.relay_like.onnx_models import (
    evaluate_model,
    make_random_array,
    make_single_node_model,
)
from tests.support.tolerance import assert_close

X, WEIGHTS = make_random_array(2, 3), make_random_array(3, 400)


@pytest.fixture
def model_path(tmp_path):
    directory = tmp_path / "hub/models--owner--name/snapshots/revision/onnx"
    directory.mkdir(parents=True)
    model, _ = make_single_node_model("MatMul", X, WEIGHTS)
    onnx.save(model, directory / "m.onnx", save_as_external_data=True, location="m.data")
    return directory / "m.onnx"


def replace_with_symlink(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


@pytest.mark.parametrize("shared_names", [(), ("m.data",), ("m.onnx",), ("m.onnx", "m.data")])
def test_model_loads_from_hugging_face_cache(tmp_path, model_path, shared_names):
    for name, digest in {"m.onnx": "aa01", "m.data": "bb02"}.items():
        blob = tmp_path / "hub/models--owner--name/blobs" / digest
        replace_with_symlink(model_path.with_name(name), blob)
        if name in shared_names:
            replace_with_symlink(blob, tmp_path / "hub/blobs" / digest[:2] / digest)
    assert_close(evaluate_model(model_path, {"x": X}), [X @ WEIGHTS])


def test_symlinked_model_and_data_in_same_directory_load(tmp_path, model_path):
    for name in ("m.onnx", "m.data"):
        replace_with_symlink(model_path.with_name(name), tmp_path / "store" / name)
    assert_close(evaluate_model(model_path, {"x": X}), [X @ WEIGHTS])


def test_symlink_to_unrelated_directory_is_rejected(tmp_path, model_path):
    replace_with_symlink(model_path.with_name("m.data"), tmp_path / "private/m.data")
    with pytest.raises(UserError, match=r"symbolic link to .*private"):
        relay_like.from_onnx(model_path)


@pytest.mark.parametrize(
    "location", ["../onnx/m.data", "a/../../onnx/m.data", "{directory}/m.data"]
)
def test_absolute_or_parent_data_location_is_rejected(model_path, location):
    model = onnx.load(model_path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(directory=model_path.parent)
    model_path.write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match="is outside the model's directory"):
        relay_like.from_onnx(model_path)

"""Weights in a privately mapped file are not hashed again until they may have changed."""

import os

import numpy as np
import pytest
import torch

from loopwright.torch_backend import weights


@pytest.fixture
def path(tmp_path):
    np.ones(3 << 16, "float32").tofile(tmp_path / "weights")
    return tmp_path / "weights"


def test_write_to_mapped_weight_is_detected_without_hashing(path, monkeypatch):
    array = np.memmap(path, "float32", "c").reshape(3, -1)
    tensors = [torch.from_numpy(array[0]), torch.from_numpy(array[2])]
    snapshot = weights.Snapshot(tensors)
    with monkeypatch.context() as patch:
        patch.delattr(weights, "_hash_memory")
        array[1, 0] = 2
        assert snapshot.is_current(tensors)
        array[2, -1] = 2
        assert not snapshot.is_current(tensors)
    snapshot = weights.Snapshot(tensors)
    assert snapshot.is_current(tensors)
    array[2, -1] = 3
    assert not snapshot.is_current(tensors)


def test_write_to_mapped_file_is_detected(path):
    tensors = [torch.from_numpy(np.memmap(path, "float32", "c"))]
    snapshot, change_time = weights.Snapshot(tensors), path.stat().st_ctime_ns
    with path.open("r+b") as file:
        while path.stat().st_ctime_ns == change_time:  # The file system's clock is coarse.
            os.pwrite(file.fileno(), bytes(4), 0)
    assert not snapshot.is_current(tensors)

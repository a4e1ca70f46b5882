"""torch.compile must use the current weights, however they were written."""

import copy
import ctypes
import gc
import io
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from loopwright.torch_backend import native, weights
from tests.support.loopwright.torch_helpers import compile_model, get_counts
from tests.support.loopwright.torch_helpers import reset_compiler as reset_compiler

pytestmark = pytest.mark.filterwarnings("error::loopwright.FallbackWarning")


@pytest.fixture
def hashed_sizes(monkeypatch):
    """Record the byte count of each memory range that is hashed."""
    sizes, hash_memory = [], weights._hash_memory

    def record_hash(address, byte_count):
        sizes.append(byte_count)
        return hash_memory(address, byte_count)

    monkeypatch.setattr(weights, "_hash_memory", record_hash)
    return sizes


def map_weight(model, path):
    array = np.memmap(path, np.float32, "w+", shape=(2, 3))
    model.weight.data = torch.from_file(str(path), shared=True, size=6).view(2, 3)
    return array


ALIASES = {
    "dlpack_of_view": lambda model, path: np.from_dlpack(model.weight.detach()),
    "dlpack_of_parameter": lambda model, path: np.from_dlpack(model.weight.requires_grad_(False)),
    "dlpack_tensor": lambda model, path: torch.from_dlpack(model.weight.detach()),
    "numpy": lambda model, path: model.weight.detach().numpy(),
    "data": lambda model, path: model.weight.data,
    "shared": lambda model, path: np.from_dlpack(model.share_memory().weight.detach()),
    "mapped_file": map_weight,
}


@pytest.mark.parametrize("kind", ALIASES)
@pytest.mark.parametrize("is_aliased_first", [True, False])
def test_write_through_alias_is_detected(kind, is_aliased_first, tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    compiled = compile_model(model)
    if not is_aliased_first:
        compiled(x)
    alias = ALIASES[kind](model, tmp_path / "weight")
    compiled(x)
    compiled(x)
    alias += 1
    del alias
    assert_close(compiled(x), model(x))


def test_write_through_new_data_pointer_is_detected():
    weight = torch.ones(4)
    snapshot = weights.Snapshot([weight])
    ctypes.memset(weight.data_ptr(), 0, weight.nbytes)
    assert not snapshot.is_current([weight])


def test_unchanged_weights_are_not_hashed(hashed_sizes):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval(), torch.randn(4, 3)
    compiled = compile_model(model)

    def count_hashed_bytes():
        compiled(x)
        hashed_sizes.clear()
        compiled(x)
        compiled(x)
        return sum(hashed_sizes) // 2

    compiled(x)
    assert count_hashed_bytes() == 0
    view = np.from_dlpack(model[0].weight.detach())
    assert count_hashed_bytes() == view.nbytes
    del view
    assert count_hashed_bytes() == 0
    assert get_counts()[0] == 1


def test_inference_weight_is_tracked_in_single_threaded_process(hashed_sizes, monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", lambda: {threading.get_ident(): None})
    with torch.inference_mode():
        weight = nn.Parameter(torch.zeros(4))
        snapshot = weights.Snapshot([weight])
        assert snapshot.is_current([weight])
        assert hashed_sizes == [16]
        weight.add_(1)
        assert not snapshot.is_current([weight])


@pytest.mark.parametrize("target", ["parameter", "data", "inference"])
def test_write_concurrent_with_snapshot_is_detected(target):
    """The operator takes its pointer, waits for the snapshot, and only then writes."""
    has_pointer, has_snapshot = threading.Event(), threading.Event()

    def read_element(value):
        has_pointer.set()
        assert has_snapshot.wait(60)
        return value + 1

    with torch.inference_mode(target == "inference"):
        weight = nn.Parameter(torch.zeros(1), requires_grad=False)

    def write_weight():
        with torch.inference_mode(target == "inference"):
            destination = weight.data if target == "data" else weight
            destination.apply_(read_element)
            if target == "parameter":  # as a dispatched operator does when it returns
                torch.autograd.graph.increment_version(destination)

    writer = threading.Thread(target=write_weight)
    writer.start()
    assert has_pointer.wait(60)
    overlapping = weights.Snapshot([weight])
    has_snapshot.set()
    writer.join()
    assert not overlapping.is_current([weight])
    assert weights.Snapshot([weight]).digests != overlapping.digests


def test_reverted_write_during_build_is_detected(monkeypatch):
    model, x = nn.Linear(3, 2, bias=False), torch.randn(4, 3)
    compiled = compile_model(model)

    def copy_negated_weight(tensor):
        result = weights.copy_weight(tensor.neg_())
        tensor.neg_()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(native, "copy_weight", copy_negated_weight)
        compiled(x)
    assert_close(compiled(x), model(x))


@pytest.mark.parametrize("cause", ["freezing", "static_address"])
def test_weights_that_are_graph_attributes_are_checked(cause):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    if cause == "static_address":
        torch._dynamo.mark_static_address(model.weight, guard=True)
    compiled = compile_model(model)
    with torch._inductor.config.patch(freezing=cause == "freezing"):
        compiled(x)
        model.load_state_dict(nn.Linear(3, 2).state_dict())
        assert_close(compiled(x), model(x))
        assert_close(compiled(x), model(x))
        assert get_counts() == (2, 1, 0)
        model.weight.data = torch.randn(3, 2).T
        assert_close(compiled(x), model(x))


def test_tensors_can_be_swapped(request):
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    torch.__future__.set_swap_module_params_on_conversion(True)
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    compiled = compile_model(model)
    for assign in (False, True):
        compiled(x)
        compiled(x)
        model.load_state_dict(nn.Linear(3, 2).state_dict(), assign=assign)
        assert_close(compiled(x), model(x))
    model.double()
    assert_close(compiled(x.double()), model(x.double()))


def test_compiled_module_supports_copy_save_and_dtype_conversion():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    compiled, file = compile_model(model), io.BytesIO()
    compiled(x)
    torch.save(compiled, file)
    file.seek(0)
    for duplicate in (copy.deepcopy(compiled), torch.load(file, weights_only=False)):
        duplicate.bias.add_(1)
        assert_close(duplicate(x), model(x) + 1)
    assert_close(compiled.half()(x.half()), model(x.half()), atol=2e-3, rtol=2e-3)
    assert_close(compiled.to(torch.float32)(x), model(x))


def test_tracked_weight_can_be_resized_in_place():
    first, second = torch.ones(2), torch.ones(2)
    snapshot = weights.Snapshot([first, second])
    assert first.resize_(1000).fill_(2).sum() == 2000
    second.untyped_storage().resize_(4000)
    assert second.add_(1).tolist() == [2, 2]
    assert not snapshot.is_current([first, second])


def test_library_is_freed_with_any_of_its_weights(monkeypatch):
    libraries, build = [], native.NativeProgram._build_model

    def record_build(self, tensors):
        built = build(self, tensors)
        libraries.append(weakref.ref(built.model))
        return built

    monkeypatch.setattr(native.NativeProgram, "_build_model", record_build)
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    compiled = compile_model(model)
    for _ in range(3):
        model.bias = nn.Parameter(torch.randn(2))
        compiled(x)
    gc.collect()
    assert [library() is not None for library in libraries] == [False, False, True]

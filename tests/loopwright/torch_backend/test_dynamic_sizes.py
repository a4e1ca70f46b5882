"""torch.compile with symbolic sizes: few libraries, and eager's results for every shape."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from loopwright.torch_backend import ranges, results
from tests.support.loopwright.torch_helpers import compile_model, expect_fallback, get_counts
from tests.support.loopwright.torch_helpers import reset_compiler as reset_compiler
from tir.linker.library import Library

pytestmark = pytest.mark.filterwarnings("error::loopwright.FallbackWarning")


def compile_dynamic(function):
    return torch.compile(function, backend="loopwright", dynamic=True)


def get_aliasing(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [
        ([storage is tensor.untyped_storage() for storage in storages], tensor.storage_offset())
        for tensor in tensors
    ]


def test_growing_sequence_needs_one_dynamic_library(monkeypatch):
    eager_runs, record = [], results.ResultLayouts.__init__
    monkeypatch.setattr(
        results.ResultLayouts, "__init__", lambda *args: eager_runs.append(record(*args))
    )

    def append_token(cache, token, mask):
        cache = torch.cat([cache, token], 1)
        return cache, (cache * mask).sum(1)

    compiled, tokens = compile_model(append_token), torch.randn(3, 60)
    for length in range(2, 60):
        cache = tokens[:, :length].clone()
        inputs = cache, tokens[:, : length + 1].clone()[:, -1:], torch.rand(3, length + 1)
        assert_close(compiled(*inputs), append_token(*inputs), check_stride=True)
    assert get_counts() == (2, 56, 0)
    assert len(eager_runs) == 2


def test_bound_doubles_beyond_the_memory_limit(monkeypatch):
    monkeypatch.setattr(ranges, "MAX_TENSOR_BYTES", 4 * 32 * 32)
    compiled = compile_dynamic(lambda x: torch.outer(x, x).sum(1))
    for size, build_count in [(3, 1), (32, 1), (33, 2), (64, 2), (65, 3)]:
        assert_close(compiled(x := torch.rand(size)), x * x.sum())
        assert get_counts()[0] == build_count


def test_declared_range_needs_one_library():
    compiled = compile_model(torch.sigmoid)
    for size in (3, 200, 77):
        x = torch.randn(size)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=200)
        assert_close(compiled(x), x.sigmoid())
    assert get_counts() == (1, 2, 0)


def test_int_arguments_and_results():
    def function(x, count):
        return x.sum(0) * count, torch.arange(count), x.shape[0] * count, x.shape[0] / 2

    compiled = compile_dynamic(function)
    for size, count in [(3, 5), (4, 9), (16, 2), (7, 7)]:
        x = torch.randn(size, 6)
        actual, expected = compiled(x, count), function(x, count)
        assert_close(actual, expected)
        assert list(map(type, actual)) == list(map(type, expected))
    assert get_counts() == (1, 3, 0)


def test_int_argument_outside_range_is_specialized():
    compiled, x = compile_dynamic(lambda x, offset: x + offset), torch.arange(3)
    for offset in (5, 1, 0, -4, 2**40, 6):
        assert_close(compiled(x, offset), x + offset)


def test_equal_sizes_are_untied_when_they_differ():
    compiled = compile_model(lambda x: x.sum(0))
    for shape in [(2, 2), (3, 3), (4, 4), (4, 5), (6, 3), (5, 5)]:
        x = torch.randn(shape)
        assert_close(compiled(x), x.sum(0))
    assert get_counts() == (3, 3, 0)


@pytest.mark.parametrize("operator", [torch.exp, torch.lgamma], ids=["whole", "split"])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
def test_strides_and_aliasing_equal_eager(operator, layout):
    warnings.filterwarnings("ignore", ".*lgamma")

    def function(x):
        y = operator(x + 1) * x.shape[0]
        return x[1:], x.contiguous(), y, y.T[1:], y.sum(0).expand(3, -1), y.flatten() + 1

    compiled = compile_dynamic(function)
    for shape in [(3, 5), (9, 4), (6, 7)]:
        x = torch.rand(shape)
        x = {"contiguous": x, "transposed": x.T, "sliced": x.repeat(1, 2)[1:, 2:]}[layout]
        actual, expected = compiled(x), function(x)
        assert_close(actual, expected, check_stride=True)
        assert get_aliasing([x, *actual]) == get_aliasing([x, *expected])
    assert get_counts()[0] == (1 if operator is torch.exp else 2)


def test_divisible_sizes_share_library():
    def function(x):
        return x.reshape(-1, 4).sum(1)

    compiled = compile_dynamic(function)
    for size in (8, 16, 12):
        assert_close(compiled(x := torch.randn(size)), function(x))
    assert get_counts() == (1, 2, 0)


def test_versions_share_weights_until_they_change(monkeypatch):
    sources, load = [], Library.load

    def record_load(library, *args, share_with=None):
        sources.append(share_with is not None)
        return load(library, *args, share_with=share_with)

    monkeypatch.setattr(Library, "load", record_load)
    model = nn.Linear(3, 2)
    compiled = compile_model(model)
    for size, factor in [(2, None), (3, None), (5000, None), (5001, 2), (5, None)]:
        if factor:
            model.weight.mul_(factor)
        assert_close(compiled(x := torch.randn(size, 3)), model(x))
    assert sources == [False, True, True, False]


def test_float_attributes_are_constants_until_they_change():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.LayerNorm(4)).eval()

    def function(x, factor):
        return model(x) * factor

    compiled = compile_dynamic(function)
    for size in (3, 6):
        assert_close(compiled(x := torch.randn(size, 4), 0.5), function(x, 0.5))
    assert get_counts() == (1, 1, 0)
    with expect_fallback("scalar|data-dependent"):
        for factor in (1.5, 2.5, 3.5):
            assert_close(compiled(x, factor), function(x, factor))
    assert get_counts()[0] == 2


def test_graph_that_needs_static_sizes_is_compiled_per_shape(caplog):
    def function(x):
        return nn.functional.interpolate(x, scale_factor=2, mode="bilinear")

    compiled = compile_dynamic(function)
    for size in (3, 5, 3):
        x = torch.randint(255, (1, 1, size, 4), dtype=torch.uint8)
        assert_close(compiled(x), function(x))
    assert get_counts() == (2, 1, 0)
    (reason,) = [record.message for record in caplog.records if "loopwright" in record.name]
    assert "uint8" in reason


def test_channel_count_that_never_changes_is_static():
    def function(x):
        return nn.functional.max_pool2d(x, 2)

    compiled = compile_dynamic(function)
    for size in (6, 8, 10, 7):
        assert_close(compiled(x := torch.randn(1, 3, size, 4)), function(x))
    assert get_counts() == (2, 2, 0)

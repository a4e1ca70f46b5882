"""The results of torch.compile must have eager's values, strides and aliasing, split or not."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.loopwright.torch_helpers import compile_model, expect_fallback, get_counts
from tests.support.loopwright.torch_helpers import reset_compiler as reset_compiler

pytestmark = pytest.mark.filterwarnings("ignore::loopwright.FallbackWarning")

# The second is an unsupported operator, around which the graph is split.
parametrize_partitioning = pytest.mark.parametrize(
    "operator", [torch.exp, torch.lgamma], ids=["whole", "split"]
)


def get_aliasing(tensors):
    return [
        [(a is b, a.untyped_storage() is b.untyped_storage()) for b in tensors] for a in tensors
    ]


@parametrize_partitioning
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
def test_strides_and_aliasing_equal_eager(operator, layout):
    def function(x):
        y = operator(x + 1) * 2
        z = y + 1
        z[0].mul_(2)
        views = (
            x[1],
            x.transpose(1, 2),
            x.detach(),
            y[:, 1:],
            z[0],
            z.mT,
            y.sum(0).expand(2, -1, -1, -1),
        )
        return *views, y, x.contiguous(), y.contiguous(), x.flatten(1), x.clone(), y.clone()

    def make_input():
        x = torch.rand(3, 3, 4, 4)[1:]
        if layout == "channels_last":
            return x.contiguous(memory_format=torch.channels_last)
        return x[..., ::2] if layout == "sliced" else x

    compiled = compile_model(function)
    for x in (make_input(), make_input()):
        actual, expected = compiled(x), function(x)
        assert_close(actual, expected, check_stride=True)
        assert get_aliasing([x, *actual]) == get_aliasing([x, *expected])
    actual[0].zero_()
    assert not x[1].any()
    assert get_counts()[0] == (1 if operator is torch.exp else 2)


@parametrize_partitioning
def test_in_place_write_updates_same_aliases_as_eager(operator):
    def function(x):
        copied, viewed = x + 1, x + 2
        copied.contiguous().add_(1)
        viewed.T.reshape(-1).add_(1)
        return operator(copied) + viewed, x.T.view(-1) + 1

    x = torch.rand(2, 3).T
    assert_close(compile_model(function)(x), function(x), check_stride=True)
    assert get_counts()[0] > 0


@parametrize_partitioning
@pytest.mark.parametrize("channels_last", ["input", "weight"])
def test_convolution_preserves_channels_last(operator, channels_last):
    conv, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 5, 5)
    if channels_last == "input":
        x = x.to(memory_format=torch.channels_last)
    else:
        conv.to(memory_format=torch.channels_last)

    def function(x):
        y = operator(conv(x).abs() + 1).relu()
        return y, nn.functional.adaptive_avg_pool2d(y, 1).flatten(1), y.flatten(1) * 2

    assert_close(compile_model(function)(x), function(x), check_stride=True)
    assert get_counts()[0] > 0


@parametrize_partitioning
def test_results_own_their_memory(operator):
    def function(x):
        return operator(x) + 1, (x + 2).T

    compiled, x = compile_model(function), torch.rand(2, 3)
    for result, expected in zip(compiled(x), function(x), strict=True):
        assert_close(pickle.loads(pickle.dumps(result)), expected)
        assert_close(copy.deepcopy(result), expected)
        assert_close(result.detach_().mul_(2), expected * 2)
        assert result.resize_(1000).fill_(1).sum() == 1000
        assert result.share_memory_().is_shared()
    assert_close(compiled(x), function(x))


def test_partitioned_graph_matches_eager_random_sequence():
    def function(x):
        return torch.rand(3) + x

    draws = []
    for run in (function, compile_model(function)):
        torch.manual_seed(1)
        draws.append([run(torch.ones(3)) for _ in range(2)])
    assert_close(*draws)


def test_data_dependent_results_are_not_cached():
    def select(x):
        return (x + 1)[x > 0]

    def summarize(x):
        return select(x).sum() * 2, (x > 0).sum().item()

    for function in (select, summarize):
        compiled = torch.compile(function, backend="loopwright", fullgraph=True)
        for x in (torch.tensor([1.0, -1, 2]), torch.tensor([-1.0, -1, 5])):
            assert_close(compiled(x), function(x))


@parametrize_partitioning
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x.detach()[0].zero_(),
        lambda x: x.data.mul_(2),
        torch.Tensor.t_,
    ],
    ids=["add", "view", "data", "transpose"],
)
def test_write_to_input_is_visible_to_caller(operator, write):
    def function(x):
        write(x)
        return operator(x + 1)

    x = torch.rand(2, 3)
    expected = x.clone()
    assert_close(compile_model(function)(x), function(expected))
    assert_close(x, expected, check_stride=True)


@pytest.mark.parametrize("function", [lambda a, b: a // b, lambda a, b: a % b], ids=["//", "%"])
def test_integer_division_by_zero_raises_as_in_eager(function):
    compiled, a = compile_model(function), torch.tensor([7, -7])
    valid, invalid = torch.tensor([2, 3]), torch.tensor([2, 0])
    for _ in range(2):  # before the graph is compiled, and after
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            compiled(a, invalid)
        assert_close(compiled(a, valid), function(a, valid))
    assert get_counts() == (1, 2, 2)
    with (
        expect_fallback("division by zero"),
        pytest.raises(RuntimeError, match="ZeroDivisionError"),
    ):
        compiled(a, 0)

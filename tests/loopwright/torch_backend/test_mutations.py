"""torch.compile of graphs that change their inputs and buffers in place."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import loopwright
from tests.support.loopwright.torch_helpers import compile_model, expect_fallback, get_counts
from tests.support.loopwright.torch_helpers import reset_compiler as reset_compiler

pytestmark = pytest.mark.filterwarnings("error::loopwright.FallbackWarning")


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("rows", torch.zeros(8, 3))
        self.register_buffer("length", torch.tensor(0))

    def forward(self, x):
        previous = self.rows.sum(0)
        self.rows.index_copy_(0, torch.arange(len(x)) + self.length, self.linear(x))
        self.length += len(x)
        return previous, self.rows.softmax(0), self.rows[1]


def test_buffers_are_updated_without_rebuilding():
    model = Cache().eval()
    eager, compiled, rows = copy.deepcopy(model), compile_model(model), model.rows
    for x in torch.randn(4, 2, 3):
        assert_close(results := compiled(x), eager(x))
        assert_close(model.state_dict(), eager.state_dict())
    assert model.rows is rows
    assert results[2].data_ptr() == rows[1].data_ptr()
    assert get_counts() == (1, 3, 0)
    with expect_fallback("index"), pytest.raises(IndexError):
        compiled(x)
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("operator", [torch.exp, torch.lgamma], ids=["whole", "split"])
def test_strided_inputs_of_dynamic_sizes_are_swapped(operator):
    warnings.filterwarnings("ignore", ".*lgamma")

    def swap(x, y):
        previous = x.clone()
        x.copy_(operator(y))
        y.copy_(previous)

    compiled = torch.compile(swap, backend="loopwright", dynamic=True)
    for row_count in (4, 7):
        actual = torch.rand(2, row_count, 5) + 1
        expected = actual.clone()
        compiled(actual[0, :, :3].T, actual[1, :, 2:].T)
        swap(expected[0, :, :3].T, expected[1, :, 2:].T)
        assert_close(actual, expected)
    assert all("lgamma" in reason for reason in loopwright.metrics().fallback_reasons)


def test_call_with_overlapping_inputs_runs_eagerly():
    compiled = compile_model(lambda x, y: x.add_(1) + y)
    memory = torch.zeros(6)
    assert compiled(memory[:3], memory[3:]).tolist() == [1, 1, 1]
    with expect_fallback("shares memory"):
        assert compiled(memory[:3], memory[1:4]).tolist() == [4, 4, 2]
        assert compiled(memory[1:4], memory[:3]).tolist() == [5, 6, 4]
    assert get_counts() == (1, 0, 2)


def test_mutation_keeps_its_gradient():
    x, total = torch.ones(3, requires_grad=True), torch.zeros(3)

    def accumulate(total, x):
        total.add_(x * 2)

    with torch.enable_grad(), expect_fallback("gradients"):
        compile_model(accumulate)(total, x)
        total.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_needs_at_most_four_builds(cache):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    eager = copy.deepcopy(model)
    model.forward = compile_model(model.forward)
    for prompt_length, count in [(3, 4), (5, 20), (40, 6)]:
        prompt = torch.randint(3, 64, (1, prompt_length))
        options = {"min_new_tokens": count, "max_new_tokens": count, "cache_implementation": cache}
        assert_close(model.generate(prompt, **options), eager.generate(prompt, **options))
    assert get_counts()[0] <= 4


def test_branch_is_compiled():
    def select_activation(x):
        return torch.cond(x.sum() > 0, lambda x: x.relu(), lambda x: x.exp(), (x * 2,))

    compiled, x = compile_model(select_activation), torch.tensor([3.0, -1.0])
    assert_close(compiled(x), (2 * x).relu())
    assert_close(compiled(-x), (-2 * x).exp())
    assert get_counts() == (1, 1, 0)

"""PyTorch modules that mutate their buffers, and PyTorch's control flow operators."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.utils._pytree import tree_leaves

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from tests.relay_like.frontend.pytorch.test_models import Function, get_import_error
from tests.support.tolerance import assert_close


def check_run(model, module, x):
    expected = [torch.as_tensor(y).detach().numpy() for y in tree_leaves(module(x))]
    assert_close(model.run({"x": x.numpy()}), expected)


class Cache(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("rows", torch.randn(2, 8, 3))
        self.register_buffer("length", torch.tensor(1), persistent=False)

    def forward(self, x):
        self.write(self.rows, self.length, x)
        self.length += x.shape[0]
        return self.rows.sum(0)


def write_by_index_copy(rows, start, x):
    rows.index_copy_(1, torch.arange(x.shape[0]) + start, torch.stack([x, -x]))


def write_through_views(rows, start, x):
    for index in range(2):
        rows[index][start + torch.arange(x.shape[0])] = x * index


def write_slice(rows, start, x):
    first = start.item()
    torch._check(first >= 0)
    torch._check(first + x.shape[0] <= 8)
    rows[1, first : first + x.shape[0]].copy_(x)


def write_row(rows, start, x):
    rows[:, start.view(1) - 8] = x.sum(0)


@pytest.mark.parametrize(
    "write", [write_by_index_copy, write_through_views, write_slice, write_row]
)
def test_slice_of_a_buffer_is_written_in_place(write):
    module = Cache(write).eval()
    initial = copy.deepcopy(dict(module.named_buffers()))
    imported = relay_like.from_pytorch(module, torch.ones(2, 3), dynamic_shapes=[{0: Dim(1, 4)}])
    torch.testing.assert_close(dict(module.named_buffers()), initial)
    assert "next_state0" not in relay_like.explain(*imported).format_program()
    model = relay_like.build(*imported).load(threads=1)
    for row_count in (4, 1, 2):
        check_run(model, module, torch.randn(row_count, 3))
    if write is not write_row:
        with pytest.raises(UserError):
            model.run({"x": np.ones((1, 3), "float32")})
    assert_close([model.get_state()["rows"]], [module.rows.numpy()])
    model.reset_state()
    assert_close(
        [model.get_state()[name] for name in initial], [x.numpy() for x in initial.values()]
    )


def test_streaming_lstm_with_assigned_buffers_equals_the_whole_sequence():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 5)
            self.register_buffer("x", torch.zeros(1, 5))  # It has the name of the input.
            self.register_buffer("cell", torch.zeros(1, 5))

        def forward(self, x):
            y, (self.x, self.cell) = self.lstm(x, (self.x, self.cell))
            return y

    module, x = Stream().eval().requires_grad_(False), torch.randn(20, 3)
    imported = relay_like.from_pytorch(module, x, dynamic_shapes=[{0: Dim(1, 20)}])
    model = relay_like.build(*imported).load(threads=1)
    assert {spec.name for spec in model.states} == {"x_", "cell"}
    chunks = [model.run({"x": chunk.numpy()})[0] for chunk in x.split([1, 12, 7])]
    assert_close([np.concatenate(chunks)], [module.lstm(x)[0].numpy()])


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        def compute_positive(x):
            return torch.cond(x.shape[0] > 3, lambda x: x[:2] + 1, lambda x: self.linear(x), (x,))

        selected = torch.cond(x.sum() > 0, compute_positive, lambda x: x.repeat(2, 1), (x,))
        count, grown = while_loop(
            lambda i, v: v.sum() + i < 60, lambda i, v: (i + 1, v.abs() * 2 + i), (0, x)
        )
        last, steps = scan(
            lambda h, row: (self.linear(h).tanh() + row, h * row), torch.ones(4), x, reverse=True
        )
        return selected.exp(), grown * count, last, steps


def test_control_flow_operators_match_eager():
    module = Program().eval().requires_grad_(False)
    imported = relay_like.from_pytorch(module, torch.ones(5, 4), dynamic_shapes=[{0: Dim(2, 9)}])
    model = relay_like.build(*imported).load(threads=1)
    with torch.compiler.set_stance("force_eager"):
        for row_count, mean in [(2, 2), (9, 2), (4, -2)]:
            check_run(model, module, torch.randn(row_count, 4) + mean)


def test_unsupported_operator_in_a_branch_is_listed():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.digamma(), lambda x: x + 1, (x,))

    assert "aten.digamma.default: 1 node" in get_import_error(Function(branch), (torch.ones(3),))

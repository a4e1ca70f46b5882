"""Binary search, embedding bags, diagonal writes and erfc, compiled and compared with eager."""

import numpy as np
import torch
from torch.nn import functional as F

import relay_like
from relay_like import Dim
from tests.support.tolerance import assert_close


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def run_compiled(function, samples, ranges=None):
    """Yield the compiled and the eager results of `function` for each of `samples`."""
    options = {"dynamic_shapes": [ranges]} if ranges else {}
    imported = relay_like.from_pytorch(Function(function).eval(), (samples[0],), **options)
    with relay_like.build(*imported).load() as model:
        for inputs in samples:
            feeds = {spec.name: x.numpy() for spec, x in zip(model.inputs, inputs, strict=True)}
            yield model.run(feeds), [y.numpy() for y in function(*inputs)]


def test_binary_search():
    def search(rows, values):
        ordered = rows.cumsum(1)
        sorter = torch.arange(rows.shape[1] - 1, -1, -1).expand(3, -1)
        return (
            torch.bucketize(values, ordered[0]),
            torch.bucketize(values, ordered[1].long(), right=True, out_int32=True),
            torch.bucketize(2.5, ordered[2]),
            torch.bucketize(values, ordered[0, :0]),
            torch.searchsorted(ordered, values),
            torch.searchsorted(ordered.flip(1), values, side="right", sorter=sorter),
        )

    torch.manual_seed(0)
    values = torch.tensor([-torch.inf, torch.nan, torch.inf, *np.arange(-1, 20, 0.5)]).float()
    samples = [[torch.randint(0, 3, (3, n)).float(), values.repeat(3, 1)] for n in (5, 1, 16, 17)]
    for actual, expected in run_compiled(search, samples, [{1: Dim(1, 17)}, None]):
        assert_close(actual, expected)


def test_embedding_bags():
    torch.manual_seed(0)
    table = torch.randn(6, 5)

    def embed(indices, offsets, weights):
        closed = torch.cat([offsets, torch.full((1,), indices.shape[0])])
        return (
            *(F.embedding_bag(indices, table, offsets, mode=x) for x in ("sum", "mean", "max")),
            *(
                F.embedding_bag(indices, table, offsets, mode=x, padding_idx=2)
                for x in ("mean", "max")
            ),
            F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(indices, table, closed, include_last_offset=True),
            F.embedding_bag(torch.stack([indices, 5 - indices]).int(), table),
        )

    samples = [
        [torch.arange(count) * 7 % 6, torch.tensor(offsets), torch.randn(count)]
        for count, offsets in ((9, [0, 2, 3, 3, 9]), (2, [0]), (30, [0, 0, 29]))
    ]
    count = Dim(2, 30)
    for actual, expected in run_compiled(embed, samples, [{0: count}, {0: Dim(1, 8)}, {0: count}]):
        assert_close(actual, expected)


def test_diagonal_writes():
    def write(x):
        results = [x.clone() for _ in range(4)]
        results[0].diagonal(0, 1, 2).add_(1)
        results[1].diagonal(2, 2, 0).mul_(3)
        results[2].diagonal(-1, -2, -1).zero_()
        results[3].diagonal(9).fill_(5)
        return *results, (x[0].T @ x[0]).fill_diagonal_(-1), x[1].clone().fill_diagonal_(7)

    torch.manual_seed(0)
    for actual, expected in run_compiled(write, [[torch.randn(4, 7, 3)]]):
        assert_close(actual, expected)

    def mask_scores(x):
        shifted = x @ x.T
        shifted.diagonal(1).sub_(2)
        return [shifted]

    samples = [[torch.randn(count, 3)] for count in (4, 2, 9)]
    for actual, expected in run_compiled(mask_scores, samples, [{0: Dim(2, 9)}]):
        assert_close(actual, expected)


def test_tails_have_a_small_relative_error():
    def compute(x, y):
        functions = torch.erfc, torch.special.erfcx, torch.exp2
        return [function(operand) for operand in (x, y) for function in functions]

    specials = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 1e30, -120, 1e-20])
    x, y = (torch.cat([torch.linspace(-n, n, 4001), specials]) for n in (9, 26))
    ((actual, _),) = run_compiled(compute, [[x, y.double()]])
    for result, expected in zip(actual, compute(x.double(), y.double()), strict=True):
        with np.errstate(over="ignore"):
            rounded = expected.numpy().astype(result.dtype)
        np.testing.assert_allclose(result, rounded, rtol=8 * np.finfo(result.dtype).eps)

"""Operators with data-dependent shapes, and `item()`, against eager PyTorch."""

import pytest
import torch
import torchvision

import relay_like
from loopwright_runtime import UserError
from relay_like.ir.expr import Call, list_nodes
from relay_like.params import bind_params
from relay_like.passes import optimize_graph
from tests.support.tolerance import assert_close


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, counts):
        return self.function(x, counts)


def make_inputs(seed, shift=0.0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(12, 5, generator=generator) + shift
    return x, torch.randint(0, 4, (12,), generator=generator)


def import_function(function, **options):
    return relay_like.from_pytorch(FunctionModule(function).eval(), make_inputs(0), **options)


def select_by_masks(x, counts):
    positive = x[x > 0]
    return (
        *(x.nonzero(), *torch.where(x > 1), x.masked_select(x[0] > 0), x[:, x[0] > 0]),
        *(positive * positive.shape[0], positive.sum(), positive[:3], positive.sort()[0]),
        torch.nonzero_static(x > 2, size=4),
        torch.cat([x[counts == k] for k in range(4)]).softmax(1),
    )


def assign_by_masks(x, counts):
    y, z = x.clone(), x.clone()
    y[x > 0] = (x[x > 0] * 2).exp()
    z[counts > 1] += x[0]
    return y, z


def assign_dependent_values(x, counts):
    y = x.clone()
    y[:, x[0] > 0] = x[:, x[0] > 0].cumsum(1)
    return (y,)


def use_items(x, counts):
    n = counts[0].item()
    torch._check(n >= 0)
    scaled = x * (n // 2 + 100_000) + x.max().item()
    return scaled, x > n, x[:n], x[n], torch.arange(n), torch.ones(n + 1), x.topk(n)[0]


def group_values(x, counts):
    return (
        *counts.unique(return_inverse=True, return_counts=True),
        *counts.unique_consecutive(return_counts=True),
        x.sign()[:, :3].unique(dim=0),
        x.repeat_interleave(counts, 0),
        torch.bincount(counts, x[:, 0]),
    )


def detect_objects(x, counts):
    boxes = torch.cat([x[:, :2], x[:, :2] + 3 * x[:, 2:4].abs()], 1)
    kept = torchvision.ops.batched_nms(boxes, x[:, 4], counts % 2, 0.1)
    image = x.reshape(1, 2, 6, 5)
    return (
        torchvision.ops.nms(boxes, x[:, 4], 0.2)[:5],
        torchvision.ops.roi_align(image, [boxes[kept]], 2, 1.5, aligned=True),
        torchvision.ops.roi_align(image, [boxes], (1, 3), sampling_ratio=2),
    )


@pytest.mark.parametrize(
    "function",
    [
        *(select_by_masks, assign_by_masks, assign_dependent_values),
        *(use_items, group_values, detect_objects),
    ],
)
def test_one_library_matches_pytorch_on_any_data(function):
    with relay_like.build(*import_function(function)).load(2) as model:
        for seed, shift in enumerate((0, 0, 0, 0, -9, 9)):
            x, counts = make_inputs(seed, shift)
            actual = model.run({"x": x.numpy(), "counts": counts.numpy()})
            assert_close(actual, [y.numpy() for y in function(x, counts)])


def test_elementwise_masked_assignment_needs_no_scatter():
    mod = optimize_graph(bind_params(*import_function(assign_by_masks)))
    names = {node.op.name for node in list_nodes(mod.main.outputs) if isinstance(node, Call)}
    assert "where" in names
    assert names.isdisjoint({"true_positions", "scatter_nd"})


def test_exceeding_max_dynamic_size_is_an_error():
    mod, params = import_function(lambda x, n: x.repeat_interleave(n, 0), max_dynamic_size=11)
    x, counts = make_inputs(0)
    with pytest.raises(UserError, match=r"is 12, outside the range 0 to 11.*max_dynamic_size"):
        relay_like.evaluate(mod, params, {"x": x.numpy(), "counts": counts.numpy() * 0 + 1})

"""ATen operators on symbolic sizes, against eager PyTorch. A family shares one export."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import relay_like
from relay_like import Dim

WEIGHT = torch.randn(4, 4, 3, 3, generator=torch.Generator().manual_seed(0))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assign_copy(x, where, value):
    y = x.clone()
    y[where] = value
    return y


def compute_scalar_cases(x):
    batch, _, height, width = x.shape
    return {
        "operands": (x * height, x + x.numel(), x / width**0.5, x > batch, x.clamp(max=batch)),
        "floats": (x * (height / width), x.long() < height / 8, x / torch.sym_sqrt(width)),
        "results": (height * width - 1, torch.sym_max(height, width), height % 3, height / 2),
        "rounding": (math.ceil(height / 4), math.floor(width * 0.75), height > width),
        "constructors": (torch.full((batch, 2), width), x.new_ones(height // 2, width + 1)),
        "ranges": (torch.arange(height), torch.arange(batch, batch + width, 2) * 0.5),
        "real ranges": (torch.arange(0.5, width), torch.arange(width) / height),
    }


def compute_movement_cases(x):
    batch, _, height, width = x.shape
    return {
        "views": (x.flatten(2).mT, x.reshape(batch * 2, -1), x[:, :1].squeeze(1), x.flip(2, 3)),
        "slices": (x[:, :, 1::2, -1], x[..., width // 2 :], x[:, :, -3:], x[..., width - 2]),
        "clamped slices": (x[..., :9], x[..., :height], x[..., 1:-1]),
        "concatenation": (torch.cat([x, x * 2], 2), torch.stack([x, x]), *x.chunk(2, 1)),
        "splits": x.split([2, width - 2], 3),
        "repeats": (x.repeat(2, 1, 1, batch), x.roll((1, -2), (1, 3)), x.roll(height, 3)),
        "triangles": (x.tril(1), x.diagonal(1, 2, 3), x.unfold(3, 3, 2), F.pixel_shuffle(x, 2)),
        "pads": (F.pad(x, (1, 2, 0, -width % 4)), F.pad(x, (2, 1, 1, 0), "reflect")),
        "edge pads": (F.pad(x, (1, 1, 2, 2), "replicate"), F.pad(x, (1, 1, 1, 1), "circular")),
        "assignments": (
            assign_copy(x, np.s_[..., 1:-1], 2),
            assign_copy(x, np.s_[..., 1::2], 3),
            assign_copy(x, np.s_[:, :, -1], 4),
            assign_copy(x, x > 0, 5),
        ),
        "gathers": (
            x.gather(3, x.argmax(3, keepdim=True)),
            x[torch.arange(batch), :, x.sum((1, 3)).argmax(1)],
            x.index_select(2, torch.arange(height) // 2),
            x.scatter(2, x.argmin(2, keepdim=True), 7.0),
        ),
        "strided": (x.as_strided((batch, height), (4 * height * width, width)),),
    }


def compute_reduction_cases(x):
    return {
        "sums": (x.sum(2), x.mean((0, 3)), x.var(3), x.std((2, 3), correction=0), x.cumsum(3)),
        "extrema": (*x.max(3), x.argmin(), x.amax((0, 2)), (x > 1).any(2), *x.topk(2, 3)),
        "sorting": tuple(x.sort(2)),
        "softmax": (x.softmax(3), x.log_softmax(2), x.logsumexp(0)),
        "norms": (F.group_norm(x, 2), F.instance_norm(x), F.layer_norm(x, x.shape[2:])),
        "products": (x @ x.mT, torch.cdist(x[:, 0], x[:, 1], p=1)),
        "attention": (
            F.scaled_dot_product_attention(x, x, x, scale=0.5, is_causal=True),
            F.scaled_dot_product_attention(*[x.movedim(1, -1)] * 3),
        ),
    }


def compute_window_cases(x):
    columns = F.unfold(x, 3, stride=2)
    return {
        "convolutions": (F.conv2d(x, WEIGHT, None, 2, 1), F.conv_transpose2d(x, WEIGHT, None, 2)),
        "pools": (F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.max_pool2d(x, 3, 2)),
        "ceil mode": (F.max_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 3, 2, ceil_mode=True)),
        "indices": F.max_pool2d(x, 2, return_indices=True),
        "adaptive": (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 2))),
        "adaptive maxima": (F.adaptive_max_pool2d(x, 2),),
        "columns": (columns, F.fold(columns, x.shape[2:], 3, stride=2)),
    }


def compute_resize_cases(x):
    size = (x.shape[3] + 3, 7)
    return {
        "nearest": [F.interpolate(x, scale_factor=factor) for factor in (2, 3, 1.5, 0.5, 1.1)],
        "nearest sizes": [F.interpolate(x, size, mode=m) for m in ("nearest", "nearest-exact")],
        "linear": [F.interpolate(x, scale_factor=f, mode="bilinear") for f in (2, 0.75, 1.125)],
        "corners": [F.interpolate(x, size, mode="bilinear", align_corners=True)],
        "cubic": [F.interpolate(x, size, mode="bicubic", antialias=flag) for flag in (False, True)],
        "sampling": [F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False)],
    }


@pytest.mark.parametrize(
    "compute_cases",
    [
        compute_scalar_cases,
        compute_movement_cases,
        compute_reduction_cases,
        compute_window_cases,
        compute_resize_cases,
    ],
)
def test_operators_match_eager_across_ranges(compute_cases):
    torch.manual_seed(0)
    ranges = {"x": (Dim(1, 3), None, Dim(5, 14), Dim(5, 17))}
    module = Function(compute_cases).eval()
    mod, params = relay_like.from_pytorch(module, torch.randn(2, 4, 8, 11), dynamic_shapes=ranges)
    for shape in [(1, 4, 5, 5), (3, 4, 14, 17), (2, 4, 10, 6), (1, 4, 7, 12)]:
        x = torch.randn(shape)
        actual = iter(relay_like.evaluate(mod, params, {"x": x.numpy()}))
        for name, results in compute_cases(x).items():
            for index, expected in enumerate(tree_leaves(results)):
                np.testing.assert_allclose(
                    next(actual), expected, 1e-4, 1e-4, err_msg=f"{name}[{index}] at {shape}"
                )


@pytest.mark.parametrize("channels_last", [False, True])
def test_nearest_indices_match_both_torch_kernels(channels_last):
    def resize(x):
        arguments = [{"scale_factor": factor} for factor in (1.03125, 2.015625, 0.6, 3)]
        return [
            F.interpolate(image, mode=mode, **keywords)
            for image in (x, x.double())
            for mode in ("nearest", "nearest-exact")
            for keywords in [*arguments, {"size": (3, 141)}, {"size": (3, 46)}]
        ]

    def make_image(width):
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        return torch.randn(1, 4, 2, width).contiguous(memory_format=memory_format)

    ranges = [{3: Dim(2, 200)}]
    imported = relay_like.from_pytorch(
        Function(resize).eval(), make_image(9), dynamic_shapes=ranges
    )
    for x in map(make_image, (2, 14, 31, 63, 94, 130, 200)):
        results = relay_like.evaluate(*imported, {"x": x.numpy()})
        for index, (actual, expected) in enumerate(zip(results, resize(x), strict=True)):
            np.testing.assert_array_equal(actual, expected, f"result {index} of {x.shape}")

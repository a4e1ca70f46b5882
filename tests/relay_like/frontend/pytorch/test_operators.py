"""ATen operators against eager PyTorch. Tracing is slow, so a family shares one export."""

import pytest
import torch
from torch.nn import functional as F

import relay_like
from tests.support.relay_like.onnx_models import make_random_array
from tests.support.tolerance import assert_close


def make_weight(*shape):
    return torch.from_numpy(make_random_array(*shape, seed=1))


def assign_copy(x, where, value):
    y = x.clone()
    y[where] = value
    return y


def compute_elementwise_cases(x, n):
    y = x.flip(0)
    return {
        "promotion": (n + 0.5, n / 2, x * n, n.to(torch.int32) + n, x.double() - x, n > 0.5),
        "booleans": ((n > 0) + (n < 2), (n > 0) * 2, ~(n > 0), torch.logical_xor(n, n - 1), n & 1),
        "scaled": (torch.add(x, y, alpha=3), 2 - x, torch.sub(n, n.flip(0), alpha=2)),
        "division": (n // 2, n // -2, x // 0.3, x % -0.7, n % 2, torch.fmod(n, 2)),
        "truncation": (torch.div(n, 2, rounding_mode="trunc"), x.trunc(), x.round(), x.long()),
        "powers": (x**2, x**3, x.abs() ** 0.5, x.abs() ** -1.5, 2**x, n**2, x.abs().rsqrt()),
        "near zero": ((x * 1e-6).expm1() * 1e6, (x * 1e-6).log1p() * 1e6, x.expm1()),
        "logarithms": (x.abs().log2(), x.abs().log10(), (2.0**n).log2().floor()),
        "angles": (torch.atan2(x, y), torch.atan2(n * 1.0, n.flip(0) * 1.0), x.tan(), n.sin()),
        "clamps": (x.clamp(min=0.1), x.clamp(max=y), n.clamp(-0.5, 0.5), F.relu6(x * 9)),
        "selection": (torch.where(x > 0, x, 2), x.masked_fill(x < y, -1), x.sign(), x.maximum(y)),
        "specials": ((x / n).isinf(), (n / n).isnan(), (x / n).nan_to_num(0, 1, -1)),
        "smooth": (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.softplus(x)),
        "piecewise": (F.hardswish(x), F.hardsigmoid(x), F.leaky_relu(x), F.selu(x), F.celu(x, 2)),
    }


def compute_indexing_cases(x, n):
    rows, indices = n[:2].abs() % 2, n.abs().expand(2, 4, 5, 6) % 4
    return {
        "views": (
            x.transpose(1, -1).flatten(1),
            x[:, 1::2, -1],
            x[None].squeeze(),
            x.mT.contiguous(),
        ),
        "concatenation": (torch.cat([x, x * 2], -2), torch.stack([n, n * 0.5]), *x.chunk(4, -1)),
        "repeats": (n.repeat(2, 2), x.repeat_interleave(2, 1), x.roll((1, -2), (1, 3)), x.roll(3)),
        "constructors": (
            torch.arange(1, 9, 3) + n[0],
            torch.full_like(n, 3),
            x.new_ones(2),
            x.tril(1),
        ),
        "diagonals": (x.diagonal(1, 2, 3), x.diagonal(-2, -1, 1), x.unfold(3, 3, 2)),
        "strided": (x[1].as_strided((2, 3), (7, 2)), F.pixel_shuffle(x, 2)),
        "pads": [F.pad(x, (1, 2, -1, 3), mode) for mode in ("constant", "replicate", "reflect")],
        "subscripts": (x[:, n], x[:, n, n], x[:, n, :, n], x[rows[:, None], n], x[..., [4, 0]]),
        "gathers": (
            x.gather(1, indices),
            x.index_select(2, n.abs()),
            F.embedding(indices, make_weight(4, 3)),
        ),
        "writes": (assign_copy(x, (..., slice(1, 5, 2)), 7), assign_copy(x, (0, -1), x[1, 0])),
        "puts": (assign_copy(x, x > 0, 0), assign_copy(x, (slice(None), n[:2], n[:2]), x[0, 0, 0])),
        "scatters": (
            x.scatter(1, indices, 1.5),
            x.scatter_add(1, indices, x),
            x.masked_scatter(x > 0, x),
        ),
        "reduced": [
            x.scatter_reduce(1, indices, x, r, include_self=False) for r in ("amax", "mean")
        ],
    }


def compute_reduction_cases(x, n):
    channels = make_weight(4), make_weight(4) * 2
    return {
        "sums": (x.sum(), x.mean((1, -1), True), (x > 0).sum(1), n.prod(), x.cumsum(1)),
        "extremes": (x.amax((0, 2)), x.min(), *x.max(1), *x.min(-1, True), x.argmax(), n.argmin(0)),
        "logical": ((x > 2).any(1), (x > -2).all(), n.any()),
        "variance": (x.var(1), x.std((2, 3), correction=0, keepdim=True), x.norm(dim=1)),
        "order": (*x.topk(2, 1), *n.sort(descending=True, stable=True), x.argsort(2)),
        "softmax": (x.softmax(1), x.log_softmax(-1), x.logsumexp(2), torch.cdist(x[0], x[1], 1)),
        "norms": (
            F.layer_norm(x, (5, 6), make_weight(5, 6)),
            F.group_norm(x, 2, *channels),
            F.instance_norm(x, None, None, *channels),
            F.batch_norm(x, channels[0], channels[1].abs(), *channels),
            F.rms_norm(x, (6,), make_weight(6)),
        ),
    }


def compute_layer_cases(x, n):
    keys, mask = x[:, :2, :4], (x[..., :4] > 0.5)
    attend = F.scaled_dot_product_attention
    return {
        "conv": (
            F.conv2d(x, make_weight(6, 2, 3, 2), make_weight(6), (2, 1), (1, 2), (1, 2), 2),
            F.conv1d(x[0], make_weight(2, 5, 3), padding="same"),
            F.conv3d(x[None], make_weight(3, 2, 2, 2, 2)),
            F.conv_transpose2d(x, make_weight(4, 3, 3, 4), make_weight(6), (2, 3), 1, (1, 2), 2),
        ),
        "max": (
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool1d(x[0], 2),
        ),
        "average": (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x[0], 2, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool3d(x, 2, divisor_override=3),
        ),
        "adaptive": (
            *(F.adaptive_avg_pool2d(x, size) for size in (1, (5, 3), (3, 4), 7)),
            *F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        ),
        "resize": [
            F.interpolate(x, mode=mode, **target)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
            for target in ({"scale_factor": (2, 1.7)}, {"size": (3, 13)}, {"scale_factor": 1.1})
        ],
        "corners": [
            F.interpolate(x, (9, 4), mode=m, align_corners=True) for m in ("bilinear", "bicubic")
        ],
        "antialias": [
            F.interpolate(x, (2, 9), mode=m, antialias=True) for m in ("bilinear", "bicubic")
        ],
        "sample": [F.grid_sample(x, x[..., :2], align_corners=False)],
        "blocks": [F.fold(F.unfold(x, 2, padding=1), (5, 6), 2, padding=1)],
        "products": (
            F.linear(x, make_weight(3, 6), make_weight(3)),
            x @ x.mT,
            torch.einsum("abij,abkj->ik", x, x),
        ),
        "attention": (attend(x, x, x, scale=0.3), attend(x, x[:, :, :4], x[:, :, :4], mask)),
        "causal": [attend(x, keys, keys, is_causal=True, enable_gqa=True)],
    }


class Family(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, x, n):
        return self.cases(x, n)


@pytest.mark.parametrize(
    "cases",
    [
        compute_elementwise_cases,
        compute_indexing_cases,
        compute_reduction_cases,
        compute_layer_cases,
    ],
)
def test_operator_family_matches_eager(cases):
    x, n = torch.from_numpy(make_random_array(2, 4, 5, 6)), torch.tensor([-3, 2, 0, 1, -1, 3])
    mod, params = relay_like.from_pytorch(Family(cases).eval(), (x, n))
    actual = iter(relay_like.evaluate(mod, params, {"x": x.numpy(), "n": n.numpy()}))
    for name, results in cases(x, n).items():
        for k, expected in enumerate(results):
            assert_close([next(actual)], [expected.numpy()], label=f"{name} {k}")

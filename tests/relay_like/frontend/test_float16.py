"""float16 models whose intermediate results need more than float16, against PyTorch."""

import numpy as np
import torch
from torch.nn import functional as F

import relay_like
from tests.support.relay_like.onnx_models import (
    evaluate_model,
    make_random_array,
    make_single_node_model,
    parse_model,
)
from tests.support.tolerance import assert_close

LARGE = (60 + make_random_array(1, 2, 4, 32) / 20).astype(
    "float16"
)  # Its products with itself exceed 65,504.
VALUES = make_random_array(1, 2, 4, 32, dtype="float16")


class WideIntermediates(torch.nn.Module):
    def forward(self, ones, factors, q, v):
        return (
            ones.cumsum(0),
            factors.cumprod(0),
            F.scaled_dot_product_attention(q, q, v),
            torch.addmm(v[0, 0, :, :4], q[0, 0], q[0, 1].T, alpha=1e-3),
            F.avg_pool2d(q * 100, 4, divisor_override=10),
            q.round(decimals=4),
        )


def test_pytorch_float16_intermediates_do_not_overflow():
    factors = np.array([1e-3, 500, 500, 1e-3], "float16")
    feeds = {"ones": np.ones(3000, "float16"), "factors": factors, "q": LARGE, "v": VALUES}
    module, inputs = WideIntermediates().eval(), tuple(map(torch.from_numpy, feeds.values()))
    actual = relay_like.evaluate(*relay_like.from_pytorch(module, inputs), feeds)
    assert_close(actual, [y.numpy() for y in module(*inputs)], 1e-2)


def test_onnx_float16_attention_does_not_overflow():
    expected = F.scaled_dot_product_attention(*map(torch.from_numpy, (LARGE, LARGE, VALUES)))
    actual = evaluate_model(*make_single_node_model("Attention", LARGE, LARGE, VALUES, opset=23))
    assert_close(actual, [expected.numpy()], 1e-2)


def test_onnx_intermediates_keep_float32_until_an_explicit_cast():
    model = parse_model(
        """(float16[2, 2] x) => (float16[] root, float16[] square, float[] wide, float16[] cast,
                                 float16[] cast_like, float16[] difference) {
            square = Mul(x, x)
            moved = Transpose(square)
            root = Sqrt(moved)
            wide = Cast<to=1>(moved)
            rounded = Cast<to=10>(wide)
            cast = Sqrt(rounded)
            rounded_like = CastLike(moved, x)
            cast_like = Sqrt(rounded_like)
            offset = Constant<value=float16 {26624}>()
            shifted = Add(x, offset)
            difference = Sub(shifted, offset)
        }"""
    )
    x = np.array([[300, 0.5], [2**-14, 3]], "float16")
    root, square, wide, cast, cast_like, difference = evaluate_model(model, {"x": x})
    np.testing.assert_array_equal(root, x.T, strict=True)
    np.testing.assert_array_equal(square, [[np.inf, 0.25], [0, 9]])
    np.testing.assert_array_equal(wide, x.T.astype("float32") ** 2, strict=True)
    np.testing.assert_array_equal(cast, [[np.inf, 0], [0.5, 3]])
    np.testing.assert_array_equal(cast_like, cast)
    np.testing.assert_array_equal(difference, [[300, 0.5], [0, 3]])  # The offset's bits are 2048.


class Decomposed(torch.nn.Module):
    def forward(self, x, noisy):
        mean, variance, ones = (x.new_full((2,), value) for value in (60, 2**-20, 1))
        weight = x.new_full((2, 32), 50)
        return (
            F.batch_norm(x, mean, variance, ones * 4, ones, eps=1e-6),
            F.linear(x, weight, ones * -60_000),
            F.conv2d(x, weight.view(2, 2, 4, 4), ones * -60_000),
            F.conv_transpose2d(x, x.new_full((2, 2, 1, 1), 800), ones * -60_000),
            F.layer_norm(noisy, (32,), weight[0] * 700, weight[0] * -600).clamp(min=0),
            F.interpolate(x * 1000, scale_factor=1.7, mode="bicubic"),
            torch.cdist(x[0, 0] * 5, x[0, 1]),
            (noisy * 1000).std(-1),
        )


def test_pytorch_operator_rounds_only_its_result():
    feeds = {"x": LARGE, "noisy": VALUES}
    module, inputs = Decomposed().eval(), tuple(map(torch.from_numpy, feeds.values()))
    library = relay_like.build(*relay_like.from_pytorch(module, inputs))
    expected = [y.half().numpy() for y in module(*(x.double() for x in inputs))]
    assert_close(library.load().run(feeds), expected, 2e-3)

"""bfloat16 weights, intermediates, inputs and outputs, in both importers and the runtime."""

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional as F

import relay_like
from loopwright.io.inputs import InputFiles
from loopwright.io.outputs import write_outputs
from relay_like.frontend.pytorch.converter import view_as_array
from tests.support.relay_like.onnx_models import make_random_array, parse_model
from tests.support.tolerance import assert_close

ONE_UNIT = 2.0**-7  # The largest relative spacing of bfloat16.


def round_to_bfloat16(array):
    return array.astype("bfloat16").astype("float32")


def assert_close_in_float32(actual, expected, tolerance):
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert_close(*([x.astype("float32") for x in side] for side in (actual, expected)), tolerance)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.batch_norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.linear, self.layer_norm = nn.Linear(8, 16), nn.LayerNorm(16)
        self.embedding = nn.Embedding(16, 4)

    def forward(self, x):
        image = F.max_pool2d(F.silu(self.batch_norm(self.conv(x))), 2)
        tokens = self.layer_norm(self.linear(image.flatten(2).mT))
        attended = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        return (
            *(attended.softmax(-1), attended.log_softmax(1), F.gelu(tokens) @ tokens.mT),
            *(x.sum(), x.cumsum(-1), x.amax(1), x.argmax(-1), x.topk(2).values, x > 0.5, x.long()),
            *(F.interpolate(x, scale_factor=2.0, mode="bilinear"), F.avg_pool2d(x, 3, 1, 1)),
            *(F.pad(x, (1, 1), value=0.3), torch.cat([x, x.float()]), 1 / (x * 0 + 0), x.var(1)),
            self.embedding(x[0, 0].argmin(-1)),
        )


def test_pytorch_model_matches_eager():
    torch.manual_seed(0)
    module, x = Network().eval().bfloat16(), torch.randn(2, 3, 10, 10).bfloat16()
    imported, feeds = relay_like.from_pytorch(module, (x,)), {"x": view_as_array(x)}
    expected = list(map(view_as_array, module(x)))
    assert imported[1]["linear.weight"].dtype.name == "bfloat16"
    assert_close_in_float32(relay_like.evaluate(*imported, feeds), expected, 3 * ONE_UNIT)
    with relay_like.build(*imported).load() as model:
        assert_close_in_float32(model.run(feeds), expected, 3 * ONE_UNIT)


def test_onnx_model_rounds_only_at_casts_and_outputs(tmp_path):
    model = parse_model(
        """(bfloat16[3, 8] x) => (bfloat16[] y, float[] rounded, bfloat16[] fused) {
            product = MatMul(x, weight)
            y = Tanh(product)
            wide = Cast<to=1>(product)
            narrow = Cast<to=16>(wide)
            rounded = Cast<to=1>(narrow)
            fused = com.microsoft.QuickGelu<alpha=1.0>(product)
        }"""
    )
    x, weight = (round_to_bfloat16(make_random_array(n, 8)) for n in (3, 8))
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(weight.astype("bfloat16"), "weight")
    )
    product = x.astype("float64") @ weight
    with relay_like.build(*relay_like.from_onnx(model)).load() as loaded:
        np.save(tmp_path / "x.npy", x)
        feeds = InputFiles.from_paths([str(tmp_path / "x.npy")]).make_feeds(loaded.inputs)
        y, rounded, fused = loaded.run(feeds)
        np.testing.assert_array_equal(loaded.run({"x": x.tolist()})[0], y)
    np.testing.assert_array_equal(y, np.tanh(product).astype("bfloat16"), strict=True)
    np.testing.assert_array_equal(rounded, round_to_bfloat16(product), strict=True)
    expected = product / (1 + np.exp(-product))
    np.testing.assert_array_equal(fused, expected.astype("bfloat16"), strict=True)
    write_outputs(str(tmp_path / "y.npy"), {"y": y})
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), y.astype("float32"), strict=True)

"""Small networks that PyTorch exports with dynamic axes, against ONNX Runtime."""

import io

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import relay_like
from relay_like import Dim
from tests.support.relay_like.onnx_models import make_random_array, run_onnxruntime, sample_shapes
from tests.support.tolerance import assert_close


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList(nn.Conv2d(n, 4, 3, padding=1) for n in (3, 4, 4))
        self.decoders = nn.ModuleList(nn.Conv2d(8, 4, 3, padding=1) for _ in range(2))
        self.up, self.norm = nn.ConvTranspose2d(4, 4, 2, 2), nn.GroupNorm(2, 4)

    def forward(self, x):
        top = self.encoders[0](x).relu()
        middle = self.norm(self.encoders[1](functional.max_pool2d(top, 2))).relu()
        bottom = self.encoders[2](functional.avg_pool2d(middle, 2)).relu()
        y = self.decoders[0](torch.cat([middle, self.up(bottom)], 1))
        y = functional.interpolate(y, scale_factor=2, mode="bilinear")
        return self.decoders[1](torch.cat([top, y], 1))


class FeaturePyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 3, 3, 2, 1)

    def forward(self, x):
        y = x + functional.interpolate(self.down(x), size=x.shape[2:], mode="nearest")
        return functional.interpolate(
            y, scale_factor=0.6, mode="bilinear", recompute_scale_factor=True
        )


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(3, 8, 7, padding=3, padding_mode="reflect")
        self.ups = nn.ModuleList(nn.ConvTranspose1d(8, 8, 2 * n, n, n // 2) for n in (4, 2))
        self.blocks = nn.ModuleList(nn.Conv1d(8, 8, 3, dilation=n, padding=n) for n in (1, 3))
        self.last = nn.Conv1d(8, 1, 7, padding=3)

    def forward(self, x):
        y = self.first(x)
        for up, block in zip(self.ups, self.blocks, strict=True):
            y = up(functional.leaky_relu(y, 0.1))
            y = y + block(functional.leaky_relu(y, 0.1))
        return self.last(y).tanh().squeeze(1)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.norm = nn.Embedding(24, 8), nn.LayerNorm(8)
        self.projection = nn.Linear(8, 24)

    def forward(self, x):
        batch, length, _ = x.shape
        x = x + self.positions(torch.arange(length))
        heads = self.projection(self.norm(x)).view(batch, length, 6, 4).transpose(1, 2)
        y = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        return (x + y.transpose(1, 2).reshape(batch, length, -1)).mean(1)


NETWORKS = {
    UNet: (Dim(1, 2), 3, Dim(4, 21), Dim(7, 32)),
    FeaturePyramid: (Dim(1, 2), 3, Dim(4, 21), Dim(7, 32)),
    Vocoder: (Dim(1, 2), 3, Dim(4, 33)),
    Transformer: (Dim(1, 3), Dim(1, 24), 8),
}


def export_network(network_class):
    torch.manual_seed(0)
    shape, file = NETWORKS[network_class], io.BytesIO()
    example = torch.zeros([12 if isinstance(size, Dim) else size for size in shape])
    axes = {axis: f"size{axis}" for axis, size in enumerate(shape) if isinstance(size, Dim)}
    torch.onnx.export(
        network_class().eval(),
        (example,),
        file,
        input_names=["x"],
        dynamic_axes={"x": axes},
        dynamo=False,
    )
    return onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("network_class", NETWORKS)
def test_exported_network_matches_onnxruntime(network_class):
    model = export_network(network_class)
    module, params = relay_like.from_onnx(model, shape={"x": NETWORKS[network_class]})
    with relay_like.build(module, params, threads=1).load(1) as compiled:
        for shape in sample_shapes(module.main.params[0].shape):
            feeds = {"x": make_random_array(*shape)}
            expected = run_onnxruntime(model, feeds)
            assert_close(relay_like.evaluate(module, params, feeds), expected)
            assert_close(compiled.run(feeds), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_unet_sides_become_multiples_of_its_stride():
    module, _ = relay_like.from_onnx(export_network(UNet), shape={"x": NETWORKS[UNet]})
    assert str(module.main.params[0].shape) == "(size0, 3, 4 * size2_div_4, 4 * size3_div_4)"

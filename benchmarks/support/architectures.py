"""PyTorch definitions of the benchmark networks that torchvision and timm do not provide."""

from functools import partial

import torch
import torchvision
from torch import nn

LEAKY_RELU_SLOPE = 0.1


class UNet(nn.Module):
    def __init__(self, channels: int = 3, width: int = 32, depth: int = 4) -> None:
        super().__init__()
        self.down = self.make_convolutions(channels, width)
        self.inner = UNet(width, 2 * width, depth - 1) if depth else None
        if depth:
            self.upsample = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.up = self.make_convolutions(2 * width, width)

    @staticmethod
    def make_convolutions(channels: int, width: int) -> nn.Module:
        layer = partial(torchvision.ops.Conv2dNormActivation, out_channels=width)
        return nn.Sequential(layer(channels), layer(width))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        skip = self.down(input)
        if self.inner is None:
            return skip
        upsampled = self.upsample(self.inner(nn.functional.max_pool2d(skip, 2)))
        return self.up(torch.cat([skip, upsampled], 1))


def make_unet(width: int) -> nn.Module:
    """Return a two-class U-Net of base `width`. Input sides must be multiples of 16."""
    return nn.Sequential(UNet(width=width), nn.Conv2d(width, 2, 1))


class DilatedResidualBlock(nn.Module):
    """Three residual pairs of 1-D convolutions, with dilations 1, 3 and 5."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        activation = nn.LeakyReLU(LEAKY_RELU_SLOPE)

        def make_conv(dilation: int) -> nn.Module:
            padding = dilation * (kernel_size // 2)
            return nn.Conv1d(channels, channels, kernel_size, padding=padding, dilation=dilation)

        self.branches = nn.ModuleList(
            nn.Sequential(activation, make_conv(dilation), activation, make_conv(1))
            for dilation in (1, 3, 5)
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        for branch in self.branches:
            input = input + branch(input)
        return input


class VocoderStage(nn.Module):
    """Upsamples by `stride`, halves `channels`, and averages three residual blocks."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose1d(channels, channels // 2, 2 * stride, stride, stride // 2)
        self.blocks = nn.ModuleList(DilatedResidualBlock(channels // 2, n) for n in (3, 7, 11))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        upsampled = self.upsample(nn.functional.leaky_relu(input, LEAKY_RELU_SLOPE))
        first, second, third = (block(upsampled) for block in self.blocks)
        return (first + second + third) / 3


def make_vocoder() -> nn.Module:
    """Return a HiFi-GAN V2 generator: 80 mel bands in, 256 samples per frame out."""
    return nn.Sequential(
        nn.Conv1d(80, 128, 7, padding=3),
        *(VocoderStage(128 >> index, stride) for index, stride in enumerate((8, 8, 2, 2))),
        nn.LeakyReLU(),
        nn.Conv1d(8, 1, 7, padding=3),
        nn.Tanh(),
    )

"""The operators that partitioning creates: an offloaded layer, and conversions of its layout."""

import math
from dataclasses import dataclass

import tir
from relay_like.ir.expr import Op, TensorType
from schedules.workloads.offloaded import Step, define_stages
from tir import sizes


@dataclass(frozen=True)
class OffloadedLayer(Op):
    """Computes `steps` on blocked images, as `schedules.Offloaded` defines."""

    name = "offloaded"

    steps: tuple[Step, ...]
    shape: tuple[int, ...]

    def infer_type(self, *args: TensorType) -> TensorType:
        return TensorType(self.shape, "int8")

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        return define_stages(self.steps, args, self.shape)[1]


@dataclass(frozen=True)
class BlockChannels(Op):
    """Converts [N, H, W, C] to [N, C / `block_size`, H, W, `block_size`], padding with zeros."""

    name = "block_channels"

    block_size: int

    def infer_type(self, *args: TensorType) -> TensorType:
        batch, height, width, channels = sizes.to_static_shape(args[0].shape, "a blocked extent")
        block_count = math.ceil(channels / self.block_size)
        return TensorType((batch, block_count, height, width, self.block_size), args[0].dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        image = args[0].padded(0)
        return tir.compute(
            self.name,
            result.shape,
            lambda n, c, h, w, lane: image[n, h, w, c * self.block_size + lane],
        )


@dataclass(frozen=True)
class UnblockChannels(Op):
    """Inverts `BlockChannels` for an image of `channel_count` channels."""

    name = "unblock_channels"

    channel_count: int

    def infer_type(self, *args: TensorType) -> TensorType:
        batch, _, height, width, _ = args[0].shape
        return TensorType((batch, height, width, self.channel_count), args[0].dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        block_size = x.shape[-1]
        return tir.compute(
            self.name, result.shape, lambda n, h, w, c: x[n, c // block_size, h, w, c % block_size]
        )

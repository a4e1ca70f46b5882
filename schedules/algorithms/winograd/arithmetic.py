"""The element types of Winograd's stages: float32, or exact integers in packed pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import tir
from schedules.algorithms.winograd.transforms import IntegerTransform, Transform
from schedules.components.channel_groups import BYTE_PAIR_FACTOR, widen_byte_pair
from schedules.workloads.definitions import Conv
from tir import Expr, Tensor
from tir.instructions import DotProduct, pack_elements

FLOAT_DTYPES = ("float32", "float16", "bfloat16")  # no wider than the transforms' float32
INTEGER_DTYPES = ("uint8", "int8", "int32")  # data, weights and accumulator
ACCUMULATOR_BITS = 32
LOW_SIGN_BIT = 0x8000  # of a packed pair


@dataclass(frozen=True)
class Arithmetic:
    """Transforms in float32. Weights are transformed in float64, so that they are rounded once."""

    group_size: ClassVar[int] = 1  # channels per reduction step
    weight_dtype: ClassVar[str] = "float64"

    transform: Transform
    instruction: DotProduct | None = None

    def supports_convolution(self, conv: Conv) -> bool:
        return conv.data.dtype in FLOAT_DTYPES

    def make_coefficient(self, value: float) -> Expr:
        return tir.const(value, self.weight_dtype)

    def pack_weights(self, channels: Sequence[Expr]) -> Expr:
        """Return one step's operand from the transformed weights of its `channels`."""
        return tir.cast(channels[0], "float32")

    def read_data(self, image: Tensor, pixel: Sequence[Expr], step: Expr, pad_value: int) -> Expr:
        """Return the operand of the input transform at `pixel`, for the channels of `step`."""
        return tir.cast(image.padded(pad_value)[*pixel, step], "float32")

    def finish_data(self, transformed: Expr) -> Expr:
        """Return one step's operand from the result of the input transform."""
        return transformed

    def sum_products(self, data: Expr, weight: Expr, step: Expr) -> Expr:
        return tir.sum(data * weight, step)

    def finish_result(self, transformed: Expr) -> Expr:
        """Return the convolution's sum from the result of the output transform."""
        return transformed


@dataclass(frozen=True)
class IntegerArithmetic(Arithmetic):
    """Transforms modulo 2**32, which give the exact sum times the square of the transform's scale.

    The input transform is linear, so it runs on two channels at once, as `low + high * 2**16`.
    """

    group_size = 2
    weight_dtype = "int32"

    transform: IntegerTransform

    @property
    def shift(self) -> int:
        """The exponent of 2 in the factor of the results. That many high bits of a sum are lost."""
        factor = self.transform.scale**2
        return (factor & -factor).bit_length() - 1

    def supports_convolution(self, conv: Conv) -> bool:
        fits = conv.sum_bits + self.shift <= ACCUMULATOR_BITS
        return self.instruction is not None and fits and self.transform.is_exact

    def make_coefficient(self, value: float) -> Expr:
        return tir.const(round(value), self.weight_dtype)

    def pack_weights(self, channels: Sequence[Expr]) -> Expr:
        return pack_elements([tir.cast(x, "int16") for x in channels])

    def read_data(self, image: Tensor, pixel: Sequence[Expr], step: Expr, pad_value: int) -> Expr:
        if image.dtype == "uint16":
            return widen_byte_pair(image.padded(pad_value * BYTE_PAIR_FACTOR)[*pixel, step])
        channels = (image.padded(pad_value)[*pixel, 2 * step + n] for n in range(2))
        return pack_elements([tir.cast(x, "int16") for x in channels])

    def finish_data(self, transformed: Expr) -> Expr:
        """Undo the borrow that a negative low half has taken from the high half."""
        return tir.apply("xor", transformed + LOW_SIGN_BIT, LOW_SIGN_BIT)

    def sum_products(self, data: Expr, weight: Expr, step: Expr) -> Expr:
        assert self.instruction is not None
        part = tir.axis("part", self.group_size)
        return tir.sum(self.instruction.term(data, weight, part), step, part)

    def finish_result(self, transformed: Expr) -> Expr:
        """Divide by the odd part of the factor through its modular inverse, then by the rest."""
        inverse = pow(self.transform.scale**2 >> self.shift, -1, 1 << ACCUMULATOR_BITS)
        scaled = tir.bitcast(tir.bitcast(transformed, "uint32") * inverse, "int32")
        return tir.apply("shr", scaled, self.shift)

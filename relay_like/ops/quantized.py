"""Conversions between real and quantized values: real = (quantized - zero_point) * scale.

Scales and zero points are operands that broadcast, so they may be per tensor or per channel, and
constant or computed. Zero points are int32.
"""

from dataclasses import dataclass

import numpy as np

import tir
from relay_like.ir.expr import Expr, Op, TensorType
from relay_like.ops.elementwise import Operand, Pointwise, cast, convert_operand
from tir.ir.dtypes import FLOATS, HALF_FLOATS

BYTE_DTYPES = ("int8", "uint8")
QUANTIZED_DTYPES = (*BYTE_DTYPES, "int16", "uint16")


def get_quantized_range(dtype: str) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _equals_constant(value: tir.Expr, constant: int) -> bool:
    return value.is_const and value.value == constant


@dataclass(frozen=True)
class Quantize(Pointwise):
    """Divide by the scale, round ties to even, add the zero point, and clamp to [low, high]."""

    name = "quantize"

    dtype: str
    low: int
    high: int

    def infer_dtype(self, *dtypes: str) -> str:
        real, scale, zero_point = dtypes
        self.check_condition(
            real == scale and real in FLOATS and zero_point == "int32",
            f"expected a float operand, a scale of the same dtype and an int32 zero point, "
            f"got {', '.join(dtypes)}",
        )
        return self.dtype

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        real, scale, zero_point = values
        scaled = real if _equals_constant(scale, 1) else real / scale
        quantized = tir.apply(
            "round", tir.cast(scaled, "float32") if scaled.dtype in HALF_FLOATS else scaled
        )
        quantized = (
            quantized
            if _equals_constant(zero_point, 0)
            else quantized + tir.cast(zero_point, quantized.dtype)
        )
        dtype_min, dtype_max = get_quantized_range(self.dtype)  # The cast saturates to this range.
        quantized = tir.maximum(quantized, self.low) if self.low > dtype_min else quantized
        quantized = tir.minimum(quantized, self.high) if self.high < dtype_max else quantized
        return tir.cast(quantized, self.dtype)


@dataclass(frozen=True)
class Center(Pointwise):
    """Computes quantized - zero_point, in int32."""

    name = "centre"

    def infer_dtype(self, *dtypes: str) -> str:
        quantized, zero_point = dtypes
        self.check_condition(
            quantized in (*QUANTIZED_DTYPES, "int32") and zero_point == "int32",
            f"expected 8-, 16- or 32-bit integers and an int32 zero point, "
            f"got {quantized} and {zero_point}",
        )
        return "int32"

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        quantized, zero_point = values
        return (
            tir.cast(quantized, "int32")
            if _equals_constant(zero_point, 0)
            else tir.cast(quantized, "int32") - zero_point
        )


@dataclass(frozen=True)
class Dequantize(Pointwise):
    """Computes (quantized - zero_point) * scale, in the dtype of the scale."""

    name = "dequantize"

    def infer_dtype(self, *dtypes: str) -> str:
        quantized, scale, zero_point = dtypes
        Center().infer_dtype(quantized, zero_point)
        self.check_condition(scale in FLOATS, f"scale has dtype {scale}, expected a float dtype")
        return scale

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        quantized, scale, zero_point = values
        return tir.cast(Center().compute_scalar(quantized, zero_point), scale.dtype) * scale


@dataclass(frozen=True)
class Recode(Pointwise):
    """Adds `offset` to quantized values and casts to `dtype`, which must represent the sums."""

    name = "recode"

    dtype: str
    offset: int

    def infer_dtype(self, *dtypes: str) -> str:
        return self.dtype

    def compute_scalar(self, *values: tir.Expr) -> tir.Expr:
        return tir.cast(tir.cast(values[0], "int32") + self.offset, self.dtype)


@dataclass(frozen=True)
class Extremes(Op):
    """Computes the minimum and maximum of a tensor, as a tensor of shape (2,)."""

    name = "extremes"

    def infer_type(self, *args: TensorType) -> TensorType:
        self.check_condition(
            args[0].dtype in FLOATS,
            f"the operand has dtype {args[0].dtype}, expected a float dtype",
        )
        return TensorType((2,), args[0].dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        axes = [tir.axis(f"r{index}", extent) for index, extent in enumerate(x.shape)]
        minimum = tir.compute("least", (), lambda: tir.reduce("min", x[*axes], *axes))
        maximum = tir.compute("most", (), lambda: tir.reduce("max", x[*axes], *axes))
        return tir.define_stage(
            self.name, (2,), ("i",), lambda at: tir.choose(at[0], [minimum[()], maximum[()]])
        )


def _convert_zero_point(zero: Operand) -> Expr:
    return cast(convert_operand(zero, "int32"), "int32")


def quantize(x: Expr, scale: Operand, zero: Operand = 0, dtype: str = "uint8") -> Expr:
    """Quantize `x` to `dtype` by `scale` and zero point `zero`, with ONNX's rounding and
    saturation.
    """
    Quantize(dtype, 0, 0).check_condition(
        dtype in QUANTIZED_DTYPES, f"dtype={dtype!r}: expected one of {', '.join(QUANTIZED_DTYPES)}"
    )
    scale_operand = convert_operand(scale, x.dtype)
    return Quantize(dtype, *get_quantized_range(dtype))(x, scale_operand, _convert_zero_point(zero))


def dequantize(quantized: Expr, scale: Operand, zero: Operand = 0) -> Expr:
    """Return (`quantized` - `zero`) * `scale`, in the dtype of `scale`."""
    scale_operand = convert_operand(scale, "float32")
    return Dequantize()(quantized, scale_operand, _convert_zero_point(zero))


def centre(quantized: Expr, zero: Operand = 0) -> Expr:
    """Subtract the zero point `zero` from `quantized`, in int32.

    A convolution or matmul of two centered 8-bit tensors runs on integer kernels.
    """
    return Center()(quantized, _convert_zero_point(zero))

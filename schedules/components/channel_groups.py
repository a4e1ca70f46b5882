"""Read adjacent channels as one element, which is the operand of a dot-product instruction."""

from dataclasses import replace

import tir
from schedules.workloads.views import View
from tir import Expr, Target
from tir.instructions import PACKED_DTYPE, DotProduct, dot_product
from tir.ir import dtypes

BYTE_PAIR_FACTOR = 0x101  # repeats a byte in both halves of a uint16


def find_widened_dot_product(
    target: Target, a: str, b: str, accumulator_dtype: str
) -> DotProduct | None:
    """Return the int16 dot product, if `target` has one but must emulate that of `a` and `b`."""
    native = dot_product(target, a, b, accumulator_dtype)
    is_emulated = native is not None and native.required_feature is None
    return dot_product(target, "int16", "int16", "int32") if is_emulated else None


def group_channels(view: View, group_size: int) -> View | None:
    """Return `view` with each `group_size` channels as one integer, if its strides allow it."""
    *outer_strides, channel_stride = view.strides
    if channel_stride != 1 or any(n % group_size for n in (view.shape[-1], *outer_strides)):
        return None
    return replace(
        view,
        shape=(*view.shape[:-1], view.shape[-1] // group_size),
        strides=(*(stride // group_size for stride in outer_strides), 1),
        dtype=f"uint{8 * group_size * dtypes.get_itemsize(view.dtype)}",
    )


def find_byte_pairs(view: View) -> View | None:
    """Return `view` as the input of `widen_byte_pair`, if it has adjacent pairs of uint8."""
    return group_channels(view, 2) if view.dtype == "uint8" else None


def widen_byte_pair(pair: Expr) -> Expr:
    """Return the two bytes of the uint16 `pair` as a packed group of two int16 values."""
    word = tir.cast(pair, PACKED_DTYPE)
    return (word | tir.apply("shl", word, 8)) & 0x00FF00FF

"""Random tensors from the counter-based generator Threefry-2x32-20 (Salmon et al., 2011).

An element depends only on the model's random state, its `stream` and its row-major index.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import tir
from relay_like.ir.expr import Expr, TensorType, const, to_shape
from relay_like.ops import elementwise
from relay_like.ops.control.random_state import random_state
from relay_like.ops.elementwise import add, cast, multiply, right_shift
from relay_like.ops.injective import Injective
from relay_like.ops.views import Index, reshape, slice_axis
from tir import Size
from tir.ir.index import compute_offset
from tir.ir.layout import Shape

ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
ROUND_COUNT, ROUNDS_PER_KEY = 20, 4
KEY_PARITY = 0x1BD11BDA


def _split_words(value: tir.Expr) -> tuple[tir.Expr, tir.Expr]:
    return tir.cast(value, "uint32"), tir.cast(tir.apply("shr", value, 32), "uint32")


def _compute_threefry(key: tir.Expr, counter: tir.Expr) -> tir.Expr:
    """Encrypt `counter` with `key`. Each is a uint64 with its first word in the low half."""
    keys = [*_split_words(key)]
    keys.append(keys[0] ^ keys[1] ^ KEY_PARITY)
    low, high = (word + keys[n] for n, word in enumerate(_split_words(counter)))
    for index in range(ROUND_COUNT):
        rotation = ROTATIONS[index % len(ROTATIONS)]
        low += high
        high = (tir.apply("shl", high, rotation) | tir.apply("shr", high, 32 - rotation)) ^ low
        if (index + 1) % ROUNDS_PER_KEY == 0:
            n = (index + 1) // ROUNDS_PER_KEY
            low, high = low + keys[n % 3], high + (keys[(n + 1) % 3] + n)
    return tir.apply("shl", tir.cast(high, "uint64"), 32) | tir.cast(low, "uint64")


@dataclass(frozen=True)
class Threefry(Injective):
    """A tensor of `shape` with the encryptions of a counter, counting up from the second operand.

    Both operands are uint64 scalars, and the first is the key.
    """

    name = "threefry"

    shape: Shape

    def infer_type(self, *args: TensorType) -> TensorType:
        self.check_condition(
            args == (TensorType((), "uint64"),) * 2, "the key and counter must be uint64 scalars"
        )
        return TensorType(self.shape, "uint64")

    def compute_element(self, index: Index, *args: tir.Tensor) -> tir.Expr:
        key, first = args
        offset = compute_offset(index, tir.compute_dense_strides(self.shape))
        return _compute_threefry(key[()], first[()] + tir.cast(offset, "uint64"))


def random_bits(shape: Sequence[Size], stream: int) -> Expr:
    """Return uniform uint64 values. Calls are independent if their `stream` numbers differ."""
    seed, run_index = (reshape(slice_axis(random_state(), 0, n, n + 1), ()) for n in range(2))
    key = Threefry(())(Threefry(())(seed, run_index), const(stream % 2**64, "uint64"))
    return Threefry(to_shape(shape))(key, const(0, "uint64"))


def _convert_to_fraction(bits: Expr, dtype: str) -> Expr:
    """Map the highest of the unsigned `bits` to evenly spaced `dtype` values in [0, 1)."""
    width, precision = 8 * np.dtype(bits.dtype).itemsize, np.finfo(dtype).nmant + 1
    integers = cast(right_shift(bits, width - precision), "int64" if precision > 31 else "int32")
    return cast(
        multiply(cast(integers, "float64" if precision > 31 else "float32"), 2.0**-precision), dtype
    )


def random_uniform(shape: Sequence[Size], stream: int, dtype: str = "float32") -> Expr:
    """Return values of the float `dtype` that are uniform in [0, 1)."""
    return _convert_to_fraction(random_bits(shape, stream), dtype)


def random_normal(shape: Sequence[Size], stream: int, dtype: str = "float32") -> Expr:
    """Return standard normal values of the float `dtype`, by the Box-Muller transform."""
    bits, wide = random_bits(shape, stream), "float64" if dtype == "float64" else "float32"
    # Signed conversions are the fast ones. The first word gives a fraction in (0, 1].
    low, high = (cast(word, "int32") for word in (bits, right_shift(bits, 32)))
    fraction = multiply(add(cast(elementwise.bitwise_and(low, 2**31 - 1), wide), 0.5), 2.0**-31)
    radius = elementwise.sqrt(multiply(elementwise.log(fraction), -2))
    return cast(
        multiply(radius, elementwise.sin(multiply(cast(high, wide), math.pi / 2**31))), dtype
    )

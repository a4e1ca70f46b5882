"""Random operators, which draw from the model's random state."""

import hashlib
import struct
from collections.abc import Sequence

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.data_dependent.scope import (
    allocate_random_stream,
    get_unrolled_iterations,
)
from relay_like.frontend.decompose.signals import noise
from relay_like.frontend.decompose.values import full, promote_to_float
from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.protos import get_dtype_name
from relay_like.interpreter import fold
from relay_like.ir.expr import Expr, const
from tir import Size


def _choose_stream(seed: float | None) -> int:
    """Return the stream of the attribute `seed` in this iteration, or a new one without it."""
    if seed is None:
        return allocate_random_stream()
    if iterations := get_unrolled_iterations():
        key = struct.pack(f">d{len(iterations)}q", seed, *iterations)
        return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
    return int.from_bytes(struct.pack(">d", seed)) ^ 2**62 + 2**61  # Far from allocated streams.


def convert_random_normal(
    *, shape: Sequence[Size], dtype: int, mean: float, scale: float, seed: float | None = None
) -> Expr:
    return noise.draw_normal(shape, get_dtype_name(dtype), _choose_stream(seed), mean, scale)


def convert_random_normal_like(
    x: Expr, *, mean: float, scale: float, dtype: int | None = None, seed: float | None = None
) -> Expr:
    return noise.draw_normal(x.shape, _choose_dtype(x, dtype), _choose_stream(seed), mean, scale)


def convert_random_uniform(
    *, shape: Sequence[Size], dtype: int, low: float, high: float, seed: float | None = None
) -> Expr:
    return noise.draw_uniform(shape, get_dtype_name(dtype), _choose_stream(seed), low, high)


def convert_random_uniform_like(
    x: Expr, *, low: float, high: float, dtype: int | None = None, seed: float | None = None
) -> Expr:
    return noise.draw_uniform(x.shape, _choose_dtype(x, dtype), _choose_stream(seed), low, high)


def _choose_dtype(x: Expr, dtype: int | None) -> str:
    return x.dtype if dtype is None else get_dtype_name(dtype)


def convert_bernoulli(x: Expr, *, dtype: int | None = None, seed: float | None = None) -> Expr:
    return ops.cast(noise.draw_bernoulli(x.shape, _choose_stream(seed), x), _choose_dtype(x, dtype))


def convert_multinomial(
    x: Expr, *, dtype: int, sample_size: int, seed: float | None = None
) -> Expr:
    if x.ndim != 2 or x.shape[1] == 0:
        raise UserError(f"the input has shape {x.shape}, expected (batch, classes) with a class")
    weights = ops.softmax(promote_to_float(x), -1)
    indices = noise.draw_categories(weights, sample_size, _choose_stream(seed))
    return ops.cast(indices, get_dtype_name(dtype))


def convert_dropout(
    x: Expr,
    ratio: Expr | float | None = None,
    training: Expr | None = None,
    *,
    version: int,
    seed: int | None = None,
) -> list[Expr]:
    if training is None or ((value := fold(training)) is not None and not value.any()):
        return [x, full(x.shape, 1, "bool" if version >= 10 else x.dtype)]
    ratio = ops.reshape(ratio, ()) if isinstance(ratio, Expr) else const(0.5)
    ratio = ops.where(ops.reshape(training, ()), ratio, 0)
    return list(noise.apply_dropout(x, ratio, _choose_stream(seed)))


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": convert_bernoulli,
    "Dropout": convert_dropout,
    "Multinomial": convert_multinomial,
    "RandomNormal": convert_random_normal,
    "RandomNormalLike": convert_random_normal_like,
    "RandomUniform": convert_random_uniform,
    "RandomUniformLike": convert_random_uniform_like,
}

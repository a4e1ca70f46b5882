"""The fast Fourier transform, whose butterflies are small matmuls.

A signal's last two axes are its samples and their parts: one if it is real, and two if complex.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.movement import flip, move_axis, pad, select
from relay_like.frontend.decompose.signals.complex_numbers import (
    Complex,
    compute_product,
    conjugate,
)
from relay_like.frontend.decompose.tables import make_index_table, make_size_scalar
from relay_like.frontend.decompose.values import full
from relay_like.ir.expr import Array, Expr, const
from tir import Size, sizes

MAX_DIRECT_COST = 260  # Multiply-adds per sample, up to which one matmul is the fastest method.
PREFERRED_RADIX = 32
MAX_RADIX = 127  # A length with a larger prime factor takes Bluestein's algorithm.
MAX_TWIDDLE_COUNT = 2**14  # A larger table is factored into two.


@dataclass(frozen=True)
class Transform:
    """Bin k < `bin_count` is `scale` times the sum of x[j] * exp(`sign` * 2j*pi*j*k / `length`)."""

    length: int
    sign: int
    bin_count: int
    part_count: int = 2  # 1 discards the imaginary parts.
    scale: float = 1


def compute_dft(
    x: Expr,
    length: Size,
    inverse: bool = False,
    onesided: bool = False,
    norm_power: float = 0,
    window: Expr | None = None,
) -> Expr:
    """Return the DFT of `x`, cropped or zero-padded to `length`, over `length`**`norm_power`.

    With `onesided`, the spectrum is the first half of that of a real signal: the result of a
    forward transform, or the operand of an `inverse` one, whose result is then real. `window` has a
    factor for each sample of `x`.
    """
    if sizes.get_max(length) < 1:
        raise UserError(f"the DFT length is {length}, but must be at least 1")
    sign, half = 1 if inverse else -1, length // 2 + 1
    bin_count, part_count = half if onesided and not inverse else length, 2 - (inverse and onesided)
    x = ops.slice_axis(x, -2, 0, half if part_count == 1 else length)
    if part_count == 1:
        x = _add_mirrored_bins(x, length)
    if isinstance(length, int) and _is_smooth(length):
        transform = Transform(
            length, sign, sizes.get_max(bin_count), part_count, length**-norm_power
        )
        return _compute_smooth_dft(x, transform, window)
    spectrum = _compute_chirp_dft(_apply_window(x, window), length, sign, bin_count, norm_power)
    return ops.slice_axis(spectrum, -1, 0, part_count)


def _apply_window(x: Expr, window: Expr | None) -> Expr:
    if window is None:
        return x
    return move_axis(ops.multiply(move_axis(x, -2, -1), window), -1, -2)


def _add_mirrored_bins(x: Expr, length: Size) -> Expr:
    """Double each bin of `x` that also stands for its conjugate, which has an equal real effect."""
    bins = ops.reshape(make_index_table(x.shape[-2]), (x.shape[-2], 1))
    is_mirrored = ops.bitwise_and(ops.greater(bins, 0), ops.less(ops.multiply(bins, 2), length))
    return ops.multiply(x, ops.add(ops.cast(is_mirrored, x.dtype), 1))


def _pad_samples(x: Expr, length: int) -> Expr:
    return pad(x, [*[(0, 0)] * (x.ndim - 2), (0, length - x.shape[-2]), (0, 0)])


def _is_smooth(length: int) -> bool:
    """Return whether every prime factor of `length` can be a radix."""
    for factor in range(2, MAX_RADIX + 1):
        while length % factor == 0:
            length //= factor
    return length == 1


def _choose_radix(transform: Transform, input_count: int) -> int | None:
    """Return the factor of the length to transform first, or None if one matmul is faster."""
    length = transform.length
    if input_count * transform.bin_count * transform.part_count <= MAX_DIRECT_COST * length:
        return None
    level_count = max(math.ceil(math.log2(length) / math.log2(PREFERRED_RADIX)), 2)
    factors = [n for n in range(2, min(length, MAX_RADIX + 1)) if length % n == 0]
    ideal = length ** (1 / level_count) * 0.99  # A tie goes to the smaller factor.
    return min(factors, key=lambda n: abs(math.log(n / ideal)), default=None)


def _make_roots(transform: Transform, rows: Array, columns: Array) -> Array:
    """Return the roots of unity of `transform`, to the power of each row times each column."""
    turns = np.outer(rows, columns) % transform.length / transform.length
    roots = np.exp(transform.sign * 2j * np.pi * turns)
    # Exact zeros keep the imaginary parts of a real signal's first and middle bins at 0.
    return np.asarray(np.where(4 * turns % 1 == 0, roots.round(), roots))


def _make_dft_matrix(transform: Transform, part_count: int) -> Array:
    """Return the real matrix of `transform`, with the axes (part, sample, bin, part of the bin)."""
    roots = _make_roots(transform, np.arange(transform.length), np.arange(transform.bin_count))
    bins = np.stack([roots, 1j * roots][:part_count]) * transform.scale
    return np.stack([bins.real, bins.imag][: transform.part_count], -1)


def _compute_smooth_dft(x: Expr, transform: Transform, window: Expr | None = None) -> Expr:
    """Apply `transform` by Cooley and Tukey's decimation in frequency."""
    *batch, sample_count, part_count = x.shape
    part_count = sizes.to_static(part_count, "the last axis of a signal")
    radix = _choose_radix(transform, sizes.get_max(sample_count) * part_count)
    if radix is None:
        x = _pad_samples(x, sizes.get_max(sample_count))
        return _apply_dft_matrix(x, transform, is_interleaved=True, window=window)
    row_count = sizes.compute_product(batch)
    x = move_axis(_pad_samples(_apply_window(x, window), transform.length), -1, -2)
    rest = transform
    radices: list[int] = []
    while radix is not None:
        length = rest.length // radix
        x = ops.reshape(x, (row_count * math.prod(radices), part_count * radix, length))
        matrix = _make_dft_matrix(Transform(radix, rest.sign, radix), part_count)
        x = ops.matmul(const(matrix.reshape(part_count * radix, -1).T, x.dtype), x)
        x = _apply_twiddles(ops.reshape(x, (x.shape[0], radix, 2, length)), rest)
        rest = replace(rest, length=length, bin_count=sizes.ceildiv(rest.bin_count, radix))
        radices.append(radix)
        part_count, radix = 2, _choose_radix(rest, 2 * length)
    x = _apply_dft_matrix(move_axis(x, -2, -1), rest, is_interleaved=False)
    # Each level has produced one digit of a bin's index, the least significant first.
    digits = ops.reshape(x, (row_count, *radices, rest.bin_count, rest.part_count))
    ordered = ops.transpose(digits, (0, *range(digits.ndim - 2, 0, -1), digits.ndim - 1))
    bins = ops.reshape(ordered, (*batch, math.prod(radices) * rest.bin_count, rest.part_count))
    return ops.slice_axis(bins, -2, 0, transform.bin_count)


def _apply_dft_matrix(
    x: Expr, transform: Transform, is_interleaved: bool, window: Expr | None = None
) -> Expr:
    """Apply `transform` as one matmul. `is_interleaved` says how the parts of `x` are stored.

    `window` scales the matrix. Fused multiply-adds then almost never cancel to exactly 0, which
    would be NaN in a model that computes a phase as atan(imaginary / real).
    """
    batch, (sample_count, part_count) = x.shape[:-2], sizes.to_static_shape(x.shape[-2:], "a DFT")
    matrix: Expr = const(_make_dft_matrix(transform, part_count)[:, :sample_count], x.dtype)
    if window is not None:
        matrix = ops.multiply(matrix, ops.reshape(window, (sample_count, 1, 1)))
    x, matrix = (x, move_axis(matrix, 0, 1)) if is_interleaved else (move_axis(x, -1, -2), matrix)
    depth, bin_shape = sample_count * part_count, matrix.shape[2:]
    rows = ops.reshape(x, (sizes.compute_product(batch), depth))
    product = ops.matmul(rows, ops.reshape(matrix, (depth, sizes.compute_product(bin_shape))))
    return ops.reshape(product, (*batch, *bin_shape))


def _apply_twiddles(x: Expr, transform: Transform) -> Expr:
    """Multiply each element (row, q, part, j) of `x` by the root of unity to the power q * j."""
    radix, _, length = sizes.to_static_shape(x.shape[1:], "a DFT")
    inner = length
    if transform.length > MAX_TWIDDLE_COUNT:
        inner = next(n for n in range(math.isqrt(length), length + 1) if length % n == 0)
    outer = length // inner
    y = ops.reshape(x, (*x.shape[:-1], outer, inner))
    for columns in (np.arange(inner)[None], inner * np.arange(outer)[:, None]):
        if columns.size > 1:
            roots = _make_roots(transform, np.arange(radix), columns)
            roots = roots.reshape(radix, 1, *columns.shape)
            sines = const(np.concatenate([-roots.imag, roots.imag], 1), x.dtype)
            y = ops.add(
                ops.multiply(y, const(roots.real, x.dtype)), ops.multiply(flip(y, [2]), sines)
            )
    return ops.reshape(y, x.shape)


def _make_chirp(indices: Expr, length: Size, sign: int) -> Complex:
    """Return exp(`sign` * 1j * pi * `indices`**2 / `length`) in float64."""
    phases = ops.mod(ops.multiply(indices, indices), 2 * length)
    step = ops.divide(sign * math.pi, make_size_scalar(length, "float64"))
    angles = ops.multiply(ops.cast(phases, "float64"), step)
    return Complex(ops.cos(angles), ops.sin(angles))


def _compute_chirp_dft(
    x: Expr, length: Size, sign: int, bin_count: Size, norm_power: float
) -> Expr:
    """Compute a DFT of any `length` as a circular convolution, by Bluestein's algorithm."""

    def cast_parts(z: Complex) -> Complex:
        return z.map_parts(lambda part: ops.cast(part, x.dtype))

    max_bin_count = sizes.get_max(bin_count)
    min_size = max(sizes.get_max(x.shape[-2]), 1) + max_bin_count - 1
    size = min(n << (sizes.ceildiv(min_size, n) - 1).bit_length() for n in (4, 5, 6))
    forward, backward = Transform(size, -1, size), Transform(size, 1, max_bin_count, scale=1 / size)
    distances = np.arange(size) - size * (np.arange(size) >= max_bin_count)
    kernel = conjugate(_make_chirp(const(distances), length, sign))
    if not isinstance(length, int):  # Otherwise it is a constant, which float64 makes exact.
        kernel = cast_parts(kernel)
    kernel = cast_parts(Complex.from_pairs(_compute_smooth_dft(kernel.to_pairs(), forward)))
    chirp = cast_parts(_make_chirp(make_index_table(x.shape[-2]), length, sign))
    signal = compute_product(select(x, -1, 0) if x.shape[-1] == 1 else Complex.from_pairs(x), chirp)
    spectrum = Complex.from_pairs(_compute_smooth_dft(signal.to_pairs(), forward))
    convolved = _compute_smooth_dft(compute_product(spectrum, kernel).to_pairs(), backward)
    scale = ops.power(make_size_scalar(length, "float64"), -norm_power)
    chirp = compute_product(_make_chirp(make_index_table(bin_count), length, sign), scale)
    bins = Complex.from_pairs(ops.slice_axis(convolved, -2, 0, bin_count))
    return compute_product(bins, cast_parts(chirp)).to_pairs()


def add_overlapping_frames(frames: Expr, step: int) -> Expr:
    """Sum `frames`, [..., count, length], into a signal in which frame n starts at n * `step`."""
    *batch, count, length = frames.shape
    segment_count = sizes.ceildiv(sizes.to_static(length, "the frame length"), step)
    total = full((), 0, frames.dtype)
    for index in range(segment_count):
        segment = ops.slice_axis(frames, -1, index * step, (index + 1) * step)
        pads = [(index, segment_count - 1 - index), (0, step - segment.shape[-1])]
        total = ops.add(total, pad(segment, [*[(0, 0)] * len(batch), *pads]))
    signal = ops.reshape(total, (*batch, total.shape[-2] * step))
    return ops.slice_axis(signal, -1, 0, (count - 1) * step + length)

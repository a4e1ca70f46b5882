"""Fourier transforms. A complex tensor is a `Complex`."""

from collections.abc import Sequence

from relay_like import ops
from relay_like.frontend.decompose.movement import move_axis, pad, select, unsqueeze
from relay_like.frontend.decompose.signals import fourier
from relay_like.frontend.decompose.signals.complex_numbers import Complex
from relay_like.frontend.decompose.tables import make_index_table
from relay_like.frontend.decompose.values import full
from relay_like.frontend.pytorch.converter import Converter, NodeContext, cast_operand
from relay_like.ir.expr import Expr
from tir import Size, sizes


def _transform_axis(
    x: Complex | Expr,
    dim: int,
    normalization: int,
    inverse: bool,
    onesided: bool = False,
    length: Size | None = None,
) -> Expr:
    """Return the DFT of `x` along `dim`, with the result's parts along a new last axis.

    `normalization` is twice the power of the length by which the result is divided.
    """
    if isinstance(x, Complex):
        signal = x.map_parts(lambda part: move_axis(part, dim, -1)).to_pairs()
    else:
        signal = unsqueeze(move_axis(x, dim, -1), [-1])
    length = signal.shape[-2] if length is None else length
    y = fourier.compute_dft(signal, length, inverse, onesided, normalization / 2)
    return move_axis(y, -2, dim % (y.ndim - 1))


def _convert_fft_c2c(
    context: NodeContext, x: Complex, dims: Sequence[int], normalization: int, forward: bool
) -> Complex:
    for dim in dims:
        x = Complex.from_pairs(_transform_axis(x, dim, normalization, not forward))
    return x


def _convert_fft_r2c(
    context: NodeContext, x: Expr, dims: Sequence[int], normalization: int, onesided: bool
) -> Complex:
    z = Complex.from_pairs(_transform_axis(x, dims[-1], normalization, False, onesided))
    return _convert_fft_c2c(context, z, dims[:-1], normalization, forward=True)


def _convert_fft_c2r(
    context: NodeContext, x: Complex, dims: Sequence[int], normalization: int, length: Size
) -> Expr:
    z = _convert_fft_c2c(context, x, dims[:-1], normalization, forward=False)
    return select(_transform_axis(z, dims[-1], normalization, True, True, length), -1, 0)


def _convert_frequencies(context: NodeContext, n: Size, d: float = 1) -> Expr:
    """Return the frequency of each bin. A two-sided spectrum ends with the negative ones."""
    bins = make_index_table(context.shape[0])
    if "rfftfreq" not in str(context.node.target):
        bins = ops.where(ops.less(ops.multiply(bins, 2), n), bins, ops.subtract(bins, n))
    return ops.divide(ops.cast(bins, "float64"), ops.multiply(cast_operand(n, "float64"), float(d)))


def _convert_istft(
    context: NodeContext,
    x: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Expr | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Complex | Expr:
    """Invert `stft`. A window whose overlapping squares sum to 0 gives NaN, not an error."""
    step, width = hop_length or n_fft // 4, win_length or n_fft
    window = full((width,), 1, context.dtype) if window is None else window
    window = pad(
        ops.cast(window, context.dtype), [((n_fft - width) // 2, (n_fft - width + 1) // 2)]
    )
    spectra = x.map_parts(lambda part: move_axis(part, -2, -1))
    pairs = _transform_axis(spectra, -1, 1 if normalized else 2, True, not return_complex, n_fft)
    squares = ops.broadcast_to(ops.multiply(window, window), pairs.shape[-3:-1])
    envelope = fourier.add_overlapping_frames(squares, step)
    start, sample_count = n_fft // 2 if center else 0, context.shape[-1]
    stop = sizes.minimum(start + sample_count, envelope.shape[0])

    def restore_signal(frames: Expr) -> Expr:
        total = fourier.add_overlapping_frames(ops.multiply(frames, window), step)
        y = ops.divide(*(ops.slice_axis(part, -1, start, stop) for part in (total, envelope)))
        return pad(y, [*[(0, 0)] * (y.ndim - 1), (0, sample_count - y.shape[-1])])

    if return_complex:
        return Complex.from_pairs(pairs).map_parts(restore_signal)
    return restore_signal(select(pairs, -1, 0))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("fft_fftfreq", "fft_rfftfreq"), _convert_frequencies),
    "_fft_c2c": _convert_fft_c2c,
    "_fft_c2r": _convert_fft_c2r,
    "_fft_r2c": _convert_fft_r2c,
    "istft": _convert_istft,
}

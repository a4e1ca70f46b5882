"""Fourier transforms. A last axis of size 2 holds real and imaginary parts."""

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.movement import move_axis, unsqueeze
from relay_like.frontend.decompose.signals.fourier import compute_dft
from relay_like.frontend.decompose.values import Static, get_size, get_static_scalar
from relay_like.frontend.onnx.converter import Converter
from relay_like.ir.expr import Expr
from relay_like.ops.axes import normalize_axis


def _check_signal(x: Expr, axis: int) -> None:
    if axis >= x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise UserError(
            f"the signal has shape {x.shape} and axis={axis}, but that axis must precede a last "
            "axis of size 1 (real) or 2 (complex)"
        )


def convert_dft(
    x: Expr, length: Expr | None = None, axis: Static | None = None, *, inverse: int, onesided: int
) -> Expr:
    signal_axis = normalize_axis(-2 if axis is None else get_static_scalar(axis, "axis"), x.ndim)
    _check_signal(x, signal_axis)
    default_length = (
        2 * (x.shape[signal_axis] - 1) if inverse and onesided else x.shape[signal_axis]
    )
    dft_length = default_length if length is None else get_size(length, "length")
    signal = move_axis(x, signal_axis, -2)
    y = compute_dft(signal, dft_length, bool(inverse), bool(onesided), norm_power=bool(inverse))
    return move_axis(y, -2, signal_axis)


def convert_stft(
    x: Expr, step: Expr, window: Expr | None = None, length: Expr | None = None, *, onesided: int
) -> Expr:
    x = unsqueeze(x, [2]) if x.ndim == 2 else x
    _check_signal(x, 1)
    default_length = x.shape[1] if window is None else window.size
    dft_length = default_length if length is None else get_size(length, "frame length")
    frames = ops.unfold(x, 1, dft_length, get_static_scalar(step, "frame step"))
    if window is not None and window.shape != (dft_length,):
        raise UserError(f"the window has shape {window.shape}, but frame_length is {dft_length}")
    signals = move_axis(frames, -1, -2)
    return compute_dft(signals, dft_length, onesided=bool(onesided), window=window)


CONVERTERS: dict[str, Converter] = {"DFT": convert_dft, "STFT": convert_stft}

"""Generate a model's inputs, and the reference data that a kernel's candidates are checked on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

import tir
from autotune.tasks.task import ReferenceData, is_float
from loopwright_runtime import UserError
from loopwright_runtime.arrays import Array
from loopwright_runtime.measurement.random_inputs import make_random_array
from relay_like.tuning import evaluate_workload
from schedules import View, Workload

_MAX_COLOR_CHANNELS = 4
_SPECTRUM_EXPONENT = 1.4  # amplitude is proportional to frequency ** -exponent


def make_random_input(shape: Sequence[int], dtype: str, generator: np.random.Generator) -> Array:
    """Return a pseudo-random model input of `shape` and `dtype`.

    An image gets the spectrum of a photograph, since white noise would produce a different
    activation sparsity in the network.
    """
    noise = make_random_array(shape, dtype, generator)
    if len(shape) != 4 or not is_float(noise) or not noise.size:
        return noise
    channels, pixels = (1, (2, 3)) if shape[1] <= _MAX_COLOR_CHANNELS else (3, (1, 2))
    if (
        shape[channels] > _MAX_COLOR_CHANNELS
        or min(shape[axis] for axis in pixels) <= _MAX_COLOR_CHANNELS
    ):
        return noise
    frequency = np.hypot(*np.ix_(*(np.fft.fftfreq(shape[axis]) for axis in pixels)))
    frequency[0, 0] = np.inf
    spectrum = np.fft.fft2(noise.astype(np.float32), axes=pixels)
    spectrum /= np.expand_dims(frequency**_SPECTRUM_EXPONENT, (0, channels))
    image = np.fft.ifft2(spectrum, axes=pixels).real
    return np.asarray(image / image.std(), noise.dtype)


def resize_cyclically(array: Array, shape: Sequence[int]) -> Array:
    """Return `array` cropped or repeated along each axis to `shape`, or zeros if it is empty."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, extent in enumerate(shape):
        if extent != array.shape[axis]:
            array = array.take(np.arange(extent), axis, mode="wrap")
    return array


def make_typical_operands(
    workload: Workload, inputs: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """Return inputs and results of `workload` at the typical sizes, from `inputs` of any sizes.

    Integers are replaced if they are not valid indices or divisors at the typical sizes.
    """
    workload = tir.specialize_to_typical(workload)
    resized = list(map(_resize_to_view, inputs, workload.inputs, strict=True))

    def fill_integers(value: int) -> list[Array]:
        return [
            x if is_float(x) or view.constant else np.full_like(x, value)
            for x, view in zip(resized, workload.inputs, strict=True)
        ]

    for arrays in (resized, fill_integers(0)):
        with suppress(UserError):
            return arrays, evaluate_workload(workload, arrays)
    return fill_integers(1), evaluate_workload(workload, fill_integers(1))


def _resize_to_view(array: Array, view: View) -> Array:
    """Return `array` resized to `view`, with equal values wherever the view repeats an element."""
    span = view.layout.span
    result = replace(view.layout, offset=-span.start).make_array_view(
        np.zeros(len(span), view.dtype)
    )
    result[...] = resize_cyclically(array, view.typical_shape)
    return result


def make_reference_data(
    workload: Workload, inputs: Sequence[Array], results: Sequence[Array]
) -> ReferenceData:
    """Return the reference data of `workload`, from the traced `inputs` and `results`.

    Constant or non-finite inputs are replaced, since they would mask an incorrect kernel and
    overstate the speed of a kernel that skips zeros. The arrays have the typical sizes.
    """
    workload = tir.specialize_to_typical(workload)
    generator = np.random.default_rng(0)
    nondegenerate = [
        _make_nondegenerate_input(array, view, generator)
        for array, view in zip(inputs, workload.inputs, strict=True)
    ]
    if any(new is not old for new, old in zip(nondegenerate, inputs, strict=True)):
        results = evaluate_workload(workload, nondegenerate)
    return ReferenceData.from_arrays(
        (workload.inputs, workload.outputs), (nondegenerate, results), workload.flops
    )


def _make_nondegenerate_input(array: Array, view: View, generator: np.random.Generator) -> Array:
    stored = array[tuple(slice(None if stride else 1) for stride in view.strides)]
    if not is_float(array) or stored.size <= 1:
        return array
    low, high = float(stored.min()), float(stored.max())
    if -np.inf < low < high < np.inf:
        return array
    noise = make_random_array(stored.shape, view.dtype, generator)
    is_usable = np.isfinite(stored) & (low != high)
    return np.broadcast_to(np.where(is_usable, stored, np.abs(noise)), array.shape)

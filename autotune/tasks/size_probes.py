"""Smaller and larger sizes of a dynamic kernel, at which a tuned schedule must not be slower."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

import tir
from autotune.tasks.reference import resize_cyclically
from autotune.tasks.task import Configuration, ReferenceData, SizeProbe
from loopwright_runtime.arrays import Array
from schedules import View, Workload
from schedules.size_samples import sample_symbols
from tir import sizes
from tir.ir.sizes import Symbol

VariantSelector = Callable[[Mapping[Symbol, int], Configuration], Configuration]

# Positions are as for `sample_symbols`.
_SMALLER_POSITIONS = (-1.0, -0.5)
_LARGER_POSITIONS = (1.0, 0.75, 0.5, 0.375, 0.25, 0.125)
# A larger probe has at most this multiple of the typical flops, unless it is cheap anyway.
_MAX_FLOPS_RATIO = 16
_CHEAP_FLOPS = 1 << 22


def make_size_probes(
    workload: Workload,
    inputs: Sequence[Array],
    select_variant: VariantSelector = lambda bindings, configuration: configuration,
) -> tuple[SizeProbe, ...]:
    """Return the probes of `workload`, whose data repeats or crops the typical `inputs`."""
    if not tir.find_size_symbols(workload):
        return ()
    max_flops = max(_MAX_FLOPS_RATIO * workload.flops, _CHEAP_FLOPS)
    larger = [sample_symbols(workload, position) for position in _LARGER_POSITIONS]
    affordable = (
        bindings
        for bindings in larger
        if sizes.substitute_symbols(workload.count_flops(), bindings) <= max_flops
    )
    samples = [sample_symbols(workload, position) for position in _SMALLER_POSITIONS]
    distinct = {tuple(x.values()): x for x in [*samples, next(affordable, larger[-1])]}
    timed = (
        SizeProbe(
            partial(_make_probe_data, workload, inputs, bindings), partial(select_variant, bindings)
        )
        for bindings in distinct.values()
        if any(value != symbol.typical for symbol, value in bindings.items())
    )
    return (*timed, SizeProbe(None, partial(select_variant, larger[0])))


def _make_probe_data(
    workload: Workload, inputs: Sequence[Array], bindings: Mapping[Symbol, int]
) -> ReferenceData:
    """Return `inputs` resized for `bindings`, without expected outputs.

    The reference implementation is too slow for large sizes.
    """
    input_views, output_views = tir.substitute_sizes((workload.inputs, workload.outputs), bindings)
    values = (
        list(map(_resize_input, inputs, input_views, strict=True)),
        [np.zeros((), view.dtype) for view in output_views],
    )
    data = ReferenceData.from_arrays((input_views, output_views), values, workload.flops)
    return data.make_unchecked(bindings)


def _resize_input(array: Array, view: View) -> Array:
    extents = zip(view.typical_shape, view.strides, strict=True)
    return resize_cyclically(array, [n if stride else min(n, 1) for n, stride in extents])

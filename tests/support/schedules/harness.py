"""Make workloads, run their schedules on raw memory, and compare with their definitions."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

import tir
from schedules import Conv, Epilogue, Matmul, Pool, View, make_schedule


def make_dense_view(*shape, constant=False):
    return View.from_shape(shape, constant=constant)


def make_bias_relu(out, residual=False):
    bias = View(out.shape, (*[0] * (len(out.shape) - 1), 1), constant=True, finite=True)
    total = Epilogue.make_result_symbol() + Epilogue.make_operand_symbol(0)
    if residual:
        return Epilogue(
            tir.maximum(total + Epilogue.make_operand_symbol(1), 0),
            (bias, make_dense_view(*out.shape)),
        )
    return Epilogue(tir.maximum(total, 0), (bias,))


def _compute_window_geometry(data, window, stride, dilation, pads):
    rank = len(data.shape) - 2
    window = (window,) * rank if isinstance(window, int) else window
    pads = pads or tuple((size // 2 * dilation,) * 2 for size in window)
    sizes = [
        (size + sum(pad) - (taps - 1) * dilation - 1) // stride + 1
        for size, pad, taps in zip(data.shape[1:-1], pads, window, strict=True)
    ]
    return window, (data.shape[0], *sizes), ((stride,) * rank, (dilation,) * rank, pads)


def make_conv(
    data, filters, window=3, stride=1, dilation=1, pads=None, groups=1, density=1.0, residual=False
):
    window, pixels, geometry = _compute_window_geometry(data, window, stride, dilation, pads)
    weight = make_dense_view(*window, data.shape[-1] // groups, filters, constant=True)
    out = make_dense_view(*pixels, filters)
    return Conv(data, weight, out, *geometry, groups, make_bias_relu(out, residual), density)


def make_pool(data, kind="max", window=3, stride=2, dilation=1, pads=None):
    window, pixels, geometry = _compute_window_geometry(data, window, stride, dilation, pads)
    return Pool(data, make_dense_view(*pixels, data.shape[-1]), kind, window, *geometry)


def make_matmul(a, b, density=1.0):
    out = make_dense_view(*a.shape[:-1], b.shape[-1])
    return Matmul(a, b, out, make_bias_relu(out), density)


def view_memory(memory, view):
    """Return the flat array `memory` with the shape, strides and dtype of `view`."""
    items = memory.view(view.dtype)
    bits = items.view(f"u{items.itemsize}")
    strides = [stride * items.itemsize for stride in view.strides]
    return as_strided(bits, view.shape, strides).view(view.dtype)


def make_random_memory(workload, seed=0):
    """Return a flat array per input of `workload`. The first has about its `density`."""
    rng = np.random.default_rng(seed)
    spans = [
        1 + sum((n - 1) * s for n, s in zip(v.shape, v.strides, strict=True))
        for v in workload.inputs
    ]
    memory = [
        rng.integers(0, 256, span).astype(view.dtype)
        if view.dtype.endswith("int8")
        else rng.standard_normal(span, np.float32).astype(view.dtype)
        for span, view in zip(spans, workload.inputs, strict=True)
    ]
    memory[0][rng.random(spans[0]) >= getattr(workload, "density", 1)] = 0
    return memory


def compute_expected(workload, memory):
    """Interpret the definition of `workload` on `memory`, and return its first output."""
    inputs, outputs = workload.make_definition()
    return tir.evaluate(
        outputs, {t: view_memory(m, t) for t, m in zip(inputs, memory, strict=True)}
    )[0]


def build_kernel(workload, configuration, memory, target="llvm", threads=2):
    """Return the kernel for `workload` under `configuration`, and its non-constant arguments."""
    s = make_schedule(workload, configuration, tir.Target.parse(target), threads)
    arrays = {t: view_memory(m, t) for t, m in zip(s.inputs, memory, strict=True)}
    constants = {t: array for t, array in arrays.items() if t.constant}
    kernel = tir.build(s, target, constants, threads)
    return kernel, [array for t, array in arrays.items() if not t.constant]


def view_output(workload, raw):
    """Return `raw`, the memory that a kernel wrote, in the output layout of `workload`."""
    return view_memory(raw.reshape(-1), workload.outputs[0])


def run_kernel(workload, configuration, memory, target="llvm", threads=2):
    kernel, arrays = build_kernel(workload, configuration, memory, target, threads)
    with kernel.model as model:
        return view_output(workload, model.run(kernel.make_feeds(*arrays))[0])


def assert_close(actual, expected, tolerance=2e-5):
    """Require equal non-finite values, and other errors within `tolerance` of the maximum."""
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    scale = np.abs(expected[finite]).max(initial=1e-30)
    np.testing.assert_allclose(actual[finite], expected[finite], rtol=0, atol=tolerance * scale)


def convert_operand_dtypes(workload, data, weight, pad_value=0):
    """Return `workload` with the operand dtypes `data` and `weight`, and no epilogue."""
    accumulator_dtype = "int32" if weight.endswith("int8") else "float32"
    first, second = ("data", "weight") if isinstance(workload, Conv) else ("a", "b")
    views = {
        name: replace(getattr(workload, name), dtype=dtype)
        for name, dtype in ((first, data), (second, weight), ("out", accumulator_dtype))
    }
    return replace(
        workload,
        **views,
        epilogue=Epilogue(),
        accumulator_dtype=accumulator_dtype,
        pad_value=pad_value,
    )

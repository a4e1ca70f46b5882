"""The kernels that compute index and weight tables for run-time sizes."""

import numpy as np
import pytest

import relay_like
from relay_like import Dim, Module, const, ops, var
from relay_like.frontend.decompose import resize
from tests.support.relay_like.onnx_models import make_random_array, parse_model, run_onnxruntime
from tests.support.tolerance import assert_close

RESIZE = 's = Constant<value_floats=[1.0, 1.0, 2.0, 2.0]>() y = Resize<mode="linear">(x, , s)'
POOL = "y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)"


@pytest.mark.parametrize(("body", "table_kernel_count"), [(RESIZE, 6), (POOL, 2)])
def test_tables_need_few_kernels(body, table_kernel_count):
    model = parse_model(f"(float[1, 2, h, w] x) => (float[1, 2, ?, ?] y) {{ {body} }}")
    module, params = relay_like.from_onnx(model, dims={"h": Dim(1, 20), "w": Dim(1, 40)})
    library = relay_like.build(module, params=params)
    kernels = library.description["entries"][0]["kernels"]
    assert sum(len(kernel["shape"]) < 4 for kernel in kernels) == table_kernel_count
    compiled = library.load()
    for height, width in ((1, 1), (2, 17), (20, 40)):
        feeds = {"x": make_random_array(1, 2, height, width)}
        assert_close(compiled.run(feeds), run_onnxruntime(model, feeds))


def test_coordinate_just_below_an_integer_reads_both_neighbors():
    length = Dim(3, 9)
    x = var("x", (length,), "float64")
    coordinates = const(np.nextafter([0.0, 1.0, 2.0], -1))
    run_time_coordinates = ops.minimum(coordinates, ops.size_tensor(length, "float64"))
    y = resize.interpolate_axes(x, {0: run_time_coordinates}, resize.LINEAR, {})
    values = make_random_array(5, dtype="float64")
    (actual,) = relay_like.evaluate(Module.of([x], y), None, {"x": values})
    np.testing.assert_allclose(actual, values[:3], 1e-12)

"""LogSoftmax and ReduceLogSumExp keep their relative precision for results near 0."""

import numpy as np
import pytest

import relay_like
from tests.support.relay_like.onnx_models import make_single_node_model

ROWS = [
    [0, -18, -20],
    [-45, 0, -40],
    [0, 0, -1],
    [3, 3, 3],
    [-np.inf, 0, -30],
    [-np.inf, -np.inf, -np.inf],
    [np.inf, 0, 1],
    [np.nan, 0, 1],
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("operator", ["LogSoftmax", "ReduceLogSumExp"])
def test_each_element_matches_the_float64_reference(operator, dtype, tolerance):
    x = np.array(ROWS)
    with np.errstate(invalid="ignore"):
        if operator == "LogSoftmax":
            model, feeds = make_single_node_model(operator, x.astype(dtype))
            shifted = x - x.max(1, keepdims=True)
            expected = shifted - np.logaddexp.reduce(shifted, 1, keepdims=True)
        else:
            model, feeds = make_single_node_model(operator, x.astype(dtype), [1])
            expected = np.logaddexp.reduce(x, 1, keepdims=True)
    with relay_like.build(*relay_like.from_onnx(model)).load() as compiled:
        np.testing.assert_allclose(compiled.run(feeds)[0], expected, rtol=tolerance)


@pytest.mark.parametrize("axis", [0, 1])
def test_log_cumsum_exp_spans_any_range_of_magnitudes(axis):
    x = np.random.default_rng(0).normal(0, 3, (6, 3000)).astype("float32")
    x[1] += np.linspace(-2000, 2000, 3000)
    x[2, :5], x[3, 7], x[4, 9] = -np.inf, np.inf, np.nan
    x = np.ascontiguousarray(x if axis else x.T)
    model, feeds = make_single_node_model("LogCumSumExp", x, opset=29, axis=axis)
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x.astype("float64"), axis)
    with relay_like.build(*relay_like.from_onnx(model)).load() as compiled:
        np.testing.assert_allclose(compiled.run(feeds)[0], expected, rtol=1e-6, atol=1e-6)

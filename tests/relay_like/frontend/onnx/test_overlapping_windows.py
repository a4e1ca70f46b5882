"""Window, padding and resize operators whose decomposition depends on their sizes."""

import math

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import relay_like
from relay_like import Dim
from tests.support.relay_like.onnx_models import (
    evaluate_model,
    make_random_array,
    make_single_node_model,
    parse_model,
    run_onnxruntime,
)
from tests.support.tolerance import assert_close


@pytest.mark.parametrize(
    ("image", "block", "strides", "dilations", "pads"),
    [
        ([9, 8], [3, 2], [1, 1], [1, 1], [1, 0, 2, 1]),
        ([9, 12], [3, 4], [3, 4], [1, 1], [0, 0, 0, 0]),
        ([11, 10], [5, 1], [2, 3], [1, 1], [0, 1, 1, 0]),
        ([11, 13], [3, 4], [2, 3], [2, 3], [1, 1, 0, 2]),
        ([5, 6, 7], [2, 3, 2], [1, 2, 3], [2, 1, 1], [0, 1, 0, 1, 0, 0]),
        ([3, 90], [2, 70], [1, 1], [1, 1], [0, 2, 0, 1]),
    ],
)
def test_col2im(image, block, strides, dilations, pads):
    rank = len(image)
    axes = zip(image, block, strides, dilations, pads[:rank], pads[rank:], strict=True)
    counts = [(n + a + b - (taps - 1) * d - 1) // s + 1 for n, taps, s, d, a, b in axes]
    x = make_random_array(2, 3 * math.prod(block), math.prod(counts))
    geometry = {"strides": strides, "dilations": dilations, "pads": pads}
    model, feeds = make_single_node_model("Col2Im", x, image, block, **geometry)
    assert_close(evaluate_model(model, feeds), ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_border_padding_of_long_rows(mode):
    model, _ = make_single_node_model("Pad", make_random_array(3, 20), [1, 5, 0, 23], mode=mode)
    with relay_like.build(*relay_like.from_onnx(model, {"x": (3, Dim(2, 40))})).load() as loaded:
        for length in (2, 7, 40):
            x = make_random_array(3, length)
            np.testing.assert_array_equal(
                loaded.run({"x": x})[0], np.pad(x, [(1, 0), (5, 23)], mode)
            )


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "options", [{}, {"strides": [2, 1], "ceil_mode": 1}, {"dilations": [1, 2]}]
)
def test_large_overlapping_windows_are_pooled_by_axis(operator, options):
    x = make_random_array(1, 2, 40, 37)
    model, feeds = make_single_node_model(
        operator, x, kernel_shape=[13, 9], pads=[6, 2, 3, 4], **options
    )
    assert str(relay_like.from_onnx(model)[0]).count("pool(") == 2
    assert_close(evaluate_model(model, feeds), run_onnxruntime(model, feeds))


def test_nearest_resize_to_a_much_smaller_size():
    model, _ = make_single_node_model(
        "Resize", make_random_array(1, 2, 50, 90), None, None, [1, 2, 7, 6]
    )
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_param = f"size{dim.dim_value}"
    for sizes in ((50, 91), (Dim(1, 60), Dim(1, 100, typical=90))):
        feeds = {"x": make_random_array(1, 2, 50, 91)}
        actual = evaluate_model(model, feeds, shape={"x": (1, 2, *sizes)})
        assert_close(actual, run_onnxruntime(model, feeds))


def test_byte_padding_alone_and_fused():
    model = parse_model(
        """(uint8[n, 41] x) => (uint8[] alone, float[] fused)
        <int64[4] pads = {1, 9, 2, 0}, int64[4] others = {0, 3, 0, 5}, uint8 value = {7}> {
            alone = Pad(x, pads, value)
            padded = Pad(x, others, value)
            fused = Cast<to=1>(padded)
        }"""
    )
    with relay_like.build(*relay_like.from_onnx(model, dims={"n": Dim(0, 9)})).load() as loaded:
        for count in (0, 1, 9):
            x = np.arange(count * 41).reshape(count, 41).astype("uint8")
            alone, fused = (
                np.pad(x, p, constant_values=7) for p in ([(1, 2), (9, 0)], [(0, 0), (3, 5)])
            )
            assert_close(loaded.run({"x": x}), [alone, fused.astype("float32")])

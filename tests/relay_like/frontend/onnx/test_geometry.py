"""Windows, padding, resizing and slicing, at random sizes, against independent references."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import relay_like
from tests.support.relay_like.onnx_models import (
    assert_matches_onnxruntime,
    evaluate_model,
    make_random_array,
    make_single_node_model,
    run_onnxruntime,
)
from tests.support.tolerance import assert_close

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
few_examples = settings(max_examples=20)


def draw_integers(data, length, low, high):
    return data.draw(st.lists(st.integers(low, high), min_size=length, max_size=length))


def draw_geometry(data, auto_pad, dilate=True):
    rank = data.draw(st.integers(1, 3))
    kernel = draw_integers(data, rank, 1, 4)
    dilations = draw_integers(data, rank, 1, 3 if dilate else 1)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    sizes = [
        span + extra for span, extra in zip(spans, draw_integers(data, rank, 0, 4), strict=True)
    ]
    attributes = {
        "kernel_shape": kernel,
        "dilations": dilations,
        "strides": draw_integers(data, rank, 1, 3),
    }
    if auto_pad == "NOTSET":
        attributes["pads"] = [data.draw(st.integers(0, taps - 1)) for taps in kernel * 2]
    return sizes, attributes | {"auto_pad": auto_pad}


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@few_examples
@given(st.data(), st.integers(1, 2))
def test_conv_matches_reference(auto_pad, data, group):
    sizes, attributes = draw_geometry(data, auto_pad)
    weight = make_random_array(2 * group, 2, *attributes["kernel_shape"])
    x = make_random_array(1, 2 * group, *sizes)
    model, feeds = make_single_node_model(
        "Conv", x, weight, make_random_array(2 * group), group=group, **attributes
    )
    if "SAME" in auto_pad and max(attributes["dilations"]) > 1:  # ONNX Runtime rejects these.
        assert_close(evaluate_model(model, feeds), ReferenceEvaluator(model).run(None, feeds))
    else:
        assert_matches_onnxruntime(model, feeds)


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@few_examples
@given(st.data(), st.integers(1, 2), st.booleans())
def test_conv_transpose_matches_onnxruntime(auto_pad, data, group, by_shape):
    sizes, attributes = draw_geometry(data, auto_pad)
    kernel, strides = attributes["kernel_shape"], attributes["strides"]
    if "SAME" in auto_pad:  # ONNX Runtime gives less than the standard's size otherwise.
        assume(all(taps >= stride for taps, stride in zip(kernel, strides, strict=True)))
    attributes["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in strides]
    operands = (
        make_random_array(2, 2 * group, *sizes),
        make_random_array(2 * group, 3, *kernel),
        make_random_array(3 * group),
    )
    model, feeds = make_single_node_model("ConvTranspose", *operands, group=group, **attributes)
    if by_shape:
        attributes.pop("pads", None)
        attributes["output_shape"] = run_onnxruntime(model, feeds)[0].shape[2:]
        model, feeds = make_single_node_model("ConvTranspose", *operands, group=group, **attributes)
    assert_matches_onnxruntime(model, feeds)


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@few_examples
@given(st.data(), st.booleans(), st.booleans())
def test_max_and_average_pool_match_onnxruntime(auto_pad, data, ceil_mode, flag):
    sizes, attributes = draw_geometry(data, auto_pad, dilate="SAME" not in auto_pad and not flag)
    if "SAME" in auto_pad:  # ONNX Runtime pads by a negative amount otherwise.
        assume(np.greater_equal(attributes["kernel_shape"], attributes["strides"]).all())
    attributes["ceil_mode"] = int(ceil_mode and auto_pad == "NOTSET")
    x = make_random_array(2, 2, *sizes).round()  # Rounding makes ties for the maximum.
    assert_matches_onnxruntime(
        *make_single_node_model("MaxPool", x, outputs=2, storage_order=flag, **attributes)
    )
    assert_matches_onnxruntime(
        *make_single_node_model("AveragePool", x, count_include_pad=flag, **attributes)
    )


TRANSFORMATIONS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@settings(max_examples=50)
@given(st.data(), st.sampled_from(TRANSFORMATIONS), st.sampled_from(ROUNDINGS), st.booleans())
def test_resize_matches_onnxruntime(mode, data, transformation, rounding, by_sizes):
    x = make_random_array(1, 2, *draw_integers(data, 2, 4, 14))
    scales = np.array([1, 1, *np.array(draw_integers(data, 2, 3, 30)) / 10], np.float32)
    sizes = np.array([1, 2, *draw_integers(data, 2, 1, 20)])
    assume(by_sizes or (np.floor(scales * x.shape) != x.shape)[2:].all())
    target = (None, sizes) if by_sizes else (scales,)
    attributes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    assert_matches_onnxruntime(
        *make_single_node_model("Resize", x, None, *target, mode=mode, **attributes)
    )


def test_integer_scale_nearest_resize_emits_no_gather():
    model, _ = make_single_node_model(
        "Resize", make_random_array(1, 2, 3, 3), None, np.float32([1, 1, 2, 3])
    )
    assert "take" not in str(relay_like.from_onnx(model)[0])


@few_examples
@given(st.data(), st.sampled_from(["constant", "edge", "reflect", "wrap"]))
def test_pad_matches_numpy(data, mode):
    x, pads = make_random_array(*draw_integers(data, 2, 1, 4)), draw_integers(data, 4, 0, 7)
    expected = np.pad(x, list(zip(pads[:2], pads[2:], strict=True)), mode)
    assert_close(evaluate_model(*make_single_node_model("Pad", x, pads, mode=mode)), [expected])


@few_examples
@given(st.data(), st.sampled_from(["constant", "edge"]))
def test_negative_pads_crop(data, mode):
    assert_matches_onnxruntime(
        *make_single_node_model(
            "Pad", make_random_array(5, 6), draw_integers(data, 4, -2, 2), mode=mode
        )
    )


@settings(max_examples=60)
@given(st.data(), st.integers(-3, 3).filter(bool))
def test_slice_matches_onnxruntime(data, step):
    start, end = draw_integers(data, 2, -8, 8)
    assert_matches_onnxruntime(
        *make_single_node_model("Slice", make_random_array(2, 5), [start], [end], [-1], [step])
    )


@few_examples
@given(st.lists(st.integers(-5, 4), max_size=4))
def test_gather_with_constant_indices_matches_numpy(indices):
    x, index_array = make_random_array(2, 5, 3), np.array(indices, np.int64)
    assert_close(
        evaluate_model(*make_single_node_model("Gather", x, index_array, axis=1)),
        [x[:, index_array]],
    )


@settings(max_examples=60)
@given(st.data(), st.lists(st.text("abcD", max_size=3), min_size=1, max_size=3), st.booleans())
def test_einsum_matches_numpy(data, terms, is_explicit):
    sizes = dict(zip("abcD", draw_integers(data, 4, 1, 3), strict=True))
    batches = [data.draw(st.sampled_from([(), (2,), (1,), (3, 1), (3, 2)])) for _ in terms]
    operands = [
        make_random_array(*b, *(sizes[k] for k in t)) for b, t in zip(batches, terms, strict=True)
    ]
    equation = ",".join("..." * bool(b) + t for b, t in zip(batches, terms, strict=True))
    if is_explicit:
        labels = data.draw(st.permutations(sorted(set("".join(terms)))))
        equation += " -> " + "".join(labels[: data.draw(st.integers(0, 3))]) + "..."
    expected = np.asarray(np.einsum(equation, *operands))
    assert_close(
        evaluate_model(*make_single_node_model("Einsum", *operands, equation=equation)), [expected]
    )


@settings(max_examples=8)
@given(st.integers(200, 3000), st.integers(1, 20), st.booleans())
def test_top_k_is_stable_on_long_axis(extent, k, largest):
    x = (make_random_array(extent, 2) * 3).round()  # Rounding makes ties.
    assert_matches_onnxruntime(
        *make_single_node_model("TopK", x, [k], axis=0, largest=largest, outputs=2)
    )

"""ONNX operators on symbolic sizes, against ONNX Runtime and the static import."""

import numpy as np
import pytest

import relay_like
from relay_like import Dim, from_onnx
from relay_like.ir.expr import Call, list_nodes
from relay_like.ops.views import View
from tests.support.relay_like.onnx_models import (
    evaluate_model,
    make_random_array,
    make_single_node_model,
    parse_model,
    run_onnxruntime,
    sample_shapes,
)
from tests.support.tolerance import assert_close

IMAGE = (Dim(1, 3), 4, Dim(5, 12), Dim(6, 17))
SIGNAL = (Dim(1, 3), 4, Dim(6, 40))
SEQUENCE = (Dim(1, 3), Dim(1, 19), 8)
KERNEL = make_random_array(4, 4, 3, 3)
CHANNELS = make_random_array(4)


def make_case(op_type, shape, *constants, **attributes):
    label = "-".join([op_type, *(f"{k}={v}" for k, v in attributes.items())])
    return pytest.param(op_type, shape, constants, attributes, id=label)


CASES = [
    make_case("Conv", IMAGE, KERNEL, strides=[2, 3], dilations=[2, 1], pads=[1, 0, 2, 1]),
    *(
        make_case(op_type, IMAGE, *weights, auto_pad=mode, kernel_shape=[3, 3], strides=[2, 3])
        for op_type, weights in (("Conv", [KERNEL]), ("MaxPool", []), ("AveragePool", []))
        for mode in ("SAME_UPPER", "SAME_LOWER")
    ),
    make_case("AveragePool", IMAGE, auto_pad="SAME_UPPER", kernel_shape=[2, 2], strides=[2, 2]),
    *(
        make_case(
            "AveragePool",
            IMAGE,
            kernel_shape=[3, 2],
            strides=[2, 3],
            pads=[1, 0, 1, 1],
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )
        for ceil_mode in (0, 1)
        for count_include_pad in (0, 1)
    ),
    make_case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 3], ceil_mode=1),
    make_case("MaxPool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2], outputs=2),
    make_case("MaxPool", IMAGE, kernel_shape=[2, 2], storage_order=1, outputs=2),
    make_case("LpPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2]),
    make_case("GlobalAveragePool", IMAGE),
    make_case("GlobalMaxPool", IMAGE),
    make_case("ConvTranspose", IMAGE, KERNEL, strides=[2, 3], pads=[1] * 4, output_padding=[1, 0]),
    make_case("ConvTranspose", IMAGE, KERNEL, strides=[2, 2], auto_pad="SAME_UPPER"),
    make_case("ConvTranspose", SIGNAL, make_random_array(4, 2, 16), strides=[8], pads=[4, 4]),
    make_case("ConvTranspose", SIGNAL, make_random_array(4, 2, 2), strides=[5], dilations=[2]),
    *(
        make_case(
            "Resize", IMAGE, None, *target, mode=mode, coordinate_transformation_mode=transformation
        )
        for mode, transformation, target in [
            *(
                (mode, transformation, [np.float32([1, 1, 2, 1.5])])
                for mode in ("nearest", "linear")
                for transformation in ("half_pixel", "asymmetric", "align_corners")
            ),
            ("linear", "half_pixel_symmetric", [np.float32([1, 1, 0.6, 0.7])]),
            ("cubic", "pytorch_half_pixel", [np.float32([1, 1, 0.25, 3])]),
        ]
    ),
    *(
        make_case("Resize", IMAGE, None, None, np.array([7, 9]), axes=[2, 3], **attributes)
        for attributes in (
            {"mode": "nearest", "nearest_mode": "floor"},
            {"mode": "linear"},
            {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
        )
    ),
    make_case(
        "Resize",
        IMAGE,
        np.float32([0, 0, 0.2, -0.1, 1, 1, 0.9, 1.2]),
        np.float32([1, 1, 2, 2]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
    *(
        make_case("Pad", IMAGE, np.array([0, 0, 3, -1, 0, 0, 1, 4]), mode=mode)
        for mode in ("constant", "reflect", "edge")
    ),
    make_case("Pad", SIGNAL, np.array([0, 0, 2, 0, 0, 5]), mode="wrap"),
    make_case("InstanceNormalization", IMAGE, CHANNELS, CHANNELS),
    make_case("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=2),
    make_case("BatchNormalization", IMAGE, CHANNELS, CHANNELS, CHANNELS, np.abs(CHANNELS)),
    make_case("LayerNormalization", SEQUENCE, make_random_array(8), outputs=3),
    make_case("LRN", IMAGE, size=3),
    make_case("LogSoftmax", SEQUENCE, axis=1),
    make_case("Softmax", SEQUENCE, axis=1, opset=11),
    make_case("Hardmax", SEQUENCE, axis=1),
    make_case("ReduceLogSumExp", SEQUENCE, np.array([1])),
    make_case("Trilu", IMAGE, np.array(1), upper=0),
    make_case("CumSum", SEQUENCE, np.array(1), exclusive=1, reverse=1),
    make_case("ArgMax", SEQUENCE, axis=1),
    make_case("TopK", SIGNAL, np.array([3]), outputs=2),
    make_case("TopK", (2, Dim(300, 700)), np.array([3]), outputs=2),
    make_case("DepthToSpace", IMAGE, blocksize=2),
    make_case("SpaceToDepth", (1, 2, 2 * Dim(1, 5), 2 * Dim(1, 4)), blocksize=2),
    make_case("Tile", SEQUENCE, np.array([2, 3, 1])),
    make_case("Flatten", IMAGE, axis=3),
    make_case("Split", SIGNAL, axis=2, num_outputs=2, outputs=2),
    make_case("Gather", SEQUENCE, np.array(-1), axis=1),
    make_case("Gather", SIGNAL, np.array([0, -1, 3]), axis=2),
    make_case("Slice", SEQUENCE, *np.array([[-4], [2**63 - 1], [1], [2]])),
    make_case("Slice", SEQUENCE, *np.array([[-7], [-(2**63) + 1], [1], [-2]])),
    make_case("EyeLike", (Dim(1, 5), Dim(1, 7)), k=1),
    make_case("Einsum", IMAGE, CHANNELS, equation="nchw,c->nwh"),
    make_case("DynamicQuantizeLinear", SEQUENCE, outputs=3),
    make_case("STFT", (2, Dim(8, 40), 1), np.array(3), make_random_array(8)),
    make_case(
        "GridSample", (1, *IMAGE[1:]), make_random_array(1, 3, 3, 2), padding_mode="reflection"
    ),
]


@pytest.mark.parametrize(("op_type", "shape", "constants", "attributes"), CASES)
def test_operator_matches_references_over_its_range(op_type, shape, constants, attributes):
    cases = [
        make_single_node_model(op_type, make_random_array(*actual), *constants, **attributes)
        for actual in sample_shapes(shape)
    ]
    module, params = from_onnx(cases[0][0], shape={"x": shape})
    for model, feeds in cases:
        outputs = relay_like.evaluate(module, params, feeds)
        assert_close(outputs, evaluate_model(model, feeds))
        assert_close(outputs, run_onnxruntime(model, feeds))


@pytest.mark.parametrize("transformation", ["asymmetric", "half_pixel"])
def test_nearest_resize_by_an_integer_is_a_view(transformation):
    model, _ = make_single_node_model(
        "Resize",
        make_random_array(1, 4, 5, 6),
        None,
        np.float32([1, 1, 2, 3]),
        coordinate_transformation_mode=transformation,
        nearest_mode="floor" if transformation == "asymmetric" else "round_prefer_floor",
    )
    nodes = list_nodes(from_onnx(model, shape={"x": IMAGE})[0].main.outputs)
    assert all(isinstance(node.op, View) for node in nodes if isinstance(node, Call))


# Each graph computes `y` from `x`, [b, n, 6], with `n` as a scalar and `length` as a vector.
SHAPE_ARITHMETIC = {
    "reshape": "t = Constant<value_ints=[0, -1, 3]>() y = Reshape(x, t)",
    "reshape to a computed shape": """
        t = Constant<value_ints=[-1]>() s = Concat<axis=0>(t, length) y = Reshape(x, s)""",
    "expand": """
        t = Constant<value_ints=[-1, 1, 1]>() s = Concat<axis=0>(length, t) rank = Shape(s)
        ones = ConstantOfShape<value=int64[1] {1}>(rank) negated = Neg(ones)
        keeps = Equal(s, negated) target = Where(keeps, ones, s) y = Expand(x, target)""",
    "selection that the ranges do not decide": """
        is_one = Equal(length, one) k = Where(is_one, one, length) t = Constant<value_ints=[-1]>()
        s = Concat<axis=0>(k, t) y = Reshape(x, s)""",
    "causal mask": """
        s = Concat<axis=0>(length, length) ones = ConstantOfShape<value=float[1] {1}>(s)
        mask = Trilu<upper=0>(ones) y = MatMul(mask, x)""",
    "range": "y = Range(one, n, two)",
    "descending range": "step = Neg(two) y = Range(n, one, step)",
    "float range": """
        f = Cast<to=1>(n) start = Constant<value_float=0.5>() step = Constant<value_float=0.75>()
        y = Range(start, f, step)""",
    "pad to a multiple": """
        k = Constant<value_ints=[7]>() r = Mod(length, k) d = Sub(k, r) amount = Mod(d, k)
        zero = Constant<value_ints=[0]>() axes = Constant<value_ints=[1]>()
        pads = Concat<axis=0>(zero, amount) padded = Pad(x, pads, , axes)
        t = Constant<value_ints=[-1, 7, 6]>() y = Reshape(padded, t)""",
    "split": """
        half = Div(length, two) rest = Sub(length, half) s = Concat<axis=0>(half, rest)
        a, b = Split<axis=1>(x, s) y = Concat<axis=1>(b, a)""",
    "tile": "t = Constant<value_ints=[1, 2]>() s = Concat<axis=0>(length, t) y = Tile(x, s)",
    "last token": "last = Sub(n, one) y = Gather<axis=1>(x, last)",
    "size as a value": "s = Size(x) f = Cast<to=1>(s) root = Sqrt(f) y = Div(x, root)",
    **{
        f"{rounding} of {factor} times a size": f"""
        s = Shape(x) f = Cast<to=1>(s) k = Constant<value_floats=[1.0, {factor}, 1.0]>()
        scaled = Mul(f, k) rounded = {rounding}(scaled) t = Cast<to=7>(rounded)
        y = ConstantOfShape(t)"""
        for rounding, factor in (("Floor", 0.7), ("Ceil", 0.25), ("Identity", 2.5))
    },
    "SAME padding through floats": """
        f = Cast<to=1>(length) k = Constant<value_float=4.0>() half = Constant<value_float=0.5>()
        q = Div(f, k) count = Ceil(q) covered = Mul(count, k) excess = Sub(covered, f)
        total = Clip(excess, half) scaled = Mul(total, half) before = Floor(scaled)
        after = Sub(excess, before) amounts = Concat<axis=0>(before, after)
        pads = Cast<to=7>(amounts) axes = Constant<value_ints=[1]>() y = Pad(x, pads, , axes)""",
    "float remainder": """
        f = Cast<to=1>(length) k = Constant<value_float=4.0>() r = Mod<fmod=1>(f, k)
        t = Cast<to=7>(r) y = ConstantOfShape(t)""",
    "float quotient of two sizes": """
        s = Size(x) f = Cast<to=1>(s) g = Cast<to=1>(length) q = Div(f, g) t = Cast<to=7>(q)
        y = ConstantOfShape(t)""",
    "decided branch": """
        c = Less(n, one)
        y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
                   else_branch = b () => (float[] q) { q = Relu(x) }>""",
    "attention": """
        y = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(x, x, x)""",
}


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC)
def test_shape_arithmetic_matches_onnxruntime(name):
    model = parse_model(
        f"""(float[b, l, 6] x) => (y) {{
        one = Constant<value_int=1>() two = Constant<value_int=2>()
        length = Shape<start=1, end=2>(x) n = Squeeze(length) {SHAPE_ARITHMETIC[name]} }}""",
        opset=23,
    )
    shape = (Dim(1, 3), Dim(1, 30), 6)
    module, params = from_onnx(model, shape={"x": shape})
    for actual in [*sample_shapes(shape), (2, 10, 6)]:
        feeds = {"x": make_random_array(*actual)}
        assert_close(relay_like.evaluate(module, params, feeds), run_onnxruntime(model, feeds))


def test_empty_sequence_is_in_range():
    model = parse_model(
        """(float[p, 2] past, float[n, 2] x) => (y) {
        all = Concat<axis=0>(past, x) axis = Constant<value_int=0>() sums = CumSum(all, axis)
        start = Shape<end=1>(past) stop = Shape<end=1>(all) y = Slice(sums, start, stop) }"""
    )
    module, params = from_onnx(model, dims={"p": Dim(0, 9), "n": Dim(0, 4)})
    for past_length, length in ((0, 0), (0, 4), (9, 0), (3, 2)):
        feeds = {"past": make_random_array(past_length, 2), "x": make_random_array(length, 2)}
        assert_close(relay_like.evaluate(module, params, feeds), run_onnxruntime(model, feeds))

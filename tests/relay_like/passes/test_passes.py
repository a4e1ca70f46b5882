"""Each test checks the values after every pass, and then the resulting kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_like import Module, const, ops, var
from relay_like.ir.expr import tag_sources
from tests.support.relay_like.graph_helpers import (
    check_graph,
    get_kernel_names,
    make_values,
    make_weight,
    plan_program,
)

SAME_PADS = [(1, 1), (1, 1)]


def conv(x, filters, window_size=1, **options):
    channels = x.shape[1] // options.get("groups", 1)
    pads = [(window_size // 2, window_size // 2)] * 2
    return ops.conv(
        x,
        make_weight(filters, channels, window_size, window_size),
        make_weight(filters),
        pads=pads,
        **options,
    )


def dense(x, width, seed=1):
    return ops.add(
        ops.matmul(x, make_weight(x.shape[-1], width, seed=seed)), make_weight(width, seed=seed)
    )


def batch_norm(x):
    shape = (x.shape[1], 1, 1)
    return ops.add(ops.multiply(x, make_weight(*shape)), make_weight(*shape, seed=2))


def global_average_pool(x):
    return ops.mean(x, (2, 3))


@pytest.fixture
def image():
    return var("image", (2, 3, 6, 6))


def test_pad_and_batch_norm_fold_into_a_convolution(image):
    y = ops.conv(
        ops.pad(image, [(0, 0), (0, 0), *SAME_PADS]), make_weight(8, 3, 3, 3), make_weight(8)
    )
    program = check_graph([image], global_average_pool(ops.relu(batch_norm(y))))
    assert get_kernel_names(program) == ["conv add max", "reduce div"]


def test_trim_windows_keeps_tap_with_infinite_weight():
    x, filters = var("x", (1, 3, 1, 1)), make_values((4, 3, 3, 3))
    filters[0, 0, 0, 0] = np.inf
    program = check_graph([x], ops.conv(x, const(filters), pads=SAME_PADS))
    assert program.kernels[0].workload.window == (3, 3)


def test_folded_calls_preserve_source_node_names(image):
    (y,) = tag_sources([conv(image, 4)], ["conv"])
    (y,) = tag_sources([batch_norm(y)], ["norm"])
    (y,) = tag_sources([ops.pool("max", y, (2, 2))], ["pool"])
    sources = [kernel.sources for kernel in plan_program(Module.of([image], y)).kernels]
    assert sources[:2] == [("conv", "norm"), ("pool",)]


@pytest.mark.parametrize("scale", [np.inf, 3e38])
def test_scale_is_not_folded_if_weights_would_overflow(scale):
    x = var("x", (1, 2))
    y = ops.multiply(ops.matmul(x, const([[2.0], [-3.0]])), scale)
    program = check_graph([x], y, {"x": np.array([[0.5, 0.25]], "float32")})
    assert get_kernel_names(program) == ["matmul mul"]


def test_zero_pad_is_not_folded_into_max_pool(image):
    y = ops.pool("max", ops.pad(conv(image, 4), [(0, 0), (0, 0), *SAME_PADS]), (2, 2))
    assert "pad" in get_kernel_names(check_graph([image], global_average_pool(y)))


def test_trim_windows_removes_taps_that_read_only_padding(image):
    y = ops.conv(image, make_weight(4, 3, 3, 3), dilations=(6, 5), pads=[(6, 6), (5, 5)])
    assert check_graph([image], y).kernels[0].workload.window == (1, 3)


@settings(max_examples=40)
@given(*[st.integers(1, 4)] * 4, st.integers(0, 9), st.integers(0, 9))
def test_trim_windows_preserves_values_for_any_geometry(
    size, window_size, stride, dilation, before, after
):
    x = var("x", (1, 2, size))
    after = max(after, (window_size - 1) * dilation + 1 - size - before)
    geometry = {"strides": [stride], "dilations": [dilation], "pads": [(before, after)]}
    check_graph([x], ops.conv(x, make_weight(3, 2, window_size), **geometry))


def test_flatten_folds_into_the_dense_layer(image):
    y = dense(ops.reshape(ops.relu(conv(image, 5)), (2, -1)), 7)
    assert get_kernel_names(check_graph([image], y)) == ["conv add max", "matmul add"]


def test_squeeze_and_excite_stays_channels_last(image):
    y = conv(image, 8)
    gate = ops.reshape(ops.sigmoid(dense(global_average_pool(y), 8)), (2, 8, 1, 1))
    program = check_graph([image], global_average_pool(conv(ops.multiply(y, gate), 8, 3, groups=8)))
    assert "copy" not in get_kernel_names(program)


def test_a_dense_block_writes_each_tensor_once(image):
    features = [conv(image, 4)]
    for _ in range(4):
        features.append(conv(ops.relu(ops.concat(features, 1)), 3, 3))
    assert "copy" not in get_kernel_names(
        check_graph([image], global_average_pool(ops.concat(features, 1)))
    )


def test_shuffle_unit_requires_one_partial_copy(image):
    def shuffle_channels(a, b):
        pairs = ops.reshape(ops.concat([a, b], 1), (2, 2, -1, 6, 6))
        return ops.reshape(ops.transpose(pairs, (0, 2, 1, 3, 4)), (2, -1, 6, 6))

    y = shuffle_channels(conv(image, 10), conv(image, 10, 3))
    for _ in range(3):
        y = shuffle_channels(
            ops.slice_axis(y, 1, 0, 10), ops.relu(conv(ops.slice_axis(y, 1, 10, 20), 10))
        )
    branches = conv(ops.relu(conv(y, 20, 3, groups=20)), 4), conv(y, 4)
    program = check_graph([image], global_average_pool(ops.add(*branches)))
    copies = [kernel for kernel in program.kernels if kernel.operators == ("copy",)]
    assert [sum(view.size for view in k.workload.outputs) // 72 for k in copies] == [5, 5, 5, 10]
    assert not any("take" in name for name in get_kernel_names(program))


def build_decomposed_layer_norm(x):
    centered = ops.subtract(x, ops.mean(x, -1, True))
    variance = ops.mean(ops.power(centered, 2), -1, True)
    return ops.divide(centered, ops.sqrt(ops.add(variance, 1e-5)))


def build_decomposed_softmax(x):
    exponentials = ops.exp(ops.subtract(x, ops.reduce_max(x, -1, True)))
    return ops.divide(exponentials, ops.reduce_sum(exponentials, -1, True))


def build_nan_guarded_softmax(x):
    probabilities = ops.softmax(x)
    return ops.where(ops.isnan(probabilities), 0, probabilities)


def build_masked_softmax(x):
    has_unmasked = ops.reduce_max(ops.bitwise_not(ops.equal(x, -np.inf)), -1, True)
    return ops.where(ops.bitwise_not(has_unmasked), 0, ops.softmax(x))


@pytest.mark.parametrize(
    "softmax", [build_decomposed_softmax, build_nan_guarded_softmax, build_masked_softmax]
)
@pytest.mark.parametrize("flatten_batch", [False, True])
def test_transformer_layer_has_no_copy_kernels(softmax, flatten_batch):
    def build_batch_matmul(a, b):
        if not flatten_batch:
            return ops.matmul(a, b)
        flat = (ops.reshape(operand, (4, *operand.shape[2:])) for operand in (a, b))
        return ops.reshape(ops.matmul(*flat), (2, 2, 5, -1))

    x, mask = var("x", (2, 5, 8)), var("mask", (2, 1, 5, 5))
    q, k, v = (
        ops.transpose(ops.reshape(dense(x, 8, seed), (2, 5, 2, 4)), (0, 2, 1, 3))
        for seed in range(3)
    )
    scores = build_batch_matmul(
        ops.multiply(q, 0.7), ops.multiply(ops.transpose(k, (0, 1, 3, 2)), 0.7)
    )
    heads = build_batch_matmul(softmax(ops.add(scores, mask)), v)
    merged_heads = ops.reshape(ops.transpose(heads, (0, 2, 1, 3)), (10, 8))
    y = build_decomposed_layer_norm(ops.add(ops.reshape(dense(merged_heads, 8), x.shape), x))
    feeds = {"x": make_values(x.shape), "mask": np.zeros(mask.shape, "float32")}
    feeds["mask"][0, 0, 1] = feeds["mask"][..., 3] = -np.inf
    program = check_graph([x, mask], y, feeds)
    workload_types = [type(kernel.workload).__name__ for kernel in program.kernels]
    assert workload_types == ["Matmul", "Attention", "Matmul", "Stages"]
    assert get_kernel_names(program)[2:] == ["matmul add add", "layer_norm"]
    assert program.kernels[0].workload.out.shape == (10, 24)


def test_group_norm_copies_only_its_statistics(image):
    y = conv(image, 8)
    y = ops.reshape(ops.layer_norm(ops.reshape(y, (2, 2, -1))), y.shape)
    program = check_graph([image], global_average_pool(conv(ops.relu(batch_norm(y)), 4)))
    full_size_kernels = [k for k in program.kernels if k.workload.outputs[0].size >= y.size]
    assert [" ".join(k.operators) for k in full_size_kernels] == ["conv add", "sub mul mul add max"]


def test_activation_after_concat_fuses_into_producers(image):
    y = ops.relu(batch_norm(ops.concat([conv(image, 4), conv(image, 3, 3)], 1)))
    assert get_kernel_names(check_graph([image], global_average_pool(y))) == [
        "conv add max"
    ] * 2 + ["reduce div"]


def test_a_pixel_shuffle_is_copied_once_into_its_concat(image):
    blocks = ops.reshape(conv(image, 8), (2, 2, 2, 2, 6, 6))
    upsampled = ops.reshape(ops.transpose(blocks, (0, 1, 4, 2, 5, 3)), (2, 2, 12, 12))
    skip = var("skip", (2, 3, 12, 12))
    y = ops.concat([ops.relu(batch_norm(upsampled)), conv(skip, 2)], 1)
    names = get_kernel_names(check_graph([image, skip], global_average_pool(y)))
    assert names == ["conv add max", "copy", "conv add", "reduce div"]


def test_a_depthwise_layer_reads_aligned_pixels(image):
    program = check_graph([image], global_average_pool(conv(conv(image, 29), 29, 3, groups=29)))
    assert program.kernels[1].workload.data.strides[-2:] == (32, 1)

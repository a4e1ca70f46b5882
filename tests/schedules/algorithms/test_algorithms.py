"""Sampled configurations of every algorithm, compared with the workload's definition."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import schedules
import tir
from loopwright_runtime import UserError
from loopwright_runtime.cpu import detect_host_features
from schedules import Attention, Epilogue, FusedLayers, View
from schedules.ranking import ALGORITHMS
from tests.support.schedules import harness
from tests.support.schedules.harness import (
    assert_close,
    convert_operand_dtypes,
    make_conv,
    make_dense_view,
    make_matmul,
    make_pool,
)

HOST = tir.Target.parse("llvm")
X86 = ["llvm -mcpu=x86-64", "llvm -mcpu=x86-64-v3"] if HOST.architecture == "x86_64" else []
TARGETS = ["llvm", *(t for t in X86 if set(tir.Target.parse(t).features) <= detect_host_features())]


def make_planar_view(height, width, channels=3):
    """Return a channels-last view of a channels-first image."""
    return View((1, height, width, channels), (0, width, 1, height * width))


def make_fused_layers(data, *layer_factories):
    layers = []
    for make_layer in layer_factories:
        layers.append(make_layer(layers[-1].out if layers else data))
    return FusedLayers(tuple(layers))


def make_depthwise_factory(stride=1, window=3):
    return lambda data: make_conv(data, data.shape[-1], window, stride, groups=data.shape[-1])


def make_pointwise_factory(filters, residual=False):
    return lambda data: make_conv(data, filters, 1, residual=residual)


def make_attention(heads, queries, keys, depth):
    """Return an attention with interleaved heads, as a merged QKV projection stores them."""

    def make_head_view(rows):
        return View((heads, rows, depth), (depth, heads * depth, 1))

    mask = View((heads, queries, keys), (0, 0, 1))
    scores = Epilogue(
        Epilogue.make_result_symbol() * 0.25 + Epilogue.make_operand_symbol(0), (mask,)
    )
    return Attention(
        make_head_view(queries),
        make_head_view(keys),
        make_head_view(keys),
        make_head_view(queries),
        scores,
    )


def widen_output_strides(workload, extra_channels=5):
    """Make the output of `workload` a channel slice of a wider concatenation."""
    shape = workload.out.shape
    strides = tir.compute_dense_strides((*shape[:-1], shape[-1] + extra_channels))
    return replace(workload, out=View(shape, strides))


def make_channels_first(layer):
    """Return `layer` with channels-first input and output."""

    def transpose_view(view):
        batch, *pixels, channels = view.shape
        first, step, *rest = tir.compute_dense_strides((batch, channels, *pixels))
        return replace(view, strides=(first, *rest, step))

    return replace(layer, data=transpose_view(layer.data), out=transpose_view(layer.out))


ODD_SIZED_CONV = make_conv(make_dense_view(2, 9, 11, 37), 21, density=0.5, residual=True)
CASES = {
    "direct": [
        ODD_SIZED_CONV,
        widen_output_strides(make_conv(make_dense_view(1, 7, 7, 70), 33, 1)),
        make_conv(make_planar_view(17, 20), 10, 7, 2),
        make_conv(
            make_dense_view(1, 8, 9, 12), 18, (3, 2), 2, dilation=2, pads=((0, 3), (2, 1)), groups=3
        ),
        make_conv(make_dense_view(2, 19, 6), 17, 5),
        make_conv(make_dense_view(1, 4, 5, 6, 9), 8),
        make_matmul(make_dense_view(3, 13, 21), make_dense_view(3, 21, 19)),
        make_matmul(make_dense_view(2, 9, 30), View((2, 30, 17), (0, 1, 30))),
        make_matmul(make_dense_view(5, 37), View((37, 70), (1, 37))),
        make_matmul(make_dense_view(7, 2), make_dense_view(2, 150)),
        make_matmul(make_dense_view(1, 700), make_dense_view(700, 45, constant=True)),
        convert_operand_dtypes(ODD_SIZED_CONV, "uint8", "int8", pad_value=131),
        convert_operand_dtypes(
            make_conv(make_dense_view(1, 6, 7, 40), 35), "int8", "int8", pad_value=-7
        ),
        convert_operand_dtypes(
            make_conv(make_planar_view(9, 12), 20, 3, 2), "uint8", "int8", pad_value=9
        ),
        convert_operand_dtypes(
            make_matmul(make_dense_view(2, 7, 22), make_dense_view(2, 22, 18)), "uint8", "uint8"
        ),
        convert_operand_dtypes(ODD_SIZED_CONV, "bfloat16", "bfloat16"),
    ],
    "skip_zeros": [
        ODD_SIZED_CONV,
        make_conv(make_dense_view(1, 9, 8, 130), 70, 1, 2, density=0.3),
        make_conv(make_dense_view(1, 6, 6, 64), 40, 3, 2, groups=2, density=0.2),
        make_matmul(make_dense_view(11, 100), make_dense_view(100, 50, constant=True), density=0.4),
        convert_operand_dtypes(
            make_conv(make_dense_view(1, 5, 5, 136), 20, density=0.1), "uint8", "int8"
        ),
        convert_operand_dtypes(
            make_conv(make_dense_view(1, 5, 5, 70), 20, density=0.2), "bfloat16", "bfloat16"
        ),
    ],
    "winograd": [
        make_conv(make_dense_view(2, 47, 12), 20, 7, dilation=3, residual=True),
        make_conv(make_dense_view(1, 33, 9), 8, 13, pads=((12, 0),)),
        make_conv(make_dense_view(1, 20, 16), 32, 2),
        ODD_SIZED_CONV,
        widen_output_strides(make_conv(make_dense_view(1, 13, 19, 16), 17, pads=((0, 0), (2, 0)))),
        make_conv(make_planar_view(21, 18), 12, 7, 2),
        make_conv(make_dense_view(1, 9, 9, 8), 9, 5),
        make_conv(make_dense_view(1, 15, 12, 9), 8, 3, 2),
        make_conv(make_dense_view(2, 5, 5, 8), 255, residual=True),
    ],
    "window": [
        make_depthwise_factory()(make_dense_view(2, 7, 10, 37)),
        make_depthwise_factory(2, 5)(make_dense_view(1, 9, 9, 16)),
        make_conv(make_dense_view(1, 5, 6, 7), 21, groups=7),
        make_conv(make_dense_view(1, 5, 6, 19), 38, groups=19),
        make_pool(make_dense_view(1, 9, 11, 19)),
        make_pool(make_dense_view(1, 6, 7, 5), "add", 2, 1, dilation=2),
        convert_operand_dtypes(
            make_depthwise_factory()(make_dense_view(1, 6, 9, 21)), "uint8", "int8", pad_value=200
        ),
    ],
    "planar": [
        make_channels_first(ODD_SIZED_CONV),
        make_channels_first(make_conv(make_dense_view(1, 15, 17, 5), 19, 1)),
        make_channels_first(
            make_conv(make_dense_view(1, 9, 37, 6), 9, (3, 2), 2, 2, ((0, 3), (2, 1)), groups=3)
        ),
        make_channels_first(make_conv(make_dense_view(1, 270, 1, 3), 2, (5, 1), 3)),
        make_channels_first(make_depthwise_factory()(make_dense_view(1, 7, 10, 37))),
        make_channels_first(make_pool(make_dense_view(2, 9, 11, 3))),
        make_conv(make_dense_view(1, 6, 21, 4), 2),
    ],
    "rows": [
        make_fused_layers(
            make_dense_view(2, 11, 9, 10),
            make_pointwise_factory(37),
            make_depthwise_factory(),
            make_pointwise_factory(10, residual=True),
        ),
        make_fused_layers(
            make_dense_view(1, 13, 12, 8),
            make_pointwise_factory(24),
            make_depthwise_factory(2, 5),
            make_pointwise_factory(19),
        ),
        make_fused_layers(
            make_planar_view(22, 19), lambda data: make_conv(data, 18, 3, 2), make_pool
        ),
    ],
    "query_blocks": [make_attention(3, 19, 37, 12), make_attention(2, 1, 70, 32)],
}
CASE_PARAMETERS = [
    pytest.param(name, n, id=f"{name}-{n}")
    for name, workloads in CASES.items()
    for n in range(len(workloads))
]


def sample_configurations(name, workload, target, count, seed=0):
    """Return the best configuration of the algorithm `name`, and `count - 1` random ones."""
    configurations = [
        p
        for _, p in schedules.rank_configurations(workload, tir.Target.parse(target), 2)
        if p.name == name
    ]
    return [
        configurations[0],
        *random.Random(seed).sample(configurations, min(count - 1, len(configurations))),
    ]


@pytest.mark.parametrize(("name", "index"), CASE_PARAMETERS)
def test_every_enumerated_configuration_is_legal(name, index):
    workload = CASES[name][index]
    for target in ("llvm -mcpu=znver5", "llvm -mcpu=x86-64", "llvm -mcpu=neoverse-n1"):
        machine = schedules.Machine(tir.Target.parse(target), 3)
        for configuration in ALGORITHMS[name].space(workload, machine):
            for variant in (configuration, *configuration.generate_variants(workload, machine)):
                schedules.parse_configuration(name, variant.knobs).check_legal(workload, machine)


def test_unrolling_an_already_unrolled_reduction_is_illegal():
    workload, target = (
        make_conv(make_dense_view(1, 9, 9, 3), 16),
        tir.Target.parse("llvm -mcpu=haswell"),
    )
    (configuration,) = sample_configurations("direct", workload, target, 1)
    unrolled = schedules.parse_configuration("direct", {**configuration.knobs, "unroll": 2})
    with pytest.raises(UserError, match="unroll must be 1"):
        unrolled.check_legal(workload, schedules.Machine(target, 2))


def assert_matches(actual, expected):
    if expected.dtype.kind == "i":
        np.testing.assert_array_equal(actual, expected)
    else:
        assert_close(actual, expected)


@pytest.mark.parametrize(("name", "index"), CASE_PARAMETERS)
def test_algorithm_matches_the_definition(name, index):
    workload = CASES[name][index]
    memory = harness.make_random_memory(workload, index)
    expected = harness.compute_expected(workload, memory)
    for target in TARGETS:
        for configuration in sample_configurations(name, workload, target, 2, index)[
            target != "llvm" :
        ]:
            assert_matches(harness.run_kernel(workload, configuration, memory, target), expected)


@pytest.mark.parametrize(
    ("name", "index"),
    [case for case in CASE_PARAMETERS if case.id.startswith(("direct", "skip", "wino"))],
)
def test_variants_match_the_definition(name, index):
    workload, machine = CASES[name][index], schedules.Machine(HOST, 2)
    memory = harness.make_random_memory(workload, index)
    variants = [
        v
        for p in sample_configurations(name, workload, "llvm", 9)
        for v in p.generate_variants(workload, machine)
    ]
    by_knob = {tuple(variant.knobs): variant for variant in variants}
    for variant in by_knob.values():
        assert len(variant.knobs) == len(variant.base_configuration.knobs) + 1
        assert_matches(
            harness.run_kernel(workload, variant, memory),
            harness.compute_expected(workload, memory),
        )


@pytest.mark.parametrize("workload", CASES["skip_zeros"])
def test_paired_rows_match_the_definition(workload):
    memory = harness.make_random_memory(workload)
    for target in TARGETS[::2]:
        (best,) = sample_configurations("skip_zeros", workload, target, 1)
        configuration = replace(best, rows=2, paired=True)
        assert_matches(
            harness.run_kernel(workload, configuration, memory, target),
            harness.compute_expected(workload, memory),
        )


@pytest.mark.parametrize("board", ["neoverse-n1", "cortex-a53"], indirect=True)
def test_algorithms_match_definition_on_arm(board):
    """The A53 has no dot product, so its integer kernels use other instructions."""
    has_dot = "dotprod" in tir.Target.parse(board.target).features
    cases = [
        (name, w)
        for name, workloads in CASES.items()
        for w in workloads
        if (has_dot or w.outputs[0].dtype == "int32") and w.inputs[0].dtype != "bfloat16"
    ]
    jobs, expected_outputs = [], []
    for name, workload in cases:
        memory = harness.make_random_memory(workload)
        (configuration,) = sample_configurations(name, workload, board.target, 1)
        kernel, arrays = harness.build_kernel(workload, configuration, memory, board.target)
        jobs.append((kernel.library, kernel.make_feeds(*arrays)))
        expected_outputs.append(harness.compute_expected(workload, memory))
    for (_, workload), (actual,), expected in zip(
        cases, board.run_all(jobs), expected_outputs, strict=True
    ):
        assert_matches(harness.view_output(workload, actual), expected)


def test_float16_tiles_flush_to_float32(board):
    """A float16 accumulator stops increasing at 2,048 when it sums ones."""
    workload = convert_operand_dtypes(
        make_matmul(make_dense_view(9, 4000), make_dense_view(4000, 21, constant=True)),
        "float16",
        "float16",
    )
    ones = [np.ones(view.size, np.float16) for view in workload.inputs]
    noise = harness.make_random_memory(workload)
    (configuration,) = sample_configurations("direct", workload, board.target, 1)
    built = [
        harness.build_kernel(workload, configuration, memory, board.target)
        for memory in (ones, noise)
    ]
    (ones_result,), (noise_result,) = board.run_all(
        [(k.library, k.make_feeds(*arrays)) for k, arrays in built]
    )
    assert (ones_result == 4000).all()
    assert_close(noise_result, harness.compute_expected(workload, noise), tolerance=1e-2)


@st.composite
def draw_convolution(draw):
    window = draw(
        st.tuples(st.integers(1, 5), st.integers(1, 5)) | st.sampled_from([(3, 3), (1, 1)])
    )
    dilation, groups = draw(st.sampled_from([1, 1, 2])), draw(st.sampled_from([1, 1, 1, 2, 5]))
    pads = tuple((draw(st.integers(0, n)), draw(st.integers(0, n))) for n in window)
    sizes = [draw(st.integers((n - 1) * dilation + 1, 14)) for n in window]
    channels, filters = (groups * draw(st.integers(1, 70 // groups)) for _ in range(2))
    data = make_dense_view(draw(st.integers(1, 2)), *sizes, channels)
    layer = make_conv(
        data, filters, window, draw(st.integers(1, 3)), dilation, pads, groups, density=0.4
    )
    return make_channels_first(layer) if draw(st.booleans()) else layer


@settings(max_examples=25)
@given(draw_convolution(), st.randoms(use_true_random=False))
def test_random_convolutions_match_pytorch(workload, rng):
    memory = harness.make_random_memory(workload)
    image, weight, bias = (
        torch.tensor(harness.view_memory(m, v))
        for m, v in zip(memory, workload.inputs, strict=True)
    )
    padded = torch.nn.functional.pad(
        image.permute(0, 3, 1, 2), (*workload.pads[1], *workload.pads[0])
    )
    convolved = torch.conv2d(
        padded,
        weight.permute(3, 2, 0, 1),
        None,
        workload.strides,
        0,
        workload.dilations,
        workload.groups,
    )
    expected = (convolved.permute(0, 2, 3, 1) + bias).relu().numpy()
    by_name = {}
    for _, configuration in schedules.rank_configurations(workload, HOST, 2):
        by_name.setdefault(configuration.name, []).append(configuration)
    for name in by_name.keys() - {"generic"}:
        assert_close(harness.run_kernel(workload, rng.choice(by_name[name]), memory), expected)


@pytest.mark.parametrize("name", ["winograd", "skip_zeros"])
@pytest.mark.parametrize(
    "workload",
    [
        make_conv(make_dense_view(1, 14, 13, 20), 19, density=0.5),
        make_conv(make_dense_view(1, 17, 18, 16), 16, 7, 2, density=0.5),
    ],
)
def test_non_finite_outputs_match_direct_convolution(name, workload):
    workload = replace(workload, epilogue=Epilogue())
    memory = harness.make_random_memory(workload)
    image = harness.view_memory(memory[0], workload.data)
    image[0, 1, 2, 3], image[0, 9, 9, 0], image[0, 13, 0, 15] = np.nan, np.inf, -np.inf
    expected = harness.compute_expected(workload, memory)
    assert (
        np.isnan(expected).any() and np.isinf(expected).any() and np.isfinite(expected).mean() > 0.4
    )
    for configuration in sample_configurations(name, workload, "llvm", 2):
        assert_close(harness.run_kernel(workload, configuration, memory), expected)


def get_algorithm_names(workload, target=HOST, disabled=()):
    return {
        configuration.name
        for _, configuration in schedules.rank_configurations(workload, target, 1, disabled)
    }


def test_optional_algorithms_require_finite_weights_and_can_be_disabled():
    workload = make_conv(make_dense_view(1, 14, 14, 64), 64, density=0.4)
    assert get_algorithm_names(workload) >= set(schedules.OPTIONAL_ALGORITHMS)
    assert get_algorithm_names(workload, disabled=["winograd"]) == get_algorithm_names(workload) - {
        "winograd"
    }
    non_finite = replace(workload, weight=replace(workload.weight, finite=False))
    assert get_algorithm_names(non_finite).isdisjoint(schedules.OPTIONAL_ALGORITHMS)
    assert "skip_zeros" not in get_algorithm_names(replace(workload, density=1.0))


@pytest.mark.parametrize("cpu", ["znver5", "x86-64-v3", "neoverse-n1"])
def test_default_algorithm_depends_on_window_and_density(cpu):
    target = tir.Target.parse(f"llvm -mcpu={cpu}")
    expected = {
        "winograd": make_conv(make_dense_view(1, 56, 56, 64), 64, density=0.5),
        "skip_zeros": make_conv(make_dense_view(1, 7, 7, 2048), 512, 1, density=0.2),
        "direct": make_conv(make_dense_view(1, 28, 28, 128), 128, 1),
    }
    assert {
        schedules.choose_default_configuration(w, target, 1).name: w for w in expected.values()
    } == expected


@pytest.mark.parametrize("columns", [2, 3])
def test_matmul_with_few_columns_vectorizes_reduction(columns):
    workload = make_matmul(make_dense_view(37, 1001), make_dense_view(1001, columns))
    configuration = schedules.choose_default_configuration(
        workload, tir.Target.parse("llvm -mcpu=znver5"), 1
    )
    assert configuration.name == "generic"
    memory = harness.make_random_memory(workload)
    assert_close(
        harness.run_kernel(workload, configuration, memory),
        harness.compute_expected(workload, memory),
    )

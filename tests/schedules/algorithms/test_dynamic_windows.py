"""The sliding-window algorithms with symbolic sizes, against the definitions of their workloads."""

import random
from dataclasses import replace

import numpy as np
import pytest

import tir
from schedules import FusedLayers, Machine, View
from schedules.algorithms.winograd import Winograd
from schedules.ranking import ALGORITHMS
from tests.support.schedules.harness import (
    assert_close,
    compute_expected,
    make_conv,
    make_dense_view,
    make_pool,
    make_random_memory,
    view_memory,
)
from tests.support.schedules.size_ranges import assert_matches_interpreter
from tests.support.tir.harness import HOST, TARGETS, run_schedule
from tir import Dim

BATCH, HEIGHT, WIDTH, LENGTH = (
    dim.symbol.size
    for dim in (
        Dim(0, 3, 1, "batch"),
        Dim(0, 18, 9, "height"),
        Dim(0, 37, 14, "width"),
        Dim(0, 500, 90, "length"),
    )
)
NEON = tir.Target.parse("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1")


def make_image(channels):
    return make_dense_view(BATCH, HEIGHT, WIDTH, channels)


def to_channels_first(view):
    batch, *pixels, channels = view.shape
    batch_stride, channel_stride, *strides = tir.compute_dense_strides((batch, channels, *pixels))
    return View(view.shape, (batch_stride, *strides, channel_stride))


def make_planar(make_layer, data, *args, **options):
    layer = make_layer(to_channels_first(data), *args, **options)
    return replace(layer, out=to_channels_first(layer.out))


def make_stem(window):
    conv = make_conv(to_channels_first(make_image(3)), 16, window, stride=2)
    return FusedLayers((conv, make_pool(conv.out)))


def make_inverted_residual(stride):
    expansion = make_conv(make_image(16), 40, 1)
    depthwise = make_conv(expansion.out, 40, stride=stride, groups=40)
    return FusedLayers((expansion, depthwise, make_conv(depthwise.out, 12, 1)))


CASES = {
    "window: depthwise": lambda: make_conv(make_image(20), 20, groups=20),
    "window: strided": lambda: make_conv(make_image(16), 16, 5, stride=2, groups=16),
    "window: signal": lambda: make_conv(make_dense_view(BATCH, LENGTH, 16), 16, 7, groups=16),
    "window: max pool": lambda: make_pool(make_image(20)),
    "window: unpadded pool": lambda: make_pool(make_image(8), "add", 2, pads=((0, 0), (0, 0))),
    "winograd: residual": lambda: make_conv(make_image(8), 20, residual=True),
    "winograd: batch only": lambda: make_conv(make_dense_view(BATCH, 7, 7, 8), 32),
    "winograd: signal": lambda: make_conv(make_dense_view(BATCH, LENGTH, 12), 20, 11, dilation=3),
    "winograd: stem": lambda: make_stem(7).layers[0],
    "winograd: stem and pool": lambda: make_stem(7),
    "rows: inverted residual": lambda: make_inverted_residual(1),
    "rows: strided": lambda: make_inverted_residual(2),
    "rows: stem and pool": lambda: make_stem(3),
    "planar: convolution": lambda: make_planar(make_conv, make_image(3), 5),
    "planar: pointwise": lambda: make_planar(make_conv, make_image(6), 3, 1),
    "planar: batch only": lambda: make_planar(make_conv, make_dense_view(BATCH, 7, 9, 3), 5),
    "planar: signal": lambda: make_planar(make_conv, make_dense_view(BATCH, LENGTH, 4), 6, 7, 1, 3),
    "planar: pool": lambda: make_planar(make_pool, make_image(3)),
}


def sample_configurations(name, workload, machine, count):
    configurations = list(ALGORITHMS[name.partition(":")[0]].space(workload, machine))
    fastest = min(configurations, key=lambda x: x.cycles(workload, machine))
    return [fastest, *random.Random(name).sample(configurations, count - 1)]


@pytest.mark.parametrize("name", CASES)
def test_dynamic_schedule_matches_definition(name):
    workload = CASES[name]()
    for target, threads in ((HOST, 1), (TARGETS[min(1, len(TARGETS) - 1)], 3)):
        machine = Machine(target, threads)
        configuration = sample_configurations(name, workload, machine, 2)[threads > 1]
        configuration.check_legal(workload, machine)
        schedule = configuration.schedule(workload, machine)
        assert_matches_interpreter(schedule, workload, target, tolerance=5e-5)


def test_winograd_variants_add_no_packed_weights():
    workload, machine = make_conv(make_image(32), 44, density=0.5), Machine(HOST, 2)
    (configuration,) = sample_configurations("winograd", workload, machine, 1)
    variants = {x.name: x for x in configuration.list_size_variants(workload, machine)}
    assert set(variants) == {"winograd", "direct", "skip_zeros"}
    arrays = [np.random.default_rng(0).random(n, np.float32) for n in (workload.weight.size, 44)]

    def pack_weights(variant):
        variant.check_legal(workload, machine)
        compiled = tir.compile(variant.schedule(workload, machine), HOST)
        packed = [np.zeros(buffer.bytes, np.uint8) for buffer in compiled.packed]
        compiled.run_pack([None, *arrays], packed)
        return {buffer.tobytes() for buffer in packed}

    assert set().union(*map(pack_weights, variants.values())) == pack_weights(configuration)


def test_dynamic_winograd_confines_non_finite_inputs_to_their_windows():
    workload, machine = make_conv(make_image(8), 44), Machine(HOST, 2)
    (configuration,) = sample_configurations("winograd", workload, machine, 1)
    schedule, rng = configuration.schedule(workload, machine), np.random.default_rng(0)
    compiled = tir.compile(schedule, HOST)
    for shape in ((1, 1, 1), (2, 7, 10), (3, 18, 37)):
        bindings = dict(zip(tir.find_size_symbols((BATCH, HEIGHT, WIDTH)), shape, strict=True))
        static_workload = tir.substitute_sizes(workload, bindings)
        memory = make_random_memory(static_workload)
        memory[0][rng.integers(memory[0].size, size=3)] = np.nan
        arrays = map(view_memory, memory, static_workload.inputs, strict=True)
        feeds = dict(zip(schedule.inputs, arrays, strict=True))
        (actual,) = run_schedule(schedule, feeds, HOST, compiled)
        assert_close(actual, compute_expected(static_workload, memory))


@pytest.mark.parametrize("name", ["winograd: stem and pool", "rows: strided", "planar: signal"])
def test_neon_configuration_matches_definition_on_host(name):
    workload, machine = CASES[name](), Machine(NEON, 4)
    (configuration,) = sample_configurations(name, workload, machine, 1)
    assert_matches_interpreter(configuration.schedule(workload, machine), workload, tolerance=5e-5)


def test_winograd_scratch_memory_does_not_grow_with_the_image():
    def count_scratch_bytes(max_side):
        sides = (Dim(1, max_side, 28), Dim(1, max_side, 28))
        workload = make_conv(make_dense_view(Dim(1, 8), *sides, 16), 16)
        schedule = Winograd(6, 3, 1, 18, 1).schedule(workload, Machine(HOST, 2))
        code = tir.compile(schedule, HOST).run
        return code.shared_bytes + code.thread_bytes

    assert count_scratch_bytes(640) == count_scratch_bytes(64)

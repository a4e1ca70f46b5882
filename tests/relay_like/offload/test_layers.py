"""Offloaded layers match the interpreter bit for bit, on random shapes and tilings."""

import numpy as np
import pytest

import relay_like
import schedules
import tir
from loopwright_runtime import UserError
from relay_like import ops
from relay_like.builder import Options, assemble, plan
from relay_like.ops.nn import Conv
from relay_like.passes.offload.mapping import map_layer
from relay_like.passes.rejection import Rejection
from schedules.algorithms.vta_tiles import VtaTiles
from schedules.ranking import check_legal
from tests.support.relay_like.offloading import TARGET

TARGETS = (TARGET, f"{TARGET}-1x32_i8w8a32_12_14_16_15", f"{TARGET}-1x8_i8w8a32_08_11_12_11")


def make_integer_layer(rng, x, op, window, filters, has_residual=False):
    """Return a module that applies the convolution `op` and requantizes, and its feeds."""

    def make_constant(low, high, shape=(filters,), dtype="int32"):
        return relay_like.const(rng.integers(low, high, shape, dtype))

    layer = op(x, make_constant(-128, 128, (*window, x.shape[-1] // op.groups, filters), "int8"))
    y = ops.right_shift(ops.add(layer, make_constant(-99999, 99999)), make_constant(7, 12))
    inputs = [x, relay_like.var("r", y.shape, "int8")][: 1 + has_residual]
    if has_residual:
        y = ops.add(y, ops.multiply(ops.cast(inputs[1], "int32"), make_constant(-2, 3)))
    y = ops.cast(ops.minimum(ops.maximum(y, -150), make_constant(100, 200)), "int8")
    feeds = {v.name: rng.integers(-128, 128, v.shape, "int8") for v in inputs}
    return relay_like.Module.of(inputs, y), feeds, layer


def make_random_layer(rng, geometry):
    while True:
        window, strides, dilations = (tuple(rng.integers(1, n, 2).tolist()) for n in (5, 4, 3))
        pads = tuple(map(tuple, rng.integers(0, 4, (2, 2)).tolist()))
        groups = int(rng.choice([1, 1, 1, 3, 6]))
        channels, filters = (groups * rng.integers(1, 70 // groups, 2)).tolist()
        if groups == 6:
            channels = filters = 48
        shape = (int(rng.integers(1, 4)), *rng.integers(7, 15, 2).tolist(), channels)
        op = Conv(strides, dilations, pads, True, groups, "int32")
        x = relay_like.var("x", shape, "int8")
        *case, layer = make_integer_layer(rng, x, op, window, filters, rng.random() < 0.5)
        if not isinstance(map_layer(layer, geometry), Rejection):
            return case


def choose_random_tiling(rng, workload, target):
    limits = (*workload.out.shape[:4], workload.convolutions[0][1][1])
    for _ in range(200):
        tiling = VtaTiles(*(int(rng.integers(1, n + 1)) for n in limits), bool(rng.integers(2)))
        try:
            check_legal(workload, tiling, target, 1)
        except UserError:
            continue
        return tiling
    return schedules.choose_default_configuration(workload, target, 1)


def check_layer(mod, feeds, target, rng=None):
    """Run `mod` with its default tiling, or with a random one from `rng`."""
    options = Options.of(target, 1)
    program = plan(mod, {}, options)
    choices = relay_like.builder.choose(program, options)
    (workload,) = (x for x in choices if isinstance(x, schedules.Offloaded))
    if rng is not None:
        choices[workload] = choose_random_tiling(rng, workload, options.target)
    model = assemble(program, choices, options).load(1)
    np.testing.assert_array_equal(model.run(feeds)[0], relay_like.evaluate(mod, {}, feeds)[0])
    return model.get_counters()


@pytest.mark.parametrize("seed", range(15))
def test_random_convolution_matches_interpreter(seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % 3]
    mod, feeds = make_random_layer(rng, tir.Target.parse(target).accelerator)
    check_layer(mod, feeds, target, rng if seed % 2 else None)


@pytest.mark.parametrize(
    ("shape", "window", "pads", "dilations"),
    [
        ((1, 5, 6, 16), (3, 3), ((18, 18), (17, 20)), (1, 1)),  # more than the DMA can pad
        ((1, 30, 30, 16), (3, 3), ((12, 12), (12, 12)), (12, 12)),
        ((1, 1, 1, 40), (1, 1), ((0, 0), (0, 0)), (1, 1)),  # a single accumulator
        ((2, 9, 9, 3), (7, 7), ((3, 3), (3, 3)), (1, 1)),  # patches
        ((1, 2, 66000, 16), (1, 1), ((0, 0), (0, 0)), (1, 1)),  # a row stride over 16 bits
    ],
)
def test_extreme_convolution_matches_interpreter(shape, window, pads, dilations):
    op, x = Conv((1, 1), dilations, pads, True, 1, "int32"), relay_like.var("x", shape, "int8")
    mod, feeds, _ = make_integer_layer(np.random.default_rng(0), x, op, window, 16)
    check_layer(mod, feeds, TARGET)


def test_published_convolution_has_the_same_steps_and_less_traffic():
    op = Conv((1, 1), (1, 1), ((1, 1), (1, 1)), True, 1, "int32")
    x = relay_like.var("x", (1, 14, 14, 256), "int8")
    mod, feeds, _ = make_integer_layer(np.random.default_rng(0), x, op, (3, 3), 256)
    counters = check_layer(mod, feeds, TARGET)
    assert (counters["gemm_counter"], counters["out_store_nbytes"]) == (451584, 50176)
    assert counters["inp_load_nbytes"] + counters["wgt_load_nbytes"] < 0.65 * (114688 + 1179648)
    assert counters["gemm_counter"] > 0.9 * counters["cycle_count"]

"""Convolution, matmul and attention with symbolic sizes, compared with their definitions."""

import itertools
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import schedules
import tir
from schedules import Attention, Epilogue, View
from schedules.ranking import ALGORITHMS
from tests.support.assembly import find_inner_loops
from tests.support.schedules.harness import (
    assert_close,
    compute_expected,
    convert_operand_dtypes,
    make_conv,
    make_dense_view,
    make_matmul,
    make_random_memory,
    view_memory,
    view_output,
)
from tests.support.schedules.size_ranges import assert_matches_interpreter
from tests.support.tir.harness import HOST, run_schedule
from tir import Dim

ARM = tir.Target.parse("llvm -mcpu=neoverse-n1")
BATCH, HEIGHT, WIDTH = Dim(0, 3, name="batch"), Dim(1, 9, name="h"), Dim(1, 12, name="w")
ROWS, COLUMNS, DEPTH = (
    Dim(0, 70, name="rows"),
    Dim(0, 45, name="columns"),
    Dim(0, 300, name="depth"),
)
WIDE_RANGE_ROWS, SIDE = Dim(1, 16384, typical=48), Dim(8, 160, typical=56)


def make_image(channel_count):
    return make_dense_view(BATCH, HEIGHT, WIDTH, channel_count)


def make_dense_layer(row_count, depth, column_count, density=1.0):
    weight = make_dense_view(depth, column_count, constant=True)
    return make_matmul(make_dense_view(row_count, depth), weight, density)


def make_attention(batch_size, query_count, key_count, depth=12, head_count=2):
    """Return an attention with interleaved heads and an additive key mask."""

    def make_head_view(row_count):
        strides = (row_count * head_count * depth, depth, head_count * depth, 1)
        return View((batch_size, head_count, row_count, depth), strides)

    mask = View((batch_size, head_count, query_count, key_count), (key_count, 0, 0, 1))
    score = Epilogue.make_result_symbol() * 0.25 + Epilogue.make_operand_symbol(0)
    views = map(make_head_view, (query_count, key_count, key_count, query_count))
    return Attention(*views, Epilogue(score, (mask,)))


def transpose_keys(attention):
    *batch, key_count, depth = attention.k.shape
    *batch_strides, row_stride, _ = tir.compute_dense_strides((*batch, depth, key_count))
    return replace(attention, k=View(attention.k.shape, (*batch_strides, 1, row_stride)))


SPARSE_CONV = make_conv(make_image(37), 21, density=0.5, residual=True)
SPARSE_POINTWISE = make_conv(make_image(70), 33, 1, density=0.4)
PLANAR_IMAGE = View(
    (BATCH, 3 * HEIGHT, 3 * WIDTH, 3), (27 * HEIGHT * WIDTH, 3 * WIDTH, 1, 9 * HEIGHT * WIDTH)
)
CASES = {
    "direct": [
        SPARSE_CONV,
        SPARSE_POINTWISE,
        make_conv(PLANAR_IMAGE, 10, 5),
        make_conv(make_image(24), 18, 3, 2, dilation=2, groups=3),
        make_conv(make_image(16), 9, 1, 2),
        make_conv(make_image(8), 9, 3, 2, pads=((HEIGHT % 2, 1), (WIDTH % 2, 1))),
        make_conv(make_dense_view(BATCH, 5, 5, 9), 17),
        make_conv(make_dense_view(1, DEPTH, 6), 17, 5),
        make_dense_layer(ROWS, 300, 45),
        make_matmul(make_dense_view(BATCH, ROWS, DEPTH), make_dense_view(BATCH, DEPTH, COLUMNS)),
        make_matmul(make_dense_view(ROWS, 30), View((30, COLUMNS), (1, 30))),
        make_matmul(make_dense_view(5, DEPTH), View((DEPTH, 19), (1, DEPTH))),
        convert_operand_dtypes(SPARSE_CONV, "uint8", "int8", pad_value=131),
        convert_operand_dtypes(make_conv(make_image(40), 35), "int8", "int8", pad_value=-7),
        convert_operand_dtypes(
            make_matmul(make_dense_view(ROWS, DEPTH), make_dense_view(DEPTH, COLUMNS)),
            "int8",
            "int8",
        ),
        convert_operand_dtypes(SPARSE_CONV, "bfloat16", "bfloat16"),
        convert_operand_dtypes(make_dense_layer(ROWS, 40, 20), "float16", "float16"),
    ],
    "skip_zeros": [
        SPARSE_CONV,
        SPARSE_POINTWISE,
        make_conv(make_image(64), 40, 3, 2, groups=2, density=0.2),
        make_conv(make_dense_view(BATCH, 3, 3, 32), 20, 1, density=0.2),
        make_dense_layer(ROWS, 100, 50, density=0.4),
        convert_operand_dtypes(make_conv(make_image(136), 20, density=0.1), "int8", "int8"),
        convert_operand_dtypes(SPARSE_POINTWISE, "bfloat16", "bfloat16"),
    ],
    "query_blocks": [
        make_attention(BATCH, ROWS, ROWS),
        make_attention(1, ROWS, DEPTH, depth=32),
        make_attention(1, 1, COLUMNS),
        make_attention(BATCH, ROWS, 37),
        transpose_keys(make_attention(1, 19, COLUMNS)),
    ],
}
CASE_PARAMETERS = [
    pytest.param(name, workload, id=f"{name}-{index}")
    for name, workloads in CASES.items()
    for index, workload in enumerate(workloads)
]


def list_configurations(name, workload, target=HOST, threads=2):
    ranking = schedules.rank_configurations(workload, target, threads)
    return [configuration for _, configuration in ranking if configuration.name == name]


@pytest.mark.parametrize(("name", "workload"), CASE_PARAMETERS)
def test_schedule_matches_definition_over_range(name, workload):
    machine = schedules.Machine(HOST, 2)
    configurations = list_configurations(name, workload)
    variants = [x for base in configurations for x in base.generate_variants(workload, machine)]
    variants += configurations[0].list_size_variants(workload, machine)
    for configuration in configurations + variants:
        configuration.check_legal(workload, machine)
    paired = [x for x in configurations if x.knobs.get("paired")]
    other = random.Random(0).choice(configurations + variants)
    for configuration in dict.fromkeys([configurations[0], other, *paired[:1]]):
        assert_matches_interpreter(configuration.schedule(workload, machine), workload)


@pytest.mark.parametrize(
    ("name", "index"), [("direct", 0), ("direct", 8), ("direct", 9), ("query_blocks", 0)]
)
def test_lane_broadcast_schedule_matches_definition(name, index):
    """A float32 schedule for Arm also runs on the host."""
    workload = CASES[name][index]
    configuration = list_configurations(name, workload, ARM)[0]
    assert_matches_interpreter(schedules.make_schedule(workload, configuration, ARM, 2), workload)


def test_dot_products_and_float16_tiles_match_definition_on_arm(board):
    target, jobs, cases = tir.Target.parse(board.target), [], []
    for workload, tolerance in (
        (convert_operand_dtypes(SPARSE_CONV, "int8", "int8", pad_value=-7), 0),
        (convert_operand_dtypes(make_dense_layer(ROWS, 300, 45), "float16", "float16"), 1e-2),
        (make_attention(BATCH, ROWS, ROWS), 2e-5),
    ):
        configuration = schedules.choose_default_configuration(workload, target, 2)
        schedule = schedules.make_schedule(workload, configuration, target, 2)
        bindings = {BATCH.symbol: 2, HEIGHT.symbol: 3, WIDTH.symbol: 5, ROWS.symbol: 23}
        static, views = tir.substitute_sizes((workload, schedule.inputs), bindings)
        memory = make_random_memory(static)
        arrays = dict(
            zip(schedule.inputs, map(view_memory, memory, views, strict=True), strict=True)
        )
        kernel = tir.build(schedule, target, {x: arrays[x] for x in arrays if x.constant}, 2)
        jobs.append(
            (kernel.library, kernel.make_feeds(*(arrays[x] for x in arrays if not x.constant)))
        )
        cases.append((static, compute_expected(static, memory), tolerance))
    for (static, expected, tolerance), outputs in zip(cases, board.run_all(jobs), strict=True):
        assert_close(view_output(static, outputs[0]), expected, tolerance)


@pytest.mark.parametrize("workload", [SPARSE_CONV, SPARSE_POINTWISE])
def test_paired_rows_give_same_bits_at_any_batch_index(workload):
    configuration = replace(
        list_configurations("skip_zeros", workload)[0], rows=2, vectors=2, paired=True
    )
    configuration.check_legal(workload, schedules.Machine(HOST, 2))
    schedule = schedules.make_schedule(workload, configuration, HOST, 2)
    compiled, bindings = (
        tir.compile(schedule, HOST),
        {BATCH.symbol: 3, HEIGHT.symbol: 3, WIDTH.symbol: 5},
    )
    static = tir.substitute_sizes(workload, bindings)
    views, memory = tir.substitute_sizes(schedule.inputs, bindings), make_random_memory(static)

    def run_with_rolled_batch(shift):
        rolled = [
            array if view.constant else np.roll(array, shift * view.strides[0])
            for array, view in zip(memory, static.inputs, strict=True)
        ]
        feeds = dict(
            zip(schedule.inputs, map(view_memory, rolled, views, strict=True), strict=True)
        )
        return run_schedule(schedule, feeds, HOST, compiled, bindings)[0].reshape(3, -1)

    np.testing.assert_array_equal(run_with_rolled_batch(1), np.roll(run_with_rolled_batch(0), 1, 0))


def test_paired_float_matmul_is_legal_but_never_enumerated():
    """The input [1, batch, features] counts as a single sample, although it has several."""
    workload = replace(make_dense_layer(196, 256, 512, density=0.5), is_single_sample=True)
    machine = schedules.Machine(HOST, 1)
    configurations = list(ALGORITHMS["skip_zeros"].space(workload, machine))
    assert not any(configuration.paired for configuration in configurations)
    two_rows = next(configuration for configuration in configurations if configuration.rows == 2)
    replace(two_rows, paired=True).check_legal(workload, machine)


@pytest.mark.parametrize("cpu", ["x86-64-v3", "znver5", "neoverse-n1"])
@pytest.mark.parametrize(
    "workload",
    [
        make_dense_layer(WIDE_RANGE_ROWS, 384, 384),
        make_conv(make_dense_view(BATCH, SIDE, SIDE, 128), 128, 3, 2),
        make_matmul(make_dense_view(BATCH, SIDE, 64), make_dense_view(BATCH, 64, SIDE)),
        make_attention(BATCH, SIDE, SIDE, depth=32),
    ],
)
def test_inner_loops_have_no_spill_or_index_arithmetic(cpu, workload):
    target = tir.Target.parse(f"llvm -mcpu={cpu}")
    configuration = schedules.choose_default_configuration(workload, target, 2, ["winograd"])
    assembly = tir.assembly(schedules.make_schedule(workload, configuration, target, 2), target)
    loops = ["\n".join(loop) for loop in find_inner_loops(assembly)]
    tiles = [loop for loop in loops if len(re.findall(r"vfmadd231ps|fmla.*\]", loop)) >= 8]
    assert tiles
    assert not re.findall(r"\[sp\b|\(%rsp\)|cmov|csel|imul|div|maskmov", "\n".join(tiles))


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_variants_partition_range_and_pack_identically(threads):
    target = tir.Target.parse("llvm -mcpu=znver3")
    workload = make_dense_layer(WIDE_RANGE_ROWS, 384, 1536)
    default = schedules.choose_default_configuration(workload, target, threads)
    variants = schedules.choose_variants(workload, default, target, threads)
    assert 2 <= len(variants) <= 4
    for row_count in itertools.chain(range(1, 500), range(500, 16385, 361)):
        bound = tir.substitute_sizes(variants, {WIDE_RANGE_ROWS.symbol: row_count})
        (selected,) = (x for condition, x in bound if all(size >= 1 for size in condition))
        assert row_count != WIDE_RANGE_ROWS.typical or selected == default

    def pack_weights(configuration):
        compiled = tir.compile(
            schedules.make_schedule(workload, configuration, target, threads), target
        )
        packed = [np.zeros(buffer.bytes, np.uint8) for buffer in compiled.packed]
        compiled.run_pack([None, np.arange(384 * 1536, dtype=np.float32), None], packed)
        return packed[0].tobytes()

    assert len({pack_weights(configuration) for _, configuration in variants}) == 1
    sparse_configuration = list_configurations(
        "skip_zeros", replace(workload, density=0.3), target
    )[0]
    *_, dense = sparse_configuration.list_size_variants(
        workload, schedules.Machine(target, threads)
    )
    assert dense.name == "direct" and pack_weights(dense) == pack_weights(sparse_configuration)


def test_default_serves_large_sizes_if_typical_size_is_one_row():
    workload = make_dense_layer(Dim(1, 4096, typical=1), 384, 384)
    assert schedules.choose_default_configuration(workload, HOST, 1).rows > 1

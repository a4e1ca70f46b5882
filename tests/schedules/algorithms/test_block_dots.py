"""The block-quantized matmul: its definition against numpy, and its schedules against both."""

from dataclasses import replace

import numpy as np
import pytest

import schedules
import tir
from loopwright_runtime import UserError
from schedules import BlockMatmul, Machine, View
from schedules.algorithms.block_dots import BlockDots
from schedules.workloads.block_format import MAX_WEIGHT_NORM, BlockFormat, interleave_columns
from tests.support.assembly import find_inner_loops
from tests.support.schedules.harness import assert_close, make_bias_relu
from tests.support.tir.harness import HOST, TARGETS, run_schedule

ROWS = tir.Dim(1, 512, typical=64)
HADAMARD = np.where(np.bitwise_count(np.arange(32)[:, None] & np.arange(32)) % 2, -1.0, 1.0)


class Case:
    """A workload with random operands. Its epilogue adds a bias and takes the ReLU."""

    def __init__(self, block_format, rows=(7,), quantizes_data=True, has_zero_points=False):
        rng, self.block_format = np.random.default_rng(0), block_format
        depth, width, limit = (
            block_format.depth,
            block_format.column_count,
            2 ** (block_format.bits - 1),
        )
        if block_format.bits == 32:
            self.codes = rng.standard_normal((width, depth), np.float32)
        else:
            limit = MAX_WEIGHT_NORM // 4 if block_format.is_bounded else limit
            self.codes = rng.integers(-limit, limit, (width, depth), np.int8)
        shape = (width, block_format.block_count)
        self.parameters = [rng.uniform(-1, 1, shape).astype("float16")]
        self.parameters += [rng.integers(-8, 8, shape, np.int8)] if has_zero_points else []
        self.data = rng.standard_normal((*(7 if n is ROWS else n for n in rows), depth), np.float32)
        self.bias = rng.standard_normal(width, np.float32)
        weights = tuple(View.from_shape(x.shape, x.dtype.name, True) for x in self.weights)
        a, out = View.from_shape((*rows, depth)), View.from_shape((*rows, width))
        self.workload = BlockMatmul(
            a, weights, out, block_format, quantizes_data, make_bias_relu(out)
        )

    @property
    def weights(self):
        words = self.block_format.pack_codes(self.block_format.split_blocks(self.codes))
        return [words, *map(interleave_columns, self.parameters)]

    @property
    def arrays(self):
        bias = np.broadcast_to(self.bias, (*self.data.shape[:-1], len(self.bias)))
        return [self.data, *self.weights, bias]

    def evaluate_definition(self):
        inputs, outputs = self.workload.make_definition()
        return tir.evaluate(outputs, dict(zip(inputs, self.arrays, strict=True)))[0]

    def make_schedule(self, configuration, target):
        schedules.ranking.check_legal(self.workload, configuration, target, 2)
        return schedules.make_schedule(self.workload, configuration, target, 2)

    def run_kernel(self, configuration, target=HOST):
        s = self.make_schedule(configuration, target)
        bindings = {ROWS.symbol: self.data.shape[-2]}
        return run_schedule(
            s, dict(zip(s.inputs, self.arrays, strict=True)), target, None, bindings
        )[0]


CASES = {
    "int4": (Case(BlockFormat(4, 32, 96, 40)), BlockDots(4, 2, 2, 1, 2, 1)),
    "int4-one-row": (Case(BlockFormat(4, 32, 64, 150), (1,)), BlockDots(1, 2, 0, 1, 2, 3)),
    "int4-odd": (
        Case(BlockFormat(4, 20, 70, 21), (2, ROWS), has_zero_points=True),
        BlockDots(3, 1, 0, 2, 1, 2, 1024),
    ),
    "int8": (Case(BlockFormat(8, 64, 150, 33), has_zero_points=True), BlockDots(2, 2, 4, 4, 1, 1)),
    "int8-rotated": (Case(BlockFormat(8, 16, 40, 17, True)), BlockDots(1, 4, 0, 3, 1, 1)),
    "int8-bounded": (
        Case(BlockFormat(8, 32, 90, 36, True, True), (ROWS,)),
        BlockDots(4, 2, 3, 2, 1, 1),
    ),
    "float-data": (
        Case(BlockFormat(4, 48, 100, 20), (3,), False, True),
        BlockDots(2, 2, 3, 1, 1, 1),
    ),
    "float-codes": (Case(BlockFormat(32, 8, 20, 19), (3,), False), BlockDots(2, 1, 0, 2, 1, 2)),
}


@pytest.mark.parametrize("name", [name for name in CASES if name != "int8-bounded"])
def test_definition_matches_numpy(name):
    case, _ = CASES[name]
    block_format = case.block_format
    scales, *zero_points = (x.astype(float)[..., None] for x in case.parameters)
    weights = (block_format.split_blocks(case.codes) - sum(zero_points)) * scales
    blocks = block_format.split_blocks(case.data.reshape(-1, block_format.depth).astype(float))
    if block_format.is_rotated:
        blocks = blocks @ HADAMARD[: block_format.block_size, : block_format.block_size]
    if case.workload.quantizes_data:
        steps = np.abs(blocks).max(-1, keepdims=True) / 127
        blocks = np.rint(blocks / steps) * steps
    expected = np.maximum(np.einsum("mbe,nbe->mn", blocks, weights) + case.bias, 0)
    assert_close(case.evaluate_definition().reshape(expected.shape), expected)


@pytest.mark.parametrize("name", CASES)
def test_schedule_matches_definition(name):
    case, configuration = CASES[name]
    assert_close(case.run_kernel(configuration), case.evaluate_definition())


@pytest.mark.parametrize("name", ["int4-odd", "int8-bounded"])
@pytest.mark.parametrize("target", [x for x in TARGETS if x != HOST], ids=lambda x: x.cpu)
def test_schedule_matches_definition_on_other_x86_levels(name, target):
    case, configuration = CASES[name]
    assert_close(case.run_kernel(configuration, target), case.evaluate_definition())


@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a72"])
def test_schedule_matches_definition_on_board(board, cpu):
    target, jobs = tir.Target.parse(f"llvm -mcpu={cpu}"), []
    cases = [CASES[name] for name in ("int4", "int4-one-row", "int8", "int8-rotated", "float-data")]
    for case, configuration in cases:
        s = case.make_schedule(configuration, target)
        kernel = tir.build(s, target, dict(zip(s.inputs[1:], case.arrays[1:], strict=True)))
        jobs.append((kernel.library, kernel.make_feeds(case.data)))
    for (case, _), (actual,) in zip(cases, board.run_all(jobs), strict=True):
        assert_close(actual, case.evaluate_definition())


def test_bounded_sums_are_exact_for_data_parallel_to_the_largest_weights():
    case = Case(BlockFormat(8, 32, 32, 64, True, True), (64,))
    rng = np.random.default_rng(1)
    directions = rng.standard_normal((64, 2, 16)) ** rng.integers(0, 4, (64, 1, 1))
    directions[::2] *= -1
    directions[-1] = np.isin(np.arange(16), (0, 8))  # the pair that is added first
    codes = directions * MAX_WEIGHT_NORM / np.linalg.norm(directions, axis=2, keepdims=True)
    case.codes = np.clip(np.trunc(codes), -128, 127).astype("int8").reshape(64, 32)
    case.data = (directions.reshape(64, 32) @ HADAMARD / 32).astype("float32")
    actual = case.run_kernel(BlockDots(4, 2, 1, 16, 1, 1))
    assert_close(actual, case.evaluate_definition())
    product = directions.reshape(64, 32) @ (case.codes * case.parameters[0].astype(float)).T
    assert_close(actual, np.maximum(product + case.bias, 0), 0.01)


@pytest.mark.parametrize("name", ["int4", "int8-bounded"])
def test_rows_are_independent_at_extreme_values(name):
    case, configuration = CASES[name]
    case = Case(case.block_format)
    case.data[:5] *= np.array([0, 1e-37, 1e25, 1, 1], "float32")[:, None]
    case.data[3:5, 40] = np.nan, np.inf
    actual, expected = case.run_kernel(configuration), case.evaluate_definition()
    assert not np.isfinite(actual[3]).any()
    assert not (np.isfinite(actual[4]) & (actual[4] != 0)).any()
    for row in (0, 1, 2, 5, 6):
        assert_close(actual[row], expected[row])


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("znver3", "vpmaddubsw"),
        ("skylake-avx512", "vpmaddubsw"),
        ("alderlake", "vpdpbusd"),
        ("cascadelake", "vpdpbusd"),
        ("neoverse-n1", "sdot"),
    ],
)
def test_default_variants_use_the_dot_product_and_give_one_row_its_own_tile(cpu, instruction):
    target = tir.Target.parse(f"llvm -mcpu={cpu}")
    workload = Case(BlockFormat(4, 32, 576, 576), (ROWS,)).workload
    default = schedules.choose_default_configuration(workload, target, 1)
    variants = schedules.choose_variants(workload, default, target, 1)
    for row_count in (1, 128):
        bound = tir.substitute_sizes(variants, {ROWS.symbol: row_count})
        (selected,) = (x for condition, x in bound if all(size >= 1 for size in condition))
        assert (selected.rows == 1) == (row_count == 1)
        s = schedules.make_schedule(workload, selected, target, 1)
        assert not tir.lower(s).packed
        loops = find_inner_loops(tir.assembly(s, target))
        (products,) = filter(None, ([x for x in loop if instruction in x] for loop in loops))
        register = {64: "zmm", 32: "ymm", 16: ".16b"}[target.vector_bytes]
        assert all(register in line for line in products)


@pytest.mark.parametrize("change", [{"vectors": 3}, {"panel": 4}, {"slices": -1}, {"rows": "4"}])
def test_illegal_knobs_are_rejected(change):
    case, configuration = CASES["int4"]
    with pytest.raises(UserError, match=f"{next(iter(change))} must be"):
        replace(configuration, **change).check_legal(case.workload, Machine(HOST, 2))

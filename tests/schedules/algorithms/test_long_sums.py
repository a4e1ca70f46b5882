"""Long float32 sums and scans, compared with float64. Equal terms maximize the rounding error."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import relay_like
import schedules
import tir
from relay_like.ir.expr import TensorType
from relay_like.ops import reductions
from schedules import Machine, Matmul, Stages
from schedules.algorithms.generic import Generic
from tests.support.schedules import harness
from tests.support.schedules.harness import make_dense_view
from tests.support.tir import harness as tir_harness

HOST = Machine(tir.Target.parse("llvm"), 2)


def make_near_constant_array(*shape):
    array = np.full(shape, 0.7, "float32")
    array.reshape(-1)[::97] = 0.1
    return array


def make_workload(op, shape):
    x = tir.placeholder("x", shape)
    return Stages((x,), (op.lower(op.infer_type(TensorType(shape, "float32")), x),))


def run_schedule(schedule, *arrays):
    return tir.build(schedule, "llvm", threads=2)(*arrays)[0]


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((300_007,), (0,)), ((50_001, 19), (0,)), ((3, 100_003), (1,)), ((301, 5, 333), (0, 2))],
)
def test_every_generic_variant_sums_accurately(shape, axes):
    workload, x = (
        make_workload(reductions.Reduce("add", axes), shape),
        make_near_constant_array(*shape),
    )
    expected = x.sum(axes, "float64", keepdims=True)
    variants = (variant.schedule(workload, HOST) for variant in Generic.space(workload, HOST))
    for schedule in {str(schedule): schedule for schedule in variants}.values():
        np.testing.assert_allclose(run_schedule(schedule, x), expected, rtol=5e-7)


@pytest.mark.parametrize("panel", [None, 3, 1000])
def test_a_manual_schedule_sums_accurately(panel):
    x, k = tir.placeholder("x", (100_003, 5)), tir.axis("k", 100_003)
    total = tir.compute("total", (5,), lambda j: tir.sum(x[k, j], k))
    schedule = tir.schedule([x], [total])
    columns, rows = schedule.loops(total)
    if panel:
        schedule = schedule.split(rows, panel).reorder(rows.outer, rows.inner, columns)
        schedule = schedule.vectorize(columns).cache_write(rows.outer)
    array = make_near_constant_array(*x.shape)
    (actual,) = tir_harness.run_schedule(schedule, {x: array})
    np.testing.assert_allclose(actual, array.sum(0, "float64"), rtol=5e-7)


@pytest.mark.parametrize(
    ("shape", "axis"), [((96_000,), 0), ((20_000, 21), 0), ((19, 20_000), 1), ((3, 9000, 5), 1)]
)
def test_cumsum_accumulates_in_float64(shape, axis):
    workload, x = make_workload(reductions.Cumsum(axis), shape), make_near_constant_array(*shape)
    expected = x.cumsum(axis, "float64").astype("float32")
    (interpreted,) = tir.evaluate(workload.results, {workload.placeholders[0]: x})
    np.testing.assert_array_equal(interpreted, expected)
    np.testing.assert_array_equal(run_schedule(Generic().schedule(workload, HOST), x), expected)


def test_a_reversed_running_product_accumulates_in_float64():
    x, k = tir.placeholder("x", (5000,)), tir.axis("k", 4999)
    start = tir.compute("products", x.shape, lambda i: x[i])
    products = start.update([k], [4998 - k], x[4998 - k] * start[4999 - k])
    array = np.full(x.shape, 1.001, "float32")
    expected = array.cumprod(dtype="float64").astype("float32")[::-1]
    np.testing.assert_array_equal(tir.evaluate([products], {x: array})[0], expected)
    np.testing.assert_array_equal(run_schedule(tir.schedule([x], [products]), array), expected)


IMAGE_FUNCTIONS = {
    "sum": lambda x: x.sum(),
    "mean": lambda x: x.mean((2, 3)),
    "variance": lambda x: x.var((2, 3)),
    "norm": lambda x: x.norm(dim=(2, 3)),
    "instance_norm": F.instance_norm,
    "group_norm": lambda x: F.group_norm(x, 2),
    "average_pool": lambda x: F.avg_pool2d(x, 150),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x, (7, 3)),
    "softmax": lambda x: x.flatten(2).softmax(-1),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "cumprod": lambda x: (x.flatten(2) > 0.5).float().mul(2**-14).add(1).cumprod(-1),
}


class Functions(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        return [function(x) for function in self.functions]


def compute_errors(functions, x):
    """Return the maximum error of each of `functions` on `x`, relative to its largest result."""
    module = Functions(list(functions.values())).eval()
    model = relay_like.build(*relay_like.from_pytorch(module, (x,)), threads=2).load(threads=2)
    pairs = zip(functions, model.run({"x": x.numpy()}), module(x.double()), strict=True)
    return {name: np.abs(y - exact.numpy()).max() / exact.abs().max() for name, y, exact in pairs}


@pytest.mark.parametrize("channels_last", [False, True])
def test_large_image_reductions_match_float64(channels_last):
    x = torch.full((1, 4, 300, 301), 0.7)
    x[..., 75:150, 75:150] = 0.1
    functions = IMAGE_FUNCTIONS
    if channels_last:
        x = x.permute(0, 2, 3, 1).contiguous()
        functions = {k: lambda x, f=f: f(x.permute(0, 3, 1, 2)) for k, f in functions.items()}
    errors = compute_errors(functions, x)
    assert {name: error for name, error in errors.items() if not error < 1e-6} == {}


def test_long_dot_products_match_float64():
    """The bound is the error of 256 equal terms in one accumulator, a typical BLAS block."""
    functions = {
        "matmul": lambda x: x @ x.T,
        "matvec": lambda x: x @ x[0],
        "convolution": lambda x: F.conv1d(x.view(1, -1, 20), x.view(20, -1, 1)),
        "attention": lambda x: F.scaled_dot_product_attention(
            x[None, :4, :10], x.view(1, -1, 10), x.view(1, -1, 10)
        ),
    }
    errors = compute_errors(functions, torch.full((20, 200_000), 0.7))
    assert {name: error for name, error in errors.items() if not error < 4e-6} == {}


def test_overflowing_float16_tiles_are_recomputed(board):
    """Only the odd rows' accumulators overflow float16. The even rows must be bit-identical."""
    workload = Matmul(
        make_dense_view(9, 500), make_dense_view(500, 21, constant=True), make_dense_view(9, 21)
    )
    workload = harness.convert_operand_dtypes(workload, "float16", "float16")
    small, weights = harness.make_random_memory(workload)
    large = small.reshape(9, 500).copy()
    large[1::2] *= 8000
    configuration = schedules.choose_default_configuration(
        workload, tir.Target.parse(board.target), 1
    )
    memories = [small, weights], [large.ravel(), weights]
    built = [
        harness.build_kernel(workload, configuration, memory, board.target) for memory in memories
    ]
    (baseline,), (actual,) = board.run_all(
        [(k.library, k.make_feeds(*arrays)) for k, arrays in built]
    )
    expected = harness.compute_expected(workload, memories[1])
    assert np.abs(expected).max() > 65_504
    harness.assert_close(actual, expected, tolerance=1e-2)
    np.testing.assert_array_equal(actual[::2], baseline[::2])

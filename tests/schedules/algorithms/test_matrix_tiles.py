"""`smmla` and `bfmmla` kernels on an emulated core that has them."""

import numpy as np
import pytest

import relay_like
import tir
from loopwright_runtime import UserError
from relay_like import Module, const, ops, var
from relay_like.ops.nn import Conv, Matmul
from schedules.algorithms.matrix_tiles import MatrixTiles
from schedules.ranking import check_legal
from tests.support.board import Board
from tests.support.relay_like.graph_helpers import make_values
from tests.support.schedules.harness import convert_operand_dtypes, make_dense_view, make_matmul

V1, N1 = "llvm -mcpu=neoverse-v1", "llvm -mcpu=neoverse-n1"


def get_algorithms(library):
    return [kernel["algorithm"] for kernel in library.description["entries"][0]["kernels"]]


def test_smmla_gives_the_bits_of_sdot():
    rng, inputs, outputs = np.random.default_rng(0), [], []

    def add_layer(op, shape, weight_shape):
        inputs.append(var(f"x{len(inputs)}", shape, "int8"))
        outputs.append(op(inputs[-1], const(rng.integers(-128, 128, weight_shape, np.int8))))

    def make_conv(stride, pad, groups=1):
        return Conv((stride,) * 2, (1, 1), ((pad, pad),) * 2, True, groups, "int32", -7)

    add_layer(Matmul("int32"), (49, 100), (100, 72))
    add_layer(Matmul("int32"), (3, 13, 259), (259, 128))
    add_layer(make_conv(1, 1), (2, 9, 7, 36), (3, 3, 36, 64))
    add_layer(make_conv(2, 1, groups=2), (1, 11, 11, 70), (3, 3, 35, 128))
    add_layer(make_conv(2, 3), (1, 19, 22, 3), (7, 7, 3, 64))
    mod = Module.of(inputs, outputs)
    feeds = {x.name: rng.integers(-128, 128, x.shape, np.int8) for x in inputs}
    matrix, dot = (relay_like.build(mod, target=target, threads=2) for target in (V1, N1))
    assert (get_algorithms(matrix), "matrix_tiles" in get_algorithms(dot)) == (
        ["matrix_tiles"] * 5,
        False,
    )
    results = Board.find("max").run_all([(matrix, feeds), (dot, feeds)])
    for *actual, expected in zip(*results, relay_like.evaluate(mod, None, feeds), strict=True):
        np.testing.assert_array_equal(actual, [expected] * 2)


def test_bf16_precision_uses_bfmmla_and_bfdot():
    def round_to_bfloat16(array):
        return array.astype("bfloat16").astype(np.float64)

    weight, inputs = make_values((70, 64)), [var("many", (23, 70)), var("one", (1, 70))]
    mod = Module.of(inputs, [ops.relu(ops.matmul(x, const(weight))) for x in inputs])
    library = relay_like.build(mod, target=V1, precision="bf16", threads=2)
    assert {"matrix_tiles", "direct"} <= set(get_algorithms(library))
    feeds = {x.name: make_values(x.shape, 1) for x in inputs}
    for actual, x in zip(Board.find("max").run(library, feeds), feeds.values(), strict=True):
        expected = np.maximum(round_to_bfloat16(x) @ round_to_bfloat16(weight), 0)
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(("target", "columns"), [(N1, 16), (V1, 12)])
def test_inapplicable_record_is_rejected(target, columns):
    matmul = make_matmul(make_dense_view(8, 32), make_dense_view(32, columns, constant=True))
    workload = convert_operand_dtypes(matmul, "int8", "int8")
    with pytest.raises(UserError, match="matrix_tiles requires"):
        check_legal(workload, MatrixTiles(2, 1, 1), tir.Target.parse(target), 1)


def test_bf16_convolution_of_one_channel_ignores_nan_outside_the_window():
    x = var("x", (1, 1, 40))
    mod = Module.of([x], [ops.conv(x, const(make_values((16, 1, 3))))])
    library = relay_like.build(mod, target=V1, precision="bf16", threads=1)
    data = np.ones(x.shape, np.float32)
    data[..., 20] = np.nan
    (actual,) = Board.find("max").run(library, {"x": data})
    assert np.flatnonzero(np.isnan(actual).any((0, 1))).tolist() == [18, 19, 20]

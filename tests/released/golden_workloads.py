"""Workloads that cover every serialized field and every kind of expression in a log key."""

import math
from dataclasses import replace

import tir
from schedules import Attention, Conv, Epilogue, FusedLayers, Matmul, Pool, Stages, View

RESULT = Epilogue.make_result_symbol()
IMAGE = View.from_shape((1, 8, 8, 4))
UNIT, PADS = (1, 1), ((1, 1), (1, 1))
CONV = Conv(IMAGE, View.from_shape((3, 3, 4, 4), constant=True), IMAGE, UNIT, UNIT, PADS)
POOL = Pool(IMAGE, View.from_shape((1, 4, 4, 4)), "max", (2, 2), (2, 2), UNIT, ((0, 0), (0, 0)))
MATMUL = Matmul(View.from_shape((4, 8)), View((8, 2), (1, 8)), View.from_shape((4, 2)))
HEADS = View.from_shape((2, 6, 4))
ATTENTION = Attention(HEADS, HEADS, HEADS, HEADS)
BIAS = Epilogue(
    tir.maximum(RESULT + Epilogue.make_operand_symbol(0), 0),
    (View(IMAGE.shape, (0, 0, 0, 1), constant=True),),
)
X = tir.placeholder("x", (6, 6))
INDICES = tir.placeholder("indices", (6,), "int64", constant=True, finite=True)


def make_stages(element):
    return Stages((X, INDICES), (tir.define_stage("y", (6, 6), "ij", lambda at: element(*at)),))


def make_scan():
    step = tir.axis("step", 5)
    row = tir.placeholder("row", (1, 6), strides=(12, 2))
    scan = tir.define_stage("scan", (6,), (), lambda at: row[0, at[0]])
    scan = scan.update([step], [step + 1], scan[step] + scan[step + 1])
    scan = scan.update([step], [step], 0, where=scan[step] < 0)
    same_name = tir.define_stage("scan", (6,), (), lambda at: -scan[at])
    return Stages((row,), (same_name.strided((3,)), scan))


def square_long_expression(i, j):
    shared = tir.exp(X[i, j] * 0.125 + X[j, i] * 0.375) / tir.apply("sqrt", X[i, i] - X[j, j])
    return shared * shared - (X[i, j] - X[j, i])


def sum_all_constants(dtype):
    value = tir.cast(RESULT, dtype)
    for constant in (0.1, -0.0, 1e-4, 1e-5, 999.0, 1e3, 1e6, 1e16, math.inf, math.nan):
        value = value + constant
    return replace(MATMUL, epilogue=Epilogue(value))


WORKLOADS = {
    "conv": CONV,
    "conv_grouped": replace(
        CONV, weight=View.from_shape((3, 3, 1, 4)), groups=4, epilogue=BIAS, density=0.5
    ),
    "conv_int8": Conv(
        View.from_shape(IMAGE.shape, "uint8"),
        View.from_shape((3, 3, 4, 4), "int8", constant=True),
        *(IMAGE, UNIT, UNIT, PADS),
        epilogue=Epilogue(tir.cast(Epilogue.make_result_symbol("int32") - 7, "float32") * 0.0123),
        accumulator_dtype="int32",
        pad_value=128,
    ),
    "pool": POOL,
    "pool_average": replace(POOL, kind="add", epilogue=Epilogue(RESULT * 0.25)),
    "chain": FusedLayers((replace(CONV, epilogue=BIAS), POOL)),
    "matmul": MATMUL,
    "matmul_int8": replace(
        MATMUL,
        a=View.from_shape((4, 8), "uint8"),
        b=View.from_shape((8, 2), "int8"),
        accumulator_dtype="int32",
        pad_value=3,
    ),
    **{
        f"constants_{dtype}": sum_all_constants(dtype)
        for dtype in ("bfloat16", "float16", "float32", "float64")
    },
    "attention": replace(ATTENTION, scores=Epilogue(RESULT * 0.5), nan_to_zero=True),
    "attention_masked": replace(ATTENTION, masked_to_zero=True),
    "index_arithmetic": make_stages(lambda i, j: X.padded(-1)[(i + j) // 2 - 1, (5 - 3 * i) % 4]),
    "index_extrema": make_stages(lambda i, j: X[tir.minimum(i, j), tir.maximum(j, 5 - i)]),
    "indirect_indices": make_stages(
        lambda i, j: X.padded(0)[
            tir.checked_index(INDICES[i], 3) + tir.clamped_index(INDICES.padded(1)[j + 1], 3) + i,
            i * j,
        ]
    ),
    "conditions": make_stages(
        lambda i, j: tir.where(
            (i < j) & (X[i, j] <= 1) | ~tir.equal(i, 2) ^ tir.apply("ne", X[i, j], X[j, i]),
            tir.choose(i % 2, [X[i, j], 2.5]),
            tir.fma(X[i, j], 2, 3),
        )
    ),
    "integers": make_stages(
        lambda i, j: tir.apply("shr", tir.bitcast(X[i, j], "int32"), 3) & tir.cast(i + j, "int32")
    ),
    "reduction": make_stages(
        lambda i, j: tir.reduce("max", X[i, k := tir.axis("k", 6)] * X[k, j], k) + 1
    ),
    "shared_subexpression": make_stages(square_long_expression),
    "updates": make_scan(),
}

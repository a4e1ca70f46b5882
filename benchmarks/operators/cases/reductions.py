"""Reductions, scans, softmax, normalization and losses."""

from collections.abc import Iterator

from benchmarks.operators.case import (
    Case,
    make_case,
    make_constant,
    make_indices,
    make_input,
    make_weight,
)
from benchmarks.operators.cases.operands import (
    CHANNELS,
    FEATURES,
    IMAGE,
    LONG_ROWS,
    MATRIX,
    ROWS,
    SHORT_ROWS,
)

LAYOUTS = {  # variant: operand, axis
    "rows": (MATRIX, 1),
    "columns": (MATRIX, 0),
    "long rows": (LONG_ROWS, 1),
    "short rows": (SHORT_ROWS, 1),
    "channels": (IMAGE, 1),
}
POSITIVE = make_input(ROWS, FEATURES, low=0.99, high=1.01)


def make_reduction_cases() -> Iterator[Case]:
    for operator in ("ReduceSum", "ReduceMax"):
        for variant, (x, axis) in LAYOUTS.items():
            yield make_case(operator, variant, x, make_constant([axis]))
        yield from make_case(operator, "all", POSITIVE).with_dynamic_twin()
        yield make_case(operator, "long columns", SHORT_ROWS, make_constant([0]))
        integers = make_input(ROWS, FEATURES, dtype="int64")
        yield make_case(operator, "int64", integers, make_constant([1]))
    for variant, axes in (("pixels", [2, 3]), ("height", [2]), ("width", [3])):
        yield from make_case("ReduceMean", variant, IMAGE, make_constant(axes)).with_dynamic_twin()
    for name in ("L1", "L2", "LogSum", "LogSumExp", "Min", "Prod", "SumSquare"):
        for variant, axis in (("rows", 1), ("columns", 0)):
            yield make_case(f"Reduce{name}", variant, POSITIVE, make_constant([axis]))
    for variant, (x, axis) in LAYOUTS.items():
        yield make_case("CumSum", variant, x, make_constant(axis))
    yield make_case("CumSum", "reverse", MATRIX, make_constant(1), reverse=1, exclusive=1)
    yield make_case("CumSum", "int64", make_input(ROWS, FEATURES, dtype="int64"), make_constant(1))
    for variant, axis in (("rows", 1), ("columns", 0)):
        yield make_case("CumProd", variant, POSITIVE, make_constant(axis)).with_options(opset=26)


def make_normalization_cases() -> Iterator[Case]:
    for operator in ("Softmax", "LogSoftmax"):
        for variant, (x, axis) in LAYOUTS.items():
            yield make_case(operator, variant, x, axis=axis)
    yield make_case("Softmax", "long rows", LONG_ROWS).with_options(is_dynamic=True)
    yield make_case("Hardmax", "", MATRIX)
    per_channel, per_feature = make_weight(CHANNELS, low=0.5, high=1), make_weight(FEATURES)
    yield make_case("BatchNormalization", "", IMAGE, *[per_channel] * 4)
    operands = IMAGE, per_channel, per_channel
    yield from make_case("InstanceNormalization", "", *operands).with_dynamic_twin()
    yield make_case("GroupNormalization", "", *operands, num_groups=8)
    yield from make_case("LayerNormalization", "", MATRIX, *[per_feature] * 2).with_dynamic_twin()
    yield make_case("LayerNormalization", "short rows", SHORT_ROWS, make_weight(4)).with_options(
        tolerance=1e-3
    )
    yield make_case("RMSNormalization", "", MATRIX, per_feature)
    yield make_case("MeanVarianceNormalization", "", IMAGE)
    yield make_case("LRN", "", IMAGE, size=5)
    yield make_case("LRN", "beta=0.6", IMAGE, size=5, beta=0.6)
    yield make_case("LpNormalization", "rows", MATRIX)
    yield make_case("LpNormalization", "p=1 channels", IMAGE, axis=1, p=1)


def make_cases() -> Iterator[Case]:
    yield from make_reduction_cases()
    yield from make_normalization_cases()
    for operator in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        yield make_case(operator, "", POSITIVE, make_indices(ROWS, high=FEATURES))

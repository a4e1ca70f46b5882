"""Gathers, scatters and selection."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.operators.case import (
    Case,
    Scaled,
    make_case,
    make_constant,
    make_indices,
    make_input,
    make_weight,
)
from benchmarks.operators.cases.operands import (
    FEATURES,
    IMAGE,
    LENGTH,
    LONG_ROWS,
    MATRIX,
    ROWS,
    SHORT_ROWS,
    STEPS,
)


def make_permutations(shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    """Return a permutation of the last axis in each row."""
    return generator.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)


def make_distinct_values(shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    return generator.permutation(math.prod(shape)).reshape(shape)


def make_gather_cases() -> Iterator[Case]:
    table = make_weight(2000, 384)
    yield from make_case("Gather", "rows", table, make_indices(ROWS, high=2000)).with_dynamic_twin()
    yield make_case("Gather", "columns", MATRIX, make_indices(256, high=FEATURES), axis=1)
    yield make_case("Gather", "scalars", make_input(LENGTH), make_indices(LENGTH, high=LENGTH))
    yield make_case("Gather", "short rows", SHORT_ROWS, make_indices(LENGTH, high=LENGTH))
    yield make_case("Gather", "one column", SHORT_ROWS, make_constant(2), axis=1)
    for axis, high in enumerate((ROWS, FEATURES)):
        indices = make_indices(ROWS, FEATURES, high=high)
        yield make_case("GatherElements", f"axis={axis}", MATRIX, indices, axis=axis)
    yield make_case("GatherND", "rows", MATRIX, make_indices(ROWS, 1, high=ROWS))
    yield make_case("GatherND", "scalars", make_input(300, 300), make_indices(LENGTH, 2, high=300))
    values = make_constant([0, 1], "float32")
    yield make_case(
        "OneHot", "", make_indices(ROWS, high=FEATURES), make_constant(FEATURES), values
    )
    lengths = make_input(4, dtype="int64", low=1, high=STEPS)
    yield make_case("ReverseSequence", "", make_input(STEPS, 4, 256), lengths)


def make_scatter_cases() -> Iterator[Case]:
    permutations = make_input(ROWS, FEATURES, dtype="int64", values=make_permutations)
    yield make_case("Scatter", "", MATRIX, permutations, MATRIX, axis=1).with_options(opset=10)
    yield make_case("ScatterElements", "", MATRIX, permutations, MATRIX, axis=1)
    for reduction in ("add", "max"):
        operands = MATRIX, make_indices(ROWS, FEATURES, high=ROWS), MATRIX
        yield make_case("ScatterElements", reduction, *operands, reduction=reduction)
    rows = make_input(ROWS, 1, dtype="int64", values=make_distinct_values)
    yield make_case("ScatterND", "rows", MATRIX, rows, MATRIX)
    operands = make_input(300, 300), make_indices(LENGTH, 2, high=300), make_input(LENGTH)
    yield make_case("ScatterND", "add scalars", *operands, reduction="add")
    operands = make_input(1, 4, STEPS, 64), make_input(1, 4, 2, 64), make_indices(1, high=2)
    yield make_case("TensorScatter", "", *operands).with_options(opset=24)


def make_selection_cases() -> Iterator[Case]:
    layouts = {"rows": MATRIX, "long rows": LONG_ROWS, "short rows": SHORT_ROWS, "channels": IMAGE}
    for variant, x in layouts.items():
        yield from make_case("ArgMax", variant, x, axis=1).with_dynamic_twin()
    yield make_case("ArgMax", "int64", make_input(ROWS, FEATURES, dtype="int64", high=999), axis=1)
    yield make_case("ArgMin", "rows", MATRIX, axis=1)
    yield make_case("ArgMin", "columns last", MATRIX, axis=0, select_last_index=1)
    selections = {  # variant: shape, k, attributes
        "k=1": ((ROWS, FEATURES), 1, {}),
        "k=5": ((ROWS, FEATURES), 5, {}),
        "k=50 long rows": ((4, LENGTH), 50, {}),
        "k=10 smallest": ((4, LENGTH), 10, {"largest": 0}),
        "k=2 short rows": ((LENGTH, 8), 2, {}),
        "k=3 channels": ((1, 32, LENGTH.derive(lambda x: x // 4)), 3, {"axis": 1}),
        "half": ((1, LENGTH), LENGTH.derive(lambda x: x // 2), {}),
        "full sort": ((Scaled(1, 16, 160), FEATURES), FEATURES, {}),
    }
    for variant, (shape, k, attributes) in selections.items():
        x = make_input(*shape, values=make_distinct_values)
        case = make_case("TopK", variant, x, make_constant([k]), **attributes)
        yield case.with_options(output_count=2)


def make_cases() -> Iterator[Case]:
    yield from make_gather_cases()
    yield from make_scatter_cases()
    yield from make_selection_cases()

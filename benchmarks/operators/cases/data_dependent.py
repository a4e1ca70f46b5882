"""Operators whose results have data-dependent shapes or random values."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.operators.case import (
    Case,
    Scaled,
    make_case,
    make_constant,
    make_indices,
    make_input,
)
from benchmarks.operators.cases.indexing import make_distinct_values
from benchmarks.operators.cases.operands import FEATURES, LENGTH, MATRIX, ROWS

BOXES = Scaled(20, 1000, 10_000)


def make_scattered_boxes(shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    corners = generator.uniform(0, 500, (*shape[:-1], 2))
    return np.concatenate([corners, corners + generator.uniform(30, 150, corners.shape)], -1)


def make_scores(shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    ranks = make_distinct_values(shape, generator)
    return (ranks / ranks.size) ** 8


def make_selection_cases() -> Iterator[Case]:
    yield from make_case(
        "NonZero", "mask", make_input(ROWS, FEATURES, dtype="bool")
    ).with_dynamic_twin()
    sparse = make_input(LENGTH, values=lambda shape, generator: generator.random(shape) < 0.02)
    yield make_case("NonZero", "sparse", sparse)
    yield make_case("Compress", "rows", MATRIX, make_input(ROWS, dtype="bool"), axis=0)
    yield make_case("Compress", "flat", make_input(LENGTH), make_input(LENGTH, dtype="bool"))
    yield make_case("Unique", "few", make_indices(LENGTH, high=50))
    yield make_case("Unique", "all outputs", make_indices(LENGTH, high=LENGTH)).with_options(
        output_count=4
    )
    yield make_case("Unique", "unsorted", make_input(LENGTH), sorted=0)
    yield make_case("Unique", "rows", make_indices(BOXES, 3, high=6), axis=0)
    suppressions = {  # variant: class count, maximum per class, score threshold
        "": (1, 100, 0.0),
        "classes": (20, 100, 0.3),
        "unlimited": (1, 2**62, 0.0),
    }
    for variant, (class_count, limit, threshold) in suppressions.items():
        yield make_case(
            *("NonMaxSuppression", variant, make_input(1, BOXES, 4, values=make_scattered_boxes)),
            make_input(1, class_count, BOXES, values=make_scores),
            make_constant([limit]),
            *(make_constant([x], "float32") for x in (0.5, threshold)),
        )


def make_random_cases() -> Iterator[Case]:
    for operator in ("RandomNormal", "RandomUniform"):
        yield make_case(operator, "", shape=[ROWS, FEATURES])
        yield make_case(f"{operator}Like", "", MATRIX)
    yield make_case("Bernoulli", "", make_input(ROWS, FEATURES, low=0, high=1))
    yield make_case("Multinomial", "", make_input(1, LENGTH))
    yield make_case("Multinomial", "samples", MATRIX, sample_size=16)


def make_cases() -> Iterator[Case]:
    yield from make_selection_cases()
    yield from (case.with_options(is_random=True, opset=21) for case in make_random_cases())

"""The operators of ai.onnx.ml."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operators.case import (
    Case,
    Scaled,
    make_case,
    make_constant,
    make_indices,
    make_input,
)

SAMPLE_COUNT, FEATURE_COUNT, CLASS_COUNT = Scaled(1, 1000, 10_000), 30, 5
SAMPLES = make_input(SAMPLE_COUNT, FEATURE_COUNT)


def make_floats(count: int) -> list[float]:
    return np.random.default_rng(count).uniform(0.5, 1, count).tolist()


def make_cases() -> Iterator[Case]:
    per_feature = make_floats(FEATURE_COUNT)
    operators = {  # name: operands, attributes
        "ArrayFeatureExtractor": ([SAMPLES, make_constant([7, 1, 2, 20])], {}),
        "Binarizer": ([SAMPLES], {"threshold": 0.5}),
        "FeatureVectorizer": ([SAMPLES] * 2, {"inputdimensions": [FEATURE_COUNT] * 2}),
        "Imputer": (
            [SAMPLES],
            {"imputed_value_floats": per_feature, "replaced_value_float": np.nan},
        ),
        "LinearRegressor": ([SAMPLES], {"coefficients": per_feature, "intercepts": [1.0]}),
        "Normalizer": ([SAMPLES], {"norm": "L2"}),
        "OneHotEncoder": ([make_indices(SAMPLE_COUNT, high=20)], {"cats_int64s": list(range(20))}),
        "Scaler": ([SAMPLES], {"offset": per_feature, "scale": per_feature}),
    }
    for name, (operands, attributes) in operators.items():
        yield make_case(f"ai.onnx.ml::{name}", "", *operands, **attributes)
    yield make_case(
        *("ai.onnx.ml::LinearClassifier", "", SAMPLES),
        coefficients=make_floats(CLASS_COUNT * FEATURE_COUNT),
        intercepts=make_floats(CLASS_COUNT),
        classlabels_ints=list(range(CLASS_COUNT)),
        post_transform="SOFTMAX",
    ).with_options(output_count=2)

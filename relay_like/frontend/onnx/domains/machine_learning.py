"""The linear models and numeric preprocessing of ai.onnx.ml."""

import math
from collections.abc import Sequence

import numpy as np

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose import linear, movement, reductions
from relay_like.frontend.decompose.arithmetic import Unary
from relay_like.frontend.decompose.values import select_option
from relay_like.frontend.onnx.converter import Converter
from relay_like.ir.expr import Array, Expr, const
from tir import Size
from tir.ir.sizes import to_static

Floats = Sequence[float]
_SOFTMAX_ZERO_THRESHOLD = 1e-7


def _make_matrix(x: Expr) -> Expr:
    """Return `x` as float32 [samples, features]. A vector is one sample."""
    return ops.cast(movement.flatten(x, min(x.ndim - 1, 1)), "float32")


def _compute_softmax_of_nonzero(scores: Expr) -> Expr:
    is_zero = ops.less_equal(ops.absolute(scores), _SOFTMAX_ZERO_THRESHOLD)
    return ops.softmax(ops.where(is_zero, -math.inf, scores))


def _compute_probit(p: Expr) -> Expr:
    """Invert the normal distribution by Winitzki's approximation, as ONNX's reference does."""
    shape_constant, x = 0.147, ops.subtract(ops.multiply(p, 2), 1)
    logarithm = ops.log(ops.multiply(ops.subtract(1, x), ops.add(1, x)))
    v = ops.add(ops.multiply(logarithm, 0.5), 2 / (math.pi * shape_constant))
    root = ops.sqrt(ops.subtract(ops.multiply(v, v), ops.divide(logarithm, shape_constant)))
    magnitude = ops.sqrt(ops.multiply(ops.subtract(root, v), 2))
    return ops.where(ops.less(x, 0), ops.negative(magnitude), magnitude)


_POST_TRANSFORMS: dict[str, Unary] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX": ops.softmax,
    "SOFTMAX_ZERO": _compute_softmax_of_nonzero,
    "PROBIT": _compute_probit,
}


def _select_transform(name: str, row_count: Size, for_one_row: Sequence[str]) -> Unary:
    """Return the transform `name`. Runtimes agree only on `for_one_row` if `row_count` is 1."""
    names = for_one_row if row_count == 1 else _POST_TRANSFORMS
    return select_option({x: _POST_TRANSFORMS[x] for x in names}, name, "post_transform")


def _compute_scores(x: Expr, coefficients: Floats, intercepts: Floats) -> Expr:
    samples = _make_matrix(x)
    feature_count = to_static(samples.shape[1], "the feature count")
    if not coefficients or len(coefficients) % feature_count:
        raise UserError(
            f"the {len(coefficients)} coefficients are not rows of the {feature_count} features"
        )
    weight = const(np.reshape(coefficients, (-1, feature_count)), "float32")
    return linear.apply_linear(
        samples, weight, const(intercepts, "float32") if intercepts else None
    )


def convert_linear_regressor(
    x: Expr,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Expr:
    scores = _compute_scores(x, coefficients, intercepts)
    if scores.shape[1] != targets:
        raise UserError(f"targets={targets}, but the coefficients have {scores.shape[1]} rows")
    return _select_transform(post_transform, targets, ("NONE", "PROBIT"))(scores)


def convert_linear_classifier(
    x: Expr,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Expr | Array]:
    """Return the labels and the scores. With string labels, only the scores can be used."""
    scores = _compute_scores(x, coefficients, intercepts)
    transform = _select_transform(post_transform, scores.shape[1], ("NONE", "LOGISTIC"))
    if scores.shape[1] == 1:
        classes = ops.cast(ops.greater(movement.squeeze(scores, [1]), 0), "int64")
        if len(classlabels_ints or classlabels_strings) == 2:
            negative = ops.subtract(1, scores) if post_transform == "NONE" else ops.negative(scores)
            scores = ops.concat([negative, scores], 1)
    else:
        classes = reductions.find_extremum_index("max", scores, 1, keepdims=False)
    if classlabels_strings:
        return [np.array(classlabels_strings), transform(scores)]
    if len(classlabels_ints) > 1:
        classes = ops.take(const(classlabels_ints, "int64"), classes)
    return [classes, transform(scores)]


def convert_scaler(x: Expr, *, offset: Floats = (0,), scale: Floats = (1,)) -> Expr:
    dtype = "float64" if x.dtype == "float64" else "float32"
    axis = min(x.ndim - 1, 1)
    offsets, factors = (
        movement.reshape_per_channel(const(values, dtype), x.ndim, axis)
        for values in (offset, scale)
    )
    return ops.cast(ops.multiply(ops.subtract(ops.cast(x, dtype), offsets), factors), "float32")


def convert_normalizer(x: Expr, *, norm: str = "MAX") -> Expr:
    x = ops.cast(x, "float32")
    order = select_option({"MAX": None, "L1": 1, "L2": 2}, norm, "norm")
    divisor = reductions.compute_norm(x, order, -1, True) if order else ops.reduce_max(x, -1, True)
    return ops.divide(x, ops.where(ops.equal(divisor, 0), 1, divisor))


def convert_imputer(
    x: Expr,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Expr:
    values = imputed_value_floats or imputed_value_int64s
    if not values:
        raise UserError("imputed_value_floats and imputed_value_int64s are both missing")
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = ops.isnan(x) if math.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(is_missing, const(values, x.dtype), x)


def convert_array_feature_extractor(x: Expr, indices: Expr) -> Expr:
    rows = movement.unsqueeze(x, [0]) if x.ndim == 1 else x
    return movement.take(rows, ops.reshape(indices, [indices.size]), -1)


def convert_feature_vectorizer(*parts: Expr, inputdimensions: Sequence[int]) -> Expr:
    matrices = zip(map(_make_matrix, parts), inputdimensions, strict=True)
    return ops.concat([movement.pad(x, [(0, 0), (0, n - x.shape[1])]) for x, n in matrices], 1)


def convert_one_hot_encoder(x: Expr, *, cats_int64s: Sequence[int], zeros: int = 1) -> Expr:
    """Encode integer categories. `zeros` must be 1."""
    if not zeros:
        raise UserError("zeros=0 is not supported; export the encoder to ignore unknown categories")
    values = movement.unsqueeze(ops.cast(x, "int64"), [-1])
    return ops.cast(ops.equal(values, const(cats_int64s, "int64")), "float32")


CONVERTERS: dict[str, Converter] = {
    "ArrayFeatureExtractor": convert_array_feature_extractor,
    "Binarizer": lambda x, *, threshold=0: ops.cast(ops.greater(x, threshold), x.dtype),
    "FeatureVectorizer": convert_feature_vectorizer,
    "Imputer": convert_imputer,
    "LinearClassifier": convert_linear_classifier,
    "LinearRegressor": convert_linear_regressor,
    "Normalizer": convert_normalizer,
    "OneHotEncoder": convert_one_hot_encoder,
    "Scaler": convert_scaler,
}

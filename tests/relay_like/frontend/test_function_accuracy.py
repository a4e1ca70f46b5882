"""Compiled element-wise functions against float64: near 0, in the tails, and at inf and NaN."""

import numpy as np
import torch
from torch.nn import functional as F

import relay_like
from tests.support.relay_like.onnx_models import parse_model

FLOAT32 = np.finfo("float32")
MAGNITUDES = np.concatenate(
    [np.geomspace(1e-45, 3.4e38, 1000), np.geomspace(1e-4, 110, 2000), [0, 1, np.inf, np.nan]]
)
X = np.concatenate([MAGNITUDES, -MAGNITUDES], dtype="float32")
NAMES = (
    *("exp", "log", "sqrt", "reciprocal", "sigmoid", "tanh", "erf", "sin", "cos", "tan"),
    *("sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
ONNX_FUNCTIONS = {
    **{name.capitalize(): getattr(torch, name) for name in NAMES},
    "Elu": F.elu,
    "Selu": F.selu,
    "Celu<alpha=2.0>": lambda x: F.celu(x, 2),
    "Celu<alpha=-2.0>": lambda x: F.celu(x, -2),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Mish": F.mish,
}
PYTORCH_FUNCTIONS = {
    **ONNX_FUNCTIONS,
    **{name: getattr(torch, name) for name in ("exp2", "expm1", "log1p", "log2", "log10", "rsqrt")},
    **{f"pow {exponent}": lambda x, n=exponent: x**n for exponent in (-2, -0.5, 0.5, 1.5, 3)},
    "logsigmoid": F.logsigmoid,
    "silu": F.silu,
    "logaddexp": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
}


def compute_error(actual, exact):
    """Return the error of `actual` in float32 epsilons, relative to `exact`.

    The smallest normal number is the lower bound of the denominator.
    """
    with np.errstate(all="ignore"):
        rounded = exact.astype("float32")
        error = np.abs(actual - exact) / np.maximum(np.abs(exact), FLOAT32.tiny) / FLOAT32.eps
    is_same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    return np.where(is_same, 0, np.where(np.isnan(error), np.inf, error))


def assert_as_accurate_as_pytorch(functions, module, params):
    results = relay_like.build(module, params).load().run({"x": X})
    x, failures = torch.from_numpy(X), {}
    for (name, function), actual in zip(functions.items(), results, strict=True):
        exact = function(x.double()).numpy()
        is_worse = compute_error(actual, exact) > compute_error(function(x).numpy(), exact) + 4
        if is_worse.any():
            failures[name] = X[is_worse][:5]
    assert failures == {}


def test_onnx_functions_are_as_accurate_as_pytorch():
    outputs = ", ".join(f"float[] y{index}" for index in range(len(ONNX_FUNCTIONS)))
    nodes = " ".join(f"y{index} = {name}(x)" for index, name in enumerate(ONNX_FUNCTIONS))
    model = parse_model(f"(float[{X.size}] x) => ({outputs}) {{ {nodes} }}")
    assert_as_accurate_as_pytorch(ONNX_FUNCTIONS, *relay_like.from_onnx(model))


def test_aten_functions_are_as_accurate_as_pytorch():
    class Functions(torch.nn.Module):
        def forward(self, x):
            return [function(x) for function in PYTORCH_FUNCTIONS.values()]

    imported = relay_like.from_pytorch(Functions().eval(), (torch.from_numpy(X),))
    assert_as_accurate_as_pytorch(PYTORCH_FUNCTIONS, *imported)

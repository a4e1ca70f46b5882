"""The graph IR, its operators, importers and passes, and `build`."""

from relay_like import ops
from relay_like.builder import build
from relay_like.frontend import from_onnx, from_pytorch, from_transformers
from relay_like.inspection.compare import compare
from relay_like.inspection.explain import explain
from relay_like.interpreter import evaluate, fold
from relay_like.ir.expr import (
    Call,
    Constant,
    Expr,
    Function,
    Module,
    Op,
    TensorType,
    Var,
    const,
    var,
)
from relay_like.ir.verify import verify
from relay_like.quantizer import quantize, quantize_weights
from tir import Dim

__all__ = [
    "Call",
    "Constant",
    "Dim",
    "Expr",
    "Function",
    "Module",
    "Op",
    "TensorType",
    "Var",
    "build",
    "compare",
    "const",
    "evaluate",
    "explain",
    "fold",
    "from_onnx",
    "from_pytorch",
    "from_transformers",
    "ops",
    "quantize",
    "quantize_weights",
    "var",
    "verify",
]

"""Importers that convert models from other frameworks to a `Module` and its weights."""

from relay_like.frontend.onnx import from_onnx
from relay_like.frontend.pytorch import from_pytorch
from relay_like.frontend.transformers import from_transformers

__all__ = ["from_onnx", "from_pytorch", "from_transformers"]

"""Converters for ONNX operators, one module for each family."""

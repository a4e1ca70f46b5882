"""Benchmarks of models with control flow, state or data-dependent shapes, against ONNX Runtime."""

"""Time every supported ONNX operator beside ONNX Runtime. `__main__` has the usage."""

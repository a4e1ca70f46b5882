"""Speed and memory benchmarks against other engines. Run as `python -m benchmarks.NAME`."""

import os

# ONNX Runtime's telemetry starts threads after import, which perturb time and memory measurements.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

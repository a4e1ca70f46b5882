"""Time a bidirectional LSTM, built once for 1 to 20,000 steps, against ONNX Runtime.

    python -m benchmarks.whole_models.recurrent DIR [--threads 2] [--sizes 128x1,256x16]

A size is HIDDENxBATCH, and the input has as many features as the hidden state.
"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.whole_models import harness
from relay_like import Dim

SIZES = "32x1,64x1,128x1,256x1,512x1,32x8,64x4,128x4,256x16"
MAX_STEPS = 20_000
MAX_PRODUCTS = 1 << 32  # The timed sequence is shorter than MAX_STEPS if that would exceed this.
MAX_ERROR = 1e-4


def make_lstm(hidden_size: int) -> onnx.ModelProto:
    """Return a bidirectional LSTM whose weights are distributed as PyTorch initializes them."""
    random, gate_size = np.random.default_rng(0), 4 * hidden_size
    shapes = {"W": (gate_size, hidden_size), "R": (gate_size, hidden_size), "B": (2 * gate_size,)}
    weights = [
        numpy_helper.from_array(np.float32(random.uniform(-1, 1, (2, *x)) / hidden_size**0.5), name)
        for name, x in shapes.items()
    ]
    outputs = ["y", "hidden", "cell"]
    node = helper.make_node(
        "LSTM", ["x", *shapes], outputs, hidden_size=hidden_size, direction="bidirectional"
    )
    graph = helper.make_graph(
        [node],
        "lstm",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["time", "batch", hidden_size])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--sizes", default=SIZES)
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    errors = []
    for size in args.sizes.split(","):
        hidden_size, batch = map(int, size.split("x"))
        model_path = args.directory / f"lstm_{hidden_size}.onnx"
        library_path = args.directory / f"lstm_{size}_{args.threads}.so"
        if not args.no_build:
            onnx.save(make_lstm(hidden_size), model_path)
            dims = {"time": Dim(1, MAX_STEPS), "batch": batch}
            harness.build_library(model_path, library_path, args.threads, dims=dims)
        longest = min(MAX_STEPS, MAX_PRODUCTS // (16 * hidden_size**2 * batch))
        random = np.random.default_rng(1)
        requests = {
            f"hidden {hidden_size}, batch {batch}, {length} steps": {
                "x": random.standard_normal((length, batch, hidden_size), "float32")
            }
            for length in (100, longest)
        }
        errors.append(
            harness.compare_with_onnxruntime(
                model_path, library_path, requests, args.threads, args.rounds
            )
        )
    if not np.max(errors) <= MAX_ERROR:
        sys.exit(f"the largest error is {np.max(errors):.0e}, expected at most {MAX_ERROR}")


if __name__ == "__main__":
    main()

"""Compile one random graph and compare its results with ONNX Runtime's."""

import numpy as np
import onnxruntime

import relay_like
from tests.fuzz.random_graphs import make_random_graph
from tests.support.tolerance import assert_close


def run_reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def check_random_graph(seed, target="llvm"):
    model, feeds = make_random_graph(seed)
    expected, threads = run_reference(model, feeds), 1 + seed % 3
    library = relay_like.build(*relay_like.from_onnx(model), target, threads=threads)
    with library.load(threads) as loaded:
        # Run on NaN first, to expose any kernel that reads stale arena contents.
        loaded.run({name: np.full_like(array, np.nan) for name, array in feeds.items()})
        results = loaded.run(feeds)
    assert_close(results, expected)

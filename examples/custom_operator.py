"""A custom operator: define it, tune its schedule, and map an ONNX node to it.

    python examples/custom_operator.py [--seconds 10] [--log distances.jsonl]

The node `example::Distances` computes the L1 distance from each row of `x` to each center.
The example uses only loopwright's public API.
"""

import argparse
from functools import partial

import numpy as np
import onnx

import autotune
import relay_like
import tir

ROW_COUNT, FEATURE_COUNT, CENTER_COUNT = 96, 40, 200
SPACE = {"rows": [4, 1, 2, 6], "vectors": [2, 1, 4]}  # The first value is the default.
GRAPH = f"""<ir_version: 10, opset_import: ["": 20, "example": 1]>
nearest (float[{ROW_COUNT}, {FEATURE_COUNT}] x)
    => (int64[{ROW_COUNT}] nearest, float[{ROW_COUNT}, {CENTER_COUNT}] d) {{
    d = example.Distances<scale = 0.5>(x, centers)
    nearest = ArgMin<axis = 1, keepdims = 0>(d)
}}"""


def compute_distances(x: tir.Tensor, centers: tir.Tensor, scale: float) -> tir.Stage:
    """Define the scaled L1 distances from the rows of `x` to the columns of `centers`.

    This definition is also the reference that every schedule is checked against.
    """
    k = tir.axis("k", x.shape[1])
    return tir.compute(
        "d",
        (x.shape[0], centers.shape[1]),
        lambda i, j: scale * tir.sum(tir.apply("abs", x[i, k] - centers[k, j]), k),
    )


def apply_tiling(s: tir.Schedule, target: tir.Target, rows: int, vectors: int) -> tir.Schedule:
    """Keep a `rows` x `vectors` tile of accumulators in registers, and parallelize over rows."""
    i, j, k = s.loops(s.outputs[0])
    s = s.split(i, rows).split(j, vectors * target.lanes, "peel").split(j.inner, target.lanes)
    s = s.reorder(i.outer, j.outer, k, i.inner, j.inner.outer, j.inner.inner)
    return s.unroll(i.inner, j.inner.outer).vectorize(j.inner.inner).parallel(i.outer)


def tune_tile_sizes(log: str, seconds: float) -> dict[str, int]:
    """Measure tile sizes on this CPU for `seconds`, resuming from `log`, and return the best."""

    def make_schedule(**knobs: int) -> tir.Schedule:
        x, centers = (
            tir.placeholder("x", (ROW_COUNT, FEATURE_COUNT)),
            tir.placeholder("c", (FEATURE_COUNT, CENTER_COUNT)),
        )
        default = tir.schedule([x, centers], [compute_distances(x, centers, 0.5)])
        return apply_tiling(default, tir.Target.parse("llvm"), **knobs)

    print(autotune.tune_kernel(make_schedule, SPACE, log=log, seconds=seconds))
    return autotune.best_knobs(make_schedule, SPACE, log=log)


def make_onnx_model(centers: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(centers, "centers"))
    return model


def import_model(model: onnx.ModelProto, knobs: dict[str, int]) -> tuple[relay_like.Module, dict]:
    def convert_node(x: relay_like.Expr, centers: relay_like.Expr, scale: float) -> relay_like.Expr:
        """Convert the node, given its inputs and, as keyword arguments, its attributes."""
        define, schedule = partial(compute_distances, scale=scale), partial(apply_tiling, **knobs)
        return relay_like.ops.custom("distances", define, x, centers, schedule=schedule)

    return relay_like.from_onnx(model, custom_ops={"example::Distances": convert_node})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=10, help="how long to tune for")
    parser.add_argument("--log", default="distances.jsonl", help="the tuning log")
    arguments = parser.parse_args()
    knobs = tune_tile_sizes(arguments.log, arguments.seconds)

    random = np.random.default_rng(0)
    centers = random.standard_normal((FEATURE_COUNT, CENTER_COUNT), np.float32)
    x = random.standard_normal((ROW_COUNT, FEATURE_COUNT), np.float32)
    with relay_like.build(*import_model(make_onnx_model(centers), knobs)).load() as model:
        nearest, actual = model.run({"x": x})
        seconds = model.time({"x": x}, seconds=0.1).median
    expected = 0.5 * np.abs(x[:, :, None] - centers).sum(axis=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    print(f"with {knobs}, the model takes {seconds * 1e6:.0f} us and agrees with numpy")
    print(f"the first rows are nearest to the centers {nearest[:5].tolist()}")


if __name__ == "__main__":
    main()
